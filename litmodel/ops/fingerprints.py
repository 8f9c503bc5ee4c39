"""Are the lines that a kernel skips still those that it was checked against?

`litmodel kernels check --renew` runs the reference, and records each function that ran and each global name that those
used, such as "litmodel.model:soft_cap" and "litmodel.model:F.linear". A function is recorded as a hash of its syntax
tree, which comments, layout and the names of local variables do not change.
"""

import ast
import hashlib
import json
import sys
import sysconfig
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache, cached_property, partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from litmodel.errors import LitModelError

Definition = ast.FunctionDef | ast.Lambda

PACKAGE = Path(__file__).parent.parent
_LIBRARIES = [*torch.__path__, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]
_IGNORED_FIELDS = "ctx", "annotation", "returns", "type_comment", "exc", "cause"  # the last two are those of `raise`
_MISSING = object()


class Fingerprint:
    """The record of one kernel or shortcut. `home` is the module that defines it."""

    def __init__(self, key: str, home: ModuleType) -> None:
        self.key, self.home = key, home
        self.is_ours = home.__name__.startswith("litmodel.")
        self._watch: Watch | None = None
        self._changes: list[str] = []

    @property
    def file(self) -> Path | None:
        """A user's record lies beside their file. A notebook has none."""
        if self.is_ours:
            return PACKAGE / "kernels" / "fingerprints.json"
        file = getattr(self.home, "__file__", None)
        return Path(file).with_suffix(".fingerprints.json") if file else None

    @cached_property
    def record(self) -> dict[str, Any]:
        """Its "names", their "lines", and for a shortcut its "classes". It is empty if nothing was ever recorded."""
        return self._all_records().get(self.key, {})

    def changes(self) -> list[str]:
        """The recorded names that are now something else. It takes a few microseconds, unless one has just changed."""
        if self._watch is None or self._watch.has_moved():
            names = self.record.get("names", {})
            self._changes = [name for name, was in names.items() if summary(self.look_up(name)) != was]
            self._watch = Watch([self._split(name) for name in names])
        return self._changes

    def version(self) -> object:
        """A new object whenever one of the recorded names has been bound to something else."""
        self.changes()
        return self._watch

    def explain(self, name: str) -> str:
        module, path = self._split(name)
        file = Path(getattr(module, "__file__", module.__name__)).name
        command = "litmodel kernels check" if self.is_ours else f"litmodel kernels check {self.home.__file__}"
        return f"{path} in {file} has changed since `{command} --renew` last passed"

    def locate(self, name: str) -> str:
        """The same change in few words, with its line: "model.py:350 was edited"."""
        module, path = self._split(name)
        file = Path(getattr(module, "__file__", module.__name__))
        code = next((function.__code__ for function in _functions_behind(self.look_up(name))), None)
        definition = code and code.co_qualname == path and Path(code.co_filename) == file and definition_of(code)
        if not definition:
            return f"{path} in {file.name} was replaced"
        changed = self.unrecorded(name, statements_of(definition))
        # A line that was only deleted is no longer anywhere, so the function's first line stands for it.
        return f"{file.name}:{changed[0].lines[0] if changed else definition.lineno} was edited"

    def unrecorded(self, name: str, statements: list["Statement"]) -> list["Statement"]:
        """Those of a function's statements that it did not have when the record was made."""
        recorded = self.record.get("lines", {}).get(name, "").split()
        matcher = SequenceMatcher(None, recorded, [each.hash for each in statements], autojunk=False)
        return [each for kind, _, _, a, b in matcher.get_opcodes() if kind != "equal" for each in statements[a:b]]

    def look_up(self, name: str) -> Any:
        return _look_up(*self._split(name))

    def name_of(self, module: str, path: str) -> str:
        """A user's file may be `__main__` in one run and imported in the next, so its own names leave it out."""
        return f"{'' if module == self.home.__name__ and not self.is_ours else module}:{path}"

    def renew(self, record: dict[str, Any]) -> None:
        assert self.file
        self.file.write_text(json.dumps(self._all_records() | {self.key: record}, indent=1, sort_keys=True) + "\n")
        self.record, self._watch = record, None

    def _all_records(self) -> dict[str, Any]:
        return _read(self.file, self.file.stat().st_mtime_ns) if self.file and self.file.exists() else {}

    def _split(self, name: str) -> tuple[ModuleType, str]:
        module, _, path = name.partition(":")
        try:
            return sys.modules.get(module) or (import_module(module) if module else self.home), path
        except ImportError:  # its file is gone, and so are its names
            return ModuleType(module), path


@cache
def _read(file: Path, modified: int) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise LitModelError(f"{file} is damaged ({error}). Restore it, or delete it and renew.") from error


