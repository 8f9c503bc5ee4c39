"""Has a model changed since the engine last ran it? Its cached prefixes would then be another model's."""

import torch
from torch import Tensor

from litmodel.kernels import source
from litmodel.kernels.backends import SHORTCUTS
from litmodel.model import GPT


class ChangeDetector:
    def __init__(self, model: GPT) -> None:
        self._model = model
        self._outline: object = None
        self._checksum: object = None

    def has_changed(self, *, was_idle: bool) -> bool:
        """Ask when requests arrive. To read every weight costs a decode step, so it is done only after a pause."""
        before = self._outline, self._checksum
        modules, tensors = list(self._model.modules()), [*self._model.parameters(), *self._model.buffers()]
        self._outline = (
            [(id(each), source.is_hooked(each), getattr(each, "disabled", None)) for each in modules],
            [(id(each), each.is_inference() or each._version) for each in tensors],  # it counts changes in place
        )
        if was_idle:
            # What a hook or a class of the user's does may depend on anything at all.
            files = source.files_behind(self._model)
            is_ours = files is not None and files <= set(SHORTCUTS["replay"])
            self._checksum = [_checksum(each) for each in tensors] if is_ours else object()  # `.data` has no count
        return before != (self._outline, self._checksum)


def _checksum(tensor: Tensor) -> int:
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    return int((data.view(torch.int64) if len(data) % 8 == 0 and data.storage_offset() % 8 == 0 else data).sum())
