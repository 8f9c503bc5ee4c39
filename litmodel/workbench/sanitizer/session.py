"""One call of an operation, forward and backward: what it may change, and what it has yet to write."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch._C import _current_graph_task_id

from litmodel.workbench.mismatch import pattern_of
from litmodel.workbench.sanitizer.findings import Finding, Kind, Line, is_machinery

_ALLOCATORS: list[tuple[object, str]] = [(torch, name) for name in ("empty", "empty_like", "empty_strided")]
_ALLOCATORS += [(Tensor, name) for name in ("new_empty", "new_empty_strided")]
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes


def storage_of(x: Tensor) -> int:
    """A key that all the views of one block of memory share."""
    return x.untyped_storage().data_ptr()


def bytes_of(x: Tensor) -> np.ndarray:
    """All of its storage, and not a copy."""
    return torch.tensor([], dtype=torch.uint8).set_(x.untyped_storage()).numpy()


def view_like(x: Tensor, flags: np.ndarray) -> Tensor:
    """From a flag for each byte of x's storage, those of x's own elements, as (*x.shape, bytes of an element)."""
    width = x.element_size()
    strides = [stride * width for stride in x.stride()]
    return torch.from_numpy(flags).as_strided((*x.shape, width), (*strides, 1), int(x.storage_offset()) * width)


def poison(x: Tensor) -> None:
    """Fresh memory often holds the last run's right answer, which would hide an output that is never written."""
    if x.is_floating_point() and x.element_size() > 1:
        bits = _INTEGERS[x.element_size()]
        x.view(bits).fill_(torch.iinfo(bits).max - 2)  # a NaN unlike those that arithmetic makes
    elif x.is_floating_point() or x.is_complex():
        x.fill_(math.nan)
    else:
        x.fill_(1 if x.dtype == torch.bool else torch.iinfo(x.dtype).max)


class Allocation:
    """Memory from `torch.empty`, which has just been poisoned."""

    def __init__(self, x: Tensor, line: Line) -> None:
        self.tensor, self.line = x, line  # while it is held, no other tensor can get its address
        self.name: str | None = None  # that of the last kernel's parameter for it
        self._n_writes, self._poison = x._version, bytes_of(x)[: x.element_size()].copy()
        self._unwritten = np.ones(x.untyped_storage().nbytes(), bool)

    def unwritten(self) -> np.ndarray:
        """A flag for each byte. Kernels clear those that they store to, and what PyTorch wrote has lost its poison."""
        width = len(self._poison)
        if width == 1 and self.tensor._version != self._n_writes:  # one byte may well be the poison by chance
            self._unwritten[:] = False
        is_poison = bytes_of(self.tensor).view(f"V{width}") == self._poison.view(f"V{width}")
        self._unwritten &= is_poison.repeat(width)
        return self._unwritten


class Sanitizer:
    """When it is off, it only poisons fresh memory."""

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self.findings: list[Finding] = []
        self.allocations: dict[int, Allocation] = {}  # by storage
        self._inputs: dict[int, list[tuple[Tensor, bool]]] = defaultdict(list)

    def report(self, kind: Kind, lines: tuple[Line, ...], what: str, cure: str) -> None:
        finding = Finding(kind, lines, what, cure, is_backward=_current_graph_task_id() != -1)
        if finding not in self.findings and not finding.is_meant:
            self.findings.append(finding)

    def add_input(self, x: Tensor, may_change: bool = False) -> Tensor:
        if self.is_on and x.numel():
            self._inputs[storage_of(x)].append((x, may_change))
        return x

    def read_only(self, x: Tensor) -> np.ndarray | None:
        """For each byte of x's storage, whether it must stay as it is. None if no input lies there."""
        if not (inputs := self._inputs.get(storage_of(x))):
            return None
        flags = np.zeros(x.untyped_storage().nbytes(), bool)
        for each, may_change in sorted(inputs, key=lambda pair: pair[1]):  # where two overlap, it may change
            view_like(each, flags).numpy()[...] = not may_change
        return flags

    @contextmanager
    def watching_allocations(self) -> Iterator[None]:
        with ExitStack() as patches:
            for owner, name in _ALLOCATORS:
                patches.enter_context(patch.object(owner, name, self._poisoning(getattr(owner, name))))
            yield

    def _poisoning(self, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def make_and_poison(*args: Any, **kwargs: Any) -> Tensor:
            x = make(*args, **kwargs)
            poison(x.detach())
            if self.is_on and x.is_cpu and x.numel():
                caller = sys._getframe(1)
                while is_machinery(caller.f_code.co_filename) and caller.f_back:
                    caller = caller.f_back
                self.allocations[storage_of(x)] = Allocation(
                    x.detach(), Line(caller.f_code.co_filename, caller.f_lineno)
                )
            return x

        return make_and_poison

    def check_outputs(self, results: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        for x in (*results, *gradients):
            allocation = None if x is None else self.allocations.get(storage_of(x))
            if x is None or allocation is None or not (missed := view_like(x, allocation.unwritten()).any(-1)).any():
                continue
            first = f"{allocation.name or 'this output'}{missed.nonzero()[0].tolist()}"
            what = f"No program stores {first}, and yet it is returned. Unwritten: {pattern_of(missed)}."
            cure = "See that the grid and the masks cover all of it, or start from torch.zeros."
            self.report("unwritten", (allocation.line,), what, cure)
