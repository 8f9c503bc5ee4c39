"""What is in a KVCache, whatever kinds of layer made it.

Its buffers may differ from layer to layer. A layer may have none, its keys may be its values too (latent attention),
and a recurrent layer has states in their place.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from litmodel.devices import free_memory
from litmodel.model import KVCache


def kv_buffers(cache: KVCache) -> list[Tensor]:
    """Those that hold keys or values, each once."""
    return list({id(buffer): buffer for buffer in (*cache.k, *cache.v) if buffer.numel()}.values())


def state_buffers(cache: KVCache) -> list[Tensor]:
    return [buffer for buffers in cache.states.values() for buffer in buffers]


def bytes_by_device(buffers: Iterable[Tensor]) -> Counter[torch.device]:
    sizes = Counter[torch.device]()
    for buffer in buffers:
        sizes[buffer.device] += buffer.nbytes
    return sizes


def layout(cache: KVCache) -> Hashable:
    """Two caches with the same layout can stand in for each other."""
    return type(cache), *((each.shape, each.dtype, each.device) for each in (*cache.k, *cache.v, *state_buffers(cache)))


def is_small(cache: KVCache) -> bool:
    """Whether it may be kept between calls: training, or another model, will not miss a tenth of the free memory."""
    sizes = bytes_by_device(kv_buffers(cache) + state_buffers(cache))
    return all(size <= free_memory(device) // 10 for device, size in sizes.items())


def copy_rows(buffers: list[Tensor], copies: Tensor) -> None:
    """Each row of `copies` is (from, to). All are read before any is written."""
    for buffer in buffers if len(copies) else ():
        sources, targets = copies.to(buffer.device).T
        buffer[targets] = buffer[sources]
