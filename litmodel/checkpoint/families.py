"""The model families. Each is one record, which serves loading, saving and adapters alike.

Most are Llama with a difference or two, and are written as that difference.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from litmodel.checkpoint.hf_config import (
    Settings,
    activation,
    layers_of_kind,
    refuse,
    rope,
    rope_parameters,
    ropes_by_layer,
    windows,
)
from litmodel.checkpoint.multimodal import TEXT_TYPES, text_settings
from litmodel.config import Config, stock_fields
from litmodel.errors import LitModelError

Values = dict[str, Any]
Names = dict[str, str | tuple[str, ...]]


@dataclass(frozen=True, kw_only=True)
class Stacks:
    """How `transformers` stacks a layer's experts. See stacks.py."""

    module: str = "mlp.experts"
    always: bool = False  # it cannot also read them one by one
    transposed: bool = False  # each is (in, out)
    interleaved: bool = False  # the rows go gate, up, gate, up, ...


@dataclass(frozen=True, kw_only=True)
class Family:
    read: Callable[[Settings], Values]  # config.json -> Config's fields
    defaults: Settings  # what a key means when config.json leaves it out
    names: Names  # our module -> theirs, or one of theirs for each part of a fused linear. {} is an expert's number
    blocks: str = "model.layers"  # where the blocks are; `names` gives a block's modules with a leading dot
    transposed: bool = False  # the blocks' linear weights are stored as (in, out)
    qkv_by_head: bool = False  # the fused qkv is stored as q k v, q k v, ..., one query group at a time
    delta_by_head: bool = False  # likewise the two projections of a Gated DeltaNet, one key head at a time
    stacks: Stacks = Stacks()
    unused: Callable[[Config], str | None] = lambda config: None  # a regex for tensors that no token passes through

    # For writing the config.json of a model that was trained from scratch:
    architecture: str | None = None  # the class in `transformers`. With None, the family is not written
    keys: str = ""  # those of `to_hf_keys` that the class acts on. It would ignore any other, and give other logits
    accepts: Callable[[Config], bool] = lambda config: True  # what else the class demands of a shape


def _defaults(vocab: int, context: int, layers: int, width: int, heads: int, mlp: int, **others: Any) -> Settings:
    sizes = {"vocab_size": vocab, "max_position_embeddings": context, "num_hidden_layers": layers, "hidden_size": width}
    usual = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000.0, "tie_word_embeddings": False}
    return sizes | {"num_attention_heads": heads, "intermediate_size": mlp} | usual | others


# Llama and its kin

_NO_ROPE = {"rope_parameters": None, "rope_scaling": None}  # for a family that reads its RoPE in its own way


def _llama(hf: Settings) -> Values:
    return {
        "vocab_size": hf["vocab_size"],
        "block_size": hf["max_position_embeddings"],
        "n_layer": hf["num_hidden_layers"],
        "n_embd": hf["hidden_size"],
        "n_head": hf["num_attention_heads"],
        "n_query_groups": hf.get("num_key_value_heads") or 0,
        "head_size": hf.get("head_dim") or 0,
        "intermediate_size": hf["intermediate_size"],
        "activation": activation(hf["hidden_act"]),
        "norm_eps": hf["rms_norm_eps"],
        "tie_embeddings": hf["tie_word_embeddings"],
        "qkv_bias": hf.get("attention_bias", False),
        "proj_bias": hf.get("attention_bias", False),
        "mlp_bias": hf.get("mlp_bias", False),
        **rope(hf),
    }


def _mistral(hf: Settings) -> Values:
    return _llama(hf) | windows(hf) | {"qkv_bias": False, "proj_bias": False, "mlp_bias": False}


def _mixtral(hf: Settings) -> Values:
    return _mistral(hf) | {"n_expert": hf["num_local_experts"], "n_expert_per_token": hf["num_experts_per_tok"]}


