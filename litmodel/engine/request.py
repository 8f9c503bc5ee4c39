"""The state of one request: what was asked, what has been generated so far, and when it ends."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from litmodel.engine.lora_manager import AdapterHandle
from litmodel.errors import LitModelError
from litmodel.sampling import SamplingParams
from litmodel.tokenizer import Tokenizer
from litmodel.tokenizer.stream import TextStream

TokenLogprobs = list[tuple[int, float]]  # tokens, each with its log-probability


@dataclass
class Completion:
    """What was generated for one prompt."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)  # the new tokens, with the EOS if one ended it
    logprobs: list[float] = field(default_factory=list)  # by the model itself, before temperature and filters
    finish_reason: Literal["stop", "length", "cancelled"] | None = None  # None while it is being written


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

    def __post_init__(self) -> None:
        if self.params.stop and self.tokenizer is None:
            raise LitModelError("Stop strings need a tokenizer, and this model has none.")
        if self.params.ignore_eos:
            self.eos_ids = ()
        self.completion = Completion()
        self.pieces: list[str] = []  # the text that each new token added, which is often ""
        self.prompt_logprobs: list[float] = []
        self.top_logprobs: list[TokenLogprobs] = []  # for the scored tokens, and then for the new ones
        self.error: Exception | None = None
        self._text = self._new_text_stream()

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
        if at_eos or len(out.tokens) == self.params.max_new_tokens:
            piece += text.flush() if text else ""
            out.finish_reason = "stop" if at_eos else "length"
        if text and text.stopped:
            out.finish_reason = "stop"
        out.text += piece
        self.pieces.append(piece)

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
        text = self._new_text_stream() if self.params.stop else None
        if text is None:
            return False
        for token in tokens:
            text.push(token)
        return text.stopped

    def _new_text_stream(self) -> TextStream | None:
        return TextStream(self.tokenizer, self.params.stop, self.text_context) if self.tokenizer else None


@dataclass(eq=False)
class Sequence:
    """What the scheduler runs. A request has one sequence, or one for each beam."""

    request: RequestState
    tokens: list[int]
    n_cached: int = 0  # the keys and values of this many tokens are in `pages`
    pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of its full pages, for prefix caching
    salt: bytes = b""  # all that keys and values depend on besides the tokens
    paused: bool = False  # a beam that waits for its siblings

    @property
    def adapter_id(self) -> int:
        return self.request.adapter.id if self.request.adapter else 0

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed: the last one, unless the prompt is being scored."""
        request = self.request
        if request.score_from is not None:
            next_to_score = request.score_from + len(request.prompt_logprobs)
            if next_to_score < len(request.prompt):
                return next_to_score - 1
        return len(self.tokens) - 1
