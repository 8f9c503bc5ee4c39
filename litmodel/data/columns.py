"""Which column of a record plays which part in a row, and which columns are left over."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from litmodel.data.records import Record, is_blank, listed, plain_name
from litmodel.errors import LitModelError
from litmodel.tokenizer.conversation import REASONING_KEYS

_NAMES = {
    "prompt": ("instruction", "prompt", "question"),
    "response": ("output", "completion", "response", "answer"),
    "input": ("input", "context"),
    "history": ("history",),
    "reasoning": REASONING_KEYS,
    "system": ("system", "system_prompt", "sys_prompt"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "reply_start": ("reply_start",),
    "continue_final_message": ("continue_final_message",),
    "messages": ("messages", "conversations", "conversation"),
    "text": ("text",),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
}
_PART_OF = {name: part for part, names in _NAMES.items() for name in names}

# For each objective, the sets of parts that make a row. The first that fits is taken.
_PAIR = {"chosen", "rejected"}
_PROMPTS = ({"messages"} | _PAIR, {"messages"}, {"prompt"} | _PAIR, {"prompt"}, _PAIR)  # a pair may hold its prompt
_SHAPES = {
    "sft": ({"prompt", "response"}, {"messages"}, {"text"}),
    "dpo": ({"messages"} | _PAIR, {"prompt"} | _PAIR, _PAIR),
    "grpo": _PROMPTS,
    "generate": _PROMPTS,
    "score": (*_PROMPTS, {"text"}),
}
_NEEDS = {
    "sft": "instruction and output, prompt and completion, messages, conversations or text",
    "dpo": "chosen and rejected, with the objective dpo",
    "grpo": "prompt, instruction, question or messages, with the objective grpo",
    "generate": "prompt, instruction, question or messages",
    "score": "instruction and output, prompt and completion, messages, chosen and rejected, or text",
}
_AROUND_ANY_PROMPT = ("system", "tools", "chat_template_kwargs", "reply_start", "continue_final_message")
_OPTIONAL = {*_AROUND_ANY_PROMPT, "input", "history", "reasoning"}
_REPLIES = {"response", "reasoning", *_PAIR}  # where only a prompt is wanted, these are left out of it
_EXAMPLE = """--columns '{"prompt": "Q", "completion": "A"}'"""

NO, YES = ("0", "0.0", "false"), ("1", "1.0", "true")

# Fields that change what a row or a message means, with what we would need to honour them.
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_MASKS = ("train_detail", "loss_scale", "loss_mask", "mask", "completion_mask", "assistant_masks")
REFUSED = dict.fromkeys(_MEDIA, "litmodel reads only text") | dict.fromkeys(
    _MASKS, 'a reply is learned whole, or with "weight": 0 not at all'
)


class NoSuchColumn(LitModelError):
    """The user named a column that the rows lack."""


class Columns:
    """Finds the parts of a row by their usual names, or by the user's {our name: the file's name}."""

    def __init__(self, mapping: dict[str, str], objective: str = "sft") -> None:
        self._objective, self._wants_reply = objective, objective in ("sft", "dpo")
        self._find = lru_cache(maxsize=256)(self._choose)  # most rows have the same columns
        self._seen: set[str] = set()  # the parts that some row has had a column for
        self._mapped: dict[str, str] = {}
        for ours, theirs in mapping.items():
            part = _PART_OF.get(plain_name(ours))
            if part is None:
                raise LitModelError(f"columns has the key {ours!r}. Its keys are our names: {', '.join(_PART_OF)}.")
            if part in self._mapped:
                raise LitModelError(f"columns names two columns for the {part}. Keep one.")
            self._mapped[part] = plain_name(theirs)
        named = {part for part, name in self._mapped.items() if name}  # "" says that no column plays a part
        self._asked = named if self._wants_reply or objective == "score" else named - _REPLIES
        # The columns that the user names decide the shape, and only a row with a prompt has a response.
        self._required = self._asked - _OPTIONAL | ({"prompt"} if "response" in named else set())
        if objective == "score":  # a gold answer may stand beside any kind of prompt, or be missing
            self._required = self._asked - _OPTIONAL - {"response"}

    def are_in(self, names: Iterable[str]) -> bool:
        """Whether these names are enough for a row, as those in a header are."""
        return bool(self._shapes(self._candidates(names)))

    def find(self, record: Record) -> dict[str, int]:
        """The index of each of a row's parts among its values."""
        try:
            return self._find(tuple(record.names), tuple(map(is_empty, record.values)))
        except LitModelError as error:
            raise type(error)(f"{record.place()}: {error}") from None

    def unused(self, record: Record, found: dict[str, int]) -> Iterator[str]:
        """The other columns that hold something. One that would change the row's meaning is refused."""
        for index, (name, value) in enumerate(zip(record.names, record.values, strict=True)):
            if index in found.values() or is_empty(value):
                continue
            matters = "text" not in found if self._wants_reply else plain_name(name) in _MEDIA
            if matters and (why := _why_refused(plain_name(name), value)):
                raise LitModelError(f"{record.place(index)}: {name!r} cannot be used, as {why}. Remove it, or the row.")
            if self._wants_reply or _REPLIES.isdisjoint(self._parts_of(name)):
                yield name

    def check_all_were_seen(self, source: str) -> None:
        """A row may lack an optional column. But if every row lacks one that the user named, that name is wrong."""
        if missing := sorted(self._asked - self._seen):
            raise NoSuchColumn(f"columns asks for {self._mapped[missing[0]]!r}, but no row of {source} has that.")

    def _choose(self, names: tuple[str, ...], are_empty: tuple[bool, ...]) -> dict[str, int]:
        columns = self._candidates(names)
        self._seen |= columns.keys()
        filled = {part: found for part, all_ in columns.items() if (found := [i for i in all_ if not are_empty[i]])}
        if not (shapes := self._shapes(columns)):
            raise self._no_shape(names, columns)

        # A table has the same columns in every row, so the filled ones decide. A shape with no prompt comes last even
        # so: a text beside other columns is their rendering for some other model.
        complete = [shape for shape in shapes if shape <= filled.keys() and shape & {"prompt", "messages"}]
        shape = (complete or shapes)[0]
        if "response" in shape and {"messages"} in complete:
            raise _ambiguous([names[index] for index in filled["response"] + filled["messages"]], "response")

        parts = [*sorted(shape), *_optional_parts(shape)]
        if self._objective == "score" and "text" not in shape:
            parts += ["response", "reasoning"]
        if unused := sorted(self._asked & filled.keys() - set(parts)):
            raise LitModelError(f"columns names a column for the {unused[0]}, but rows of {min(shape)} have none.")
        for part in parts:
            if len(filled.get(part, ())) > 1:
                raise _ambiguous([names[index] for index in filled[part]], part)
        return {part: filled.get(part, columns[part])[0] for part in parts if part in columns}

    def _no_shape(self, names: tuple[str, ...], columns: dict[str, list[int]]) -> LitModelError:
        found = f"the columns are {listed(list(names))}"
        if missing := sorted(self._asked - _OPTIONAL - columns.keys()):
            return NoSuchColumn(f"columns asks for {self._mapped[missing[0]]!r}, but {found}.")
        needs = f"{found}, but a row needs {_NEEDS[self._objective]}"
        if self._objective == "sft" and columns.keys() >= _PAIR:
            return LitModelError(f"{needs}. To learn from chosen and rejected replies, add --objective dpo.")
        return LitModelError(f"{needs}. If yours have other names, map them, as in {_EXAMPLE}.")

    def _parts_of(self, name: str) -> list[str]:
        name = plain_name(name)
        if mapped := [part for part, theirs in self._mapped.items() if name and theirs == name]:
            return mapped
        return [_PART_OF[name]] if name in _PART_OF and _PART_OF[name] not in self._mapped else []

    def _candidates(self, names: Iterable[str]) -> dict[str, list[int]]:
        """For each part, the indices of the columns that could be it."""
        found: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            for part in self._parts_of(name):
                found.setdefault(part, []).append(index)
        return found

    def _shapes(self, columns: dict[str, list[int]]) -> list[set[str]]:
        return [shape for shape in _SHAPES[self._objective] if self._required <= shape <= columns.keys()]


