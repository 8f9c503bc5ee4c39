"""The bookkeeping behind `Batch`: which of its tokens belong to which sequence, and where their keys are."""

from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.errors import LitModelError
from litmodel.ops.backends import is_being_transformed
from litmodel.ops.replay import replayed_as_python

Batch = Any  # model.py's, which imports this file


class Extras:
    """What layers hand on within one forward pass. FSDP would give each block its own copy of a dict."""


class Layout(NamedTuple):
    """The fields of `Batch` that say where each token is."""

    input_pos: Tensor
    input_pos_maxp1: Tensor
    cu_seqlens: Tensor
    sequence_ids: Tensor
    tokens_each: int | None


class Windowed(NamedTuple):
    """Marks a batch whose layer keeps only a window. Its page table is right only for the keys within that."""

    window: int
    page_size: int


def tokens_of(idx: Tensor | None, inputs_embeds: Tensor | None, n_embd: int) -> Tensor:
    """A tensor with one element for each token, (B, T), from whichever of the two was given."""
    if idx is not None and inputs_embeds is None:
        return idx
    if idx is not None or inputs_embeds is None or inputs_embeds.shape[2:] != (n_embd,):
        raise LitModelError(f"Give either idx, or inputs_embeds of the shape (B, T, {n_embd}).")
    return inputs_embeds[..., 0]


def by_token(values: Tensor, tokens: Tensor) -> Tensor:
    """(T,) or (B, T) -> (N,)."""
    return values.expand(tokens.shape).contiguous().view(-1)


def locate(idx: Tensor, input_pos: Tensor | None, input_pos_maxp1: Tensor | None, cu_seqlens: Tensor | None) -> Layout:
    """Flatten these arguments of `GPT.forward`, and work out those that were left out."""
    if idx.ndim != 2 or idx.numel() == 0:
        raise LitModelError(f"idx must have the shape (B, T) and hold a token, not {tuple(idx.shape)}.")
    (B, T), device = idx.shape, idx.device
    tokens_each = T if cu_seqlens is None else None
    if cu_seqlens is None and T == 1 and type(idx) is Tensor and not is_being_transformed():
        cu_seqlens = _count_to(B, device)
        token = cu_seqlens[:-1]
    else:
        cu_seqlens = torch.arange(0, B * T + 1, T, device=device) if cu_seqlens is None else cu_seqlens
        token = torch.arange(B * T, device=device)
    S = cu_seqlens.size(0) - 1
    sequence_ids = token if tokens_each == 1 else torch.bucketize(token, cu_seqlens[1:], right=True)
    if input_pos is None:
        input_pos = (token - cu_seqlens[sequence_ids]).view(B, T)
    input_pos = by_token(input_pos, idx)
    if input_pos_maxp1 is None:
        lengths = input_pos.float() + 1  # mps has this maximum only for floats, which count exactly to 16 million
        input_pos_maxp1 = lengths.new_zeros(S).scatter_reduce(0, sequence_ids, lengths, "amax").to(input_pos.dtype)
    return Layout(input_pos, input_pos_maxp1.expand(S), cu_seqlens, sequence_ids, tokens_each)


def first_and_end(where: Layout | Batch) -> tuple[Tensor, Tensor]:
    """For each sequence, its lowest new position and the one after its highest. Both are 0 if it has no new tokens."""
    if where.tokens_each == 1:
        return where.input_pos, where.input_pos + 1
    positions = where.input_pos.float()  # as in `locate`
    zeros = positions.new_zeros(len(where.input_pos_maxp1))
    first = zeros.scatter_reduce(0, where.sequence_ids, positions, "amin", include_self=False)
    end = zeros.scatter_reduce(0, where.sequence_ids, positions + 1, "amax")
    return first.long(), end.long()


def memo_of(batch: Batch) -> dict[Any, Any]:
    """What has been worked out from a batch's places, so that the layers of one call can share it."""
    return batch.__dict__.setdefault("_memo", {})


def alike(batch: Batch, **changes: Any) -> Batch:
    """Like `replace`, for changes that leave the tokens' places as they are. The two share their memo."""
    if not changes:
        return batch
    if torch.compiler.is_compiling():
        return replace(batch, **changes)
    memo_of(batch)
    other = copy(batch)
    vars(other).update(changes)
    return other


