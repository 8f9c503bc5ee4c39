"""Could two accesses to one address, at least one of them a write, happen in either order on a GPU?

Programs run at the same time, and only atomics order them: what one did before a release comes before what another
does after an acquire of the same address. That is how a lock or a counter works, and vector clocks keep track of it.

The threads of one program run at the same time too, and only a barrier orders them. The compiler deals a tile's lanes
out to the threads, so two accesses are known to be one thread's only in the same lane of tiles of the same shape.

Accesses are numbered from 1 as they happen, and shadow memory holds for each address the numbers of a few of its own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from litmodel.workbench.sanitizer.extents import Extent
from litmodel.workbench.sanitizer.findings import Line
from litmodel.workbench.sanitizer.session import Sanitizer

Action = Literal["load", "store", "atomic", "atomic load"]
_CONFLICTS: dict[Action, tuple[Action, ...]] = {
    "load": ("store", "atomic"),
    "store": ("store", "atomic", "load", "atomic load"),
    "atomic": ("store", "load"),
    "atomic load": ("store",),
}
VERBS = {"load": "loads", "store": "stores", "atomic": "atomically updates", "atomic load": "atomically loads"}


@dataclass(slots=True)
class Access:
    """One load, store or atomic of a tile."""

    action: Action
    program: tuple[int, ...]
    lines: tuple[Line, ...]
    extent: Extent
    mask: np.ndarray  # of the tile's shape
    offsets: np.ndarray  # of the lanes that the mask keeps
    width: int  # the bytes of one lane
    number: int = 0
    barrier: int = 0  # the number of the last access that all of its program's threads had waited for

    def describe(self, offset: int) -> str:
        return f"Program {self.program} {VERBS[self.action]} {self.extent.element(int(offset))}"

    def cells(self, size: int) -> np.ndarray:
        """(lanes, cells of a lane), if memory is cut into cells of this many bytes."""
        return (self.offsets // size)[:, None] + np.arange(self.width // size)


class _Shadow:
    """For one storage and each action, three accesses to each cell: the first, the first since a barrier, the last."""

    def __init__(self, n_bytes: int) -> None:
        self.n_bytes, self.cell_size = n_bytes, 8
        self.accesses: list[Access] = []
        self.is_written = False
        self._n_entered = 0  # most memory is only ever read, so accesses are entered only once there is a write
        self._tables: dict[Action, np.ndarray] = {}

    def earlier(self, access: Access) -> Iterator[tuple[Action, np.ndarray]]:
        """For each action that conflicts with it, the numbers of the accesses to each of its lanes, as (lanes, any)."""
        self.is_written |= access.action in ("store", "atomic")
        if not self.is_written:
            return
        size = min(self.cell_size, access.width, *(each.width for each in self.accesses[self._n_entered :]), 8)
        if size < self.cell_size:
            self.cell_size, self._n_entered, self._tables = size, 0, {}
        for each in self.accesses[self._n_entered :]:
            self._enter(each)
        self._n_entered = len(self.accesses)
        for action in _CONFLICTS[access.action]:
            if action in self._tables:
                yield action, self._tables[action][access.cells(size)].reshape(len(access.offsets), -1)

    def _enter(self, access: Access) -> None:
        is_store = access.action == "store"  # each store was checked against the one before, so the last is enough
        if access.action not in self._tables:
            self._tables[access.action] = np.zeros((self.n_bytes // self.cell_size, 1 if is_store else 3), np.int32)
        table, cells = self._tables[access.action], access.cells(self.cell_size).ravel()
        if not is_store:
            table[cells[table[cells, 0] == 0], 0] = access.number
            table[cells[table[cells, 1] <= access.barrier], 1] = access.number
        table[cells, -1] = access.number


class Races:
    """Those of one launch."""

    def __init__(self, sanitizer: Sanitizer, n_threads: int) -> None:
        self._report, self._n_threads = sanitizer.report, n_threads
        self._accesses: list[Access] = []
        self._shadows: dict[int, _Shadow] = {}
        # A clock says, for each program, up to which number its accesses are known to be over.
        self._clock: dict[tuple[int, ...], int] = {}  # that of the program that is running
        self._released: dict[int, dict[tuple[int, ...], int]] = {}  # by the address of a lock or a counter
        self._barrier = self._loads_done = 0
        self._read_back: dict[tuple[int, bytes], tuple[Access, Access, int]] = {}

    def end_program(self) -> None:
        for access, store, offset in self._read_back.values():
            self._report_threads(access, store, offset)
        self._clock, self._read_back = {}, {}
        self.barrier()

    def barrier(self) -> None:
        self._barrier = self._loads_done = len(self._accesses)

    def whole_reduction(self) -> None:
        """What is stored after this rests on every thread's share, so no earlier load can be overtaken."""
        self._loads_done = len(self._accesses)

    def release(self, address: int, program: tuple[int, ...]) -> None:
        self._released[address] = _latest(self._released.get(address, {}), self._clock) | {program: len(self._accesses)}

    def acquire(self, address: int) -> None:
        self._clock = _latest(self._clock, self._released.get(address, {}))

    def add(self, access: Access, changes: np.ndarray | None = None) -> None:
        """For a store, `changes` marks the lanes whose value is new. To store what is there already is harmless."""
        self._accesses.append(access)
        access.number, access.barrier = len(self._accesses), self._barrier
        extent = access.extent
        if (shadow := self._shadows.get(extent.storage)) is None:
            shadow = self._shadows[extent.storage] = _Shadow(extent.tensor.untyped_storage().nbytes())
        if self._read_back and access.action == "store":
            self._read_back.pop((extent.storage, access.offsets.tobytes()), None)
        for action, numbers in shadow.earlier(access):
            if changes is not None and action != "atomic":
                numbers = numbers * changes[:, None]
            for number in np.unique(numbers[numbers > 0]).tolist():
                earlier = self._accesses[number - 1]
                if earlier.program == access.program:
                    if number > (self._loads_done if action == "load" else self._barrier):
                        self._compare_threads(access, earlier, (numbers == number).any(1))
                elif number > self._clock.get(earlier.program, 0):
                    self._report_programs(access, earlier, access.offsets[(numbers == number).any(1).argmax()])
        shadow.accesses.append(access)

    def _compare_threads(self, access: Access, earlier: Access, shared: np.ndarray) -> None:
        """`shared` marks the lanes of `access` that touch what `earlier` did."""
        offsets = access.offsets[shared]
        if access.mask.squeeze().shape != earlier.mask.squeeze().shape or access.width != earlier.width:
            self._report_threads(access, earlier, offsets[0])
            return
        theirs = np.full(earlier.mask.size, -1)
        theirs[earlier.mask.ravel()] = earlier.offsets
        if (is_moved := theirs[access.mask.ravel()][shared] != offsets).any():
            self._report_threads(access, earlier, offsets[is_moved.argmax()])
        elif access.action == "load" and math.prod(access.mask.shape) < self._n_threads:
            # With fewer lanes than threads, several load each lane but one stored it, so some may get the old value.
            # That is harmless in `*p += x`, as the same thread stores again. So it counts only if no store follows.
            self._read_back[access.extent.storage, access.offsets.tobytes()] = access, earlier, offsets[0]

    def _report_threads(self, access: Access, earlier: Access, offset: int) -> None:
        what = f"{access.describe(offset)}, which another of its threads {VERBS[earlier.action]} at {earlier.lines[0]}."
        self._report("no barrier", access.lines, what, "Put tl.debug_barrier() between the two.")

    def _report_programs(self, access: Access, earlier: Access, offset: int) -> None:
        what = (
            f"{access.describe(offset)}, which program {earlier.program} {VERBS[earlier.action]} at {earlier.lines[0]}."
        )
        actions = {access.action, earlier.action}
        if actions == {"atomic", "store"}:
            cure = "Fill the tensor before the launch, as with torch.zeros, and leave that to no program."
        elif "load" in actions:
            cure = "To add to it, use tl.atomic_add. To read what another program wrote, use a second launch."
        else:
            cure = "Give each program a place of its own, or mask the store so that one alone writes there."
        self._report("race", access.lines, what, f"A GPU runs them in any order. {cure}")


def _latest(one: dict, other: dict) -> dict:
    return one | {program: number for program, number in other.items() if number > one.get(program, 0)}
