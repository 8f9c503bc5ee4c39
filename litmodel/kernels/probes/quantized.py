"""The check on first use of a matmul with quantised weights."""

import torch
from torch import Tensor

from litmodel import quantize
from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import Probe, Random
from litmodel.kernels.quantized import Layout

_FEW_OUTPUTS = 37


def probe(random: Random, rows: int, out_features: int, layout: Layout, bias: bool, backward: bool) -> Probe:
    """A few rows of weights, repeated to fill the kernel's. Making them all would take long, and much memory."""
    few = random_weight(layout, _FEW_OUTPUTS, random.device)
    repeated = torch.arange(random.outputs(out_features), device=random.device) % _FEW_OUTPUTS
    many = few.select_rows(repeated)

    def run(kernels: Kernels, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if kernels.backends:
            return many.matmul(x, None if bias is None else bias[repeated], kernels)
        return few.matmul(x, bias, kernels)[:, repeated]

    def run_backward(kernels: Kernels, dy: Tensor) -> Tensor:
        if kernels.backends:
            return many.input_gradient(dy, kernels)
        return few.input_gradient(dy.new_zeros(rows, _FEW_OUTPUTS).index_add(1, repeated, dy), kernels)

    if backward:
        return [random.normal(rows, len(repeated))], run_backward
    return [random.normal(rows, layout.in_features)] + [random.normal(_FEW_OUTPUTS)] * bias, run


def random_weight(layout: Layout, out_features: int, device: torch.device) -> quantize.Packed:
    """Weights of about 1 in any format, with scales so unlike that a mix-up of them would show."""
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def uniform(width: int, low: float, high: float) -> Tensor:
        return torch.empty(out_features, width, device=device).uniform_(low, high, generator=generator)

    if layout.format in ("int8", "int4"):
        weight = uniform(layout.in_features, -1.5, 2) * uniform(1, 0.1, 1.1)
        return quantize.Int8(weight) if layout.format == "int8" else quantize.Int4(weight)

    codes, scales = uniform(layout.row_bytes, 0, 256).byte(), uniform(layout.n_groups, 0.2, 2)
    if layout.format == "mxfp4":
        return quantize.MXFP4(codes, uniform(layout.n_groups, 123, 128).byte(), layout)
    if layout.format == "fp8":
        codes = torch.where(codes & 127 == 127, 0, codes)  # those two are NaN
        return quantize.Float8(codes, (scales / 128).view(torch.int32), layout)
    levels = 2**layout.bits
    zeros = uniform(layout.n_groups, 0, levels).int()
    return quantize.ZeroPoint(codes, (2 * scales / levels).half().float().view(torch.int32) | zeros, layout)
