"""Direct Preference Optimization (Rafailov et al., 2023): make a chosen reply likelier than a rejected one.

    reward(y) = β log( π(y | x) / π_ref(y | x) )        loss = -log σ( reward(chosen) - reward(rejected) )

π is the model, and π_ref the model as training found it. The smaller β is, the further π may move from π_ref.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.logprobs import Example, MicroBatch
from litmodel.model import GPT
from litmodel.train.objectives import SFT, Sums

Pair = tuple[Example, Example]  # one prompt, with its chosen reply and with its rejected one


class DPO(SFT):
    def __init__(self, reference: GPT, beta: float) -> None:
        self.reference, self.beta = reference, beta

    def loss(self, model: GPT, micro_batch: MicroBatch, items: list[Pair]) -> Sums:
        with torch.no_grad():
            reference = _log_probability_of_replies(self.reference, micro_batch)
        policy = _log_probability_of_replies(model, micro_batch)

        rewards = self.beta * (policy - reference)
        chosen, rejected = rewards.view(-1, 2).unbind(dim=1)
        margin = chosen - rejected
        return {"loss": -F.logsigmoid(margin).sum(), "margin": margin.sum(), "accuracy": (margin > 0).sum()}

    def count(self, items: list[Pair]) -> int:
        """The loss is a mean over pairs, however long their replies are."""
        return len(items)

    def examples(self, items: list[Pair]) -> list[Example]:
        return [example for pair in items for example in pair]

    def why_idle(self, batch: list[Pair]) -> str | None:
        if all(np.array_equal(chosen, rejected) for (chosen, _), (rejected, _) in batch):
            return "each chosen reply had the tokens of its rejected one (--dry_run true shows them)"
        return None


def _log_probability_of_replies(model: GPT, micro_batch: MicroBatch) -> Tensor:
    """log π(y | x) for each example: the sum over the tokens of its reply."""
    replies = micro_batch.logprobs(model).split(micro_batch.n_targets)
    return torch.stack([reply.sum() for reply in replies])
