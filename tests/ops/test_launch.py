"""What happens around a launch on a GPU. The GPU is a stand-in, and the compiler is real."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.compiler import CompiledKernel

from litmodel.ops import compiling, launch
from litmodel.ops.launch import Hardware, hardware
from litmodel.workbench.compile_only import _AbsentGPU, compile_for

NOTICE = "Compiling Triton kernels. Later runs will find them cached.\n"


def multiply_add(x, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    value = tl.load(x + i)
    tl.store(x + i, value * value + 1)


class OnGPU(torch.Tensor):
    device, is_cpu, is_cuda = torch.device("cuda:0"), False, True


@pytest.fixture
def first_run(monkeypatch, tmp_path):
    """Nothing has been compiled or announced yet."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiling, "_announced", set())
    monkeypatch.setattr(compiling, "_durations", [])


@pytest.fixture
def x(monkeypatch, first_run):
    """A tensor on a GPU that compiles kernels and does not run them."""
    monkeypatch.setattr(triton.runtime.driver, "_active", _AbsentGPU("sm_80"))
    monkeypatch.setattr(CompiledKernel, "_init_handles", lambda self: None)
    monkeypatch.setattr(CompiledKernel, "run", MagicMock())
    return torch.empty(64).as_subclass(OnGPU)


def test_compilations_are_announced_once_and_timed_and_a_warm_launch_is_not(x, capsys):
    kernel, seconds = triton.jit(multiply_add), []
    for size in (32, 32, 64):
        kernel[(1,)](x, size)
        seconds.append(compiling.seconds_compiling())
    assert 0 < seconds[0] == seconds[1] < seconds[2]
    assert capsys.readouterr().err == NOTICE and CompiledKernel.run.call_count == 3


def test_a_kernel_found_on_disk_is_not_announced(x, capsys):
    with compile_for("sm_80"):
        triton.jit(multiply_add)[(1,)](torch.empty(64, device="meta"), 32)
    triton.jit(multiply_add)[(1,)](x, 32)
    assert (capsys.readouterr().err, compiling.seconds_compiling()) == ("", 0)


def test_a_compilation_that_fails_is_counted_and_the_interpreter_and_compile_for_stay_quiet(x):
    kernel = triton.jit(multiply_add)
    with pytest.raises(triton.CompilationError):
        kernel[(1,)](x, 33)
    seconds = compiling.seconds_compiling()
    kernel[(1,)](torch.zeros(64), 32)
    with compile_for("sm_90"):
        kernel[(1,)](torch.empty(64, device="meta"), 32)
    assert compiling.seconds_compiling() == seconds > 0


def test_multiplies_and_adds_are_fused_even_where_that_is_not_the_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    with compile_for("sm_80") as launches:
        triton.jit(multiply_add)[(1,)](torch.empty(64, device="meta"), 32)
    assert "fma.rn.f32" in launches[0].ptx


@pytest.mark.parametrize(
    ("hip", "properties", "expected"),
    [
        (None, {"major": 7, "shared_memory_per_block_optin": 65536}, Hardware(64 * 1024, 40, small_tiles=True)),
        (None, {"major": 12, "shared_memory_per_block_optin": 101376}, Hardware(99 * 1024, 40)),
        ("7.0", {"major": 9}, Hardware(64 * 1024, 40)),
        ("7.0", {"major": 11}, Hardware(64 * 1024, 40, small_tiles=True)),
    ],
    ids=["T4", "RTX 5090", "MI300X", "RX 7900"],
)
def test_hardware(monkeypatch, hip, properties, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    found = SimpleNamespace(multi_processor_count=40, **properties)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    monkeypatch.setattr(launch, "_hardware", launch._hardware.__wrapped__)  # with nothing remembered
    assert hardware(torch.device("cuda")) == expected


@pytest.mark.gpu
def test_a_kernel_is_launched_on_its_tensors_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    here, there = torch.ones(64, device="cuda:0"), torch.ones(64, device="cuda:1")
    for x in (here, there):
        triton.jit(multiply_add)[(1,)](x, 32)
    assert torch.cuda.current_device() == 0 and torch.equal(here.cpu(), there.cpu()) and (here != 1).any()
