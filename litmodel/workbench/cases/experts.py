"""A layer's experts, once the router has chosen."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from litmodel.config import Config
from litmodel.kernels import experts as fast_experts
from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import batch_with
from litmodel.layers.experts import MixtureOfExperts, run_experts
from litmodel.model import ACTIVATIONS, Linear
from litmodel.workbench.case import Case, Cases, Draw, Pass, Problem, Work

_MATRIX_BOUND = 256  # from about this many tokens an expert, the arithmetic outweighs reading the weights


def _config(n_expert: int, per_token: int, n_embd: int, size: int, **others: Any) -> Config:
    return Config(n_expert=n_expert, n_expert_per_token=per_token, n_embd=n_embd, expert_size=size, n_head=1, **others)


QWEN_30B = _config(128, 8, 2048, 768)
GPT_OSS_20B = _config(32, 4, 2880, 2880, swiglu_limit=7.0, mlp_bias=True)
MIXTRAL = _config(8, 2, 4096, 14336)
GEMMA_26B = _config(128, 8, 2816, 704, activation="gelu_tanh")


def _experts(draw: Draw, config: Config, stored: torch.dtype | None) -> nn.ModuleList:
    gpt: Any = SimpleNamespace(config=config, make_linear=Linear)
    with torch.device("meta"):
        experts = MixtureOfExperts(gpt).experts
    for linear in experts.modules():
        if isinstance(linear, Linear):
            weight = draw.normal(linear.out_features, linear.in_features) / linear.in_features**0.5
            linear.weight = nn.Parameter(weight.to(stored or draw.dtype))
            if linear.bias is not None:
                linear.bias = nn.Parameter(draw.normal(linear.out_features).clone())
    return experts.requires_grad_(False).eval()


def _mixture(draw: Draw, config: Config, n: int, train: bool = False, stored: torch.dtype | None = None) -> Problem:
    experts, per_token = _experts(draw, config, stored), config.n_expert_per_token
    # As in a real model, some experts are far busier than others.
    popularity = torch.randn(config.n_expert) + torch.randn(n, config.n_expert)
    chosen = popularity.topk(per_token).indices
    n_busy, chosen = len(chosen.unique()), draw.ints(chosen)
    x, weights = draw.normal(n, config.n_embd), draw.normal(n, per_token)

    def kernel(x: Tensor, weights: Tensor) -> Tensor:
        y = fast_experts.run(draw.kernels, experts, x, weights, chosen, ACTIVATIONS)
        if y is None:
            raise ValueError("these experts were left to the loop")
        return y

    def reference(x: Tensor, weights: Tensor) -> Tensor:
        return run_experts(experts, x, weights, chosen, batch_with(Kernels()))

    n_weights = sum(parameter.numel() for parameter in experts[0].parameters())
    n_bytes = sum(tensor.nbytes for tensor in experts[0].state_dict().values())
    if n * per_token >= _MATRIX_BOUND * config.n_expert:
        once = Work(flops=2 * n * per_token * n_weights)
    else:
        once = Work(bytes=n_busy * n_bytes + 2 * x.nbytes)
    work: dict[Pass, Work] = {"fwd": once, "bwd": once} if train else {"fwd": once}
    return Problem((x, weights), kernel, reference, work, {"loop": reference})


_SMALL = _config(3, 2, 40, 28)
_CLAMPED = replace(_SMALL, swiglu_limit=1.0, mlp_bias=True)

CASES = Cases(
    edge=[
        Case("1 token", _mixture, config=_config(5, 3, 140, 36), n=1, train=True),
        Case("3 tokens, 9 experts", _mixture, config=_config(9, 1, 40, 28, activation="gelu_tanh"), n=3, sliced=True),
        Case("clamped, 11 tokens", _mixture, config=_CLAMPED, n=11, train=True, sliced=True),
        Case("ungated gelu", _mixture, config=replace(_SMALL, gated_mlp=False, activation="gelu"), n=19, train=True),
        Case("relu, bf16 weights", _mixture, config=replace(_SMALL, activation="relu"), n=2, stored=torch.bfloat16),
        Case("300 tokens", _mixture, config=_config(2, 1, 24, 20), n=300),
        Case("no tokens", _mixture, config=_SMALL, n=0),
    ],
    real=[
        Case("Qwen3 30B, 1 token", _mixture, config=QWEN_30B, n=1),
        Case("Qwen3 30B, 2k tokens", _mixture, config=QWEN_30B, n=2048, train=True),
        Case("gpt-oss 20B, 1 token", _mixture, config=GPT_OSS_20B, n=1),
        Case("Gemma 4 26B, 64 tokens", _mixture, config=GEMMA_26B, n=64),
        Case("Mixtral, 4k tokens", _mixture, config=MIXTRAL, n=4096),
    ],
    laptop=[
        Case(f"32 of Qwen3 30B's, {n}", _mixture, config=replace(QWEN_30B, n_expert=32), n=n, stored=torch.bfloat16)
        for n in (1, 128)
    ],
)
