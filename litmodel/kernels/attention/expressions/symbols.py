"""Turn a `score_mod` or a `mask_mod` into a graph of simple operations, by running it on symbols.

    score + slopes[h] * (kv_idx - q_idx)   ->   add(score, mul(load(slopes, h), float(sub(kv_idx, q_idx))))

A mod is traced anew on every call, so whatever it reads in Python is never stale. That takes a few microseconds
an operation, as equal operations give the very same node. What a mod works out from real tensors alone, such as
`self.log_slopes.exp()`, is simply run by PyTorch, and the graph reads the result.

Each whole number carries the range that it can lie in. That says whether it fits 32 bits, and whether an index
needs a check.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LONGEST = 2**26  # no position, and no sequence's number, is this large
_INT64 = -(2**63), 2**63 - 1
_LITERALS = 0, 1, -1, 2, math.inf, -math.inf  # any other number is an argument, so a new value costs no compilation

FUNCTIONS: dict[str, Callable] = {}  # PyTorch's, by name. functions.py fills it


class Untraceable(Exception):
    """The mod does something that the kernels cannot. The message says what."""


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. printing.py lists them."""

    op: str
    inputs: tuple["Node", ...]
    kind: str  # "bool", "int32", "int64" or "float"
    low: int = 0  # the range of a whole number
    high: int = 1
    detail: Any = None  # the name of an input, the value of a number, or the `Read` of a load


@dataclass(frozen=True)
class Read:
    """What a load reads."""

    tensor: int  # its number among the tensors of the trace
    dtype: torch.dtype
    is_trained: bool
    head_axis: int | None  # the axis that is indexed by h itself, if one is


class _Operand:
    """Hands PyTorch's functions, its methods and Python's operators to `apply`."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            return Table(args[0])[args[1]]
        if function is F.embedding and kwargs["max_norm"] is None and kwargs["padding_idx"] is None:
            return Table(args[1])[args[0]]
        return apply(function.__name__.removeprefix("__").removesuffix("__"), *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(apply, name, self)


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
    "matmul",
):
    setattr(_Operand, f"__{_name}__", lambda x, y, name=_name: apply(name, x, y))
    setattr(_Operand, f"__r{_name}__", lambda x, y, name=_name: apply(name, y, x))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(_Operand, f"__{_name}__", lambda *xs, name=_name: apply(name, *xs))


class Symbol(_Operand):
    """What a mod is given in place of a tensor of one number. Using it adds to the graph."""

    ndim, shape = 0, torch.Size()

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def dtype(self) -> torch.dtype:
        return {"float": torch.float32, "bool": torch.bool}.get(self.node.kind, torch.int64)

    @property
    def device(self) -> torch.device:
        return _tracing.get()[1]

    def where(self, condition: Any, other: Any) -> Any:
        return apply("where", condition, self, other)

    def __bool__(self, *_: Any) -> Any:
        raise Untraceable("Python asks for a value, as `if`, `and`, `max` and `math.exp` do. Use PyTorch's functions")

    __int__ = __float__ = __index__ = __getitem__ = __bool__


class Table(_Operand):
    """A real tensor that symbols index. It becomes a symbol once every axis has its index."""

    def __init__(self, tensor: Tensor, indices: tuple = ()) -> None:
        self.tensor, self.indices = tensor, indices

    def __getitem__(self, index: Any) -> Any:
        indices = *self.indices, *(index if isinstance(index, tuple) else [index])
        if not all(isinstance(each, Symbol | Tensor | int) for each in indices) or len(indices) > self.tensor.ndim:
            raise Untraceable("a tensor is indexed by something other than one number for each axis")
        return Table(self.tensor, indices) if len(indices) < self.tensor.ndim else load(self.tensor, indices)


_tracing: ContextVar[tuple[list[Tensor], torch.device]] = ContextVar("tracing")


@contextmanager
def tracing(device: torch.device) -> Iterator[list[Tensor]]:
    """The list gathers the tensors that are read within this block."""
    token = _tracing.set(([], device))
    try:
        yield _tracing.get()[0]
    finally:
        _tracing.reset(token)


@lru_cache
def inputs(n_head: int) -> dict[str, Any]:
    """The arguments of a `score_mod`, in their order."""
    ends = {"b": LONGEST, "h": n_head, "q_idx": LONGEST, "kv_idx": LONGEST}
    indices = {name: Symbol(Node("input", (), "int32", 0, end - 1, name)) for name, end in ends.items()}
    return {"score": Symbol(Node("input", (), "float", detail="score"))} | indices


def apply(name: str, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's function of this name, on symbols."""
    if name not in FUNCTIONS:
        raise Untraceable(f"the kernels have no `{name}`")
    return _apply(name, *map(_hashable, args), **{key: _hashable(value) for key, value in kwargs.items()})


