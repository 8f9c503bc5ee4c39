"""The gated activation, forward and backward.

    y = f(gate) up        d_gate = dy f'(gate) up        d_up = dy f(gate)

Each f is x times a switch p(x) that rises from 0 to 1, so f' = p + x p'. The backward pass works f out again, which
saves keeping it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.activation import KINDS, takes
from litmodel.kernels.low_rank import remember
from litmodel.model import gated_activation
from litmodel.ops.arguments import needs_grad
from litmodel.ops.launch import cdiv, next_power_of_2

_TILE = 1024


@triton.jit
def switch(x: tl.tensor, NAME: tl.constexpr) -> tuple:
    """p(x) and p'(x)."""
    if NAME == "silu":
        p = tl.sigmoid(x)
        slope = p * (1 - p)
    elif NAME == "gelu":  # the normal distribution and its density: the constants are 1 / √2 and 1 / √(2π)
        p = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 √(2 / π)
        p = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        slope = p * (1 - p) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        tl.static_assert(NAME == "relu", "this activation has no kernel")
        p = (x > 0).to(tl.float32)
        slope = tl.zeros_like(x)
    return p, slope


@triton.jit(do_not_specialize=["n_rows"])
def gated_activation_kernel(
    gate_up: tl.tensor,
    stride: tl.tensor,
    dy: tl.tensor,  # None in the forward pass
    out: tl.tensor,  # y, or the gradient of gate_up
    n_rows: tl.tensor,
    NAME: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    c = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    mask = (row < n_rows) & (c < SIZE)
    gate = tl.load(gate_up + row * stride + c, mask=mask, other=0).to(tl.float32)
    up = tl.load(gate_up + row * stride + SIZE + c, mask=mask, other=0).to(tl.float32)
    p, slope = switch(gate, NAME)
    if dy is None:
        tl.store(out + row * SIZE + c, gate * p * up, mask=mask)
    else:
        grad = tl.load(dy + row * SIZE + c, mask=mask, other=0).to(tl.float32)
        tl.store(out + row * 2 * SIZE + c, grad * (p + gate * slope) * up, mask=mask)
        tl.store(out + row * 2 * SIZE + SIZE + c, grad * gate * p, mask=mask)


@gated_activation.kernel("triton", when=takes)
def with_triton(gate_up: Tensor, activation: str) -> Tensor | None:
    if activation not in KINDS:
        return None
    gate_up = gate_up if gate_up.stride(1) == 1 else gate_up.contiguous()
    if not needs_grad(gate_up):
        return _run(gate_up, None, activation)
    return remember(_Gate.apply(gate_up, activation), with_triton, (gate_up,), (activation,))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, name: str) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = name
        return _run(gate_up, None, name)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _run(ctx.saved_tensors[0], dy.contiguous(), ctx.activation), None


def _run(gate_up: Tensor, dy: Tensor | None, name: str) -> Tensor:
    n_rows, size = gate_up.size(0), gate_up.size(1) // 2
    out = gate_up.new_empty(n_rows, size if dy is None else 2 * size)
    if n_rows:
        block = min(next_power_of_2(size), _TILE)
        rows = _TILE // block
        grid = cdiv(n_rows, rows), cdiv(size, block)
        gated_activation_kernel[grid](gate_up, gate_up.stride(0), dy, out, n_rows, name, size, rows, block)
    return out
