"""What `Attention.score_mod` and `mask_mod` mean: how PyTorch runs them, and what they may read.

As in FlexAttention, a mod is written for one score. Its indices are single numbers: `b` is the
sequence's place in the batch, `h` is the head, and `q_idx` and `kv_idx` are positions in the
sequence. Here `torch.vmap` runs it for every score. kernels/attention/ compiles it instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from litmodel.errors import LitModelError
from litmodel.spans import Batch, Span

Mod = Callable[..., Any]

_batch: ContextVar[Batch] = ContextVar("batch")  # the one that a mod is being run on


def keeps(mask_mod: Mod, masked: Tensor, n_head: int, sequence: Span, batch: Batch) -> Tensor:
    """Which of a sequence's scores the mod keeps: (n_head, T, L). `masked` is (T, L)."""
    kept = _for_each_score(mask_mod, _indices(masked[None], n_head, sequence, batch), batch)
    if kept.dtype != torch.bool:
        raise LitModelError(f"mask_mod must return True or False, not a number of type {kept.dtype}.")
    return kept if kept.stride(0) else kept[:1]  # most masks are the same for every head


def modified(score_mod: Mod, scores: Tensor, masked: Tensor, sequence: Span, batch: Batch) -> Tensor:
    """What the mod makes of a sequence's scores. They are (n_head, T, L), and so is `masked`, or (T, L)."""
    indices = _indices(masked.view(-1, *masked.shape[-2:]), len(scores), sequence, batch)
    return _for_each_score(score_mod, (scores, *indices), batch).to(scores.dtype)


def _indices(masked: Tensor, n_head: int, sequence: Span, batch: Batch) -> tuple[Tensor, ...]:
    """b, h, q_idx and kv_idx, each with an axis for heads, one for queries and one for keys."""
    b = batch.sequence_ids[sequence.tokens]
    if batch.kv_cache is None:
        q_idx = torch.arange(len(batch.input_pos), device=b.device)[sequence.tokens] - batch.cu_seqlens[b]
    else:
        q_idx = sequence.query_pos

    # A mod need not make sense for a key that is masked anyway, as log(q_idx - kv_idx + 1) does not.
    # Its NaN would still reach the gradients, so it is asked about a key that is kept. A query with
    # no such key borrows another query's place.
    has_key, kept_key = (~masked).max(dim=2, keepdim=True)
    own_place = torch.arange(len(q_idx), device=b.device)[:, None]
    query = torch.where(has_key, own_place, has_key.max(dim=1, keepdim=True).indices)
    distance = sequence.query_pos[:, None] - sequence.key_pos[..., : masked.size(-1)]
    kv_idx = q_idx[query] - torch.where(masked, distance[query, kept_key.gather(1, query)], distance)
    h = torch.arange(n_head, device=b.device)
    return b[query], h[:, None, None], q_idx[query], kv_idx


def _for_each_score(mod: Mod, arguments: tuple[Tensor, ...], batch: Batch) -> Tensor:
    """The arguments broadcast to (n_head, T, L), and so does the result."""
    if torch.compiler.is_compiling():  # it cannot follow this
        return torch.compiler.disable(_for_each_score)(mod, arguments, batch)

    def for_one_score(*numbers: Tensor) -> Tensor:
        with reading(batch), _SingleNumbers():
            result = mod(*numbers)
        if isinstance(result, int | float):
            return torch.full((), result, device=numbers[0].device)
        if not isinstance(result, Tensor) or result.numel() != 1:
            got = f"a tensor of shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
            raise LitModelError(f"{getattr(mod, '__qualname__', 'A mod')} must return one number, not {got}.")
        return result.reshape(())

    try:
        return _mapped(for_one_score, arguments)
    except RuntimeError:
        # `keep &= ...` cannot give `keep` an axis that it lacks. So let all have every axis, which takes more memory.
        return _mapped(for_one_score, torch.broadcast_tensors(*arguments))


