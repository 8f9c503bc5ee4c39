"""A cache that keeps at most `budget` tokens for each head. A subclass says which, by giving them scores.

Whenever the slots are full, the `stride` tokens with the lowest scores are evicted, and the rest move up:

    budget 8, stride 2     slots before     0 1 2 3 4 5 6 7
                           after            0 1 3 4 6 7 . .       positions 8 and 9 go here, and then it evicts again

Each layer and each KV head drops its own tokens, but all drop the same number, at the same positions. So a token's slot
follows from its position alone, and the result cannot depend on how a prompt is cut into chunks or on the rest of a
batch. The kept tokens stay in order, so attention needs no new mask, and they keep the rotation of their positions.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from litmodel import buffers, mods, spans, windows
from litmodel.errors import LitModelError
from litmodel.model import GPT, KVCache
from litmodel.ops.backends import note_once

_TIE = 4e-6  # scores that differ by a smaller share than this count as equal
_SLOTS_FOR_POSITIONS = "Under a policy, `query_pos`, `key_pos` and `distance` count only the tokens that are kept"


@dataclass(frozen=True)
class Held:
    """What one layer holds of one sequence, when it must evict. The tokens are in the order of their positions."""

    layer: int
    positions: Tensor  # (n_query_groups, budget)
    read: Callable[[Tensor], Tensor]  # from a buffer of this layer's, its (n_query_groups, budget, ...)
    _cache: Policy
    _sequence: spans.Span

    @property
    def keys(self) -> Tensor:
        """(n_query_groups, budget, head_size) in fp32, after RoPE."""
        return self._keys_and_values[0].float()

    @property
    def values(self) -> Tensor:
        return self._keys_and_values[1].float()

    @property
    def attention(self) -> Tensor:
        """(n_query_groups, budget): the weights that each key has had, summed over queries and a group's heads."""
        if self.layer not in self._cache.received:
            raise LitModelError(f"{type(self._cache).__name__} reads `attention`, so it must set `n_observed`.")
        return self.read(self._cache.received[self.layer])[..., 0]

    @cached_property
    def _keys_and_values(self) -> tuple[Tensor, Tensor]:
        cache, layer = self._cache, self.layer
        return cache.read(layer, self.read(cache.k[layer]), self.read(cache.v[layer]), self._sequence)


