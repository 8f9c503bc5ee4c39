"""Does a kernel give what its reference gives, forward and backward?"""

import inspect
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from litmodel.errors import LitModelError
from litmodel.ops import Case, Draw, Shortcut, Tolerance
from litmodel.ops.arguments import needs_grad, tensors_in
from litmodel.ops.backends import describe_error, references_only
from litmodel.ops.comparing import NO_RESULT, error_of, ordinary, run, without_autograd_if_need_be
from litmodel.ops.dispatch import Kernel
from litmodel.workbench.mismatch import describe_mismatch
from litmodel.workbench.sanitizer import Finding, Sanitizer, watched_by
from litmodel.workbench.suites import Suite, arguments_of, function_for, is_trained

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_SHORTCUT_LIMIT = 1e-4


@dataclass(frozen=True)
class Verdict:
    """The worst error of one pass. For tokens it is how many are wrong, and for a kernel that raised, infinite."""

    error: float
    limit: float
    raised: str | None = None
    mismatch: str | None = None  # where the error is, if it is over the limit
    findings: tuple[Finding, ...] = ()  # the sanitizer's

    @property
    def passed(self) -> bool:
        return self.error <= self.limit and not self.findings


Verdicts = dict[str, Verdict]  # on "fwd", and on "bwd" if the kernel has one. There are none if it declines the case


def check(suite: Suite, dtype: torch.dtype, device: torch.device | str, sanitize: bool = True) -> dict[str, Verdicts]:
    """By the label of each case."""
    draw = Draw(torch.device(device), dtype, suite.kernel.backend)
    if suite.kernel.backend != "triton":
        return _check_once(suite, draw, sanitize=False)
    from litmodel.ops.autotune import for_each_config  # it needs Triton, and the other back ends do not

    on_cpu = draw.device.type == "cpu"
    runs = for_each_config(lambda: _check_once(suite, draw, sanitize and on_cpu))
    if sanitize and not on_cpu:  # only the interpreter sees each access, so the cases run there too
        for label, verdicts in check(suite, dtype, "cpu").items():
            runs.append({label: {which: each for which, each in verdicts.items() if each.findings}})
    worst: dict[str, Verdicts] = {}  # an autotuned kernel is as good as its worst config
    for results in runs:
        for label, verdicts in results.items():
            known = worst.setdefault(label, {})
            known |= {which: _worse(known.get(which, new), new) for which, new in verdicts.items()}
    return worst


def _worse(one: Verdict, other: Verdict) -> Verdict:
    findings = tuple(dict.fromkeys(one.findings + other.findings))
    return replace(other if other.error > one.error else one, findings=findings)


def _check_once(suite: Suite, draw: Draw, sanitize: bool) -> dict[str, Verdicts]:
    results = {}
    try:
        for case in suite.cases(draw):
            results[case.label] = check_case(suite.kernel, case, draw.dtype, sanitize)
    except Exception as error:
        results["making its cases"] = {"fwd": Verdict(math.inf, 0, describe_error(error))}
    return results


def check_case(kernel: Kernel, case: Case, dtype: torch.dtype, sanitize: bool) -> Verdicts:
    sanitizer = Sanitizer(is_on=sanitize)
    try:
        with references_only(), torch.set_grad_enabled(is_trained(kernel, case)):
            verdicts = _compare(kernel, case, dtype, sanitizer)
    except Exception as error:  # a kernel that is being edited may raise anything
        verdicts = {"fwd": Verdict(math.inf, 0, describe_error(error))}
    for finding in sanitizer.findings:
        which = "bwd" if finding.is_backward and "bwd" in verdicts else "fwd"
        verdicts[which] = _worse(verdicts.get(which, Verdict(0, 0)), Verdict(0, 0, findings=(finding,)))
    return verdicts


def _compare(kernel: Kernel, case: Case, dtype: torch.dtype, sanitizer: Sanitizer) -> Verdicts:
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
    for x in tensors:
        sanitizer.add_input(x, may_change=id(x) in spoiled | written)
    with watched_by(sanitizer):
        function = without_autograd_if_need_be(function)
        ours = run(function, arguments, set(map(id, copied)), lay_out=lambda dy: sanitizer.add_input(lay_out(dy)))
    sanitizer.check_outputs(ours.results, ours.gradients)
    if not ours.results:
        return {}
    if ours.kinds != wanted.kinds:
        raise ValueError(f"it gave {', '.join(ours.kinds)}, not {', '.join(wanted.kinds)}")

    tolerance = case.tolerance
    after = {id(x): x.detach() for x in tensors} | dict(zip(map(id, copied), ours.arguments, strict=True))
    names = _names_of(kernel, arguments)
    results = ["the result"] if len(ours.results) == 1 else [f"result {i}" for i in range(len(ours.results))]
    forward = dict(zip(results, zip(ours.results, exact.results, strict=True), strict=True))
    for x, right in zip(tensors, exact.arguments, strict=True):
        if id(x) not in spoiled:
            forward[f"the argument {names[id(x)]}, after the call"] = after[id(x)], right
    verdicts = {"fwd": _judge(forward, dtype, tolerance, tolerance.forward)}
    trained = [f"the gradient of {names[id(x)]}" for x in tensors if needs_grad(x)]
    pairs = zip(trained, zip(ours.gradients, exact.gradients, strict=True), strict=True)
    if gradients := {name: pair for name, pair in pairs if pair[1] is not None}:
        backward = _judge(gradients, dtype, tolerance, tolerance.backward)
        if backward.passed or ours.has_own_backward:  # or else it is forward-only, and gets the reference's gradient
            verdicts["bwd"] = backward
    return verdicts


def _names_of(kernel: Kernel, arguments: tuple) -> dict[int, str]:
    """For the id of each tensor, the reference's parameter that holds it. No two get the same name."""
    parameters = list(inspect.signature(kernel.op.reference).parameters)
    names: dict[int, str] = {}
    for place, argument in enumerate(arguments):
        name = parameters[place] if len(parameters) == len(arguments) else f"number {place}"
        for i, x in enumerate(tensors_in(argument)):
            names.setdefault(id(x), name if x is argument else f"{name} (its tensor {i})")
    return names


def _amid_nan(x: Tensor) -> Tensor:
    return Draw(x.device, x.dtype).sliced().normal(*x.shape).copy_(x)


def _judge(pairs: dict[str, tuple[Any, Any]], dtype: torch.dtype, tolerance: Tolerance, n_eps: float) -> Verdict:
    """`pairs` has ours and the exact one, by a name for them."""
    tokens = {name: pair for name, pair in pairs.items() if not pair[1].is_floating_point()}
    errors: dict[str, float] = {name: int((ours != exact).sum()) for name, (ours, exact) in tokens.items()}
    error, limit = sum(errors.values()), 0.0  # tokens must be the very same
    if not error:
        errors = {name: _error(ours, exact, tolerance) for name, (ours, exact) in pairs.items()}
        error = max(errors.values(), default=0)
        limit = tolerance.fp32 if dtype == torch.float32 else n_eps * torch.finfo(dtype).eps
    if error <= limit:
        return Verdict(error, limit)
    worst = max(errors, key=lambda name: errors[name])
    return Verdict(error, limit, mismatch=describe_mismatch(worst, *pairs[worst], tolerance, limit))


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
