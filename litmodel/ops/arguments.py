"""Find, describe and copy the tensors among a call's arguments, which may lie within tuples, modules or dataclasses."""

import math
import weakref
from bisect import bisect_left
from collections.abc import Callable, Hashable
from contextlib import suppress
from copy import copy
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache
from itertools import islice
from operator import setitem
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_SIZE_CLASSES = 0, 1, 2, 4, 8, 16, 64, 512  # a kernel may take another route from one of these to the next
_TENSORS, _AS_THEY_ARE = {Tensor, nn.Parameter}, {type(None), bool, str}
_FEW = 8
_DEEPEST = 6  # objects within objects, which may refer back to one another


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """`value`, with `function(x)` in place of each tensor x. Whatever holds no changed tensor stays the same object."""
    return _map(value, function, {})


def _map(value: Any, function: Callable[[Tensor], Tensor], done: dict[int, Any]) -> Any:
    if id(value) in done:
        return done[id(value)]
    if isinstance(value, Tensor):
        return done.setdefault(id(value), function(value))
    done[id(value)] = value  # for now, in case it refers back to itself
    old = members(value)
    changed = {key: new for key, member in old.items() if (new := _map(member, function, done)) is not member}
    if changed and isinstance(value, tuple | list):
        done[id(value)] = getattr(value, "_make", type(value))((old | changed).values())
    elif changed:
        done[id(value)] = other = copy(value)
        put: Any = setitem if isinstance(value, dict) else object.__setattr__  # a frozen dataclass allows no other way
        for key, new in changed.items():
            put(other, key, new)
    return done[id(value)]


def members(value: Any) -> dict[Any, Any]:
    """What it holds, by index, key or name."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return vars(value) if isinstance(value, nn.Module) else {}


def tensors_in(value: Any) -> list[Tensor]:
    """Each of them once, always in the same order."""
    found: list[Tensor] = []

    def note(x: Tensor) -> Tensor:
        found.append(x)
        return x

    map_tensors(value, note)
    return found


def needs_grad(*values: Any) -> bool:
    if not torch.is_grad_enabled():
        return False
    given = ((value,) if isinstance(value, Tensor) else tensors_in(value) for value in values if value is not None)
    return any(x.requires_grad for tensors in given for x in tensors)


def device_of(arguments: tuple) -> torch.device:
    """That of the first tensor."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            return argument.device
    return next((x.device for x in tensors_in(arguments)), torch.device("cpu"))


def copy_with_strides(x: Tensor) -> Tensor:
    """A kernel that ignores a stride would be right on a contiguous copy."""
    if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)):
        return x  # it is expanded, so nothing can write to it
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)


def signature(arguments: tuple, memo: dict) -> Hashable:
    """What a call is like. A kernel that is right for one call is taken to be right for any with the same signature.

    It has dtypes, flags and names as they are, and sizes and numbers roughly. `memo` spares describing an object twice.
    """
    return _describe(arguments, memo)


def _describe(values: Any, memo: dict, sized: bool = True, depth: int = 0) -> tuple:
    """Every call of a kernel pays for this loop, so the commonest kinds of value are dealt with inside it."""
    found: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            found.append(value)
        elif kind is int or kind is float:
            found.append(_rough_number(value))
        elif kind in _TENSORS or isinstance(value, Tensor):
            layout = (_rough_shape(value.shape), value.is_contiguous()) if sized else None
            found += kind, value.dtype, value.get_device(), value.requires_grad, layout
        elif own := getattr(kind, "rough_description", None):  # for a class that is passed too often to be searched
            found += kind, own(value)
        elif (known := memo.get(id(value))) and known[1]() is value:
            found.append(known[0])
        else:
            found.append(_describe_other(value, memo, sized, depth))
    return tuple(found)


def _describe_other(value: Any, memo: dict, sized: bool, depth: int) -> Any:
    if isinstance(value, Enum | np.generic):
        return value if isinstance(value, Enum) else _describe([value.item()], memo)
    if depth > _DEEPEST:
        return type(value)
    if isinstance(value, tuple):
        return _describe(value, memo, sized, depth + 1)
    description = hash((type(value), _describe_parts(value, memo, depth + 1)))
    with suppress(TypeError):  # the memo must keep nothing alive, and a list or a dict has no weak reference
        memo[id(value)] = description, weakref.ref(value)
    return description


def _describe_parts(value: Any, memo: dict, depth: int) -> Hashable:
    if isinstance(value, list | set | frozenset) and all(isinstance(each, int | float | str) for each in value):
        return frozenset(value) if len(value) <= _FEW else type(value)
    if isinstance(value, list | set | frozenset | nn.ModuleList):  # the first stands for all
        return _describe(islice(value, 1), memo, False, depth)
    if isinstance(value, nn.Module):
        settings = [each for name, each in vars(value).items() if name[0] != "_"]
        held = *value._parameters.values(), *value._buffers.values(), *value._modules.values()
        return _describe([*settings, *held], memo, True, depth)
    if callable(value) or isinstance(value, torch.dtype | torch.device):
        return getattr(value, "__code__", None) or repr(value)
    parts = members(value) or getattr(value, "__dict__", {})
    # The sizes of a batch's own tensors change from call to call, and the other arguments show them anyway.
    return _describe([each for name, each in parts.items() if str(name)[:1] != "_"], memo, False, depth)


@lru_cache(4096, typed=True)
def _rough_number(number: float) -> Hashable:
    """A small whole number may be a mode, so it is kept as it is. Of any other, the sign and the magnitude are."""
    return (
        (number,) if abs(number) <= _FEW and number % 1 == 0 else (number > 0, math.frexp(min(abs(number), 1e300))[1])
    )


@lru_cache(4096)
def _rough_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A kernel is often compiled for one width, so a last size that looks like a model's is kept as it is."""
    is_width = len(shape) > 1 and shape[-1] % 32 == 0
    return *(bisect_left(_SIZE_CLASSES, size) for size in shape), shape[-1] if is_width else 0
