"""What a chat template does with a conversation: its turn markers, how it ends a reply, and what it leaves out.

A template is a program that states none of this, so we render small conversations with it, and look at the text.
"""

import json
import re
import secrets
import warnings
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

from litmodel.errors import BadOption, LitModelError
from litmodel.files import json_fault
from litmodel.tokenizer.chat_template import render, variables_of
from litmodel.tokenizer.chatglm import ChatGLMVocabulary
from litmodel.tokenizer.conversation import REASONING_KEYS, Conversation, Message
from litmodel.tokenizer.json_vocabulary import JsonVocabulary
from litmodel.tokenizer.reply import HARMONY, THINK_MARKERS, ReplyFormat, ReplyParser
from litmodel.tokenizer.tool_calls import FORMATS, LLAMA, CallFormat

# Texts that no message holds, and that come through any template unchanged.
# Put inside a marker's name, the first makes that plain text, and encoding removes it. Digits have no upper case.
ESCAPE = f"{secrets.randbelow(10**30):030}"
MARK = f"M{secrets.token_hex(12)}M"  # shows where in the rendering something went

_WAY_OUT = "Choose a model whose template has tools, or give one that has, such as --chat_template chatml"
_QUESTION, _ANSWER = {"role": "user", "content": MARK}, {"role": "assistant", "content": MARK}
_FUNCTION = {"name": "f", "arguments": {"x": MARK}}
_CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "123456789", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "content": MARK, "name": "f", "tool_call_id": "123456789"}

_SYSTEM_INTO_USER = r"""
{%- if messages | length > 1 and messages[0].role == 'system' %}
    {%- set content = messages[0].content + '\n\n' + messages[1].content %}
    {%- set messages = [dict(messages[1], content=content)] + messages[2:] | list %}
{%- endif %}
"""
_DEFAULT_SYSTEM = (
    "{#- The system message that this model was trained with. A conversation's own takes its place. #}\n"
    "{%- if messages[0].role != 'system' %}\n"
    "    {%- set messages = [{'role': 'system', 'content': TEXT}] + messages | list %}\n"
    "{%- endif %}\n"
)


