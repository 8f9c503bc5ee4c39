"""LoRA (Hu et al., 2021): freeze W, and learn a low-rank change to it.

```
        ┌────── W (frozen) ──────┐
    x ──┤                        + ── y = W x + scale * B (A x)
        └─── A ── rank r ── B ───┘
```

W is (out, in), A is (r, in) and B is (out, r). The rank r is small, so A and B hold few numbers.
B starts at zero, so the model starts out as its base.

The maths comes first, then the model that uses it, its settings, and how a layer is given LoRA.
In the code each token is a row of x, so W x is written x Wᵀ.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass
from functools import cache
from itertools import chain
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel import config, model
from litmodel.errors import LitModelError
from litmodel.ops import op


@op
def add_low_rank(y: Tensor, x: Tensor, A: Tensor, B: Tensor, scale: float) -> Tensor:
    """y + scale * x Aᵀ Bᵀ. A kernel may write the sum into y's memory."""
    A, B = A.to(y.dtype), B.to(y.dtype)  # they are trained in fp32, whatever W is
    low = x @ A.T  # (N, r)
    return torch.addmm(y, low, B.T, alpha=scale)


def merged_weight(W: Tensor, A: Tensor, B: Tensor, scale: float) -> Tensor:
    """W + scale * B A. It is in fp32, so that the caller rounds it only once."""
    return torch.addmm(W.float(), B.float(), A.float(), alpha=scale)


class Linear(model.Linear):
    """Each adapted part of a fused layer has its own A and B, just as if the layer were not fused."""

    lora_A: nn.ParameterDict  # by part, such as "query": (r, in_features)
    lora_B: nn.ParameterDict  # by part: (that part's outputs, r)
    scale: float
    dropout: float
    merged = False  # the change has been added to W
    disabled = False  # inside `LLM.adapter_disabled`

    def forward(self, x: Tensor, batch: model.Batch) -> Tensor:
        y = super().forward(x, batch)  # x Wᵀ
        if self.merged or self.disabled:
            return y
        A, B = self.factors()
        x = F.dropout(x, self.dropout, self.training)
        return add_low_rank(y, x, A, B, self.scale)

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

    def reset_adapter(self) -> None:
        """A starts as an ordinary linear layer would, and B at zero."""
        bound = self.in_features**-0.5
        for part in self.lora_A:
            nn.init.uniform_(self.lora_A[part], -bound, bound)
            nn.init.zeros_(self.lora_B[part])

    @torch.no_grad()
    def merge(self, dtype: torch.dtype | None = None) -> None:
        """`dtype` is for a weight that is stored in fewer bits than it is used in."""
        if self.quantized is not None:
            raise LitModelError("LoRA cannot be merged into quantised weights. Save it, and use `litmodel merge_lora`.")
        if not self.merged:
            weight = merged_weight(self.weight, *self.factors(), self.scale)
            # A new parameter, as a tied head must leave the embedding as it was.
            self.weight = nn.Parameter(weight.to(dtype or self.weight.dtype), self.weight.requires_grad)
            self.lora_A.clear()
            self.lora_B.clear()
            self.merged = True


class GPT(model.GPT):
    """LoRA takes two overrides: `make_linear` adds A and B, and `is_trainable` freezes the rest."""

    config: "Config"

    def make_linear(self, in_features: int, parts: dict[str, int], bias: bool) -> model.Linear:
        layer = super().make_linear(in_features, parts, bias)
        adapt_linear(layer, self.config)
        return layer

    def is_trainable(self, name: str) -> bool:
        """This is what freezes W. Training sets `requires_grad = is_trainable(name)` on each parameter.

        So A and B get gradients, and W costs neither a gradient nor any of the optimiser's memory.
        """
        return ".lora_" in name

    def merge(self) -> None:
        """Fold every change into its weight. The model computes the same, and runs as fast as its base."""
        if self.dtype.itemsize < 4:  # in bf16, 1.0 + 0.001 is 1.0
            raise LitModelError("Merging in half precision would lose much of the change. Call model.float() first.")
        for module in self.modules():
            if isinstance(module, Linear):
                module.merge(self.dtype)
            elif isinstance(module, Embedding | Head):
                module.weight.data[module.tokens] = module.lora_rows.data.to(module.weight.dtype)
        self.config.tie_embeddings = self.lm_head.weight is self.wte.weight

    # The rest of this class is only for `lora_tokens`.

    def make_embedding(self) -> model.Embedding:
        layer = super().make_embedding()
        if self.config.lora_tokens:
            _adapt_rows(layer, Embedding, self.config.lora_tokens)
        return layer

    def init_weights(self) -> None:
        super().init_weights()
        self.reset_adapter()

    @torch.no_grad()
    def reset_adapter(self) -> None:
        """The rows of `lora_tokens` start as the base's, and are shared if the base's are."""
        if isinstance(self.wte, Embedding) and isinstance(self.lm_head, Head) and not self.wte.weight.is_meta:
            for module in (self.wte, self.lm_head):
                module.tokens = module.tokens.to(module.weight.device)
                module.lora_rows.copy_(module.weight[module.tokens])
            if self.config.tie_embeddings:
                self.lm_head.lora_rows = self.wte.lora_rows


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


