"""`litmodel kernels` on a user's one file, with a kernel that is written and launched as in Triton's own tutorials."""

import json

import pytest
import torch
from answered import answered_by
from tiny import DEVICE

pytest.importorskip("triton")

from litmodel.files import import_file
from litmodel.ops.launch import Hardware
from litmodel.workbench.compile_only import TARGETS

REFERENCE = """
    import torch
    import triton
    import triton.language as tl

    from litmodel import op

    @op
    def double(x):
        return 2 * x
"""
KERNEL = """
    @triton.jit
    def double_kernel(x, y, n, BLOCK: tl.constexpr = 16, FACTOR: tl.constexpr = 2):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + i, FACTOR * tl.load(x + i, mask=i < n), mask=i < n)

    @double.kernel("triton")
    def with_triton(x):
        y = torch.empty_like(x)
        double_kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x, y, x.numel())
        return y
"""
NATIVE = """
    @double.kernel("native")
    def by_adding(x):
        return x + x
"""
CASES = """
    @double.cases
    def cases(draw):
        yield draw.normal(4, 25)
        yield (draw.normal(100),)
"""
HEURISTICS = """double_kernel = triton.heuristics({"FACTOR": lambda args: args["n"] // 50})(double_kernel)"""


def tuned(*configs):
    return f"double_kernel = triton.autotune([triton.Config(each) for each in {configs}], key=['n'])(double_kernel)"


TUNED = tuned({"BLOCK": 32}, {"BLOCK": 64})
WRAPPERS = {"plain": [], "heuristics": [HEURISTICS], "autotune": [TUNED], "both": [HEURISTICS, TUNED]}


@pytest.mark.parametrize("wrappers", WRAPPERS.values(), ids=WRAPPERS)
def test_it_is_checked_and_every_config_is_compiled(cli, mine, tmp_path, wrappers):
    file = mine(REFERENCE, KERNEL, *wrappers, CASES)
    status, out, err = cli("kernels", "check", file)
    assert status == 0, err
    assert "1: 4 x 25" in out and "2: 100" in out and out.count(" 0 < ") == 6 and "All checks passed" in out
    assert "Triton double" in out and "norm" not in out

    status, out, err = cli("kernels", "compile", file, "--ptx_dir", tmp_path / "ptx")
    assert status == 0, err
    written = list(tmp_path.glob("ptx/double/2_100-*-double.ptx"))
    assert len(written) == 1 + (TUNED in wrappers) and all(".target sm_90" in each.read_text() for each in written)
    assert all((text in out) == (TUNED in wrappers) for text in ("BLOCK=32", "BLOCK=64", "4 warps 3 stages"))


def test_an_autotuned_kernel_runs_outside_the_workbench_too(mine):
    double, x = import_file(mine(REFERENCE, KERNEL, HEURISTICS, TUNED)).double, torch.randn(100, device=DEVICE)
    with answered_by("triton", double):
        assert torch.equal(double(x), 2 * x)


def test_one_wrong_config_fails_the_check(cli, mine):
    file = mine(REFERENCE, KERNEL, tuned({"BLOCK": 16}, {"BLOCK": 32, "FACTOR": 3}, {"BLOCK": 64}), CASES)
    status, out, err = cli("kernels", "check", file)
    assert status == 1 and out.count(" > ") == 6 and "Some checks failed" in out
    assert "6 failed" in err and "Triton double: 2: 100, bf16 fwd: over the limit" in err


def test_a_case_that_raises_is_a_failed_row_and_spares_the_others(cli, mine):
    picky = KERNEL.replace("x.numel())", "x.numel(), BLOCK=16 if x.ndim == 1 else 17)")
    file = mine(REFERENCE, picky, CASES)
    status, out, err = cli("kernels", "check", file)
    assert status == 1 and out.count("FAILED") == out.count(" < ") == 3
    assert "3 failed" in err and "1: 4 x 25, fp16 fwd" in err and "power of 2" in err

    status, out, err = cli("kernels", "compile", file)
    assert status == 1 and out.count("FAILED") == 1 and "2: 100" in out
    assert "1 failed" in err and "double: 1: 4 x 25" in err and "power of 2" in err


