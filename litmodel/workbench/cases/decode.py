"""Attention for one query a sequence, or a few."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from litmodel.kernels.attention import FEW_QUERIES
from litmodel.kernels.dispatch import Kernels
from litmodel.workbench.case import Case, Cases, Draw, Problem, Work
from litmodel.workbench.cases._attention import (
    DEEPSEEK,
    GEMMA_4,
    GPT_OSS,
    TOLERANCE,
    Heads,
    Where,
    draw_sinks,
    filled_cache,
    fused_qkv,
    sdpa_baselines,
    through_the_model,
    with_keys_as_values,
)
from litmodel.workbench.cases._models import LLAMA_1B, LLAMA_8B, QWEN_06B, SMOL_17B, SMOL_135M, heads


def _decode(
    draw: Draw,
    lengths: list[int],
    heads: Heads = (4, 2, 16),
    page_size: int | None = None,
    n_splits: int | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: bool = False,
    new: list[int] | None = None,
    latent: bool = False,
) -> Problem:
    """`new` is how many queries each sequence has. By default it has one."""
    _, n_groups, head_size = heads
    counts = new or [1] * len(lengths)
    q, (k, v, table) = fused_qkv(draw, sum(counts), heads)[0], filled_cache(draw, lengths, heads, page_size)
    where = Where.of(draw, counts, lengths, table)
    rule: dict[str, Any] = {"scale": head_size**-0.5, "window": window, "softcap": softcap}

    def triton(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        from litmodel.kernels import decode, flash  # these need Triton, and the other back ends do not

        if new is None:
            in_cache = where.input_pos, where.input_pos_maxp1, where.page_table
            return decode.decode_attention(q, k, v, *in_cache, sinks=sinks, n_splits=n_splits, **rule)
        y = q.new_empty(q.shape)
        decode.decode_into(y, q, k, v, sinks, flash.Where(*where), flash.Rule(**rule), FEW_QUERIES, n_splits)
        return y

    @cache  # SDPA knows no pages, so it gets a dense copy, made in the warm-up and not charged to it
    def dense(x: Tensor) -> Tensor:
        return torch.stack([span.read(x) for span in where.batch(x, Kernels()).spans])

    plain = not (window or softcap or sinks or new) and len(set(lengths)) == 1
    baselines = sdpa_baselines(lambda q, k, v: (q[:, :, None], dense(k), dense(v)), is_causal=False) if plain else {}
    n_seen = sum(min(length, window or length) for length in lengths)
    n_read = (1 if latent else 2) * n_seen * n_groups * head_size
    work = Work(bytes=(n_read + 2 * q.numel()) * q.element_size())
    kernel = triton if draw.backend == "triton" else through_the_model(draw.kernels, where, rule)
    inputs = q, k, v, *draw_sinks(draw, heads, sinks)
    problem = Problem(inputs, kernel, through_the_model(Kernels(), where, rule), {"fwd": work}, baselines, TOLERANCE)
    return with_keys_as_values(problem) if latent else problem


_LENGTHS = [1, 64, 259]

CASES = Cases(
    edge=[
        Case("ragged", _decode, lengths=_LENGTHS, n_splits=1),
        Case("3 splits, pages", _decode, lengths=_LENGTHS, n_splits=3, page_size=16),
        Case("3 splits, window 4", _decode, lengths=_LENGTHS, n_splits=3, window=4),
        Case("3 splits, window, cap", _decode, lengths=_LENGTHS, n_splits=3, window=200, softcap=1.5),
        Case("pages, window, cap", _decode, lengths=_LENGTHS, n_splits=1, page_size=12, window=200, softcap=1.5),
        Case("14 heads of 24, pages", _decode, lengths=[70, 70], heads=(14, 2, 24), page_size=16, sliced=True),
        Case("3 heads of 70", _decode, lengths=[37], heads=(3, 1, 70)),
        Case("9 sequences, pages", _decode, lengths=[*range(1, 90, 10)], heads=(2, 1, 20), page_size=5),
        Case("2 splits, sinks", _decode, lengths=[1, 70], n_splits=2, sinks=True),
        Case("few queries, window 4", _decode, lengths=[70, 1, 5], new=[8, 0, 5], n_splits=2, window=4),
        Case("few queries, sinks", _decode, lengths=[70], new=[5], heads=(7, 1, 16), n_splits=2, sinks=True),
        Case("latent of 576, pages", _decode, lengths=[37], heads=(2, 1, 576), page_size=16, n_splits=2, latent=True),
    ],
    real=[
        Case("8B, 32k tokens", _decode, lengths=[32768], heads=heads(LLAMA_8B)),
        Case("1B, 32k tokens", _decode, lengths=[32768], heads=heads(LLAMA_1B)),
        Case("0.6B, 256 x 1k paged", _decode, lengths=[1024] * 256, heads=heads(QWEN_06B), page_size=16),
        Case("8B, 32k, 8 queries", _decode, lengths=[32768], new=[8], heads=heads(LLAMA_8B), page_size=16),
        Case("gpt-oss, 256 x 1k", _decode, lengths=[1024] * 256, page_size=16, **GPT_OSS),
        Case("Gemma 4, 128 x 4k", _decode, lengths=[4096] * 128, heads=GEMMA_4, page_size=16),
        Case("DeepSeek, 4 x 32k", _decode, lengths=[32768] * 4, heads=DEEPSEEK, page_size=16, latent=True),
    ],
    laptop=[
        Case("135M, 2k tokens", _decode, lengths=[2048], heads=heads(SMOL_135M)),
        Case("1.7B, 2k tokens", _decode, lengths=[2048], heads=heads(SMOL_17B)),
        Case("135M, 32 x 128 paged", _decode, lengths=[128] * 32, heads=heads(SMOL_135M), page_size=16),
    ],
)
