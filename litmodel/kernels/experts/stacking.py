"""Lay the tensors of many modules end to end, so that a kernel finds any one of them by its number.

    before    │ expert 0 │      │ expert 2 │  │ expert 1 │
    after     │ expert 0 │ expert 1 │ expert 2 │

Each tensor stays the object that its module and its optimiser know, and keeps its storage. Only the memory behind that
storage moves, so every view of the tensor, such as one in a `state_dict`, moves with it.
"""

import ctypes
import platform
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from litmodel.ops.backends import note_once

# PyTorch 2.11 cannot swap the memory behind a storage. There, only a tensor that has no views is moved.
_VIEWS_FOLLOW = hasattr(UntypedStorage, "_swap_data_ptr_")

# Each stack, by the memory of its first tensor. So it is freed once `model.to(...)` has moved the tensors on.
_stacks: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()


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
    for tensor in tensors:  # `share_memory()` takes a storage out of its stack, and does not free it
        _stacks.pop(tensor.untyped_storage(), None)
    if reason := _why_immovable(tensors):
        note_once(f"Some experts' weights cannot be stacked, as {reason}. Those experts run one by one.")
        return None
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("an expert's weight was replaced just before a CUDA graph was captured")
    return _move(tensors)


def as_stacks(tensors: list[Tensor]) -> list[Tensor]:
    """The same memory in fewer tensors: each stack takes the place of those that lie in it."""
    stacks = [stack for each in tensors if (stack := _stacks.get(each.untyped_storage())) is not None]
    in_a_stack = {address for stack in stacks for address in _addresses(stack)}
    return stacks + [each for each in tensors if each.data_ptr() not in in_a_stack]


def _addresses(stack: Tensor) -> range:
    start = stack.data_ptr()
    return range(start, start + stack.nbytes, stack.nbytes // len(stack))


def _fill(tensors: list[Tensor], stack: Tensor) -> bool:
    """Whether these tensors, in this order, are all of the stack."""
    in_place = list(map(Tensor.data_ptr, tensors)) == list(_addresses(stack))
    is_alike = all(each.shape == stack.shape[1:] and each.dtype == stack.dtype for each in tensors)
    return in_place and is_alike and all(map(Tensor.is_contiguous, tensors))


def _why_immovable(tensors: list[Tensor]) -> str | None:
    if len({(each.shape, each.dtype, each.device) for each in tensors}) > 1:
        return "they differ in shape, dtype or device"
    if len(set(map(Tensor.data_ptr, tensors))) < len(tensors):
        return "two of them are tied"
    if any(each.untyped_storage().nbytes() != each.nbytes for each in tensors):
        return "they are views of a larger tensor, whose changes they would no longer follow"
    if any(each.is_cpu and each.is_shared() for each in tensors):
        return "they are in memory that other processes may share"
    if any(_has_views(each) and not _views_follow(each) for each in tensors):
        return "something else holds their memory, and could not follow them"
    return None


def _views_follow(tensor: Tensor) -> bool:
    """PyTorch marks memory as fixed in size if it has lent it to NumPy, or has borrowed it."""
    return _VIEWS_FOLLOW and tensor.untyped_storage().resizable() and tensor.is_contiguous()


def _has_views(tensor: Tensor) -> bool:
    """The tensor is one user of its storage, and Python's object for that storage is another."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def _move(tensors: list[Tensor]) -> Tensor:
    """A new stack every time. Someone may still hold a weight that was replaced, so its place cannot be used again."""
    first = tensors[0]
    # The weights must stay fit for training, and a recording of this step must not repeat the move.
    with torch.inference_mode(first.is_inference()), torch.no_grad(), torch._C.DisableTorchFunction():
        stack = first.new_empty(len(tensors), *first.shape)
        memory, size = stack.untyped_storage(), first.nbytes
        for number, tensor in enumerate(tensors):
            stack[number] = tensor
            # With a slice of the stack as its storage, a tensor is saved and copied without the rest.
            own = memory[number * size : (number + 1) * size]
            if _views_follow(tensor):
                tensor.untyped_storage()._swap_data_ptr_(own)  # type: ignore[attr-defined]
            else:
                tensor.data = stack.new_empty(0).set_(own, 0, stack.shape[1:], stack.stride()[1:])
    _stacks[first.untyped_storage()] = stack
    # glibc keeps the small blocks that were just freed, and no stack fits in them, so the process would double in size.
    if first.is_cpu and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return stack
