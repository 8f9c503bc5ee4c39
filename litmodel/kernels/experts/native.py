"""The Python side of experts.c. The stacks are contiguous."""

import torch
from torch import Tensor, nn

from litmodel.kernels.activation import KINDS
from litmodel.kernels.build import FORMATS, call, fp32, int64
from litmodel.kernels.experts import StackedLinear, operands, shrink, takes
from litmodel.kernels.matmul.native import describe_matrix, may_round
from litmodel.layers.experts import run_experts
from litmodel.model import Batch
from litmodel.ops.arguments import needs_grad

_KINDS = KINDS | {"clamped": -1}
_MOST_ROWS = 256  # of one expert's tokens at a time, so that they stay in the cache


def _takes(experts: nn.ModuleList, x: Tensor, weights: Tensor, chosen: Tensor, batch: Batch) -> bool:
    """In training the weights are left where they are, as this kernel has no backward pass."""
    return not needs_grad(x, weights) and takes(experts, x, weights, chosen, batch)


@run_experts.kernel("native", when=_takes, shrink=shrink, training=False)
def with_c(experts: nn.ModuleList, x: Tensor, weights: Tensor, chosen: Tensor, batch: Batch) -> Tensor | None:
    gate_up, down, activation = operands(experts)
    dtypes = [x.dtype] + [linear.weight.dtype for linear in (gate_up, down) if linear.layout is None]
    if not set(dtypes) <= set(FORMATS):
        return None
    n_expert, n_embd, size = down.shape
    inputs, y = fp32(x), x.new_empty(x.shape, dtype=torch.float32)
    most_rows = min(max(len(x), 1), _MOST_ROWS)

    order, ends = chosen.new_empty(chosen.numel()), chosen.new_empty(n_expert + 1)
    rows, before_act, hidden = (y.new_empty(most_rows, width) for width in (n_embd, 2 * size, size))
    rounds = all(may_round(each.weight, each.layout) for each in (gate_up, down))

    tensors = inputs, fp32(weights), int64(chosen), y, *_arguments(gate_up), *_arguments(down)
    between = _KINDS[activation.name], activation.gated, activation.limit, activation.alpha
    room = order, ends, rows, before_act, hidden, most_rows, rounds
    call("mix_experts", *tensors, *between, *room, *chosen.shape, n_expert, n_embd, size)
    return y.to(x.dtype)


def _arguments(linear: StackedLinear) -> tuple:
    """The fields of `StackedLinear` in experts.c, all but its sizes."""
    weight, bias, scales, layout, input_order = linear
    strides = [0 if stack is None else stack.nbytes // len(stack) for stack in (weight, scales)]
    bias = None if bias is None else fp32(bias)
    input_order = None if input_order is None else int64(input_order)
    return weight, scales, *strides, bias, input_order, *describe_matrix(weight, layout)
