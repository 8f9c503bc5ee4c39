"""Records -> rows: every shape becomes either plain text or a conversation."""

import json
import math
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from litmodel.errors import LitModelError
from litmodel.train.data.columns import Columns, plain_name
from litmodel.train.data.records import Record, place, read_records

Messages = list[dict[str, str]]

_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_plain_name = lru_cache(maxsize=1024)(plain_name)  # every row repeats the same few names


class Row(NamedTuple):
    line: int
    content: str | Messages


class Rows(list[Row]):
    """The rows of one file."""

    def __init__(self, path: Path, rows: Iterable[Row] = ()) -> None:
        super().__init__(rows)
        self.path = path


class _BadValue(Exception):
    """Its arguments are the part of the row that is at fault, and the cause."""


def read_rows(path: str | Path, columns: dict[str, str] | None = None) -> Rows:
    """Read a data file, whose first row sets the shape. `columns` maps our names for columns to the file's."""
    rows, finder = Rows(Path(path).expanduser()), Columns(columns or {})
    parts: dict[str, list[str]] = {}
    for record in read_records(rows.path, finder.are_in):
        if all(map(_is_blank, record.values)):
            continue
        try:
            parts = parts or finder.choose(record.names)
            found = _find(parts, record)
        except LitModelError as error:
            raise LitModelError(f"{place(rows.path, record.line)}: {error}") from None
        try:
            rows.append(Row(record.line, _content({part: record.values[i] for part, i in found.items()})))
        except _BadValue as error:
            part, cause = error.args
            line = record.line + record.lines_before(found[part])
            start = f" (in the row that starts on line {record.line})" if line != record.line else ""
            raise LitModelError(f"{place(rows.path, line)}{start}: {record.names[found[part]]!r} {cause}.") from None
    if not rows:
        raise LitModelError(f"{rows.path} has no rows.")
    return rows


def _find(parts: dict[str, list[str]], record: Record) -> dict[str, int]:
    """The index of each part among a record's values."""
    names, found = [_plain_name(name) for name in record.names], {}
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


def _content(values: dict[str, Any]) -> str | Messages:
    if "text" in values:
        return _text(values["text"], "text")
    system, extra = ("" if _is_blank(values.get(part)) else _text(values[part], part) for part in ("system", "input"))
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


def _messages(value: Any) -> Messages:
    expected = 'must be a list of messages, such as [{"role": "user", "content": "Hello"}, ...]'
    if isinstance(value, str):  # a cell of a table
        try:
            value = json.loads(value, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            raise _BadValue("messages", f"{expected}, in valid JSON") from None
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise _BadValue("messages", expected)
    messages = []
    for number, item in enumerate(value, start=1):
        fields = {_plain_name(name): field for name, field in item.items()}
        speaker, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
        role = _ROLES.get(_plain_name(str(speaker)))
        if role is None:
            raise _BadValue("messages", f"has the role {speaker!r} in message {number}. Use system, user or assistant")
        if fields.get("tool_calls") or fields.get("function_call"):
            raise _BadValue("messages", f"has a tool call in message {number}. Write the call out in its content")
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(piece["text"] for piece in content)  # OpenAI's content parts
        if role != "system" or not _is_blank(content):
            messages.append({"role": role, "content": _text(content, "messages", f"has a message {number} that ")})
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise _BadValue("messages", "has no reply from the assistant, so there is nothing to learn")
    return messages


def _text(value: Any, part: str, subject: str = "") -> str:
    if _is_blank(value):
        raise _BadValue(
            part, f"{subject}is {'empty' if isinstance(value, str) else 'null'}. Fill it in or remove the row"
        )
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
