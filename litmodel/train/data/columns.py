"""Which of a file's columns plays which part in a row."""

from collections.abc import Iterable

from litmodel.errors import LitModelError

_NAMES = {
    "prompt": ("instruction", "prompt", "question"),
    "response": ("output", "completion", "response", "answer"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "messages": ("messages", "conversations", "conversation"),
    "text": ("text",),
}
_PART_OF = {name: part for part, names in _NAMES.items() for name in names}
_SHAPES = ({"prompt", "response"}, {"messages"}, {"text"})
_EXAMPLE = """--columns '{"prompt": "Q", "completion": "A"}'"""


def plain_name(name: str) -> str:
    """A column's name without its letter case and spacing."""
    return "_".join(name.casefold().split())


class Columns:
    """Finds the parts of a row by their usual names, or by the user's {our name: the file's name}."""

    def __init__(self, mapping: dict[str, str]) -> None:
        self._mapped: dict[str, str] = {}
        for ours, theirs in mapping.items():
            part = _PART_OF.get(plain_name(ours))
            if part is None:
                raise LitModelError(f"columns has the key {ours!r}. Its keys are our names: {', '.join(_PART_OF)}.")
            if part in self._mapped:
                raise LitModelError(f"columns names two columns for the {part}. Keep one.")
            self._mapped[part] = plain_name(theirs)

    def are_in(self, names: Iterable[str]) -> bool:
        """Whether these names are enough for a row, as those in a header are."""
        return bool(self._shapes(self._candidates(names)))

    def choose(self, names: list[str]) -> dict[str, list[str]]:
        """For each part that the rows have, the plain names to look for it under."""
        found, listed = self._candidates(names), ", ".join(repr(name[:40]) for name in names[:20])
        for part, name in self._mapped.items():
            if part not in found:
                raise LitModelError(f"columns asks for {name!r}, but the columns are {listed}.")
        shapes = self._shapes(found)
        if not shapes:
            raise LitModelError(
                f"the columns are {listed}, but a row needs instruction and output, prompt and completion, messages, "
                f"conversations or text. If yours have other names, map them, as in {_EXAMPLE}."
            )
        shape = shapes[0]  # text comes last, since next to other columns it is their rendering for some other model
        if {"messages"} in shapes[1:]:
            raise _ambiguous(found["response"] + found["messages"], "response")
        for part in sorted(shape):
            if len(found[part]) > 1:
                raise _ambiguous(found[part], part)

        parts = {part: found[part] for part in sorted(shape)}
        # A first row may leave out an optional column that later ones have.
        for part in ("input", "system") if "prompt" in shape else ("system",) if "messages" in shape else ():
            usual = [name for name in _NAMES[part] if name not in self._mapped.values()]
            parts[part] = [self._mapped[part]] if part in self._mapped else usual
        if unused := sorted(self._mapped.keys() - parts.keys()):
            raise LitModelError(f"columns names a column for the {unused[0]}, but rows of {min(shape)} have none.")
        return parts

    def _candidates(self, names: Iterable[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in map(plain_name, names):
            parts = [part for part, theirs in self._mapped.items() if theirs == name]
            if not parts and name in _PART_OF and _PART_OF[name] not in self._mapped:
                parts = [_PART_OF[name]]
            for part in parts:
                found.setdefault(part, []).append(name)
        return found

    def _shapes(self, found: dict[str, list[str]]) -> list[set[str]]:
        asked = self._mapped.keys() - {"input", "system"}
        return [shape for shape in _SHAPES if asked <= shape <= found.keys()]


def _ambiguous(names: list[str], part: str) -> LitModelError:
    return LitModelError(
        f"the {part} could be in {' or in '.join(map(repr, names))}. Remove a column, or choose, as in {_EXAMPLE}."
    )
