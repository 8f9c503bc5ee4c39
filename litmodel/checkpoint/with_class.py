"""What a result records of the class that it was made with, and how that is checked. We never run the file.

config.json or adapter_config.json gets the key "model_class", and a format_version that earlier
releases refuse. The class's own tensors lie beside the others, with "model_class." before their names.
"""

import shlex
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from litmodel.checkpoint.families import CLASS_VERSION
from litmodel.checkpoint.hf_config import Settings
from litmodel.checkpoint.weights import ADAPTER_CONFIG, WeightFiles
from litmodel.errors import LitModelError
from litmodel.files import read_json
from litmodel.model import GPT
from litmodel.model_class import ModelClass, tensor_at

KEY = "model_class"
PREFIX = f"{KEY}."


def describe_class(model_class: ModelClass | None, model: GPT) -> Settings:
    if model_class is None:
        return {}
    record = {"name": model_class.name, "file": model_class.file, "sha256": model_class.sha256}
    return {"format_version": CLASS_VERSION, KEY: record | {"config": model_class.own_settings(model.config)}}


def added_tensors(model_class: ModelClass | None, model: GPT) -> dict[str, Tensor]:
    """Copies of them, under the names that they are stored by."""
    names = model_class.added if model_class else ()
    return {PREFIX + name: tensor_at(model, name).detach().to("cpu", copy=True) for name in names}


def read_added(files: WeightFiles) -> dict[str, Tensor]:
    return {name.removeprefix(PREFIX): files.read(name) for name in files.shapes if name.startswith(PREFIX)}


def record_in(settings: Settings, source: str | Path) -> Settings | None:
    """The record in a config.json or an adapter_config.json. Only our own formats have one."""
    if settings.get("format_version") != CLASS_VERSION:
        return None
    record = settings.get(KEY)
    if not (isinstance(record, dict) and isinstance(record.get("name"), str) and type(record.get("config")) is dict):
        raise LitModelError(f"{source} has no valid {KEY!r} in its settings. Mend it or download it again.")
    return record


def require_class(record: Settings | None, given: ModelClass | None, source: str | Path) -> None:
    """Without its class, a result would run as another model."""
    if record is None or (given and given.name == record["name"]):
        return
    name, file = record["name"], record.get("file")
    flag = f"--model_class {shlex.quote(f'{file}:{name}')}" if file else f"--model_class FILE.py:{name}"
    other = f", not {given.name}" if given else ""
    raise LitModelError(
        f"{source} was made with the class {name}{other}. Give {flag}, or in Python model_class={name}."
    )


def note_if_changed(record: Settings, given: ModelClass, source: str | Path) -> None:
    """People edit comments, so this is no reason to refuse."""
    if given.sha256 and record.get("sha256") not in (None, given.sha256):
        change = f"{given.file} has changed since {source} was saved"
        warnings.warn(f"{change}. If {given.name} computes something else now, so does the result.", stacklevel=2)


def own_settings_in(record: Settings | None, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The class's own fields of Config: those that were saved, with the user's on top."""
    if given is not None and not isinstance(given, Mapping):
        raise LitModelError(f"model_config must be a dictionary of the class's own fields, not {given!r}.")
    return {**(record["config"] if record else {}), **(given or {})}


def resumed_from(folder: Path, given: ModelClass | None) -> ModelClass | None:
    """The class of a run that goes on from this checkpoint, with the values that its tensors had there."""
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    record = record_in(read_json(folder / (ADAPTER_CONFIG if is_adapter else "config.json")), folder)
    require_class(record, given, folder)
    if given is None:
        return None
    if record is None:
        raise LitModelError(f"Cannot resume: {folder} was made with no model_class. Leave it out, or start a new run.")
    for name, now in given.own_settings(given.config).items():
        if (then := record["config"].get(name, now)) != now:
            raise LitModelError(f"Cannot resume: model_config's {name} was {then}, and is now {now}. Set it back.")
    note_if_changed(record, given, folder)
    return replace(given, values=read_added(WeightFiles(folder, "adapter_model" if is_adapter else "model")))
