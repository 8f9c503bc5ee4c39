"""Add to each token the low-rank change of its own adapter."""

from typing import Any

import torch
from torch import Tensor

from litmodel.ops.first_use import first_rows


def takes(y: Tensor, x: Tensor, A: Tensor, *_: Any) -> bool:
    return x.dtype == A.dtype


def shrink(y: Tensor, x: Tensor, A: Tensor, B: Tensor, owner: Tensor, table: Tensor, ids: Tensor, rank: int) -> tuple:
    """The tokens take each adapter in turn, as this call's may all be the base model's."""
    y, x = first_rows(y), first_rows(x)
    return y, x, A, B, owner, table, (owner[-1] + torch.arange(len(x), device=x.device)) % len(table), rank
