"""What there is to check: litmodel's own operations, or those of a user's file."""

from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from litmodel import kernels
from litmodel.errors import LitModelError
from litmodel.files import import_file
from litmodel.ops import Case, Draw, Op, Shortcut
from litmodel.ops.arguments import map_tensors, tensors_in
from litmodel.ops.backends import TITLES, why_unavailable
from litmodel.ops.cases import Pass, Work
from litmodel.ops.comparing import has_own_backward
from litmodel.ops.dispatch import OPS, Kernel
from litmodel.ops.shortcuts import SHORTCUTS


class Suite(NamedTuple):
    """One kernel, and one of the functions that make cases for its operation."""

    kernel: Kernel
    make_cases: Callable[[Draw], Iterable]

    @property
    def name(self) -> str:
        """That of the function, or of the operation if the function is just called `cases`."""
        return self.kernel.op.name if self.make_cases.__name__ == "cases" else self.make_cases.__name__

    @property
    def title(self) -> str:
        return f"{TITLES[self.kernel.backend]} {self.name}"

    def cases(self, draw: Draw) -> Iterator[Case]:
        torch.manual_seed(0)  # so that a failure comes back when its kernel is run alone
        for number, case in enumerate(self.make_cases(draw), start=1):
            if not isinstance(case, Case):
                arguments = case if isinstance(case, tuple) else (case,)
                shapes = " x ".join(map(str, next((x.shape for x in tensors_in(arguments)), ())))
                case = Case(f"{number}: {shapes}", arguments)
            yield case


def find(name: str | None = None) -> tuple[list[Suite], list[Shortcut]]:
    """By the name of a function of cases, an operation or a shortcut; or all that a file has."""
    for backend in TITLES:
        why_unavailable(backend, "cpu")  # the kernels register
    kernels.import_each("cases")
    import_module("litmodel.engine.replay_cases")
    import_module("litmodel.engine.window_cases")
    if name is not None and (name.endswith(".py") or "/" in name):
        return _in_file(Path(name).expanduser().resolve()), []

    ours = [kernel for op in OPS.values() for kernel in op.kernels if kernel.fingerprint.is_ours]
    suites = [suite for kernel in ours for suite in suites_of(kernel)]
    shortcuts = {each.name.replace(" ", "_"): each for each in SHORTCUTS.values()}
    if name is None:
        return suites, list(shortcuts.values())
    if name in shortcuts:
        return [], [shortcuts[name]]
    makers = {maker.__name__: op for op in OPS.values() for maker in op.case_makers if _is_ours(maker)}
    if name not in makers and name not in {op.name for op in makers.values()}:
        known = ", ".join(sorted([*makers, *shortcuts, "attention"]))  # that is decode and prefill together
        raise LitModelError(f"{name!r} is not a kernel, nor a file that ends in .py. The kernels are: {known}.")
    return [suite for suite in suites if name in (suite.name, suite.kernel.op.name)], []


def suites_of(kernel: Kernel) -> list[Suite]:
    return [Suite(kernel, maker) for maker in kernel.op.case_makers]


def _is_ours(function: Callable) -> bool:
    return function.__module__.startswith("litmodel.")


def _in_file(file: Path) -> list[Suite]:
    """The user's kernels; or ours, for an operation to which the file only adds cases."""
    before = {op: (list(op.kernels), list(op.case_makers)) for op in OPS.values()}
    import_file(file)
    touched = [op for op in OPS.values() if before.get(op) != (op.kernels, op.case_makers)]
    suites = []
    for op in touched:
        own = [kernel for kernel in op.kernels if not kernel.fingerprint.is_ours]
        if own and not op.case_makers:
            raise LitModelError(f"{op.name} has no cases. Under @{op.name}.cases, yield its arguments from a function.")
        suites += [suite for kernel in own or op.kernels for suite in suites_of(kernel)]
    if not suites:
        raise LitModelError(f'{file} has no kernel. Mark a function with @op, and its kernel with @f.kernel("triton").')
    return suites


def arguments_of(op: Op, case: Case, training: bool) -> tuple:
    """All of them, by position. In training, each floating-point tensor among them needs a gradient."""
    arguments = op.bind(*case.arguments)
    given = tensors_in([each for each in arguments if isinstance(each, Tensor | tuple | list)])
    trained = {id(x) for x in given if training and x.is_floating_point()} - set(map(id, tensors_in(case.frozen)))
    return map_tensors(arguments, lambda x: x.detach().requires_grad_() if id(x) in trained else x)


def is_trained(kernel: Kernel, case: Case) -> bool:
    """Whether this case has a backward pass."""
    return kernel.training and (case.work is None or set(case.work) != {"fwd"})


def function_for(kernel: Kernel, case: Case, arguments: tuple) -> Callable | None:
    """What to run, unless the kernel does not take these arguments."""
    return case.launcher or (kernel.function if kernel.when(*arguments) else None)


def passes(kernel: Kernel, case: Case) -> dict[Pass, Work]:
    """Those that the kernel has for this case, with the work of each. There are none if it declines the case."""
    training = is_trained(kernel, case)
    with torch.set_grad_enabled(training):
        arguments = arguments_of(kernel.op, case, training)
        function = function_for(kernel, case, arguments)
        if function is None or not (results := tensors_in(function(*arguments))):
            return {}
    moved = sum(x.nbytes for x in tensors_in(arguments) + results)
    work = case.work or {"fwd": Work(bytes=moved), "bwd": Work(bytes=2 * moved)}
    return {which: each for which, each in work.items() if which == "fwd" or has_own_backward(results)}


def step(op: Op, case: Case, function: Callable, which: Pass) -> Callable[[], object]:
    """A call that runs just this pass of `function`, as often as it is asked to."""
    arguments = arguments_of(op, case, training=which != "fwd")
    if which == "fwd":
        return torch.no_grad()(lambda: function(*arguments))

    def forward() -> list[Tensor]:
        return [y for y in tensors_in(function(*arguments)) if y.requires_grad]

    leaves, results = [x for x in tensors_in(arguments) if x.requires_grad], forward()
    upstream = [torch.randn_like(y) for y in results]
    if which == "bwd":
        return lambda: torch.autograd.grad(results, leaves, upstream, retain_graph=True, allow_unused=True)
    return lambda: torch.autograd.grad(forward(), leaves, upstream, allow_unused=True)
