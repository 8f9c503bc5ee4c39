"""The Python side of experts.c. kernels/experts.py has checked the shapes, and the stacks are contiguous."""

import torch
from torch import Tensor

from litmodel.kernels.cpu.build import call
from litmodel.kernels.cpu.launchers import _ACTIVATIONS, _FORMATS, _fp32, _int64
from litmodel.kernels.experts import Activation, StackedLinear

_KINDS = _ACTIVATIONS | {"clamped": -1}
_MOST_ROWS = 256  # of one expert's tokens at a time, so that they stay in the cache


def mix_experts(
    x: Tensor, weights: Tensor, chosen: Tensor, gate_up: StackedLinear, down: StackedLinear, activation: Activation
) -> Tensor | None:
    """The arguments are those of the Triton kernel in grouped_matmul.py."""
    if not {x.dtype, gate_up.weight.dtype, down.weight.dtype} <= set(_FORMATS) or activation.name not in _KINDS:
        return None
    n_expert, n_embd, size = down.weight.shape
    inputs, y = _fp32(x), x.new_empty(x.shape, dtype=torch.float32)
    most_rows, widest = min(max(len(x), 1), _MOST_ROWS), max(n_embd, size)

    order, ends = chosen.new_empty(chosen.numel()), chosen.new_empty(n_expert + 1)
    rows, before_act, hidden = (y.new_empty(most_rows, width) for width in (n_embd, 2 * size, size))
    scratch = y.new_empty(torch.get_num_threads(), 12 * widest + 512)
    transposed = y.new_empty(most_rows + -most_rows % 32, widest)

    operands = inputs, _fp32(weights), _int64(chosen), y, *_arguments(gate_up), *_arguments(down)
    between = _KINDS[activation.name], activation.gated, activation.limit, activation.alpha
    room = order, ends, rows, before_act, hidden, most_rows, scratch, scratch.size(1), transposed
    call("mix_experts", *operands, *between, *room, *chosen.shape, n_expert, n_embd, size)
    return y.to(x.dtype)


def _arguments(linear: StackedLinear) -> tuple:
    weight, bias = linear
    return weight, weight.nbytes // len(weight), None if bias is None else _fp32(bias), _FORMATS[weight.dtype]
