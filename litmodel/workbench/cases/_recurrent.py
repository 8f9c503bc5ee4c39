"""What the cases of the short convolution and of the delta rule share."""

from itertools import accumulate

import torch
from torch import Tensor

from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import batch_with
from litmodel.model import Batch, KVCache
from litmodel.workbench.case import Draw


def ragged_batch(draw: Draw, kernels: Kernels, new: list[int], cached: list[int] | None) -> Batch:
    """Each sequence has `new` tokens, after those that are `cached`. Their rows of the states are in reverse order."""
    starts = cached or [0] * len(new)
    return batch_with(
        kernels,
        input_pos=draw.ints([start + t for start, n in zip(starts, new, strict=True) for t in range(n)]),
        input_pos_maxp1=draw.ints([start + n for start, n in zip(starts, new, strict=True)]),
        cu_seqlens=draw.ints([0, *accumulate(new)]),
        kv_cache=KVCache([], []) if cached else None,
        state_rows=draw.ints(range(len(new), 0, -1)) if cached else None,
        decoding=bool(cached) and set(new) == {1},
    )


def filled_states(draw: Draw, cached: list[int], *row_shape: int, dtype: torch.dtype) -> Tensor:
    """Row 0 is nobody's. It holds NaN, and so does the row of a sequence that is only starting."""
    states = torch.randn(len(cached) + 1, *row_shape, dtype=dtype, device=draw.device)
    for row, n_cached in enumerate([0, *reversed(cached)]):
        if n_cached == 0:
            states[row] = torch.nan
    return states
