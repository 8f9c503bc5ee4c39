"""Every family against `transformers`, on tiny random models that it saved."""

import pytest
from tiny import SIZES, VOCAB, assert_close, assert_same_logits, edit_json, in_chunks, load, oracle, save_model, tokens

from litmodel import LitModelError

SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4, "truncate": False, "mscale": 0.7, "mscale_all_dim": 1.3},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5},
]


@pytest.mark.parametrize("model_type", SIZES)
def test_logits_agree_with_and_without_a_cache(model_type, kernels, tmp_path):
    folder = save_model(model_type, tmp_path)
    model, reference, idx = load(folder, kernels=kernels).model, oracle(folder), tokens(1, 12, vocab=VOCAB)
    assert_same_logits(model, reference)
    assert_close(in_chunks(model, idx, [7, 4, 1]), reference(idx).logits)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 1}),
        ("gpt2", {"n_inner": 50, "scale_attn_weights": False, "activation_function": "relu"}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_fast"}),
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
