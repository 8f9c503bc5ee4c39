"""Which lines of a reference do some cases run, and do they move the settings that those lines read?

A kernel that agrees with an edited reference proves nothing if the cases never reached the edit. An ablation behind a
flag that is off would pass, and the kernel would then run the baseline in its place.
"""

import ast
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from inspect import unwrap
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from litmodel.ops.fingerprints import (
    Definition,
    Fingerprint,
    Statement,
    definition_of,
    global_paths,
    is_library,
    statements_of,
    summary,
)

_OBJECT = "an object"
_LOOK_UPS = {"getattr", "get", "getenv"}  # calls that read a setting by its name


@dataclass
class Reading:
    """A setting or a condition in a changed statement, and the values that it has been seen to have."""

    node: ast.expr
    is_condition: bool
    seen: set[str] = field(default_factory=set)

    def observe(self, frame: FrameType) -> None:
        if len(self.seen) > 1:
            return
        names = frame.f_globals | frame.f_locals
        with suppress(Exception):  # it may be in a branch that is not taken, or use a name that is not yet set
            if self._is_a_setting(frame, names):
                self.seen |= self._describe(_evaluate(self.node, names))

    def _is_a_setting(self, frame: FrameType, names: dict[str, Any]) -> bool:
        """A global is no setting, as its value is in the fingerprint. Nor is the shape of a tensor, or a part."""
        parts = list(ast.walk(self.node))
        has_local = any(isinstance(part, ast.Name) and part.id in frame.f_locals for part in parts)
        if not has_local and not any(isinstance(part, ast.Call | ast.Subscript) for part in parts):
            return False
        if self.is_condition or not isinstance(self.node, ast.Attribute | ast.Subscript):
            return True
        return not isinstance(_evaluate(self.node.value, names), Tensor | torch.Size)

    def _describe(self, value: Any) -> set[str]:
        if isinstance(value, Tensor):
            values = (value != 0 if self.is_condition else value.detach()).flatten()
            return {repr(each) for each in values[values == values].unique()[[0, -1]].tolist()}
        if self.is_condition:
            return {repr(bool(value))}
        items = (
            value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list | set) else [value]
        )
        is_plain = all(each is None or isinstance(each, int | float | str) for each in items)
        return {repr(value) if is_plain else _OBJECT}


def _evaluate(node: ast.expr, names: dict[str, Any]) -> Any:
    return eval(_compiled(node), names)


@cache
def _compiled(node: ast.expr) -> CodeType:
    return compile(ast.Expression(node), "<reading>", "eval")


@dataclass
class _Function:
    code: CodeType
    namespace: dict[str, Any]
    statements: list[Statement]
    changed: dict[Statement, list[Reading]]
    owners: set[type] = field(default_factory=set)  # the classes of the objects whose method it has been


