import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import assert_same_logits, edit_json, load, oracle, save_model

from litmodel import LitModelError

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


def test_shards(tmp_path):
    folder = save_model("llama", tmp_path, shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_same_logits(load(folder).model, oracle(folder))


def test_a_pickle_with_both_names_of_a_tied_weight(tmp_path):
    folder = save_model("gpt2", tmp_path)
    reference = oracle(folder)
    torch.save(reference.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    model = load(folder).model
    assert model.lm_head.weight is model.wte.weight
    assert_same_logits(model, reference)


def test_a_head_that_differs_is_not_tied_whatever_the_config_says(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_same_logits(load(folder).model, oracle(folder))


def test_names_without_the_prefix_and_with_old_masks(tmp_path):
    folder = save_model("gpt2", tmp_path)
    reference, mask = oracle(folder), {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    rewrite(folder, lambda weights: {name.removeprefix("transformer."): t for name, t in weights.items()} | mask)
    assert_same_logits(load(folder).model, reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {name: t for name, t in weights.items() if name != UP}, f"lack {UP}"),
        (lambda weights: weights | {"model.extra": torch.ones(1)}, "model.safetensors holds model.extra"),
        (lambda weights: weights | {UP: torch.ones(99, 72)}, rf"{UP} .*\(99, 72\).*\(100, 72\)"),
        (lambda weights: weights | {UP: weights[UP].to(torch.int8)}, f"{UP} .*int8"),
    ],
)
def test_a_wrong_tensor_is_named(change, message, folder):
    rewrite(folder, change)
    with pytest.raises(LitModelError, match=message):
        load(folder)


def test_a_file_cut_short_is_named(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(LitModelError, match="model.safetensors"):
        load(folder)


def test_nothing_is_initialised_at_random(llama):
    before = torch.get_rng_state()
    load(llama, device="cpu")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_second_copy_of_the_weights_is_held(tmp_path):
    folder = save_model("llama", tmp_path, hidden_size=768, intermediate_size=3072, num_hidden_layers=12)
    script = (
        "import re, sys; from litmodel import LLM\n"
        "peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]) * 1024\n"
        "before = peak(); LLM.load(sys.argv[1], device='cpu'); print(peak() - before)"
    )
    growth = int(subprocess.check_output([sys.executable, "-c", script, folder]))
    assert 0.9 < growth / (folder / "model.safetensors").stat().st_size < 1.4


def test_weights_that_cannot_fit_are_refused_with_advice(llama, monkeypatch):
    monkeypatch.setattr("litmodel.devices.free_memory", lambda device: 1000)
    with pytest.raises(LitModelError, match="Out of memory.*--precision"):
        load(llama)
