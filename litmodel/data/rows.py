"""What a record means: a conversation, in any of the shapes that people keep them in, or plain text."""

import json
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from litmodel.data.columns import NO, REFUSED, YES, Columns, find_parts, is_empty, unused_columns
from litmodel.data.reader import read_records
from litmodel.data.records import Record, is_blank, plain_name
from litmodel.data.sources import ROW_SUFFIXES, Source, find_sources
from litmodel.errors import LitModelError
from litmodel.files import json_fault
from litmodel.tokenizer.conversation import BadChat, Conversation, Message

Row = str | Conversation  # in a conversation, a reply with "weight": 0 is only context

EXAMPLE_FILE = Path(__file__).with_name("example.jsonl")  # model-written answers in the voice of a ship's captain

_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {"function_call": "assistant", "observation": "tool", "function": "tool", "ipython": "tool"}
_WEIGHTS = ("weight", "train", "training", "loss")  # each trainer's name for whether a reply is learned


class Rows(list[Row]):
    """The rows of a source. Each file's first row sets its shape. `columns` is {our name: the file's name}."""

    def __init__(self, name: str | Path, columns: dict[str, str] | None = None, encoding: str | None = None) -> None:
        self.name = str(name)
        self.sources = find_sources(name, ROW_SUFFIXES)
        _refuse_mixed_splits(self.sources, name)
        self._columns, self._encoding = Columns(columns or {}), encoding
        unused: dict[str, None] = {}
        for source in self.sources:
            parts: dict[str, list[str]] = {}
            for record in self._records(source):
                try:
                    parts = parts or self._columns.choose(record.names)
                    found = find_parts(parts, record)
                except LitModelError as error:
                    raise LitModelError(f"{record.place()}: {error}") from None
                self.append(_read(record, found))
                unused |= dict.fromkeys(unused_columns(record, found))
        if not self:
            raise LitModelError(f"{name} has no rows.")
        if unused:
            listed = ", ".join(repr(name[:40]) for name in islice(unused, 20)) + ", ..." * (len(unused) > 20)
            way_out = f"""If one belongs in the prompt, name it: --columns '{{"input": "{next(iter(unused))}"}}'"""
            warnings.warn(f"Columns of {name} that are not used: {listed}. {way_out}.", stacklevel=2)

    def place(self, index: int) -> str:
        """Where a row is, for an error."""
        records = (record for source in self.sources for record in self._records(source))
        with warnings.catch_warnings(action="ignore"):  # they were given on the first reading
            return next(islice(records, index, None)).place()

    def _records(self, source: Source) -> Iterator[Record]:
        return read_records(source, self._columns.are_in, self._encoding)


def _refuse_mixed_splits(sources: list[Source], name: str | Path) -> None:
    """A data set's folder often has its test rows beside its training rows, and those must not be learned."""
    if not (folder := Path(name).expanduser()).is_dir():
        return
    words = {file: set(re.split(r"[\W_\d]+", str(file).removeprefix(str(folder)).lower())) for file in sources}
    held_out = [file for file in sources if words[file] & {"test", "val", "valid", "validation", "dev", "eval"}]
    if 0 < len(held_out) < len(sources):
        raise LitModelError(
            f"{name} has {held_out[0]} beside its other files, and that looks like rows to test on. "
            f"Choose the files with a pattern in quotes, such as '{folder / '**' / 'train*'}'."
        )


# From the values of a row's parts to the row


class _BadValue(Exception):
    """Its arguments are the part of the row that is at fault, and the cause."""


def _read(record: Record, found: dict[str, int]) -> Row:
    try:
        return _row({part: record.values[index] for part, index in found.items()})
    except _BadValue as error:
        part, cause = error.args
        raise LitModelError(f"{record.place(found[part])}: {record.names[found[part]]!r} {cause}.") from None
    except BadChat as error:
        raise LitModelError(f"{record.place()}: {error}") from None


def _row(values: dict[str, Any]) -> Row:
    if "text" in values:
        return _text(values["text"], "text")
    given = {part: value for part, value in values.items() if not is_empty(value)}
    messages = _messages(values["messages"], "messages") if "messages" in values else _exchange(values, given)
    if not any(message["role"] == "assistant" for message in messages[1:]):
        part = "messages" if "messages" in values else "response"
        raise _BadValue(part, "has no reply from the assistant, so there is nothing to learn")

    if "system" in given:
        system = {"role": "system", "content": _text(given["system"], "system")}
        if messages[0]["role"] != "system":
            messages.insert(0, system)
        elif messages[0]["content"] != system["content"]:
            raise _BadValue("system", "differs from the system message in the conversation. Keep one")
    tools, variables = (_parsed(given.get(part), part) for part in ("tools", "chat_template_kwargs"))
    conversation = Conversation.read(messages, [tools] if isinstance(tools, dict) else tools, variables)
    for number, message in enumerate(conversation.messages, start=1):
        if message["role"] != "tool" and is_blank(message["content"]) and "tool_calls" not in message:
            cause = f"has a message {number} that is empty. Fill it in or remove the row"
            raise _BadValue("messages" if "messages" in values else "prompt", cause)
    return conversation


