"""From one value of a row to a text or to messages, in whichever trainer's spelling they are written."""

import json
import re
from datetime import date, time, timedelta
from numbers import Number
from typing import Any

from litmodel.data.columns import NO, REFUSED, YES, is_empty
from litmodel.data.records import is_blank, plain_name
from litmodel.files import json_fault
from litmodel.tokenizer.conversation import Message

ROLES = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
ROLES |= {"function_call": "assistant", "observation": "tool", "function": "tool", "ipython": "tool"}

_WEIGHTS = ("weight", "loss_weight", "train", "training", "loss")  # each trainer's name for whether a reply is learned

# A content may be a list of pieces. Each has a type, and holds its value under one of these keys.
_PIECE_TYPES = dict.fromkeys(("text", "input_text", "output_text"), "text")
_PIECE_TYPES |= {"thinking": "thinking", "reasoning": "thinking", "tool_call": "tool_call"}
_PIECE_KEYS = ("text", "value", "content", "thinking", "reasoning")


class BadValue(Exception):
    """Its arguments are the part of the row that is at fault, and the cause."""


def read_text(value: Any, part: str, subject: str = "") -> str:
    if is_blank(value):
        state = "empty" if isinstance(value, str) else "null"
        raise BadValue(part, f"{subject}is {state}. Fill it in or remove the row")
    if not isinstance(value, str | Number | date | time | timedelta):
        raise BadValue(part, f"{subject}is not text, but of type {type(value).__name__}. Write it as a string")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def parsed(value: Any, part: str) -> Any:
    """A table's cell holds a list or an object as JSON, and so do many data sets."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise BadValue(part, f"is not valid JSON ({error})") from None
    if fault := json_fault(value):
        raise BadValue(part, fault)
    return value


def holds_messages(value: Any) -> bool:
    if isinstance(value, str):  # a cell of a table
        return re.match(r"""\s*\[\s*{\s*["'](role|content|from)["']\s*:""", value) is not None
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def read_messages(value: Any, part: str) -> list[Message]:
    """Each has a `role` and a `content` that are strings. A reply that is only context has "weight": 0."""
    items = parsed(value, part)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise BadValue(part, 'must be a list of messages, such as [{"role": "user", "content": "Hello"}, ...]')
    messages = [_message(item, part, f"in message {number}") for number, item in enumerate(items, start=1)]
    return [message for message in messages if message["role"] != "system" or not is_empty(message["content"])]


def read_reply(value: Any, part: str) -> list[Message]:
    """A text, a message, or a list of messages."""
    if isinstance(value, dict):
        value = [value]
    if holds_messages(value) and (messages := read_messages(value, part)):
        return messages
    return [{"role": "assistant", "content": read_text(value, part)}]


def read_history(value: Any) -> list[Message]:
    pairs = parsed(value, "history")
    if holds_messages(pairs):
        return read_messages(pairs, "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadValue("history", 'must be a list of pairs, such as [["Hello", "Hi!"]]')
    turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
    return [{"role": role, "content": read_text(text, "history", "has a text that ")} for role, text in turns]


def _message(item: dict[str, Any], part: str, where: str) -> Message:
    """From OpenAI's keys or ShareGPT's. Fields and roles that we do not know stay, as the template may know them."""
    fields = _fields_of(item, part, where)
    speaker = fields.pop("role") if "role" in fields else fields.pop("from", None)
    content = fields.pop("content") if "content" in fields else fields.pop("value", "")
    if not isinstance(speaker, str):
        raise BadValue(part, f"has the role {speaker!r} {where}. Use system, user, assistant or tool")
    role = ROLES.get(plain_name(speaker), speaker)

    is_learned = _take_weight(fields, part, where)
    if is_learned is False or (is_learned and role != "assistant"):  # the second cannot be done, and gets a note
        fields["weight"] = int(is_learned)
    if plain_name(speaker) == "function_call":  # ShareGPT: one call or a list of them, after any reasoning
        thought, closed, calls = content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
        content, fields["tool_calls"] = thought + closed, calls
    if "tool_calls" in fields:
        calls = parsed(fields["tool_calls"] or [], part)
        fields["tool_calls"] = [calls] if isinstance(calls, dict) else calls

    are_pieces = isinstance(content, list) and all(isinstance(item, dict) and "type" in item for item in content)
    if role == "tool" and isinstance(content, dict | list) and not (content and are_pieces):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        content = _join_pieces(content, fields, part, where)
    elif not isinstance(content, str):
        content = read_text(content, part, f"has a content {where} that ")
    return {"role": role, "content": content} | fields


def _join_pieces(pieces: list[Any], fields: dict[str, Any], part: str, where: str) -> str:
    """The text of a content that is a list. Whatever else its pieces hold is added to the message's `fields`."""
    found: dict[str, list[Any]] = {"text": [], "thinking": [], "tool_call": []}
    for index, item in enumerate(pieces):
        place = f"content[{index}] {where}"
        if not isinstance(item, dict):
            raise BadValue(part, f'has a {place} that is not a part such as {{"type": "text", "text": "Hello"}}')
        kind = str(item.get("type") or "text")
        if kind not in _PIECE_TYPES:
            raise BadValue(part, f"has a {place} of type {kind[:40]!r}, and litmodel reads only text")
        piece = _fields_of(item, part, f"in {place}")
        value = next((piece.pop(key) for key in _PIECE_KEYS if key in piece), None)
        if not isinstance(value, str):
            raise BadValue(part, f'has a {place} with no string under "text" or "value"')
        if _take_weight(piece, part, f"in {place}") not in (None, fields.get("weight") != 0):
            raise BadValue(part, f"gives {place} a weight of its own, but a reply is learned whole or not at all")
        found[_PIECE_TYPES[kind]].append(value)
        fields |= {f"content[].{name}": extra for name, extra in piece.items() if name != "type"}  # to be named

    thought, calls = "".join(found["thinking"]), [parsed(call, part) for call in found["tool_call"]]
    for name, value in (("reasoning", thought), ("tool_calls", calls)):
        if value and fields.setdefault(name, value) != value:
            raise BadValue(part, f"has its {name} both in the content and beside it {where}. Keep one")
    return "".join(found["text"])


def _fields_of(item: dict[str, Any], part: str, where: str) -> dict[str, Any]:
    """Those that are not null, in any letter case."""
    fields: dict[str, Any] = {}
    for name, value in item.items():
        if value is None:
            continue
        if (key := plain_name(str(name))) in REFUSED and not is_empty(value):
            raise BadValue(part, f"has {key!r} {where}, which cannot be used: {REFUSED[key]}")
        if key in fields:
            raise BadValue(part, f"has {key!r} twice {where}. Keep one")
        fields[key] = value
    return fields


def _take_weight(fields: dict[str, Any], part: str, where: str) -> bool | None:
    """Whether the fields ask to be learned, or None if they do not say."""
    weights = {name: str(fields.pop(name)).lower() for name in _WEIGHTS if name in fields}
    for name, weight in weights.items():
        if weight not in NO + YES:
            raise BadValue(part, f"has the {name} {weight[:20]} {where}. It must be 0 or 1")
    return all(weight in YES for weight in weights.values()) if weights else None
