"""The head and its cross-entropy together, so that the logits of all the rows never exist.

    z = cap tanh((x Wᵀ + b) / cap)        loss = Σ_rows log Σ exp(z) - z[target]

    g = (softmax(z) - onehot(target)) (1 - (z / cap)²)        dx = g W        dW = gᵀ x        db = Σ_rows g

The loss is one number, so its gradients are known in the forward pass, but for a factor. A chunk of rows at a time,
PyTorch makes the logits, the kernel overwrites them with g, and PyTorch multiplies g out. No matmul is done twice.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from litmodel.kernels.launch import launch

# Most of g is near 1 / vocab_size, which fp16 barely holds, and a loss scale arrives only with the backward pass.
# As |g| <= 1, it is stored this many times larger.
_LIFT = tl.constexpr(2.0**15)


@triton.jit
def _load_capped(logits: tl.tensor, mask: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    z = tl.load(logits, mask=mask, other=0).to(tl.float32)
    if CAP is not None:
        z = CAP * (2 * tl.sigmoid(z * (2 / CAP)) - 1)
    return tl.where(mask, z, -float("inf"))


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    CAP: tl.constexpr,
    GRADIENT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    target = tl.load(targets + row)
    chosen = _load_capped(logits + target, (target >= 0) & (target < VOCAB), CAP)

    # The online softmax: max(z), and Σ exp(z - max), over the logits so far.
    running_max = tl.full((), -3e38, tl.float32)
    running_sum = tl.full((), 0, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        c = first + tl.arange(0, BLOCK)
        z = _load_capped(logits + c, c < VOCAB, CAP)
        new_max = tl.maximum(running_max, tl.max(z, 0))
        running_sum = running_sum * tl.exp(running_max - new_max) + tl.sum(tl.exp(z - new_max), 0)
        running_max = new_max
    tl.store(losses + row, running_max - chosen + tl.log(running_sum))

    if GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
        for first in range(0, VOCAB, BLOCK):
            c = first + tl.arange(0, BLOCK)
            z = _load_capped(logits + c, c < VOCAB, CAP)
            g = tl.exp(z - running_max) * (_LIFT / running_sum) - tl.where(c == target, _LIFT, 0)
            if CAP is not None:
                g *= 1 - z * z * (1 / (CAP * CAP))
            tl.store(logits + c, g, mask=c < VOCAB)


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softcap: float | None, chunk_size: int
) -> Tensor:
    """The loss summed over the rows, in fp32. A target outside the vocabulary makes it infinite.

    Args:
        x: (N, n_embd). The matmuls run in its dtype, or in autocast's.
        weight: (vocab_size, n_embd).
        bias: (vocab_size,).
        targets: (N,).
        chunk_size: How many rows have logits at once.
    """
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return _Loss.apply(x, weight, bias, targets.contiguous(), softcap, chunk_size, torch.is_grad_enabled())


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softcap: float | None,
        chunk_size: int,
        grad_enabled: bool,
    ) -> Tensor:
        wanted = [grad_enabled and needed for needed in ctx.needs_input_grad[:3]]
        dx, d_weight, d_bias = (
            x.new_zeros(shape, dtype=torch.float32) if needed else None
            for shape, needed in zip((x.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
        )
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        losses = x.new_empty(len(x), dtype=torch.float32)
        constants = softcap, any(wanted), len(weight), min(triton.next_power_of_2(len(weight)), 8192)
        for first in range(0, len(x), chunk_size):
            rows = slice(first, first + chunk_size)
            g = F.linear(x[rows], weight, bias)
            launch(cross_entropy_kernel, (len(g),), g, targets[rows], losses[rows], *constants, num_warps=16)
            if dx is not None:
                _add_matmul(dx[rows], g, weight)
            if d_weight is not None:
                _add_matmul(d_weight, g.T, x[rows])
            if d_bias is not None:
                d_bias += g.sum(0, dtype=torch.float32)
            del g  # or two chunks of logits would exist at once
        ctx.save_for_backward(dx, d_weight, d_bias)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        factor = d_loss / _LIFT.value
        return *(None if grad is None else grad * factor for grad in ctx.saved_tensors), None, None, None, None


def _add_matmul(acc: Tensor, a: Tensor, b: Tensor) -> None:
    """acc += a b, never rounded to half precision on the way."""
    if a.is_cuda and a.dtype != torch.float32:
        torch.addmm(acc, a, b, out_dtype=torch.float32, out=acc)
    else:
        acc.addmm_(a.float(), b.float())
