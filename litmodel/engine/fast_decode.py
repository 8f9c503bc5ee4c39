"""What makes the plain loop's decode step fast: it is replayed, runs ahead of the host, and is recorded only once.

A recording is tied to the addresses of its cache. So a model's last cache, if it is small, is kept for the next call.
"""

from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary, finalize, proxy

import torch
from torch import Tensor

from litmodel.caches import Policy
from litmodel.engine.caches import can_rewind, is_ours, is_small, kv_buffers, layout, state_buffers
from litmodel.engine.graphs import GraphRunner, Outputs, Pending
from litmodel.model import GPT, KVCache
from litmodel.ops import is_stock
from litmodel.sampling import SamplingMetadata, to_numbers

Decode = Callable[..., Outputs]  # generate.py's `decode`

_LENGTH_STEP = 1024  # a cache's length is a multiple of this, so that most calls ask for the same one


class _Recording:
    """A decode step, and the tensors that it reads. It is kept while its model lives, so it must not keep the model."""

    def __init__(
        self, decode: Decode, model: GPT, cache: KVCache, settings: SamplingMetadata, seen: Tensor | None
    ) -> None:
        model = cast(GPT, proxy(model))
        self.settings, self.seen = settings, seen
        self.token, self.input_pos = torch.zeros(2, 1, dtype=torch.long, device=model.device)
        self.guesses: dict[int, Tensor] = {}  # by their number: tokens to run from `input_pos` on
        self._decode = partial(decode, model, cache, settings, seen, self.token, self.input_pos)
        self._model = partial(model, kv_cache=cache)
        self.runner = GraphRunner(partial(_Recording.step, proxy(self)), model, cache)

    def step(self, n_tokens: int = 1) -> Outputs:
        if n_tokens == 1:
            return self._decode()
        input_pos = self.input_pos + torch.arange(n_tokens, device=self.input_pos.device)
        return (self._model(self.guesses[n_tokens][None], input_pos, input_pos[-1] + 1)[0],)

    def start_again(self, settings: SamplingMetadata) -> None:
        for name, column in vars(self.settings).items():
            column.copy_(getattr(settings, name))
        if self.seen is not None:
            self.seen.zero_()
        self.runner.revalidate()


@dataclass
class _Kept:
    """What a model's last call left behind: at most one of each, under all that the next call's must match."""

    caches: dict[Hashable, KVCache] = field(default_factory=dict)
    recordings: dict[Hashable, _Recording] = field(default_factory=dict)


_kept: WeakKeyDictionary[GPT, _Kept] = WeakKeyDictionary()


def make_cache(model: GPT, length: int) -> KVCache:
    """`model.make_kv_cache` for one sequence: in the memory of an earlier call's, if that is alike and not in use."""
    if not is_stock(model, GPT.make_kv_cache):
        return model.make_kv_cache(1, length)
    rounded_up = min(length + -length % _LENGTH_STEP, model.config.block_size)
    cache = model.make_kv_cache(1, max(length, rounded_up))
    spare, key = _kept.setdefault(model, _Kept()).caches, layout(cache)
    cache = spare.pop(key, cache)
    spare.clear()
    if not is_ours(cache) or not is_small(cache):
        return cache
    lent = copy(cache)
    finalize(lent, spare.__setitem__, key, cache)  # the buffers come back when the caller lets go of them
    return lent


def _recording_for(
    decode: Decode, model: GPT, cache: KVCache, settings: SamplingMetadata, seen: Tensor | None
) -> _Recording:
    if not is_ours(cache):
        return _Recording(decode, model, cache, settings, seen)
    addresses = tuple(buffer.data_ptr() for buffer in kv_buffers(cache) + state_buffers(cache))
    key = decode, layout(cache), addresses, cache.history, None if seen is None else seen.shape
    recordings = _kept.setdefault(model, _Kept()).recordings
    if recording := recordings.get(key):
        recording.start_again(settings)
        return recording
    recordings.clear()
    recording = _Recording(decode, model, copy(cache), settings, seen)  # with the cache itself, it would never be free
    if is_small(cache):
        recordings[key] = recording
    return recording


class FastDecode:
    """`decode(model, cache, settings, seen, token, input_pos)`, from Python numbers to Python numbers.

    A GPU is given the next step, on the token that it has just chosen, before the host waits for that token, so it
    never stands idle (overlap scheduling). No position from `end` on is run, nor one that must wait for an eviction.
    A cache that could not take the step back, such as a recurrent model's, never runs ahead.
    """

    def __init__(
        self, decode: Decode, model: GPT, cache: KVCache, settings: SamplingMetadata, seen: Tensor | None, end: int
    ) -> None:
        self._step, self._seen = _recording_for(decode, model, cache, settings, seen), seen
        self._on_gpu = _is_gpu(model)
        self._end = end if self._on_gpu and can_rewind(cache) else 0
        self._evicts_before = cache.evicts_before if isinstance(cache, Policy) else lambda position: False
        self._ahead: dict[tuple[int, int], Pending] = {}  # the step that is already running, by its inputs

    def __call__(self, token: int, position: int) -> tuple[int, float]:
        step, pending = self._step, self._ahead.get((token, position))
        if pending is None or not step.runner.replays:
            pending = Pending(*self._run(token, position)[:2])

        following = None
        if step.runner.replays and position + 1 < self._end and not self._evicts_before(position + 1):
            step.token.copy_(pending.on_device.clamp(min=0))  # -1 marks bad logits, which the host has not seen yet
            step.input_pos.fill_(position + 1)
            following = Pending(*step.runner()[:2])

        token, logprob = to_numbers(*pending.read())
        self._ahead = {(token, position + 1): following} if following else {}
        return token, logprob

    def logits(self, token: int, position: int) -> Tensor:
        """For a caller that chooses the token itself. The same recording serves, but nothing can run ahead."""
        return self._run(token, position)[2]

    def logits_after_each(self, tokens: list[int], position: int) -> Tensor:
        """For speculative decoding: run two or more tokens, the first of them at `position`, in one step."""
        step, ids = self._step, torch.tensor(tokens)
        step.guesses.setdefault(len(tokens), torch.empty_like(ids, device=step.token.device)).copy_(ids)
        step.input_pos.fill_(position)
        run = step.runner if self._on_gpu else step.step  # for several tokens, a CPU's attention reads the lengths
        return run(len(tokens))[0]

    def _run(self, token: int, position: int) -> Outputs:
        step = self._step
        step.token.fill_(token)
        step.input_pos.fill_(position)
        if step.seen is not None and self._seen is not None:  # the recording's may be an earlier call's tensor
            step.seen |= self._seen
        return step.runner()


def _is_gpu(model: GPT) -> bool:
    return model.device.type == "cuda"
