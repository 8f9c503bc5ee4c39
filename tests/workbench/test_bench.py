"""All of a benchmark but the CUDA timer, on a CPU with a made-up clock."""

import json
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from litmodel import op, use_kernels
from litmodel.kernels.sampler.cases import _choose
from litmodel.ops import Case, Draw, Work
from litmodel.sampling import choose
from litmodel.workbench import bench, suites
from litmodel.workbench.suites import find

TIMED = [suite for suite in find()[0] if suite.kernel.backend != "fallback" and suite.name != "low_rank"]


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
        self.now = microseconds * 1e-6 * (100 if len(self.calls) == 12 else 1)  # one outlier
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


def made_up(clock, label, launcher=None, work=None):
    baselines = {
        "slow": partial(clock.spend, 90),
        "absent": partial(fail, RuntimeError("No available kernel")),
        "fast": partial(clock.spend, 30),
    }
    return Case(label, (torch.ones(3),), work or {"fwd": Work(bytes=5000)}, baselines=baselines, launcher=launcher)


@pytest.fixture
def run(cli, mine, clock, tmp_path, monkeypatch):
    """The command, on a file whose kernel takes 10 microseconds on these cases."""
    file = mine("""
        import sys
        from litmodel import op

        @op
        def double(x):
            return 2 * x

        given = sys.modules["given"]
        double.kernel("triton")(lambda x: given.clock.spend(10, x))

        @double.cases
        def cases(draw):
            yield from given.cases
    """)

    def run(*cases):
        monkeypatch.setitem(sys.modules, "given", SimpleNamespace(clock=clock, cases=cases))
        printed = cli("kernels", "bench", file, "--out_dir", tmp_path)
        return *printed, json.loads((tmp_path / "bench.json").read_text())

    return run


def test_the_figures_the_table_and_the_plot(run, tmp_path, clock):
    pytest.importorskip("matplotlib")
    real = made_up(clock, "by bytes"), made_up(clock, "by flops", work={"fwd": Work(flops=10_000)})
    status, out, err, saved = run(*real)
    by_bytes, by_flops = saved["results"]
    assert status == 0 and saved["ceilings"] == pytest.approx({"GB/s": 2, "TFLOP/s": 0.002})
    assert by_bytes["ours"] == pytest.approx({"seconds": 1e-5, "spread": 0})
    assert [by_bytes[key] for key in ("rate", "share_of_ceiling", "speedup")] == pytest.approx([0.5, 0.25, 3])
    assert (by_flops["unit"], by_flops["share_of_ceiling"]) == ("TFLOP/s", pytest.approx(0.5))
    assert clock.calls[:16] == [10] * 4 + [90] * 3 + [30] * 3 + [10, 90, 30] * 2, "warm up, and then take turns"
    assert "Made-up GPU" in out and out.count("3.00x fast") == 2
    assert "Skipped absent for double: by bytes" in err and "No available kernel" in err
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_failure_spares_the_other_cases_and_an_interruption_the_earlier_ones(run, monkeypatch, clock):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    broken, good = made_up(clock, "broken", partial(fail, ValueError("bad tile"))), made_up(clock, "good")
    status, out, err, saved = run(broken, good)
    assert status == 1 and "FAILED" in out and "bad tile" in err and saved["results"][1]["best_baseline"] == "fast"
    assert 'pip install "litmodel[plot]"' in err

    status, *_, saved = run(good, made_up(clock, "", partial(fail, KeyboardInterrupt)))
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

    step = suites.step(op(function), Case("", (torch.ones(3),)), function, which)
    calls.clear()
    step(), step()
    assert (calls.count("fwd"), calls.count("bwd")) == (forwards, backwards)


def tensors_among(case):
    return [each for each in case.arguments if isinstance(each, torch.Tensor)]


def small_cases(suite):
    """Those of the check that have baselines and are not empty."""
    cases = suite.cases(Draw(torch.device("cpu"), torch.float32, suite.kernel.backend))
    return [
        case
        for case in cases
        if case.baselines != {} and "LayerNorm" not in case.label and all(map(len, tensors_among(case)))
    ]


@pytest.mark.parametrize("suite", TIMED, ids=lambda suite: suite.title)
def test_each_kernel_can_be_timed_against_a_baseline(suite, quick_bench):
    case = min(small_cases(suite), key=lambda case: sum(x.numel() for x in tensors_among(case)))
    measurements = bench.bench(suite, case, Clock(), {"GB/s": 1, "TFLOP/s": 1})
    assert measurements
    for m in measurements:
        assert m.error is None and m.rate > 0 and m.speedup == 1 and set(m.skipped) <= {"SDPA cuDNN"}


@pytest.mark.parametrize("suite", [each for each in TIMED if each.kernel.backend == "native"], ids=lambda s: s.name)
def test_each_cpu_kernel_takes_a_case_of_a_real_size(suite):
    case = next(suite.cases(Draw(torch.device("cpu"), torch.float32, "native", "cpu")), None)
    assert suite.name == "quantized_gradient" or (suites.passes(suite.kernel, case) and case.baselines != {})


@pytest.mark.parametrize(
    ("name", "baseline"),
    [
        ("prefill", "SDPA flash"),
        ("decode", "SDPA flash"),
        ("matmul", "F.linear"),
        ("quantized_matmul", "F.linear"),
        ("quantized_gradient", "F.linear"),
        ("cross_entropy", "eager"),
    ],
)
def test_a_baseline_computes_the_same_thing(name, baseline):
    suite = next(suite for suite in TIMED if suite.name == name)
    case = small_cases(suite)[-1]
    with use_kernels("torch"):
        theirs, expected = case.baselines[baseline](*case.arguments), suite.kernel.op(*case.arguments)
    torch.testing.assert_close(theirs.reshape(expected.shape), expected)


@pytest.mark.parametrize("baseline", ["sort", "topk"])
def test_the_samplers_baselines_draw_from_the_same_tokens(baseline):
    case = _choose(Draw(torch.device("cpu"), torch.float32), "", 6, [{"top_k": 3, "top_p": 0.7}] * 200)
    arguments = torch.tensor([0.1, 0.3, 0.1, 0.15, 0.25, 0.1]).log().expand(200, 6), *case.arguments[1:]
    assert set(case.baselines[baseline](*arguments).tolist()) == set(choose.reference(*arguments).tolist()) == {1, 4}


def test_with_no_gpu_the_cpu_kernels_are_timed(cli, monkeypatch, tmp_path, quick_bench):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, _ = cli("kernels", "bench", "activation", "--out_dir", tmp_path)
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert status == 0 and out.startswith("CPU with")
    assert [(each["kernel"], each["best_baseline"]) for each in results] == [("activation", "reference")] * 4


def test_the_interpreter_is_never_timed(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = cli("kernels", "bench", "--kernels", "triton", "--out_dir", tmp_path)
    assert (status, out) == (1, "") and "needs a CUDA GPU" in err and not any(tmp_path.iterdir())


@pytest.mark.gpu
def test_the_cuda_timer_sees_eight_times_the_work():
    clock, x = bench.CudaTimer(), torch.randn(2**27, device="cuda")
    small, large = (min(clock(part.neg_) for _ in range(5)) for part in (x[: 2**24], x))
    assert 4 < large / small < 16