def _exchange(values: dict[str, Any], given: dict[str, Any]) -> list[Message]:
    """Alpaca's columns, or TRL's, whose prompt and completion may be lists of messages."""
    prompt, response = values["prompt"], values["response"]
    if _holds_messages(prompt):
        if "input" in given:
            raise _BadValue("input", "cannot follow a prompt that is a list of messages. Put it in one of them")
        questions = [message | {"weight": 0} for message in _messages(prompt, "prompt")]
    else:
        parts = [part for part in ("prompt", "input") if part in given] or ["prompt"]
        texts = [_text(values[part], part) for part in parts]
        questions = [{"role": "user", "content": "\n\n".join(texts)}]
    if _holds_messages(response) and (_holds_messages(prompt) or isinstance(response, list)):
        replies = _messages(response, "response")
    else:
        replies = [{"role": "assistant", "content": _text(response, "response")}]
    if "reasoning" in given and replies:
        replies[-1]["reasoning"] = _text(given["reasoning"], "reasoning")
    return [*_history(given.get("history", [])), *questions, *replies]


def _history(value: Any) -> list[Message]:
    pairs = _parsed(value, "history")
    if _holds_messages(pairs):
        return _messages(pairs, "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise _BadValue("history", 'must be a list of pairs, such as [["Hello", "Hi!"]]')
    turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
    return [{"role": role, "content": _text(text, "history", "has a text that ")} for role, text in turns]


def _holds_messages(value: Any) -> bool:
    if isinstance(value, str):  # a cell of a table
        return re.match(r"""\s*\[\s*{\s*["'](role|content|from)["']\s*:""", value) is not None
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _messages(value: Any, part: str) -> list[Message]:
    items = _parsed(value, part)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise _BadValue(part, 'must be a list of messages, such as [{"role": "user", "content": "Hello"}, ...]')
    messages = [_message(item, part, f"in message {number}") for number, item in enumerate(items, start=1)]
    return [message for message in messages if message["role"] != "system" or not is_empty(message["content"])]


def _message(item: dict[str, Any], part: str, where: str) -> Message:
    """From OpenAI's keys or ShareGPT's."""
    fields = {plain_name(name): value for name, value in item.items() if value is not None}
    speaker = fields.pop("role") if "role" in fields else fields.pop("from", None)
    content = fields.pop("content") if "content" in fields else fields.pop("value", "")
    role = plain_name(str(speaker))
    if role not in _ROLES:
        raise _BadValue(part, f"has the role {speaker!r} {where}. Use system, user, assistant or tool")
    if refused := [name for name in fields if name in REFUSED and not is_empty(fields[name])]:
        raise _BadValue(part, f"has {refused[0]!r} {where}, which cannot be used: {REFUSED[refused[0]]}")

    weights = {name: str(fields.pop(name)).lower() for name in _WEIGHTS if name in fields}
    for name, weight in weights.items():
        if weight not in NO + YES:
            raise _BadValue(part, f"has the {name} {weight[:20]} {where}. It must be 0 or 1")
    if any(weight in NO for weight in weights.values()):
        fields["weight"] = 0
    if role == "function_call":  # ShareGPT: one call or a list of them, after any reasoning
        thought, closed, calls = content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
        content, fields["tool_calls"] = thought + closed, calls
    if "tool_calls" in fields:
        calls = _parsed(fields["tool_calls"] or [], part)
        fields["tool_calls"] = [calls] if isinstance(calls, dict) else calls
    is_parts = isinstance(content, list) and all(isinstance(item, dict) and "type" in item for item in content)
    if _ROLES[role] == "tool" and isinstance(content, dict | list) and not (content and is_parts):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif not isinstance(content, str | list):
        content = _text(content, part, f"has a content {where} that ")
    return {"role": _ROLES[role], "content": content} | fields


def _parsed(value: Any, part: str) -> Any:
    """A table's cell holds a list or an object as JSON, and so do many data sets."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise _BadValue(part, f"is not valid JSON ({error})") from None
    if fault := json_fault(value):
        raise _BadValue(part, fault)
    return value


def _text(value: Any, part: str, subject: str = "") -> str:
    if is_blank(value):
        state = "empty" if isinstance(value, str) else "null"
        raise _BadValue(part, f"{subject}is {state}. Fill it in or remove the row")
    if isinstance(value, list | dict | bytes):
        raise _BadValue(part, f"{subject}is not text, but of type {type(value).__name__}. Write it as a string")
    return json.dumps(value) if isinstance(value, bool) else str(value)
