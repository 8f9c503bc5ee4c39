"""The one way a kernel is started, wherever its tensors live."""

from typing import Any, NamedTuple

import torch
import triton


class Hardware(NamedTuple):
    """What a launcher must know of a device to choose its tiles and its grid."""

    shared_memory: int  # bytes that one block may use
    multiprocessors: int


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first tensor: a GPU, the CPU (interpreted) or meta (see `compile_for`)."""
    device = next(arg.device for arg in (*args, *constants.values()) if isinstance(arg, torch.Tensor))
    if device.type == "cuda":
        with torch.cuda.device(device):  # Triton launches on the current GPU, whichever one holds the tensors
            kernel[grid](*args, **constants)
    elif device.type == "cpu":
        from litmodel.kernels.interpreter import interpret  # a GPU run should not depend on Triton's internals

        interpret(kernel, grid, *args, **constants)
    else:
        kernel[grid](*args, **constants)


def hardware(device: torch.device) -> Hardware:
    """The limits of `device`. The interpreter counts as a consumer card with a single multiprocessor."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return Hardware(properties.shared_memory_per_block_optin, properties.multi_processor_count)
    if device.type == "meta":
        return triton.runtime.driver.active.hardware
    return Hardware(99 * 1024, 1)
