"""The buffers of a KV cache: how they round what they hold, and those that a cache declares beside k and v.

In int8, each key has a scale of its own, and so has each value. It lies right behind the codes, as the four bytes of
an fp32, so whatever moves a slot moves its scale too:

    [ head_size codes | scale ]        x = code * scale,  where the largest |x| has the code 127
"""

from collections.abc import Iterator
from copy import copy
from typing import Any

import torch
from torch import Tensor

KVCache = Any  # model.py's, which imports this file

KV_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
SCALE_BYTES = 4


def encode(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys or values, as a buffer of this dtype stores them."""
    if dtype != torch.int8:
        return x.to(dtype)
    x = x.detach().float()
    scale = x.abs().amax(dim=-1, keepdim=True) * (1 / 127)
    codes = (x / scale + 0.5).floor().nan_to_num(0)  # zeros alone would give 0 / 0
    return torch.cat([codes.to(torch.int8), scale.view(torch.int8)], dim=-1)


def decode(stored: Tensor) -> Tensor:
    """The numbers that `encode` has stored."""
    if stored.dtype != torch.int8:
        return stored
    codes, scale = stored[..., :-SCALE_BYTES], stored[..., -SCALE_BYTES:]
    return codes * scale.clone(memory_format=torch.contiguous_format).view(torch.float32)


def store_last_layer_as(cache: KVCache, dtype: torch.dtype | None) -> None:
    """Give the layer that has just been added this dtype for its keys and values."""
    k, v = cache.k[-1], cache.v[-1]
    if dtype is not None and dtype != k.dtype and k.numel():
        cache.k[-1] = _empty_as(k, dtype)
        cache.v[-1] = cache.k[-1] if v is k else _empty_as(v, dtype)


def _empty_as(buffer: Tensor, dtype: torch.dtype) -> Tensor:
    *places, head_size = buffer.shape
    width = head_size + SCALE_BYTES if dtype == torch.int8 else head_size
    padding = -width % 16 if buffer.is_cuda and dtype == torch.int8 else 0  # a GPU loads 16 aligned bytes at once
    return buffer.new_empty(*places, width + padding, dtype=dtype)[..., :width]


class Buffer:
    """Declares a buffer of a cache's own, with `width` numbers beside each key:

        class Mine(KVCache):
            norms = Buffer(width=1)         # self.norms[layer] is (rows, n_query_groups, row_length, 1)

    Fill it in `write`. Wherever a key is then copied, moved or dropped, so are its numbers.
    """

    def __init__(self, width: int = 1, dtype: torch.dtype = torch.float32) -> None:
        self.width, self.dtype = width, dtype

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, cache: KVCache, owner: type | None = None) -> Any:
        """It runs once for each cache. From then on, Python finds the cache's own attribute first."""
        if cache is None:
            return self
        with torch.inference_mode(False):  # so that it can be written to in any mode, as k can
            cache.__dict__[self._name] = [k.new_zeros(*k.shape[:3], self.width, dtype=self.dtype) for k in cache.k]
        return vars(cache)[self._name]


def attributes_of(cache: KVCache) -> dict[str, Any]:
    """All but the recurrent states, with every declared `Buffer` made."""
    for kind in type(cache).__mro__:
        for name, value in vars(kind).items():
            if isinstance(value, Buffer):
                getattr(cache, name)
    return {name: value for name, value in vars(cache).items() if name != "states"}


def _by_layer(attribute: Any) -> dict[Any, Any]:
    return attribute if isinstance(attribute, dict) else dict(enumerate(attribute)) if type(attribute) is list else {}


def tensors_of(cache: KVCache) -> Iterator[Tensor]:
    """A field of a subclass counts, like a `Buffer`."""
    for attribute in attributes_of(cache).values():
        yield from (x for x in _by_layer(attribute).values() or [attribute] if isinstance(x, Tensor))


def with_rows(cache: KVCache) -> Iterator[Tensor]:
    """Every tensor that has a row for each of the cache's."""
    return (x for x in tensors_of(cache) if x.shape[:1] == cache.k[0].shape[:1] and x.numel())


def of_layer(cache: KVCache, layer: int) -> dict[str, Tensor]:
    """By name, a layer's buffers that have a slot for each token: k, v and any that are laid out as they are."""
    found = {name: _by_layer(attribute).get(layer) for name, attribute in attributes_of(cache).items()}
    rows, _, row_length, _ = cache.k[layer].shape
    return {name: x for name, x in found.items() if isinstance(x, Tensor) and x.shape[:3:2] == (rows, row_length)}


def with_layer(cache: KVCache, layer: int, buffers: dict[str, Tensor]) -> KVCache:
    """A cache that has these buffers for one layer, and shares all the others with this one."""
    other = copy(cache)
    for name, buffer in buffers.items():
        by_layer = vars(cache)[name]
        vars(other)[name] = by_layer = dict(by_layer) if isinstance(by_layer, dict) else list(by_layer)
        by_layer[layer] = buffer
    return other
