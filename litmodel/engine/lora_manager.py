"""Many trained LoRA adapters in one batch, beside a loaded model's weights and unmerged.

All of a layer's adapters lie side by side along the rank axis, and each token carries the id of its own:

```
              adapter 1     adapter 3                 table
    A      │ r rows     │ r' rows        │            id 0: offset 0, rank 0     the base model
    B      │ r rows     │ r' rows        │            id 1: offset 0, rank r
    owner  │ 1 1 1 1    │ 3 3 3 3 3 3    │            id 3: offset r, rank r'
```

An adapter's scale is folded into its B. An adapter may also bring a whole embedding or head (PEFT's
`modules_to_save`), perhaps with more tokens than the base has.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel.errors import LitModelError
from litmodel.lora import add_low_rank
from litmodel.model import GPT, Batch, Embedding, Linear

Factors = tuple[Tensor, Tensor]  # A of (r, in_features) and B of (r, out_features)
WeightAndBias = tuple[Tensor, Tensor | None]


class StackedLoRA(nn.Module):
    """Adds x Aᵀ B to a linear layer's output y, with each token's own adapter."""

    def __init__(self) -> None:
        super().__init__()
        self.ranks: dict[int, int] = {}  # by id, in the order of the rows
        self.A: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.B: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.owner: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        self.table: Tensor = nn.Buffer(torch.empty(0), persistent=False)

    def forward(self, y: Tensor, x: Tensor, batch: Batch) -> Tensor:
        if batch.adapter_ids is None or not self.ranks:
            return y
        if (fast := batch.kernels.multi_lora(y, x, self, batch.adapter_ids)) is not None:
            return fast
        return add_low_rank(y, x, self.A, self.B.T, scale=1.0, unused=batch.adapter_ids[:, None] != self.owner)

    def unstack(self) -> dict[int, Factors]:
        """Each adapter's factors, by id."""
        factors, start = {}, 0
        for id, rank in self.ranks.items():
            factors[id] = self.A[start : start + rank], self.B[start : start + rank]
            start += rank
        return factors

    def stack(self, factors: dict[int, Factors], n_ids: int) -> None:
        """Hold these adapters, and no others."""
        ranks = {id: len(A) for id, (A, _) in factors.items()}
        A = torch.cat([A for A, _ in factors.values()] or [self.A[:0]])
        B = torch.cat([B for _, B in factors.values()] or [self.B[:0]])
        owner = [id for id, rank in ranks.items() for _ in range(rank)]
        table = [(owner.index(id), ranks[id]) if id in ranks else (0, 0) for id in range(n_ids)]
        self.owner, self.table = torch.tensor(owner, device=A.device), torch.tensor(table, device=A.device)
        self.ranks, self.A, self.B = ranks, A, B  # last, so that running out of memory changes nothing


class MultiLoRALinear(Linear):
    loras: StackedLoRA

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.loras(super().forward(x, batch), x, batch)


class MultiLoRAHead(MultiLoRALinear):
    saved: dict[int, WeightAndBias]  # by id, the heads that adapters bring

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """Rows are as wide as the widest head. `LoRAManager.own_vocabulary` cuts each back to its adapter's."""
        logits = super().forward(x, batch)
        if batch.adapter_ids is None:
            return logits
        for id, (weight, bias) in self.saved.items():
            n_new_tokens = max(0, len(weight) - logits.size(1))
            logits = F.pad(logits, (0, n_new_tokens), value=-math.inf)
            own = logits[:, : len(weight)]
            own.copy_(torch.where(batch.adapter_ids[:, None] == id, F.linear(x, weight, bias), own))
        return logits


class MultiLoRAEmbedding(Embedding):
    saved: dict[int, WeightAndBias]  # by id, the embeddings that adapters bring

    def forward(self, ids: Tensor, batch: Batch | None = None) -> Tensor:
        if batch is None or batch.adapter_ids is None:
            return super().forward(ids, batch)
        # Every table is read for every token, so ids that a table lacks are clamped. Those rows are not used.
        x = super().forward(ids.clamp(max=len(self.weight) - 1), batch)
        for id, (weight, _) in self.saved.items():
            own = weight[ids.clamp(max=len(weight) - 1)]
            x = torch.where(batch.adapter_ids[:, None] == id, own, x)
        return x


