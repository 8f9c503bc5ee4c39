"""One launch. Every load, store and atomic is looked at here before the interpreter carries it out.

Block pointers and tensor descriptors come here too, as the interpreter turns them into tiles of plain pointers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cache
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

from litmodel.errors import LitModelError
from litmodel.workbench.sanitizer.extents import TAG_SHIFT, Extent, parts_of
from litmodel.workbench.sanitizer.findings import lines_in_kernel
from litmodel.workbench.sanitizer.precision import LONG_SUM, PrecisionBuilder, is_half
from litmodel.workbench.sanitizer.races import VERBS, Access, Action, Races
from litmodel.workbench.sanitizer.session import Sanitizer

_MASK_IT = "Mask the lanes that are past the end, and step by the tensor's own strides."
_FEW_LOCKS = 32  # an atomic on more integers than this is taken for a histogram, which orders nothing


class _Awaited(TensorHandle):
    """The result of an atomic. Only a program that looks at it can have waited for another, so that is the acquire."""

    def __init__(self, result: TensorHandle, on_use: Callable[[], None]) -> None:
        self._data, self.dtype, self.attr = result.data, result.dtype, result.attr
        self._on_use = [on_use]

    @property
    def data(self) -> np.ndarray:
        if self._on_use:
            self._on_use.pop()()
        return self._data


class SanitizingBuilder(PrecisionBuilder):
    def __init__(self, sanitizer: Sanitizer) -> None:
        super().__init__(sanitizer)
        self._extents: dict[int, Extent] = {}  # by their tags
        self._unwritten: dict[int, np.ndarray] = {}  # by storage
        self._half_sums: dict[int, np.ndarray] = {}  # by storage, how many atomics have added to each element
        self._read_only = cache(lambda extent: sanitizer.read_only(extent.tensor))
        self._is_atomic = False

    def take_arguments(self, names: list[str], args: tuple, constants: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        self._races = Races(self.sanitizer, n_threads=32 * (constants.get("num_warps") or 4))
        args = (*map(self._disguise, names, args), *args[len(names) :])
        return args, {name: self._disguise(name, value) for name, value in constants.items()}

    def _disguise(self, name: str, value: Any) -> Any:
        """With a made-up address in place of each tensor."""
        if isinstance(value, tuple):
            parts = [self._disguise(*part) for part in parts_of(name, value).items()]
            return getattr(value, "_make", tuple)(parts)
        if isinstance(value, TensorDescriptor):
            value = copy(value)
            value.base = self._disguise(name, value.base)
        if not isinstance(value, Tensor):
            return value
        tag = len(self._extents) + 1
        self._extents[tag] = extent = Extent(name, value, tag)
        if allocation := self.sanitizer.allocations.get(extent.storage):
            allocation.name, self._unwritten[extent.storage] = name, allocation.unwritten()
        return extent.pointer

    def set_grid_dim(self, *sizes: int) -> None:
        super().set_grid_dim(*sizes)
        self._n_axes = max((axis + 1 for axis, size in enumerate(sizes) if size > 1), default=1)

    def set_grid_idx(self, *program: int) -> None:
        super().set_grid_idx(*program)
        self._races.end_program()
        self.program = program[: self._n_axes]

    def finish(self) -> None:
        self._races.end_program()

    def create_barrier(self, *_: Any) -> None:
        self._races.barrier()

    def whole_reduction(self) -> None:
        self._races.whole_reduction()

    def check_addresses(self, access: str, pointers: TensorHandle, mask: TensorHandle) -> None:
        """`_locate` has done that, and more exactly."""

    def create_masked_load(self, pointers: TensorHandle, mask: Any, other: Any, *rest: Any, **options: Any) -> Any:
        real, accesses = self._locate("atomic load" if self._is_atomic else "load", pointers, mask)
        for access in accesses:
            self._check_is_written(access)
            self._races.add(access)
        return super().create_masked_load(real, mask, other, *rest, **options)

    def create_masked_store(self, pointers: TensorHandle, value: TensorHandle, mask: Any, *rest: Any) -> None:
        real, accesses = self._locate("atomic" if self._is_atomic else "store", pointers, mask)
        with self._writing(accesses):
            super().create_masked_store(real, value, mask, *rest)
        for access in accesses:
            wanted = np.broadcast_to(value.data, access.mask.shape)[access.mask].view(f"u{access.width}")
            if (is_lost := _bits_at(access) != wanted).any():
                what = f"{access.describe(access.offsets[is_lost.argmax()])} from two lanes, with different values."
                self.sanitizer.report("race", access.lines, what, "Mask all but one of them, or use an atomic.")

    def create_atomic_rmw(self, op: Any, pointers: TensorHandle, value: Any, mask: Any, *rest: Any) -> TensorHandle:
        real, accesses = self._locate("atomic", pointers, mask)
        for access in accesses:
            if op.name != "XCHG":
                self._check_is_written(access)
            if op.name == "FADD" and is_half(value.dtype):
                self._count_half_sum(access)
        with self._writing(accesses):
            result = super().create_atomic_rmw(op, real, value, mask, *rest)
        return self._synchronize(accesses, rest[0], result)

    def create_atomic_cas(self, pointers: TensorHandle, expected: Any, value: Any, sem: Any, scope: Any) -> Any:
        real, accesses = self._locate("atomic", pointers, TensorHandle(np.array(True), tl.int1))
        for access in accesses:
            self._check_is_written(access)
        with self._writing(accesses):
            result = super().create_atomic_cas(real, expected, value, sem, scope)
        return self._synchronize(accesses, sem, result)

    def create_atomic_load(self, pointers: TensorHandle, mask: Any, sem: Any, scope: Any) -> TensorHandle:
        with patch.object(self, "_is_atomic", True):  # the interpreter makes it a plain load
            result = super().create_atomic_load(pointers, mask, sem, scope)
        return self._synchronize(self._locate("atomic load", pointers, mask)[1], sem, result)

    def create_atomic_store(self, pointers: TensorHandle, value: Any, mask: Any, sem: Any, scope: Any) -> None:
        with patch.object(self, "_is_atomic", True):
            super().create_atomic_store(pointers, value, mask, sem, scope)
        self._synchronize(self._locate("atomic", pointers, mask)[1], sem, value)

    def _locate(self, action: Action, pointers: TensorHandle, mask: Any) -> tuple[TensorHandle, list[Access]]:
        """The real addresses, and an access for each tensor that they lie in. It raises if any is out of bounds."""
        addresses, is_active = pointers.data.view(np.int64), np.asarray(mask.data, bool)
        if is_active.shape != addresses.shape:
            is_active = np.broadcast_to(is_active, addresses.shape)
        active = addresses[is_active]
        if not active.size:
            return pointers, []
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        lines, real, accesses = lines_in_kernel(), addresses, []
        tags = active >> TAG_SHIFT
        is_one_tensor = (tags == tags[0]).all()  # it is not after a `tl.where` between two pointers
        for tag in [int(tags[0])] if is_one_tensor else np.unique(tags).tolist():
            if (extent := self._extents.get(tag)) is None:
                what = f"Program {self.program} {VERBS[action]} through a pointer that is far from every argument."
                self._stop(what, "Look for an index that was loaded from memory that nothing wrote.")
            lanes = is_active if is_one_tensor else is_active & (addresses >> TAG_SHIFT == tag)
            offsets = (active if is_one_tensor else addresses[lanes]) - extent.origin
            accesses.append(access := Access(action, self.program, lines, extent, lanes, offsets, width))
            self._check_bounds(access)
            shift = extent.storage - extent.origin
            real = real + (shift if is_one_tensor else shift * lanes)
        return TensorHandle(real.view(np.uint64), pointers.dtype), accesses

    def _check_bounds(self, access: Access) -> None:
        x = access.extent.tensor
        if (offset := access.extent.first_outside(access.offsets, access.width)) is not None:
            strides = "" if x.is_contiguous() else f" and its strides are {x.stride()}"
            self._stop(f"{access.describe(offset)}, but its shape is {tuple(x.shape)}{strides}.", _MASK_IT)
        if access.width > x.element_size() and (is_odd := access.offsets % access.width != 0).any():
            what = f"{access.describe(access.offsets[is_odd.argmax()])} as {access.width} bytes, which is misaligned."
            self._stop(what, "A GPU needs each address to be a multiple of the size of the pointer's type.")

    def _stop(self, what: str, cure: str) -> NoReturn:
        self.sanitizer.report("out of bounds", lines_in_kernel(), what, cure)
        raise LitModelError(what)

    def _check_is_written(self, access: Access) -> None:
        unwritten = self._unwritten.get(access.extent.storage)
        if unwritten is not None and (is_fresh := unwritten[access.offsets]).any():
            line = self.sanitizer.allocations[access.extent.storage].line
            what = f"{access.describe(access.offsets[is_fresh.argmax()])}, which nothing has written since {line}."
            self.sanitizer.report("unwritten", access.lines, what, "Mask those lanes, or start from torch.zeros.")

    @contextmanager
    def _writing(self, accesses: list[Access]) -> Iterator[None]:
        """The block carries out the write. What it changed is then known."""
        before = [_bits_at(access) for access in accesses]
        yield
        for access, old in zip(accesses, before, strict=True):
            changes = _bits_at(access) != old
            self._races.add(access, changes if access.action == "store" else None)
            if (unwritten := self._unwritten.get(access.extent.storage)) is not None:
                _as_bits(unwritten, access.width)[access.offsets // access.width] = 0
            read_only = self._read_only(access.extent)
            if read_only is not None and (is_spoiled := changes & read_only[access.offsets]).any():
                what = f"{access.describe(access.offsets[is_spoiled.argmax()])}, which the reference leaves as it is."
                cure = 'Store to an output. To reuse the memory of an argument x, register with overwrites="x".'
                self.sanitizer.report("input changed", access.lines, what, cure)

    def _synchronize(self, accesses: list[Access], sem: Any, result: TensorHandle) -> TensorHandle:
        """An atomic on a few integers may be a lock or a counter. `sem` is the order that it asks for."""
        addresses = [access.extent.storage + access.offsets for access in accesses]
        if not result.dtype.scalar.is_int() or not 0 < sum(map(len, addresses)) <= _FEW_LOCKS:
            return result
        locks = np.concatenate(addresses).tolist()
        if "RELEASE" in sem.name:
            for lock in locks:
                self._races.release(lock, self.program)

        def on_use() -> None:
            if result.data.size == 1:  # one thread got it, and all wait while it is handed round
                self._races.barrier()
            for lock in locks if "ACQUIRE" in sem.name else ():
                self._races.acquire(lock)

        return _Awaited(result, on_use)

    def _count_half_sum(self, access: Access) -> None:
        extent = access.extent
        if extent.storage not in self._half_sums:
            self._half_sums[extent.storage] = np.zeros(extent.tensor.untyped_storage().nbytes() // 2, np.int32)
        counts, elements = self._half_sums[extent.storage], access.offsets // 2
        np.add.at(counts, elements, 1)
        if (is_long := counts[elements] >= LONG_SUM).any():
            element = extent.element(int(access.offsets[is_long.argmax()]))
            self.report_sum(f"adds to {element}, which atomics have now rounded to half precision {LONG_SUM} times")


def _as_bits(memory: np.ndarray, width: int) -> np.ndarray:
    return memory[: len(memory) // width * width].view(f"u{width}")


def _bits_at(access: Access) -> np.ndarray:
    """What its lanes hold now."""
    return _as_bits(access.extent.bytes, access.width)[access.offsets // access.width]
