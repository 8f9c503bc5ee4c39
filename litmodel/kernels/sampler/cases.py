"""Sampling, alone and with what comes before and after it: the repetition penalty, and the log-probabilities."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from litmodel.kernels.models import LLAMA_8B, QWEN_06B, SMOL_135M
from litmodel.ops import Case, Draw, Work
from litmodel.sampling import SamplingMetadata, SamplingParams, choose, sample


def _choose(draw: Draw, label: str, vocab_size: int, rows: list[dict[str, Any]], first_seed: int = 0) -> Case:
    logits = draw.normal(len(rows), vocab_size).mul_(3)
    logits[:, ::11] = -torch.inf
    s = SamplingMetadata.of([SamplingParams(seed=first_seed + i, **row) for i, row in enumerate(rows)], draw.device)
    positions = draw.ints(range(0, 1000 * len(rows), 1000))

    def by_ranking(ranked: Tensor, ids: Tensor) -> Tensor:
        """Top-p and a draw among each row's top k, likeliest first. Unlike the reference, it never syncs."""
        p = (ranked[:, :k].float() / s.temperature[:, None]).softmax(dim=-1)
        p = p * (p.cumsum(dim=-1) - p < s.top_p[:, None])
        return ids.gather(-1, (p / torch.empty_like(p).exponential_()).argmax(dim=-1, keepdim=True))[:, 0]

    k = rows[0].get("top_k", vocab_size)
    baselines: dict[str, Any] = {
        "sort": lambda logits, *_: by_ranking(*logits.sort(descending=True)),
        "topk": lambda logits, *_: by_ranking(*logits.topk(k)),
    }
    alike = all(row == rows[0] for row in rows)
    return Case(label, (logits, s, positions), {"fwd": Work(bytes=logits.nbytes)}, baselines=baselines if alike else {})


def _sample(draw: Draw, label: str, vocab_size: int, rows: list[dict[str, Any]], given: str) -> Case:
    logits = draw.normal(len(rows), vocab_size).mul_(3)
    logits[:, 64:130] = -torch.inf
    params = [SamplingParams(seed=seed, repetition_penalty=1.7 + seed / 8, **row) for seed, row in enumerate(rows)]
    settings, positions = SamplingMetadata.of(params, draw.device), draw.ints(range(len(rows)))
    seen = draw.normal(*logits.shape) > -1 if given == "seen" else None
    processed = logits.float() + draw.normal(*logits.shape) if given == "processed" else None
    return Case(label, (logits, settings, positions, seen, processed), {"fwd": Work(bytes=logits.nbytes)})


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


@choose.cases
def sampler(draw: Draw) -> Iterator[Case]:
    return draw.cases(
        _choose,
        check={
            "each filter": {"vocab_size": 9001, "rows": _FILTERS, "first_seed": 2**63 - 6},
            "filters combined": {"vocab_size": 9001, "rows": _COMBINED, "first_seed": -100},
            "50 tokens": {"vocab_size": 50, "rows": [{"top_k": 7, "top_p": 0.9}] * 2, "sliced": True},
        },
        gpu={
            "8B, k + p, batch 1": {"vocab_size": LLAMA_8B.vocab_size, "rows": [_USUAL]},
            "8B, k + p, batch 64": {"vocab_size": LLAMA_8B.vocab_size, "rows": [_USUAL] * 64},
            "0.6B, p, batch 256": {"vocab_size": QWEN_06B.vocab_size, "rows": [{"top_p": 0.9}] * 256},
        },
        largest={"8B, batch 20k": {"vocab_size": LLAMA_8B.vocab_size, "rows": [_USUAL] * 20_000}},
        cpu={
            "135M, k + p, batch 32": {"vocab_size": SMOL_135M.vocab_size, "rows": [_USUAL] * 32},
        },
    )


@sample.cases
def fused_sampler(draw: Draw) -> Iterator[Case]:
    rows = [{"temperature": 0}, {}, _USUAL, {"min_p": 0.1}]
    return draw.cases(
        _sample,
        check={
            "penalty": {"vocab_size": 2100, "rows": rows, "given": "seen", "sliced": True},
            "processed": {"vocab_size": 300, "rows": rows, "given": "processed"},
            "greedy, and no filter": {"vocab_size": 300, "rows": rows[:2], "given": "nothing"},
            "greedy": {"vocab_size": 300, "rows": rows[:1], "given": "nothing"},
        },
        gpu={"8B, k + p, penalty": {"vocab_size": LLAMA_8B.vocab_size, "rows": [_USUAL], "given": "seen"}},
        largest={
            given: {"vocab_size": LLAMA_8B.vocab_size, "rows": [_USUAL] * 20_000, "given": given}
            for given in ("seen", "processed")
        },
    )
