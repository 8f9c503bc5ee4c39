"""litmodel's own kernels, one folder for each operation. They register with `@op`, just as a user's do.

    __init__.py    the formula, when its kernels may run, and how a call is cut down for the check on first use
    triton.py      the kernel for a GPU
    native.py      the kernel for a CPU, which calls the C beside it
    fallback.py    PyTorch's own fused operations, for where there is no kernel
    cases.py       what `litmodel kernels` checks, compiles and times

A folder has those that it needs. build.py compiles the C, and simd.h is all that the C knows about processors.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

from litmodel.kernels import build


def load(backend: str, device_type: str) -> str | None:
    """Have a back end's kernels register. If they cannot be built here, return the reason."""
    try:
        if backend == "native":
            build.library()
        elif backend == "triton" and device_type == "cuda":
            import_module("triton").runtime.driver.active.get_current_target()  # its driver is C, compiled on first use
    except Exception as error:
        return " ".join(str(error).split()).rstrip(".")
    import_each(backend)
    return None


def import_each(name: str) -> None:
    """Import the file of this name from every folder that has one."""
    for file in sorted(Path(__file__).parent.glob(f"*/{name}.py")):
        import_module(f"{__name__}.{file.parent.name}.{name}")


def __getattr__(name: str) -> Any:
    """`kernels.decode_attention` is for stepping through a kernel by hand. It needs Triton, so it is found on use."""
    if name != "decode_attention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.attention.decode").decode_attention
