"""RoPE, with its backward pass or with the write to the cache."""

from collections.abc import Iterator

import torch

from litmodel.kernels.attention.cases import Heads, draw_cache, fused_qkv, stored_as
from litmodel.kernels.models import LLAMA_1B, LLAMA_8B, QWEN_06B, SMOL_17B, heads
from litmodel.kernels.ragged import batch_of
from litmodel.kernels.rope import quarter_turns
from litmodel.model import KVCache, rotate_and_cache
from litmodel.ops import Case, Draw, Work
from litmodel.ops.cases import Pass


def _rope(
    draw: Draw,
    label: str,
    n: int,
    heads: Heads,
    pairs: int | None = None,
    interleaved: bool = False,
    cached: bool = False,
    kv_dtype: str | None = None,
    arena: bool = False,
    latent: bool = False,
    row_length: int = 16,
    index: torch.dtype = torch.int64,
) -> Case:
    _, n_groups, head_size = heads
    pairs = head_size // 2 if pairs is None else pairs
    q, k, v = fused_qkv(draw, n, heads)
    rope = (draw.normal(n, 1, pairs), draw.normal(n, 1, pairs)) if pairs else None
    if kv_dtype:  # with numbers that any float dtype holds, and no rounding in the rotation, the bytes are certain
        for x in (k, v):
            x.mul_(16).round_().div_(16)
        v[:1] = 0  # in int8, its scale is 0
        rope = rope and quarter_turns(rope[0])
    slot = torch.randperm(row_length * (n + 1))[:n]
    slots = (draw.ints(slot // row_length, index), draw.ints(slot % row_length, index)) if cached else ()
    # Slots that should be left alone hold NaN, and must still do so after.
    buffers = [draw_cache(draw, n + 1, n_groups, row_length, head_size).fill_(torch.nan) for _ in range(2 * cached)]
    buffers = [stored_as(draw, x, kv_dtype, arena) for x in buffers]
    if latent:
        v, buffers = k, buffers[:1] * 2
    layer = n % 2  # in some cases, an empty layer comes first
    cache = KVCache(*([x[:0]] * layer + [x] for x in buffers)) if cached else None
    batch = batch_of(draw.device, [n], kv_cache=cache, cache_slots=slots)
    moved = Work(bytes=2 * (q.nbytes + k.nbytes + cached * v.nbytes + n * pairs * q.element_size()))
    work: dict[Pass, Work] = {"fwd": moved} if cached else {"fwd": moved, "bwd": moved}
    return Case(label, (q, k, v, rope, interleaved, layer, batch), work, frozen=rope or ())


_WIDE = 128, 128, 128
_EDGE_SHAPES: dict[str, dict] = {
    "14 heads of 24": {"n": 3, "heads": (14, 2, 24)},
    "5 pairs interleaved": {"n": 3, "heads": (4, 2, 24), "pairs": 5, "interleaved": True, "sliced": True},
    "36 heads, 10 pairs": {"n": 2, "heads": (36, 2, 80), "pairs": 10, "sliced": True},
    "no rotation": {"n": 3, "heads": (4, 2, 16), "pairs": 0, "sliced": True},
    "no tokens": {"n": 0, "heads": (4, 2, 8)},
}
_OTHER_CACHES: dict[str, dict] = {
    "bf16 cache": {"n": 3, "heads": (4, 2, 24), "kv_dtype": "bf16"},
    "fp16 cache, arena": {"n": 3, "heads": (4, 2, 24), "pairs": 5, "kv_dtype": "fp16", "arena": True},
    "int8 cache": {"n": 9, "heads": (4, 2, 64), "kv_dtype": "int8"},
    "int8 cache, arena": {"n": 3, "heads": (3, 3, 20), "interleaved": True, "kv_dtype": "int8", "arena": True},
    "int8 cache, latent": {"n": 2, "heads": (2, 1, 576), "pairs": 0, "kv_dtype": "int8", "latent": True},
}


@rotate_and_cache.cases
def rope(draw: Draw) -> Iterator[Case]:
    return draw.cases(
        _rope,
        check={
            label + ", cache" * cached: {"cached": cached, **options}
            for cached in (False, True)
            for label, options in _EDGE_SHAPES.items()
        }
        | {label: {"cached": True, **options} for label, options in _OTHER_CACHES.items()},
        gpu={
            "8B, 1 token, cache": {"n": 1, "heads": heads(LLAMA_8B), "cached": True},
            "8B, 8k tokens": {"n": 8192, "heads": heads(LLAMA_8B)},
            "1B, 1 token, cache": {"n": 1, "heads": heads(LLAMA_1B), "cached": True},
            "0.6B, 256, cache": {"n": 256, "heads": heads(QWEN_06B), "cached": True},
            "8B, 256, int8 cache": {"n": 256, "heads": heads(LLAMA_8B), "cached": True, "kv_dtype": "int8"},
        },
        largest={
            "256k tokens": {"n": 2**18, "heads": _WIDE},
            "256k tokens, cache": {"n": 2**18, "heads": _WIDE, "cached": True, "index": torch.int32},
            "a row of 256k": {"n": 1, "heads": _WIDE, "cached": True, "row_length": 2**18},
        },
        cpu={
            "1.7B, 1 token, cache": {"n": 1, "heads": heads(SMOL_17B), "cached": True},
            "1.7B, 512, cache": {"n": 512, "heads": heads(SMOL_17B), "cached": True},
            "1.7B, 512, int8 cache": {"n": 512, "heads": heads(SMOL_17B), "cached": True, "kv_dtype": "int8"},
        },
    )
