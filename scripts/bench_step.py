"""One decode step at a fixed position, to be timed again and again."""

import statistics
from collections.abc import Callable

import torch
from bench_common import now

from litmodel import GPT, KVCache
from litmodel.engine.graphs import GraphRunner


def step_at(model: GPT, cache: KVCache, n_tokens: int, replay: bool = True) -> Callable[[], object]:
    """The forward pass of token number `n_tokens`. Those before it are zeros, which cost as much as any others."""
    for buffer in (*cache.k, *cache.v):
        buffer.zero_()
    idx, input_pos, maxp1 = (torch.tensor(value, device=model.device) for value in ([[0]], [n_tokens - 1], n_tokens))

    @torch.inference_mode()
    def step() -> tuple[torch.Tensor]:
        return (model(idx, input_pos, maxp1, kv_cache=cache),)

    if not replay:
        return step
    runner = GraphRunner(step, "generate.decode", model, cache)
    for _ in range(3):  # the warm-up, the recording, and its check
        runner()
    return runner


def time_step(step: Callable[[], object], calls: int = 3) -> float:
    """The median, in milliseconds."""
    times = []
    for _ in range(calls):
        started = now()
        step()
        times.append(1000 * (now() - started))
    return statistics.median(times)
