"""What a record means: a conversation, in any of the shapes that people keep them in, or plain text."""

import hashlib
import json
import re
import warnings
from collections.abc import Iterator
from datetime import date, time, timedelta
from functools import cached_property
from itertools import islice
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

from litmodel.data.columns import NO, REFUSED, YES, Columns, find_parts, is_empty, refuse_media, unused_columns
from litmodel.data.reader import read_records
from litmodel.data.records import Record, is_blank, plain_name
from litmodel.data.sources import ROW_SUFFIXES, Source, find_sources, in_memory
from litmodel.errors import BadOption, LitModelError
from litmodel.files import json_fault
from litmodel.tokenizer.conversation import Conversation, Message


class Preference(NamedTuple):
    """For DPO: the same prompt with each of two replies."""

    chosen: str | Conversation
    rejected: str | Conversation


class Question(NamedTuple):
    """For GRPO: a prompt with no reply."""

    conversation: Conversation
    prompt: Any  # for the reward function: text if the row has text, and otherwise messages
    columns: dict[str, Any]  # the row's others, which go to the reward function too


Row = str | Conversation | Preference | Question  # in a conversation, a reply with "weight": 0 is only context

EXAMPLE_FILE = Path(__file__).with_name("example.jsonl")  # model-written answers in the voice of a ship's captain
EXAMPLE_PAIRS = EXAMPLE_FILE.with_name("example_pairs.jsonl")  # short ones, chosen over the default model's own

_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {"function_call": "assistant", "observation": "tool", "function": "tool", "ipython": "tool"}
_WEIGHTS = ("weight", "train", "training", "loss")  # each trainer's name for whether a reply is learned


class Rows(list[Row]):
    """The rows of a source. Each file's first row sets its shape. `columns` is {our name: the file's name}."""

    def __init__(
        self, data: Any, columns: dict[str, str] | None = None, encoding: str | None = None, objective: str = "sft"
    ) -> None:
        if isinstance(data, str | Path):
            self.name, self.sources = str(data), find_sources(data, ROW_SUFFIXES)
            _refuse_mixed_splits(self.sources, data)
        else:
            self.sources = [in_memory(data)]
            self.name = str(self.sources[0])
        self.objective, name = objective, self.name
        self._columns, self._encoding = Columns(columns or {}, objective), encoding
        unused: dict[str, None] = {}
        for source in self.sources:
            parts: dict[str, list[str]] = {}
            for record in self._records(source):
                try:
                    parts = parts or self._columns.choose(record.names)
                    found = find_parts(parts, record)
                except LitModelError as error:
                    raise LitModelError(f"{record.place()}: {error}") from None
                self.append(_read(record, found, objective))
                if objective == "grpo":
                    refuse_media(record)
                else:
                    unused |= dict.fromkeys(unused_columns(record, found))
        if not self:
            raise LitModelError(f"{name} has no rows.")
        if unused:
            listed = ", ".join(repr(name[:40]) for name in islice(unused, 20)) + ", ..." * (len(unused) > 20)
            way_out = f"""If one belongs in the prompt, name it: --columns '{{"input": "{next(iter(unused))}"}}'"""
            warnings.warn(f"Columns of {name} that are not used: {listed}. {way_out}.", stacklevel=2)

    @cached_property
    def conversations(self) -> list[Conversation]:
        parts = (part for row in self for part in (row if isinstance(row, tuple) else [row]))
        return [part for part in parts if isinstance(part, Conversation)]

    @property
    def reward_columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self if isinstance(row, Question) for name in row.columns))

    def fingerprint_of_columns(self) -> str:
        """A hash of what the reward function gets beside the prompts, if it gets anything."""
        columns = [row.columns for row in self if isinstance(row, Question)]
        text = json.dumps(columns, default=lambda value: type(value).__name__)
        return hashlib.sha256(text.encode()).hexdigest() if columns else ""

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


def _read(record: Record, found: dict[str, int], objective: str) -> Row:
    values = {part: record.values[index] for part, index in found.items()}
    given = {part: value for part, value in values.items() if not is_empty(value)}
    try:
        if objective == "grpo":
            columns = dict(zip(record.names, record.values, strict=True))
            columns = {plain_name(name): value for name, value in columns.items()} | columns  # under both spellings
            return _question(values, given, {name: value for name, value in columns.items() if name != "prompt"})
        return _preference(values, given) if objective == "dpo" else _demonstration(values, given)
    except _BadValue as error:
        part, cause = error.args
        part = part if part in found else "chosen"
        raise LitModelError(f"{record.place(found[part])}: {record.names[found[part]]!r} {cause}.") from None
    except BadOption as error:
        raise LitModelError(f"{record.place()}: {error}") from None


def _demonstration(values: dict[str, Any], given: dict[str, Any]) -> Row:
    if "text" in values:
        return _text(values["text"], "text")
    messages = _context(values, given) + ([] if "messages" in values else _response(values, given))
    if not any(message["role"] == "assistant" for message in messages[1:]):
        part = "messages" if "messages" in values else "response"
        raise _BadValue(part, "has no reply from the assistant, so there is nothing to learn")
    return _conversation(messages, values, given)


