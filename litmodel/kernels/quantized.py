"""When a kernel may stand in for quantize.py's lines."""

from typing import TYPE_CHECKING

from torch import Tensor

from litmodel.kernels import source
from litmodel.kernels.dispatch import Kernels, rows_like

if TYPE_CHECKING:
    from litmodel.quantize import Quantized


def matmul(kernels: Kernels, x: Tensor, weight: "Quantized", bias: Tensor | None) -> Tensor | None:
    if not kernels.backends:
        return None
    kind = next((kind for kind in ("Int8", "Int4") if source.is_stock(weight, f"quantize.{kind}.dequantize")), None)
    if kind is None or x.shape[1:] != (weight.in_features,):
        return None
    shapes = rows_like(x), weight.out_features, weight.in_features, type(weight), bias is not None
    return kernels.run("quantized_matmul", shapes, x, *weight.operands(), bias)
