"""Our format, for the methods that PEFT has no equal of: the trained tensors under our names, and a versioned JSON."""

from pathlib import Path

import torch

from litmodel.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WeightFiles, write_json, write_tensors
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.methods import builder, method_of, own_settings
from litmodel.checkpoint.settings import Settings
from litmodel.errors import LitModelError
from litmodel.model import GPT, Embedding, Linear
from litmodel.placement import Placement

_VERSION = 1
_FIELDS = {"method": str, "settings": dict, "vocab_size": int}


def write(model: GPT, base: Checkpoint, whole: list[str], folder: Path) -> None:
    """`whole` names modules of the base that are stored too."""
    settings = {
        "format_version": _VERSION,
        "method": method_of(model),
        "settings": own_settings(model.config),
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "vocab_size": model.config.vocab_size,
    }
    write_json(folder / ADAPTER_CONFIG, settings)
    tensors = {
        name: parameter.float()
        for name, parameter in model.named_parameters()
        if model.is_trainable(name) or name.rpartition(".")[0] in whole
    }
    write_tensors(folder / ADAPTER_WEIGHTS, tensors)


def check(settings: Settings, file: Path) -> None:
    """Refuse what we cannot read, before any weights are fetched."""
    if (version := settings["format_version"]) != _VERSION:
        raise LitModelError(f"{file} has format_version {version!r}, and this litmodel reads {_VERSION}. Upgrade it.")
    for key, kind in _FIELDS.items():
        if not isinstance(settings.get(key), kind):
            raise LitModelError(f"{file} has no valid {key!r}. Mend it or download it again.")
    builder(settings["method"], settings["settings"])


def load(
    settings: Settings,
    files: WeightFiles,
    base: Checkpoint,
    device: torch.device | Placement,
    dtype: torch.dtype,
    quantize: str | None,
    as_stored: bool,
) -> GPT:
    build = builder(settings["method"], settings["settings"])
    model = base.load(device, dtype, build, quantize=quantize, as_stored=as_stored, vocab_size=settings["vocab_size"])
    parameters = dict(model.named_parameters())
    resized = model.config.vocab_size != base.config.vocab_size
    needed = [name for name in parameters if model.is_trainable(name) or (resized and name == "wte.weight")]
    for name in (*needed, *files.shapes):
        stored, wanted = files.shapes.get(name), tuple(parameters[name].shape) if name in parameters else None
        if stored != wanted:
            raise LitModelError(
                f"The adapter does not fit {base.source}: {name} is {stored or 'absent'} in the adapter and "
                f"{wanted or 'absent'} in the model. Give the base that it was trained on."
            )
    for name in files.shapes:
        path, _, kind = name.rpartition(".")
        in_product = isinstance(model.get_submodule(path), Linear | Embedding) and kind in ("weight", "bias")
        # The rest stay in fp32, as in training: half precision would round a scale of 1.001 back to 1.
        target = parameters[name]
        target.data = files.read(name).to(target.device, dtype if in_product else torch.float32, copy=True)
    return model
