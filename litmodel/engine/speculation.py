"""Speculative decoding: guess the next few tokens cheaply, and have the model check all of them in one step.

A decode step is bound by reading the weights, so one for five tokens costs little more than one for a single token.

    run       [last] [guess 1] [guess 2] [guess 3]
    choose       a       b         c         d          a stands. If it is guess 1, so does b; and so on

Each token is chosen from the model's own logits, with a draw that depends only on the seed and the position. So the
text is the same as with no guesses, sampled or greedy, and a wrong guess costs only time. This is verification by exact
match, where the papers use rejection sampling, which keeps only the distribution the same.

The plain loop and the engine each run the guesses in their own way, and both ask `Draft.verify` which of them stand.
"""

from array import array
from itertools import takewhile

from torch import Tensor

from litmodel.config import Config
from litmodel.engine.fast_decode import FastDecode, make_cache
from litmodel.engine.staleness import ChangeDetector
from litmodel.errors import LitModelError
from litmodel.generate import decode, prefill
from litmodel.model import GPT, KVCache
from litmodel.sampling import SamplingMetadata, SamplingParams

MOST_GUESSES = 7
FEW_SEQUENCES = 4  # with more in a batch, a step is bound by arithmetic, and guesses would only slow it
_LONGEST_BACKOFF = 32  # a step with guesses can cost two plain ones, so a draft that is never right then costs 3%


def check_can_rewind(config: Config, role: str) -> None:
    """Both the model and a draft model must be able to take a wrong guess back."""
    if config.is_recurrent:
        raise LitModelError(
            f"Speculative decoding must take wrong guesses back, and the {role} has recurrent layers "
            f"({config.recurrent}), whose state cannot be rewound. Leave out draft."
        )


class Draft:
    """The guesses for one request. It makes more while they are right, and backs off further each time all fail."""

    def __init__(self) -> None:
        self.n_steps = self.n_guessed = self.n_accepted = 0  # n_steps counts those that had guesses
        self._length = 3  # how many tokens to guess
        self._steps_to_skip = self._backoff = 0  # after a step in which every guess was wrong: now, and next time
        self._unverified: list[tuple[int, Tensor]] = []  # each guess, and the logits after it
        self._n_proposed = 0

    def propose(self, tokens: list[int], count: int, params: SamplingParams) -> list[int]:
        """Up to `count` tokens that may come next. Override this for a new way to guess."""
        raise NotImplementedError

    def guess(self, model: GPT, tokens: list[int], limit: int, params: SamplingParams) -> list[int]:
        """At most `limit` guesses that the model can check."""
        config, count = model.config, min(limit, self._length)
        check_can_rewind(config, "model")
        self._steps_to_skip -= 1
        if self._steps_to_skip >= 0 or count < 1:
            return []
        # Where LongRoPE changes its angles, the cache is made anew, so no guess may reach across.
        if config.rotates_as_long(len(tokens)) != config.rotates_as_long(len(tokens) + count):
            return []
        try:
            guesses = self.propose(tokens, count, params)
        except LitModelError as error:
            raise LitModelError(f"The draft failed, so leave it out or choose another. {error}") from error
        return list(takewhile(lambda token: 0 <= token < config.vocab_size, guesses))

    def start_verifying(self, guesses: list[int], logits: Tensor) -> None:
        """The model has run these guesses, and `logits` has a row for what follows each."""
        self._unverified = list(zip(guesses, logits, strict=True))
        self._n_proposed = len(guesses)

    def verify(self, token: int) -> Tensor | None:
        """If the token just chosen is the next guess, the (vocab_size,) logits after it. If not, the guesses end.

        The keys of wrong guesses stay in the cache, beyond `input_pos_maxp1`, until they are overwritten.
        """
        if not self._unverified:
            return None
        guess, logits = self._unverified[0]
        is_right = token == guess
        if is_right:
            del self._unverified[0]
        if not (is_right and self._unverified):
            self._record(self._n_proposed, n_accepted=self._n_proposed - len(self._unverified))
            self._unverified = []
        return logits if is_right else None

    def _record(self, n_guessed: int, n_accepted: int) -> None:
        """Count one step's result, and adapt to it."""
        self.n_steps += 1
        self.n_guessed += n_guessed
        self.n_accepted += n_accepted
        if n_accepted == n_guessed:
            self._length = min(self._length + 2, MOST_GUESSES)
        else:
            self._length = max(self._length - 1, 2)
        if n_accepted:
            self._steps_to_skip = self._backoff = 0
        else:
            self._steps_to_skip = self._backoff
            self._backoff = min(2 * self._backoff + 1, _LONGEST_BACKOFF)

    def close(self) -> None:
        """Free its memory, and keep its counts."""
        self._unverified = []


class NgramDraft(Draft):
    """Prompt lookup: if the last few tokens have come before, guess what followed them then."""

    def propose(self, tokens: list[int], count: int, params: SamplingParams) -> list[int]:
        text, size = array("i", tokens).tobytes(), array("i").itemsize  # so that Python's own search can look
        for n in (8, 5, 4):  # longest first. In open text, what follows a shorter match is seldom right
            found = text.rfind(text[-n * size :], 0, len(text) - size)
            if found >= 0 and found % size == 0:
                following = tokens[found // size + n :]
                return (following * count)[:count]  # if they run out, the text is repeating itself
        return []


class ModelDraft(Draft):
    """A smaller model writes ahead. It draws with the same seed, so where the two agree, so do their samples."""

    _UNSURE = -1.0  # it stops after a guess with a lower log-probability, as what follows is seldom right

    def __init__(self, model: GPT) -> None:
        super().__init__()
        check_can_rewind(model.config, "draft model")
        if model.cache_budget:
            raise LitModelError("A draft model must take wrong guesses back, so it cannot have a cache that evicts.")
        self._model = model
        self._cached: list[int] = []
        self._max_length = 0  # of its cache
        self._running: tuple[KVCache, FastDecode, ChangeDetector] | None = None

    def propose(self, tokens: list[int], count: int, params: SamplingParams) -> list[int]:
        model = self._model
        if self._running is None or self._running[2].has_changed():
            self._running, self._cached, changes = None, [], ChangeDetector(model)
            self._max_length = min(len(tokens) + params.max_new_tokens, model.config.block_size)
            cache = make_cache(model, self._max_length)
            settings = SamplingMetadata.of([params], model.device)
            self._running = cache, FastDecode(decode, model, cache, settings, None, end=0), changes
        cache, step_once, changes = self._running
        if len(tokens) + count > self._max_length or max(tokens) >= model.config.vocab_size:
            return []

        # Catch up with the tokens that it has not seen, or had guessed wrongly.
        n_same = min(len(self._cached), len(tokens) - 1)
        while self._cached[:n_same] != tokens[:n_same]:
            n_same -= 1
        if n_same == len(tokens) - 2:
            step_once(tokens[-2], n_same)
        elif n_same < len(tokens) - 2:
            prefill(model, cache, tokens[:-1], n_same)

        ahead, logprob = list(tokens), 0.0
        while len(ahead) < len(tokens) + count and logprob > self._UNSURE:
            token, logprob = step_once(ahead[-1], len(ahead) - 1)
            ahead.append(token)
        self._cached = ahead[:-1]
        changes.accept_own_changes()
        return ahead[len(tokens) :]

    def close(self) -> None:
        super().close()
        self._running, self._cached = None, []
