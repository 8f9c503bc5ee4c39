"""What a kernel tells the workbench about itself: its inputs, its reference, its shapes and its baselines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from litmodel.kernels.dispatch import Kernels, Unchecked

Function = Callable[..., Tensor | tuple[Tensor, ...]]  # of a problem's inputs
Pass = Literal["fwd", "bwd", "both"]


class Draw(NamedTuple):
    """Makes a case's tensors, on the device and in the dtype that the command chose, and for its back end."""

    device: torch.device
    dtype: torch.dtype
    sliced: bool = False
    backend: str = "triton"

    @property
    def kernels(self) -> Kernels:
        """Give this to the model's lines, and their fast operation is the one under test."""
        return Unchecked(self.backend)

    def normal(self, *shape: int) -> Tensor:
        if not self.sliced:
            return torch.randn(shape, dtype=self.dtype, device=self.device)
        around = torch.full([size + 1 for size in shape], torch.nan, dtype=self.dtype, device=self.device)
        return around[(slice(1, None),) * len(shape)].normal_()

    def cache(self, *shape: int) -> Tensor:
        """Like `normal`, but the CPU kernels take only a contiguous cache, such as `make_kv_cache` makes."""
        return self.normal(*shape).contiguous() if self.backend == "native" else self.normal(*shape)

    def ints(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.as_tensor(values, dtype=dtype).to(self.device)


class Work(NamedTuple):
    """The least that any implementation must do. Give the one that bounds the time."""

    bytes: int = 0  # each input read once, and each output written once
    flops: int = 0


def root_mean_square(exact: Tensor) -> Tensor:
    return exact.nan_to_num().square().mean().sqrt()


class Tolerance(NamedTuple):
    """Limits on |ours - exact| / (|exact| + scale(exact)). The scale is there for sums whose terms nearly cancel."""

    forward: float = 2  # in fp16 and bf16, as a multiple of the dtype's eps. One rounding costs up to eps / 2
    backward: float = 2
    fp32: float = 1e-5
    scale: Callable[[Tensor], Tensor] = root_mean_square


@dataclass(frozen=True)
class Problem:
    """One call of a kernel, and other ways to get the same answer."""

    inputs: Sequence[Tensor]  # in floating point; the functions hold the rest, such as lengths and ids
    kernel: Function
    reference: Function  # the model's own PyTorch lines, which get the inputs in fp64
    work: dict[Pass, Work]  # the passes to compile and time. With any but "fwd", gradients are checked too
    baselines: dict[str, Function] = field(default_factory=dict)
    tolerance: Tolerance = Tolerance()

    @property
    def differentiable(self) -> bool:
        return set(self.work) != {"fwd"}

    def step(self, function: Function, which: Pass) -> Callable[[], object]:
        """A call that runs just this pass of `function`, as often as it is asked to."""
        if which == "fwd":
            return lambda: function(*self.inputs)
        leaves = [x.detach().requires_grad_() for x in self.inputs]
        outputs = as_tuple(function(*leaves))
        upstream = [torch.randn_like(y) for y in outputs]
        if which == "bwd":
            return lambda: torch.autograd.grad(outputs, leaves, upstream, retain_graph=True)
        return lambda: torch.autograd.grad(function(*leaves), leaves, upstream)


class Case:
    """A labelled recipe, `make(draw, **options)`. If `sliced`, its tensors lie amid NaN, with odd strides."""

    def __init__(self, label: str, make: Callable[..., Problem], sliced: bool = False, **options: Any) -> None:
        self.label, self.make, self.sliced, self.options = label, make, sliced, options

    def build(
        self, device: torch.device | str, dtype: torch.dtype = torch.bfloat16, backend: str = "triton"
    ) -> Problem:
        torch.manual_seed(0)  # so that a failure comes back when its kernel is run alone
        problem = self.make(Draw(torch.device(device), dtype, self.sliced, backend), **self.options)
        if backend == "native":  # the CPU kernels have no backward pass
            return replace(problem, work={"fwd": problem.work["fwd"]})
        return problem


class Cases(NamedTuple):
    edge: Sequence[Case]  # for `check`: small, and never a whole number of tiles
    real: Sequence[Case]  # for `compile`, and for `bench` on a GPU
    laptop: Sequence[Case] = ()  # for `bench` on a CPU


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
