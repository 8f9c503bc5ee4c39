"""From `kv_dtype`, `cache` and `cache_budget`, as a user gives them, to a model that makes such caches."""

from typing import Any, NamedTuple

import torch

from litmodel import windows
from litmodel.buffers import KV_DTYPES
from litmodel.caches.h2o import H2O
from litmodel.caches.policy import Policy
from litmodel.caches.sinks import Sinks
from litmodel.caches.snapkv import SnapKV
from litmodel.errors import LitModelError
from litmodel.files import find_in_file
from litmodel.model import GPT, KVCache
from litmodel.ops import is_stock

POLICIES: dict[str, type[Policy]] = {"sinks": Sinks, "h2o": H2O, "snapkv": SnapKV}


class CacheSettings(NamedTuple):
    """Values for the attributes of GPT that have these names."""

    kv_dtype: torch.dtype | None = None
    cache_class: type[KVCache] = KVCache
    cache_budget: int | None = None

    @staticmethod
    def read(
        kv_dtype: str | torch.dtype | None = None, cache: type[KVCache] | str | None = None, budget: int | None = None
    ) -> "CacheSettings":
        """All that can be checked before there is a model."""
        dtype: Any = KV_DTYPES.get(kv_dtype, kv_dtype) if isinstance(kv_dtype, str) else kv_dtype
        if dtype is not None and dtype not in KV_DTYPES.values():
            raise LitModelError(f"kv_dtype must be {', '.join(KV_DTYPES)} or null, not {kv_dtype!r}.")
        kind: Any = KVCache if cache is None else _find_class(cache)
        if not issubclass(kind, Policy):
            if budget is not None:
                raise LitModelError(f"cache_budget needs a policy as `cache`: {', '.join(POLICIES)}, or a Policy.")
        elif kind.score is Policy.score:
            raise LitModelError(f"{kind.__name__} must have a method `score(self, held)`.")
        elif type(budget) is not int or budget < 1:
            raise LitModelError(f"{kind.__name__} needs cache_budget, a whole number of tokens, not {budget!r}.")
        else:
            _without_buffers(kind, budget).check_budget()
        return CacheSettings(dtype, kind, budget)

    @staticmethod
    def of(model: GPT) -> "CacheSettings":
        return CacheSettings(model.kv_dtype, model.cache_class, model.cache_budget)

    def apply_to(self, model: GPT) -> None:
        """If the model cannot take them, that is an error, and the model stays as it was."""
        before = CacheSettings.of(model)
        self._set(model)
        try:
            self._check(model)
        except BaseException:
            before._set(model)
            raise

    def _set(self, model: GPT) -> None:
        model.kv_dtype, model.cache_class, model.cache_budget = self

    def _check(self, model: GPT) -> None:
        cache = model.make_kv_cache(1, 1)
        if not isinstance(cache, self.cache_class):
            made = f"The model's own make_kv_cache gives a {type(cache).__name__}"
            raise LitModelError(f"{made}, and not a {self.cache_class.__name__}. Leave out one of the two.")
        if self.kv_dtype and not any(k.numel() and k.dtype == self.kv_dtype for k in cache.k):
            raise LitModelError("kv_dtype would change nothing: the model has no keys, or makes their buffers itself.")
        if self.kv_dtype == torch.int8 or not is_stock(cache, KVCache.read):
            for layer, block in enumerate(model.blocks):
                if cache.k[layer].numel() and (cause := windows.why_unusual(block.attn)):
                    raise LitModelError(f"Layer {layer} cannot take this cache, whose `read` it may skip: {cause}.")


def _without_buffers(kind: type[Policy], budget: int) -> Policy:
    try:
        return kind([], [], budget=budget)
    except TypeError as error:
        way_out = "Make its settings class attributes, or have its __init__ hand *args and **kwargs on to super()"
        raise LitModelError(f"{kind.__name__} cannot be made: {error}. {way_out}.") from error


def _find_class(given: type[KVCache] | str) -> type[KVCache]:
    kind = given
    if isinstance(given, str):
        if given not in POLICIES and ":" not in given:
            raise LitModelError(f"cache must be {', '.join(POLICIES)} or FILE.py:NAME, not {given!r}.")
        kind = POLICIES.get(given) or find_in_file(given, "cache", "class")
    if not (isinstance(kind, type) and issubclass(kind, KVCache)):
        raise LitModelError(f"cache must be a subclass of litmodel.caches.Policy or of KVCache, and {given} is not.")
    return kind
