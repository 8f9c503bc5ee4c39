"""Trained LoRA adapters that run beside a loaded model's weights, unmerged: one, or many in the same batch.

All of a layer's adapters lie side by side along the rank axis, and each token carries the id of its own:

```
              adapter 1     adapter 3                 table
    A      │ r rows     │ r' rows        │            id 0: offset 0, rank 0     the base model
    B      │ r rows     │ r' rows        │            id 1: offset 0, rank r
    owner  │ 1 1 1 1    │ 3 3 3 3 3 3    │            id 3: offset r, rank r'
```

An adapter's scale is folded into its B. One with an embedding or a head of its own keeps that whole.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel.model import GPT, Batch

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


class Stack(nn.Module):
    """Many adapters' changes to a linear layer. Each token gets its own adapter's."""

    A: Tensor
    B: Tensor
    owner: Tensor
    table: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.ranks: dict[int, int] = {}  # by id, in the order of the rows
        self.A, self.B, self.owner, self.table = (nn.Buffer(torch.empty(0), persistent=False) for _ in range(4))

    def rebuild(self, live: set[int], n_ids: int, new: dict[int, tuple[Tensor, Tensor]]) -> None:
        """Keep the adapters that are `live`, and add `new`."""
        sizes = list(self.ranks.values())
        old = zip(self.ranks, self.A.split(sizes), self.B.split(sizes), strict=True) if sizes else ()
        factors = {id: (A, B) for id, A, B in old if id in live} | new
        ranks = {id: len(A) for id, (A, _) in factors.items()}
        if not factors:
            self.ranks, self.A, self.B = ranks, self.A[:0].clone(), self.B[:0].clone()
            return
        A, B = (torch.cat(side) for side in zip(*factors.values(), strict=True))
        owner = [id for id, rank in ranks.items() for _ in range(rank)]
        table = [(owner.index(id), ranks[id]) if id in factors else (0, 0) for id in range(n_ids)]
        self.owner, self.table = (torch.tensor(rows, device=A.device) for rows in (owner, table))
        self.ranks, self.A, self.B = ranks, A, B  # last, so that running out of memory changes nothing

    def forward(self, base: Forward, x: Tensor, batch: Batch) -> Tensor:
        y = base(x, batch)
        if batch.adapter_ids is None or not self.ranks:
            return y
        if (fast := batch.kernels.multi_lora(y, x, self, batch.adapter_ids)) is not None:
            return fast
        low = F.linear(x, self.A)  # (N, all the ranks)
        return y.addmm_(low.masked_fill_(batch.adapter_ids[:, None] != self.owner, 0), self.B)


class Wholes(nn.Module):
    """The embeddings or heads that adapters have of their own, perhaps with more tokens than the base."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size  # the base's
        self.tensors: dict[int, tuple[Tensor, Tensor | None]] = {}  # by id: the weight and the bias

    def rebuild(self, live: set[int], n_ids: int, new: dict[int, Any]) -> None:
        self.tensors = {id: tensors for id, tensors in self.tensors.items() if id in live} | new


class Embeddings(Wholes):
    def forward(self, base: Forward, ids: Tensor, batch: Batch) -> Tensor:
        if batch.adapter_ids is None:
            return base(ids, batch)
        x = base(ids.clamp(max=self.vocab_size - 1), batch)
        for id, (weight, _) in self.tensors.items():
            x = torch.where(batch.adapter_ids[:, None] == id, weight[ids.clamp(max=len(weight) - 1)], x)
        return x


class Heads(Wholes):
    def forward(self, base: Forward, x: Tensor, batch: Batch) -> Tensor:
        """Rows are as wide as the widest head. `Bank.own_vocabulary` cuts each back to the tokens that it has."""
        logits = base(x, batch)
        if batch.adapter_ids is None:
            return logits
        for id, (weight, bias) in self.tensors.items():
            logits = F.pad(logits, (0, max(0, len(weight) - logits.size(1))), value=-math.inf)
            own = logits[:, : len(weight)]
            own.copy_(torch.where(batch.adapter_ids[:, None] == id, F.linear(x, weight, bias), own))
        return logits


@dataclass(eq=False)
class Resident:
    """An adapter in the bank. It stays for as long as anyone holds this, so a running request never loses it."""

    id: int  # never used twice, so nothing that was cached for one adapter is taken for another's
    vocab_size: int


class Bank:
    """The adapters that a model's requests may choose from."""

    def __init__(self, model: GPT) -> None:
        self.model = model
        self.version = 0  # grows whenever a tensor moves
        self._residents: WeakValueDictionary[int, Resident] = WeakValueDictionary()
        self._installed: set[int] = set()
        self._n_ids = 1  # id 0 is the base model
        self._extensions: dict[tuple[str, type], Any] = {}
        self._queue, self._lock = threading.Lock(), threading.Lock()

    @property
    def vocab_size(self) -> int:
        """The most logits that a row can have."""
        heads = self._extensions.get(("lm_head", Heads))
        return max([self.model.config.vocab_size, *(len(w) for w, _ in (heads.tensors.values() if heads else ()))])

    def add(
        self, factors: dict[str, tuple[Tensor, Tensor]], wholes: dict[str, tuple[Tensor, Tensor | None]]
    ) -> Resident:
        """`factors` and `wholes` are by our names of modules, on the right devices and in the model's dtype."""
        with self.in_use():
            vocab_size = len(wholes["lm_head"][0]) if "lm_head" in wholes else self.model.config.vocab_size
            resident = self._residents[self._n_ids] = Resident(self._n_ids, vocab_size)
            self._n_ids += 1
            new: dict[nn.Module, Any] = {self._extension(name, Stack): pair for name, pair in factors.items()}
            new |= {self._extension(name, Embeddings if name == "wte" else Heads): w for name, w in wholes.items()}
            self._rebuild({extension: {resident.id: tensors} for extension, tensors in new.items()})
        return resident

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold the adapters still for one model call, having first dropped those that nobody holds any more."""
        with self._queue:  # whoever waits here goes next, so a busy engine cannot shut `add` out
            self._lock.acquire()
        try:
            if self._installed != set(self._residents):
                self._rebuild({})
            yield
        finally:
            self._lock.release()

    def own_vocabulary(self, logits: Tensor, adapter: Resident | None) -> Tensor:
        """No request may emit a token that only another's adapter has."""
        return logits[..., : adapter.vocab_size if adapter else self.model.config.vocab_size]

    @torch.inference_mode(False)  # a step may call this, and the model keeps what it makes
    def _rebuild(self, new: dict[nn.Module, Any]) -> None:
        self.version += 1
        self._installed = set(self._residents)
        for extension in self._extensions.values():
            extension.rebuild(self._installed, self._n_ids, new.get(extension, {}))

    def _extension(self, name: str, kind: type) -> nn.Module:
        if (name, kind) not in self._extensions:
            if kind is Heads:
                self._extension(name, Stack)  # goes on first, so that it meets rows as wide as the base's
            self._extensions[name, kind] = kind() if kind is Stack else kind(self.model.config.vocab_size)
            extend(self.model.get_submodule(name), kind.__name__.lower(), self._extensions[name, kind])
        return self._extensions[name, kind]
