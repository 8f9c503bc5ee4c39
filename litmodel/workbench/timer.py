"""The one part of a benchmark that needs a GPU."""

from collections.abc import Callable

import torch

from litmodel.errors import LitModelError

_HEAD_START = 4_000_000  # GPU cycles: about 2 ms


class CudaTimer:
    """Times one call on the GPU's own clock, with a cold L2 cache and without the host's launch overhead."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise LitModelError(
                "Timing needs a CUDA GPU, as the interpreter's times say nothing about speed. "
                "Without one, use `litmodel kernels check` and `litmodel kernels compile`."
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
