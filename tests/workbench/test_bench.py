"""All of a benchmark but the CUDA timer, on a CPU with a made-up clock."""

import json
import sys
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from litmodel.workbench import bench, cases
from litmodel.workbench.case import Case, Cases, Problem, Work, as_tuple

REAL = cases.load()


class Clock:
    """Each function moves it on by its own cost. Any other step takes a millisecond."""

    device, name, backend, dtype = torch.device("cpu"), "Made-up GPU", "triton", torch.bfloat16

    def __init__(self):
        self.now, self.calls = 0.0, []

    def __call__(self, step):
        self.now = 1e-3
        step()
        return self.now

    def spend(self, microseconds, x):
        self.calls.append(microseconds)
        self.now = microseconds * 1e-6 * (100 if len(self.calls) == 11 else 1)  # one outlier
        return 2 * x


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(bench, "CudaTimer", lambda: clock)
    monkeypatch.setattr(bench, "_COPY_BYTES", 10**6)  # so the ceilings are 2 GB/s and 0.002 TFLOP/s
    monkeypatch.setattr(bench, "_MATMUL_SIZE", 100)
    return clock


def fail(error, *_):
    raise error


def made_up(clock, label, triton=None, work=None):
    baselines = {
        "slow": partial(clock.spend, 90),
        "absent": partial(fail, RuntimeError("No available kernel")),
        "fast": partial(clock.spend, 30),
    }
    problem = Problem(
        [torch.ones(3)], triton or partial(clock.spend, 10), None, work or {"fwd": Work(bytes=5000)}, baselines
    )
    return Case(label, lambda _: problem)


def run(cli, monkeypatch, out_dir, *real):
    monkeypatch.setattr(cases, "load", lambda _: {"double": Cases([], real)})
    printed = cli("kernels", "bench", "--kernels", "triton", "--out_dir", out_dir)
    return *printed, json.loads((out_dir / "bench.json").read_text())


def test_the_figures_the_table_and_the_plot(cli, monkeypatch, tmp_path, clock):
    pytest.importorskip("matplotlib")
    real = made_up(clock, "by bytes"), made_up(clock, "by flops", work={"fwd": Work(flops=10_000)})
    status, out, err, saved = run(cli, monkeypatch, tmp_path, *real)
    by_bytes, by_flops = saved["results"]
    assert status == 0 and saved["ceilings"] == pytest.approx({"GB/s": 2, "TFLOP/s": 0.002})
    assert by_bytes["ours"] == pytest.approx({"seconds": 1e-5, "spread": 0})
    assert [by_bytes[key] for key in ("rate", "share_of_ceiling", "speedup")] == pytest.approx([0.5, 0.25, 3])
    assert (by_flops["unit"], by_flops["share_of_ceiling"]) == ("TFLOP/s", pytest.approx(0.5))
    assert clock.calls[:15] == [10] * 3 + [90] * 3 + [30] * 3 + [10, 90, 30] * 2, "warm up, and then take turns"
    assert "Made-up GPU" in out and out.count("3.00x fast") == 2
    assert "Skipped absent for double: by bytes" in err and "No available kernel" in err
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_failure_spares_the_other_cases_and_an_interruption_the_earlier_ones(cli, monkeypatch, tmp_path, clock):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    broken, good = made_up(clock, "broken", partial(fail, ValueError("bad tile"))), made_up(clock, "good")
    status, out, err, saved = run(cli, monkeypatch, tmp_path, broken, good)
    assert status == 1 and "FAILED" in out and "bad tile" in err and saved["results"][1]["best_rival"] == "fast"
    assert 'pip install "litmodel[plot]"' in err

    status, *_, saved = run(cli, monkeypatch, tmp_path, good, made_up(clock, "", partial(fail, KeyboardInterrupt)))
    assert status == 130 and [result["case"] for result in saved["results"]] == ["good"]


@pytest.mark.parametrize(("which", "forwards", "backwards"), [("fwd", 2, 0), ("bwd", 0, 2), ("both", 2, 2)])
def test_a_step_runs_only_its_pass(which, forwards, backwards):
    calls = []

    def function(x):
        calls.append("fwd")
        y = 2 * x
        if y.requires_grad:
            y.register_hook(lambda _: calls.append("bwd"))
        return y

    step = Problem([torch.ones(3)], function, function, {}).step(function, which)
    calls.clear()
    step(), step()
    assert (calls.count("fwd"), calls.count("bwd")) == (forwards, backwards)


@pytest.mark.parametrize("name", cases.on_backend(REAL, "triton"))
def test_each_kernel_can_be_timed_against_a_baseline(name, clock, monkeypatch):
    monkeypatch.setattr(bench, "_WARM_UPS", 1)
    monkeypatch.setattr(bench, "_ROUNDS", 2)
    problems = ((case, case.build("cpu")) for case in REAL[name].edge)
    case = next(case for case, problem in problems if problem.baselines and all(x.numel() for x in problem.inputs))
    for m in list(bench.bench(name, case, clock, {"GB/s": 1, "TFLOP/s": 1})):
        assert m.error is None and m.rate > 0 and m.speedup == 1 and set(m.skipped) <= {"SDPA cuDNN"}


@pytest.mark.parametrize(
    ("name", "baseline"), [("prefill", "SDPA flash"), ("decode", "SDPA flash"), ("quantized_matmul", "F.linear")]
)
def test_a_baseline_computes_the_same_thing(name, baseline):
    problem = [p for case in REAL[name].edge if (p := case.build("cpu", torch.float32)).baselines][-1]
    [theirs], expected = as_tuple(problem.baselines[baseline](*problem.inputs)), problem.reference(*problem.inputs)
    torch.testing.assert_close(theirs.reshape(expected.shape), expected)


@pytest.mark.parametrize("baseline", ["sort", "topk"])
def test_the_samplers_baselines_draw_from_the_same_tokens(baseline):
    make = REAL["sampler"].real[0].make
    problem = Case("", make, vocab_size=6, rows=[{"top_k": 3, "top_p": 0.7}] * 200).build("cpu")
    logits = torch.tensor([0.1, 0.3, 0.1, 0.15, 0.25, 0.1]).log().expand(200, 6)
    assert set(problem.baselines[baseline](logits).tolist()) == set(problem.reference(logits).tolist()) == {1, 4}


def test_with_no_gpu_the_cpu_kernels_are_timed(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, value in {"_COPY_BYTES": 10**6, "_MATMUL_SIZE": 100, "_WARM_UPS": 1, "_ROUNDS": 2}.items():
        monkeypatch.setattr(bench, name, value)
    status, out, _ = cli("kernels", "bench", "--out_dir", tmp_path)
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert status == 0 and out.startswith("CPU with") and all(result["best_rival"] for result in results)
    assert {result["kernel"] for result in results} == set(cases.on_backend(REAL, "native"))


def test_the_interpreter_is_never_timed(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = cli("kernels", "bench", "--kernels", "triton", "--out_dir", tmp_path)
    assert (status, out) == (1, "") and "needs a CUDA GPU" in err and not any(tmp_path.iterdir())


@pytest.mark.gpu
def test_the_cuda_timer_sees_eight_times_the_work():
    clock, x = bench.CudaTimer(), torch.randn(2**27, device="cuda")
    small, large = (min(clock(part.neg_) for _ in range(5)) for part in (x[: 2**24], x))
    assert 4 < large / small < 16
