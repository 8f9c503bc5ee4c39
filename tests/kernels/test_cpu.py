"""Building the CPU kernels: for other processors, under a sanitiser, in a race, and with no compiler.

Their values are checked with the others', in tests/workbench.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from litmodel.kernels import backends
from litmodel.kernels.cpu import build, launchers
from litmodel.quantize import Int4

CHECK = [sys.executable, "-m", "litmodel", "kernels", "check", "--kernels", "native"]
x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="its flags are for x86")
linux = pytest.mark.skipif(sys.platform != "linux", reason="it preloads gcc's sanitiser")


def run(command, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@x86
@linux
@pytest.mark.parametrize(
    "processor",
    ["-march=native", "-march=haswell", "-march=x86-64"],
    ids=["this processor", "AVX2 alone", "plain vectors, as for NEON"],
)
def test_every_case_passes_under_address_sanitizer(processor):
    """The cases have odd sizes and strides. With three threads, the shares are uneven too."""
    sanitizer = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    cxx = subprocess.check_output(["gcc", "-print-file-name=libstdc++.so"], text=True).strip()  # it wraps `throw`
    flags = f"{processor} -O1 -fsanitize=address"
    variables = {"LD_PRELOAD": f"{sanitizer} {cxx}", "ASAN_OPTIONS": "detect_leaks=0", "CC": "gcc"}
    threads = {"OMP_NUM_THREADS": "3", "MKL_DYNAMIC": "false", "OMP_WAIT_POLICY": "passive"}
    status, printed = run(CHECK, LITMODEL_CFLAGS=flags, **variables, **threads)
    assert status == 0 and "All checks passed" in printed, printed[-3000:]
    if processor != "-march=native":
        return

    overrun = "import torch; from litmodel.kernels.cpu.build import call; x = torch.ones(1, 64); "
    overrun += "call('gated_activation', x, x, 0, 1, 48)"
    status, printed = run([sys.executable, "-c", overrun], LITMODEL_CFLAGS=flags, **variables)
    assert status != 0 and "heap-buffer-overflow" in printed  # so the sanitiser does see torch's memory


@x86
def test_every_case_passes_when_optimised_for_avx2_alone():
    status, printed = run(CHECK, LITMODEL_CFLAGS="-march=haswell")
    assert status == 0 and "All checks passed" in printed, printed[-3000:]


@pytest.fixture
def small_source(tmp_path, monkeypatch):
    """A build of one small file, into an empty cache. Returns the cache's folder."""
    (tmp_path / "answer.c").write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/litmodel/kernels"


def test_processes_that_start_at_once_each_get_a_whole_library(small_source):
    code = "import sys, pathlib; from litmodel.kernels.cpu import build; build.SOURCES = pathlib.Path(sys.argv[1]); "
    code += "print(flush=True); input(); sys.exit(build.library().answer())"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", code, build.SOURCES], **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:  # all have imported torch, and now start together
        os.write(process.stdin.fileno(), b"\n")
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [42] * 3
    assert len(list(small_source.iterdir())) == 1


@x86
def test_unlike_processors_and_edited_sources_share_no_file(small_source, monkeypatch, tmp_path):
    compiler = tmp_path / "cc"  # the same command on each machine, and `native` means something else there
    compiler.write_text('#!/bin/sh\nexec gcc "$@" -march=$PROCESSOR\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    for processor in ("x86-64", "haswell", "x86-64"):
        monkeypatch.setenv("PROCESSOR", processor)
        build.library.__wrapped__()
    assert len(list(small_source.iterdir())) == 2
    (tmp_path / "answer.c").write_text("int answer(void) { return 43; }")
    assert build.library.__wrapped__().answer() == 43


def test_a_damaged_file_is_built_again(small_source, tmp_path, monkeypatch):
    name = Path(build.library.__wrapped__()._name).name
    damaged = tmp_path / "other/litmodel/kernels" / name
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes((small_source / name).read_bytes()[:3000])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert build.library.__wrapped__().answer() == 42


@pytest.mark.parametrize("trouble", ["no compiler", "a compiler that fails", "a cache that cannot be written"])
def test_without_the_kernels_there_is_one_note_and_the_same_text(trouble, cli, llama, first_use, monkeypatch, tmp_path):
    command = "generate", llama, "--prompt", "Hello", "--max_new_tokens", 8, "--device", "cpu"
    expected = cli(*command)[1]
    (tmp_path / "file").touch()
    variable, value, cause = {
        "no compiler": ("PATH", tmp_path, "there is no C compiler"),
        "a compiler that fails": ("CC", "false", "false failed"),
        "a cache that cannot be written": ("XDG_CACHE_HOME", tmp_path / "file", "cannot write to"),
    }[trouble]
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, str(value))
    monkeypatch.setattr(build, "library", build.library.__wrapped__)
    backends.why_unavailable.cache_clear()
    try:
        status, out, err = cli(*command)
        assert (status, out) == (0, expected) and err.count("note:") == 1 and cause in err
        status, out, err = cli(*command, "--kernels", "native")
        assert (status, out) == (1, "") and cause in err and len(err.splitlines()) == 1
    finally:
        backends.why_unavailable.cache_clear()


