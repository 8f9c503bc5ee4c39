"""Attention: for one query a sequence or a few (decode), and for many, with a backward pass (prefill)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from litmodel.kernels.attention import FEW_QUERIES, expressions
from litmodel.kernels.models import LLAMA_1B, LLAMA_8B, QWEN_06B, SMOL_17B, SMOL_135M, heads
from litmodel.kernels.ragged import batch_of
from litmodel.model import Batch, KVCache, attention
from litmodel.mods import Mod, TokenValues
from litmodel.ops import Case, Draw, Tolerance, Work
from litmodel.ops.cases import Pass

Heads = tuple[int, int, int]  # n_head, n_query_groups, head_size

GPT_OSS: dict[str, Any] = {"heads": (64, 8, 64), "window": 128, "sinks": True}
GEMMA_4 = 16, 2, 512  # the layers without a window, in the 26B
DEEPSEEK = 16, 1, 576  # the latent attention of DeepSeek-V2-Lite, on a cache

# The weights and the result are each rounded once, and the backward pass also reads that rounded result. A row that
# sees few keys is far larger than the rest, so it is the largest values that set the scale.
TOLERANCE = Tolerance(forward=1, backward=1.5, scale=lambda exact: exact.abs().max() / 2)


def fused_qkv(draw: Draw, n_tokens: int, heads: Heads) -> tuple[Tensor, ...]:
    """Slices of one tensor, as the model's fused layer makes them."""
    n_head, n_groups, head_size = heads
    return draw.normal(n_tokens, n_head + 2 * n_groups, head_size).split([n_head, n_groups, n_groups], dim=1)


def draw_cache(draw: Draw, *shape: int) -> Tensor:
    """The CPU kernels take only a contiguous cache, such as `make_kv_cache` makes."""
    return draw.normal(*shape).contiguous() if draw.backend == "native" else draw.normal(*shape)


