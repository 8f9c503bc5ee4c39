"""The loss, without ever holding the logits of all its rows.

logprobs.cross_entropy     fallback.py runs the two halves of `GPT.forward` itself, and the second in chunks
head_cross_entropy         that second half. head_loss.py joins the head's matmul and the loss
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel.config import Config
from litmodel.kernels.cross_entropy.head_loss import ChunkKernel, Head, head_loss
from litmodel.model import GPT, Batch, Linear
from litmodel.ops import checkpointed, is_stock, op

LOGITS_AT_ONCE = 2**23  # on a CPU: 32 MB. A GPU takes 16 times as many, to keep its matmuls large
_NARROW = 16


@op
def head_cross_entropy(
    model: GPT, x: Tensor, batch: Batch, targets: Tensor, reduction: str, temperature: float
) -> Tensor:
    """The loss of `model.predict(x, batch) / temperature`, a chunk of rows at a time."""

    def loss(x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.predict(x, batch).float() / temperature, targets, reduction="none")

    # A chunk's logits are dropped at once, and computed again in the backward pass.
    size = rows_at_once(model, x)
    *chunks, last = zip(x.split(size), targets.split(size), strict=True)
    losses = torch.cat([*(checkpointed(loss, *chunk) for chunk in chunks), loss(*last)])
    return losses.sum() if reduction == "sum" else losses


def rows_at_once(model: GPT, x: Tensor) -> int:
    return max(1, LOGITS_AT_ONCE * (1 if x.is_cpu else 16) // model.config.vocab_size)


def has_plain_head(model: GPT, *_: object) -> bool:
    return is_stock(model, GPT.predict) and is_stock(model.lm_head, Linear.forward) and model.lm_head.quantized is None


def fused(
    kernel: ChunkKernel,
    model: GPT,
    x: Tensor,
    batch: Batch,
    targets: Tensor,
    reduction: str,
    temperature: float,
    chunk_size: int | None = None,
    make_head: type[Head] = Head,
) -> Tensor:
    """`head_cross_entropy`, around a kernel that turns a chunk of logits into its losses and its gradient."""
    head, softcap, size = model.lm_head, model.config.logit_softcap, chunk_size or rows_at_once(model, x)
    x = model.ln_f(x, batch)
    bias: Tensor | None = head.bias
    if (divisor := temperature / model.config.logit_scale) != 1:  # to divide these two is to divide the logits
        x, bias = x / divisor, None if bias is None else bias / divisor
    return head_loss(
        kernel, x, head.weight, bias, targets, softcap and softcap / temperature, size, reduction, make_head
    )


def shrink_head(model: GPT, x: Tensor, batch: Batch, targets: Tensor, *settings: object) -> tuple:
    """The whole vocabulary, for which the kernel is compiled, but only a few rows and channels."""
    small, head = small_model(model), model.lm_head
    if x.size(1) >= _NARROW:
        small.lm_head.weight = nn.Parameter(head.weight[:, :_NARROW].detach().clone(), head.weight.requires_grad)
    small.lm_head.bias = head.bias
    return small, F.pad(x[:3], (0, _NARROW - x.size(1))), replace(batch, kv_cache=None), targets[:3], *settings


def small_model(model: GPT) -> GPT:
    """A narrow one with the same kind of head. A check must not run the real blocks, which processes may share."""
    names = "vocab_size", "logit_scale", "logit_softcap"
    config = Config(n_layer=1, n_head=1, n_embd=_NARROW, **{name: getattr(model.config, name) for name in names})
    with torch.device(model.device):
        return GPT(config).to(model.dtype).requires_grad_(False)
