"""training_state.pt: what a checkpoint holds besides the result, and whether a run may resume from it."""

import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn
from torch.utils import serialization

from litmodel import methods
from litmodel.config import Config, stock_fields
from litmodel.errors import LitModelError
from litmodel.model import GPT
from litmodel.train.distributed import shard_like, unshard
from litmodel.train.health import History, ValScore
from litmodel.train.optimizers import load_optimizer_state, optimizer_state
from litmodel.train.rates import Rates
from litmodel.train.records import by_flag

FORMAT_VERSION = 2
STATE_FILE = "training_state.pt"

# The settings that decide which examples there are, and the parts of a run's identity that are only hashes.
_DATA_SETTINGS = ("data", "val_data", "val_fraction", "columns", "encoding", "sys_prompt", "train.max_seq_length")
_HASHES = {
    "weights": "the weights or the config.json of the base are not those that the run started from",
    "chat_template": "chat_template is not the one that the run started with",
}


@dataclass(frozen=True)
class SavedState:
    folder: Path  # the checkpoint, whose tokenizer is the one that the run was started with
    trainer: dict[str, Any]  # as `state_of` gives it
    history: History
    checksums: dict[str, int]  # of the files beside the state, by name
    identity: dict[str, Any]  # what must be the same for a run to go on from here
    settings: dict[str, Any]  # the command's options
    validation: str | None  # what its validations were of. Earlier releases did not say
    started: datetime  # when the run first began
    note_on_other_data: str | None  # if there is one, other examples get this warning and are not refused

    @staticmethod
    def read(folder: Path) -> "SavedState":
        file = folder / STATE_FILE
        try:
            with zipfile.ZipFile(file) as archive:  # each tensor in it has a CRC, which torch.load does not check
                if name := archive.testzip():
                    raise ValueError(f"{name} has the wrong CRC")
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
            version = content["format_version"]
        except Exception as error:  # damage can make these two readers raise nearly anything
            raise _damaged(file) from error
        if version not in (1, FORMAT_VERSION):
            raise LitModelError(f"{file} has format version {version}; this litmodel reads {FORMAT_VERSION}. Upgrade.")
        content = _migrate(content)
        if differing := _first_that_differs(folder, content["checksums"]):
            raise _damaged(differing)
        return SavedState(
            folder,
            trainer={name: content[name] for name in ("weights", "optimizer", "rates", "scaler")},
            history=History(
                content["losses"],
                content["val_losses"],
                Counter(content["idle_steps"]),
                content["tokens"],
                content["seconds"],
                {step: ValScore(*score) for step, score in content.get("val_scores", {}).items()},
                content.get("best_step"),
            ),
            checksums=content["checksums"],
            identity=content["identity"],
            settings=content["settings"],
            validation=content.get("validation"),
            started=datetime.fromisoformat(content["started"]),
            note_on_other_data=content.get("note_on_other_data"),
        )

    def has_weights_of(self, result: Path, within: str = ".") -> bool:
        """Whether that folder holds the weights of this checkpoint, or of a folder `within` it, undamaged."""
        files = {Path(name): checksum for name, checksum in self.checksums.items() if name.endswith(".safetensors")}
        weights = {file.name: checksum for file, checksum in files.items() if file.parent == Path(within)}
        return _first_that_differs(result, weights) is None

    def check(self, identity: dict[str, Any], settings: dict[str, Any], base: Config, steps: int, way_out: str) -> None:
        """Refuse to go on with a run that is not the one that was saved, and name the setting that differs."""
        # A call from Python names only those of the method's settings that it gives.
        defaults = _defaults_of(identity["method"], base)
        before, identity = (
            each | {name: default for name, default in defaults.items() if each.get(name) is None}
            for each in (self.identity, identity)
        )
        changed = [name for name, now in identity.items() if before.get(name, now) != now]
        if other := [name for name in changed if name not in ("data", "rows")]:
            cause = _HASHES.get(other[0]) or f"{other[0]} was {before[other[0]]}, and is now {identity[other[0]]}"
            raise LitModelError(f"Cannot resume: {cause}. {way_out}.")
        if changed and self.note_on_other_data:
            differ = f"The examples differ from those that {self.folder} was trained on"
            warnings.warn(f"{differ}. {self.note_on_other_data}", stacklevel=2)
        elif changed:
            raise LitModelError(f"Cannot resume: {self._why_data_differs(settings)}. {way_out}.")
        if (n_done := len(self.history.losses)) > steps:
            too_short = f"{n_done} steps are done, and the run now has only {steps}"
            raise LitModelError(f"Cannot resume: {too_short}. Raise train.epochs or train.max_steps.")

    def changes(self, settings: dict[str, Any]) -> dict[str, str]:
        """For each setting that is not what it was: a phrase that says so."""
        then, now = by_flag(self.settings), by_flag(settings)
        changed = [name for name in now if then.get(name, now[name]) != now[name]]
        return {name: f"{name} was {then[name]}, and is now {now[name]}" for name in changed}

    def _why_data_differs(self, settings: dict[str, Any]) -> str:
        changes = [change for name, change in self.changes(settings).items() if name in _DATA_SETTINGS]
        return "; ".join(["the rows of data are not the same", *changes])


