"""Linear layers with quantised weights, in every format."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.kernels.matmul.cases import as_if_rounded, rounding
from litmodel.kernels.models import LLAMA_1B, LLAMA_8B, SMOL_17B, random_weight
from litmodel.kernels.quantized_matmul import fallback, native
from litmodel.ops import Case, Draw, Tolerance, Work
from litmodel.quantize import FORMATS, Layout, input_gradient, quantized_linear

_MATRIX_BOUND = 256  # from about this many rows, the arithmetic outweighs reading the codes


def _linear(
    draw: Draw,
    label: str,
    format: str,
    shape: tuple[int, int, int],
    group: int | None = None,
    bias: bool = False,
    backward: bool = False,
    rounds: bool = False,
) -> Case:
    """`group` is the group size, for the formats that have a choice."""
    rows, out_features, in_features = shape
    group = {"int8": in_features, "int4": group or 64, "mxfp4": 32}.get(format, group or 128)
    weight = random_weight(Layout.of(format, in_features, group), out_features, draw.device)
    x = draw.normal(rows, out_features if backward else in_features)

    @cache
    def dense(dtype: torch.dtype) -> Tensor:
        return weight.dequantize(dtype).T if backward else weight.dequantize(dtype)

    def unquantized(x: Tensor, weight: object, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, dense(x.dtype), bias)

    def two_terms(_: Tensor) -> Tensor:
        """Rounding W moves each sum by a share of the size of its terms, whatever they add up to."""
        return 2 * F.linear(x.double().square(), dense(torch.float64).square()).sqrt()

    baselines: dict[str, Callable] = {"F.linear": unquantized} | (
        {"reference": input_gradient.plain} if backward else {}
    )
    moved = weight.layout.n_bytes(out_features) + rows * (in_features + out_features) * x.element_size()
    work = Work(flops=2 * rows * out_features * in_features) if rows >= _MATRIX_BOUND else Work(bytes=moved)
    tolerance = Tolerance(forward=1, fp32=2e-6, scale=two_terms)
    x = as_if_rounded(x) if rounds else x
    arguments = (x, weight) if backward else (x, weight, draw.normal(out_features) if bias else None)
    # The kernel for mps has a twin for a CPU, which only these cases run.
    has_twin = draw.backend == "fallback" and x.is_cpu and fallback.fits(x, weight, None)
    launcher = fallback.from_the_codes if has_twin else rounding(native.with_c) if rounds else None
    return Case(label, arguments, {"fwd": work}, tolerance=tolerance, baselines=baselines, launcher=launcher)


def _edge(format: str, shape: tuple[int, int, int], **options: Any) -> tuple[str, dict[str, Any]]:
    return f"{format} {' x '.join(map(str, shape))}", {"format": format, "shape": shape, **options}


_OURS, _THEIRS = ("int8", "int4"), ("uint8", "uint4", "fp8", "mxfp4")
_EDGE_SHAPES = [(0, 9, 40), (1, 261, 100), (1, 5, 4131), (1, 3, 7), (3, 100, 261), (17, 64, 96), (131, 133, 72)]
_EDGE_SHAPES += [(7, 9, 70), (515, 5, 40)]
# With their group sizes: one that is no power of two, one narrower than a tile, and a whole row.
_GROUPED_SHAPES = {(1, 19, 328): 96, (5, 19, 165): 64, (17, 9, 72): 72}
_UP, _DOWN = (2 * LLAMA_8B.intermediate_size, LLAMA_8B.n_embd), (LLAMA_8B.n_embd, LLAMA_8B.intermediate_size)
_REAL = {
    "8B up, 1 row": (1, *_UP),
    "8B down, 1 row": (1, *_DOWN),
    "8B down, 8 rows": (8, *_DOWN),
    "8B down, 2k rows": (2048, *_DOWN),
    "1B up, 1 row": (1, 2 * LLAMA_1B.intermediate_size, LLAMA_1B.n_embd),
}
_HEAD = 2**18, 18432  # a head with more than 2³¹ bytes of codes, even in 4 bits
_LAPTOP = SMOL_17B.n_embd, SMOL_17B.intermediate_size


@quantized_linear.cases
def quantized_matmul(draw: Draw) -> Iterator[Case]:
    edges = [
        _edge(format, shape, group=32, bias=i % 2 == 0, sliced=i > 3)
        for format in _OURS
        for i, shape in enumerate(_EDGE_SHAPES)
    ]
    edges += [
        _edge(format, shape, group=group, bias=True, sliced=True)
        for format in _THEIRS
        for shape, group in _GROUPED_SHAPES.items()
    ]
    edges += [_edge("int4", shape, sliced=True) for shape in ((1, 37, 328), (9, 35, 165))]  # as calibration makes it
    if draw.backend == "native":
        edges += [_edge(format, (2, 70, 1100), group=64) for format in FORMATS]
        edges += [(f"{label}, rounded", options | {"rounds": True}) for label, options in edges]
    if draw.backend == "fallback":  # it takes only whole tiles
        edges += [_edge(format, (1, 32, 128), group=64, bias=True, sliced=True) for format in FORMATS]
    return draw.cases(
        _linear,
        check=dict(edges),
        gpu={
            f"{format} {label}": {"format": format, "shape": shape}
            for format in FORMATS
            for label, shape in _REAL.items()
            if format in _OURS or label in ("8B down, 1 row", "8B down, 2k rows")
        },
        largest={
            f"{format} head, {rows} rows": {"format": format, "shape": (rows, *_HEAD)}
            for format in ("uint8", "uint4")
            for rows in (1, 8, 2**17)
        },
        cpu={
            f"{format} 1.7B down, {rows}": {
                "format": format,
                "shape": (rows, *_LAPTOP),
                "rounds": draw.backend == "native",
            }
            for format in FORMATS
            for rows in (1, 32)
        },
    )


@input_gradient.cases
def quantized_gradient(draw: Draw) -> Iterator[Case]:
    return draw.cases(
        partial(_linear, backward=True),
        check=dict(_edge(format, (5, 19, 301), sliced=True) for format in FORMATS),
        # With few rows, the time is that of our kernel and not of cuBLAS.
        gpu={f"{format} 8B down": {"format": format, "shape": (16, *_DOWN)} for format in FORMATS},
        largest={f"{format} head": {"format": format, "shape": (16, *_HEAD)} for format in ("uint8", "uint4")},
    )
