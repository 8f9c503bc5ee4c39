"""One decode step at a fixed position, to be timed again and again."""

import statistics
from collections.abc import Callable

import torch
from bench_common import now

from litmodel import GPT, KVCache
from litmodel.cuda_graph import Replayed, can_replay


def step_at(model: GPT, cache: KVCache, n_tokens: int) -> Callable[[], None]:
    """The forward pass of token number `n_tokens`. Those before it are zeros, which cost as much as any others."""
    for buffer in (*cache.k, *cache.v):
        buffer.zero_()
    idx, input_pos, maxp1 = (torch.tensor(value, device=model.device) for value in ([[0]], [n_tokens - 1], n_tokens))

    @torch.inference_mode()
    def step() -> None:
        model(idx, input_pos, maxp1, kv_cache=cache)

    return Replayed(step, model.device) if can_replay(model) else step


def time_step(step: Callable[[], None], calls: int = 3) -> float:
    """The median, in milliseconds."""
    times = []
    for _ in range(calls):
        started = now()
        step()
        times.append(1000 * (now() - started))
    return statistics.median(times)
