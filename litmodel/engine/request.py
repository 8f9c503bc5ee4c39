"""The state of one request: what was asked, what has been generated so far, and when it ends."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from litmodel.engine.logits_processors import Allowed, LogitsProcessors
from litmodel.engine.lora_manager import AdapterHandle
from litmodel.engine.speculation import Draft
from litmodel.engine.validation import ReplyValidator
from litmodel.errors import LitModelError
from litmodel.sampling import SamplingParams
from litmodel.tokenizer import Tokenizer
from litmodel.tokenizer.reply import Delta, ReplyFormat, ReplyParser
from litmodel.tokenizer.stream import TextStream

TokenLogprobs = list[tuple[int, float]]  # tokens, each with its log-probability

PENDING = -1  # stands for a token that the device has been asked to draw, until the host has read it


@dataclass
class Completion:
    """What was generated for one prompt.

    `text` is all that the model wrote. In a chat, that is also taken apart: into `reasoning`, `content` and
    `tool_calls`. A call is in OpenAI's form, with its arguments as a dictionary.
    """

    text: str = ""
    tokens: list[int] = field(default_factory=list)  # the new tokens, with the EOS if one ended it
    logprobs: list[float] = field(default_factory=list)  # by the model itself, before temperature and filters
    finish_reason: Literal["stop", "length", "cancelled"] | None = None  # None while it is being written

    def __post_init__(self) -> None:
        self.reasoning, self.content = "", self.text
        self.tool_calls: list[dict[str, Any]] = []

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to add to the conversation."""
        parts = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {name: part for name, part in parts.items() if part}


@dataclass(eq=False)
class RequestState:
    """Writes one prompt's Completion as its tokens arrive. Without a tokenizer it has tokens but no text."""

    prompt: list[int]
    params: SamplingParams
    tokenizer: Tokenizer | None = None
    eos_ids: Collection[int] = ()
    _: KW_ONLY
    text_context: list[int] = field(default_factory=list)  # the tokens that the new text is decoded after
    adapter: AdapterHandle | None = None  # holding the handle keeps the adapter's weights loaded
    score_from: int | None = None  # also score each prompt token from this index (1 or more) on
    n_top_logprobs: int = 0  # also list this many of the likeliest tokens at each position
    last_token: int | None = None  # for a request that only scores: it follows the prompt, and is never run
    only_scores: bool = False  # it ends with its prompt
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    grammar: Allowed | None = None
    validator: ReplyValidator | None = None
    draft: Draft | None = None
    sibling_number: int = 0  # how many requests its client sent together with it, and before it

    def __post_init__(self) -> None:
        if self.params.stop and self.tokenizer is None:
            raise LitModelError("Stop strings need a tokenizer, and this model has none.")
        self.eos_ids = {*(() if self.params.ignore_eos else self.eos_ids), *(self.params.stop_token_ids or ())}
        self.logits_processors = LogitsProcessors.of(self.params, len(self.prompt), self.grammar)
        self.completion = Completion()
        self.pieces: list[str] = []  # the text that each new token added, which is often ""
        self.deltas: list[Delta] = []  # and what each added to the message
        self.prompt_logprobs: list[float] = []
        self.top_logprobs: list[TokenLogprobs] = []  # for the scored tokens, and then for the new ones
        self.error: Exception | None = None
        self._text = self._new_text_stream(self.text_context)
        self._parser = ReplyParser(self.reply_format)

    @property
    def done(self) -> bool:
        return self.error is not None or self.completion.finish_reason is not None

    @property
    def max_length(self) -> int:
        """The most tokens that it will have in the cache. Its last token is chosen but never run."""
        return len(self.prompt) + self.params.max_new_tokens - 1

    def add(self, token: int, logprob: float) -> None:
        """Record a new token, and the text that can now be shown."""
        out, text = self.completion, self._text
        out.tokens.append(token)
        out.logprobs.append(logprob)
        at_eos = token in self.eos_ids
        piece = text.push(token) if text and not at_eos else ""
        finish_reason: Any = None
        if at_eos or len(out.tokens) == self.params.max_new_tokens:
            if text:
                piece += text.flush()
            finish_reason = "stop" if at_eos else "length"
        if text and text.stopped:
            finish_reason = "stop"

        out.text += piece
        delta: Delta = {}
        if piece or finish_reason:
            delta = self._parser.push(piece, is_last=finish_reason is not None, was_cut=finish_reason == "length")
        if delta:
            out.reasoning += delta.get("reasoning_content", "")
            out.content += delta.get("content", "")
            out.tool_calls += delta.get("tool_calls", [])
            if self.reply_format.one_call and self._parser.n_calls:
                finish_reason = finish_reason or "stop"
        if self.validator:  # before anyone is given the call, or is told that the reply is whole
            for call in delta.get("tool_calls", ()):
                self.validator.check_call(call)
            if finish_reason == "stop" and not out.tool_calls:
                self.validator.check_answer(out.content, not at_eos or token in (self.params.stop_token_ids or ()))
        self.deltas.append(delta)
        self.pieces.append(piece)
        out.finish_reason = finish_reason
        if finish_reason and self.draft:
            self.draft.close()

    def follow(self, tokens: Iterable[tuple[int, float]]) -> Iterator[str]:
        """Add tokens until the completion ends, and yield the piece of text of each."""
        for token, logprob in tokens:
            self.add(token, logprob)
            yield self.pieces[-1]
            if self.done:
                return

    def would_end(self, tokens: list[int]) -> bool:
        """For beam search: whether a completion of these tokens would end at the last of them."""
        if tokens[-1] in self.eos_ids or len(tokens) == self.params.max_new_tokens:
            return True
        if not self.params.stop:
            return False
        # A stop string must end in the last token, and so spans no more tokens than it has bytes.
        first = max(0, len(tokens) - max(len(string.encode(errors="replace")) for string in self.params.stop) - 4)
        text: Any = self._new_text_stream([*self.text_context, *tokens[max(0, first - 4) : first]][-4:])
        for token in tokens[first:]:
            text.push(token)
        return text.stopped

    def _new_text_stream(self, context: list[int]) -> TextStream | None:
        markers = self.reply_format.markers
        return TextStream(self.tokenizer, self.params.stop, context, markers) if self.tokenizer else None


