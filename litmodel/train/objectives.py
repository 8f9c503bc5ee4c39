"""What training minimises. `SFT` is the usual objective; dpo.py and grpo.py override parts of it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from litmodel.errors import LitModelError
from litmodel.logprobs import Example, MicroBatch, cross_entropy
from litmodel.model import GPT

Sums = dict[str, Tensor]  # "loss", and any other metrics to show. The trainer divides each by the batch's `count`


class SFT:
    """Supervised finetuning, and pretraining too: the cross-entropy of each target, given the tokens before it."""

    main_metric = "loss"  # the one that is validated and plotted
    n_updates = 1  # optimiser steps on each batch

    def loss(self, model: GPT, micro_batch: MicroBatch, items: list[Any]) -> Sums:
        """`micro_batch` holds the examples of these items."""
        return {"loss": cross_entropy(model, micro_batch, reduction="sum")}

    def count(self, items: list[Any]) -> int:
        """What the loss is a mean over: here, the target tokens."""
        return sum(int(is_target.sum()) for _, is_target in self.examples(items))

    def make_batch(self, rows: list[Any], step: int) -> list[Any]:
        """The items that a step learns from. An item is never split between micro-batches."""
        return rows

    def examples(self, items: list[Any]) -> list[Example]:
        """Their tokens. Here, each item is one example."""
        return items

    def why_idle(self, batch: list[Any]) -> str | None:
        """Why no model could learn anything from this batch, if that is so."""
        return None

    def describe(self, batch: list[Any]) -> dict[str, Any]:
        """Metrics to show that need no pass of the model."""
        return {}

    def prompt_of(self, row: Any) -> list[int]:
        """For the answer that is shown before and after. In plain text, it is the first few tokens."""
        ids, is_target = self.examples([row])[0]
        first_target = int(is_target.argmax())
        return ids[: first_target if first_target > 1 else min(8, len(ids) - 1)].tolist()


class UserLoss(SFT):
    """`loss_fn(model, micro_batch)` gives a loss for each target, or their mean."""

    def __init__(self, loss_fn: Callable[[GPT, MicroBatch], Tensor]) -> None:
        self.loss_fn = loss_fn

    def loss(self, model: GPT, micro_batch: MicroBatch, items: list[Any]) -> Sums:
        losses, n_targets = self.loss_fn(model, micro_batch), len(micro_batch.targets)
        if not isinstance(losses, Tensor) or losses.shape not in ((), (n_targets,)):
            given = f"the shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise LitModelError(f"loss_fn must return a tensor of {n_targets} losses, or their mean. It gave {given}.")
        if model.training and not losses.requires_grad:
            raise LitModelError("What loss_fn returned has no gradient. Compute it from the model that it is given.")
        return {"loss": losses.float().expand(n_targets).sum()}
