"""Sampling. The draw is a hash, so both paths must choose the very same tokens."""

from typing import Any

import torch
from torch import Tensor

from litmodel.sampling import SamplingMetadata, SamplingParams, choose, sample
from litmodel.workbench.case import Case, Cases, Draw, Problem, Work
from litmodel.workbench.cases._models import LLAMA_8B, QWEN_06B, SMOL_135M


def _sample(draw: Draw, vocab_size: int, rows: list[dict[str, Any]], first_seed: int = 0) -> Problem:
    logits = draw.normal(len(rows), vocab_size).mul_(3)
    logits[:, ::11] = -torch.inf
    s = SamplingMetadata.of([SamplingParams(seed=first_seed + i, **row) for i, row in enumerate(rows)], draw.device)
    positions = draw.ints(range(0, 1000 * len(rows), 1000))

    def kernel(logits: Tensor) -> Tensor:
        return choose(logits, s, positions, draw.kernels)

    def reference(logits: Tensor) -> Tensor:
        return sample(logits, s, positions)[0]

    def by_ranking(ranked: Tensor, ids: Tensor) -> Tensor:
        """Top-p and a draw among each row's top k, likeliest first. Unlike the reference, it never syncs."""
        p = (ranked[:, :k].float() / s.temperature[:, None]).softmax(dim=-1)
        p = p * (p.cumsum(dim=-1) - p < s.top_p[:, None])
        return ids.gather(-1, (p / torch.empty_like(p).exponential_()).argmax(dim=-1, keepdim=True))[:, 0]

    k = rows[0].get("top_k", vocab_size)
    baselines: dict[str, Any] = {
        "sort": lambda logits: by_ranking(*logits.sort(descending=True)),
        "topk": lambda logits: by_ranking(*logits.topk(k)),
    }
    alike = all(row == rows[0] for row in rows)
    return Problem((logits,), kernel, reference, {"fwd": Work(bytes=logits.nbytes)}, baselines if alike else {})


_FILTERS: list[dict[str, Any]] = [
    {"temperature": 0},
    {},
    {"top_k": 1},
    {"top_k": 50, "temperature": 3.0},
    {"top_k": 5000, "temperature": 3.0},  # more than there are groups
    {"top_p": 1e-60},
    {"top_p": 0.9, "temperature": 0.7},
    {"top_p": 0.9, "temperature": 5.0},  # too flat for the groups' best to reach top_p
    {"min_p": 0.02, "temperature": 1.5},
]
_COMBINED: list[dict[str, Any]] = [
    {"top_k": 10**6, "top_p": 0.8},
    {"top_k": 200, "top_p": 0.7, "temperature": 2.0},
    {"top_k": 200, "top_p": 0.95, "min_p": 0.1, "temperature": 2.0},
]
_USUAL = {"top_k": 50, "top_p": 0.9, "temperature": 0.8}

CASES = Cases(
    edge=[
        Case("each filter", _sample, vocab_size=9001, rows=_FILTERS, first_seed=2**63 - 6),
        Case("filters combined", _sample, vocab_size=9001, rows=_COMBINED, first_seed=-100),
        Case("50 tokens", _sample, vocab_size=50, rows=[{"top_k": 7, "top_p": 0.9}] * 2, sliced=True),
    ],
    real=[
        Case("8B, k + p, batch 1", _sample, vocab_size=LLAMA_8B.vocab_size, rows=[_USUAL]),
        Case("8B, k + p, batch 64", _sample, vocab_size=LLAMA_8B.vocab_size, rows=[_USUAL] * 64),
        Case("0.6B, p, batch 256", _sample, vocab_size=QWEN_06B.vocab_size, rows=[{"top_p": 0.9}] * 256),
    ],
    laptop=[Case("135M, k + p, batch 32", _sample, vocab_size=SMOL_135M.vocab_size, rows=[_USUAL] * 32)],
)
