"""RMSNorm, alone and with the residual add."""

from functools import partial

from torch import Tensor

from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import batch_with, norm_with
from litmodel.model import add_and_norm
from litmodel.workbench.case import Case, Cases, Draw, Pass, Problem, Work
from litmodel.workbench.cases._models import LLAMA_1B, LLAMA_8B, QWEN_06B, SMOL_17B


def _norm(
    draw: Draw,
    shape: tuple[int, ...],
    add: bool = True,
    plus_one: bool = False,
    train: bool = True,
    frozen: bool = False,
    fp32_weight: bool = False,
) -> Problem:
    weight, rows = draw.normal(shape[-1]), [draw.normal(*shape) for _ in range(1 + add)]
    weight = weight.float() / 3 if fp32_weight else weight  # as in training; a third has all 24 bits

    def run(kernels: Kernels, x: Tensor, *rest: Tensor) -> Tensor | tuple[Tensor, ...]:
        norm = norm_with(weight if frozen else rest[-1], 0.1, plus_one)  # an eps large enough to be missed
        batch = batch_with(kernels)
        return add_and_norm(x, rest[0], norm, batch) if add else norm(x, batch)

    work: dict[Pass, Work] = {"fwd": Work(bytes=(2 + 2 * add) * rows[0].nbytes + weight.nbytes)}
    if train:
        work["bwd"] = Work(bytes=(3 + add) * rows[0].nbytes + weight.nbytes)
    inputs, reference = rows if frozen else [*rows, weight], partial(run, Kernels())
    return Problem(inputs, partial(run, draw.kernels), reference, work, {"eager": reference})


CASES = Cases(
    edge=[
        Case("19 x 40", _norm, shape=(19, 40), add=False),
        Case("19 x 40, add, fp32 w", _norm, shape=(19, 40), fp32_weight=True, sliced=True),
        Case("7 heads of 24, 1 + w", _norm, shape=(5, 7, 24), add=False, plus_one=True, sliced=True),
        Case("6 x 1100, add, 1 + w", _norm, shape=(6, 1100), plus_one=True, sliced=True),
        Case("19 x 40, frozen", _norm, shape=(19, 40), add=False, frozen=True, sliced=True),
        Case("no tokens", _norm, shape=(0, 40)),
    ],
    real=[
        Case("8B, 1 token", _norm, shape=(1, LLAMA_8B.n_embd), train=False),
        Case("8B, 8k tokens", _norm, shape=(8192, LLAMA_8B.n_embd)),
        Case("1B, 8k tokens", _norm, shape=(8192, LLAMA_1B.n_embd)),
        Case("0.6B heads, 8k", _norm, shape=(8192, QWEN_06B.n_head, QWEN_06B.head_size), add=False),
    ],
    laptop=[
        Case("1.7B, 1 token", _norm, shape=(1, SMOL_17B.n_embd)),
        Case("1.7B, 512 tokens", _norm, shape=(512, SMOL_17B.n_embd)),
    ],
)