def test_a_config_that_does_not_fit_is_passed_over_unless_none_does(cli, mine, monkeypatch):
    square = """
        @triton.jit
        def double_kernel(x, y, n, BLOCK: tl.constexpr):
            i = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
            tile = tl.load(x + i)
            tl.store(y + i, tl.dot(tile, tile))
    """
    file = mine(REFERENCE, KERNEL, square, tuned({"BLOCK": 64}, {"BLOCK": 16}), CASES)
    monkeypatch.setitem(TARGETS, "sm_80", Hardware(4096, 1))
    status, out, _ = cli("kernels", "compile", file, "--target", "sm_80")
    assert status == 0 and "BLOCK=16" in out and "BLOCK=64" not in out
    monkeypatch.setitem(TARGETS, "sm_80", Hardware(16, 1))
    status, _, err = cli("kernels", "compile", file, "--target", "sm_80")
    assert status == 1 and "OutOfResources" in err


def test_a_native_kernel_is_checked_and_timed_against_its_reference(cli, mine, tmp_path, quick_bench, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    file = mine(REFERENCE, KERNEL, NATIVE, CASES)
    status, out, _ = cli("kernels", "check", file)
    assert status == 0 and "CPU double" in out and "Triton double" in out

    status, out, _ = cli("kernels", "bench", file, "--out_dir", tmp_path)
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert status == 0 and out.startswith("CPU with") and out.count("x reference") == 2
    assert [(each["case"], each["which"]) for each in results] == [("1: 4 x 25", "fwd"), ("2: 100", "fwd")]
    for each in results:
        assert each["rate"] * 1e9 * each["ours"]["seconds"] == pytest.approx(2 * 100 * 4)  # read once, written once


@pytest.mark.parametrize(
    ("action", "kernel", "hint"),
    [("bench", KERNEL, "needs a CUDA GPU"), ("compile", NATIVE, "There is no Triton kernel")],
    ids=["bench", "compile"],
)
def test_a_kernel_of_the_wrong_kind_for_the_command(cli, mine, monkeypatch, action, kernel, hint):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = cli("kernels", action, mine(REFERENCE, kernel, CASES))
    assert (status, out) == (1, "") and hint in err and len(err.splitlines()) == 1


MISTAKES = {
    "no cases": ([REFERENCE, KERNEL], "double has no cases. Under @double.cases"),
    "no kernel": ([REFERENCE, CASES], "mine.py has no kernel"),
    "no operation": (["x = 1"], "mine.py has no kernel. Mark a function with @op"),
    "a syntax error": (["x = 1", "def double(x:"], "mine.py, line 2"),
    "no file": (None, "There is no file"),
}


@pytest.mark.parametrize("action", ["check", "compile", "bench"])
@pytest.mark.parametrize(("pieces", "hint"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_in_the_file_is_named_in_one_line(cli, mine, tmp_path, action, pieces, hint):
    status, out, err = cli("kernels", action, mine(*pieces) if pieces else tmp_path / "absent.py")
    assert (status, out) == (1, "") and hint in err and len(err.splitlines()) == 1


@pytest.mark.parametrize("action", ["check", "compile", "bench"])
@pytest.mark.parametrize(
    ("body", "hint"),
    [("yield draw.normal(size)", "NameError: name 'size'"), ("yield from ()", "none of its cases")],
    ids=["they raise", "there are none"],
)
def test_cases_that_cannot_be_made_are_no_pass(cli, mine, tmp_path, quick_bench, action, body, hint):
    file = mine(REFERENCE, KERNEL, NATIVE, f"@double.cases\ndef cases(draw):\n    {body}")
    status, out, err = cli("kernels", action, file, "--out_dir", tmp_path)
    assert status == 1 and hint in err and "All checks passed" not in out


@pytest.mark.parametrize("action", ["check", "compile", "bench"])
def test_a_kernel_that_forgets_to_return_is_no_pass(cli, mine, tmp_path, quick_bench, action):
    file = mine(REFERENCE, KERNEL.replace("return y", ""), NATIVE.replace("return ", ""), CASES)
    status, _, err = cli("kernels", action, file, "--out_dir", tmp_path)
    assert status == 1 and "ran none of its cases" in err