def _hashable(x: Any) -> Any:
    if isinstance(x, Table):
        raise Untraceable("it uses a whole row of a tensor, and the kernels read one number at a time")
    return symbol(x).node if isinstance(x, Symbol | Tensor) else x


@lru_cache(8192, typed=True)
def _apply(name: str, *args: Any, **kwargs: Any) -> Any:
    def unwrap(x: Any) -> Any:
        return Symbol(x) if isinstance(x, Node) else x

    try:
        return FUNCTIONS[name](*map(unwrap, args), **{key: unwrap(value) for key, value in kwargs.items()})
    except TypeError as error:
        raise Untraceable(f"the kernels have no `{name}` with these arguments") from error


def symbol(x: Any) -> Any:
    """A symbol for a Python number, or for a tensor that has one element."""
    if isinstance(x, Symbol):
        return x
    if isinstance(x, Tensor) and x.numel() == 1:
        if x.is_cpu and _tracing.get()[1].type != "cpu" and not x.requires_grad:
            return symbol(x.item())  # PyTorch, too, takes such a tensor for a plain number
        return load(x, (0,) * x.ndim)
    if isinstance(x, int | float):
        return Symbol(_number(x, is_literal=x in _LITERALS or x != x))
    raise Untraceable(f"it uses a whole {type(x).__name__}, and the kernels take one number at a time")


@lru_cache(8192, typed=True)
def _number(value: float, is_literal: bool) -> Node:
    op = "literal" if is_literal else "number"
    if isinstance(value, bool | float):
        return Node(op, (), "bool" if isinstance(value, bool) else "float", detail=value)
    return Node(op, (), _kind_for(value, value), value, value, value)


def literal(value: float) -> Any:
    """A number that is written into the kernel's code."""
    return Symbol(_number(value, is_literal=True))


def _kind_for(low: int, high: int) -> str:
    return "int32" if low > -(2**31) and high < 2**31 else "int64"


def load(tensor: Tensor, indices: tuple) -> Any:
    tensors, device = _tracing.get()
    if tensor.device != device or type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_complex():
        raise Untraceable(f"it reads a tensor that is not a plain one on {device}")
    number = next((i for i, each in enumerate(tensors) if each is tensor), len(tensors))
    tensors[number : number + 1] = [tensor]
    is_trained = tensor.requires_grad and torch.is_grad_enabled()
    return _load(number, tensor.dtype, is_trained, tensor.shape, *(symbol(each).node for each in indices))


@lru_cache(8192)
def _load(number: int, dtype: torch.dtype, is_trained: bool, shape: torch.Size, *indices: Node) -> Any:
    if 0 in shape or any(index.kind in ("float", "bool") for index in indices):
        raise Untraceable("an index is not a whole number, or its tensor is empty")
    offset = symbol(0)
    for node, size in zip(indices, shape, strict=True):
        index: Any = Symbol(node)
        if node.low < 0:  # it counts from the end
            index = where(index < 0, index + size, index)
        if index.node.low < 0 or index.node.high >= size:
            index = checked(index.clamp(0, size - 1), (index >= 0) & (index < size))
        offset = offset * size + index if offset.node.high else index

    head_axis = next((axis for axis, node in enumerate(indices) if (node.op, node.detail) == ("input", "h")), None)
    read = Read(number, dtype, is_trained, head_axis)
    if dtype.is_floating_point or dtype == torch.bool:
        return Symbol(Node("load", (offset.node,), "bool" if dtype == torch.bool else "float", detail=read))
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return Symbol(Node("load", (offset.node,), _kind_for(low, high), low, high, read))


