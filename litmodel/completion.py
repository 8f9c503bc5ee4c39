"""From chosen tokens to a result: its text, and when and why it ends."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from litmodel.errors import LitModelError
from litmodel.sampling import SamplingParams
from litmodel.text.text_stream import TextStream
from litmodel.tokenizer import Tokenizer


@dataclass
class Completion:
    """What was generated for one prompt."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)  # the new tokens, with the EOS if one ended it
    logprobs: list[float] = field(default_factory=list)  # by the model itself, before temperature and filters
    finish_reason: Literal["stop", "length", "cancelled"] | None = None  # None while it is being written


class Transcript:
    """Writes one prompt's Completion as its tokens arrive. Without a tokenizer it has tokens but no text."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        eos_ids: Collection[int],
        context: Sequence[int] = (),
    ) -> None:
        if params.stop and tokenizer is None:
            raise LitModelError("Stop strings need a tokenizer, and this model has none.")
        self.prompt, self.params = prompt, params
        self.completion = Completion()
        self.eos_ids = () if params.ignore_eos else eos_ids
        self.tokenizer, self._context = tokenizer, context
        self._text = TextStream(tokenizer, params.stop, context) if tokenizer else None

    def add(self, token: int, logprob: float) -> str:
        """Record a token, and return the text that can now be shown."""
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
        return piece

    def would_end(self, tokens: list[int]) -> bool:
        """Whether a completion that reached all but the last of these tokens would end at the last."""
        if tokens[-1] in self.eos_ids or len(tokens) == self.params.max_new_tokens:
            return True
        if not (self.params.stop and self.tokenizer):
            return False
        text = TextStream(self.tokenizer, self.params.stop, self._context)
        for token in tokens:
            text.push(token)
        return text.stopped

    def follow(self, tokens: Iterable[tuple[int, float]]) -> Iterator[str]:
        """Take tokens until the completion ends. Yields once a token, with "" where nothing can be shown yet."""
        for token, logprob in tokens:
            yield self.add(token, logprob)
            if self.completion.finish_reason:
                return