class ChatFormat:
    """One template with one vocabulary. Get it from `Tokenizer.chat_format`."""

    def __init__(
        self, template: str, vocabulary: JsonVocabulary | ChatGLMVocabulary, stop_ids: set[int], now: datetime | None
    ) -> None:
        self.template, self._vocabulary, self._stop_ids, self._now = template, vocabulary, stop_ids, now
        self.added_tokens = vocabulary.added_tokens()

    def prepare(self, conversation: Conversation) -> Conversation:
        """Escape the markers in a conversation, and refuse it if the template would leave out its tool use."""
        for name in conversation.variables.keys() - variables_of(self.template) if conversation.variables else ():
            warnings.warn(f"The chat template does not use {name[:40]!r} of chat_template_kwargs.", stacklevel=2)
        if self.think_markers == HARMONY:
            conversation = _for_harmony(conversation)
        tools = _escape(_escape(conversation.tools, self._markers), self._names_of_tags)
        variables = _escape(conversation.variables, self._markers)
        escaped = Conversation(list(map(self._escape_message, conversation.messages)), tools, variables)
        try:
            self._require_tool_use(escaped)
        except LitModelError:
            with suppress(LitModelError):
                self._require_tool_use(as_sent := _in_openai_form(escaped))
                return as_sent
            if self._asks_for_calls_in_text:
                self._require_tool_use(as_text := _with_calls_as_text(escaped))
                return as_text
            raise
        return escaped

    def render(self, conversation: Conversation, *, add_generation_prompt: bool) -> str:
        has_system = any(message["role"] == "system" for message in conversation.messages[:1])
        return self._render(
            self.template_with_system if has_system else self.template, conversation, add_generation_prompt
        )

    def _render(self, template: str, conversation: Conversation, add_generation_prompt: bool) -> str:
        variables = {"documents": None} | self._vocabulary.named_tokens | conversation.variables
        variables |= {"messages": conversation.messages, "tools": conversation.tools}
        return render(template, variables | {"add_generation_prompt": add_generation_prompt}, self._now)

    @cached_property
    def template_with_system(self) -> str:
        """Some templates refuse a system message, and some leave it out. For those, it joins the first question."""
        with suppress(LitModelError):
            chats = (Conversation([{"role": "system", "content": text}, _QUESTION]) for text in "ab")
            if len({self._render(self.template, chat, add_generation_prompt=True) for chat in chats}) == 2:
                return self.template
        return _SYSTEM_INTO_USER + self.template

    def with_sys_prompt(self, text: str) -> str:
        """The template, with a system message for every conversation that has none. An empty text takes it away.

        Any program that runs the template then uses the message too.
        """
        if fault := json_fault(text):
            raise BadOption("sys_prompt", fault)
        if text != _escape(text, self._markers_but_tags):  # a template's own text cannot be escaped
            raise BadOption("sys_prompt", "spells a marker of the chat format. Give it as a column named system")
        before, after = map(re.escape, _DEFAULT_SYSTEM.split("TEXT"))
        template = re.sub(rf"\A{before}.*{after}", "", self.template)
        if not text.strip():
            return template
        # The text is cut after each bracket, so that a tag in it is not taken for one that the template writes.
        pieces = [json.dumps(piece, ensure_ascii=False) for piece in re.split(r"(?<=[<\[])", text)]
        takes_system = ChatFormat(template, self._vocabulary, self._stop_ids, self._now).template_with_system
        return _DEFAULT_SYSTEM.replace("TEXT", f"[{', '.join(pieces)}] | join") + takes_system

    def render_unfinished(self, conversation: Conversation) -> str:
        """The text up to the end of the last message's content, for the model to go on from."""
        *earlier, last = conversation.messages
        if last.get("tool_calls"):
            raise BadOption("continue_final_message", "cannot continue a message that has tool calls")
        marked = last | {"content": f"{last['content']}{MARK} "}  # the space shows whether the template trims
        text = self.render(conversation.with_messages([*earlier, marked]), add_generation_prompt=False)
        text, found, rest = text.rpartition(MARK)
        if not found:
            raise BadOption(
                "continue_final_message", "cannot be used, as the chat template leaves out the last message"
            )
        return text if rest.startswith(" ") or not last["content"] else text.rstrip()

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The ids of renderings. Nothing is added to them, as a template writes its own BOS if it wants one."""
        if any(ESCAPE in text for text in texts):
            return self._vocabulary.encode_escaped(texts, ESCAPE)
        return self._vocabulary.encode(texts, False)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token that the template ends a reply with, if it writes one. The model need not stop on it."""
        between_turns = self._tokens_in(self._between(_QUESTION, _ANSWER, _QUESTION))
        any_marker = self.tokens_pattern(set(self._tokens_in(self.closing_text)))
        until_next_turn = re.split(rf"(?:{any_marker})(?=\w)", self.closing_text)[0]  # a marker before a role's name
        closing = self._tokens_in(until_next_turn)
        always = [token for token in closing if token in between_turns] or closing
        return next((token for token in always if token in self._stop_ids), always[-1] if always else None)

    @cached_property
    def stop_ids(self) -> set[int]:
        """The tokens that end a reply in this format."""
        # gpt-oss and Gemma 4 end a call with a token of its own, which a model's settings may not list.
        after_call = [self.added_tokens.get(name) for name in ("<|call|>", "<|tool_response>") if name in self.template]
        return self._stop_ids | {token for token in (self.end_of_turn, *after_call) if token is not None}

    @cached_property
    def closing_text(self) -> str:
        """What the template writes after the last reply."""
        return self._probe(_QUESTION, _ANSWER)[-1]

    @cached_property
    def closing_ids(self) -> dict[bool, int | None]:
        """The token to end a reply with where the template writes none, by whether the reply calls a tool.

        GLM's models, for one, end a reply by opening the next speaker's turn.
        """
        gaps = {False: self._between(_QUESTION, _ANSWER, _QUESTION), True: self._between(_QUESTION, _CALL, _RESULT)}
        found = {calls: [t for t in self._tokens_in(gap) if t in self.stop_ids] for calls, gap in gaps.items()}
        return {calls: next(iter(tokens or found[False]), self.end_of_turn) for calls, tokens in found.items()}

    @cached_property
    def inline_reasoning(self) -> Literal["kept", "cut", "doubled"]:
        """What becomes of a <think> block in the content of the last reply."""
        reply = {"role": "assistant", "content": f"<think>\nHmm.\n</think>\n\n{MARK}"}
        before_answer = self._between(_QUESTION, reply)
        if before_answer.count("<think>") > 1 or before_answer.count("</think>") > 1:
            return "doubled"
        if "Hmm." in before_answer or not before_answer:
            return "kept"
        return "doubled" if "</think>" in before_answer else "cut"

    @cached_property
    def think_markers(self) -> tuple[str, str] | None:
        """What the model writes around its reasoning, if it has any."""
        for place in (self.template, self.added_tokens):
            for opens, closes in THINK_MARKERS:
                if opens.removesuffix("thought") in place:  # Gemma 4's token, without the channel's name
                    return opens, closes
        return None

    @cached_property
    def before_reasoning(self) -> str:
        """GLM-4.5's prompt leaves it to the model to break the line before <think>."""
        with suppress(LitModelError):
            prompt = self.render(Conversation([_QUESTION]), add_generation_prompt=True).rpartition(MARK)[2]
            if self._between(_QUESTION, _ANSWER).startswith(f"{prompt}\n<think>"):
                return "\n"
        return ""

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The first format that reads back a call as the template writes it."""
        tool = {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}, "required": []}}
        call = _CALL | {
            "tool_calls": [{"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"x": "y"}}}]
        }
        try:
            conversation = self.prepare(Conversation([_QUESTION, call], [{"type": "function", "function": tool}]))
            text = self.render(conversation, add_generation_prompt=False).rpartition(MARK)[2]
        except LitModelError:
            return None
        for each in FORMATS:
            # Where no marker starts a call, only "parameters" tells Llama's format from any other that holds JSON.
            if each.start not in text or (each is LLAMA and '"parameters"' not in text):
                continue
            parser = ReplyParser(ReplyFormat(calls=each, tools={"f": tool}))
            calls = parser.push(text, is_last=True).get("tool_calls", [])
            if [call["function"] for call in calls] == [{"name": "f", "arguments": {"x": "y"}}]:
                return each
        return None

    @property
    def _asks_for_calls_in_text(self) -> bool:
        """SmolLM3's template tells the model how to write a call, and then renders only a message's content."""
        return "<tool_call>" in self.template and "tool_calls" not in self.template

    def tokens_pattern(self, ids: set[int]) -> str:
        """A regular expression for those of these tokens that a text can spell."""
        names = sorted((name for name, id_ in self.added_tokens.items() if id_ in ids), key=len, reverse=True)
        return "|".join(map(re.escape, names)) or "(?!)"

    @cached_property
    def _turn_markers(self) -> set[str]:
        """BOS, the stop tokens, and the tokens that the template puts between turns."""
        ids = set(self._tokens_in(" ".join(self._probe(_QUESTION, _ANSWER, _QUESTION)[1:])))
        ids |= self.stop_ids | set(self._tokens_in(self._vocabulary.named_tokens.get("bos_token", "")))
        return {name for name, id_ in self.added_tokens.items() if id_ in ids}

    @cached_property
    def _special(self) -> set[str]:
        return {name for name, id_ in self.added_tokens.items() if not self._vocabulary.decode([id_], True)}

    @cached_property
    def _own_markers(self) -> set[str]:
        """All the tokens that mean something in this format: around turns, reasoning, tools, calls and results."""
        system = {"role": "system", "content": MARK}
        probes = [*self._probe(system, _QUESTION), *self._probe(_QUESTION, _CALL, _RESULT), *self._probe(_QUESTION)]
        of_calls = [marker for each in FORMATS for marker in each.markers]
        text = "\n".join([self.template, *probes, *(self.think_markers or ()), *of_calls])
        # An added token may also be an ordinary word, such as the name of a role.
        tags = {name for name in self.added_tokens if name in self._special or re.fullmatch(r"<.+>|\[.+]", name)}
        return self._turn_markers | {name for name in tags if name in text}

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """What is escaped in every field, but for the content of the system and of the assistant."""
        return _first_character_of(self._own_markers | self._special)

    @cached_property
    def _markers_but_tags(self) -> re.Pattern[str]:
        """What is escaped there. Data sets write reasoning and calls into those two, and teach tokens of their own."""
        tags = self._own_markers - self._special - self._turn_markers
        around_reasoning = "" if self.think_markers == HARMONY else "".join(self.think_markers or ())
        tags |= {name for name in self._own_markers if name in around_reasoning or "think" in name.lower()}
        return _first_character_of(self._own_markers - tags)

    @cached_property
    def _names_of_tags(self) -> re.Pattern[str]:
        """Also escaped in tools. Qwen3-Coder's template writes any key of a schema as a tag, so it adds the <."""
        names = {name.lstrip("</").removesuffix(">") for name in self._own_markers | self._special if name[0] == "<"}
        names -= {"", "type", "function", "name", "description", "parameters", "properties"}  # templates look these up
        return re.compile(rf"\A/?(?:{'|'.join(map(re.escape, sorted(names))) or '(?!)'})(?=>|\Z)")

    def _escape_message(self, message: Message) -> Message:
        in_content = self._markers_but_tags if message["role"] in ("system", "assistant") else self._markers
        return {key: _escape(item, in_content if key == "content" else self._markers) for key, item in message.items()}

    def _require_tool_use(self, conversation: Conversation) -> None:
        """Give each tool, call and result a mark, and look for all of them in the rendering."""
        kind_of: dict[str, str] = {}

        def mark(kind: str) -> str:
            kind_of[text := f"{MARK}{len(kind_of)}_"] = kind
            return text

        def renamed(item: dict[str, Any], kind: str) -> dict[str, Any]:
            return item | {"function": {**item["function"], "name": item["function"]["name"] + mark(kind)}}

        def marked(message: Message) -> Message:
            if "tool_calls" in message:
                return message | {
                    "tool_calls": [renamed(call, "one of their tool calls") for call in message["tool_calls"]]
                }
            return message | {"content": mark("one of their tool results")} if message["role"] == "tool" else message

        tools = [renamed(tool, "the tools") for tool in conversation.tools] if conversation.tools else None
        messages = [marked(message) for message in conversation.messages]
        if kind_of:
            text = self.render(Conversation(messages, tools, conversation.variables), add_generation_prompt=False)
            shown = set(re.findall(rf"{MARK}\d+_", text))
            if left_out := [kind for text, kind in kind_of.items() if text not in shown]:
                field = "tools" if left_out[0] == "the tools" else "messages"
                raise BadOption(field, f"cannot be used, as the chat template leaves out {left_out[0]}. {_WAY_OUT}")

    def _probe(self, *messages: Message) -> list[str]:
        """What the template writes before, between and after the contents. Nothing, if it refuses them."""
        try:
            parts = self.render(Conversation(list(messages)), add_generation_prompt=False).split(MARK)
        except LitModelError:
            return [""]
        return parts if len(parts) > len(messages) else [""]

    def _between(self, *messages: Message) -> str:
        """What it writes between the last two."""
        parts = self._probe(*messages)
        return parts[-2] if len(parts) > 1 else ""

    def _tokens_in(self, text: str) -> list[int]:
        """The added tokens, but for runs of spaces, which some vocabularies have among them."""
        added = set(self.added_tokens.values())
        ids = [token for token in self.encode([text])[0] if token in added]
        return [token for token in ids if self._vocabulary.decode([token], False).strip()]


