"""Record a decode step once, and replay it: its hundreds of kernels are quicker to run than for Python to launch.

On a GPU the recording is a CUDA graph, and on a CPU a list of calls (ops/replay.py). Either way a replay runs
none of the step's Python, so it is used only while all of that Python is litmodel's own, unedited and without hooks,
or is that of a class which says `safe_to_replay = True`.
"""

import gc
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from litmodel.engine.caches import attention_totals, class_in_a_step, is_small, state_buffers
from litmodel.engine.staleness import REPLAY, surroundings
from litmodel.layers.delta_net import delta_rule
from litmodel.layers.experts import run_experts
from litmodel.layers.short_conv import causal_conv
from litmodel.model import GPT, KVCache, attention
from litmodel.ops import Op, backends, is_stock
from litmodel.ops.backends import choice_for, note_once
from litmodel.ops.replay import CpuGraph
from litmodel.ops.watcher import Watcher
from litmodel.sampling import choose

Outputs = tuple[Tensor, ...]

# PyTorch's lines for these look at values on the host, so they cannot be recorded.
_NEED_KERNELS: tuple[Op, ...] = attention, choose, causal_conv, delta_rule, run_experts

_recording = threading.Lock()  # PyTorch allows one at a time in a process
_streams: WeakKeyDictionary["GraphRunner", torch.cuda.Stream] = WeakKeyDictionary()


class GraphRunner:
    """Calls `step(*sizes)`, from a recording where it can. The outputs hold until the next call.

    A recording repeats the same kernels on the same addresses. So `step` must read its inputs from tensors that outlive
    it, never look at their values on the host, and do no harm if it is run twice. The cache's recurrent states are the
    exception: their `state_rows` are put back before a second run, and so are a policy's totals of attention. Each
    `sizes` has its own recording.

    It does not look at the model. Its owner asks a `ChangeDetector` before each step, and calls `revalidate`.
    """

    def __init__(self, step: Callable[..., Outputs], model: GPT, cache: KVCache) -> None:
        self._step, self._model, self._cache = step, model, cache
        self._layout: object = None  # of the model that the recordings are of
        self._surroundings: object = None
        self.revalidate()

    def forget(self) -> None:
        """Drop the recordings."""
        self._graphs: dict[Hashable, tuple[Any, Outputs]] = {}
        self._warm: set[Hashable] = set()
        self._checked: set[Hashable] = set()  # those whose replay has equalled the eager step since the last look
        self._ever_checked: set[Hashable] = set()
        self._failure: str | None = None
        self._on_the_host: list[str] = []  # the operations that kept the last step from being recorded

    def revalidate(self) -> None:
        """Call it whenever the model may have changed. A recording that still seems to fit is checked once more."""
        model, cache, watcher = self._model, self._cache, Watcher.of(self._model)
        now = watcher.layout, surroundings(model)
        if now != (self._layout, self._surroundings) or not self._graphs:
            self.forget()
        self._layout, self._surroundings = now
        key = can_replay, self._surroundings, class_in_a_step(cache), is_stock(cache)
        self._allowed = watcher.once(key, lambda: can_replay(model, cache))
        self._checked = set()

    @property
    def replays(self) -> bool:
        if self._allowed and self._layout is not Watcher.of(self._model).layout:  # as when an adapter has been added
            self.revalidate()
        return self._allowed and not self._failure

    def why_eager(self) -> str | None:
        """What has kept its steps from being replayed, if anything has."""
        if not self.replays:
            return self._failure or _why_no_replay(self._model, self._cache)
        return next((f"{name} ran no kernel, and so reads values on the host" for name in self._on_the_host), None)

    @torch.inference_mode()  # graphs share a generator's tensors, so all must be recorded in one mode
    def __call__(self, *sizes: Hashable, state_rows: Tensor | slice = slice(None)) -> Outputs:
        step = partial(self._step, *sizes)
        if not self.replays:
            return step()
        if sizes not in self._warm:
            return self._warm_up(step, sizes)
        if sizes not in self._graphs:
            return self._record(step, sizes, self._save_states(state_rows))
        if sizes not in self._checked:
            return self._check(step, sizes, self._save_states(state_rows))
        graph, outputs = self._graphs[sizes]
        graph.replay()
        return outputs

    def _save_states(self, rows: Tensor | slice) -> Callable[[], None]:
        """Returns a function that puts them back. Many states wait on the host, as they may fill half of a GPU."""
        parts = [(buffer, rows) for buffer in state_buffers(self._cache)]
        parts += [(buffer, slice(None)) for buffer in attention_totals(self._cache)]
        device = "cpu" if parts and not is_small(self._cache) else self._model.device
        saved = [buffer[own].to(device, copy=True) for buffer, own in parts]

        def restore() -> None:
            for (buffer, own), before in zip(parts, saved, strict=True):
                buffer[own] = before.to(buffer.device)

        return restore

    def _check(self, step: Callable[[], Outputs], key: Hashable, restore: Callable[[], None]) -> Outputs:
        """The inputs have moved on since the recording, so anything that was baked into it shows."""
        graph, outputs = self._graphs[key]
        graph.replay()
        restore()
        eager = step()
        if all(map(_same, outputs, eager)):
            self._checked.add(key)
            self._ever_checked.add(key)
        elif key in self._ever_checked:  # it was right once, so something has changed that no watcher sees
            self.forget()
        else:
            self._failure = "its recording differs from the eager step"
            note_once("The recorded decode step differs from the eager one, so it is not replayed.")
        return eager

    def _warm_up(self, step: Callable[[], Outputs], key: Hashable) -> Outputs:
        """A first call compiles and checks kernels, and sets cuBLAS up. None of that can be recorded.

        Nor can a step in which the host looked at a value, such as a router's choices. It stays eager while it does.
        """
        before = _times_on_the_host()
        outputs = step()
        self._on_the_host = list(_times_on_the_host() - before)
        if not self._on_the_host:
            self._warm.add(key)
        return outputs

    def _record(self, step: Callable[[], Outputs], key: Hashable, restore: Callable[[], None]) -> Outputs:
        device = self._model.device
        try:
            self._graphs[key] = self._record_on_cuda(step) if device.type == "cuda" else _record_on_cpu(step)
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            self._failure = f"it cannot be recorded: {cause}"
            restore()
            outputs = step()  # if the fault is the step's own, this raises it
            note_once(f"The decode step cannot be recorded, so it runs eagerly: {cause}")
            return outputs
        return self._graphs[key][1]

    def _record_on_cuda(self, step: Callable[[], Outputs]) -> tuple[torch.cuda.CUDAGraph, Outputs]:
        # If a capture fails, `torch.cuda.graph` leaves its own stream current. The last of these puts ours back.
        with _recording, torch.cuda.device(self._model.device), torch.cuda.stream(torch.cuda.current_stream()):
            graph, stream, collecting = torch.cuda.CUDAGraph(), self._stream(), gc.isenabled()
            # Only one of a runner's graphs runs at a time, so they share their working memory.
            pool = next((other.pool() for other, _ in self._graphs.values()), None) or torch.cuda.graph_pool_handle()
            gc.disable()  # it might destroy an old graph, which would spoil this recording
            try:
                with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    outputs = step()
            except RuntimeError:
                _end_failed_capture(self._model.device, pool, stream)
                raise
            finally:
                if collecting:
                    gc.enable()
        graph.replay()  # recording ran nothing
        return graph, outputs

    def _stream(self) -> torch.cuda.Stream:
        """A stream that no other live runner records on.

        Dropping a graph frees its stream's cuBLAS workspace, which every graph from that stream goes on writing to.
        A runner's graphs are dropped together, so they may share one. PyTorch hands out 32 streams in turn.
        """
        if self not in _streams:
            taken = list(_streams.values())
            offered = (torch.cuda.Stream(self._model.device) for _ in range(32))
            if (stream := next((each for each in offered if each not in taken), None)) is None:
                raise RuntimeError("every CUDA stream already has a graph")
            _streams[self] = stream
        return _streams[self]


