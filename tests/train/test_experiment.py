"""`litmodel.pretrain`, the choice of optimiser and scheduler, what a run records, and `litmodel compare`."""

import csv
import json
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import own_optimizers
import pytest
import torch
from release import stored
from safetensors.torch import load_file
from tiny import VOCAB, oracle

import litmodel
from litmodel import Config, LitModelError
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.save import save_result
from litmodel.cli import _open
from litmodel.tokenizer import Tokenizer
from litmodel.train import records
from litmodel.train.distributed import make_fabric
from litmodel.train.objectives import SFT
from litmodel.train.settings import RunArgs, TrainArgs
from litmodel.train.trainer import Trainer, load_for_training

OWN = own_optimizers.__file__
SHAPE = {"n_layer": 1, "n_embd": 16, "n_head": 2, "block_size": 16, "norm_eps": 1e-6}
TRAIN = {"max_steps": 6, "global_batch_size": 2, "save_interval": 3, "lr": 0.01}
TABLE = "logs/csv/version_0/metrics.csv"


def choice(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (file := tmp_path_factory.mktemp("text") / "text.txt").write_text("the quick brown fox jumps over a dog. " * 9)
    return file


@pytest.fixture(scope="module")
def pretrain(text):
    def pretrain(out, train=(), **options):
        usual = {"shape": SHAPE, "tokenizer": "bytes", "data": [text], "cache_dir": text.parent / "cache"}
        quick = {"device": "cpu", "kernels": "torch", "eval": {"max_new_tokens": 0, "interval": 2}}
        return litmodel.pretrain(out_dir=out, train=TRAIN | dict(train), **usual | quick | options)

    return pretrain


@pytest.fixture(scope="module")
def baseline(pretrain, tmp_path_factory):
    return pretrain(tmp_path_factory.mktemp("runs") / "baseline").parent


@pytest.fixture(scope="module")
def sgd(pretrain, baseline):
    return pretrain(baseline.with_name("sgd"), optimizer=choice(torch.optim.SGD, momentum=0.9), seed=7).parent


def assert_same_weights(one, other):
    one, other = (load_file(next(folder.glob("*.safetensors"))) for folder in (one, other))
    torch.testing.assert_close(one, other, atol=0, rtol=0)


def table(out):
    return list(csv.DictReader((out / TABLE).read_text().splitlines()))


def column(out, name):
    return [float(row[name]) for row in table(out) if row["loss"]]


def without_times(rows):
    return [{name: row[name] for name in row if "second" not in name} for row in rows]


def cut_back(out, to):
    """A copy, as if the run had been killed just before its last checkpoint."""
    return shutil.copytree(out, to, ignore=shutil.ignore_patterns("final", "step-000006"))


def test_the_function_is_the_command_and_takes_a_shape_in_any_form(pretrain, baseline, text, cli, tmp_path):
    (file := tmp_path / "shape.yaml").write_text("{n_layer: 1, n_embd: 16, n_head: 2, block_size: 16, norm_eps: 1e-6}")
    flags = [word for name, value in TRAIN.items() for word in (f"--train.{name}", value)]
    flags += ["--tokenizer", "bytes", "--data", text, "--cache_dir", text.parent / "cache", "--kernels", "torch"]
    flags += ["--device", "cpu", "--eval.max_new_tokens", 0]
    assert cli("pretrain", "--shape", file, *flags, "--out_dir", tmp_path / "command")[0] == 0
    assert_same_weights(tmp_path / "command" / "final", baseline / "final")
    assert_same_weights(pretrain(tmp_path / "file", shape=file), baseline / "final")
    named = {"shape": Config(**SHAPE, vocab_size=257), "optimizer": torch.optim.AdamW}  # which is the default
    assert_same_weights(pretrain(tmp_path / "config", **named), baseline / "final")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shape": {"n_layers": 1}}, "shape.n_layers is not an option. Did you mean n_layer?"),
        ({"shape": {"tie_embeddings": "no"}}, "shape.tie_embeddings must be bool"),
        ({"shape": 3}, "shape must be a Config"),
        ({"max_steps": 3}, "Did you mean train="),
        ({"data": [{"text": "a"}]}, "data must be"),
        ({"optimizer": "torch.optim.LBFGS"}, "torch.optim.LBFGS cannot be used: its step() needs 'closure'"),
        ({"optimizer": "SparseAdam", "train": {"weight_decay": 0}}, "does not support dense gradients"),
        ({"optimizer": "torch.optim.Moun"}, "Did you mean torch.optim.Muon?"),
        ({"optimizer": "torch.nn.Linear"}, "must be a subclass of torch.optim.Optimizer"),
        ({"optimizer": {"class_path": "SGD", "momentum": 0.9}}, "not momentum. Put that in init_args"),
        ({"optimizer": choice("SGD", momentun=0.9)}, "optimizer.momentun is not an argument of torch.optim.SGD"),
        ({"optimizer": choice("SGD", momentum=-1)}, "Invalid momentum value"),
        ({"optimizer": choice("SGD", nesterov="no")}, "optimizer.nesterov must be true or false"),
        ({"optimizer": "Muon", "strategy": "fsdp", "devices": 2}, "Muon cannot be used with --strategy fsdp"),
        ({"optimizer": f"{OWN}:Queue"}, "Queue has a deque in its state"),
        ({"optimizer": f"{OWN}:Forgetful", "train": {"weight_decay": 0}}, "Forgetful would not resume exactly"),
        ({"lr_scheduler": "ReduceLROnPlateau"}, "ReduceLROnPlateau cannot be used: its step() needs 'metrics'"),
        ({"lr_scheduler": "StepLR"}, "missing 1 required positional argument: 'step_size'"),
        ({"lr_scheduler": choice("OneCycleLR", total_steps=20), "train": {"max_steps": 30}}, "Tried to step 21"),
        ({"lr_scheduler": choice("LambdaLR", lr_lambda=f"{OWN}:negative")}, "gives step 6 the learning rate -0.01"),
    ],
)
def test_a_mistake_is_one_line_before_anything_is_written(options, words, pretrain, tmp_path):
    with pytest.raises(LitModelError) as failure:
        pretrain(tmp_path / "out", **options)
    assert words in str(failure.value) and "\n" not in str(failure.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", choice("SGD", momentum=0.5, dampening=1e-3)),
        ("--optimizer.momentum 0.9", choice("SGD", momentum=0.9, dampening=1e-3)),
        ("--optimizer SGD --optimizer.init_args.momentum=0", choice("SGD", momentum=0, dampening=1e-3)),
        (
            "--optimizer Adam --optimizer.betas [0.8,0.9] --optimizer.eps 1e-9",
            choice("Adam", betas=[0.8, 0.9], eps=1e-9),
        ),
        ('--optimizer {"class_path":"Adam","init_args":{"amsgrad":true}}', choice("Adam", amsgrad=True)),
        ("--optimizer null", None),
    ],
)
def test_flags_add_to_the_class_of_a_file_or_replace_it(flags, expected, tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        "optimizer: {class_path: SGD, init_args: {momentum: 0.5, dampening: 1e-3}}"
    )
    assert _open("finetune_full")[1].read(["--config", str(file), *flags.split()]).optimizer == expected


