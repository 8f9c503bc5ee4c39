"""Where a model runs: choosing the device and the precision, and knowing about its memory."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from litmodel.errors import LitModelError

PRECISIONS = {"32-true": torch.float32, "bf16-true": torch.bfloat16, "16-true": torch.float16}

_USE_LESS = "These use less: --quantize int4, --precision bf16-true, a lower --max_new_tokens or --max_seq_length."


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, or the fastest one here."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise LitModelError(f"{name!r} is not a device. Use cpu, cuda, cuda:N or mps.") from error
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (device.index or 0) >= (found := count.get(device.type, 0)):
        raise LitModelError(f"The device {device} is not available: PyTorch finds {found} of that kind. Try cpu.")
    return device


def pick_dtype(precision: str | None, device: torch.device) -> torch.dtype:
    """The named precision, or the fast one: half on a GPU, but fp32 on a CPU, where half makes prefill crawl."""
    if precision is None:
        has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        precision = "32-true" if device.type == "cpu" else "bf16-true" if has_bf16 else "16-true"
    if precision not in PRECISIONS:
        raise LitModelError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
    return PRECISIONS[precision]


def free_memory(device: torch.device) -> int:
    """Bytes that new tensors can take on the device."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def require_memory(n_bytes: int, device: torch.device) -> None:
    """Refuse weights that cannot fit. A CPU would hand out the memory, and kill the process when it was used."""
    if n_bytes > (free := free_memory(device)):
        sizes = f"the weights need {n_bytes / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free"
        raise LitModelError(f"Out of memory: {sizes}. {_USE_LESS}")


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: by tensors on a GPU, or by the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def explain_out_of_memory(advice: str = _USE_LESS) -> Iterator[None]:
    """Turn an allocator's failure, on any device, into advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
            words in str(error) for words in ("can't allocate memory", "out of memory", "not enough memory")
        ):
            raise LitModelError(f"Out of memory. {advice}") from error
        raise
