"""The parts of a Hugging Face config.json that families share, in their older and newer spellings."""

import math
from collections.abc import Callable
from typing import Any

from litmodel.errors import LitModelError

Settings = dict[str, Any]

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def refuse(hf: Settings, *keys: str) -> None:
    """Stop at a setting that changes the maths in a way that we do not implement."""
    for key in keys:
        if hf.get(key):
            raise LitModelError(f"config.json sets {key}, which litmodel does not implement.")


def activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise LitModelError(f"The activation {name!r} is not supported. Supported ones: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def rope(hf: Settings) -> dict[str, Any]:
    """Config's RoPE fields, from `rope_parameters` or from the older `rope_theta` and `rope_scaling`."""
    given: Settings = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    given = {key: value for key, value in given.items() if value is not None}
    values = {
        "rope_base": float(given.get("rope_theta") or hf["rope_theta"]),
        "rotary_percentage": given.get("partial_rotary_factor", hf.get("partial_rotary_factor") or 1.0),
    }
    kind = given.get("rope_type", given.get("type", "default"))
    if "long_factor" in given and kind in ("su", "yarn"):  # LongRoPE's earlier names
        kind = "longrope"
    if kind == "default":
        return values

    context = hf["max_position_embeddings"]
    original: Any = hf.get("original_max_position_embeddings") or given.get("original_max_position_embeddings", context)
    factor = given.get("factor", context / original)
    values |= {"rope_scaling": kind, "rope_factor": factor, "rope_original_block_size": original}
    if kind == "linear":
        return values
    if kind == "llama3":
        return values | {"rope_slow_turns": given["low_freq_factor"], "rope_fast_turns": given["high_freq_factor"]}
    if kind == "yarn":
        growth = 0.1 * math.log(max(factor, 1))
        above, below = given.get("mscale"), given.get("mscale_all_dim")
        magnitude = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
        return values | {
            "rope_slow_turns": given.get("beta_slow") or 1.0,
            "rope_fast_turns": given.get("beta_fast") or 32.0,
            "rope_truncate": given.get("truncate", True),
            "rope_magnitude": given.get("attention_factor", magnitude),
        }
    if kind == "longrope":
        magnitude = math.sqrt(1 + math.log(max(factor, 1), original))
        return values | {
            "rope_short_factors": tuple(given["short_factor"]),
            "rope_long_factors": tuple(given["long_factor"]),
            "rope_magnitude": given.get("attention_factor", magnitude),
        }
    raise LitModelError(f"RoPE scaling of type {kind!r} is not supported. Supported: linear, llama3, yarn, longrope.")


def windows(hf: Settings, slides: Callable[[int], bool] = lambda layer: True) -> dict[str, Any]:
    """The window and the layers that have it: by `layer_types` or, in older files, by the family's own rule."""
    layers = range(hf["num_hidden_layers"])
    kinds = hf.get("layer_types") or ["sliding_attention" if slides(layer) else "full_attention" for layer in layers]
    if len(kinds) != len(layers) or not set(kinds) <= {"sliding_attention", "full_attention"}:
        raise LitModelError(f"layer_types must give full_attention or sliding_attention for {len(layers)} layers.")
    sliding = tuple(layer for layer in layers if kinds[layer] == "sliding_attention")
    return {"sliding_window": hf.get("sliding_window"), "sliding_layers": sliding}
