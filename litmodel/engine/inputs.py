"""From a prompt and its options to a checked request: tokens, stop tokens, a grammar, and how to read the reply."""

import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from litmodel.checkpoint.hf_config import GenerationDefaults
from litmodel.engine.grammar import Grammar
from litmodel.engine.lora_manager import AdapterHandle
from litmodel.engine.request import RequestState
from litmodel.engine.validation import ReplyValidator
from litmodel.errors import BadOption, ContextTooLong, LitModelError
from litmodel.files import json_fault
from litmodel.sampling import SamplingParams
from litmodel.tokenizer import Tokenizer
from litmodel.tokenizer.conversation import Conversation, read_tools
from litmodel.tokenizer.reply import HARMONY, ReplyFormat

Prompt = str | Sequence[dict[str, Any]] | Sequence[int]
_FOR_THE_TEMPLATE = ("tools", "chat_template_kwargs", "continue_final_message")
CHAT_OPTIONS = (*_FOR_THE_TEMPLATE, "sys_prompt", "tool_choice", "parallel_tool_calls")  # the others are for sampling


@dataclass(frozen=True)
class InputProcessor:
    """Makes the requests for a model or for one of its adapters, which may have a tokenizer and defaults of its own."""

    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    vocab_size: int
    adapter: AdapterHandle | None = None

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise LitModelError("This model has no tokenizer.json. Add one to its folder, or prompt with token ids.")
        return self.tokenizer

    def make_requests(
        self, prompt: Prompt, options: dict[str, Any], raw: bool, max_seq_length: int, count: int
    ) -> list[RequestState]:
        """`count` samples of one prompt, whose seeds count up. It is tokenised once, and its grammar compiled once."""
        params = self.defaults.params({name: value for name, value in options.items() if name not in CHAT_OPTIONS})
        chat = {name: options[name] for name in CHAT_OPTIONS if options.get(name) is not None}
        chat = {name: value for name, value in chat.items() if value or name not in _FOR_THE_TEMPLATE}
        if isinstance(prompt, str) and not raw and (self.require_tokenizer().chat_template or chat):
            prompt = [{"role": "user", "content": prompt}]
        is_chat = isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], dict)
        if chat and not is_chat:
            raise LitModelError(f"{min(chat)} needs the chat template, which a raw prompt does not go through.")

        tools, forced = _choose_tools(chat)
        ids = self._encode_chat(prompt, chat | {"tools": tools}) if is_chat else self._encode(prompt)
        if isinstance(ids, Sequence) and len(ids) >= max_seq_length:
            sizes = f"The prompt has {len(ids)} tokens, but the context holds {max_seq_length}"
            raise ContextTooLong(f"{sizes} (max_seq_length), the reply included. Shorten it.")
        ids = self.check_ids(ids)
        params = replace(params, max_new_tokens=min(params.max_new_tokens, max_seq_length - len(ids)))
        for name in ("logit_bias", "stop_token_ids"):
            if outside := [token for token in getattr(params, name) or () if token >= self.vocab_size]:
                raise BadOption(name, f"has the token {outside[0]}, outside the vocabulary of {self.vocab_size}")

        eos_ids = self.defaults.eos_ids | (self.tokenizer.stop_ids if self.tokenizer else set())
        if is_chat:  # a base model's settings may not list the token that its template ends a reply with
            eos_ids |= self.require_tokenizer().chat_format.stop_ids
        reply = self._reply_format(prompt, ids, tools, chat) if is_chat else ReplyFormat()
        grammar, validator = self._constraints(params, set() if params.ignore_eos else eos_ids, reply, tools, forced)
        reply = replace(reply, is_constrained=grammar is not None)
        # Text that continues other text is decoded after its end, or some tokenizers would drop the leading space.
        context = ids[-4:] if not is_chat or "continue_final_message" in chat else []
        return [
            RequestState(
                ids,
                params if params.seed is None else replace(params, seed=params.seed + sample),
                self.tokenizer,
                eos_ids,
                text_context=context,
                adapter=self.adapter,
                reply_format=reply,
                grammar=grammar and grammar.fork(),
                validator=validator,
            )
            for sample in range(count)
        ]

    def check_ids(self, tokens: Any) -> list[int]:
        ids = _as_list(tokens)
        if not ids:
            raise LitModelError("The prompt is empty.")
        if outside := [token for token in ids if not 0 <= token < self.vocab_size]:
            raise LitModelError(f"The token id {outside[0]} is outside the model's vocabulary of {self.vocab_size}.")
        return ids

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            tokenizer = self.require_tokenizer()
            return tokenizer.encode(prompt) or ([] if tokenizer.bos_id is None else [tokenizer.bos_id])
        return _as_list(prompt)

    def _encode_chat(self, messages: Any, chat: dict[str, Any]) -> list[int]:
        if "continue_final_message" in chat:
            if chat["continue_final_message"] is not True:
                raise BadOption("continue_final_message", "must be true or false")
            if isinstance(messages[-1], dict) and messages[-1].get("role") == "user":
                raise BadOption("continue_final_message", "needs messages that end with the start of the assistant's")
        if "sys_prompt" in chat:
            if not isinstance(chat["sys_prompt"], str):
                raise BadOption("sys_prompt", f"must be a string, not {chat['sys_prompt']!r}")
            messages = [{"role": "system", "content": chat["sys_prompt"]}, *messages]
        options = {name: chat[name] for name in _FOR_THE_TEMPLATE if name in chat}
        return self.require_tokenizer().encode_chat(messages, **options)

    def _reply_format(self, messages: Any, ids: list[int], tools: list[Any], chat: dict[str, Any]) -> ReplyFormat:
        tokenizer = self.require_tokenizer()
        think, calls = tokenizer.chat_format.think_markers, tokenizer.chat_format.call_format if tools else None
        is_open = may_open = False
        if think == HARMONY:  # a message that is continued is in the final channel
            may_open = "continue_final_message" not in chat
        elif think and "continue_final_message" in chat:
            begun = Conversation.read(messages[-1:]).messages[0]["content"]
            is_open = begun.rfind(think[0]) > begun.rfind(think[1])
        elif think:
            end = tokenizer.decode(ids[-16:], skip_special_tokens=False).rstrip()
            is_open, may_open = end.endswith(think[0]), not end.endswith(think)
        if not isinstance(parallel := chat.get("parallel_tool_calls", True), bool):
            raise BadOption("parallel_tool_calls", "must be true or false")
        by_name = {tool["function"]["name"]: tool["function"] for tool in tools}
        gap = tokenizer.chat_format.before_reasoning
        return ReplyFormat(think, is_open, may_open, calls, by_name, one_call=not parallel, before_reasoning=gap)

    def _constraints(
        self, params: SamplingParams, eos_ids: set[int], reply: ReplyFormat, tools: list[Any], forced: list[Any]
    ) -> tuple[Grammar | None, ReplyValidator | None]:
        answers = {name: value for name in ("json_schema", "regex") if (value := getattr(params, name)) is not None}
        if not (answers or forced):
            return None, None
        if reply.think == HARMONY and not reply.may_think:  # the prompt has opened the final channel
            if forced:
                raise BadOption("tool_choice", "cannot force a call once this model's answer has begun")
            tools = []
        if forced and reply.calls is None:
            raise BadOption("tool_choice", "cannot force a call, as litmodel does not know how this model writes one")
        if "json_schema" in answers:
            answers["json_schema"] = _as_schema(answers["json_schema"])
        answers, tools = ({}, forced) if forced else (answers, tools if reply.calls else [])
        if not all(isinstance(tool["function"].get("parameters") or {}, dict) for tool in tools):
            raise BadOption("tools", "must each have a JSON schema as their parameters")
        validator = ReplyValidator(answers, tools, must_call=bool(forced))
        return Grammar(self.require_tokenizer(), self.vocab_size, eos_ids, answers, tools, reply), validator


