"""A linear layer for one token, with the small operations on either side of it folded in.

    y = W x + b                        and any of these:
    y = W (x w) / rms(x) + b           RMSNorm before it. rms(x) is one number, so it can divide the sums at the end
    y = f(y_gate) y_up                 the gated activation after it
    y = y + residual                   the add to the stream

All the time goes into reading W. A program takes a few of its rows, and does the small operations again for itself,
which costs less than a launch of their own.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.activation import _switch
from litmodel.kernels.launch import launch

_TILE = 4096  # weights that a program loads at a time: four 16-byte loads a thread, in half precision


class _Spec(NamedTuple):
    """The constants of a compilation."""

    in_features: int
    eps: float
    plus_one: bool
    activation: str | None
    rows: int
    block: int


@triton.jit
def _load_weights(weight: tl.tensor, row: tl.tensor, c: tl.tensor, mask: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Each is read once, so it should not push x out of the cache."""
    pointers = weight + row[:, None] * spec.in_features + c
    return tl.load(pointers, mask=mask, other=0, eviction_policy="evict_first").to(tl.float32)


@triton.jit
def _finish(products: tl.tensor, scale: tl.tensor, bias: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    y = tl.sum(products, 1) * scale
    if bias is not None:
        y += tl.load(bias + row, mask=mask, other=0).to(tl.float32)
    return y


@triton.jit(do_not_specialize=["n_outputs"])
def matvec_kernel(
    x: tl.tensor,
    weight: tl.tensor,  # with an activation, the gate's n_outputs rows, and then as many for up
    bias: tl.tensor,
    norm_weight: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    n_outputs: tl.tensor,
    spec: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * spec.rows + tl.arange(0, spec.rows)
    row_mask = row < n_outputs
    products = tl.full((spec.rows, spec.block), 0, tl.float32)
    up_products = tl.zeros_like(products)
    squares = tl.full((1, spec.block), 0, tl.float32)
    for start in range(0, spec.in_features, spec.block):
        c = start + tl.arange(0, spec.block)[None, :]
        inside = c < spec.in_features
        inputs = tl.load(x + c, mask=inside, other=0).to(tl.float32)
        if norm_weight is not None:
            squares += inputs * inputs
            w = tl.load(norm_weight + c, mask=inside, other=0).to(tl.float32)
            inputs *= w + 1 if spec.plus_one else w
        mask = row_mask[:, None] & inside
        products += _load_weights(weight, row, c, mask, spec) * inputs
        if spec.activation is not None:
            up_products += _load_weights(weight, n_outputs + row, c, mask, spec) * inputs

    scale = 1.0 if norm_weight is None else tl.rsqrt(tl.sum(squares) / spec.in_features + spec.eps)
    outputs = _finish(products, scale, bias, row, row_mask)
    if spec.activation is not None:
        switch, _ = _switch(outputs, tl.constexpr(spec.activation))
        outputs *= switch * _finish(up_products, scale, bias, n_outputs + row, row_mask)
    if residual is not None:
        outputs += tl.load(residual + row, mask=row_mask, other=0).to(tl.float32)
    tl.store(y + row, outputs, mask=row_mask)


def matvec(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: tuple[Tensor, float, bool] | None,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor | None:
    """(1, in_features) -> (1, outputs), with no gradient. `norm` is the last three arguments of `rms_norm`."""
    n_rows, in_features = weight.shape
    n_outputs = n_rows // 2 if activation else n_rows
    norm_weight, eps, plus_one = norm or (None, 0.0, False)
    operands = x, weight, bias, norm_weight, residual
    shapes = (1, in_features), weight.shape, (n_rows,), (in_features,), (1, n_outputs)
    for operand, shape in zip(operands, shapes, strict=True):
        if operand is not None and not (operand.shape == shape and operand.is_contiguous()):
            return None

    block = min(triton.next_power_of_2(in_features), 1024)
    spec = _Spec(in_features, eps, plus_one, activation, _TILE // block, block)
    y = x.new_empty(1, n_outputs)
    launch(matvec_kernel, (triton.cdiv(n_outputs, spec.rows),), *operands, y, n_outputs, spec=spec)
    return y
