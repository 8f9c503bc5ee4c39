"""RMSNorm, alone and with the residual add."""

from functools import partial

from torch import Tensor

from litmodel.config import Config
from litmodel.model import Norm, add_and_norm
from litmodel.workbench.case import Case, Cases, Draw, Pass, Problem, Work, batch_with
from litmodel.workbench.cases._models import LLAMA_1B, LLAMA_8B, QWEN_06B


def _norm(
    draw: Draw,
    shape: tuple[int, ...],
    add: bool = True,
    plus_one: bool = False,
    train: bool = True,
    frozen: bool = False,
    fp32_weight: bool = False,
) -> Problem:
    norm = Norm(Config(norm_plus_one=plus_one, norm_eps=0.1), shape[-1])  # an eps large enough to be missed
    del norm.weight
    weight, rows = draw.normal(shape[-1]), [draw.normal(*shape) for _ in range(1 + add)]
    weight = weight.float() / 3 if fp32_weight else weight  # as in training; a third has all 24 bits

    def run(triton: bool, x: Tensor, *rest: Tensor) -> Tensor | tuple[Tensor, ...]:
        vars(norm)["weight"], batch = weight if frozen else rest[-1], batch_with(triton=triton)
        return add_and_norm(x, rest[0], norm, batch) if add else norm(x, batch)

    work: dict[Pass, Work] = {"fwd": Work(bytes=(2 + 2 * add) * rows[0].nbytes + weight.nbytes)}
    if train:
        work["bwd"] = Work(bytes=(3 + add) * rows[0].nbytes + weight.nbytes)
    inputs, reference = rows if frozen else [*rows, weight], partial(run, False)
    return Problem(inputs, partial(run, True), reference, work, {"eager": reference})


CASES = Cases(
    awkward=[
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
)
