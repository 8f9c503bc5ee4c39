"""A conversation as chat templates take it. Python, data files and HTTP clients all go through `Conversation.read`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from litmodel.errors import BadOption
from litmodel.files import json_fault

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # each template reads one of these

_EXAMPLE = '{"role": "user", "content": "Hello"}'
_CALL = '{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}'
_TOOL = '{"type": "function", "function": {"name": "add", "description": "...", "parameters": {...}}}'
_OUR_VARIABLES = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]  # each has a `role` and a `content` that are strings
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # chat_template_kwargs, such as enable_thinking

    @staticmethod
    def read(messages: Any, tools: Any = None, chat_template_kwargs: Any = None) -> "Conversation":
        if not isinstance(messages, list | tuple) or not messages:
            raise BadOption("messages", f"must be a list of one or more messages, such as [{_EXAMPLE}]")
        checked = [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
        _require_json("messages", checked)
        return Conversation(checked, read_tools(tools), read_variables(chat_template_kwargs))

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return Conversation(messages, self.tools, self.variables)


def reasoning_of(message: Message) -> str:
    """From its own field, or from the <think> block that the content starts with."""
    thought, closed, _ = (message["content"] or "").partition("</think>")
    inline = thought.rpartition("<think>")[2] if closed else ""
    return (message.get("reasoning_content") or inline).strip()


def _read_message(given: Any, where: str) -> Message:
    """Fields that we do not know are passed on, as the template may. A null counts as left out."""
    if not isinstance(given, Mapping):
        raise BadOption(where, f"must have a role and a content, as in {_EXAMPLE}")
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise BadOption(f"{where}.role", "must be a string, such as user or assistant")

    calls = message.pop("tool_calls", [])
    if "function_call" in message:  # OpenAI's older spelling
        calls = calls or [message["function_call"]]
        del message["function_call"]
    if not isinstance(calls, list | tuple):
        raise BadOption(f"{where}.tool_calls", f"must be a list such as [{_CALL}]")
    if calls:
        message["tool_calls"] = [_read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]

    thoughts = [message.pop(key) for key in REASONING_KEYS if key in message]
    content = message.get("content", "" if calls or thoughts else None)
    if isinstance(content, list | tuple):
        thoughts += [part.get("thinking", part.get("text")) for part in content if _kind(part) == "thinking"]
        texts = [(index, part) for index, part in enumerate(content) if _kind(part) != "thinking"]
        content = "".join(_text_of(part, f"{where}.content[{index}]") for index, part in texts)
    if not isinstance(content, str):
        raise BadOption(f"{where}.content", "must be a string or a list of text parts")
    message["content"] = content

    if not all(isinstance(thought, str) for thought in thoughts):
        raise BadOption(where, "has reasoning that is not a string")
    if len(set(thoughts) - {""}) > 1:
        raise BadOption(where, "has two different texts for its reasoning. Keep one")
    if any(thoughts):
        message |= dict.fromkeys(REASONING_KEYS, max(thoughts))
    if (calls or any(thoughts)) and message["role"] != "assistant":
        raise BadOption(where, "has tool calls or reasoning, which only the assistant's messages may have")
    return message


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else None


def _text_of(part: Any, where: str) -> str:
    if isinstance(part, Mapping) and isinstance(part.get("text"), str):
        return part["text"]
    kind = f", and this is of type {_kind(part)!r}" if _kind(part) else ""
    raise BadOption(where, f'must be a text part, such as {{"type": "text", "text": "Hello"}}{kind}')


def _read_call(call: Any, where: str) -> dict[str, Any]:
    """OpenAI writes the arguments as a string of JSON, and templates take them as a mapping."""
    call = _as_function(call, where, _CALL)
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, Mapping):
        raise BadOption(where, "has arguments that are not a JSON object")
    return call | {"function": {**call["function"], "arguments": dict(arguments)}}


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    """Checked, and each inside OpenAI's wrapper. None if there are none, as templates expect."""
    if not isinstance(tools, list | tuple | None):
        raise BadOption("tools", f"must be a list such as [{_TOOL}]")
    checked = [_as_function(tool, f"tools[{index}]", _TOOL) for index, tool in enumerate(tools or ())]
    _require_json("tools", checked)
    return checked or None


def _as_function(item: Any, where: str, example: str) -> dict[str, Any]:
    """A tool or a call, inside OpenAI's wrapper. Many data sets leave that out."""
    if isinstance(item, Mapping) and "function" not in item:
        outside = {"id": item["id"]} if "id" in item else {}
        function = {key: value for key, value in item.items() if key not in ("id", "type")}
        item = outside | {"type": "function", "function": function}
    named = item["function"] if isinstance(item, Mapping) else None
    if not isinstance(named, Mapping) or not isinstance(named.get("name"), str):
        raise BadOption(where, f"must name a function, as in {example}")
    return {**item, "type": item.get("type") or "function"}


def read_variables(given: Any) -> dict[str, Any]:
    """chat_template_kwargs, checked."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise BadOption("chat_template_kwargs", 'must be a mapping such as {"enable_thinking": false}')
    if taken := [name for name in given if name in _OUR_VARIABLES]:
        raise BadOption("chat_template_kwargs", f"cannot set {taken[0]}")
    _require_json("chat_template_kwargs", variables := dict(given))
    return variables


def _require_json(name: str, value: Any) -> None:
    if fault := json_fault(value):
        raise BadOption(name, fault)
