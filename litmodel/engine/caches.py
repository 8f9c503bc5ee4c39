"""What is in a KVCache, whatever kinds of layer made it.

Its buffers may differ from layer to layer. A layer may have none, its keys may be its values too (latent attention),
and a recurrent layer has states in their place.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from litmodel.devices import free_memory
from litmodel.engine.block_manager import PAGE_SIZE, pages_for
from litmodel.errors import LitModelError
from litmodel.model import KVCache


def kv_buffers(cache: KVCache) -> list[Tensor]:
    """Those that have a slot for each token, each once."""
    buffers = *cache.k, *cache.v, *cache.token_values.values()
    return list({id(buffer): buffer for buffer in buffers if buffer.numel()}.values())


def state_buffers(cache: KVCache) -> list[Tensor]:
    return [buffer for buffers in cache.states.values() for buffer in buffers]


def bytes_by_device(buffers: Iterable[Tensor]) -> Counter[torch.device]:
    sizes = Counter[torch.device]()
    for buffer in buffers:
        sizes[buffer.device] += buffer.nbytes
    return sizes


def layout(cache: KVCache) -> Hashable:
    """Two caches with the same layout can stand in for each other."""
    buffers = *cache.k, *cache.v, *cache.token_values.values(), *state_buffers(cache)
    return type(cache), *cache.token_values, *((each.shape, each.dtype, each.device) for each in buffers)


def is_small(cache: KVCache) -> bool:
    """Whether it may be kept between calls: training, or another model, will not miss a tenth of the free memory."""
    sizes = bytes_by_device(kv_buffers(cache) + state_buffers(cache))
    return all(size <= free_memory(device) // 10 for device, size in sizes.items())


def check_has_pages(cache: KVCache, n_pages: int, max_length: int) -> None:
    """The engine shares and copies whole pages. So every token must be kept, on the page that it was given."""
    device = "cpu" if type(cache) is KVCache else cache.k[0].device  # the user's class may have tensors of its own
    positions = torch.arange(max_length, device=device)
    page_table = torch.arange(pages_for(max_length), device=device).flip(0)[None]
    if cache.row_length == PAGE_SIZE and len(cache.k[0]) >= n_pages:
        pages, offsets = cache.slots(torch.zeros_like(positions), positions, page_table)
        is_on_its_page = torch.equal(pages, page_table[0, positions // PAGE_SIZE])
        has_own_slot = len((pages * PAGE_SIZE + offsets).unique()) == max_length
        if is_on_its_page and has_own_slot and torch.equal(cache.key_positions(0, max_length).to(device), positions):
            return
    raise LitModelError(
        f"The model's {type(cache).__name__} has its own size, `slots` or `key_positions`, and batches, beams, named "
        "adapters and servers need a cache of pages. Use `generate` or `stream`, one prompt at a time."
    )


def copy_rows(buffers: list[Tensor], copies: Tensor) -> None:
    """Each row of `copies` is (from, to). All are read before any is written."""
    for buffer in buffers if len(copies) else ():
        sources, targets = copies.to(buffer.device).T
        buffer[targets] = buffer[sources]
