"""LLaMA-Adapter V2 (Gao et al., 2023): Adapter, plus a scale and a bias on each linear layer, and trainable norms.

    y = scale * (linear(x) + bias)

The scale starts at one and the bias at zero, so the model starts out as its base.
"""

from typing import cast

import torch
from torch import Tensor, nn

from litmodel import adapter, model
from litmodel.lora import device_of, install

Config = adapter.Config


class GPT(adapter.GPT):
    def make_linear(self, in_features: int, parts: dict[str, int], bias: bool) -> model.Linear:
        layer = super().make_linear(in_features, parts, bias)
        scale, shift = (nn.Parameter(torch.empty(layer.out_features, device=device_of(layer))) for _ in range(2))
        install(layer, Linear, adapter_scale=scale, adapter_bias=shift)
        cast(Linear, layer).reset_adapter()
        return layer

    def is_trainable(self, name: str) -> bool:
        return super().is_trainable(name) or isinstance(self.get_submodule(name.rpartition(".")[0]), model.Norm)


class Linear(model.Linear):
    adapter_scale: nn.Parameter  # (out_features,)
    adapter_bias: nn.Parameter

    def reset_adapter(self) -> None:
        nn.init.ones_(self.adapter_scale)
        nn.init.zeros_(self.adapter_bias)

    def forward(self, x: Tensor, batch: model.Batch) -> Tensor:
        y = super().forward(x, batch)
        return (self.adapter_scale * (y + self.adapter_bias)).to(y.dtype)  # they are trained in fp32, whatever W is
