"""LLaMA-Adapter (Zhang et al., 2023): every token also attends to a short learned prompt, through a gate.

    y = attention(q, k, v) + tanh(gate) * softmax(q k_promptᵀ * scale) v_prompt

The gate starts at zero, so the model starts out as its base. The prompt has a softmax of its own and no position, so
it needs no mask and no place in the KV cache. All of it hangs on one hook: `Attention.attend`.
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from litmodel import config, model
from litmodel.errors import LitModelError
from litmodel.lora import install


@dataclass(kw_only=True)
class Config(config.Config):
    """LLaMA-Adapter's settings.

    Args:
        adapter_prompt_length: How many vectors each layer's prompt has.
        adapter_start_layer: The first layer with a prompt. By default a sixteenth of the way up: layer 2 of 32.
    """

    adapter_prompt_length: int = 10
    adapter_start_layer: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("adapter_prompt_length")
        if self.adapter_start_layer is None:
            self.adapter_start_layer = self.n_layer // 16
        if not 0 <= (start := self.adapter_start_layer) < self.n_layer:
            raise LitModelError(f"adapter_start_layer must be from 0 to {self.n_layer - 1}, not {start}.")
        for layer in range(start, self.n_layer):
            if not self.recurs(layer) and (kind := self.attention_class(layer)):
                file = kind.partition(":")[0]
                raise LitModelError(f"LLaMA-Adapter needs the usual attention, not that of layers/{file}.py. Use LoRA.")


class GPT(model.GPT):
    config: Config

    def make_attention(self, layer: int) -> model.Attention:
        """The prompt goes on whatever attention the model has, which may be a user's own."""
        config, attention = self.config, super().make_attention(layer)
        if layer < (config.adapter_start_layer or 0) or config.recurs(layer):
            return attention
        if not isinstance(attention, model.Attention):
            name = type(attention).__name__
            raise LitModelError(f"LLaMA-Adapter needs a subclass of Attention, and {name} is not one. Use LoRA.")
        with self.device:
            prompt = nn.Parameter(torch.empty(config.adapter_prompt_length, config.n_embd))
            gate = nn.Parameter(torch.empty(config.n_head, 1))
        install(attention, Attention, adapter_prompt=prompt, adapter_gate=gate)
        cast(Attention, attention).reset_adapter()
        return attention

    def is_trainable(self, name: str) -> bool:
        return ".adapter_" in name


class Attention(model.Attention):
    adapter_prompt: nn.Parameter  # (P, n_embd)
    adapter_gate: nn.Parameter  # (n_head, 1)

    def reset_adapter(self) -> None:
        nn.init.normal_(self.adapter_prompt)
        nn.init.zeros_(self.adapter_gate)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: model.Batch) -> Tensor:
        y = super().attend(q, k, v, batch)
        _, prompt_k, prompt_v = self.project(self.adapter_prompt.to(q.dtype), batch)  # (P, n_query_groups, head_size)
        grouped = q.unflatten(1, (self.config.n_query_groups, -1))  # (N, n_query_groups, heads a group, head_size)
        weights = (torch.einsum("nghd,pgd->nghp", grouped, prompt_k) * self.scale).softmax(dim=-1)
        from_prompt = torch.einsum("nghp,pgd->nghd", weights, prompt_v).flatten(1, 2)  # (N, n_head, head_size)
        return y + self.adapter_gate.tanh().to(y.dtype) * from_prompt