class Watch:
    """Notices when one of some global names is bound to something else, or when its code or its items are swapped."""

    def __init__(self, names: list[tuple[ModuleType, str]]) -> None:
        paths: dict[ModuleType, list[str]] = {}
        values = []
        for module, path in names:
            path = path.partition("[")[0]
            if (value := _look_up(module, path)) is not _MISSING:
                paths.setdefault(module, []).append(path)
                values.append(value)
        self._getters = [partial(attrgetter("__name__", *own), module) for module, own in paths.items()]
        self._functions = [function for value in values for function in _functions_behind(value)]
        self._containers = [value for value in values if isinstance(value, dict | list | set)]
        self._was = *self._now()[:2], [copy(container) for container in self._containers]

    @staticmethod
    def over(function: Any) -> "Watch":
        """Over the global names that a function reads, and those that the functions among them read in turn."""
        names, waiting, seen = [], _functions_behind(function), set()
        while waiting:
            if (each := waiting.pop()) in seen or (module := sys.modules.get(each.__module__)) is None:
                continue
            seen.add(each)
            code, definition = each.__code__, definition_of(each.__code__)
            paths = global_paths(definition, vars(module), code.co_varnames) if definition else code.co_names
            for path in (each.__qualname__, *paths):
                names.append((module, path))
                waiting += _functions_behind(_look_up(module, path))
        return Watch(names)

    def has_moved(self) -> bool:
        try:
            return self._now() != self._was
        except (AttributeError, RuntimeError, ValueError):  # a name is gone, or is another array
            return True

    def _now(self) -> tuple:
        return [get() for get in self._getters], [each.__code__ for each in self._functions], self._containers


def _look_up(module: ModuleType, path: str) -> Any:
    """What "F.linear" or "ACTIVATIONS[silu]" stands for now."""
    dotted, _, key = path.removesuffix("]").partition("[")
    try:
        value = attrgetter(dotted)(module)
        return value[key] if key else value
    except (AttributeError, KeyError, TypeError):
        return _MISSING


def summary(value: Any) -> str:
    """A few characters that change whenever what the value does changes, and are the same in every process."""
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return repr(value)
    if isinstance(value, tuple | list):
        return short_hash(repr([summary(each) for each in value]))
    if isinstance(value, partial):
        return summary([value.func, value.args, sorted(value.keywords.items())])
    if functions := _functions_behind(value):
        return "+".join(_hash_of(function.__code__) for function in functions)
    return "missing" if value is _MISSING else str(getattr(value, "__name__", type(value).__name__))


def _functions_behind(value: Any, depth: int = 0) -> list[FunctionType]:
    """The functions that a call of it starts with: itself and whatever it wraps, unless they are a library's."""
    if depth > 4 or isinstance(value, type | ModuleType):
        return []
    inner = [getattr(value, name, None) for name in ("__wrapped__", "__func__", "fget", "func")]
    is_own = isinstance(value, FunctionType) and not is_library(value.__code__.co_filename)
    if is_own and not any(inner):  # a decorator without `functools.wraps` keeps its function in a closure
        names = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        inner = [cell.cell_contents for name, cell in names if name != "__class__"]
    wrapped = [each for each in inner if isinstance(each, FunctionType) or hasattr(each, "__wrapped__")]
    return [value] * is_own + [function for each in wrapped[:1] for function in _functions_behind(each, depth + 1)]


@cache
def is_library(filename: str) -> bool:
    """Whether a file is one that people use, and not one that they edit. Of litmodel, only ops/ is such."""
    file = Path(filename)
    if file.is_relative_to(PACKAGE):
        return file.is_relative_to(PACKAGE / "ops")
    return filename.startswith("<frozen") or any(file.is_relative_to(folder) for folder in _LIBRARIES)


@cache
def _hash_of(code: CodeType) -> str:
    """It is cached by the code that runs. So a reloaded function is read anew, and later saves disturb no job."""
    if (definition := definition_of(code)) is None:
        return "unreadable"
    if _what_it_does(code) not in _compiled(Path(code.co_filename), Path(code.co_filename).stat().st_mtime_ns):
        return "not as in its file"  # which has been saved since Python read it
    return short_hash(essence(definition, {name: f"#{i}" for i, name in enumerate(_local_names(definition))}))


@cache
def _compiled(file: Path, modified: int) -> set[tuple]:
    """What each function of a file would do, if the file were imported now."""
    return set(map(_what_it_does, codes_in(compile(file.read_bytes(), file, "exec", dont_inherit=True))))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from codes_in(constant) if isinstance(constant, CodeType) else ()


