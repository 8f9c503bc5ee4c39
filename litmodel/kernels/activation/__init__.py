"""The gated activation, straight from the output of the fused gate and up layer."""

from torch import Tensor

KINDS = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "relu": 3}  # those that the kernels know, numbered as in activation.c


def takes(gate_up: Tensor, activation: str) -> bool:
    return gate_up.ndim == 2 and gate_up.size(1) % 2 == 0
