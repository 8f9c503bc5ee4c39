"""A linear layer on a CPU, straight from weights in fp32, bf16 or fp16. On a GPU, this product is cuBLAS's."""

from torch import Tensor

from litmodel.ops.first_use import first_rows

FEW_OUTPUTS = 37  # a CPU kernel's code is the same for any number of them


def shrink(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple:
    return first_rows(x), weight[:FEW_OUTPUTS], None if bias is None else bias[:FEW_OUTPUTS]
