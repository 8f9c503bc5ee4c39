"""Train through a kernel that has no backward pass: that pass runs the reference, and takes its gradient."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.ops.arguments import device_of, map_tensors, tensors_in
from litmodel.ops.backends import is_autocast, references_only
from litmodel.ops.comparing import flatten


def with_reference_gradient(reference: Callable, kernel: Callable, arguments: tuple) -> Any:
    """`kernel(*arguments)`."""
    given = [x for x in arguments if isinstance(x, Tensor) and not x.is_inference()]
    saved = [x for x in tensors_in(arguments) if x.requires_grad or any(x is each for each in given)]
    returned: list[Any] = []  # autograd follows only a flat tuple of tensors, so the result itself comes back this way
    tracked = _ReferenceGradient.apply(reference, kernel, arguments, returned, *saved)
    return _swap(returned[0], tensors_in(returned[0]), tracked)


class _ReferenceGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, reference: Callable, kernel: Callable, arguments: tuple, returned: list, *saved: Tensor
    ) -> Any:
        ctx.save_for_backward(*saved)
        # Autograd keeps these tensors, and checkpointing may drop them. So here empty ones hold their places.
        ctx.places = [torch.empty(0) for _ in saved]
        ctx.reference, ctx.arguments = reference, _swap(arguments, saved, ctx.places)
        device = device_of(arguments)
        ctx.autocast = (device.type, torch.get_autocast_dtype(device.type)) if is_autocast(device) else None
        returned.append(kernel(*arguments))
        results = tensors_in(returned[0])
        number_of = {id(y): number for number, y in enumerate(results)}
        ctx.numbers = {place: number_of[id(y)] for place, y in flatten(returned[0]).items() if id(y) in number_of}
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        is_trained = ctx.needs_input_grad[4:]
        saved = [x.detach().requires_grad_(wanted) for x, wanted in zip(ctx.saved_tensors, is_trained, strict=True)]
        autocast = torch.autocast(*ctx.autocast) if ctx.autocast else nullcontext()
        with torch.enable_grad(), autocast, references_only():
            results = flatten(ctx.reference(*_swap(ctx.arguments, ctx.places, saved)))
        roots = {number: results[place] for place, number in ctx.numbers.items() if results[place].requires_grad}
        leaves = [x for x in saved if x.requires_grad]
        gradients = iter(
            torch.autograd.grad([*roots.values()], leaves, [upstream[n] for n in roots], allow_unused=True)
        )
        return None, None, None, None, *(next(gradients) if wanted else None for wanted in is_trained)


def _swap(value: Any, old: Any, new: Any) -> Any:
    by_id = {id(x): y for x, y in zip(old, new, strict=True)}
    return map_tensors(value, lambda x: by_id.get(id(x), x))
