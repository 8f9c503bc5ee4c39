"""Is the Python that a fast path would skip still the Python that it was tested against?

An object may have been given a hook or a method of its own, and a function may have been edited or replaced. To see an
edit, fingerprints.json has a hash of each function's syntax tree, which comments and layout do not change.
`litmodel kernels check --renew` writes it.

A name here is one within litmodel: "model.apply_rope", "model.KVCache.write", or "model" for all of that file.
"""

import ast
import hashlib
import json
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

FINGERPRINTS = Path(__file__).with_name("fingerprints.json")

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it runs anything but its `forward`."""
    has_hooks = any(getattr(module, hooks) or getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS)
    return has_hooks or type(module).__call__ is not nn.Module.__call__


def is_stock(owner: object, name: str) -> bool:
    """Whether this object's method is the one written as `name`: not a subclass's, nor one that was patched in."""
    module, path = _split(name)
    method = getattr(owner, path.rpartition(".")[2], None)
    return getattr(method, "__self__", None) is owner and _is_written_as(_code(method), module, path)


def files_behind(model: nn.Module, *others: object) -> set[str] | None:
    """The files that define the classes of a model's modules, and of `others`. None if a module has been altered."""
    modules = [module for module in model.modules() if type(module) not in (nn.ModuleList, nn.ParameterDict)]
    if any(map(_is_altered, modules)):
        return None
    classes = {kind for each in {type(each) for each in (*modules, *others)} for kind in each.__mro__}
    return {kind.__module__.removeprefix("litmodel.").replace(".", "/") for kind in classes - {nn.Module, object}}


def _is_altered(module: nn.Module) -> bool:
    """Whether it has a hook, or a function of its own where its class's would run."""

    def is_harmless(function: Any) -> bool:
        if getattr(function, "func", None) is checkpoint:  # the trainer's activation checkpointing
            return getattr(function.args[0], "__func__", None) is type(module).forward
        return _is_written_as(_code(function), sys.modules["litmodel.model"], "unchanged")

    return is_hooked(module) or any(callable(each) and not is_harmless(each) for each in vars(module).values())


def first_change(key: str, names: Iterable[str]) -> str | None:
    """The first of these that is not as it was when the fast path `key` was last checked."""
    recorded = _recorded().get(key, {})
    return next((name for name in names if fingerprint(name) != recorded.get(name)), None)


def describe_edit(name: str) -> str:
    file, _, path = name.partition(".")
    return f"{path and f'{path} in '}{file}.py has changed since `litmodel kernels check --renew` last passed"


def renew(references: Mapping[str, Iterable[str]]) -> None:
    """Record that each fast path, by its key, has been checked against these names as they are now."""
    renewed = {key: {name: fingerprint(name) for name in names} for key, names in references.items()}
    FINGERPRINTS.write_text(json.dumps(_recorded() | renewed, indent=1, sort_keys=True) + "\n")
    _recorded.cache_clear()


def fingerprint(name: str) -> str:
    """A hash of the definition, or a word for why there is none."""
    module, path = _split(name)
    try:
        paths = [path] if path else _functions(module)
        return _hash(module, path, tuple((each, _code(_look_up(module, each))) for each in paths))
    except (OSError, SyntaxError, KeyError):
        return "unreadable"


@cache
def _hash(module: ModuleType, path: str, running: tuple[tuple[str, CodeType | None], ...]) -> str:
    """Cached by the code that runs. So a reloaded function is read anew, and saving a file disturbs no running job."""
    definitions = _definitions(module)
    is_method = "." in path  # whether an object still uses a method is for `is_stock` to say
    for each, code in () if is_method else running:
        if _is_plain_function(definitions[each]) and not _is_written_as(code, module, each):
            return "replaced"
    return hashlib.sha256(_essence(definitions[path]).encode()).hexdigest()[:16]


def _essence(node: Any) -> str:
    """A syntax tree as text, without its docstrings, nor the empty fields that differ from one Python to the next."""
    if isinstance(node, ast.Name):  # the commonest node, so it gets a short cut
        return node.id
    if isinstance(node, list):
        return f"[{','.join([_essence(each) for each in node if not _is_docstring(each)])}]"
    if isinstance(node, ast.AST):
        values = [(field, getattr(node, field, None)) for field in node._fields if field != "ctx"]
        fields = [f"{field}={_essence(value)}" for field, value in values if value not in (None, [])]
        return f"{type(node).__name__}({','.join(fields)})"
    return repr(node)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _definitions(module: ModuleType) -> dict[str, ast.AST]:
    file = Path(str(module.__file__))
    return _parse(file, file.stat().st_mtime_ns)


@cache
def _parse(file: Path, modified: int) -> dict[str, ast.AST]:
    """A file's functions, methods and constants by their dotted paths, and all of it under ""."""
    tree = ast.parse(file.read_bytes())
    found: dict[str, ast.AST] = {"": tree}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.ClassDef):
            found |= {f"{node.name}.{each.name}": each for each in node.body if isinstance(each, ast.FunctionDef)}
        elif isinstance(node, ast.AnnAssign):
            found[ast.unparse(node.target)] = node
    return found


@cache
def _functions(module: ModuleType) -> list[str]:
    return [path for path, node in _definitions(module).items() if isinstance(node, ast.FunctionDef)]


def _is_plain_function(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef) and not node.decorator_list  # a decorator puts its own code in front


def _is_written_as(code: CodeType | None, module: ModuleType, path: str) -> bool:
    return code is not None and (code.co_filename, code.co_qualname) == (module.__file__, path)


def _code(function: object) -> CodeType | None:
    return getattr(function, "__code__", None)


def find(name: str) -> Any:
    """What this name stands for now."""
    return _look_up(*_split(name))


def _look_up(owner: object, path: str) -> object:
    for part in path.split("."):
        owner = getattr(owner, part, None)
    return owner


def _split(name: str) -> tuple[ModuleType, str]:
    """The module, and the path within it. A package is written with a slash: "engine/runner.DecodeGraphs.step"."""
    file, _, path = name.partition(".")
    full_name = f"litmodel.{file.replace('/', '.')}"
    return sys.modules.get(full_name) or import_module(full_name), path


@cache
def _recorded() -> dict[str, dict[str, str]]:
    return json.loads(FINGERPRINTS.read_text())
