"""Adapters that PEFT wrote, read by us."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import SIZES, VOCAB, assert_close, assert_same_logits, edit_json, load, oracle, save_model, tokens
from tiny_adapters import CONFIG, WEIGHTS, save_adapter

from litmodel import LitModelError
from litmodel.checkpoint.families import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.parametrize("model_type", SIZES)
@pytest.mark.parametrize("settings", [{"bias": "all"}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_every_linear_layer_of_every_family(model_type, settings, tmp_path):
    base = save_model(model_type, tmp_path / "base")
    plain_only = "num_experts_per_tok" in SIZES[model_type] and "bias" not in settings  # all that PEFT does to experts
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if plain_only else "all-linear"
    theirs = save_adapter(base, tmp_path / "out", target_modules=targets, **settings)
    assert_same_logits(load(tmp_path / "out").model, theirs)


@pytest.mark.parametrize("model_type", SIZES)
def test_the_embedding_and_head_of_every_family(model_type, tmp_path):
    base = save_model(model_type, tmp_path / "base")
    theirs = save_adapter(base, tmp_path / "out", target_modules=[FAMILIES[model_type].names["wte"], "lm_head"])
    assert_same_logits(load(tmp_path / "out").model, theirs)


FEATURES = [
    {"use_rslora": True, "rank_pattern": {"1.self_attn.q_proj": 7, "q_proj": 2}, "alpha_pattern": {"^.*0.*v_proj": 9}},
    {"target_modules": r".*\.1\.mlp\.(up|down)_proj"},
    {"layers_to_transform": 0},
    {"modules_to_save": ["mlp", "input_layernorm"]},
    {"target_modules": ["embed_tokens"]},
    {"target_modules": ["embed_tokens"], "use_dora": True},
    {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    {"target_modules": ["embed_tokens", "lm_head"], "vocab_size": VOCAB + 2},
    {"modules_to_save": ["lm_head"]},
    {"modules_to_save": ["embed_tokens"]},
    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    {"modules_to_save": ["lm_head"], "vocab_size": VOCAB + 2},
    {"modules_to_save": ["embed_tokens", "lm_head"], "vocab_size": VOCAB + 2},
    {"vocab_size": VOCAB - 2},
    {"trainable_token_indices": [7, 2, 200]},
    {"trainable_token_indices": {"embed_tokens": [VOCAB, VOCAB + 1]}, "vocab_size": VOCAB + 2},
]


@pytest.mark.parametrize("base", ["llama", "tied"])
@pytest.mark.parametrize("settings", FEATURES, ids=str)
def test_features(base, settings, request, tmp_path):
    theirs = save_adapter(request.getfixturevalue(base), tmp_path, **settings)
    assert_same_logits(load(tmp_path).model, theirs)


@pytest.mark.parametrize("start", ["mica", "nora"])
def test_starts_that_leave_the_base_unchanged(start, llama, tmp_path):
    theirs = save_adapter(llama, tmp_path, init_lora_weights=start)
    assert_same_logits(load(tmp_path).model, theirs)


def test_a_base_with_a_head_of_its_own_is_not_tied_whatever_its_config_says(tmp_path):
    base = save_model("llama", tmp_path / "base")
    edit_json(base / "config.json", tie_word_embeddings=True)
    theirs = save_adapter(base, tmp_path / "out", target_modules=["embed_tokens"])
    assert_same_logits(load(tmp_path / "out").model, theirs)


def test_new_rows_that_peft_did_not_save_are_reported(llama, tmp_path):
    save_adapter(llama, tmp_path, VOCAB + 2, target_modules=["lm_head"])
    with pytest.warns(UserWarning, match="adds tokens but has no model.embed_tokens"):
        assert load(tmp_path).model.config.vocab_size == VOCAB + 2


def test_an_old_pickled_adapter(llama, tmp_path):
    theirs = save_adapter(llama, tmp_path, modules_to_save=["lm_head"])
    tensors, head = load_file(tmp_path / WEIGHTS), "base_model.model.lm_head"
    tensors[f"{head}.modules_to_save.default.weight"] = tensors.pop(f"{head}.weight")
    tensors[f"{head}.original_module.weight"] = oracle(llama).lm_head.weight.data.cpu()
    torch.save(tensors, tmp_path / "adapter_model.bin")
    (tmp_path / WEIGHTS).unlink()
    (tmp_path / CONFIG).write_text('{"peft_type": "LORA", "r": 3, "lora_alpha": 5, "enable_lora": null}')
    assert_same_logits(load(llama, adapter=tmp_path).model, theirs)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("peft_type", "IA3", "IA3"),
        ("task_type", "SEQ_CLS", "SEQ_CLS"),
        ("init_lora_weights", "pissa_niter_4", "pissa"),
        ("layer_replication", [[0, 2], [1, 2]], "layer_replication"),
        ("alora_invocation_tokens", [1], "alora_invocation_tokens"),
        ("later_config", {"on": True}, "later_config"),
        ("r", 0, "malformed r"),
        ("alpha_pattern", {"(": 1}, "alpha_pattern"),
        ("r", 4, r"should be \(4, 72\)"),
        ("use_dora", True, "magnitude .* is absent"),
    ],
)
def test_settings_are_refused_by_name(key, value, words, llama, tmp_path):
    save_adapter(llama, tmp_path)
    edit_json(tmp_path / CONFIG, **{key: value})
    with pytest.raises(LitModelError, match=words):
        load(tmp_path)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t: {k.replace("base_model.", "other."): v for k, v in t.items()}, "other.model.*no such module"),
        (lambda t: {k: v for k, v in t.items() if k != f"{Q}.lora_B.weight"}, "B of .*q_proj is absent"),
        (lambda t: t | {f"{Q}.lora_E": torch.ones(3)}, "lora_E"),
        (lambda t: t | {f"{Q}.bias": torch.ones(120)}, "bias of .*should be absent"),
        (lambda t: {}, "no tensors"),
    ],
)
def test_no_tensor_is_dropped_or_missed(edit, words, llama, tmp_path):
    save_adapter(llama, tmp_path)
    save_file(edit(load_file(tmp_path / WEIGHTS)), tmp_path / WEIGHTS)
    with pytest.raises(LitModelError, match=words):
        load(tmp_path)


@pytest.mark.parametrize("changes", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"num_key_value_heads": 3}])
def test_a_wrong_base_is_refused(changes, llama, tmp_path):
    save_adapter(llama, tmp_path / "out")
    with pytest.raises(LitModelError, match=f"does not fit .*other.* it names {llama}"):
        load(save_model("llama", tmp_path / "other", **changes), adapter=tmp_path / "out")


def test_another_tools_bookkeeping_key_is_passed_over_as_in_peft(llama, tmp_path):
    theirs, idx = save_adapter(llama, tmp_path), tokens(1, 9)
    edit_json(tmp_path / CONFIG, unsloth_training_method="lora")
    with pytest.warns(UserWarning, match="unsloth_training_method"):
        assert_close(load(tmp_path).model(idx), theirs(idx).logits)
