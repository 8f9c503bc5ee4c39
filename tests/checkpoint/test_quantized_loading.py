import json

import pytest
import torch
from stand_in_hub import StandInHub
from tiny import VOCAB, assert_close, load, save_model, tokens
from tiny_adapters import finetune, save_adapter

from litmodel import LitModelError
from litmodel.checkpoint import load as loader
from litmodel.model import Linear
from litmodel.quantize import Int8, quantize_linear

each_mode = pytest.mark.parametrize("mode", ["int8", "int4-rtn"])


def quantize_blocks(model, mode):
    for module in model.blocks.modules():
        if isinstance(module, Linear) and "router" not in module.parts:
            quantize_linear(module, mode.removesuffix("-rtn"))
    return model


@each_mode
@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
def test_quantising_on_the_way_in_equals_quantising_afterwards(model_type, mode, tmp_path):
    folder, idx = save_model(model_type, tmp_path), tokens(2, 9)
    assert torch.equal(load(folder, quantize=mode).model(idx), quantize_blocks(load(folder).model, mode)(idx))


@each_mode
@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_int8_when_asked_and_the_embedding_stays(mode, tied, tmp_path):
    folder, idx = save_model("llama", tmp_path, tie_word_embeddings=tied), tokens(2, 9)
    plain, model = load(folder, quantize=mode).model, load(folder, quantize=mode, quantize_head=True).model
    assert not torch.equal(model(idx), plain(idx))
    plain.lm_head.weight = torch.nn.Parameter(Int8(plain.lm_head.weight).dequantize())
    assert_close(model(idx), plain(idx))
    assert load(folder, quantize_head=True).model.lm_head.quantized is None


def test_lora_on_a_quantised_head_is_not_rounded_away(llama, tmp_path):
    finetune(llama, tmp_path / "out", "lora", {"lora_head": True})
    options, idx = {"quantize": "int8", "quantize_head": True}, tokens(1, 9)
    beside = load(llama, adapters={"a": tmp_path / "out"}, **options)
    assert_close(load(tmp_path / "out", **options).model(idx), beside.logits(idx.tolist(), adapter_name="a"))


def test_an_adapter_that_adds_tokens_shares_a_quantised_head(llama, tmp_path):
    save_adapter(llama, tmp_path, vocab_size=VOCAB + 3)
    options, idx = {"quantize": "int8", "adapters": {"a": tmp_path}}, tokens(1, 9).tolist()
    expected = load(llama, **options).logits(idx, adapter_name="a")  # it has a head of its own
    assert_close(load(llama, quantize_head=True, **options).logits(idx, adapter_name="a"), expected)


def test_only_one_layer_is_ever_held_unquantised(llama, monkeypatch):
    models, held, find = [], [], loader.map_weights

    def counting(linear, mode):
        linears = [module for module in models[0].blocks.modules() if isinstance(module, Linear)]
        held.append(sum(hasattr(module, "weight") and not module.weight.is_meta for module in linears))
        quantize_linear(linear, mode)

    monkeypatch.setattr(loader, "map_weights", lambda family, model: (models.append(model), find(family, model))[1])
    monkeypatch.setattr(loader, "quantize_linear", counting)
    load(llama, quantize="int4-rtn")
    assert held == [1] * 8


@each_mode
@pytest.mark.parametrize("method", ["lora", "adapter_v2"])
def test_an_adapter_runs_beside_the_quantised_base(method, mode, tmp_path):
    base, idx = save_model("gpt_neox", tmp_path / "base"), tokens(2, 9)
    trained = quantize_blocks(finetune(base, tmp_path / "out", method), mode)
    assert_close(load(tmp_path / "out", quantize=mode).model(idx), trained(idx))


def test_dora_is_merged_and_then_quantised(llama, tmp_path):
    save_adapter(llama, tmp_path, use_dora=True)
    idx = tokens(2, 9)
    assert_close(load(tmp_path, quantize="int8").model(idx), quantize_blocks(load(tmp_path).model, "int8")(idx))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_qlora_learns_a_token_that_it_added(precision, cli, tmp_path):
    base, data = save_model("llama", tmp_path / "base", tie_word_embeddings=True), tmp_path / "rows.json"
    data.write_text(json.dumps([{"prompt": f"Say {n}", "completion": "<c>"} for n in range(16)]))
    flags = ["--data", data, "--out_dir", tmp_path, "--train.max_steps", 20, "--train.lr", 0.01, "--quantize", "int4"]
    assert cli("finetune_lora", base, *flags, "--add_tokens", '["<a>", "<b>", "<c>"]', "--precision", precision)[0] == 0
    assert cli("merge_lora", tmp_path / "final", "--out_dir", tmp_path / "merged")[0] == 0
    for llm in (load(tmp_path / "final", quantize="int4"), load(tmp_path / "merged")):
        out = llm.generate("Say 99")
        assert (out.text, out.tokens[0]) == ("<c>", VOCAB)  # the first two took the spare rows


@pytest.mark.parametrize("command", ["generate", "finetune_lora", "download"])
def test_a_quantisation_where_the_model_belongs(command, cli, tmp_path):
    with StandInHub(tmp_path) as hub:
        status, _, error = cli(command, "q4_0", *["--prompt", "Hi"] * (command == "generate"))
    assert status == 1 and "q4_0 names a quantisation" in error and not hub.requests


@pytest.mark.parametrize(("name", "message"), [("owner/model", "looks like a model"), ("nf4", "int8 or int4, not")])
def test_something_else_where_the_quantisation_belongs(name, message, tmp_path):
    with StandInHub(tmp_path) as hub, pytest.raises(LitModelError, match=message):
        load("owner/unfetched", quantize=name)
    assert not hub.requests
