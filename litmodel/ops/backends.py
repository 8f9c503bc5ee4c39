"""Which kinds of kernel are wanted, and which can run.

    triton      kernels for a GPU. On a CPU they run in an interpreter, for study
    native      kernels for a CPU. Ours are in C
    fallback    PyTorch's own fused operations. They come second, on any device

A choice is one of the first two, "auto" for what suits the device, or "torch" for the references alone.
"""

import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch._C import _are_functorch_transforms_active, _current_graph_task_id, _is_tracing
from torch.autograd import Variable, forward_ad
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from litmodel.errors import LitModelError

Function = TypeVar("Function", bound=Callable)
Value = TypeVar("Value")

TITLES = {"triton": "Triton", "native": "CPU", "fallback": "fallback"}


class Scope(NamedTuple):
    """What holds for every operation that is called within one `with`, or within one call of a model."""

    choice: str = "auto"
    is_explicit: bool = False  # the choice came from `use_kernels`, so it outranks a model's own
    is_check: bool = False  # these calls only check a kernel, so they are not counted
    may_round: bool = False  # a matmul may round its input to suit narrow weights: the model's `round_inputs`
    overrides: Mapping[Any, Callable] = MappingProxyType({})  # by operation, what runs in its place
    model: Any = None
    memo: dict[Hashable, Any] | None = None  # what has been found out during this call of the model
    backward_pass: int = -1  # the number of the one within which it was opened, if any

    def once(self, key: Hashable, find: Callable[..., Value], *arguments: Any) -> Value:
        """`find(*arguments)`, worked out only once in a call of a model."""
        if self.memo is None:
            return find(*arguments)
        try:
            return self.memo[key]
        except KeyError:
            pass
        self.memo[key] = found = find(*arguments)
        return found


_OUTSIDE_ANY_MODEL = Scope()
_scope = ContextVar("scope", default=_OUTSIDE_ANY_MODEL)
_last_trained: list[Scope] = []  # that of the newest call of a model with gradients. It holds the model weakly
_backward_passes: dict[int, Scope] = {}


def current_scope() -> Scope:
    scope = _scope.get()
    if (
        scope.model is not None
        or (number := _current_graph_task_id()) in (-1, scope.backward_pass)
        or not _last_trained
    ):
        return scope
    # `torch.utils.checkpoint` is running part of a model again, in a backward pass. It needs the same kernels.
    if (again := _backward_passes.get(number)) is None:
        _backward_passes.clear()  # one that raised has left its entry behind
        _backward_passes[number] = again = _last_trained[0]._replace(model=_last_trained[0].model(), memo={})
        Variable._execution_engine.queue_callback(_backward_passes.clear)
    return again


@contextmanager
def scope_with(**changes: Any) -> Iterator[None]:
    """The current scope, with these fields changed."""
    token = _scope.set(current_scope()._replace(backward_pass=_current_graph_task_id(), **changes))
    try:
        yield
    finally:
        _scope.reset(token)


def use_kernels(choice: str) -> Any:
    """Within `with use_kernels("triton"):`, every operation takes that choice, whatever its model's `kernels` says."""
    _check_choice(choice)
    return scope_with(choice=choice, is_explicit=True, model=None, memo=None)


def references_only() -> Any:
    """The scope of a check. An operation that is called within it runs its reference."""
    no_model: dict[str, Any] = {"may_round": False, "model": None, "memo": None}
    return scope_with(choice="torch", is_explicit=True, is_check=True, overrides={}, **no_model)


def choice_for(model: Any) -> str:
    scope = current_scope()
    return scope.choice if scope.is_explicit else model.kernels


