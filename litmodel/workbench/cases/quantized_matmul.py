"""Linear layers with int8 and int4 weights."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.kernels.dispatch import Kernels
from litmodel.quantize import Int4, Int8, quantized_bytes
from litmodel.workbench.case import Case, Cases, Draw, Problem, Tolerance, Work
from litmodel.workbench.cases._models import LLAMA_1B, LLAMA_8B, SMOL_17B

_MATRIX_BOUND = 256  # from about this many rows, the arithmetic outweighs reading the codes


def _linear(draw: Draw, mode: str, shape: tuple[int, int, int], bias: bool = False) -> Problem:
    rows, out_features, in_features = shape
    channel_sizes = torch.rand(out_features, 1, device=draw.device) + 0.1  # or a mix-up of scales would not show
    weight = (Int8 if mode == "int8" else Int4)((draw.normal(out_features, in_features) + 0.3) * channel_sizes)
    x = draw.normal(rows, in_features)
    dense = cache(weight.dequantize)

    def kernel(x: Tensor, bias: Tensor | None = None) -> Tensor:
        return weight.matmul(x, bias, draw.kernels)

    def reference(x: Tensor, bias: Tensor | None = None) -> Tensor:
        return weight.matmul(x, bias, Kernels())

    def unquantized(x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, dense(x.dtype), bias)

    def two_terms(_: Tensor) -> Tensor:
        """Rounding W moves each sum by a share of the size of its terms, whatever they add up to."""
        return 2 * F.linear(x.double().square(), dense(torch.float64).square()).sqrt()

    moved = quantized_bytes(out_features, in_features, mode) + rows * (in_features + out_features) * x.element_size()
    work = Work(flops=2 * rows * out_features * in_features) if rows >= _MATRIX_BOUND else Work(bytes=moved)
    inputs = (x, draw.normal(out_features)) if bias else (x,)
    rounds_x = draw.backend == "native" and mode == "int4" and rows <= 3  # to 16 bits: see `round_row` in matmul.c
    tolerance = Tolerance(forward=1, fp32=2**-14 if rounds_x else 2e-6, scale=two_terms)
    return Problem(inputs, kernel, reference, {"fwd": work}, {"F.linear": unquantized}, tolerance)


_EDGE_SHAPES = [(0, 9, 40), (1, 261, 100), (1, 5, 4131), (1, 3, 7), (3, 100, 261), (17, 64, 96), (131, 133, 72)]
_EDGE_SHAPES += [(7, 9, 70), (515, 5, 40)]
_REAL = {
    "8B up, 1 row": (1, 2 * LLAMA_8B.intermediate_size, LLAMA_8B.n_embd),
    "8B down, 1 row": (1, LLAMA_8B.n_embd, LLAMA_8B.intermediate_size),
    "8B down, 8 rows": (8, LLAMA_8B.n_embd, LLAMA_8B.intermediate_size),
    "8B down, 2k rows": (2048, LLAMA_8B.n_embd, LLAMA_8B.intermediate_size),
    "1B up, 1 row": (1, 2 * LLAMA_1B.intermediate_size, LLAMA_1B.n_embd),
}

CASES = Cases(
    edge=[
        Case(f"{mode} {' x '.join(map(str, shape))}", _linear, mode=mode, shape=shape, bias=i % 2 == 0, sliced=i > 3)
        for mode in ("int8", "int4")
        for i, shape in enumerate(_EDGE_SHAPES)
    ],
    real=[
        Case(f"{mode} {label}", _linear, mode=mode, shape=shape)
        for mode in ("int8", "int4")
        for label, shape in _REAL.items()
    ],
    laptop=[
        Case(f"{mode} 1.7B down, {rows}", _linear, mode=mode, shape=(rows, SMOL_17B.n_embd, SMOL_17B.intermediate_size))
        for mode in ("int8", "int4")
        for rows in (1, 32)
    ],
)
