"""A run's folder. One run uses it at a time, and whatever else the user keeps there is left alone.

```
settings.yaml     what --config takes to repeat or resume the run
step-000100/      a checkpoint: a result that runs as it is, plus training_state.pt
final/            the result of the last step
best/             that of the step that validated best
held_out.jsonl    the rows that were held out to validate on
logs/             the table of metrics, and the commit, the versions and the kernels that ran
previous-1/       an earlier run that was started in the same folder
```

A checkpoint has a best/ of its own: the one that there was when it was saved. So a run that resumes from it gets that
one back, whatever happened afterwards. The two share their weights' files.
"""

import glob
import hashlib
import itertools
import re
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Self

import yaml
from filelock import FileLock, Timeout
from torch import Tensor

from litmodel.checkpoint import save
from litmodel.checkpoint.load import Checkpoint
from litmodel.data.sources import IN_MEMORY
from litmodel.errors import LitModelError
from litmodel.files import CannotWrite, new_folder, replace_file, writing
from litmodel.model import GPT
from litmodel.scoring.rewards import RewardFailed
from litmodel.tokenizer import Tokenizer
from litmodel.train import optimizers
from litmodel.train.batches import Schedule
from litmodel.train.card import CARD_FILE, Card
from litmodel.train.distributed import is_first_process, say, total
from litmodel.train.health import Diverged, History, LearnedNothing
from litmodel.train.records import settings_file
from litmodel.train.results import checkpoints_in, has_only_our_files, hidden, is_our_result, share_result
from litmodel.train.settings import RunArgs
from litmodel.train.state import SavedState, TrainerParts, gather, load_state, state_of, write_state

# The names of what we write.
_PARTIAL = re.compile(r"\.(final|best|step-\d{6,})\.partial-(\d+|old)")
_HELD_OUT = ("held_out.jsonl", "litmodel-held_out.jsonl")  # the second, if the user has a file of the first name
_CHECKSUM_FILE = "held_out.sha256"
_OVERWRITTEN = ("csv/version_*", "litmodel-run.json", _CHECKSUM_FILE)  # a run writes these anew, so they make way
_LOGS = ("tensorboard/events.out.tfevents.*", "wandb/*run-*", "wandb/debug*.log", "wandb/latest-run")


def state_to_resume(run: RunArgs) -> SavedState | None:
    """That of the newest checkpoint, if the run is to resume."""
    path = Path(str(run.out_dir)).expanduser()
    if not run.resume:
        return None
    if not (checkpoints := checkpoints_in(path)):
        say(f"There is no checkpoint in {path} yet, so the run starts from the beginning.")
        return None
    return SavedState.read(checkpoints[-1])


