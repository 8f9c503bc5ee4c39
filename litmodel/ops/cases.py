"""What a function under `@f.cases` is given, and what it yields. `litmodel kernels` runs them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Pass = Literal["fwd", "bwd", "both"]


@dataclass(frozen=True)
class Draw:
    """Makes a case's tensors, on the device and in the dtype that are under test. The seed is always the same.

    `purpose` is for an operation whose cases differ by their use. "check" wants small and awkward shapes, "gpu" wants
    real ones to compile and to time, and "cpu" wants smaller real ones to time. "largest" wants the largest that the
    kernel should take: they get no memory and are never run, but the sanitizer looks for offsets that overflow there.
    """

    device: torch.device
    dtype: torch.dtype
    backend: str = "triton"
    purpose: Literal["check", "gpu", "cpu", "largest"] = "check"
    is_sliced: bool = False

    def normal(self, *shape: int) -> Tensor:
        if not self.is_sliced:
            return torch.randn(shape, dtype=self.dtype, device=self.device)
        around = torch.full([size + 1 for size in shape], torch.nan, dtype=self.dtype, device=self.device)
        return around[(slice(1, None),) * len(shape)].normal_()

    def ints(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def sliced(self) -> "Draw":
        """Its `normal` tensors have odd strides and lie amid NaN, so that a stray read shows."""
        return replace(self, is_sliced=True)

    def cases(self, make: Callable[..., "Case"], **by_purpose: Mapping[str, dict[str, Any]]) -> Iterator["Case"]:
        """From tables of options by label, one for each purpose: `make(draw, label, **options)` for each row."""
        for label, options in by_purpose.get(self.purpose, {}).items():
            own = {name: value for name, value in options.items() if name != "sliced"}
            yield make(self.sliced() if options.get("sliced") else self, label, **own)


class Work(NamedTuple):
    """The least that any kernel must do. Give the one that bounds the time."""

    bytes: int = 0  # each input read once, and each output written once
    flops: int = 0


def root_mean_square(exact: Tensor) -> Tensor:
    return exact.square().mean().sqrt()


class Tolerance(NamedTuple):
    """Limits on |ours - exact| / (|exact| + scale(exact)). The scale is there for sums whose terms nearly cancel."""

    forward: float = 2  # in fp16 and bf16, as a multiple of the dtype's eps. One rounding costs up to eps / 2
    backward: float = 2
    fp32: float = 1e-5
    scale: Callable[[Tensor], Tensor] = root_mean_square


@dataclass(frozen=True)
class Case:
    """One call of an operation. A plain tuple of arguments will do in its place, if the defaults suit."""

    label: str
    arguments: tuple
    # The passes to check, compile and time, and the work of each. By default, forward and backward, with every tensor
    # read once and every result written once.
    work: Mapping[Pass, Work] | None = None
    frozen: tuple[Tensor, ...] = ()  # tensors among the arguments that get no gradient
    tolerance: Tolerance = Tolerance()
    baselines: Mapping[str, Callable] | None = None  # what `bench` times beside the kernel. By default, the reference
    launcher: Callable | None = None  # to run in the kernel's place, as a way to set what the kernel chooses itself
    shared: tuple[Callable, ...] = ()  # functions that the kernel calls too, so an edit there is free


class Trial(NamedTuple):
    """One case of a shortcut."""

    label: str
    run: Callable[[bool], Any]  # gives the same tensors with the shortcut (True) and without it (False)
    skips: tuple[Callable, ...]  # the functions that it rests on, with all that they call
