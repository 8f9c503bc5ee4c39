"""The head and its loss. The forward pass makes the gradients too, so the two passes are timed as one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel import kernels
from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import batch_with, linear_with
from litmodel.model import soft_cap
from litmodel.workbench.case import Case, Cases, Draw, Problem, Work
from litmodel.workbench.cases._models import LLAMA_1B, LLAMA_8B, QWEN_06B


def _loss(
    draw: Draw,
    n: int,
    vocab_size: int,
    n_embd: int = 12,
    chunk_size: int = 1024,
    softcap: float | None = None,
    bias: bool = False,
    frozen: bool = False,
    fp32_weight: bool = False,
    reduction: str = "sum",
) -> Problem:
    # On this coarse grid, small logits are exact in every dtype, so any error is the kernel's own.
    shapes = [(n, n_embd), (vocab_size, n_embd), (vocab_size,)][: 2 + bias]
    x, *head = (draw.normal(*shape).mul_(2).round_().div_(4) for shape in shapes)
    head = [w.float() for w in head] if fp32_weight else head  # as in training
    targets = draw.ints(torch.randint(vocab_size, (n,)))

    def kernel(x: Tensor, weight: Tensor = head[0], bias: Tensor | None = None) -> Tensor:
        return kernels.linear_cross_entropy(x, weight, bias, targets, softcap, chunk_size, reduction)

    def reference(x: Tensor, weight: Tensor = head[0], bias: Tensor | None = None) -> Tensor:
        logits = soft_cap(linear_with(weight, bias)(x, batch_with(Kernels())), softcap)
        return F.cross_entropy(logits.float(), targets, reduction=reduction)

    work = Work(flops=(2 if frozen else 3) * 2 * n * vocab_size * n_embd)
    return Problem((x,) if frozen else (x, *head), kernel, reference, {"both": work}, {"eager": reference})


CASES = Cases(
    edge=[
        Case("7 x 61, bias, fp32 head", _loss, n=7, vocab_size=61, chunk_size=3, bias=True, fp32_weight=True),
        Case("7 x 61, frozen head", _loss, n=7, vocab_size=61, chunk_size=3, frozen=True),
        Case("4 x 8300, bias, cap", _loss, n=4, vocab_size=8300, chunk_size=3, softcap=2.0, bias=True, sliced=True),
        Case("7 x 61, each token", _loss, n=7, vocab_size=61, chunk_size=3, bias=True, softcap=2.0, reduction="none"),
        Case("7 x 61, each token, frozen head", _loss, n=7, vocab_size=61, chunk_size=3, frozen=True, reduction="none"),
        Case("no tokens", _loss, n=0, vocab_size=61),
    ],
    real=[
        Case("8B, 8k, frozen head", _loss, n=8192, vocab_size=LLAMA_8B.vocab_size, n_embd=LLAMA_8B.n_embd, frozen=True),
        Case("1B, 8k tokens", _loss, n=8192, vocab_size=LLAMA_1B.vocab_size, n_embd=LLAMA_1B.n_embd),
        Case("0.6B, 8k tokens", _loss, n=8192, vocab_size=QWEN_06B.vocab_size, n_embd=QWEN_06B.n_embd),
    ],
)