class OutDir:
    """Every process has one, and only the first writes. Use it in a `with` block, which holds the folder's lock.

    Args:
        base: The model that is trained from.
        resumed: From `state_to_resume`.
        identity: What must be the same for a checkpoint to be one of this run.
        settings: The command's options besides `run`, for settings.yaml.
        card: Writes the README.md of a result.
        validation: What must be the same for two validations to be compared.
        held_out: The rows that were held out, as JSON Lines.
    """

    def __init__(
        self,
        run: RunArgs,
        schedule: Schedule,
        base: Checkpoint,
        tokenizer: Tokenizer,
        resumed: SavedState | None,
        *,
        identity: dict[str, Any],
        settings: dict[str, Any],
        card: Card,
        validation: str,
        held_out: str = "",
    ) -> None:
        self.path = Path(str(run.out_dir)).expanduser()
        self.final, self.logs, self.settings = self.path / "final", self.path / "logs", settings_file(self.path)
        self.best = self.path / "best"
        self.base, self.tokenizer, self.card, self._resumed = base, tokenizer, card, resumed
        self._validation, self._held_out, self._patience = validation, held_out.encode(), run.eval.patience
        self._identity = identity | {"seed": run.seed, "train.global_batch_size": schedule.batch_size}
        self._identity |= optimizers.identity(run)
        self._options = settings | run.as_settings()
        self._lr_flag = "--optimizer.lr" if run.optimizer and "lr" in run.optimizer.init_args else "--train.lr"
        self._keep, self._steps = run.train.keep_checkpoints, schedule.steps
        self._lock = FileLock(self.path / ".litmodel.lock")  # the system releases it if the process is killed
        self.history = resumed.history if resumed else History()

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if is_first_process():
                self._lock.acquire(blocking=False)
        except Timeout:
            raise LitModelError(f"Another run is using {self.path}. Wait for it, or choose another out_dir.") from None
        except OSError as error:
            raise LitModelError(f"Cannot use {self.path} as out_dir: {error.strerror}.") from error
        try:
            self._check()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def _check(self) -> None:
        checkpoints = checkpoints_in(self.path)
        for path in (self.final, self.best, *self.path.glob("step-" + "[0-9]" * 6)):
            if path.exists() and not is_our_result(path) and (path.is_file() or any(path.iterdir())):
                in_the_way = f"{path} was not written by litmodel, and this run needs such names"
                raise LitModelError(f"{in_the_way}. Move it, or choose another out_dir.")
        # Starting a run moves the earlier one aside, which would leave the new one without what it started from.
        for start in (self.base.folder, Path(self._options.get("model") or self.base.folder)):
            if any(start.resolve().is_relative_to(path.resolve()) for path in (self.final, self.best, *checkpoints)):
                raise LitModelError(f"The model {start} is a result in {self.path}. Choose another out_dir.")
        for name in ("data", "val_data"):
            if self._options.get(name) in [str(file.resolve()) for file in self._earlier_held_out()]:
                cause = f"{name} is {self._options[name]}, which a new run moves aside with the one that wrote it"
                raise LitModelError(f"{cause}. Copy it elsewhere, or choose another out_dir.")
        if self._resumed:
            way_out = f"Use --config {self.settings} --resume true"
            self._resumed.check(self._identity, self._options, self.base.config, self._steps, way_out)

    @property
    def is_finished(self) -> bool:
        """If the result is lost or damaged, it is not, and the run saves it again from the last checkpoint."""
        is_over = len(self.history.losses) == self._steps or self.history.has_stalled(self._patience)
        if self._resumed is None or not is_over or self._validates_differently():
            return False
        has_weights = self._resumed.has_weights_of
        return is_our_result(self.final) and has_weights(self.final) and has_weights(self.best, within="best")

    def _validates_differently(self) -> bool:
        """If so, the figures so far cannot be compared with those to come."""
        if self._resumed is None:
            return False
        if self._resumed.validation is None:  # an earlier release began it
            return bool(self.card.metric) or "val_data" in self._resumed.changes(self._options)
        return self._resumed.validation != self._validation

    def checkpoint(self, step: int) -> Path:
        return self.path / f"step-{step:06d}"

    def start(self, trainer: TrainerParts) -> int:
        """Make way for the run, and restore the trainer if it resumes. Returns how many steps are done."""
        fabric, n_done = trainer.fabric, len(self.history.losses)
        if total(fabric, n_done != fabric.broadcast(n_done)):  # this also makes everyone wait before anything moves
            raise LitModelError(f"The machines see different checkpoints in {self.path}. They must share that folder.")
        self._writes = fabric.is_global_zero
        if self._validates_differently():
            self.history.val_losses, self.history.val_scores, self.history.best_step = {}, {}, None
        if self._writes:
            text = yaml.safe_dump(self._options, sort_keys=False, allow_unicode=True).encode()
            with writing(self.path):
                self._move_earlier_run_aside(text)
            replace_file(self.settings, text)
            if not (self.logs / _CHECKSUM_FILE).exists():
                self._write_held_out()
            if self._resumed and self.history.best_step is not None:
                with new_folder(self.best) as folder:
                    share_result(self._resumed.folder / "best", folder)
        if self._resumed:
            load_state(trainer, self._resumed.trainer)
            trainer.rates.resume(self._resumed.trainer["rates"], n_done)
            say("; ".join([f"Resuming after step {n_done}", *self._resumed.changes(self._options).values()]))
        return n_done

    def _write_held_out(self) -> None:
        """Its checksum goes into the logs, as only that can tell it from a file of the user's."""
        free = [self.path / name for name in _HELD_OUT if not (self.path / name).exists()]
        if self._held_out and free:
            replace_file(free[0], self._held_out)
            replace_file(self.logs / _CHECKSUM_FILE, hashlib.sha256(self._held_out).hexdigest().encode())
            say(f"The held-out rows are in {free[0]}")

    def _earlier_held_out(self) -> list[Path]:
        if self._resumed or not (checksum := self.logs / _CHECKSUM_FILE).is_file():
            return []
        files = [self.path / name for name in _HELD_OUT if (self.path / name).is_file()]
        return [file for file in files if hashlib.sha256(file.read_bytes()).hexdigest() == checksum.read_text()]

    def save_checkpoint(self, trainer: TrainerParts, step: int) -> None:
        history, state = self.history, state_of(trainer)
        if not trainer.fabric.broadcast(self.best.is_dir()):  # the user may have taken it away
            history.best_step = None
        state |= {"losses": history.losses, "val_losses": history.val_losses, "idle_steps": dict(history.idle_steps)}
        state |= {"tokens": history.tokens, "seconds": history.seconds, "rates": trainer.rates.state(Tensor.cpu)}
        state["val_scores"] = {step: tuple(score) for step, score in history.val_scores.items()}
        state |= {"best_step": history.best_step, "validation": self._validation}
        state |= {"identity": self._identity, "settings": self._options}
        state["started"] = (self.tokenizer.now or datetime.now()).isoformat()
        frozen = gather(trainer, save.frozen_in_result(trainer.model, self.base))
        if self._writes:
            with new_folder(self.checkpoint(step)) as folder:
                self._write_result(trainer.model, state["weights"] | frozen, folder)
                if history.best_step is not None:
                    share_result(self.best, folder / "best")
                write_state(state, folder)
            for old in checkpoints_in(self.path)[: -self._keep] if self._keep else []:
                if has_only_our_files(old):
                    shutil.rmtree(hidden(old))
        trainer.fabric.barrier()

    def save_result(self, trainer: TrainerParts) -> None:
        self._save(trainer, self.final, len(self.history.losses))

    def save_best(self, trainer: TrainerParts, step: int) -> None:
        self._save(trainer, self.best, step)
        self.history.best_step = step

    def _save(self, trainer: TrainerParts, target: Path, step: int) -> None:
        weights = gather(trainer, trainer.trained | save.frozen_in_result(trainer.model, self.base))
        if not self._writes:
            return
        replaced = None
        with new_folder(target) as folder:
            self._write_result(trainer.model, weights, folder)
            (folder / CARD_FILE).write_text(self.card.text(folder, self.history, step), encoding="utf-8")
            # The one before goes only now that this one is whole.
            if target.exists() and has_only_our_files(target):
                replaced = hidden(target)
            elif target.exists():
                self._move_aside([target])
        if replaced:
            shutil.rmtree(replaced)

    def stop(self, step: int, signals: list[int]) -> NoReturn:
        """Exit as a program that a signal ended does. The first process alone reports a failure."""
        say(f"Saved {self.checkpoint(step)}. To go on, run the same command with --resume true.")
        number = signals[0] if signals else signal.SIGTERM
        if number == signal.SIGINT and self._writes:
            raise KeyboardInterrupt  # which also leaves a notebook's kernel running
        raise SystemExit(128 + number if self._writes else 0)

    @contextmanager
    def explaining_failure(self, trainer: TrainerParts) -> Iterator[None]:
        """Keep what can be kept of a run that fails, and add to its error how to go on."""
        try:
            yield
        except CannotWrite as error:
            way_out = "Free some space, and add --resume true"
            raise LitModelError(f"{error.cause}. {self._last_checkpoint()}. {way_out}.") from error
        except Diverged as error:
            self._leave_the_error_to_the_first_process()
            raise Diverged(self._after_divergence(error, trainer)) from None
        except LearnedNothing:
            self._leave_the_error_to_the_first_process()
            raise
        except RewardFailed as error:
            step = len(self.history.losses)
            if step and not trainer.fabric.broadcast(self.checkpoint(step).exists()):
                self.save_checkpoint(trainer, step)
            self._leave_the_error_to_the_first_process()
            kept = f" The run is saved in {self.checkpoint(step)}: mend that, and add --resume true." if step else ""
            raise RewardFailed(f"{error}.{kept}") from error.__cause__

    def _leave_the_error_to_the_first_process(self) -> None:
        """For one that all processes meet together. If another failed first, Fabric would end the first unheard."""
        if not self._writes:
            raise SystemExit(0) from None

    def _after_divergence(self, cause: Diverged, trainer: TrainerParts) -> str:
        """Keep `--resume` away from the weights that failed, and return what to tell the user."""
        if not (self.history.has_learned or any(trainer.optimizer.state.values())):
            way_out = "Check the model's weights and any loss_fn, or try --precision 32-true"
            return f"{cause} before any weight has changed. {way_out}."
        step = len(self.history.losses)
        if (path := self.checkpoint(step)).exists():
            names = (self.path / f"diverged-{path.name}{'-again' * n}" for n in itertools.count())
            path.rename(next(name for name in names if not name.exists()))
        way_out = f"Add --resume true, with a lower {self._lr_flag} or --precision 32-true"
        return f"Training diverged. {cause} after step {step}. {self._last_checkpoint()}. {way_out}."

    def _last_checkpoint(self) -> str:
        good = checkpoints_in(self.path)
        return f"The last good checkpoint is {good[-1]}" if good else "No checkpoint was saved"

    def _write_result(self, model: GPT, weights: dict[str, Tensor], folder: Path) -> None:
        save.save_result(save.bare_copy(model, self.base, weights), self.base, self.tokenizer, folder)

    def _move_earlier_run_aside(self, new_settings: bytes) -> None:
        """So that nothing here is stale, and nothing is lost."""
        for path in self.path.iterdir():
            if _PARTIAL.fullmatch(path.name):  # of a run that was killed while it saved
                shutil.rmtree(path)
        # This best/ is from after the last checkpoint of a run that was cut off, or that checkpoint has it too.
        is_passing = self._resumed and not self.final.exists() and not self._validates_differently()
        if is_passing and (self.best / CARD_FILE).exists() and has_only_our_files(self.best):
            shutil.rmtree(hidden(self.best))
        results = [self.final, self.best]
        if not self._resumed:
            results += [*checkpoints_in(self.path), *self.path.glob("diverged-step-*")]
        earlier = list(filter(is_our_result, results))
        if not self._resumed:
            earlier += self._earlier_held_out()
            earlier += [path for pattern in _OVERWRITTEN for path in self.logs.glob(pattern)]
        if not self._resumed and self.settings.exists():
            logs = [path for pattern in _LOGS for path in self.logs.glob(pattern)]
            if earlier or logs or self.settings.read_bytes() != new_settings:
                earlier += [*dict.fromkeys(logs), self.settings]  # last, as it shows that the others are ours
        if earlier:
            self._move_aside(earlier)

    def _move_aside(self, paths: list[Path]) -> None:
        aside = next(path for n in itertools.count(1) if not (path := self.path / f"previous-{n}").exists())
        for path in paths:
            (target := aside / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        print(f"Moved the earlier results to {aside}", file=sys.stderr)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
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


def absolute(name: Any) -> Any:
    """A path or a pattern that holds from any folder. A Hub id stays as it is."""
    if name is None or name == "":
        return name
    if not isinstance(name, str):
        return IN_MEMORY
    path = Path(name).expanduser()
    is_local = path.exists() or Path(str(path).partition(":")[0]).is_dir() or glob.glob(str(path), recursive=True)  # noqa: PTH207
    return str(path.resolve()) if is_local else name
