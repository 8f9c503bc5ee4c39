"""Which examples and which learning rate each step gets, and how they divide into micro-batches."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from litmodel.train.settings import RunArgs

_FEWEST_STEPS = 60  # by default a small file is repeated until the run has about this many
PACK_TOKENS = 2048  # the size of a micro-batch where none is given in rows


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Schedule:
    """A step's examples and its learning rate both follow from its number, so resuming is exact."""

    def __init__(self, run: RunArgs, n_rows: int, default_lr: float) -> None:
        args = run.train
        self.seed, self.n_rows = run.seed, n_rows
        self.batch_size = args.global_batch_size or (8 if n_rows < 1000 else 16)
        self.steps_per_epoch = math.ceil(n_rows / self.batch_size)  # an epoch's last batch may be short
        if args.epochs is None:
            epochs = min(10, math.ceil(_FEWEST_STEPS / self.steps_per_epoch))
            self.steps = args.max_steps or epochs * self.steps_per_epoch
        else:
            self.steps = args.epochs * self.steps_per_epoch
            self.steps = min(self.steps, args.max_steps or self.steps)

        self.peak_lr = args.lr or default_lr
        self.warmup = min(self.steps // 10, 100) if args.lr_warmup_steps is None else args.lr_warmup_steps
        if self.warmup > self.steps:
            self.warmup = self.steps // 2
            too_long = f"train.lr_warmup_steps is {args.lr_warmup_steps}, but the run has {self.steps} steps"
            warnings.warn(f"{too_long}. Warming up over {self.warmup}.", stacklevel=2)
        self.save_interval = args.save_interval or max(100, math.ceil(self.steps / 5))
        self.eval_interval = run.eval.interval or math.ceil(self.steps / 5)

    def validates_after(self, step: int) -> bool:
        return step == self.steps or step % self.eval_interval == 0

    def batch(self, step: int) -> list[int]:
        """The indices of a step's examples. Steps count from 1."""
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        start = number * self.batch_size
        return shuffled(self.n_rows, self.seed, epoch)[start : start + self.batch_size].tolist()

    def lr(self, step: int, peak: float | None = None) -> float:
        """A straight rise to the peak, then half a cosine down towards a tenth of it."""
        peak = self.peak_lr if peak is None else peak
        if step <= self.warmup:
            return peak * step / self.warmup
        progress = (step - 1 - self.warmup) / (self.steps - self.warmup)
        return peak * (0.1 + 0.9 * (1 + math.cos(math.pi * progress)) / 2)


@lru_cache(maxsize=1)
def shuffled(n: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed % 2**64, epoch]).permutation(n)


def micro_batches(items: Iterable[Any], size: int | None, n_tokens_in: Callable[[Any], int]) -> Iterator[list[Any]]:
    """`size` items at a time or, without one, as many as fit a budget of tokens."""
    group: list[Any] = []
    n_tokens = 0
    for item in items:
        is_full = len(group) == size if size else n_tokens + n_tokens_in(item) > PACK_TOKENS
        if group and is_full:
            yield group
            group, n_tokens = [], 0
        group.append(item)
        n_tokens += n_tokens_in(item)
    if group:
        yield group
