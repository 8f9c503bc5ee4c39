"""RMSNorm, alone and with the residual add."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from litmodel.config import Config
from litmodel.kernels.models import LLAMA_1B, LLAMA_8B, QWEN_06B, SMOL_17B
from litmodel.kernels.ragged import batch_of
from litmodel.model import Norm, add_and_norm, rms_norm
from litmodel.ops import Case, Draw, Work
from litmodel.ops.cases import Pass


def _norm(
    draw: Draw,
    label: str,
    shape: tuple[int, ...],
    add: bool = False,
    plus_one: bool = False,
    train: bool = True,
    frozen: bool = False,
    fp32_weight: bool = False,
    kind: Any = "rms",
) -> Case:
    x, weight = draw.normal(*shape), draw.normal(shape[-1])
    weight = weight.float() / 3 if fp32_weight else weight  # as in training; a third has all 24 bits
    eps = 0.1 + len(x) % 3 / 10  # large enough to be missed
    work: dict[Pass, Work] = {"fwd": Work(bytes=(2 + 2 * add) * x.nbytes + weight.nbytes)}
    if train:
        work["bwd"] = Work(bytes=(3 + add) * x.nbytes + weight.nbytes)
    if not add:
        return Case(label, (x, weight, eps, plus_one), work, frozen=(weight,) if frozen else ())
    norm = Norm(Config(norm=kind, norm_eps=eps, norm_plus_one=plus_one), shape[-1])
    norm.weight = nn.Parameter(weight, requires_grad=not frozen)
    if norm.bias is not None:
        norm.bias = nn.Parameter(draw.normal(shape[-1]))
    return Case(label, (x, draw.normal(*shape), norm, batch_of(draw.device, [1])), work)


@rms_norm.cases
def norm(draw: Draw) -> Iterator[Case]:
    return draw.cases(
        _norm,
        check={
            "19 x 40": {"shape": (19, 40)},
            "7 heads of 24, 1 + w": {"shape": (5, 7, 24), "plus_one": True, "sliced": True},
            "19 x 40, frozen": {"shape": (19, 40), "frozen": True, "sliced": True},
            "1 x 40, 1 + w": {"shape": (1, 40), "plus_one": True},
            "no tokens": {"shape": (0, 40)},
        },
        gpu={"0.6B heads, 8k": {"shape": (8192, QWEN_06B.n_head, QWEN_06B.head_size)}},
        largest={"0.6B heads, 2M": {"shape": (2**21, QWEN_06B.n_head, QWEN_06B.head_size)}},
        cpu={"1.7B, 512 tokens": {"shape": (512, SMOL_17B.n_embd)}},
    )


@add_and_norm.cases
def add_norm(draw: Draw) -> Iterator[Case]:
    return draw.cases(
        partial(_norm, add=True),
        check={
            "19 x 40, fp32 w": {"shape": (19, 40), "fp32_weight": True, "sliced": True},
            "6 x 1100, 1 + w": {"shape": (6, 1100), "plus_one": True, "sliced": True},
            "1 x 40, 1 + w": {"shape": (1, 40), "plus_one": True},
            "LayerNorm, which has no kernel": {"shape": (2, 40), "kind": "layer"},
            "another LayerNorm": {"shape": (3, 40), "kind": "layer"},
            "no tokens": {"shape": (0, 40)},
        },
        gpu={
            "8B, 1 token": {"shape": (1, LLAMA_8B.n_embd), "train": False},
            "8B, 8k tokens": {"shape": (8192, LLAMA_8B.n_embd)},
            "1B, 8k tokens": {"shape": (8192, LLAMA_1B.n_embd)},
        },
        largest={"8B, 1M tokens": {"shape": (2**20, LLAMA_8B.n_embd)}},
        cpu={
            "1.7B, 1 token": {"shape": (1, SMOL_17B.n_embd)},
            "1.7B, 512 tokens": {"shape": (512, SMOL_17B.n_embd)},
        },
    )