def by_slot(batch: Batch) -> Batch:
    """Under a policy, the batch as it would be had the evicted tokens never been there. The order is the same."""
    cache = batch.kv_cache
    if cache is None or batch.windowed or not cache.budget:
        return batch
    if "by slot" not in (memo := memo_of(batch)):
        input_pos, maxp1 = cache.slot_of(batch.input_pos), cache.slot_of(batch.input_pos_maxp1 - 1) + 1
        memo["by slot"] = {"input_pos": input_pos, "input_pos_maxp1": maxp1, "_memo": {}}
    return alike(batch, **memo["by slot"])


_counts: dict[tuple[int, torch.device], Tensor] = {}


def _count_to(n: int, device: torch.device) -> Tensor:
    """0, 1, ..., n. It is made once and kept, which spares every decode step two launches."""
    kept = _counts.get((n, device))
    if kept is not None and kept._version == 0:  # or someone has changed it in place
        return kept
    with torch.inference_mode(False):  # training may use it too
        numbers = torch.arange(n + 1, device=device)
    if not (numbers.is_cuda and torch.cuda.is_current_stream_capturing()):  # a CUDA graph does not fill it in
        _counts[n, device] = numbers
    return numbers


class Span(NamedTuple):
    """One sequence of a batch."""

    tokens: slice  # its place among the batch's N tokens
    positions: list[int]  # of those tokens. Without a cache they count from 0, as only their order matters
    query_pos: Tensor  # the same, on the device
    key_pos: Tensor  # the position that each of its slots is for
    where: int | Tensor | None  # the keys are in this row of the cache, in these slots of it, or in the batch itself
    input_pos_maxp1: int | None = None  # its length so far. Under torch.compile, masks do the work of this number
    sequence: int = 0  # its number in the batch
    first_key: int = 0  # the position of the first key that it reads. Those before it have left a window

    def read(self, kv: Tensor) -> Tensor:
        """Its slots of k or v, filled or not: (n_query_groups, slots, head_size)."""
        if self.where is None:
            return kv[self.tokens].transpose(0, 1)
        if isinstance(self.where, int):
            return kv[self.where, :, : self.key_pos.size(0)]
        rows, offsets = self.where.to(kv.device)
        _, n_groups, row_length, *_ = kv.shape
        groups = torch.arange(n_groups, device=kv.device)[:, None]
        if kv.ndim == 4 and kv.is_contiguous():  # the same, sooner
            return F.embedding((rows * n_groups + groups) * row_length + offsets, kv.flatten(0, 2))
        return kv[rows, groups, offsets]

    def filled(self, *buffers: Tensor) -> tuple[Tensor, ...]:
        """Its filled slots of each, such as k and v: (n_query_groups, L, ...)."""
        return tuple(self.read(buffer)[:, : self.input_pos_maxp1] for buffer in buffers)


class Received(NamedTuple):
    """Where `attention` adds up the weight that each key gets, from the queries in slot `first_query` and later."""

    totals: Tensor  # laid out as keys are, with one fp32 a slot
    first_query: int

    def add(self, weights: Tensor, sequence: Span) -> None:
        """`weights` is (n_query_groups, heads a group, T, L). The first query that counts starts the sums anew."""
        if max(sequence.positions) < self.first_query:
            return
        sums = weights.detach()[:, :, sequence.query_pos >= self.first_query].sum(dim=(1, 2)).to(self.totals.dtype)
        if (n_old := min(sequence.positions)) > self.first_query:
            sums[:, :n_old] += sequence.read(self.totals)[:, :n_old, 0]
        if isinstance(sequence.where, Tensor):
            rows, offsets = sequence.where.to(sums.device)
            self.totals[rows, :, offsets, 0] = sums.T
        else:
            self.totals[sequence.where, :, : sums.size(1), 0] = sums


def split(batch: Batch) -> list[Span]:
    """The sequences that have tokens."""
    if torch.compiler.is_compiling():
        return _split_while_compiling(batch)
    batch = by_slot(batch)
    if "spans" not in (memo := memo_of(batch)):  # this copies the lengths to the host
        memo["spans"] = _split_on_the_host(batch)
    return memo["spans"]


def _split_on_the_host(batch: Batch) -> list[Span]:
    positions, bounds, spans = batch.input_pos.tolist(), batch.cu_seqlens.tolist(), []
    for sequence, limit in enumerate(batch.input_pos_maxp1.tolist()):
        start, end = bounds[sequence : sequence + 2]
        if start < end:
            own = list(range(end - start)) if batch.kv_cache is None else positions[start:end]
            spans.append(_span(batch, sequence, slice(start, end), own, length=min(limit, max(own) + 1)))
    return spans


