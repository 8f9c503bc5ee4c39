"""Small batches: cut from a real one for the check on first use, or made up for a case."""

from dataclasses import MISSING, fields, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from litmodel.model import Batch

_MOST_TOKENS = 70  # of a sequence. That is more than one tile
_LONGEST = 200


def batch_of(device: torch.device, new: list[int], lengths: list[int] | None = None, **others: Any) -> Batch:
    """As much of a `Batch` as one operation reads. Each sequence's `new` tokens are the last of its `lengths`."""
    given: dict[str, Any] = {field.name: None for field in fields(Batch) if field.default is MISSING}
    given |= {"cache_slots": (), "decoding": others.get("kv_cache") is not None and set(new) == {1}}
    return Batch(**given | _layout(device, new, lengths or new) | others)


def _layout(device: torch.device, new: list[int], lengths: list[int]) -> dict[str, Any]:
    where = {
        "input_pos": [position for n, end in zip(new, lengths, strict=True) for position in range(end - n, end)],
        "input_pos_maxp1": lengths,
        "cu_seqlens": [0, *accumulate(new)],
        "sequence_ids": [sequence for sequence, n in enumerate(new) for _ in range(n)],
    }
    return {name: torch.tensor(values, dtype=torch.int64).to(device) for name, values in where.items()}


def cut(batch: Batch) -> tuple[Tensor, list[int], Batch]:
    """A few tokens of its first and last sequences, with a short past: those tokens, those sequences, their batch."""
    bounds, positions = list(pairwise(batch.cu_seqlens.tolist())), batch.input_pos.tolist()
    busy = [sequence for sequence, (start, end) in enumerate(bounds) if start < end]
    sequences = sorted({*busy[:1], *busy[-1:]})
    tokens = [range(*bounds[sequence])[:_MOST_TOKENS] for sequence in sequences]
    lengths = [min(positions[own[0]] + len(own), _LONGEST) for own in tokens]
    index = torch.tensor([token for own in tokens for token in own], dtype=torch.int64, device=batch.input_pos.device)
    where = _layout(index.device, list(map(len, tokens)), lengths)
    where |= {"tokens_each": 1 if batch.decoding else None, "page_table": None, "state_rows": None}
    return index, sequences, replace(batch, **where)


def small_cache(like: Tensor, n_rows: int, row_length: int) -> Tensor:
    """Zeros, laid out as this buffer of a cache is: with any padding after a slot, and any gap after a row."""
    _, n_groups, _, width = like.shape
    has_gaps = like.stride(0) > n_groups * like.stride(1)
    memory = like.new_zeros(n_rows, 1 + has_gaps, n_groups, row_length, max(width, like.stride(2)))
    return memory[:, 0, :, :, :width]
