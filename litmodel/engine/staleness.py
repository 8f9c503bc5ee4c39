"""Has a model changed since it last ran? Its cached prefixes, or its graphs, would then be another model's."""

import zlib

import torch
from torch import Tensor, nn

from litmodel.model import GPT
from litmodel.ops import Shortcut, is_stock
from litmodel.ops.dispatch import OPS

# A replayed step runs none of its Python, so all of that Python must be known. See graphs.py.
REPLAY = Shortcut("replay", __name__, "Decode steps are not replayed")

_GRID_WIDTH = 1024


def structure(model: GPT) -> object:
    """All that a recorded step takes for granted: the modules and their settings, addresses, and the user's kernels.

    The tensors' values are no part of it, as a replay reads them anew.
    """
    modules = list(model.modules())
    configs = {id(config): config for each in modules if (config := vars(each).get("config"))}
    return (
        [(id(each), type(each), is_stock(each, type(each).forward), _settings(each)) for each in modules],
        [repr(config) for config in configs.values()],
        [(id(each), _address(each), each.dtype, each.shape, each.stride()) for each in _tensors(model)],
        [kernel for op in list(OPS.values()) for kernel in op.kernels if not kernel.fingerprint.is_ours],
        torch.get_num_threads(),  # the CPU kernels have scratch memory for each
    )


class ChangeDetector:
    def __init__(self, model: GPT) -> None:
        self._model = model
        self._structure: object = None
        self._checksum: object = None

    def has_changed(self, *, was_idle: bool) -> bool:
        """Ask when requests arrive. A checksum costs a decode step or two, so it is made only after a pause."""
        before = self._structure, self._checksum
        tensors = _tensors(self._model)
        versions = [each.is_inference() or each._version for each in tensors]  # it counts changes in place
        self._structure = structure(self._model), versions
        if was_idle:
            # What a hook or a class of the user's does may depend on anything at all.
            is_ours = REPLAY.knows(self._model)
            self._checksum = [_checksum(each) for each in tensors] if is_ours else object()  # `.data` has no count
        return before != (self._structure, self._checksum)


def _settings(module: nn.Module) -> list[object]:
    """Its numbers, flags and names, and the address of any tensor that it holds as a plain attribute."""
    values = list(vars(module).values())
    plain = [value for value in values if value is None or isinstance(value, (int, float, str))]
    return [*plain, *(value.data_ptr() for value in values if type(value) is Tensor)]


def _tensors(model: GPT) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _address(tensor: Tensor) -> int | None:
    return tensor.data_ptr() if type(tensor) in (Tensor, nn.Parameter) else None  # a sharded weight has none


def _checksum(tensor: Tensor) -> int:
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    words = data.view(torch.int64) if len(data) % 8 == 0 and data.storage_offset() % 8 == 0 else data
    # One sum would miss values that only change places. In a grid, one that moves changes its row or its column.
    n_in_grid = len(words) - len(words) % _GRID_WIDTH
    grid = words[:n_in_grid].view(-1, _GRID_WIDTH)
    sums = torch.cat([grid.sum(dim=0), grid.sum(dim=1), words[n_in_grid:].long()])
    return zlib.crc32(sums.cpu().numpy().tobytes())
