"""Could an offset overflow int32, at the real shapes that the cases name?

The launchers run on tensors that have no memory, and the kernels do not run at all. Only a tensor of more than 2³¹
elements can need so large an offset. For each pointer into one, interval arithmetic bounds every int32 value on the
way to it, from the grid, the loops and the scalar arguments.

An index that is loaded from memory has no such bounds. It is taken to reach the end of the axis that it steps along:
in `page * page_stride`, any page of the cache.
"""

import math
import re
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from typing import Any

import torch
import triton
from torch import Tensor

from litmodel.ops import Case, Draw
from litmodel.ops.autotune import for_each_config
from litmodel.ops.backends import describe_error, references_only
from litmodel.ops.interpreter import addresses_of
from litmodel.ops.launch import Grid, grid_sizes, tensors_in
from litmodel.workbench.compile_only import launching_on
from litmodel.workbench.sanitizer.extents import element_at
from litmodel.workbench.sanitizer.findings import Finding
from litmodel.workbench.sanitizer.ttir import Value, values_of
from litmodel.workbench.suites import Suite, passes, step

_INT32 = 2**31
_UNKNOWN = -math.inf, math.inf
# These keep their operand's values, and change only its shape or its type.
_SAME = {"splat", "unsplat", "broadcast", "expand_dims", "reshape", "trans", "extsi", "extui", "trunci", "bitcast"}
_CURE = "Convert the index with .to(tl.int64) before it is multiplied."

Interval = tuple[float, float]


@dataclass
class Offsets:
    findings: list[tuple[Finding, str]] = field(default_factory=list)  # each with the label of its case
    n_launches: int = 0  # that had a tensor large enough to overflow
    skipped: list[str] = field(default_factory=list)  # the cases that cannot run without memory, and why


def check_offsets(suite: Suite) -> Offsets:
    if triton.knobs.runtime.interpret:
        return Offsets(skipped=["any shape: Triton cannot compile while TRITON_INTERPRET is set"])
    offsets = Offsets()
    for purpose in ("gpu", "largest"):
        try:
            for case in suite.cases(Draw(torch.device("meta"), torch.bfloat16, "triton", purpose)):
                _check_case(suite, case, offsets)
        except Exception as error:  # a user's cases may look at their own values
            offsets.skipped.append(f'the cases for "{purpose}": {describe_error(error)}')
    offsets.findings = list(dict.fromkeys(offsets.findings))
    return offsets


def _check_case(suite: Suite, case: Case, offsets: Offsets) -> None:
    def look(kernel: Any, *args: Any, grid: Grid, warmup: bool, **constants: Any) -> None:
        if any(map(_is_huge, tensors_in((*args, *constants.values())))):
            offsets.n_launches += 1
            found = overflows(values_of(kernel, args, constants), grid_sizes(kernel, grid, args, constants))
            offsets.findings += [(finding, case.label) for finding in found if not finding.is_meant]

    def run_every_pass() -> None:
        for which in wanted:
            step(suite.kernel.op, case, case.launcher or suite.kernel.function, which)()

    try:
        with references_only():
            with launching_on("sm_90", lambda *args, **constants: None):
                wanted = passes(suite.kernel, case)
            with launching_on("sm_90", look):
                for_each_config(run_every_pass)
    except Exception as error:
        offsets.skipped.append(f"{case.label}: {describe_error(error)}")


def _is_huge(x: Any) -> bool:
    return isinstance(x, Tensor) and len(addresses_of(x)) > _INT32 * x.element_size()


