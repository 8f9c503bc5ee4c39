"""What a client may send, and the shape of an error. Each parameter is used, known to be harmless or refused."""

import reprlib
from dataclasses import fields
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from litmodel.errors import LitModelError
from litmodel.sampling import SamplingParams
from litmodel.serve.limits import MAX_STOP_LENGTH, MAX_STOPS, MAX_TOP_LOGPROBS
from litmodel.tokenizer.conversation import REASONING_KEYS

_SAMPLING = [field.name for field in fields(SamplingParams) if field.name != "max_new_tokens"]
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
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "function_call", *REASONING_KEYS)
# pydantic's kinds of error, and what the value must be instead.
_MUST_BE = {
    "string_type": "a string",
    "bool_type": "true or false",
    "int_type": "an integer",
    "model_type": "an object",
    "dict_type": "an object",
    "list_type": "a list",
    "greater_than_equal": "{ge} or more",
    "less_than_equal": "at most {le}",
}


class ApiError(LitModelError):
    """An error with its HTTP status, and the parameter that is at fault if there is one."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        """A null counts as left out. The first mistake is raised as an ApiError."""
        try:
            return cls.model_validate(_without_nulls(body))
        except ValidationError as error:
            first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else "The body"
        if first["type"] == "missing":
            raise ApiError(400, f"{name} is required.", param=name)
        if name in cls.model_fields and (description := cls.model_fields[name].description):
            raise _wrong(name, description, body[name])
        must_be = _MUST_BE.get(first["type"], "valid").format(**first.get("ctx", {}))
        raise _wrong(".".join(map(str, first["loc"])) or name, must_be, first["input"])

    @property
    def others(self) -> dict[str, Any]:
        """The parameters that are not fields."""
        return self.model_extra or {}


class AdapterRequest(_Body):
    name: str
    source: str


class _StreamOptions(_Body):
    include_usage: bool | None = None


class GenerationRequest(_Body):
    """What both endpoints share. A client asks for `n` completions of each prompt."""

    is_chat: ClassVar[bool]

    model: str | None = None
    n: int = Field(1, ge=1, le=2**31)
    max_tokens: int | None = Field(None, ge=1, le=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, le=2**31)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def n_top_logprobs(self) -> int | None:
        """None asks for no log-probabilities at all, and 0 for only those of the chosen tokens."""
        raise NotImplementedError

    @property
    def echoes(self) -> bool:
        return False

    @property
    def sampling(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that were given. That class checks them, so they are not repeated here."""
        return {name: self.others[name] for name in _SAMPLING if name in self.others}

    @property
    def chat_options(self) -> dict[str, Any]:
        return {}

    @property
    def n_sequences(self) -> int:
        return len(self.prompts) * self.n * self.sampling.get("num_beams", 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, value in self.others.items():
            if name in _SAMPLING:
                try:
                    SamplingParams(**{name: value})
                except LitModelError as error:
                    raise ApiError(400, str(error), param=name) from error
            elif name not in _HARMLESS and value not in _IDLE.get(name, []):
                raise ApiError(400, f"{name} is not supported. Leave it out.", param=name, code="unsupported_parameter")

        params = SamplingParams(**self.sampling)
        if len(params.stop) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in params.stop):
            raise _wrong("stop", f"at most {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters", params.stop)
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise _wrong("max_tokens", "left out or equal to max_completion_tokens", self.max_tokens)
        if params.num_beams > 1 and (self.n_top_logprobs or (self.echoes and self.n_top_logprobs == 0)):
            raise _wrong("num_beams", "1 for top logprobs and for a prompt's logprobs", params.num_beams)
        return self


class CompletionRequest(GenerationRequest):
    is_chat = False

    prompt: str | list[int] | list[str | list[int]] = Field(
        description="a string, a list of token ids, or a list of either"
    )
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            return self.prompt
        return [self.prompt]

    @property
    def n_top_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class ChatCompletionRequest(GenerationRequest):
    is_chat = True

    messages: list[dict[str, Any]] = Field(min_length=1, description="a list of one or more objects")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # clients of other servers turn it off to continue a message

    @property
    def chat_options(self) -> dict[str, Any]:
        return {
            "tools": None if self.others.get("tool_choice") == "none" else self.tools,
            "chat_template_kwargs": self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
        }

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def n_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @field_validator("messages")
    @classmethod
    def _read_messages(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [_message(_without_nulls(message), f"messages[{index}]") for index, message in enumerate(messages)]

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.add_generation_prompt == self.continue_final_message:
            raise _wrong("add_generation_prompt", "the opposite of continue_final_message", self.add_generation_prompt)
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self


def _message(given: dict[str, Any], where: str) -> dict[str, Any]:
    """Only the fields and the role are checked here. `Conversation.read` checks the rest, as it does for everyone."""
    for name, value in given.items():
        if name not in _MESSAGE_FIELDS and value != []:
            raise ApiError(400, f"{where}.{name} is not supported. Leave it out.", param=f"{where}.{name}")
    if not isinstance(role := given.get("role"), str) or role not in _ROLES:
        raise _wrong(f"{where}.role", f"one of {', '.join(_ROLES)}", role)
    return {name: given[name] for name in _MESSAGE_FIELDS if name in given} | {"role": _ROLES[role]}


def _without_nulls(body: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if value is not None}


def _wrong(name: str, must_be: str, value: Any) -> ApiError:
    return ApiError(400, f"{name} must be {must_be}, not {reprlib.repr(value)}.", param=name)
