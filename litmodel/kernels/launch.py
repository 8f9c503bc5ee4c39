"""The one way a kernel is started, wherever its tensors live."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime.cache import FileCacheManager

from litmodel.kernels.compiling import compiling

Grid = tuple[int, ...] | Callable[[dict[str, Any]], tuple[int, ...]]  # or a function of the arguments, by name


class Hardware(NamedTuple):
    """What a launcher must know of a device to choose its tiles and its grid."""

    shared_memory: int  # bytes that one block may use
    multiprocessors: int
    # Whether `tl.dot` soon runs out of registers. It does on a T4, as Triton uses no tensor cores before sm_80, and on
    # AMD's consumer cards, whose matrix instruction needs two copies of each operand.
    small_tiles: bool = False


def launch(kernel: Any, grid: Grid, *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first tensor: a GPU, the CPU (interpreted) or meta (see `compile_for`)."""
    device = next(tensors_in((*args, *constants.values()))).device
    constants.setdefault("enable_fp_fusion", True)  # a * b + c as one instruction. From Triton 3.10 on, one must ask
    if device.type == "cuda":
        _launch_on_gpu(device, kernel, grid, args, constants)
    elif device.type == "cpu":
        from litmodel.kernels.interpreter import interpret  # a GPU run should not depend on Triton's internals

        interpret(kernel, grid, *args, **constants)
    else:
        kernel[grid](*args, **constants)


_until_launched: ContextVar[ExitStack | None] = ContextVar("until_launched", default=None)


def _launch_on_gpu(device: torch.device, kernel: Any, grid: Grid, args: tuple, constants: dict[str, Any]) -> None:
    # Triton launches on the current GPU, whichever one holds the tensors.
    with torch.cuda.device(device), ExitStack() as until_launched:
        token = _until_launched.set(until_launched)
        try:
            kernel[grid](*args, **constants)
        finally:
            _until_launched.reset(token)


class _AnnouncingCache(FileCacheManager):
    """Triton's cache on disk. When a kernel is not found there, the rest of its launch is spent compiling it."""

    def get_group(self, filename: str) -> dict[str, str] | None:
        files, until_launched = super().get_group(filename), _until_launched.get()
        if not files and until_launched is not None:
            until_launched.close()  # an autotuner compiles several times in one launch, and each is timed apart
            until_launched.enter_context(compiling("Triton kernels"))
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
    """The tensors among a kernel's arguments, which may be grouped in tuples."""
    for arg in args:
        if isinstance(arg, torch.Tensor):
            yield arg
        elif isinstance(arg, tuple):
            yield from tensors_in(arg)


def hardware(device: torch.device) -> Hardware:
    """The limits of `device`. The interpreter counts as a consumer card with a single multiprocessor."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        shared_memory = getattr(properties, "shared_memory_per_block_optin", 64 * 1024)  # PyTorch for AMD lacks it
        small_tiles = properties.major >= 10 if torch.version.hip else properties.major < 8  # gfx10 on, or before sm_80
        return Hardware(shared_memory, properties.multi_processor_count, small_tiles)
    if device.type == "meta":
        return triton.runtime.driver.active.hardware
    return Hardware(99 * 1024, 1)


def needs_small_tiles(x: torch.Tensor) -> bool:
    """Whether a `tl.dot` of x is short of registers. In fp32 it always is, as exact matmuls use no tensor cores."""
    return x.element_size() == 4 or hardware(x.device).small_tiles
