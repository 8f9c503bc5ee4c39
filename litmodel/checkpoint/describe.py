"""From a model to the settings that describe it. Whatever is written must read back as that very model."""

import warnings
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from litmodel.checkpoint.families import OWN, own_settings, read_config
from litmodel.checkpoint.hf_config import Settings, to_hf_keys
from litmodel.checkpoint.load import PRECISION_KEY, Checkpoint, is_tied
from litmodel.checkpoint.multimodal import text_settings, with_text_settings
from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.lora import is_ours
from litmodel.model import GPT, Attention, Norm, layer_of
from litmodel.model_class import ModelClass, tensor_at

_LISTS_OF_LAYERS = "sliding_layers", "rope_layers", "expert_layers", "recurrent_layers"
# A module's attributes that say how it runs, or that are checked in another way.
_NOT_COMPARED = "training", "kernels", "activation_checkpointing", "dropout", "quantized", "config", "cache_class"


def config_of(model: GPT) -> Config:
    """Its Config, with the blocks as they now stand. A block that was copied or moved takes its settings along."""
    built_as = [layer_of(block, place) for place, block in enumerate(model.blocks)]
    changes: dict[str, Any] = {"n_layer": len(built_as), "tie_embeddings": is_tied(model)}
    for name in _LISTS_OF_LAYERS:
        if (listed := getattr(model.config, name)) is not None:
            changes[name] = tuple(place for place, layer in enumerate(built_as) if layer in listed)
    return replace(model.config, **changes)


def differences(model: GPT, config: Config, model_class: ModelClass | None = None) -> Iterator[str]:
    """In words, how a model differs from the one that loading would build for `config`. Weights' values may differ."""
    with torch.device("meta"):
        twin = model_class.build(config, type(model)) if model_class else type(model)(config)
    stored = {id(tensor_at(twin, name)) for name in (*model_class.kept, *model_class.added)} if model_class else set()
    described = dict(twin.named_parameters(remove_duplicate=False))
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name not in described:
            yield f"it has {name}, which its config has no place for"
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, expected in twin.named_modules():
        if name not in modules:
            yield f"it lacks {name}"
            continue
        # Ours, such as LoRA's, are saved or merged. Anyone else's may compute anything.
        added = [kind for kind in type(modules[name]).__mro__ if kind not in type(expected).__mro__]
        foreign = [kind for kind in added if not is_ours(kind)]
        if foreign or not isinstance(modules[name], type(expected)):
            yield f"{name} is a {(foreign or [type(modules[name])])[0].__name__}, and files cannot hold a class"
        else:
            yield from (f"{name}.{text}".lstrip(".") for text in _within(modules[name], expected, model.config, stored))


def _within(module: nn.Module, expected: Any, config: Config, stored: set[int]) -> Iterator[str]:
    """The differences in one module's own attributes. Some settings are read only once, when the module is built.

    `stored` has the ids of the buffers that a result stores, whose values may differ as weights' do.
    """
    for name, value in vars(module).items():
        if callable(value) and hasattr(type(module), name) and name not in _NOT_COMPARED:
            yield f"{name} was assigned, and files cannot hold a function"
    # A copied block has a Config of its own, and so has a layer that changes a setting for itself.
    if isinstance(own := vars(module).get("config"), Config) and own is not config:
        lists = {name: getattr(config, name) for name in _LISTS_OF_LAYERS}  # by the numbers that blocks were built with
        wanted = replace(expected.config, n_layer=own.n_layer, block_size=own.block_size, **lists)
        for name in changed_fields(own, wanted):
            if not ("expert" in name and isinstance(module, Norm | Attention)):
                yield f"config.{name} is not the model's"

    is_movable = config.block == "usual"  # other blocks find their inputs by their number
    for name, value in vars(expected).items():
        skipped = name.startswith("_") or name in _NOT_COMPARED or (name == "layer" and is_movable)
        if not skipped and _is_other_setting(found := getattr(module, name, None), value):
            yield f"{name} is {found!r:.40}, where its config gives {value!r:.40}"

    plain = [(name, value) for name, value in vars(expected).items() if isinstance(value, Tensor)]
    for name, tensor in (*expected.named_parameters(recurse=False), *expected.named_buffers(recurse=False), *plain):
        found = getattr(module, name, None)
        if name == "weight" and getattr(module, "quantized", None):
            continue
        if not isinstance(found, Tensor) or found.shape != tensor.shape:
            yield f"{name} lacks the shape {tuple(tensor.shape)}, which its config gives"
        elif tensor.is_meta or isinstance(tensor, nn.Parameter) or id(tensor) in stored:
            continue
        elif not torch.equal(found.cpu(), tensor.to(found.dtype)):  # such as RoPE's frequencies
            yield f"{name} was not worked out from its config as it now is"


