"""LoRA's branch in training, in less memory.

    y += scale * x Aᵀ Bᵀ        dA = d(x Aᵀ)ᵀ x

A frozen W needs no x in the backward pass, so only dA keeps x alive. Most such x come from a norm or the gated
activation, which keep their own inputs anyway. So x is dropped, and the backward pass runs that kernel again
(recomputation). That saves 30% of what a Llama layer holds. On a GPU the sum goes into y itself, which saves a copy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from litmodel.ops import Shortcut
from litmodel.ops.backends import current_scope
from litmodel.ops.first_use import first_rows

# A hook or a subclass could change a tensor unseen, by way of `.data` or a kernel. Its recipe would then be wrong.
RECOMPUTATION = Shortcut("recomputation", __name__, "LoRA keeps its inputs for the backward pass")


def shrink(y: Tensor, x: Tensor, A: Tensor, B: Tensor, scale: float) -> tuple:
    return first_rows(y), first_rows(x), A, B, scale


class Recipe(NamedTuple):
    """`kernel(*tensors, *constants)` makes a tensor again."""

    kernel: Callable[..., Any]
    tensors: tuple[Tensor, ...]
    constants: tuple
    version: int  # of that tensor. PyTorch counts the changes that are made to it in place


def remember(y: Tensor, kernel: Callable[..., Any], tensors: tuple[Tensor, ...], constants: tuple) -> Tensor:
    """A kernel that keeps its inputs calls this with its result, which it gets back."""
    if (known := recipes()) is not None:
        known[y] = Recipe(kernel, tensors, constants, y._version)
    return y


def recipe_for(x: Tensor) -> Recipe | None:
    """How to make x again, if that is known and x has not been changed since."""
    known = recipes()
    recipe = known.get(x) if known else None
    return recipe if recipe is not None and recipe.version == x._version else None


def recipes() -> WeakTensorKeyDictionary | None:
    """How the tensors in this call of a model were made. None if nothing may be recomputed."""
    scope = current_scope()
    return scope.once(recipes, _start, scope.model) if scope.memo is not None else None


def _start(model: Any) -> WeakTensorKeyDictionary | None:
    if model is None or not any(hasattr(part, "lora_A") for part in model.modules()):
        return None
    # FSDP hooks the model and its blocks themselves, which is of no concern here.
    parts = [part for each in (model, *model.blocks) for part in each.children() if part is not model.blocks]
    return WeakTensorKeyDictionary() if RECOMPUTATION.allows(*parts, within=model.blocks) else None
