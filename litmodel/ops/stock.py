"""The one test of whether a module is unmodified. Whatever skips a module's Python asks it first."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

HOOKS_ON_ALL = (
    torch_module._global_forward_pre_hooks,
    torch_module._global_forward_hooks,
    torch_module._global_backward_pre_hooks,
    torch_module._global_backward_hooks,
)
_PLAIN_CALLS = nn.Module.__call__, nn.ParameterDict.__call__, nn.ParameterList.__call__  # the last two only raise


def is_stock(thing: object, *methods: Callable) -> bool:
    """Whether it has no hooks, and would run these very methods, as in `is_stock(norm, Norm.forward)`.

    With no methods: whether it, and every module within it, has no hooks and runs only what its class defines.
    """
    if not methods:
        parts = thing.modules() if isinstance(thing, nn.Module) else (thing,)
        return not any(_is_hooked(part) or _has_own_function(part) for part in parts)
    for method in methods:
        bound = getattr(thing, method.__name__, None)
        if getattr(bound, "__func__", None) is not method or getattr(bound, "__self__", None) is not thing:
            return False
    return not _is_hooked(thing)


def _is_hooked(module: object) -> bool:
    """Whether calling it runs anything but its `forward`."""
    if not isinstance(module, nn.Module):
        return False
    return any(hooks_of(module)) or any(HOOKS_ON_ALL) or not _is_plain(type(module).__call__)


def hooks_of(module: nn.Module) -> tuple[dict, ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def _is_plain(call: Any) -> bool:
    """A model's `__call__` also chooses its kernels, by `with_own_kernels`."""
    only_chooses_kernels = getattr(call, "only_chooses_kernels", None) is call
    return _is_plain(call.__wrapped__) if only_chooses_kernels else call in _PLAIN_CALLS


def _has_own_function(thing: object) -> bool:
    """Whether it was given a function in place of a method, or one that is neither its author's nor PyTorch's."""
    authors = _package_of(type(thing)), "litmodel", "torch"
    for name, value in getattr(thing, "__dict__", {}).items():
        # A class in place of a class, such as `GPT.cache_class`, is only a setting.
        is_function = callable(value) and not isinstance(getattr(type(thing), name, None), type)
        if is_function and (hasattr(type(thing), name) or _package_of(value) not in authors):
            return True
    return False


def _package_of(thing: object) -> str:
    """For a `functools.partial`, that of its function."""
    return str(getattr(getattr(thing, "func", thing), "__module__", "")).partition(".")[0]
