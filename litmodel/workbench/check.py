"""Does a kernel give what the model's PyTorch lines give, forward and backward?"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from litmodel.kernels.dispatch import Declined
from litmodel.kernels.probes import describe
from litmodel.workbench.case import Case, Draw, Problem, Tolerance, as_tuple

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

_new_empty = Tensor.new_empty


@dataclass(frozen=True)
class Verdict:
    """The worst error of one pass. For tokens it is how many are wrong, and for a kernel that raised, infinite."""

    error: float
    limit: float
    raised: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def check(case: Case, dtype: torch.dtype, device: torch.device | str, backend: str = "triton") -> dict[str, Verdict]:
    """A verdict on "fwd" and, if the kernel has gradients, on "bwd". There is none if it declines these inputs."""
    if backend != "triton":
        return _check_once(case, dtype, torch.device(device), backend)
    from litmodel.kernels.autotune import for_each_config  # it needs Triton, and the other back ends do not

    worst: dict[str, Verdict] = {}  # an autotuned kernel is as good as its worst config
    with _direct_launches(torch.device(device)):
        for verdicts in for_each_config(lambda: _check_once(case, dtype, torch.device(device), backend)):
            for which, verdict in verdicts.items():
                if which not in worst or verdict.error > worst[which].error:
                    worst[which] = verdict
    return worst


def _check_once(case: Case, dtype: torch.dtype, device: torch.device, backend: str) -> dict[str, Verdict]:
    verdicts: dict[str, Verdict] = {}
    try:
        with patch.object(Tensor, "new_empty", _poisoned):
            _compare(case.build(device, dtype, backend), dtype, case.sliced, verdicts)
    except Declined:
        pass
    except Exception as error:  # a kernel that is being edited may raise anything
        verdicts["bwd" if verdicts else "fwd"] = Verdict(math.inf, 0, describe(error))
    return verdicts


def _direct_launches(device: torch.device) -> AbstractContextManager:
    """Lets a kernel be started as `kernel[grid](...)`, which on a GPU needs no help."""
    if device.type != "cpu":
        return nullcontext()
    from litmodel.kernels.interpreter import interpreting  # a GPU run should not depend on the interpreter

    return interpreting()


def _poisoned(like: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Fresh memory often holds the last run's right answer, which would hide an output that is never written."""
    x = _new_empty(like, *args, **kwargs)
    return x.fill_(math.nan if x.is_floating_point() else torch.iinfo(x.dtype).max)


def _compare(problem: Problem, dtype: torch.dtype, sliced: bool, verdicts: dict[str, Verdict]) -> None:
    """Fills `verdicts` in as it goes, so that the forward pass's outlives a backward pass that raises."""
    ours = [x.detach().requires_grad_(problem.differentiable) for x in problem.inputs]
    theirs = [x.double().requires_grad_(problem.differentiable) for x in problem.inputs]
    outputs, expected = as_tuple(problem.kernel(*ours)), as_tuple(problem.reference(*theirs))
    tolerance = problem.tolerance
    for y, exact in zip(outputs, expected, strict=True):
        wanted = dtype if exact.dtype == torch.float64 else exact.dtype  # a loss is always fp32, and a token int64
        if (y.shape, y.dtype) != (exact.shape, wanted):
            raise ValueError(f"it gave {y.dtype} {tuple(y.shape)}, not {wanted} {tuple(exact.shape)}")
    verdicts["fwd"] = _judge(outputs, expected, dtype, tolerance, tolerance.forward)
    if problem.differentiable:
        upstream = [Draw(y.device, y.dtype, sliced).normal(*y.shape) for y in outputs]
        gradients = torch.autograd.grad(outputs, ours, upstream)
        upstream = [dy.to(y) for dy, y in zip(upstream, expected, strict=True)]
        exact_gradients = torch.autograd.grad(expected, theirs, upstream)
        verdicts["bwd"] = _judge(gradients, exact_gradients, dtype, tolerance, tolerance.backward)


def _judge(
    results: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype, tolerance: Tolerance, n_eps: float
) -> Verdict:
    errors = [_error(ours.detach(), exact.detach(), tolerance) for ours, exact in zip(results, expected, strict=True)]
    limit = tolerance.fp32 if dtype == torch.float32 else n_eps * torch.finfo(dtype).eps
    return Verdict(max(errors), limit if expected[0].is_floating_point() else 0)


def _error(ours: Tensor, exact: Tensor, tolerance: Tolerance) -> float:
    if not exact.is_floating_point() or exact.numel() == 0:
        return int((ours != exact).sum())
    error = (ours - exact).abs() / (exact.abs() + tolerance.scale(exact))
    same = (ours == exact) | (ours.isnan() & exact.isnan())  # NaN is right only in a cache's unused slots
    return error.masked_fill(error.isnan(), math.inf).masked_fill(same, 0).max().item()
