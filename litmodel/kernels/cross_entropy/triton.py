"""The cross-entropy of each row of logits, and its gradient g in their place. head_loss.py does the matmuls.

z = cap tanh(logits / cap)        loss = log Σ exp(z) - z[target]

g = (softmax(z) - onehot(target)) (1 - (z / cap)²)
"""

import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.cross_entropy import fused, has_plain_head, head_cross_entropy, shrink_head
from litmodel.kernels.cross_entropy.head_loss import LIFT
from litmodel.model import GPT, Batch
from litmodel.ops.launch import next_power_of_2

_LIFT = tl.constexpr(LIFT)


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


def chunk_loss(logits: Tensor, targets: Tensor, losses: Tensor, softcap: float | None, gradient: bool) -> None:
    n_rows, vocab_size = logits.shape
    constants = softcap, gradient, vocab_size, min(next_power_of_2(vocab_size), 8192)
    cross_entropy_kernel[(n_rows,)](logits, targets, losses, *constants, num_warps=16)


@head_cross_entropy.kernel("triton", when=has_plain_head, shrink=shrink_head)
def with_triton(model: GPT, x: Tensor, batch: Batch, targets: Tensor, reduction: str, temperature: float) -> Tensor:
    """A target outside the vocabulary makes its loss infinite."""
    return fused(chunk_loss, model, x, batch, targets, reduction, temperature)
