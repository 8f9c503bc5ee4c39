"""What is in a KVCache, whatever kinds of layer made it.

Its buffers may differ from layer to layer. A layer may have none, its keys may be its values too (latent attention),
and a recurrent layer has states in their place.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import fields

import torch
from torch import Tensor

from litmodel import buffers
from litmodel.caches import Policy
from litmodel.devices import free_memory
from litmodel.engine.block_manager import PAGE_SIZE, pages_for
from litmodel.errors import LitModelError
from litmodel.model import KVCache
from litmodel.ops import is_stock

_IN_A_STEP = "room", "slots", "slot_of", "key_positions", "write", "read", "received_in"


def kv_buffers(cache: KVCache) -> list[Tensor]:
    """Those that have a row for each of the cache's, each once. Keys and values that share a pool count as that."""
    found = {id(buffer): buffer for buffer in buffers.with_rows(cache)}
    if not cache.page_groups:
        return list(found.values())
    pooled = {id(x): x for x in cache.k + cache.v if x.numel()}
    pools = {x.device: x.new_empty(0).set_(x.untyped_storage()).view(torch.uint8) for x in pooled.values()}
    return [pool.view(len(cache.k[0]), -1) for pool in pools.values()] + [
        x for x in found.values() if id(x) not in pooled
    ]


def state_buffers(cache: KVCache) -> list[Tensor]:
    return [buffer for own in cache.states.values() for buffer in own]


def attention_totals(cache: KVCache) -> list[Tensor]:
    """Like a state, these change with every token, which can then be neither taken back nor run twice."""
    return list(cache.received.values()) if isinstance(cache, Policy) else []


def can_rewind(cache: KVCache) -> bool:
    return not (cache.states or attention_totals(cache))


def class_in_a_step(cache: KVCache) -> type[KVCache]:
    """A policy chooses between steps. So within one, a subclass that only chooses is no more than a Policy."""
    only_chooses = isinstance(cache, Policy) and is_stock(cache, *(getattr(Policy, name) for name in _IN_A_STEP))
    return Policy if only_chooses else type(cache)


def is_ours(cache: KVCache) -> bool:
    """Whether all that it does in a step, and all that it holds, is litmodel's own. Only then may it be used again."""
    kind = class_in_a_step(cache)
    return kind in (KVCache, Policy) and vars(cache).keys() <= {field.name for field in fields(kind)}


def grown(cache: KVCache, longer: KVCache) -> KVCache:
    """`longer`, with all that is in `cache`."""
    pairs = zip(kv_buffers(cache) + state_buffers(cache), kv_buffers(longer) + state_buffers(longer), strict=True)
    for source, target in pairs:
        target[tuple(map(slice, source.shape))] = source
    vars(longer.history).update(vars(cache.history))
    return longer


def bytes_by_device(tensors: Iterable[Tensor]) -> Counter[torch.device]:
    sizes = Counter[torch.device]()
    for buffer in tensors:
        sizes[buffer.device] += buffer.nbytes
    return sizes


def layout(cache: KVCache) -> tuple:
    """Two caches with the same layout can stand in for each other."""
    tensors = *cache.k, *cache.v, *buffers.with_rows(cache), *state_buffers(cache)
    rule = (cache.budget, cache.stride, cache.first_observed) if isinstance(cache, Policy) else None
    kinds = tuple((each.shape, each.dtype, each.device) for each in tensors)
    return type(cache), rule, tuple(cache.token_values), kinds


def is_small(cache: KVCache) -> bool:
    """Whether it may be kept between calls: training, or another model, will not miss a tenth of the free memory."""
    sizes = bytes_by_device(kv_buffers(cache) + state_buffers(cache))
    return all(size <= free_memory(device) // 10 for device, size in sizes.items())


def check_has_pages(cache: KVCache, n_pages: int, max_length: int) -> None:
    """The engine shares and copies whole pages. So every slot must be on the page that it was given."""
    device = "cpu" if is_ours(cache) else cache.k[0].device  # the user's class may have tensors of its own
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
        "adapters and servers need a cache of pages. To evict there, write a litmodel.caches.Policy."
    )


def copy_rows(tensors: list[Tensor], copies: Tensor) -> None:
    """Each row of `copies` is (from, to). All are read before any is written."""
    for buffer in tensors if len(copies) else ():
        sources, targets = copies.to(buffer.device).T
        buffer[targets] = buffer[sources]
