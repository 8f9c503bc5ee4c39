"""Whether a run is learning, and whether it has diverged. The same questions are asked of every objective."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from litmodel.errors import LitModelError
from litmodel.train.distributed import unshard

# A norm layer can hide absurd weights behind a finite loss, so growth counts as divergence too.
# No run that learns comes near either of these factors.
_MOST_WEIGHT_GROWTH = 1e4
_MOST_LOSS_GROWTH = 10


class Diverged(LitModelError):
    """The weights are no longer of any use."""


class LearnedNothing(LitModelError):
    """Every step was idle, so there is no result to save."""


class ValScore(NamedTuple):
    """The metric on the held-out rows."""

    mean: float
    interval: tuple[float, float] | None
    n_cut_short: int  # of the replies


@dataclass
class History:
    """What the steps so far have given. For an objective that samples, each "loss" is a mean reward."""

    losses: list[float] = field(default_factory=list)  # one for each step taken
    val_losses: dict[int, float] = field(default_factory=dict)  # by step
    idle_steps: Counter[str] = field(default_factory=Counter)  # how many had nothing to learn from, by cause
    # Both are None in a run that an earlier release began, as it did not count them.
    tokens: int | None = 0  # that the model has read in those steps
    seconds: float | None = 0.0  # that those steps took, without validating and saving
    val_scores: dict[int, ValScore] = field(default_factory=dict)  # by step, if the run has a metric
    best_step: int | None = None  # whose model is in best/

    def add(self, loss: float, gradient_norms: list[float], why_idle: str | None) -> None:
        """Record a step, which has a gradient for each of its updates.

        `why_idle` is the objective's own word. A gradient that should cancel leaves rounding errors, so its norm
        cannot tell.
        """
        self.losses.append(loss)
        if why_idle:
            self.idle_steps[why_idle] += 1
        elif not any(map(math.isfinite, gradient_norms)):
            self.idle_steps["the gradient overflowed fp16 (try --precision bf16-true or 32-true)"] += 1
        elif not any(0 < norm < math.inf for norm in gradient_norms):
            self.idle_steps["the gradient of every trained parameter was zero"] += 1

    def count(self, tokens: int, seconds: float) -> None:
        if self.tokens is not None and self.seconds is not None:
            self.tokens += tokens
            self.seconds += seconds

    def is_new_best(self, step: int, main_metric: str) -> bool:
        """By the metric, and where that is level or there is none, by the loss. The base, at step 0, takes no part."""

        def rank(step: int) -> tuple[float, float]:
            score = self.val_scores[step].mean if step in self.val_scores else 0
            return score, -self.val_losses[step] if main_metric == "loss" else self.val_losses[step]

        return self.has_learned and (self.best_step is None or rank(step) > rank(self.best_step))

    def has_stalled(self, patience: int | None) -> bool:
        """Whether so many validations have passed since the best one."""
        if patience is None or self.best_step is None:
            return False
        return sum(step > self.best_step for step in self.val_losses) >= patience

    @property
    def has_learned(self) -> bool:
        return self.idle_steps.total() < len(self.losses)

    def why_idle(self) -> str:
        """Such as "In 3 of 8 steps, the gradient overflowed"."""
        causes = self.idle_steps.most_common()
        return ". ".join(f"In {count} of {len(self.losses)} steps, {cause}" for cause, count in causes)

    def require_learning(self) -> None:
        if not self.has_learned:
            raise LearnedNothing(f"Nothing was learned, so no result is saved. {self.why_idle()}.")


@torch.no_grad()
def weight_norm(parameters: Iterable[Tensor]) -> float:
    """The length of all of them, as one vector."""
    return float(unshard(nn.utils.get_total_norm(parameters)))


def check_weights(first_norm: float, norm: float) -> None:
    if not math.isfinite(norm):
        raise Diverged("The norm of the trained weights is not finite")
    if norm > _MOST_WEIGHT_GROWTH * (first_norm + 1):
        raise Diverged(f"The norm of the trained weights has grown from {first_norm:.3g} to {norm:.3g}")


def check_loss(first_loss: float, loss: float) -> None:
    if loss > _MOST_LOSS_GROWTH * (abs(first_loss) + 1):
        raise Diverged(f"The loss has grown from {first_loss:.3g} to {loss:.3g}")
