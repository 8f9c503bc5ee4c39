"""Where the assistant speaks in a template's rendering of a conversation. That is what finetuning learns.

    <|im_start|>user\\nColour?<|im_end|>\\n<|im_start|>assistant\\nGreen.<|im_end|>\\n
                                                            └──────────────┘

A reply starts where generation would take over: at the end of the generation prompt, or where the rendering departs
from it. It ends where generation would stop: on the first stop token. Few templates mark these places themselves.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix

from litmodel.data.meaning import REPLY_START
from litmodel.data.messages import ROLES
from litmodel.errors import LitModelError
from litmodel.tokenizer.chat_format import MARK, ChatFormat
from litmodel.tokenizer.conversation import REASONING_KEYS, Conversation, Message, reasoning_of

Encoded = tuple[list[int], bytes]  # ids, and for each a byte that is 1 on a target

_NUMBERED_MARK = re.compile(rf"{MARK}(\d+)_")
_HIDDEN_END = f"{MARK}_end"  # stands in for a </think> that the template must not see


@dataclass(frozen=True)
class _Reply:
    """Offsets in the text of a rendering."""

    start: int
    stop_token: int | None  # where its stop token starts, if the rendering has one
    end: int


class ConversationEncoder:
    """Usually a conversation gives one example: all of its rendering, with the loss on every reply.

    Many templates show an earlier reply without its reasoning, and a few without its stop token. Some move the system
    message or the tools to the last question, so that an earlier reply would not follow the prompt that generation
    gives it. Such a reply gets an example of its own: the rendering of the conversation up to there.
    """

    def __init__(self, chat: ChatFormat, eos_id: int, max_length: int) -> None:
        self.left_out: Counter[str] = Counter()  # what the template does not render, and in how many messages
        self._chat, self._eos_id, self._max_length = chat, eos_id, max_length
        self._stop_token = re.compile(chat.tokens_pattern(chat.stop_ids))

    def encode(self, conversation: Conversation) -> list[Encoded]:
        """The examples. Replies that start beyond `max_length` are not looked for."""
        if self._chat.inline_reasoning == "doubled":
            conversation = conversation.with_messages([_reasoning_to_field(m) for m in conversation.messages])
        conversation = self._chat.prepare(conversation)
        messages = conversation.messages
        # An assistant's greeting that opens a conversation answers nothing, and is only context.
        wanted = [i for i, m in enumerate(messages) if i and m["role"] == "assistant" and m.get("weight") != 0]
        if not wanted:
            return []
        whole, left_over = self._encode_up_to(conversation, wanted)
        examples = [whole]
        while left_over:
            # A template keeps the reasoning since the last question, so a chain of tool calls shares an example.
            question = max((i for i in range(left_over[-1]) if messages[i]["role"] == "user"), default=0)
            example, still_left = self._encode_up_to(conversation, [i for i in left_over if i > question])
            examples.append(example)
            left_over = [i for i in left_over if i < question] + still_left
        return examples[::-1]

    def _encode_up_to(self, conversation: Conversation, wanted: list[int]) -> tuple[Encoded, list[int]]:
        """The example that ends with the last of the `wanted` replies, and those of them that it cannot teach."""
        rendering = _Rendering(self._chat, conversation.with_messages(conversation.messages[: wanted[-1] + 1]))
        ids = self._chat.encode([rendering.text])[0]
        is_target = bytearray()
        left_over: list[int] = []
        known = 0, 0  # an offset in the text at which a token starts, and the index of that token
        for index in wanted:
            reply = self._find(rendering, index)
            start = max(reply.start, rendering.start_of(index, after_given_start=True))
            first = self._count(rendering.text, known, start, ids)
            if first >= self._max_length:
                return (ids, bytes(is_target)), left_over
            is_last = index == wanted[-1]
            text = rendering.text[reply.start : reply.end]
            if not is_last and (
                reply.stop_token is None
                or not rendering.has_prompt_of(index)
                or self._hides_reasoning(conversation, index, text)
            ):
                left_over.append(index)
                continue

            if rendering.lacks_system:
                self.left_out["the system message"] += 1
            self._check_shown(conversation.messages[index], text)
            if reply.stop_token is None:
                closing = self._chat.closing_ids["tool_calls" in conversation.messages[index]]
                ids.append(self._eos_id if closing is None else closing)
                last = len(ids) - 1
            else:
                last = self._count(rendering.text, known, reply.end, ids) - 1
                known = reply.stop_token, last
            is_target += bytes(first - len(is_target)) + b"\1" * (last + 1 - first)
        return (ids[: len(is_target)], bytes(is_target)), left_over

    def _find(self, rendering: "_Rendering", index: int) -> _Reply:
        start, limit = rendering.start_of(index), rendering.limit_of(index)
        stop = self._stop_token.search(rendering.text, start, limit)
        return _Reply(start, stop.start(), stop.end()) if stop else _Reply(start, None, limit)

    def _count(self, text: str, known: tuple[int, int], offset: int, ids: list[int]) -> int:
        """How many of `ids` lie wholly before an offset. Going on from `known` keeps a long conversation quick."""
        start, n_before = known
        part = self._chat.encode([text[start:offset]])[0]
        return n_before + len(commonprefix([part, ids[n_before : n_before + len(part)]]))

    def _hides_reasoning(self, conversation: Conversation, index: int, text: str) -> bool:
        """Whether a reply's `text` lacks reasoning that the template would show, were that reply the last."""
        reasoning = reasoning_of(conversation.messages[index])
        if reasoning in text:
            return False
        rendering = _Rendering(self._chat, conversation.with_messages(conversation.messages[: index + 1]))
        return reasoning in rendering.text[rendering.start_of(index) :]

    def _check_shown(self, message: Message, text: str) -> None:
        if reasoning_of(message) not in text:
            self.left_out["the reasoning"] += 1
        words = message["content"].rpartition("</think>")[2].split()
        if words and words[-1] not in text:
            if "tool_calls" not in message:
                raise LitModelError("The chat template leaves out the assistant's reply, or stops before its end.")
            self.left_out["the text beside a tool call"] += 1


