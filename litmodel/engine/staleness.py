"""Has a model changed since it last ran? Its cached keys and values, or its graphs, would then be another model's.

The model's `Watcher` sees the model itself. This adds what lies around it, such as the functions that it calls.
"""

import zlib
from collections.abc import Hashable

import torch
from torch import Tensor

from litmodel.kernels.experts import stack_experts
from litmodel.kernels.experts.stacking import as_stacks
from litmodel.model import GPT
from litmodel.ops import Shortcut
from litmodel.ops.backends import choice_for
from litmodel.ops.dispatch import OPS
from litmodel.ops.watcher import Watcher

# A replayed step runs none of its Python, so all of that Python must be known, or promise to be safe. See graphs.py.
REPLAY = Shortcut("replay", __name__, "Decode steps are not replayed", promise="safe_to_replay")

_GRID_WIDTH = 1024


class ChangeDetector:
    """Whatever keeps keys and values has one, and asks it before every step.

    Attributes:
        may_change: Whether any code of the user's runs between two steps. If none does, there is nothing to look for.
    """

    def __init__(self, model: GPT, *, may_change: bool = True) -> None:
        self._model, self._watcher, self.may_change = model, Watcher.of(model), may_change
        self._seen: Hashable = None  # the model's mark when it last ran, or None if that is known to be stale
        self._checksum: object = None
        self._watcher.look()
        self._start_again()

    def has_changed(self) -> bool:
        """Whether the model has changed since the last time that this said so."""
        if self._seen is not None and not (self.may_change and self._glance()):
            return False
        self._watcher.look()  # the rest of the same change must not count as another
        self._start_again()
        return True

    def accept_own_changes(self) -> None:
        """Call it after a step. What a hook or a class of the user's stores on the model as it runs is no change."""
        if self.may_change and not self._is_ours and self._glance():
            self._seen, self._has_accepted = self._mark(), True

    def look_closely(self, *, at_values: bool) -> None:
        """Have `has_changed` also report what a glance misses. To read all the values costs a decode step or two."""
        self._watcher.look()
        before = self._checksum
        if at_values:  # what a hook or a class of the user's does may depend on anything at all
            self._checksum = _checksum(self._watcher.tensors()) if self._is_ours else object()
        # What was accepted as the model's own doing may have been another thread's.
        if self._mark() != self._seen or self._checksum != before or self._has_accepted:
            self._seen = None

    def _glance(self) -> bool:
        self._watcher.glance()
        return self._mark() != self._seen

    def _start_again(self) -> None:
        model, watcher = self._model, self._watcher

        def stack() -> bool:
            stack_experts(model)
            watcher.look()
            return True

        # The first step would stack the experts itself, and that would then count as a change.
        watcher.once((stack_experts, choice_for(model)), stack)
        self._is_ours = watcher.once(REPLAY, lambda: REPLAY.knows(model)) and not REPLAY.fingerprint.changes()
        self._seen = self._mark()
        self._has_accepted = False

    def _mark(self) -> Hashable:
        return self._watcher.version, surroundings(self._model)


def surroundings(model: GPT) -> Hashable:
    """What a step takes for granted outside the model: the functions that it calls, and the kernels for them."""
    own_kernels = [kernel for op in list(OPS.values()) for kernel in op.kernels if not kernel.fingerprint.is_ours]
    n_threads = torch.get_num_threads()  # the CPU kernels have scratch memory for each
    return REPLAY.fingerprint.version(), choice_for(model), model.round_inputs, n_threads, *own_kernels


def _checksum(tensors: list[Tensor]) -> int:
    """It shows a write through `.data`, which PyTorch does not count. The host waits for the device only once."""
    sums = torch.cat([_sums(each).to(tensors[0].device) for each in as_stacks(tensors)])
    return zlib.crc32(_sums(sums).cpu().numpy().tobytes())


def _sums(tensor: Tensor) -> Tensor:
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    words = data.view(torch.int64) if len(data) % 8 == 0 and data.storage_offset() % 8 == 0 else data
    # One sum would miss values that only change places. In a grid, one that moves changes its row or its column.
    n_in_grid = len(words) - len(words) % _GRID_WIDTH
    grid = words[:n_in_grid].view(-1, _GRID_WIDTH)
    return torch.cat([grid.sum(dim=0), grid.sum(dim=1), words[n_in_grid:].long()])
