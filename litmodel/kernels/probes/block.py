"""The checks on first use of the two operations that reach across the parts of a block."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from litmodel import lora, model
from litmodel.kernels import block
from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.low_rank import Recipes
from litmodel.kernels.probes import Probe, Random, batch_with, linear_with, norm_with

_OUTPUTS = 37  # the kernel is compiled once for any number of them


def matvec(
    random: Random,
    layer: tuple[int, torch.dtype, bool],
    norm: tuple[torch.dtype, float, bool] | None,
    activation: str | None,
    function: Callable[[Tensor], Tensor] | None,
    adds: bool,
) -> Probe:
    in_features, stored, has_bias = layer
    n_rows = 2 * _OUTPUTS if activation else _OUTPUTS
    weight = random.normal(n_rows, in_features, dtype=stored) / in_features**0.5
    bias = random.normal(n_rows, dtype=stored) if has_bias else None
    before = norm_with(random.normal(in_features, dtype=norm[0]), *norm[1:]) if norm else None

    def run(kernels: Kernels, x: Tensor, residual: Tensor | None = None) -> Tensor | None:
        if kernels.backends:
            return block.matvec(kernels, x, SimpleNamespace(weight=weight, bias=bias), before, activation, residual)
        batch = batch_with(kernels)
        y = linear_with(weight, bias)(before(x, batch) if before else x, batch)
        y = model.gated_activation(y, activation, batch) if activation else y
        return y if residual is None else residual + y

    return [random.normal(1, in_features)] + [random.normal(1, _OUTPUTS)] * adds, run


def low_rank(random: Random) -> Probe:
    """It has no kernel of its own, so one small size serves."""
    return [random.normal(3, 24), random.normal(3, 32), random.normal(4, 16), random.normal(24, 4)], activate_and_adapt


def activate_and_adapt(kernels: Kernels, y: Tensor, gate_up: Tensor, A: Tensor, B: Tensor) -> Any:
    """y, plus LoRA's branch on the gated activation of `gate_up`."""
    layer = nn.ModuleList()  # it stands for a linear layer, and the list around it for a block
    kernels._recipes = Recipes(nn.ModuleList([layer]))
    x = model.gated_activation(gate_up, "silu", batch_with(kernels))
    if kernels.backends:
        return kernels.low_rank(layer, y.clone(), x, A, B, 0.5)
    return lora.add_low_rank(y, x, A, B, 0.5)
