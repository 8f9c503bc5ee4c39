"""A run loses nothing: not another run's work, not the user's files, and not its own place."""

import json
import os
import shutil
import subprocess
import sys
from datetime import datetime, timedelta

import forked
import pytest
import torch
from flags import replaced
from safetensors.torch import load_file, save_file
from tiny import TEMPLATE, edit_json, load, save_model

from litmodel.cli import COMMANDS, finetune
from litmodel.cli.parser import Parser
from litmodel.train.trainer import Trainer


@pytest.fixture
def command(llama, tmp_path):
    rows = [{"instruction": f"Say {n} é", "output": "yes", "other": "no"} for n in range(20)]
    (tmp_path / "rows.json").write_text(json.dumps(rows, ensure_ascii=False), encoding="utf-8")
    shutil.copytree(llama, tmp_path / "base")
    files = ["--data", tmp_path / "rows.json", "--out_dir", tmp_path / "out"]
    return ["finetune_lora", tmp_path / "base", *files, "--eval.max_new_tokens", 0, "--device", "cpu"]


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_second_run_in_the_folder_of_a_live_one_is_refused(cli, command, tmp_path, monkeypatch):
    step, seen = Trainer.step, []

    def start_another(self, *arguments):
        if (tmp_path / "out" / "step-000001").exists() and not seen:
            before = contents(tmp_path / "out")
            seen.extend([*forked.run(*command), contents(tmp_path / "out") == before])
        return step(self, *arguments)

    monkeypatch.setattr(Trainer, "step", start_another)
    assert cli(*command, "--train.max_steps", 2, "--train.save_interval", 1)[0] == 0
    status, error, is_untouched = seen
    assert status == 1 and "error: Another run is using" in error and is_untouched
    assert cli(*command, "--train.max_steps", 1)[0] == 0


THEIRS = [
    "logs/notes.txt",
    "logs/csv/mine.csv",
    ".x.partial-1/a",
    "step-5/a",
    "diverged-step-1/a",
    "previous-1/a",
    "settings.yaml",
    "held_out.jsonl",
]


def test_the_users_own_files_stay_where_they_are(cli, command, tmp_path):
    out = tmp_path / "out"
    for name in THEIRS:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine: true")
    theirs = contents(out)
    saving = ["--train.save_interval", 1, "--train.keep_checkpoints", 1]
    for flags in (["--train.max_steps", 1], ["--train.max_steps", 2]):
        assert cli(*command, *saving, *flags)[0] == 0
    (out / "step-000002" / "scores.txt").write_text("mine")
    assert cli("finetune_lora", "--config", out / "litmodel-settings.yaml", "--train.max_steps", 4, "--resume")[0] == 0
    assert theirs.items() <= contents(out).items()
    assert [path.name for path in sorted(out.glob("step-00*"))] == ["step-000002", "step-000004"]
    moved = {path.name for path in (out / "previous-2").iterdir()}
    assert moved == {"final", "best", "step-000001", "logs", "litmodel-settings.yaml", "litmodel-held_out.jsonl"}


@pytest.mark.parametrize("name", ["final", "best", "step-000001"])
@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_folder_of_theirs_with_a_name_that_we_need_is_refused(cli, command, llama, tmp_path, name, flags):
    shutil.copytree(llama, tmp_path / "out" / name)
    status, _, error = cli(*command, "--train.max_steps", 1, *flags)
    assert status == 1 and f"{name} was not written by litmodel" in error
    assert contents(tmp_path / "out" / name) == contents(llama)


def test_resuming_on_a_base_that_has_changed_is_refused(cli, command, tmp_path):
    cli(*command, "--train.max_steps", 1)
    resume = [*command, "--train.max_steps", 2, "--resume"]
    original = (file := tmp_path / "base" / "model.safetensors").read_bytes()
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["model.layers.1.mlp.up_proj.weight"][50, 7] += 0.01
    save_file(weights, file, {"format": "pt"})
    assert "Cannot resume: the weights or the config.json of the base" in cli(*resume)[2]
    file.write_bytes(original)  # a fresh copy of the same weights is no change
    assert cli(*resume)[0] == 0
    edit_json(tmp_path / "base" / "config.json", rms_norm_eps=0.1)
    assert "config.json of the base" in cli(*resume)[2]


