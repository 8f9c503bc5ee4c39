"""`weight_dtype="checkpoint"` halves the weights and changes no result."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import assert_close, load, save_model, tokens
from tiny_adapters import save_adapter

from litmodel import LLM, LitModelError


def stored_as(dtype, family, folder, **changes):
    file = save_model(family, folder, **changes) / "model.safetensors"
    save_file({name: tensor.to(dtype) for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    return folder


def matrix_dtypes(llm):
    return {parameter.dtype for parameter in llm.model.parameters() if parameter.ndim == 2}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox", "mixtral"])
@pytest.mark.parametrize("choice", ["auto", "torch"])
def test_the_same_logits_from_narrow_weights(family, dtype, choice, tmp_path):
    folder, idx = stored_as(dtype, family, tmp_path), tokens(2, 9)
    narrow, wide = load(folder, weight_dtype="checkpoint", kernels=choice), load(folder)
    assert (matrix_dtypes(narrow), matrix_dtypes(wide)) == ({dtype}, {torch.float32})
    assert narrow.model.config.tie_embeddings == wide.model.config.tie_embeddings
    assert_close(narrow.model(idx), wide.model(idx))
    options = {"max_new_tokens": 8, "temperature": 0}
    assert narrow.generate([1, 2, 3], **options).tokens == wide.generate([1, 2, 3], **options).tokens


def test_weights_are_never_kept_wider_than_the_precision(llama):
    assert matrix_dtypes(load(llama, weight_dtype="checkpoint", precision="bf16-true")) == {torch.bfloat16}


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_is_not_rounded_into_narrow_weights(tied, tmp_path):
    (tmp_path / "base").mkdir()
    base, idx = stored_as(torch.bfloat16, "llama", tmp_path / "base", tie_word_embeddings=tied), tokens(1, 9)
    save_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "lm_head"])
    expected = load(tmp_path / "adapter").model(idx)
    merged = load(tmp_path / "adapter", weight_dtype="checkpoint", kernels="auto")
    assert matrix_dtypes(merged) == {torch.bfloat16, torch.float32}
    assert_close(merged.model(idx), expected)
    beside = load(base, adapters={"a": tmp_path / "adapter"}, weight_dtype="checkpoint", kernels="auto")
    assert_close(beside.logits(idx.tolist(), adapter_name="a"), expected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), torch.bfloat16),
        (("--weight_dtype", "null"), torch.float32),
        (("--kernels", "torch"), torch.float32),  # which would widen every weight at every step
        (("--kernels", "torch", "--weight_dtype", "checkpoint"), torch.bfloat16),
    ],
)
def test_a_command_keeps_them_narrow_by_default(flags, expected, cli, tmp_path, monkeypatch):
    loaded, start = [], LLM.__init__
    monkeypatch.setattr(LLM, "__init__", lambda llm, model: (start(llm, model), loaded.append(llm))[0])
    folder = stored_as(torch.bfloat16, "llama", tmp_path)
    assert cli("generate", folder, "--prompt", "a", "--max_new_tokens", 1, "--device", "cpu", *flags)[0] == 0
    assert matrix_dtypes(loaded[0]) == {expected}


def test_an_unknown_value_is_named(llama):
    with pytest.raises(LitModelError, match="weight_dtype must be .* not 'bf16'"):
        load(llama, weight_dtype="bf16")
