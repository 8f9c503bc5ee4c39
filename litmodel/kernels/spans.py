"""A batch's lengths as Python numbers, for the paths that slice by them. The kernels read them on the device."""

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.errors import LitModelError
from litmodel.kernels.cpu.replay import replayed_as_python

if TYPE_CHECKING:
    from litmodel.model import Batch


class Span(NamedTuple):
    """One sequence of a batch."""

    tokens: slice  # its place among the batch's N tokens
    positions: list[int]  # where each of those tokens stands among its keys
    length: int  # how many keys it has
    where: int | Tensor | None  # the keys are in this row of the cache, in these slots of it, or in the batch itself

    def read(self, kv: Tensor) -> Tensor:
        """Its keys or values, (n_query_groups, length, head_size)."""
        if self.where is None:
            return kv[self.tokens].transpose(0, 1)
        if isinstance(self.where, int):
            return kv[self.where, :, : self.length]  # the trim: work grows with the tokens, not with the cache
        return F.embedding(self.where.to(kv.device), kv.flatten(0, 2))


def split(batch: "Batch") -> list[Span]:
    """The sequences that have tokens. This copies the lengths to the host, so `Batch.spans` does it only once."""
    positions, bounds, spans = batch.input_pos.tolist(), batch.cu_seqlens.tolist(), []
    for sequence, limit in enumerate(batch.input_pos_maxp1.tolist()):
        start, end = bounds[sequence : sequence + 2]
        if start == end:
            continue
        if batch.kv_cache is None:
            spans.append(Span(slice(start, end), list(range(end - start)), end - start, None))
        else:
            length = min(limit, max(positions[start:end]) + 1)
            spans.append(Span(slice(start, end), positions[start:end], length, _locate(batch, sequence, length)))
    return spans


def _locate(batch: "Batch", sequence: int, length: int) -> int | Tensor:
    """A sequence's row. With pages, the (n_query_groups, length) slots of its keys, counted through the whole cache."""
    cache, page_table = batch.kv_cache, batch.page_table
    if cache is None or page_table is None:
        return sequence
    positions = torch.arange(length, device=page_table.device)
    rows, offsets = cache.slots(torch.full_like(positions, sequence), positions, page_table)
    groups = torch.arange(cache.k[0].size(1), device=page_table.device)
    return (rows * len(groups) + groups[:, None]) * cache.row_length + offsets


@replayed_as_python
def check_positions(input_pos: Tensor, capacity: float) -> None:
    """Refuse positions outside the context or the cache. Only on a CPU: to look at them on a GPU would be a sync."""
    if input_pos.is_cpu:
        first, last = map(int, input_pos.aminmax())
        if first < 0 or last >= capacity:
            raise LitModelError(f"Positions run from {first} to {last}, but there is room for only {capacity} tokens.")