@cache
def _what_it_does(code: CodeType) -> tuple:
    """All of a code object but where its lines are."""
    constants = tuple(_what_it_does(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.co_qualname, code.co_code, code.co_names, constants


def short_hash(text: str, length: int = 12) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def essence(node: Any, renamed: dict[str, str]) -> str:
    """A syntax tree as text, with no docstrings, types or error messages, nor the empty fields of newer Pythons."""
    if isinstance(node, ast.Name):
        return renamed.get(node.id, node.id)
    if isinstance(node, list):
        return f"[{','.join([essence(each, renamed) for each in node if not is_docstring(each)])}]"
    if isinstance(node, ast.AST):
        values = [(field, getattr(node, field, None)) for field in node._fields if field not in _IGNORED_FIELDS]
        fields = [f"{field}={essence(value, renamed)}" for field, value in values if value not in (None, [])]
        return f"{type(node).__name__}({','.join(fields)})"
    return repr(node)


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@dataclass(eq=False)
class Statement:
    """A simple statement, or the head of a compound one."""

    node: ast.AST
    parts: list[ast.AST]
    lines: range
    hash: str


def statements_of(definition: Definition) -> list[Statement]:
    body = definition.body if isinstance(definition, ast.FunctionDef) else [definition.body]
    return list(_statements(body, depth=0))


def _statements(body: list[Any], depth: int) -> Iterator[Statement]:
    for node in body:
        if _needs_no_case(node):
            continue
        blocks = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
        blocks += [each.body for each in (*getattr(node, "handlers", ()), *getattr(node, "cases", ()))]
        blocks = [block for block in blocks if block and isinstance(node, ast.stmt)]
        parts = _head_of(node) if blocks else [node]
        if parts:
            lines = range(node.lineno, max(getattr(part, "end_lineno", 0) for part in parts) + 1)
            text = f"{depth} {type(node).__name__} {essence(parts, {})}"
            yield Statement(node, parts, lines, short_hash(text, 4))
        for number, block in enumerate(blocks):  # to move a line into another block is to change it
            yield from _statements(block, 4 * depth + number + 1)


def _needs_no_case(node: ast.AST) -> bool:
    """It does nothing, or only refuses bad input."""
    if isinstance(node, ast.If) and not node.orelse:
        return all(isinstance(each, ast.Raise) for each in node.body)
    return is_docstring(node) or isinstance(node, ast.Raise | ast.Assert | ast.Pass | ast.Global | ast.Nonlocal)


def _head_of(node: ast.AST) -> list[ast.AST]:
    parts = [getattr(node, name, None) for name in ("test", "iter", "target", "subject")]
    return [*filter(None, parts), *(item.context_expr for item in getattr(node, "items", ()))]


def _local_names(definition: Definition) -> list[str]:
    """In the order in which they are set. Parameters are left out, as a caller may name them."""
    nodes = list(ast.walk(definition))
    others = {node.arg for node in nodes if isinstance(node, ast.arg)}
    others |= {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    names = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return [name for name in dict.fromkeys(names) if name not in others]


def global_paths(node: ast.AST, namespace: dict[str, Any], local_names: Any = ()) -> Iterator[str]:
    """The global names that some code reads, with their attributes: "F.linear". A dict gives one for each item."""
    root = node
    while isinstance(root, ast.Attribute):
        root = root.value
    if not isinstance(root, ast.Name):
        for field, value in ast.iter_fields(node):
            for child in () if field in _IGNORED_FIELDS else value if isinstance(value, list) else [value]:
                yield from global_paths(child, namespace, local_names) if isinstance(child, ast.AST) else ()
    elif root.id in namespace and root.id not in local_names:
        if not isinstance(value := namespace[root.id], dict | list | set):
            yield ast.unparse(node)
        elif not root.id.startswith("_"):  # a private one is taken for a cache
            keys = [key for key in value if isinstance(key, str)] if isinstance(value, dict) else []
            yield from [f"{root.id}[{key}]" for key in keys] or [root.id]


def definition_of(code: CodeType) -> Definition | None:
    """The syntax tree of the function that has this code, if its file can be read."""
    try:
        file = Path(code.co_filename)
        alike = _definitions(file, file.stat().st_mtime_ns).get(code.co_qualname, [])
    except (OSError, SyntaxError):
        return None
    return min(alike, key=lambda node: abs(node.lineno - code.co_firstlineno), default=None)


@cache
def _definitions(file: Path, modified: int) -> dict[str, list[Definition]]:
    """A file's functions, by the names that Python gives their code, such as "KVCache.write"."""
    found: dict[str, list[Definition]] = {}

    def visit(node: ast.AST, prefix: str) -> None:
        if isinstance(node, ast.ClassDef):
            prefix += f"{node.name}."
        elif isinstance(node, Definition):
            prefix += getattr(node, "name", "<lambda>")
            found.setdefault(prefix, []).append(node)
            prefix += ".<locals>."
        for child in ast.iter_child_nodes(node):
            visit(child, prefix)

    visit(ast.parse(file.read_bytes()), "")
    return found
