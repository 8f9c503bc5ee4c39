"""Whole checkpoints that come quantised, beside plain twins that hold the same values.

test_quantized_formats.py holds each format to its own library. This is about finding, fusing and keeping the tensors.
"""

import shutil
from functools import cache

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from shrunk import real_settings, save_shrunk, whole_oracle
from tiny import assert_close, assert_same_logits, edit_json, in_chunks, load, save_model, tokens
from tiny_adapters import finetune
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from litmodel import LitModelError
from litmodel.checkpoint.multimodal import is_of_other_senses
from litmodel.checkpoint.quantized import read_format
from litmodel.model import Linear

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft.tuners")

WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
FP8 = real_settings("q-FP8-Qwen3-32B")["quantization_config"] | {"weight_block_size": [32, 32]}
AWQ = real_settings("q-AWQ-Qwen3-4B")["quantization_config"] | {"group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
ONE_SCALE = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}

# A name -> what saves the plain model, and its quantization_config.
CHECKPOINTS = {
    "fp8": (lambda folder: save_shrunk("q-FP8-Qwen3-32B", folder, **WIDE), FP8),
    "awq": (lambda folder: save_shrunk("q-AWQ-Qwen3-4B", folder, **WIDE), AWQ),
    "gptq": (lambda folder: save_shrunk("q-AWQ-Qwen3-4B", folder, **WIDE), GPTQ),
    "gptq by head": (lambda folder: save_model("gpt_neox", folder, **WIDE, num_attention_heads=4), GPTQ),
    "fp8 multimodal": (lambda folder: save_shrunk("Ministral-3-3B", folder, **WIDE), ONE_SCALE),
    "fp8 experts": (lambda folder: save_shrunk("DeepSeek-V3", folder, hidden_size=64), FP8),
    "mxfp4": (lambda folder: save_shrunk("gpt-oss-20b", folder, **WIDE), {"quant_method": "mxfp4"}),
}
each_checkpoint = pytest.mark.parametrize("name", CHECKPOINTS)


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape).int()


