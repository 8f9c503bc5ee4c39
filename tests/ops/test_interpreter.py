"""The interpreter needs no environment variable, is right in bf16, and is strict about memory."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from litmodel.workbench.compile_only import compile_for


@triton.jit
def double(x):
    return x + x


@triton.jit
def twice_the_sum(x, out, n):
    total = tl.zeros((4,), tl.float32)
    for start in range(0, n, 4):
        i = start + tl.arange(0, 4)
        total += double(tl.load(x + i, mask=i < n, other=0.0))
    tl.store(out, total.sum())


@triton.jit
def copy(x, out, n_read, n_written):
    i = tl.arange(0, 8)
    tl.store(out + i, tl.load(x + i, mask=i < n_read), mask=i < n_written)


@triton.jit
def bf16_operations(x, y, wide, product, less, dot, rounded):
    i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    a, b = tl.load(x + i), tl.load(y + i)
    tl.store(product + i, a * b)
    tl.store(less + i, a < b)
    tl.store(dot + i, tl.dot(a, b))
    tl.store(rounded + i, tl.load(wide + i).to(tl.bfloat16))


def check_twice_the_sum():
    out = torch.empty(1)
    twice_the_sum[(1,)](torch.arange(10.0), out, 10)
    assert out.item() == 90


def test_one_process_interprets_and_compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))  # a cached binary would hide a patch left behind
    check_twice_the_sum()
    with compile_for("sm_80") as launches:
        twice_the_sum[(1,)](torch.empty(10, device="meta"), torch.empty(1, device="meta"), 10)
    assert "ld.global" in launches[0].ptx
    check_twice_the_sum()


def test_works_with_tritons_own_switch_set():
    code = f"import runpy; runpy.run_path({__file__!r})['check_twice_the_sum']()"
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}).returncode == 0


def test_bf16_equals_pytorch():
    x, y, wide = torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0))
    x, y = x.bfloat16(), y.bfloat16()
    wide[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # ties: one rounds down to even, the other up
    product, rounded, less, dot = torch.empty_like(x), torch.empty_like(x), torch.empty(16, 16), torch.empty(16, 16)
    bf16_operations[(1,)](x, y, wide, product, less, dot, rounded)
    assert torch.equal(product, x * y)
    assert torch.equal(less.bool(), x < y)
    assert torch.equal(rounded, wide.bfloat16())
    torch.testing.assert_close(dot, x.float() @ y.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_masked_load_without_other_gives_nan(dtype):
    out = torch.zeros(8, dtype=dtype)
    copy[(1,)](torch.ones(8, dtype=dtype), out, 5, 8)
    assert out[:5].eq(1).all() and out[5:].isnan().all()


@pytest.mark.parametrize(("n_read", "n_written", "access"), [(6, 5, "load"), (5, 6, "store")])
def test_an_access_out_of_bounds_raises_and_leaves_triton_as_it_was(n_read, n_written, access):
    x, out, load = torch.ones(8), torch.zeros(8), tl.load
    with pytest.raises(InterpreterError, match=f"a {access} reaches outside"):
        copy[(1,)](x[:5], out[:5], n_read, n_written)
    assert not out.any()
    assert tl.load is load


def test_a_static_assert_still_stops_the_compiler_after_an_interpreted_launch(tmp_path):
    code = """
import torch
from litmodel.kernels.activation.triton import gated_activation_kernel, with_triton
from litmodel.workbench.compile_only import compile_for
with_triton(torch.ones(1, 2), "relu")
with compile_for("sm_90"):
    x = torch.ones(1, 2, device="meta")
    gated_activation_kernel[(1, 1)](x, 2, None, x, 1, "swish", 1, 1, 1)
"""
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "CompileTimeAssertionFailure" in result.stderr