def _end_failed_capture(device: torch.device, pool: Any, stream: torch.cuda.Stream) -> None:
    """torch 2.11 takes it to be still under way, and so would never again free memory or draw a random number."""
    with suppress(RuntimeError):  # a newer torch has done this itself
        torch._C._cuda_endAllocateToPool(device.index, pool)
    with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="relaxed"):
        torch.zeros(1, device=device)  # only a capture that succeeds releases the generator


def _times_on_the_host() -> Counter[str]:
    return Counter({op.name: op.calls["torch"] + op.calls["fallback"] for op in _NEED_KERNELS})


def _record_on_cpu(step: Callable[[], Outputs]) -> tuple[CpuGraph, Outputs]:
    with CpuGraph() as graph:
        return graph, step()


def _same(replayed: Tensor, eager: Tensor) -> bool:
    if not eager.is_floating_point():
        return torch.equal(replayed, eager)
    return torch.allclose(replayed, eager, rtol=1e-2, atol=1e-3, equal_nan=True)


def can_replay(model: GPT, cache: KVCache) -> bool:
    """Whether a recording would do all that the step does."""
    return _why_no_replay(model, cache) is None


def _why_no_replay(model: GPT, cache: KVCache) -> str | None:
    device, choice = model.device, choice_for(model)
    backend = "native" if device.type == "cpu" else "triton"
    if backend not in backends.backends_for(choice, device):
        return f"there is no replay on {device.type}" if choice == "auto" else f"kernels={choice}"
    if reason := backends.why_unavailable(backend, device.type):
        return reason
    if device.type == "cpu" and model.dtype != torch.float32:  # attention is then PyTorch's, which reads the lengths
        return "a CPU replays only in fp32"
    if any(parameter.device != device for parameter in model.parameters()):
        return "the model is on several devices, and a graph is for one"

    if (kind := class_in_a_step(cache)) is not type(cache):
        cache = object.__new__(kind)
    reason = REPLAY.why_not(model, cache)
    if reason and device.type == "cuda" and not REPLAY.trusts(model, cache):  # where it costs the most
        note_once(
            "The model has a hook, or a class or method of your own, so no CUDA graph replays its steps. "
            "A class can allow that with `safe_to_replay = True`."
        )
    return reason


class Pending:
    """Tokens and their log-probabilities on their way to the host. Only `read` waits for them."""

    def __init__(self, token: Tensor, logprob: Tensor) -> None:
        self.on_device = token
        self._token, self._logprob = (x.to("cpu", non_blocking=x.is_cuda, copy=True) for x in (token, logprob))
        self._arrival = torch.cuda.current_stream(token.device).record_event() if token.is_cuda else None

    def read(self) -> tuple[Tensor, Tensor]:
        if self._arrival:
            self._arrival.synchronize()
        return self._token, self._logprob
