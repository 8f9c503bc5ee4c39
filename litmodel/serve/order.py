"""From the JSON of either endpoint to a checked Order. Each parameter is used, known to be harmless or refused."""

import reprlib
from dataclasses import dataclass, fields
from typing import Any

from litmodel.errors import LitModelError
from litmodel.prompter import Prompt
from litmodel.sampling import SamplingParams
from litmodel.serve.errors import ApiError
from litmodel.serve.limits import MAX_STOP_LENGTH, MAX_STOPS, MAX_TOP_LOGPROBS

_OPTIONS = [field.name for field in fields(SamplingParams) if field.name != "max_new_tokens"]
_HARMLESS = {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"}
# Features that we lack, with the values that ask for nothing. Many clients send those unasked.
_IDLE: dict[str, list[Any]] = {
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "store": [False],
    "best_of": [1],
    "suffix": [""],
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_KINDS = {str: "a string", bool: "true or false", int: "an integer", list: "a list", dict: "an object"}


@dataclass(frozen=True, kw_only=True)
class Order:
    """What a client asks for: `n` completions of each prompt."""

    chat: bool
    model: str | None
    prompts: list[Prompt]
    n: int
    options: dict[str, Any]
    top_logprobs: int | None  # None: no log-probabilities at all. 0: only those of the chosen tokens
    echo: bool
    stream: bool
    include_usage: bool

    @property
    def n_sequences(self) -> int:
        return len(self.prompts) * self.n * self.options.get("num_beams", 1)


def read_order(body: dict[str, Any], *, chat: bool) -> Order:
    body = _given(body)  # each step below removes what it uses, so what is left at the end is what we lack
    order = Order(
        chat=chat,
        model=take(body, "model", str),
        prompts=[_messages(body)] if chat else _prompts(body),
        n=_count(body, "n", 1) or 1,
        options=_options(body),
        top_logprobs=_chat_logprobs(body) if chat else _count(body, "logprobs", 0, MAX_TOP_LOGPROBS),
        echo=not chat and bool(take(body, "echo", bool)),
        stream=bool(take(body, "stream", bool)),
        include_usage=bool(take(take(body, "stream_options", dict) or {}, "include_usage", bool)),
    )
    for name, value in body.items():
        if name not in _HARMLESS and value not in _IDLE.get(name, []):
            raise ApiError(400, f"{name} is not supported. Leave it out.", param=name, code="unsupported_parameter")
    if order.options.get("num_beams", 1) > 1 and (order.top_logprobs or (order.echo and order.top_logprobs == 0)):
        raise _wrong("num_beams", "1 for top logprobs and for a prompt's logprobs", order.options["num_beams"])
    return order


def take(body: dict[str, Any], name: str, kind: type, *, required: bool = False) -> Any:
    """Remove a parameter from the body, and check its type."""
    value = body.pop(name, None)
    if value is None and required:
        raise ApiError(400, f"{name} is required.", param=name)
    if value is not None and type(value) is not kind:
        raise _wrong(name, _KINDS[kind], value)
    return value


def _given(body: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if value is not None}


def _wrong(name: str, allowed: str, value: Any) -> ApiError:
    return ApiError(400, f"{name} must be {allowed}, not {reprlib.repr(value)}.", param=name)


def _count(body: dict[str, Any], name: str, least: int, most: int = 2**31) -> int | None:
    value = take(body, name, int)
    if value is not None and not least <= value <= most:
        raise _wrong(name, f"{least} or more" if value < least else f"at most {most}", value)
    return value


def _options(body: dict[str, Any]) -> dict[str, Any]:
    options = {name: body.pop(name) for name in _OPTIONS if name in body}
    for name, value in options.items():
        try:
            SamplingParams(**{name: value})
        except LitModelError as error:
            raise ApiError(400, str(error), param=name) from error
    stop = SamplingParams(**options).stop
    if len(stop) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stop):
        raise _wrong("stop", f"at most {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters", stop)

    old, new = _count(body, "max_tokens", 1), _count(body, "max_completion_tokens", 1)
    if old and new and old != new:
        raise _wrong("max_tokens", "left out or equal to max_completion_tokens", old)
    return options | {"max_new_tokens": new or old}


def _chat_logprobs(body: dict[str, Any]) -> int | None:
    wanted, top = take(body, "logprobs", bool), _count(body, "top_logprobs", 0, MAX_TOP_LOGPROBS)
    if top and not wanted:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    return (top or 0) if wanted else None


def _prompts(body: dict[str, Any]) -> list[Prompt]:
    def is_one(prompt: Any) -> bool:
        return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))

    given = body.pop("prompt", None)
    if is_one(given):
        return [given]
    if isinstance(given, list) and all(map(is_one, given)):
        return given
    raise _wrong("prompt", "a string, a list of token ids, or a list of either", given)


def _messages(body: dict[str, Any]) -> list[dict[str, Any]]:
    messages = take(body, "messages", list, required=True)
    if not messages or not all(isinstance(message, dict) for message in messages):
        raise _wrong("messages", "a list of one or more objects", messages)
    return [_message(_given(message), f"messages[{number}]") for number, message in enumerate(messages)]


def _message(message: dict[str, Any], where: str) -> dict[str, Any]:
    role, content = message.pop("role", None), message.pop("content", None)
    if not isinstance(role, str) or role not in _ROLES:
        raise _wrong(f"{where}.role", f"one of {', '.join(_ROLES)}", role)
    for name, value in message.items():
        if name != "name" and value != []:  # a name is the template's to use or not
            raise ApiError(400, f"{where}.{name} is not supported. Leave it out.", param=f"{where}.{name}")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise _wrong(f"{where}.content", "a string or a list of text parts", content)
    return {"role": _ROLES[role], "content": content} | ({"name": message["name"]} if "name" in message else {})


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
