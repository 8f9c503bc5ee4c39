"""A Config -> the contents of a config.json: the way back from families.py, for a model trained from scratch.

Each family is offered the Config in its own keys, and is taken only if reading them gives the same model again.
"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from litmodel.checkpoint.families import Family, own_settings, read_config
from litmodel.checkpoint.names import links
from litmodel.checkpoint.settings import Settings
from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.model import GPT

# The keys that each family's class in `transformers` acts on. It would ignore any other, and give other logits.
_SIZES = "vocab_size max_position_embeddings num_hidden_layers hidden_size num_attention_heads intermediate_size"
_ROTARY = f"{_SIZES} tie_word_embeddings hidden_act rope_theta rope_scaling"
_GROUPED = f"{_ROTARY} num_key_value_heads head_dim"
_LLAMA = f"{_GROUPED} rms_norm_eps"
_QWEN = f"{_LLAMA} use_sliding_window sliding_window"
_GEMMA = f"{_LLAMA} attention_bias hidden_activation query_pre_attn_scalar sliding_window layer_types"
_GPT2 = "vocab_size n_positions n_layer n_embd n_head n_inner activation_function layer_norm_epsilon"
_EXPERTS = "num_experts num_experts_per_tok moe_intermediate_size mlp_only_layers norm_topk_prob"
_KEYS = {
    "llama": f"{_LLAMA} attention_bias mlp_bias",
    "mistral": f"{_LLAMA} sliding_window",
    "mixtral": f"{_LLAMA} sliding_window num_local_experts num_experts_per_tok",
    "qwen2": f"{_QWEN} layer_types",
    "qwen3": f"{_QWEN} layer_types attention_bias",
    "qwen3_moe": f"{_QWEN} attention_bias {_EXPERTS}",
    "gemma": f"{_LLAMA} attention_bias",
    "gemma2": f"{_GEMMA} final_logit_softcapping attn_logit_softcapping",
    "gemma3_text": f"{_GEMMA} final_logit_softcapping rope_local_base_freq",
    "phi3": f"{_LLAMA} sliding_window partial_rotary_factor original_max_position_embeddings",
    "olmo2": f"{_LLAMA} attention_bias",
    "smollm3": f"{_QWEN} layer_types attention_bias mlp_bias no_rope_layers",
    "glm": f"{_LLAMA} attention_bias partial_rotary_factor",
    "gpt2": f"{_GPT2} tie_word_embeddings scale_attn_weights",
    "gpt_bigcode": f"{_GPT2} tie_word_embeddings scale_attn_weights multi_query",
    "gpt_neox": f"{_ROTARY} layer_norm_eps attention_bias rotary_emb_base rotary_pct use_parallel_residual",
    "phi": f"{_GROUPED} layer_norm_eps partial_rotary_factor qk_layernorm",
    "starcoder2": f"{_GROUPED} norm_epsilon use_bias sliding_window",
}
_CLASSES = "Llama Mistral Mixtral Qwen2 Qwen3 Qwen3Moe Gemma Gemma3 Gemma2 Phi3 Olmo2 SmolLM3 Glm GPTBigCode GPTNeoX"
_CLASS_OF = {name.lower(): f"{name}ForCausalLM" for name in f"{_CLASSES} Phi Starcoder2".split()}


def describe(config: Config) -> Settings:
    """In the first family that has this shape or, if none has, in our own format."""
    return next(descriptions(config))


def descriptions(config: Config) -> Iterator[Settings]:
    """In every family that has this shape, and last in our own format."""
    spellings = _spellings(config)
    for model_type, keys in _KEYS.items():
        name = _CLASS_OF.get(model_type.removesuffix("_text").replace("_", ""), "GPT2LMHeadModel")
        proposal = {"model_type": model_type, "architectures": [name]} | {key: spellings[key] for key in keys.split()}
        proposal |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))  # or the family's would apply
        try:
            family, read = read_config(proposal)
        except LitModelError:  # this family cannot even express the shape
            continue
        if _meaning(read) == _meaning(config) and _names_all(family, read) and _accepted(model_type, config):
            yield proposal
    yield own_settings(config)


def _spellings(config: Config) -> Settings:
    """The Config under every key that any family has for it."""
    layers, scale = range(config.n_layer), config.attention_scale
    activation = {"gelu_tanh": "gelu_pytorch_tanh"}.get(config.activation, config.activation)
    values = {
        "vocab_size": config.vocab_size,
        "max_position_embeddings n_positions": config.block_size,
        "num_hidden_layers n_layer": config.n_layer,
        "hidden_size n_embd": config.n_embd,
        "tie_word_embeddings": config.tie_embeddings,
        "use_parallel_residual": config.parallel_residual,
        "num_attention_heads n_head": config.n_head,
        "num_key_value_heads": config.n_query_groups,
        "multi_query": config.n_query_groups == 1,
        "head_dim": config.head_size,
        "query_pre_attn_scalar": round(scale**-2) if scale else config.head_size,
        "scale_attn_weights": scale != 1,
        "sliding_window": config.sliding_window,
        "use_sliding_window": config.sliding_window is not None,
        "layer_types": ["sliding_attention" if config.window(layer) else "full_attention" for layer in layers],
        "qk_layernorm": config.qk_norm is not None,
        "attn_logit_softcapping": config.attention_softcap,
        "final_logit_softcapping": config.logit_softcap,
        "rope_theta rotary_emb_base": config.rope_base,
        "rope_local_base_freq": config.rope_local_base or config.rope_base,
        "no_rope_layers": [int(config.rotates(layer)) for layer in layers],
        "partial_rotary_factor rotary_pct": config.rotary_percentage,
        "rope_scaling": _rope_scaling(config),
        "original_max_position_embeddings": config.rope_original_block_size,
        "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_epsilon": config.norm_eps,
        "intermediate_size n_inner": config.intermediate_size,
        "hidden_act hidden_activation activation_function": activation,
        "num_local_experts num_experts": config.n_expert,
        "num_experts_per_tok": config.n_expert_per_token,
        "moe_intermediate_size": config.expert_size,
        "mlp_only_layers": [layer for layer in layers if not config.has_experts(layer)],
        "norm_topk_prob": config.renormalize_experts,
        "attention_bias use_bias": config.qkv_bias,
        "mlp_bias": config.mlp_bias,
    }
    return {key: value for keys, value in values.items() for key in keys.split()}


def _rope_scaling(config: Config) -> Settings | None:
    if config.rope_scaling is None:
        return None
    slow, fast = config.rope_slow_turns, config.rope_fast_turns
    original = {"original_max_position_embeddings": config.rope_original_block_size}
    magnified = original | {"attention_factor": config.rope_magnitude}
    by_kind: dict[str, Settings] = {
        "llama3": original | {"low_freq_factor": slow, "high_freq_factor": fast},
        "yarn": magnified | {"beta_slow": slow, "beta_fast": fast, "truncate": config.rope_truncate},
        "longrope": magnified | {"short_factor": config.rope_short_factors, "long_factor": config.rope_long_factors},
    }
    return {"rope_type": config.rope_scaling, "factor": config.rope_factor} | by_kind.get(config.rope_scaling, {})


def _meaning(config: Config) -> dict[str, Any]:
    """Every field, with one spelling for those that have several: "all layers" is None, or a list of them all."""
    layers = range(config.n_layer)
    return asdict(config) | {
        "attention_scale": round(config.attention_scale or config.head_size**-0.5, 9),
        "embedding_scale": round(config.embedding_scale, 9),
        "sliding_layers": [config.window(layer) for layer in layers],
        "rope_layers": [config.rotates(layer) for layer in layers],
        "expert_layers": [config.has_experts(layer) for layer in layers],
        "rope_short_factors": list(config.rope_short_factors),
        "rope_long_factors": list(config.rope_long_factors),
    }


def _names_all(family: Family, config: Config) -> bool:
    """Whether the family has a name for each parameter. An edited model.py may have more."""
    with torch.device("meta"):
        model = GPT(config)
    named = {f"{link.ours}.{kind}" for link in links(family, model) for kind in link.kinds}
    return named >= model.state_dict().keys()


def _accepted(model_type: str, config: Config) -> bool:
    """What `transformers` demands besides, which reading a file never needs to check."""
    if model_type in ("llama", "gemma2", "gemma3_text", "gpt2", "gpt_bigcode", "gpt_neox") and (
        config.n_embd % config.n_head
    ):
        return False
    if model_type in ("gemma2", "gemma3_text"):
        return config.sliding_window is not None
    if model_type == "phi" and config.qk_norm:
        return config.head_size == config.n_embd // config.n_head
    if model_type == "phi3":
        usual_heads = config.head_size == config.n_embd // config.n_head
        return config.rope_scaling is None or (config.rope_scaling == "longrope" and usual_heads)
    return True
