"""The check on first use of the short convolution and of the delta rule."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from litmodel import model
from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import Probe, Random, batch_with
from litmodel.layers import delta_net, short_conv

# The kernels are the same for any number of heads, and for a gradient the source keeps each head's S at every token.
_KEY_HEADS = 2
_CPU_CHANNELS = 300  # in fp64, PyTorch convolves them one by one
_ROWS = [2, 0, 1]


def causal_conv(
    random: Random, channels: int, size: int, stored: torch.dtype, bias: bool, cached: bool, decoding: bool
) -> Probe:
    where = _where(random, cached, decoding)
    channels = min(channels, _CPU_CHANNELS) if random.device.type == "cpu" else channels
    x = random.normal(len(where["input_pos"]), channels)
    parameters = [random.normal(channels, 1, size, dtype=stored)] + [random.normal(channels, dtype=stored)] * bias
    before = random.normal(len(_ROWS), size - 1, channels)

    def run(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        past = before.to(x.dtype, copy=True) if cached else None
        y = short_conv.causal_conv(x, weight, bias, past, batch_with(kernels, **where))
        return y if past is None else torch.cat([y, past.flatten(0, 1)])  # alone, it might have no elements

    return [x, *parameters], run


def delta_rule(
    random: Random, key_heads: int, heads: int, key_size: int, value_size: int, cached: bool, decoding: bool
) -> Probe:
    where = _where(random, cached, decoding)
    N, kept = len(where["input_pos"]), min(key_heads, _KEY_HEADS)
    heads = heads // key_heads * kept
    qkv = [random.normal(N, kept, key_size), random.normal(N, kept, key_size), random.normal(N, heads, value_size)]
    decay, beta = random.normal(2, N, heads, dtype=torch.float32).sigmoid()
    before = random.normal(len(_ROWS), heads, key_size, value_size, dtype=torch.float32)

    def run(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Any:
        memory = before.to(torch.promote_types(v.dtype, torch.float32), copy=True) if cached else None
        y = delta_net.delta_rule(q, k, v, decay, beta, memory, batch_with(kernels, **where))
        return y if memory is None else (y, memory)

    return [*qkv, -decay / 16, beta.clone()], run  # it fades slowly, so that one chunk matters to the next


def _where(random: Random, cached: bool, decoding: bool) -> dict[str, Any]:
    """The fields of a batch of three sequences. If there is a cache, the first two have earlier tokens too."""
    new = [1, 1, 1] if decoding else [2, 69, 1]
    starts = [5, 9, 0] if cached else [0, 0, 0]
    return {
        "input_pos": random.ints([start + t for start, n in zip(starts, new, strict=True) for t in range(n)]),
        "input_pos_maxp1": random.ints([start + n for start, n in zip(starts, new, strict=True)]),
        "cu_seqlens": random.ints([0, *accumulate(new)]),
        "kv_cache": model.KVCache([], []) if cached else None,
        "state_rows": random.ints(_ROWS) if cached else None,
        "decoding": decoding,
    }
