"""Running the loop from first step to last: validating, logging, saving, stopping and resuming."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from litmodel.checkpoint.atomic import new_folder
from litmodel.errors import LitModelError
from litmodel.train.display import Bar, loss_curve, say
from litmodel.train.flops import utilisation
from litmodel.train.loop import Diverged, Trainer
from litmodel.train.loss import Row
from litmodel.train.out_dir import OutDir
from litmodel.train.schedule import Schedule


@dataclass
class Session:
    trainer: Trainer
    schedule: Schedule
    rows: Callable[[int], Row]
    val_rows: list[Row]
    out: OutDir
    loggers: list[Any]
    write_result: Callable[[dict[str, Tensor], Path], None]  # given the trained weights
    identity: dict[str, Any]  # what must be the same for a checkpoint to be one of this run

    def __post_init__(self) -> None:
        self.writes = self.trainer.fabric.is_global_zero  # only the first process touches the disk
        self.losses: list[float] = []  # one for each step taken
        self.val_losses: dict[int, float] = {}

    def restore(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state)
        self.losses, self.val_losses = state["losses"], state["val_losses"]
        say(f"Resuming after step {len(self.losses)}")

    def run(self) -> None:
        try:
            with Bar(len(self.losses), self.schedule.steps) as bar, _deferred_signals() as received:
                self._train(bar, received)
        except Diverged as error:
            if not self.writes:
                raise SystemExit(0) from None  # the first process says why, and fails
            self.out.discredit(len(self.losses))  # these are the weights that gave it
            kept = [f"The last good checkpoint is {path}" for path in self.out.checkpoints()[-1:]] or ["None was saved"]
            advice = "Try a lower --train.lr, or --precision 32-true"
            raise Diverged(f"{error} after step {len(self.losses)}. {kept[0]}. {advice}.") from None
        finally:
            for logger in self.loggers:
                logger.finalize("finished")
                if finish := getattr(logger.experiment, "finish", None):  # W&B's run outlives its logger
                    finish()

        weights = self.trainer.weights()
        if self.writes:
            with new_folder(self.out.final) as folder:
                self.write_result(weights, folder)
        say(loss_curve(self.losses))
        if self.val_losses:
            before, *_, after = self.val_losses.values()
            say(f"Validation loss: {before:.4f} before, {after:.4f} after")

    def _train(self, bar: Bar, received: list[int]) -> None:
        schedule = self.schedule
        if not self.losses:
            self._validate(bar)
        for step in range(len(self.losses) + 1, schedule.steps + 1):
            started, rows, lr = time.perf_counter(), [self.rows(i) for i in schedule.rows(step)], schedule.lr(step)
            torch.manual_seed(
                hash((schedule.seed, step, self.trainer.fabric.global_rank))
            )  # dropout, too, follows from the step's number
            self.losses.append(loss := self.trainer.step(rows, lr))
            seconds, lengths = time.perf_counter() - started, [len(ids) for ids, _ in rows]
            rate, mfu = sum(lengths) / seconds, utilisation(self.trainer, lengths, seconds)
            self._log(loss=loss, lr=lr, tokens_per_second=rate, **({"mfu": mfu} if mfu else {}))
            bar.update(step, f"loss {loss:.3f}  {rate:,.0f} tok/s" + (f"  MFU {mfu:.0%}" if mfu else ""))

            last = step == schedule.steps
            if last or step % schedule.eval_interval == 0:
                self._validate(bar)
            if last and not self.val_rows:
                self.trainer.validate(rows)  # no later step will notice if this one broke the weights
            stopping = self.trainer.sum(bool(received)) > 0  # a signal to any process stops them all at this step
            if last or stopping or step % schedule.save_interval == 0:
                self._save()
            if stopping and not last:
                bar.say(f"Saved {self.out.checkpoint(step)}. To go on, run the same command with --resume true.")
                raise SystemExit(128 + [*received, signal.SIGTERM][0] if self.writes else 0)

    def _validate(self, bar: Bar) -> None:
        if self.val_rows:
            self.val_losses[len(self.losses)] = loss = self.trainer.validate(self.val_rows)
            self._log(val_loss=loss)
            bar.say(f"step {len(self.losses)}: validation loss {loss:.4f}")

    def _log(self, **metrics: float) -> None:
        for logger in self.loggers:
            logger.log_metrics(metrics, step=len(self.losses))

    def _save(self) -> None:
        history = {"losses": self.losses, "val_losses": self.val_losses, "identity": self.identity}
        state = self.trainer.state_dict()
        if self.writes:
            write = partial(self.write_result, state["weights"])
            self.out.save(len(self.losses), write, state | history, self.trainer.args.keep_checkpoints)
        self.trainer.fabric.barrier()
        for logger in self.loggers:
            logger.save()


def state_to_resume(out: OutDir, identity: dict[str, Any], steps: int) -> dict[str, Any] | None:
    """The newest checkpoint's state, if it belongs to the run that `identity` describes."""
    if (state := out.newest_state()) is None:
        say(f"There is no checkpoint in {out.path} yet, so the run starts from the beginning.")
        return None
    for name, now in identity.items():
        if (then := state["identity"].get(name, now)) != now:
            change = (
                f"the rows of {name} are not the same" if name == "data" else f"{name} was {then}, and is now {now}"
            )
            raise LitModelError(f"Cannot resume: {change}. Use --config {out.settings} --resume true.")
    if len(state["losses"]) > steps:
        raise LitModelError(f"Cannot resume: {len(state['losses'])} steps are done, and the run now has only {steps}.")
    return state


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, so that the step can be finished and saved. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
