"""The benchmarks run, at a size where their figures mean nothing."""

import importlib
from pathlib import Path

import pytest
import torch
from tiny import DEVICE, assert_same_logits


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
