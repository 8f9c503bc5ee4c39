"""How fast a kernel is: against what the device can do, and against the best that PyTorch offers."""

import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from statistics import quantiles
from typing import Protocol

import torch

from litmodel.errors import LitModelError
from litmodel.ops import Case, Work
from litmodel.ops.backends import describe_error, references_only
from litmodel.workbench.suites import Suite, passes, step

_WARM_UPS = 3
_ROUNDS = 25
_COPY_BYTES = 2**30
_MATMUL_SIZE = 8192  # a CPU takes a quarter of this, and of the bytes
_HEAD_START = 4_000_000  # GPU cycles: about 2 ms

Step = Callable[[], object]


class Timer(Protocol):
    device: torch.device
    name: str
    backend: str  # whose kernels it times
    dtype: torch.dtype

    def __call__(self, step: Step) -> float: ...


class CudaTimer:
    """Times one call on the GPU's own clock, with a cold L2 cache and without the host's launch overhead."""

    backend, dtype = "triton", torch.bfloat16

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise LitModelError(
                "Timing Triton needs a CUDA GPU, as the interpreter's times say nothing about speed. "
                "Without one, use `litmodel kernels check` or `compile`. Only a native kernel can be timed here."
            )
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.name = torch.cuda.get_device_name(self.device)
        l2_bytes = torch.cuda.get_device_properties(self.device).L2_cache_size
        self._filler = torch.ones(l2_bytes, dtype=torch.float32, device=self.device)  # four times the cache

    def __call__(self, step: Step) -> float:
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

    def __call__(self, step: Step) -> float:
        """Seconds."""
        self._filler.sum()
        started = time.perf_counter()
        step()
        return time.perf_counter() - started


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median
    spread: float  # from the first quartile to the third, as a share of the median


@dataclass
class Measurement:
    """One pass of one case. If our kernel raised, `error` says why and there are no figures."""

    kernel: str
    case: str
    which: str
    error: str | None = None
    ours: Timing | None = None
    rate: float = 0
    unit: str = ""
    share_of_ceiling: float = 0
    baselines: dict[str, Timing] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # baselines that could not run, and why
    best_baseline: str | None = None
    speedup: float | None = None  # its time over ours

    @property
    def rate_as_text(self) -> str:
        return f"{self.rate:.{0 if self.rate >= 10 else 2}f} {self.unit}"


def measure_ceilings(timer: Timer, *, quick: bool = False) -> dict[str, float]:
    """The roofline, by unit: the rate of a large copy, counting the read and the write, and that of a large matmul.

    If `quick`, the sizes are halved and the rounds are few.
    """
    divisor = (4 if timer.backend == "native" else 1) * (2 if quick else 1)
    n_bytes, size = _COPY_BYTES // divisor, _MATMUL_SIZE // divisor
    source = torch.randn(n_bytes // 4, device=timer.device)
    a, b = torch.randn(2, size, size, dtype=timer.dtype, device=timer.device)
    steps: dict[str, Step] = {"copy": partial(torch.empty_like(source).copy_, source), "matmul": lambda: a @ b.T}
    timings = _race({name: _warmed(step) for name, step in steps.items()}, timer, 3 if quick else _ROUNDS)
    return {
        "GB/s": 2 * n_bytes / timings["copy"].seconds / 1e9,
        "TFLOP/s": 2 * size**3 / timings["matmul"].seconds / 1e12,
    }


def bench(suite: Suite, case: Case, timer: Timer, ceilings: dict[str, float]) -> list[Measurement]:
    """Time each pass of a case."""
    op, measurements, which = suite.kernel.op, [], "fwd"
    baselines = {"reference": op.plain} if case.baselines is None else case.baselines
    try:
        with references_only():
            for which, work in passes(suite.kernel, case).items():
                prepare = partial(step, op, case, which=which)
                m = Measurement(suite.name, case.label, which)
                steps = {"": _warmed(prepare(case.launcher or suite.kernel.function))}
                steps |= _prepare_baselines(baselines, prepare, m.skipped)
                measurements.append(_measure(m, steps, work, timer, ceilings))
    except Exception as error:  # the other cases are still worth the time
        measurements.append(Measurement(suite.name, case.label, which, error=describe_error(error)))
    return measurements


def _measure(
    m: Measurement, steps: dict[str, Step], work: Work, timer: Timer, ceilings: dict[str, float]
) -> Measurement:
    m.baselines = _race(steps, timer, _ROUNDS)
    m.ours = m.baselines.pop("")
    amount, m.unit = (work.flops / 1e12, "TFLOP/s") if work.flops else (work.bytes / 1e9, "GB/s")
    m.rate = amount / m.ours.seconds
    m.share_of_ceiling = m.rate / ceilings[m.unit]
    if m.baselines:
        m.best_baseline = min(m.baselines, key=lambda name: m.baselines[name].seconds)
        m.speedup = m.baselines[m.best_baseline].seconds / m.ours.seconds
    return m


def _prepare_baselines(
    baselines: Mapping[str, Callable], prepare: Callable, skipped: dict[str, str]
) -> dict[str, Step]:
    steps = {}
    for name, baseline in baselines.items():
        try:
            with warnings.catch_warnings(action="ignore"):  # before it refuses, SDPA warns about each of its back ends
                steps[name] = _warmed(prepare(baseline))
        except RuntimeError as error:  # no such back end on this GPU, or not enough memory
            skipped[name] = describe_error(error)
    return steps


def _warmed(step: Step) -> Step:
    """Compiling, loading and first allocations stay out of the figures."""
    for _ in range(_WARM_UPS):
        step()
    return step


def _race(steps: dict[str, Step], timer: Timer, n_rounds: int) -> dict[str, Timing]:
    """They take turns, so that a drifting clock speed falls on all alike."""
    rounds = [{name: timer(step) for name, step in steps.items()} for _ in range(n_rounds)]
    quartiles = {name: quantiles([times[name] for times in rounds]) for name in steps}
    return {name: Timing(median, (high - low) / median) for name, (low, median, high) in quartiles.items()}
