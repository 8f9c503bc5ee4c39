"""RoPE, with its backward pass or with the write to the cache."""

from functools import partial

import torch
from torch import Tensor

from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import batch_with
from litmodel.model import KVCache, rotate_and_cache
from litmodel.workbench.case import Case, Cases, Draw, Pass, Problem, Work
from litmodel.workbench.cases._attention import Heads, fused_qkv
from litmodel.workbench.cases._models import LLAMA_1B, LLAMA_8B, QWEN_06B, SMOL_17B, heads


def _rope(
    draw: Draw, n: int, heads: Heads, pairs: int | None = None, interleaved: bool = False, cached: bool = False
) -> Problem:
    _, n_groups, head_size = heads
    pairs = head_size // 2 if pairs is None else pairs
    q, k, v = fused_qkv(draw, n, heads)
    rope = (draw.normal(n, 1, pairs), draw.normal(n, 1, pairs)) if pairs else None
    slot = torch.randperm(16 * (n + 1))[:n]
    slots = (draw.ints(slot // 16), draw.ints(slot % 16)) if cached else ()
    # Slots that should be left alone hold NaN, and must still do so after.
    buffers = [draw.cache(n + 1, n_groups, 16, head_size).fill_(torch.nan) for _ in range(2 * cached)]

    def run(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, *buffers: Tensor) -> tuple[Tensor, ...]:
        cache = KVCache([buffers[0]], [buffers[1]]) if buffers else None
        batch = batch_with(kernels, kv_cache=cache, cache_slots=slots)
        return rotate_and_cache(q, k, v, rope, interleaved, 0, batch)

    moved = Work(bytes=2 * (q.nbytes + k.nbytes + cached * v.nbytes + n * pairs * q.element_size()))
    work: dict[Pass, Work] = {"fwd": moved} if cached else {"fwd": moved, "bwd": moved}
    reference = partial(run, Kernels())
    return Problem((q, k, v, *buffers), partial(run, draw.kernels), reference, work, {"eager": reference})


_EDGE_SHAPES: dict[str, dict] = {
    "14 heads of 24": {"n": 3, "heads": (14, 2, 24)},
    "5 pairs interleaved": {"n": 3, "heads": (4, 2, 24), "pairs": 5, "interleaved": True, "sliced": True},
    "36 heads, 10 pairs": {"n": 2, "heads": (36, 2, 80), "pairs": 10, "sliced": True},
    "no rotation": {"n": 3, "heads": (4, 2, 16), "pairs": 0, "sliced": True},
    "no tokens": {"n": 0, "heads": (4, 2, 8)},
}

CASES = Cases(
    edge=[
        Case(label + ", cache" * cached, _rope, cached=cached, **options)
        for cached in (False, True)
        for label, options in _EDGE_SHAPES.items()
    ],
    real=[
        Case("8B, 1 token, cache", _rope, n=1, heads=heads(LLAMA_8B), cached=True),
        Case("8B, 8k tokens", _rope, n=8192, heads=heads(LLAMA_8B)),
        Case("1B, 1 token, cache", _rope, n=1, heads=heads(LLAMA_1B), cached=True),
        Case("0.6B, 256, cache", _rope, n=256, heads=heads(QWEN_06B), cached=True),
    ],
    laptop=[
        Case("1.7B, 1 token, cache", _rope, n=1, heads=heads(SMOL_17B), cached=True),
        Case("1.7B, 512, cache", _rope, n=512, heads=heads(SMOL_17B), cached=True),
    ],
)