def overflows(values: list[Value], grid: tuple[int, ...]) -> list[Finding]:
    bounds, findings = _Bounds(grid), []
    for pointer in values:
        if pointer.op == "addptr":
            bits = re.search(r"ptr<\D+(\d+)", pointer.text)
            for name, x in _tensors_behind(pointer):
                if _is_huge(x):
                    reach = _Reach(name, x, bounds, pointer)
                    reach.of(pointer.operands[1], max(1, int(bits[1]) // 8) if bits else x.element_size())
                    findings += reach.findings[:1]  # what follows from the first is wrong too
    return findings


def _tensors_behind(pointer: Value) -> list[tuple[str, Any]]:
    """The arguments that it may come from."""
    seen, waiting = {}, [pointer]
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen[value] = value.argument
            waiting += value.operands[:1] if value.op == "addptr" else _choices(value)
    return [argument for value, argument in seen.items() if value.op == "argument"]


def _choices(value: Value) -> list[Value]:
    """The operands that it may be equal to."""
    if value.op in _SAME or value.op in ("merge", "range", "minsi", "maxsi", "minui", "maxui"):
        return value.operands
    return value.operands[1:] if value.op == "select" else []


class _Bounds:
    """The least and the most that each integer would be, in any program, if nothing overflowed."""

    def __init__(self, grid: tuple[int, ...]) -> None:
        self.grid = grid
        self._known: dict[Value, Interval] = {}

    def of(self, value: Value) -> Interval:
        if value not in self._known:
            self._known[value] = _UNKNOWN  # that is the answer, if a loop leads back here
            self._known[value] = self._find(value)
        return self._known[value]

    def _find(self, value: Value) -> Interval:
        op = value.op
        if op == "argument":
            return (number, number) if isinstance(number := value.argument[1], int) else _UNKNOWN
        if op == "constant":
            found = re.match(r"(?:dense<)?(-?\d+)>? :", value.text)
            return (int(found[1]), int(found[1])) if found else _UNKNOWN
        if op in ("get_program_id", "get_num_programs"):
            size = (*self.grid, 1, 1)["xyz".index(value.text[0])]
            return (0, size - 1) if op == "get_program_id" else (size, size)
        if op == "make_range":
            end, start = map(int, re.findall(r"= (\d+)", value.text))
            return start, end - 1
        if op == "cmpi":
            return 0, 1
        if op in _ARITHMETIC:
            return _ARITHMETIC[op](*map(self.of, value.operands))
        choices = [self.of(each) for each in _choices(value)] or [_UNKNOWN]
        low, high = min(low for low, _ in choices), max(high for _, high in choices)
        if op == "range" and choices[0][1] < choices[1][1]:  # it stops short of its end
            high -= 1
        return low, high


def _at_corners(function: Any, x: Interval, y: Interval) -> Interval:
    """For a function that only rises or only falls with each operand. 0 times an unknown is NaN, and counts as 0."""
    corners = [0 if math.isnan(corner := function(a, b)) else corner for a, b in product(x, y)]
    return min(corners), max(corners)


def _quotient(x: Interval, y: Interval) -> Interval:
    if y[0] <= 0:
        return (-x[1], x[1]) if x[0] >= 0 else _UNKNOWN
    return _at_corners(lambda a, b: a if math.isinf(a) else int(a / b), x, y)


def _remainder(x: Interval, y: Interval) -> Interval:
    most = max(-y[0], y[1]) - 1
    return max(-most, min(x[0], 0)), min(most, max(x[1], 0))


def _power_of_2(y: Interval) -> Interval:
    return 2 ** max(0, min(y[0], 63)), 2 ** max(0, y[1]) if y[1] < 64 else math.inf


_ARITHMETIC: dict[str, Any] = {
    "addi": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "subi": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "muli": partial(_at_corners, lambda a, b: a * b),
    "shli": lambda x, y: _ARITHMETIC["muli"](x, _power_of_2(y)),
    "andi": lambda x, y: (0, min(each[1] for each in (x, y) if each[0] >= 0)) if max(x[0], y[0]) >= 0 else _UNKNOWN,
    **dict.fromkeys(("divsi", "divui"), _quotient),
    **dict.fromkeys(("remsi", "remui"), _remainder),
    **dict.fromkeys(("shrsi", "shrui"), lambda x, y: _quotient(x, _power_of_2(y))),
    **dict.fromkeys(("minsi", "minui"), partial(_at_corners, min)),
    **dict.fromkeys(("maxsi", "maxui"), partial(_at_corners, max)),
}


class _Reach:
    """Walks down from one offset into x. A `scale` is how many bytes the pointer moves when a value grows by 1."""

    def __init__(self, name: str, x: Tensor, bounds: _Bounds, pointer: Value) -> None:
        self.name, self.x, self.bounds, self.pointer = name, x, bounds, pointer
        self.findings: list[Finding] = []
        self._under_way: set[Value] = set()
        self.of = cache(self._of)

    def _of(self, value: Value, scale: int) -> float:
        """The most that this value can be."""
        if value in self._under_way:
            return 0
        self._under_way.add(value)
        guess = self._from_operands(value, scale)
        self._under_way.remove(value)
        low, high = self.bounds.of(value)
        most = guess if high == math.inf else max(high, -low) if low > -math.inf else min(high, guess)
        self._judge(value, most, scale)
        return most

    def _from_operands(self, value: Value, scale: int) -> float:
        if value.op in ("muli", "shli", "divsi", "divui"):
            x, y = value.operands
            if value.op == "muli" and self._constant(x):
                x, y = y, x
            if factor := self._constant(y):
                self.of(y, scale)
                if value.op.startswith("div"):
                    return self.of(x, max(1, scale // factor)) / factor
                factor = 2**factor if value.op == "shli" else factor
                return self.of(x, scale * factor) * factor
        if value.op in ("addi", "subi") or _choices(value):
            terms = [self.of(each, scale) for each in _choices(value) or value.operands]
            return max([*terms, *(self._running_sum(value, each, scale) for each in value.operands)])
        for operand in value.operands if value.op in _ARITHMETIC else ():
            self.of(operand, 1)  # it has no steady scale, so it counts only where its bounds are known
        return self._end_of_axis(scale) / scale

    def _running_sum(self, merge: Value, update: Value, scale: int) -> float:
        """A loop's `offset += stride` goes to the end of that stride's axis."""
        if merge.op != "merge" or update.op != "addi" or merge not in update.operands:
            return 0
        stride = max(self._constant(each) for each in update.operands) or 1
        self._judge(update, most := self._end_of_axis(scale * stride) / scale, scale)
        return most

    def _constant(self, value: Value) -> int:
        """Its size, if it is the same in every lane of every program. Otherwise 0."""
        low, high = self.bounds.of(value)
        return abs(int(low)) if low == high else 0

    def _end_of_axis(self, step: int) -> int:
        """In bytes. The axis that a step goes along is the one with the largest stride that is no more than it."""
        x = self.x
        axes = [(stride * x.element_size(), size) for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
        stride, size = max((axis for axis in axes if axis[0] <= step), default=(0, 1))
        return stride * (size - 1)

    def _judge(self, value: Value, most: float, scale: int) -> None:
        most = int(min(most, (len(addresses_of(self.x)) - 1) // scale))  # lanes past the end are masked
        if most >= _INT32 and value.op in ("addi", "subi", "muli", "shli", "trunci") and value.is_int32:
            element = element_at(self.name, self.x, most * scale // self.x.element_size())
            last = tuple(size - 1 for size in self.bounds.grid)
            what = f"In programs up to {last}, an int32 must reach {most:,} for {element}, of {tuple(self.x.shape)}."
            self.findings.append(Finding("int32 overflow", value.lines or self.pointer.lines, what, _CURE))
