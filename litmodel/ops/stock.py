"""The one test of whether a module is unmodified. Whatever skips a module's Python asks it first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as torch_module

HOOKS_ON_ALL = (
    torch_module._global_forward_pre_hooks,
    torch_module._global_forward_hooks,
    torch_module._global_backward_pre_hooks,
    torch_module._global_backward_hooks,
)
_PLAIN_CALLS = nn.Module.__call__, nn.ParameterDict.__call__, nn.ParameterList.__call__  # the last two only raise


class Modification(NamedTuple):
    """What makes something other than stock. A module does not know its own name, so `text` has {} for that."""

    thing: object
    text: str

    def describe(self, root: object) -> str:
        """With the name that it has within `root`, as in "hook on blocks.0.norm_2"."""
        names = root.named_modules() if isinstance(root, nn.Module) and "{}" in self.text else ()
        name = next((name for name, module in names if module is self.thing), None)
        return self.text.replace("{}", name or f"the {type(self.thing).__name__}")


_found = ContextVar[list[Modification] | None]("found", default=None)


@contextmanager
def noting_modifications() -> Iterator[list[Modification]]:
    """The list gets the cause each time that `is_stock` says no. So a kernel's `when` need not explain itself."""
    token = _found.set(found := list[Modification]())
    try:
        yield found
    finally:
        _found.reset(token)


def is_stock(thing: object, *methods: Callable) -> bool:
    """Whether it has no hooks, and would run these very methods, as in `is_stock(norm, Norm.forward)`.

    With no methods: whether it, and every module within it, has no hooks and runs only what its class defines.
    """
    modification = modification_of(thing, *methods)
    if modification and (found := _found.get()) is not None:
        found.append(modification)
    return modification is None


def modification_of(thing: object, *methods: Callable) -> Modification | None:
    """Why `is_stock` would say no."""
    if not methods:
        parts = thing.modules() if isinstance(thing, nn.Module) else (thing,)
        return next((found for part in parts if (found := _hook_on(part) or _own_function_of(part))), None)
    for method in methods:
        bound = getattr(thing, method.__name__, None)
        if getattr(bound, "__func__", None) is not method or getattr(bound, "__self__", None) is not thing:
            return override_of(thing, method.__name__)
    return _hook_on(thing)


def override_of(thing: object, name: str) -> Modification:
    """For a method that is not the expected one: who has put another in its place."""
    owner = next((base for base in type(thing).__mro__ if name in vars(base)), None)
    if name in getattr(thing, "__dict__", ()):
        return Modification(thing, f"{name} was assigned on {{}}")
    if owner is None:
        return Modification(thing, f"{{}} has no {name}")
    # Several of our own classes share a name, such as model.Linear and lora.Linear.
    file = owner.__module__.rpartition(".")[2] + "." if _package_of(owner) == "litmodel" else ""
    return Modification(thing, f"{file}{owner.__name__} has its own {name}")


def _hook_on(module: object) -> Modification | None:
    """Whatever runs when it is called, other than its `forward`."""
    if not isinstance(module, nn.Module):
        return None
    if any(hooks_of(module)):
        return Modification(module, "hook on {}")
    if any(HOOKS_ON_ALL):
        return Modification(module, "global hook on every module")
    return None if _is_plain(type(module).__call__) else override_of(module, "__call__")


def hooks_of(module: nn.Module) -> tuple[dict, ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def _is_plain(call: Any) -> bool:
    """A model's `__call__` also chooses its kernels, by `with_own_kernels`."""
    only_chooses_kernels = getattr(call, "only_chooses_kernels", None) is call
    return _is_plain(call.__wrapped__) if only_chooses_kernels else call in _PLAIN_CALLS


def _own_function_of(thing: object) -> Modification | None:
    """A function that it was given in place of a method, or one that is neither its author's nor PyTorch's."""
    authors = _package_of(type(thing)), "litmodel", "torch"
    for name, value in getattr(thing, "__dict__", {}).items():
        # A class in place of a class, such as `GPT.cache_class`, is only a setting.
        is_function = callable(value) and not isinstance(getattr(type(thing), name, None), type)
        if is_function and (hasattr(type(thing), name) or _package_of(value) not in authors):
            return override_of(thing, name)
    return None


def _package_of(thing: object) -> str:
    """For a `functools.partial`, that of its function."""
    return str(getattr(getattr(thing, "func", thing), "__module__", "")).partition(".")[0]
