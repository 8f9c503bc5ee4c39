"""One model over several devices: consecutive blocks on each, and one hook that carries a block's inputs to it.

The embedding, the last norm and the head stay on the first device, where the inputs arrive and the logits are wanted.
Each layer's KV cache is made beside its block. model.py knows none of this.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from litmodel.devices import pick_device, require_memory
from litmodel.errors import LitModelError
from litmodel.model import GPT, Batch

Devices = int | Sequence[int | str | torch.device]


@dataclass(frozen=True)
class Placement:
    """Where the loader puts each weight."""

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

    def require_room(self, n_bytes: dict[str, int], n_layer: int) -> None:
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
            model.get_submodule(name).register_forward_pre_hook(partial(_carry, device))

    def model_loaded(self, model: GPT) -> None:
        if len(self.devices) > 1:
            model.ln_f.register_forward_pre_hook(partial(_carry, self.devices[0]))


def _carry(device: torch.device, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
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
