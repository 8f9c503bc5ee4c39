"""LoRA (Hu et al., 2021): freeze W, and learn a low-rank change to it.

```
        ┌────── W (frozen) ──────┐
    x ──┤                        + ── y = x Wᵀ + scale * x Aᵀ Bᵀ
        └─── A ── rank r ── B ───┘
```

B starts at zero, so the model starts out as its base. It takes two overrides of `GPT`: `make_linear` adds A and B,
and `is_trainable` freezes everything else.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel import config, model
from litmodel.errors import LitModelError


@dataclass(kw_only=True)
class Config(config.Config):
    """LoRA's settings.

    Args:
        lora_r: The rank of each change.
        lora_alpha: Each change is scaled by alpha / r.
        lora_dropout: The share of inputs that the low-rank branch drops while training.
        lora_rslora: Scale by alpha / sqrt(r) instead, which keeps high ranks learning (rsLoRA).
        lora_query: Adapt the query projection.
        lora_key: Adapt the key projection.
        lora_value: Adapt the value projection.
        lora_projection: Adapt attention's output projection.
        lora_mlp: Adapt the MLP.
        lora_head: Adapt the head, which makes the logits.
    """

    lora_r: int = 8
    lora_alpha: float = 16
    lora_dropout: float = 0.0
    lora_rslora: bool = False
    lora_query: bool = True
    lora_key: bool = True
    lora_value: bool = True
    lora_projection: bool = True
    lora_mlp: bool = True
    lora_head: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("lora_r")
        if not 0 < self.lora_alpha < math.inf:
            raise LitModelError(f"lora_alpha must be above 0, not {self.lora_alpha}.")
        if not 0 <= self.lora_dropout < 1:
            raise LitModelError(f"lora_dropout must be at least 0 and below 1, not {self.lora_dropout}.")
        if not self.lora_parts:
            raise LitModelError("LoRA has nothing to adapt. Turn on at least one target, such as lora_query.")

    @property
    def lora_parts(self) -> set[str]:
        """The names, as `Linear.parts` has them, of what is adapted."""
        parts = {part for part in ("query", "key", "value", "projection", "head") if getattr(self, f"lora_{part}")}
        if self.lora_mlp:
            parts |= {"gate", "up", "down"}
        return parts


class GPT(model.GPT):
    config: Config

    def make_linear(self, in_features: int, parts: dict[str, int], bias: bool) -> model.Linear:
        if self.config.lora_parts.isdisjoint(parts):
            return super().make_linear(in_features, parts, bias)
        return Linear(in_features, parts, bias, self.config)

    def is_trainable(self, name: str) -> bool:
        """This is what freezes W. Training begins by setting `requires_grad = is_trainable(name)` on each parameter.

        So A and B get gradients, and W costs neither a gradient nor any of the optimiser's memory.
        """
        return ".lora_" in name

    def merge(self) -> None:
        """Fold every change into its weight. The model computes the same, and runs as fast as its base."""
        for module in self.modules():
            if isinstance(module, Linear):
                module.merge()
        self.config.tie_embeddings = self.lm_head.weight is self.wte.weight


class Linear(model.Linear):
    """Each adapted part of a fused layer has its own A and B, just as if the layer were not fused."""

    def __init__(self, in_features: int, parts: dict[str, int], bias: bool, config: Config) -> None:
        super().__init__(in_features, parts, bias)
        r = config.lora_r
        adapted = [part for part in parts if part in config.lora_parts]
        self.scale = config.lora_alpha / (math.sqrt(r) if config.lora_rslora else r)
        self.dropout = config.lora_dropout
        self.merged = False
        self.lora_A = nn.ParameterDict([(part, torch.empty(r, in_features)) for part in adapted])
        self.lora_B = nn.ParameterDict([(part, torch.empty(parts[part], r)) for part in adapted])
        self.reset_adapter()

    def reset_adapter(self) -> None:
        """A starts as an ordinary linear layer would, and B at zero."""
        bound = self.in_features**-0.5
        for part in self.lora_A:
            nn.init.uniform_(self.lora_A[part], -bound, bound)
            nn.init.zeros_(self.lora_B[part])

    def factors(self) -> tuple[Tensor, Tensor]:
        """One A and one B for the whole layer, so that it takes two matmuls however many parts it has.

        ```
            A = │ A_q │      B = │ B_q   0  │  q       with the query and the value adapted
                │ A_v │          │  0    0  │  k
                                 │  0   B_v │  v
        ```
        """
        A = torch.cat(list(self.lora_A.values()))
        blocks = [
            self.lora_B[part] if part in self.lora_B else A.new_empty(rows.stop - rows.start, 0)
            for part, rows in self.parts.items()
        ]
        return A, torch.block_diag(*blocks)

    def forward(self, x: Tensor, batch: model.Batch) -> Tensor:
        y = super().forward(x, batch)  # x Wᵀ
        if self.merged:
            return y
        A, B = self.factors()
        A, B = A.to(y.dtype), B.to(y.dtype)  # they are trained in fp32, whatever W is
        low = F.dropout(x, self.dropout, self.training) @ A.T  # (N, r for each adapted part)
        return torch.addmm(y, low, B.T, alpha=self.scale)  # y + scale * low Bᵀ

    @torch.no_grad()
    def merge(self) -> None:
        if self.quantized is not None:
            raise LitModelError("LoRA cannot be merged into quantised weights. Save it, and use `litmodel merge_lora`.")
        if not self.merged:
            weight = merged_weight(self.weight, *self.factors(), self.scale)
            # A new parameter, as a tied head must leave the embedding as it was.
            self.weight = nn.Parameter(weight.to(self.weight.dtype), self.weight.requires_grad)
            self.lora_A.clear()
            self.lora_B.clear()
            self.merged = True


def merged_weight(W: Tensor, A: Tensor, B: Tensor, scale: float) -> Tensor:
    """W + scale * B A. It is in fp32, so that the caller rounds it only once."""
    return torch.addmm(W.float(), B.float(), A.float(), alpha=scale)
