"""Choices that only a GPU's stopwatch can make, and what becomes of them with no GPU.

`is_faster` times a kernel against what it would replace. With no GPU, it has not been shown to be faster.

`@triton.autotune` times each of a kernel's configs and keeps the fastest. With no GPU there is nothing to time, and any
config may win on some card. So here it takes the config whose turn it is: the first, unless `for_each_config` runs.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

Result = TypeVar("Result")
Step = Callable[[], object]

_ROUNDS = 9
_HEAD_START = 8_000_000  # GPU cycles: about 4 ms

_verdicts: dict[Hashable, bool] = {}


def is_faster(ours: Step, theirs: Step, device: torch.device, shapes: Hashable) -> bool:
    """Whether `ours` beats `theirs`, which is found out once for these shapes. It loses if it returns None."""
    if torch.are_deterministic_algorithms_enabled():  # the two round differently, and a close race may go either way
        return False
    key = device, shapes
    if key not in _verdicts and (seconds := timer_for(device)):
        _verdicts[key] = False  # `theirs` may come back here to ask
        if ours() is not None:  # this first run compiles
            theirs()
            our_times, their_times = zip(*[(seconds(ours), seconds(theirs)) for _ in range(_ROUNDS)], strict=True)
            _verdicts[key] = median(our_times) < median(their_times)
    return _verdicts.get(key, False)


def timer_for(device: torch.device) -> Callable[[Step], float] | None:
    """What times a step as it would run in a CUDA graph, with cold weights. None unless a GPU is free to do that."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return None
    filler = torch.ones(torch.cuda.get_device_properties(device).L2_cache_size // 2, device=device, dtype=torch.float32)

    def seconds(step: Step) -> float:
        with torch.cuda.device(device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            filler.sum()  # twice the size of the L2 cache
            torch.cuda._sleep(_HEAD_START)  # meanwhile the host queues the step, so that Python's time is left out
            start.record()
            step()
            end.record()
            end.synchronize()
        return start.elapsed_time(end) / 1e3

    return seconds


@dataclass
class _Turn:
    index: int = 0
    n_configs: int = 1  # the most that any autotuner has had so far
    config: Any = None  # the one being launched


turn = _Turn()


@contextmanager
def untimed() -> Iterator[None]:
    """Within this block, an autotuned kernel is launched once, with one config."""
    with patch.object(Autotuner, "run", _run_one_config):
        yield


def for_each_config(action: Callable[[], Result]) -> list[Result]:
    """Repeat `action` until every config that it launches has had its turn. With no autotuner, that is once."""
    results = []
    with untimed(), patch.multiple(turn, index=0, n_configs=1):
        while turn.index < turn.n_configs:
            results.append(action())
            turn.index += 1
    return results


def _run_one_config(tuner: Any, *args: Any, **constants: Any) -> Any:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))  # pruning reads the arguments from here
    configs = list(tuner.prune_configs(constants))
    turn.n_configs = max(turn.n_configs, len(configs))
    first = turn.index % len(configs)
    for config in configs[first:] + configs[:first]:
        chosen = constants | config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook(tuner.nargs | chosen)
        try:
            with patch.object(turn, "config", config):
                return tuner.fn.run(*args, **chosen)
        except OutOfResources as error:  # the real autotuner, too, passes over a config that does not fit
            too_large = error
    raise too_large
