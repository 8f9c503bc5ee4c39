"""What a CUDA graph is to a GPU: record a step's operations once, and then run them again with none of its Python.

In a small model, calling modules, checking shapes and making tensors take a third of a decode step. A recording keeps
every tensor alive, so the addresses that the C kernels were given stay good, and a replay is a flat list of calls.
"""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function

from litmodel.ops.threads import free_cores

Function = TypeVar("Function", bound=Callable)

# These bring a tensor's values into Python, which a replay would not do again.
_READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "__array__"}
# The commonest that are not kernels. To copy a row of log-probabilities, PyTorch would also wake its other threads,
# and wait for them even if their cores are taken.
_WITH_OUT = {"add", "mul", "cos", "sin", "log_softmax"}
_DESCRIPTIONS = int, torch.Size, torch.dtype, torch.device


def replayed_as_python(function: Function) -> Function:
    """Mark a function that looks at its tensors' values. A recording takes it for one operation, and calls it anew."""
    return cast(Function, wrap_torch_function(lambda first, *_, **__: (first,))(function))


class CpuGraph(TorchFunctionMode):
    """Sees every PyTorch function and every C kernel that is called within `with graph:`, and lets it run."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Callable[[], object]] = []
        self._memory: list[Any] = []
        self._most_threads = torch.get_num_threads()  # some kernels have working memory for each
        self._n_threads = ctypes.c_void_p()  # as build.py declares every integer

    def replay(self) -> None:
        self._n_threads.value = min(self._most_threads, free_cores())
        for call in self._calls:
            call()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if (name := function.__name__) in _READS:
            raise RuntimeError(f"it reads a tensor's values with {name}")
        result = function(*args, **kwargs)
        if name == "data_ptr":  # a kernel is about to be given this address
            self._memory.append(args[0].untyped_storage())
        elif kinds := getattr(function, "argtypes", None):  # a C kernel. Its last argument is the number of threads
            converted = [kind(value) for kind, value in zip(kinds[:-1], args[:-1], strict=True)]
            self._calls.append(partial(function, *converted, self._n_threads))
        elif isinstance(result, _DESCRIPTIONS):  # most calls only ask what a tensor is like
            pass
        elif result is None or (name.endswith("_") and args and result is args[0]):
            self._calls.append(partial(function, *args, **kwargs))  # it works in place
        elif "empty" not in name and (outputs := list(_tensors(result))):
            if name in _WITH_OUT and isinstance(args[0], Tensor):  # it can write where its first result is
                self._calls.append(partial(getattr(torch, name), *args, **kwargs | {"out": result}))
            else:
                self._record(partial(function, *args, **kwargs), outputs, inputs=list(_tensors(args)))
        return result

    def _record(self, call: Callable[[], Any], outputs: list[Tensor], inputs: list[Tensor]) -> None:
        """A view needs no replay. Any other result is made again, and copied to where the first one was."""
        if any(_address(outputs[0]) == _address(x) for x in inputs):
            return

        def call_and_copy() -> None:
            for old, new in zip(outputs, _tensors(call()), strict=True):
                old.copy_(new)

        self._calls.append(call_and_copy)


def is_recording(device: torch.device) -> bool:
    """Whether this thread is within a graph of either kind, where nothing may look at a tensor's values."""
    if device.type == "cuda":
        return torch.cuda.is_current_stream_capturing()
    return any(isinstance(mode, CpuGraph) for mode in torch.overrides._get_current_function_mode_stack())


def _tensors(value: Any) -> Iterator[Tensor]:
    values = value if isinstance(value, tuple | list) else (value,)
    return (x for x in values if isinstance(x, Tensor))


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
