"""The head and its cross-entropy together, a chunk of rows at a time, so that the logits of all the rows never exist.

A row's gradient is known in the forward pass, but for a factor. So PyTorch makes a chunk's logits, a back end
overwrites them with their gradient g, and PyTorch multiplies g out:

    dx = g W        dW = gᵀ x        db = Σ_rows g

No matmul is done twice, with one exception. dW and db add the rows up, so if each row has a factor of its own
(reduction="none") and the head is being trained, the backward pass makes g again.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

# Most of g is near 1 / vocab_size, which fp16 barely holds, and a loss scale arrives only with the backward pass.
# As |g| <= 1, it is stored this many times larger.
LIFT = 2.0**15

# (logits, targets, losses, softcap, gradient): fills `losses` and, if `gradient`, puts LIFT * g in place of the logits
ChunkKernel = Callable[[Tensor, Tensor, Tensor, float | None, bool], None]


class Head:
    """The head's two matmuls. A back end may have its own."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight, self.bias = weight.to(dtype), None if bias is None else bias.to(dtype)

    def logits(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def add_input_gradient(self, dx: Tensor, g: Tensor) -> None:
        _add_matmul(dx, g, self.weight)


def head_loss(
    kernel: ChunkKernel,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    softcap: float | None,
    chunk_size: int,
    reduction: str = "sum",
    make_head: type[Head] = Head,
) -> Tensor:
    """The loss in fp32: summed over the rows or, with the reduction "none", that of each.

    Args:
        x: (N, n_embd). The matmuls run in its dtype, or in autocast's.
        weight: (vocab_size, n_embd).
        bias: (vocab_size,).
        targets: (N,).
        chunk_size: How many rows have logits at once.
    """
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    targets = targets.contiguous()

    def chunks(x: Tensor, head: Head, losses: Tensor, gradient: bool) -> Iterator[Any]:
        for first in range(0, len(x), chunk_size):
            rows = slice(first, first + chunk_size)
            g = head.logits(x[rows])
            kernel(g, targets[rows], losses[rows], softcap, gradient)
            yield rows, g
            del g  # or two chunks of logits would exist at once

    return _Loss.apply(x, weight, bias, make_head, chunks, reduction == "sum", torch.is_grad_enabled())


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        make_head: Any,
        chunks: Any,
        summed: bool,
        grad_enabled: bool,
    ) -> Tensor:
        wants_x, *wants_head = (grad_enabled and needed for needed in ctx.needs_input_grad[:3])
        ctx.make_head, ctx.chunks, ctx.head_comes_later = make_head, chunks, any(wants_head) and not summed
        dx = x.new_zeros(x.shape, dtype=torch.float32) if wants_x else None
        d_weight, d_bias = _zeros_for_head(weight, wants_head) if summed else (None, None)

        losses = x.new_empty(len(x), dtype=torch.float32)
        head = make_head(weight, bias, x.dtype)
        for rows, g in chunks(x, head, losses, wants_x or any(wants_head)):
            if dx is not None:
                head.add_input_gradient(dx[rows], g)
            _add_to_head(d_weight, d_bias, g, x[rows])
            del g
        ctx.save_for_backward(dx, *((x, weight, bias) if ctx.head_comes_later else (d_weight, d_bias)))
        return losses.sum() if summed else losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        factor = d_loss[..., None] / LIFT  # (1,), or (N, 1) if each row has its own
        dx, *saved = ctx.saved_tensors
        dx = None if dx is None else dx * factor
        if not ctx.head_comes_later:
            return dx, *(None if grad is None else grad * factor for grad in saved), None, None, None, None

        x, weight, bias = saved
        d_weight, d_bias = _zeros_for_head(weight, ctx.needs_input_grad[1:3])
        # g stays in half precision, for fast matmuls. A factor may be too small for that, so g is multiplied by
        # its share of the largest one, and the sums by the rest.
        largest = F.pad(factor.abs().flatten(), (0, 1), value=torch.finfo(factor.dtype).tiny).max()  # it is never 0
        shares = factor / largest
        for rows, g in ctx.chunks(x, ctx.make_head(weight, bias, x.dtype), torch.empty_like(d_loss), True):
            _add_to_head(d_weight, d_bias, g.mul_(shares[rows]), x[rows])
            del g
        return (
            dx,
            *(None if grad is None else grad.mul_(largest) for grad in (d_weight, d_bias)),
            None,
            None,
            None,
            None,
        )


def _zeros_for_head(weight: Tensor, wanted: Any) -> tuple[Tensor | None, Tensor | None]:
    d_weight = weight.new_zeros(weight.shape, dtype=torch.float32) if wanted[0] else None
    d_bias = weight.new_zeros(len(weight), dtype=torch.float32) if wanted[1] else None
    return d_weight, d_bias


def _add_to_head(d_weight: Tensor | None, d_bias: Tensor | None, g: Tensor, x: Tensor) -> None:
    if d_weight is not None:
        _add_matmul(d_weight, g.T, x)
    if d_bias is not None:
        d_bias += g.sum(0, dtype=torch.float32)


def _add_matmul(acc: Tensor, a: Tensor, b: Tensor) -> None:
    """acc += a b, never rounded to half precision on the way."""
    if a.is_cuda and a.dtype != torch.float32:
        torch.addmm(acc, a, b, out_dtype=torch.float32, out=acc)
    else:
        acc.addmm_(a.float(), b.float())