def _is_other_setting(found: Any, expected: Any) -> bool:
    """A user's class may also hold tensors, which are compared apart, and objects that no two models share."""
    if isinstance(expected, Tensor) or (expected is None and isinstance(found, Tensor)):
        return False
    if expected is not None and type(expected).__eq__ is object.__eq__:  # such as a lambda
        return (type(found), getattr(found, "__code__", None)) != (type(expected), getattr(expected, "__code__", None))
    try:
        return bool(found != expected)
    except RuntimeError:  # a list of tensors
        return False


def changed_fields(config: Config, before: Config) -> list[str]:
    """But for the vocabulary's size and the tie, which every result records."""
    now, then = meaning(config), meaning(before)
    return [name for name in now if now[name] != then[name] and name not in ("vocab_size", "tie_embeddings")]


def base_for(config: Config, base: Checkpoint) -> Checkpoint:
    """`base`, with a config.json that gives `config`: its own with some keys changed, or else one in our own format."""
    if not (changed := changed_fields(config, base.config)):
        return base
    now, then = to_hf_keys(config), to_hf_keys(base.config)
    heeded = {*base.family.keys.split(), *text_settings(base.settings)}  # `transformers` may ignore any other
    settings = with_text_settings(
        base.settings, {key: now[key] for key in heeded & now.keys() if now[key] != then[key]}
    )
    keeps_its_names = base.family.unused(config) == base.family.unused(base.config)  # some are numbered by n_layer
    if keeps_its_names and (read := try_read(settings)) and not changed_fields(read, config):
        return replace(base, settings=settings)
    if base.family is not OWN:
        cause = f"This family's config.json cannot hold the new {changed[0]}"
        warnings.warn(f"{cause}, so the saved model loads in litmodel only.", stacklevel=2)
    return in_own_format(config, base)


def in_own_format(config: Config, base: Checkpoint) -> Checkpoint:
    kept = {key: value for key, value in base.settings.items() if key == PRECISION_KEY}
    return replace(base, family=OWN, settings=own_settings(config) | kept)


def try_read(settings: Settings) -> Config | None:
    """None if the family cannot even express the shape."""
    try:
        return read_config(settings)[1]
    except LitModelError:
        return None


def meaning(config: Config) -> dict[str, Any]:
    """Every field, with one spelling for those that have several: "all layers" is None, or a list of them all."""
    layers = range(config.n_layer)
    reads_original = config.rope_scaling or config.query_growth
    return {field.name: getattr(config, field.name) for field in fields(Config)} | {
        "rope_original_block_size": config.rope_original_block_size if reads_original else None,
        "recurrent_layers": [config.recurs(layer) for layer in layers],
        "attention_scale": round(config.attention_scale or config.head_size**-0.5, 9),
        "embedding_scale": round(config.embedding_scale, 9),
        "sliding_layers": [config.window(layer) for layer in layers],
        "rope_layers": [config.rotates(layer) for layer in layers],
        "expert_layers": [config.has_experts(layer) for layer in layers],
        "rope_short_factors": list(config.rope_short_factors),
        "rope_long_factors": list(config.rope_long_factors),
    }
