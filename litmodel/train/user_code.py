"""A function of the user's, such as a reward: the function itself, or FILE.py:NAME."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from litmodel.errors import LitModelError
from litmodel.files import import_file


def load_functions(given: list[Any], option: str) -> list[Callable[..., Any]]:
    """Each file is run once, however many of its functions are named."""
    modules: dict[Path, ModuleType] = {}
    functions = []
    for each in given:
        if not callable(each):
            file, _, name = str(each).rpartition(":")
            if not file.endswith(".py"):
                raise LitModelError(f"{option} must be a function, or be written FILE.py:NAME. It is {each!r}.")
            if (path := Path(file).expanduser().resolve()) not in modules:
                modules[path] = import_file(path)
            if not callable(each := getattr(modules[path], name, None)):
                raise LitModelError(f"{file} has no function named {name!r}.")
        functions.append(each)
    return functions


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # inside a functools.partial
    return getattr(function, "__name__", type(function).__name__)


def reference_to(given: Any) -> str:
    """For settings.yaml. A function from Python is only named, as running its file again might do anything."""
    if callable(given):
        return f"<the Python function {name_of(given)}>"
    file, _, name = given.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{name}"