def random_layer(settings, n_out, n_in):
    """Its tensors, by suffix."""
    if settings["quant_method"] == "fp8":
        codes = torch.randn(n_out, n_in).mul(50).to(torch.float8_e4m3fn)
        if settings["weight_block_size"] is None:
            return {".weight": codes, ".weight_scale_inv": torch.tensor(0.003), ".activation_scale": torch.tensor(2.0)}
        return {".weight": codes, ".weight_scale_inv": (1 + torch.rand(-(-n_out // 32), -(-n_in // 32))) / 500}
    groups = {".qzeros": words(n_in // 32, n_out // 8), ".scales": ((1 + torch.rand(n_in // 32, n_out)) / 80).half()}
    if settings["quant_method"] == "awq":
        return groups | {".qweight": words(n_in, n_out // 8)}
    return groups | {".qweight": words(n_in // 8, n_out), ".g_idx": (torch.randperm(n_in) // 32).int()}


def quantize_folder(plain, folder, settings):
    """Copy a model, with random quantised layers in its blocks, and give the original the very same values."""
    shutil.copytree(plain, folder)
    tensors, packed = load_file(plain / "model.safetensors"), {}
    for key, tensor in tensors.items():
        is_layer = ".layers." in key and tensor.ndim == 2 and not (is_of_other_senses(key) or ".mlp.gate." in key)
        if settings["quant_method"] == "mxfp4" and tensor.ndim == 3:
            n_expert, n_in, n_out = tensor.shape
            blocks = torch.randint(256, (n_expert, n_out, n_in // 32, 16)).byte()
            scales = torch.randint(121, 124, blocks.shape[:3]).byte()
            packed |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            tensors[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        elif settings["quant_method"] != "mxfp4" and is_layer:
            layer = random_layer(settings, *tensor.shape)
            packed |= {key.removesuffix(".weight") + suffix: part for suffix, part in layer.items()}
            tensors[key] = read_format(settings).read(layer).dequantize()
        else:
            packed[key] = tensor
    save_file(tensors, plain / "model.safetensors")
    save_file(packed, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def quantized_and_plain(name):
        (save, settings), folder = CHECKPOINTS[name], tmp_path_factory.mktemp("model")
        return quantize_folder(save(folder / "plain"), folder / "quantized", settings), folder / "plain"

    return quantized_and_plain


@each_checkpoint
def test_it_stays_small_and_gives_the_logits_of_its_twin(name, kernels, unchecked, saved):
    quantized, plain = saved(name)
    model, idx = load(quantized, kernels=kernels).model, tokens(1, 10)
    ours, theirs = in_chunks(model, idx, [9, 1]), whole_oracle(plain)(idx).logits
    assert_close(ours, theirs)

    layers = {path: layer for path, layer in model.blocks.named_modules() if isinstance(layer, Linear)}
    dense = {path.rpartition(".")[2] for path, layer in layers.items() if layer.quantized is None}
    assert dense == {"mxfp4": {"qkv", "proj", "router"}, "fp8 experts": {"router", "kv_up"}}.get(name, set())
    assert all(not hasattr(layer, "weight") for layer in layers.values() if layer.quantized is not None)


@each_checkpoint
def test_an_adapter_trains_beside_it_and_merges_into_plain_weights(name, saved, cli, tmp_path):
    (quantized, plain), adapter, merged = saved(name), tmp_path / "final", tmp_path / "merged"
    (data := tmp_path / "rows.csv").write_text("prompt,completion\nHi,Hello\nBye,Farewell\n")
    flags = ["--data", data, "--out_dir", tmp_path, "--train.max_steps", 2, "--train.lr", 0.01]
    assert cli("finetune_lora", quantized, *flags, "--eval.max_new_tokens", 1)[0] == 0
    tuned, idx = load(adapter).model, tokens(1, 9)
    assert any(getattr(module, "quantized", None) for module in tuned.modules())
    assert not torch.allclose(tuned(idx), load(plain).model(idx), atol=1e-3)
    assert_same_logits(tuned, peft.PeftModel.from_pretrained(whole_oracle(plain), adapter))

    assert cli("merge_lora", adapter, "--out_dir", merged)[0] == 0
    assert "quantization_config" not in (merged / "config.json").read_text()
    assert_same_logits(tuned, whole_oracle(merged))


@pytest.mark.parametrize("name", ["awq", "mxfp4"])
def test_training_all_of_it_starts_from_its_plain_values(name, saved):
    ours, twin = (load(folder, trainable=True).model.state_dict() for folder in saved(name))
    torch.testing.assert_close(ours, twin, atol=0, rtol=0)


def test_an_adapter_of_our_own_format_runs_on_it(saved, tmp_path):
    model, idx = finetune(saved("awq")[0], tmp_path / "out", "adapter_v2"), tokens(1, 9)
    assert_close(load(tmp_path / "out").model(idx), model(idx))


@each_checkpoint
def test_it_is_saved_as_small_as_it_came(name, saved, tmp_path):
    llm, idx = load(saved(name)[0]), tokens(1, 10)
    if name.startswith("gptq"):
        with pytest.raises(LitModelError, match="act-order cannot be saved"):
            llm.save(tmp_path)
        return
    llm.save(tmp_path)
    again = load(tmp_path).model
    assert again.state_dict().keys() == llm.model.state_dict().keys() and torch.equal(again(idx), llm.model(idx))


def test_what_cannot_be_done_is_refused(saved, tmp_path):
    quantized, _ = saved("fp8")
    with pytest.raises(LitModelError, match="comes quantised.*Leave out quantize"):
        load(quantized, quantize="int4")

    folder = shutil.copytree(quantized, tmp_path / "damaged")
    tensors = load_file(quantized / "model.safetensors")
    del tensors["model.layers.1.mlp.down_proj.weight_scale_inv"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(LitModelError, match="layers.1.mlp.down_proj.weight .* with no scales"):
        load(folder)
