"""The gated delta rule a chunk of tokens at a time, in plain PyTorch. tutorials/delta-net.md derives it.

Token i adds k_i u_iᵀ to the memory, where u_i is its correction. It depends on the earlier corrections, but linearly,
so one triangular solve gives all those of a chunk. With S the memory before the chunk, and a token in each row:

    (I + A) U = beta (V - from_start K S)        A = beta (between ∘ K Kᵀ), below the diagonal
    Y = from_start Q S + (between ∘ Q Kᵀ) U
    S = from_start[-1] S + (to_end K)ᵀ U

`from_start[i]` is how much of S is left at token i, `between[i, j]` is how much of token j's write is left there, and
`to_end` is the last row of `between`. Each is at most 1, so nothing overflows, however strong the decay.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from litmodel.kernels.delta_rule import shrink, takes
from litmodel.layers.delta_net import delta_rule
from litmodel.model import Batch

CHUNK = 64


@delta_rule.kernel("fallback", when=takes, shrink=shrink)
def in_chunks(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, memory: Tensor | None, batch: Batch
) -> Tensor:
    """One sequence after another."""
    lengths = [len(span.positions) for span in batch.spans]
    rows = None if batch.state_rows is None else batch.state_rows.tolist()
    inputs = zip(*(x.split(lengths) for x in (q, k, v, decay, beta)), strict=True)
    outputs = []
    for span, own in zip(batch.spans, inputs, strict=True):
        row = span.sequence if rows is None else rows[span.sequence]
        before = None if memory is None or span.positions[0] == 0 else memory[row]
        y, S = sequence(before, *own)
        outputs.append(y)
        if memory is not None:
            memory[row] = S
    return torch.cat(outputs)


def sequence(S: Tensor | None, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """One sequence's outputs, and its memory after them. The inputs are shaped as in layers/delta_net.py."""
    if S is None:
        S = v.new_zeros(v.size(1), k.size(2), v.size(2), dtype=torch.promote_types(v.dtype, torch.float32))
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, decay, beta, S))
    outputs = []
    for inputs in zip(*(x.split(CHUNK) for x in (q, k, v, decay, beta)), strict=True):
        if needs_grad:  # keep only the inputs and S, and work the rest out again in the backward pass
            y, S = checkpoint(_chunk, S, *inputs, use_reentrant=False, preserve_rng_state=False)
        else:
            y, S = _chunk(S, *inputs)
        outputs.append(y)
    return torch.cat(outputs), S


def _chunk(S: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    with torch.autocast(v.device.type, enabled=False):  # it would round S for every matmul
        (T, heads, _), dtype = v.shape, v.dtype
        # From here on, each is (heads, T, size), where the size of `decay` and `beta` is 1.
        q, k, v, decay, beta = (x.to(S.dtype).transpose(0, 1) for x in (q, k, v, decay[..., None], beta[..., None]))
        q, k = (_unit_length(x).repeat_interleave(heads // len(x), dim=0) for x in (q, k))
        q = q * q.size(2) ** -0.5

        from_start = decay.cumsum(1).exp()
        # Each entry sums its own decays. The difference of two long sums would lose a small decay after a large one.
        between = decay.expand(heads, T, T).tril(-1).cumsum(1).exp().tril()
        to_end = between[:, -1, :, None]

        A = beta * between * (k @ k.mT)  # the solver reads only what is below the diagonal
        U = torch.linalg.solve_triangular(A, beta * (v - from_start * (k @ S)), upper=False, unitriangular=True)
        y = from_start * (q @ S) + (between * (q @ k.mT)) @ U
        S = from_start[:, -1:] * S + (to_end * k).mT @ U
        return y.transpose(0, 1).to(dtype), S


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + 1e-6)
