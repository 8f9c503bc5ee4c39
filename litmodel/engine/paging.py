"""Which pages a sequence needs, when layers keep all their keys, a window or a budget.

The layers with no window have one page table. Those with a window are dealt into groups of about that same size, and
each group has a table of its own, from which it gives pages back as they leave the window. Since a page is then the
same number of bytes in every group, they all draw on one pool, and what a window saves is there for more requests.

    table 0, layers 5 and 11       8  3  9  4  1  6
    table 1, layers 0 and 6        .  .  .  .  7  2
    table 2, layers 1 and 7        .  .  .  .  0  5
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable
from math import ceil, inf

import torch
from torch import Tensor

from litmodel import buffers, windows
from litmodel.caches import Policy
from litmodel.engine.block_manager import PAGE_SIZE, pages_for
from litmodel.engine.caches import kv_buffers, layout
from litmodel.errors import LitModelError
from litmodel.model import GPT, KVCache

Place = tuple[int, int]  # a group, and an entry of its page table

_ALIGNMENT = 64  # bytes


class Paging:
    """The rules for one model. It holds no pages.

    Attributes:
        windows: For each group, how many tokens it keeps, or None.
        policy: What limits the layers with no window, if anything does.
        n_shareable: Up to this length, pages do not depend on what follows them, so other prompts may start there.
    """

    def __init__(self, model: GPT) -> None:
        self._model = model
        self._one_page = one = model.make_kv_cache(1, PAGE_SIZE, 1)
        self.policy = one if isinstance(one, Policy) else None
        self.n_shareable = self.policy.first_observed if self.policy else inf
        with_window = windows.forgetful_layers(model)
        if with_window and type(one) is not model.cache_class:  # we could not make such a cache on other buffers
            if self.policy:
                raise LitModelError(f"Give {type(one).__name__} as `cache`, and not from your own make_kv_cache.")
            with_window = {}
        self.windows: list[int | None] = [None]
        self._groups: dict[int, int] = {}  # by layer
        if with_window:
            self._deal(with_window)

    def _deal(self, with_window: dict[int, int]) -> None:
        """In turn, as cards are dealt, so that a page takes about as much of each device in every group."""
        sizes = [sum(map(_page_bytes, _keys_and_values(self._one_page, each))) for each in range(len(self._one_page.k))]
        owners = [layer for layer in with_window if sizes[layer]]
        windowed = sum(sizes[layer] for layer in owners)
        full = sum(sizes) - windowed
        n_groups = min(len(owners), ceil(windowed / full)) if full else 1
        self.windows = [None] * bool(full) + [max(with_window.values())] * n_groups
        for layer in with_window:  # one that has no keys of its own reads those of the last that has
            self._groups[layer] = bool(full) + (bisect_right(owners, layer) - 1) % n_groups

    @property
    def has_windows(self) -> bool:
        return bool(self._groups)

    @property
    def key(self) -> Hashable:
        """It is the same for two models if an engine's cache for one would serve the other."""
        return layout(self._one_page), *self.windows, *self._groups.items()

    def make_cache(self, n_pages: int, n_states: int) -> KVCache:
        if not self.has_windows:
            return self._model.make_kv_cache(n_pages, PAGE_SIZE, n_states)
        one = self._one_page
        starts: dict[int, int] = {}  # where in a page each buffer begins, by its id
        used = Counter[tuple[torch.device, int]]()
        for layer in range(len(one.k)):
            for buffer in _keys_and_values(one, layer):
                part = buffer.device, self._groups.get(layer, 0)
                starts[id(buffer)] = used[part]
                used[part] += _page_bytes(buffer)
        widths = {device: size for (device, _), size in reversed(used.most_common())}  # the largest comes last
        pools = {on: torch.empty(n_pages, width, dtype=torch.uint8, device=on) for on, width in widths.items()}

        def in_pool(x: Tensor) -> Tensor:
            if not x.numel():
                return x.new_empty(n_pages, *x.shape[1:])
            pool = pools[x.device].view(x.dtype)
            strides = pool.stride(0), *x.stride()[1:]
            return pool.as_strided((n_pages, *x.shape[1:]), strides, starts[id(x)] // x.itemsize)

        views = {id(x): in_pool(x) for x in one.k + one.v}
        states = {layer: tuple(x.new_empty(n_states, *x.shape[1:]) for x in own) for layer, own in one.states.items()}
        token_values = {layer: x.new_empty(n_pages, *x.shape[1:]) for layer, x in one.token_values.items()}
        keys, values = [views[id(k)] for k in one.k], [views[id(v)] for v in one.v]
        plain = KVCache(keys, values, states=states, token_values=token_values)
        cache = type(one).for_model(self._model, plain)
        cache.page_groups.update(self._groups)
        return cache

    def paged_buffers(self, cache: KVCache) -> list[Tensor]:
        """A table of a user's, such as a codebook, may have as many rows by chance. It has them in any cache."""
        fixed = {x.shape for x in buffers.tensors_of(self._one_page)}
        return [x for x in kv_buffers(cache) if x.shape not in fixed]

    def slot_of(self, position: int) -> int:
        """In the layers with no window."""
        if self.policy is None or position < self.policy.budget:
            return position
        return self.policy.budget - self.policy.n_free(position)

    def first_needed(self, group: int, position: int) -> int:
        """The first entry of a group's table that the token at this position, or any later one, reads."""
        window = self.windows[group]
        return 0 if window is None else max(0, position - window + 1) // PAGE_SIZE

    def written(self, start: int, end: int) -> list[Place]:
        """What running the tokens start:end changes. To evict, or to add up attention, changes every page."""
        places = []
        for group, window in enumerate(self.windows):
            first, last = (start, end - 1) if window else (self.slot_of(start), self.slot_of(end - 1))
            if not window and self.policy and (self.policy.evicts_before(start) or last >= self.n_shareable):
                first, last = 0, max(last, min(start, self.policy.budget) - 1)
            places += [(group, entry) for entry in range(first // PAGE_SIZE, last // PAGE_SIZE + 1)]
        return places

    def longest_chunk(self, position: int) -> float:
        """A chunk ends at the next eviction, and where pages stop being fit to share."""
        if self.policy is None:
            return inf
        return self.n_shareable - position if position < self.n_shareable else self.policy.n_free(position)

    def most_guesses(self, position: int) -> float:
        """A draft's guesses must not evict. Nor could the attention of a wrong one be taken back."""
        if self.policy is None:
            return inf
        return 0 if self.policy.received else self.policy.n_free(position) - 1

    def same_pages_until(self, position: int) -> int:
        """The tokens from this position up to that one all change the same pages."""
        slot = self.slot_of(position)
        ends = [PAGE_SIZE - position % PAGE_SIZE, PAGE_SIZE - slot % PAGE_SIZE]
        if self.policy:
            ends.append(int(self.n_shareable) - slot if slot < self.n_shareable else self.policy.n_free(position))
        return position + min(ends)

    def pages_to_run(self, length: int) -> int:
        """The most pages that a sequence holds on its way to this length, if it goes a page at a time."""
        full = pages_for(min(length, self.policy.budget) if self.policy else length)
        return sum(min(pages_for(length), pages_for(each) + 2) if each else full for each in self.windows)

    def longest_in(self, n_pages: int, max_length: int) -> int:
        """The longest sequence that these pages can run."""
        return bisect_right(range(1, max_length + 1), n_pages, key=self.pages_to_run)


def _keys_and_values(cache: KVCache, layer: int) -> list[Tensor]:
    k, v = cache.k[layer], cache.v[layer]
    return [] if not k.numel() else [k] if v is k else [k, v]


def _page_bytes(buffer: Tensor) -> int:
    """Its strides count any padding."""
    return ceil(buffer.size(1) * buffer.stride(1) * buffer.itemsize / _ALIGNMENT) * _ALIGNMENT
