"""RMSNorm, alone and with the residual add that comes before it."""

from typing import Any

from torch import Tensor

from litmodel.model import Batch, Norm
from litmodel.ops import is_stock

_FEW_ROWS = 67


def takes(x: Tensor, weight: Tensor, eps: float, plus_one: bool) -> bool:
    return x.ndim in (2, 3) and weight.shape == x.shape[-1:]


def takes_add(x: Tensor, delta: Tensor, norm: Any, batch: Batch) -> bool:
    """LayerNorm, which has a bias, has no kernel."""
    if not is_stock(norm, Norm.forward) or norm.bias is not None:
        return False
    return x.ndim == 2 and delta.shape == x.shape and norm.weight.shape == x.shape[-1:]


def shrink_add(x: Tensor, delta: Tensor, norm: Norm, batch: Batch) -> tuple:
    return x[:_FEW_ROWS], delta[:_FEW_ROWS], norm, batch
