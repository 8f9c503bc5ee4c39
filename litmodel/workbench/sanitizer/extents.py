"""The tensors of one launch, and which of them a pointer comes from.

A kernel is given made-up addresses, each tensor's 2⁴⁸ bytes from the next. So the top bits of any pointer tell its
tensor, whatever arithmetic led to it, and a stray pointer can never land in a neighbour by luck.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litmodel.ops.interpreter import addresses_of
from litmodel.workbench.sanitizer.session import bytes_of, storage_of, view_like

TAG_SHIFT = 48


@dataclass
class _Pointer:
    """As much of a tensor as Triton asks of an argument."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class Extent:
    """One tensor among the arguments. An `offset` is in bytes, from the start of its storage."""

    def __init__(self, name: str, tensor: Tensor, tag: int) -> None:
        self.name, self.tensor, self.storage = name, tensor, storage_of(tensor)
        self.origin = (tag << TAG_SHIFT) + (1 << TAG_SHIFT - 1)  # in the middle, so a negative offset keeps the tag
        self.start = int(tensor.storage_offset()) * tensor.element_size()
        self.end = self.start + len(addresses_of(tensor))
        self.pointer = _Pointer(self.origin + self.start, tensor.dtype)
        self._is_own: np.ndarray | None = None  # for each byte of the storage, if the tensor has gaps
        if tensor.numel() and not tensor.is_contiguous():
            self._is_own = np.zeros(self.end, bool)
            view_like(tensor, self._is_own).numpy()[...] = True

    @cached_property
    def bytes(self) -> np.ndarray:
        return bytes_of(self.tensor)

    def first_outside(self, offsets: np.ndarray, width: int) -> int | None:
        """The first at which an access of `width` bytes would touch what is not the tensor's."""
        if offsets.min() < self.start or offsets.max() > self.end - width:
            return int(offsets[((offsets < self.start) | (offsets > self.end - width)).argmax()])
        if self._is_own is None:
            return None
        is_own = self._is_own[offsets]
        if width > self.tensor.element_size():
            is_own &= self._is_own[offsets + width - 1]
        return None if is_own.all() else int(offsets[is_own.argmin()])

    def element(self, offset: int) -> str:
        """Such as `x[3, 40]`."""
        return element_at(self.name, self.tensor, (offset - self.start) // self.tensor.element_size())


def parts_of(name: str, argument: tuple) -> dict[str, Any]:
    """By names such as `q.pointer` and `strides[0]`."""
    fields = [f".{each}" for each in getattr(argument, "_fields", ())] or [f"[{i}]" for i in range(len(argument))]
    return {name + field: part for field, part in zip(fields, argument, strict=True)}


def element_at(name: str, x: Tensor, distance: int) -> str:
    """The element that lies this many on from x's first, with indices that may be past their ends."""
    index = [0] * x.ndim
    axes = [axis for axis in range(x.ndim) if x.size(axis) > 1 and x.stride(axis)]
    for axis in sorted(axes, key=x.stride, reverse=True):
        index[axis], distance = divmod(distance, x.stride(axis))
    return f"{name}{index}" + (f" {distance:+}" if distance else "")
