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
from litmodel.kernels.experts import Activation, StackedLinear, Storage
from litmodel.kernels.probes import Probe, Random, batch_with, linear_with
from litmodel.kernels.probes.quantized import random_weight
from litmodel.kernels.quantized import Layout
from litmodel.layers.experts import ClampedMLP, run_experts
from litmodel.model import MLP, Batch, Layer
from litmodel.quantize import Int4, Int8, Packed

_FEW_ROWS = 257  # with fewer, the largest output, against which errors are measured, could be small by chance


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
    tile_height: int,
    per_token: int,
    n_embd: int,
    size: int,
    stored: tuple[Storage, Storage],
    activation: Activation,
    function: Callable[[Tensor], Tensor] | None,
) -> Probe:
    """`function` is the activation's, and is here only so that a new one is probed anew."""
    n_expert, n_tokens = 3, max(2, 2 * tile_height // per_token)
    if random.device.type == "cpu":  # the real sizes would take long, and these end in the same way
        n_embd, size = min(n_embd, 128 + n_embd % 128), min(size, 128 + size % 128)

    gate_up, gate_ups = _linears(random, n_expert, size * (1 + activation.gated), n_embd, stored[0])
    down, downs = _linears(random, n_expert, n_embd, size, stored[1])
    experts = nn.ModuleList(map(partial(_Expert, activation), gate_ups, downs))
    # The last expert gets most of the tokens, which take it more than one tile.
    chosen = (random.normal(n_tokens, per_token).abs() * 2 * n_expert).long().clamp(max=n_expert - 1)

    def run(kernels: Kernels, x: Tensor, weights: Tensor) -> Tensor:
        if kernels.backends:
            return kernels.run("experts", (), x, weights, chosen, gate_up, down, activation, tile_height)
        return run_experts(experts, x, weights, chosen, batch_with(kernels))

    x = 3 * random.normal(n_tokens, n_embd)  # so that some sums reach a clamp
    return [x, random.normal(n_tokens, per_token, dtype=torch.float32)], run


def _linears(
    random: Random, n_expert: int, out_features: int, in_features: int, stored: Storage
) -> tuple[StackedLinear, list[Layer]]:
    """One linear layer of every expert: stacked for the kernel, and one by one for the source."""
    first_rows = _FEW_ROWS * torch.arange(n_expert, device=random.device)[:, None]
    rows = first_rows + torch.arange(out_features, device=random.device) % _FEW_ROWS  # (n_expert, out_features)
    if isinstance(stored.format, Layout):
        layout = Layout.of(stored.format.format, in_features, stored.format.group_size)
        packed = random_matrix(layout, n_expert * _FEW_ROWS, random.device)
        few = packed.dequantize()
        stacked = StackedLinear(packed.codes[rows], scales=packed.scale_bits[rows], layout=layout)
    else:
        few = random.normal(n_expert * _FEW_ROWS, in_features, dtype=stored.format) / in_features**0.5
        stacked = StackedLinear(few[rows])
    few = few.to(random.dtype)  # as the source rounds W. Otherwise a sum could fall on the other side of a clamp
    bias = random.normal(len(few), dtype=stored.bias) if stored.bias else None
    input_order = random.normal(n_expert, in_features).argsort() if stored.has_input_order else None

    def linear(expert: int, x: Tensor, batch: Batch) -> Tensor:
        x = x if input_order is None else x[:, input_order[expert]]
        return linear_with(few, bias)(x, batch)[:, rows[expert]]

    stacked = stacked._replace(bias=None if bias is None else bias[rows], input_order=input_order)
    return stacked, [partial(linear, expert) for expert in range(n_expert)]


def random_matrix(layout: Layout, out_features: int, device: torch.device) -> Packed:
    """Quantised weights of about 1 / sqrt(in_features). Larger ones would overflow fp16 in an expert's second layer."""
    matrix, halvings = random_weight(layout, out_features, device), layout.in_features.bit_length() // 2
    if isinstance(matrix, Int8 | Int4):
        return type(matrix)(matrix.dequantize() / 2**halvings)
    matrix.scale_bits.sub_(halvings << (0 if layout.format == "mxfp4" else 23))  # a scale is an exponent, or an fp32
    return matrix
