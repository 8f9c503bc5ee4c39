"""The same model as ours and as that of `transformers`: a real one, or a shape filled with random weights."""

import argparse
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from litmodel import GPT, LLM, Config
from litmodel.checkpoint.families import read_config
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.save import to_hf_config
from litmodel.checkpoint.weights import map_weights
from litmodel.devices import pick_device, pick_dtype, reads_narrow_weights
from litmodel.model import Linear
from litmodel.quantize import quantize_linear

SHAPES = Path(__file__).parent.parent / "config_hub" / "shapes"


def read_shape(name: str) -> Config:
    if not (path := SHAPES / f"{name}.yaml").exists():
        raise SystemExit(f"The shapes are {', '.join(sorted(p.stem for p in SHAPES.glob('*.yaml')))}, not {name}.")
    return Config(**yaml.safe_load(path.read_text()))


def load_ours(args: argparse.Namespace, build: Callable[[Config], GPT] = GPT, quantize: str | None = None) -> GPT:
    """A real model that is not to be trained is loaded just as `litmodel generate` loads it."""
    if not args.shape and build is GPT:
        options = {"device": args.device, "precision": args.precision, "quantize": quantize}
        return LLM.load(args.model, weight_dtype="auto", quantize_head=True, **options).model
    device = pick_device(args.device)
    dtype = pick_dtype(args.precision, device)
    if not args.shape:
        checkpoint, as_stored = Checkpoint.open(args.model), reads_narrow_weights("auto", device)
        return (
            replace(checkpoint, quantize=quantize).load(device, dtype, build, as_stored=as_stored).requires_grad_(False)
        )

    config = read_shape(args.shape)
    with torch.device("meta"):  # so that no weight ever exists in fp32 unless that is what is wanted
        model = build(config).to(dtype)
    for module in model.modules():
        for name, like in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.empty_like(like, device=device), requires_grad=False))
    for link in map_weights(read_config(to_hf_config(config))[0], model):
        for kind, tensor in model.get_submodule(link.ours).named_parameters(recurse=False):
            _fill(tensor[link.rows], f"{link.theirs}.{kind}")
    if config.tie_embeddings:
        model.lm_head.weight = model.wte.weight
    for linear in list(model.blocks.modules()):
        if quantize and isinstance(linear, Linear):
            quantize_linear(linear, quantize)
    if quantize and build is GPT:
        quantize_linear(model.lm_head, "int8")
    return model.to(device).eval()


def load_theirs(args: argparse.Namespace, precision: str | None = None) -> Any:
    import transformers  # not at the top, where it would count towards our own side's memory

    device = pick_device(args.device)
    dtype = pick_dtype(precision or args.precision, device)
    if not args.shape:
        return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)

    config = transformers.AutoConfig.for_model(**to_hf_config(read_shape(args.shape)))
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, tensor in model.named_parameters():
        _fill(tensor, name)
    return model.eval()


@torch.no_grad()
def _fill(tensor: Tensor, name: str) -> None:
    """Seeded by the tensor's Hugging Face name, so each side gets the same values without building the other."""
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
    is_norm = tensor.ndim == 1 and name.endswith("weight")
    tensor.normal_(1.0 if is_norm else 0.0, 0.02, generator=generator)
