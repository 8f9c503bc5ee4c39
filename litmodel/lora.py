"""LoRA (Hu et al., 2021): freeze W, and learn a low-rank change to it.

```
        ┌────── W (frozen) ──────┐
    x ──┤                        + ── y = x Wᵀ + scale * x Aᵀ Bᵀ
        └─── A ── rank r ── B ───┘
```

B starts at zero, so the model starts out as its base. It takes two overrides of `GPT`: `make_linear` adds A and B,
and `is_trainable` freezes everything else. `Embedding` and `Head`, at the end, are only for `lora_tokens`.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel import config, model
from litmodel.errors import LitModelError

# For each part of a linear layer that can be adapted, the setting that says whether it is: lora_query, and so on.
TARGETS = {
    "query": "query",
    "key": "key",
    "value": "value",
    "projection": "projection",
    "head": "head",
    "gate": "mlp",
    "up": "mlp",
    "down": "mlp",
    "output_gate": "value",  # of layers/delta_net.py
}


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
        lora_tokens: Token ids whose own rows of the embedding and the head are trained too. By default, the markers
            in the replies that the base has never learned, such as a base model's <|im_end|>. [] trains none.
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
    lora_tokens: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("lora_r")
        if not 0 < self.lora_alpha < math.inf:
            raise LitModelError(f"lora_alpha must be above 0, not {self.lora_alpha}.")
        if not 0 <= self.lora_dropout < 1:
            raise LitModelError(f"lora_dropout must be at least 0 and below 1, not {self.lora_dropout}.")
        if not self.lora_parts:
            raise LitModelError("LoRA has nothing to adapt. Turn on at least one target, such as lora_query.")
        if tokens := self.lora_tokens:
            if len(set(tokens)) < len(tokens) or not all(token in range(self.vocab_size) for token in tokens):
                raise LitModelError(f"lora_tokens must be distinct ids below {self.vocab_size}, not {tokens}.")
            if self.lora_head:
                raise LitModelError("PEFT's format cannot hold both lora_head and lora_tokens. Choose one.")

    @property
    def lora_parts(self) -> set[str]:
        """The names, as `Linear.parts` has them, of what is adapted."""
        return {part for part, target in TARGETS.items() if getattr(self, f"lora_{target}")}


class GPT(model.GPT):
    config: Config

    def make_linear(self, in_features: int, parts: dict[str, int], bias: bool) -> model.Linear:
        if "head" in parts and self.config.lora_tokens:
            return Head(in_features, parts, bias, self.config.lora_tokens)
        if self.config.lora_parts.isdisjoint(parts):
            return super().make_linear(in_features, parts, bias)
        return Linear(in_features, parts, bias, self.config)

    def make_embedding(self) -> model.Embedding:
        return Embedding(self.config) if self.config.lora_tokens else super().make_embedding()

    def init_weights(self) -> None:
        super().init_weights()
        self.reset_adapter()

    @torch.no_grad()
    def reset_adapter(self) -> None:
        """The rows of `lora_tokens` start as the base's, and are shared if the base's are."""
        if isinstance(self.wte, Embedding) and isinstance(self.lm_head, Head):
            for module in (self.wte, self.lm_head):
                module.tokens = module.tokens.to(module.weight.device)
                module.lora_rows.copy_(module.weight[module.tokens])
            if self.config.tie_embeddings:
                self.lm_head.lora_rows = self.wte.lora_rows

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
            elif isinstance(module, Embedding | Head):
                module.weight.data[module.tokens] = module.lora_rows.data.to(module.weight.dtype)
        self.config.tie_embeddings = self.lm_head.weight is self.wte.weight


class Linear(model.Linear):
    """Each adapted part of a fused layer has its own A and B, just as if the layer were not fused."""

    disabled = False  # inside `LLM.adapter_disabled`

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
        if self.merged or self.disabled:
            return y
        A, B = self.factors()
        x = F.dropout(x, self.dropout, self.training)
        if (fast := batch.kernels.low_rank(self, y, x, A, B, self.scale)) is not None:  # the same, in less memory
            return fast
        return add_low_rank(y, x, A, B, self.scale)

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


def add_low_rank(y: Tensor, x: Tensor, A: Tensor, B: Tensor, scale: float, unused: Tensor | None = None) -> Tensor:
    """y + scale * x Aᵀ Bᵀ. If there are many adapters, `unused` (N, r) marks the ranks that a token skips."""
    A, B = A.to(y.dtype), B.to(y.dtype)  # they are trained in fp32, whatever W is
    low = x @ A.T  # (N, r)
    if unused is not None:
        low = low.masked_fill(unused, 0)
    return torch.addmm(y, low, B.T, alpha=scale)


def merged_weight(W: Tensor, A: Tensor, B: Tensor, scale: float) -> Tensor:
    """W + scale * B A. It is in fp32, so that the caller rounds it only once."""
    return torch.addmm(W.float(), B.float(), A.float(), alpha=scale)


# A base model has never been trained on its chat markers, so their rows are all alike. No change to the blocks can
# then make <|im_end|> likelier than the others, and the model cannot learn to stop. So those few rows are trained.


class Embedding(model.Embedding):
    tokens: Tensor
    disabled = False

    def __init__(self, config: Config) -> None:
        super().__init__(config.vocab_size, config.n_embd)
        self.register_buffer("tokens", torch.tensor(config.lora_tokens, device="cpu"), persistent=False)
        self.lora_rows = nn.Parameter(torch.empty(len(self.tokens), config.n_embd))

    def forward(self, ids: Tensor, batch: model.Batch | None = None) -> Tensor:
        x = super().forward(ids, batch)
        if self.disabled:
            return x
        matches = ids[:, None] == self.tokens  # (N, trained tokens)
        is_trained, row = matches.max(dim=1)  # whether an id is one of them, and which
        return torch.where(is_trained[:, None], F.embedding(row, self.lora_rows).to(x.dtype), x)


class Head(model.Linear):
    tokens: Tensor
    disabled = False

    def __init__(self, in_features: int, parts: dict[str, int], bias: bool, tokens: list[int]) -> None:
        super().__init__(in_features, parts, bias)
        self.register_buffer("tokens", torch.tensor(tokens, device="cpu"), persistent=False)
        self.lora_rows = nn.Parameter(torch.empty(len(tokens), in_features))

    def forward(self, x: Tensor, batch: model.Batch) -> Tensor:
        logits = super().forward(x, batch)
        if self.disabled:
            return logits
        bias = None if self.bias is None else self.bias[self.tokens].to(x.dtype)
        return logits.index_copy(1, self.tokens, F.linear(x, self.lora_rows.to(x.dtype), bias))
