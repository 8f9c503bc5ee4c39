"""The training loop, on Lightning Fabric. It is the same for every method: they differ only in what is trainable."""

import math
from functools import partial
from typing import Any

import torch
from lightning.fabric import Fabric
from torch.utils.checkpoint import checkpoint

from litmodel.errors import LitModelError
from litmodel.model import GPT
from litmodel.train.loss import Loss, Pack, Row, count_targets, micro_batches
from litmodel.train.settings import TrainArgs


class Diverged(LitModelError):
    """The loss or its gradient is no longer finite."""


class Trainer:
    """A model, its optimiser, and one step of training. Trains the parameters that have `requires_grad`."""

    def __init__(self, fabric: Fabric, model: GPT, args: TrainArgs) -> None:
        self.fabric, self.model, self.args = fabric, model, args
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()  # in half precision, a small update would round to nothing
        if args.activation_checkpointing:
            for block in model.blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

        self.loss = fabric.setup_module(Loss(model))
        self.trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        groups = [
            {"params": [p for p in self.trained.values() if p.ndim > 1], "weight_decay": args.weight_decay},
            {"params": [p for p in self.trained.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer: Any = fabric.setup_optimizers(torch.optim.AdamW(groups, fused=True))
        self.scaler = getattr(fabric.strategy.precision, "scaler", None)  # fp16 only

    def step(self, rows: list[Row], lr: float) -> float:
        """Learn from one global batch, and return its mean loss."""
        self.loss.train()
        n_targets = count_targets(rows)  # of the whole step, so that a token weighs the same in any micro-batch
        total = torch.zeros((), device=self.fabric.device)
        for group in micro_batches(rows, self.args.micro_batch_size):
            loss = self.loss(*Pack.of(group, self.fabric.device)) / n_targets
            self.fabric.backward(loss)
            total += loss.detach()

        norm = self.fabric.clip_gradients(
            self.loss, self.optimizer, max_norm=self.args.max_norm, error_if_nonfinite=False
        )
        # In fp16 a gradient overflows now and then by design, and the scaler skips that step.
        if not math.isfinite(total) or not (self.scaler or norm is None or math.isfinite(norm)):
            raise Diverged("The loss is not finite" if not math.isfinite(total) else "The gradient is not finite")
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(total)

    @torch.no_grad()
    def validate(self, rows: list[Row]) -> float:
        """The mean loss of a target token."""
        self.loss.eval()
        packs = (Pack.of(group, self.fabric.device) for group in micro_batches(rows, self.args.micro_batch_size))
        loss = float(sum(self.loss(*pack) for pack in packs)) / count_targets(rows)
        if not math.isfinite(loss):
            raise Diverged("The loss is not finite")
        return loss

    def state_dict(self) -> dict[str, Any]:
        """All that a step changes, by parameter name."""
        return {
            "weights": {name: parameter.detach() for name, parameter in self.trained.items()},
            "adam": {name: self.optimizer.state.get(parameter, {}) for name, parameter in self.trained.items()},
            "scaler": self.scaler.state_dict() if self.scaler else None,
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self.trained.items():
            parameter.copy_(state["weights"][name])
            moments = state["adam"][name].items()
            self.optimizer.state[parameter] = {key: value.to(parameter.device, copy=True) for key, value in moments}
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
