"""training_state.pt: what a checkpoint holds besides the result, and whether a run may resume from it."""

import pickle
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from litmodel.errors import LitModelError
from litmodel.train.distributed import shard_like, unshard

if TYPE_CHECKING:
    from litmodel.train.trainer import Trainer

FORMAT_VERSION = 1
STATE_FILE = "training_state.pt"

# The settings that decide which examples there are, and the parts of a run's identity that are only hashes.
_DATA_SETTINGS = ("data", "val_data", "val_fraction", "columns", "encoding", "train.max_seq_length")
_HASHES = {
    "weights": "the weights or the config.json of the base are not those that the run started from",
    "chat_template": "chat_template is not the one that the run started with",
}


@dataclass(frozen=True)
class SavedState:
    folder: Path  # the checkpoint, whose tokenizer is the one that the run was started with
    content: dict[str, Any]

    @staticmethod
    def read(folder: Path) -> "SavedState":
        file = folder / STATE_FILE
        try:
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
            version = content["format_version"]
        except (OSError, RuntimeError, ValueError, EOFError, KeyError, pickle.UnpicklingError) as error:
            way_out = "Move that checkpoint away to resume from the one before it"
            raise LitModelError(f"{file} is missing or damaged. {way_out}.") from error
        if version != FORMAT_VERSION:
            raise LitModelError(f"{file} has format version {version}; this litmodel reads {FORMAT_VERSION}. Upgrade.")
        return SavedState(folder, content)

    @property
    def started(self) -> datetime | None:
        """When the run first began. The first release did not record that, nor the settings."""
        return datetime.fromisoformat(self.content["started"]) if "started" in self.content else None

    def check(self, identity: dict[str, Any], settings: dict[str, Any], steps: int, way_out: str) -> None:
        """Refuse to go on with a run that is not the one that was saved, and name the setting that differs."""
        before = {"objective": "sft", "loss_fn": None} | self.content["identity"]  # the first release had no other
        changed = [name for name, now in identity.items() if before.get(name, now) != now]
        if other := [name for name in changed if name not in ("data", "rows")]:
            cause = _HASHES.get(other[0]) or f"{other[0]} was {before[other[0]]}, and is now {identity[other[0]]}"
            raise LitModelError(f"Cannot resume: {cause}. {way_out}.")
        if changed and "settings" in self.content:
            raise LitModelError(f"Cannot resume: {self._why_data_differs(settings)}. {way_out}.")
        if changed:
            warnings.warn(
                f"The examples differ from those that {self.folder} was trained on. An earlier release wrote it, and "
                "prepared some rows differently. If your data and settings are the same, nothing is wrong.",
                stacklevel=2,
            )
        if (n_done := len(self.content["losses"])) > steps:
            too_short = f"{n_done} steps are done, and the run now has only {steps}"
            raise LitModelError(f"Cannot resume: {too_short}. Raise train.epochs or train.max_steps.")

    def _why_data_differs(self, settings: dict[str, Any]) -> str:
        then, now = _flat(self.content["settings"]), _flat(settings)
        names = [name for name in _DATA_SETTINGS if then.get(name) != now.get(name)]
        changes = "".join(f"; {name} was {then.get(name)}, and is now {now.get(name)}" for name in names)
        return f"the rows of data are not the same{changes}"


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {f"train.{name}": value for name, value in settings["train"].items()}


def state_of(trainer: "Trainer") -> dict[str, Any]:
    """All that a step changes, unsharded and by parameter name, so any number of processes can resume from it."""
    moments = trainer.optimizer.state
    return {
        "weights": gather(trainer, trainer.trained),
        "adam": {name: gather(trainer, moments.get(parameter, {})) for name, parameter in trainer.trained.items()},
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


def gather(trainer: "Trainer", tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole copies, on the first process's CPU. Every process must call this."""
    device = "cpu" if trainer.fabric.is_global_zero else "meta"
    return {name: unshard(tensor.detach()).to(device) for name, tensor in tensors.items()}
