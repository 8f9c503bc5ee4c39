"""A tiny random block whose parameters are the inputs of a problem, so that the reference can have them in fp64."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from litmodel.kernels.dispatch import Unchecked
from litmodel.model import GPT
from litmodel.workbench.case import Draw

SIZES: dict[str, Any] = {"n_layer": 1, "n_embd": 40, "n_head": 4, "n_query_groups": 2, "intermediate_size": 52}


class AroundAttention(Unchecked):
    """Leaves attention to the source, so that these cases still pass after an edit to it."""

    def attention(self, *arguments: Any) -> None:
        return None

    def matmul(self, *arguments: Any) -> None:  # Triton has no kernel for it
        return None


def random_block(draw: Draw, build: Callable[[], GPT]) -> tuple[Any, dict[str, Tensor]]:
    """The block, which is on the meta device, and values for its parameters."""
    with torch.device("meta"):
        block = build().blocks[0]
    values = {name: draw.normal(*parameter.shape) for name, parameter in block.named_parameters()}
    return block, {name: x / x.size(1) ** 0.5 if x.ndim == 2 else x for name, x in values.items()}
