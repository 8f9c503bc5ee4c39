"""LoRA's branch in training, in less memory.

    y += scale * x Aᵀ Bᵀ        dA = d(x Aᵀ)ᵀ x

A frozen W needs no x in the backward pass, so only dA keeps x alive. Most such x come from a norm or the gated
activation, which keep their own inputs anyway. So x is dropped, and the backward pass runs that kernel again
(recomputation). That saves 30% of what a Llama layer holds. The sum goes into y itself, which saves copying it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakTensorKeyDictionary

from litmodel.kernels import source
from litmodel.kernels.backends import OPERATIONS, SHORTCUTS


class Recipe(NamedTuple):
    """`kernel(*tensors, *constants)` makes a tensor again."""

    kernel: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]
    constants: tuple
    version: int  # of that tensor. PyTorch counts the changes that are made to it in place


class Recipes:
    """How the tensors in one block were made.

    A hook or a subclass could change one unseen, by way of `.data` or a kernel, and its recipe would then be wrong.
    So `layers` is empty unless all the block's parts are litmodel's own, with no hooks.
    """

    def __init__(self, block: nn.Module) -> None:
        parts = nn.ModuleList(block.children())  # FSDP hooks the block itself, which is of no concern here
        files = source.files_behind(parts)
        self.layers = set(parts.modules()) if files is not None and files <= set(SHORTCUTS["replay"]) else set()
        self._by_tensor = WeakTensorKeyDictionary()  # it must not be what keeps a tensor alive

    def note(self, y: Tensor, operation: str, tensors: tuple[Tensor, ...], constants: tuple) -> None:
        if y.requires_grad:  # or else the kernel has kept no inputs
            self._by_tensor[y] = Recipe(OPERATIONS[operation].function("triton"), tensors, constants, y._version)

    def find(self, x: Tensor) -> Recipe | None:
        recipe = self._by_tensor.get(x)
        return recipe if recipe and recipe.version == x._version else None


def add_low_rank(y: Tensor, x: Tensor, A: Tensor, B: Tensor, scale: float, recipe: Recipe | None) -> Tensor:
    """`lora.add_low_rank`, in place. If there is a recipe for x, x is not kept."""
    A, B = A.to(y.dtype), B.to(y.dtype)
    low = x @ A.T if recipe is None else _Forgetting.apply(x, A, recipe.kernel, recipe.constants, *recipe.tensors)
    return y.addmm_(low, B.T, alpha=scale)


class _Forgetting(torch.autograd.Function):
    """x Aᵀ."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, A: Tensor, kernel: Callable, constants: tuple, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(A, *tensors)
        ctx.kernel, ctx.constants = kernel, constants
        return x @ A.T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_low: Tensor) -> tuple[Tensor | None, ...]:
        A, *tensors = ctx.saved_tensors
        dA = d_low.T @ ctx.kernel(*tensors, *ctx.constants) if ctx.needs_input_grad[1] else None
        return d_low @ A, dA, None, None, *(None for _ in tensors)
