"""Tell the user when kernels are being compiled, and count the time, so that a reported speed can leave it out."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_announced: set[str] = set()
_durations: list[float] = []


@contextmanager
def compiling(what: str) -> Iterator[None]:
    """Wrap one compilation. Each `what`, such as "the CPU kernels", is announced once in a process."""
    if what not in _announced:
        _announced.add(what)
        print(f"Compiling {what}. Later runs will find them cached.", file=sys.stderr, flush=True)
    started = time.perf_counter()
    try:
        yield
    finally:
        _durations.append(time.perf_counter() - started)


def seconds_compiling() -> float:
    """In this process, so far."""
    return sum(_durations)
