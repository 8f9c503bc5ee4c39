"""The check on first use of a layer's experts.

Each matrix has only a few different rows, which are repeated to fill the kernel's. So the kernel runs at the model's
shapes, and the source needs little time or memory.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.experts import Activation, StackedLinear
from litmodel.kernels.probes import Probe, Random, batch_with, linear_with
from litmodel.layers.experts import ClampedMLP, run_experts
from litmodel.model import MLP, Batch, Layer

_FEW_ROWS = 37


class _Expert(nn.Module):
    """An expert's own `forward`, around two other linear layers."""

    def __init__(self, activation: Activation, gate_up: Layer, down: Layer) -> None:
        super().__init__()
        name, gated, limit, alpha = activation
        self.config = SimpleNamespace(activation=name, gated_mlp=gated, swiglu_limit=limit, swiglu_alpha=alpha)
        self.gate_up, self.down = gate_up, down
        self.kind: Any = ClampedMLP if name == "clamped" else MLP

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kind.forward(self, x, batch)


def probe(
    random: Random,
    route: tuple[bool, int],
    per_token: int,
    n_embd: int,
    size: int,
    stored: tuple[tuple[torch.dtype, bool], ...],
    activation: Activation,
    function: Callable[[Tensor], Tensor] | None,
) -> Probe:
    """`route` is whether there is a single token, and the height of a tile. The probe's tokens go the same way."""
    is_single, height = route
    n_expert = max(3, (per_token + 3) // 4)
    n_tokens = 1 if is_single else max(2, height * n_expert // (2 * per_token))
    if random.device.type == "cpu":  # the real sizes would take long, and these end in the same way
        n_embd, size = min(n_embd, 128 + n_embd % 128), min(size, 128 + size % 128)

    gate_up, gate_ups = _linears(random, n_expert, size * (1 + activation.gated), n_embd, *stored[0])
    down, downs = _linears(random, n_expert, n_embd, size, *stored[1])
    experts = nn.ModuleList(map(partial(_Expert, activation), gate_ups, downs))
    # The last expert gets most of the tokens, which take it more than one tile.
    chosen = (random.normal(n_tokens, per_token).abs() * 2 * n_expert).long().clamp(max=n_expert - 1)

    def run(kernels: Kernels, x: Tensor, weights: Tensor) -> Tensor:
        if kernels.backends:
            return kernels.run("experts", (), x, weights, chosen, gate_up, down, activation)
        return run_experts(experts, x, weights, chosen, batch_with(kernels))

    return [3 * random.normal(n_tokens, n_embd), random.normal(n_tokens, per_token, dtype=torch.float32)], run


def _linears(
    random: Random, n_expert: int, out_features: int, in_features: int, dtype: torch.dtype, has_bias: bool
) -> tuple[StackedLinear, list[Layer]]:
    """One linear layer of every expert: stacked for the kernel, and one by one for the source."""
    weight = random.normal(n_expert, _FEW_ROWS, in_features, dtype=dtype) / in_features**0.5
    bias = random.normal(n_expert, _FEW_ROWS) if has_bias else None
    repeated = torch.arange(out_features, device=random.device) % _FEW_ROWS

    def linear(expert: int, x: Tensor, batch: Batch) -> Tensor:
        return linear_with(weight[expert], None if bias is None else bias[expert])(x, batch)[:, repeated]

    stacked = StackedLinear(weight.index_select(1, repeated), None if bias is None else bias.index_select(1, repeated))
    return stacked, [partial(linear, expert) for expert in range(n_expert)]
