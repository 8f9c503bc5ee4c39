"""`litmodel.finetune` and `litmodel.pretrain`: the training commands as functions."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
import yaml

from litmodel import methods
from litmodel.config import DEFAULT_MODEL, Config, own_fields
from litmodel.errors import LitModelError
from litmodel.files import read_text
from litmodel.model import GPT
from litmodel.train import finetune as finetuning
from litmodel.train import pretrain as pretraining
from litmodel.train.settings import (
    PRETRAINING_DECAY,
    DataArgs,
    EvalArgs,
    ObjectiveArgs,
    RunArgs,
    TextArgs,
    TrainArgs,
    check_types,
)

Function = Callable[..., Any] | str


def finetune(
    source: str | Path = DEFAULT_MODEL,
    *,
    method: str = "lora",
    data: str | Path | Iterable[Any] | None = None,
    objective: str = "sft",
    reward: Function | list[Function] | None = None,
    loss_fn: Function | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    dry_run: bool = False,
    model_class: type[GPT] | str | None = None,
    model_config: dict[str, Any] | None = None,
    **options: Any,
) -> Path | None:
    """Finetune a model, or go on from an adapter, and return the folder of the result. A dry run returns None.

    Args:
        source: A folder or a Hub id.
        method: lora, adapter, adapter_v2 or full.
        data: What `--data` takes, a list of rows, or a `datasets.Dataset`. So does `val_data`.
        objective: sft, dpo or grpo.
        reward: For grpo: `reward(prompts=, completions=, **columns)` gives a number for each. A list is summed.
        loss_fn: In place of sft's loss: `loss_fn(model, micro_batch)` gives one for each target, or their mean.
        model_class: Your own subclass of GPT, or FILE.py:NAME. The method goes on top of it.
        model_config: Values for the fields that it adds to Config.
        options: Any other flag of the command, by its name: `out_dir="out/mine", lora_r=16, train={"lr": 1e-4}`.
            `optimizer` and `lr_scheduler` take a class, its path, or `{"class_path": ..., "init_args": {...}}`.
            The `metric` in `eval` may be a function.
    """
    given = _paths_as_text(options | {"data": data, "objective": objective, "reward": reward, "loss_fn": loss_fn})
    classes = DataArgs, ObjectiveArgs, RunArgs
    of_method = [] if method == "full" else own_fields(methods.module_of(method).Config)
    _refuse_unknown(given, [*of_method, *(name for each in classes for name in _names(each))], "")
    data_args, objective_args, run = _make(DataArgs, given), _make(ObjectiveArgs, given), _run(given)
    settings = {name: given[name] for name in of_method if name in given}
    if settings:
        check_types(methods.module_of(method).Config, settings, "")

    with _training():
        return finetuning.finetune(
            os.fspath(source),
            method=method,
            settings=settings,
            data=data_args,
            objective=objective_args,
            run=run,
            quantize=quantize,
            revision=revision,
            dry_run=dry_run,
            model_class=model_class,
            model_config=model_config,
        )


def pretrain(
    source: str | Path | None = None,
    *,
    shape: Mapping[str, Any] | Config | str | Path | None = None,
    tokenizer: str | Path | None = None,
    data: str | Path | list[str | Path] | None = None,
    revision: str | None = None,
    model_class: type[GPT] | str | None = None,
    model_config: dict[str, Any] | None = None,
    **options: Any,
) -> Path:
    """Train a model on plain text, from random weights or from a checkpoint, and return the folder of the result.

    Args:
        source: A folder or a Hub id to continue. Or give a shape.
        shape: That of a new model: a `Config`, a dictionary of its fields, or a YAML file of them.
        tokenizer: A folder, a Hub id, or "bytes". By default the source's, or the default model's.
        data: What `--data` takes: a file, a folder, a pattern or a Hub data set, or a list of them.
        model_class: Your own subclass of GPT, or FILE.py:NAME.
        model_config: Values for the fields that it adds to Config.
        options: Any other flag of the command, by its name: `out_dir="out/mine", train={"max_steps": 100}`.
    """
    given = _paths_as_text(options | {"data": data})
    _refuse_unknown(given, [*_names(TextArgs), *_names(RunArgs)], "")
    check_types(TextArgs, {name: given[name] for name in _names(TextArgs) if name in given}, "")
    text, run = _make(TextArgs, given), _run(given, weight_decay=PRETRAINING_DECAY)
    for name, value in (("source", source), ("tokenizer", tokenizer)):
        if not isinstance(value, str | Path | None):
            raise LitModelError(f"{name} must be a folder or a Hub id, not a {type(value).__name__}.")
    if source is None and tokenizer is None:
        tokenizer = DEFAULT_MODEL
    with _training():
        return pretraining.pretrain(
            _as_text(source),
            shape=_shape(shape),
            tokenizer=_as_text(tokenizer),
            data=text,
            run=run,
            revision=revision,
            model_class=model_class,
            model_config=model_config,
        )


@contextmanager
def _training() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():  # training seeds itself, and the caller's seed stays
        yield


def _shape(shape: Any) -> dict[str, Any]:
    """The fields of Config that it sets."""
    if isinstance(shape, Config):
        values = {name: getattr(shape, name) for name in _names(shape)}
        shape = {name: value for name, value in values.items() if value != getattr(Config, name, ...)}
        shape["vocab_size"] = values["vocab_size"]  # even at its default, as leaving it out means the tokenizer's
    elif isinstance(shape, str | Path):
        shape = _read_shape(str(shape))
    if not isinstance(shape, Mapping | None):
        raise LitModelError(
            f"shape must be a Config, a dictionary of its fields or a YAML file of them, not {shape!r}."
        )
    shape = {name: value for name, value in (shape or {}).items() if value is not None}
    _refuse_unknown(shape, _names(Config), "shape.")
    check_types(Config, shape, "shape.")
    return shape


def _read_shape(name: str) -> Any:
    """As --shape does: a YAML file, or the YAML itself."""
    try:
        shape = yaml.safe_load(name if name.lstrip().startswith("{") else read_text(Path(name).expanduser()))
    except yaml.YAMLError as error:
        raise LitModelError(f"The shape {name} is not valid YAML: {' '.join(str(error).split())}.") from error
    for field, value in shape.items() if isinstance(shape, dict) else ():
        if isinstance(value, str):  # PyYAML takes 1e-5 for text
            with suppress(ValueError):
                shape[field] = float(value)
    return shape


def _run(given: Mapping[str, Any], **train_defaults: Any) -> RunArgs:
    groups = {}
    for name, kind, defaults in (("train", TrainArgs, train_defaults), ("eval", EvalArgs, {})):
        if not isinstance(group := given.get(name, {}), Mapping):
            raise LitModelError(f"{name} must be a dictionary of settings, not {group!r}.")
        _refuse_unknown(group, _names(kind), f"{name}.")
        groups[name] = _make(kind, {**defaults, **group}, f"{name}.")
    return _make(RunArgs, {**given, **groups})


def _names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


def _make(kind: Any, given: Mapping[str, Any], prefix: str = "") -> Any:
    own = {name: given[name] for name in _names(kind) if name in given}
    # The readers of these check them.
    more_in_python = ("data", "val_data", "reward", "loss_fn", "metric", "optimizer", "lr_scheduler")
    check_types(kind, {name: value for name, value in own.items() if name not in more_in_python}, prefix)
    return kind(**own)


def _paths_as_text(options: dict[str, Any]) -> dict[str, Any]:
    return {name: _as_text(value) for name, value in options.items()}


def _as_text(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(each, Path) for each in value):
        return [_as_text(each) for each in value]
    return str(value) if isinstance(value, Path | torch.device) else value


def _refuse_unknown(given: Iterable[str], known: list[str], prefix: str) -> None:
    for name in given:
        if name not in known:
            groups = {} if prefix else {"train": TrainArgs, "eval": EvalArgs}
            in_groups = [f'{group}={{"{name}": ...}}' for group, kind in groups.items() if name in _names(kind)]
            guesses = in_groups or get_close_matches(str(name), known, n=1)
            raise LitModelError(f"{prefix}{name} is not an option." + "".join(f" Did you mean {g}?" for g in guesses))
