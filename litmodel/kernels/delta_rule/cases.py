"""The gated delta rule: a decode step, chunks on top of a cache, and training."""

from collections.abc import Callable, Iterator

import torch

from litmodel.kernels.causal_conv.cases import filled_states, recurrent_batch
from litmodel.kernels.delta_rule.fallback import in_chunks
from litmodel.layers import delta_net
from litmodel.ops import Case, Draw, Tolerance, Work
from litmodel.ops.cases import Pass

Heads = tuple[int, int, int, int]  # key heads, heads, key size and value size

_QWEN_27B = 16, 48, 128, 128

# As in attention, some rows are far larger than the rest, so it is the largest values that set the scale.
_TOLERANCE = Tolerance(scale=lambda exact: exact.abs().max() / 2)


def _delta(
    draw: Draw,
    label: str,
    new: list[int],
    heads: Heads = (1, 1, 16, 16),
    cached: list[int] | None = None,
    strong_decay: bool = False,
    one_key: bool = False,
) -> Case:
    N, (key_heads, n_heads, key_size, value_size) = sum(new), heads
    q, k = draw.normal(N, 2 * key_heads, key_size).chunk(2, dim=1)
    v = draw.normal(N, n_heads, value_size)
    decay, beta = -torch.rand(N, n_heads, device=draw.device) / 16, torch.rand(N, n_heads, device=draw.device)
    if strong_decay:  # the inverse of such a fade overflows, and a running sum loses the small decays that follow
        decay[3::20], decay[30] = -3000, -torch.inf
    if one_key:  # each token all but undoes the last one's write, and a power series for the solve would blow up
        k[:], decay, beta = k[0].clone(), decay / 100, 1 - beta / 10
    memory = filled_states(draw, cached, n_heads, key_size, value_size, dtype=torch.float32) if cached else None

    tokens = q.nbytes + k.nbytes + v.nbytes + decay.nbytes + beta.nbytes
    memory_bytes = 4 * len(cached or []) * n_heads * key_size * value_size
    work: dict[Pass, Work] = {"fwd": Work(bytes=tokens + v.nbytes + 2 * memory_bytes)}
    if not cached:
        work["bwd"] = Work(bytes=2 * tokens + v.nbytes)
    baselines: dict[str, Callable] = {"chunks": in_chunks}
    if max(new) == 1:  # for more, the reference's loop would take minutes
        baselines["reference"] = delta_net.delta_rule.plain
    arguments = q, k, v, decay, beta, memory, recurrent_batch(draw, new, cached)
    return Case(label, arguments, work, tolerance=_TOLERANCE, baselines=baselines)


@delta_net.delta_rule.cases
def delta_rule(draw: Draw) -> Iterator[Case]:
    return draw.cases(
        _delta,
        check={
            "one key": {"new": [70], "cached": [9], "one_key": True},
            "4 heads, 24 x 40": {"new": [5], "heads": (2, 4, 24, 40), "sliced": True},
            "ragged": {"new": [1, 0, 131]},
            "strong decay": {"new": [70], "strong_decay": True},
            "on a cache": {"new": [1, 0, 70, 2], "cached": [9, 4, 1, 0], "heads": (1, 2, 24, 20), "sliced": True},
            "decode": {"new": [1, 1], "cached": [9, 0], "heads": (2, 4, 24, 150), "sliced": True},
        },
        gpu={
            "Qwen3.5-27B, 1 token": {"new": [1], "cached": [100], "heads": _QWEN_27B},
            "27B, 64 x 1 token": {"new": [1] * 64, "cached": [100] * 64, "heads": _QWEN_27B},
            "27B, 2k cached": {"new": [2048], "cached": [100], "heads": _QWEN_27B},
            "27B, 2 x 4k": {"new": [4096] * 2, "heads": _QWEN_27B},
        },
        largest={
            "27B, 4k x 1 token": {"new": [1] * 4096, "cached": [100] * 4096, "heads": _QWEN_27B},
            "27B, 4k x 2 cached": {"new": [2] * 4096, "cached": [100] * 4096, "heads": _QWEN_27B},
            "64 wide heads, 512k": {"new": [2**19], "heads": (64, 64, 128, 128)},
        },
        cpu={
            "16 heads, 1 token": {"new": [1], "cached": [100], "heads": (16, 16, 128, 128)},
            "16 heads, 128 tokens": {"new": [128], "cached": [100], "heads": (16, 16, 128, 128)},
        },
    )
