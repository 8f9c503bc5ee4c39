"""Write a model: LoRA in PEFT's format, other methods in ours, and a whole model in Hugging Face's."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from litmodel import lora, methods
from litmodel.checkpoint.adapters import Adapter, Drift, cannot_merge, write_own_format
from litmodel.checkpoint.describe import (
    base_for,
    changed_fields,
    config_of,
    differences,
    in_own_format,
    meaning,
    try_read,
)
from litmodel.checkpoint.families import FAMILIES, OWN, Family, own_settings
from litmodel.checkpoint.hf_config import GenerationDefaults, Settings, to_hf_keys
from litmodel.checkpoint.load import PRECISION_KEY, Checkpoint, is_tied
from litmodel.checkpoint.multimodal import PROCESSOR_FILES, is_multimodal, outer_name, with_text_settings
from litmodel.checkpoint.peft import write_peft
from litmodel.checkpoint.quantized import OwnFormat
from litmodel.checkpoint.stacks import stack_weights
from litmodel.checkpoint.weights import CALIBRATED_BASE, map_weights, tensors_of, write_tensors
from litmodel.checkpoint.with_class import added_tensors, describe_class
from litmodel.config import Config
from litmodel.devices import explain_out_of_memory
from litmodel.errors import LitModelError
from litmodel.files import absent_or_empty, new_folder, read_json, share_file, write_json
from litmodel.model import GPT
from litmodel.model_class import tensor_at, tensors_in
from litmodel.quantize import Packed
from litmodel.tokenizer import Tokenizer

_SHARD_BYTES = 2 * 10**9  # a shard is the most that is ever copied at once
_NAMES = {torch.bfloat16: "bf16-true", torch.float16: "16-true"}


@torch.no_grad()
def save_result(
    model: GPT,
    base: Checkpoint,
    tokenizer: Tokenizer | None,
    folder: str | Path,
    changed: Collection[str] = (),
    defaults: GenerationDefaults | None = None,
) -> None:
    """Fill an empty folder with all that is needed to generate from `model`, which was finetuned from `base`.

    `changed` names parameters that are not the base's any more, though they have no gradient.
    `defaults` are those for generating, if they are not the base's.
    """
    folder = Path(folder)
    if type(model) is base.kind:
        # Under a family's names, `transformers` would take the result of a user's class for the stock model.
        saved_as = _for_a_class(model, base) if base.model_class else base
        _save_weights(model, saved_as, folder)
        _save_settings(model, saved_as, folder)
    elif methods.method_of(model, base.model_class) == "lora":
        write_peft(cast(lora.GPT, model), base, _changed_vocabulary(model, base, changed), folder)
    else:
        write_own_format(model, base, _changed_vocabulary(model, base, changed), folder)
    if base.calibrated_file and type(model) is not base.kind:
        share_file(base.calibrated_file, folder / CALIBRATED_BASE)
    (defaults or base.generation_defaults()).write(folder, tokenizer.stop_ids if tokenizer else set())
    if tokenizer is not None:
        tokenizer.save(folder)


def frozen_in_result(model: GPT, base: Checkpoint) -> dict[str, nn.Parameter]:
    """The parameters that a result holds though they were not trained. Only a user's class has any."""
    is_whole = type(model) is base.kind
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if not parameter.requires_grad and (is_whole or name in base.added)
    }


def bare_copy(model: GPT, base: Checkpoint, weights: dict[str, Tensor]) -> GPT:
    """For `save_result`: a model that holds only these weights, as the one in training may be wrapped or sharded."""
    config, own = copy(model.config), base.model_class
    with torch.device("meta"):
        bare = (own.build(config, type(model)) if own else type(model)(config)).requires_grad_(False)
    for name, tensor in list(tensors_in(bare)):
        path, _, kind = name.rpartition(".")
        if name in weights:
            setattr(bare.get_submodule(path), kind, nn.Parameter(weights[name], tensor_at(model, name).requires_grad))
        elif not isinstance(tensor, nn.Parameter):  # such as a router's correction, which is saved but not trained
            setattr(bare.get_submodule(path), kind, tensor_at(model, name))
    if model.config.tie_embeddings:
        bare.lm_head.weight = bare.wte.weight
    return bare


