import json
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import forked
import pytest
import torch
from flags import replaced
from safetensors.torch import load_file
from tiny import load, save_model

from litmodel.cli import COMMANDS, finetune
from litmodel.cli.parser import Parser
from litmodel.train.records import read_table
from litmodel.train.trainer import Trainer

ROWS = [{"instruction": f"Say {n}", "output": "yes"} for n in range(20)]
RECIPES = sorted((Path(__file__).parents[2] / "config_hub" / "finetune").rglob("*.yaml"))


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    quick = ["--train.global_batch_size", 4, "--eval.max_new_tokens", 4, "--device", "cpu"]
    return ["--data", tmp_path / "rows.json", "--out_dir", tmp_path / "out", *quick]


def weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


def assert_same_weights(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)


OF_ANY_RUN = ["best", "held_out.jsonl", "logs", "settings.yaml"]


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".litmodel.lock")


@pytest.mark.parametrize("method", ["lora", "adapter", "adapter_v2", "full"])
def test_the_result_and_every_checkpoint_are_the_model_that_was_trained(
    method, cli, llama, flags, tmp_path, monkeypatch
):
    idx, logits, step = torch.arange(9)[None], [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, *a: (step(self, *a), logits.append(self.model(idx)))[0])
    status, out, shown = cli(f"finetune_{method}", llama, *flags, "--train.max_steps", 4, "--train.save_interval", 2)
    assert (status, out) == (0, f"{tmp_path / 'out' / 'final'}\n")
    assert all(words in shown for words in ("20 rows", "tok/s", "Answer before", "Answer after", "Training loss"))
    before, _, _, _, after = (float(line.split()[-1]) for line in shown.split("\n") if ": validation loss" in line)
    assert after < before
    for name, expected in [("step-000002", logits[1]), ("final", logits[3])]:
        torch.testing.assert_close(load(tmp_path / "out" / name, device="cpu").model(idx), expected, atol=3e-5, rtol=0)


def test_a_model_with_no_template_answers_in_the_format_it_learned_and_stops(cli, flags, tmp_path):
    base = save_model("llama", tmp_path / "base", template=None, pad_token_id=258, max_position_embeddings=512)
    assert cli("finetune_lora", base, *flags, "--train.max_steps", 40, "--train.lr", 0.01)[0] == 0
    out = json.loads(cli("generate", tmp_path / "out" / "final", "--prompt", "Say 77", "--json", "--device", "cpu")[1])
    assert (out["text"], out["finish_reason"]) == ("yes", "stop")


def test_the_saved_settings_repeat_the_run_and_the_earlier_one_is_kept(cli, llama, flags, tmp_path):
    out = tmp_path / "out"
    cli("finetune_lora", llama, *flags, "--train.max_steps", 3, "--lora_r", 2, "--lora_mlp", "false", "--seed", 4)
    shutil.copy(out / "settings.yaml", tmp_path)
    assert "previous-1" in cli("finetune_lora", "--config", tmp_path / "settings.yaml")[2]
    assert_same_weights(out / "final", out / "previous-1" / "final")

    cli("finetune_lora", llama, *flags, "--train.max_steps", 2)
    assert names(out) == sorted([*OF_ANY_RUN, "final", "previous-1", "previous-2", "step-000002"])
    assert weights(out / "final").keys() > weights(out / "previous-2" / "final").keys()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", [["finetune_lora", "--lora_dropout", 0.3], ["finetune_full"]])
def test_a_signal_in_the_second_epoch_saves_and_resuming_is_exact(
    command, number, cli, llama, flags, tmp_path, monkeypatch
):
    command = [*command, llama, *flags, "--train.epochs", 3]
    cli(*command)
    (tmp_path / "out").rename(tmp_path / "unbroken")
    steps, step = iter(range(1, 99)), Trainer.step

    def signalled(*args):
        if next(steps) == 7:
            signal.raise_signal(number)
        return step(*args)

    monkeypatch.setattr(Trainer, "step", signalled)
    with pytest.raises(SystemExit, match=str(128 + number)):
        sys.exit(cli(*command)[0])
    assert names(tmp_path / "out") == [*OF_ANY_RUN, "step-000007"]
    assert "Resuming after step 7" in cli(*command, "--resume", "true")[2]
    assert_same_weights(tmp_path / "out" / "final", tmp_path / "unbroken" / "final")
    assert "already finished" in cli(*command, "--resume")[2]


def test_resuming_after_kill_9(cli, llama, flags, tmp_path):
    command = ["finetune_lora", llama, *flags, "--lora_dropout", 0.3, "--train.max_steps", 40]
    saving = ["--train.save_interval", "1", "--train.keep_checkpoints", "2"]
    with forked.started([*command, *saving]) as process:
        while process.is_alive() and not list((tmp_path / "out").glob("step-00001*")):
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "out" / "final").exists()
    assert "Resuming after step" in cli(*command, *saving, "--resume")[2]
    assert names(tmp_path / "out") == sorted([*OF_ANY_RUN, "final", "step-000039", "step-000040"])
    resumed = (tmp_path / "out").rename(tmp_path / "resumed")
    cli(*command)
    assert_same_weights(resumed / "final", tmp_path / "out" / "final")
    tables = [read_table(out) for out in (resumed, tmp_path / "out")]
    ours, unbroken = ([(row["step"], row["tokens"], row.get("loss")) for row in table] for table in tables)
    assert ours == unbroken and len(ours) == 46 and len(list(resumed.rglob("*.csv"))) == 1


