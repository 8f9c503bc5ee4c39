"""Where a model runs: the device, the precision, the memory, and how blocks are spread over several devices."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from litmodel.errors import LitModelError
from litmodel.model import GPT, Batch, linear
from litmodel.ops import use_kernels
from litmodel.ops.threads import fit_torch_to_quota

Devices = int | Sequence[int | str | torch.device]

# The dtype of the activations. With 32-mixed, a CPU's matmul may round its input as well: see kernels/matmul/matmul.c.
PRECISIONS = {
    "32-true": torch.float32,
    "32-mixed": torch.float32,
    "bf16-true": torch.bfloat16,
    "16-true": torch.float16,
}

_USE_LESS = "These use less: --quantize int4, --precision bf16-true, a lower --max_new_tokens or --max_seq_length."


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, or the fastest one here."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise LitModelError(f"{name!r} is not a device. Use cpu, cuda, cuda:N or mps.") from error
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (device.index or 0) >= (found := count.get(device.type, 0)):
        raise LitModelError(f"The device {device} is not available: PyTorch finds {found} of that kind. Try cpu.")
    if device.type == "cpu":
        fit_torch_to_quota()
    return device


def pick_dtype(precision: str | None, device: torch.device) -> torch.dtype:
    """The named precision, or the fast one: half on a GPU, but fp32 on a CPU, where half makes prefill crawl."""
    if precision is None:
        # Some models, such as Gemma, overflow fp16. So that is only for a GPU that has no bf16.
        lacks_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        precision = "32-mixed" if device.type == "cpu" else "16-true" if lacks_bf16 else "bf16-true"
    if precision not in PRECISIONS:
        raise LitModelError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
    return PRECISIONS[precision]


def rounds_inputs(precision: str | None, model: GPT) -> bool:
    """The value for `GPT.round_inputs`.

    By default, not for latent attention. PyTorch's lines there give a row other last bits in another batch, and
    rounding would make more of those: see kernels/attention/softmax.h.
    """
    by_default = precision is None and not model.config.kv_latent_size
    return model.device.type == "cpu" and (by_default or precision == "32-mixed")


def reads_narrow_weights(kernels: str, device: torch.device) -> bool:
    """Whether a kernel multiplies fp32 by 16-bit weights. Without one, PyTorch would widen them at every use."""
    x, n_before = torch.ones(1, 64, device=device), linear.calls["native"]
    with use_kernels(kernels):
        linear(x, x.bfloat16())
    return linear.calls["native"] > n_before


def upload(values: Tensor | np.ndarray | list, device: torch.device | str) -> Tensor:
    """A tensor, or integers, on the device. From pinned memory, a copy to CUDA does not wait for earlier work.

    Any other copy must be waited for: mps would read the host's memory later, when it may have been freed.
    """
    host = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=np.int64))
    return host.pin_memory().to(device, non_blocking=True) if torch.device(device).type == "cuda" else host.to(device)


def free_memory(device: torch.device) -> int:
    """Bytes that new tensors can take on the device."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def require_memory(n_bytes: int, device: torch.device) -> None:
    """Refuse weights that cannot fit. A CPU would hand out the memory, and kill the process when it was used."""
    if n_bytes > (free := free_memory(device)):
        sizes = f"the weights need {n_bytes / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free"
        raise LitModelError(f"Out of memory: {sizes}. {_USE_LESS}")


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: by tensors on a GPU, or by the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # it keeps no peak, but it seldom gives back what it has taken
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def explain_out_of_memory(advice: str = _USE_LESS) -> Iterator[None]:
    """Turn an allocator's failure, on any device, into advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
            words in str(error) for words in ("can't allocate memory", "out of memory", "not enough memory")
        ):
            raise LitModelError(f"Out of memory. {advice}") from error
        raise


@contextmanager
def for_inference(model: GPT) -> Iterator[None]:
    """No dropout and no autocast, whatever the training loop around the call has turned on."""
    in_training = [module for module in model.modules() if module.training] if model.training else []
    for module in in_training:
        module.training = False
    try:
        with torch.autocast(model.device.type, enabled=False):
            yield
    finally:
        for module in in_training:
            module.training = True


@dataclass(frozen=True)
class Placement:
    """Where the loader puts each weight: consecutive blocks on each device, with a hook that moves a block's inputs.

    The embedding, the last norm and the head stay on the first device, where the inputs arrive and the logits are
    wanted. `GPT.make_kv_cache` makes each layer's cache beside its block.
    """

    devices: tuple[torch.device, ...]

    @staticmethod
    def choose(device: str | torch.device | None, devices: Devices | None) -> "Placement":
        """`devices` is how many to use, of the kind `device`; or a list of names, or of GPU numbers."""
        first = pick_device(device)
        if devices is None or (type(devices) is int and devices == 1):
            return Placement((first,))
        if type(devices) is int and devices > 1:
            if first.type != "cuda" and device is None:
                raise LitModelError(f"devices is {devices}, but there is no GPU. To try it out, add --device cpu.")
            devices = range(devices) if first.type == "cuda" else [first] * devices
        if isinstance(devices, int | str) or not devices:
            raise LitModelError(f"devices must be a count above 0, or a list such as [0, 1], not {devices!r}.")
        chosen = tuple(pick_device(f"cuda:{name}" if isinstance(name, int) else name) for name in devices)
        if len({device.type for device in chosen}) > 1:
            raise LitModelError(f"devices must all be of one kind, and {', '.join(map(str, chosen))} are not.")
        return Placement(chosen)

    def device_of(self, name: str, n_layer: int) -> torch.device:
        """Where the module or parameter of this name goes. Any odd blocks go to the later devices."""
        if not name.startswith("blocks."):
            return self.devices[0]
        from_the_end = n_layer - 1 - int(name.split(".")[1])
        return self.devices[-1 - from_the_end * len(self.devices) // n_layer]

    def require_fit(self, n_bytes: dict[str, int], n_layer: int) -> None:
        """Refuse weights that cannot fit. `n_bytes` is by parameter."""
        if len(self.devices) > n_layer:
            raise LitModelError(f"The model has {n_layer} blocks, too few for {len(self.devices)} devices.")
        needed = Counter[torch.device]()
        for name, size in n_bytes.items():
            needed[self.device_of(name, n_layer)] += size
        for device, size in needed.items():
            require_memory(size, device)

    def block_loaded(self, model: GPT, name: str) -> None:
        """Called as soon as all of a block's weights are in place."""
        if len(self.devices) > 1:
            device = self.device_of(name, model.config.n_layer)
            model.get_submodule(name).register_forward_pre_hook(partial(_move_inputs, device))

    def model_loaded(self, model: GPT) -> None:
        if len(self.devices) > 1:
            model.ln_f.register_forward_pre_hook(partial(_move_inputs, self.devices[0]))


def _move_inputs(device: torch.device, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """`input_pos_maxp1` is one tensor among the others, so it moves like them, and nothing waits for the host."""

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(device)
        if isinstance(value, tuple):
            return tuple(map(move, value))
        if isinstance(value, Batch):
            return replace(value, **{field.name: move(getattr(value, field.name)) for field in fields(value)})
        return value

    return move(inputs)