def _preference(values: dict[str, Any], given: dict[str, Any]) -> Preference:
    """`chosen` and `rejected` are the replies to a prompt, or else each has the prompt in it."""
    has_prompt = not {"prompt", "messages"}.isdisjoint(values) or "input" in given
    if not has_prompt and not _holds_messages(values["chosen"]):
        if beside := sorted(given.keys() - {"chosen", "rejected"}):
            raise _BadValue(beside[0], "needs a prompt beside it, or replies that are lists of messages")
        return Preference(_text(values["chosen"], "chosen"), _text(values["rejected"], "rejected"))

    context = _context(values, given) if has_prompt else []
    chosen, rejected = _reply(values["chosen"], "chosen"), _reply(values["rejected"], "rejected")
    if any(side[0]["role"] != "assistant" for side in (chosen, rejected)):
        n_shared = 0
        while n_shared < min(len(chosen), len(rejected)) - 1 and chosen[n_shared] == rejected[n_shared]:
            n_shared += 1
        shared, chosen, rejected = chosen[:n_shared], chosen[n_shared:], rejected[n_shared:]
        said = [message["content"] for message in shared]
        if any(message["content"] not in said for message in context):
            raise _BadValue("chosen", "is a whole conversation, and that lacks a message of the row's prompt")
        context = shared
    for part, reply in (("chosen", chosen), ("rejected", rejected)):
        if not context or reply[0]["role"] != "assistant" or reply[-1]["role"] != "assistant":
            raise _BadValue(part, "must be the assistant's reply to a prompt that chosen and rejected share")
    context = [message | {"weight": 0} for message in context]
    return Preference(*(_conversation(context + reply, values, given) for reply in (chosen, rejected)))


def _question(values: dict[str, Any], given: dict[str, Any], columns: dict[str, Any]) -> Question:
    """A reply that ends a conversation is no part of the prompt. The reward function finds it in its column."""
    messages = _context(values, given)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise _BadValue("messages" if "messages" in values else "prompt", "has no message to reply to")
    conversation = _conversation(messages, values, given)
    is_text = "prompt" in values and not _holds_messages(values["prompt"])
    plain = [{key: value for key, value in message.items() if key != "weight"} for message in conversation.messages]
    return Question(conversation, messages[-1]["content"] if is_text else plain, columns)


def _conversation(messages: list[Message], values: dict[str, Any], given: dict[str, Any]) -> Conversation:
    """The messages, with the row's system message, tools and template variables."""
    if "system" in given:
        system = {"role": "system", "content": _text(given["system"], "system")}
        if messages[0]["role"] != "system":
            messages = [system, *messages]
        elif messages[0]["content"] != system["content"]:
            raise _BadValue("system", "differs from the system message in the conversation. Keep one")
    tools, variables = (_parsed(given.get(part), part) for part in ("tools", "chat_template_kwargs"))
    conversation = Conversation.read(messages, [tools] if isinstance(tools, dict) else tools, variables)
    for number, message in enumerate(conversation.messages, start=1):
        if message["role"] != "tool" and is_blank(message["content"]) and "tool_calls" not in message:
            cause = f"has a message {number} that is empty. Fill it in or remove the row"
            raise _BadValue("messages" if "messages" in values else "prompt", cause)
    return conversation


def _context(values: dict[str, Any], given: dict[str, Any]) -> list[Message]:
    """A conversation; or Alpaca's columns up to the response; or TRL's prompt, which may be a list of messages."""
    if "messages" in values:
        return _messages(values["messages"], "messages")
    if _holds_messages(values.get("prompt")):
        if "input" in given:
            raise _BadValue("input", "cannot follow a prompt that is a list of messages. Put it in one of them")
        questions = [message | {"weight": 0} for message in _messages(values["prompt"], "prompt")]
    else:
        parts = [part for part in ("prompt", "input") if part in given] or ["prompt"]
        texts = [_text(values[part], part) for part in parts]
        questions = [{"role": "user", "content": "\n\n".join(texts)}]
    return [*_history(given.get("history", [])), *questions]


def _response(values: dict[str, Any], given: dict[str, Any]) -> list[Message]:
    response = values["response"]
    if _holds_messages(response) and (_holds_messages(values["prompt"]) or isinstance(response, list)):
        replies = _messages(response, "response")
    else:
        replies = [{"role": "assistant", "content": _text(response, "response")}]
    if "reasoning" in given and replies:
        replies[-1]["reasoning"] = _text(given["reasoning"], "reasoning")
    return replies


def _reply(value: Any, part: str) -> list[Message]:
    """A text, a message, or a list of messages."""
    if isinstance(value, dict):
        value = [value]
    if _holds_messages(value) and (messages := _messages(value, part)):
        return messages
    return [{"role": "assistant", "content": _text(value, part)}]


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
    if not isinstance(value, str | Number | date | time | timedelta):
        raise _BadValue(part, f"{subject}is not text, but of type {type(value).__name__}. Write it as a string")
    return json.dumps(value) if isinstance(value, bool) else str(value)
