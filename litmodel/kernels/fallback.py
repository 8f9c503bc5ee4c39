"""PyTorch's own fast operations, for where no kernel runs: training on a CPU, Apple's GPUs, or with no compiler."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.kernels.head_loss import LIFT, head_loss
from litmodel.kernels.spans import Span

_FEW_ROWS = 64  # from about here the arithmetic outweighs reading the weights, and F.linear is as good


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """x Wᵀ + b for a few rows on a CPU.

    The BLAS call behind `F.linear` gives a single row to a single thread, and for a few rows it first repacks all of W.
    """
    if not (x.is_cpu and x.ndim == 2 and x.dtype == weight.dtype == torch.float32 and weight.is_contiguous()):
        return None
    rows, out_features = x.size(0), weight.size(0)
    if rows > _FEW_ROWS or (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)):
        return None
    if rows == 1:  # a batched matmul gives each thread its own slab of W's rows
        slabs = math.gcd(out_features, 4 * torch.get_num_threads())
        y = torch.bmm(weight.view(slabs, out_features // slabs, -1), x.T.expand(slabs, -1, 1)).view(1, out_features)
    else:  # with W on the left, it is the small x that gets repacked, and fastest in whole vectors of eight
        y = (weight @ F.pad(x, (0, 0, 0, -rows % 8 if rows > 4 else 0)).T).T[:rows].contiguous()
    return y if bias is None else y.add_(bias)


def attend(q: Tensor, k: Tensor, v: Tensor, span: Span, scale: float, window: int | None) -> Tensor:
    """Attention within one sequence of a batch, by `scaled_dot_product_attention` (SDPA)."""
    q, k, v = q[None, span.tokens].transpose(1, 2), span.read(k)[None], span.read(v)[None]
    (_, n_head, T, head_size), (_, n_groups, L, _) = q.shape, k.shape
    if T == L and (window or L) >= L and span.positions == list(range(L)):
        # A whole prompt: PyTorch knows this triangular mask, and skips the half that it hides.
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return y[0].transpose(0, 1)

    first = max(0, min(span.positions) - window + 1) if window else 0  # no window reaches back past this key
    k, v = k[:, :, first:], v[:, :, first:]
    mask = None  # a single query sees all the keys that are left
    if T > 1:
        distance = torch.tensor(span.positions, device=q.device)[:, None] - torch.arange(first, L, device=q.device)
        mask = ((distance >= 0) & (distance < (window or math.inf))).repeat(n_head // n_groups, 1)

    # A group's heads all read the same k and v, so stack them as more queries, and k and v are never copied.
    y = F.scaled_dot_product_attention(q.reshape(1, n_groups, -1, head_size), k, v, mask, scale=scale)
    return y.reshape(n_head, T, head_size).transpose(0, 1)


def _cross_entropy(logits: Tensor, targets: Tensor, losses: Tensor, softcap: float | None, gradient: bool) -> None:
    """What the kernel in cross_entropy.py does."""
    z = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    logprobs, rows = z.log_softmax(dim=-1, dtype=torch.float32), torch.arange(len(z), device=z.device)
    losses.copy_(-logprobs[rows, targets])
    if gradient:
        g = logprobs.exp_()
        g[rows, targets] -= 1
        if softcap is not None:
            g *= 1 - (z / softcap) ** 2
        torch.mul(g, LIFT, out=logits)


linear_cross_entropy = partial(head_loss, _cross_entropy)
