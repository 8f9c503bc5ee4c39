"""RoPE, and the write to the cache."""

from dataclasses import replace

import torch
from torch import Tensor

from litmodel.kernels import ragged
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
    rope = rope and (rope[0][:n], rope[1][:n])
    if buffers := buffers_of(batch, layer):
        small = {id(x): ragged.small_cache(x, n, 2) for x in buffers}  # k and v may be one tensor
        cache = KVCache([small[id(buffers[0])]], [small[id(buffers[1])]])
        rows = torch.arange(n, device=q.device).flip(0)
        batch = replace(batch, kv_cache=cache, cache_slots=(rows, 1 - rows % 2))
        if rope and buffers[0].dtype == torch.int8:
            rope = quarter_turns(rope[0])
    return q[:n], k[:n], v[:n], rope, interleaved, 0, batch


def quarter_turns(like: Tensor) -> Rope:
    """Angles whose rotation is exact. An int8 cache is compared byte for byte, and one rounding would change those."""
    turns = torch.arange(like.numel(), device=like.device).view(like.shape) % 5  # with 4, most tokens would be alike
    angle = turns * (torch.pi / 2)
    return angle.cos().round().to(like.dtype), angle.sin().round().to(like.dtype)
