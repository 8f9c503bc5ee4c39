"""Many trained LoRA adapters in one batch, beside a loaded model's weights and unmerged.

layers/multi_lora.py has the maths. An adapter may also bring a whole embedding or head (PEFT's
`modules_to_save`), perhaps with more tokens than the base has.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel.layers.multi_lora import StackedLoRA
from litmodel.lora import Factors, WeightAndBias, check_can_install, install
from litmodel.model import GPT, Batch, Embedding, Linear
from litmodel.ops.watcher import Watcher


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


_HOLD_ADAPTERS = MultiLoRALinear, MultiLoRAEmbedding


@dataclass(eq=False)
class AdapterHandle:
    """An adapter stays loaded for as long as anyone holds its handle, so a running request never loses it."""

    id: int  # never used twice, so nothing that was cached for one adapter is taken for another's
    vocab_size: int


class LoRAManager:
    """The adapters that a model's requests may choose from."""

    def __init__(self, model: GPT) -> None:
        self.model = model
        self.version = 0  # grows whenever adapters come or go
        self._handles: WeakValueDictionary[int, AdapterHandle] = WeakValueDictionary()
        self._loaded: set[int] = set()
        self._n_ids = 1  # id 0 is the base model
        self._layers: WeakSet[Any] = WeakSet()  # those that can hold adapters, even while they are out of the model
        self._queue, self._lock = threading.Lock(), threading.Lock()
        self._holder: threading.Thread | None = None  # of the lock

    def __getstate__(self) -> dict[str, Any]:
        """A copy has handles and locks of its own."""
        locks = dict.fromkeys(["_queue", "_lock", "_holder"])
        return vars(self) | locks | {"_handles": dict(self._handles), "_layers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _queue=threading.Lock(), _lock=threading.Lock())
        self._handles, self._layers = WeakValueDictionary(state["_handles"]), WeakSet()

    def add(self, factors: dict[str, Factors], modules_to_save: dict[str, WeightAndBias]) -> AdapterHandle:
        """Both are by our names of modules, on the right devices and in the model's dtype."""
        head = modules_to_save.get("lm_head")
        with self.in_use(), Watcher.of(self.model).same_results():  # the requests under way do not use it
            layers = self._find_layers([*factors, *modules_to_save])
            handle = AdapterHandle(self._n_ids, len(head[0]) if head else self.model.config.vocab_size)
            self._handles[handle.id] = handle
            self._n_ids += 1
            self._restack({layers[name]: {handle.id: pair} for name, pair in factors.items()})
            for name, tensors in modules_to_save.items():
                layers[name].saved[handle.id] = tensors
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
                with Watcher.of(self.model).same_results():
                    self._restack({})
            yield
        finally:
            self._holder = None
            self._lock.release()

    def move_to(self, model: GPT) -> bool:
        """Serve another model. Returns whether it has the adapters too, as a copy or a wrapper of this one does."""
        with self.in_use():
            ours, its = _layers_in(self.model), _layers_in(model)
            has_all = all(type(its.get(name)) is type(layer) for name, layer in ours.items())
            self.model, self._layers = model, WeakSet()
        return has_all

    def own_vocabulary(self, logits: Tensor, adapter: AdapterHandle | None) -> Tensor:
        """No request may emit a token that only another's adapter has."""
        return logits[..., : adapter.vocab_size if adapter else self.model.config.vocab_size]

    @torch.inference_mode(False)  # a step may call this, and the model keeps what it makes
    def _restack(self, new: dict[nn.Module, dict[int, Factors]]) -> None:
        """Keep the adapters that have a handle, and add `new`."""
        self.version += 1
        self._loaded = set(self._handles)
        self._layers.update(_layers_in(self.model).values())  # a block may have been copied, with its adapters
        for layer in self._layers:
            layer.saved = {id: tensors for id, tensors in layer.saved.items() if id in self._loaded}
            if isinstance(layer, MultiLoRALinear):
                kept = {id: pair for id, pair in layer.loras.unstack().items() if id in self._loaded}
                layer.loras.stack(kept | new.get(layer, {}), self._n_ids)

    def _find_layers(self, names: list[str]) -> dict[str, Any]:
        """The layers that now have these names. Any that is plain becomes one that holds many adapters."""
        layers = {name: self.model.get_submodule(name) for name in names}
        plain = {name: layer for name, layer in layers.items() if not isinstance(layer, _HOLD_ADAPTERS)}
        check_can_install(self.model, plain)
        for name, layer in plain.items():
            if name == "wte":
                install(layer, MultiLoRAEmbedding, saved={})
            else:
                kind = MultiLoRAHead if name == "lm_head" else MultiLoRALinear
                install(layer, kind, saved={}, loras=StackedLoRA())
        return layers


def _layers_in(model: GPT) -> dict[str, nn.Module]:
    return {name: each for name, each in model.named_modules() if isinstance(each, _HOLD_ADAPTERS)}
