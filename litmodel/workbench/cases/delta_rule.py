"""The gated delta rule: a decode step, chunks on top of a cache, and training."""

from functools import partial

import torch
from torch import Tensor

from litmodel.kernels.dispatch import Kernels, Unchecked
from litmodel.layers.delta_net import delta_rule
from litmodel.model import Batch
from litmodel.workbench.case import Case, Cases, Draw, Function, Pass, Problem, Tolerance, Work
from litmodel.workbench.cases._recurrent import filled_states, ragged_batch

Heads = tuple[int, int, int, int]  # key heads, heads, key size and value size

_QWEN_27B = 16, 48, 128, 128

# As in attention, some rows are far larger than the rest, so it is the largest values that set the scale.
_TOLERANCE = Tolerance(scale=lambda exact: exact.nan_to_num().abs().max() / 2)


def _delta(
    draw: Draw,
    new: list[int],
    heads: Heads = (1, 1, 16, 16),
    cached: list[int] | None = None,
    strong_decay: bool = False,
    one_key: bool = False,
) -> Problem:
    N, (key_heads, n_heads, key_size, value_size) = sum(new), heads
    q, k = draw.normal(N, 2 * key_heads, key_size).chunk(2, dim=1)
    v = draw.normal(N, n_heads, value_size)
    decay, beta = -torch.rand(N, n_heads, device=draw.device) / 16, torch.rand(N, n_heads, device=draw.device)
    if strong_decay:  # the inverse of such a fade overflows, and a running sum loses the small decays that follow
        decay[3::20], decay[30] = -3000, -torch.inf
    if one_key:  # each token all but undoes the last one's write, and a power series for the solve would blow up
        k[:], decay, beta = k[0].clone(), decay / 100, 1 - beta / 10
    states = [filled_states(draw, cached, n_heads, key_size, value_size, dtype=torch.float32)] if cached else []

    def run(batch: Batch, *inputs: Tensor) -> tuple[Tensor, ...]:
        (q, k, v, decay, beta), memory = inputs[:5], inputs[5] if cached else None
        y = delta_rule(q, k, v, decay, beta, memory, batch)
        return (y,) if memory is None else (y, memory.float())

    tokens = q.nbytes + k.nbytes + v.nbytes + decay.nbytes + beta.nbytes
    memory_bytes = 4 * len(cached or []) * n_heads * key_size * value_size
    work: dict[Pass, Work] = {"fwd": Work(bytes=tokens + v.nbytes + 2 * memory_bytes)}
    if not cached:
        work["bwd"] = Work(bytes=2 * tokens + v.nbytes)
    kernel, reference, chunks = (
        partial(run, ragged_batch(draw, kernels, new, cached))
        for kernels in (draw.kernels, Kernels(), Unchecked("fallback"))
    )
    baselines: dict[str, Function] = {"chunks": chunks}
    if max(new) == 1:  # for more, the source's loop would take minutes
        baselines["eager"] = reference
    return Problem((q, k, v, decay, beta, *states), kernel, reference, work, baselines, _TOLERANCE)


CASES = Cases(
    edge=[
        Case("one key", _delta, new=[70], cached=[9], one_key=True),
        Case("4 heads, 24 x 40", _delta, new=[5], heads=(2, 4, 24, 40), sliced=True),
        Case("ragged", _delta, new=[1, 0, 131]),
        Case("strong decay", _delta, new=[70], strong_decay=True),
        Case("on a cache", _delta, new=[1, 0, 70, 2], cached=[9, 4, 1, 0], heads=(1, 2, 24, 20), sliced=True),
        Case("decode", _delta, new=[1, 1], cached=[9, 0], heads=(2, 4, 24, 150), sliced=True),
    ],
    real=[
        Case("Qwen3.5-27B, 1 token", _delta, new=[1], cached=[100], heads=_QWEN_27B),
        Case("27B, 64 x 1 token", _delta, new=[1] * 64, cached=[100] * 64, heads=_QWEN_27B),
        Case("27B, 2k cached", _delta, new=[2048], cached=[100], heads=_QWEN_27B),
        Case("27B, 2 x 4k", _delta, new=[4096] * 2, heads=_QWEN_27B),
    ],
    laptop=[
        Case("16 heads, 1 token", _delta, new=[1], cached=[100], heads=(16, 16, 128, 128)),
        Case("16 heads, 128 tokens", _delta, new=[128], cached=[100], heads=(16, 16, 128, 128)),
    ],
)
