"""The training loop, on Lightning Fabric. It is the same for every method: they differ only in what is trainable."""

import math
import zlib
from collections.abc import Collection, Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from litmodel.errors import LitModelError
from litmodel.model import GPT
from litmodel.train.loss import Loss, Pack, Row, count_targets, micro_batches
from litmodel.train.settings import TrainArgs
from litmodel.train.sharding import is_sharded, laid_out_like, whole

_FILLER: Row = np.array([0, 0]), np.array([False, True])


class Diverged(LitModelError):
    """The loss or its gradient is no longer finite."""


def start_training(model: GPT, part: str, *, seed: int, also: Collection[str] = ()) -> None:
    """In one part of the model, give what a subclass added its starting values, and freeze all that is not trained."""
    module = model.get_submodule(part)
    torch.manual_seed(hash((seed, zlib.crc32(part.encode()))))  # by name, so it does not matter when a part is loaded
    for child in module.modules() if part else [model]:
        if reset := getattr(child, "reset_adapter", None):
            reset()
    for name, parameter in module.named_parameters(prefix=part, recurse=bool(part)):
        parameter.requires_grad_(model.is_trainable(name) or name in also)
        if parameter.requires_grad:
            parameter.data = parameter.data.float()  # in half precision, a small update would round to nothing


def parts(model: GPT) -> list[str]:
    """Each block, each module outside the blocks, and "" for the parameters that the model holds itself."""
    others = [name for name, _ in model.named_children() if name != "blocks"]
    return [f"blocks.{layer}" for layer in range(len(model.blocks))] + others + [""]


class Trainer:
    """A model, its optimiser, and one step of training. Trains the parameters that have `requires_grad`.

    With several processes, each is given the whole batch and takes its own share of the rows.
    """

    def __init__(self, fabric: Fabric, model: GPT, args: TrainArgs) -> None:
        self.fabric, self.model, self.args = fabric, model, args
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
        n_targets = count_targets(rows)  # of the whole step, so that a token weighs the same wherever it runs
        total, packs = torch.zeros((), device=self.fabric.device), list(self._my_share(rows))
        for number, (pack, weight) in enumerate(packs, 1):
            can_wait = number < len(packs) and not is_sharded(self.fabric)  # waiting, FSDP would hold whole gradients
            with self.fabric.no_backward_sync(self.loss, enabled=can_wait):
                loss = self.loss(*pack) * (weight / n_targets)
                self.fabric.backward(loss * self.fabric.world_size)  # gradients are averaged, and we want their sum
            total += loss.detach()
        mean = self.sum(total)

        if self.scaler:  # Fabric's own clipping refuses to unscale for a fused optimiser
            self.scaler.unscale_(self.optimizer.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), self.args.max_norm)
        # In fp16 a gradient overflows now and then by design, and the scaler skips that step.
        if not math.isfinite(mean) or not (self.scaler or math.isfinite(whole(norm))):
            raise Diverged("The loss is not finite" if not math.isfinite(mean) else "The gradient is not finite")
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        return mean

    @torch.no_grad()
    def validate(self, rows: list[Row]) -> float:
        """The mean loss of a target token."""
        self.loss.eval()
        loss = self.sum(sum(self.loss(*pack) * weight for pack, weight in self._my_share(rows))) / count_targets(rows)
        if is_sharded(self.fabric):
            self.loss.reshard()  # what is outside the blocks stays gathered for a backward pass, and none will come
        if not math.isfinite(loss):
            raise Diverged("The loss is not finite")
        return loss

    def sum(self, value: Tensor | float) -> float:
        """Over all the processes."""
        summed: Any = self.fabric.all_reduce(torch.as_tensor(value, dtype=torch.float32), reduce_op="sum")
        return float(summed)

    def _my_share(self, rows: list[Row]) -> Iterator[tuple[Pack, float]]:
        """This process's micro-batches, each with its weight. All must run equally many, so some run a filler."""
        n = self.fabric.world_size
        shares = (micro_batches(rows[rank::n], self.args.micro_batch_size) for rank in range(n))
        for groups in zip_longest(*shares):
            group = groups[self.fabric.global_rank]
            yield Pack.of(group or [_FILLER], self.fabric.device), 1.0 if group else 0.0

    def weights(self) -> dict[str, Tensor]:
        """What is trained, whole, on the first process's CPU. Every process must call this."""
        return {name: self._gather(parameter) for name, parameter in self.trained.items()}

    def state_dict(self) -> dict[str, Any]:
        """All that a step changes, whole and by parameter name, so any number of processes can resume from it."""
        adam = {
            name: {key: self._gather(value) for key, value in self.optimizer.state.get(parameter, {}).items()}
            for name, parameter in self.trained.items()
        }
        return {"weights": self.weights(), "adam": adam, "scaler": self.scaler.state_dict() if self.scaler else None}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self.trained.items():
            parameter.copy_(laid_out_like(parameter, state["weights"][name]))
            moments = state["adam"][name].items()
            self.optimizer.state[parameter] = {key: laid_out_like(parameter, value) for key, value in moments}
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _gather(self, tensor: Tensor) -> Tensor:
        return whole(tensor.detach()).to("cpu" if self.fabric.is_global_zero else "meta")