def _optional_parts(shape: set[str]) -> list[str]:
    if "text" in shape:
        return []
    of_a_prompt = [] if "messages" in shape else ["input", "history"]
    of_a_response = ["reasoning"] if "response" in shape else []
    return [*_AROUND_ANY_PROMPT, *of_a_prompt, *of_a_response]


def _ambiguous(names: list[str], part: str) -> LitModelError:
    return LitModelError(
        f"the {part} could be in {' or in '.join(map(repr, names))}. Remove a column, or choose, as in {_EXAMPLE}."
    )


def unnested(record: Record) -> Record:
    """OpenAI's preference rows keep their messages and tools inside `input`. Those become columns of their own."""
    for index, value in enumerate(record.values):
        if isinstance(value, dict) and "messages" in value and plain_name(record.names[index]) == "input":
            return _spread(record, index)
    return record


def _spread(record: Record, at: int) -> Record:
    inner = record.values[at]
    origins = [*range(at), *[at] * len(inner), *range(at + 1, len(record.names))]  # of each of the new columns

    def place(index: int | None = None) -> str:
        return record.place() if index is None else record.place(origins[index])

    names = [*record.names[:at], *map(str, inner), *record.names[at + 1 :]]
    values = [*record.values[:at], *inner.values(), *record.values[at + 1 :]]
    return record._replace(names=names, values=values, place=place)


def _why_refused(name: str, value: Any) -> str | None:
    if name in ("weight", "loss_weight") and str(value).lower() not in YES:
        return 'rows have no weights, though a reply may have "weight": 0'
    if name in ("label", "kto_tag") and str(value).lower() == "false":
        return "it marks a bad reply, and finetuning would learn that"
    return REFUSED.get(name)


def is_empty(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, list | dict) and not value)