@contextmanager
def kernels_of(model: Any) -> Iterator[None]:
    """Within this block, operations take the choice in `model.kernels`."""
    memo: dict[Hashable, Any] = {}
    may_round = getattr(model, "round_inputs", False) and not current_scope().is_check
    scope = current_scope()._replace(choice=choice_for(model), may_round=may_round, model=model, memo=memo)
    if torch.is_grad_enabled() and type(model) is model.__class__ and not scope.is_check:  # a weak proxy never trains
        _last_trained[:] = [Scope(scope.choice, scope.is_explicit, may_round=may_round, model=weakref.ref(model))]
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)
        memo.clear()  # a backward pass may keep the scope, and must not keep these objects with it


def with_own_kernels(method: Function) -> Function:
    """For a method of a model: the operations that it calls take the choice in `self.kernels`."""

    @wraps(method)
    def in_scope(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_compiling() or current_scope().model is self:
            return method(self, *arguments, **keywords)
        with kernels_of(self):
            return method(self, *arguments, **keywords)

    in_scope.only_chooses_kernels = in_scope  # type: ignore[attr-defined]
    return cast(Function, in_scope)


def checkpointed(function: Callable[..., Value], *arguments: Any) -> Value:
    """`function(*arguments)`, with its activations dropped. The backward pass runs it again, on the same kernels."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    if is_compiling():
        return checkpoint(function, *arguments, use_reentrant=False)
    scope = current_scope()

    def contexts() -> tuple[Any, Any]:
        return nullcontext(), _Again(scope)

    return checkpoint(function, *arguments, use_reentrant=False, context_fn=contexts)


class _Again:
    """Enters an earlier scope, once for each backward pass."""

    def __init__(self, scope: Scope) -> None:
        self._earlier = scope

    def __enter__(self) -> None:
        self._token = _scope.set(self._earlier._replace(memo={}))

    def __exit__(self, *_: object) -> None:
        _scope.reset(self._token)


def backends_for(choice: str, device: torch.device) -> tuple[str, ...]:
    """The back ends that a choice means on this device, in the order in which they are tried."""
    _check_choice(choice)
    if choice == "auto":
        return {"cuda": ("triton", "fallback"), "cpu": ("native", "fallback")}.get(device.type, ("fallback",))
    if choice == "torch":
        return ()
    if device.type not in (("cuda", "cpu", "meta") if choice == "triton" else ("cpu",)):
        raise LitModelError(f"The {TITLES[choice]} kernels do not run on {device.type}. Use kernels=auto.")
    if reason := why_unavailable(choice, device.type):
        raise LitModelError(f"The {TITLES[choice]} kernels cannot run: {reason}. Or use kernels=auto.")
    return choice, "fallback"


def uses(backend: str, choice: str, device: torch.device) -> bool:
    """Whether this back end is wanted, and can run."""
    return backend in backends_for(choice, device) and why_unavailable(backend, device.type) is None


@cache
def why_unavailable(backend: str, device_type: str) -> str | None:
    """What keeps a back end from running, if anything does. The first call has litmodel's own kernels register."""
    if backend == "triton" and find_spec("triton") is None:
        return "Triton is not installed (it exists for Linux only)"
    # They are found by name, as a plug-in would be: the kernels import the model, and the model imports this package.
    return import_module("litmodel.kernels").load(backend, device_type)


def _check_choice(choice: str) -> None:
    if choice not in ("auto", "triton", "native", "torch"):
        raise LitModelError(f"kernels must be auto, triton, native or torch, not {choice!r}.")


def is_being_transformed() -> bool:
    """torch.compile, tracing, torch.func and forward-mode gradients follow PyTorch's operations, and not a kernel."""
    if is_compiling() or _is_tracing():
        return True
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


noted: set[str] = set()


def note_once(message: str) -> None:
    if message not in noted:
        noted.add(message)
        warnings.warn(message, stacklevel=1)


def describe_error(error: BaseException) -> str:
    """An error in one line. Triton's compiler wraps the cause in a listing of each function on the way to it."""
    while error.__cause__ is not None:
        error = error.__cause__
    last_line = (str(error).strip().splitlines() or [""])[-1]
    kind = "" if isinstance(error, LitModelError) else f"{type(error).__name__}: "
    return kind + last_line.strip().removesuffix(".")
