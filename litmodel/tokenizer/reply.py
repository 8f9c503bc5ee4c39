"""Take a reply apart as it is written: its reasoning, its content and its tool calls."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from litmodel.tokenizer.tool_calls import CallFormat, Function, as_tool_call

Delta = dict[str, Any]  # a part of a message: some of "reasoning_content", "content" and "tool_calls"

# Harmony is the format of gpt-oss. A reply is a row of messages, each with a header that names its channel:
#     <|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>Hello.
HARMONY = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
_NEXT_MESSAGE = "<|end|><|start|>"

# What models write around their reasoning. The last is Gemma 4's.
THINK_MARKERS = HARMONY, ("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")


@dataclass(frozen=True)
class ReplyFormat:
    """What to look for in one reply. By default nothing, and all of it is content."""

    think: tuple[str, str] | None = None  # the markers around reasoning
    starts_thinking: bool = False  # the prompt has opened it
    may_think: bool = False  # the reply may open it
    calls: CallFormat | None = None
    tools: dict[str, Function] = field(default_factory=dict)  # by name
    one_call: bool = False  # the reply ends with its first
    before_reasoning: str = ""  # white space that a grammar must let the model write before it opens that

    @property
    def markers(self) -> tuple[str, ...]:
        in_headers = ("<|constrain|>",) if self.think == HARMONY else ()
        return *(self.think or ()), *in_headers, *(self.calls.markers if self.calls else ())

    @property
    def before_answer(self) -> tuple[str, ...]:
        """What a grammar must let the model write before its answer."""
        return ("<|channel|>", "final", "<|message|>") if self.think == HARMONY and self.may_think else ()


class ReplyParser:
    """Text goes in piece by piece. What may yet turn out to be a marker or a call is held back until that is known."""

    def __init__(self, expected: ReplyFormat) -> None:
        self._format, self._held, self.n_calls = expected, "", 0
        self._state = self._in_reasoning if expected.starts_thinking else self._at_start
        self._trims = expected.starts_thinking  # white space after a marker belongs to the format
        self._has_content = self._has_reasoning = False
        self._before_call = ""  # white space, which is content only if the call turns out not to be one
        self._delta: Delta = {}
        self._is_last = False

    def push(self, text: str, *, is_last: bool = False) -> Delta:
        """What can now be said of the message."""
        self._held += text
        self._delta, self._is_last = {}, is_last
        while self._state():  # each returns whether it has handed over to another
            pass
        return self._delta

    def _at_start(self) -> bool:
        if self._format.think == HARMONY:
            self._state = self._in_header if self._format.may_think else self._in_answer
            return True
        if self._format.think and self._format.may_think:
            opens, text = self._format.think[0], self._held.lstrip()
            if text.startswith(opens):
                return self._go(self._in_reasoning, text.removeprefix(opens))
            if opens.startswith(text) and not self._is_last:
                return False
        self._state = self._in_content
        return True

    def _in_reasoning(self) -> bool:
        assert self._format.think
        rest = self._give_until(self._format.think[1], "reasoning_content")
        return rest is not None and self._go(self._in_content, rest)

    def _in_content(self) -> bool:
        calls = self._format.calls
        if calls and calls.start:
            rest = self._give_until(calls.start, "content")
            self._before_call = "" if rest is None else self._held.partition(calls.start)[0]
            return rest is not None and self._go(self._in_call, rest, trims=False)
        if calls and not self._has_content:
            if self._held.lstrip().startswith("{"):
                return self._go(self._in_call, self._held, trims=False)
            if not self._held.strip() and not self._is_last:
                return False
        self._give("content", self._held)
        self._held = ""
        return False

    def _in_call(self) -> bool:
        calls = self._format.calls
        assert calls
        found = self._first_call(calls)
        if found is None:
            if not self._is_last:
                return False
            text, end, rest = self._held.partition(calls.end) if calls.end else (self._held, "", "")
            self._give("content", self._before_call + calls.start + text + end)  # it was only text
            return self._go(self._in_content, rest, trims=False)
        functions, rest = found
        self._give_calls(functions)
        return self._go(self._in_content, rest)

    def _first_call(self, calls: CallFormat) -> tuple[list[Function], str] | None:
        """And the text after it. An argument may spell the marker that ends a call, so each of those is tried."""
        held = self._held
        ends = [marker.span() for marker in re.finditer(re.escape(calls.end), held)] if calls.end else []
        for start, stop in ends + [(len(held), len(held))] * self._is_last:
            with suppress(ValueError):
                return calls.read(held[:start], self._format.tools), held[stop:]
        return None

    # A reply in harmony goes through the next four states, and none of those above.

    def _in_header(self) -> bool:
        header, found, body = self._held.partition("<|message|>")
        if not found:
            if self._is_last and not re.fullmatch(r"(assistant)?(<\|channel\|>\w*)?", header):
                self._give("content", header)  # it is more than a header that was cut short
            return False
        if re.search(r"\bto=", header):
            return self._go(self._in_message_to_tool, self._held.removeprefix("assistant"), trims=False)
        if "<|channel|>analysis" in header:
            return self._go(self._in_analysis, "\n" * self._has_reasoning + body, trims=False)
        return self._go(self._in_answer, "\n" * self._has_content + body, trims=False)  # or a remark before a call

    def _in_analysis(self) -> bool:
        return self._give_message("reasoning_content")

    def _in_answer(self) -> bool:
        return self._give_message("content")

    def _in_message_to_tool(self) -> bool:
        message, found, rest = self._held.partition(_NEXT_MESSAGE)
        if not (found or self._is_last):
            return False
        if calls := self._format.calls:
            with suppress(ValueError):
                self._give_calls(calls.read(message.partition(calls.start)[2], self._format.tools))
                return self._go(self._in_header, rest, trims=False)
        self._give("content", message)  # it was no call of a function
        return self._go(self._in_header, rest, trims=False)

    def _give_message(self, kind: str) -> bool:
        if self._is_last:
            self._held = self._held.removesuffix("<|end|>")
        rest = self._give_until(_NEXT_MESSAGE, kind)
        return rest is not None and self._go(self._in_header, rest, trims=False)

    def _give_calls(self, functions: list[Function]) -> None:
        if self._format.one_call:
            functions = functions[: 0 if self.n_calls else 1]
        self.n_calls += len(functions)
        self._delta["tool_calls"] = self._delta.get("tool_calls", []) + [as_tool_call(each) for each in functions]

    def _go(self, state: Any, rest: str, trims: bool = True) -> bool:
        self._state, self._held, self._trims = state, rest, trims
        return True

    def _give_until(self, marker: str, kind: str) -> str | None:
        """Give out the text before the marker. Returns what follows it, if it has come."""
        text, found, rest = self._held.partition(marker)
        if not (found or self._is_last):
            n_partial = max(n for n in range(len(marker)) if text.endswith(marker[:n]))
            text = text[: len(text) - n_partial]
        if found or not self._is_last:
            text = text.rstrip()
        self._give(kind, text)
        self._held = self._held[len(text) :]
        return rest if found else None

    def _give(self, kind: str, text: str) -> None:
        if text := text.lstrip() if self._trims else text:
            self._delta[kind] = self._delta.get(kind, "") + text
            self._trims = False
            self._has_content |= kind == "content"
            self._has_reasoning |= kind == "reasoning_content"
