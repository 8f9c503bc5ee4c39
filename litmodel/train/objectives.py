"""What training minimises. An objective takes the model and one micro-batch, and sums its tokens' losses."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from litmodel.kernels import source
from litmodel.kernels.backends import SHORTCUTS
from litmodel.kernels.dispatch import note_once
from litmodel.model import GPT, Batch
from litmodel.train.batches import Pack

Objective = Callable[[GPT, Pack], Tensor]

_LOGITS_AT_ONCE = 2**23  # on a CPU: 32 MB. A GPU takes 16 times as many, to keep its matmuls large


def sft(model: GPT, pack: Pack) -> Tensor:
    """Supervised finetuning, and pretraining too: the cross-entropy of each target, given the tokens before it."""
    if _may_chunk(model):  # the default: the same number as the lines below, in less memory.
        return chunked_loss(model, pack)
    logits = model(pack.idx, cu_seqlens=pack.cu_seqlens, logits_at=pack.logits_at)  # (1, targets, vocab_size)
    return F.cross_entropy(logits[0].float(), pack.targets, reduction="sum")


def chunked_loss(model: GPT, pack: Pack) -> Tensor:
    """Logits are the largest tensor in training, so this runs the two halves of `GPT.forward`, the head in chunks."""
    batch = Batch.gather(model, pack.idx, cu_seqlens=pack.cu_seqlens)
    x = model.transform(pack.idx.flatten(), batch)[pack.logits_at]
    size = max(1, _LOGITS_AT_ONCE * (1 if x.is_cpu else 16) // model.config.vocab_size)
    if (fast := batch.kernels.cross_entropy(model, x, batch, pack.targets, size)) is not None:
        return fast

    def loss(x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.predict(x, batch).float(), targets, reduction="sum")

    # `checkpoint` drops a chunk's logits at once, and computes them again in the backward pass.
    *chunks, last = zip(x.split(size), pack.targets.split(size), strict=True)
    return sum(checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks) + loss(*last)


def _may_chunk(model: GPT) -> bool:
    """Like any fast path, only while the lines that it skips are the stock ones: not hooked, overridden or edited."""
    if model.kernels == "torch" or source.is_hooked(model) or not source.is_stock(model, "model.GPT.forward"):
        return False
    if edited := source.first_change("chunked loss", SHORTCUTS["chunked loss"]):
        note_once(f"The chunked loss steps aside: {source.describe_edit(edited)}. A pass holds all its logits.")
    return not edited
