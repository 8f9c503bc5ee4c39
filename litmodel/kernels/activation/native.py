"""The Python side of activation.c."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.activation import KINDS, takes
from litmodel.kernels.build import are_fp32, call, fp32
from litmodel.kernels.low_rank import remember
from litmodel.model import gated_activation
from litmodel.ops.arguments import needs_grad


@gated_activation.kernel("native", when=takes)
def with_c(gate_up: Tensor, activation: str) -> Tensor | None:
    if activation not in KINDS or not are_fp32(gate_up):
        return None
    if not needs_grad(gate_up):
        return _forward(gate_up, activation)
    return remember(_Differentiable.apply(gate_up, activation), _forward, (gate_up,), (activation,))


def _forward(gate_up: Tensor, activation: str) -> Tensor:
    n_rows, width = gate_up.shape
    y = gate_up.new_empty(n_rows, width // 2)
    call("gated_activation", fp32(gate_up), y, KINDS[activation], n_rows, width // 2)
    return y


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.kind = KINDS[activation]
        return _forward(gate_up, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        gradient = gate_up.new_empty(gate_up.shape)
        call("gated_activation_backward", fp32(gate_up), fp32(dy), gradient, ctx.kind, *dy.shape)
        return gradient, None
