"""How likely a model finds given tokens. Every objective is built from these log-probabilities.

Rows of any lengths go in end to end, with no padding.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.devices import upload
from litmodel.model import GPT
from litmodel.ops import op

Example = tuple[np.ndarray, np.ndarray]  # token ids, and whether each is to be predicted from those before it


@dataclass(frozen=True)
class MicroBatch:
    """Rows of tokens end to end, and those of their tokens that are to be predicted: the targets."""

    idx: Tensor  # (1, N) token ids
    cu_seqlens: Tensor  # (rows + 1,) where each row starts: attention never crosses these
    logits_at: Tensor  # (targets,) the tokens after which a target comes
    targets: Tensor  # (targets,)
    n_targets: list[int]  # in each row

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

    n_targets = [int(is_target[1:].sum()) for _, is_target in examples]
    arrays = np.concatenate(rows)[None], cu_seqlens, logits_at, following[logits_at]
    idx, starts, before_targets, targets = (upload(array, device) for array in arrays)
    return MicroBatch(idx, starts, before_targets, targets, n_targets)


@op
def cross_entropy(model: GPT, rows: MicroBatch, reduction: str, temperature: float = 1.0) -> Tensor:
    """-log p(target). The reduction is "sum", or "none" for that of each target.

    Logits are the largest tensor in training. This function's kernel never holds all of them at once.
    """
    logits = rows.logits(model).float() / temperature
    return F.cross_entropy(logits, rows.targets, reduction=reduction)
