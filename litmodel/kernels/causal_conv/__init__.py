"""The short convolution of a recurrent layer, on a ragged batch. The delta rule shares its handling of states."""

import torch
from torch import Tensor

from litmodel.kernels import ragged
from litmodel.model import Batch
from litmodel.ops.arguments import needs_grad


def takes(x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, batch: Batch) -> bool:
    channels, size = x.size(-1), weight.size(-1)
    if x.ndim != 2 or weight.shape != (channels, 1, size) or (bias is not None and bias.shape != (channels,)):
        return False
    return takes_states((x, weight, bias), past, (size - 1, channels), x.dtype, batch)


def takes_states(inputs: tuple, states: Tensor | None, row: tuple[int, ...], dtype: torch.dtype, batch: Batch) -> bool:
    """Whether the inputs are the batch's tokens, and any states are laid out as `make_kv_cache` lays them out."""
    if inputs[0].size(0) != batch.input_pos.size(0):
        return False
    if states is None:
        return True
    if needs_grad(inputs, states):  # only the reference has a gradient through a cache
        return False
    has_rows = batch.state_rows is not None or states.size(0) >= batch.input_pos_maxp1.size(0)
    return has_rows and states.shape[1:] == row and states.dtype == dtype and states.is_contiguous()


def shrink(x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, batch: Batch) -> tuple:
    tokens, past, batch = cut_with_states(past, batch)
    return x[tokens], weight, bias, past, batch


def cut_with_states(states: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor | None, Batch]:
    """A few tokens, the states of their sequences, and their batch."""
    tokens, sequences, small = ragged.cut(batch)
    if states is not None:
        states = states[sequences if batch.state_rows is None else batch.state_rows[sequences]]
    return tokens, states, small
