"""Building the CPU kernels: for other processors, under a sanitiser, in a race, with no OpenMP and with no compiler.

Their values are checked with the others', in tests/workbench.
"""

import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from answered import answered_by

from litmodel import KVCache, use_kernels
from litmodel.kernels import build
from litmodel.kernels.attention import native as native_attention
from litmodel.kernels.matmul import native as native_matmul
from litmodel.kernels.ragged import batch_of
from litmodel.kernels.rope import native as native_rope
from litmodel.model import gated_activation, linear, rms_norm
from litmodel.ops import backends
from litmodel.quantize import Int4, input_gradient
from litmodel.spans import Received

CHECK = """
import torch
from litmodel.kernels import build
from litmodel.workbench import commands, suites
build.usable_threads = torch.get_num_threads  # however few cores are free
commands.check_kernels([each for each in suites.find()[0] if each.kernel.backend == "native"], [], renewing=False)
"""
SAME_BITS = f"""
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
import same_bits
same_bits.assert_any_batch_gives_the_same_bits()
print("The same bits")
"""
OVERRUN = """
import torch
from litmodel.kernels.build import call
source = '''#include "simd.h"
void total(const float *x, float *y, i64 n, i64 threads) {
  for (i64 c = 0; c < n; c += LANES) *y += sum_lanes(load(x + c, n - c));
}'''
for n in (SIZE, SIZE + 1):
    call("total", torch.ones(SIZE), y := torch.zeros(1), n, source=source)
    print("The total is", y.item(), flush=True)
"""
WITH_ASAN = Path(__file__).parents[2] / "scripts" / "with_asan"
NO_OPENMP = shlex.join(["sh", str(Path(__file__).with_name("no_openmp") / "cc")])
x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="its flags are for x86")
linux = pytest.mark.skipif(sys.platform != "linux", reason="it builds with gcc")
avx2_is_another = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "AVX2", reason="it is this processor")


def run(script, *before, **variables):
    """What it prints, whether it ends well or not."""
    command = [*before, sys.executable, "-c", script]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip(done.stderr.strip())
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("processor", "compiler"),
    [
        pytest.param("-march=native", "gcc", id="this processor"),
        pytest.param("-march=haswell", "gcc", id="AVX2 alone", marks=[x86, avx2_is_another]),
        pytest.param("-march=x86-64", NO_OPENMP, id="plain vectors as for NEON, and no OpenMP", marks=x86),
    ],
)
def test_every_case_passes_under_address_sanitizer(processor, compiler):
    """The cases have odd sizes and strides. With three threads, the shares are uneven too."""
    threads = {"OMP_NUM_THREADS": "3", "MKL_DYNAMIC": "false", "OMP_WAIT_POLICY": "passive"}
    printed = run(CHECK, WITH_ASAN, LITMODEL_CFLAGS=processor, CC=compiler, **threads)
    assert "All checks passed" in printed, printed[-5000:]


@pytest.mark.parametrize("size", [37, 47], ids=["in a part of a vector", "in a whole vector"])
def test_address_sanitizer_names_a_read_of_one_element_too_many(size):
    """The C is built as that of a mod is, and the memory is an ordinary tensor's."""
    right, _, report = run(OVERRUN.replace("SIZE", str(size)), WITH_ASAN).partition("ERROR: AddressSanitizer")
    assert right.count("The total is") == 1 and f"The total is {size}.0" in right, right
    assert "READ of size" in report and re.search(r"in total \S*<stdin>:3", report), report


def test_a_compiler_without_address_sanitizer_is_named():
    done = subprocess.run([WITH_ASAN, "true"], env=os.environ | {"CC": "false"}, capture_output=True, text=True)
    assert done.returncode == 77 and "false has no AddressSanitizer" in done.stderr


@x86
@avx2_is_another
def test_every_case_passes_when_optimised_for_avx2_alone():
    printed = run(CHECK + SAME_BITS, LITMODEL_CFLAGS="-march=haswell")
    assert "All checks passed" in printed and "The same bits" in printed, printed[-3000:]


@pytest.fixture
def small_source(tmp_path, monkeypatch):
    """A build of one small file, into an empty cache. Returns the cache's folder."""
    (tmp_path / "answer.c").write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/litmodel/kernels"


@pytest.mark.parametrize("system", [[], ["-D__APPLE__", "-Xpreprocessor", "-fopenmp"]], ids=["Linux", "a Mac"])
def test_the_c_needs_no_header_or_function_of_openmp(system):
    sources = sorted(build.SOURCES.rglob("*.c"))
    command = [*shlex.split(NO_OPENMP), *system, "-fsyntax-only", "-Werror=implicit-function-declaration", *sources]
    done = subprocess.run(command, capture_output=True, text=True)
    assert sources and done.returncode == 0, done.stderr


