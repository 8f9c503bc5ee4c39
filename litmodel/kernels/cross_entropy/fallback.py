"""The loss in plain PyTorch, in less memory than its reference."""

import torch
from torch import Tensor

from litmodel.kernels.cross_entropy import (
    fused,
    has_plain_head,
    head_cross_entropy,
    shared_prefixes,
    shrink_head,
    small_model,
)
from litmodel.kernels.cross_entropy.head_loss import LIFT
from litmodel.logprobs import MicroBatch, cross_entropy
from litmodel.model import GPT, Batch
from litmodel.ops import is_stock
from litmodel.ops.backends import is_autocast


def _has_plain_forward(model: GPT, rows: MicroBatch, *_: object) -> bool:
    return is_stock(model, GPT.forward) and is_stock(rows, MicroBatch.logits)


def _shrink(model: GPT, rows: MicroBatch, *settings: object) -> tuple:
    """Each of a few tokens predicts itself."""
    small, ids = small_model(model), rows.idx[0, :5].clamp(0, model.config.vocab_size - 1)
    small.ln_f.requires_grad_()
    places = torch.arange(len(ids), device=ids.device)
    return small, MicroBatch(ids[None], ids.new_tensor([0, len(ids)]), places, ids, [len(ids)]), *settings


@cross_entropy.kernel("fallback", when=_has_plain_forward, shrink=_shrink)
def in_two_halves(model: GPT, rows: MicroBatch, reduction: str, temperature: float) -> Tensor:
    batch = Batch.gather(model, rows.idx, cu_seqlens=rows.cu_seqlens)
    x = shared_prefixes.transform(model, rows.idx.flatten(), batch)[rows.logits_at]
    return head_cross_entropy(model, x, batch, rows.targets, reduction, temperature)


def _is_fp32(model: GPT, x: Tensor, *_: object) -> bool:
    """In half precision, this would widen the head for every chunk."""
    return x.dtype == torch.float32 and not is_autocast(x.device) and has_plain_head(model)


@head_cross_entropy.kernel("fallback", when=_is_fp32, shrink=shrink_head)
def with_pytorch(model: GPT, x: Tensor, batch: Batch, targets: Tensor, reduction: str, temperature: float) -> Tensor:
    return fused(chunk_loss, model, x, batch, targets, reduction, temperature)


def chunk_loss(logits: Tensor, targets: Tensor, losses: Tensor, softcap: float | None, gradient: bool) -> None:
    """What the kernel in triton.py does."""
    z = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    logprobs, rows = z.log_softmax(dim=-1, dtype=torch.float32), torch.arange(len(z), device=z.device)
    losses.copy_(-logprobs[rows, targets])
    if gradient:
        g = logprobs.exp_()
        g[rows, targets] -= 1
        if softcap is not None:
            g *= 1 - (z / softcap) ** 2
        torch.mul(g, LIFT, out=logits)
