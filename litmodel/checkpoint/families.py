"""The model families. Each is a way to read its config.json into Config values, and a map of module names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from litmodel.checkpoint.settings import Settings, activation, refuse, rope
from litmodel.config import Config
from litmodel.errors import LitModelError

Values = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Family:
    read: Callable[[Settings], Values]  # config.json -> Config's fields
    defaults: Settings  # what a key means when config.json leaves it out
    names: dict[str, str | tuple[str, ...]]  # our module -> theirs, or one of theirs for each part of a fused linear
    blocks: str  # where the blocks are; `names` gives a block's modules with a leading dot
    transposed: bool = False  # the blocks' linear weights are stored as (in, out)
    qkv_by_head: bool = False  # the fused qkv is stored as q k v, q k v, ..., one query group at a time


def _llama(hf: Settings) -> Values:
    head_size = hf.get("head_dim") or hf["hidden_size"] // hf["num_attention_heads"]
    return {
        "vocab_size": hf["vocab_size"],
        "block_size": hf["max_position_embeddings"],
        "n_layer": hf["num_hidden_layers"],
        "n_embd": hf["hidden_size"],
        "n_head": hf["num_attention_heads"],
        "n_query_groups": hf.get("num_key_value_heads") or 0,
        "head_size": head_size,
        "intermediate_size": hf["intermediate_size"],
        "activation": activation(hf["hidden_act"]),
        "norm_eps": hf["rms_norm_eps"],
        "tie_embeddings": hf["tie_word_embeddings"],
        "qkv_bias": hf.get("attention_bias", False),
        "proj_bias": hf.get("attention_bias", False),
        "mlp_bias": hf.get("mlp_bias", False),
        **rope(hf),
    }


_CLASSIC = {"norm": "layer", "gated_mlp": False, "qkv_bias": True, "proj_bias": True, "mlp_bias": True}


def _gpt2(hf: Settings) -> Values:
    refuse(hf, "add_cross_attention", "scale_attn_by_inverse_layer_idx")
    return _CLASSIC | {
        "vocab_size": hf["vocab_size"],
        "block_size": hf["n_positions"],
        "n_layer": hf["n_layer"],
        "n_embd": hf["n_embd"],
        "n_head": hf["n_head"],
        "intermediate_size": hf.get("n_inner") or 0,
        "activation": activation(hf["activation_function"]),
        "norm_eps": hf["layer_norm_epsilon"],
        "tie_embeddings": hf["tie_word_embeddings"],
        "attention_scale": None if hf.get("scale_attn_weights", True) else 1.0,
        "positions": "learned",
    }


def _gpt_neox(hf: Settings) -> Values:
    hf = hf | {"rope_theta": hf["rotary_emb_base"], "partial_rotary_factor": hf["rotary_pct"]}
    values = _llama(hf | {"rms_norm_eps": hf["layer_norm_eps"]}) | _CLASSIC
    bias = hf["attention_bias"]
    return values | {"parallel_residual": hf["use_parallel_residual"], "qkv_bias": bias, "proj_bias": bias}


_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "intermediate_size": 11008,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_LLAMA_NAMES: dict[str, str | tuple[str, ...]] = {
    "wte": "model.embed_tokens",
    ".norm_1": "input_layernorm",
    ".attn.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ".attn.proj": "self_attn.o_proj",
    ".norm_2": "post_attention_layernorm",
    ".mlp.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    ".mlp.down": "mlp.down_proj",
    "ln_f": "model.norm",
    "lm_head": "lm_head",
}

FAMILIES = {
    "llama": Family(read=_llama, defaults=_LLAMA_DEFAULTS, blocks="model.layers", names=_LLAMA_NAMES),
    "gpt2": Family(
        read=_gpt2,
        defaults={
            "vocab_size": 50257,
            "n_positions": 1024,
            "n_layer": 12,
            "n_embd": 768,
            "n_head": 12,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
        },
        blocks="transformer.h",
        names={
            "wte": "transformer.wte",
            "wpe": "transformer.wpe",
            ".norm_1": "ln_1",
            ".attn.qkv": "attn.c_attn",
            ".attn.proj": "attn.c_proj",
            ".norm_2": "ln_2",
            ".mlp.gate_up": "mlp.c_fc",
            ".mlp.down": "mlp.c_proj",
            "ln_f": "transformer.ln_f",
            "lm_head": "lm_head",
        },
        transposed=True,
    ),
    "gpt_neox": Family(
        read=_gpt_neox,
        defaults=_LLAMA_DEFAULTS
        | {"vocab_size": 50432, "num_hidden_layers": 44, "hidden_size": 6144, "num_attention_heads": 64}
        | {"intermediate_size": 24576, "hidden_act": "gelu", "layer_norm_eps": 1e-5, "attention_bias": True}
        | {"rotary_emb_base": 10000.0, "rotary_pct": 0.25, "use_parallel_residual": True},
        blocks="gpt_neox.layers",
        names={
            "wte": "gpt_neox.embed_in",
            ".norm_1": "input_layernorm",
            ".attn.qkv": "attention.query_key_value",
            ".attn.proj": "attention.dense",
            ".norm_2": "post_attention_layernorm",
            ".mlp.gate_up": "mlp.dense_h_to_4h",
            ".mlp.down": "mlp.dense_4h_to_h",
            "ln_f": "gpt_neox.final_layer_norm",
            "lm_head": "embed_out",
        },
        qkv_by_head=True,
    ),
}


def read_config(hf: Settings) -> tuple[Family, Config]:
    """The family and the Config that the contents of a config.json describe."""
    model_type = hf.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        supported = ", ".join(sorted(FAMILIES))
        raise LitModelError(f"The architecture {model_type!r} is not supported. Supported ones: {supported}.")
    family = FAMILIES[model_type]
    refuse(hf, "quantization_config")
    try:
        return family, Config(**family.read(family.defaults | hf))
    except KeyError as error:
        raise LitModelError(f"config.json needs a value for {error}.") from error
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise LitModelError(f"config.json holds a value of the wrong kind: {error}.") from error
