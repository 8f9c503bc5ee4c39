"""A layer's experts, once the router has chosen."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from litmodel import lora
from litmodel.config import Config
from litmodel.kernels.models import random_matrix
from litmodel.kernels.ragged import batch_of
from litmodel.layers.experts import ClampedMLP, run_experts
from litmodel.model import MLP, Linear
from litmodel.ops import Case, Draw, Work
from litmodel.ops.cases import Pass
from litmodel.quantize import ActOrder, Layout

_MATRIX_BOUND = 256  # from about this many tokens an expert, the arithmetic outweighs reading the weights
_GROUP_SIZES = {"int4": 32, "mxfp4": 32, "uint4": 128, "uint8": 32, "fp8": 128}  # int8 has a scale for each row


def _config(n_expert: int, per_token: int, n_embd: int, size: int, **others: Any) -> Config:
    return Config(n_expert=n_expert, n_expert_per_token=per_token, n_embd=n_embd, expert_size=size, n_head=1, **others)


QWEN_30B = _config(128, 8, 2048, 768)
GPT_OSS_20B = _config(32, 4, 2880, 2880, swiglu_limit=7.0, mlp_bias=True)
MIXTRAL = _config(8, 2, 4096, 14336)
GEMMA_26B = _config(128, 8, 2816, 704, activation="gelu_tanh")


def _merged_linear(config: lora.Config, in_features: int, parts: dict[str, int], bias: bool) -> Linear:
    linear: Any = Linear(in_features, parts, bias)
    lora.adapt_linear(linear, config)
    linear.merge()
    return linear


def _experts(draw: Draw, config: Config, stored: torch.dtype | str, act_order: bool) -> nn.ModuleList:
    """`stored` is a dtype, or one of the quantised formats."""
    make_linear = partial(_merged_linear, config) if isinstance(config, lora.Config) else Linear
    gpt: Any = SimpleNamespace(config=config, make_linear=make_linear)
    kind = MLP if config.swiglu_limit is None else ClampedMLP
    with torch.device("meta"):
        experts = nn.ModuleList(kind(gpt, config.expert_size) for _ in range(config.n_expert))
    for name in ("gate_up", "down"):
        linears: list[Any] = [expert.get_submodule(name) for expert in experts]
        out_features, in_features = linears[0].weight.shape
        if isinstance(stored, str):
            layout = Layout.of(stored, in_features, _GROUP_SIZES.get(stored, in_features))
            tall = random_matrix(layout, len(linears) * out_features, draw.device)
        for number, linear in enumerate(linears):
            if linear.bias is not None:
                linear.bias = nn.Parameter(draw.normal(out_features).clone())
            if isinstance(stored, torch.dtype):
                linear.weight = nn.Parameter((draw.normal(out_features, in_features) / in_features**0.5).to(stored))
                continue
            matrix = tall.select_rows(slice(number * out_features, (number + 1) * out_features))
            linear.quantized = ActOrder(matrix, draw.ints(torch.randperm(in_features))) if act_order else matrix
            del linear.weight
    return experts.requires_grad_(False).eval()


def _mixture(
    draw: Draw, label: str, config: Config, n: int, train: bool = False, stored: Any = None, act_order: bool = False
) -> Case:
    experts, per_token = _experts(draw, config, stored or draw.dtype, act_order), config.n_expert_per_token
    # As in a real model, some experts are far busier than others.
    popularity = torch.randn(config.n_expert) + torch.randn(n, config.n_expert)
    chosen = popularity.topk(per_token).indices
    n_busy, chosen = len(chosen.unique()), draw.ints(chosen)
    x, weights = draw.normal(n, config.n_embd), draw.normal(n, per_token).mul_(0.1).add_(0.5)

    n_weights = (2 + config.gated_mlp) * config.n_embd * config.expert_size
    n_bytes = sum(tensor.nbytes for tensor in experts[0].state_dict().values())
    if n * per_token >= _MATRIX_BOUND * config.n_expert:
        once = Work(flops=2 * n * per_token * n_weights)
    else:
        once = Work(bytes=n_busy * n_bytes + 2 * x.nbytes)
    work: dict[Pass, Work] = {"fwd": once, "bwd": once} if train else {"fwd": once}
    return Case(label, (experts, x, weights, chosen, batch_of(draw.device, [n])), work)


_SMALL = _config(3, 2, 40, 28)
_CLAMPED = replace(_SMALL, swiglu_limit=1.0, mlp_bias=True)
_MERGED = lora.Config(**vars(replace(_SMALL, activation="relu")))
_WIDE = _config(8, 2, 16384, 2**16)
_TWO = _config(2, 1, 70, 35)


@run_experts.cases
def experts(draw: Draw) -> Iterator[Case]:
    return draw.cases(
        _mixture,
        check={
            "1 token": {"config": _config(5, 3, 140, 36), "n": 1, "train": True},
            "3 tokens, 9 experts": {"config": _config(9, 1, 40, 28, activation="gelu_tanh"), "n": 3, "sliced": True},
            "clamped, 11 tokens": {"config": _CLAMPED, "n": 11, "train": True, "sliced": True},
            "ungated gelu": {"config": replace(_SMALL, gated_mlp=False, activation="gelu"), "n": 19, "train": True},
            "relu, merged LoRA, bf16": {"config": _MERGED, "n": 2, "stored": torch.bfloat16},
            "300 tokens": {"config": _config(2, 1, 24, 20), "n": 300},
            "int8": {"config": _TWO, "n": 3, "stored": "int8"},
            "int4": {"config": _TWO, "n": 9, "stored": "int4"},
            "uint8": {"config": _TWO, "n": 1, "stored": "uint8"},
            "fp8": {"config": replace(_TWO, n_embd=136), "n": 1, "stored": "fp8"},
            "mxfp4, clamped": {"config": replace(_TWO, swiglu_limit=1.0), "n": 30, "stored": "mxfp4"},
            "uint4, act-order": {"config": _TWO, "n": 2, "stored": "uint4", "act_order": True, "train": True},
            "no tokens": {"config": _SMALL, "n": 0},
        },
        gpu={
            "Qwen3 30B, 1 token": {"config": QWEN_30B, "n": 1},
            "gpt-oss mxfp4, 1 token": {"config": GPT_OSS_20B, "n": 1, "stored": "mxfp4"},
            "Gemma 4 int4, 64 tokens": {"config": GEMMA_26B, "n": 64, "stored": "int4"},
            "Mixtral, 4k tokens": {"config": MIXTRAL, "n": 4096, "train": True},
        },
        largest={
            "wide, 1 token": {"config": _WIDE, "n": 1},
            "wide uint4, 1 token": {"config": _WIDE, "n": 1, "stored": "uint4"},
            "wide uint4, act-order, 512k": {"config": _WIDE, "n": 2**19, "stored": "uint4", "act_order": True},
            "wide, 512k tokens": {"config": _WIDE, "n": 2**19, "train": True},
        },
        cpu={
            f"32 of Qwen3 30B's, {n}": {"config": replace(QWEN_30B, n_expert=32), "n": n, "stored": torch.bfloat16}
            for n in (1, 128)
        },
    )
