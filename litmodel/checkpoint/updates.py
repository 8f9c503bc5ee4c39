"""An adapter's change to one module. peft.py reads these, and load.py merges them into the weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from litmodel import lora


@dataclass(frozen=True)
class ModuleUpdate:
    """What an adapter does to one module of its base.

    Weights are (out, in) as ours are, or (vocab, dim) for an embedding. Their rows are in the checkpoint's order.
    """

    weight: Tensor | None = None  # takes the place of the base's
    bias: Tensor | None = None  # likewise
    tokens: list[int] | None = None  # these rows of the weight...
    token_rows: Tensor | None = None  # ...are replaced by these
    A: Tensor | None = None  # (r, in)
    B: Tensor | None = None  # (out, r)
    B_bias: Tensor | None = None  # (out,)
    scale: float = 1.0
    magnitude: Tensor | None = None  # DoRA: the length of each row, (out, 1), or of an embedding's columns, (1, dim)

    def apply(self, kind: str, base: Tensor) -> Tensor:
        """The module's "weight" or "bias" with the update merged in. In fp32, so that the caller rounds only once."""

        def fp32(tensor: Tensor) -> Tensor:
            return tensor.to(base.device, torch.float32)

        if kind == "bias":
            bias = fp32(base if self.bias is None else self.bias)
            return bias if self.B_bias is None else bias + self.scale * fp32(self.B_bias)

        weight = fp32(base if self.weight is None else self.weight)
        if self.token_rows is not None:
            weight = weight.index_copy(0, torch.tensor(self.tokens, device=base.device), fp32(self.token_rows))
        if self.A is not None and self.B is not None:
            weight = lora.merged_weight(weight, fp32(self.A), fp32(self.B), self.scale)
        if self.magnitude is not None:
            along = 1 if self.magnitude.size(1) == 1 else 0
            weight = weight * (fp32(self.magnitude) / weight.norm(dim=along, keepdim=True))
        return weight

    @property
    def is_plain(self) -> bool:
        """Whether it is two factors and nothing else."""
        others = self.weight, self.bias, self.token_rows, self.B_bias, self.magnitude
        return self.A is not None and all(other is None for other in others)
