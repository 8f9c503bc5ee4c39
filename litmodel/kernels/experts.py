"""All of a layer's experts in one operation: when it may stand in for the loop in layers/experts.py."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from litmodel.kernels.dispatch import Kernels

if TYPE_CHECKING:
    from litmodel.model import Batch


def run(
    kernels: Kernels, experts: nn.ModuleList, x: Tensor, weights: Tensor, chosen: Tensor, batch: "Batch"
) -> Tensor | None:
    return None