def test_muon_is_torchs_muon_and_adamw_on_the_unfused_model_of_transformers(llama, tmp_path):
    run = RunArgs(device="cpu", kernels="torch", optimizer="Muon", train=TrainArgs(max_norm=1e9, weight_decay=0.1))
    fabric, _ = make_fabric(run)
    model = load_for_training(lambda where: Checkpoint.open(llama).load(where, torch.float32), fabric, run)
    trainer, theirs = Trainer(fabric, model, SFT(), run), oracle(llama).cpu()

    def gradients_as_transformers_has_them():
        """The same on both sides, as Muon rounds to bf16, which would magnify the last bit of a difference."""
        gradients = Checkpoint.open(llama).load(litmodel.devices.Placement((fabric.device,)), torch.float32)
        gradients.load_state_dict({name: each.grad for name, each in model.named_parameters()})
        save_result(gradients, Checkpoint.open(llama), Tokenizer(llama), tmp_path)
        for name, gradient in load_file(tmp_path / "model.safetensors").items():
            theirs.get_parameter(name).grad = gradient.clone()

    trainer.optimizer.optimizer.register_step_pre_hook(lambda *_: gradients_as_transformers_has_them())
    matrices = [each for name, each in theirs.named_parameters() if "_proj" in name]
    norms = [each for each in theirs.parameters() if each.ndim == 1]
    tables = [theirs.lm_head.weight, theirs.model.embed_tokens.weight]
    muon = torch.optim.Muon(matrices, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([{"params": tables}, {"params": norms, "weight_decay": 0}], lr=0.01, weight_decay=0.1)
    for _ in range(2):
        trainer.step([(torch.randint(VOCAB, (20,)).numpy(), np.arange(20) > 0)], 0.01)
        muon.step()
        adamw.step()
    save_result(model, Checkpoint.open(llama), Tokenizer(llama), tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), theirs.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": choice("torch.optim.SGD", momentum=0.9), "lr_scheduler": "OneCycleLR"},
        {"optimizer": choice(torch.optim.Muon, lr=0.02), "lr_scheduler": choice("MultiStepLR", milestones=[2, 4])},
        {"optimizer": choice(f"{OWN}:Odd", pull=0.9), "lr_scheduler": f"{OWN}:Wander"},
        {"optimizer": own_optimizers.Careful, "train": {"weight_decay": 0}},
    ],
    ids=["sgd", "muon", "own", "own-state_dict"],
)
def test_a_resumed_run_has_the_weights_and_the_table_of_an_unbroken_one(options, pretrain, baseline, tmp_path):
    unbroken = pretrain(tmp_path / "unbroken", **options).parent
    assert column(unbroken, "loss")[1:] != column(baseline, "loss")[1:]
    out = cut_back(unbroken, tmp_path / "out")
    with (out / TABLE).open("a") as file:
        file.write("7,22")  # half a row
    assert_same_weights(pretrain(out, **options, resume=True), unbroken / "final")
    assert without_times(table(out)) == without_times(table(unbroken))
    assert column(out, "seconds")[:3] == column(unbroken, "seconds")[:3]
    assert column(out, "seconds") == sorted(column(out, "seconds"))


