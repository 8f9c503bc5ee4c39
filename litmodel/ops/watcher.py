"""Has a module changed? Whatever is kept from one call or one token to the next asks the module's `Watcher`.

PyTorch announces almost no change, so a watcher keeps an outline of the module, and compares it with what is there now:

    modules     which they are, their classes, what those classes define, and their hooks
    settings    every attribute, and every field of a `config`
    tensors     where each is in memory, its shape, and PyTorch's count of the writes to it

PyTorch does not count a write through `.data`, or to a tensor made in inference mode, so no watcher sees those.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import is_dataclass
from itertools import chain, compress
from operator import attrgetter, call, getitem, is_
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from litmodel.ops.stock import HOOKS_ON_ALL, hooks_of

Value = TypeVar("Value")

_PART = 64  # A model may have 10,000 experts. A glance takes in this many of them.
# `training` is among these. Generation always runs without dropout, so nothing that is kept depends on it.
_NOT_SETTINGS = {*vars(nn.Module()), "_watcher"}


def _count_fused_writes(optimizer: Optimizer, *_: object) -> None:
    """PyTorch counts the writes of an optimiser's step, except with `fused=True`."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version([each for each in group["params"] if each.grad is not None])


register_optimizer_step_post_hook(_count_fused_writes)


class Watcher:
    """Get one with `Watcher.of(module)`. After a `look` or a `glance`, two marks say whether anything has changed.

    Attributes:
        version: It is a new object after any change. Keys and values that were cached before then are stale.
        layout: Likewise, but a write to a tensor leaves it as it is. A recorded step reads the tensors anew.
    """

    def __init__(self, module: nn.Module) -> None:
        self.version = self.layout = object()
        self._module = weakref.ref(module)
        self._outlines: list[_Outline] = []  # one for each part that `_split` makes
        self._facts: dict[Hashable, Any] = {}
        self._n_hooks_ever = self._n_glances = 0
        self._has_lost_memory = False
        self._lock = threading.RLock()

    @staticmethod
    def of(module: nn.Module) -> "Watcher":
        """It is kept on the module, as a global table would keep alive any module that its own hooks refer to."""
        watcher = vars(module).get("_watcher")
        if watcher is None or watcher._module() != module:  # a shallow copy comes with its original's
            watcher = vars(module)["_watcher"] = Watcher(module)
        return watcher

    def __reduce__(self) -> tuple:
        """A module that is deep-copied or pickled has None in its place."""
        return type(None), ()

    def look(self) -> None:
        """Compare everything."""
        with self._lock:
            self._compare(range(len(self._outlines)), is_thorough=True)

    def glance(self) -> None:
        """This is cheap enough for every token. It leaves out the tensors' shapes, and takes the experts in turns."""
        with self._lock:
            # `next_id` counts every hook that is ever registered.
            if self._has_lost_memory or self._n_hooks_ever != RemovableHandle.next_id:
                self.look()
                return
            self._n_glances += 1
            n_others = len(self._outlines) - 1
            self._compare([0, 1 + self._n_glances % n_others] if n_others > 0 else [0], is_thorough=False)

    def once(self, key: Hashable, find: Callable[[], Value]) -> Value:
        """`find()`, which is remembered for as long as `layout` stays. None is not remembered."""
        with self._lock:
            if (found := self._facts.get(key)) is None:
                found = self._facts[key] = find()
            return found

    @contextmanager
    def same_results(self) -> Iterator[None]:
        """For a change after which the module computes what it did before, so that `version` can stay."""
        with self._lock:
            self.look()
            version = self.version
            yield
            self.look()
            self.version = version

    def tensors(self) -> list[Tensor]:
        """Its parameters, buffers and other tensors. Just after a look, this is a much quicker `parameters()`."""
        return [tensor for outline in self._outlines for tensor in outline.tensors.read()]

    def _compare(self, numbers: Iterable[int], is_thorough: bool) -> None:
        self._n_hooks_ever, self._has_lost_memory = RemovableHandle.next_id, False
        outlines = self._outlines
        with torch._C.DisableTorchFunction():  # a step that is being recorded must not take these calls for its own
            for number in numbers if outlines else ():
                match outlines[number].what_changed(is_thorough):
                    case "modules":
                        self._outlines = []
                        break
                    case "layout":
                        outlines[number] = _Outline(outlines[number].part, self._on_memory_freed)
                        self._start_layout()
                    case "values":
                        self.version = object()
            if not self._outlines and (module := self._module()) is not None:
                parts = _split(module, self._on_module_freed)
                self._outlines = [_Outline(part, self._on_memory_freed) for part in parts]
                self._start_layout()

    def _start_layout(self) -> None:
        self.version = self.layout = object()
        self._facts = {}

    def _on_memory_freed(self) -> None:
        """What was remembered must not keep the rest of a stack of experts alive."""
        self._facts, self._has_lost_memory = {}, True

    def _on_module_freed(self, _: object) -> None:
        """Its outline must not keep its weights alive."""
        self._facts, self._outlines = {}, []


class _Places:
    """Some entries of some dicts. It does not hold their values, and reads them all with no loop in Python."""

    def __init__(self) -> None:
        self._tables: list[Any] = []
        self._names: list[str] = []

    def add(self, table: Mapping, name: str) -> None:
        self._tables.append(table)
        self._names.append(name)

    def read(self) -> list[Any]:
        return list(map(getitem, self._tables, self._names))


class _Part(NamedTuple):
    """Some modules, which it holds weakly, and the places in their parents where they sit."""

    modules: list[weakref.ref]
    places: _Places


