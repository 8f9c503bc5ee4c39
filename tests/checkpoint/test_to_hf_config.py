import json
from dataclasses import replace

import pytest
import torch
import transformers
from tiny import DEVICE, SIZES, assert_same_logits, edit_json, oracle, randomise, save_tokenizer, tiny_config, tokens
from tiny_adapters import assert_reloads, finetune

from litmodel import GPT, LitModelError
from litmodel.checkpoint.families import FAMILIES, read_config
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.save import save_result, to_hf_config, to_hf_configs

ROPE = {"rope_factor": 4.0, "rope_original_block_size": 16}


def saved(config, settings, folder):
    (folder / "config.json").write_text(json.dumps(settings))
    model = randomise(GPT(config)).to(DEVICE)
    model.kernels = "torch"
    save_result(model, Checkpoint.open(folder), None, folder)
    return model


def config_of(model_type):
    return read_config(transformers.AutoConfig.for_model(model_type, vocab_size=61, **SIZES[model_type]).to_dict())[1]


@pytest.mark.parametrize("model_type", [name for name in SIZES if FAMILIES[name].architecture])
def test_each_family_is_found_and_transformers_agrees(model_type, tmp_path):
    config = config_of(model_type)
    (settings,) = [each for each in to_hf_configs(config) if each["model_type"] == model_type]
    model, theirs = saved(config, settings, tmp_path), oracle(tmp_path)
    assert settings["architectures"] == [type(theirs).__name__]
    assert_same_logits(model, theirs)


@pytest.mark.parametrize(
    ("changes", "model_type"),
    [
        ({}, "llama"),
        ({"tie_embeddings": True, "mlp_bias": True}, "llama"),
        ({"rope_scaling": "linear", "rope_factor": 2.0}, "llama"),
        ({"rope_scaling": "llama3", "rope_fast_turns": 4.0} | ROPE, "llama"),
        ({"rope_scaling": "yarn", "rope_magnitude": 1.2} | ROPE, "llama"),
        (
            {"rope_scaling": "longrope", "rope_short_factors": [1.5] * 12, "rope_long_factors": [3.0] * 12} | ROPE,
            "llama",
        ),
        ({"n_embd": 42}, "mistral"),
        ({"sliding_window": 5}, "mistral"),
        ({"sliding_window": 5, "sliding_layers": [1]}, "smollm3"),
        ({"rotary_percentage": 0.5}, "phi3"),
        ({"qk_norm": "head"}, "qwen3"),
    ],
)
def test_a_shape_written_by_hand_finds_its_family(changes, model_type, tmp_path):
    config = tiny_config(**changes)
    assert to_hf_config(config)["model_type"] == model_type
    assert_same_logits(saved(config, to_hf_config(config), tmp_path), oracle(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("qwen3", {"mlp_bias": True}), ("gpt_neox", {"n_query_groups": 2}), ("mixtral", {"sliding_layers": [0]})],
)
def test_a_setting_that_transformers_would_ignore_is_not_given_to_it(model_type, changes):
    assert to_hf_config(replace(config_of(model_type), **changes))["model_type"] == "litmodel"


def test_lora_reloads_where_a_layers_parts_differ_from_block_to_block(tmp_path):
    config = tiny_config(block="gemma4", n_kv_shared_layers=1, vocab_size=300)
    saved(config, to_hf_config(config), tmp_path)
    save_tokenizer(tmp_path)
    assert_reloads(finetune(tmp_path, tmp_path / "adapter", "lora"), tmp_path / "adapter")


def test_a_shape_of_no_family_reloads_from_our_own_format(tmp_path):
    config = tiny_config(post_norms=True, n_expert=3, expert_layers=(1,), positions="learned", tie_embeddings=True)
    model = saved(config, to_hf_config(config), tmp_path)
    again = Checkpoint.open(tmp_path).load(torch.device(DEVICE), torch.float32)
    again.kernels, idx = "torch", tokens(2, 9)
    assert again.config == config
    torch.testing.assert_close(again(idx), model(idx))

    edit_json(tmp_path / "config.json", config=to_hf_config(config)["config"] | {"n_wings": 2})
    with pytest.raises(LitModelError, match="n_wings"):
        Checkpoint.open(tmp_path)
    edit_json(tmp_path / "config.json", format_version=2)
    with pytest.raises(LitModelError, match="format_version 2"):
        Checkpoint.open(tmp_path)