def _mapped(for_one_score: Callable, arguments: tuple[Tensor, ...]) -> Tensor:
    def along(function: Callable, axis: int) -> Callable:
        size = max(x.size(axis) for x in arguments)
        varies = [x.size(axis) == size for x in arguments]
        mapped = torch.vmap(function, tuple(0 if each else None for each in varies), randomness="different")
        return lambda *xs: mapped(*(x if each else x[0] for x, each in zip(xs, varies, strict=True)))

    copies = [x.clone() for x in arguments]  # a mod may change its arguments in place
    return along(along(along(for_one_score, axis=2), axis=1), axis=0)(*copies)


class _SingleNumbers(TorchFunctionMode):
    """Lets `table[i]` work under vmap, and widens what a mod reads, as scores are fp32 in any model."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is Tensor.__getitem__:
            table, index = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
            if any(isinstance(each, Tensor) for each in index):  # Python's [] would ask it for its value
                return torch.ops.aten.index(table, [_as_index(each, table) for each in index])
        return function(*map(_widened, args), **kwargs or {})


def _as_index(index: Any, table: Tensor) -> Tensor | None:
    if isinstance(index, Tensor):
        return index
    if isinstance(index, int):
        return torch.full((), index, device=table.device)
    if index == slice(None):
        return None
    raise LitModelError(f"Within a mod, index by numbers and by `:` alone, not by {index}. Slice the tensor first.")


def _widened(x: Any) -> Any:
    is_half = isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16)
    return x.float() if is_half and x.numel() == 1 else x


@contextmanager
def reading(batch: Batch) -> Iterator[None]:
    """Within this block, `TokenValues` are those of this batch. A mod's signature has no place for it."""
    token = _batch.set(batch)
    try:
        yield
    finally:
        _batch.reset(token)


def is_running() -> bool:
    """Whether the caller is within a mod."""
    return _batch.get(None) is not None


def unless_idle(score_mod: Mod, mask_mod: Mod) -> tuple[Mod | None, Mod | None]:
    """Each of them, or None if it changes nothing, as in the stock model."""
    changes_scores = _result_of(score_mod, _SCORE, _INDEX, _INDEX, _INDEX, _INDEX) is not _SCORE
    hides_keys = _result_of(mask_mod, _INDEX, _INDEX, _INDEX, _INDEX) is not True
    return score_mod if changes_scores else None, mask_mod if hides_keys else None


def _result_of(mod: Mod, *arguments: object) -> object:
    try:
        return mod(*arguments)
    except Exception:  # it has tried to use an argument
        return None


class _Untouchable:
    """An argument that raises an error if anything is done with it."""

    def _refuse(self, *_: object) -> Any:
        raise TypeError("This is not a real argument.")

    __bool__ = __eq__ = __ne__ = __hash__ = _refuse


_SCORE, _INDEX = _Untouchable(), _Untouchable()


class TokenValues(nn.Module):
    """`width` numbers for each token, cached beside its key, for a mod to read. An attention may have one.

        batch = self.decay(values, batch)      in `forward`, with values of shape (N, width)
        self.decay[b, column, kv_idx]          in a mod

    With `running_sum`, a mod reads the sum of a sequence's values up to that position, inclusive.
    Before position 0, it reads zeros.
    """

    def __init__(self, layer: int, width: int, *, running_sum: bool = False) -> None:
        super().__init__()
        self.layer, self.width, self.running_sum = layer, width, running_sum

    def forward(self, values: Tensor, batch: Batch) -> Batch:
        """Store the new tokens' values. Returns the batch to attend with."""
        if values.shape != (shape := (len(batch.input_pos), self.width)):
            raise LitModelError(f"TokenValues needs values of shape {shape}, not {tuple(values.shape)}.")
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        buffer = batch.kv_cache and batch.kv_cache.token_values.get(self.layer + batch.moved_by)
        if batch.kv_cache and buffer is None:
            raise LitModelError(
                "The cache has no place for TokenValues. Keep them within a block's attention, and make the cache "
                "with `model.make_kv_cache`."
            )
        if self.running_sum:
            values = _running_sums(values, buffer, batch)
        if buffer is None:
            return replace(batch, token_values=values)
        rows, offsets = batch.cache_slots
        buffer[rows, 0, offsets] = values.to(buffer.dtype)
        return replace(batch, token_values=buffer)

    def __getitem__(self, index: tuple[Any, Any, Any]) -> Any:
        batch = _batch.get(None)
        if batch is None or batch.token_values is None or not isinstance(index, tuple) or len(index) != 3:
            raise LitModelError(
                "Read TokenValues within a mod, as `values[b, column, position]`, and attend with "
                "the batch that `values(x, batch)` returns."
            )
        b, column, position = index
        exists = position >= 0  # before a sequence lies another's value, or a slot that was never written
        position = position * exists
        if batch.kv_cache is None:
            return batch.token_values[batch.cu_seqlens[b] + position, column] * exists
        row, offset = batch.kv_cache.slots(b, position, batch.page_table)
        return batch.token_values[row, 0, offset, column] * exists

    def extra_repr(self) -> str:
        return f"{self.width}, running_sum={self.running_sum}"


