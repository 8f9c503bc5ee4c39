"""Lay the tensors of many modules end to end, so that a kernel finds any one of them by its number.

    before    │ expert 0 │      │ expert 2 │  │ expert 1 │
    after     │ expert 0 │ expert 1 │ expert 2 │

Each tensor stays the object that its module and its optimiser know, with the values that it had. Only its memory moves.
Nothing is assumed from one call to the next: the addresses say whether the tensors are still in place.
"""

import ctypes
import platform
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from litmodel.ops.backends import note_once

# Each stack, by the memory of its first tensor. So it is freed once `model.to(...)` has moved the tensors on.
_stacks: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
_n_stacked = 0


def stack_in_place(tensors: list[Tensor]) -> Tensor | None:
    """`torch.stack(tensors)`, but sharing their memory. None if they are not alike, or may not be moved."""
    if not set(map(type, tensors)) <= {Tensor, nn.Parameter}:
        return None
    first = tensors[0]
    if first.is_meta:  # there is no memory to move
        return first.new_empty(len(tensors), *first.shape)
    stack = _stacks.get(first.untyped_storage())
    if stack is not None and _fill(tensors, stack):
        return stack
    if reason := _why_immovable(tensors):
        note_once(f"Some experts' weights cannot be stacked, as {reason}. Those experts run one by one.")
        return None
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("an expert's weight was replaced just before a CUDA graph was captured")
    return _move(tensors)


def times_stacked() -> int:
    """How often, in this process so far, weights have moved. A step that was recorded before then must be dropped."""
    return _n_stacked


def _fill(tensors: list[Tensor], stack: Tensor) -> bool:
    """Whether these tensors, in this order, are all of the stack."""
    start = stack.data_ptr()
    places = range(start, start + stack.nbytes, stack.nbytes // len(stack))
    return list(map(Tensor.data_ptr, tensors)) == list(places) and all(map(Tensor.is_contiguous, tensors))


def _why_immovable(tensors: list[Tensor]) -> str | None:
    if len({(each.shape, each.dtype, each.device) for each in tensors}) > 1:
        return "they differ in shape, dtype or device"
    if len(set(map(Tensor.data_ptr, tensors))) < len(tensors):
        return "two of them are tied"
    if any(each.untyped_storage().nbytes() != each.nbytes for each in tensors):
        return "they are views of a larger tensor, whose changes they would no longer follow"
    return None


def _move(tensors: list[Tensor]) -> Tensor:
    """A new stack every time. Someone may still hold a weight that was replaced, so its place cannot be used again."""
    global _n_stacked
    _n_stacked += 1
    first = tensors[0]
    # The weights must stay fit for training, and a recording of this step must not repeat the move.
    with torch.inference_mode(first.is_inference()), torch.no_grad(), torch._C.DisableTorchFunction():
        stack = first.new_empty(len(tensors), *first.shape)
        memory, size = stack.untyped_storage(), first.nbytes
        for number, tensor in enumerate(tensors):
            # With a slice of the storage as its own, a tensor is saved and copied without the rest of the stack.
            own = memory[number * size : (number + 1) * size]
            tensor.data = stack.new_empty(0).set_(own, 0, stack.shape[1:], stack.stride()[1:]).copy_(tensor)
    _stacks[first.untyped_storage()] = stack
    # glibc keeps the small blocks that were just freed, and no stack fits in them, so the process would double in size.
    if first.is_cpu and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return stack
