"""PyTorch's own fast operations, for where no kernel runs: training on a CPU, Apple's GPUs, or with no compiler."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.kernels.head_loss import LIFT, head_loss
from litmodel.kernels.spans import Span

_FEW_ROWS = 64  # from about here the arithmetic outweighs reading the weights, and F.linear is as good
_QUERIES_AT_ONCE = 256  # under a window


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


def attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, span: Span, scale: float, window: int | None
) -> Tensor:
    """Attention within one sequence of a batch, by `scaled_dot_product_attention` (SDPA)."""
    q, k, v = q[span.tokens].transpose(0, 1), span.read(k), span.read(v)  # (heads, tokens, head_size) each
    (n_head, T, head_size), (n_groups, L, _) = q.shape, k.shape
    n_sinks = 0 if sinks is None else 1
    if T == L and (window or L) >= L and span.positions == list(range(L)):
        # A whole prompt: PyTorch knows this triangular mask, and skips the half that it hides.
        if sinks is not None:
            q, k, v = _with_sink_key(q, k, v, sinks, scale)
            q = F.pad(q, (0, 0, 1, 0))  # a spare query for the sink's slot keeps the mask a triangle
        y = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, scale=scale, enable_gqa=True)
        return y[0, :, n_sinks:, :head_size].transpose(0, 1)

    # SDPA keeps a mask for its backward pass. Under a window, a few queries at a time need only a small one.
    ys, step = [], _QUERIES_AT_ONCE if window else T
    for start, queries in zip(range(0, T, step), q.split(step, dim=1), strict=True):
        positions = span.positions[start : start + step]
        first = max(0, min(positions) - window + 1) if window else 0  # no window reaches back past this key
        end = min(max(positions) + 1, L)
        keys, values = k[:, first:end], v[:, first:end]
        if sinks is not None:
            queries, keys, values = _with_sink_key(queries, keys, values, sinks, scale)

        mask = None  # a single query sees all the keys that are left
        if len(positions) > 1:
            distance = torch.tensor(positions, device=q.device)[:, None] - torch.arange(first, end, device=q.device)
            mask = (distance >= 0) & (distance < (window or math.inf))
            mask = F.pad(mask, (n_sinks, 0), value=True).repeat(n_head // n_groups, 1)

        # A group's heads all read the same k and v, so stack them as more queries, and k and v are never copied.
        stacked = queries.reshape(1, n_groups, -1, queries.size(2))
        y = F.scaled_dot_product_attention(stacked, keys[None], values[None], mask, scale=scale)
        ys.append(y.reshape(queries.shape)[..., :head_size].transpose(0, 1))
    return torch.cat(ys) if len(ys) > 1 else ys[0]


def _with_sink_key(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """SDPA has no sinks, so put a real key first, whose value is zero and whose score is each head's sink.

    Heads get eight more channels, as SDPA's fast back ends want a multiple of eight. A query holds its sink there, the
    new key holds ones, and the other keys hold zeros.
    """
    (n_head, T, head_size), lowest = q.shape, torch.finfo(q.dtype).min
    product = (sinks.flatten().to(torch.promote_types(q.dtype, torch.float32)) / scale).clamp(min=lowest)
    rounded = product.to(q.dtype)
    in_two_parts = torch.stack([rounded, (product - rounded).to(q.dtype)], dim=1)  # so that half precision loses none
    q = torch.cat([q, F.pad(in_two_parts, (0, 6))[:, None].expand(n_head, T, 8)], dim=2)
    k, v = F.pad(k, (0, 8, 1, 0)), F.pad(v, (0, 8, 1, 0))
    k[:, 0, head_size:] = 1
    return q, k, v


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