class Coverage:
    def __init__(self, fingerprint: Fingerprint, ignored: Path | None = None) -> None:
        """It compares the lines that run with those in the fingerprint's record. `ignored` is a folder."""
        self._fingerprint, self._ignored = fingerprint, ignored
        self._functions: dict[CodeType, _Function | None] = {}
        self.other_gaps: list[str] = []
        self._shared: list[Callable] = []
        self._ran: set[tuple[str, int]] = set()
        self._readings: dict[tuple[str, int], list[Reading]] = {}

    @contextmanager
    def following(
        self, roots: Iterable[Callable], observing: bool, shared: tuple[Callable, ...] = ()
    ) -> Iterator[None]:
        """Within this block, note what runs under any of `roots`, unless it is under one of `shared`.

        Run each case twice, the second time `observing` the settings. To read a property may fill a cache, and the
        lines that fill it would then never be seen to run.
        """

        self._shared += shared

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            if event == "line":
                self._ran.add(place := (frame.f_code.co_filename, frame.f_lineno))
                for reading in self._readings.get(place, ()) if observing else ():
                    reading.observe(frame)
            return on_line

        is_a_root = {unwrap(each).__code__: flag for group, flag in ((roots, True), (shared, False)) for each in group}

        def on_call(frame: FrameType, event: str, _: Any) -> Any:
            if _is_left_out(frame.f_code.co_filename, self._ignored):
                return None
            caller = frame
            while caller.f_code not in is_a_root and caller.f_back:
                caller = caller.f_back
            if not is_a_root.get(caller.f_code):
                return None
            self._meet(frame)
            return on_line

        before = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    def _meet(self, frame: FrameType) -> None:
        code = frame.f_code
        if code not in self._functions:
            definition = definition_of(code)  # a comprehension has none. Its lines are those of its function
            self._functions[code] = self._compare(code, frame.f_globals, definition) if definition else None
        if (function := self._functions[code]) and code.co_varnames[:1] == ("self",):
            function.owners.add(type(frame.f_locals.get("self")))

    def _compare(self, code: CodeType, namespace: dict[str, Any], definition: Definition) -> _Function:
        parameters = {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)}
        statements = statements_of(definition)
        name = self._fingerprint.name_of(namespace["__name__"], code.co_qualname)
        changed = {each: _readings_in(each, parameters) for each in self._fingerprint.unrecorded(name, statements)}
        for statement, readings in changed.items():
            for line in statement.lines:
                self._readings.setdefault((code.co_filename, line), []).extend(readings)
        return _Function(code, namespace, statements, changed)

    def rounds(self) -> Iterator[bool]:
        """The values of `observing` that the cases must be run with."""
        yield False
        if any(self._readings.values()):
            yield True

    def changed_numbers(self) -> Iterator[tuple[CodeType, Any]]:
        """The numbers that are written in the changed statements that ran, each with the code of its function."""
        for function in filter(None, self._functions.values()):
            parts = [part for each in function.changed if self._has_run(function, each) for part in each.parts]
            for node in (node for part in parts for node in ast.walk(part)):
                if type(value := getattr(node, "value", None)) in (int, float) and value not in (0, 1):
                    yield function.code, node

    def gaps(self) -> list[str]:
        """What the cases leave untried, each with its file and line."""
        found = {(gap, ""): gap for gap in self.other_gaps}
        for function in filter(None, self._functions.values()):
            for statement, readings in function.changed.items():
                place = f"{function.code.co_filename}:{statement.lines[0]}"
                if not self._has_run(function, statement):
                    found[place, ""] = f"{place}: no case runs `{ast.unparse(statement.parts[0])}`"
                for reading in readings:
                    if len(reading.seen) == 1 and reading.seen != {_OBJECT}:
                        text = ast.unparse(reading.node)
                        found[place, text] = f"{place}: `{text}` is {min(reading.seen):.40} in every case"
        return list(found.values())

    def _has_run(self, function: _Function, statement: Statement) -> bool:
        return any((function.code.co_filename, line) in self._ran for line in statement.lines)

    def record(self) -> dict[str, Any]:
        """For the fingerprint: every function that ran, and every global name that it used."""
        name_of, names, lines = self._fingerprint.name_of, set(), {}
        for function in filter(None, self._functions.values()):
            code, module = function.code, function.namespace["__name__"]
            lines[name_of(module, code.co_qualname)] = " ".join(each.hash for each in function.statements)
            local_names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
            used = [part for each in function.statements if self._has_run(function, each) for part in each.parts]
            names |= {
                name_of(module, path) for part in used for path in global_paths(part, function.namespace, local_names)
            }
            # A method is also looked up through each class that used it, as one of those may come to override it.
            places = [(owner.__module__, f"{owner.__qualname__}.{code.co_name}") for owner in function.owners]
            names |= {name_of(*place) for place in [(module, code.co_qualname), *places] if "<" not in place[1]}
        values = {name: self._fingerprint.look_up(name) for name in sorted(names)}
        summaries = {name: summary(each) for name, each in values.items() if id(each) not in map(id, self._shared)}
        return {"names": {name: each for name, each in summaries.items() if each != "missing"}, "lines": lines}


@cache
def _is_left_out(file: str, ignored: Path | None) -> bool:
    return file.startswith("<") or is_library(file) or bool(ignored and Path(file).is_relative_to(ignored))


def _readings_in(statement: Statement, parameters: set[str]) -> list[Reading]:
    tests = [Reading(statement.node.test, is_condition=True)] if isinstance(statement.node, ast.If) else []
    return tests + [each for part in statement.parts for each in _readings(part, parameters)]


def _readings(node: Any, parameters: set[str]) -> Iterator[Reading]:
    conditions: list[Any] = [node] if isinstance(node, ast.Compare) else []
    conditions += [node.test] if isinstance(node, ast.IfExp) else getattr(node, "ifs", [])
    conditions += node.values[:-1] if isinstance(node, ast.BoolOp) else []
    yield from (Reading(each, is_condition=True) for each in conditions)

    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        if ast.unparse(node.func).rpartition(".")[2] in _LOOK_UPS:
            yield Reading(node, is_condition=False)
        # The function that is called is no setting, but the object whose method it is may be.
        children = [*children[1:], node.func.value if isinstance(node.func, ast.Attribute) else node.func]
    elif isinstance(node, ast.Attribute | ast.Subscript) or getattr(node, "id", None) in parameters:
        yield from [Reading(node, is_condition=False)] if isinstance(node.ctx, ast.Load) else []
    for child in children:
        yield from _readings(child, parameters)
