"""What became of each call of an operation: which kernel answered it, or why none did. The profile is made of these."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from litmodel.ops import backends
from litmodel.ops.arguments import device_of
from litmodel.ops.backends import TITLES, Scope
from litmodel.ops.stock import Modification

# These two are dispatch.py's, which imports this file.
Op = Any
Kernel = Any


@dataclass
class Call:
    """`Op` fills it in as it tries each kernel."""

    op: Op
    arguments: tuple
    scope: Scope
    kernel: Kernel | None = None  # the one that answered
    is_forward_only: bool = False  # that kernel has no backward pass, so the reference's stands in
    # Why each of the others did not. None if the kernel itself declined, as it need give no reason.
    causes: dict[Kernel, Modification | str | None] = field(default_factory=dict)

    @property
    def backend(self) -> str:
        """A fallback kernel is PyTorch's own operations, so it counts as "torch", as the reference does."""
        return "torch" if self.kernel is None or self.kernel.backend == "fallback" else self.kernel.backend

    def reason(self) -> str | None:
        """Why no Triton or native kernel answered."""
        if self.backend != "torch":
            return None
        if self.scope.choice == "torch":
            return "kernels=torch"
        kernel, cause = next(iter(self.causes.items()), (None, None))  # the first choice is the one that is missed
        if cause:
            return cause.describe(self.scope.model) if isinstance(cause, Modification) else cause
        if kernel and kernel.backend != "fallback":
            return f"the {kernel.title} kernel declined {_in_brief(self.arguments)}"
        return self._why_none_was_tried()

    def _why_none_was_tried(self) -> str:
        device = device_of(self.arguments)
        backend = backends.backends_for(self.scope.choice, device)[0]
        if backend == "fallback":
            return f"there is no kernel for {device.type}"
        own = {kernel.backend for kernel in self.op.kernels if not kernel.fingerprint.is_ours}
        hint = ", and its Triton kernel needs kernels=triton" if backend == "native" and "triton" in own else ""
        return backends.why_unavailable(backend, device.type) or f"it has no {TITLES[backend]} kernel{hint}"


def _in_brief(arguments: tuple) -> str:
    """What a kernel most often goes by: "600 rows of float32", and the settings of any small module."""
    tensors = [x for x in arguments if isinstance(x, Tensor) and x.ndim and x.is_floating_point()]
    if not tensors:
        return "its arguments"
    n_rows, dtypes = len(tensors[0]), dict.fromkeys(str(x.dtype).removeprefix("torch.") for x in tensors)
    modules = [each for each in arguments if isinstance(each, nn.Module)]
    settings = "".join(f", with {each}" for each in modules if not list(each.children()))
    return f"{n_rows} row{'s' * (n_rows != 1)} of {' and '.join(dtypes)}{settings}"


Observer = Callable[[Call, Callable[[], Any]], Any]

_observer = ContextVar[Observer | None]("observer", default=None)
current_observer = _observer.get


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    """Within this block and in this thread, each call is `observer(call, run)`, which must return `run()`."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)