def filled_cache(
    draw: Draw, lengths: list[int], heads: Heads, page_size: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """k, v and any page table. Unused slots hold NaN, pages are shuffled, and unused entries point far outside."""
    _, n_groups, head_size = heads
    row_length = page_size or max(lengths) + 16
    counts = [math.ceil(length / row_length) for length in lengths]
    rows = (torch.randperm(sum(counts)) if page_size else torch.arange(len(lengths))).split(counts)
    kv = draw_cache(draw, 2, sum(counts), n_groups, row_length, head_size)
    table = torch.full((len(lengths), max(counts) + 1), 2**30)
    for sequence, (own, length) in enumerate(zip(rows, lengths, strict=True)):
        table[sequence, : len(own)] = own
        kv[:, int(own[-1]), :, (length - 1) % row_length + 1 :] = math.nan
    return kv[0], kv[1], draw.ints(table, torch.int32) if page_size else None


def sdpa_baselines(arrange: Callable[..., tuple[Tensor, ...]], is_causal: bool) -> dict[str, Callable]:
    """SDPA's fast back ends. `arrange` turns our q, k and v into (sequences, heads, tokens, head_size) each."""

    def run(backend: SDPBackend, *arguments: Any) -> Tensor:
        q, k, v = arrange(*arguments[:3])
        with sdpa_kernel(backend):
            y = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)
        return y.transpose(1, 2)

    backends = {"SDPA flash": SDPBackend.FLASH_ATTENTION, "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION}
    return {name: partial(run, backend) for name, backend in backends.items()}


def _arguments(
    draw: Draw, new: list[int], lengths: list[int] | None, heads: Heads, page_size: int | None, **rule: Any
) -> tuple:
    """With `lengths`, the keys are in a cache. If it is `latent`, they are the values too."""
    (q, k, v), table = fused_qkv(draw, sum(new), heads), None
    if lengths:
        k, v, table = filled_cache(draw, lengths, heads, page_size)
    v = k if rule.get("latent") else v
    batch = batch_of(draw.device, new, lengths, kv_cache=KVCache([k], [v]) if lengths else None, page_table=table)
    # The sinks are large enough to take a fair share from a hundred keys. A load of 2 bytes would look misaligned.
    sinks = 3 + draw.normal(heads[0]).float() if rule.get("sinks") else None
    mods: list[Mod | None] = [None, None]
    if rule.get("mods"):
        batch, *mods = _mods(draw, batch, heads[0])
    return q, k, v, batch, heads[2] ** -0.5, rule.get("window"), rule.get("softcap"), sinks, *mods


def _mods(draw: Draw, batch: Batch, n_head: int) -> tuple[Batch, Mod, Mod]:
    """A bias from a table and from `TokenValues`, and a mask that empties whole tiles, and some whole rows."""
    cache, values = batch.kv_cache, TokenValues(0, n_head)
    places = (len(batch.input_pos),) if cache is None else (len(cache.k[0]), 1, cache.row_length)
    table = draw.normal(n_head, 16).float()

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        bucket = ((q_idx - kv_idx) // 3).clamp(max=15)
        return score + table[h, bucket] + values[b, h, kv_idx] * values[b, 0, q_idx].sigmoid()

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return ((q_idx - kv_idx < 20 + h) | (kv_idx < 2 + b)) & (q_idx % 29 != 7)

    return replace(batch, token_values=draw.normal(*places, n_head).float()), score_mod, mask_mod


def _launch_with_triton(launch: Callable, q: Tensor, k: Tensor, v: Tensor, batch: Batch, *others: Any) -> Tensor:
    """One of Triton's two kernels, whatever the sequences' lengths."""
    from litmodel.kernels.attention import flash, prefill  # these need Triton, and the other back ends do not

    scale, window, softcap, sinks, *mods = others
    rule = flash.Rule(scale, window, expressions.trace(q, batch, softcap, *mods))
    if batch.kv_cache is None:
        return prefill.without_cache(q, k, v, sinks, batch.cu_seqlens, rule)
    y = q.new_empty(q.shape)
    where = flash.Where(batch.cu_seqlens, batch.input_pos, batch.input_pos_maxp1, batch.page_table)
    launch(batch.decoding, y, q, k, v, sinks, where, rule)
    return y


def _launch_decode(n_splits: int | None, decoding: bool, *arguments: Any) -> None:
    from litmodel.kernels.attention.decode import decode_into

    *tensors, where, rule = arguments
    where = where._replace(cu_seqlens=None) if decoding else where
    decode_into(*tensors, where, rule, 1 if decoding else FEW_QUERIES, n_splits)  # type: ignore[call-arg]


def _launch_prefill(decoding: bool, *arguments: Any) -> None:
    from litmodel.kernels.attention.prefill import prefill_into

    prefill_into(*arguments)


def _decode(
    draw: Draw,
    label: str,
    lengths: list[int],
    heads: Heads = (4, 2, 16),
    page_size: int | None = None,
    n_splits: int | None = None,
    new: list[int] | None = None,
    **rule: Any,
) -> Case:
    """`new` is how many queries each sequence has. By default it has one."""
    _, n_groups, head_size = heads
    arguments = q, _, _, batch, *_ = _arguments(draw, new or [1] * len(lengths), lengths, heads, page_size, **rule)

    @cache  # SDPA knows no pages, so it gets a dense copy, made in the warm-up and not charged to it
    def dense(x: Tensor) -> Tensor:
        return torch.stack([span.filled(x, x)[0] for span in batch.spans])

    plain = not (rule or new) and len(set(lengths)) == 1
    baselines = sdpa_baselines(lambda q, k, v: (q[:, :, None], dense(k), dense(v)), is_causal=False) if plain else {}
    n_seen = sum(min(length, rule.get("window", length)) for length in lengths)
    n_read = (1 if rule.get("latent") else 2) * n_seen * n_groups * head_size
    work = Work(bytes=(n_read + 2 * q.numel()) * q.element_size())
    launcher = partial(_launch_with_triton, partial(_launch_decode, n_splits)) if draw.backend == "triton" else None
    return Case(label, arguments, {"fwd": work}, tolerance=TOLERANCE, baselines=baselines, launcher=launcher)


def _prefill(
    draw: Draw,
    label: str,
    new: list[int],
    heads: Heads = (2, 1, 16),
    cached: list[int] | None = None,
    page_size: int | None = None,
    routed: bool = False,
    **rule: Any,
) -> Case:
    """If `routed`, Triton is called as the model calls it, and its decode kernel takes the short sequences."""
    n_head, _, head_size = heads
    lengths = [n + old for n, old in zip(new, cached or [0] * len(new), strict=True)]
    arguments = _arguments(draw, new, lengths if cached else None, heads, page_size, **rule)

    def arrange(*qkv: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.unflatten(0, (len(new), -1)).transpose(1, 2) for x in qkv)

    # Two products over the pairs that the mask keeps. The backward pass needs five.
    n_keys = (seen for n, length in zip(new, lengths, strict=True) for seen in range(length - n + 1, length + 1))
    pairs = sum(min(seen, rule.get("window", seen)) for seen in n_keys)
    product = 2 * pairs * n_head * head_size
    work: dict[Pass, Work] = {"fwd": Work(flops=2 * product)}
    if not cached:
        work["bwd"] = Work(flops=5 * product)
    plain = not (cached or rule) and len(set(new)) == 1  # all that SDPA does fast
    baselines = sdpa_baselines(arrange, is_causal=True) if plain else {}
    launcher = partial(_launch_with_triton, _launch_prefill) if draw.backend == "triton" and not routed else None
    return Case(label, arguments, work, tolerance=TOLERANCE, baselines=baselines, launcher=launcher)


_LENGTHS = [1, 64, 259]
_CHUNKS: dict[str, Any] = {"new": [40, 1, 7], "cached": [220, 69, 0], "heads": (4, 2, 16)}


@attention.cases
def decode(draw: Draw) -> Iterator[Case]:
    return draw.cases(
        _decode,
        check={
            "ragged": {"lengths": _LENGTHS, "n_splits": 1},
            "3 splits, pages": {"lengths": _LENGTHS, "n_splits": 3, "page_size": 16},
            "3 splits, window 4": {"lengths": _LENGTHS, "n_splits": 3, "window": 4},
            "3 splits, window, cap": {"lengths": _LENGTHS, "n_splits": 3, "window": 200, "softcap": 1.5},
            "pages, window, cap": {"lengths": _LENGTHS, "n_splits": 1, "page_size": 12, "window": 200, "softcap": 1.5},
            "14 heads of 24, pages": {"lengths": [70, 70], "heads": (14, 2, 24), "page_size": 16, "sliced": True},
            "3 heads of 70": {"lengths": [37], "heads": (3, 1, 70)},
            "9 sequences, pages": {"lengths": [*range(1, 90, 10)], "heads": (2, 1, 20), "page_size": 5},
            "2 splits, sinks": {"lengths": [1, 70], "n_splits": 2, "sinks": True},
            "few queries, window 4": {"lengths": [70, 1, 5], "new": [8, 0, 5], "n_splits": 2, "window": 4},
            "few queries, sinks": {"lengths": [70], "new": [5], "heads": (7, 1, 16), "n_splits": 2, "sinks": True},
            "mods, 2 splits": {"lengths": [8, 150], "n_splits": 2, "mods": True},
            "mods, few queries, pages": {"lengths": [150, 9], "new": [2, 3], "page_size": 12, "mods": True},
            "latent of 576, pages": {
                "lengths": [37],
                "heads": (2, 1, 576),
                "page_size": 16,
                "n_splits": 2,
                "latent": True,
            },
        },
        gpu={
            "8B, 32k tokens": {"lengths": [32768], "heads": heads(LLAMA_8B)},
            "1B, 32k tokens": {"lengths": [32768], "heads": heads(LLAMA_1B)},
            "0.6B, 256 x 1k paged": {"lengths": [1024] * 256, "heads": heads(QWEN_06B), "page_size": 16},
            "8B, 32k, 8 queries": {"lengths": [32768], "new": [8], "heads": heads(LLAMA_8B), "page_size": 16},
            "1B, 32k, mods": {"lengths": [32768], "heads": heads(LLAMA_1B), "page_size": 16, "mods": True},
            "gpt-oss, 256 x 1k": {"lengths": [1024] * 256, "page_size": 16, **GPT_OSS},
            "Gemma 4, 128 x 4k": {"lengths": [4096] * 128, "heads": GEMMA_4, "page_size": 16},
            "DeepSeek, 4 x 32k": {"lengths": [32768] * 4, "heads": DEEPSEEK, "page_size": 16, "latent": True},
        },
        cpu={
            "135M, 2k tokens": {"lengths": [2048], "heads": heads(SMOL_135M)},
            "1.7B, 2k tokens": {"lengths": [2048], "heads": heads(SMOL_17B)},
            "135M, 32 x 128 paged": {"lengths": [128] * 32, "heads": heads(SMOL_135M), "page_size": 16},
        },
    )


@attention.cases
def prefill(draw: Draw) -> Iterator[Case]:
    return draw.cases(
        _prefill,
        check={
            "ragged": {"new": [1, 0, 32, 131, 5]},
            "window 4": {"new": [1, 0, 32, 131, 5], "window": 4},
            "window 200, cap": {"new": [270, 5], "heads": (1, 1, 16), "window": 200, "softcap": 1.5},
            "4 heads of 24": {"new": [19, 19], "heads": (4, 2, 24), "sliced": True},
            "on a cache": {**_CHUNKS},
            "on a cache, window 4": {**_CHUNKS, "window": 4, "sliced": True},
            "on pages": {**_CHUNKS, "page_size": 12},
            "on pages, window, cap": {**_CHUNKS, "page_size": 12, "window": 200, "softcap": 1.5},
            "short ones first, pages": {
                "new": [1, 3, 20],
                "cached": [40, 0, 9],
                "page_size": 12,
                "window": 30,
                "routed": True,
            },
            "short ones, cap": {"new": [2, 0, 5], "cached": [40, 1, 0], "softcap": 1.5, "routed": True},
            "sinks": {"new": [1, 37], "heads": (4, 2, 16), "sinks": True, "sliced": True},
            "sinks, window 4": {"new": [37], "sinks": True, "window": 4},
            "sinks, mixed, pages": {
                "new": [8, 9, 1],
                "cached": [40, 9, 3],
                "page_size": 12,
                "sinks": True,
                "routed": True,
            },
            "mods": {"new": [3, 200], "mods": True},
            "mods, cap, sinks, window": {"new": [70], "mods": True, "softcap": 1.5, "sinks": True, "window": 50},
            "mods, on pages": {**_CHUNKS, "page_size": 12, "mods": True},
            "a head of 192": {"new": [19], "heads": (1, 1, 192)},
            "latent of 576, pages": {"new": [9], "cached": [20], "heads": (1, 1, 576), "page_size": 16, "latent": True},
        },
        gpu={
            "8B, 8k tokens": {"new": [8192], "heads": heads(LLAMA_8B)},
            "1B, 2 x 4k": {"new": [4096] * 2, "heads": heads(LLAMA_1B)},
            "1B, 2 x 4k, mods": {"new": [4096] * 2, "heads": heads(LLAMA_1B), "mods": True},
            "8B, 8k cached": {"new": [8192], "cached": [0], "heads": heads(LLAMA_8B)},
            "0.6B, 8 x 1k paged": {"new": [1024] * 8, "cached": [0] * 8, "heads": heads(QWEN_06B), "page_size": 16},
            "gpt-oss, 4k cached": {"new": [4096], "cached": [0], **GPT_OSS},
            "Gemma 4, 4k tokens": {"new": [4096], "heads": GEMMA_4},
            "DeepSeek, 4k cached": {"new": [4096], "cached": [0], "heads": DEEPSEEK, "latent": True},
        },
        cpu={
            "135M, 2k tokens": {"new": [2048], "heads": heads(SMOL_135M)},
            "1.7B, 512 tokens": {"new": [512], "heads": heads(SMOL_17B)},
        },
    )
