"""Two processes equal one. They run on the CPU with gloo, and talk over loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import forked
import own_optimizers
import psutil
import pytest
import saved_bytes
import torch
from safetensors.torch import load_file
from shrunk import save_shrunk
from tiny import save_model

from litmodel.cli import main

# Batches of 4 from 9 rows: each epoch ends with one row for two processes. Rows and answers differ in length.
ROWS = [{"prompt": "Say " + "it " * n, "completion": "ab" * (1 + n * n % 7)} for n in range(12)]
BATCHES = ["--train.global_batch_size", 4, "--train.micro_batch_size", 1, "--val_fraction", 0.25, "--device", "cpu"]
CASES = {
    "lora": ["finetune_lora", "--lora_head"],
    "adapter": ["finetune_adapter"],
    "adapter_v2": ["finetune_adapter_v2"],
    "full": ["finetune_full", "--train.lr", 1e-3],
    "tokens": ["finetune_lora", "--add_tokens", '["ab", "it", "Say"]'],
    "qlora": ["finetune_lora", "--quantize", "int8"],
    "class": ["finetune_lora"],  # on a user's class, with parameters of its own
    "shared-kv": ["finetune_lora"],  # of Gemma 4, whose blocks pass keys and per-layer inputs on
}
CLASS = """
import torch, litmodel

class Gated(litmodel.model.MLP):
    def __init__(self, gpt):
        super().__init__(gpt, gpt.config.intermediate_size)
        self.gate = torch.nn.Linear(gpt.config.n_embd, 1)
        self.fixed = torch.nn.Parameter(torch.rand(gpt.config.n_embd), requires_grad=False)
        self.noise = torch.rand(gpt.config.n_embd)

    def forward(self, x, batch):
        return super().forward(x, batch) * self.gate(x * self.noise + self.fixed).sigmoid()

class Mine(litmodel.GPT):
    def make_mlp(self, layer):
        return Gated(self)
