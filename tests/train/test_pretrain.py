import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from flags import replaced
from safetensors.torch import load_file
from tiny import assert_same_logits, load, oracle

import litmodel
from litmodel import Config
from litmodel.checkpoint.save import to_hf_config
from litmodel.cli import COMMANDS
from litmodel.cli.finetune import read_run
from litmodel.cli.parser import Parser
from litmodel.cli.pretrain import add_arguments
from litmodel.train import pretrain

HUB = Path(__file__).parents[2] / "config_hub"
SHAPE = ["--tokenizer", "bytes", "--shape", HUB / "shapes" / "tiny.yaml", "--shape.n_layer", 1]


@pytest.fixture
def options(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 40)
    files = ["--data", tmp_path / "text.txt", "--cache_dir", tmp_path / "cache", "--out_dir", tmp_path / "out"]
    return [*files, "--device", "cpu", "--train.max_seq_length", 16, "--train.max_steps", 4, "--eval.max_new_tokens", 2]


def succeed(cli, *arguments):
    status, out, err = cli(*arguments)
    assert status == 0, err
    return out.strip()


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def test_a_new_model_learns_and_runs_here_and_in_transformers(cli, options):
    final = succeed(cli, "pretrain", *SHAPE, "--shape.tie_embeddings", *replaced(options, "--train.max_steps", 120))
    assert "brown fox" in succeed(cli, "generate", final, "--prompt", "the quick", "--max_new_tokens", 10)
    llm = load(final)
    assert (llm.model.config.n_layer, llm.model.config.vocab_size, llm.model.config.tie_embeddings) == (1, 512, True)
    assert_same_logits(llm.model, oracle(final))
    assert transformers.AutoTokenizer.from_pretrained(final).encode("a café") == llm.tokenizer.encode("a café")


def test_settings_repeat_and_resume_the_run(cli, options, tmp_path):
    out = tmp_path / "out"
    first = weights(succeed(cli, "pretrain", *SHAPE, *options, "--train.save_interval", 2))
    again = succeed(cli, "pretrain", "--config", out / "settings.yaml", "--out_dir", tmp_path / "again")
    torch.testing.assert_close(weights(again), first, atol=0, rtol=0)

    for folder in (out / "final", *out.glob("step-000004")):
        shutil.rmtree(folder)
    resume = ["pretrain", "--config", out / "settings.yaml", "--resume"]
    assert "shape.rope_base" in cli(*resume, "--shape.rope_base", 99)[2]
    torch.testing.assert_close(weights(succeed(cli, *resume)), first, atol=0, rtol=0)


def test_a_checkpoint_is_continued(cli, options, llama, tmp_path):
    succeed(cli, "pretrain", llama, *options, "--train.lr", 1e-5)
    final = succeed(cli, "pretrain", "--config", tmp_path / "out" / "settings.yaml")
    assert 0 < max((weights(final)[name] - old).abs().max() for name, old in weights(llama).items()) < 1e-4
    assert load(final).tokenizer.chat_template is None


def test_a_tokenizer_that_qwen2_would_change_is_not_saved_as_qwen2(cli, options, llama):
    final = succeed(cli, "pretrain", *replaced(SHAPE, "--shape.qkv_bias", "--tokenizer", llama), *options)
    assert to_hf_config(load(final).model.config)["model_type"] == "qwen2"
    assert load(final).tokenizer.vocab_size == load(llama).tokenizer.vocab_size


_EDITED = """
import sys
from litmodel import LLM
from litmodel.cli import main
options = sys.argv[1:]
assert main(["pretrain", "--shape.gain", "0.5", *options]) == 0
for method in ("lora", "adapter_v2", "full"):
    finetune = ["out/final", "--data", "rows.jsonl", "--out_dir", method, "--train.max_steps", "2", "--device", "cpu"]
    assert main([f"finetune_{method}", *finetune, "--eval.max_new_tokens", "0"]) == 0
for folder in ("out", "lora", "adapter_v2", "full"):
    print("gain", LLM.load(f"{folder}/final", precision="32-true").model.blocks[0].gain.item())
"""


def test_an_edited_architecture_trains_reloads_and_finetunes(cli, options, tmp_path):
    package = shutil.copytree(Path(litmodel.__file__).parent, tmp_path / "litmodel")
    gain = """
        self.gain = nn.Parameter(torch.tensor(config.gain))
        self.attn.register_forward_hook(lambda module, inputs, output: output * self.gain)"""
    edits = {
        "config.py": ("lm_head_bias: bool = False", "\n    gain: float = 1.0"),
        "model.py": ("self.attn = gpt.make_attention(layer)", gain),
    }
    for file, (line, added) in edits.items():
        assert line in (text := (package / file).read_text())
        (package / file).write_text(text.replace(line, line + added))
    (tmp_path / "rows.jsonl").write_text((json.dumps({"prompt": "a", "completion": "b"}) + "\n") * 4)
    command = [sys.executable, "-c", _EDITED, *map(str, [*SHAPE, *options])]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "."}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    trained, lora, v2, full = (float(line[5:]) for line in done.stdout.splitlines() if line.startswith("gain "))
    assert 0.5 != trained == lora == v2 != full
    assert "sets gain" in cli("generate", tmp_path / "out" / "final", "--prompt", "a")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["some/model"], "not both"),
        (["--train.max_seq_length", 4000], "one row takes 4,001"),
        (["--train.max_seq_length", 5000], "block_size is 4096"),
        (["--shape.n_head", 3], "multiple of"),
        (["--shape.n_layers", 3], "Did you mean --shape.n_layer?"),
        (["--shape", "missing.yaml"], "missing.yaml"),
        (["--val_data", "missing"], "no file or folder"),
    ],
)
def test_mistakes_are_explained(cli, options, flags, message):
    status, _, err = cli("pretrain", *replaced([*SHAPE, *options], *flags))
    assert status == 1
    assert message in err


def test_validation_is_bounded(cli, options, monkeypatch):
    monkeypatch.setattr(pretrain, "_MOST_VAL_TOKENS", 48)
    assert "Validating on 3 rows, the most" in cli("pretrain", *SHAPE, *options, "--val_fraction", 0.5)[2]


@pytest.mark.parametrize("file", [*HUB.glob("pretrain/*.yaml"), *HUB.glob("shapes/*.yaml")], ids=lambda file: file.name)
def test_recipes_and_shapes_parse(file):
    add_arguments(parser := Parser("pretrain", COMMANDS["pretrain"][1]))
    args = parser.read(["--shape" if file.parent.name == "shapes" else "--config", str(file)])
    shape = {name: value for name, value in args.shape.as_dict().items() if value is not None and name != "__path__"}
    assert "n_layer" in shape
    assert to_hf_config(Config(**shape))["model_type"] == ("qwen3" if "qwen3" in file.name else "llama")
    assert read_run(args).train.weight_decay == 0.1
