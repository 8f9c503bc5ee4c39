"""The one way a kernel is started, wherever its tensors live."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton


class Hardware(NamedTuple):
    """What a launcher must know of a device to choose its tiles and its grid."""

    shared_memory: int  # bytes that one block may use
    multiprocessors: int


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first tensor: a GPU, the CPU (interpreted) or meta (see `compile_for`)."""
    device = next(tensors_in((*args, *constants.values()))).device
    if device.type == "cuda":
        with torch.cuda.device(device):  # Triton launches on the current GPU, whichever one holds the tensors
            kernel[grid](*args, **constants)
    elif device.type == "cpu":
        from litmodel.kernels.interpreter import interpret  # a GPU run should not depend on Triton's internals

        interpret(kernel, grid, *args, **constants)
    else:
        kernel[grid](*args, **constants)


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
        properties: Any = torch.cuda.get_device_properties(device)  # its type stub lacks the opt-in limit
        return Hardware(properties.shared_memory_per_block_optin, properties.multi_processor_count)
    if device.type == "meta":
        return triton.runtime.driver.active.hardware
    return Hardware(99 * 1024, 1)
