"""A gated short convolution (LFM2), in place of attention. A token sees only the few tokens before it.

    y = proj(q * conv(k * v))

Its state is those few tokens' inputs, so it does not grow. delta_net.py uses the convolution too.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.model import GPT, Batch, KVCache
from litmodel.ops import op
from litmodel.ops.replay import replayed_as_python
from litmodel.spans import Span


class ShortConv(nn.Module):
    def __init__(self, gpt: GPT, layer: int) -> None:
        super().__init__()
        self.layer = layer
        width, bias = gpt.config.n_embd, gpt.config.conv_bias
        # The paper calls these B, C and x. They do what a key, a query and a value do, channel by channel.
        self.kqv = gpt.make_linear(width, {"key": width, "query": width, "value": width}, bias)
        self.conv = CausalConv(width, gpt.config.conv_size, bias)
        self.proj = gpt.make_linear(width, {"projection": width}, bias)

    @staticmethod
    def extend_cache(cache: KVCache, config: Config, layer: int, like: Tensor, n_states: int) -> None:
        add_states(cache, like, like.new_empty(n_states, config.conv_size - 1, config.n_embd))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        (past,) = states_of(self.layer, batch) or (None,)
        k, q, v = self.kqv(x, batch).chunk(3, dim=-1)
        return self.proj(q * self.conv(k * v, past, batch), batch)


class CausalConv(nn.Module):
    """Each channel becomes a weighted sum of its own values in the last `size` tokens."""

    def __init__(self, channels: int, size: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, size).uniform_(-1, 1) * size**-0.5)
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None

    def forward(self, x: Tensor, past: Tensor | None, batch: Batch) -> Tensor:
        return causal_conv(x, self.weight, self.bias, past, batch)


@op
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, batch: Batch) -> Tensor:
    """x is (N, channels). `past`, if there is a cache, is (rows, size - 1, channels), and is brought up to date."""
    channels, _, size = weight.shape
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    outputs = []
    for sequence in batch.spans:
        before = read_state(past, sequence, batch, empty=x.new_zeros(size - 1, channels))
        inputs = torch.cat([before, x[sequence.tokens]])
        # This is `conv1d`, which would need a slow transpose. As a channels-last image of height 1, it needs none.
        image = inputs[None, None].movedim(-1, 1)
        outputs.append(F.conv2d(image, weight[:, :, None], bias, groups=channels)[0, :, 0].T)
        write_state(past, sequence, batch, inputs[len(inputs) - (size - 1) :])
    return torch.cat(outputs)


# What every recurrent layer does with its state. A cache has one row of it for each sequence.


def add_states(cache: KVCache, like: Tensor, *states: Tensor) -> None:
    """One more layer, which has these states and no keys or values."""
    cache.states[len(cache.k)] = states
    cache.k.append(like)
    cache.v.append(like)


def states_of(layer: int, batch: Batch) -> tuple[Tensor, ...]:
    """A layer's states, or nothing if the batch has no cache."""
    if torch.compiler.is_compiling():
        raise LitModelError("torch.compile cannot follow a recurrent layer, which must see where each sequence starts.")
    if batch.kv_cache is None:
        return ()
    layer += batch.moved_by
    if layer not in batch.kv_cache.states:
        raise LitModelError(f"Layer {layer} is recurrent, and the cache has no state for it. Use `make_kv_cache`'s.")
    states = batch.kv_cache.states[layer]
    _check_rows(batch.cu_seqlens, batch.state_rows, states[0].size(0))
    return states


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


def read_state(states: Tensor | None, sequence: Span, batch: Batch, empty: Tensor) -> Tensor:
    """A sequence that starts at position 0 has no past, whatever its row holds."""
    if states is None or sequence.positions[0] == 0:
        return empty
    row = sequence.sequence if batch.state_rows is None else int(batch.state_rows[sequence.sequence])
    return states[row].to(empty.dtype, copy=True)


def write_state(states: Tensor | None, sequence: Span, batch: Batch, state: Tensor) -> None:
    if states is not None:
        row = sequence.sequence if batch.state_rows is None else int(batch.state_rows[sequence.sequence])
        states[row] = state
