"""A run that learned nothing or diverged says so, a damaged checkpoint is refused, and a full disk loses nothing."""

import csv
import json
import math
import random
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from litmodel import LitModelError, finetune
from litmodel.train.state import SavedState

ROWS = [{"prompt": "Hi", "completion": "Hello"}, {"prompt": "Bye", "completion": "So long"}]


def low_tokens(completion_ids):
    return [sum(ids) / 1000 for ids in completion_ids]


SFT = {"data": ROWS}
DPO = {"objective": "dpo", "data": [{"prompt": "Hi", "chosen": "Hello", "rejected": "Go"}]}
GRPO = {"objective": "grpo", "data": [{"prompt": "Hi"}], "num_samples": 3, "max_new_tokens": 3, "reward": low_tokens}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(llama, out):
    def run(source=llama, train=(), **options):
        quick = {"device": "cpu", "kernels": "torch", "val_fraction": 0, "eval": {"max_new_tokens": 0}, "out_dir": out}
        return finetune(source, train={"max_steps": 2, "lr": 0.01} | dict(train), **quick | options)

    return run


@pytest.fixture
def pretrain(cli, tmp_path, out):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 9)
    shape = "--tokenizer", "bytes", "--shape.n_layer", 1, "--shape.n_embd", 16, "--shape.n_head", 2
    files = "--data", tmp_path / "text.txt", "--cache_dir", tmp_path / "cache", "--out_dir", out
    quick = "--device", "cpu", "--kernels", "torch", "--train.max_seq_length", 16, "--eval.max_new_tokens", 0
    return lambda *flags: cli("pretrain", *shape, *files, *quick, "--train.max_steps", 2, *flags)


def weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


def assert_same_weights(a, b):
    torch.testing.assert_close(weights(a), weights(b), atol=0, rtol=0)


def saved(out):
    return sorted(path.name for path in out.iterdir() if re.search("final|step", path.name))


IDLE = {
    # The mean of three times 0.1 is not 0.1, and the KL term has a gradient of its own.
    "the same reward": GRPO | {"reward": lambda completions: [0.1] * 3, "beta": 0.1},
    "the tokens of its rejected one": DPO | {"data": [{"prompt": "Hi", "chosen": "Hello", "rejected": "Hello"}]},
    "every trained parameter was zero": SFT | {"loss_fn": lambda model, batch: 0 * batch.logprobs(model)},
    "every trained parameter was": SFT | {"loss_fn": lambda model, batch: torch.ones((), requires_grad=True)},
}


@pytest.mark.parametrize("cause", IDLE)
def test_a_run_that_learned_nothing_fails_with_the_cause_and_so_does_resuming_it(cause, run, out):
    for resume in (False, True):
        with pytest.raises(LitModelError, match=f"Nothing was learned.* In 2 of 2 steps, .*{cause}"):
            run(**IDLE[cause], resume=resume)
        assert saved(out) == ["step-000002"]


def test_a_run_that_starts_idle_says_so_early_and_counts_those_steps(run, capsys):
    def late(completion_ids, trainer_state):
        return low_tokens(completion_ids) if trainer_state.global_step == 10 else [0] * 3

    assert run(**GRPO | {"reward": late, "max_new_tokens": 1}, train={"max_steps": 11}).exists()
    shown = capsys.readouterr().err
    assert "Nothing has been learned so far. In 10 of 10 steps" in shown
    assert "Some steps taught nothing. In 10 of 11 steps" in shown


@pytest.mark.parametrize(("validation", "steps"), [({"val_data": ROWS, "val_fraction": None}, 1), ({}, 10)])
def test_a_run_that_got_no_better_says_so(validation, steps, run, capsys):
    for lr in (1e-30, 0.01):
        run(data=ROWS[:1], **validation, train={"lr": lr, "max_steps": steps})
        assert ("loss did not improve" in capsys.readouterr().err) == (lr == 1e-30)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (SFT | {"strategy": "fsdp"}, "fsdp has no effect with one process"),
        (SFT | {"eval": {"interval": 1, "max_new_tokens": 0}}, "eval.interval has no effect"),
        (GRPO | {"epsilon": 0.1}, "no effect unless --num_iterations"),
        (GRPO | {"epsilon_high": 0.28}, "no effect unless --num_iterations"),
        (GRPO | {"train": {"max_seq_length": 23}}, "23 tokens together .* cannot reach max_new_tokens"),
    ],
)
def test_a_setting_that_can_have_no_effect_is_named(options, words, run):
    with pytest.warns(UserWarning, match=words):
        run(**options)


@pytest.mark.parametrize("devices", [2, [0], [2, 3]])
def test_a_gpu_that_devices_would_override_is_refused(devices, run, monkeypatch):
    monkeypatch.setattr("litmodel.train.distributed.pick_device", torch.device)
    with pytest.raises(LitModelError, match="device is cuda:1, but devices means the GPUs"):
        run(**SFT, device="cuda:1", devices=devices, precision="32-true")