def test_the_settings_resume_lora_with_muon_and_a_function_in_a_file(llama, cli, tmp_path):
    (tmp_path / "rows.json").write_text('[{"prompt": "Hi", "completion": "Hello"}]')
    flags = ["--data", tmp_path / "rows.json", "--val_fraction", 0, "--device", "cpu", "--kernels", "torch"]
    flags += ["--train.max_steps", 6, "--train.save_interval", 3, "--train.lr", 0.01, "--eval.max_new_tokens", 0]
    flags += ["--optimizer", "Muon", "--lr_scheduler", "LambdaLR", "--lr_scheduler.lr_lambda", f"{OWN}:halving"]
    assert cli("finetune_lora", llama, *flags, "--out_dir", tmp_path / "unbroken")[0] == 0
    out = cut_back(tmp_path / "unbroken", tmp_path / "out")
    assert cli("finetune_lora", "--config", out / "settings.yaml", "--out_dir", out, "--resume")[0] == 0
    assert_same_weights(out / "final", tmp_path / "unbroken" / "final")
    assert column(out, "lr") == [0.01 / 2**n for n in range(6)]
    refusal = cli("finetune_adapter", llama, *flags, "--adapter_start_layer", 0, "--out_dir", out)[2]
    assert "this run trains none" in refusal and (out / "final").exists()