@dataclass(frozen=True, kw_only=True)
class Policy(KVCache):
    """Override `score`, and any of the four numbers. Each may be a property that reads `self.budget`."""

    budget: int = field()

    # For each layer that the policy applies to, laid out as keys are:
    positions: dict[int, Tensor] = field(default_factory=dict)  # of the tokens that the last eviction kept
    received: dict[int, Tensor] = field(default_factory=dict)  # see `Held.attention`

    def score(self, held: Held) -> Tensor:
        """How much each token is worth keeping: (n_query_groups, budget). Of two that tie, the later one stays."""
        raise NotImplementedError

    @property
    def n_first(self) -> int:
        """The first so many tokens of a sequence are always kept."""
        return 0

    @property
    def n_recent(self) -> int:
        """And so are the last so many."""
        return 0

    @property
    def n_observed(self) -> float:
        """`Held.attention` is from the last so many queries. 0 spares the work, and math.inf means all there were."""
        return 0

    @property
    def stride(self) -> int:
        """How many tokens go at once. It is also the longest chunk of a prompt, once the cache is full."""
        return max(1, self.budget // 8, int(self.n_observed) if self.n_observed < math.inf else 0)

    # The rest is the same for every policy.

    @classmethod
    def for_model(cls, gpt: GPT, plain: KVCache) -> Self:
        """It applies to every layer that has keys and no window."""
        if gpt.cache_budget is None:
            raise LitModelError(f"{cls.__name__} needs cache_budget: how many tokens each head may keep.")
        cache = cls(plain.k, plain.v, states=plain.states, token_values=plain.token_values, budget=gpt.cache_budget)
        cache.check_budget()
        with_window = windows.forgetful_layers(gpt)
        for layer, k in enumerate(cache.k):
            if k.numel() and layer not in with_window:
                _check_can_evict(cls.__name__, gpt, layer)
                cache.positions[layer] = k.new_zeros(*k.shape[:3], 1, dtype=torch.int32)
                if cache.n_observed:
                    cache.received[layer] = k.new_zeros(*k.shape[:3], 1, dtype=torch.float32)
        if not cache.positions:
            kinds = "has a window, which it keeps as it is" if with_window else "is recurrent"
            raise LitModelError(f"No layer can take {cls.__name__}: layer {min(with_window, default=0)} {kinds}.")
        if changes := windows.FORGETTING.fingerprint.changes():
            note_once(f"{_SLOTS_FOR_POSITIONS}, and {windows.FORGETTING.fingerprint.explain(changes[0])}.")
        cache.history.note_eviction(0, cache.budget)
        return cache

    def check_budget(self) -> None:
        name, numbers = type(self).__name__, ("n_first", "n_recent", "stride")
        for each in (*numbers, *(() if self.n_observed == math.inf else ("n_observed",))):
            if type(value := getattr(self, each)) is not int or value < (each == "stride"):
                raise LitModelError(f"{name}.{each} must be a whole number of tokens, not {value!r}.")
        if self.stride < self.n_observed < math.inf:
            raise LitModelError(f"{name}.n_observed must be math.inf, or no more than its stride of {self.stride}.")
        if self.budget <= self.n_first + self.n_recent + self.stride:
            needs = f"always keeps {self.n_first + self.n_recent} tokens, and evicts {self.stride} at a time"
            raise LitModelError(f"cache_budget={self.budget} is too small for {name}, which {needs}. Raise it.")

    @property
    def row_length(self) -> int:
        return self.k[min(self.positions)].size(2)

    @property
    def first_observed(self) -> int:
        """The slot of the first query that counts. With none, it is past the last slot."""
        return int(max(0, self.budget - self.n_observed))

    def room(self, n_sequences: int, page_table: Tensor | None) -> float:  # type: ignore[override]
        n_slots = super().room(n_sequences, page_table)
        return math.inf if n_slots >= self.budget else n_slots

    def slot_of(self, input_pos: Tensor) -> Tensor:
        n_kept = self.budget - self.stride
        return torch.minimum(input_pos, n_kept + (input_pos - n_kept) % self.stride)

    def received_in(self, layer: int) -> spans.Received | None:
        return spans.Received(self.received[layer], self.first_observed) if layer in self.received else None

    def n_free(self, position: int) -> int:
        """How many tokens can follow one another from this position on, before the next eviction."""
        return (
            self.budget - position if position < self.budget else self.stride - (position - self.budget) % self.stride
        )

    def evicts_before(self, position: int) -> bool:
        return position >= self.budget and (position - self.budget) % self.stride == 0

    def make_room(self, position: int) -> float:
        """Every row must have come this far."""
        if position == 0:
            self.history.note_eviction(0, self.budget)
        elif self.evicts_before(position) and self.history.evicted_at < position:
            self.history.note_eviction(math.inf, 0)  # if this is broken off, nothing may go on from it
            for row in range(len(self.k[0])):
                self.evict(position, row)
            self.history.note_eviction(position, position + self.stride)
        return self.n_free(position)

    def evict(self, position: int, sequence: int, page_table: Tensor | None = None) -> None:
        """Drop `stride` tokens of a sequence that has filled its slots, before the token at `position`."""
        n_kept, span = self.budget - self.stride, None
        new = slice(0 if position == self.budget else n_kept, None)  # the tokens that have come since the last time
        for layer, positions in self.positions.items():
            if span is None or span.key_pos.device != positions.device:
                slot = torch.arange(self.budget, device=positions.device)
                table = None if page_table is None else page_table.to(slot.device)
                rows, offsets = where = torch.stack(self.slots(torch.full_like(slot, sequence), slot, table))
                span = spans.Span(slice(0), [], slot[:0], slot, where, self.budget, sequence)
            positions[rows[new], :, offsets[new], 0] = (slot[new, None] + position - self.budget).int()

            kept = self._choose(Held(layer, span.read(positions)[..., 0].long(), span.read, self, span))
            heads = torch.arange(len(kept), device=slot.device)[:, None]
            sources, targets = (rows[kept], heads, offsets[kept]), (rows[:n_kept], heads, offsets[:n_kept])
            for name, buffer in buffers.of_layer(self, layer).items():
                if buffer.size(1) != len(kept):
                    raise LitModelError(f"Each KV head keeps its own tokens, so `{name}` needs an entry for each.")
                if name != "v" or buffer is not self.k[layer]:
                    buffer[targets] = buffer[sources]

    def _choose(self, held: Held) -> Tensor:
        """The slots that each head keeps, in order: (n_query_groups, budget - stride)."""
        name, shape = type(self).__name__, tuple(held.positions.shape)
        scores = self.score(held)
        if not isinstance(scores, Tensor) or scores.shape not in (shape, shape[1:]):
            found = tuple(scores.shape) if isinstance(scores, Tensor) else scores
            raise LitModelError(f"{name}.score must return a tensor of shape {shape}, not {found!r:.60}.")
        scores = scores.to(held.positions.device).expand(shape)[:, self.n_first : self.budget - self.n_recent]
        if scores.is_cpu and scores.isnan().any():  # to look on a GPU would be a sync
            raise LitModelError(f"{name}.score returned NaN in layer {held.layer}.")
        if scores.is_floating_point():  # or rounding, which differs from kernel to kernel, would break the ties
            cut = scores.sort(dim=1).values[:, self.stride - 1, None]
            scores = torch.where(scores.isclose(cut, rtol=_TIE, atol=0), cut, scores)
        worst = self.n_first + scores.argsort(dim=1, stable=True)[:, : self.stride]
        is_evicted = torch.zeros_like(held.positions).scatter_(1, worst, 1)
        return is_evicted.argsort(dim=1, stable=True)[:, : -self.stride]


def _check_can_evict(name: str, gpt: GPT, layer: int) -> None:
    """Whatever takes a key's slot for its position would go wrong in silence."""
    attention: Any = gpt.blocks[layer].attn
    cause = windows.why_unusual(attention)
    if hasattr(attention, "score_mod") and any(mods.unless_idle(attention.score_mod, attention.mask_mod)):
        cause = f"{type(attention).__name__} has a score_mod or a mask_mod, which needs each key's position"
    if not cause and windows.window_of(gpt, gpt.blocks[layer]):
        cause = "it has a window, but an edit or a class of yours makes it keep every token"
    if cause:
        raise LitModelError(f"Layer {layer} cannot take {name}: {cause}.")