class _Rendering:
    """A conversation's text, and where its messages lie in it.

    We render it a second time with a mark in each message that is not the assistant's, and see where the marks land.
    """

    def __init__(self, chat: ChatFormat, conversation: Conversation) -> None:
        self._chat = chat
        if chat.inline_reasoning == "cut":  # such a template is made for prompts, and never expects to teach a reply
            *earlier, last = conversation.messages
            if "</think>" in (last["content"] or ""):
                last = last | {"content": last["content"].replace("</think>", _HIDDEN_END)}
                conversation = conversation.with_messages([*earlier, last])
        self.text = self._render(conversation)
        for marked in _ways_to_mark(conversation):
            self._marked = marked
            text, self._marks = _take_marks(self._render(self._marked))
            if text == self.text:
                break
        else:
            raise LitModelError("The chat template rewrites these messages, so the replies cannot be found in it.")
        self._prompts: dict[tuple[int, bool], tuple[str, dict[int, int]]] = {}  # only the latest is kept
        self._begin_with_the_prompt(len(conversation.messages) - 1)
        self.lacks_system = _lacks_system(conversation, _lost(self._marked, self._marks))

    def _begin_with_the_prompt(self, index: int) -> None:
        """Mistral v0.3's template shows the system message only until the reply is there. Generation's text counts."""
        prompt, marks = self._prompt_of(index, after_given_start=True)
        latest = _latest(marks)
        if latest in self._marks:
            self.text, self._marks = prompt[: marks[latest]] + self.text[self._marks[latest] :], marks

    def _render(self, conversation: Conversation) -> str:
        return self._chat.render(conversation, add_generation_prompt=False).replace(_HIDDEN_END, "</think>")

    def _prompt_of(self, index: int, after_given_start: bool = False) -> tuple[str, dict[int, int]]:
        """What generation would give the model to write this reply, and the marks in that."""
        *before, reply = self._marked.messages[: index + 1]
        continues = after_given_start and REPLY_START in reply
        if continues:
            start = {key: value for key, value in reply.items() if key != "tool_calls"}
            before.append(start | {"content": reply[REPLY_START]})
        if (index, continues) not in self._prompts:
            self._prompts = {(index, continues): _as_prompt(self._chat, self._marked.with_messages(before), continues)}
        return self._prompts[index, continues]

    def has_prompt_of(self, index: int) -> bool:
        """Whether the text up to the message before a reply is what generation would give the model."""
        prompt, marks = self._prompt_of(index)
        return self.text.startswith(prompt[: max(marks.values(), default=0)])

    def start_of(self, index: int, after_given_start: bool = False) -> int:
        """Where a reply starts. Only the text since the message before it counts, as a template may change the rest."""
        prompt, marks = self._prompt_of(index, after_given_start)
        latest = _latest(marks)
        in_prompt, in_text = (marks[latest], self._marks[latest]) if latest in self._marks else (0, 0)
        rest = prompt[in_prompt:]
        n_same = len(commonprefix([rest, self.text[in_text : in_text + len(rest)]]))
        if n_same < len(rest):  # a marker is one token, so a text that only starts like it shares none of it
            markers = re.finditer(self._chat.tokens_pattern(set(self._chat.added_tokens.values())), rest)
            n_same = next((marker.start() for marker in markers if marker.start() < n_same < marker.end()), n_same)
        return in_text + n_same

    def limit_of(self, index: int) -> int:
        """A place in the next speaker's message, which the reply cannot reach."""
        messages = self._marked.messages
        if index + 1 == len(messages):
            return len(self.text)
        if messages[index + 1]["role"] == "assistant":
            return self.start_of(index + 1)
        return self._marks[index + 1] if index + 1 in self._marks else self.limit_of(index + 1)