def test_a_scheduler_gives_torchs_rates_under_a_warm_up_and_follows_a_new_rate_and_length(pretrain, tmp_path):
    def cosine(peak, steps):
        return [peak * (1 + np.cos(np.pi * n / steps)) / 2 for n in range(steps)]

    pretrain(tmp_path, lr_scheduler="CosineAnnealingLR", train={"lr_warmup_steps": 2})
    first = [0.005, *cosine(0.01, 6)[1:]]
    assert column(tmp_path, "lr") == pytest.approx(first)
    pretrain(tmp_path, lr_scheduler="CosineAnnealingLR", train={"lr": 0.002, "max_steps": 9}, resume=True)
    assert column(tmp_path, "lr") == pytest.approx(first + cosine(0.002, 9)[6:])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"optimizer": None}, "optimizer was torch.optim.SGD(momentum=0.9), and is now torch.optim.AdamW."),
        ({"optimizer": "SGD"}, "optimizer was torch.optim.SGD(momentum=0.9), and is now torch.optim.SGD."),
        ({"lr_scheduler": "ConstantLR"}, "lr_scheduler was None, and is now torch.optim.lr_scheduler.ConstantLR."),
    ],
)
def test_another_optimiser_or_scheduler_may_not_resume(options, words, pretrain, sgd):
    with pytest.raises(LitModelError) as failure:
        pretrain(sgd, **{"optimizer": choice("SGD", momentum=0.9, dampening=0)} | options, seed=7, resume=True)
    assert words in str(failure.value)


def test_the_table_counts_tokens_and_seconds_and_the_record_counts_kernels(baseline):
    assert column(baseline, "tokens") == [2 * 16 * step for step in range(1, 7)]
    assert np.diff([0, *column(baseline, "seconds")]) * column(baseline, "tokens_per_second") == pytest.approx(32)
    assert all(norm > 0 for norm in column(baseline, "grad_norm"))
    assert [int(row["tokens"]) for row in table(baseline) if row["val_loss"]] == [0, 64, 128, 192]
    (start,) = json.loads((baseline / "logs/litmodel-run.json").read_text())["starts"]
    assert start["kernels"]["attention"] == {"torch": 6}  # one layer, one micro-batch a step, and no validation
    assert start["versions"]["torch"] == torch.__version__


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_run_records_its_commit_and_whether_the_tree_was_dirty(pretrain, tmp_path, monkeypatch):
    def git(*arguments):
        who = "-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"
        return subprocess.check_output(["git", *who, *arguments], text=True).strip()

    monkeypatch.chdir(tmp_path)
    git("init", "-q")
    assert "working_directory" not in records.commits()
    Path("model.py").write_text("")
    git("add", ".")
    git("commit", "-qm", "First")
    pretrain("out", train={"max_steps": 1})
    Path("model.py").write_text("edited = True")
    pretrain("out", train={"max_steps": 2}, resume=True)
    starts = json.loads(Path("out/logs/litmodel-run.json").read_text())["starts"]
    head = git("rev-parse", "HEAD")
    assert [each["git"]["working_directory"] for each in starts] == [
        {"commit": head, "dirty": d} for d in (False, True)
    ]

    git("checkout", "-q", ".")
    assert not records.commits()["working_directory"]["dirty"]  # out/ is new, but is no code
    Path("new.py").write_text("")
    with chdir("out"):
        assert records.commits()["working_directory"]["dirty"]
    monkeypatch.setenv("PATH", "")
    assert records.commits() == {}


def cells(text):
    return {line.split("   ")[0]: [cell.strip() for cell in line.split("   ")[1:] if cell] for line in text.split("\n")}


@pytest.fixture
def figures(monkeypatch):
    from matplotlib.figure import Figure

    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    return (drawn := [])


