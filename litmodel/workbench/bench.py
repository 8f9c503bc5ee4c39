"""How fast a kernel is: against what the device can do, and against the best that PyTorch offers."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from statistics import quantiles
from typing import Protocol

import torch

from litmodel.kernels.probes import describe
from litmodel.workbench.case import Case, Function, Pass, Problem

_WARM_UPS = 3
_ROUNDS = 25
_COPY_BYTES = 2**30
_MATMUL_SIZE = 8192  # a CPU takes a quarter of this, and of the bytes

Step = Callable[[], object]


class Timer(Protocol):
    device: torch.device
    name: str
    backend: str  # whose kernels it times
    dtype: torch.dtype

    def __call__(self, step: Step) -> float: ...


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
    rivals: dict[str, Timing] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # rivals that could not run, and why
    best_rival: str | None = None
    speedup: float | None = None  # its time over ours

    @property
    def rate_as_text(self) -> str:
        return f"{self.rate:.{0 if self.rate >= 10 else 2}f} {self.unit}"


def measure_ceilings(timer: Timer) -> dict[str, float]:
    """What this device reaches, by unit: in a large copy, counting the read and the write, and a large product."""
    shrink = 4 if timer.backend == "native" else 1
    n_bytes, size = _COPY_BYTES // shrink, _MATMUL_SIZE // shrink
    source = torch.randn(n_bytes // 4, device=timer.device)
    a, b = torch.randn(2, size, size, dtype=timer.dtype, device=timer.device)
    steps: dict[str, Step] = {"copy": partial(torch.empty_like(source).copy_, source), "product": lambda: a @ b.T}
    timings = _race({name: _warmed(step) for name, step in steps.items()}, timer)
    return {
        "GB/s": 2 * n_bytes / timings["copy"].seconds / 1e9,
        "TFLOP/s": 2 * size**3 / timings["product"].seconds / 1e12,
    }


def bench(kernel: str, case: Case, timer: Timer, ceilings: dict[str, float]) -> Iterator[Measurement]:
    """Time each pass of a case."""
    which = "fwd"
    try:
        problem = case.build(timer.device, timer.dtype, timer.backend)
        for which in problem.work:
            yield _measure(Measurement(kernel, case.label, which), problem, which, timer, ceilings)
    except Exception as error:  # the other cases are still worth the time
        yield Measurement(kernel, case.label, which, error=describe(error))


def _measure(m: Measurement, problem: Problem, which: Pass, timer: Timer, ceilings: dict[str, float]) -> Measurement:
    steps = {"": _warmed(problem.step(problem.kernel, which))}
    for name, rival in problem.rivals.items():
        try:
            steps[name] = _prepare_rival(problem, rival, which)
        except RuntimeError as error:  # no such back end on this GPU, or not enough memory
            m.skipped[name] = describe(error)
    m.rivals = _race(steps, timer)
    m.ours = m.rivals.pop("")

    work = problem.work[which]
    amount, m.unit = (work.flops / 1e12, "TFLOP/s") if work.flops else (work.bytes / 1e9, "GB/s")
    m.rate = amount / m.ours.seconds
    m.share_of_ceiling = m.rate / ceilings[m.unit]
    if m.rivals:
        m.best_rival = min(m.rivals, key=lambda name: m.rivals[name].seconds)
        m.speedup = m.rivals[m.best_rival].seconds / m.ours.seconds
    return m


def _prepare_rival(problem: Problem, rival: Function, which: Pass) -> Step:
    with warnings.catch_warnings(action="ignore"):  # before it refuses, SDPA warns about each of its back ends
        return _warmed(problem.step(rival, which))


def _warmed(step: Step) -> Step:
    """Compiling, loading and first allocations stay out of the figures."""
    for _ in range(_WARM_UPS):
        step()
    return step


def _race(steps: dict[str, Step], timer: Timer) -> dict[str, Timing]:
    """They take turns, so that a drifting clock speed falls on all alike."""
    rounds = [{name: timer(step) for name, step in steps.items()} for _ in range(_ROUNDS)]
    quartiles = {name: quantiles([times[name] for times in rounds]) for name in steps}
    return {name: Timing(median, (high - low) / median) for name, (low, median, high) in quartiles.items()}
