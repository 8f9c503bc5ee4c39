"""What is in a KVCache, whatever kinds of layer made it.

Its buffers may differ from layer to layer. A layer may have none, its keys may be its values too (latent attention),
and a recurrent layer has states in their place.
"""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from litmodel.model import GPT, KVCache


def make_paged_cache(model: GPT, n_pages: int, page_size: int, n_states: int) -> KVCache:
    if model.config.is_recurrent:
        return model.make_kv_cache(n_pages, page_size, n_states)
    return model.make_kv_cache(n_pages, page_size)  # a subclass's may take only these two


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


def copy_rows(buffers: list[Tensor], copies: list[tuple[int, int]]) -> None:
    """Each pair is (from, to). All are read before any is written."""
    if copies:
        sources, targets = (list(rows) for rows in zip(*copies, strict=True))
        for buffer in buffers:
            buffer[targets] = buffer[sources]
