"""Flash attention, with its backward pass, and on top of a cache."""

from typing import Any

from torch import Tensor

from litmodel import kernels
from litmodel.kernels.dispatch import Kernels
from litmodel.workbench.case import Case, Cases, Draw, Pass, Problem, Work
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


def _prefill(
    draw: Draw,
    new: list[int],
    heads: Heads = (2, 1, 16),
    cached: list[int] | None = None,
    page_size: int | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: bool = False,
    routed: bool = False,
    latent: bool = False,
) -> Problem:
    """If `routed`, Triton is called as the model calls it, and its decode kernel takes the short sequences."""
    n_head, _, head_size = heads
    lengths = [n + old for n, old in zip(new, cached or [0] * len(new), strict=True)]
    (q, k, v), table = fused_qkv(draw, sum(new), heads), None
    if cached:
        k, v, table = filled_cache(draw, lengths, heads, page_size)
    where = Where.of(draw, new, lengths, table)
    rule: dict[str, Any] = {"scale": head_size**-0.5, "window": window, "softcap": softcap}

    def triton(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return kernels.prefill_attention(q, k, v, *where, sinks=sinks, **rule)

    def arrange(*qkv: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.unflatten(0, (len(new), -1)).transpose(1, 2) for x in qkv)

    # Two products over the pairs that the mask keeps. The backward pass needs five.
    n_keys = (seen for n, length in zip(new, lengths, strict=True) for seen in range(length - n + 1, length + 1))
    pairs = sum(min(seen, window or seen) for seen in n_keys)
    product = 2 * pairs * n_head * head_size
    work: dict[Pass, Work] = {"fwd": Work(flops=2 * product)}
    if not cached:
        work["bwd"] = Work(flops=5 * product)
    plain = not (cached or window or softcap or sinks) and len(set(new)) == 1  # all that SDPA does fast
    baselines = sdpa_baselines(arrange, is_causal=True) if plain else {}
    kernel = triton if draw.backend == "triton" and not routed else through_the_model(draw.kernels, where, rule)
    inputs = q, k, v, *draw_sinks(draw, heads, sinks)
    problem = Problem(inputs, kernel, through_the_model(Kernels(), where, rule), work, baselines, TOLERANCE)
    return with_keys_as_values(problem) if latent else problem


_CHUNKS: dict[str, Any] = {"new": [40, 1, 7], "cached": [220, 69, 0], "heads": (4, 2, 16)}

CASES = Cases(
    edge=[
        Case("ragged", _prefill, new=[1, 0, 32, 131, 5]),
        Case("window 4", _prefill, new=[1, 0, 32, 131, 5], window=4),
        # Wide enough for unmasked tiles between the window's edge and the diagonal.
        Case("window 200, cap", _prefill, new=[270, 5], heads=(1, 1, 16), window=200, softcap=1.5),
        Case("4 heads of 24", _prefill, new=[19, 19], heads=(4, 2, 24), sliced=True),
        Case("on a cache", _prefill, **_CHUNKS),
        Case("on a cache, window 4", _prefill, **_CHUNKS, window=4, sliced=True),
        Case("on pages", _prefill, **_CHUNKS, page_size=12),
        Case("on pages, window, cap", _prefill, **_CHUNKS, page_size=12, window=200, softcap=1.5),
        Case(
            "short ones first, pages", _prefill, new=[1, 3, 20], cached=[40, 0, 9], page_size=12, window=30, routed=True
        ),
        Case("short ones, cap", _prefill, new=[2, 0, 5], cached=[40, 1, 0], softcap=1.5, routed=True),
        Case("sinks", _prefill, new=[1, 37], heads=(4, 2, 16), sinks=True, sliced=True),
        Case("sinks, window 4", _prefill, new=[37], sinks=True, window=4),
        Case("sinks, mixed, pages", _prefill, new=[8, 9, 1], cached=[40, 9, 3], page_size=12, sinks=True, routed=True),
        Case("a head of 192", _prefill, new=[19], heads=(1, 1, 192)),
        Case("latent of 576, pages", _prefill, new=[9], cached=[20], heads=(1, 1, 576), page_size=16, latent=True),
    ],
    real=[
        Case("8B, 8k tokens", _prefill, new=[8192], heads=heads(LLAMA_8B)),
        Case("1B, 2 x 4k", _prefill, new=[4096] * 2, heads=heads(LLAMA_1B)),
        Case("8B, 8k cached", _prefill, new=[8192], cached=[0], heads=heads(LLAMA_8B)),
        Case("0.6B, 8 x 1k paged", _prefill, new=[1024] * 8, cached=[0] * 8, heads=heads(QWEN_06B), page_size=16),
        Case("gpt-oss, 4k cached", _prefill, new=[4096], cached=[0], **GPT_OSS),
        Case("Gemma 4, 4k tokens", _prefill, new=[4096], heads=GEMMA_4),
        Case("DeepSeek, 4k cached", _prefill, new=[4096], cached=[0], heads=DEEPSEEK, latent=True),
    ],
    laptop=[
        Case("135M, 2k tokens", _prefill, new=[2048], heads=heads(SMOL_135M)),
        Case("1.7B, 512 tokens", _prefill, new=[512], heads=heads(SMOL_17B)),
    ],
)
