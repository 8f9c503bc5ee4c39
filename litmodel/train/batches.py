"""Which examples and which learning rate each step gets, and how the examples are packed into tensors."""

import math
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from litmodel.data.examples import Example
from litmodel.train.settings import RunArgs

_FEWEST_STEPS = 60  # by default a small file is repeated until the run has about this many
_PACK_TOKENS = 2048  # the size of a micro-batch where none is given in rows


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Example: ...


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
        self.eval_interval = run.eval.interval or max(100, math.ceil(self.steps / 5))

    def batch(self, step: int) -> list[int]:
        """The indices of a step's examples. Steps count from 1."""
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        start = number * self.batch_size
        return shuffled(self.n_rows, self.seed, epoch)[start : start + self.batch_size].tolist()

    def lr(self, step: int) -> float:
        """A straight rise to the peak, then half a cosine down towards a tenth of it."""
        if step <= self.warmup:
            return self.peak_lr * step / self.warmup
        progress = (step - 1 - self.warmup) / (self.steps - self.warmup)
        return self.peak_lr * (0.1 + 0.9 * (1 + math.cos(math.pi * progress)) / 2)


@lru_cache(maxsize=1)
def shuffled(n: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed % 2**64, epoch]).permutation(n)


class Pack(NamedTuple):
    """One micro-batch: examples end to end, with no padding."""

    idx: Tensor  # (1, N) token ids
    cu_seqlens: Tensor  # (examples + 1,) where each example starts: attention never crosses these
    logits_at: Tensor  # (targets,) the tokens after which a target comes
    targets: Tensor  # (targets,)

    @staticmethod
    def of(examples: list[Example], device: torch.device) -> "Pack":
        # Token t predicts token t + 1, so an example's last token is no input and its first is no target.
        inputs = np.concatenate([ids[:-1] for ids, _ in examples])
        following = np.concatenate([ids[1:] for ids, _ in examples])
        logits_at = np.flatnonzero(np.concatenate([is_target[1:] for _, is_target in examples]))
        cu_seqlens = np.cumsum([0, *(len(ids) - 1 for ids, _ in examples)])
        arrays = inputs[None], cu_seqlens, logits_at, following[logits_at]
        return Pack(*(torch.from_numpy(array.astype(np.int64)).to(device, non_blocking=True) for array in arrays))


def micro_batches(examples: Iterable[Example], size: int | None) -> Iterator[list[Example]]:
    """`size` examples at a time or, without one, as many as fit a budget of tokens."""
    group: list[Example] = []
    n_tokens = 0
    for ids, is_target in examples:
        is_full = len(group) == size if size else n_tokens + len(ids) > _PACK_TOKENS
        if group and is_full:
            yield group
            group, n_tokens = [], 0
        group.append((ids, is_target))
        n_tokens += len(ids)
    if group:
        yield group


def count_targets(examples: Iterable[Example]) -> int:
    return sum(int(is_target.sum()) for _, is_target in examples)
