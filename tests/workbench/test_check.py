"""Every kernel equals PyTorch on its cases, and a broken one is caught."""

from dataclasses import replace

import pytest
import torch
from tiny import DEVICE

pytest.importorskip("triton")

import triton
import triton.language as tl

from litmodel.kernels import activation
from litmodel.kernels.backends import OPERATIONS, TITLES
from litmodel.kernels.launch import launch
from litmodel.workbench import cases
from litmodel.workbench.case import Case, Problem, Work
from litmodel.workbench.check import DTYPES, check

EDGE_CASES = {
    f"{backend} {name}: {case.label}": case
    for backend in TITLES
    for name, each in cases.on_backend(cases.load(), backend).items()
    for case in each.edge
}


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("label", EDGE_CASES)
def test_equals_pytorch(label, dtype):
    backend = label.split()[0]
    verdicts = check(EDGE_CASES[label], dtype, "cpu" if backend == "native" else DEVICE, backend)
    assert all(verdict.passed for verdict in verdicts.values()), verdicts
    may_decline = backend == "fallback" or (backend == "native" and dtype != torch.float32)
    assert verdicts or may_decline or label == "native matmul: fp32 515 x 13 x 20"  # that one is `F.linear`


@pytest.mark.parametrize("name", ["fallback prefill", "fallback decode", "fallback matmul"])
def test_an_operation_that_may_decline_takes_some_cases(name):
    own = [case for label, case in EDGE_CASES.items() if label.startswith(name)]
    assert sum(bool(check(case, torch.float32, "cpu", name.split()[0])) for case in own) >= 2


def test_every_kernel_has_cases_with_labels_of_their_own():
    assert set(cases.load()) == set(OPERATIONS) - {"add_norm"}  # its cases are among those of the norm
    for each in cases.load().values():
        assert each.edge and (each.real or each.laptop)
        assert all(len(group) == len({case.label for case in group}) for group in each)


@triton.jit
def _wrong_slope(x, NAME: tl.constexpr):
    p = tl.sigmoid(x)
    return p, p * (1 - p) * 1.1


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU would reuse what it compiled before the swap")
def test_a_wrong_gradient_fails_the_command_and_the_forward_pass_still_passes(cli, monkeypatch):
    monkeypatch.setattr(activation, "_switch", _wrong_slope)
    status, out, err = cli("kernels", "check", "activation", "--kernels", "triton")
    forward, backward = out.splitlines()[2:4]
    assert status == 1 and forward.count(" < ") == backward.count(" > ") == 3
    assert "silu, 19 x 52, bf16 bwd: over the limit" in err and "silu, 19 x 52, bf16 fwd" not in err


def test_a_kernel_that_raises_is_a_failed_row(cli, monkeypatch):
    run = activation._run
    monkeypatch.setattr(activation, "_run", lambda x, dy, name: run(x, dy, name) if name != "gelu" else 1 / 0)
    status, out, err = cli("kernels", "check", "activation", "--kernels", "triton")
    assert status == 1 and out.count("FAILED") == 3 and "no tokens" in out
    assert "3 failed" in err and "gelu, 19 x 52, fp16 fwd: ZeroDivisionError" in err


@pytest.mark.parametrize("columns", [80, 120])
def test_the_command_passes_with_one_line_a_row(cli, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    status, out, _ = cli("kernels", "check", "rope", "--kernels", "triton")
    rows = out.splitlines()[2:-2]
    assert status == 0 and len(rows) == 15 and all(row.count(" < ") == 3 and len(row) <= 80 for row in rows)


@triton.jit
def _copy_all_but_the_last(x, y):
    i = tl.arange(0, 8)
    tl.store(y + i, tl.load(x + i), mask=i < 7)


def leave_one_unwritten(x):
    x.clone()  # freed at once, so the allocator may hand out memory that holds the right answer
    y = x.new_empty(8)
    launch(_copy_all_but_the_last, (1,), x, y)
    return y


def copying(draw, triton):
    return Problem([draw.normal(8)], triton, torch.clone, {"fwd": Work()})


@pytest.mark.parametrize(
    ("triton", "error"),
    [
        (torch.clone, 0),
        (leave_one_unwritten, torch.inf),
        (lambda x: x * torch.nan, torch.inf),
        (lambda x: x[None], torch.inf),
        (lambda x: x.double(), torch.inf),
    ],
)
def test_what_closeness_alone_would_miss(triton, error):
    assert check(Case("", copying, triton=triton), torch.float32, DEVICE)["fwd"].error == error


def test_one_wrong_token_fails():
    def off_by_one(draw):
        problem = EDGE_CASES["triton sampler: 50 tokens"].build(draw.device, draw.dtype)
        return replace(problem, kernel=lambda x: problem.reference(x) + draw.ints([0, 1]))

    verdict = check(Case("", off_by_one), torch.bfloat16, DEVICE)["fwd"]
    assert (verdict.error, verdict.passed) == (1, False)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ([], "check, compile or bench"),
        (["check", "flash"], "decode, "),
        (["compile", "--target", "h100"], "sm_90"),
        (["compile", "--kernels", "native"], "must be triton"),
        (["check", "cross_entropy", "--kernels", "native"], "no CPU kernel for cross_entropy"),
        (["bench", "--renew"], "goes with check"),
    ],
)
def test_a_mistake_names_the_choices(cli, arguments, hint):
    status, out, err = cli("kernels", *arguments)
    assert (status, out) == (1, "") and hint in err and len(err.splitlines()) == 1
