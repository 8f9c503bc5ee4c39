"""The check on first use of a matmul with quantised weights."""

from copy import deepcopy

import torch
from torch import Tensor

from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import Probe, Random

_FEW_OUTPUTS = 37


def probe(random: Random, rows: int, out_features: int, in_features: int, kind: type, bias: bool) -> Probe:
    """A few rows of weights, repeated to fill the kernel's. Quantising them all would take long, and much memory."""
    count = random.outputs(out_features)
    few = kind(random.normal(_FEW_OUTPUTS, in_features) + 0.3)
    many = deepcopy(few)
    repeated = torch.arange(count, device=random.device) % _FEW_OUTPUTS
    many.out_features, many.codes, many.scale_bits = count, few.codes[repeated], few.scale_bits[repeated]

    def run(kernels: Kernels, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if kernels.backends:
            return many.matmul(x, None if bias is None else bias[repeated], kernels)
        return few.matmul(x, bias, kernels)[:, repeated]

    return [random.normal(rows, in_features)] + [random.normal(_FEW_OUTPUTS)] * bias, run
