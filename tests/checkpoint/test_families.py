"""Every family against `transformers`, on tiny random models that it saved."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from shrunk import MODELS, real_settings
from tiny import (
    DEVICE,
    SIZES,
    VOCAB,
    assert_batched_equals_alone,
    assert_close,
    assert_same_logits,
    edit_json,
    in_chunks,
    load,
    oracle,
    save_model,
    tokens,
)

from litmodel import LitModelError
from litmodel.checkpoint.families import FAMILIES, read_config
from litmodel.checkpoint.multimodal import text_settings
from litmodel.cli.chat import Conversation

SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4, "truncate": False, "mscale": 0.7, "mscale_all_dim": 1.3},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5},
]
# Triton's interpreter takes seconds a model. Each kernel that these launch, another model launches with the same flags.
NOTHING_NEW_FOR_TRITON = {"gemma", "glm4", "gpt2", "ministral", "mixtral", "phi3", "qwen2"}


@pytest.mark.parametrize("model_type", SIZES)
def test_logits_agree_with_and_without_a_cache(model_type, kernels, unchecked, tmp_path):
    if kernels == "triton" and DEVICE == "cpu" and model_type in NOTHING_NEW_FOR_TRITON:
        pytest.skip("other models cover its kernels")
    folder = save_model(model_type, tmp_path)
    model, reference, idx = load(folder, kernels=kernels).model, oracle(folder), tokens(1, 12, vocab=VOCAB)
    assert_same_logits(model, reference)
    assert_close(in_chunks(model, idx, [7, 4, 1]), reference(idx).logits)


@pytest.mark.parametrize("model_type", SIZES)
def test_batched_equals_alone(model_type, tmp_path):
    assert_batched_equals_alone(load(save_model(model_type, tmp_path), kernels="auto"))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 1}),
        ("gpt2", {"n_inner": 50, "scale_attn_weights": False, "activation_function": "relu"}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_fast"}),
        ("gpt_bigcode", {"multi_query": False}),
        ("phi", {"qk_layernorm": True}),
        ("qwen3", {"attention_bias": True, "use_sliding_window": False}),
        (
            "qwen3_moe",
            {"norm_topk_prob": True, "mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 4},
        ),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("starcoder2", {"use_bias": False}),
    ],
)
def test_options_within_a_family(model_type, changes, tmp_path):
    folder = save_model(model_type, tmp_path, **changes)
    assert_same_logits(load(folder).model, oracle(folder))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_rope_in_both_spellings(scaling, tmp_path):
    if scaling["rope_type"] in ("llama3", "yarn"):
        scaling = scaling | {"original_max_position_embeddings": 32}
    folder = save_model("llama", tmp_path, rope_parameters=scaling | {"rope_theta": 500000.0})
    model, reference = load(folder).model, oracle(folder)
    assert model.config.rope_base == 500000
    assert_same_logits(model, reference, length=50)

    older = {key.replace("rope_type", "type"): value for key, value in scaling.items()}
    edit_json(folder / "config.json", drop=["rope_parameters"], rope_theta=500000, rope_scaling=older)
    assert_same_logits(load(folder).model, reference, length=50)


def test_the_older_spelling_of_neox(tmp_path):
    folder = save_model("gpt_neox", tmp_path, rotary_emb_base=300)
    reference = oracle(folder)
    edit_json(folder / "config.json", drop=["rope_parameters"], rotary_emb_base=300, rotary_pct=0.5)
    assert_same_logits(load(folder).model, reference)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported.*gpt2.*gpt_neox.*llama"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "'wide'"),
    ],
)
def test_what_we_lack_is_refused_by_name(changes, message, tmp_path):
    edit_json(save_model("llama", tmp_path) / "config.json", **changes)
    with pytest.raises(LitModelError, match=message):
        load(tmp_path)


def test_every_family_is_tested():
    shrunk = {text_settings(real_settings(name))["model_type"] for name in MODELS}
    assert set(SIZES) | shrunk | {"chatglm"} == set(FAMILIES)  # the last two have files of their own


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - {"chatglm"}))
def test_a_key_that_is_absent_takes_the_default_of_transformers(model_type):
    no_usable_default = {"deepseek_v2": {"num_experts_per_tok": 2}, "glm4_moe": {"head_dim": 128}}
    no_usable_default["granitemoehybrid"] = {"layer_types": ["attention"] * 32, "num_local_experts": 0}
    given = no_usable_default.get(model_type, {})
    spelled_out = transformers.AutoConfig.for_model(model_type, **given).to_dict()
    assert read_config({"model_type": model_type} | given)[1] == read_config(spelled_out)[1]


@pytest.mark.parametrize("model_type", SIZES)
def test_the_older_spelling_of_every_family(model_type, tmp_path):
    file = save_model(model_type, tmp_path) / "config.json"
    reference, hf = oracle(tmp_path), json.loads(file.read_text())
    rope, older = hf.get("rope_parameters", {}), {"torch_dtype": "float32"}
    if model_type == "gemma3_text":
        older |= {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"], "sliding_window_pattern": 2}
        rope = rope["full_attention"]
        older |= {"rope_scaling": {"type": "linear", "factor": rope["factor"]}}
    older |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    older |= {"rotary_pct": 0.5} if model_type == "gpt_neox" else {}
    older |= {"num_experts": 5} if model_type == "qwen3_moe" else {}
    newer = ["rope_parameters", "layer_types", "no_rope_layers", "dtype"]
    if model_type == "ministral":  # it never had a rule in place of the list
        newer.remove("layer_types")
    edit_json(file, drop=newer + ["num_local_experts"] * (model_type == "qwen3_moe"), **older)
    assert_same_logits(load(tmp_path).model, reference)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_experts_that_are_stored_stacked(model_type, tmp_path):
    reference = oracle(save_model(model_type, tmp_path))
    assert "model.layers.0.mlp.experts.gate_up_proj" in reference.state_dict()
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    assert_same_logits(load(tmp_path).model, reference)


@pytest.mark.parametrize("model_type", SIZES)
def test_finetune_lora_takes_a_step(model_type, cli, tmp_path):
    base, data, idx = save_model(model_type, tmp_path / "base"), tmp_path / "rows.csv", tokens(1, 5)
    data.write_text("prompt,completion\nHi,Hello\nBye,Farewell\n")
    flags = ["--data", data, "--out_dir", tmp_path, "--train.max_steps", 1, "--train.lr", 0.01]
    assert cli("finetune_lora", base, *flags, "--eval.max_new_tokens", 2)[0] == 0
    assert not torch.allclose(load(tmp_path / "final").model(idx), load(base).model(idx), atol=1e-3)


@torch.no_grad()
def test_longrope_on_both_sides_of_the_original_context(kernels, unchecked, tmp_path, monkeypatch):
    monkeypatch.setattr("litmodel.generate.PREFILL_CHUNK", 16)
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 2.0], "long_factor": [2.0, 3.0, 5.0, 8.0, 13.0, 21.0]}
    scaling = {"rope_type": "longrope", **factors}
    folder = save_model("phi3", tmp_path, original_max_position_embeddings=32, rope_parameters=scaling)
    reference = oracle(folder)
    edit_json(folder / "config.json", drop=["rope_parameters"], rope_scaling={"type": "longrope", **factors})
    llm = load(folder, kernels=kernels)
    edit_json(folder / "config.json", rope_scaling={"type": "su", **factors})  # its earlier name
    assert load(folder).model.config == llm.model.config
    for length in (32, 33):
        assert_same_logits(llm.model, reference, length)

    ids = tokens(30, vocab=VOCAB).tolist()  # the reply crosses from short to long
    out = llm.generate(ids, max_new_tokens=5, ignore_eos=True)
    for token, logprob in zip(out.tokens, out.logprobs, strict=True):
        expected = reference(torch.tensor([ids], device=reference.device)).logits[0, -1].log_softmax(-1)
        assert (token, logprob) == (expected.argmax(), pytest.approx(expected.max().item(), abs=1e-4))
        ids.append(token)

    if kernels == "triton" and DEVICE == "cpu":  # a chat asks nothing new of the kernels, and is slow to interpret
        return
    chat = Conversation(llm)
    for text in ("a", "b"):  # the first turn is short, and the second long
        assert "".join(chat.say(text, max_new_tokens=3)) == llm.generate(chat.messages[:-1], max_new_tokens=3).text
