"""What a LoRA adapter does to one module of its base."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from litmodel.errors import LitModelError


@dataclass(frozen=True)
class Update:
    """Weights are (out, in) as ours are, or (vocab, dim) for an embedding. Their rows are in the checkpoint's order."""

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
            weight = torch.addmm(weight, fp32(self.B), fp32(self.A), alpha=self.scale)
        if self.magnitude is not None:
            along = 1 if self.magnitude.size(1) == 1 else 0
            weight = weight * (fp32(self.magnitude) / weight.norm(dim=along, keepdim=True))
        return weight

    @property
    def is_plain(self) -> bool:
        """Whether it is two factors and nothing else."""
        others = self.weight, self.bias, self.token_rows, self.B_bias, self.magnitude
        return self.A is not None and all(other is None for other in others)


@dataclass
class Drift:
    """How much of the adapter's change is lost by rounding the fp32 sums to `dtype`."""

    dtype: torch.dtype
    _change: float = 0.0  # sums of squares
    _error: float = 0.0

    def add(self, before: Tensor, after: Tensor) -> None:
        self._change += torch.dist(after, before.float()).item() ** 2
        self._error += torch.dist(after, after.to(self.dtype).float()).item() ** 2
        if not math.isfinite(self._error):
            raise LitModelError(f"Merged weights are not finite in {self.dtype}. Check the adapter, or use 32-true.")

    @property
    def share(self) -> float:
        """The norm of the error, over the norm of the change."""
        return math.sqrt(self._error / self._change) if self._change else 0.0

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"Drift from rounding to {name}: {self.share:.1%} of the adapter's change."


def resize(tensor: Tensor, rows: int) -> Tensor:
    """With the mean as its row, a new token starts out neither likely nor strange."""
    if rows <= len(tensor):
        return tensor[:rows]
    mean = tensor.mean(dim=0, keepdim=True, dtype=torch.float32).to(tensor.dtype)
    return torch.cat([tensor, mean.repeat_interleave(rows - len(tensor), dim=0)])
