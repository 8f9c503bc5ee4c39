"""The clocks of a benchmark: one for the Triton kernels on a GPU, and one for the CPU kernels."""

import time
from collections.abc import Callable

import torch

from litmodel.errors import LitModelError

_HEAD_START = 4_000_000  # GPU cycles: about 2 ms


class CudaTimer:
    """Times one call on the GPU's own clock, with a cold L2 cache and without the host's launch overhead."""

    backend, dtype = "triton", torch.bfloat16

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise LitModelError(
                "Timing Triton needs a CUDA GPU, as the interpreter's times say nothing about speed. "
                "Without one, use `litmodel kernels check`, `compile`, or `bench --kernels native`."
            )
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.name = torch.cuda.get_device_name(self.device)
        l2_bytes = torch.cuda.get_device_properties(self.device).L2_cache_size
        self._filler = torch.ones(l2_bytes, dtype=torch.float32, device=self.device)  # four times the cache

    def __call__(self, step: Callable[[], object]) -> float:
        """Seconds."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._filler.sum()  # a read, as a write would leave the step dirty lines to flush
        torch.cuda._sleep(_HEAD_START)  # meanwhile the host queues the step, which then runs as if from a CUDA graph
        start.record()
        step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


class CpuTimer:
    """Times one call by the wall clock, its Python included, with its data out of the processor's caches."""

    backend, dtype, device = "native", torch.float32, torch.device("cpu")

    def __init__(self) -> None:
        self.name = f"CPU with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        self._filler = torch.ones(2**25)  # 128 MB

    def __call__(self, step: Callable[[], object]) -> float:
        """Seconds."""
        self._filler.sum()
        started = time.perf_counter()
        step()
        return time.perf_counter() - started
