"""How the kernels are told the format of a quantised W, and when they may stand in for quantize.py's lines."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from litmodel.kernels import source
from litmodel.kernels.dispatch import Kernels, rows_like


class _Format(NamedTuple):
    kind: str  # its class in quantize.py, which says what the bits mean
    bits: int  # of a code
    scale_bytes: int  # of a group
    has_offsets: bool = False  # whether a group has a zero point too
    bias_gap: int = 0  # if the codes are floats: the bias of an fp32's exponent, less that of theirs


FORMATS = {
    "int8": _Format("Int8", 8, 2),
    "int4": _Format("Int4", 4, 4, has_offsets=True),
    "uint8": _Format("ZeroPoint", 8, 4, has_offsets=True),
    "uint4": _Format("ZeroPoint", 4, 4, has_offsets=True),
    "fp8": _Format("Float8", 8, 4, bias_gap=127 - 7),
    "mxfp4": _Format("MXFP4", 4, 1, bias_gap=127 - 1),
}


class Layout(NamedTuple):
    """How each row of W is stored. A Triton kernel takes this as a constant, and so every size is a field."""

    format: str
    in_features: int
    group_size: int  # a multiple of 32. The last group may be cut short
    bits: int
    has_offsets: bool
    bias_gap: int
    row_bytes: int
    n_groups: int

    @staticmethod
    def of(format: str, in_features: int, group_size: int) -> "Layout":
        if group_size % 32 and group_size < in_features:
            raise ValueError(f"The kernels need groups of a multiple of 32 inputs, not of {group_size}.")
        if group_size >= in_features:
            group_size = in_features + -in_features % 32
        _, bits, _, has_offsets, bias_gap = FORMATS[format]
        row_bytes, n_groups = (in_features * bits + 7) // 8, (in_features + group_size - 1) // group_size
        return Layout(format, in_features, group_size, bits, has_offsets, bias_gap, row_bytes, n_groups)

    def n_bytes(self, out_features: int) -> int:
        return out_features * (self.row_bytes + self.n_groups * FORMATS[self.format].scale_bytes)


def is_stock(weight: Any) -> bool:
    """Whether `weight.operands()` means to the kernels what it means to `weight.dequantize`."""
    layout = getattr(weight, "layout", None)
    return layout is not None and source.is_stock(weight, f"quantize.{FORMATS[layout.format].kind}.dequantize")


def matmul(kernels: Kernels, x: Tensor, weight: Any, bias: Tensor | None, backward: bool = False) -> Tensor | None:
    """x Wᵀ + b. With `backward`, x is the gradient of the outputs, and this is x W."""
    if not kernels.backends or not is_stock(weight):
        return None
    if x.shape[1:] != (weight.out_features if backward else weight.in_features,):
        return None
    if backward and torch.is_grad_enabled() and x.requires_grad:  # the kernels have no second derivative
        return None
    shapes = rows_like(x), weight.out_features, weight.layout, bias is not None, backward
    return kernels.run("quantized_matmul", shapes, x, *weight.operands(), bias, backward)
