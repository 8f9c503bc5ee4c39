"""From a finetuning method's name and settings to its model, and back."""

from collections.abc import Callable
from dataclasses import asdict, fields
from importlib import import_module
from types import ModuleType
from typing import Any

from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.methods import SUMMARIES
from litmodel.model import GPT

METHODS: dict[str, ModuleType] = {name: import_module(f"litmodel.{name}") for name in SUMMARIES}


def builder(method: str, settings: dict[str, Any]) -> Callable[[Config], GPT]:
    """What turns a base model's Config into the method's model, for `Checkpoint.load`."""
    if method not in METHODS:
        raise LitModelError(f"{method!r} is not a finetuning method. The methods are: {', '.join(METHODS)}.")
    module = METHODS[method]
    known = _own_fields(module.Config)
    if unknown := [name for name in settings if name not in known]:
        raise LitModelError(f"{method} has no setting {unknown[0]!r}. Its settings are: {', '.join(known)}.")
    return lambda config: module.GPT(module.Config(**asdict(config) | settings))


def own_settings(config: Config) -> dict[str, Any]:
    """The fields that a method's Config adds to the base model's."""
    return {name: getattr(config, name) for name in _own_fields(type(config))}


def method_of(model: GPT) -> str:
    """By exact class: saving an unlisted subclass as its parent would lose what it changed."""
    for method, module in METHODS.items():
        if type(model) is module.GPT:
            return method
    name = f"{type(model).__module__}.{type(model).__name__}"
    raise LitModelError(f"Cannot save a {name}. List its module in litmodel/methods.py.")


def _own_fields(config_class: type[Config]) -> list[str]:
    inherited = {field.name for field in fields(Config)}
    return [field.name for field in fields(config_class) if field.name not in inherited]