def test_no_reward_and_no_logged_value_replaces_another_of_its_name(run, out):
    def f(completion_ids, log_metric):
        log_metric("seen", 1)
        log_metric("seen", 3)
        return low_tokens(completion_ids)

    def f_2(completions):
        return [100] * len(completions)

    run(**GRPO | {"reward": [f_2, f, f]}, train={"max_steps": 1})
    (row,) = csv.DictReader((out / "logs/csv/version_0/metrics.csv").read_text().splitlines())
    assert float(row["reward"]) == pytest.approx(100 + 2 * float(row["reward/f"]))
    assert float(row["metric/seen"]) == 2


def test_a_reward_that_calls_exit_is_a_failure(run, tmp_path):
    with pytest.raises(LitModelError, match=r"raised SystemExit\(0\)"):
        run(**GRPO | {"reward": lambda completions: sys.exit(0)})
    (tmp_path / "rewards.py").write_text("raise SystemExit(0)")
    with pytest.raises(LitModelError, match="rewards.py raised SystemExit"):
        run(**GRPO | {"reward": f"{tmp_path}/rewards.py:f"})


# With the method "adapter", the loss stays finite however large the weights become.
@pytest.mark.parametrize("method", [{"method": "lora"}, {"method": "adapter", "adapter_start_layer": 0}], ids=str)
@pytest.mark.parametrize("objective", [SFT, DPO, GRPO], ids=["sft", "dpo", "grpo"])
def test_divergence_is_named_and_resuming_starts_from_the_last_sound_checkpoint(objective, method, run, out, tmp_path):
    options, saving = objective | method, {"max_steps": 3, "save_interval": 1, "keep_checkpoints": 1}
    run(**options, train={"max_steps": 1})
    untouched = shutil.copytree(out, tmp_path / "untouched")
    good = re.escape(str(out / "step-000001"))
    with pytest.raises(LitModelError, match=f"diverged.* after step 2. The last good checkpoint is {good}"):
        run(**options, train=saving | {"lr": 1e30}, resume=True)
    assert saved(out) == ["step-000001"]
    assert_same_weights(*(run(**options, train=saving, resume=True, out_dir=each) for each in (out, untouched)))


@pytest.mark.parametrize(
    ("options", "lr", "cause"),
    [
        (GRPO, 1e30, "The logits are not finite after step 1"),
        (SFT | {"method": "adapter", "adapter_start_layer": 0}, 1e8, "The norm of the trained weights has grown"),
        (SFT | {"method": "full"}, 10, "The loss has grown"),
    ],
)
def test_a_run_that_diverges_before_any_checkpoint_leaves_none(options, lr, cause, run, out):
    with pytest.raises(LitModelError, match=f"diverged. {cause}.* No checkpoint was saved"):
        run(**options, train={"lr": lr})
    assert saved(out) == []


def test_a_row_that_is_far_harder_than_the_first_is_not_divergence(run):
    lengths = []

    def loss(model, batch):
        lengths.append(len(batch.targets))
        return -batch.logprobs(model) * (1 if lengths[-1] == lengths[0] else 100)

    assert run(**SFT, loss_fn=loss, train={"global_batch_size": 1}).exists()
    assert len(set(lengths)) == 2


def test_pretraining_that_diverges_fails(pretrain, out):
    status, result, shown = pretrain("--train.lr", 1e30, "--train.save_interval", 1)
    assert (status, result, saved(out)) == (1, "", []) and "error: Training diverged" in shown


def test_a_loss_that_was_never_finite_is_not_blamed_on_the_learning_rate(run):
    with pytest.raises(LitModelError, match="not finite before any weight has changed. Check .* loss_fn"):
        run(**SFT, loss_fn=lambda model, batch: batch.logprobs(model) * math.nan)


def zero_the_middle(data):
    return data[: len(data) // 2] + bytes(64) + data[len(data) // 2 + 64 :]


def zero_one_tensor(data, checkpoint):
    tensor = next(iter(torch.load(checkpoint / "training_state.pt")["weights"].values())).numpy().tobytes()
    return data.replace(tensor, bytes(len(tensor)))


def test_a_damaged_checkpoint_is_refused_by_name_and_the_one_before_it_resumes(run, out, tmp_path):
    options = SFT | {"train": {"save_interval": 1}}
    unbroken, last = run(**options).rename(tmp_path / "unbroken"), out / "step-000002"
    for name, damage in [
        ("training_state.pt", lambda data: zero_one_tensor(data, last)),
        ("training_state.pt", lambda data: data[:-100]),
        ("adapter_model.safetensors", lambda data: data[:-100]),
        *((file.name, zero_the_middle) for file in sorted(last.iterdir())),
    ]:
        (last / name).write_bytes(damage(whole := (last / name).read_bytes()))
        with pytest.raises(LitModelError, match=re.escape(f"{last / name} is missing or damaged. Move")):
            run(**options, resume=True)
        (last / name).unlink()
        with pytest.raises(LitModelError, match=re.escape(str(last))):
            run(**options, resume=True)
        (last / name).write_bytes(whole)
    last.rename(tmp_path / "away")
    assert_same_weights(run(**options, resume=True), unbroken)


def test_a_state_with_any_one_bit_flipped_is_refused_or_reads_the_same(run, out):
    run(**SFT, method="adapter", adapter_start_layer=1)
    file, draw = out / "step-000002" / "training_state.pt", random.Random(0)
    whole, expected, n_refused = file.read_bytes(), torch.load(file), 0
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] ^= 1 << draw.randrange(8)
        file.unlink()  # what was read last is still mapped
        file.write_bytes(damaged)
        try:
            state = SavedState.read(file.parent)
        except LitModelError:
            n_refused += 1
            continue
        ours, theirs = ([each["weights"], each["optimizer"]["by_parameter"]] for each in (state.trainer, expected))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        assert state.history.losses == expected["losses"]
    assert n_refused > 75