"""
CHECKPOINTED = ("adapter_v2", "shared-kv")  # on two processes. The one process that they are compared with is not
PAIRS = [(case, strategy) for case in CASES for strategy in ("ddp", "fsdp") if (case, strategy) != ("qlora", "fsdp")]
OPTIMIZERS = {
    "own": ["--strategy", "ddp", "--optimizer", f"{own_optimizers.__file__}:Odd"],  # it draws noise
    "muon": ["--strategy", "ddp", "--optimizer", "torch.optim.Muon"],
    "sgd": ["--strategy", "fsdp", "--optimizer", "torch.optim.SGD", "--optimizer.momentum", 0.9],
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("distributed")
    save_model("llama", home / "model", tie_word_embeddings=True)
    save_shrunk("gemma-4-E2B", home / "gemma")
    (home / "rows.json").write_text(json.dumps(ROWS))
    (home / "mine.py").write_text(CLASS)
    for case in CHECKPOINTED:
        shutil.copy(saved_bytes.__file__, home / f"{case}.py")
    return home


def command(home, case, out, *flags, steps=4):
    name, *own = CASES[case]
    model = home / ("gemma" if case == "shared-kv" else "model")
    if case in CHECKPOINTED:
        own += ["--loss_fn", f"{home / case}.py:measured_loss"]
    if case == "class":
        own += ["--model_class", f"{home}/mine.py:Mine"]
    where = [model, "--data", home / "rows.json", "--out_dir", home / out]
    return [str(word) for word in (name, *where, *BATCHES, "--train.max_steps", steps, *own, *flags)]


def environment(**variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    return os.environ | loopback | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"} | variables


def run_pair(commands, of_rank):
    shared = environment()
    with (
        forked.started(*commands, env=shared | of_rank("0")) as first,
        forked.started(*commands, env=shared | of_rank("1")) as second,
    ):
        for process in (first, second):
            process.join(timeout=400)
            assert process.exitcode == 0


def assert_as_one_process(home, case, out, steps=4):
    alone = f"alone-{case}-{steps}"
    if not (home / alone).exists():
        assert main(command(home, case, alone, steps=steps)) == 0
    ours, expected = (load_file(next((home / name / "final").glob("*.safetensors"))) for name in (out, alone))
    # Adam divides by the size of a gradient, so where that is nearly 0, rounding moves a weight by a share of a step.
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=0)
    ours, expected = (torch.load(home / name / f"step-{steps:06}" / "training_state.pt") for name in (out, alone))
    assert ours["losses"] == pytest.approx(expected["losses"], abs=1e-4)
    assert ours["val_losses"] == pytest.approx(expected["val_losses"], abs=1e-4)


@pytest.fixture(scope="module")
def two_nodes(home):
    """One pair of processes, each a "node", runs every case: their first run takes longer than the rest."""
    commands = []
    for case, how in PAIRS:
        checkpointing = ["--train.activation_checkpointing"] if case in CHECKPOINTED else []
        commands.append(command(home, case, f"{case}-{how}", "--num_nodes", 2, "--strategy", how, *checkpointing))
    for how in ("ddp", "fsdp"):  # begun by one process, and finished by two
        assert main(command(home, "full", f"resumed-{how}", "--train.save_interval", 2)) == 0
        (home / f"resumed-{how}" / "step-000004").rename(home / f"resumed-{how}" / "unwanted")
        commands.append(command(home, "full", f"resumed-{how}", "--num_nodes", 2, "--strategy", how, "--resume"))
    for name, flags in OPTIMIZERS.items():
        flags = [*flags, "--num_nodes", 2, "--lr_scheduler", "ExponentialLR", "--lr_scheduler.gamma", 0.8]
        flags += ["--eval.max_new_tokens", 0, "--resume"]
        for out, steps in [(f"{name}-unbroken", 2), (f"{name}-resumed", 1), (f"{name}-resumed", 2)]:
            commands.append(command(home, "full", out, *flags, steps=steps))
    run_pair(commands, lambda rank: {"NODE_RANK": rank, "LOCAL_RANK": "0"})


@pytest.mark.parametrize(("case", "strategy"), PAIRS)
def test_two_nodes_end_at_the_weights_of_one_process(case, strategy, home, two_nodes):
    assert_as_one_process(home, case, f"{case}-{strategy}")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("case", CHECKPOINTED)
def test_activation_checkpointing_keeps_less_and_learns_the_same(case, strategy, home, two_nodes):
    assert_as_one_process(home, case, f"{case}-{strategy}")
    files = (home / f"{case}.{how}" for how in (strategy, "alone"))
    kept, without = (dict(map(json.loads, file.read_text().splitlines())) for file in files)  # by a row's length
    assert kept.keys() == without.keys()
    assert all(0 < kept[length] < without[length] / 2 for length in kept)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_run_saved_by_one_process_resumes_on_two(strategy, home, two_nodes):
    assert_as_one_process(home, "full", f"resumed-{strategy}")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_another_optimiser_resumes_exactly_on_two_nodes(name, home, two_nodes):
    resumed, unbroken = (load_file(home / f"{name}-{how}/final/model.safetensors") for how in ("resumed", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


@pytest.mark.parametrize(("strategy", "victim"), [("ddp", 0), ("fsdp", 1)])
def test_killing_a_rank_ends_the_job_and_one_process_resumes_it(strategy, victim, home):
    out = f"killed-{strategy}"
    arguments = command(home, "lora", out, "--train.save_interval", 1, steps=12)
    with forked.started([*arguments, "--devices", 2, "--strategy", strategy], env=environment()) as first:
        while first.is_alive() and not (home / out / "step-000002").exists():
            time.sleep(0.005)
        ranks = [psutil.Process(first.pid), *psutil.Process(first.pid).children()]
        try:
            ranks[victim].kill()
            first.join(timeout=60)
            assert first.exitcode not in (None, 0)
            deadline = time.monotonic() + 60
            with suppress(psutil.NoSuchProcess):
                while ranks[1].status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline
                    time.sleep(0.05)
        finally:
            for rank in ranks:
                with suppress(psutil.NoSuchProcess):
                    rank.kill()
    assert not (home / out / "final").exists()
    assert main([*arguments, "--resume"]) == 0
    assert_as_one_process(home, "lora", out, steps=12)


def test_torchrun(home):
    env = environment()
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", "2", "--master_addr", "127.0.0.1"]
    arguments = [*torchrun, "--master_port", env["MASTER_PORT"], "-m", "litmodel", *command(home, "lora", "torchrun")]
    assert subprocess.check_output([sys.executable, *arguments], env=env, text=True, timeout=200).count("final") == 1
    assert_as_one_process(home, "lora", "torchrun")


def test_the_environment_that_srun_sets(home):
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NNODES": "1", "SLURM_NODEID": "0"}
    job |= {"SLURM_JOB_NAME": "train", "SLURM_JOB_ID": "7", "SLURM_NODELIST": "127.0.0.1"}
    run_pair([command(home, "lora", "slurm")], lambda rank: job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank})
    assert_as_one_process(home, "lora", "slurm")


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--quantize", "int4", "--strategy", "fsdp"], "cannot be sharded"), (["--devices", 0], "1 or more")],
)
def test_mistakes(flags, message, home, cli):
    assert message in cli(*command(home, "lora", "unused", *flags))[2]
