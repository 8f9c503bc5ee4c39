"""A layer with a window keeps only the keys that it can still see.

Its buffer is then a ring: position p goes to slot p % ring length, over a key that has left the window. To `attention`
and its kernels that is nothing new. It is a page table in which every page is the same row.

    window 4, ring 6     positions  0 1 2 3 4 5 6 7 8
                         slots      0 1 2 3 4 5 0 1 2

A call with many tokens would overwrite keys that its first queries need. So it gets a longer ring, for as long as that
one layer runs. In the engine there is no ring: such layers have page tables of their own, and give old pages back.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from inspect import unwrap
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from litmodel import buffers, mods, spans
from litmodel.buffers import KVCache
from litmodel.errors import LitModelError
from litmodel.ops import Shortcut
from litmodel.ops.backends import note_once
from litmodel.ops.replay import replayed_as_python
from litmodel.spans import Batch, Layout, Windowed

GPT = Any  # model.py's, which imports this file

SPARE_SLOTS = 16  # a ring is this much longer than its window, so that a draft's wrong guesses can be taken back

# To forget is right only while the lines of `Attention` look no further back than the window.
FORGETTING = Shortcut("windows", __name__, "Layers with a window keep every token")
_NAMES_THAT_MEET_THE_CACHE = "in_layer", "kv_cache", "rotate", "attend", "attention", "window"


def window_of(gpt: GPT, block: nn.Module) -> int | None:
    """A window as long as the context is none."""
    window = getattr(getattr(block, "attn", None), "window", None)
    return window if window and window < gpt.config.block_size else None


def why_unusual(attention: Any) -> str | None:
    """In words, a method of the user's that may read the cache by itself, and so take a slot for a position.

    A class whose methods leave k and v to ours can say so, with `attends_as_usual = True`.
    """
    for owner in (attention, *type(attention).__mro__):
        has_promised = vars(attention).get("attends_as_usual") or vars(owner).get("attends_as_usual")
        for name in ("forward", "rotate", "attend"):
            method = vars(owner).get(name)
            if method is None or str(getattr(method, "__module__", "")).startswith(("litmodel.", "torch.")):
                continue
            cause = f"{type(attention).__name__} has its own `{name}`"
            function = unwrap(method)
            uses = set(function.__code__.co_names if isinstance(function, FunctionType) else ())
            if name == "forward" and uses.isdisjoint(("forward", "in_layer")):  # no promise makes up for this
                return f"{cause}, which calls neither ours nor `batch.in_layer`"
            only_calls_ours = name == "forward" and uses.isdisjoint(_NAMES_THAT_MEET_THE_CACHE)
            if not (has_promised or only_calls_ours):
                return f"{cause}. If that leaves k and v to ours, say `attends_as_usual = True`"
    return None


def forgetful_layers(gpt: GPT) -> dict[int, int]:
    """The window of each layer that keeps no more. It is all of those that have one, or none, as some share keys."""
    found = {place: window for place, block in enumerate(gpt.blocks) if (window := window_of(gpt, block))}
    for place in found:
        attention = gpt.blocks[place].attn
        if cause := why_unusual(attention):
            note_once(f"{FORGETTING.note}: {cause}.")
            return {}
        if any(isinstance(part, mods.TokenValues) for part in attention.modules()):  # a mod may read any of them
            return {}
    return found if found and FORGETTING.is_unedited() else {}


def row_lengths(gpt: GPT, max_seq_length: int) -> list[int]:
    """How many slots each layer needs for a sequence. No row is cut below SPARE_SLOTS, so a page stays whole."""
    rings = {place: window + SPARE_SLOTS for place, window in forgetful_layers(gpt).items()}
    if not rings and any(window_of(gpt, block) == max_seq_length - SPARE_SLOTS for block in gpt.blocks):
        max_seq_length += 1  # or a layer that must keep every token would be taken for a ring
    budget = max(gpt.cache_budget, SPARE_SLOTS) if gpt.cache_budget else max_seq_length
    return [min(max_seq_length, rings.get(place, budget)) for place in range(len(gpt.blocks))]


def _is_ring(k: Tensor, window: int | None) -> bool:
    """Its length is all that marks a ring. So a cache that is made from another's k and v has the same rings."""
    return window is not None and k.size(2) == window + SPARE_SLOTS


