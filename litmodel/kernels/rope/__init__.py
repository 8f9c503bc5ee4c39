"""RoPE, and the write to the cache."""

from dataclasses import replace

import torch
from torch import Tensor

from litmodel.model import Batch, KVCache, Rope
from litmodel.ops import is_stock
from litmodel.ops.arguments import needs_grad

_FEW_TOKENS = 19


def takes(q: Tensor, k: Tensor, v: Tensor, rope: Rope | None, interleaved: bool, layer: int, batch: Batch) -> bool:
    """The kernels have no gradient for the angles, nor through a cache."""
    if (buffers := buffers_of(batch, layer)) is None:
        return not needs_grad(rope)
    return is_stock(batch.kv_cache, KVCache.write) and not needs_grad(q, k, v, rope, buffers)


def buffers_of(batch: Batch, layer: int) -> tuple[Tensor, Tensor] | None:
    return None if batch.kv_cache is None else (batch.kv_cache.k[layer], batch.kv_cache.v[layer])


def shrink(q: Tensor, k: Tensor, v: Tensor, rope: Rope | None, interleaved: bool, layer: int, batch: Batch) -> tuple:
    """A few tokens, and an empty cache with a row of two slots for each."""
    n = min(len(q), _FEW_TOKENS)
    if buffers := buffers_of(batch, layer):
        small = {id(x): x.new_zeros(n, x.size(1), 2, x.size(3)) for x in buffers}  # k and v may be one tensor
        cache = KVCache([small[id(buffers[0])]], [small[id(buffers[1])]])
        rows = torch.arange(n, device=q.device).flip(0)
        batch = replace(batch, kv_cache=cache, cache_slots=(rows, 1 - rows % 2))
    return q[:n], k[:n], v[:n], rope and (rope[0][:n], rope[1][:n]), interleaved, 0, batch
