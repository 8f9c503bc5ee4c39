"""What becomes of `@triton.autotune` with no GPU.

It times each of a kernel's configs and keeps the fastest. With no GPU there is nothing to time, and any
config may win on some card. So here it takes the config whose turn it is: the first, unless `for_each_config` runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest.mock import patch

from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

Result = TypeVar("Result")


@dataclass
class _Turn:
    index: int = 0
    n_configs: int = 1  # the most that any autotuner has had so far
    config: Any = None  # the one being launched


turn = _Turn()


@contextmanager
def untimed() -> Iterator[None]:
    """Within this block, an autotuned kernel is launched once, with one config."""
    with patch.object(Autotuner, "run", run_one_config):
        yield


def for_each_config(action: Callable[[], Result]) -> list[Result]:
    """Repeat `action` until every config that it launches has had its turn. With no autotuner, that is once."""
    results = []
    with untimed(), patch.multiple(turn, index=0, n_configs=1):
        while turn.index < turn.n_configs:
            results.append(action())
            turn.index += 1
    return results


def run_one_config(tuner: Any, *args: Any, **constants: Any) -> Any:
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