def test_resuming_a_finished_run_mends_its_damaged_result(run, out):
    file = run(**SFT) / "adapter_model.safetensors"
    file.write_bytes(zero_the_middle(whole := file.read_bytes()))
    run(**SFT, resume=True)
    assert file.read_bytes() == whole


def test_a_damaged_token_cache_is_refused(pretrain, tmp_path):
    assert pretrain()[0] == 0
    (file,) = (tmp_path / "cache").glob("*/tokens.bin")
    file.write_bytes(zero_the_middle(file.read_bytes()))
    status, _, shown = pretrain("--resume")
    assert status == 1 and f"{file.parent} is damaged. Delete it" in shown


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("place", ["metrics.csv", "step-000002", "final"])
def test_a_disk_that_fills_is_one_line_and_the_run_resumes(place, run, out, tmp_path, monkeypatch):
    def loss(model, batch):
        if is_filling and place == "metrics.csv" and (out / "step-000001").exists():
            (file := out / "logs" / "csv" / "version_0" / place).unlink()
            file.symlink_to("/dev/full")
        return -batch.logprobs(model)

    def write_text(path, *arguments, write=Path.write_text, **options):
        return write(Path("/dev/full") if f".{place}.partial" in str(path) else path, *arguments, **options)

    options, is_filling = SFT | {"loss_fn": loss, "train": {"save_interval": 1}}, True
    with monkeypatch.context() as patch, pytest.raises(LitModelError) as failure:
        patch.setattr(Path, "write_text", write_text)
        run(**options)
    last = out / ("step-000001" if place != "final" else "step-000002")
    way_out = f"The last good checkpoint is {last}. Free some space, and add --resume true."
    assert re.fullmatch(rf"Cannot write \S+{place}: No space left on device. {re.escape(way_out)}", str(failure.value))
    is_filling = False
    assert_same_weights(run(**options, resume=True), run(**options, out_dir=tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({}, {"lora_alpha": 64}, "lora_alpha was 16, and is now 64"),
        ({"lora_dropout": 0.5}, {}, "lora_dropout was 0.5, and is now 0"),
        ({"method": "adapter"}, {"method": "adapter", "adapter_prompt_length": 3}, "adapter_prompt_length was 10"),
    ],
)
def test_a_setting_that_python_left_at_its_default_may_not_change_either(first, second, words, run):
    run(**SFT, **first, train={"max_steps": 1})
    with pytest.raises(LitModelError, match=f"Cannot resume: {words}"):
        run(**SFT, **second, resume=True)


@pytest.mark.parametrize(("method", "default"), [("lora", {"lora_r": 8}), ("adapter", {"adapter_start_layer": 0})])
def test_a_default_is_the_same_setting_whether_it_is_given_or_not(method, default, run, cli, out, tmp_path):
    (rows := tmp_path / "rows.json").write_text(json.dumps(ROWS))
    run(data=rows, method=method, train={"max_steps": 1})
    run(data=rows, method=method, train={"max_steps": 2}, resume=True, **default)
    run(data=rows, method=method, train={"max_steps": 3}, resume=True)
    status, _, shown = cli(f"finetune_{method}", "--config", out / "settings.yaml", "--resume", "--train.max_steps", 4)
    assert status == 0 and "Resuming after step 3" in shown


def test_resuming_names_what_has_changed_and_compares_no_losses_of_different_rows(run, tmp_path, capsys):
    for name, row in zip("ab", ROWS, strict=True):
        (tmp_path / f"{name}.json").write_text(json.dumps([row]))
    run(**SFT, val_data=tmp_path / "a.json", val_fraction=None, train={"max_steps": 1})
    assert "Validation loss:" in capsys.readouterr().err
    run(**SFT, val_data=tmp_path / "b.json", val_fraction=None, train={"lr": 0.02}, lora_r=8, resume=True)
    shown = capsys.readouterr().err
    assert re.search(r"Resuming after step 1; val_data was .*; train.lr was 0.01, and is now 0.02\n", shown)
    assert "Validation loss:" not in shown
