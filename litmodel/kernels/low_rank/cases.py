"""LoRA's sum in place; and whole models, whose backward pass makes the inputs of that sum again."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module

import torch
from torch import Tensor, nn

from litmodel import lora
from litmodel.kernels.low_rank import RECOMPUTATION
from litmodel.kernels.models import RECURRENT, tiny_models
from litmodel.model import GPT, Block, add_and_norm, gated_activation, rms_norm
from litmodel.ops import Case, Draw, Trial, use_kernels
from litmodel.ops.backends import scope_with, why_unavailable
from litmodel.ops.dispatch import OPS


@lora.add_low_rank.cases
def low_rank(draw: Draw) -> Iterator[Case]:
    """It has no Triton of its own, so there is nothing to compile."""
    shapes = {0.5: (7, 52, 40, 3), 2.0: (1, 33, 333, 9)}  # by scale: rows, inputs, outputs and the rank
    for scale, (M, K, N, R) in shapes.items() if draw.purpose == "check" else ():
        y, x = draw.sliced().normal(M, N), draw.sliced().normal(M, K)
        A, B = draw.normal(R, K) / K**0.5, draw.normal(N, R) / R**0.5
        launcher = import_module("litmodel.kernels.low_rank.triton").in_place if draw.backend == "triton" else None
        yield Case(f"{M} x {K}, times {scale}", (y, x, A, B, scale), launcher=launcher)


@RECOMPUTATION.cases
def trials() -> Iterator[Trial]:
    """Does anything now change a norm's or an activation's result, before LoRA reads it?"""
    if why_unavailable("triton", "cpu"):
        return
    # Only the norms and the activation need their kernels, which are slow in the interpreter.
    others = {
        op: op.plain for op in OPS.values() if op not in (rms_norm, add_and_norm, gated_activation, lora.add_low_rank)
    }

    def run(gpt: GPT, recomputing: bool) -> tuple[Tensor, ...]:
        factors = [parameter for name, parameter in gpt.named_parameters() if ".lora_A" in name]
        with use_kernels("triton" if recomputing else "torch"), scope_with(overrides=others):
            logits = gpt(torch.tensor([[3, 1, 4, 1, 5]]))
            return torch.autograd.grad(logits.sin().sum(), factors, materialize_grads=True)

    for label, gpt in tiny_models(RECURRENT):
        if type(gpt) is GPT:
            lora.add_lora(gpt)
        if isinstance(gpt, lora.GPT):
            for name, parameter in gpt.named_parameters():
                if ".lora_" in name:
                    nn.init.normal_(parameter.requires_grad_(), std=0.1)
            yield Trial(label, partial(run, gpt), skips=(Block.forward,))
