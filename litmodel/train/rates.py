"""The learning rates of each step: a warm-up and a cosine, or what the run's `lr_scheduler` gives."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from litmodel.train.batches import Schedule
from litmodel.train.optimizers import blaming, storable
from litmodel.train.settings import RunArgs


def set_lr(optimizer: Optimizer, lr: float | list[float]) -> None:
    """One rate for all the groups of parameters, or one for each."""
    for index, group in enumerate(optimizer.param_groups):
        group["lr"] = lr[index] if isinstance(lr, list) else lr


class Rates:
    """Each group of the optimiser has a rate of its own, whose peak is the `lr` that the group starts with."""

    def __init__(self, optimizer: Optimizer, run: RunArgs, schedule: Schedule) -> None:
        self._optimizer, self._schedule, self._choice = optimizer, schedule, run.lr_scheduler
        self._peaks = self._lrs()
        self._warmup = max(1, schedule.warmup) if run.train.lr_warmup_steps else 1  # over a scheduler, only if asked
        self._scheduler: Any = None
        if choice := self._choice:
            known = {"T_max": schedule.steps, "total_steps": schedule.steps, "max_lr": self._peaks}
            if "epochs" in choice.arguments:  # OneCycleLR's other way to be told the length
                del known["total_steps"]
            arguments = {name: value for name, value in known.items() if name in choice.parameters}
            with blaming(choice):
                self._scheduler = choice.cls(optimizer, **arguments | choice.arguments)
        self._next = self._lrs()  # the scheduler's, for the step to come

        # A run may resume with other values of these. A scheduler adds some, such as `initial_lr`.
        may_change = ("lr", "weight_decay")
        self._fresh = [{k: v for k, v in group.items() if k.endswith(may_change)} for group in optimizer.param_groups]

    def _lrs(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def of(self, step: int) -> list[float]:
        """For the step to come."""
        if self._scheduler is None:
            return [self._schedule.lr(step, peak) for peak in self._peaks]
        return [lr * min(1, step / self._warmup) for lr in self._next]

    def advance(self) -> None:
        """After each step."""
        if self._choice:
            set_lr(self._optimizer, self._next)  # many schedulers go on from the last rate, so undo the warm-up
            with blaming(self._choice), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of")  # of a step that the optimiser did not take
                self._scheduler.step()
            self._next = self._lrs()

    @property
    def _plan(self) -> dict[str, Any]:
        return {"groups": self._fresh, "steps": self._schedule.steps}

    def state(self, move: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        own = self._scheduler.state_dict() if self._scheduler else {}
        own = {name: value for name, value in own.items() if not callable(value)}  # its constructor makes those again
        return storable({"plan": self._plan, "next": self._next, "scheduler": own}, self._scheduler, move)

    def resume(self, state: dict[str, Any] | None, n_done: int) -> None:
        """Call this once the optimiser has its own state back."""
        if state and state["plan"] == self._plan:
            if self._scheduler:
                self._scheduler.load_state_dict(storable(state["scheduler"], self._scheduler, Tensor.clone))
            self._next = list(state["next"])
            return
        # The rate, the decay or the length may have changed, so go to where a run with today's settings would be.
        for group, fresh in zip(self._optimizer.param_groups, self._fresh, strict=True):
            group.update(fresh)
        for _ in range(n_done):
            self.advance()
