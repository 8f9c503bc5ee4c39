"""The short convolution, with its backward pass or on top of a cache."""

from functools import partial

from torch import Tensor

from litmodel.kernels.dispatch import Kernels
from litmodel.layers.short_conv import causal_conv
from litmodel.model import Batch
from litmodel.workbench.case import Case, Cases, Draw, Pass, Problem, Work
from litmodel.workbench.cases._recurrent import filled_states, ragged_batch


def _conv(
    draw: Draw, new: list[int], channels: int, size: int = 4, bias: bool = False, cached: list[int] | None = None
) -> Problem:
    x = draw.normal(sum(new), channels)
    parameters = [draw.normal(channels, 1, size)] + [draw.normal(channels)] * bias
    states = [filled_states(draw, cached, size - 1, channels, dtype=draw.dtype)] if cached else []

    def run(batch: Batch, x: Tensor, weight: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        own_bias, past = rest[0] if bias else None, rest[-1] if cached else None
        y = causal_conv(x, weight, own_bias, past, batch)
        return (y,) if past is None else (y, past)

    past_bytes = len(cached or []) * (size - 1) * channels * x.element_size()
    work: dict[Pass, Work] = {"fwd": Work(bytes=2 * (x.nbytes + past_bytes) + parameters[0].nbytes)}
    if not cached:
        work["bwd"] = Work(bytes=3 * x.nbytes)
    kernel, reference = (partial(run, ragged_batch(draw, each, new, cached)) for each in (draw.kernels, Kernels()))
    return Problem((x, *parameters, *states), kernel, reference, work, {"eager": reference})


CASES = Cases(
    edge=[
        Case("ragged, bias", _conv, new=[1, 0, 70, 2], channels=19, bias=True, sliced=True),
        Case("3 taps, 300 wide", _conv, new=[5], channels=300, size=3),
        Case("on a cache", _conv, new=[1, 0, 70, 2, 2], cached=[9, 4, 1, 0, 7], channels=19, sliced=True),
        Case("decode, bias", _conv, new=[1, 1, 1], cached=[9, 0, 1], channels=300, size=3, bias=True),
        Case("1 tap", _conv, new=[3, 1], cached=[2, 0], channels=5, size=1),
    ],
    real=[
        Case("Qwen3.5-27B, 1 token", _conv, new=[1], cached=[100], channels=10240),
        Case("27B, 2k cached", _conv, new=[2048], cached=[100], channels=10240),
        Case("LFM2-350M, 8 x 1k", _conv, new=[1024] * 8, channels=1024, size=3),
    ],
    laptop=[
        Case("6k wide, 1 token", _conv, new=[1], cached=[100], channels=6144),
        Case("6k wide, 128 tokens", _conv, new=[128], cached=[100], channels=6144),
    ],
)
