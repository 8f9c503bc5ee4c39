"""The Python side of activation.c."""

from torch import Tensor

from litmodel.kernels.activation import KINDS, takes
from litmodel.kernels.build import are_fp32, call, fp32
from litmodel.model import gated_activation


@gated_activation.kernel("native", when=takes, training=False)
def with_c(gate_up: Tensor, activation: str) -> Tensor | None:
    if activation not in KINDS or not are_fp32(gate_up):
        return None
    y = gate_up.new_empty(gate_up.size(0), gate_up.size(1) // 2)
    call("gated_activation", fp32(gate_up), y, KINDS[activation], *y.shape)
    return y
