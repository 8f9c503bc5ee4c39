"""The Python side of conv.c and delta_rule.c. kernels/recurrent.py has checked that the shapes fit together."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from litmodel.kernels.cpu.build import call
from litmodel.kernels.cpu.launchers import _are_fp32, _by_token, _fp32, _int64

if TYPE_CHECKING:
    from litmodel.model import Batch

_LONGEST_CONV = 128  # conv.c keeps some of the weights on its thread's stack


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, batch: "Batch") -> Tensor | None:
    (N, channels), size = x.shape, weight.size(2)
    if not _are_fp32(x) or size > _LONGEST_CONV:
        return None
    x, y = x if x.stride(1) == 1 else x.contiguous(), x.new_empty(N, channels)
    parameters = _fp32(weight), None if bias is None else _fp32(bias)
    call("causal_conv", x, x.stride(0), *parameters, y, past, *_sequences(batch), N, channels, size)
    return y


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, memory: Tensor | None, batch: "Batch"
) -> Tensor | None:
    """It serves half precision too, as the memory is fp32 whatever the rest is."""
    (N, heads, value_size), (_, key_heads, key_size) = v.shape, k.shape
    if v.dtype == torch.float64:
        return None
    inputs = *_by_token(q.float()), *_by_token(k.float()), *_by_token(v.float()), _fp32(decay), _fp32(beta)
    y = v.new_empty(v.shape, dtype=torch.float32)
    scratch = y.new_empty(torch.get_num_threads(), key_size, value_size) if memory is None else None
    call("delta_rule", *inputs, y, memory, scratch, *_sequences(batch), N, key_heads, heads, key_size, value_size)
    return y.to(v.dtype)


def _sequences(batch: "Batch") -> tuple[Tensor, Tensor, Tensor | None, int]:
    rows = None if batch.state_rows is None else _int64(batch.state_rows)
    return _int64(batch.cu_seqlens), _int64(batch.input_pos), rows, batch.cu_seqlens.size(0) - 1
