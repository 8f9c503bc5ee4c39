"""`litmodel.finetune`: the finetuning commands as a function."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch

from litmodel import methods
from litmodel.config import DEFAULT_MODEL, own_fields
from litmodel.errors import LitModelError
from litmodel.model import GPT
from litmodel.train import finetune as command
from litmodel.train.settings import DataArgs, EvalArgs, ObjectiveArgs, RunArgs, TrainArgs, check_types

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
    """
    given = _paths_as_text(options | {"data": data, "objective": objective, "reward": reward, "loss_fn": loss_fn})
    classes = DataArgs, ObjectiveArgs, RunArgs
    of_method = [] if method == "full" else own_fields(methods.module_of(method).Config)
    _refuse_unknown(given, [*of_method, *(name for each in classes for name in _names(each))], "")

    for name, kind in (("train", TrainArgs), ("eval", EvalArgs)):
        if not isinstance(group := given.get(name, {}), Mapping):
            raise LitModelError(f"{name} must be a dictionary of settings, not {group!r}.")
        _refuse_unknown(group, _names(kind), f"{name}.")
        given[name] = _make(kind, group, f"{name}.")
    data_args, objective_args, run = (_make(each, given, "") for each in classes)
    settings = {name: given[name] for name in of_method if name in given}
    if settings:
        check_types(methods.module_of(method).Config, settings, "")

    with torch.random.fork_rng(devices=[]), torch.enable_grad():  # training seeds itself, and the caller's seed stays
        return command.finetune(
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


def _names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


def _make(kind: Any, given: Mapping[str, Any], prefix: str) -> Any:
    own = {name: given[name] for name in _names(kind) if name in given}
    more_in_python = ("data", "val_data", "reward", "loss_fn")  # what reads each of these checks it
    check_types(kind, {name: value for name, value in own.items() if name not in more_in_python}, prefix)
    return kind(**own)


def _paths_as_text(options: dict[str, Any]) -> dict[str, Any]:
    return {name: str(value) if isinstance(value, Path | torch.device) else value for name, value in options.items()}


def _refuse_unknown(given: Iterable[str], known: list[str], prefix: str) -> None:
    for name in given:
        if name not in known:
            in_groups = [f'train={{"{name}": ...}}'] if not prefix and name in _names(TrainArgs) else []
            guesses = in_groups or get_close_matches(str(name), known, n=1)
            raise LitModelError(f"{prefix}{name} is not an option." + "".join(f" Did you mean {g}?" for g in guesses))
