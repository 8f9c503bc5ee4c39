"""Rows packed end to end with no padding, and the cross-entropy of their target tokens."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from litmodel.kernels import source
from litmodel.kernels.backends import SHORTCUTS
from litmodel.kernels.dispatch import note_once
from litmodel.model import GPT, Batch

Row = tuple[np.ndarray, np.ndarray]  # token ids, and whether each is one to be predicted

_PACK_TOKENS = 2048  # the size of a micro-batch where none is given in rows
_LOGITS_AT_ONCE = 2**23  # on a CPU: 32 MB. A GPU takes 16 times as many, to keep its products large


class Pack(NamedTuple):
    """One micro-batch."""

    idx: Tensor  # (1, N)
    cu_seqlens: Tensor  # (rows + 1,) where each row starts: attention never crosses these
    where: Tensor  # (targets,) the tokens after which a target comes
    targets: Tensor  # (targets,)

    @staticmethod
    def of(rows: list[Row], device: torch.device) -> "Pack":
        ids = np.concatenate([ids[:-1] for ids, _ in rows])  # a row's last token predicts nothing
        following = np.concatenate([ids[1:] for ids, _ in rows])
        where = np.flatnonzero(np.concatenate([is_target[1:] for _, is_target in rows]))
        cu_seqlens = np.cumsum([0, *(len(ids) - 1 for ids, _ in rows)])
        arrays = ids[None], cu_seqlens, where, following[where]
        return Pack(*(torch.from_numpy(array.astype(np.int64)).to(device, non_blocking=True) for array in arrays))


def micro_batches(rows: Iterable[Row], size: int | None) -> Iterator[list[Row]]:
    """`size` rows at a time or, without one, as many as fit a budget of tokens."""
    group: list[Row] = []
    n_tokens = 0
    for row in rows:
        if group and (len(group) == size if size else n_tokens + len(row[0]) > _PACK_TOKENS):
            yield group
            group, n_tokens = [], 0
        group.append(row)
        n_tokens += len(row[0])
    if group:
        yield group


def count_targets(rows: Iterable[Row]) -> int:
    return sum(int(is_target.sum()) for _, is_target in rows)


def _has_stock_forward(model: GPT) -> bool:
    """Whether calling the model does nothing but `transform` and then `predict`."""
    if source.is_hooked(model) or not source.is_stock(model, "model.GPT.forward"):
        return False
    if edited := source.first_change("chunked loss", SHORTCUTS["chunked loss"]):
        note_once(f"The chunked loss steps aside: {source.describe_edit(edited)}. A pass holds all its logits.")
    return not edited


class Loss(nn.Module):
    """The model with its loss, as one module for Fabric to wrap."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, idx: Tensor, cu_seqlens: Tensor, where: Tensor, targets: Tensor) -> Tensor:
        """The loss of a `Pack`, summed over its targets.

        Logits are the largest tensor in training. So the head runs only where there is a target, a chunk at a time.
        The kernel turns each chunk's logits into gradients on the spot. Without it, each chunk's but the last are
        dropped at once and computed again for the backward pass. That skips `GPT.forward`, so a model whose
        `forward` has been hooked, overridden or edited is simply called.
        """
        if not _has_stock_forward(self.model):
            logits = self.model(idx, cu_seqlens=cu_seqlens, logits_at=where)
            return F.cross_entropy(logits[0].float(), targets, reduction="sum")

        batch = Batch.gather(self.model, idx, cu_seqlens=cu_seqlens)
        x = self.model.transform(idx.flatten(), batch)[where]
        size = max(1, _LOGITS_AT_ONCE * (1 if x.is_cpu else 16) // self.model.config.vocab_size)
        if (fast := batch.kernels.cross_entropy(self.model, x, batch, targets, size)) is not None:
            return fast

        def chunk_loss(x: Tensor, targets: Tensor) -> Tensor:
            return F.cross_entropy(self.model.predict(x, batch).float(), targets, reduction="sum")

        *chunks, last = zip(x.split(size), targets.split(size), strict=True)
        return sum(checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks) + chunk_loss(*last)
