"""The head and its loss; the loss of a whole model; and rows that share their start."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel import logprobs
from litmodel.config import Config
from litmodel.kernels.cross_entropy import fused, head_cross_entropy, rows_at_once, shared_prefixes
from litmodel.kernels.models import LLAMA_1B, LLAMA_8B, QWEN_06B, SMOL_135M, tiny_model, tiny_models
from litmodel.kernels.ragged import batch_of
from litmodel.model import GPT, Batch, unchanged
from litmodel.ops import Case, Draw, Trial, Work, use_kernels


def _head(
    draw: Draw,
    label: str,
    n: int,
    vocab_size: int,
    n_embd: int = 12,
    chunk_size: int = 1024,
    softcap: float | None = None,
    bias: bool = False,
    frozen: bool = False,
    fp32_weight: bool = False,
    reduction: str = "sum",
    scale: float = 1.0,
    temperature: float = 1.0,
) -> Case:
    """The forward pass makes the gradients too, so the two passes are timed as one."""

    def on_a_grid(*shape: int) -> Tensor:
        """On this coarse grid, small logits are exact in every dtype, so any error is the kernel's own."""
        return draw.normal(*shape).mul_(2).round_().div_(4)

    with torch.device("meta"):
        gpt: Any = GPT(
            Config(vocab_size=vocab_size, n_layer=1, n_head=1, n_embd=n_embd, logit_softcap=softcap, logit_scale=scale)
        )
    del gpt.wte, gpt.blocks, gpt.ln_f, gpt.rope
    gpt.ln_f = unchanged  # the kernels call the norm as it is
    for name, shape in {"weight": (vocab_size, n_embd), "bias": (vocab_size,)}.items():
        if name == "weight" or bias:
            values = on_a_grid(*shape).to(torch.float32 if fp32_weight else draw.dtype)  # fp32, as in training
            setattr(gpt.lm_head, name, nn.Parameter(values, requires_grad=not frozen))

    def unchunked(gpt: GPT, x: Tensor, batch: Batch, targets: Tensor, reduction: str, temperature: float) -> Tensor:
        return F.cross_entropy(gpt.predict(x, batch).float() / temperature, targets, reduction=reduction)

    targets = draw.ints(torch.randint(vocab_size, (n,)))
    arguments = gpt, on_a_grid(n, n_embd), batch_of(draw.device, [1]), targets, reduction, temperature
    work = Work(flops=(2 if frozen else 3) * 2 * n * vocab_size * n_embd)
    backend = import_module(f"litmodel.kernels.cross_entropy.{draw.backend}")
    launcher: Any = partial(fused, backend.chunk_loss, chunk_size=chunk_size)
    if draw.backend == "native":
        launcher = partial(launcher, make_head=backend.StoredHead) if draw.dtype == torch.float32 else None
    shared = unchanged, rows_at_once
    return Case(label, arguments, {"both": work}, baselines={"eager": unchunked}, launcher=launcher, shared=shared)


@head_cross_entropy.cases
def cross_entropy(draw: Draw) -> Iterator[Case]:
    return draw.cases(
        _head,
        check={
            "7 x 61, bias, fp32 head": {"n": 7, "vocab_size": 61, "chunk_size": 3, "bias": True, "fp32_weight": True},
            "7 x 61, frozen head": {"n": 7, "vocab_size": 61, "chunk_size": 3, "frozen": True},
            "4 x 8300, bias, cap": {
                "n": 4,
                "vocab_size": 8300,
                "chunk_size": 3,
                "softcap": 2.0,
                "bias": True,
                "sliced": True,
            },
            "7 x 61, each token": {
                "n": 7,
                "vocab_size": 61,
                "chunk_size": 3,
                "bias": True,
                "softcap": 2.0,
                "reduction": "none",
            },
            "7 x 61, each token, frozen head": {
                "n": 7,
                "vocab_size": 61,
                "chunk_size": 3,
                "frozen": True,
                "reduction": "none",
            },
            "7 x 61, scaled": {
                "n": 7,
                "vocab_size": 61,
                "bias": True,
                "softcap": 2.0,
                "scale": 0.25,
                "temperature": 0.5,
            },
            "no tokens": {"n": 0, "vocab_size": 61},
        },
        gpu={
            "8B, 8k, frozen head": {
                "n": 8192,
                "vocab_size": LLAMA_8B.vocab_size,
                "n_embd": LLAMA_8B.n_embd,
                "frozen": True,
            },
            "1B, 8k tokens": {"n": 8192, "vocab_size": LLAMA_1B.vocab_size, "n_embd": LLAMA_1B.n_embd},
            "0.6B, 8k tokens": {"n": 8192, "vocab_size": QWEN_06B.vocab_size, "n_embd": QWEN_06B.n_embd},
        },
        cpu={
            "135M, 256, frozen head": {
                "n": 256,
                "vocab_size": SMOL_135M.vocab_size,
                "n_embd": SMOL_135M.n_embd,
                "frozen": True,
            }
        },
        largest={"8B, 32k in one chunk": {"n": 2**15, "vocab_size": LLAMA_8B.vocab_size, "chunk_size": 2**15}},
    )


def _rows(device: torch.device | str, *rows: list[int]) -> logprobs.MicroBatch:
    return logprobs.pack([(np.array(row), np.array(row) > 1) for row in rows], device)


@logprobs.cross_entropy.cases
def chunked_loss(draw: Draw) -> Iterator[Case]:
    """It is plain PyTorch around the model's own methods, so fp32 shows all that there is to see."""
    if draw.purpose != "check" or draw.dtype != torch.float32:
        return
    shared = Batch.gather, GPT.transform, GPT.predict
    for reduction, temperature, settings in (("sum", 1.0, {}), ("none", 0.7, {"logit_softcap": 2.0, "n_embd": 24})):
        gpt = tiny_model(None, **settings).to(draw.device).requires_grad_()
        arguments = gpt, _rows(draw.device, [1, 2, 3, 4], [5, 1, 7, 8, 9, 6]), reduction, temperature
        yield Case(f"{reduction}, at {temperature}", arguments, shared=shared)


@shared_prefixes.SHARED_PREFIXES.cases
def trials() -> Iterator[Trial]:
    """Is attention still the only thing, in any of these models, that moves information between tokens?"""
    rows = _rows("cpu", [1, 2, 3, 4, 9], [1, 2, 5, 9], [1, 2, 3, 6, 7, 8, 9], [7, 2, 9])

    def run(gpt: GPT, sharing: bool) -> Tensor:
        transform = partial(shared_prefixes.transform, gpt) if sharing else gpt.transform
        with use_kernels("torch"):
            return transform(rows.idx.flatten(), Batch.gather(gpt, rows.idx, cu_seqlens=rows.cu_seqlens))

    for number, (label, gpt) in enumerate(tiny_models()):
        yield Trial(label, partial(run, gpt.train(number % 2 == 0)), skips=(Batch.gather, GPT.transform))
