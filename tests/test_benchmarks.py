"""The benchmarks run, at a size where their figures mean nothing."""

import importlib
from pathlib import Path

import pytest
import torch
from tiny import DEVICE, assert_same_logits, save_model


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "scripts")

    def with_arguments(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        return importlib.import_module(name)

    return with_arguments


def test_the_random_twins_are_the_same_model(script):
    assert_same_logits(*script("bench_common").random_twins("tiny", torch.device(DEVICE), torch.float32))


def test_generate(script, capsys):
    script("bench_generate", "--shape", "tiny", "--contexts", 9, "--new_tokens", 4, "--repeats", 1).main()
    table = capsys.readouterr().out
    assert table.count("| litmodel |") == table.count("| transformers |") == 2


def test_finetune(script, capsys, tmp_path):
    model = save_model("llama", tmp_path, max_position_embeddings=512)
    script("bench_finetune", "--model", model, "--steps", 1, "--repeats", 1, "--precision", "32-true").main()
    *_, ours, theirs = capsys.readouterr().out.splitlines()
    assert ours.split("|")[2] == theirs.split("|")[2]  # the first loss: both sides did the same work


def test_batch(script, capsys):
    script("bench_batch", "--shape", "tiny", "--requests", 5, "--lengths", 2, 9, "--repeats", 1).main()
    table = capsys.readouterr().out
    assert "| litmodel, 4 adapters" in table and "| transformers, padded" in table
