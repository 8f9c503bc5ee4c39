"""A run's folder: its checkpoints, resuming from one, and its result.

```
settings.yaml     what --config takes to repeat or resume the run
step-000100/      a checkpoint: a result that runs as it is, plus training_state.pt
final/            the result
logs/             losses
previous-1/       an earlier run that was started in the same folder
```
"""

import copy
import itertools
import pickle
import re
import shutil
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import yaml
from torch import Tensor, nn

from litmodel.checkpoint import save
from litmodel.checkpoint.load import Checkpoint
from litmodel.errors import LitModelError
from litmodel.files import new_folder
from litmodel.model import GPT
from litmodel.tokenizer import Tokenizer
from litmodel.train.batches import Schedule
from litmodel.train.distributed import shard_like, total, unshard
from litmodel.train.logging import say
from litmodel.train.settings import RunArgs

if TYPE_CHECKING:
    from litmodel.train.trainer import Trainer

FORMAT_VERSION = 1
_STATE = "training_state.pt"


class OutDir:
    """Every process has one, and only the first writes.

    Args:
        base: The model that is trained from.
        identity: What must be the same for a checkpoint to be one of this run.
        settings: The command's options besides `run`, for settings.yaml.
    """

    def __init__(
        self,
        run: RunArgs,
        schedule: Schedule,
        base: Checkpoint,
        tokenizer: Tokenizer,
        *,
        identity: dict[str, Any],
        settings: dict[str, Any],
    ) -> None:
        self.path = Path(str(run.out_dir)).expanduser()
        self.final, self.logs, self.settings = self.path / "final", self.path / "logs", self.path / "settings.yaml"
        self.base, self.tokenizer = base, tokenizer
        self._identity = identity | {"seed": run.seed, "train.global_batch_size": schedule.batch_size}
        self._options = settings | asdict(replace(run, resume=False))
        self._keep = run.train.keep_checkpoints
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LitModelError(f"Cannot use {self.path} as out_dir: {error.strerror}.") from error
        # Starting a run moves the earlier one aside, which would leave the new result without its base.
        if any(base.folder.resolve().is_relative_to(path.resolve()) for path in (self.final, *self.checkpoints())):
            raise LitModelError(f"The model {base.folder} is a result in {self.path}. Choose another out_dir.")

        self._resumed = self._state_to_resume(schedule.steps) if run.resume else {}
        self.losses: list[float] = self._resumed.get("losses", [])  # one for each step taken
        self.val_losses: dict[int, float] = self._resumed.get("val_losses", {})  # by step
        self.is_finished = len(self.losses) == schedule.steps and self.final.exists()
        if self.is_finished:
            say("That run has already finished.")

    def checkpoint(self, step: int) -> Path:
        return self.path / f"step-{step:06d}"

    def checkpoints(self) -> list[Path]:
        """Oldest first. One appears under its name only when it is whole."""
        found = [path for path in self.path.iterdir() if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def start(self, trainer: "Trainer") -> int:
        """Make way for the run, and restore the trainer if it resumes. Returns how many steps are done."""
        fabric, n_done = trainer.fabric, len(self.losses)
        if total(fabric, n_done != fabric.broadcast(n_done)):  # this also makes everyone wait before anything moves
            raise LitModelError(f"The machines see different checkpoints in {self.path}. They must share that folder.")
        self._writes = fabric.is_global_zero
        if self._writes:
            self._move_earlier_run_aside()
        if self._resumed:
            load_state(trainer, self._resumed)
        return n_done

    def save_checkpoint(self, trainer: "Trainer", step: int) -> None:
        history = {"losses": self.losses, "val_losses": self.val_losses, "identity": self._identity}
        state = state_of(trainer)
        if self._writes:
            with new_folder(self.checkpoint(step)) as folder:
                self._write_result(trainer.model, state["weights"], folder)
                with (folder / _STATE).open("wb") as file:
                    torch.save({"format_version": FORMAT_VERSION} | state | history, file)
            for old in self.checkpoints()[: -self._keep] if self._keep else []:
                # Renamed first, so that half a checkpoint is never left under a checkpoint's name.
                shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial-old")))
        trainer.fabric.barrier()

    def save_result(self, trainer: "Trainer") -> None:
        weights = _gather(trainer, trainer.trained)
        if self._writes:
            with new_folder(self.final) as folder:
                self._write_result(trainer.model, weights, folder)

    def stop(self, step: int, signals: list[int]) -> NoReturn:
        """Exit as a program that a signal ended does. The first process alone reports a failure."""
        say(f"Saved {self.checkpoint(step)}. To go on, run the same command with --resume true.")
        number = signals[0] if signals else signal.SIGTERM
        raise SystemExit(128 + number if self._writes else 0)

    def set_aside_diverged(self, cause: Exception) -> str:
        """Keep `--resume` away from weights that gave no finite loss, and return what to tell the user."""
        if not self._writes:
            raise SystemExit(0) from None  # the first process says why, and fails
        step = len(self.losses)
        if (path := self.checkpoint(step)).exists():
            names = (self.path / f"diverged-{path.name}{'-again' * n}" for n in itertools.count())
            path.rename(next(name for name in names if not name.exists()))
        good = self.checkpoints()
        kept = f"The last good checkpoint is {good[-1]}" if good else "None was saved"
        return f"{cause} after step {step}. {kept}. Try a lower --train.lr, or --precision 32-true."

    def _write_result(self, model: GPT, weights: dict[str, Tensor], folder: Path) -> None:
        """Save through a bare copy that holds only what was trained, as the real model may be wrapped or sharded."""
        with torch.device("meta"):
            bare = type(model)(copy.copy(model.config)).requires_grad_(False)
        for name, weight in weights.items():
            path, _, kind = name.rpartition(".")
            setattr(bare.get_submodule(path), kind, nn.Parameter(weight))
        if model.config.tie_embeddings:
            bare.lm_head.weight = bare.wte.weight
        save.save_result(bare, self.base, self.tokenizer, folder)

    def _move_earlier_run_aside(self) -> None:
        """So that nothing here is stale, and nothing is lost."""
        for leftover in self.path.glob(".*.partial-*"):  # of a run that was killed while it saved
            shutil.rmtree(leftover)
        text = yaml.safe_dump(self._options, sort_keys=False, allow_unicode=True).encode()
        earlier = [self.final]
        if not self._resumed:
            earlier += [*self.checkpoints(), *self.path.glob("diverged-step-*")]
            if self.settings.exists() and (self.logs.exists() or self.settings.read_bytes() != text):
                earlier += [self.logs, self.settings]
        if earlier := [path for path in earlier if path.exists()]:
            aside = next(path for n in itertools.count(1) if not (path := self.path / f"previous-{n}").exists())
            aside.mkdir()
            for path in earlier:
                path.rename(aside / path.name)
            print(f"Moved the earlier results to {aside}", file=sys.stderr)
        self.settings.write_bytes(text)

    def _state_to_resume(self, steps: int) -> dict[str, Any]:
        """That of the newest checkpoint, which must be one of this run."""
        if not (checkpoints := self.checkpoints()):
            say(f"There is no checkpoint in {self.path} yet, so the run starts from the beginning.")
            return {}
        file = checkpoints[-1] / _STATE
        try:
            state = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
            version = state["format_version"]
        except (OSError, RuntimeError, ValueError, EOFError, KeyError, pickle.UnpicklingError) as error:
            way_out = "Move that checkpoint away to resume from the one before it"
            raise LitModelError(f"{file} is missing or damaged. {way_out}.") from error
        if version != FORMAT_VERSION:
            raise LitModelError(f"{file} has format version {version}; this litmodel reads {FORMAT_VERSION}. Upgrade.")
        for name, now in self._identity.items():
            if (then := state["identity"].get(name, now)) != now:
                change = (
                    "the rows of data are not the same" if name == "data" else f"{name} was {then}, and is now {now}"
                )
                raise LitModelError(f"Cannot resume: {change}. Use --config {self.settings} --resume true.")
        if (n_done := len(state["losses"])) > steps:
            raise LitModelError(f"Cannot resume: {n_done} steps are done, and the run now has only {steps}.")
        return state


def state_of(trainer: "Trainer") -> dict[str, Any]:
    """All that a step changes, unsharded and by parameter name, so any number of processes can resume from it."""
    moments = trainer.optimizer.state
    return {
        "weights": _gather(trainer, trainer.trained),
        "adam": {name: _gather(trainer, moments.get(parameter, {})) for name, parameter in trainer.trained.items()},
        "scaler": trainer.scaler.state_dict() if trainer.scaler else None,
    }


@torch.no_grad()
def load_state(trainer: "Trainer", state: dict[str, Any]) -> None:
    for name, parameter in trainer.trained.items():
        parameter.copy_(shard_like(parameter, state["weights"][name]))
        moments = state["adam"][name]
        trainer.optimizer.state[parameter] = {key: shard_like(parameter, value) for key, value in moments.items()}
    if trainer.scaler and state["scaler"]:
        trainer.scaler.load_state_dict(state["scaler"])


def _gather(trainer: "Trainer", tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole copies, on the first process's CPU. Every process must call this."""
    device = "cpu" if trainer.fabric.is_global_zero else "meta"
    return {name: unshard(tensor.detach()).to(device) for name, tensor in tensors.items()}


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


def absolute(name: str | None) -> str | None:
    """A path that holds from any folder. A Hub id stays as it is."""
    return str(path.resolve()) if name and (path := Path(name).expanduser()).exists() else name