def write_state(state: dict[str, Any], folder: Path) -> None:
    """Into a checkpoint that has all its other files."""
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    checksums = {file.relative_to(folder).as_posix(): _checksum(file) for file in files}
    with_crcs = serialization.config.patch("save.compute_crc32", True)  # type: ignore[attr-defined]
    with (folder / STATE_FILE).open("wb") as file, with_crcs:
        try:
            torch.save({"format_version": FORMAT_VERSION, **state, "checksums": checksums}, file)
        except RuntimeError as error:  # torch raises its own error while it cleans up after the system's
            raise OSError(str(error.__context__ or error).partition("\n")[0]) from error


def _checksum(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while chunk := stream.read(2**24):
            crc = zlib.crc32(chunk, crc)
    return crc


def _first_that_differs(folder: Path, checksums: dict[str, int]) -> Path | None:
    files = {folder / name: checksum for name, checksum in checksums.items()}
    return next((file for file, checksum in files.items() if not file.is_file() or _checksum(file) != checksum), None)


def _damaged(file: Path) -> LitModelError:
    return LitModelError(f"{file} is missing or damaged. Move that checkpoint away to resume from the one before it.")


def _defaults_of(method: str, base: Config) -> dict[str, Any]:
    """The method's own settings, as they come out for this base when none is given."""
    if method not in methods.SUMMARIES:
        return {}
    return methods.settings_of(method, methods.module_of(method).Config(**stock_fields(base)))


def _migrate(content: dict[str, Any]) -> dict[str, Any]:
    """What any release stored, in today's form. Nothing else knows that there were other forms.

    Version 1 knew only AdamW and the cosine, counted neither tokens nor seconds, and on a CPU was 32-true by default.
    In it, release b74bbfe recorded no checksums and no idle steps. Release 5871a5b also lacked its settings and date.
    """
    if content["format_version"] == FORMAT_VERSION:
        return content
    content = {"checksums": {}, "idle_steps": {}, "tokens": None, "seconds": None, "rates": None} | content
    content["optimizer"] = {"by_parameter": content.pop("adam"), "shared": {}, "groups": [], "attributes": {}}
    content["identity"] |= {"optimizer": "torch.optim.AdamW", "lr_scheduler": None, "mixed_by_default": False}
    if "settings" in content:
        return content
    note = (
        "An earlier release wrote it, and prepared some rows differently. "
        "If your data and settings are the same, nothing is wrong."
    )
    return content | {
        "identity": {"objective": "sft", "loss_fn": None} | content["identity"],  # it had no others
        "settings": {},
        "started": datetime.now().isoformat(),
        "note_on_other_data": note,
    }


class TrainerParts(Protocol):
    """The parts of a `Trainer` that a checkpoint saves and restores."""

    fabric: Fabric
    model: GPT
    trained: dict[str, nn.Parameter]  # by name
    optimizer: Any  # Fabric's wrapper of it
    rates: Rates
    scaler: Any  # None, unless the run is in fp16


def state_of(trainer: TrainerParts) -> dict[str, Any]:
    """All that a step changes, unsharded and by parameter name, so any number of processes can resume from it."""
    whole = partial(_whole, trainer)
    return {
        "weights": gather(trainer, trainer.trained),
        "optimizer": optimizer_state(trainer.optimizer.optimizer, trainer.trained, whole),
        "scaler": trainer.scaler.state_dict() if trainer.scaler else None,
    }


@torch.no_grad()
def load_state(trainer: TrainerParts, state: dict[str, Any]) -> None:
    for name, parameter in trainer.trained.items():
        parameter.copy_(shard_like(parameter, state["weights"][name]))
    load_optimizer_state(trainer.optimizer.optimizer, trainer.trained, state["optimizer"])
    if trainer.scaler and state["scaler"]:
        trainer.scaler.load_state_dict(state["scaler"])


def gather(trainer: TrainerParts, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole copies, on the first process's CPU. Every process must call this."""
    return {name: _whole(trainer, tensor) for name, tensor in tensors.items()}


def _whole(trainer: TrainerParts, tensor: Tensor) -> Tensor:
    return unshard(tensor.detach()).to("cpu" if trainer.fabric.is_global_zero else "meta")
