"""The CPU kernels take only the cores that are theirs to take."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from litmodel.devices import pick_device
from litmodel.kernels.build import call
from litmodel.ops import threads
from litmodel.ops.replay import CpuGraph

COUNT = "#include <stdint.h>\nvoid count(float *seen, int64_t threads) { *seen = threads; }"


@pytest.fixture
def machine(monkeypatch):
    """Eight cores, of which this process may use four. `passes` lets a second go by, with so many cores busy."""
    now = SimpleNamespace(clock=0.0, own=0.0, cores=[SimpleNamespace(user=0.0, system=0.0, nice=0.0) for _ in range(8)])
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now.clock, process_time=lambda: now.own))
    monkeypatch.setattr(threads, "os", SimpleNamespace(sched_getaffinity=lambda _: {0, 1, 2, 3}))
    process = SimpleNamespace(nice=lambda: 0)
    monkeypatch.setattr(threads, "psutil", SimpleNamespace(cpu_times=lambda percpu: now.cores, Process=lambda: process))
    monkeypatch.setattr(threads, "allowed_cores", lambda: 4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(threads, "_last", threads._Usage.now())
    monkeypatch.setattr(threads, "_n_free", 4)

    def passes(own=0.0, others=0.0, nice=0.0):
        now.clock, now.own = now.clock + 1, now.own + own
        now.cores[0].user += own
        now.cores[1].system += others
        now.cores[2].nice += nice
        now.cores[7].user += 1  # that one is none of ours

    return passes


@pytest.mark.parametrize(
    ("busy", "expected"),
    [
        ({"own": 4}, 4),
        ({"own": 3.8, "others": 0.2}, 4),
        ({"own": 3.5, "others": 0.5}, 3),
        ({"own": 0.5, "others": 3.5}, 1),
        ({"own": 1, "nice": 3}, 4),
        ({"others": 4}, 4),
    ],
)
def test_a_core_that_another_program_has_is_left_to_it(machine, busy, expected):
    machine(**busy)
    assert threads.usable_threads() == expected
    machine(own=expected)
    assert threads.usable_threads() == 4


def test_a_replayed_step_follows_the_free_cores(machine):
    seen = torch.zeros(1)
    call("count", seen, source=COUNT)
    with CpuGraph() as graph:
        call("count", seen, source=COUNT)
    for others in (2, 0):
        machine(own=1, others=others)
        graph.replay()
        assert seen.item() == 4 - others


def test_pytorch_is_held_to_the_quota(monkeypatch):
    chosen = []
    monkeypatch.setattr(threads, "allowed_cores", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    for before in (64, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda before=before: before)
        pick_device("cpu")
    assert chosen == [3]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity masks")
def test_the_affinity_mask_outranks_a_larger_request():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import torch; torch.set_num_threads(4);"
    code += "from litmodel.ops import threads; print(threads.usable_threads())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"