def _split_while_compiling(batch: Batch) -> list[Span]:
    """torch.compile needs shapes that depend on no tensor's values, so here masks do what slicing does elsewhere."""
    cache, device, T = batch.kv_cache, batch.input_pos.device, batch.tokens_each
    sequences = range(len(batch.input_pos_maxp1))
    if cache is None and T is not None:
        return [_span(batch, s, slice(T * s, T * (s + 1)), [], T) for s in sequences]

    if cache is None:
        query_pos = key_pos = torch.arange(len(batch.input_pos), device=device)
        owner, where = batch.sequence_ids, None
    else:
        if cache.budget or sum("key_positions" in kind.__dict__ for kind in type(cache).__mro__) > 1:
            raise LitModelError("torch.compile cannot follow a KVCache that evicts.")
        capacity = cache.row_length * (1 if batch.page_table is None else batch.page_table.size(1))
        first = torch.zeros_like(batch.input_pos_maxp1)
        if batch.windowed:
            capacity = batch.windowed.window + (T or len(batch.input_pos))
            first = (first_and_end(batch)[0] - batch.windowed.window + 1).clamp(min=0)
        query_pos, slots = batch.input_pos, first[:, None] + torch.arange(capacity, device=device)
        # An empty slot may hold NaN, so the last filled one is read in its place. Its position then masks it.
        wheres = [_slots(batch, s, slots[s].minimum(batch.input_pos_maxp1[s] - 1)) for s in sequences]
        if T is not None:
            tokens = [slice(T * s, T * (s + 1)) for s in sequences]
            return [Span(tokens[s], [], query_pos[tokens[s]], slots[s], wheres[s]) for s in sequences]
        key_pos, where = slots.flatten(), torch.cat(wheres, dim=1)
        owner = torch.arange(len(key_pos), device=device) // capacity

    # A ragged batch is one span, in which the keys of other sequences seem to come after every query.
    is_own = batch.sequence_ids[:, None] == owner
    return [Span(slice(None), [], query_pos, torch.where(is_own, key_pos, 2**40), where)]


def _span(batch: Batch, sequence: int, tokens: slice, positions: list[int], length: int) -> Span:
    query_pos = batch.input_pos[tokens]
    if batch.kv_cache is None:
        in_order = torch.arange(query_pos.size(0), device=query_pos.device)
        return Span(tokens, positions, in_order, in_order, None, in_order.size(0), sequence)
    if batch.windowed:
        first = max(0, min(positions) - batch.windowed.window + 1)
        key_pos = torch.arange(min(first, length), length, device=query_pos.device)
        return Span(tokens, positions, query_pos, key_pos, _slots(batch, sequence, key_pos), length, sequence, first)
    key_pos = batch.kv_cache.key_positions(sequence, length).to(query_pos.device)
    if batch.page_table is not None:  # only the pages that are in use are gathered
        return Span(tokens, positions, query_pos, key_pos, _slots(batch, sequence, key_pos), length, sequence)
    if len(key_pos) == length < batch.kv_cache.row_length:  # the rest of the row is for tokens that are yet to come
        key_pos = torch.cat([key_pos, torch.arange(length, batch.kv_cache.row_length, device=key_pos.device)])
    return Span(tokens, positions, query_pos, key_pos, sequence, length, sequence)


def _slots(batch: Batch, sequence: int, positions: Tensor) -> Tensor:
    """(2, length): the cache's row, and the offset in it, of each of a sequence's keys."""
    if batch.windowed:
        page_size = batch.windowed.page_size
        return torch.stack([batch.page_table[sequence, positions // page_size].long(), positions % page_size])
    return torch.stack(batch.kv_cache.slots(torch.full_like(positions, sequence), positions, batch.page_table))


@replayed_as_python
def check_positions(input_pos: Tensor, capacity: float) -> None:
    """Refuse positions outside the context or the cache. Only on a CPU: to look at them on a GPU would be a sync."""
    if input_pos.is_cpu and not torch.compiler.is_compiling():
        first, last = map(int, input_pos.aminmax())
        if first < 0 or last >= capacity:
            raise LitModelError(f"Positions run from {first} to {last}, but there is room for only {capacity} tokens.")
