"""Does a kernel give what its reference gives, forward and backward?"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from litmodel.errors import LitModelError
from litmodel.ops import Case, Draw, Shortcut, Tolerance
from litmodel.ops.arguments import tensors_in
from litmodel.ops.backends import describe_error, references_only
from litmodel.ops.comparing import NO_RESULT, error_of, ordinary, run, without_autograd_if_need_be
from litmodel.ops.dispatch import Kernel
from litmodel.workbench.suites import Suite, arguments_of, function_for, is_trained

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_SHORTCUT_LIMIT = 1e-4
_ALLOCATORS: list[tuple[object, str]] = [(torch, name) for name in ("empty", "empty_like", "empty_strided")]
_ALLOCATORS += [(Tensor, name) for name in ("new_empty", "new_empty_strided")]


@dataclass(frozen=True)
class Verdict:
    """The worst error of one pass. For tokens it is how many are wrong, and for a kernel that raised, infinite."""

    error: float
    limit: float
    raised: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


Verdicts = dict[str, Verdict]  # on "fwd", and on "bwd" if the kernel has one. There are none if it declines the case


def check(suite: Suite, dtype: torch.dtype, device: torch.device | str) -> dict[str, Verdicts]:
    """By the label of each case."""
    draw = Draw(torch.device(device), dtype, suite.kernel.backend)
    if suite.kernel.backend != "triton":
        return _check_once(suite, draw)
    from litmodel.ops.autotune import for_each_config  # it needs Triton, and the other back ends do not

    worst: dict[str, Verdicts] = {}  # an autotuned kernel is as good as its worst config
    for results in for_each_config(lambda: _check_once(suite, draw)):
        for label, verdicts in results.items():
            known = worst.setdefault(label, {})
            known |= {
                which: new for which, new in verdicts.items() if which not in known or new.error > known[which].error
            }
    return worst


def _check_once(suite: Suite, draw: Draw) -> dict[str, Verdicts]:
    results = {}
    try:
        for case in suite.cases(draw):
            results[case.label] = check_case(suite.kernel, case, draw.dtype)
    except Exception as error:
        results["making its cases"] = {"fwd": Verdict(math.inf, 0, describe_error(error))}
    return results


def check_case(kernel: Kernel, case: Case, dtype: torch.dtype) -> Verdicts:
    try:
        with references_only(), torch.set_grad_enabled(is_trained(kernel, case)):
            return _compare(kernel, case, dtype)
    except Exception as error:  # a kernel that is being edited may raise anything
        return {"fwd": Verdict(math.inf, 0, describe_error(error))}


def _compare(kernel: Kernel, case: Case, dtype: torch.dtype) -> Verdicts:
    arguments = arguments_of(kernel.op, case, torch.is_grad_enabled())
    if (function := function_for(kernel, case, arguments)) is None:
        return {}
    # The reference gets copies. The kernel gets the case's own tensors, with whatever lies around them.
    tensors = tensors_in(arguments)
    with torch.no_grad():
        wanted = run(kernel.op.plain, arguments, set(map(id, tensors)))
    if not wanted.results:
        raise LitModelError(NO_RESULT)
    exact = run(kernel.op.plain, arguments, set(map(id, tensors)), exactly=True)
    spoiled = set() if kernel.overwritten is None else {id(arguments[kernel.overwritten])}
    written = {id(x) for x, after in zip(tensors, wanted.arguments, strict=True) if error_of(after, x.detach(), 1.0)}
    copied = [x for x in tensors if x.requires_grad and id(x) in spoiled | written]  # autograd forbids writing to these
    lay_out = Tensor.contiguous if all(x.is_contiguous() for x in tensors) else _amid_nan
    with _poisoned_memory():
        ours = run(without_autograd_if_need_be(function), arguments, set(map(id, copied)), lay_out=lay_out)
    if not ours.results:
        return {}
    if ours.kinds != wanted.kinds:
        raise ValueError(f"it gave {', '.join(ours.kinds)}, not {', '.join(wanted.kinds)}")

    tolerance = case.tolerance
    after = {id(x): x.detach() for x in tensors} | dict(zip(map(id, copied), ours.arguments, strict=True))
    left = [(after[id(x)], right) for x, right in zip(tensors, exact.arguments, strict=True) if id(x) not in spoiled]
    forward = [*zip(ours.results, exact.results, strict=True), *left]
    verdicts = {"fwd": _judge(forward, dtype, tolerance, tolerance.forward)}
    if gradients := [pair for pair in zip(ours.gradients, exact.gradients, strict=True) if pair[1] is not None]:
        backward = _judge(gradients, dtype, tolerance, tolerance.backward)
        if backward.passed or ours.has_own_backward:  # or else it is forward-only, and gets the reference's gradient
            verdicts["bwd"] = backward
    return verdicts


def _amid_nan(x: Tensor) -> Tensor:
    return Draw(x.device, x.dtype).sliced().normal(*x.shape).copy_(x)


@contextmanager
def _poisoned_memory() -> Iterator[None]:
    """Fresh memory often holds the last run's right answer, which would hide an output that is never written."""

    def poisoned(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def make_and_fill(*args: Any, **kwargs: Any) -> Tensor:
            x = make(*args, **kwargs)
            x.detach().fill_(
                math.nan if x.is_floating_point() else 1 if x.dtype == torch.bool else torch.iinfo(x.dtype).max
            )
            return x

        return make_and_fill

    with ExitStack() as patches:
        for owner, name in _ALLOCATORS:
            patches.enter_context(patch.object(owner, name, poisoned(getattr(owner, name))))
        yield


def _judge(pairs: list[tuple[Any, Any]], dtype: torch.dtype, tolerance: Tolerance, n_eps: float) -> Verdict:
    if n_wrong := sum(int((ours != exact).sum()) for ours, exact in pairs if not exact.is_floating_point()):
        return Verdict(n_wrong, 0)  # tokens must be the very same
    limit = tolerance.fp32 if dtype == torch.float32 else n_eps * torch.finfo(dtype).eps
    return Verdict(max((_error(ours, exact, tolerance) for ours, exact in pairs), default=0), limit)


def _error(ours: Tensor | None, exact: Tensor, tolerance: Tolerance) -> float:
    if ours is None:
        return math.inf
    error = error_of(ours, exact, 1.0)
    if error in (0, math.inf):  # no scale would change that
        return error
    return error_of(ours, exact, ordinary(exact).abs() + tolerance.scale(ordinary(exact)))


@contextmanager
def on_trial(shortcut: Shortcut) -> Iterator[dict[str, set[str]]]:
    """Within this block it is always allowed, and the dict gathers what it is used with."""
    used_with: dict[str, set[str]] = {"classes": set(), "settings": set()}
    with patch.object(shortcut, "on_trial", used_with), warnings.catch_warnings(action="ignore"):
        yield used_with


def check_shortcut(shortcut: Shortcut) -> tuple[dict[str, Verdict], dict[str, list[str]]]:
    """Does each of its trials give the same with it and without it? Also, the classes and settings that it knows."""
    verdicts = {}
    known = {"classes": set(), "settings": set(shortcut.fingerprint.record.get("settings", ()))}
    torch.manual_seed(0)
    for trial in (trial for make in shortcut.case_makers for trial in make()):
        try:
            with on_trial(shortcut) as used_with:
                results = tensors_in(trial.run(True))
                known = {kind: names | used_with[kind] for kind, names in known.items()}
                if not used_with["classes"]:
                    raise LitModelError("the shortcut was not taken, so this trial shows nothing")
                pairs = list(zip(results, tensors_in(trial.run(False)), strict=True))
            error = max(error_of(ours, plain, plain.abs().max().item()) for ours, plain in pairs)
            verdicts[trial.label] = Verdict(error, _SHORTCUT_LIMIT)
        except Exception as error:  # an edited layer may now read what the shortcut does not keep in step
            verdicts[trial.label] = Verdict(math.inf, 0, describe_error(error))
    return verdicts, {kind: sorted(names) for kind, names in known.items()}
