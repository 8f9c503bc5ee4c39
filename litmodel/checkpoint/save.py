"""Write a finetuned model: LoRA in PEFT's format, other methods in ours, and a whole model in Hugging Face's."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from litmodel import lora
from litmodel.checkpoint import own_format, peft_write
from litmodel.checkpoint.families import OWN, own_settings
from litmodel.checkpoint.files import write_json, write_tensors
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.names import links, tensors_of
from litmodel.errors import LitModelError
from litmodel.model import GPT
from litmodel.tokenizer import Tokenizer

_SHARD_BYTES = 2 * 10**9  # a shard is the most that is ever copied at once


@torch.no_grad()
def save_result(model: GPT, base: Checkpoint, tokenizer: Tokenizer | None, folder: str | Path) -> None:
    """Fill an empty folder with all that is needed to generate from `model`, which was finetuned from `base`."""
    folder = Path(folder)
    if type(model) is GPT:
        _save_weights(model, base, folder)
        _save_settings(model, base, tokenizer, folder)
    elif type(model) is lora.GPT:
        peft_write.write(model, base, _changed_vocabulary(model, base), folder)
    else:
        own_format.write(model, base, _changed_vocabulary(model, base), folder)
    if tokenizer is not None:
        tokenizer.save(folder)


def _changed_vocabulary(model: GPT, base: Checkpoint) -> list[str]:
    """Which of the embedding and the head are no longer the base's, so that an adapter must hold them whole."""
    resized = model.config.vocab_size != base.config.vocab_size
    modules = {"wte": model.wte, "lm_head": model.lm_head}
    return [name for name, module in modules.items() if resized or module.weight.requires_grad]


def _save_weights(model: GPT, base: Checkpoint, folder: Path) -> None:
    with torch.device("meta"):
        described = GPT(model.config).state_dict()
    if extra := [name for name in model.state_dict() if name not in described]:
        raise LitModelError(
            f"The model has {extra[0]}, which its config.json has no place for. "
            "An adapter that adds biases (lora_bias) cannot be merged into such a base; run it as an adapter."
        )

    shards: list[list[str]] = []
    for shard in _shards(model, base):
        write_tensors(folder / f"shard-{len(shards)}", shard)  # its name must wait until they are all counted
        shards.append(list(shard))
        shard.clear()
    if len(shards) == 1:
        (folder / "shard-0").rename(folder / "model.safetensors")
        return
    shard_of: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"shard-{number}").rename(folder / file)
        shard_of |= dict.fromkeys(names, file)
    size = sum(parameter.numel() for parameter in model.parameters()) * model.wte.weight.itemsize
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": shard_of})


def _shards(model: GPT, base: Checkpoint) -> Iterator[dict[str, Tensor]]:
    """The model's tensors under their names and in their layout, a file's worth at a time."""
    shard: dict[str, Tensor] = {}
    size = 0
    for link in links(base.family, model):
        for kind, parameter in tensors_of(model.get_submodule(link.ours), link.kinds).items():
            if link.ours == "lm_head" and parameter is model.wte.weight:
                continue
            tensor = link.turn(parameter[link.rows] if parameter.ndim else parameter).to(model.wte.weight.dtype)
            if shard and size + tensor.nbytes > _SHARD_BYTES:
                yield shard
                shard, size = {}, 0
            shard[f"{link.theirs}.{kind}"] = tensor
            size += tensor.nbytes
    yield shard


def _save_settings(model: GPT, base: Checkpoint, tokenizer: Tokenizer | None, folder: Path) -> None:
    dtype = str(model.wte.weight.dtype).removeprefix("torch.")
    changes = {
        "vocab_size": model.config.vocab_size,
        "tie_word_embeddings": model.lm_head.weight is model.wte.weight,
        "dtype": dtype,
        "torch_dtype": dtype,  # the older spelling
    }
    write_json(folder / "config.json", base.settings | (own_settings(model.config) if base.family is OWN else changes))
    base.generation_defaults().write(folder, tokenizer.eos_id if tokenizer else None)
