"""Trained LoRA adapters that run beside a loaded model's weights, unmerged."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from litmodel.model import Batch

Forward = Callable[[Tensor, Batch], Tensor]


def extend(module: nn.Module, name: str, extension: nn.Module) -> None:
    """Route a module's calls through `extension(its own forward, x, batch)`, which becomes its child `name`."""
    module.add_module(name, extension)
    module.forward = partial(extension.forward, module.forward)


class LowRank(nn.Module):
    """One adapter's change to a linear layer, for every token: y + x Aᵀ B."""

    def __init__(self, A: Tensor, B: Tensor) -> None:
        super().__init__()
        self.A, self.B = nn.Buffer(A), nn.Buffer(B)

    def forward(self, base: Forward, x: Tensor, batch: Batch) -> Tensor:
        return torch.addmm(base(x, batch), x @ self.A.T, self.B)
