"""What a client may send, and the shape of an error. Each parameter is used, known to be harmless or refused."""

import reprlib
from dataclasses import fields
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from litmodel.errors import LitModelError
from litmodel.sampling import SamplingParams
from litmodel.serve.limits import MAX_STOP_LENGTH, MAX_STOPS, MAX_TOP_LOGPROBS
from litmodel.tokenizer.chat_template import variables_of
from litmodel.tokenizer.conversation import REASONING_KEYS

_SAMPLING = [field.name for field in fields(SamplingParams) if field.name not in ("max_new_tokens", "logits_processor")]
# These are for OpenAI's own bookkeeping or speed, and cannot change what is generated.
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# Features that we lack, or that the endpoint lacks, with the values that ask for nothing. Many clients send those.
_IDLE: dict[str, list[Any]] = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "best_of": [1],
    "suffix": [""],
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "function_call", *REASONING_KEYS)
_HARMLESS_IN_A_MESSAGE = ("annotations", "parsed", "cache_control")  # clients send a reply back as they hold it
# pydantic's kinds of error, and what the value must be instead.
_MUST_BE = {
    "string_type": "a string",
    "bool_type": "true or false",
    "int_type": "an integer",
    "model_type": "an object",
    "dict_type": "an object",
    "list_type": "a list",
    "literal_error": "{expected}",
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


class _JsonSchema(_Body):
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class _ResponseFormat(_Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None


class GenerationRequest(_Body):
    """What both endpoints share. A client asks for `n` completions of each prompt."""

    is_chat: ClassVar[bool]

    model: str | None = None
    n: int = Field(1, ge=1, le=2**31)
    max_tokens: int | None = Field(None, ge=1, le=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, le=2**31)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat()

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
        given = {name: self.others[name] for name in _SAMPLING if name in self.others}
        if given.get("top_k") == -1:  # how other servers spell "off"
            given["top_k"] = 0
        if given.get("top_p") == 0 and given["top_p"] is not False:  # the least that keeps a token: the likeliest
            given["top_p"] = 1e-9
        if self.response_format.type != "text":
            given["json_schema"] = (self.response_format.json_schema or _JsonSchema()).schema_
        return given

    def chat_options(self, template: str | None) -> dict[str, Any]:
        return {}

    @property
    def n_sequences(self) -> int:
        return len(self.prompts) * self.n * self.sampling.get("num_beams", 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, value in self.others.items():
            if name in _SAMPLING:
                try:
                    SamplingParams(**{name: self.sampling[name]})
                except LitModelError as error:
                    raise ApiError(400, str(error), param=name) from error
            elif name not in _HARMLESS and value not in _IDLE.get(name, []):
                raise ApiError(400, f"{name} is not supported. Leave it out.", param=name, code="unsupported_parameter")

        if self.response_format.type != "text" and {"json_schema", "regex"} & self.others.keys():
            raise ApiError(400, "Give one of response_format, json_schema and regex.", param="response_format")
        if self.response_format.type == "json_schema" and self.response_format.json_schema is None:
            raise ApiError(400, "response_format.json_schema is required.", param="response_format")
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
    max_tokens: int | None = Field(None, ge=0, le=2**31)  # with `echo`, 0 only scores the prompt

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
    tool_choice: str | dict[str, Any] = Field("auto", description="auto, none, required or a function")
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def chat_options(self, template: str | None) -> dict[str, Any]:
        """An effort goes to a template that reads one. To one that has only a switch, it means on or off."""
        effort = self.reasoning_effort
        spellings = {"reasoning_effort": effort, "enable_thinking": effort not in ("none", "minimal")}
        variables = {
            name: value for name, value in spellings.items() if effort and name in variables_of(template or "")
        }
        return {
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": variables | self.chat_template_kwargs,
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
        if any(tool.get("type", "function") != "function" for tool in self.tools):
            raise ApiError(400, "tools must all be of the type function.", param="tools")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self


def _message(given: dict[str, Any], where: str) -> dict[str, Any]:
    """Only the fields and the role are checked here. `Conversation.read` checks the rest, as it does for everyone."""
    for name, value in given.items():
        if name not in (*_MESSAGE_FIELDS, *_HARMLESS_IN_A_MESSAGE) and value != []:
            raise ApiError(400, f"{where}.{name} is not supported. Leave it out.", param=f"{where}.{name}")
    if not isinstance(role := given.get("role"), str) or role not in _ROLES:
        raise _wrong(f"{where}.role", f"one of {', '.join(_ROLES)}", role)
    for call in given["tool_calls"] if isinstance(given.get("tool_calls"), list) else ():
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            call["function"].pop("parsed_arguments", None)  # the official client's own copy of them
    return {name: given[name] for name in _MESSAGE_FIELDS if name in given} | {"role": _ROLES[role]}


def _without_nulls(body: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if value is not None}


def _wrong(name: str, must_be: str, value: Any) -> ApiError:
    return ApiError(400, f"{name} must be {must_be}, not {reprlib.repr(value)}.", param=name)
