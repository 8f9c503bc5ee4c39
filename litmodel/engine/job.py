"""A request as the engine sees it, and the sequences that it is made of: one, or one for each beam."""

from dataclasses import dataclass, field

from litmodel.completion import Transcript
from litmodel.lora_bank import Resident

Choices = list[tuple[int, float]]  # tokens with their log-probabilities, the likeliest first


@dataclass(eq=False)
class Job:
    transcript: Transcript
    adapter: Resident | None = None  # holding it keeps its weights in the bank
    score_from: int | None = None  # also give the log-probability of each prompt token from this index (1 or more) on
    n_alternatives: int = 0  # and this many of the likeliest tokens at each scored or generated position
    last_token: int | None = None  # makes a job that only scores: this follows the prompt, and is scored but never run

    scores: list[float] = field(default_factory=list)
    alternatives: list[Choices] = field(default_factory=list)  # for the scored tokens, and then the generated ones
    pieces: list[str] = field(default_factory=list)  # the text that each generated token let through; often ""
    error: Exception | None = None

    @property
    def done(self) -> bool:
        return self.error is not None or self.transcript.completion.finish_reason is not None

    @property
    def max_length(self) -> int:
        """The most tokens that it will have in the cache. Its last token is chosen but never run."""
        return len(self.transcript.prompt) + self.transcript.params.max_new_tokens - 1

    def add(self, token: int, logprob: float) -> None:
        self.pieces.append(self.transcript.add(token, logprob))


@dataclass(eq=False)
class Sequence:
    job: Job
    tokens: list[int]
    n_cached: int = 0  # the keys and values of this many tokens are in `pages`
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # what names each of its full pages, for others to find
    salt: bytes = b""  # all that keys and values depend on besides the tokens
    paused: bool = False  # a beam that waits for its siblings

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed: the last one, unless the prompt is being scored."""
        job = self.job
        if job.score_from is None or (to_score := job.score_from + len(job.scores)) >= len(job.transcript.prompt):
            return len(self.tokens) - 1
        return to_score - 1
