"""The config.json of real models, from configs/, with only their sizes changed. `transformers` fills in the weights."""

import json
from pathlib import Path

import torch
import transformers
from tiny import DEVICE, EOS, VOCAB, randomise, save_tokenizer

CONFIGS = Path(__file__).with_name("configs")

_SMALL = {"vocab_size": VOCAB, "vocab_size_per_layer_input": VOCAB, "bos_token_id": 256, "eos_token_id": EOS}
_SMALL |= {"pad_token_id": None, "max_position_embeddings": 256, "original_max_position_embeddings": 8}
_SMALL |= {"hidden_size": 48, "intermediate_size": 60, "block_ff_dim": 80, "block_multiple_of": 12}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24, "sliding_window": 5}
_SMALL |= {"global_head_dim": 32, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 12}
_SMALL |= {"num_experts": 6, "num_local_experts": 6, "n_routed_experts": 6, "first_k_dense_replace": 1}
_SMALL |= {"num_experts_per_tok": 2, "top_k_experts": 2}
_SMALL |= {"moe_intermediate_size": 28, "shared_expert_intermediate_size": 20}
_SMALL |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20, "linear_num_key_heads": 2}
_SMALL |= {"linear_num_value_heads": 4, "full_attention_interval": 2, "mrope_section": [1, 1, 1]}
_SMALL |= {"kv_lora_rank": 20, "q_lora_rank": 28, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
_SMALL |= {"depth": 1, "num_heads": 4, "out_hidden_size": 48, "num_position_embeddings": 4, "image_size": 56}
_SMALL |= {"position_embedding_size": 4, "output_proj_dims": 48, "mm_embed_dim": 48, "mm_posemb_size": 4}
_SMALL |= {"mm_tokens_per_image": 4, "patch_size": 7, "num_hidden_layers": 1}  # the last is for the other senses

_EVERY_HEAD = {"num_key_value_heads": 4}

# A file in configs/ -> more changes to its text model. They keep a setting from being idle at a small size.
MODELS = {
    "gemma-3-multimodal": {"vocab_size": VOCAB, "sliding_window_pattern": 2},
    "Mistral-Small-3.1-24B": {},
    "Ministral-3-3B": {},
    "granite-3.3-8b": {},
    "granite-4.0-350m": {"mamba_n_heads": 6},  # unused, but `transformers` checks it against the width
    "Olmo-3-7B": {},
    "GLM-4.5-Air": {},
    "gpt-oss-20b": {"swiglu_limit": 1.0},
    "Qwen3-Next-80B-A3B": {},
    "Qwen3.5-27B": {},
    "Qwen3.6-35B-A3B": {},
    "LFM2.5-350M": {},
    "gemma-4-26B-A4B": {"final_logit_softcapping": 3.0},
    "gemma-4-12B": {},
    "gemma-4-E2B": {"num_hidden_layers": 4, "num_kv_shared_layers": 2},
    "DeepSeek-V2-Lite": _EVERY_HEAD,
    "DeepSeek-V3": _EVERY_HEAD | {"n_group": 3, "topk_group": 2, "num_experts_per_tok": 3},
}


def real_settings(name):
    return json.loads((CONFIGS / f"{name}.json").read_text())


def _shrink(settings):
    """A size that is 0 or null says that the model lacks something, so it stays."""
    return {
        key: _shrink(value) if isinstance(value, dict) else _SMALL.get(key, value) if value else value
        for key, value in settings.items()
        if key not in ("quantization_config", "auto_map", "dtype", "torch_dtype")
    }


def shrunk_settings(name, **changes):
    settings = _shrink(real_settings(name))
    text = settings.get("text_config", settings)
    text |= {"num_hidden_layers": 2} | MODELS.get(name, {})
    if kinds := text.get("layer_types"):
        text["layer_types"] = [kinds[0], "full_attention"] * (text["num_hidden_layers"] // 2)
    text |= changes
    return settings


def _auto_class(config):
    is_multimodal = hasattr(config, "text_config")
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def save_shrunk(name, folder, **changes):
    """Its config.json has the publisher's spelling. That of `transformers` is beside it, as theirs.json."""
    torch.manual_seed(1)
    folder.mkdir(exist_ok=True)
    settings = json.dumps(shrunk_settings(name, **changes))
    (folder / "config.json").write_text(settings)
    config = transformers.AutoConfig.from_pretrained(folder)
    if name == "Mistral-Small-3.1-24B":  # it has a head of its own, though its config.json does not say so
        config.tie_word_embeddings = False
    model = randomise(_auto_class(config).from_config(config))
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer.add_(torch.randn_like(buffer), alpha=0.15)
    model.save_pretrained(folder)
    (folder / "config.json").rename(folder / "theirs.json")
    (folder / "config.json").write_text(settings)
    save_tokenizer(folder)
    return folder


def whole_oracle(folder):
    """The model in `transformers`, with its other senses. It must find every tensor, and no other."""
    auto_class = _auto_class(transformers.AutoConfig.from_pretrained(folder))
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, problems = auto_class.from_pretrained(folder, **options)
    assert not any(problems.values()), problems
    return model.to(DEVICE).eval()
