"""LLaMA-Adapter V2 (Gao et al., 2023): Adapter, plus a scale and a bias on each linear layer, and trainable norms.

    y = scale * (linear(x) + bias)

The scale starts at one and the bias at zero, so the model starts out as its base.
"""

import torch
from torch import Tensor, nn

from litmodel import adapter, model

Config = adapter.Config


class GPT(adapter.GPT):
    def make_linear(self, in_features: int, parts: dict[str, int], bias: bool) -> model.Linear:
        return Linear(in_features, parts, bias)

    def is_trainable(self, name: str) -> bool:
        return super().is_trainable(name) or isinstance(self.get_submodule(name.rpartition(".")[0]), model.Norm)


class Linear(model.Linear):
    def __init__(self, in_features: int, parts: dict[str, int], bias: bool) -> None:
        super().__init__(in_features, parts, bias)
        self.adapter_scale = nn.Parameter(torch.empty(self.out_features))
        self.adapter_bias = nn.Parameter(torch.empty(self.out_features))
        self.reset_adapter()

    def reset_adapter(self) -> None:
        nn.init.ones_(self.adapter_scale)
        nn.init.zeros_(self.adapter_bias)

    def forward(self, x: Tensor, batch: model.Batch) -> Tensor:
        y = super().forward(x, batch)
        return (self.adapter_scale * (y + self.adapter_bias)).to(y.dtype)  # they are trained in fp32, whatever W is
