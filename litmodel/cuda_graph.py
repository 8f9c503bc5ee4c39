"""Replay a step as one CUDA graph. A decode step is hundreds of kernels, each quicker to run than to launch."""

import gc
import threading
from collections.abc import Callable
from functools import cache

import torch

from litmodel.kernels import use_triton
from litmodel.model import GPT

_recording = threading.Lock()  # PyTorch allows one at a time in a process
_stream = cache(torch.cuda.Stream)  # one a device, since cuBLAS keeps a workspace for each stream that it has seen


def can_replay(model: GPT) -> bool:
    """A graph is for one GPU, and cannot hold a look from the host: the PyTorch path's, or that of an expert router."""
    if model.device.type != "cuda" or any(parameter.device != model.device for parameter in model.parameters()):
        return False
    return use_triton(model.kernels, model.device) and not model.config.n_expert


class Replayed:
    """Call `step`: as it is the first time, and from a recording after that.

    A recording repeats the same kernels on the same addresses. So `step` must take its inputs from tensors that
    outlive it, leave its results in such tensors, and never look at a value on the host.
    """

    def __init__(self, step: Callable[[], None], device: torch.device) -> None:
        self._step, self._device = step, device
        self._warm = False
        self._graph: torch.cuda.CUDAGraph | None = None

    @torch.inference_mode()  # graphs share a generator's tensors, so all must be recorded in one mode
    def __call__(self) -> None:
        with torch.cuda.device(self._device):
            if not self._warm:  # Triton compiles and cuBLAS sets itself up, neither of which can be recorded
                self._step()
                self._warm = True
                return
            if self._graph is None:  # recording runs nothing, so it is followed by a replay like any other
                self._graph = self._record()
            self._graph.replay()

    def _record(self) -> torch.cuda.CUDAGraph:
        with _recording:
            graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
            gc.disable()  # it might destroy an old graph, which would spoil this recording
            try:
                with torch.cuda.graph(graph, stream=_stream(self._device), capture_error_mode="thread_local"):
                    self._step()
            finally:
                if collecting:
                    gc.enable()
        return graph
