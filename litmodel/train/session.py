"""Running the loop from first step to last: validating, logging, saving, stopping and resuming."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from litmodel.checkpoint.atomic import new_folder
from litmodel.errors import LitModelError
from litmodel.train.display import Bar, loss_curve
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
    write_result: Callable[[Path], None]
    identity: dict[str, Any]  # what must be the same for a checkpoint to be one of this run

    def __post_init__(self) -> None:
        self.losses: list[float] = []  # one for each step taken
        self.val_losses: dict[int, float] = {}

    def restore(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state)
        self.losses, self.val_losses = state["losses"], state["val_losses"]
        print(f"Resuming after step {len(self.losses)}", file=sys.stderr)

    def run(self) -> None:
        try:
            with Bar(len(self.losses), self.schedule.steps) as bar, _deferred_signals() as received:
                self._train(bar, received)
        except Diverged as error:
            self.out.discredit(len(self.losses))  # these are the weights that gave it
            kept = [f"The last good checkpoint is {path}" for path in self.out.checkpoints()[-1:]] or ["None was saved"]
            advice = "Try a lower --train.lr, or --precision 32-true"
            raise Diverged(f"{error} after step {len(self.losses)}. {kept[0]}. {advice}.") from None
        finally:
            for logger in self.loggers:
                logger.finalize("finished")
                if finish := getattr(logger.experiment, "finish", None):  # W&B's run outlives its logger
                    finish()

        with new_folder(self.out.final) as folder:
            self.write_result(folder)
        print(loss_curve(self.losses), file=sys.stderr)
        if self.val_losses:
            before, *_, after = self.val_losses.values()
            print(f"Validation loss: {before:.4f} before, {after:.4f} after", file=sys.stderr)

    def _train(self, bar: Bar, received: list[int]) -> None:
        schedule = self.schedule
        if not self.losses:
            self._validate(bar)
        for step in range(len(self.losses) + 1, schedule.steps + 1):
            started, rows, lr = time.perf_counter(), [self.rows(i) for i in schedule.rows(step)], schedule.lr(step)
            torch.manual_seed(hash((schedule.seed, step)))  # dropout, too, follows from the step's number
            self.losses.append(loss := self.trainer.step(rows, lr))
            rate = sum(len(ids) for ids, _ in rows) / (time.perf_counter() - started)
            self._log(loss=loss, lr=lr, tokens_per_second=rate)
            bar.update(step, f"loss {loss:.3f}  {rate:,.0f} tok/s")

            last = step == schedule.steps
            if last or step % schedule.eval_interval == 0:
                self._validate(bar)
            if last and not self.val_rows:
                self.trainer.validate(rows)  # no later step will notice if this one broke the weights
            if last or received or step % schedule.save_interval == 0:
                self._save()
            if received and not last:
                bar.say(f"Saved {self.out.checkpoint(step)}. To go on, run the same command with --resume true.")
                raise SystemExit(128 + received[0])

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
        state = self.trainer.state_dict() | history
        self.out.save(len(self.losses), self.write_result, state, self.trainer.args.keep_checkpoints)
        for logger in self.loggers:
            logger.save()


def state_to_resume(out: OutDir, identity: dict[str, Any], steps: int) -> dict[str, Any] | None:
    """The newest checkpoint's state, if it belongs to the run that `identity` describes."""
    if (state := out.newest_state()) is None:
        print(f"There is no checkpoint in {out.path} yet, so the run starts from the beginning.", file=sys.stderr)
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