@dataclass(eq=False, slots=True)
class Sequence:
    """What the scheduler runs. A request has one sequence, or one for each beam."""

    request: RequestState
    tokens: list[int]
    n_cached: int = 0  # the keys and values of this many tokens are in `pages`
    pages: dict[tuple[int, int], int] = field(default_factory=dict)  # by group and entry of its table (paging.py)
    room_until: int = 0  # before this position, its tokens go on pages that are already its own
    state_row: int | None = None  # its row of the recurrent layers' states, while it has pages
    hashes: list[bytes] = field(default_factory=list)  # of its full pages, for prefix caching
    salt: bytes = b""  # all that keys and values depend on besides the tokens
    is_stale: bool = False  # the model has changed since some of its pages were written, so none may be shared
    paused: bool = False  # a beam that waits for its siblings
    priority: int = 0  # its place in the line: the lowest goes first
    guesses: list[int] = field(default_factory=list)  # a draft's, which this step runs after the tokens
    slot: int | None = None  # its row of the tables on the device (tables.py)
    slot_pages: dict[tuple[int, int], int] = field(default_factory=dict)  # its pages, as that row has them

    # Every step asks these of every sequence, so they are worked out once.
    adapter_id: int = field(init=False)
    penalised: bool = field(init=False)
    needs_logits: bool = field(init=False)  # on the host. Otherwise the device draws its tokens by itself
    max_length: int = field(init=False)

    def __post_init__(self) -> None:
        request = self.request
        self.adapter_id = request.adapter.id if request.adapter else 0
        self.penalised = request.params.repetition_penalty != 1
        scores = request.score_from is not None or request.last_token is not None or request.only_scores
        chooses_on_host = request.logits_processors or request.params.num_beams > 1
        self.needs_logits = bool(scores or request.n_top_logprobs or chooses_on_host)
        self.max_length = request.max_length

    @property
    def is_running(self) -> bool:
        """Whether it has been admitted. With a window of one token, it may still hold no page between two steps."""
        return self.n_cached > 0 or bool(self.pages)

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed: the last one, unless the prompt is being scored."""
        request = self.request
        if request.score_from is not None:
            next_to_score = request.score_from + len(request.prompt_logprobs)
            if next_to_score < len(request.prompt):
                return next_to_score - 1
        return len(self.tokens) - 1
