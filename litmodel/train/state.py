"""training_state.pt: what a checkpoint holds besides the result, and whether a run may resume from it."""

import pickle
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from litmodel.errors import LitModelError
from litmodel.model import GPT
from litmodel.train.distributed import shard_like, unshard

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
    trainer: dict[str, Any]  # as `state_of` gives it
    losses: list[float]  # one for each step taken
    val_losses: dict[int, float]  # by step
    identity: dict[str, Any]  # what must be the same for a run to go on from here
    settings: dict[str, Any]  # the command's options
    started: datetime  # when the run first began
    note_on_other_data: str | None  # if there is one, other examples get this warning and are not refused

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
        content = _migrate(content)
        return SavedState(
            folder,
            trainer={name: content[name] for name in ("weights", "adam", "scaler")},
            losses=content["losses"],
            val_losses=content["val_losses"],
            identity=content["identity"],
            settings=content["settings"],
            started=datetime.fromisoformat(content["started"]),
            note_on_other_data=content.get("note_on_other_data"),
        )

    def check(self, identity: dict[str, Any], settings: dict[str, Any], steps: int, way_out: str) -> None:
        """Refuse to go on with a run that is not the one that was saved, and name the setting that differs."""
        before = self.identity  # from Python, it lacks the settings that were left at their defaults
        changed = [name for name, now in identity.items() if before.get(name, now) != now]
        if other := [name for name in changed if name not in ("data", "rows")]:
            cause = _HASHES.get(other[0]) or f"{other[0]} was {before[other[0]]}, and is now {identity[other[0]]}"
            raise LitModelError(f"Cannot resume: {cause}. {way_out}.")
        if changed and self.note_on_other_data:
            differ = f"The examples differ from those that {self.folder} was trained on"
            warnings.warn(f"{differ}. {self.note_on_other_data}", stacklevel=2)
        elif changed:
            raise LitModelError(f"Cannot resume: {self._why_data_differs(settings)}. {way_out}.")
        if (n_done := len(self.losses)) > steps:
            too_short = f"{n_done} steps are done, and the run now has only {steps}"
            raise LitModelError(f"Cannot resume: {too_short}. Raise train.epochs or train.max_steps.")

    def _why_data_differs(self, settings: dict[str, Any]) -> str:
        then, now = _flat(self.settings), _flat(settings)
        names = [name for name in _DATA_SETTINGS if then.get(name) != now.get(name)]
        changes = "".join(f"; {name} was {then.get(name)}, and is now {now.get(name)}" for name in names)
        return f"the rows of data are not the same{changes}"


def _migrate(content: dict[str, Any]) -> dict[str, Any]:
    """What any release stored, in today's form. Nothing else knows that there were other forms.

    Release b74bbfe wrote today's form. Release 5871a5b recorded neither its settings nor when it began.
    """
    if "settings" in content:
        return content
    note = (
        "An earlier release wrote it, and prepared some rows differently. "
        "If your data and settings are the same, nothing is wrong."
    )
    return content | {
        "identity": {"objective": "sft", "loss_fn": None} | content["identity"],  # it had no others
        "settings": {"train": {}},
        "started": datetime.now().isoformat(),
        "note_on_other_data": note,
    }


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {f"train.{name}": value for name, value in settings["train"].items()}


class TrainerParts(Protocol):
    """The parts of a `Trainer` that a checkpoint saves and restores."""

    fabric: Fabric
    model: GPT
    trained: dict[str, nn.Parameter]  # by name
    optimizer: Any
    scaler: Any  # None, unless the run is in fp16


def state_of(trainer: TrainerParts) -> dict[str, Any]:
    """All that a step changes, unsharded and by parameter name, so any number of processes can resume from it."""
    moments = trainer.optimizer.state
    return {
        "weights": gather(trainer, trainer.trained),
        "adam": {name: gather(trainer, moments.get(parameter, {})) for name, parameter in trainer.trained.items()},
        "scaler": trainer.scaler.state_dict() if trainer.scaler else None,
    }


@torch.no_grad()
def load_state(trainer: TrainerParts, state: dict[str, Any]) -> None:
    for name, parameter in trainer.trained.items():
        parameter.copy_(shard_like(parameter, state["weights"][name]))
        moments = state["adam"][name]
        trainer.optimizer.state[parameter] = {key: shard_like(parameter, value) for key, value in moments.items()}
    if trainer.scaler and state["scaler"]:
        trainer.scaler.load_state_dict(state["scaler"])


def gather(trainer: TrainerParts, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole copies, on the first process's CPU. Every process must call this."""
    device = "cpu" if trainer.fabric.is_global_zero else "meta"
    return {name: unshard(tensor.detach()).to(device) for name, tensor in tensors.items()}
