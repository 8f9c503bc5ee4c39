"""An adapter on a model that is already loaded: put it on, freeze the rest, and switch it off for a while."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from litmodel import lora
from litmodel.errors import LitModelError
from litmodel.methods import builder
from litmodel.model import GPT

_LORA_LAYERS = lora.Linear, lora.Embedding, lora.Head


def add_lora(model: Any, settings: dict[str, Any]) -> None:
    """Turn a GPT into a `lora.GPT`, in place. It keeps its weights, their names, its hooks and any class of yours."""
    with torch.device("meta"):  # a model with no memory, which shows what layers the settings ask for
        wanted: Any = builder("lora", settings)(model.config)
    if wanted.config.lora_tokens and model.lm_head.quantized is not None:
        raise LitModelError("lora_tokens cannot train the rows of a quantised head. Leave out quantize_head.")
    layers = {name: layer for name, layer in wanted.named_modules() if isinstance(layer, _LORA_LAYERS)}
    for name in layers:
        if "forward" in vars(model.get_submodule(name)):
            raise LitModelError(f"LoRA cannot go on {name}, whose forward was assigned. Use a hook or a subclass.")

    for name, layer in layers.items():
        _extend(model.get_submodule(name), layer)
    model.__class__, model.config = _both(lora.GPT, type(model)), wanted.config
    reset_adapters(model.modules())
    train_only_the_adapter(model)


def _extend(layer: Any, wanted: nn.Module) -> None:
    """Give a plain layer the class of a LoRA layer, and all that that class adds."""
    device = next(iter(layer.state_dict().values())).device
    added = {name: value for name, value in vars(wanted).items() if not hasattr(layer, name)}
    added |= {name: factors.to_empty(device=device) for name, factors in wanted.named_children()}
    if isinstance(wanted, lora.Embedding | lora.Head):
        added["lora_rows"] = nn.Parameter(torch.empty_like(wanted.lora_rows, device=device))
        added["tokens"] = nn.Buffer(wanted.tokens, persistent=False)
    layer.__class__ = _both(type(wanted), type(layer))
    for name, value in added.items():
        setattr(layer, name, value)


def _both(ours: type, present: type) -> type:
    """Our class or, if the present one is the user's own, a class whose `super()` calls go through theirs."""
    return ours if issubclass(ours, present) else type(ours.__name__, (ours, present), {})


def reset_adapters(modules: Iterable[nn.Module]) -> None:
    """Give an adapter's parameters their first values. No checkpoint of the base has any for them."""
    for module in modules:
        if reset_adapter := getattr(module, "reset_adapter", None):
            reset_adapter()


def train_only_the_adapter(model: GPT, also_trained: Collection[str] = (), part: str = "") -> None:
    """Freeze the base, but for the names in `also_trained`: all of it, or only within the module named `part`."""
    for name, parameter in model.get_submodule(part).named_parameters(prefix=part):
        parameter.requires_grad = model.is_trainable(name) or name in also_trained
        if parameter.requires_grad and parameter.dtype != torch.float32:
            parameter.data = parameter.data.float()  # in half precision, a small update would round to nothing


@contextmanager
def lora_disabled(model: GPT) -> Iterator[None]:
    layers = [module for module in model.modules() if isinstance(module, _LORA_LAYERS)]
    if not isinstance(model, lora.GPT) or any(getattr(layer, "merged", False) for layer in layers):
        way_out = "Call add_lora first, or load a LoRA adapter with trainable=True, which leaves it unmerged"
        raise LitModelError(f"The model has no LoRA to switch off. {way_out}.")
    before = [layer.disabled for layer in layers]
    for layer in layers:
        layer.disabled = True
    try:
        yield
    finally:
        for layer, disabled in zip(layers, before, strict=True):
            layer.disabled = disabled
