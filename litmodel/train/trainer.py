"""The training loop. It is the same for every method: they differ only in which parameters are trainable.

    for each step:  take a batch -> loss -> backward -> clip -> optimiser;  now and then, validate and save

Lightning Fabric supplies mixed precision and, with several processes, adds up their gradients. To read this for one
process, take `fabric.setup_*` for thin wrappers, `fabric.backward` for `loss.backward()`, and `distributed.total` for
what it is given.
"""

import copy
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from litmodel.devices import Placement, rounds_inputs
from litmodel.logprobs import pack
from litmodel.methods import reset_adapters, train_only_the_adapter
from litmodel.model import GPT
from litmodel.train import distributed, health
from litmodel.train.batches import Dataset, Schedule
from litmodel.train.health import Diverged
from litmodel.train.logging import Log
from litmodel.train.metric import Metric
from litmodel.train.objectives import SFT, Sums
from litmodel.train.optimizers import make_optimizer
from litmodel.train.out_dir import OutDir, deferred_signals
from litmodel.train.rates import Rates, set_lr
from litmodel.train.settings import RunArgs


class Trainer:
    """Changes those of the model's parameters that have `requires_grad`, so as to minimise `objective`.

    The usual objective is `SFT`, in objectives.py: the cross-entropy of each target token, given those before it.
    """

    def __init__(
        self, fabric: Fabric, model: GPT, objective: SFT, run: RunArgs, schedule: Schedule | None = None
    ) -> None:
        self.fabric, self.model, self.objective, self.run = fabric, model, objective, run
        self.model_with_loss = fabric.setup_module(_ModelWithLoss(model))
        self.trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.schedule = schedule or Schedule(run, n_rows=1, default_lr=1e-3)  # `step` alone needs none
        optimizer = make_optimizer(model, run, self.schedule.peak_lr)  # AdamW, unless the run names another
        self.rates = Rates(optimizer, run, self.schedule)
        self.optimizer: Any = fabric.setup_optimizers(optimizer)
        self.scaler = getattr(fabric.strategy.precision, "scaler", None)  # only fp16 needs its loss scaled
        self.first_norm = health.weight_norm(self.trained.values())

    def fit(self, train: Dataset, val: list[Any], out: OutDir, metric: Metric | None = None) -> None:
        """Train from the first step, or from the checkpoint that `out` resumes, and save the result there."""
        objective, schedule, history = self.objective, self.schedule, out.history
        step = out.start(self)  # how many are done
        log = Log(self.fabric, self.model, objective, self.run, schedule, out)
        prompt = objective.prompt_of((val or train)[0])  # its answer is shown before and after
        first_rows = [train[index] for index in schedule.batch(1)]

        def validate_if_due() -> None:
            if not val or not schedule.validates_after(step) or step in history.val_losses:
                return
            loss = self.validate(val)
            if metric:
                history.val_scores[step] = metric.measure(self.fabric, self.model, step)
            history.val_losses[step] = loss
            log.validation(step)
            if history.is_new_best(step, objective.main_metric):
                health.check_weights(self.first_norm, health.weight_norm(self.trained.values()))
                out.save_best(self, step)

        def is_over() -> bool:
            return step == schedule.steps or history.has_stalled(self.run.eval.patience)

        if step == 0:
            log.show_answer(prompt, "before")
        with out.explaining_failure(self), log, deferred_signals() as signals:
            validate_if_due()
            while not is_over():
                step += 1
                rows = [train[index] for index in schedule.batch(step)]
                lr = self.rates.of(step)  # one for each group of parameters
                torch.manual_seed(hash((schedule.seed, step, self.fabric.global_rank)))  # for dropout
                with log.timed():
                    batch = objective.make_batch(rows, step)  # the rows themselves, unless the objective samples
                    updates = [self.step(batch, lr) for _ in range(objective.n_updates)]
                self.rates.advance()
                metrics = objective.describe(batch) | updates[-1]
                gradient_norms = [update["grad_norm"] for update in updates]
                history.add(metrics[objective.main_metric], gradient_norms, objective.why_idle(batch))
                log.step(step, metrics, lr[0], objective.examples(batch))
                validate_if_due()

                is_stopping = distributed.total(self.fabric, len(signals)) > 0  # Ctrl-C, in any process
                if is_over() or is_stopping or step % schedule.save_interval == 0:
                    self.check_for_divergence(first_rows, batch, history)
                    log.flush()  # first, so that a checkpoint never has steps that the log lacks
                    out.save_checkpoint(self, step)
                if is_stopping and not is_over():
                    out.stop(step, signals)

            history.require_learning()
            out.save_result(self)
        log.show_answer(prompt, "after")
        log.summary()
        log.scores()

    def step(self, batch: list[Any], lr: float | list[float]) -> dict[str, float]:
        """One optimiser step. Returns the batch's mean "loss", its "grad_norm", and the objective's metrics."""
        self.model_with_loss.train()
        count = self.objective.count(batch)  # usually, of its target tokens

        # A batch is too large for one pass, so its micro-batches add up their gradients (gradient accumulation).
        # Each sum is divided by the whole batch's count, so a token weighs the same whichever micro-batch it is in.
        micro_batches = self._my_micro_batches(batch)
        local_metrics: dict[str, Any] = defaultdict(float)
        for number, (items, is_real) in enumerate(micro_batches, start=1):
            is_last = number == len(micro_batches)
            with distributed.syncing_gradients(self.fabric, self.model_with_loss, now=is_last):
                sums = self._forward(items)
                loss = sums["loss"] * (is_real / count)
                self.fabric.backward(loss * self.fabric.world_size)  # processes average, and we want their sum
            for name, value in sums.items():
                local_metrics[name] += value.detach() * (is_real / count)
        metrics = distributed.totals(self.fabric, local_metrics)

        if self.scaler:  # Fabric's own clipping refuses to unscale for a fused optimiser
            self.scaler.unscale_(self.optimizer.optimizer)
        norm = nn.utils.clip_grad_norm_(self.trained.values(), self.run.train.max_norm)
        metrics["grad_norm"] = float(distributed.unshard(norm))
        if not math.isfinite(metrics["loss"]):
            raise Diverged("The loss is not finite")

        set_lr(self.optimizer, lr)
        if self.run.optimizer or self.run.lr_scheduler:
            distributed.share_random_numbers(self.fabric)
        if math.isfinite(metrics["grad_norm"]):
            self.optimizer.step()
        elif self.scaler and self.scaler.get_scale() > 1:
            # In fp16 a gradient overflows now and then by design: skip the step, and lower the scale.
            # AdamW is not left to skip it, as its fused form on mps does so only in the newest torch.
            self.scaler.update()
        else:
            raise Diverged("The gradient is not finite")
        self.optimizer.zero_grad()
        return metrics

    def _forward(self, items: list[Any]) -> Sums:
        """The forward pass of one micro-batch: `objective.loss(model, micro_batch, items)`, inside Fabric's wrapper."""
        micro_batch = pack(self.objective.examples(items), self.fabric.device)
        return self.model_with_loss(lambda: self.objective.loss(self.model, micro_batch, items))

    def validate(self, rows: list[Any]) -> float:
        """The mean loss or, for an objective that samples, the mean reward."""
        batch = self.objective.make_batch(rows, step=0)
        main_metric = self.objective.main_metric
        return self.mean_loss(batch) if main_metric == "loss" else self.objective.describe(batch)[main_metric]

    def check_for_divergence(self, first_rows: list[Any], last_batch: list[Any], history: health.History) -> None:
        """A step sees only the weights from before its update, so those that are about to be saved are tried here."""
        health.check_weights(self.first_norm, health.weight_norm(self.trained.values()))
        if self.objective.main_metric == "loss":  # on the same rows, as others may just be harder
            health.check_loss(history.losses[0], self.mean_loss(first_rows))
        else:
            self.mean_loss(last_batch)  # it need only be finite

    @torch.no_grad()
    def mean_loss(self, batch: list[Any]) -> float:
        self.model_with_loss.eval()
        my_loss = sum(self._forward(items)["loss"] * is_real for items, is_real in self._my_micro_batches(batch))
        mean_loss = distributed.total(self.fabric, my_loss) / self.objective.count(batch)
        if distributed.is_sharded(self.fabric):
            self.model_with_loss.reshard()  # FSDP keeps the head gathered for a backward pass, and none will come
        if not math.isfinite(mean_loss):
            raise Diverged("The loss is not finite")
        return mean_loss

    def _my_micro_batches(self, batch: list[Any]) -> list[tuple[list[Any], bool]]:
        """This process's share. All processes must run as many, so one that is short gets fillers, which weigh 0."""

        def n_tokens_in(item: Any) -> int:
            return sum(len(ids) for ids, _ in self.objective.examples([item]))

        return distributed.my_micro_batches(self.fabric, batch, self.run.train.micro_batch_size, n_tokens_in)


