"""Run an ordinary `@triton.jit` kernel on CPU tensors, in Triton's interpreter.

Triton's own switch, TRITON_INTERPRET, must be set before it is imported and then rules out compiling. Here the
language is pointed at the interpreter for one launch and put back after, so one process can do both (though not at the
same moment on two threads). For that launch the interpreter is also made truer to a GPU, or stricter:

- bf16 arithmetic, dots and casts are right, and round to nearest even.
- An access outside the kernel's tensors raises, where it would silently touch other memory.
- A masked load without `other=` gives NaN, where it would give a forgiving 0.

Reductions over bf16 are still wrong: convert to fp32 first, as precision asks anyway.

`litmodel kernels check` looks much harder, with a builder of its own: see workbench/sanitizer/.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.compiler.code_generator  # first imported during a launch, it would keep the patched static_assert
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
    _LangPatchScope,
)

from litmodel.ops.autotune import run_one_config as run_one_config
from litmodel.ops.launch import Grid, grid_sizes, tensors_in

_LOCK = threading.RLock()  # the patches, and the interpreter's program id, belong to the whole process
_KERNEL_KINDS = (triton.JITFunction, InterpretedFunction)  # what @triton.jit makes, without and with the switch


def interpret(kernel: Any, *args: Any, grid: Grid, warmup: bool = False, **constants: Any) -> None:
    """Run every program of `grid`, one after another, in NumPy."""
    if warmup:
        return
    grid = grid_sizes(kernel, grid, args, constants)
    # A GPU overflows to inf and makes NaNs in masked lanes without a word, so NumPy should too.
    with _LOCK, np.errstate(all="ignore"), ExitStack() as undo:
        builder = _builders[-1]()
        args, constants = builder.take_arguments(kernel.arg_names, args, constants)
        scope = _LangPatchScope()
        undo.enter_context(patch.object(interpreter, "interpreter_builder", builder))
        undo.enter_context(patch.object(interpreter.interpreter_semantic, "builder", builder))
        # Triton patches whichever of its modules a function's globals hold, at every call. Do them all, once.
        undo.callback(interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core})).restore)
        undo.callback(scope.restore)
        scope.set_attr(interpreter, "_patch_lang", lambda _: _LangPatchScope())
        for kind in _KERNEL_KINDS:
            scope.set_attr(kind, "__call__", lambda self, *a, **kw: _as_python(self.fn)(*a, **kw))
            scope.set_attr(kind, "__get__", lambda self, x, _: self if x is None else partial(self, x))  # as in x.sum()
        # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses: range(n) would raise.
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        builder.patch_language(scope)
        _InPlaceExecutor(_as_python(kernel.fn), kernel.arg_names, grid)(*args, **constants)
        builder.finish()


@contextmanager
def carried_out_by(make_builder: Callable[[], "StrictBuilder"]) -> Iterator[None]:
    """Within this block, each launch gets its builder from this function."""
    with _LOCK:
        _builders.append(make_builder)
        try:
            yield
        finally:
            _builders.pop()


@cache
def _as_python(function: Callable) -> Callable:
    return InterpretedFunction(function).rewrite()


def addresses_of(x: torch.Tensor) -> range:
    """From its first byte to its last, with any gaps between."""
    reach = 1 + sum(stride * (size - 1) for size, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
    return range(x.data_ptr(), x.data_ptr() + reach * x.element_size())


class _InPlaceExecutor(GridExecutor):
    """The tensors are on the CPU already, so there is nothing to copy there and back."""

    def _init_args_hst(self, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        return args, kwargs

    def _restore_args_dev(self, *_: Any) -> None:
        pass


def _from_bf16(x: TensorHandle) -> TensorHandle:
    """NumPy has no bf16, so the interpreter holds its bits in a uint16, and would do integer arithmetic on them."""
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle(_convert(x.data.view(np.int16), torch.bfloat16, torch.float32), tl.float32)


def _to_bf16(values: Any) -> TensorHandle:
    bits = _convert(np.asarray(values, np.float32), torch.float32, torch.bfloat16)
    return TensorHandle(bits.view(np.uint16), tl.bfloat16)


def _convert(values: np.ndarray, source: torch.dtype, target: torch.dtype) -> np.ndarray:
    converted = torch.from_numpy(np.array(values)).view(source).to(target)
    return (converted.view(torch.int16) if target == torch.bfloat16 else converted).numpy()


class StrictBuilder(InterpreterBuilder):
    """Carries out each operation of one launch."""

    def __init__(self) -> None:
        super().__init__()
        self.memory: list[range] = []  # the addresses that the kernel may touch
        # Only debug mode reports an overflow, yet looking for one takes most of the time of every integer operation.
        self.options: Any = replace(self.options, sanitize_overflow=False)

    def take_arguments(self, names: list[str], args: tuple, constants: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Returns them as the kernel is to get them."""
        self.memory = [addresses_of(x) for x in tensors_in((*args, *constants.values()))]
        return args, constants

    def patch_language(self, scope: _LangPatchScope) -> None:
        """A subclass may replace more of `tl` here, for the length of the launch."""

    def finish(self) -> None:
        """The last program has ended."""

    def get_bf16(self, value: float) -> TensorHandle:
        return _to_bf16([value])

    def cast_impl(self, x: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        x = _from_bf16(x)
        return _to_bf16(x.data) if dtype.scalar == tl.bfloat16 else super().cast_impl(x, dtype)

    def unary_op(self, x: TensorHandle, op: Callable) -> TensorHandle:
        return self._round_like(x, super().unary_op(_from_bf16(x), op))

    def binary_op(self, x: TensorHandle, y: TensorHandle, op: Callable) -> TensorHandle:
        return self._round_like(x, super().binary_op(_from_bf16(x), _from_bf16(y), op))

    def create_dot(self, x: TensorHandle, y: TensorHandle, *rest: Any) -> TensorHandle:
        return super().create_dot(_from_bf16(x), _from_bf16(y), *rest)

    def create_masked_load(self, pointers: TensorHandle, mask: Any, other: Any, *rest: Any, **options: Any) -> Any:
        self.check_addresses("a load", pointers, mask)
        dtype = pointers.get_element_ty()
        if other is None and dtype.is_floating():
            other = self.cast_impl(TensorHandle(np.full_like(pointers.data, np.nan, np.float32), tl.float32), dtype)
        return super().create_masked_load(pointers, mask, other, *rest, **options)

    def create_masked_store(self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any) -> None:
        self.check_addresses("a store", pointers, mask)
        super().create_masked_store(pointers, value, mask, *rest)

    def create_atomic_rmw(self, op: Any, pointers: TensorHandle, value: Any, mask: TensorHandle, *rest: Any) -> Any:
        self.check_addresses("an atomic", pointers, mask)
        return super().create_atomic_rmw(op, pointers, value, mask, *rest)

    @staticmethod
    def _round_like(operand: TensorHandle, result: TensorHandle) -> TensorHandle:
        is_comparison = result.data.dtype == np.bool_
        return _to_bf16(result.data) if operand.dtype.scalar == tl.bfloat16 and not is_comparison else result

    def check_addresses(self, access: str, pointers: TensorHandle, mask: TensorHandle) -> None:
        addresses = pointers.data[np.broadcast_to(np.asarray(mask.data, bool), pointers.data.shape)]
        if addresses.size:
            lowest, highest = int(addresses.min()), int(addresses.max())
            if not any(lowest in tensor and highest in tensor for tensor in self.memory):
                raise IndexError(f"{access} reaches outside the kernel's tensors")


_builders: list[Callable[[], StrictBuilder]] = [StrictBuilder]  # the last is in use
