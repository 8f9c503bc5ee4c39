"""How many threads the CPU kernels use: no more than there are cores to run them.

Threads wait for each other after every matmul. If one has to share its core with another program, all of them stand
still whenever it is that program's turn, and fewer threads would be faster. No result depends on their number.
"""

import os
import time
from functools import cache
from typing import NamedTuple

import psutil
import torch

_LOOK_EVERY = 0.2  # seconds. The system counts a core's time in hundredths
_TOLERATED = 0.3  # the share of a core that other programs may take, before it is left to them


class _Usage(NamedTuple):
    """Seconds so far."""

    clock: float
    own: float  # of a core's time
    of_all: float  # that of every program, on the cores that we may use
    n_cores: int

    @staticmethod
    def now() -> "_Usage":
        cores = psutil.cpu_times(percpu=True)
        if hasattr(os, "sched_getaffinity"):
            cores = [cores[number] for number in os.sched_getaffinity(0) if number < len(cores)] or cores
        busy = sum(core.user + core.system for core in cores)
        if hasattr(cores[0], "nice") and psutil.Process().nice() > 0:  # otherwise, such programs give way to us
            busy += sum(core.nice for core in cores)
        return _Usage(time.monotonic(), time.process_time(), busy, len(cores))


_last = _Usage.now()
_n_free = _last.n_cores


def usable_threads() -> int:
    return min(torch.get_num_threads(), free_cores())


def free_cores() -> int:
    """Of those that this process may use, how many no other program has lately kept busy. It is at least 1."""
    global _last, _n_free
    if time.monotonic() - _last.clock > _LOOK_EVERY:
        before, _last = _last, _Usage.now()
        seconds, own, of_all, _ = (now - then for now, then in zip(_last, before, strict=True))
        was_idle = seconds > 2 * _LOOK_EVERY and own < seconds / 2  # what others did then says little about now
        if not was_idle:
            _n_free = max(1, int(_last.n_cores - (of_all - own) / seconds + _TOLERATED))
    return min(_n_free, allowed_cores())


@cache
def allowed_cores() -> int:
    """By the affinity mask, and by a container's quota, which PyTorch does not read."""
    from loky import cpu_count  # here, as a run on a GPU has no use for it

    return cpu_count()


def fit_torch_to_quota() -> None:
    if torch.get_num_threads() > allowed_cores():
        torch.set_num_threads(allowed_cores())