class _ModelWithLoss(nn.Module):
    """DDP, FSDP and autocast do their work around one module's `forward`, so the objective has to run inside one.

    It is given a function, as those wrappers would copy and cast any data that they found among its arguments.
    """

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute_loss: Callable[[], Sums]) -> Sums:
        return compute_loss()


def frozen_copy(model: GPT) -> GPT:
    """A reference model, which training will not change. It shares the frozen weights, and copies the rest.

    A buffer has no gradient, but a model may update it as it trains. So may a class, with a parameter that it froze.
    """
    fixed = getattr(model, "fixed_names", ())
    frozen: list[Tensor] = [p for name, p in model.named_parameters() if not p.requires_grad and name not in fixed]
    frozen += [buffer for name, buffer in model.named_buffers() if ".quantized." in name]
    return copy.deepcopy(model, memo={id(tensor): tensor for tensor in frozen}).requires_grad_(False).eval()


def load_for_training(
    load: Callable[[Placement], GPT], fabric: Fabric, run: RunArgs, also_trained: Collection[str] = ()
) -> GPT:
    """Call `load`, give the adapter its first values, and freeze the base, but for the names in `also_trained`."""

    def prepare(model: GPT, name: str) -> None:
        """For the submodule of this name."""
        torch.manual_seed(hash((run.seed, zlib.crc32(name.encode()))))  # by name, so their order does not matter
        reset_adapters(model.get_submodule(name).modules() if name else [model])
        train_only_the_adapter(model, also_trained, name)

    # This goes one submodule at a time only for FSDP, which shards each block as soon as it is loaded and prepared.
    if distributed.is_sharded(fabric):
        model = load(distributed.Sharded((fabric.device,), fabric, prepare))
    else:
        model = load(Placement((fabric.device,)))
        for layer in range(len(model.blocks)):
            prepare(model, f"blocks.{layer}")
    for name, _ in model.named_children():
        if name != "blocks":
            prepare(model, name)
    prepare(model, "")  # the root module's own parameters, if a subclass has any
    model.kernels, model.activation_checkpointing = run.kernels, run.train.activation_checkpointing
    model.round_inputs = rounds_inputs(run.precision, model)
    return model
