"""Take a reply apart as it is written: its reasoning, its content and its tool calls."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from litmodel.tokenizer.cursor import Cursor, Reading
from litmodel.tokenizer.tool_calls import CallFormat, Function, Tools, as_tool_call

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
    tools: Tools = field(default_factory=dict)
    one_call: bool = False  # the reply ends with its first
    is_constrained: bool = False  # it is a call or an answer, so what looks like a call within an answer is none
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
        self._format, self._cursor, self.n_calls = expected, Cursor(), 0
        self._call_starts = [expected.calls.start] if expected.calls else []
        self._delta: Delta = {}
        self._kinds_given: set[str] = set()
        self._spaces: list[str] = []  # white space after the text so far. Before a marker, it belongs to the format
        self._reading = self._harmony() if expected.think == HARMONY else self._reply()

    def push(self, text: str, *, is_last: bool = False, was_cut: bool = False) -> Delta:
        """What can now be said of the message. A reply `was_cut` if it ends because its tokens have run out."""
        self._delta = {}
        self._cursor.push(text)
        self._cursor.is_last, self._cursor.was_cut = is_last, was_cut
        next(self._reading, None)
        return self._delta

    def _reply(self) -> Reading[None]:
        cursor, think = self._cursor, self._format.think
        is_thinking = self._format.starts_thinking
        if think and self._format.may_think and not is_thinking:
            space = yield from cursor.spaces()
            if not (is_thinking := (yield from cursor.accept(think[0]))):
                cursor.unread(space)
        if think and is_thinking:
            yield from self._reasoning(think[1])
        if self._format.is_constrained:
            cursor.record()
            if calls := (yield from self._call()):
                return self._give_calls(calls)
            cursor.unread(cursor.recording())
        elif self._format.calls:
            return (yield from self._content_and_calls())
        yield from cursor.pass_on(partial(self._give, "content"))

    def _reasoning(self, closes: str) -> Reading[None]:
        """A call within it is only a thought, unless the reply ends there: then the model has forgotten to close it."""
        cursor, give = self._cursor, partial(self._give_but_spaces, "reasoning_content")
        yield from cursor.spaces()
        while True:
            yield from cursor.pass_on(give, closes, *self._call_starts)
            if (yield from cursor.at_end()):
                return self._give_spaces("reasoning_content")
            if (yield from cursor.accept(closes)):
                break
            cursor.record()
            calls: list[Function] = []
            while found := (yield from self._call()):
                calls += found
                yield from cursor.spaces()
                if (yield from cursor.at_end()) and not cursor.was_cut:
                    self._spaces = []
                    return self._give_calls(calls)
            give(self._no_call(closes))
        self._spaces = []
        yield from cursor.spaces()

    def _content_and_calls(self) -> Reading[None]:
        cursor, give = self._cursor, partial(self._give_but_spaces, "content")
        while True:
            yield from cursor.pass_on(give, *self._call_starts)
            if (yield from cursor.at_end()):
                return self._give_spaces("content")
            cursor.record()
            if not (calls := (yield from self._call())):
                give(self._no_call())
                continue
            self._give_calls(calls)
            after = yield from cursor.spaces()
            if (yield from cursor.at_end()):
                return None
            # The texts before and after a call keep the white space of one side between them.
            self._spaces = ["".join(self._spaces) or after] if "content" in self._kinds_given else []

    def _harmony(self) -> Reading[None]:
        cursor = self._cursor
        if not self._format.may_think:  # the prompt has opened the final channel
            yield from self._message("content")
        while True:
            header = yield from cursor.until("<|message|>")
            if (yield from cursor.at_end()):
                if not re.fullmatch(r"(assistant)?(<\|channel\|>\w*)?", header):
                    self._give("content", header)  # it is more than a header that was cut short
                return
            if re.search(r"\bto=", header):
                cursor.unread(header.removeprefix("assistant"))
                cursor.record()
                if calls := (yield from self._call()):
                    self._give_calls(calls)
                    yield from cursor.spaces()
                else:
                    cursor.unread(cursor.recording())
                yield from self._message("content")
            else:
                yield from cursor.expect("<|message|>")
                # What is not analysis is the answer, or a remark before a call.
                yield from self._message("reasoning_content" if "<|channel|>analysis" in header else "content")

    def _message(self, kind: str) -> Reading[None]:
        """The text of one of harmony's messages. It starts a new line, if an earlier one was of the same kind."""
        cursor, give = self._cursor, partial(self._give_but_spaces, kind)
        self._spaces = ["\n"] if kind in self._kinds_given else []
        while True:
            yield from cursor.pass_on(give, "<|end|>")
            if (yield from cursor.accept(_NEXT_MESSAGE)):
                return
            yield from cursor.accept("<|end|>")
            if (yield from cursor.at_end()):
                return
            give("<|end|>")

    def _call(self) -> Reading[list[Function]]:
        """The call at the cursor, or several that are written as one. Nothing, if there is none."""
        try:
            calls = self._format.calls
            return (yield from calls.read(self._cursor, self._format.tools)) if calls else []
        except ValueError:
            return []

    def _no_call(self, closes: str = "") -> str:
        """What was recorded is text after all. Returns the first part of it, and has the rest read again.

        A malformed call may have taken in the end of the reasoning, or the start of a sound call. We go back only to
        the last such start. Going back to each in turn would take quadratic time.
        """
        text, start = self._cursor.recording(), self._call_starts[0]
        at = text.find(closes) if closes else -1
        if at < 0:
            at = text.rfind(start, 1)
        if at < 0:  # it may end part of the way through a marker
            at = max(1, len(text) + 1 - max(len(start), len(closes)))
        self._cursor.unread(text[at:])
        return text[:at]

    def _give_calls(self, functions: list[Function]) -> None:
        self._cursor.recording()
        if self._format.one_call:
            functions = functions[: 0 if self.n_calls else 1]
        self.n_calls += len(functions)
        self._delta.setdefault("tool_calls", []).extend(map(as_tool_call, functions))

    def _give_but_spaces(self, kind: str, text: str) -> None:
        """Hold back the white space that the text ends with, until more text follows."""
        if words := text.rstrip():
            self._give_spaces(kind)
            self._give(kind, words)
        self._spaces.append(text[len(words) :])

    def _give_spaces(self, kind: str) -> None:
        self._give(kind, "".join(self._spaces))
        self._spaces = []

    def _give(self, kind: str, text: str) -> None:
        if text:
            self._delta[kind] = self._delta.get(kind, "") + text
            self._kinds_given.add(kind)
