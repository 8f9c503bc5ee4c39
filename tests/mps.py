"""What Apple's `mps` lacks, as PyTorch's own sources tell it, held against a run on a CPU. No test runs on `mps`."""

import traceback
from contextlib import contextmanager
from functools import cache
from importlib.resources import files

import torch
import yaml
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from litmodel.layers.elementwise import elementwise

# PyTorch picks these by the device, so on mps it picks others.
_ONLY_FOR_A_CPU = "_scaled_dot_product_flash_attention_for_cpu"
# These have a kernel on mps, but not for integers, or only from some release of PyTorch or of macOS on.
_NEED_FLOATS = {"scatter_reduce", "index_reduce", "index_add", "mm", "bmm", "addmm", "convolution"}


@cache
def _declarations():
    """PyTorch ships the table from which it is built. That says which devices each operation has a kernel for."""
    table = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(table, yaml.CSafeLoader)}


def has_kernel(name):
    entry = _declarations()[name]
    if "structured_delegate" in entry and has_kernel(entry["structured_delegate"]):
        return True
    keys = ", ".join(entry.get("dispatch", [] if "structured_delegate" in entry else ["Composite"])).split(", ")
    return any(key == "MPS" or key.startswith("Composite") for key in keys)


class _Operations(TorchDispatchMode):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.name().removeprefix("aten::")
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        if function.namespace == "aten" and not name.startswith(_ONLY_FOR_A_CPU) and not has_kernel(name):
            self.faults.add(name)
        if name.partition(".")[0].rstrip("_") in _NEED_FLOATS and not tensors[0].is_floating_point():
            self.faults.add(f"{name} on integers")
        for x in tensors:
            if (x.dtype == torch.float64 and not _is_only_for_a_cpu()) or (
                x.is_floating_point() and x.element_size() == 1
            ):
                self.faults.add(f"{name} in {x.dtype}")
        return result


class _Copies(TorchFunctionMode):
    """CUDA has read the host's memory when such a copy returns. mps reads it later, when it may have been freed."""

    def __init__(self, faults):
        super().__init__()
        self.faults = faults

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (kwargs or {}).get("non_blocking"):
            self.faults.add("a non_blocking copy")
        return function(*args, **kwargs or {})


@contextmanager
def lacking_on_mps():
    """Yields a set, which gathers all that is done within the block and could not be done on mps."""
    faults = set()
    with _Copies(faults), _Operations(faults):
        yield faults


def _is_only_for_a_cpu():
    """That function asks for the device, and here it is told the truth."""
    return any(frame.f_code is elementwise.__code__ for frame, _ in traceback.walk_stack(None))
