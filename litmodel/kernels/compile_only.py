"""Compile kernels for a GPU that is not there.

    with compile_for("sm_90") as launches:
        decode_attention(...)  # on meta tensors, so real shapes cost no memory
    launches[0].registers, launches[0].spills, launches[0].ptx

Each launch is specialised and compiled exactly as it would be on that GPU, recorded, and not run.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from litmodel.errors import LitModelError
from litmodel.kernels.launch import Hardware

TARGETS = {
    "sm_80": Hardware(163 * 1024, 108),  # A100
    "sm_86": Hardware(99 * 1024, 82),  # RTX 3090
    "sm_89": Hardware(99 * 1024, 128),  # RTX 4090
    "sm_90": Hardware(227 * 1024, 132),  # H100
}


@dataclass
class Launch:
    """One recorded launch. Two are equal if a CUDA graph that captured one could stand in for the other."""

    name: str
    grid: tuple[int, ...]
    scalars: dict[str, Any]  # every argument that is not a tensor, by name
    compiled: Any = field(compare=False, repr=False)  # Triton's CompiledKernel; `.hash` names one compilation

    @property
    def ptx(self) -> str:
        return self.compiled.asm["ptx"]

    @property
    def shared_memory(self) -> int:
        return self.compiled.metadata.shared

    @property
    def registers(self) -> int:
        return self._usage["REG"]

    @property
    def spills(self) -> int:
        """Bytes a thread keeps on the stack because they did not fit in registers."""
        return self._usage["STACK"]

    @cached_property
    def _usage(self) -> dict[str, int]:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(self.compiled.asm["cubin"])
            cubin.flush()
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        return {name: int(amount) for name, amount in re.findall(r"([A-Z]+):(\d+)", report)}


class _AbsentGPU:
    """As much of a Triton driver as compiling asks for."""

    def __init__(self, name: str) -> None:
        self.name, self.hardware = name, TARGETS[name]

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", int(self.name.removeprefix("sm_")), 32)

    def get_current_device(self) -> str:
        return self.name  # Triton keeps compiled kernels by device, so targets never mix with each other or a real GPU

    def get_current_stream(self, device: str) -> int:
        return 0


def _without_tensors(value: Any) -> Any:
    if type(value) is tuple:  # a named tuple is a set of constants, and keeps its names
        return tuple(_without_tensors(item) for item in value if not isinstance(item, torch.Tensor))
    return value


@contextmanager
def compile_for(target: str) -> Iterator[list[Launch]]:
    """Within this block, launches on meta tensors compile for `target` and are appended to the list it yields."""
    if target not in TARGETS:
        raise LitModelError(f"Unknown target {target!r}. Choose from {', '.join(TARGETS)}.")
    if triton.knobs.runtime.interpret:
        raise LitModelError("Triton cannot compile while TRITON_INTERPRET is set. Unset it: litmodel does not need it.")
    gpu, launches, run = _AbsentGPU(target), [], triton.JITFunction.run

    def record(kernel: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **constants: Any) -> Any:
        compiled = run(kernel, *args, grid=grid, warmup=True, **constants)  # a warm-up stops short of the GPU
        if compiled.metadata.shared > gpu.hardware.shared_memory:
            raise OutOfResources(compiled.metadata.shared, gpu.hardware.shared_memory, "shared memory")
        if any(size > limit for size, limit in zip(grid, (2**31 - 1, 65535, 65535), strict=False)):
            raise ValueError(f"{kernel.__name__}: CUDA cannot launch a grid of {grid}")
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | constants
        scalars = {name: _without_tensors(arg) for name, arg in arguments.items() if not isinstance(arg, torch.Tensor)}
        launches.append(Launch(kernel.__name__, tuple(grid), scalars, compiled))
        return compiled

    with patch.object(triton.runtime.driver, "_active", gpu), patch.object(triton.JITFunction, "run", record):
        yield launches