def test_a_run_that_had_no_validation_resumes_with_some(cli, llama, flags, tmp_path):
    cli("finetune_lora", llama, *flags, "--train.max_steps", 2, "--val_fraction", 0)
    with_validation = ["--train.max_steps", 3, "--val_data", tmp_path / "rows.json", "--resume"]
    status, _, shown = cli("finetune_lora", llama, *flags, *with_validation)
    assert status == 0 and "step 3: validation loss" in shown and "Validation loss:" not in shown


def test_resuming_another_run_is_refused(cli, llama, flags, tmp_path):
    command = ["finetune_lora", llama, *flags, "--train.max_steps", 2]
    cli(*command)
    assert "lora_r was 8, and is now 4" in cli(*command, "--resume", "--lora_r", 4)[2]
    state = tmp_path / "out" / "step-000002" / "training_state.pt"
    (tmp_path / "rows.json").write_text(json.dumps(ROWS[::-1]))
    assert "rows of data are not the same" in cli(*command, "--resume")[2]
    torch.save({"format_version": 3}, state)
    assert "format version 3" in cli(*command, "--resume")[2]
    state.write_bytes(b"cut")
    assert f"{state} is missing or damaged" in cli(*command, "--resume")[2]


@pytest.mark.parametrize("steps", [3, 9])
def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(
    steps, cli, llama, flags, tmp_path, monkeypatch
):
    monkeypatch.setattr("litmodel.train.batches.Schedule.lr", lambda self, step, peak: 1e30 if step == 3 else 1e-3)
    status, _, error = cli(
        "finetune_lora", llama, *flags, "--train.max_steps", steps, "--train.save_interval", 1, "--lora_head"
    )
    good = tmp_path / "out" / "step-000002"
    assert status == 1 and f"not finite after step 3. The last good checkpoint is {good}" in error
    assert not {"final", "step-000003"} & set(names(good.parent))
    assert cli("generate", good, "--prompt", "Hi", "--max_new_tokens", 3)[0] == 0


def test_a_failed_save_leaves_no_half_checkpoint(cli, llama, flags, tmp_path, monkeypatch):
    def disk_full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", disk_full)
    status, _, error = cli("finetune_lora", llama, *flags, "--train.max_steps", 1)
    assert status == 1 and "No space left" in error
    assert names(tmp_path / "out") == OF_ANY_RUN


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--train.lr", -1], "train.lr must be above 0"),
        (["--train.max_seq_length", 999], "999.*128"),
        (["--train.max_seq_length", 8], "8"),
        (["--lora_r", 0], "lora_r"),
        (["--val_fraction", 1], "val_fraction"),
        (["--columns.prompt", "ask"], "'ask'"),
        (["--data", "nowhere.csv"], "nowhere.csv"),
        (["--precision", "16-true"], "needs a GPU"),
    ],
)
def test_a_mistake_comes_out_before_the_weights_load(extra, message, cli, llama, flags, tmp_path):
    weightless = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    status, _, error = cli("finetune_lora", weightless, *replaced(flags, *extra))
    assert status == 1 and re.search(f"error: .*{message}", error)
    assert not (tmp_path / "out").exists()


def test_a_result_cannot_be_moved_from_under_the_run_that_starts_from_it(cli, llama, flags, tmp_path):
    cli("finetune_full", llama, *flags, "--train.max_steps", 1)
    assert "another out_dir" in cli("finetune_lora", tmp_path / "out" / "final", *flags)[2]


@pytest.mark.parametrize(("logger", "pattern"), [("tensorboard", "events.out.*"), ("wandb", "*.wandb")])
def test_loggers(logger, pattern, cli, llama, flags, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    assert cli("finetune_lora", llama, *flags, "--train.max_steps", 2, "--logger_name", logger)[0] == 0
    logs = tmp_path / "out" / "logs"
    assert b"val_loss" in next(logs.rglob(pattern)).read_bytes()
    assert len(next(logs.rglob("metrics.csv")).read_text().splitlines()) == 6  # a header, two steps, three validations


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_recipe_parses(recipe):
    command = "finetune_" + ("lora" if recipe.stem in ("qlora", "dpo", "grpo") else recipe.stem)
    parser = Parser(command, COMMANDS[command][1])
    finetune.add_arguments(parser)
    args = parser.read(["--config", str(recipe)])
    assert recipe.parent.name in args.model.lower()
    assert finetune.read_run(args).train.lr > 0
