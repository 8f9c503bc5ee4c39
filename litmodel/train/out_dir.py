"""A run's folder.

```
settings.yaml     what --config takes to repeat or resume the run
step-000100/      a checkpoint: a result that runs as it is, plus training_state.pt
final/            the result
logs/             losses
previous-1/       an earlier run that was started in the same folder
```
"""

import itertools
import pickle
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml

from litmodel.checkpoint.atomic import new_folder
from litmodel.errors import LitModelError

FORMAT_VERSION = 1
_STATE = "training_state.pt"


class OutDir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.final, self.logs, self.settings = self.path / "final", self.path / "logs", self.path / "settings.yaml"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LitModelError(f"Cannot use {self.path} as out_dir: {error.strerror}.") from error

    def checkpoint(self, step: int) -> Path:
        return self.path / f"step-{step:06d}"

    def checkpoints(self) -> list[Path]:
        """Oldest first. One appears under its name only when it is whole."""
        found = [path for path in self.path.iterdir() if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def require_outside(self, folder: Path) -> None:
        """Starting a run moves the earlier one aside, which would leave the new result without its base."""
        if any(folder.resolve().is_relative_to(path.resolve()) for path in (self.final, *self.checkpoints())):
            raise LitModelError(f"The model {folder} is a result in {self.path}. Choose another out_dir.")

    def start(self, settings: dict[str, Any], resuming: bool) -> None:
        """Clear the way, so that nothing here is stale, and lose nothing by it."""
        for leftover in self.path.glob(".*.partial-*"):  # of a run that was killed while it saved
            shutil.rmtree(leftover)
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode()
        earlier = [self.final]
        if not resuming:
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

    def save(self, step: int, write_result: Callable[[Path], None], state: dict[str, Any], keep: int | None) -> None:
        with new_folder(self.checkpoint(step)) as folder:
            write_result(folder)
            with (folder / _STATE).open("wb") as file:
                torch.save({"format_version": FORMAT_VERSION} | state, file)
        for old in self.checkpoints()[:-keep] if keep else []:
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial-old")))  # never half a checkpoint by its name

    def discredit(self, step: int) -> None:
        """Keep `--resume` away from a checkpoint whose weights turned out to give no finite loss."""
        if (path := self.checkpoint(step)).exists():
            names = (self.path / f"diverged-{path.name}{'-again' * n}" for n in itertools.count())
            path.rename(next(name for name in names if not name.exists()))

    def newest_state(self) -> dict[str, Any] | None:
        if not (checkpoints := self.checkpoints()):
            return None
        file = checkpoints[-1] / _STATE
        try:
            state = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
            version = state["format_version"]
        except (OSError, RuntimeError, ValueError, EOFError, KeyError, pickle.UnpicklingError) as error:
            way_out = "Move that checkpoint away to resume from the one before it"
            raise LitModelError(f"{file} is missing or damaged. {way_out}.") from error
        if version != FORMAT_VERSION:
            raise LitModelError(f"{file} has format version {version}; this litmodel reads {FORMAT_VERSION}. Upgrade.")
        return state