# Training the rows of single tokens (`lora_tokens`)
#
# A base model has never been trained on its chat markers, so their rows are all alike. No change to
# the blocks can then make <|im_end|> likelier than the others, and the model cannot learn to stop.
# So those few rows of the embedding and the head are trained.


class Embedding(model.Embedding):
    tokens: Tensor  # the ids whose rows are trained
    lora_rows: nn.Parameter  # (trained tokens, n_embd)
    disabled = False

    def forward(self, ids: Tensor, batch: model.Batch | None = None) -> Tensor:
        x = super().forward(ids, batch)
        if self.disabled:
            return x
        matches = ids[:, None] == self.tokens  # (N, trained tokens)
        is_trained, row = matches.max(dim=1)  # whether an id is one of them, and which
        return torch.where(is_trained[:, None], F.embedding(row, self.lora_rows).to(x.dtype), x)


class Head(model.Linear):
    tokens: Tensor
    lora_rows: nn.Parameter
    disabled = False

    def forward(self, x: Tensor, batch: model.Batch) -> Tensor:
        logits = super().forward(x, batch)
        if self.disabled:
            return logits
        bias = None if self.bias is None else self.bias[self.tokens].to(x.dtype)
        return logits.index_copy(1, self.tokens, F.linear(x, self.lora_rows.to(x.dtype), bias))


# Giving a layer LoRA


def install(layer: nn.Module, kind: type, **added: Any) -> None:
    """Turn a layer into a `kind`, in place, and give it the attributes that this class needs.

    All LoRA goes in this way: in a new model or a loaded one, to be trained or to be served.
    It is still the same object, so it keeps its weights (quantised or not), their names and its hooks.
    """
    if not isinstance(layer, kind) and (taken := [name for name in added if hasattr(layer, name)]):
        clash = f"{type(layer).__name__} has an attribute {taken[0]!r}, and LoRA needs that name"
        raise LitModelError(f"{clash}. Rename it.")
    for name, value in added.items():
        setattr(layer, name, value)
    present: type = type(layer)
    layer.__class__ = combined(kind, present)


@cache
def combined(ours: type, present: type) -> type:
    """A class that is both. If `present` is the user's own, our `super()` calls go through it."""
    if issubclass(ours, present):
        return ours
    if issubclass(present, ours):
        return present
    both = type(ours.__name__, (ours, present), {"__reduce_ex__": pickled_through(combined, ours, present)})
    return dataclass(kw_only=True)(both) if is_dataclass(ours) else both  # a Config keeps the fields of each


def pickled_through(make_class: Callable[..., type], *arguments: Any) -> Callable:
    """A `__reduce_ex__` for a class that is made as the program runs, which pickle cannot find by its name."""
    return lambda self, protocol: (_new_instance, (make_class, arguments), self.__getstate__())


def _new_instance(make_class: Callable[..., type], arguments: tuple) -> Any:
    return object.__new__(make_class(*arguments))


def check_can_install(gpt: model.GPT, names: Iterable[str]) -> None:
    """A `forward` that was assigned to a layer would hide that of its new class."""
    for name in names:
        if "forward" in vars(gpt.get_submodule(name)):
            way_out = "Use a hook or a subclass"
            raise LitModelError(f"LoRA cannot go on {name}, whose forward was assigned. {way_out}.")


