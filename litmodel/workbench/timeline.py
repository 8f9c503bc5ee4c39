"""Where the time goes: every moment belongs to the innermost operation that is running, or else to none.

    add_and_norm   ├──┤        ├─┤         so an operation's time leaves out that of those which it calls,
    rms_norm          ├────────┤           and the times add up to the whole
    outside      ├─┤             ├────┤

A backward pass runs the nodes of autograd's graph. Each node's time goes to the operation whose forward pass made it.
"""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _get_sequence_nr
from torch.profiler import record_function

from litmodel.ops import Work
from litmodel.ops.first_use import NO_BACKWARD
from litmodel.ops.observing import Call, observed_by
from litmodel.workbench.work import work_of

OUTSIDE = "outside any operation"


class Clock:
    """A GPU works behind the host's back, so this waits for the devices before it reads the time."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = [device for device in set(devices) if device.type != "cpu"]

    def now(self) -> float:
        for device in self._devices:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def seconds_of(self, step: Callable[[], object]) -> float:
        started = self.now()
        step()
        return self.now() - started


@dataclass(eq=False)
class Entry:
    """One pass of one call."""

    name: str
    backend: str = "torch"
    kernel: str | None = None
    reason: str | None = None
    work: Work | None = None
    seconds: float = 0.0
    calls_others: bool = False
    backward: "Entry | None" = None


class Timeline:
    """Its own bookkeeping is done with the clock stopped."""

    def __init__(self, clock: Clock) -> None:
        self.phases: dict[str, list[Entry]] = {}
        self._clock, self._since = clock, 0.0
        self._entries: list[Entry] = []  # of the phase that is under way
        self._running: list[Entry] = []  # the innermost is last
        # Autograd numbers its nodes as it makes them. From each of these numbers on, they were made by that entry.
        self._makers: list[tuple[int, Entry]] = []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outside = Entry(OUTSIDE, reason="only a function under @op can have a kernel")
        self._entries = self.phases[name] = [outside]
        self._running = [outside]
        with record_function(name), observed_by(self._observe):
            self._start_clock()
            yield
            self._stop_clock()

    def watch_backward(self, loss: Tensor) -> None:
        """Call it between the two passes. The backward pass must then run in this thread."""
        waiting: list[Any] = [loss.grad_fn]
        seen = {loss.grad_fn, None}
        while waiting:
            node = waiting.pop()
            _, maker = self._makers[bisect_right(self._makers, node._sequence_nr(), key=lambda pair: pair[0]) - 1]
            if maker.backward:
                node.register_prehook(lambda _, entry=maker.backward: self._before_node(entry))
                node.register_hook(lambda *_: self._after_node())
            following = {each for each, _ in node.next_functions} - seen
            seen |= following
            waiting += following

    def _before_node(self, entry: Entry) -> None:
        self._stop_clock()
        if not entry.seconds:  # a call may have made many nodes
            self._entries.append(entry)
        self._running.append(entry)
        self._start_clock()

    def _after_node(self) -> None:
        self._stop_clock()
        self._running.pop()
        self._start_clock()

    def _observe(self, call: Call, run: Callable[[], Any]) -> Any:
        self._stop_clock()
        caller, entry = self._running[-1], Entry(call.op.name)
        caller.calls_others = True
        self._running.append(entry)
        self._start_clock()
        try:
            result = run()
        except BaseException:  # this is how checkpointing cuts a recomputation short, so the call does not count
            self._running.pop()
            raise
        self._stop_clock()
        self._running.pop()
        _describe(entry, call, result)
        self._entries.append(entry)
        self._start_clock()
        return result

    def _start_clock(self) -> None:
        self._makers.append((_get_sequence_nr(), self._running[-1]))
        self._since = self._clock.now()

    def _stop_clock(self) -> None:
        self._running[-1].seconds += self._clock.now() - self._since


def _describe(entry: Entry, call: Call, result: Any) -> None:
    entry.backend, entry.reason = call.backend, call.reason()
    if call.kernel:
        _, module, function = call.kernel.identity
        file = call.kernel.fingerprint.is_ours or getattr(call.kernel.fingerprint.home, "__file__", None)
        entry.kernel = f"{Path(file).stem if isinstance(file, str) else module}.{function}"
    # If it called other operations, they may have done its work, and in their own time.
    has_own_work = not entry.calls_others or (call.kernel and call.op.count_work)
    entry.work, backward_work = work_of(call, result) if has_own_work else (None, None)
    entry.backward = replace(entry, work=backward_work, seconds=0.0)
    if call.kernel and call.is_forward_only:
        entry.backward = Entry(entry.name, reason=f"the {call.kernel.title} kernel {NO_BACKWARD}", work=backward_work)
