"""The gated activation."""

from functools import partial

from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import batch_with
from litmodel.model import ACTIVATIONS, gated_activation
from litmodel.workbench.case import Case, Cases, Draw, Pass, Problem, Work
from litmodel.workbench.cases._models import LLAMA_1B, LLAMA_8B, QWEN_06B, SMOL_17B


def _gate(draw: Draw, n: int, size: int, name: str = "silu", train: bool = True) -> Problem:
    gate_up = draw.normal(n, 2 * size).mul_(3)  # out into both tails
    kernel = partial(gated_activation, activation=name, batch=batch_with(draw.kernels))
    reference = partial(gated_activation, activation=name, batch=batch_with(Kernels()))
    half = gate_up.nbytes // 2
    work: dict[Pass, Work] = {"fwd": Work(bytes=3 * half)}
    if train:
        work["bwd"] = Work(bytes=5 * half)
    return Problem((gate_up,), kernel, reference, work, {"eager": reference})


CASES = Cases(
    edge=[
        *(Case(f"{name}, 19 x 52", _gate, n=19, size=52, name=name, sliced=True) for name in ACTIVATIONS),
        Case("silu, 2 x 1100", _gate, n=2, size=1100),
        Case("no tokens", _gate, n=0, size=52),
    ],
    real=[
        Case("8B, 1 token", _gate, n=1, size=LLAMA_8B.intermediate_size, train=False),
        Case("8B, 8k tokens", _gate, n=8192, size=LLAMA_8B.intermediate_size),
        Case("1B, 8k tokens", _gate, n=8192, size=LLAMA_1B.intermediate_size),
        Case("0.6B, 256 tokens", _gate, n=256, size=QWEN_06B.intermediate_size, train=False),
    ],
    laptop=[
        Case("1.7B, 1 token", _gate, n=1, size=SMOL_17B.intermediate_size),
        Case("1.7B, 512 tokens", _gate, n=512, size=SMOL_17B.intermediate_size),
    ],
)
