"""A class and its arguments, written as jsonargparse writes them: a `class_path` and `init_args`.

jsonargparse itself would import torch just to show --help, and can neither name a file nor take a class from Python.
"""

import inspect
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cached_property
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from litmodel.errors import LitModelError
from litmodel.files import find_in_file

# For each option: the module that has torch's own classes, their base, and the class where none is named.
_OPTIONS = {
    "optimizer": ("torch.optim", "Optimizer", "torch.optim.AdamW"),
    "lr_scheduler": ("torch.optim.lr_scheduler", "LRScheduler", None),
}
_IN_A_FILE = re.compile(r".+\.py:\w+")


class ClassChoice:
    """What was given for `option`: a class, its path, or a mapping with `class_path` and `init_args`."""

    def __init__(self, option: str, given: Any) -> None:
        self.option = option
        self._home, self._base, default = _OPTIONS[option]
        spec = given if isinstance(given, Mapping) else {"class_path": given}
        if unknown := [key for key in spec if key not in ("class_path", "init_args")]:
            raise LitModelError(f"{option} takes class_path and init_args, not {unknown[0]}. Put that in init_args.")
        self.class_path = default if spec.get("class_path") is None else spec["class_path"]
        self.init_args = spec.get("init_args") or {}
        if not isinstance(self.class_path, str | type):
            example = f"{self._home}.NAME or FILE.py:NAME"
            raise LitModelError(f"{option} needs a class, or its path, such as {example}. It has {self.class_path!r}.")
        if not isinstance(self.init_args, Mapping):
            raise LitModelError(f"The init_args of {option} must map names to values, not be {self.init_args!r}.")

    @cached_property
    def cls(self) -> Any:
        found = self._import(self.class_path) if isinstance(self.class_path, str) else self.class_path
        if not (isinstance(found, type) and issubclass(found, getattr(import_module(self._home), self._base))):
            raise LitModelError(f"{self.option} must be a subclass of {self._home}.{self._base}, and {found} is not.")
        return found

    def _import(self, path: str) -> Any:
        if path.startswith("<"):
            raise LitModelError(
                f"{self.option} is only a name: {path}. Give it again, as --{self.option} FILE.py:NAME."
            )
        if ":" in path or path.endswith(".py"):
            return find_in_file(path, self.option, "class")
        try:
            return resolve_name(path if "." in path else f"{self._home}.{path}")
        except Exception as error:  # importing runs the module, which may raise anything
            guess = get_close_matches(path.rpartition(".")[2], dir(import_module(self._home)), n=1)
            way_out = f"Did you mean {self._home}.{guess[0]}?" if guess else "For a file of yours, write FILE.py:NAME."
            raise LitModelError(f"Cannot import the {self.option} {path!r}: {error}. {way_out}") from error

    @property
    def name(self) -> str:
        """torch's classes have their whole path. Any other has only its name, as its file may move."""
        name = self.cls.__name__
        return f"{self._home}.{name}" if getattr(import_module(self._home), name, None) is self.cls else name

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The constructor's, after the first. Through `**kwargs` it also takes those of its bases."""
        found: dict[str, inspect.Parameter] = {}
        for each in self.cls.__mro__:
            if "__init__" in vars(each):
                own = list(inspect.signature(each.__init__).parameters.values())[1:]
                found = {one.name: one for one in own[1:] if one.kind is not one.VAR_KEYWORD} | found
                if not any(one.kind is one.VAR_KEYWORD for one in own):
                    break
        return found

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """`init_args`, checked. One that is written FILE.py:NAME becomes that function."""
        takes_any = inspect.getfullargspec(self.cls.__init__).varkw
        arguments = {}
        for name, value in self.init_args.items():
            flag = f"{self.option}.{name}"
            if name not in self.parameters and not takes_any:
                takes = ", ".join(self.parameters) or "none"
                raise LitModelError(f"{flag} is not an argument of {self.name}, which takes {takes}.")
            if isinstance(self._default(name), bool) and not isinstance(value, bool):  # any text would pass for true
                raise LitModelError(f"{flag} must be true or false, not {value!r}.")
            arguments[name] = find_in_file(value, flag, "function") if _is_in_a_file(value) else value
        return arguments

    def _default(self, name: str) -> Any:
        return self.parameters[name].default if name in self.parameters else inspect.Parameter.empty

    def describe(self, arguments: Mapping[str, Any]) -> str:
        """Such as "torch.optim.SGD(momentum=0.9)". It is the same however the choice was written."""
        plain = {name: _as_yaml(value) for name, value in sorted(arguments.items())}
        defaults = {name: _as_yaml(self._default(name)) for name in plain}
        shown = ", ".join(f"{name}={value}" for name, value in plain.items() if value != defaults[name])
        return f"{self.name}({shown})" if shown else self.name

    def as_setting(self) -> dict[str, Any]:
        """For settings.yaml. A class from Python is only named, as running its file again might do anything."""
        is_torchs = self.name.startswith(self._home)
        return _as_yaml({"class_path": self.name if is_torchs else self.class_path, "init_args": self.init_args})


def _is_in_a_file(value: Any) -> bool:
    return isinstance(value, str) and bool(_IN_A_FILE.fullmatch(value))


def _as_yaml(value: Any) -> Any:
    """Only numbers, text, lists and mappings, with paths that hold from any folder."""
    if _is_in_a_file(value):
        file, _, name = value.rpartition(":")
        return f"{Path(file).expanduser().resolve()}:{name}"
    if isinstance(value, Mapping):
        return {key: _as_yaml(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_yaml(item) for item in value]
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if not callable(value) and hasattr(value, "tolist"):  # a tensor, or one of NumPy's numbers
        return value.tolist()
    return f"<{getattr(value, '__name__', type(value).__name__)}, from Python>"
