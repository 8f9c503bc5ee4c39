"""A chosen optimiser and scheduler are first tried on a toy, so that what cannot work fails before any model loads."""

import inspect
import math
import warnings

import torch
from torch import Tensor, nn

from litmodel.errors import LitModelError
from litmodel.train.batches import Schedule
from litmodel.train.class_path import ClassChoice
from litmodel.train.optimizers import blaming, load_optimizer_state, make_optimizer, optimizer_state
from litmodel.train.rates import Rates, set_lr
from litmodel.train.settings import RunArgs

# These treat each weight alone, so a slice of a matrix is updated as it would be in the whole.
_SHARDABLE = ("AdamW", "Adam", "Adamax", "NAdam", "RAdam", "Adadelta", "RMSprop", "SGD")
_STEPS = 3  # before the toy's checkpoint, and again after it


def rehearse(run: RunArgs, schedule: Schedule, device: torch.device) -> None:
    """They must take steps, have a rate for every step of the run, and resume exactly."""
    if not (run.optimizer or run.lr_scheduler):
        return
    for choice in filter(None, (run.optimizer, run.lr_scheduler)):
        _require_plain_step(choice)
    if run.optimizer:
        _check_settings(run.optimizer, run)

    n_done = min(_STEPS, schedule.steps // 2)
    after = range(n_done + 1, min(n_done + _STEPS, schedule.steps) + 1)
    unbroken = _Toy(run, schedule, device)
    unbroken.take(range(1, n_done + 1))
    resumed = _Toy(run, schedule, device)
    resumed.resume_from(unbroken, n_done)
    unbroken.take(after)
    resumed.take(after)
    pairs = zip(unbroken.parameters(), resumed.parameters(), strict=True)
    if not all(torch.allclose(one, other, rtol=0, atol=0, equal_nan=True) for one, other in pairs):
        names = " with ".join(choice.name for choice in (run.optimizer, run.lr_scheduler) if choice)
        raise LitModelError(
            f"{names} would not resume exactly: on a toy, the weights differed after a checkpoint. Keep all state "
            "in tensors, numbers, text, lists and dicts, or write state_dict(); and take random numbers from torch."
        )
    if run.lr_scheduler:
        _check_every_rate(run.lr_scheduler, _Toy(run, schedule, device).rates, schedule.steps)


def _require_plain_step(choice: ClassChoice) -> None:
    for name, parameter in list(inspect.signature(choice.cls.step).parameters.items())[1:]:
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            needs = f"its step() needs {name!r}, and training calls it with nothing"
            raise LitModelError(f"{choice.name} cannot be used: {needs}. Choose another {choice.option}.")


def _check_settings(choice: ClassChoice, run: RunArgs) -> None:
    if run.strategy == "fsdp" and choice.name not in [f"torch.optim.{name}" for name in _SHARDABLE]:
        only = f"FSDP gives it only slices of the weights, which suits {', '.join(_SHARDABLE)}"
        raise LitModelError(f"{choice.name} cannot be used with --strategy fsdp: {only}. Use --strategy ddp.")
    if "lr" in choice.arguments and run.train.lr and not issubclass(choice.cls, torch.optim.Muon):
        warnings.warn("train.lr has no effect, as optimizer.lr is given.", stacklevel=2)
    if run.train.weight_decay and "weight_decay" not in choice.parameters:
        warnings.warn(f"{choice.name} takes no weight_decay, so train.weight_decay may have no effect.", stacklevel=2)


def _check_every_rate(choice: ClassChoice, rates: Rates, steps: int) -> None:
    for step in range(1, steps + 1):
        if wrong := [lr for lr in rates.of(step) if not -1e-12 < lr < math.inf]:  # rounding may take a 0 below 0
            raise LitModelError(f"{choice.name} gives step {step} the learning rate {wrong[0]}. Check its arguments.")
        rates.advance()


class _Toy(nn.Module):
    """One block, with a matrix and a bias. Its gradients are random, and follow from the number of the step."""

    def __init__(self, run: RunArgs, schedule: Schedule, device: torch.device) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Linear(64, 96, device=device)
        self.trained = dict(self.named_parameters())
        self.choice = run.optimizer or ClassChoice("optimizer", None)
        self.optimizer = make_optimizer(self, run, schedule.peak_lr)
        self.rates = Rates(self.optimizer, run, schedule)

    def take(self, steps: range) -> None:
        for step in steps:
            torch.manual_seed(step)
            for parameter in self.parameters():
                parameter.grad = torch.randn_like(parameter)
            set_lr(self.optimizer, self.rates.of(step))
            with blaming(self.choice):
                self.optimizer.step()
            self.rates.advance()

    def resume_from(self, other: "_Toy", n_done: int) -> None:
        self.load_state_dict(other.state_dict())
        with blaming(self.choice):
            state = optimizer_state(other.optimizer, other.trained, Tensor.clone)
            load_optimizer_state(self.optimizer, self.trained, state)
        self.rates.resume(other.rates.state(Tensor.clone), n_done)