def _first_character_of(markers: set[str]) -> re.Pattern[str]:
    """Also of the start of one at the end of a text, as the template may complete it: with > after a name, say."""
    if not markers:
        return re.compile("(?!)")
    firsts = re.escape("".join({name[0] for name in markers}))
    starts = {name[:n] for name in markers if name[0] in "<[" for n in range(1, len(name))}
    whole, unfinished = ("|".join(map(re.escape, sorted(texts))) or "(?!)" for texts in (markers, starts))
    return re.compile(rf"(?=[{firsts}])(?={whole}|(?:{unfinished})\s*\Z).", re.DOTALL)


def _escape(value: Any, markers: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return markers.sub(rf"\g<0>{ESCAPE}", value)
    if isinstance(value, dict):
        return {_escape(key, markers): _escape(item, markers) for key, item in value.items()}
    return [_escape(item, markers) for item in value] if isinstance(value, list | tuple) else value


def _for_harmony(conversation: Conversation) -> Conversation:
    """gpt-oss's template needs a description of each tool. Before a call, it shows reasoning or content, never both."""

    def convert(message: Message) -> Message:
        if not (message.get("tool_calls") and message["content"] and message.get("thinking")):
            return message
        both = f"{message['thinking']}\n{message['content']}"
        return message | dict.fromkeys(REASONING_KEYS, both) | {"content": ""}

    def described(tool: dict[str, Any]) -> dict[str, Any]:
        return tool | {"function": {**tool["function"], "description": tool["function"].get("description") or ""}}

    tools = [described(tool) for tool in conversation.tools] if conversation.tools else None
    return Conversation([convert(message) for message in conversation.messages], tools, conversation.variables)


def _in_openai_form(conversation: Conversation) -> Conversation:
    """DeepSeek's templates take a call's arguments only as a string, and its empty content only as None."""

    def convert(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = []
        for call in message["tool_calls"]:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        return message | {"content": message["content"] or None, "tool_calls": calls}

    return conversation.with_messages([convert(message) for message in conversation.messages])


def _with_calls_as_text(conversation: Conversation) -> Conversation:
    def convert(message: Message) -> Message:
        parts = [message["content"]] if message["content"] else []
        for call in message.get("tool_calls", ()):
            function = {name: call["function"][name] for name in ("name", "arguments")}
            parts.append(f"<tool_call>\n{json.dumps(function, ensure_ascii=False, default=str)}\n</tool_call>")
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": "\n".join(parts)}

    return conversation.with_messages([convert(message) for message in conversation.messages])
