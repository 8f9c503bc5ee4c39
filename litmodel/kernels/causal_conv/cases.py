"""The short convolution, with its backward pass or on top of a cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from litmodel.kernels.ragged import batch_of
from litmodel.layers import short_conv
from litmodel.model import Batch, KVCache
from litmodel.ops import Case, Draw, Work
from litmodel.ops.cases import Pass


def recurrent_batch(draw: Draw, new: list[int], cached: list[int] | None) -> Batch:
    """Each sequence has `new` tokens, after those that are `cached`. Their rows of the states are in reverse order."""
    if not cached:
        return batch_of(draw.device, new)
    lengths, rows = [n + old for n, old in zip(new, cached, strict=True)], draw.ints(range(len(new), 0, -1))
    rows = rows.int() if draw.purpose == "largest" else rows  # as int32, they are the likelier to overflow
    no_keys = torch.empty(len(new), 0, max(lengths), 0, device=draw.device)
    return batch_of(draw.device, new, lengths, kv_cache=KVCache([no_keys], [no_keys]), state_rows=rows)


def filled_states(draw: Draw, cached: list[int], *row_shape: int, dtype: torch.dtype) -> Tensor:
    """Row 0 is nobody's. It holds NaN, and so does the row of a sequence that is only starting."""
    states = torch.randn(len(cached) + 1, *row_shape, dtype=dtype, device=draw.device)
    for row, n_cached in enumerate([0, *reversed(cached)]):
        if n_cached == 0:
            states[row] = torch.nan
    return states


def _conv(
    draw: Draw,
    label: str,
    new: list[int],
    channels: int,
    size: int = 4,
    bias: bool = False,
    cached: list[int] | None = None,
) -> Case:
    x, weight = draw.normal(sum(new), channels), draw.normal(channels, 1, size)
    past = filled_states(draw, cached, size - 1, channels, dtype=draw.dtype) if cached else None
    past_bytes = len(cached or []) * (size - 1) * channels * x.element_size()
    work: dict[Pass, Work] = {"fwd": Work(bytes=2 * (x.nbytes + past_bytes) + weight.nbytes)}
    if not cached:
        work["bwd"] = Work(bytes=3 * x.nbytes)
    return Case(
        label, (x, weight, draw.normal(channels) if bias else None, past, recurrent_batch(draw, new, cached)), work
    )


@short_conv.causal_conv.cases
def causal_conv(draw: Draw) -> Iterator[Case]:
    return draw.cases(
        _conv,
        check={
            "ragged, bias": {"new": [1, 0, 70, 2], "channels": 19, "bias": True, "sliced": True},
            "3 taps, 300 wide": {"new": [5], "channels": 300, "size": 3},
            "on a cache": {"new": [1, 0, 70, 2, 2], "cached": [9, 4, 1, 0, 7], "channels": 19, "sliced": True},
            "decode, bias": {"new": [1, 1, 1], "cached": [9, 0, 1], "channels": 300, "size": 3, "bias": True},
            "1 tap": {"new": [3, 1], "cached": [2, 0], "channels": 5, "size": 1},
        },
        gpu={
            "Qwen3.5-27B, 1 token": {"new": [1], "cached": [100], "channels": 10240},
            "27B, 2k cached": {"new": [2048], "cached": [100], "channels": 10240},
            "LFM2-350M, 8 x 1k": {"new": [1024] * 8, "channels": 1024, "size": 3},
        },
        largest={
            "256k wide, 4k x 1 token": {"new": [1] * 4096, "cached": [100] * 4096, "channels": 2**18},
            "128k wide, 256k tokens": {"new": [2**18], "channels": 2**17},
            "27B, 256k tokens": {"new": [2**18], "channels": 10240},
            "27B, 256k cached": {"new": [2**18], "cached": [100], "channels": 10240},
        },
        cpu={
            "6k wide, 1 token": {"new": [1], "cached": [100], "channels": 6144},
            "6k wide, 128 tokens": {"new": [128], "cached": [100], "channels": 6144},
        },
    )
