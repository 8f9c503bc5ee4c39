"""The finetuning methods that subclass GPT. Each is a module of this package with a `Config` and a `GPT`.

A line in SUMMARIES is all that a new one needs: it gets a `finetune_NAME` command, and its results save and reload.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from litmodel.config import Config, own_fields
from litmodel.errors import LitModelError

if TYPE_CHECKING:
    from torch import nn

    from litmodel.model import GPT
    from litmodel.model_class import ModelClass

SUMMARIES = {
    "lora": "Train a LoRA adapter on a file of examples.",
    "adapter": "Train a LLaMA-Adapter: a learned prompt in each layer.",
    "adapter_v2": "Train a LLaMA-Adapter V2: that, plus scales, biases and norms.",
}


def module_of(method: str) -> ModuleType:
    """Imported only now, as it needs torch, which `litmodel --help` must not wait for."""
    if method not in SUMMARIES:
        raise LitModelError(f"{method!r} is not a finetuning method. The methods are: {', '.join(SUMMARIES)}.")
    return import_module(f"litmodel.{method}")


def builder(method: str, settings: dict[str, Any], under: "ModelClass | None" = None) -> Callable[[Config], "GPT"]:
    """What turns a base model's Config into the method's model, for `Checkpoint.load`. `under` is the user's class."""
    check_settings(method, settings)
    module = module_of(method)
    if under:
        return lambda config: under.build_with(module, config, settings)
    return lambda config: module.GPT(module.Config(**asdict(config) | settings))


def check_settings(method: str, settings: dict[str, Any]) -> None:
    known = own_fields(module_of(method).Config)
    if unknown := [name for name in settings if name not in known]:
        raise LitModelError(f"{method} has no setting {unknown[0]!r}. Its settings are: {', '.join(known)}.")


def settings_of(method: str, config: Config) -> dict[str, Any]:
    """The fields that a method's Config adds to the base model's."""
    return {name: getattr(config, name) for name in own_fields(module_of(method).Config)}


def method_of(model: "GPT", under: "ModelClass | None" = None) -> str:
    """By exact class: saving an unlisted subclass as its parent would lose what it changed."""
    for method in SUMMARIES:
        kind = module_of(method).GPT
        if type(model) is (under.beneath(kind) if under else kind):
            return method
    kind = next(each for each in type(model).__mro__ if each.__module__ != "litmodel.lora")  # `add_lora` wraps it
    name = f"{kind.__module__}.{kind.__name__}"
    way_out = "Load it with model_class=. Or is it a new method? List its module in litmodel/methods.py"
    raise LitModelError(f"Cannot save a {name}. {way_out}.")


def reset_adapters(modules: Iterable["nn.Module"]) -> None:
    """Give an adapter's parameters their first values. No checkpoint of the base has any for them."""
    for module in modules:
        if reset_adapter := getattr(module, "reset_adapter", None):
            reset_adapter()


def is_trained(model: "GPT", name: str) -> bool:
    """Never if a user's class made the parameter with requires_grad=False, as `ModelClass.start` notes."""
    return model.is_trainable(name) and name not in getattr(model, "fixed_names", ())


def train_only_the_adapter(model: "GPT", also_trained: Collection[str] = (), part: str = "") -> None:
    """Freeze the base, but for the names in `also_trained`: all of it, or only the module named `part`."""
    import torch  # only now, as in `module_of`

    for name, parameter in model.get_submodule(part).named_parameters(prefix=part):
        parameter.requires_grad = is_trained(model, name) or name in also_trained
        # In half precision, a small update would round to nothing.
        if parameter.requires_grad and parameter.dtype != torch.float32:
            parameter.data = parameter.data.float()
