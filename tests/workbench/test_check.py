"""The check can fail: each way in which a kernel may be wrong is caught."""

import math

import pytest
import torch
from tiny import DEVICE

pytest.importorskip("triton")

import triton
import triton.language as tl

from litmodel import op
from litmodel.ops import Case
from litmodel.workbench.check import DTYPES, check
from litmodel.workbench.suites import Suite

interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter sees every access")


def verdicts_on(kernel, reference=lambda x: 2 * x, dtype="fp32", make=lambda draw: draw.normal(8), sanitize=True):
    operation = op(reference)
    operation.kernel("triton")(kernel)
    suite = Suite(operation.kernels[0], lambda draw: [Case("the case", (make(draw),))])
    return check(suite, DTYPES[dtype], DEVICE, sanitize)["the case"]


def passes(verdicts):
    return {which: verdict.passed for which, verdict in verdicts.items()}


@triton.jit
def double_kernel(x, y, shift, n_written):
    i = tl.arange(0, 8)
    tl.store(y + i, 2 * tl.load(x + i) + 0 * tl.load(x + i + shift), mask=i < n_written)


def double(x, shift=0, n_written=8, empty=torch.empty_like):
    2 * x  # freed at once, so the allocator may hand out memory that holds the right answer
    y = empty(x)
    double_kernel[(1,)](x, y, shift, n_written)
    return y


def with_slope(slope):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x)

        @staticmethod
        def backward(ctx, dy):
            return None if slope is None else slope * dy

    return lambda x: Double.apply(x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_right_kernel_passes_and_one_that_is_a_little_off_fails(dtype):
    off = 1 + {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.08}[dtype]
    assert passes(verdicts_on(with_slope(2), dtype=dtype)) == {"fwd": True, "bwd": True}
    assert passes(verdicts_on(lambda x: off * double(x), dtype=dtype)) == {"fwd": False}
    assert passes(verdicts_on(with_slope(2 * off), dtype=dtype)) == {"fwd": True, "bwd": False}


def test_a_backward_pass_that_gives_no_gradient_fails():
    assert passes(verdicts_on(with_slope(None))) == {"fwd": True, "bwd": False}


def test_a_forward_only_kernel_gets_no_verdict_on_its_gradient():
    assert passes(verdicts_on(double)) == {"fwd": True}


EMPTIES = {
    "empty_like": lambda x: torch.empty_like(x),
    "new_empty": lambda x: x.new_empty(8),
    "empty": lambda x: torch.empty(8, device=x.device),
    "empty_strided": lambda x: torch.empty_strided((8,), (1,), device=x.device),
}


@pytest.mark.parametrize("empty", EMPTIES.values(), ids=EMPTIES)
def test_a_missed_write_fails(empty):
    assert verdicts_on(lambda x: double(x, empty=empty))["fwd"].error == 0
    assert verdicts_on(lambda x: double(x, n_written=7, empty=empty))["fwd"].error == math.inf


@interpreted
def test_a_read_past_the_end_fails():
    verdict = verdicts_on(lambda x: double(x, shift=1), sanitize=False)["fwd"]
    assert not verdict.passed and "a load reaches outside" in verdict.raised


def test_a_read_between_the_rows_of_a_slice_fails():
    def ignoring_strides(x):
        return double(x, empty=lambda x: x.new_empty(2, 4))

    assert verdicts_on(ignoring_strides, make=lambda draw: draw.normal(2, 4))["fwd"].passed
    assert verdicts_on(ignoring_strides, make=lambda draw: draw.sliced().normal(2, 4))["fwd"].error == math.inf


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (torch.Tensor.double, "it gave torch.float64 (8,), not torch.float32 (8,)"),
        (lambda y: y[None], "it gave torch.float32 (1, 8), not torch.float32 (8,)"),
        (lambda y: (y, y.clone()), "it gave tuple[0] torch.float32 (8,), tuple[1] torch.float32 (8,), not"),
        (lambda y: 1 / 0, "ZeroDivisionError"),
    ],
    ids=["dtype", "shape", "number", "an exception"],
)
def test_a_result_of_the_wrong_kind_fails_with_its_cause(spoil, cause):
    verdict = verdicts_on(lambda x: spoil(double(x)))["fwd"]
    assert not verdict.passed and cause in verdict.raised


def test_a_kernel_that_spoils_its_input_fails():
    def spoiling(x):
        y = double(x)
        x.data.zero_()
        return y

    assert not verdicts_on(spoiling)["fwd"].passed


def with_first(y, value):
    return torch.cat([y.new_full((1,), value), y[1:]])


@pytest.mark.parametrize("value", [-math.inf, math.nan, -1e30])
def test_one_value_that_is_not_ordinary_hides_no_error_in_the_others(value):
    def verdict_on(kernel):
        return verdicts_on(kernel, reference=lambda x: with_first(2 * x, value))["fwd"]

    assert verdict_on(lambda x: with_first(double(x), value)).passed
    assert not verdict_on(lambda x: with_first(100 * double(x), value)).passed
    assert not verdict_on(double).passed


def test_a_nan_that_the_reference_lacks_fails():
    assert verdicts_on(lambda x: with_first(double(x), math.nan))["fwd"].error == math.inf


def test_one_wrong_token_fails():
    verdict = verdicts_on(lambda x: with_first(x.argsort(), 99), reference=lambda x: x.argsort(), dtype="bf16")["fwd"]
    assert (verdict.error, verdict.passed) == (1, False)


@pytest.mark.parametrize("columns", [80, 120])
def test_the_command_passes_with_one_line_a_row(cli, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    status, out, _ = cli("kernels", "check", "activation", "--kernels", "triton")
    rows = out.splitlines()[2:-2]
    assert status == 0 and len(rows) == 12 and all(row.count(" < ") == 3 and len(row) <= 80 for row in rows)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ([], "check, compile or bench"),
        (["check", "flash"], "decode, "),
        (["compile", "--target", "h100"], "sm_80, sm_86, sm_89, sm_90"),
        (["compile", "--kernels", "native"], "must be triton"),
        (["check", "fused_sampler", "--kernels", "native"], "no CPU kernel for fused_sampler"),
        (["bench", "--renew"], "goes with check"),
    ],
)
def test_a_mistake_names_the_choices(cli, arguments, hint):
    status, out, err = cli("kernels", *arguments)
    assert (status, out) == (1, "") and hint in err and len(err.splitlines()) == 1
