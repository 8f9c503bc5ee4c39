"""How likely a model finds given tokens. Every objective is built from these log-probabilities.

Rows of any lengths go in end to end, with no padding, and the logits of all their tokens never exist at once.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from litmodel.kernels import shared_prefixes, source
from litmodel.kernels.backends import SHORTCUTS
from litmodel.kernels.dispatch import note_once
from litmodel.model import GPT, Batch, attention

Example = tuple[np.ndarray, np.ndarray]  # token ids, and whether each is to be predicted from those before it

_LOGITS_AT_ONCE = 2**23  # on a CPU: 32 MB. A GPU takes 16 times as many, to keep its matmuls large


@dataclass(frozen=True)
class MicroBatch:
    """Rows of tokens end to end, and those of their tokens that are to be predicted: the targets."""

    idx: Tensor  # (1, N) token ids
    cu_seqlens: Tensor  # (rows + 1,) where each row starts: attention never crosses these
    logits_at: Tensor  # (targets,) the tokens after which a target comes
    targets: Tensor  # (targets,)
    n_targets: list[int]  # in each row
    _sharing: shared_prefixes.Sharing | None = None

    def logits(self, model: GPT) -> Tensor:
        """(targets, vocab_size): what the model predicts at each target."""
        return model(self.idx, cu_seqlens=self.cu_seqlens, logits_at=self.logits_at)[0]

    def logprobs(self, model: GPT, *, temperature: float = 1.0) -> Tensor:
        """(targets,): the log-probability of each target, given the tokens before it."""
        return -cross_entropy(model, self, "none", temperature)


def pack(examples: list[Example], device: torch.device | str) -> MicroBatch:
    # Token t predicts token t + 1, so an example's last token is no input and its first is no target.
    rows = [ids[:-1] for ids, _ in examples]
    following = np.concatenate([ids[1:] for ids, _ in examples])
    logits_at = np.flatnonzero(np.concatenate([is_target[1:] for _, is_target in examples]))
    cu_seqlens = np.cumsum([0, *map(len, rows)])

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(device, non_blocking=True)

    n_targets = [int(is_target[1:].sum()) for _, is_target in examples]
    arrays = np.concatenate(rows)[None], cu_seqlens, logits_at, following[logits_at]
    idx, starts, before_targets, targets = map(tensor, arrays)
    return MicroBatch(idx, starts, before_targets, targets, n_targets, shared_prefixes.find_sharing(rows, device))


def cross_entropy(model: GPT, rows: MicroBatch, reduction: str, temperature: float = 1.0) -> Tensor:
    """-log p(target). The reduction is "sum", or "none" for that of each target."""
    if _may_chunk(model):  # the default: the same numbers as the lines below, in less memory
        return chunked_cross_entropy(model, rows, reduction, temperature)
    logits = rows.logits(model).float() / temperature
    return F.cross_entropy(logits, rows.targets, reduction=reduction)


def chunked_cross_entropy(model: GPT, rows: MicroBatch, reduction: str, temperature: float) -> Tensor:
    """Logits are the largest tensor in training, so this runs the two halves of `GPT.forward`, the head in chunks."""
    batch = Batch.gather(model, rows.idx, cu_seqlens=rows.cu_seqlens)
    if rows._sharing and shared_prefixes.may_share(model):
        x = shared_prefixes.transform(model, rows.idx.flatten(), batch, rows._sharing, attention)[rows.logits_at]
    else:
        x = model.transform(rows.idx.flatten(), batch)[rows.logits_at]
    size = max(1, _LOGITS_AT_ONCE * (1 if x.is_cpu else 16) // model.config.vocab_size)
    if (fast := batch.kernels.cross_entropy(model, x, batch, rows.targets, size, reduction, temperature)) is not None:
        return fast

    def loss(x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.predict(x, batch).float() / temperature, targets, reduction="none")

    # `checkpoint` drops a chunk's logits at once, and computes them again in the backward pass.
    *chunks, last = zip(x.split(size), rows.targets.split(size), strict=True)
    losses = torch.cat([*(checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks), loss(*last)])
    return losses.sum() if reduction == "sum" else losses


def _may_chunk(model: GPT) -> bool:
    """Like any fast path, only while the lines that it skips are the stock ones: not hooked, overridden or edited."""
    if model.kernels == "torch" or torch.compiler.is_compiling():
        return False
    if source.is_hooked(model) or not source.is_stock(model, "model.GPT.forward"):
        return False
    if edited := source.first_change("chunked loss", SHORTCUTS["chunked loss"]):
        note_once(f"The chunked loss steps aside: {source.describe_edit(edited)}. A pass holds all its logits.")
    return not edited
