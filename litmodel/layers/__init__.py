"""Kinds of layer that most models lack, one a file. This one says which of them a Config asks for.

    experts.py            a router and many MLPs, in place of one (mixture of experts)
    gated_attention.py    attention with a gate on its output
    latent_attention.py   attention that caches one small vector a token (MLA)
    delta_net.py          linear attention, with a matrix as its memory (Gated DeltaNet)
    short_conv.py         a convolution over the last few tokens, in place of attention
    gemma4.py             a block with per-layer inputs, shared keys and values, and experts beside its MLP

Those files import model.py, which imports this one, so the functions here import them by name when they are called.
Each function returns None where a model has the usual part, and model.py then builds its own.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from litmodel.config import Config
from litmodel.errors import LitModelError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from litmodel.model import GPT, Attention, Block

_GEMMA4_SETTINGS = (
    "local_head_size",
    "local_query_groups",
    "keys_as_values",
    "n_kv_shared_layers",
    "kv_shared_mlp_size",
    "layer_input_size",
)


class Carried:
    """What layers hand on within one forward pass. FSDP would give each block its own copy of a dict or a dataclass."""

    layer_inputs: "Tensor"  # (N, n_layer, layer_input_size)

    def __init__(self) -> None:
        self.kv: dict[str, tuple[Tensor, Tensor]] = {}  # the newest keys and values, by kind of layer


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
    if config.block == "gemma4":
        return _file("gemma4").Block
    refuse_settings(config, 'Any block but "gemma4"', *_GEMMA4_SETTINGS)
    return None


def make_mlp(gpt: "GPT", layer: int) -> "nn.Module | None":
    if gpt.config.block == "gemma4":
        return _file("gemma4").make_mlp(gpt, layer)
    return _file("experts").MixtureOfExperts(gpt) if gpt.config.has_experts(layer) else None


def make_layer_inputs(gpt: "GPT") -> "nn.Module | None":
    return _file("gemma4").LayerInputs(gpt) if gpt.config.layer_input_size else None


def refuse_settings(config: Config, layer_kind: str, *names: str) -> None:
    """A layer calls this with the settings that its forward pass does not read, so that none is ignored in silence."""
    for name in names:
        if getattr(config, name) != getattr(Config, name):
            raise LitModelError(f"{layer_kind} does not support {name}={getattr(config, name)!r}. Leave it out.")


def _file(kind: str) -> Any:
    return import_module(f"litmodel.layers.{kind}")