def _ministral3(hf: Settings) -> Values:
    if not rope_parameters(hf):
        yarn = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
        hf = hf | {"rope_parameters": yarn | {"original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}}
    given = rope_parameters(hf)
    return _mistral(hf) | {
        "query_growth": given["llama_4_scaling_beta"],
        "rope_original_block_size": given["original_max_position_embeddings"],
    }


def _granite(hf: Settings) -> Values:
    return _llama(hf) | {
        "embedding_scale": hf.get("embedding_multiplier", 1.0),
        "attention_scale": hf.get("attention_multiplier", 1.0),
        "residual_scale": hf.get("residual_multiplier", 1.0),
        "logit_scale": 1 / hf.get("logits_scaling", 1.0),
    }


def _granite4(hf: Settings) -> Values:
    """The type also covers models with Mamba layers, which are its default, and with experts."""
    kinds = hf.get("layer_types") or hf.get("layers_block_type") or ["mamba"]
    if set(kinds) - {"attention", "full_attention"}:
        raise LitModelError(
            "This Granite has Mamba layers, which litmodel does not implement. "
            "Use one whose layer_types are all attention, such as ibm-granite/granite-4.0-350m."
        )
    refuse(hf, "num_local_experts")
    values = _granite(hf | {"intermediate_size": hf["shared_intermediate_size"], "mlp_bias": False})
    return values if hf.get("position_embedding_type") == "rope" else values | {"rope_layers": ()}


def _qwen_windows(hf: Settings) -> Values:
    return windows(hf, lambda layer: layer >= hf["max_window_layers"]) if hf.get("use_sliding_window") else {}


def _qwen2(hf: Settings) -> Values:
    return _llama(hf) | _qwen_windows(hf) | {"qkv_bias": True, "proj_bias": False}


def _qwen3(hf: Settings) -> Values:
    return _llama(hf) | _qwen_windows(hf) | {"qk_norm": "head"}


def _qwen3_moe(hf: Settings) -> Values:
    return _qwen3(hf | {"max_window_layers": 0}) | _qwen_experts(hf)


def _qwen_experts(hf: Settings) -> Values:
    step, dense = hf.get("decoder_sparse_step", 1), hf.get("mlp_only_layers") or ()
    return {
        "n_expert": hf.get("num_local_experts", hf["num_experts"]),
        "n_expert_per_token": hf["num_experts_per_tok"],
        "expert_size": hf["moe_intermediate_size"],
        "expert_layers": tuple(n for n in range(hf["num_hidden_layers"]) if (n + 1) % step == 0 and n not in dense),
        "renormalize_experts": hf.get("norm_topk_prob", False),
    }


def _gemma(hf: Settings) -> Values:
    refuse(hf, "use_bidirectional_attention")
    values = _llama(hf) | {"norm_plus_one": True, "embedding_scale": math.sqrt(hf["hidden_size"])}
    return values | {"activation": "gelu_tanh"} if hf["hidden_act"] == "gelu" else values  # its first files meant that


def _gemma2(hf: Settings, pattern: int = 2) -> Values:
    return _gemma(hf) | {
        "activation": activation(hf.get("hidden_activation", "gelu_pytorch_tanh")),
        "post_norms": True,
        "attention_scale": hf["query_pre_attn_scalar"] ** -0.5,
        "attention_softcap": hf.get("attn_logit_softcapping"),
        "logit_softcap": hf.get("final_logit_softcapping"),
        **windows(hf, lambda layer: (layer + 1) % pattern != 0),
    }


def _gemma3(hf: Settings) -> Values:
    refuse(hf, "attn_logit_softcapping")
    values = _gemma2(hf | _NO_ROPE, hf["sliding_window_pattern"])
    return values | ropes_by_layer(hf, hf["rope_local_base_freq"]) | {"qk_norm": "head"}


def _olmo2(hf: Settings) -> Values:
    return _llama(hf) | {"qk_norm": "all", "pre_norms": False, "post_norms": True}


def _olmo3(hf: Settings) -> Values:
    return _olmo2(hf | _NO_ROPE) | ropes_by_layer(hf, hf["rope_theta"]) | windows(hf, lambda layer: layer % 4 != 3)


def _smollm3(hf: Settings) -> Values:
    layers = range(hf["num_hidden_layers"])
    # Despite its name, no_rope_layers holds a 1 for each layer that does rotate.
    rotates = hf.get("no_rope_layers") or [(layer + 1) % hf["no_rope_layer_interval"] for layer in layers]
    sliding = windows(hf, lambda layer: hf.get("use_sliding_window", False) and not rotates[layer])
    return _llama(hf) | sliding | {"rope_layers": tuple(layer for layer in layers if rotates[layer])}


def _glm(hf: Settings) -> Values:
    return _llama(hf) | {"rope_interleaved": True, "proj_bias": False}


def _glm4(hf: Settings) -> Values:
    return _glm(hf) | {"post_norms": True}


def _chatglm(hf: Settings) -> Values:
    refuse(hf, "quantization_bit", "pre_seq_len", "apply_residual_connection_post_layernorm", "position_encoding_2d")
    if off := [key for key in ("rmsnorm", "post_layer_norm", "multi_query_attention") if not hf[key]]:
        raise LitModelError(f"config.json turns off {off[0]}, which litmodel does not implement.")
    values = {
        "vocab_size": hf["padded_vocab_size"],
        "block_size": hf["seq_length"],
        "n_layer": hf["num_layers"],
        "n_embd": hf["hidden_size"],
        "n_head": hf["num_attention_heads"],
        "n_query_groups": hf["multi_query_group_num"],
        "head_size": hf["kv_channels"],
        "intermediate_size": hf["ffn_hidden_size"],
        "norm_eps": hf["layernorm_epsilon"],
        "qkv_bias": hf["add_qkv_bias"] or hf["add_bias_linear"],
        "proj_bias": hf["add_bias_linear"],
        "mlp_bias": hf["add_bias_linear"],
        "rotary_percentage": 0.5,
        "rope_interleaved": True,
    }
    if hf["rope_ratio"] == 1:
        return values
    if hf["chatglm_version"] == 2:
        return values | {"rope_scaling": "linear", "rope_factor": hf["rope_ratio"]}
    return values | {"rope_base": 10000.0 * hf["rope_ratio"]}


_LLAMA: Names = {
    "wte": "model.embed_tokens",
    ".norm_1": "input_layernorm",
    ".attn.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ".attn.q_norm": "self_attn.q_norm",
    ".attn.k_norm": "self_attn.k_norm",
    ".attn.proj": "self_attn.o_proj",
    ".norm_2": "post_attention_layernorm",
    ".mlp.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    ".mlp.down": "mlp.down_proj",
    "ln_f": "model.norm",
    "lm_head": "lm_head",
}
_POST_NORMS: Names = _LLAMA | {
    ".post_norm_1": "post_attention_layernorm",
    ".norm_2": "pre_feedforward_layernorm",
    ".post_norm_2": "post_feedforward_layernorm",
}
_EXPERTS: Names = _LLAMA | {
    ".mlp.router": "mlp.gate",
    ".mlp.experts.{}.gate_up": ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
    ".mlp.experts.{}.down": "mlp.experts.{}.down_proj",
}
_GEMMA = {"head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}
_GEMMA2 = _GEMMA | {"num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096}
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}


# GPT-2 and its kin: LayerNorm, a plain MLP, and biases everywhere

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


def _gpt_bigcode(hf: Settings) -> Values:
    return _gpt2(hf) | {"n_query_groups": 1 if hf.get("multi_query", True) else 0}


def _gpt_neox(hf: Settings) -> Values:
    hf = hf | {"rope_theta": hf["rotary_emb_base"], "partial_rotary_factor": hf["rotary_pct"]}
    values = _llama(hf | {"rms_norm_eps": hf["layer_norm_eps"]}) | _CLASSIC
    bias = hf["attention_bias"]
    return values | {"parallel_residual": hf["use_parallel_residual"], "qkv_bias": bias, "proj_bias": bias}


def _phi(hf: Settings) -> Values:
    values = _llama(hf | {"rms_norm_eps": hf["layer_norm_eps"]}) | _CLASSIC
    qk_norm = "head" if hf.get("qk_layernorm") else None
    return values | {"parallel_residual": True, "shared_norm": True, "lm_head_bias": True, "qk_norm": qk_norm}


def _starcoder2(hf: Settings) -> Values:
    biases = dict.fromkeys(("qkv_bias", "proj_bias", "mlp_bias"), hf.get("use_bias", True))
    return _llama(hf | {"rms_norm_eps": hf["norm_epsilon"]}) | windows(hf) | _CLASSIC | biases


_GPT2: Names = {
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
}
_GPT2_DEFAULTS: Settings = {"vocab_size": 50257, "n_positions": 1024, "n_layer": 12, "n_embd": 768, "n_head": 12}
_GPT2_DEFAULTS |= {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}


# Families with a kind of layer from layers/


def _gpt_oss(hf: Settings) -> Values:
    if not rope_parameters(hf):
        yarn = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
        hf = hf | {"rope_parameters": yarn}
    return (
        _llama(hf)
        | windows(hf, lambda layer: layer % 2 == 0)
        | {
            "attention_sinks": True,
            "n_expert": hf["num_local_experts"],
            "n_expert_per_token": hf["num_experts_per_tok"],
            "router_bias": True,
            "mlp_bias": True,
            "swiglu_limit": hf.get("swiglu_limit", 7.0),
            "swiglu_alpha": hf.get("swiglu_alpha", 1.702),
        }
    )


def _deepseek_experts(hf: Settings, router: str) -> Values:
    """Dense layers come first. The others have routed experts, in groups, and shared ones."""
    if hf.get("scoring_func", router) != router or hf.get("moe_layer_freq", 1) != 1:
        raise LitModelError(f"This family needs the scoring_func {router} and a moe_layer_freq of 1.")
    return {
        "n_expert": hf["n_routed_experts"],
        "n_expert_per_token": hf["num_experts_per_tok"],
        "expert_size": hf["moe_intermediate_size"],
        "expert_layers": tuple(range(hf["first_k_dense_replace"], hf["num_hidden_layers"])),
        "shared_expert_size": hf["moe_intermediate_size"] * (hf["n_shared_experts"] or 0),
        "router": router,
        "router_fp32": True,
        "renormalize_experts": bool(hf["norm_topk_prob"]),
        "expert_scale": hf["routed_scaling_factor"],
        "n_expert_groups": hf.get("n_group") or 1,
        "n_expert_groups_per_token": hf.get("topk_group") or 1,
    }


def _glm4_moe(hf: Settings) -> Values:
    qk_norm = "head" if hf.get("use_qk_norm") else None
    return _llama(hf) | _deepseek_experts(hf, "sigmoid") | {"proj_bias": False, "qk_norm": qk_norm}


def _latent_attention(hf: Settings) -> Values:
    values = _llama(hf | {"head_dim": hf["qk_rope_head_dim"]})
    # A scaled RoPE sharpens only the rotated channels. This sharpens them all.
    growth = 0.1 * math.log(max(values.get("rope_factor", 1), 1)) * rope_parameters(hf).get("mscale_all_dim", 0)
    return values | {
        "kv_latent_size": hf["kv_lora_rank"],
        "q_latent_size": hf["q_lora_rank"] or 0,
        "latent_key_size": hf["qk_nope_head_dim"],
        "latent_value_size": hf["v_head_dim"],
        "attention_scale": (hf["qk_nope_head_dim"] + hf["qk_rope_head_dim"]) ** -0.5 * (1 + growth) ** 2,
        "rope_interleaved": bool(hf.get("rope_interleave", True)),
    }


def _deepseek_v2(hf: Settings) -> Values:
    refuse(hf, "norm_topk_prob", "mlp_bias")
    if (method := hf.get("topk_method", "greedy")) not in ("greedy", "group_limited_greedy"):
        raise LitModelError(f"config.json has the topk_method {method!r}, which litmodel does not implement.")
    no_groups = {"n_group": 1, "topk_group": 1} if method == "greedy" else {}
    return _latent_attention(hf) | _deepseek_experts(hf | no_groups, "softmax")


def _deepseek_v3(hf: Settings) -> Values:
    return _latent_attention(hf) | _deepseek_experts(hf, "sigmoid")


def _qwen3_5(hf: Settings) -> Values:
    if not hf.get("attn_output_gate", True):
        raise LitModelError("config.json turns off attn_output_gate, which litmodel does not implement.")
    if hf.get("output_gate_type", "swish") not in ("swish", "silu"):
        raise LitModelError("config.json has an output_gate_type other than swish, which litmodel does not implement.")
    interval = hf.get("full_attention_interval", 4)
    return _llama(hf) | {
        "norm_plus_one": True,
        "qk_norm": "head",
        "attention_gate": True,
        "recurrent": "delta_net",
        "recurrent_layers": layers_of_kind(hf, "linear_attention", lambda layer: (layer + 1) % interval != 0),
        "conv_size": hf["linear_conv_kernel_dim"],
        "delta_key_heads": hf["linear_num_key_heads"],
        "delta_value_heads": hf["linear_num_value_heads"],
        "delta_key_size": hf["linear_key_head_dim"],
        "delta_value_size": hf["linear_value_head_dim"],
    }


def _qwen3_next(hf: Settings) -> Values:
    shared = {"shared_expert_size": hf["shared_expert_intermediate_size"], "shared_expert_gate": True}
    return _qwen3_5(hf) | _qwen_experts(hf) | shared


def _qwen3_5_moe(hf: Settings) -> Values:
    """It has experts in every layer, and always renormalises their weights, whatever its file says."""
    return _qwen3_next(hf | {"decoder_sparse_step": 1, "mlp_only_layers": (), "norm_topk_prob": True})


def _lfm2(hf: Settings) -> Values:
    size: int = hf.get("block_ff_dim") or hf["intermediate_size"]
    if hf["block_auto_adjust_ff_dim"]:  # two thirds, since a gated MLP has three matrices and not two
        size = 2 * size // 3
        if hf["block_ffn_dim_multiplier"] is not None:
            size = int(hf["block_ffn_dim_multiplier"] * size)
            size = math.ceil(size / hf["block_multiple_of"]) * hf["block_multiple_of"]
    attending = hf.get("full_attn_idxs")
    return _llama(hf | {"rms_norm_eps": hf["norm_eps"], "intermediate_size": size}) | {
        "tie_embeddings": hf.get("tie_embedding", hf["tie_word_embeddings"]),
        "qk_norm": "head",
        "recurrent": "short_conv",
        "recurrent_layers": layers_of_kind(hf, "conv", lambda layer: attending is not None and layer not in attending),
        "conv_size": hf["conv_L_cache"],
        "conv_bias": hf.get("conv_bias", False),
    }


def _gemma4(hf: Settings) -> Values:
    if hf.get("use_bidirectional_attention") == "all":  # "vision" is only among an image's tokens
        raise LitModelError("config.json sets use_bidirectional_attention, which litmodel does not implement.")
    n_layer = hf["num_hidden_layers"]
    sliding = [n for n in layers_of_kind(hf, "sliding_attention", lambda n: n % 6 != 5) if n != n_layer - 1]
    n_making_kv = n_layer - hf["num_kv_shared_layers"]
    if {n in sliding for n in range(n_making_kv)} != {n in sliding for n in range(n_layer)}:
        raise LitModelError("num_kv_shared_layers leaves a kind of layer with no keys or values to read.")
    if not hf.get("rope_parameters"):
        full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        hf = hf | {"rope_parameters": {"full_attention": full}}
    full_layers = hf | _gemma4_heads(hf, [layer for layer in range(n_layer) if layer not in sliding])
    values = _llama(full_layers | _NO_ROPE | {"hidden_act": hf["hidden_activation"]}) | ropes_by_layer(hf, 10000.0)
    if hf.get("enable_moe_block"):
        values |= {"n_expert": hf["num_experts"], "n_expert_per_token": hf["top_k_experts"]}
        values |= {"expert_size": hf["moe_intermediate_size"]}
    return values | {
        "block": "gemma4",
        "post_norms": True,
        "embedding_scale": math.sqrt(hf["hidden_size"]),
        "attention_scale": 1.0,
        "logit_softcap": hf.get("final_logit_softcapping"),
        "sliding_window": hf["sliding_window"],
        "sliding_layers": tuple(sliding),
        "local_head_size": hf["head_dim"],
        "local_query_groups": hf["num_key_value_heads"],
        "keys_as_values": hf.get("attention_k_eq_v", False),
        "n_kv_shared_layers": hf["num_kv_shared_layers"],
        "kv_shared_mlp_size": 2 * hf["intermediate_size"] if hf.get("use_double_wide_mlp") else 0,
        "layer_input_size": hf["hidden_size_per_layer_input"] or 0,
        "layer_input_vocab_size": hf["vocab_size_per_layer_input"],
    }


def _gemma4_heads(hf: Settings, full_layers: list[int]) -> Settings:
    """The keys that differ in the layers with no window. Newer files list them layer by layer."""
    if "per_layer_config" not in hf:
        n_groups = hf.get("attention_k_eq_v") and hf.get("num_global_key_value_heads")
        return {
            "head_dim": hf.get("global_head_dim", 512),
            "num_key_value_heads": n_groups or hf["num_key_value_heads"],
        }
    by_layer = {int(layer): changes for layer, changes in (hf["per_layer_config"] or {}).items() if changes}
    last = by_layer.get(full_layers[-1], {})
    if by_layer not in ({}, dict.fromkeys(full_layers, last)) or last.keys() - {"head_dim", "num_key_value_heads"}:
        raise LitModelError("per_layer_config may set only the heads, and alike in all the layers with no window.")
    return last


def _extra_layers(config: Config) -> str:
    """Multi-token prediction is stored apart, or as one more layer. It is for drafting, and changes no logit."""
    return rf"mtp\..*|model\.layers\.{config.n_layer}\..*"


def _shared_kv(config: Config) -> str:
    """Files may hold key and value weights for the layers that read another layer's."""
    layers = "|".join(map(str, range(config.n_layer - config.n_kv_shared_layers, config.n_layer)))
    return rf"model\.layers\.({layers})\.self_attn\.[kv]_(proj|norm)\..*"


_DEEPSEEK: Names = _EXPERTS | {
    ".mlp.shared.gate_up": ("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
    ".mlp.shared.down": "mlp.shared_experts.down_proj",
}
_LATENT: Names = _DEEPSEEK | {
    ".attn.query": "self_attn.q_proj",
    ".attn.q_down": "self_attn.q_a_proj",
    ".attn.q_norm": "self_attn.q_a_layernorm",
    ".attn.q_up": "self_attn.q_b_proj",
    ".attn.kv_down": "self_attn.kv_a_proj_with_mqa",
    ".attn.kv_norm": "self_attn.kv_a_layernorm",
    ".attn.kv_up": "self_attn.kv_b_proj",
}
_QWEN3_5: Names = _EXPERTS | {  # in a recurrent layer, what is our `attn` goes by "recurrent"
    ".recurrent": "linear_attn",
    ".recurrent.qkvz": (*["linear_attn.in_proj_qkv"] * 3, "linear_attn.in_proj_z"),
    ".recurrent.rates": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    ".recurrent.conv": "linear_attn.conv1d",
    ".recurrent.norm": "linear_attn.norm",
    ".recurrent.proj": "linear_attn.out_proj",
    ".mlp.shared.gate_up": ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    ".mlp.shared.down": "mlp.shared_expert.down_proj",
    ".mlp.shared_gate": "mlp.shared_expert_gate",
}
_LFM2: Names = _LLAMA | {
    ".norm_1": "operator_norm",
    ".attn.q_norm": "self_attn.q_layernorm",
    ".attn.k_norm": "self_attn.k_layernorm",
    ".attn.proj": "self_attn.out_proj",
    ".recurrent.kqv": "conv.in_proj",
    ".recurrent.conv": "conv.conv",
    ".recurrent.proj": "conv.out_proj",
    ".norm_2": "ffn_norm",
    ".mlp.gate_up": ("feed_forward.w1", "feed_forward.w3"),
    ".mlp.down": "feed_forward.w2",
    "ln_f": "model.embedding_norm",
}
_GEMMA4: Names = _POST_NORMS | {  # our `moe`, which is beside the MLP, goes by "mlp" as other families' experts do
    ".": "",  # the block itself, which has a scalar
    ".mlp_norm": "post_feedforward_layernorm_1",
    ".mlp": "router",
    ".mlp.router": "router.proj",
    ".mlp.experts.{}.gate_up": ("experts.{}.gate_proj", "experts.{}.up_proj"),
    ".mlp.experts.{}.down": "experts.{}.down_proj",
    ".mlp.norm": "pre_feedforward_layernorm_2",
    ".mlp.post_norm": "post_feedforward_layernorm_2",
    ".input_gate": "per_layer_input_gate",
    ".input_proj": "per_layer_projection",
    ".input_norm": "post_per_layer_input_norm",
    "layer_inputs.table": "model.embed_tokens_per_layer",
    "layer_inputs.linear": "model.per_layer_model_projection",
    "layer_inputs.norm": "model.per_layer_projection_norm",
}
_DELTA_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4}
_DELTA_DEFAULTS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_DELTA_DEFAULTS |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_DELTA_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "norm_topk_prob": True}
_GEMMA4_DEFAULTS = _defaults(262144, 131072, 30, 2304, 8, 9216, num_key_value_heads=4, head_dim=256, sliding_window=512)
_GEMMA4_DEFAULTS |= {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "num_kv_shared_layers": 0}
_GEMMA4_DEFAULTS |= {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}
_LATENT_DEFAULTS = {"kv_lora_rank": 512, "q_lora_rank": 1536}
_LATENT_DEFAULTS |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


# What their classes in `transformers` read from a config.json, and demand of a shape

_SIZE_KEYS = "vocab_size max_position_embeddings num_hidden_layers hidden_size num_attention_heads intermediate_size"
_ROTARY_KEYS = f"{_SIZE_KEYS} tie_word_embeddings hidden_act rope_theta rope_scaling"
_GROUPED_KEYS = f"{_ROTARY_KEYS} num_key_value_heads head_dim"
_LLAMA_KEYS = f"{_GROUPED_KEYS} rms_norm_eps"
_QWEN_KEYS = f"{_LLAMA_KEYS} use_sliding_window sliding_window"
_GEMMA2_KEYS = f"{_LLAMA_KEYS} attention_bias hidden_activation query_pre_attn_scalar sliding_window layer_types"
_GPT2_KEYS = "vocab_size n_positions n_layer n_embd n_head n_inner activation_function layer_norm_epsilon"
_EXPERT_KEYS = "num_experts num_experts_per_tok moe_intermediate_size mlp_only_layers norm_topk_prob"


def _heads_divide_width(config: Config) -> bool:
    return config.n_embd % config.n_head == 0


def _has_usual_head_size(config: Config) -> bool:
    return config.head_size == config.n_embd // config.n_head


def _gemma2_accepts(config: Config) -> bool:
    return _heads_divide_width(config) and config.sliding_window is not None


def _phi3_accepts(config: Config) -> bool:
    return config.rope_scaling is None or (config.rope_scaling == "longrope" and _has_usual_head_size(config))


FAMILIES = {
    "llama": Family(
        read=_llama,
        defaults=_defaults(32000, 2048, 32, 4096, 32, 11008),
        names=_LLAMA,
        architecture="LlamaForCausalLM",
        keys=f"{_LLAMA_KEYS} attention_bias mlp_bias",
        accepts=_heads_divide_width,
    ),
    "mistral": Family(
        read=_mistral,
        defaults=_defaults(32000, 131072, 32, 4096, 32, 14336, num_key_value_heads=8, sliding_window=4096),
        names=_LLAMA,
        architecture="MistralForCausalLM",
        keys=f"{_LLAMA_KEYS} sliding_window",
    ),
    "mixtral": Family(
        read=_mixtral,
        defaults=_defaults(32000, 131072, 32, 4096, 32, 14336, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6)
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
        names=_LLAMA
        | {
            ".mlp.router": "block_sparse_moe.gate",
            ".mlp.experts.{}.gate_up": ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
            ".mlp.experts.{}.down": "block_sparse_moe.experts.{}.w2",
        },
        architecture="MixtralForCausalLM",
        keys=f"{_LLAMA_KEYS} sliding_window num_local_experts num_experts_per_tok",
    ),
    "qwen2": Family(
        read=_qwen2,
        defaults=_defaults(151936, 32768, 32, 4096, 32, 22016, **_QWEN),
        names=_LLAMA,
        architecture="Qwen2ForCausalLM",
        keys=f"{_QWEN_KEYS} layer_types",
    ),
    "qwen3": Family(
        read=_qwen3,
        defaults=_defaults(151936, 32768, 32, 4096, 32, 22016, head_dim=128, **_QWEN),
        names=_LLAMA,
        architecture="Qwen3ForCausalLM",
        keys=f"{_QWEN_KEYS} layer_types attention_bias",
    ),
    "qwen3_moe": Family(
        read=_qwen3_moe,
        defaults=_defaults(151936, 32768, 24, 2048, 32, 6144, num_key_value_heads=4, sliding_window=4096)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        names=_EXPERTS,
        architecture="Qwen3MoeForCausalLM",
        keys=f"{_QWEN_KEYS} attention_bias {_EXPERT_KEYS}",
    ),
    "gemma": Family(
        read=_gemma,
        defaults=_defaults(256000, 8192, 28, 3072, 16, 24576, num_key_value_heads=16, **_GEMMA),
        names=_LLAMA,
        architecture="GemmaForCausalLM",
        keys=f"{_LLAMA_KEYS} attention_bias",
    ),
    "gemma2": Family(
        read=_gemma2,
        defaults=_defaults(256000, 8192, 26, 2304, 8, 9216, **_GEMMA2)
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        names=_POST_NORMS,
        architecture="Gemma2ForCausalLM",
        keys=f"{_GEMMA2_KEYS} final_logit_softcapping attn_logit_softcapping",
        accepts=_gemma2_accepts,
    ),
    "gemma3_text": Family(
        read=_gemma3,
        defaults=_defaults(262208, 131072, 26, 2304, 8, 9216, **_GEMMA2)
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6},
        names=_POST_NORMS,
        architecture="Gemma3ForCausalLM",
        keys=f"{_GEMMA2_KEYS} final_logit_softcapping rope_local_base_freq",
        accepts=_gemma2_accepts,
    ),
    "phi3": Family(
        read=_mistral,
        defaults=_defaults(32064, 4096, 32, 3072, 32, 8192, rms_norm_eps=1e-5, original_max_position_embeddings=4096),
        names=_LLAMA | {".attn.qkv": "self_attn.qkv_proj", ".mlp.gate_up": "mlp.gate_up_proj"},
        architecture="Phi3ForCausalLM",
        keys=f"{_LLAMA_KEYS} sliding_window partial_rotary_factor original_max_position_embeddings",
        accepts=_phi3_accepts,
    ),
    "olmo2": Family(
        read=_olmo2,
        defaults=_defaults(50304, 2048, 32, 4096, 32, 11008, rms_norm_eps=1e-5),
        names=_POST_NORMS,
        architecture="Olmo2ForCausalLM",
        keys=f"{_LLAMA_KEYS} attention_bias",
    ),
    "smollm3": Family(
        read=_smollm3,
        defaults=_defaults(128256, 32768, 36, 2048, 16, 11008, num_key_value_heads=4, rope_theta=2e6)
        | {"tie_word_embeddings": True, "no_rope_layer_interval": 4},
        names=_LLAMA,
        architecture="SmolLM3ForCausalLM",
        keys=f"{_QWEN_KEYS} layer_types attention_bias mlp_bias no_rope_layers",
    ),
    "glm": Family(
        read=_glm,
        defaults=_defaults(151552, 131072, 40, 4096, 32, 13696, num_key_value_heads=2, head_dim=128)
        | {"rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5, "attention_bias": True},
        names=_LLAMA | {".mlp.gate_up": "mlp.gate_up_proj"},
        architecture="GlmForCausalLM",
        keys=f"{_LLAMA_KEYS} attention_bias partial_rotary_factor",
    ),
    "chatglm": Family(
        read=_chatglm,
        defaults={"layernorm_epsilon": 1e-5, "rmsnorm": True, "post_layer_norm": True, "rope_ratio": 1}
        | {"multi_query_attention": False, "add_qkv_bias": False, "add_bias_linear": False},
        blocks="transformer.encoder.layers",
        names={
            "wte": "transformer.embedding.word_embeddings",
            ".norm_1": "input_layernorm",
            ".attn.qkv": "self_attention.query_key_value",
            ".attn.proj": "self_attention.dense",
            ".norm_2": "post_attention_layernorm",
            ".mlp.gate_up": "mlp.dense_h_to_4h",
            ".mlp.down": "mlp.dense_4h_to_h",
            "ln_f": "transformer.encoder.final_layernorm",
            "lm_head": "transformer.output_layer",
        },
    ),
    "gpt2": Family(
        read=_gpt2,
        defaults=_GPT2_DEFAULTS,
        blocks="transformer.h",
        names=_GPT2,
        transposed=True,
        architecture="GPT2LMHeadModel",
        keys=f"{_GPT2_KEYS} tie_word_embeddings scale_attn_weights",
        accepts=_heads_divide_width,
    ),
    "gpt_bigcode": Family(
        read=_gpt_bigcode,
        defaults=_GPT2_DEFAULTS,
        blocks="transformer.h",
        names=_GPT2,
        qkv_by_head=True,
        architecture="GPTBigCodeForCausalLM",
        keys=f"{_GPT2_KEYS} tie_word_embeddings scale_attn_weights multi_query",
        accepts=_heads_divide_width,
    ),
    "gpt_neox": Family(
        read=_gpt_neox,
        defaults=_defaults(
            50432, 2048, 44, 6144, 64, 24576, hidden_act="gelu", layer_norm_eps=1e-5, attention_bias=True
        )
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
        architecture="GPTNeoXForCausalLM",
        keys=f"{_ROTARY_KEYS} layer_norm_eps attention_bias rotary_emb_base rotary_pct use_parallel_residual",
        accepts=_heads_divide_width,
    ),
    "phi": Family(
        read=_phi,
        defaults=_defaults(51200, 2048, 24, 2048, 32, 8192, hidden_act="gelu_new", layer_norm_eps=1e-5)
        | {"partial_rotary_factor": 0.5},
        names=_LLAMA
        | {".attn.q_norm": "self_attn.q_layernorm", ".attn.k_norm": "self_attn.k_layernorm"}
        | {".attn.proj": "self_attn.dense", ".mlp.gate_up": "mlp.fc1", ".mlp.down": "mlp.fc2"}
        | {"ln_f": "model.final_layernorm"},
        architecture="PhiForCausalLM",
        keys=f"{_GROUPED_KEYS} layer_norm_eps partial_rotary_factor qk_layernorm",
        accepts=lambda config: not config.qk_norm or _has_usual_head_size(config),
    ),
    "starcoder2": Family(
        read=_starcoder2,
        defaults=_defaults(49152, 4096, 30, 3072, 24, 12288, num_key_value_heads=2, norm_epsilon=1e-5)
        | {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True},
        names=_LLAMA | {".mlp.gate_up": "mlp.c_fc", ".mlp.down": "mlp.c_proj"},
        architecture="Starcoder2ForCausalLM",
        keys=f"{_GROUPED_KEYS} norm_epsilon use_bias sliding_window",
    ),
    "granite": Family(read=_granite, defaults=_defaults(32000, 2048, 32, 4096, 32, 11008), names=_LLAMA),
    "granitemoehybrid": Family(
        read=_granite4,
        defaults=_defaults(32000, 2048, 32, 4096, 32, 11008, shared_intermediate_size=1024, num_local_experts=8),
        names=_LLAMA | {".mlp.gate_up": "shared_mlp.input_linear", ".mlp.down": "shared_mlp.output_linear"},
    ),
    "olmo3": Family(
        read=_olmo3,
        defaults=_defaults(50304, 2048, 32, 4096, 32, 11008, rms_norm_eps=1e-5, rope_theta=5e5, sliding_window=4096),
        names=_POST_NORMS,
    ),
    "ministral": Family(
        read=_mistral,
        defaults=_defaults(32000, 131072, 32, 4096, 32, 14336, num_key_value_heads=8, sliding_window=4096),
        names=_LLAMA,
    ),
    "ministral3": Family(
        read=_ministral3,
        defaults=_defaults(131072, 262144, 34, 4096, 32, 14336, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5),
        names=_LLAMA,
    ),
    "glm4": Family(
        read=_glm4,
        defaults=_defaults(151552, 131072, 40, 4096, 32, 13696, num_key_value_heads=2, head_dim=128)
        | {"rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5, "attention_bias": True},
        names=_LLAMA
        | {".mlp.gate_up": "mlp.gate_up_proj"}
        | {".post_norm_1": "post_self_attn_layernorm", ".post_norm_2": "post_mlp_layernorm"},
    ),
    "glm4_moe": Family(
        read=_glm4_moe,
        defaults=_defaults(151552, 131072, 46, 4096, 96, 10944, num_key_value_heads=8, rms_norm_eps=1e-5)
        | {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "n_shared_experts": 1}
        | {"first_k_dense_replace": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0}
        | {"partial_rotary_factor": 0.5},
        names=_DEEPSEEK,
        unused=_extra_layers,
    ),
    "deepseek_v2": Family(
        read=_deepseek_v2,
        defaults=_defaults(102400, 2048, 32, 4096, 32, 11008, **_LATENT_DEFAULTS)
        | {"n_routed_experts": 64, "moe_intermediate_size": 1407, "n_shared_experts": 2}
        | {"first_k_dense_replace": 0, "norm_topk_prob": False, "routed_scaling_factor": 1.0},
        names=_LATENT,
    ),
    "deepseek_v3": Family(
        read=_deepseek_v3,
        defaults=_defaults(129280, 4096, 61, 7168, 128, 18432, num_key_value_heads=128, **_LATENT_DEFAULTS)
        | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1}
        | {"first_k_dense_replace": 3, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
        | {"n_group": 8, "topk_group": 4},
        names=_LATENT,
        unused=_extra_layers,
    ),
    "gpt_oss": Family(
        read=_gpt_oss,
        defaults=_defaults(201088, 131072, 36, 2880, 64, 2880, num_key_value_heads=8, head_dim=64, rms_norm_eps=1e-5)
        | {"num_local_experts": 128, "num_experts_per_tok": 4}
        | {"sliding_window": 128, "rope_theta": 150000.0, "attention_bias": True},
        names=_EXPERTS | {".attn": "self_attn", ".mlp.router": "mlp.router"},  # attention itself has the sinks
        stacks=Stacks(always=True, transposed=True, interleaved=True),
    ),
    "qwen3_next": Family(
        read=_qwen3_next,
        defaults=_defaults(151936, 32768, 48, 2048, 16, 5632, num_key_value_heads=2, **_DELTA_DEFAULTS)
        | _DELTA_EXPERTS
        | {"num_experts": 512, "num_experts_per_tok": 10},
        names=_QWEN3_5 | {".recurrent.qkvz": "linear_attn.in_proj_qkvz", ".recurrent.rates": "linear_attn.in_proj_ba"},
        delta_by_head=True,
        unused=_extra_layers,
    ),
    "qwen3_5_text": Family(
        read=_qwen3_5,
        defaults=_defaults(248320, 32768, 32, 4096, 16, 12288, num_key_value_heads=4, **_DELTA_DEFAULTS),
        names=_QWEN3_5,
        unused=_extra_layers,
    ),
    "qwen3_5_moe_text": Family(
        read=_qwen3_5_moe,
        defaults=_defaults(248320, 32768, 40, 2048, 16, 0, num_key_value_heads=2, **_DELTA_DEFAULTS)
        | _DELTA_EXPERTS
        | {"num_experts": 256, "num_experts_per_tok": 8},
        names=_QWEN3_5,
        stacks=Stacks(always=True),
        unused=_extra_layers,
    ),
    "lfm2": Family(
        read=_lfm2,
        defaults=_defaults(65536, 128000, 32, 2560, 32, 12288, num_key_value_heads=8, norm_eps=1e-5, rope_theta=1e6)
        | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}
        | {"tie_word_embeddings": True, "conv_L_cache": 3},
        names=_LFM2,
    ),
    "gemma4_text": Family(
        read=_gemma4,
        defaults=_GEMMA4_DEFAULTS,
        names=_GEMMA4,
        stacks=Stacks(module="experts", always=True),
        unused=_shared_kv,
    ),
    "gemma4_unified_text": Family(
        read=lambda hf: _gemma4(hf | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}),
        defaults=_GEMMA4_DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
        names=_GEMMA4,
        unused=_shared_kv,
    ),
}


# Our own format, for a shape that is none of these: Config's fields as they are, and our module names after "model."

_OWN_TYPE, _OWN_VERSION = "litmodel", 1
CLASS_VERSION = "1+class"  # for the result of a user's class, so that an earlier release refuses it


def own_settings(config: Config) -> Settings:
    return {"model_type": _OWN_TYPE, "format_version": _OWN_VERSION, "config": stock_fields(config)}


def _own(hf: Settings) -> Values:
    if (version := hf["format_version"]) not in (_OWN_VERSION, CLASS_VERSION):
        raise LitModelError(f"config.json has format_version {version!r}; this litmodel reads {_OWN_VERSION}. Upgrade.")
    if unknown := sorted(hf["config"].keys() - {field.name for field in fields(Config)}):
        raise LitModelError(
            f"config.json sets {', '.join(unknown)}, which this litmodel's Config lacks. "
            "Load it with the config.py and model.py that it was trained with."
        )
    return {name: tuple(value) if isinstance(value, list) else value for name, value in hf["config"].items()}


OWN = Family(read=_own, defaults={}, blocks="model.blocks", names={"wte": "model.wte", "lm_head": "model.lm_head"})


def read_config(hf: Settings) -> tuple[Family, Config]:
    """The family and the Config that the contents of a config.json describe."""
    hf = text_settings(hf)
    model_type = hf.get("model_type")
    if not isinstance(model_type, str) or model_type not in (*FAMILIES, _OWN_TYPE):
        supported = ", ".join(sorted([*FAMILIES, *TEXT_TYPES]))
        raise LitModelError(f"The architecture {model_type!r} is not supported. Supported ones: {supported}.")
    family = OWN if model_type == _OWN_TYPE else FAMILIES[model_type]
    try:
        return family, Config(**family.read(family.defaults | hf))
    except KeyError as error:
        raise LitModelError(f"config.json needs a value for {error}.") from error
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise LitModelError(f"config.json holds a value of the wrong kind: {error}.") from error