def _as_list(tokens: Any) -> list[int]:
    if isinstance(tokens, bytes | bytearray):  # they would pass for token ids
        raise LitModelError("The prompt is bytes. Decode it to a string.")
    try:
        return [operator.index(token) for token in tokens]
    except TypeError as error:
        raise LitModelError("A prompt is a string, a list of chat messages or a list of token ids.") from error


def _as_schema(given: Any) -> Any:
    """From a dictionary, its JSON, or a pydantic model."""
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise BadOption("json_schema", f"is not valid JSON: {error}") from error
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    if not isinstance(schema, Mapping):
        raise BadOption("json_schema", f'must be an object such as {{"type": "integer"}}, not {schema!r:.60}')
    if fault := json_fault(schema := dict(schema)):
        raise BadOption("json_schema", fault)
    return schema


def _choose_tools(chat: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The tools that the model is shown, and those of which it must call one."""
    tools = read_tools(chat.get("tools")) or []
    choice = chat.get("tool_choice", "auto")
    if choice in ("auto", "none"):
        return tools if choice == "auto" else [], []

    names = [tool["function"]["name"] for tool in tools]
    match choice:
        case "required":
            wanted = names
        case str(name) | {"function": {"name": str(name)}}:
            wanted = [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            wanted = [tool["function"]["name"] for tool in read_tools(allowed) or ()]
            if mode == "auto" and set(wanted) <= set(names):
                return [tool for tool in tools if tool["function"]["name"] in wanted], []
        case _:
            raise BadOption("tool_choice", f"must be auto, none, required or a function's name, not {choice!r:.60}")
    if not wanted or not set(wanted) <= set(names):
        asked = ", ".join(repr(name[:40]) for name in wanted if name not in names) or "a call"
        raise BadOption("tool_choice", f"asks for {asked}, but the tools are: {', '.join(names) or 'none'}")
    return tools, [tool for tool in tools if tool["function"]["name"] in wanted]