def _split(root: nn.Module, on_freed: Callable) -> list[_Part]:
    """The first part is what every glance takes in. The others share out the experts, as lists within a list.

    The first expert of each list stays in the first part, so whatever is done to all of them is seen at once.
    """
    parts, seen, n_experts = [_Part([], _Places())], {root}, 0
    waiting = [(root, parts[0], isinstance(root, nn.ModuleList))]
    while waiting:
        module, part, is_in_list = waiting.pop()
        part.modules.append(weakref.ref(module, on_freed))
        is_list = isinstance(module, nn.ModuleList)
        for number, (name, child) in enumerate(list(module._modules.items())):
            its_part = part
            if is_list and is_in_list and number > 0:
                if n_experts % _PART == 0:
                    parts.append(_Part([], _Places()))
                its_part, n_experts = parts[-1], n_experts + 1
            its_part.places.add(module._modules, name)
            if child is not None and child not in seen:
                seen.add(child)
                waiting.append((child, its_part, is_in_list or is_list))
    return parts


class _Outline:
    """A part as it was at one moment. It is compared for each token, so its loops are `map`s, which run in C."""

    def __init__(self, part: _Part, on_freed: Callable[[], None]) -> None:
        modules = [module for module in map(call, part.modules) if module is not None]
        self.part = part
        self.tensors, self._odd_tensors, self._settings = _Places(), _Places(), _Places()
        self._note_modules(modules)
        self._note_settings(modules)
        self._note_tensors(on_freed)

    def _note_modules(self, modules: list[nn.Module]) -> None:
        self._children = list(map(id, self.part.places.read()))
        self._parents = [each._modules for each in modules if each._modules or isinstance(each, Sized)]
        self._n_children = list(map(len, self._parents))
        self._classes = list(map(type, modules))
        self._hooks = [*HOOKS_ON_ALL, *chain.from_iterable(map(hooks_of, modules))]
        self._hook_ids = list(chain.from_iterable(self._hooks))

    def _note_settings(self, modules: list[nn.Module]) -> None:
        """Every entry of every dict that holds attributes. This also finds the tensors."""
        self._sized: list[Sized] = [hooks for hooks in self._hooks if hooks]  # an entry that comes or goes shows here
        configs = {id(each): vars(each) for module in modules if is_dataclass(each := vars(module).get("config"))}
        classes = {base for kind in set(self._classes) for base in kind.__mro__[:-1]}
        for table in (*map(vars, classes), *configs.values()):
            self._add(table, list(table))
        for module in modules:
            self._add_module(module)
        self._lengths = list(map(len, self._sized))
        self._values = self._settings.read()
        # A list, such as `config.rope_layers`, may be changed in place.
        self._lists = [value for config in configs.values() for value in config.values() if type(value) is list]
        self._items = list(map(list, self._lists))
        self._odd_ids = list(map(id, self._odd_tensors.read()))

    def _note_tensors(self, on_freed: Callable[[], None]) -> None:
        tensors = self.tensors.read()
        self._addresses, self._shapes = list(map(Tensor.data_ptr, tensors)), _shapes(tensors)
        self._counts_writes = [not each.is_inference() for each in tensors]
        self._n_writes = self._count_writes(tensors)

        # New memory may come at the address of some that was freed, so the addresses alone could miss a change.
        freed: list[object] = []

        def note_freed(memory: object) -> None:
            freed.append(True)
            on_freed()

        self._freed, self._memory = freed, [weakref.ref(each.untyped_storage(), note_freed) for each in tensors]

    def what_changed(self, is_thorough: bool) -> Literal["modules", "layout", "values"] | None:
        try:
            children = list(map(id, self.part.places.read()))
        except KeyError:
            return "modules"
        if children != self._children or list(map(len, self._parents)) != self._n_children:
            return "modules"
        try:
            tensors = self.tensors.read()
            if not self._has_same_settings() or self._freed or list(map(Tensor.data_ptr, tensors)) != self._addresses:
                return "layout"
            if is_thorough and (_shapes(tensors), [*chain(*self._hooks)]) != (self._shapes, self._hook_ids):
                return "layout"
            n_writes, self._n_writes = self._n_writes, self._count_writes(tensors)
        except (KeyError, TypeError, RuntimeError):  # an entry is gone, or is no longer an ordinary tensor
            return "layout"
        return None if n_writes == self._n_writes else "values"

    def _has_same_settings(self) -> bool:
        return (
            list(map(type, map(call, self.part.modules))) == self._classes
            and list(map(len, self._sized)) == self._lengths
            and all(map(is_, self._settings.read(), self._values))
            and self._lists == self._items
            and list(map(id, self._odd_tensors.read())) == self._odd_ids
        )

    def _add_module(self, module: nn.Module) -> None:
        self._add(vars(module), list(vars(module).keys() - _NOT_SETTINGS))
        for table in (module._parameters, module._buffers):
            if table:
                self._add(table, list(table))

    def _add(self, table: Mapping, names: list[str]) -> None:
        self._sized.append(table)
        for name in names:
            if not isinstance(value := table[name], Tensor):
                self._settings.add(table, name)
            elif type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided:
                self.tensors.add(table, name)
            else:  # a sharded or a sparse tensor has no address
                self._odd_tensors.add(table, name)

    def _count_writes(self, tensors: list[Tensor]) -> list[int]:
        return list(map(attrgetter("_version"), compress(tensors, self._counts_writes)))


def _shapes(tensors: list[Tensor]) -> tuple[list, list]:
    return list(map(attrgetter("shape", "dtype"), tensors)), list(map(Tensor.stride, tensors))