@dataclass(eq=False)
class AdapterHandle:
    """An adapter stays loaded for as long as anyone holds its handle, so a running request never loses it."""

    id: int  # never used twice, so nothing that was cached for one adapter is taken for another's
    vocab_size: int


class LoRAManager:
    """The adapters that a model's requests may choose from."""

    def __init__(self, model: GPT) -> None:
        self.model = model
        self.version = 0  # grows whenever a tensor moves
        self._handles: WeakValueDictionary[int, AdapterHandle] = WeakValueDictionary()
        self._loaded: set[int] = set()
        self._n_ids = 1  # id 0 is the base model
        self._layers: dict[str, Any] = {}  # by name, those that have been replaced
        self._queue, self._lock = threading.Lock(), threading.Lock()
        self._holder: threading.Thread | None = None  # of the lock

    def add(self, factors: dict[str, Factors], modules_to_save: dict[str, WeightAndBias]) -> AdapterHandle:
        """Both are by our names of modules, on the right devices and in the model's dtype."""
        head = modules_to_save.get("lm_head")
        with self.in_use():
            for name in (*factors, *modules_to_save):
                if name not in self._layers:
                    self._layers[name] = self._replace_layer(name)
            handle = AdapterHandle(self._n_ids, len(head[0]) if head else self.model.config.vocab_size)
            self._handles[handle.id] = handle
            self._n_ids += 1
            self._restack({name: {handle.id: pair} for name, pair in factors.items()})
            for name, tensors in modules_to_save.items():
                self._layers[name].saved[handle.id] = tensors
        return handle

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the adapters unchanged for one model call, having first dropped those that nobody holds any more."""
        if self._holder is threading.current_thread():  # a logits processor or a hook has called the model in its turn
            yield
            return
        with self._queue:  # whoever waits here goes next, so a busy engine cannot shut `add` out
            self._lock.acquire()
        try:
            self._holder = threading.current_thread()
            if self._loaded != set(self._handles):
                self._restack({})
            yield
        finally:
            self._holder = None
            self._lock.release()

    def move_to(self, model: GPT) -> bool:
        """Serve another model. Returns whether it has the adapters too, as a copy or a wrapper of this one does."""
        with self.in_use():
            found = {}
            for name, layer in self._layers.items():
                with suppress(AttributeError):
                    if type(its := model.get_submodule(name)) is type(layer):
                        found[name] = its
            has_all = len(found) == len(self._layers)
            self.model, self._layers = model, found
        return has_all

    def own_vocabulary(self, logits: Tensor, adapter: AdapterHandle | None) -> Tensor:
        """No request may emit a token that only another's adapter has."""
        return logits[..., : adapter.vocab_size if adapter else self.model.config.vocab_size]

    @torch.inference_mode(False)  # a step may call this, and the model keeps what it makes
    def _restack(self, new: dict[str, dict[int, Factors]]) -> None:
        """Keep the adapters that have a handle, and add `new`."""
        self.version += 1
        self._loaded = set(self._handles)
        for name, layer in self._layers.items():
            layer.saved = {id: tensors for id, tensors in layer.saved.items() if id in self._loaded}
            if isinstance(layer, MultiLoRALinear):
                kept = {id: pair for id, pair in layer.loras.unstack().items() if id in self._loaded}
                layer.loras.stack(kept | new.get(name, {}), self._n_ids)

    def _replace_layer(self, name: str) -> nn.Module:
        """Put a multi-LoRA layer in the place of a plain one. It takes over the weights, their names and any hooks."""
        old = self.model.get_submodule(name)
        if "forward" in vars(old):
            raise LitModelError(
                f"An adapter cannot go on {name}, whose forward was assigned. Use a hook or a subclass."
            )
        kind: Any = {"wte": MultiLoRAEmbedding, "lm_head": MultiLoRAHead}.get(name, MultiLoRALinear)
        if not issubclass(kind, type(old)):  # it is of the user's own class, whose forward must still run
            kind = type(kind.__name__, (kind, type(old)), {})
        new = kind.__new__(kind)
        vars(new).update(vars(old))
        new.saved = {}
        if isinstance(new, MultiLoRALinear):
            new.loras = StackedLoRA()
        self.model.set_submodule(name, new)
        return new
