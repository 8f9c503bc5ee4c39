"""The check on first use: a kernel beside its reference, on copies of a call's own arguments.

It is there to catch a kernel that is wrong on some device or for some setting. `litmodel kernels check` is finer.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from litmodel.ops.arguments import device_of, map_tensors, tensors_in
from litmodel.ops.backends import describe_error, is_autocast, references_only
from litmodel.ops.comparing import NO_RESULT, Outcome, error_of, ordinary, run, without_autograd_if_need_be

NO_BACKWARD = "has no backward pass"

_MOST_ROWS, _MOST_ELEMENTS = 513, 2**19
_LARGEST_COPY = 2**24  # bytes. A larger tensor is copied only if the reference writes to it
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"}


class Verdict(NamedTuple):
    """With neither a fault nor `runs`, the kernel leaves such calls to others."""

    runs: bool = False
    fault: str | None = None
    is_forward_only: bool = False
    is_near: bool = False  # the fault is small enough to be rounding, if the arguments have outliers
    may_pass: bool = False  # the fault may be gone by the next call
    excuse: str | None = None  # why it leaves them to others, if that was not the kernel's own choice


def first_rows(x: Tensor) -> Tensor:
    """For a `shrink`: enough to take the same route through a matmul as all of them."""
    return x[:_MOST_ROWS]


def check(
    reference: Callable, kernel: Callable, when: Callable, shrink: Any, overwritten: int | None, arguments: tuple
) -> Verdict | None:
    """None if these arguments cannot tell. `overwritten` is the position of an argument that the kernel may spoil."""
    device, kernel = device_of(arguments), without_autograd_if_need_be(kernel)
    with _apart_from_the_model(device):
        try:
            small = (shrink or _cut_rows)(*arguments)
            if shrink or not any(map(is_not, small, arguments)):
                return _check(reference, kernel, small, overwritten)
            # To cut the rows was a guess. The first axis may hold something else, or the kernel may need whole tiles.
            verdict = _check(reference, kernel, small, overwritten) if when(*small) else None
            return verdict if verdict and verdict.runs else _check(reference, kernel, arguments, overwritten)
        except torch.OutOfMemoryError:
            return Verdict(fault="there is too little memory to check it", may_pass=True)
        except Exception as error:
            return Verdict(fault=f"its arguments cannot be cut down for a check ({describe_error(error)})")


def _check(reference: Callable, kernel: Callable, arguments: tuple, overwritten: int | None) -> Verdict | None:
    try:
        copied, expected = _run_reference(reference, arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # if the arguments are at fault, the real call will say so
        return None
    try:
        verdict = _judge(reference, kernel, arguments, copied, expected, overwritten)
        if verdict and verdict.is_near:
            tamed = _without_outliers(arguments)
            return _judge(reference, kernel, tamed, *_run_reference(reference, tamed), overwritten)
        return verdict
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return Verdict(fault=f"it cannot run on {device_of(arguments)} ({describe_error(error)})")


@contextmanager
def _apart_from_the_model(device: torch.device) -> Iterator[None]:
    """A check comes in the middle of a forward pass, whose random numbers and checkpointing must not notice it."""
    random_state = torch.random.fork_rng([device] if device.type == "cuda" else [])
    plain_saving = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x)
    with random_state, plain_saving, references_only():
        yield


def _cut_rows(*arguments: Any) -> tuple:
    """Integers and objects may say where the rows are, so a call that has any is left whole."""
    tensors = [x for x in arguments if isinstance(x, Tensor) and x.is_floating_point()]
    if not tensors or len(tensors) < len(tensors_in(arguments)) or tensors[0].ndim < 2:
        return arguments
    has_rows = [x for x in tensors if x.shape[:1] == tensors[0].shape[:1] and not isinstance(x, nn.Parameter)]
    n_rows = min(_MOST_ROWS, 1 + _MOST_ELEMENTS // max(1, tensors[0].shape[1:].numel()))
    return map_tensors(
        arguments, lambda x: x[:n_rows] if x.shape[:1] > (n_rows,) and any(x is each for each in has_rows) else x
    )


def _without_outliers(arguments: tuple) -> tuple:
    """Real activations have a few huge channels, beside which a right kernel may round the others coarsely."""

    def clip(x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.nbytes > _LARGEST_COPY or not any(x is each for each in arguments):
            return x
        bound = 2 * ordinary(x.detach()).abs().mean()
        return x.clamp(-bound, bound).where(x == ordinary(x), x)

    return map_tensors(arguments, clip)


def _run_reference(reference: Callable, arguments: tuple) -> tuple[set[int], Outcome]:
    """The ids of the tensors that a run must copy, and the outcome. Weights and caches are large, and mostly read."""
    tensors = tensors_in(arguments)
    copied = {id(x) for x in arguments if isinstance(x, Tensor) and x.nbytes <= _LARGEST_COPY}
    # A module may change its buffers within one function of PyTorch's, as a BatchNorm does.
    buffers = [x for each in arguments if isinstance(each, nn.Module) and each.training for x in each.buffers()]
    copied |= {id(x) for x in buffers if x.is_floating_point() and 0 < x.nbytes <= _LARGEST_COPY}
    while True:
        originals = {_address(x) for x in tensors if id(x) not in copied}
        try:
            return copied, run(_ReadOnly(originals).applied_to(reference), arguments, copied)
        except _WouldWrite as write:
            copied |= {id(x) for x in tensors if _address(x) == write.args[0]}


class _WouldWrite(Exception):
    pass


class _ReadOnly(TorchFunctionMode):
    """Stops a function just before it writes to the memory at any of these addresses."""

    def __init__(self, addresses: set[int]) -> None:
        super().__init__()
        self._addresses = addresses - {0}

    def applied_to(self, function: Callable) -> Callable:
        def guarded(*arguments: Any) -> Any:
            with self:
                return function(*arguments)

        return guarded

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        target = args[0] if in_place and args else kwargs.get("out")
        if isinstance(target, Tensor) and _address(target) in self._addresses:
            raise _WouldWrite(_address(target))
        return function(*args, **kwargs)


def _address(x: Tensor) -> int:
    with suppress(RuntimeError):  # a sharded tensor has none
        return x.untyped_storage().data_ptr()
    return 0


def _judge(
    reference: Callable, kernel: Callable, arguments: tuple, copied: set[int], expected: Outcome, overwritten: Any
) -> Verdict | None:
    if not expected.results:
        return Verdict(fault=NO_RESULT)
    ours = run(kernel, arguments, copied)
    if not ours.results:
        return Verdict()
    device, tensors = device_of(arguments), tensors_in(arguments)
    if ours.kinds != expected.kinds and not is_autocast(device):
        return Verdict(fault=f"it gives {', '.join(ours.kinds)}, and the reference {', '.join(expected.kinds)}")
    if expected.other_leaves - ours.other_leaves:
        return Verdict(fault="the reference trains a tensor that is not among its arguments. Pass that tensor in")

    before = [x for x in tensors if id(x) in copied]
    kept = [overwritten is None or x is not arguments[overwritten] for x in before]

    def errors(outcome: Outcome, exact: Outcome) -> tuple[float, float]:
        left = [(a, b) for a, b, is_kept in zip(outcome.arguments, exact.arguments, kept, strict=True) if is_kept]
        forward = [*zip(outcome.results, exact.results, strict=True), *left]
        backward = list(zip(outcome.gradients, exact.gradients, strict=True))
        return _largest_error(forward), _largest_error(backward, floor=1e-2)

    # The first tensor is usually the activations, whose dtype counts even if the result is wider.
    limit = _limit(device, expected.results + [x for x in arguments if isinstance(x, Tensor)][:1])
    forward, backward = errors(ours, expected)
    if limit < forward < math.inf or limit < backward < math.inf:  # the rounding may be the reference's own
        with suppress(RuntimeError):
            forward, backward = map(min, (forward, backward), errors(ours, run(reference, arguments, copied, True)))

    if forward <= limit and backward <= limit:
        return Verdict(runs=True)
    if forward <= limit and not ours.has_own_backward:
        changes_nothing = _largest_error(list(zip(ours.arguments, before, strict=True))) == 0
        # The reference's backward pass needs the arguments as they were.
        return Verdict(runs=True, is_forward_only=True) if changes_nothing else Verdict(excuse=NO_BACKWARD)
    if any(y.isnan().any() for y in expected.results) and any(x.isnan().any() for x in before):
        return None  # a NaN that comes in may spread in more than one way
    what, error = ("result", forward) if forward > limit else ("gradient", backward)
    fault = f"on {device} its {what} differs from the reference's, by {error:.2g} of the largest value"
    return Verdict(fault=fault, is_near=error <= 8 * limit)


def _largest_error(pairs: list[tuple[Any, Any]], floor: float = 0) -> float:
    """Each is judged by its largest value, or by `floor` times that of all, as a gradient may be only rounding."""
    if any(ours is None and exact is not None for ours, exact in pairs):
        return math.inf
    pairs = [(ours, torch.zeros_like(ours) if exact is None else exact) for ours, exact in pairs if ours is not None]
    sizes = [
        ordinary(exact).abs().max().item() if exact.numel() and exact.is_floating_point() else 0 for _, exact in pairs
    ]
    floor *= max(sizes, default=0)
    return max((error_of(*pair, max(size, floor)) for pair, size in zip(pairs, sizes, strict=True)), default=0)


def _limit(device: torch.device, tensors: list[Tensor]) -> float:
    """A few roundings. The user may have let PyTorch round the operands of its fp32 matmuls."""
    dtypes = [x.dtype for x in tensors if x.is_floating_point()]
    if is_autocast(device):
        dtypes.append(torch.get_autocast_dtype(device.type))
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if getattr(backend.matmul, "fp32_precision", None) in ("tf32", "bf16"):
        dtypes.append(torch.bfloat16)
    return max([1e-4, *(4 * torch.finfo(dtype).eps for dtype in dtypes)])
