"""What a record means: which column plays which part, so that each row becomes a conversation or plain text."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from litmodel.data.records import Record, place, read_records
from litmodel.errors import LitModelError
from litmodel.tokenizer.chat_template import BadMessage, read_message

Conversation = list[dict[str, str]]
Row = str | Conversation

EXAMPLE_FILE = Path(__file__).with_name("example.jsonl")  # model-written answers in the voice of a ship's captain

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
_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Rows(list[Row]):
    """The rows of a data file, whose first row sets the shape. `columns` maps our names for columns to the file's."""

    def __init__(self, path: str | Path, columns: dict[str, str] | None = None) -> None:
        self.path = Path(path).expanduser()
        self._columns = _Columns(columns or {})
        self._parts: dict[str, list[str]] = {}
        super().__init__(map(self._read, self._records()))
        if not self:
            raise LitModelError(f"{self.path} has no rows.")

    def place(self, index: int) -> str:
        """Where a row is in the file, for an error."""
        return place(self.path, next(islice(self._records(), index, None)).line_of())

    def _records(self) -> Iterator[Record]:
        return (each for each in read_records(self.path, self._columns.are_in) if not all(map(_is_blank, each.values)))

    def _read(self, record: Record) -> Row:
        try:
            self._parts = self._parts or self._columns.choose(record.names)
            found = _find(self._parts, record)
        except LitModelError as error:
            raise LitModelError(f"{place(self.path, record.line_of())}: {error}") from None
        try:
            return _content({part: record.values[index] for part, index in found.items()})
        except _BadValue as error:
            part, cause = error.args
            first_line, line = record.line_of(), record.line_of(found[part])
            start = f" (in the row that starts on line {first_line})" if line != first_line else ""
            raise LitModelError(f"{place(self.path, line)}{start}: {record.names[found[part]]!r} {cause}.") from None


class _BadValue(Exception):
    """Its arguments are the part of the row that is at fault, and the cause."""


@lru_cache(maxsize=1024)  # every row repeats the same few names
def _plain_name(name: str) -> str:
    """A column's name without its letter case and spacing."""
    return "_".join(name.casefold().split())


class _Columns:
    """Finds the parts of a row by their usual names, or by the user's {our name: the file's name}."""

    def __init__(self, mapping: dict[str, str]) -> None:
        self._mapped: dict[str, str] = {}
        for ours, theirs in mapping.items():
            part = _PART_OF.get(_plain_name(ours))
            if part is None:
                raise LitModelError(f"columns has the key {ours!r}. Its keys are our names: {', '.join(_PART_OF)}.")
            if part in self._mapped:
                raise LitModelError(f"columns names two columns for the {part}. Keep one.")
            self._mapped[part] = _plain_name(theirs)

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
        for name in map(_plain_name, names):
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


def _find(parts: dict[str, list[str]], record: Record) -> dict[str, int]:
    """The index of each part among a record's values."""
    names = [_plain_name(name) for name in record.names]
    found = {}
    for part, wanted in parts.items():
        indices = [i for i, name in enumerate(names) if name in wanted]
        if len(indices) > 1:
            either = " or in ".join(repr(record.names[i]) for i in indices)
            raise LitModelError(f"the {part} could be in {either}. Remove one, or choose with --columns.")
        if indices:
            found[part] = indices[0]
        elif part not in ("input", "system"):
            raise LitModelError(f"the row has no {wanted[0]!r}, which the first row has.")
    return found


def _content(values: dict[str, Any]) -> Row:
    if "text" in values:
        return _text(values["text"], "text")
    system = "" if _is_blank(values.get("system")) else _text(values["system"], "system")
    extra = "" if _is_blank(values.get("input")) else _text(values["input"], "input")
    if "messages" in values:
        messages = _messages(values["messages"])
    else:
        prompt = _text(values["prompt"], "prompt") + (f"\n\n{extra}" if extra else "")
        response = _text(values["response"], "response")
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    if not system or messages[0] == {"role": "system", "content": system}:
        return messages
    if messages[0]["role"] == "system":
        raise _BadValue("system", "differs from the system message in the conversation. Keep one")
    return [{"role": "system", "content": system}, *messages]


def _messages(value: Any) -> Conversation:
    expected = 'must be a list of messages, such as [{"role": "user", "content": "Hello"}, ...]'
    if isinstance(value, str):  # a cell of a table
        try:
            value = json.loads(value, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            raise _BadValue("messages", f"{expected}, in valid JSON") from None
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise _BadValue("messages", expected)
    messages = [message for number, item in enumerate(value, start=1) if (message := _message(item, number))]
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise _BadValue("messages", "has no reply from the assistant, so there is nothing to learn")
    return messages


def _message(item: dict[str, Any], number: int) -> dict[str, str] | None:
    """In OpenAI's keys or ShareGPT's. A system message with nothing in it gives None."""
    fields = {_plain_name(name): field for name, field in item.items()}
    speaker = fields.get("role", fields.get("from"))
    role = _plain_name(str(speaker))
    content = fields.get("content", fields.get("value"))
    if role not in _ROLES:
        raise _BadValue("messages", f"has the role {speaker!r} in message {number}. Use system, user or assistant")
    if fields.get("tool_calls") or fields.get("function_call"):
        raise _BadValue("messages", f"has a tool call in message {number}. Write the call out in its content")
    with suppress(BadMessage):  # `_text` then takes a number as text, or says what is wrong
        content = read_message({"role": role, "content": content})["content"]
    if _ROLES[role] == "system" and _is_blank(content):
        return None
    return {"role": _ROLES[role], "content": _text(content, "messages", f"has a message {number} that ")}


def _text(value: Any, part: str, subject: str = "") -> str:
    if _is_blank(value):
        state = "empty" if isinstance(value, str) else "null"
        raise _BadValue(part, f"{subject}is {state}. Fill it in or remove the row")
    if isinstance(value, list | dict | bytes):
        raise _BadValue(part, f"{subject}is not text, but of type {type(value).__name__}. Write it as a string")
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if surrogate := _SURROGATE.search(text):
        raise _BadValue(part, f"{subject}holds {surrogate[0]!a}, which is half of a character. Remove it")
    return text


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for a missing value
