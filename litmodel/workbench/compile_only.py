"""Compile kernels for a GPU that is not there.

    with compile_for("sm_90") as launches:
        decode_attention(...)  # on meta tensors, so real shapes cost no memory
    launches[0].registers, launches[0].spills, launches[0].ptx

Each launch is specialised and compiled exactly as it would be on that GPU, recorded, and not run.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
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
from litmodel.ops import autotune
from litmodel.ops.launch import Grid, Hardware, grid_sizes

TARGETS = {
    "sm_75": Hardware(64 * 1024, 40, small_tiles=True),  # T4
    "sm_80": Hardware(163 * 1024, 108),  # A100
    "sm_86": Hardware(99 * 1024, 82),  # RTX 3090
    "sm_89": Hardware(99 * 1024, 128),  # RTX 4090
    "sm_90": Hardware(227 * 1024, 132),  # H100
    "sm_100": Hardware(227 * 1024, 148),  # B200
    "sm_120": Hardware(99 * 1024, 170),  # RTX 5090
    "gfx942": Hardware(64 * 1024, 304),  # AMD MI300X
    "gfx1100": Hardware(64 * 1024, 48, small_tiles=True),  # AMD RX 7900 XTX
}
_TENSOR_MEMORY = 512  # columns. A B200's tensor cores keep their sums in a memory of their own


@dataclass
class Launch:
    """One recorded launch. Two are equal if a CUDA graph that captured one could stand in for the other."""

    name: str
    grid: tuple[int, ...]
    scalars: dict[str, Any]  # every argument that is not a tensor, by name
    compiled: Any = field(compare=False, repr=False)  # Triton's CompiledKernel; `.hash` names one compilation
    config: Any = None  # the `triton.Config` that it was given, if it is autotuned

    @property
    def language(self) -> str:
        """That of the assembly: NVIDIA's ptx, or AMD's amdgcn."""
        return "ptx" if "ptx" in self.compiled.asm else "amdgcn"

    @property
    def ptx(self) -> str:
        """The assembly, in either language."""
        return self.compiled.asm[self.language]

    @property
    def shared_memory(self) -> int:
        return self.compiled.metadata.shared

    @property
    def registers(self) -> int:
        return self._usage["REG" if self.language == "ptx" else "vgpr_count"]

    @property
    def spills(self) -> int:
        """Bytes a thread keeps on the stack because they did not fit in registers."""
        return self._usage["STACK" if self.language == "ptx" else "private_segment_fixed_size"]

    @cached_property
    def _usage(self) -> dict[str, int]:
        if self.language == "amdgcn":  # it ends with a list of what the kernel uses
            return {name: int(amount) for name, amount in re.findall(r"\.(\w+): +(\d+)\n", self.ptx)}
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
        if self.name.startswith("gfx"):  # a warp has 64 threads on AMD's data-centre cards, and 32 on the others
            return GPUTarget("hip", self.name, 64 if self.name.startswith("gfx9") else 32)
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
def launching_on(target: str, launch: Callable) -> Iterator[None]:
    """Within this block, launchers plan for that GPU, and `launch` is called in place of each kernel's `run`."""
    if target not in TARGETS:
        raise LitModelError(f"Unknown target {target!r}. Choose from {', '.join(TARGETS)}.")
    if triton.knobs.runtime.interpret:
        raise LitModelError("Triton cannot compile while TRITON_INTERPRET is set. Unset it: litmodel does not need it.")
    with (
        patch.object(triton.runtime.driver, "_active", _AbsentGPU(target)),
        patch.object(triton.JITFunction, "run", launch),
        autotune.untimed(),
    ):
        yield


@contextmanager
def compile_for(target: str) -> Iterator[list[Launch]]:
    """Within this block, launches on meta tensors compile for `target` and are appended to the list it yields."""
    launches, run = [], triton.JITFunction.run

    def record(kernel: Any, *args: Any, grid: Grid, warmup: bool, **constants: Any) -> Any:
        compiled = run(kernel, *args, grid=grid, warmup=True, **constants)  # a warm-up stops short of the GPU
        if compiled.metadata.shared > TARGETS[target].shared_memory:
            raise OutOfResources(compiled.metadata.shared, TARGETS[target].shared_memory, "shared memory")
        if (columns := getattr(compiled.metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY:
            raise OutOfResources(columns, _TENSOR_MEMORY, "tensor memory")
        grid = grid_sizes(kernel, grid, args, constants)
        if any(size > limit for size, limit in zip(grid, (2**31 - 1, 65535, 65535), strict=False)):
            raise ValueError(f"{kernel.__name__}: CUDA cannot launch a grid of {grid}")
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | constants
        scalars = {name: _without_tensors(arg) for name, arg in arguments.items() if not isinstance(arg, torch.Tensor)}
        launches.append(Launch(kernel.__name__, grid, scalars, compiled, autotune.turn.config))
        return compiled

    with launching_on(target, record):
        yield launches
