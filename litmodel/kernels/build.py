"""Compile the C for this processor on first use, keep it in a cache, and call it.

C trusts its pointers, so a launcher checks every dtype, shape and stride. It returns None for tensors that its
kernel does not take. PyTorch then does the work, or says what is wrong with them.

CC names the compiler. LITMODEL_CFLAGS takes the place of the flag that tunes for this processor.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from litmodel.buffers import SCALE_BYTES
from litmodel.ops.backends import note_once
from litmodel.ops.compiling import compiling
from litmodel.ops.threads import usable_threads

SOURCES = Path(__file__).parent
FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in matmul.h
_TENSORS = {Tensor, torch.nn.Parameter}  # a kernel is given no subclass
CACHE_FORMATS = FORMATS | {torch.int8: 3}

# OpenMP's calls go to the runtime that torch has loaded, so there is one pool of threads, not two that compete.
# Apple's clang has no runtime of its own, and takes the flag only by way of its preprocessor.
_OPENMP = ("-Xpreprocessor -fopenmp -undefined dynamic_lookup" if sys.platform == "darwin" else "-fopenmp").split()

# As in PyTorch, whole numbers wrap around and arithmetic sets no flags. That also lets both sides of a ?: be vectors.
_FOR_GENERATED_C = ["-fwrapv", "-fno-math-errno", "-fno-trapping-math"]


class BuildError(RuntimeError):
    """The kernels cannot be had on this machine. The message says why."""


def call(name: str, *arguments: Any, source: str | None = None) -> None:
    """Run a C function on torch's threads. A tensor or bytes become a pointer, an int an int64_t, a float a double."""
    function = getattr(library(source) if source else library(), name)
    values = [x.data_ptr() if type(x) in _TENSORS else x for x in arguments] + [usable_threads()]
    if function.argtypes is None:
        function.argtypes = [_c_type(x) for x in (*arguments, 0)]
        function.restype = None
    if has_torch_function_unary(arguments[0]):  # a step is being recorded: see ops/replay.py
        handle_torch_function(function, arguments[:1], *values)
    else:
        function(*values)


def _c_type(argument: object) -> type:
    if isinstance(argument, bytes):
        return ctypes.c_char_p
    return ctypes.c_double if isinstance(argument, float) else ctypes.c_void_p  # it takes None, and any int64_t


def are_fp32(*tensors: Tensor) -> bool:
    return all(x.dtype == torch.float32 for x in tensors)


def are_slots(k: Tensor, v: Tensor, head_size: int) -> bool:
    """Whether their last axis holds keys and values in one of the formats of cache.h."""
    width = head_size + (SCALE_BYTES if k.dtype == torch.int8 else 0)
    return k.dtype == v.dtype and k.dtype in CACHE_FORMATS and k.shape == v.shape and k.size(-1) == width


def is_cache(k: Tensor, v: Tensor, head_size: int) -> bool:
    return are_slots(k, v, head_size) and has_dense_rows(k) and has_dense_rows(v) and row_bytes(k) == row_bytes(v)


def has_dense_rows(buffer: Tensor) -> bool:
    """The rows themselves may lie apart, as the engine's pages do."""
    return buffer.ndim == 4 and buffer.numel() > 0 and (buffer.is_contiguous() or buffer[0].is_contiguous())


def row_bytes(buffer: Tensor) -> int:
    """From the start of one row to that of the next."""
    return buffer.stride(0) * buffer.element_size()


def fp32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float32 and x.is_contiguous() else x.float().contiguous()


def int64(x: Tensor) -> Tensor:
    return x if x.dtype == torch.int64 and x.is_contiguous() else x.long().contiguous()


def by_token(x: Tensor) -> tuple[Tensor, int]:
    """(N, heads, head_size) with each token's heads side by side, as in a slice of the fused qkv; and their stride."""
    x = x if x.stride()[1:] == (x.size(2), 1) else x.contiguous()
    return x, x.stride(0)


@cache
def library(source: str | None = None) -> ctypes.CDLL:
    """All the compiled kernels, or else this C, which may include any of their files."""
    command = _compiler_command() + (_FOR_GENERATED_C if source else [])
    files = [f"-I{SOURCES}", "-x", "c", "-"] if source else [str(file) for file in sorted(SOURCES.rglob("*.c"))]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "litmodel", "kernels").expanduser()
    key = _cache_key(command, source)
    if file := _find(folder, key):
        return _load(file)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(dir=folder)
    except OSError as error:
        raise BuildError(f"cannot write to {folder}: {error.strerror}. Set XDG_CACHE_HOME") from error
    with scratch:
        built = Path(scratch.name, "kernels.so")
        if reason := _why_no_openmp(command, Path(scratch.name, "trial.so")):
            key = f"{key}.one-thread"  # under a name of its own, so that OpenMP is used as soon as it is installed
        else:
            command += _OPENMP
        if not (file := _find(folder, key)):
            with compiling("the CPU kernels for this model's attention" if source else "the CPU kernels"):
                _run([*command, "-shared", *files, "-o", str(built), "-lm"], source or "")
            file = built.replace(folder / _name(key, built))  # in one step, so another process sees all of it or none
    if reason:
        note_once(f"The CPU kernels use only one thread, as OpenMP does not work ({reason}). Install gcc or libomp.")
    return _load(file)


def _compiler_command() -> list[str]:
    compiler = os.environ.get("CC") or next(filter(shutil.which, ("gcc", "cc", "clang")), None)
    if compiler is None:
        raise BuildError("there is no C compiler. Install gcc or clang")
    # Apple silicon, which calls itself arm64, needs no flag: its compiler already aims at the M1.
    native = {"arm64": "", "aarch64": "-mcpu=native"}.get(platform.machine(), "-march=native")
    return shlex.split(f"{compiler} -O3 -fPIC -ffp-contract=fast {os.environ.get('LITMODEL_CFLAGS', native)}")


def _why_no_openmp(command: list[str], file: Path) -> str | None:
    """Build and load one parallel loop. That fails much sooner than a build of all the kernels would."""
    source = "void clear(int *x) {\n#pragma omp parallel for\nfor (int i = 0; i < 64; i++) x[i] = 0;\n}"
    try:
        _run([*command, *_OPENMP, "-shared", "-x", "c", "-", "-o", str(file)], source)
        _load(file)
    except BuildError as error:
        return str(error)
    return None


def _cache_key(command: list[str], source: str | None) -> str:
    """The compiler's macros name its version and every instruction set in use, so unlike processors share no file."""
    macros = _run([*command, "-dM", "-E", "-x", "c", "-"])
    sources = [source, *(file.read_bytes() for file in sorted(SOURCES.rglob("*.[ch]")))]
    return hashlib.sha256(repr((command, _OPENMP, sorted(macros.splitlines()), sources)).encode()).hexdigest()[:24]


def _name(key: str, file: Path) -> str:
    """A library's name ends with a hash of its bytes. It is not kept among them, as a Mac's linker signs those."""
    return f"{key}-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.so"


def _find(folder: Path, key: str) -> Path | None:
    """One that is whole. Loading a library that a full disk or a power cut has damaged would crash the process."""
    with suppress(OSError):
        return next((file for file in folder.glob(f"{key}-*.so") if file.name == _name(key, file)), None)
    return None


def _load(file: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(file))
    except OSError as error:
        raise BuildError(str(error)) from error


def _run(command: list[str], stdin: str = "") -> str:
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot run the C compiler {command[0]}: {error.strerror}") from error
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr.strip()]
        raise BuildError(f"{command[0]} failed: {errors[0]}")
    return done.stdout
