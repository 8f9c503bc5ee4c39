"""The keys that families share in a Hugging Face config.json, in both directions, and generation_config.json."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.files import read_json, write_json
from litmodel.sampling import SamplingParams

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


def rope_parameters(hf: Settings) -> Settings:
    given: Settings = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    return {key: value for key, value in given.items() if value is not None}


def rope(hf: Settings) -> dict[str, Any]:
    """Config's RoPE fields, from `rope_parameters` or from the older `rope_theta` and `rope_scaling`."""
    given = rope_parameters(hf)
    values = {
        "rope_base": float(given.get("rope_theta") or hf["rope_theta"]),
        "rotary_percentage": given.get("partial_rotary_factor", hf.get("partial_rotary_factor") or 1.0),
    }
    kind = given.get("rope_type", given.get("type", "default"))
    if "long_factor" in given and kind in ("su", "yarn"):  # LongRoPE's earlier names
        kind = "longrope"
    if kind == "default":
        return values
    if kind == "proportional":  # here the share is of the pairs that turn, and the frequencies are a whole head's
        turning = {"rope_turning_share": values["rotary_percentage"], "rotary_percentage": 1.0}
        return values | turning | {"rope_scaling": kind, "rope_factor": given.get("factor", 1.0)}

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
    supported = "linear, llama3, yarn, longrope, proportional"
    raise LitModelError(f"RoPE scaling of type {kind!r} is not supported. Supported: {supported}.")


def ropes_by_layer(hf: Settings, local_base: float) -> dict[str, Any]:
    """Config's RoPE fields in a family whose layers with a window have a RoPE of their own."""
    by_kind = hf.get("rope_parameters") or {}
    sliding = {"rope_parameters": by_kind.get("sliding_attention"), "rope_scaling": None, "rope_theta": local_base}
    local = rope(hf | sliding)
    if "rope_scaling" in local:
        raise LitModelError("config.json scales the RoPE of sliding layers, which litmodel does not implement.")
    return rope(hf | {"rope_parameters": by_kind.get("full_attention")}) | {"rope_local_base": local["rope_base"]}


def layers_of_kind(hf: Settings, kind: str, is_of_kind: Callable[[int], bool]) -> tuple[int, ...]:
    """The layers that are not plain attention: by `layer_types` or, in older files, by the family's own rule."""
    layers = range(hf["num_hidden_layers"])
    kinds = hf.get("layer_types") or [kind if is_of_kind(layer) else "full_attention" for layer in layers]
    if len(kinds) != len(layers) or not set(kinds) <= {kind, "full_attention"}:
        raise LitModelError(f"layer_types must give full_attention or {kind} for {len(layers)} layers.")
    return tuple(layer for layer in layers if kinds[layer] == kind)


def windows(hf: Settings, slides: Callable[[int], bool] = lambda layer: True) -> dict[str, Any]:
    """The window and the layers that have it."""
    return {
        "sliding_window": hf.get("sliding_window"),
        "sliding_layers": layers_of_kind(hf, "sliding_attention", slides),
    }


def to_hf_keys(config: Config) -> Settings:
    """The Config under every key that any family has for it. A key with several names has them all here."""
    layers = range(config.n_layer)
    scale = config.attention_scale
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
        "num_experts_per_tok top_k_experts": config.n_expert_per_token,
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


_FILTERS = ("top_k", "top_p", "min_p")
# What else changes the text in `transformers`, each with the value that turns it off.
_LACKING = {
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": 0,
    "suppress_tokens": 0,
    "begin_suppress_tokens": 0,
    "sequence_bias": 0,
    "penalty_alpha": 0,
    "typical_p": 1,
}


@dataclass(frozen=True)
class GenerationDefaults:
    """What generation_config.json asks for: the tokens that end a reply, and how to sample."""

    settings: Settings

    @staticmethod
    def read(folder: Path, model_settings: Settings) -> "GenerationDefaults":
        file = folder / "generation_config.json"
        given = {key: value for key, value in read_json(file, optional=True).items() if value is not None}
        settings = {"eos_token_id": model_settings.get("eos_token_id")} | given
        ids = settings["eos_token_id"]
        if ids is not None and not all(type(id_) is int for id_ in (ids if isinstance(ids, list) else [ids])):
            where = file if "eos_token_id" in given else "config.json"
            raise LitModelError(f"eos_token_id in {where} must be a token id or a list of them, not {ids!r}.")
        if lacking := [name for name, off in _LACKING.items() if given.get(name) and given[name] != off]:
            warnings.warn(f"{file.name} sets {', '.join(lacking)}, which litmodel does not apply.", stacklevel=2)
        return GenerationDefaults(settings)

    def write(self, folder: Path, stop_ids: set[int]) -> None:
        """`transformers` stops only on the ids in this file, so the tokenizer's `stop_ids` join them."""
        ids = sorted(self.eos_ids | stop_ids)
        settings = {key: value for key, value in self.settings.items() if key != "_from_model_config"}
        settings["eos_token_id"] = ids[0] if len(ids) == 1 else ids or None
        write_json(folder / "generation_config.json", settings)

    @property
    def eos_ids(self) -> set[int]:
        ids = self.settings.get("eos_token_id")
        return set() if ids is None else {ids} if isinstance(ids, int) else set(ids)

    def params(self, options: dict[str, Any]) -> SamplingParams:
        """The user's options, with those that are missing or None taken from the model.

        As in `transformers`, a model that does not ask for sampling is greedy. Giving a temperature or a filter asks.
        """
        known = [field.name for field in fields(SamplingParams)]
        if unknown := [name for name in options if name not in known]:
            raise LitModelError(f"{unknown[0]!r} is not a sampling option. The options are: {', '.join(known)}.")
        given = {name: value for name, value in options.items() if value is not None}
        names = ("max_new_tokens", "temperature", "repetition_penalty", "length_penalty", *_FILTERS)
        defaults = {name: self.settings[name] for name in names if name in self.settings}
        defaults["stop"] = self.settings.get("stop_strings")
        if not any(name in given for name in ("temperature", *_FILTERS)):  # how to choose is left to the model
            defaults |= {} if self.settings.get("do_sample") else {"temperature": 0.0}
            defaults["num_beams"] = self.settings.get("num_beams", 1)
        params = SamplingParams(**defaults | given)
        if params.num_beams > 1 and given.get("temperature"):
            raise LitModelError("Beam search does not sample. Leave temperature unset or 0, or num_beams at 1.")
        return params