def test_compare_shows_what_differs_and_plots_each_run(baseline, sgd, cli, tmp_path, figures):
    unfinished = cut_back(baseline, tmp_path / "unfinished")
    (file := unfinished / "logs/litmodel-run.json").write_text(file.read_text().replace('"cpu"', '"H100"'))
    status, out, _ = cli("compare", baseline / "final", sgd, baseline / "step-000003", unfinished)
    shown = cells(out)
    assert status == 0 and "train.lr" not in shown and "out_dir" not in shown
    assert shown["optimizer"][:2] == ["torch.optim.AdamW", "torch.optim.SGD"]
    assert (shown["optimizer.momentum"][:2], shown["seed"][:2]) == (["-", "0.9"], ["1337", "7"])
    assert shown["status"] == ["finished", "finished", "checkpoint", "unfinished"]
    assert "torch version" not in shown and shown["hardware"][2:] == ["1 x cpu", "1 x H100"]
    assert shown["tokens"] == ["192", "192", "96", "192"]
    assert shown["validation loss"][:2] == [f"{float(table(run)[-1]['val_loss']):.4f}" for run in (baseline, sgd)]
    for panel, x in zip(figures[0].axes, ("tokens", "seconds"), strict=True):
        training, validation = panel.lines[2:4]
        assert (list(training.get_xdata()), list(training.get_ydata())) == (column(sgd, x), column(sgd, "loss"))
        assert list(validation.get_ydata()) == [float(row["val_loss"]) for row in table(sgd) if row["val_loss"]]


def test_the_tables_of_an_earlier_release_are_compared_and_resumed_as_one(cli, tmp_path, figures):
    run = stored.copy(stored.FOLDER / "b74bbfe", tmp_path) / "pretrain"
    status, _, err = cli("compare", run)
    assert status == 0 and "has no metrics" in err and not figures
    for number, rows in enumerate(["9,1\n8,2\n7,3\n", "6,2\n5,3\n"]):
        (run / f"logs/csv/version_{number}").mkdir(parents=True)
        (run / f"logs/csv/version_{number}/metrics.csv").write_text(f"loss,step\n{rows}")
    assert cells(cli("compare", run)[1])["training loss"] == ["5.0000"]
    (panel,) = figures[0].axes
    assert (panel.get_xlabel(), list(panel.lines[0].get_ydata())) == ("Step", [9, 6, 5])

    assert cli("pretrain", "--config", run / "settings.yaml", "--resume")[0] == 0
    assert list(run.rglob("metrics.csv")) == [run / TABLE]
    assert column(run, "step") == [1, 2, 3, 4] and column(run, "loss")[:2] == [9, 6] and "tokens" not in table(run)[0]
    refusal = cli("pretrain", "--config", run / "settings.yaml", "--resume", "--optimizer", "SGD")
    assert "optimizer was torch.optim.AdamW" in refusal[2]


def test_compare_refuses_what_is_no_run(baseline, llama, cli, tmp_path):
    damaged = cut_back(baseline, tmp_path / "damaged")
    (damaged / TABLE).write_text("step,loss\n1,high\n")
    for arguments, words in [
        ([], "required: runs"),
        ([baseline, "nowhere"], "nowhere is not a folder"),
        ([llama], "is not a run"),
        ([baseline.parent], f"Did you mean {baseline}?"),
        ([damaged], "metrics.csv is damaged"),
        ([baseline, "--plot", baseline / "settings.yaml"], "ends in .png"),
    ]:
        status, out, err = cli("compare", *arguments)
        assert (status, out, err.count("\n")) == (1, "", 1) and words in err


def test_compare_writes_a_png_or_says_how_to_get_one(baseline, sgd, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = cli("compare", baseline, sgd)[1]
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert cli("compare", baseline, sgd) == (0, printed, 'The plot needs matplotlib: pip install "litmodel[plot]"\n')


def test_neither_compare_nor_the_help_of_pretrain_needs_torch(baseline):
    program = (
        "import sys; sys.modules.update(torch=None, matplotlib=None); from litmodel.cli import main; "
        "assert main(['compare', sys.argv[1]]) == 0; main(['pretrain', '--help'])"
    )
    out = subprocess.check_output([sys.executable, "-c", program, baseline], text=True)
    assert "validation loss" in out and "--optimizer CLASS" in out