@linux
@pytest.mark.parametrize("trouble", ["the flag is refused", "the runtime lacks a function"])
def test_without_openmp_there_is_one_thread_until_it_is_installed(trouble, small_source, tmp_path, monkeypatch):
    (tmp_path / "answer.c").write_text(
        "int answer(void) { int n = 0;\n#pragma omp parallel num_threads(3) reduction(+ : n)\nn++;\nreturn n; }"
    )
    (tmp_path / "lacking").write_text('__asm__(".data\\n.quad no_such_function");')
    broken = {
        "the flag is refused": f'exec {NO_OPENMP} "$@"',
        "the runtime lacks a function": f'case "$*" in *-fopenmp*) set -- "$@" -include {tmp_path}/lacking;; esac',
    }[trouble]
    compiler = tmp_path / "cc"
    compiler.write_text(f'{broken}\nexec gcc "$@"')
    monkeypatch.setenv("CC", f"sh {compiler}")
    for _ in ("built", "found in the cache"):
        monkeypatch.setattr(backends, "noted", set())
        with pytest.warns(UserWarning, match="only one thread"):
            assert build.library.__wrapped__().answer() == 1
    compiler.write_text('exec gcc "$@"')
    assert build.library.__wrapped__().answer() == 3


def test_processes_that_start_at_once_each_get_a_whole_library(small_source):
    code = "import sys, pathlib; from litmodel.kernels import build; build.SOURCES = pathlib.Path(sys.argv[1]); "
    code += "print(flush=True); input(); sys.exit(build.library().answer())"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", code, build.SOURCES], **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:  # both have imported torch, and now start together
        os.write(process.stdin.fileno(), b"\n")
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [42] * 2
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


def test_the_backward_pass_adds_up_its_slabs(monkeypatch):
    monkeypatch.setattr(native_matmul, "_SLAB", 1024 * 40)
    dy, weight = torch.randn(5, 2100), Int4(torch.randn(2100, 40) / 45)
    with answered_by("native", input_gradient):
        torch.testing.assert_close(input_gradient(dy, weight), dy @ weight.dequantize())


@x86
def test_an_optimised_build_with_plain_vectors_reads_the_last_weights_of_a_row():
    """The sanitiser's builds are at -O1, where the compiler assumes nothing about which pointers alias."""
    script = """if True:
        import torch
        from litmodel.kernels.matmul.native import with_c
        for dtype in (torch.bfloat16, torch.float16):
            print(with_c(torch.ones(1, 7), torch.ones(1, 7, dtype=dtype)).item())
    """
    printed = run(script, LITMODEL_CFLAGS="-march=x86-64")
    assert printed.startswith("7.0\n7.0\n"), printed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_weight_is_widened_exactly(dtype):
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    with answered_by("native", linear):
        y = linear(torch.ones(1, 1), weight)
    torch.testing.assert_close(y, weight.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "relu"])
def test_an_activation_far_out_in_its_tails(name):
    gate = torch.tensor([[-1e30, -1e4, -100, -88, -20, 0, 20, 88, 100, 1e4, 1e30, torch.nan]])
    gate_up = torch.cat([gate, torch.ones_like(gate)], dim=1)
    with answered_by("native", gated_activation):
        y = gated_activation(gate_up, name)
    torch.testing.assert_close(y, gated_activation.reference(gate_up.double(), name).float(), equal_nan=True)


def rotate_into(cache, slots, x):
    batch = batch_of("cpu", [len(x)], kv_cache=KVCache([cache[0]], [cache[1]]), cache_slots=slots)
    return native_rope.with_c(x, x, x, None, False, 0, batch)


def decode(q, k, v, length=1, **others):
    batch = batch_of("cpu", [1] * len(q), [length] * len(q), kv_cache=KVCache([k], [v]), **others)
    return native_attention.decode_attention(q, k, v, batch, native_attention.Rule(scale=1.0))


def test_tensors_that_do_not_fit_never_reach_the_c():
    x, cache, ints = torch.ones(2, 4, 8), torch.ones(2, 4, 5, 8), torch.zeros(2, dtype=torch.long)
    assert native_matmul.with_c(torch.ones(2, 8), torch.ones(3, 9)) is None
    assert native_matmul.with_c(torch.ones(2, 8), torch.ones(8, 3).T) is None
    assert native_matmul.with_c(torch.ones(2, 8), torch.ones(3, 8), torch.ones(2)) is None
    assert rotate_into((cache.half(), cache), (ints, ints), x) is None
    assert rotate_into((cache.char(), cache.char()), (ints, ints), x) is None  # there is no room for a scale
    assert rotate_into((cache, cache), (ints, ints[:1]), x) is None
    assert decode(x, cache[:, :, :3], cache[:, :, :3]) is None
    assert decode(x, cache, torch.ones(4, 4, 5, 8)[::2]) is None
    assert decode(x, cache, cache, received=Received(torch.zeros(2, 4, 3, 1), 0)) is None
    with use_kernels("native"):
        rms_norm(x, torch.ones(8), 1e-5, False)  # after this, a call that is like it is not checked
        with pytest.raises(RuntimeError, match="shape"):
            rms_norm(x, torch.ones(7), 1e-5, False)


def test_a_slot_or_a_page_outside_the_cache_touches_nothing_else():
    x, memory = torch.ones(4, 2, 8), torch.zeros(2, 4, 2, 5, 8)
    assert rotate_into(memory[:, 1:3], tuple(torch.tensor([[-1, 2, 0, 1], [0, 0, 5, -1]])), x) is not None
    assert not memory.any()

    memory[:, [0, 3]] = torch.nan
    table, totals = torch.tensor([[-1], [2], [2**40], [0]]), torch.zeros(4, 2, 5, 1)
    assert not decode(x, *memory[:, 1:3], length=100, page_table=table, received=Received(totals[1:3], 0)).any()
    assert totals[1:3].all() and not totals[[0, 3]].any()
