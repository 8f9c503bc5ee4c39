"""How a Triton kernel is started, wherever its tensors live.

Once this file is imported, a plain `kernel[grid](...)` runs where its first tensor is: on that GPU, whichever GPU is
current, or for a CPU in the interpreter.
"""

import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import FileCacheManager
from triton.tools.tensor_descriptor import TensorDescriptor

from litmodel.ops.compiling import compiling

Grid = tuple[int, ...] | Callable[[dict[str, Any]], tuple[int, ...]]  # or a function of the arguments, by name

# a * b + c is one instruction, as it has always been in Triton. From 3.10 on, one must ask for that.
_FUSES_BY_DEFAULT = "TRITON_DEFAULT_FP_FUSION" not in os.environ
_META = torch.device("meta")  # a launch there only compiles: see workbench/compile_only.py


class Hardware(NamedTuple):
    """What a launcher must know of a device to choose its tiles and its grid."""

    shared_memory: int  # bytes that one block may use
    multiprocessors: int
    # Whether `tl.dot` soon runs out of registers. It does on a T4, as Triton uses no tensor cores before sm_80, and on
    # AMD's consumer cards, whose matrix instruction needs two copies of each operand.
    small_tiles: bool = False


_n_gpus = cache(torch.cuda.device_count)


def _first_tensor(args: tuple, constants: dict[str, Any]) -> torch.Tensor | None:
    first = args[0] if args else None
    first = first[0] if isinstance(first, tuple) and first else first
    return first if isinstance(first, torch.Tensor) else next(tensors_in((*args, *constants.values())), None)


def _reroute(kind: type, on_a_cpu: str) -> None:
    """Have this kind of kernel call a function of interpreter.py, if its tensors are on a CPU."""
    elsewhere = kind.run  # type: ignore[attr-defined]

    def run(kernel: Any, *args: Any, **constants: Any) -> Any:
        first: Any = _first_tensor(args, constants)
        if first is not None and first.is_cpu:
            # It is imported only now, as a run on a GPU should not depend on Triton's internals.
            return getattr(import_module("litmodel.ops.interpreter"), on_a_cpu)(kernel, *args, **constants)
        if _FUSES_BY_DEFAULT:
            constants.setdefault("enable_fp_fusion", True)
        _launch.is_on_gpu = first is not None and first.is_cuda
        try:
            if _launch.is_on_gpu and _n_gpus() > 1 and first.get_device() != torch.cuda.current_device():
                with torch.cuda.device(first.device):
                    return elsewhere(kernel, *args, **constants)
            return elsewhere(kernel, *args, **constants)
        finally:
            _launch.end()

    kind.run = run  # type: ignore[attr-defined]


_reroute(triton.JITFunction, "interpret")
_reroute(Autotuner, "run_one_config")
if triton.knobs.runtime.interpret:  # with TRITON_INTERPRET set, this is what `@triton.jit` makes
    _reroute(import_module("triton.runtime.interpreter").InterpretedFunction, "interpret")


class _Launch(threading.local):
    """The launch that this thread is in."""

    is_on_gpu = False
    compilation: ExitStack | None = None

    def end(self) -> None:
        if self.compilation:
            self.compilation.close()
        self.is_on_gpu, self.compilation = False, None


_launch = _Launch()


class _AnnouncingCache(FileCacheManager):
    """Triton's cache on disk. When a kernel is not found there, the rest of its launch is spent compiling it."""

    def get_group(self, filename: str) -> dict[str, str] | None:
        files = super().get_group(filename)
        if not files and _launch.is_on_gpu and _launch.compilation is None:
            _launch.compilation = ExitStack()
            _launch.compilation.enter_context(compiling("Triton kernels"))
        return files


if triton.knobs.cache.manager_class is None:  # a cache of the user's own choosing stays
    triton.knobs.cache.manager_class = _AnnouncingCache


def grid_sizes(kernel: Any, grid: Grid, args: tuple, constants: dict[str, Any]) -> tuple[int, ...]:
    """The grid as numbers, whichever way it was given."""
    if not callable(grid):
        return tuple(grid)
    defaults = {name: parameter.default for name, parameter in inspect.signature(kernel.fn).parameters.items()}
    return tuple(grid(defaults | dict(zip(kernel.arg_names, args, strict=False)) | constants))


def tensors_in(args: tuple) -> Iterator[torch.Tensor]:
    """The tensors among a kernel's arguments, which may be grouped in tuples, or lie behind descriptors."""
    for arg in args:
        if isinstance(arg, torch.Tensor):
            yield arg
        elif isinstance(arg, tuple):
            yield from tensors_in(arg)
        elif isinstance(arg, TensorDescriptor):
            yield arg.base


def hardware(device: torch.device) -> Hardware:
    """The limits of `device`. The interpreter counts as a consumer card with a single multiprocessor."""
    return triton.runtime.driver.active.hardware if device == _META else _hardware(device)


@cache
def _hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(99 * 1024, 1)
    properties = torch.cuda.get_device_properties(device)
    shared_memory = getattr(properties, "shared_memory_per_block_optin", 64 * 1024)  # PyTorch for AMD lacks it
    small_tiles = properties.major >= 10 if torch.version.hip else properties.major < 8  # gfx10 on, or before sm_80
    return Hardware(shared_memory, properties.multi_processor_count, small_tiles)


# Triton's own two work inside a kernel too, which makes them ten times as slow on the host.


def cdiv(n: int, divisor: int) -> int:
    return (n + divisor - 1) // divisor


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n else 0


def empty_like(x: torch.Tensor) -> torch.Tensor:
    """A contiguous one, whatever x is. It takes the host half as long as `x.new_empty(x.shape)`."""
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def needs_small_tiles(x: torch.Tensor) -> bool:
    """Whether a `tl.dot` of x is short of registers. In fp32 it always is, as exact matmuls use no tensor cores."""
    return x.element_size() == 4 or hardware(x.device).small_tiles
