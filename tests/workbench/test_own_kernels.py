"""A kernel written as in Triton's own tutorials, autotuned and launched directly, is checked and compiled."""

from functools import partial

import pytest
import torch
from tiny import DEVICE

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from litmodel.kernels.compile_only import TARGETS
from litmodel.kernels.launch import Hardware, launch
from litmodel.workbench import cases
from litmodel.workbench.case import Case, Cases, Problem, Work
from litmodel.workbench.check import check
from litmodel.workbench.resources import compile_case


@triton.jit
def double_kernel(x, y, n, BLOCK: tl.constexpr = 16, FACTOR: tl.constexpr = 2):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, FACTOR * tl.load(x + i, mask=i < n), mask=i < n)


def tuned(kernel, *configs):
    return triton.autotune([triton.Config(config) for config in configs], key=["n"])(kernel)


def directly(kernel, grid, *args):
    kernel[grid](*args)


def doubling(draw, kernel, start=directly):
    def double(x):
        y = x.new_empty(x.shape)
        start(kernel, lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),), x, y, len(x))
        return y

    return Problem([draw.normal(100)], double, partial(torch.mul, other=2), {"fwd": Work()})


GUESSED = triton.heuristics({"FACTOR": lambda args: args["n"] // 50})(double_kernel)
KERNELS = {
    "plain": (double_kernel, [(7,)]),
    "heuristics": (GUESSED, [(7,)]),
    "autotune": (tuned(double_kernel, {"BLOCK": 32}, {"BLOCK": 64}), [(4,), (2,)]),
    "both": (tuned(GUESSED, {"BLOCK": 32}, {"BLOCK": 64}), [(4,), (2,)]),
}


@pytest.mark.parametrize("start", [directly, launch])
@pytest.mark.parametrize(("kernel", "grids"), KERNELS.values(), ids=KERNELS)
def test_it_is_checked_and_every_config_is_compiled(kernel, grids, start):
    case, before = Case("", doubling, kernel=kernel, start=start), (triton.JITFunction.run, type(kernel).run)
    verdict = check(case, torch.float32, DEVICE)["fwd"]
    assert verdict.error == 0, verdict
    assert [x.grid for x in compile_case(case, "sm_90")] == grids
    assert (triton.JITFunction.run, type(kernel).run) == before


def test_one_wrong_config_fails_the_check():
    kernel = tuned(double_kernel, {"BLOCK": 16}, {"BLOCK": 32, "FACTOR": 3}, {"BLOCK": 64})
    verdict = check(Case("", doubling, kernel=kernel), torch.float32, DEVICE)["fwd"]
    assert not verdict.passed and verdict.raised is None


def test_launch_interprets_an_autotuned_kernel_outside_the_workbench_too():
    problem = Case("", doubling, kernel=KERNELS["both"][0], start=launch).build("cpu")
    assert torch.equal(problem.kernel(*problem.inputs), problem.reference(*problem.inputs))


@triton.jit
def square_kernel(x, y, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tile = tl.load(x + i)
    tl.store(y + i, tl.dot(tile, tile))


def test_a_config_that_does_not_fit_is_passed_over_unless_none_does(monkeypatch):
    case = Case("", doubling, kernel=tuned(square_kernel, {"BLOCK": 64}, {"BLOCK": 16}))
    monkeypatch.setitem(TARGETS, "sm_80", Hardware(4096, 1))
    assert [x.config.kwargs for x in compile_case(case, "sm_80")] == [{"BLOCK": 16}]
    monkeypatch.setitem(TARGETS, "sm_80", Hardware(16, 1))
    with pytest.raises(OutOfResources):
        compile_case(case, "sm_80")


def test_the_table_names_each_config(cli, monkeypatch):
    case = Case("100 numbers", doubling, kernel=KERNELS["autotune"][0])
    monkeypatch.setattr(cases, "load", lambda name: {"double": Cases([case], [case])})
    status, out, _ = cli("kernels", "compile", "double")
    assert status == 0 and "BLOCK=32" in out and "BLOCK=64" in out and "4 warps 3 stages" in out
