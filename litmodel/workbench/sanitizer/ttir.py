"""A kernel as a graph of values, read from Triton's first intermediate form (TTIR). That takes far less than compiling.

A line of TTIR such as `%c = arith.muli %a, %b : i32 loc(#loc7)` becomes a `Value` whose op is "muli".
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import triton
from triton._C.libtriton import ir, passes
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from litmodel.workbench.sanitizer.extents import parts_of
from litmodel.workbench.sanitizer.findings import Line, is_machinery

_NAME = r"%[\w.$#-]+"
_STATEMENT = re.compile(rf'(?:({_NAME})(?::(\d+))?((?:, {_NAME})*) = )?"?\w+\.([\w.]+)"?(.*?)(?: loc\((#loc\d*)\))?')


@dataclass(eq=False)
class Value:
    """Besides TTIR's ops there are "argument", "range" for a loop's counter, and "merge" for any of its operands."""

    op: str
    operands: list["Value"] = field(default_factory=list)
    text: str = ""  # what follows the op: its constants and its types
    lines: tuple[Line, ...] = ()
    argument: tuple[str, Any] = ("", None)  # the name and the value

    @property
    def is_int32(self) -> bool:
        return re.search(r"i32>?$", self.text) is not None


def values_of(kernel: Any, args: tuple, constants: dict[str, Any]) -> list[Value]:
    """All those of this launch, in order, with every call inlined."""
    target = triton.runtime.driver.active.get_current_target()
    backend, constants = make_backend(target), {"enable_fp_fusion": True} | constants
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    arguments, kinds, options = bind(*args, **constants)
    options, signature, constexprs, attributes = kernel._pack_args(backend, constants, arguments, kinds, options)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options), backend.get_module_map()
    module = ASTSource(kernel, signature, constexprs, attributes).make_ir(target, options, *functions, context)
    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    manager.run(module, "inline")
    given = [each for name, kind in signature.items() for each in _arguments(name, arguments[name], kind)]
    return _Reader(str(module), given).values


def _arguments(name: str, value: Any, kind: Any) -> Iterator[Value]:
    """TTIR spreads tuples out and drops constants. A descriptor is followed by its shape and its strides."""
    if isinstance(kind, tuple):
        for (part_name, part), part_kind in zip(parts_of(name, value).items(), kind, strict=True):
            yield from _arguments(part_name, part, part_kind)
    elif kind.startswith("tensordesc"):
        yield from (Value("descriptor") for _ in range(1 + 2 * len(value.shape)))
    elif kind != "constexpr":
        yield Value("argument", argument=(name, value))


@dataclass
class _Region:
    """The body of a loop or a branch."""

    results: list[Value]
    yielded: list[Value]  # the merges that its `scf.yield` adds to


class _Reader:
    def __init__(self, text: str, arguments: list[Value]) -> None:
        self.values: list[Value] = []
        self._locations = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, flags=re.MULTILINE))
        self._named: dict[str, Value] = {}
        self._regions: list[tuple[list[str], _Region]] = []  # those that are open, each with its results' names
        for line in map(str.strip, text.splitlines()):
            if line.startswith("tt.func"):
                names = re.findall(rf"({_NAME}): ", line)
                self._named = dict(zip(names, arguments, strict=True)) if line.startswith("tt.func public") else {}
            elif line.startswith("^bb"):
                self._open_block(re.findall(rf"({_NAME}): ", line))
            elif line.startswith("}"):
                if self._regions and not line.endswith("{"):  # as `} else {` goes on
                    names, region = self._regions.pop()
                    self._named |= zip(names, region.results, strict=True)
            elif found := _STATEMENT.fullmatch(line):
                first, count, others, op, rest, location = found.groups()
                names = [f"{first}#{i}" for i in range(int(count))] if count else [first] if first else []
                self._read(names + re.findall(_NAME, others or ""), op, rest, location)

    def _read(self, names: list[str], op: str, rest: str, location: str | None) -> None:
        mentioned = re.findall(_NAME, rest)
        operands = [self._named.get(name) or Value("unknown") for name in mentioned]
        if rest.endswith("{"):
            self._regions.append((names, self._open_region(op, len(names), mentioned, operands)))
        elif op in ("yield", "condition"):
            region = self._regions[-1][1]
            merges, operands = (region.yielded, operands) if op == "yield" else (region.results, operands[1:])
            for merge, operand in zip(merges, operands, strict=True):
                merge.operands.append(operand)
        else:
            self.values.append(value := Value(op, operands, rest.strip(), self._lines(location)))
            self._named |= dict.fromkeys(names, value)

    def _open_region(self, op: str, n_results: int, mentioned: list[str], operands: list[Value]) -> _Region:
        results = [Value("merge" if op in ("for", "while", "if") else op) for _ in range(n_results)]
        if op not in ("for", "while"):
            return _Region(results, results)
        if op == "for":  # %i = %start to %end step %step iter_args(%carried = %initial, ...)
            self._named[mentioned[0]] = Value("range", operands[1:3])
            mentioned, operands = mentioned[4:], operands[4:]
        carried = [Value("merge", [initial]) for initial in operands[1::2]]
        self._named |= zip(mentioned[::2], carried, strict=True)
        return _Region(carried if op == "for" else results, carried)

    def _open_block(self, names: list[str]) -> None:
        """The body of a `while` is given what its condition passed on. Other blocks' arguments are unknown."""
        region = self._regions[-1][1] if self._regions else None
        is_while = region is not None and region.results is not region.yielded
        values = region.results if region and is_while else [Value("unknown") for _ in names]
        self._named |= zip(names, values, strict=True)

    def _lines(self, location: str | None) -> tuple[Line, ...]:
        """A location is a file and a line, a name for another location, or a call from one to another."""
        text = self._locations.get(location or "", "")
        if found := re.match(r'"(.*)":(\d+)', text):
            return () if is_machinery(found[1]) else (Line(found[1], int(found[2])),)
        return tuple(line for inner in re.findall(r"#loc\d*", text) for line in self._lines(inner))
