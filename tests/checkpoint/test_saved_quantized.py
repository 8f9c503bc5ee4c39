"""A quantised model is saved as it is, and loads with no wide weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import edit_json, load, save_model

from litmodel import LitModelError, finetune
from litmodel.model import Linear

IDS = [[5, 9, 200, 31, 7]]


def packed(llm):
    return {name: layer.quantized for name, layer in llm.model.named_modules() if getattr(layer, "quantized", None)}


def assert_same_model(ours, saved):
    assert {name: (type(each), each.layout) for name, each in packed(ours).items()} == {
        name: (type(each), each.layout) for name, each in packed(saved).items()
    }
    assert packed(saved) and torch.equal(ours.logits(IDS), saved.logits(IDS))


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "gpt2", "gpt_neox", "phi3", "qwen3_moe"])
@pytest.mark.parametrize(("mode", "with_head"), [("int8", False), ("int4-rtn", True)])
def test_it_loads_as_the_model_that_was_saved(model_type, mode, with_head, tmp_path):
    llm = load(save_model(model_type, tmp_path / "wide"), quantize=mode, quantize_head=with_head)
    llm.save(tmp_path / "small")
    shutil.rmtree(tmp_path / "wide")
    assert_same_model(llm, saved := load(tmp_path / "small"))
    saved.save(tmp_path / "again")
    assert_same_model(llm, load(tmp_path / "again"))


@pytest.fixture
def small(cli, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert cli("quantize", llama, "--out_dir", tmp_path / "small")[:2] == (0, f"{tmp_path / 'small'}\n")
    return tmp_path / "small"


def test_the_command_keeps_the_calibrated_weights(small, llama, tmp_path):
    llm = load(llama, quantize="int4", quantize_head=True)
    shutil.rmtree(tmp_path / "cache")
    assert_same_model(llm, saved := load(small))
    assert not any(hasattr(layer, "weight") for layer in saved.model.modules() if isinstance(layer, Linear))
    assert (small / "model.safetensors").stat().st_size < 0.35 * (llama / "model.safetensors").stat().st_size


@pytest.mark.parametrize("options", [{}, {"add_tokens": ["<new>"]}, {"method": "adapter_v2"}, {"method": "full"}])
def test_it_can_be_finetuned(options, small, tmp_path):
    rows = [{"prompt": "a", "completion": "b"}] * 4
    settings = {"train": {"max_steps": 2, "lr": 0.01}, "eval": {"max_new_tokens": 0}, "val_data": rows}
    result = finetune(small, data=rows, out_dir=tmp_path / "out", precision="32-true", **settings | options)
    llm, state = load(result), torch.load(tmp_path / "out/step-000002/training_state.pt")
    ids = llm.tokenizer.encode_chat([{"role": "user", "content": "a"}]) + llm.tokenizer.encode("b<|end|>")
    assert -llm.logprobs([ids])[0][-2:].mean().item() == pytest.approx(state["val_losses"][2], abs=1e-4)


def test_an_adapter_from_the_wide_base_runs_on_it(cli, llama, tmp_path):
    options = {"train": {"max_steps": 1, "lr": 0.01}, "eval": {"max_new_tokens": 0}, "data": [{"text": "abc"}]}
    result = finetune(llama, quantize="int4", out_dir=tmp_path / "out", **options)
    assert "is an adapter" in cli("quantize", result, "--out_dir", tmp_path / "small")[2]
    cli("quantize", llama, "--out_dir", tmp_path / "small", "--quantize", "int4-rtn", "--quantize_head", "false")
    expected = load(result).logits(IDS)
    assert torch.equal(load(tmp_path / "small", adapter=result).logits(IDS), expected)
    shared = load(tmp_path / "small", adapters={"a": result})
    torch.testing.assert_close(shared.logits(IDS, adapter_name="a"), expected, atol=1e-4, rtol=0)


def test_damage_is_refused_by_name(small):
    settings = json.loads((small / "config.json").read_text())["quantization_config"]
    changes = {
        "Upgrade": {"version": 2},
        "is damaged": {"group_size": 7},
        "lm_head.codes has the shape": {
            "layers": settings["layers"] | {"lm_head": {"format": "int4", "group_size": 0}}
        },
    }
    for message, change in changes.items():
        edit_json(small / "config.json", quantization_config=settings | change)
        with pytest.raises(LitModelError, match=message):
            load(small)
    edit_json(small / "config.json", quantization_config=settings)
    tensors = {name: each.clone() for name, each in load_file(small / "model.safetensors").items()}
    del tensors["lm_head.scale_bits"]
    save_file(tensors, small / "model.safetensors")
    with pytest.raises(LitModelError, match="lack lm_head.scale_bits"):
        load(small)
