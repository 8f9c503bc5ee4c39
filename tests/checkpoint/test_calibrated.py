"""Calibrated int4: it is better than plain rounding, it is done once, and an adapter keeps the base that it had."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from litmodel import LLM, LitModelError, calibration, finetune
from litmodel.kernels.models import RECURRENT, SETTINGS, tiny_model
from litmodel.model import Linear
from litmodel.quantize import Int4, quantize_linear

ROW = [[1, 2, 3, 4, 5]]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty one for calibrated weights. The kernels that are already loaded stay."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/litmodel/int4"


def load(source, **options):
    return LLM.load(source, device="cpu", precision="32-true", **options)


def with_adapter(llm, folder):
    llm.add_lora()
    for name, parameter in llm.model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    llm.save(folder)
    return llm.logits(ROW)


def test_errors_are_made_up_for_on_inputs_that_it_has_not_seen():
    weight, mixing = torch.randn(48, 200), torch.randn(20, 200)
    seen, unseen = (torch.randn(2, 2000, 20) @ mixing + 0.3 * torch.randn(2, 2000, 200)).unbind()
    plain, calibrated = Int4(weight, 64), calibration.round_with_feedback(weight, seen, 64)
    assert plain.layout == calibrated.layout
    errors = [(unseen @ (each.dequantize() - weight).T).square().mean() for each in (plain, calibrated)]
    assert errors[1] < errors[0] / 3


@pytest.mark.parametrize("x", [torch.zeros(9, 70), torch.ones(1, 70), torch.randn(9, 70) * 1e25])
def test_inputs_that_say_little_and_weights_that_are_all_equal_do_no_harm(x):
    weight = torch.randn(5, 70)
    weight[0], weight[1] = 0, 0.5
    rounded = calibration.round_with_feedback(weight, x, 64).dequantize()
    assert torch.equal(rounded[:2], weight[:2]) and (rounded - weight).std() < 0.15


@pytest.mark.parametrize(
    "kind", ["learned positions", "scales, caps, a window", "latent, grouped experts", "Gemma 4", "DeltaNet"]
)
def test_each_layer_is_rounded_for_the_inputs_that_the_model_gives_it(kind, monkeypatch):
    gpt = tiny_model(**(SETTINGS | RECURRENT)[kind])
    name, last = [(name, each) for name, each in gpt.blocks.named_modules(prefix="blocks") if isinstance(each, Linear)][
        -1
    ]
    weight, given, real = last.weight.data, [], []
    quantize_linear(last, "int4")
    texts = calibration.write_texts(gpt, 1, lambda: None)
    assert (texts[:, 0] == 1).all() and len(texts.unique(dim=0)) == len(texts) == (32 if "expert" in str(gpt) else 8)
    with last.register_forward_pre_hook(lambda _, arguments: real.append(arguments[0])):
        for some in texts.split(8):
            gpt(some)

    monkeypatch.setattr(calibration, "round_with_feedback", lambda weight, x, _: (given.append(x), Int4(weight))[1])
    assert [each for block in calibration.calibrate(gpt, texts, {name: weight}.get) for each in block] == [name]
    torch.testing.assert_close(given, [torch.cat(real)])


def test_it_is_done_once_and_again_only_if_the_weights_change(llama, cache, tmp_path, capsys):
    folder = shutil.copytree(llama, tmp_path / "model")
    first = load(folder, quantize="int4").logits(ROW)
    assert "Calibrating" in capsys.readouterr().err
    assert torch.equal(load(folder, quantize="int4").logits(ROW), first) and not capsys.readouterr().err
    assert not torch.equal(load(folder, quantize="int4-rtn").logits(ROW), first)

    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"][5:] = 0  # its first values, and the file's size, are as they were
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    assert not load(folder, quantize="int4").model.blocks[0].mlp.down.quantized.dequantize()[5:].any()


def test_a_damaged_cache_is_made_again_and_one_that_cannot_be_written_gives_plain_rounding(llama, cache):
    first = load(llama, quantize="int4").logits(ROW)
    (file,) = cache.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    assert torch.equal(load(llama, quantize="int4").logits(ROW), first)

    shutil.rmtree(cache)
    cache.touch()
    with pytest.warns(match="Cannot keep calibrated weights.*XDG_CACHE_HOME"):
        assert torch.equal(load(llama, quantize="int4").logits(ROW), load(llama, quantize="int4-rtn").logits(ROW))


@pytest.mark.parametrize("quantize", ["int4", "int4-rtn"])
def test_an_adapter_gets_the_weights_that_it_was_trained_beside(quantize, llama, cache, tmp_path, cli, monkeypatch):
    adapter = tmp_path / "adapter"
    trained = with_adapter(load(llama, quantize=quantize), adapter)
    assert (adapter / "base_int4.safetensors").exists() == (quantize == "int4")
    shutil.rmtree(cache, ignore_errors=True)
    monkeypatch.setattr(calibration, "TEXT_LENGTH", 9)  # as on another machine, calibration now gives other codes

    for options in ({}, {"quantize": "int4"}, {"trainable": True}):
        torch.testing.assert_close(load(adapter, **options).logits(ROW), trained)
    torch.testing.assert_close(load(llama, adapter=adapter, quantize="int4").logits(ROW), trained)
    torch.testing.assert_close(
        load(llama, adapters={"a": adapter}, quantize="int4").logits(ROW, adapter_name="a"), trained
    )
    assert cli("merge_lora", adapter, "--out_dir", tmp_path / "merged")[0] == 0
    torch.testing.assert_close(load(tmp_path / "merged").logits(ROW), trained)
    assert not cache.exists()

    llm = load(llama, quantize="int4")
    with pytest.warns(match="trained beside other int4 weights"):
        llm.add_adapter("a", adapter)
    torch.testing.assert_close(llm.logits(ROW, adapter_name="a"), trained)


def test_finetuning_rounds_plainly_unless_it_goes_on_from_calibrated_weights(llama, cache, tmp_path):
    options = {"data": [{"prompt": "a b", "completion": "c"}] * 4, "device": "cpu", "train": {"max_steps": 1}}
    plain = finetune(llama, quantize="int4", out_dir=tmp_path / "plain", **options)
    assert json.loads((plain / "adapter_config.json").read_text())["litmodel_quantize"] == "int4"
    assert not cache.exists() and not (plain / "base_int4.safetensors").exists()

    with_adapter(load(llama, quantize="int4"), tmp_path / "first")
    second = finetune(tmp_path / "first", out_dir=tmp_path / "second", **options)
    assert len({(each / "base_int4.safetensors").read_bytes() for each in (tmp_path / "first", second)}) == 1
    assert load(llama, adapters={"a": tmp_path / "first", "b": second}).adapter_names == ["a", "b"]
    with pytest.raises(LitModelError, match=r"beside calibrated int4 weights, and .* beside int4 weights"):
        load(llama, adapters={"a": second, "b": plain})
    with pytest.raises(LitModelError, match="other int4 weights"):
        load(llama, adapters={"a": second}).add_adapter("b", plain)


def test_an_adapters_weights_are_not_put_on_another_base_nor_done_without(llama, cache, tmp_path):
    with_adapter(load(llama, quantize="int4"), adapter := tmp_path / "adapter")
    other = shutil.copytree(llama, tmp_path / "other")
    save_file({name: x * 2 for name, x in load_file(llama / "model.safetensors").items()}, other / "model.safetensors")
    with pytest.raises(LitModelError, match="weights of another model"):
        load(other, adapter=adapter)
    (adapter / "base_int4.safetensors").unlink()
    with pytest.raises(LitModelError, match="Cannot read the calibrated weights"):
        load(adapter)
