"""Which rows and which learning rate each step gets. Both follow from the step's number, so resuming is exact."""

import math
import warnings
from functools import lru_cache

import numpy as np

from litmodel.train.settings import Run

_FEWEST_STEPS = 60  # by default a small file is repeated until the run has about this many


class Schedule:
    def __init__(self, run: Run, n_rows: int, default_lr: float) -> None:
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
        self.eval_interval = run.eval.interval or max(100, math.ceil(self.steps / 5))

    def rows(self, step: int) -> list[int]:
        """The rows of a step. Steps count from 1."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        return shuffled(self.n_rows, self.seed, epoch)[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()

    def lr(self, step: int) -> float:
        """A straight rise to the peak, then half a cosine down towards a tenth of it."""
        if step <= self.warmup:
            return self.peak_lr * step / self.warmup
        progress = (step - 1 - self.warmup) / (self.steps - self.warmup)
        return self.peak_lr * (0.1 + 0.9 * (1 + math.cos(math.pi * progress)) / 2)


@lru_cache(maxsize=1)
def shuffled(n: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed % 2**64, epoch]).permutation(n)