def test_many_rows_go_through_the_blas_a_slab_at_a_time(monkeypatch):
    monkeypatch.setattr(launchers, "_SLAB", 7 * 40)
    x, weight, bias = torch.randn(600, 40), torch.randn(31, 40).bfloat16(), torch.randn(31)
    torch.testing.assert_close(launchers.linear(x, weight, bias), F.linear(x, weight.float(), bias))


def test_the_backward_pass_adds_up_its_slabs(monkeypatch):
    monkeypatch.setattr(launchers, "_SLAB", 7 * 40)
    dy, weight = torch.randn(5, 31), Int4(torch.randn(31, 40))
    dx = launchers.linear_any_format(dy, *weight.operands(), backward=True)
    torch.testing.assert_close(dx, dy @ weight.dequantize())


def test_every_fp16_and_bf16_weight_is_widened_exactly():
    for dtype in (torch.float16, torch.bfloat16):
        weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
        y = launchers.linear(torch.ones(1, 1), weight)
        torch.testing.assert_close(y, weight.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "relu"])
def test_an_activation_far_out_in_its_tails(name):
    from litmodel.model import ACTIVATIONS

    gate = torch.tensor([[-1e30, -1e4, -100, -88, -20, 0, 20, 88, 100, 1e4, 1e30, torch.nan]])
    y = launchers.gated_activation(torch.cat([gate, torch.ones_like(gate)], dim=1), name)
    torch.testing.assert_close(y, ACTIVATIONS[name](gate.double()).float(), equal_nan=True)


def test_tensors_that_do_not_fit_never_reach_the_c():
    x, cache, ints = torch.ones(2, 4, 8), torch.ones(2, 4, 5, 8), torch.zeros(2, dtype=torch.long)
    rule = {"scale": 1.0, "window": None, "softcap": None}
    assert launchers.linear(torch.ones(2, 8), torch.ones(3, 9)) is None
    assert launchers.linear(torch.ones(2, 8), torch.ones(8, 3).T) is None
    assert launchers.linear(torch.ones(2, 8), torch.ones(3, 8), torch.ones(2)) is None
    assert launchers.rms_norm(x, torch.ones(7), 1e-5, False) is None
    assert launchers.rotate_and_cache(x, x, x, None, False, (cache.half(), cache.half()), (ints, ints)) is None
    assert launchers.rotate_and_cache(x, x, x, None, False, (cache, cache), (ints, ints[:1])) is None
    assert launchers.decode_attention(x, cache[:, :, :3], cache[:, :, :3], ints, ints, ints, None, **rule) is None


def test_a_slot_or_a_page_outside_the_cache_touches_nothing_else():
    x, memory = torch.ones(4, 2, 8), torch.zeros(2, 4, 2, 5, 8)
    slots = tuple(torch.tensor([[-1, 2, 0, 1], [0, 0, 5, -1]]))
    launchers.rotate_and_cache(x, x, x, None, False, tuple(memory[:, 1:3]), slots)
    assert not memory.any()

    memory[:, [0, 3]] = torch.nan
    where = torch.arange(4), torch.full((4,), 99), torch.full((4,), 100), torch.tensor([[-1], [2], [2**40], [0]])
    assert not launchers.decode_attention(x, *memory[:, 1:3], *where, scale=1.0, window=None, softcap=None).any()
