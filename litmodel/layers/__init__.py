"""Kinds of layer that most models lack, one a file. This one says which of them a Config asks for.

    experts.py            a router and many MLPs, in place of one (mixture of experts)
    gated_attention.py    attention with a gate on its output
    latent_attention.py   attention that caches one small vector a token (MLA)
    delta_net.py          linear attention, with a matrix as its memory (Gated DeltaNet)
    short_conv.py         a convolution over the last few tokens, in place of attention
    gemma4.py             a block with per-layer inputs, shared keys and values, and experts beside its MLP

Each is built from model.py's parts, so it is imported only when a model needs it. None means "model.py's own".
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from litmodel.config import Config

if TYPE_CHECKING:
    from torch import nn

    from litmodel.model import GPT, Attention, Block


def attention_class(config: Config, layer: int) -> "type[Attention] | None":
    """What moves information between tokens in this layer. Its `extend_cache` declares what it keeps of them."""
    if config.recurs(layer):
        return _file("delta_net").GatedDeltaNet if config.recurrent == "delta_net" else _file("short_conv").ShortConv
    if config.kv_latent_size:
        return _file("latent_attention").LatentAttention
    if config.attention_gate:
        return _file("gated_attention").GatedAttention
    if config.block == "gemma4":
        return _file("gemma4").Attention
    return None


def block_class(config: Config) -> "type[Block] | None":
    return _file("gemma4").Block if config.block == "gemma4" else None


def make_mlp(gpt: "GPT", layer: int) -> "nn.Module | None":
    if gpt.config.block == "gemma4":
        return _file("gemma4").make_mlp(gpt, layer)
    return _file("experts").MixtureOfExperts(gpt) if gpt.config.has_experts(layer) else None


def make_layer_inputs(gpt: "GPT") -> "nn.Module | None":
    return _file("gemma4").LayerInputs(gpt) if gpt.config.layer_input_size else None


def _file(kind: str) -> Any:
    return import_module(f"litmodel.layers.{kind}")
