"""A shortcut skips Python on the strength of a property of the whole model, as when a decode step is replayed.

It obeys a kernel's rules. Every module must be of a class that its trials have, with no hooks, and the lines that it
skips must be those that it was checked against. A constructor may read a setting too, and no trace would show that. So
a setting that is new since the record was made must be at its default, until some trial has moved it.

A shortcut may also take a user's word. A class that sets the attribute which `promise` names answers for itself and for
the modules within it. A class that only builds parts needs to promise nothing.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from types import FunctionType
from typing import Any, TypeVar

from torch import Tensor, nn

from litmodel.ops.backends import note_once
from litmodel.ops.fingerprints import Fingerprint
from litmodel.ops.stock import modification_of

Function = TypeVar("Function", bound=Callable)

_CONTAINERS = {object, nn.Module, nn.ModuleList, nn.ParameterDict}
_NOT_IN_A_PASS = "__init__", "__dict__", "__weakref__", "init_weights", "is_trainable", "extra_repr"
_FSDP = "torch.distributed"  # it gives a block a subclass, which does its work by hooks

SHORTCUTS: dict[str, "Shortcut"] = {}


class Shortcut:
    def __init__(self, name: str, module: str, note: str, promise: str | None = None) -> None:
        """`module` is where it is defined, and `note` is what to say when an edit turns it off."""
        self.name, self.note, self._promise = name, note, promise
        self.fingerprint = Fingerprint(name, sys.modules[module])
        self.case_makers: list[Callable[[], Iterable]] = []
        # While its trials run it is always allowed, and this gathers their "classes" and their "settings".
        self.on_trial: dict[str, set[str]] | None = None
        SHORTCUTS[name] = self

    def cases(self, function: Function) -> Function:
        """Register a generator of `Trial`s."""
        self.case_makers.append(function)
        return function

    def knows(self, *things: object) -> bool:
        """Whether they, and the modules within them, are all unmodified and of classes that it was checked with."""
        return self._why_unknown(things, _parts_of(things), promise=None) is None

    def trusts(self, *things: object) -> bool:
        """Likewise, but a class's promise counts too."""
        return self._why_unknown(things, _parts_of(things), self._promise) is None

    def allows(self, *things: object, within: Iterable[object] = ()) -> bool:
        """Whether it trusts them, and none of their lines has been edited. Of `within`, only the classes count."""
        return self.why_not(*things, within=within) is None

    def why_not(self, *things: object, within: Iterable[object] = ()) -> str | None:
        """What keeps it from allowing them, if anything does."""
        parts = [*_parts_of(things), *within]
        if reason := self._why_unknown(things, parts, self._promise):
            return reason
        moved = _moved_settings(things)
        if self.on_trial is not None:
            self.on_trial["settings"] |= moved
            return None
        if untried := sorted(moved - set(self.fingerprint.record["settings"])):
            reason = f"{untried[0]} is set, and `litmodel kernels check --renew` has not tried that"
            note_once(f"{self.note}: {reason}.")
            return reason
        # An edit to a kind of layer that this model lacks is of no concern.
        absent = _files_of(self.fingerprint.record["classes"]) - _files_of(_classes_of(parts))
        for name in self.fingerprint.changes():
            if name.partition(":")[0] not in absent:
                note_once(f"{self.note}: {self.fingerprint.explain(name)}.")
                return self.fingerprint.locate(name)
        return None

    def is_unedited(self) -> bool:
        """Whether none of its lines has been edited, for a shortcut that asks nothing of a model's classes."""
        if self.on_trial is not None:
            self.on_trial["classes"].add("builtins:object")  # any will do
            return True
        if changes := self.fingerprint.changes():
            note_once(f"{self.note}: {self.fingerprint.explain(changes[0])}.")
        return not changes

    def _why_unknown(self, things: tuple, parts: list[Any], promise: str | None) -> str | None:
        for thing in things:
            if modification := modification_of(thing):
                return modification.describe(thing)
        classes = _classes_of(parts)
        if self.on_trial is not None:
            self.on_trial["classes"] |= classes
            return None
        unknown = classes - set(self.fingerprint.record.get("classes", ()))
        if unknown and promise:
            promised = {id(each) for part in parts if _promises(type(part), promise) for each in _parts_of((part,))}
            others = [part for part in parts if id(part) not in promised or getattr(part, promise, None) is False]
            unknown &= _classes_of(others, but_for=_only_builds)
        if not unknown:
            return None
        name = min(unknown).rpartition(":")[2].rpartition(".")[2]
        return f"it has not been checked with {name}" + (f", which does not set `{promise} = True`" if promise else "")


def _classes_of(parts: list[Any], but_for: Callable[[type], bool] = lambda _: False) -> set[str]:
    bases = {base for kind in set(map(type, parts)) for base in kind.__mro__ if not but_for(base)} - _CONTAINERS
    # A plain function may stand where a module would, as in a block that lacks a norm.
    functions = {each for part in parts for each in vars(part).values() if type(each) is FunctionType}
    named = (each for each in bases | functions if not each.__module__.startswith(_FSDP))
    return {f"{each.__module__}:{each.__qualname__}" for each in named}


def _promises(kind: type, promise: str) -> bool:
    """A subclass that adds code of its own is not covered by its parent's word."""
    theirs = (base for base in kind.__mro__ if not base.__module__.startswith("litmodel."))
    last_word = next(base for base in theirs if promise in vars(base) or not _only_builds(base))
    return vars(last_word).get(promise) is True


def _only_builds(kind: type) -> bool:
    """Whether none of the functions that this very class defines runs in a forward pass."""
    functions = (name for name, value in vars(kind).items() if hasattr(type(value), "__get__"))
    return all(name.startswith("make_") or name in _NOT_IN_A_PASS for name in functions)


def _parts_of(things: tuple[object, ...]) -> list[Any]:
    return [part for thing in things for part in (thing.modules() if isinstance(thing, nn.Module) else [thing])]


def _moved_settings(things: tuple[object, ...]) -> set[str]:
    """The fields of the modules' `config` that are off their defaults. Those of a user's subclass are not counted."""
    configs = {id(config): config for part in _parts_of(things) if is_dataclass(config := vars(part).get("config"))}
    moved = set()
    for config in configs.values():
        kind = next((base for base in type(config).__mro__ if base.__module__.startswith("litmodel.")), None)
        for field in fields(kind) if kind else ():
            if isinstance(value := getattr(config, field.name), Tensor) or value != field.default:
                moved.add(field.name)
    return moved


def _files_of(names: Iterable[str]) -> set[str]:
    return {name.partition(":")[0] for name in names}
