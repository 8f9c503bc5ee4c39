"""Which column of a record plays which part in a row, and which columns are left over."""

from collections.abc import Iterable, Iterator
from typing import Any

from litmodel.data.records import Record, is_blank, plain_name
from litmodel.errors import LitModelError
from litmodel.tokenizer.conversation import REASONING_KEYS

_NAMES = {
    "prompt": ("instruction", "prompt", "question"),
    "response": ("output", "completion", "response", "answer"),
    "input": ("input", "context"),
    "history": ("history",),
    "reasoning": REASONING_KEYS,
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "messages": ("messages", "conversations", "conversation"),
    "text": ("text",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
_PART_OF = {name: part for part, names in _NAMES.items() for name in names}
# For each objective, the sets of parts that make a row. The first that fits is taken.
_SHAPES = {
    "sft": ({"prompt", "response"}, {"messages"}, {"text"}),
    "dpo": ({"prompt", "chosen", "rejected"}, {"messages", "chosen", "rejected"}, {"chosen", "rejected"}),
    "grpo": ({"prompt"}, {"messages"}),
}
_NEEDS = {
    "sft": "instruction and output, prompt and completion, messages, conversations or text",
    "dpo": "chosen and rejected, with the objective dpo",
    "grpo": "prompt, instruction, question or messages, with the objective grpo",
}
_OPTIONAL = ("system", "tools", "chat_template_kwargs", "input", "history", "reasoning")
_EXAMPLE = """--columns '{"prompt": "Q", "completion": "A"}'"""

NO, YES = ("0", "0.0", "false"), ("1", "1.0", "true")

# Fields that change what a row or a message means, with what we would need to honour them.
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_MASKS = ("train_detail", "loss_scale", "loss_mask", "mask", "completion_mask", "assistant_masks")
REFUSED = dict.fromkeys(_MEDIA, "litmodel reads only text") | dict.fromkeys(
    _MASKS, 'a reply is learned whole, or with "weight": 0 not at all'
)


class Columns:
    """Finds the parts of a row by their usual names, or by the user's {our name: the file's name}."""

    def __init__(self, mapping: dict[str, str], objective: str = "sft") -> None:
        self._objective = objective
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
            needs = f"the columns are {listed}, but a row needs {_NEEDS[self._objective]}"
            if {"chosen", "rejected"} <= found.keys():
                raise LitModelError(f"{needs}. To learn from chosen and rejected replies, add --objective dpo.")
            raise LitModelError(f"{needs}. If yours have other names, map them, as in {_EXAMPLE}.")
        shape = shapes[0]  # text comes last, since next to other columns it is their rendering for some other model
        if "response" in shape and {"messages"} in shapes:
            raise _ambiguous(found["response"] + found["messages"], "response")
        for part in sorted(shape):
            if len(found[part]) > 1:
                raise _ambiguous(found[part], part)

        parts = {part: found[part] for part in sorted(shape)}
        # A first row may leave out an optional column that later ones have.
        for part in _optional_parts(shape):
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
        asked = self._mapped.keys() - set(_OPTIONAL)
        return [shape for shape in _SHAPES[self._objective] if asked <= shape <= found.keys()]


def _optional_parts(shape: set[str]) -> list[str]:
    if "text" in shape:
        return []
    of_a_prompt = [] if "messages" in shape else ["input", "history"]
    of_a_response = ["reasoning"] if "response" in shape else []
    return ["system", "tools", "chat_template_kwargs", *of_a_prompt, *of_a_response]


def _ambiguous(names: list[str], part: str) -> LitModelError:
    return LitModelError(
        f"the {part} could be in {' or in '.join(map(repr, names))}. Remove a column, or choose, as in {_EXAMPLE}."
    )


def find_parts(parts: dict[str, list[str]], record: Record) -> dict[str, int]:
    """The index of each part among a record's values."""
    names = [plain_name(name) for name in record.names]
    found = {}
    for part, wanted in parts.items():
        indices = [i for i, name in enumerate(names) if name in wanted]
        if len(indices) > 1:
            indices = [i for i in indices if not is_blank(record.values[i])] or indices[:1]
        if len(indices) > 1:
            either = " or in ".join(repr(record.names[i]) for i in indices)
            raise LitModelError(f"the {part} could be in {either}. Remove one, or choose with --columns.")
        if indices:
            found[part] = indices[0]
        elif part not in _OPTIONAL:
            raise LitModelError(f"the row has no {wanted[0]!r}, which the first row has.")
    return found


def unused_columns(record: Record, found: dict[str, int]) -> Iterator[str]:
    """Those that hold something. One that would change the row's meaning is refused."""
    for index, (name, value) in enumerate(zip(record.names, record.values, strict=True)):
        if index in found.values() or is_empty(value):
            continue
        if "text" not in found and (why := _why_refused(plain_name(name), value)):
            raise LitModelError(f"{record.place(index)}: {name!r} cannot be used, as {why}. Remove it, or the row.")
        yield name


def refuse_media(record: Record) -> None:
    """For rows whose other columns all go to a reward function."""
    for index, (name, value) in enumerate(zip(record.names, record.values, strict=True)):
        if plain_name(name) in _MEDIA and not is_empty(value):
            raise LitModelError(f"{record.place(index)}: {name!r} cannot be used, as litmodel reads only text.")


def _why_refused(name: str, value: Any) -> str | None:
    if name == "weight" and str(value).lower() not in YES:
        return 'rows have no weights, though a reply may have "weight": 0'
    if name in ("label", "kto_tag") and str(value).lower() == "false":
        return "it marks a bad reply, and finetuning would learn that"
    return REFUSED.get(name)


def is_empty(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, list | dict) and not value)