class History:
    """What a cache without pages has dropped, so that a call which needs it can be refused."""

    def __init__(self) -> None:
        self._window = 0  # the smallest that has a ring
        self._newest: Tensor | None = None  # for each row, the furthest position that has been written
        self._evicted_at: float = 0  # under a policy, calls must keep between these two positions
        self._next_eviction = math.inf

    @property
    def evicted_at(self) -> float:
        return self._evicted_at

    def note_eviction(self, position: float, next_one: float) -> None:
        self._evicted_at, self._next_eviction = position, next_one

    def can_resume_at(self, position: int) -> bool:
        """Whether the first row still has all that the token at this position attends to."""
        is_overwritten = self._newest is not None and bool(self._is_overwritten(position, self._newest[0]))
        return position >= self._evicted_at and not is_overwritten

    def _is_overwritten(self, position: Any, newest: Tensor) -> Tensor:
        return (position > 0) & (newest >= self._window + SPARE_SLOTS) & (newest - position > SPARE_SLOTS)

    def note_call(self, where: Layout, window: int, n_rows: int) -> None:
        if torch.compiler.is_compiling() or not (window or self._next_eviction < math.inf):
            return
        if window and self._newest is None:
            with torch.inference_mode(False):
                self._window, self._newest = window, where.input_pos.new_zeros(n_rows, dtype=torch.long)
        first, end = spans.first_and_end(where)
        _refuse_what_is_gone(first, end, self)
        if self._newest is not None:
            newest = self._newest[: len(first)]
            newest.copy_(torch.where((first == 0) & (end > 0), end - 1, newest.maximum(end - 1)))

    def refuse_what_is_gone(self, first: Tensor, end: Tensor) -> None:
        first = first.where(end > 0, self._evicted_at)  # a sequence with no tokens needs nothing
        _require(
            (first >= self._evicted_at) & (end <= self._next_eviction),
            f"This cache takes positions from {self._evicted_at} to {self._next_eviction - 1} until it next evicts. "
            "Before each call, `cache.make_room(position)` evicts, and says how many tokens may follow.",
        )
        if self._newest is not None:
            _require(
                ~self._is_overwritten(first, self._newest[: len(first)]),
                f"A layer with a window can go back by only {SPARE_SLOTS} tokens, as it has dropped the keys before "
                "those. Start again from position 0.",
            )


@replayed_as_python
def _refuse_what_is_gone(first: Tensor, end: Tensor, history: History) -> None:
    if not (first.is_cuda and torch.cuda.is_current_stream_capturing()):  # a graph would keep today's limits
        history.refuse_what_is_gone(first, end)


def _require(holds: Tensor, message: str) -> None:
    """To look on a GPU would be a sync. So there the GPU looks, and fails as it does for an index out of range."""
    if holds.is_cuda or holds.is_meta:
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise LitModelError(message)


def admit(gpt: GPT, cache: KVCache, where: Layout, page_table: Tensor | None) -> float:
    """Tell the cache's history of a call. Returns how long a sequence may grow: a ring sets no limit to that."""
    room = cache.room(len(where.input_pos_maxp1), page_table)
    if page_table is not None:
        return room
    layers = [(k, window_of(gpt, block)) for k, block in zip(cache.k, gpt.blocks, strict=False)]
    smallest_window = min([window or 0 for k, window in layers if _is_ring(k, window)] or [0])
    cache.history.note_call(where, smallest_window, len(cache.k[0]))
    if cache.budget:
        return min([room, *(k.size(2) for k, window in layers if window and not _is_ring(k, window))])
    if room != cache.row_length:  # the cache has a rule of its own
        return room
    return min([k.size(2) for k, window in layers if not _is_ring(k, window)] or [math.inf])


