"""The recurrent layers' operations: when a fast one may stand in for the source, and on which back end."""

from typing import TYPE_CHECKING

from torch import Tensor

from litmodel.kernels.dispatch import Kernels

if TYPE_CHECKING:
    from litmodel.model import Batch


def causal_conv(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, batch: "Batch"
) -> Tensor | None:
    return None


def delta_rule(
    kernels: Kernels,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    memory: Tensor | None,
    batch: "Batch",
) -> Tensor | None:
    return None
