"""The recurrent layers' operations: when a fast one may stand in for the source, and on which back end."""

from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from litmodel.errors import LitModelError
from litmodel.kernels import delta_chunks
from litmodel.kernels.cpu.replay import replayed_as_python
from litmodel.kernels.dispatch import Kernels, _needs_grad

if TYPE_CHECKING:
    from litmodel.model import Batch


def causal_conv(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, batch: "Batch"
) -> Tensor | None:
    if not kernels.backends or x.ndim != 2:
        return None
    channels, size = x.size(1), weight.size(-1)
    if weight.shape != (channels, 1, size) or (bias is not None and bias.shape != (channels,)):
        return None
    inputs = [x, weight] if bias is None else [x, weight, bias]
    if not _can_take(inputs, past, (size - 1, channels), x.dtype, batch):
        return None
    shapes = channels, size, weight.dtype, bias is not None, past is not None, batch.decoding
    return kernels.run("causal_conv", shapes, x, weight, bias, past, batch)


def delta_rule(
    kernels: Kernels,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    memory: Tensor | None,
    batch: "Batch",
) -> Tensor | None:
    if not kernels.backends or not q.dtype == k.dtype == v.dtype:
        return None
    (N, heads, value_size), (_, key_heads, key_size) = v.shape, k.shape
    if not (q.shape == k.shape == (N, key_heads, key_size) and decay.shape == beta.shape == (N, heads)):
        return None
    inputs, dtype = [q, k, v, decay, beta], torch.promote_types(v.dtype, torch.float32)
    if heads % key_heads or not _can_take(inputs, memory, (heads, key_size, value_size), dtype, batch):
        return None
    shapes = key_heads, heads, key_size, value_size, memory is not None, batch.decoding
    return kernels.run("delta_rule", shapes, *inputs, memory, batch)


def _can_take(
    inputs: list[Tensor], states: Tensor | None, row_shape: tuple[int, ...], dtype: torch.dtype, batch: "Batch"
) -> bool:
    """Whether the inputs are the batch's tokens, and any states are laid out as `make_kv_cache` lays them out."""
    if inputs[0].size(0) != batch.input_pos.size(0):
        return False
    if states is None:
        return True
    if _needs_grad([*inputs, states]):  # only the source has a gradient through a cache
        return False
    _check_rows(batch.cu_seqlens, batch.state_rows, states.size(0))
    return states.shape[1:] == row_shape and states.dtype == dtype and states.is_contiguous()


@replayed_as_python
def _check_rows(cu_seqlens: Tensor, state_rows: Tensor | None, n_rows: int) -> None:
    """Refuse rows that the cache lacks. Only a CPU looks at their values: on a GPU, that would be a sync."""
    S = cu_seqlens.size(0) - 1
    if state_rows is None:
        if n_rows < S:
            raise LitModelError(f"The batch has {S} sequences, but the cache has states for {n_rows}.")
    elif state_rows.shape != (S,) or state_rows.device != cu_seqlens.device:
        raise LitModelError(f"state_rows must have a row for each of the {S} sequences, and be on {cu_seqlens.device}.")
    elif state_rows.is_cpu:
        for row, (start, end) in zip(state_rows.tolist(), pairwise(cu_seqlens.tolist()), strict=True):
            if start < end and not 0 <= row < n_rows:
                raise LitModelError(f"state_rows names row {row}, but the cache has states for {n_rows} sequences.")


def with_triton(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, memory: Tensor | None, batch: "Batch"
) -> Tensor | None:
    """The delta rule for the whole batch at once. It never syncs."""
    from litmodel.kernels import delta_rule, delta_rule_backward, norm  # these need Triton

    key_size = k.size(2)
    if v.dtype == torch.float64 or key_size > delta_rule.LARGEST_KEY:
        return None
    decay, beta = decay.float().contiguous(), beta.float().contiguous()
    if memory is not None and batch.decoding:
        return delta_rule.step(q, k, v, decay, beta, memory, batch)

    # To scale x to length one is to take its RMSNorm, and divide by the root of its size.
    q = norm.rms_norm(q, decay.new_full((key_size,), 1 / key_size), 1e-6 / key_size, plus_one=False)
    k = norm.rms_norm(k, decay.new_full((key_size,), key_size**-0.5), 1e-6 / key_size, plus_one=False)
    cu_seqlens = batch.cu_seqlens.contiguous()
    if memory is None:
        return delta_rule_backward.Differentiable.apply(q, k, v, decay, beta, cu_seqlens)
    prepared = delta_rule.prepare(q, k, v, decay, beta, cu_seqlens)
    return delta_rule.scan(q, k, v, beta, prepared, cu_seqlens, memory, batch)


def with_pytorch(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, memory: Tensor | None, batch: "Batch"
) -> Tensor:
    """The delta rule in chunks, one sequence after another."""
    lengths = [len(span.positions) for span in batch.spans]
    rows = None if batch.state_rows is None else batch.state_rows.tolist()
    inputs = zip(*(x.split(lengths) for x in (q, k, v, decay, beta)), strict=True)
    outputs = []
    for span, own in zip(batch.spans, inputs, strict=True):
        row = span.sequence if rows is None else rows[span.sequence]
        before = None if memory is None or span.positions[0] == 0 else memory[row]
        y, S = delta_chunks.sequence(before, *own)
        outputs.append(y)
        if memory is not None:
            memory[row] = S
    return torch.cat(outputs)