def adapt_linear(layer: model.Linear, config: Config) -> None:
    """Give a layer the LoRA that `config` asks for, if it asks for any."""
    if "head" in layer.parts and config.lora_tokens:
        _adapt_rows(layer, Head, config.lora_tokens)
    if config.lora_parts.isdisjoint(layer.parts):
        return
    r, device = config.lora_r, device_of(layer)
    A, B = nn.ParameterDict(), nn.ParameterDict()
    for part, rows in layer.parts.items():
        if part in config.lora_parts:
            A[part] = torch.empty(r, layer.in_features, device=device)
            B[part] = torch.empty(rows.stop - rows.start, r, device=device)
    scale = config.lora_alpha / (math.sqrt(r) if config.lora_rslora else r)
    install(layer, Linear, lora_A=A, lora_B=B, scale=scale, dropout=config.lora_dropout)
    cast(Linear, layer).reset_adapter()


def remove_from(layer: Linear) -> None:
    """Undo `adapt_linear`."""
    del layer.lora_A, layer.lora_B, layer.scale, layer.dropout
    before: type = next(each for each in type(layer).__mro__ if not issubclass(each, Linear))
    layer.__class__ = before


def has_own_forward(layer: nn.Module) -> bool:
    """Whether a user's class has changed what a layer computes. LoRA beside it is then not LoRA merged into it."""
    return any("forward" in vars(each) and not is_ours(each) for each in type(layer).__mro__ if each is not nn.Module)


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("litmodel.")


def _adapt_rows(layer: model.Embedding | model.Linear, kind: type, tokens: list[int]) -> None:
    """`GPT.reset_adapter` gives the rows their values, once the base's are known."""
    ids = nn.Buffer(torch.tensor(tokens, device="cpu"), persistent=False)
    rows = torch.empty(len(tokens), layer.weight.size(1), device=layer.weight.device)
    install(layer, kind, tokens=ids, lora_rows=nn.Parameter(rows))


def device_of(layer: nn.Module) -> torch.device:
    """A quantised layer has no `weight` to ask. Its codes are buffers."""
    return next(chain(layer.parameters(), layer.buffers())).device


def add_lora(gpt: model.GPT, **settings: Any) -> None:
    """Turn a model that already exists into a `lora.GPT`. The settings are the fields of `Config`."""
    present: type = type(gpt.config)
    config = combined(Config, present)(**asdict(gpt.config) | settings)
    if config.lora_tokens and gpt.lm_head.quantized is not None:
        raise LitModelError("lora_tokens cannot train the rows of a quantised head. Leave out quantize_head.")
    linears = {name: each for name, each in gpt.named_modules() if isinstance(each, model.Linear)}
    adapted = [name for name, each in linears.items() if config.lora_parts & each.parts.keys()]
    check_can_install(gpt, [*adapted, "wte", "lm_head"] if config.lora_tokens else adapted)

    for layer in linears.values():
        adapt_linear(layer, config)
    if config.lora_tokens:
        _adapt_rows(gpt.wte, Embedding, config.lora_tokens)
    install(gpt, GPT)
    before = gpt.config
    for module in gpt.modules():  # they go on sharing one Config, so that a change to it reaches them all
        if vars(module).get("config") is before:
            vars(module)["config"] = config
    cast(GPT, gpt).reset_adapter()


@contextmanager
def disabled(gpt: model.GPT) -> Iterator[None]:
    """Within this `with` block, the model computes what its base does."""
    layers = [each for each in gpt.modules() if isinstance(each, Linear | Embedding | Head)]
    if not isinstance(gpt, GPT) or any(isinstance(each, Linear) and each.merged for each in layers):
        way_out = "Call add_lora first, or load a LoRA adapter with trainable=True, which leaves it unmerged"
        raise LitModelError(f"The model has no LoRA to switch off. {way_out}.")
    before = [layer.disabled for layer in layers]
    for layer in layers:
        layer.disabled = True
    try:
        yield
    finally:
        for layer, was_disabled in zip(layers, before, strict=True):
            layer.disabled = was_disabled


# Running an adapter that is already trained

Factors = tuple[Tensor, Tensor]  # A of (r, in_features), and scale * Bᵀ of (r, out_features)
WeightAndBias = tuple[Tensor, Tensor | None]  # an embedding or a head that an adapter brings whole


class FrozenLinear(Linear):
    """LoRA that stays beside weights of 16 bits or fewer. Merged and then rounded, its small change would be lost."""

    A: Tensor  # for the whole layer, as `factors` gives them
    B: Tensor

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.A, self.B