def add_token_values(cache: Any, attention: Any, place: int, like: Tensor) -> None:
    """Add a buffer for an attention's `TokenValues`, if it has any. It is shaped as keys are, with one head."""
    parts = attention.modules() if isinstance(attention, nn.Module) else ()
    found = [part for part in parts if isinstance(part, TokenValues)]
    if len(found) > 1:
        raise LitModelError(f"Block {place} has {len(found)} TokenValues. Use one, with more columns.")
    for values in found:
        shape = like.size(0), 1, like.size(2), values.width
        cache.token_values[place] = like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _running_sums(values: Tensor, buffer: Tensor | None, batch: Batch) -> Tensor:
    """For each new token, the sum of its sequence's values so far. The buffer has those sums for cached tokens."""
    sums = values
    if not batch.decoding:  # one cumulative sum over all N tokens, less what came before each one's sequence
        exact = values if values.is_mps else values.double()  # so that other sequences do not round this one
        sums = exact.cumsum(dim=0)
        sums = (sums - (sums - exact)[batch.cu_seqlens[batch.sequence_ids]]).to(values.dtype)
    if buffer is None:
        return sums

    if not hasattr(batch.extras, "past"):  # it is the same in every layer
        batch.extras.past = _find_past(batch)
    has_past, (rows, offsets), is_pending = batch.extras.past
    before = torch.where(has_past, buffer[rows, 0, offsets], 0)  # (S, width)
    if is_pending is not None:
        before = before + is_pending.to(values.dtype) @ values
    return sums + (before if batch.decoding else before[batch.sequence_ids])


def _find_past(batch: Batch) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor | None]:
    """For each sequence: whether it has cached tokens, the slot of the last, and which tokens come in between.

    In the engine, sequences share pages. So the end of one's past may be among another's new tokens, which are not
    in the cache yet. The last result marks those, and is (S, N).
    """
    cache, positions, page_table = batch.kv_cache, batch.input_pos, batch.page_table
    sequences = torch.arange(len(batch.input_pos_maxp1), device=positions.device)
    first = positions[batch.cu_seqlens[:-1].clamp(max=len(positions) - 1)]  # an empty sequence may come last
    is_pending = None
    if page_table is not None and len(sequences) > 1:
        rows, _ = cache.slots(sequences[:, None], positions, page_table)
        gap = first[:, None] - positions
        is_earlier = (rows == batch.cache_slots[0]) & (gap > 0)
        # Only those count that lead up to the sequence with none missing. A cached sum includes any before it.
        latest_first = positions.argsort(descending=True)
        n_since = is_earlier[:, latest_first].cumsum(dim=1)[:, latest_first.argsort()]
        is_pending = is_earlier & (n_since == gap)
        first = first - is_pending.sum(dim=1)
    return first[:, None] > 0, cache.slots(sequences, (first - 1).clamp(min=0), page_table), is_pending