def test_a_template_that_prints_the_date_resumes_a_day_later(cli, command, tmp_path, monkeypatch):
    edit_json(tmp_path / "base" / "tokenizer_config.json", chat_template="{{ strftime_now('%d %S') }}" + TEMPLATE)
    cli(*command, "--train.max_steps", 2, "--train.save_interval", 1)
    unbroken = (tmp_path / "out" / "final").rename(tmp_path / "unbroken")
    shutil.rmtree(tmp_path / "out" / "step-000002")

    class Tomorrow(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(days=1)

    for module in ("train.inputs", "tokenizer.chat_template"):
        monkeypatch.setattr(f"litmodel.{module}.datetime", Tomorrow)
    assert "Resuming after step 1" in cli(*command, "--train.max_steps", 2, "--resume")[2]
    assert contents(tmp_path / "out" / "final") == contents(unbroken)


MAY_CHANGE = {
    "train.max_steps": 4,
    "train.epochs": 1,
    "train.micro_batch_size": 1,
    "train.lr": 0.1,
    "train.lr_warmup_steps": 3,
    "train.weight_decay": 0.1,
    "train.max_norm": 0.1,
    "train.save_interval": 1,
    "train.keep_checkpoints": 1,
    "train.activation_checkpointing": "true",
    "eval.interval": 1,
    "eval.metric": "contains",
    "eval.patience": 1,
    "eval.max_new_tokens": 2,
    "precision": "bf16-true",
    "kernels": "torch",
    "strategy": "fsdp",
    "logger_name": "tensorboard",
    "num_nodes": 1,
    "devices": 1,
}
MAY_NOT = {
    "seed": 1,
    "optimizer": "torch.optim.SGD",
    "lr_scheduler": "torch.optim.lr_scheduler.ConstantLR",
    "revision": "v2",
    "model_class": "{tmp}/mine.py:Mine",
    "model_config": '{{"gain": 2}}',
    "quantize": "int8",
    "data": "{tmp}/other.json",
    "val_data": "{tmp}/other.json",
    "val_fraction": 0.5,
    "columns": '{{"completion": "other"}}',
    "add_tokens": '["<new>"]',
    "encoding": "cp1252",
    "chat_template": "chatml",
    "sys_prompt": "Hm.",
    "train.global_batch_size": 3,
    "train.max_seq_length": 29,
    "objective": "dpo",
    "loss_fn": "{tmp}/mine.py:loss",
    "reward": "{tmp}/mine.py:loss",
    **dict.fromkeys(("beta", "num_samples", "max_new_tokens", "temperature", "num_iterations"), 2),
    **dict.fromkeys(("epsilon", "epsilon_high"), 0.5),
    "lora_r": 2,
    "lora_alpha": 2,
    "lora_dropout": 0.1,
    "lora_tokens": "[5]",
    **dict.fromkeys(("lora_rslora", "lora_head"), "true"),
    **dict.fromkeys(("lora_query", "lora_key", "lora_value", "lora_projection", "lora_mlp"), "false"),
}


def test_resuming_with_any_one_setting_changed_runs_to_the_end_or_names_it(cli, command, tmp_path):
    finetune.add_arguments(parser := Parser("finetune_lora", COMMANDS["finetune_lora"][1]))
    not_of_a_run = {"help", "config", "print_config", "resume", "out_dir", "device", "dry_run", "train", "eval"}
    assert {flag[2:].rstrip("+") for flag in parser.flags()} - not_of_a_run == {*MAY_CHANGE, *MAY_NOT}

    (tmp_path / "other.json").write_text(json.dumps([{"prompt": "a", "completion": "b"}] * 20))
    (tmp_path / "mine.py").write_text(
        "from litmodel import GPT\nclass Mine(GPT): pass\ndef loss(model, batch): return -batch.logprobs(model)"
    )
    cli(*command, "--train.max_steps", 2)
    saved = (tmp_path / "out").rename(tmp_path / "saved")
    for name, value in (MAY_CHANGE | MAY_NOT).items():
        shutil.copytree(saved, tmp_path / "out")
        change = [f"--{name}", str(value).format(tmp=tmp_path)]
        status, _, shown = cli(*replaced([*command, "--train.max_steps", 3, "--resume"], *change))
        if name in MAY_CHANGE:
            assert status == 0 and "Resuming after step 2" in shown, name
        else:
            assert status == 1 and name in shown.partition("error:")[2], shown
        shutil.rmtree(tmp_path / "out")


@pytest.mark.parametrize(("limit", "what"), [(100, "settings.yaml"), (200_000, "step-000001")])
def test_a_write_that_fails_is_one_line_and_leaves_nothing_half_done(command, tmp_path, limit, what):
    # The adapter's weights are under the larger limit, and the training state is over it.
    status, error = forked.run(*command, "--train.max_steps", 1, "--kernels", "torch", max_file_size=limit)
    assert status == 1 and "Traceback" not in error
    assert error.splitlines()[-1].startswith(f"error: Cannot write {tmp_path / 'out' / what}: ")
    assert not [name for name in os.listdir(tmp_path / "out") if "partial" in name or name == what]  # noqa: PTH208


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [["--help"], ["generate", "{model}", "--max_new_tokens", "2"]])
def test_a_full_stdout_is_one_line(llama, arguments):
    command = [sys.executable, "-m", "litmodel", *(argument.format(model=llama) for argument in arguments)]
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1] == "error: No space left on device, while writing to stdout."


def test_merging_into_a_bf16_base_keeps_what_was_learned(cli, command, tmp_path):
    base = save_model("llama", tmp_path / "base")
    weights = {name: tensor.bfloat16() for name, tensor in load_file(base / "model.safetensors").items()}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    cli(*command, "--train.max_steps", 3)
    final = tmp_path / "out" / "final"
    status, _, shown = cli("merge_lora", final, "--out_dir", tmp_path / "merged")
    assert status == 0 and "So the result is in float32" in shown
    torch.testing.assert_close(
        *(load(each).model.state_dict() for each in (tmp_path / "merged", final)), rtol=0, atol=0
    )

    assert "Drift" in cli("merge_lora", final, "--out_dir", tmp_path / "small", "--precision", "bf16-true")[2]
    assert {tensor.dtype for tensor in load_file(tmp_path / "small" / "model.safetensors").values()} == {torch.bfloat16}
