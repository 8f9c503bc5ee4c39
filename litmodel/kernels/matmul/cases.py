"""Linear layers on a CPU, from weights in fp32, bf16 or fp16."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.kernels.matmul import native
from litmodel.kernels.models import SMOL_17B, SMOL_135M
from litmodel.model import linear
from litmodel.ops import Case, Draw, Work
from litmodel.ops.backends import scope_with
from litmodel.ops.cases import Pass

_STORED = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def as_if_rounded(x: Tensor) -> Tensor:
    """Inputs that no rounding of matmul.c changes, so that a case which rounds them needs no wider tolerance."""
    x.mul_(40).round_().clamp_(-127, 127)[:, ::64] = 127
    return x.div_(64)


def rounding(kernel: Callable) -> Callable:
    """A `launcher`: the kernel, as a model with `round_inputs` would call it."""

    def launch(*arguments: Any) -> Any:
        with scope_with(may_round=True):
            return kernel(*arguments)

    return launch


def _linear(
    draw: Draw, label: str, stored: str, shape: tuple[int, int, int], bias: bool = False, rounds: bool = False
) -> Case:
    rows, out_features, in_features = shape
    x, weight = draw.normal(rows, in_features), draw.normal(out_features, in_features).to(_STORED[stored]).contiguous()
    widened = cache(weight.to)
    arguments = as_if_rounded(x) if rounds else x, weight, draw.normal(out_features) if bias else None

    work = Work(flops=2 * rows * weight.numel()) if rows >= 16 else Work(bytes=weight.nbytes)
    baselines = {"F.linear": lambda x, weight, bias: F.linear(x, widened(x.dtype), bias)}
    launcher = rounding(native.with_c) if rounds else None
    passes: dict[Pass, Work] = {"fwd": work, "bwd": work} if rows > 2 or draw.purpose == "check" else {"fwd": work}
    return Case(label, arguments, passes, frozen=(weight,), baselines=baselines, launcher=launcher)


_EDGE_SHAPES = [(0, 9, 40), (1, 261, 100), (1, 3, 7), (3, 5, 1131), (4, 1, 16), (11, 101, 261)]
_EDGE_SHAPES += [(2, 7, 33), (5, 7, 99), (7, 4, 70), (17, 101, 261), (301, 33, 72), (515, 13, 20)]
_LAPTOP = {
    "135M head, 1 row": (1, SMOL_135M.vocab_size, SMOL_135M.n_embd),
    "135M up, 32 rows": (32, 2 * SMOL_135M.intermediate_size, SMOL_135M.n_embd),
    "1.7B down, 1 row": (1, SMOL_17B.n_embd, SMOL_17B.intermediate_size),
    "1.7B down, 32": (32, SMOL_17B.n_embd, SMOL_17B.intermediate_size),
    "1.7B down, 512": (512, SMOL_17B.n_embd, SMOL_17B.intermediate_size),
}


@linear.cases
def matmul(draw: Draw) -> Iterator[Case]:
    is_native = draw.backend == "native"
    kinds = [(name, False) for name in _STORED] + [("bf16", True)] * is_native
    return draw.cases(
        _linear,
        check={
            f"{name} {' x '.join(map(str, shape))}{', rounded' * rounds}": {
                "stored": name,
                "shape": shape,
                "bias": i % 2 == 0,
                "sliced": i > 2,
                "rounds": rounds,
            }
            for name, rounds in kinds
            for i, shape in enumerate(_EDGE_SHAPES)
        },
        cpu={
            f"bf16 {label}": {"stored": "bf16", "shape": shape, "rounds": is_native} for label, shape in _LAPTOP.items()
        },
    )
