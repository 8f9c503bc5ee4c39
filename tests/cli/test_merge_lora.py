import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import SIZES, TEMPLATE, VOCAB, assert_same_logits, edit_json, load, oracle, save_model
from tiny_adapters import save_adapter

from litmodel.checkpoint.families import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("model_type", SIZES)
def test_transformers_loads_the_merge_of_a_tied_base_trained_apart(model_type, tmp_path, cli):
    base = save_model(model_type, tmp_path / "base", tie_word_embeddings=True)
    whole = [FAMILIES[model_type].names["wte"], "lm_head"]
    theirs = save_adapter(base, tmp_path / "adapter", VOCAB + 2, target_modules="all-linear", modules_to_save=whole)
    out = tmp_path / "new" / "merged"
    assert cli("merge_lora", tmp_path / "adapter", "--out_dir", out)[:2] == (0, f"{out}\n")
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    llm = load(out)
    assert_same_logits(llm.model, theirs)
    assert_same_logits(llm.model, oracle(out))
    assert llm.tokenizer.chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("flags", "merged", "drift"),
    [
        ([], torch.tensor(1.001), "100.0% of the adapter's change. So the result is in float32"),
        (["--precision", "bf16-true"], torch.tensor(1.0).bfloat16(), "100.0%"),
        (["--precision", "32-true"], torch.tensor(1.001), " 0.0%"),
    ],
)
def test_a_change_that_rounding_loses_is_kept_unless_asked_and_then_reported(flags, merged, drift, tmp_path, cli):
    base, name = save_model("llama", tmp_path / "base"), "model.layers.0.mlp.up_proj"
    weights = {key: torch.ones_like(value).bfloat16() for key, value in load_file(base / "model.safetensors").items()}
    save_file(weights, base / "model.safetensors")
    (adapter := tmp_path / "adapter").mkdir()
    factors = {"A": torch.ones(1, 72), "B": torch.full((100, 1), 0.001)}
    factors = {f"base_model.model.{name}.lora_{key}.weight": value for key, value in factors.items()}
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')

    status, _, report = cli("merge_lora", adapter, "--base", base, "--out_dir", tmp_path / "out", *flags)
    assert status == 0 and drift in report
    assert report.count("\n") == (1 if flags else 2)
    weight = load_file(tmp_path / "out" / "model.safetensors")[f"{name}.weight"]
    torch.testing.assert_close(weight, merged.expand(100, 72), atol=0, rtol=0)
    assert f"torch.{json.loads((tmp_path / 'out' / 'config.json').read_text())['dtype']}" == str(merged.dtype)


def test_a_refused_merge_leaves_nothing_and_overwrites_nothing(llama, tmp_path, cli):
    adapter = tmp_path / "adapter"
    save_adapter(llama, adapter, lora_bias=True)
    status, _, error = cli("merge_lora", adapter, "--out_dir", adapter)
    assert status == 1 and "not an empty folder" in error
    status, _, error = cli("merge_lora", adapter, "--out_dir", tmp_path / "out")
    assert status == 1 and "lora_bias" in error
    edit_json(adapter / "adapter_config.json", format_version=1, method="adapter", settings={}, vocab_size=VOCAB)
    status, _, error = cli("merge_lora", adapter, "--out_dir", tmp_path / "out")
    assert status == 1 and "Only LoRA" in error
    assert list(tmp_path.iterdir()) == [adapter]
