"""What `LLM.generate` puts around the plain loop of generate.py: replay, logits processors, drafts and LongRoPE."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from litmodel import generate as plain
from litmodel.engine.caches import attention_totals
from litmodel.engine.fast_decode import FastDecode, make_cache
from litmodel.engine.logits_processors import LogitsProcessors
from litmodel.engine.speculation import Draft
from litmodel.engine.staleness import ChangeDetector
from litmodel.model import GPT, KVCache
from litmodel.sampling import SamplingParams, with_seed


def fast_generate(
    model: GPT,
    prompt: list[int],
    params: SamplingParams,
    *,
    eos_ids: Collection[int] = (),
    cache: KVCache | None = None,
    n_cached: int = 0,
    processors: LogitsProcessors | None = None,
    draft: Draft | None = None,
    model_may_change: bool = True,
) -> Iterator[tuple[int, float]]:
    """Run the plain loop with a `FastDecoder`, in the memory of an earlier call's cache where it can.

    If the model changes between two tokens, the loop starts again with all the text so far as its prompt.

    Args:
        cache: One from an earlier call, such as the last turn of a chat.
        n_cached: How many of the prompt's first tokens `cache` holds; the last is always run. Unless the cache
            `can_rewind`, this is either 0 or all that it has seen.
        processors: By default, those that `params` asks for. Only a grammar has to be given.
        draft: For speculative decoding. It changes the speed, and never the tokens.
        model_may_change: False, from a caller that runs no code of the user's between tokens, saves a check at each.
    """
    params = with_seed(params)  # A draft model must draw with the same seed.
    max_length = len(prompt) + params.max_new_tokens
    processors = processors or LogitsProcessors.of(params, len(prompt))
    changes = ChangeDetector(model, may_change=model_may_change or params.logits_processor is not None)
    make_decoder = partial(FastDecoder, max_length=max_length, processors=processors, draft=draft, changes=changes)
    loop = partial(
        plain.generate, model, eos_ids=eos_ids, cache=cache, make_cache=make_cache, make_decoder=make_decoder
    )

    tokens, is_stale = list(prompt), True
    while is_stale:
        # LongRoPE changes its angles once the text outgrows the original context, which also makes every key stale.
        is_long, is_stale = model.config.rotates_as_long(len(tokens)), False
        rest = replace(params, max_new_tokens=max_length - len(tokens))
        for token, logprob in loop(list(tokens), rest, n_cached=n_cached):
            yield token, logprob
            tokens.append(token)
            if token in eos_ids or len(tokens) == max_length:
                return
            if is_stale := changes.has_changed() or model.config.rotates_as_long(len(tokens)) != is_long:
                break
        n_cached = 0
        if draft:
            draft.close()


class FastDecoder(plain.Decoder):
    """Replays the plain loop's `decode`, and applies a request's logits processors and its draft."""

    def __init__(
        self,
        model: GPT,
        cache: KVCache,
        params: SamplingParams,
        *,
        max_length: int,
        processors: LogitsProcessors | None,
        draft: Draft | None,
        changes: ChangeDetector,
    ) -> None:
        super().__init__(model, cache, params)
        self._params, self._processors, self._draft, self._changes = params, processors, draft, changes
        self._end = max_length - 1  # The last token is chosen, but never run.
        self._decode = FastDecode(plain.decode, model, cache, self.settings, self.seen, self._end)

    def choose(self, tokens: list[int], logits: Tensor, processed: Tensor | None = None) -> tuple[int, float]:
        self._changes.accept_own_changes()
        if self._processors:
            processed = self._processors(tokens, logits[0])[None]
        return super().choose(tokens, logits, processed)

    def step(self, tokens: list[int]) -> tuple[int, float]:
        token, position = tokens[-1], len(tokens) - 1
        if self._draft and (logits := self._speculate(self._draft, tokens)) is not None:
            return self.choose(tokens, logits[None])
        if self._processors:
            return self.choose(tokens, self._decode.logits(token, position))
        chosen = self._decode(token, position)
        self._changes.accept_own_changes()
        return chosen

    def _speculate(self, draft: Draft, tokens: list[int]) -> Tensor | None:
        """The (vocab_size,) logits after `tokens`, or None if the draft has no guess and a usual step should run."""
        if (logits := draft.verify(tokens[-1])) is not None:
            return logits
        # A wrong guess must be taken back. So guesses go only into free slots, and not where attention is added up.
        n_free = 0 if attention_totals(self.cache) else self.cache.make_room(len(tokens) - 1) - 1
        n_free = int(min(n_free, self._end - len(tokens)))
        if not (guesses := draft.guess(self.model, tokens, n_free, self._params)):
            return None
        rows = self._decode.logits_after_each([tokens[-1], *guesses], len(tokens) - 1)
        draft.start_verifying(guesses, rows[1:])
        return rows[0]