def checked(safe: Any, is_right: Any) -> Any:
    """Where PyTorch would raise an error, a kernel goes on with a safe value, and the score becomes NaN."""
    return Symbol(Node("checked", (safe.node, is_right.node), safe.node.kind, safe.node.low, safe.node.high))


# The simple operations. Each first brings its operands to one kind, as PyTorch does.


def cast(x: Any, kind: str) -> Any:
    if (node := symbol(x).node).kind == kind:
        return Symbol(node)
    if kind == "bool":
        return x != 0
    low, high = _INT64 if node.kind == "float" else (node.low, node.high)
    return Symbol(Node("cast", (node,), kind, low, high))


def common_kind(*xs: Any) -> str:
    return max((symbol(x).node.kind for x in xs), key=["bool", "int32", "int64", "float"].index)


def binary(op: str, x: Any, y: Any) -> Any:
    x, y, kind = symbol(x), symbol(y), common_kind(x, y)
    if op == "mul" and y.node.detail is True:
        return x
    if kind == "bool" and op in _AS_LOGIC:
        return Symbol(Node(_AS_LOGIC[op], (x.node, y.node), "bool"))
    if kind == "float":
        if op in ("and", "or", "xor"):
            raise TypeError
        return Symbol(Node(op, (cast(x, kind).node, cast(y, kind).node), kind))

    low, high = _RANGES[op](x.node, y.node)
    low, high = (low, high) if _INT64[0] <= low and high <= _INT64[1] else _INT64  # it may wrap around
    kind = max(_kind_for(low, high), "int32" if kind == "bool" else kind)
    result = Node(op, (cast(x, kind).node, cast(y, kind).node), kind, low, high)
    return cast(Symbol(result), _kind_for(low, high))


def _at_corners(function: Callable[[int, int], int], x: Node, y: Node) -> tuple[int, int]:
    corners = [function(a, b) for a in (x.low, x.high) for b in (y.low, y.high)]
    return min(corners), max(corners)


def _range_of_bits(x: Node, y: Node) -> tuple[int, int]:
    return (0, 2 ** max(x.high, y.high).bit_length() - 1) if min(x.low, y.low) >= 0 else _INT64


def _range_up_to(size: int, x: Node, y: Node) -> tuple[int, int]:
    return 0 if min(x.low, y.low) >= 0 else -size, size


_AS_LOGIC = {"add": "or", "mul": "and", "max": "or", "min": "and", "and": "and", "or": "or", "xor": "xor"}
_RANGES: dict[str, Callable[[Node, Node], tuple[int, int]]] = {
    "add": partial(_at_corners, lambda a, b: a + b),
    "sub": partial(_at_corners, lambda a, b: a - b),
    "mul": partial(_at_corners, lambda a, b: a * b),
    "shift": partial(_at_corners, lambda a, b: a << b),
    "min": partial(_at_corners, min),
    "max": partial(_at_corners, max),
    "and": _range_of_bits,
    "or": _range_of_bits,
    "xor": _range_of_bits,
    "quotient": lambda x, y: _range_up_to(max(-x.low, x.high), x, y),
    "rest": lambda x, y: _range_up_to(max(-y.low, y.high) - 1, x, y),
}


def compare(op: str, x: Any, y: Any) -> Any:
    kind = common_kind(x, y).replace("bool", "int32")
    if op == "le" and isinstance(x, int) and x == 0 and kind != "float" and symbol(y).node.low >= 0:
        return symbol(True)  # so `TokenValues` pays nothing to look for a position below zero
    return Symbol(Node(op, (cast(x, kind).node, cast(y, kind).node), "bool"))


def of_floats(op: str, *xs: Any) -> Any:
    return Symbol(Node(op, tuple(cast(x, "float").node for x in xs), "float"))


def where(condition: Any, input: Any, other: Any) -> Any:
    if symbol(condition).node.kind != "bool":
        raise TypeError
    kind = common_kind(input, other)
    x, y = cast(input, kind).node, cast(other, kind).node
    return Symbol(Node("where", (symbol(condition).node, x, y), kind, min(x.low, y.low), max(x.high, y.high)))