def check_prompt(chat: ChatFormat, conversation: Conversation, continues: bool) -> None:
    """For a prompt with no reply to learn: the template must show its messages, as it must in training."""
    for number, message in enumerate(conversation.messages, start=1):
        role = message["role"]  # many templates write out whatever role they are given, a mistyped one too
        if role not in ROLES and not (role and re.search(rf"""['"]{re.escape(role)}['"]""", chat.template)):
            cause = f"Message {number} has the role {role[:40]!r}, which the chat template does not name"
            raise LitModelError(f"{cause}. Use system, user, assistant or tool.")
    prepared = chat.prepare(conversation)
    text, _ = _as_prompt(chat, prepared, continues)
    lost = None
    for marked in _ways_to_mark(prepared):  # one lost mark proves nothing, as a template may cut an end off a message
        without_marks, marks = _as_prompt(chat, marked, continues)
        if without_marks == text:
            lost = _lost(marked, marks) if lost is None else lost & _lost(marked, marks)
            if not lost:
                return
    if lost and _lacks_system(prepared, lost):
        warnings.warn("The chat template leaves the system message out of some prompts.", stacklevel=2)


def _lacks_system(conversation: Conversation, lost: set[int]) -> bool:
    """Some templates drop it once a tool has answered, as their models expect. To drop another message is an error."""
    messages = conversation.messages
    for index in sorted(lost):
        if index or messages[0]["role"] != "system":
            raise LitModelError(f"The chat template leaves out message {index + 1}, the {messages[index]['role']}'s.")
    return bool(lost)


def _lost(marked: Conversation, marks: dict[int, int]) -> set[int]:
    """The messages that were given a mark which the rendering does not have."""
    contents = [message["content"] or "" for message in marked.messages]
    return {index for index, text in enumerate(contents) if f"{MARK}{index}_" in text} - marks.keys()


def _as_prompt(chat: ChatFormat, marked: Conversation, continues: bool) -> tuple[str, dict[int, int]]:
    return _take_marks(chat.render_unfinished(marked) if continues else chat.render(marked, add_generation_prompt=True))


def _latest(marks: dict[int, int]) -> int:
    """The message whose mark comes last in the text, or -1 if there is none."""
    return max(marks, key=marks.__getitem__, default=-1)


def _reasoning_to_field(message: Message) -> Message:
    if message["role"] != "assistant" or "reasoning_content" in message or "</think>" not in message["content"]:
        return message
    answer = message["content"].partition("</think>")[2].lstrip()
    return message | dict.fromkeys(REASONING_KEYS, reasoning_of(message)) | {"content": answer}


def _ways_to_mark(conversation: Conversation) -> Iterator[Conversation]:
    """A template may look at how a message starts and ends, or for a word in it. Some place will change nothing."""
    for share in (0.5, 1, 0):
        marked = [_marked(message, index, share) for index, message in enumerate(conversation.messages)]
        yield conversation.with_messages(marked)


def _marked(message: Message, index: int, share: float) -> Message:
    """The mark goes this `share` of the way through the content, inside the spaces that a template may trim."""
    content = message["content"]
    if message["role"] == "assistant" or not content.strip():
        return message
    at = len(content) - len(content.lstrip()) + int(share * len(content.strip()))
    return message | {"content": f"{content[:at]}{MARK}{index}_{content[at:]}"}


def _take_marks(text: str) -> tuple[str, dict[int, int]]:
    """The text without its marks, and the offset in it of each."""
    parts = _NUMBERED_MARK.split(text)
    marks, offset = {}, 0
    for before, number in zip(parts[0::2], parts[1::2], strict=False):
        offset += len(before)
        marks[int(number)] = offset
    return "".join(parts[0::2]), marks