def save_model(
    model: GPT, base: Checkpoint, tokenizer: Tokenizer | None, defaults: GenerationDefaults, folder: Path
) -> None:
    """`save_result` for a model that the user has had in hand, and so may have changed in any way."""
    folder, config, changed = absent_or_empty(folder), config_of(model), []
    if type(model) is base.kind:
        base = _refitted(config, base)
        _require_described(model, config, base)
        base, model = base_for(config, base), copy(model)  # the copy shares every module, and the user's stays as it is
        model.config = config
    else:
        changed = _changes_beside_the_adapter(model, config, base)
    if tokenizer and tokenizer.chat_template:  # a reply stops on these here, and other programs must be told of them
        with suppress(LitModelError):  # from a template that cannot be rendered, which then ends no reply
            stop_ids = defaults.eos_ids | tokenizer.chat_format.stop_ids
            defaults = GenerationDefaults(defaults.settings | {"eos_token_id": sorted(stop_ids)})
    with new_folder(folder) as partial:
        save_result(model, base, tokenizer, partial, changed, defaults)


def _for_a_class(model: GPT, base: Checkpoint) -> Checkpoint:
    return in_own_format(model.config, _refitted(model.config, base))


def _refitted(config: Config, base: Checkpoint) -> Checkpoint:
    """What a user's class adds depends on the Config, which may have changed since the model was loaded."""
    if base.model_class is None or config == base.config:
        return base
    return replace(base, config=config).with_class(base.model_class, base.model_class.own_settings(config))


def _require_described(model: GPT, config: Config, base: Checkpoint) -> None:
    if difference := next(differences(model, config, base.model_class), None):
        way_out = "Undo that, or keep llm.model.state_dict() and make the change again after loading"
        raise LitModelError(f"The saved model would not be this one: {difference}. {way_out}.")


def _changes_beside_the_adapter(model: GPT, config: Config, base: Checkpoint) -> list[str]:
    """The parameters that are no longer the base's. A change that an adapter has no place for is refused."""
    methods.method_of(model, base.model_class)  # this refuses a class that could not be loaded again
    if any(isinstance(module, lora.Linear) and module.merged for module in model.modules()):
        raise LitModelError("This model's LoRA is merged, so it has no adapter left to save. Save before merging.")
    _require_described(model, config, base)
    lost = [f"config.{name}" for name in changed_fields(config, base.config)] + base.quantized_otherwise(model)
    changed = [] if lost else base.changed_parameters(model)
    lost += [name for name in changed if not (model.is_trainable(name) or name.startswith(("wte.", "lm_head.")))]
    if lost:
        way_out = "Keep llm.model.state_dict(). To save both, change the base, save it, and train an adapter on that"
        raise LitModelError(f"{lost[0]} is no longer the base's, and an adapter has no place for it. {way_out}.")
    return changed


def _changed_vocabulary(model: GPT, base: Checkpoint, changed: Collection[str]) -> list[str]:
    """Which of the embedding and the head are no longer the base's, so that an adapter must hold them whole."""
    resized = model.config.vocab_size != base.config.vocab_size
    names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad]
    is_own = [name for name in (*names, *changed) if name.endswith(("weight", "bias")) and not model.is_trainable(name)]
    return [module for module in ("wte", "lm_head") if resized or any(name.startswith(f"{module}.") for name in is_own)]