@contextmanager
def view(batch: Batch, layer: int, window: int | None) -> Iterator[Batch]:
    """The batch, with the page table and the slots of this layer."""
    if (cache := batch.kv_cache) is None:
        yield batch
        return
    k, n_tokens = cache.k[layer], batch.tokens_each or len(batch.input_pos)
    # Where a layer needs nothing of its own, it shares one batch with the others, which saves the host some work.
    own: dict[str, Any] = {} if cache.read.__module__ == "litmodel.model" else {"layer": layer}
    if received := cache.received_in(layer):
        own["received"] = received
    if window and layer in cache.page_groups:
        yield spans.alike(_through(batch, Windowed(window, k.size(2)), cache.page_groups[layer]), **own)
    elif not window or window >= batch.block_size or not (_is_ring(k, window) or cache.budget):
        yield spans.alike(batch, **own)
    elif batch.page_table is not None:
        cause = "it has a policy" if cache.budget else f"layer {layer} has a ring. Make its rows shorter"
        raise LitModelError(f"One page table cannot serve this cache of a model with windows, as {cause}.")
    elif n_tokens <= SPARE_SLOTS or not _is_ring(k, window):  # a row that is shorter than a ring never comes round
        yield spans.alike(_through(batch, Windowed(window, k.size(2))), **own)
    else:
        length = 1 << (k.size(2) + n_tokens).bit_length()  # Triton compiles anew for each length
        with _longer_ring(batch, layer, length) as longer:
            yield spans.alike(_through(batch, Windowed(window, length)), kv_cache=longer, **own)


def _through(batch: Batch, windowed: Windowed, group: int | None = None) -> Batch:
    """The batch on a group's pages, or else on rings. Layers that are alike share the result."""
    made = {} if torch.compiler.is_compiling() else spans.memo_of(batch)
    if (windowed, group) not in made:
        place, offsets = batch.input_pos // windowed.page_size, batch.input_pos % windowed.page_size
        if group is None:
            n_turns = math.ceil(batch.block_size / windowed.page_size)
            rows = torch.arange(len(batch.input_pos_maxp1), device=place.device)
            table, slots = rows[:, None].repeat(1, n_turns), (batch.sequence_ids, offsets)
        else:
            table = batch.page_tables[group]
            slots = table[batch.sequence_ids, place], offsets
        made[windowed, group] = replace(batch, page_table=table, cache_slots=slots, windowed=windowed)
    return made[windowed, group]


@contextmanager
def _longer_ring(batch: Batch, layer: int, length: int) -> Iterator[KVCache]:
    """A cache whose rings for this layer have this length. Afterwards, the real ones get their newest tokens."""
    rings = {name: x for name, x in buffers.of_layer(batch.kv_cache, layer).items() if x.numel()}
    first, end = spans.first_and_end(batch)
    rows = torch.arange(len(first), device=first.device)[:, None]
    slots = torch.arange(batch.kv_cache.k[layer].size(2), device=first.device)

    def places_in_longer(n_tokens: Tensor) -> Tensor:
        newest = n_tokens[:, None] - 1
        return (newest - (newest - slots) % len(slots)) % length

    longer = {name: x.new_empty(len(first), x.size(1), length, *x.shape[3:]) for name, x in rings.items()}
    if rings and rings["v"] is rings["k"]:
        longer["v"] = longer["k"]
    before, after = places_in_longer(first), places_in_longer(end)
    for name, ring in _as_before_this_call(rings, batch, layer).items():
        longer[name][rows, :, before] = ring[: len(first)].transpose(1, 2)
    yield buffers.with_layer(batch.kv_cache, layer, longer)
    for name, ring in rings.items():
        ring[: len(first)] = longer[name][rows, :, after].transpose(1, 2)


def _as_before_this_call(rings: dict[str, Tensor], batch: Batch, layer: int) -> dict[str, Tensor]:
    """A hook may run a layer again after its rings have moved on, and so does activation checkpointing."""
    if torch.compiler.is_compiling():
        return rings
    copies = spans.memo_of(batch).setdefault("rings", {})
    if layer not in copies:
        if not torch.is_grad_enabled():  # then nothing comes back to an earlier layer
            copies.clear()
        copies[layer] = {name: ring.clone() for name, ring in rings.items()}
    return copies[layer]
