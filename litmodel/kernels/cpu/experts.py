"""The Python side of experts.c. kernels/experts.py has checked the shapes, and the stacks are contiguous."""

import torch
from torch import Tensor

from litmodel.kernels.cpu.build import call
from litmodel.kernels.cpu.launchers import _ACTIVATIONS, _FORMATS, _fp32, _int64, describe_matrix
from litmodel.kernels.experts import Activation, StackedLinear

_KINDS = _ACTIVATIONS | {"clamped": -1}
_MOST_ROWS = 256  # of one expert's tokens at a time, so that they stay in the cache


def mix_experts(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: StackedLinear,
    down: StackedLinear,
    activation: Activation,
    tile_height: int,
) -> Tensor | None:
    """The arguments are those of the Triton kernel in grouped_matmul.py. `tile_height` is of no use here."""
    dtypes = [x.dtype] + [linear.weight.dtype for linear in (gate_up, down) if linear.layout is None]
    if not set(dtypes) <= set(_FORMATS) or activation.name not in _KINDS:
        return None
    n_expert, n_embd, size = down.shape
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
    """The fields of `StackedLinear` in experts.c, all but its sizes."""
    weight, bias, scales, layout, input_order = linear
    strides = [0 if stack is None else stack.nbytes // len(stack) for stack in (weight, scales)]
    bias = None if bias is None else _fp32(bias)
    input_order = None if input_order is None else _int64(input_order)
    return weight, scales, *strides, bias, input_order, *describe_matrix(weight, layout)