def _save_weights(model: GPT, base: Checkpoint, folder: Path) -> None:
    shards: list[list[str]] = []
    size = 0
    for shard in _shards(_their_tensors(model, base)):
        write_tensors(folder / f"shard-{len(shards)}", shard)  # its name must wait until they are all counted
        shards.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(shards) == 1:
        (folder / "shard-0").rename(folder / "model.safetensors")
        return
    shard_of: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"shard-{number}").rename(folder / file)
        shard_of |= dict.fromkeys(names, file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": shard_of})


def _their_tensors(model: GPT, base: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """The model's tensors under their names and in their layout, and then those of the base that we have no use for."""
    dtype, packed = _saved_dtype(model, base), _packed_layers(model, base)
    for name, module in model.named_modules():
        if isinstance(module, lora.FrozenLinear) and lora.has_own_forward(module):
            raise cannot_merge(name)
    for _, of_one_block in groupby(base.mappings(model), key=lambda mapping: mapping.ours.split(".")[:2]):
        tensors: dict[str, Tensor] = {}
        for mapping in of_one_block:
            module = model.get_submodule(mapping.ours)
            if weight := packed.get(mapping.theirs):
                stored = OwnFormat.tensors(weight.select_rows(mapping.rows))
                tensors |= {mapping.theirs + suffix: tensor for suffix, tensor in stored.items()}
            for kind, ours in (tensors_of if weight else _plain_tensors)(module, mapping.kinds).items():
                if not (mapping.ours == "lm_head" and kind == "weight" and _saves_tied(model)):
                    tensor = mapping.orient(ours[mapping.rows] if ours.ndim else ours)
                    is_weight = kind == "weight" or isinstance(ours, nn.Parameter)
                    tensors[f"{mapping.theirs}.{kind}"] = tensor.to(dtype) if is_weight else tensor
        # Experts are stacked only for `transformers`, which does not read our quantised weights.
        for name, tensor in tensors.items() if packed else stack_weights(tensors, base.family, model.config):
            yield outer_name(name, base.settings), tensor
    yield from added_tensors(base.model_class, model).items()
    if is_multimodal(base.settings) or base.family.unused(base.config):
        yield from base.stored_weights().unused()


def _packed_layers(model: GPT, base: Checkpoint) -> dict[str, Packed]:
    """The weights that are saved quantised, by their names there. None is, if LoRA has to be merged into some."""
    packed = {}
    for mapping in [] if _has_unmerged_lora(model) else base.mappings(model):
        if weight := getattr(model.get_submodule(mapping.ours), "quantized", None):
            if not isinstance(weight, Packed):
                raise LitModelError(f"Weights in GPTQ's act-order cannot be saved. Copy {base.source} instead.")
            if weight.in_features % 2:
                raise LitModelError(f"{mapping.ours} has an odd number of inputs, so it cannot be saved quantised.")
            packed[mapping.theirs] = weight
    return packed


def _plain_tensors(module: Any, kinds: tuple[str, ...]) -> dict[str, Tensor]:
    """A module's tensors, with any LoRA that runs beside its weight merged in."""
    tensors = tensors_of(module, kinds)
    if getattr(module, "quantized", None):
        tensors["weight"] = module.quantized.dequantize()
    if isinstance(module, lora.FrozenLinear):
        tensors["weight"] = lora.merged_weight(tensors["weight"], *module.factors(), module.scale)
    return tensors


def _has_unmerged_lora(model: GPT) -> bool:
    return any(isinstance(module, lora.FrozenLinear) for module in model.modules())


def _saves_tied(model: GPT) -> bool:
    return is_tied(model) and not isinstance(model.lm_head, lora.FrozenLinear)


def _shards(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """A file's worth at a time."""
    shard: dict[str, Tensor] = {}
    addresses: set[int] = set()
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, size, addresses = {}, 0, set()
        # A file cannot hold one tensor under two names, as a block that is used twice has them.
        shard[name] = tensor.clone() if tensor.data_ptr() in addresses else tensor
        addresses.add(tensor.data_ptr())
        size += tensor.nbytes
    yield shard


def _saved_dtype(model: GPT, base: Checkpoint) -> torch.dtype:
    """The widest. Weights that were kept as stored are narrower than those that an adapter was merged into."""
    if _has_unmerged_lora(model):
        return torch.float32
    matrices = [each for name, each in model.named_parameters() if each.ndim == 2 and name not in base.added]
    return max((each.dtype for each in matrices), key=lambda dtype: dtype.itemsize, default=torch.float32)


def _save_settings(model: GPT, base: Checkpoint, folder: Path) -> None:
    dtype = str(_saved_dtype(model, base)).removeprefix("torch.")
    changes = {
        "vocab_size": model.config.vocab_size,
        "tie_word_embeddings": _saves_tied(model),
        "dtype": dtype,
        "torch_dtype": dtype,  # the older spelling
    }
    own = own_settings(replace(model.config, tie_embeddings=_saves_tied(model)))
    settings = with_text_settings(base.settings, own if base.family is OWN else changes)
    if dtype != "float32":  # the user chose to round it
        settings.pop(PRECISION_KEY, None)
    settings = _unquantized(settings)
    if layouts := {outer_name(name, settings): each.layout for name, each in _packed_layers(model, base).items()}:
        settings["quantization_config"] = OwnFormat.of(layouts).settings()
    write_json(folder / "config.json", settings | describe_class(base.model_class, model))
    for name in PROCESSOR_FILES if is_multimodal(settings) else ():
        if (base.folder / name).exists():
            copied = read_json(base.folder / name)
            copied.pop("chat_template", None)  # it would win over the template that the tokenizer saves
            write_json(folder / name, copied)


def _unquantized(settings: Settings) -> Settings:
    """Without what the base says of its own quantised weights."""
    kept = {key: value for key, value in settings.items() if key != "quantization_config"}
    return kept | {"text_config": _unquantized(kept["text_config"])} if is_multimodal(kept) else kept


def save_merged(adapter: Adapter, out_dir: Path, dtype: torch.dtype | None = None) -> Drift:
    """Fold a LoRA adapter into its base, and write the two as one model.

    `dtype` is by default the base's own, or fp32 if rounding to that would lose much of what the adapter learned.
    """
    if adapter.peft is None:
        method = adapter.settings["method"]
        raise LitModelError(
            f"Only LoRA can be merged, and {adapter.source} was trained with {method}. Run it as it is."
        )
    with new_folder(absent_or_empty(out_dir)) as folder:
        tokenizer = adapter.tokenizer()
        drift = Drift(dtype or adapter.base.stored_weights().main_dtype())
        with explain_out_of_memory("Merging holds one copy of the model; --precision bf16-true halves fp32."):
            model = adapter.load(torch.device("cpu"), drift.dtype, drift=drift)
            if dtype is None and drift.is_large:
                kept = (
                    f"So the result is in float32, twice the size. --precision {_NAMES[drift.dtype]} rounds it anyway"
                )
                warnings.warn(f"{drift} {kept}.", stacklevel=2)
                del model
                model = adapter.load(torch.device("cpu"), torch.float32, drift=(drift := Drift(torch.float32)))
        if difference := next(differences(model, model.config, adapter.base.model_class), None):
            way_out = "An adapter that adds biases (lora_bias) cannot be merged into such a base; run it as an adapter"
            raise LitModelError(f"The merged model cannot be saved: {difference}. {way_out}.")
        save_result(model, adapter.base.as_merged(), tokenizer, folder, defaults=adapter.generation_defaults())
    return drift


def to_hf_config(config: Config) -> Settings:
    """The first of `to_hf_configs`."""
    return next(to_hf_configs(config))


def to_hf_configs(config: Config) -> Iterator[Settings]:
    """The config.json of a model trained from scratch: in every family that has its shape, and last in our own format.

    Each family is offered the Config in its own keys, and is taken only if reading them gives the same model again.
    """
    values = to_hf_keys(config)
    for model_type, family in FAMILIES.items():
        if family.architecture is None or not family.accepts(config):
            continue
        proposal: Settings = {"model_type": model_type, "architectures": [family.architecture]}
        proposal |= {key: values[key] for key in family.keys.split()}
        proposal |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))  # or the family's would apply
        if (read := try_read(proposal)) and meaning(read) == meaning(config) and _names_all(family, read):
            yield proposal
    yield own_settings(config)


def _names_all(family: Family, config: Config) -> bool:
    """Whether the family has a name for each parameter. An edited model.py may have more."""
    with torch.device("meta"):
        model = GPT(config)
    named = {f"{mapping.ours}.{kind}" for mapping in map_weights(family, model) for kind in mapping.kinds}
    return named >= model.state_dict().keys()
