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

from litmodel.buffers import KV_DTYPES, encode
from litmodel.kernels.attention import FEW_QUERIES, expressions
from litmodel.kernels.models import LLAMA_1B, LLAMA_8B, QWEN_06B, SMOL_17B, SMOL_135M, heads
from litmodel.kernels.ragged import batch_of
from litmodel.model import Batch, KVCache, attention
from litmodel.mods import Mod, TokenValues
from litmodel.ops import Case, Draw, Tolerance, Work
from litmodel.ops.cases import Pass
from litmodel.spans import Received, Windowed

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
    """The CPU kernels take only a cache whose rows are contiguous, such as `make_kv_cache` makes."""
    return draw.normal(*shape).contiguous() if draw.backend == "native" else draw.normal(*shape)


def stored_as(draw: Draw, x: Tensor, kv_dtype: str | None, arena: bool) -> Tensor:
    """A buffer with x in it. In an `arena`, as in the engine, other layers' pages lie between its own."""
    if not (kv_dtype or arena):
        return x
    x = encode(x, KV_DTYPES[kv_dtype]) if kv_dtype else x
    n_rows, n_groups, row_length, width = x.shape
    padding = -width % 16 if kv_dtype == "int8" and draw.backend == "triton" else 0  # as on a GPU
    others = -1 if kv_dtype == "int8" else math.nan  # four bytes of -1 are a NaN too
    memory = x.new_full((n_rows, 1 + arena, n_groups, row_length, width + padding), others)
    return memory[:, -1, :, :, :width].copy_(x)


def filled_cache(
    draw: Draw, held: list[range], heads: Heads, page_size: int | None, ring: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """k, v and any page table, for sequences that hold these positions. In a `ring`, all of one's pages are one row.

    Other slots hold NaN, pages are shuffled, and unused entries point far outside.
    """
    _, n_groups, head_size = heads
    row_length = page_size or max(own.stop for own in held) + 16
    n_pages = [math.ceil(own.stop / row_length) for own in held]
    counts = [1] * len(held) if ring else n_pages
    rows = (torch.randperm(sum(counts)) if page_size else torch.arange(len(held))).split(counts)
    table = torch.full((len(held), max(n_pages) + 1), 2**30)
    is_unused = torch.ones(sum(counts), 1, row_length, 1, dtype=torch.bool)
    for sequence, own in enumerate(held):
        table[sequence, : n_pages[sequence]] = rows[sequence]
        positions = torch.arange(own.start, own.stop)
        is_unused[table[sequence, positions // row_length], :, positions % row_length] = False
    kv = draw_cache(draw, 2, sum(counts), n_groups, row_length, head_size)
    kv.masked_fill_(is_unused.to(draw.device), math.nan)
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


def _on_a_cache(
    draw: Draw, new: list[int], lengths: list[int], heads: Heads, page_size: int | None, **rule: Any
) -> tuple[Tensor, Tensor, Batch]:
    """If `forgets` is "ring" or "pages", it holds only the window. With `first_query`, it adds up what keys receive."""
    forgets, arena = rule.get("forgets"), rule.get("arena", False)
    reach = rule["window"] - 1 if forgets else max(lengths)
    held = [range(max(0, length - n - reach), length) for n, length in zip(new, lengths, strict=True)]
    k, v, table = filled_cache(draw, held, heads, page_size, ring=forgets == "ring")
    k = stored_as(draw, k, rule.get("kv_dtype"), arena)
    v = k if rule.get("latent") else stored_as(draw, v, rule.get("kv_dtype"), arena)
    batch = batch_of(draw.device, new, lengths, kv_cache=KVCache([k], [v]), page_table=table)
    if forgets:
        batch = replace(batch, windowed=Windowed(rule["window"], k.size(2)))
    if "first_query" in rule:
        totals = torch.rand(*k.shape[:3], 1, device=draw.device) / 16  # about as large as what is added to them
        batch = replace(batch, received=Received(stored_as(draw, totals, None, arena), rule["first_query"]))
    return k, v, batch


def _arguments(
    draw: Draw, new: list[int], lengths: list[int] | None, heads: Heads, page_size: int | None, **rule: Any
) -> tuple:
    """With `lengths`, the keys are in a cache. If it is `latent`, they are the values too."""
    q, k, v = fused_qkv(draw, sum(new), heads)
    batch = batch_of(draw.device, new)
    if lengths:
        k, v, batch = _on_a_cache(draw, new, lengths, heads, page_size, **rule)
    # The sinks are large enough to take a fair share from a hundred keys. A load of 2 bytes would look misaligned.
    sinks = 3 + draw.normal(heads[0]).float() if rule.get("sinks") else None
    sinks = sinks.to(draw.dtype) if sinks is not None and rule["sinks"] == "half" else sinks
    mods: list[Mod | None] = [None, None]
    if rule.get("mods"):
        batch, *mods = _mods(draw, batch, heads[0], is_trained=rule["mods"] == "trained")
    return q, k, v, batch, heads[2] ** -0.5, rule.get("window"), rule.get("softcap"), sinks, *mods


def _mods(draw: Draw, batch: Batch, n_head: int, is_trained: bool) -> tuple[Batch, Mod, Mod]:
    """A bias from a table and from `TokenValues`, and a mask that empties whole tiles, and some whole rows."""
    cache, values = batch.kv_cache, TokenValues(0, n_head)
    places = (len(batch.input_pos),) if cache is None else (len(cache.k[0]), 1, cache.row_length)
    table = draw.normal(n_head, 16).float()

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        bucket = ((q_idx - kv_idx) // 3).clamp(max=15)
        return score + table[h, bucket] + values[b, h, kv_idx] * values[b, 0, q_idx].sigmoid()

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return ((q_idx - kv_idx < 20 + h) | (kv_idx < 2 + b)) & (q_idx % 29 != 7)

    token_values = draw.normal(*places, n_head).float().requires_grad_(is_trained)
    return replace(batch, token_values=token_values), score_mod, mask_mod


def _launch_with_triton(launch: Callable, q: Tensor, k: Tensor, v: Tensor, batch: Batch, *others: Any) -> Tensor:
    """One of Triton's two kernels, whatever the sequences' lengths."""
    from litmodel.kernels.attention import flash, prefill  # these need Triton, and the other back ends do not
    from litmodel.kernels.attention.received import add_received

    scale, window, softcap, sinks, *mods = others
    rule = flash.Rule(scale, window, expressions.trace(q, batch, softcap, *mods))
    if batch.kv_cache is None:
        return prefill.without_cache(q, k, v, sinks, batch.cu_seqlens, rule)
    y = q.new_empty(q.shape)
    where = flash.Where(batch.cu_seqlens, batch.input_pos, batch.input_pos_maxp1, batch.page_table)
    lse = flash.empty_lse(q) if batch.received else None
    launch(batch.decoding, y, q, k, v, sinks, where, rule, lse=lse)
    if batch.received and lse is not None:
        add_received(batch.received, q, k, lse, where, rule)
    return y


def _launch_decode(n_splits: int | None, decoding: bool, *arguments: Any, lse: Tensor | None) -> None:
    from litmodel.kernels.attention.decode import decode_into

    *tensors, where, rule = arguments
    where = where._replace(cu_seqlens=None) if decoding else where
    decode_into(*tensors, where, rule, 1 if decoding else FEW_QUERIES, n_splits, lse)  # type: ignore[call-arg]


def _launch_prefill(decoding: bool, *arguments: Any, lse: Tensor | None) -> None:
    from litmodel.kernels.attention.prefill import prefill_into

    prefill_into(*arguments, lse=lse)  # type: ignore[misc]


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
    arguments = q, k, _, batch, *_ = _arguments(draw, new or [1] * len(lengths), lengths, heads, page_size, **rule)

    @cache  # SDPA knows no pages, so it gets a dense copy, made in the warm-up and not charged to it
    def dense(x: Tensor) -> Tensor:
        return torch.stack([span.filled(x, x)[0] for span in batch.spans])

    plain = not (rule or new) and len(set(lengths)) == 1
    baselines = sdpa_baselines(lambda q, k, v: (q[:, :, None], dense(k), dense(v)), is_causal=False) if plain else {}
    n_seen = sum(min(length, rule.get("window", length)) for length in lengths)
    n_read = (1 if rule.get("latent") else 2) * n_seen * k.size(1) * k.size(3)
    work = Work(bytes=n_read * k.element_size() + 2 * q.nbytes)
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


_WIDE = 128, 128, 128
_LENGTHS = [1, 64, 259]
_CHUNKS: dict[str, Any] = {"new": [40, 1, 7], "cached": [220, 69, 0], "heads": (4, 2, 16)}
_INT8: dict[str, Any] = {"kv_dtype": "int8"}
_RING: dict[str, Any] = {"forgets": "ring", "window": 21}
_STALE_PAGES: dict[str, Any] = {"forgets": "pages", "window": 21, "page_size": 16, "arena": True}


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
            "2 splits, sinks": {"lengths": [1, 70], "n_splits": 2, "sinks": "half"},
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
            "bf16 cache": {"lengths": [1, 70], "heads": (6, 2, 24), "kv_dtype": "bf16"},
            "fp16 cache, arena": {"lengths": [1, 70], "page_size": 16, "kv_dtype": "fp16", "arena": True},
            "int8 cache, 2 splits": {"lengths": [1, 70], "heads": (6, 2, 20), "n_splits": 2, **_INT8},
            "int8 cache, latent": {"lengths": [37], "heads": (2, 1, 576), "page_size": 16, "latent": True, **_INT8},
            "ring, 2 splits": {"lengths": [5, 80, 131], "page_size": 37, "n_splits": 2, **_RING},
            "ring, few queries, mods": {"lengths": [80, 131], "new": [8, 3], "page_size": 37, "mods": True, **_RING},
            "stale pages, int8 cache": {"lengths": [5, 80], **_STALE_PAGES, **_INT8},
            "received, 3 splits": {"lengths": [1, 70], "n_splits": 3, "first_query": 0},
            "received, pages, cap, sinks": {
                "lengths": [40, 41, 70],
                "page_size": 16,
                "softcap": 1.5,
                "sinks": True,
                "first_query": 40,
            },
            "received, few queries, int8 cache": {
                "lengths": [38, 1, 43, 70],
                "new": [2, 0, 8, 3],
                "page_size": 16,
                "arena": True,
                "first_query": 40,
                **_INT8,
            },
            "received, int8 cache": {"lengths": [1, 70], "first_query": 0, **_INT8},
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
            "8B, 32k, int8 cache": {"lengths": [32768], "heads": heads(LLAMA_8B), "page_size": 16, **_INT8},
            "8B, 64 x 2k, received": {
                "lengths": [2048] * 64,
                "heads": heads(LLAMA_8B),
                "page_size": 16,
                "first_query": 0,
            },
            "gpt-oss, 32k, ring": {"lengths": [32768], "page_size": 144, "forgets": "ring", **GPT_OSS},
        },
        largest={
            "dense, 4 x 64k": {"lengths": [2**16] * 4, "heads": _WIDE},
            "pages, int8 cache": {"lengths": [2**16] * 4, "heads": _WIDE, "page_size": 16, "first_query": 0, **_INT8},
            "64 splits, few queries": {"lengths": [64] * 512, "new": [8] * 512, "heads": _WIDE, "n_splits": 64},
        },
        cpu={
            "135M, 2k tokens": {"lengths": [2048], "heads": heads(SMOL_135M)},
            "135M, 2k, received": {"lengths": [2048], "heads": heads(SMOL_135M), "first_query": 0},
            "1.7B, 2k, bf16 cache": {"lengths": [2048], "heads": heads(SMOL_17B), "kv_dtype": "bf16"},
            "1.7B, 2k, int8 cache": {"lengths": [2048], "heads": heads(SMOL_17B), **_INT8},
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
            "mods": {"new": [3, 200], "mods": "trained"},
            "mods, cap, sinks, window": {"new": [70], "mods": True, "softcap": 1.5, "sinks": True, "window": 50},
            "mods, on pages": {**_CHUNKS, "page_size": 12, "mods": True},
            "a head of 192": {"new": [19], "heads": (1, 1, 192)},
            "latent of 576, pages": {"new": [9], "cached": [20], "heads": (1, 1, 576), "page_size": 16, "latent": True},
            "bf16 cache": {"new": [19], "cached": [50], "heads": (2, 1, 24), "kv_dtype": "bf16"},
            "fp16 cache, arena": {"new": [19], "cached": [50], "page_size": 16, "kv_dtype": "fp16", "arena": True},
            "int8 cache": {"new": [19, 9], "cached": [50, 0], "heads": (4, 2, 20), **_INT8},
            "int8 cache, latent": {"new": [9], "cached": [20], "heads": (1, 1, 576), "latent": True, **_INT8},
            "ring": {**_CHUNKS, "page_size": 64, **_RING},
            "ring, mods": {"new": [16], "cached": [131], "page_size": 37, "mods": True, **_RING},
            "stale pages, int8 cache": {**_CHUNKS, "routed": True, **_STALE_PAGES, **_INT8},
            "received": {"new": [70, 19], "cached": [0, 50], "heads": (4, 2, 16), "first_query": 0, "routed": True},
            "received, pages, cap, sinks": {
                "new": [3, 20, 100, 12, 12],
                "cached": [70, 30, 0, 70, 71],
                "page_size": 16,
                "softcap": 1.5,
                "sinks": True,
                "first_query": 70,
                "routed": True,
            },
            "received, int8 cache": {
                **_CHUNKS,
                "page_size": 16,
                "arena": True,
                "first_query": 4,
                "routed": True,
                **_INT8,
            },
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
            "8B, 8k, int8 cache": {"new": [8192], "cached": [0], "heads": heads(LLAMA_8B), **_INT8},
            "8B, 2k, received": {
                "new": [2048],
                "cached": [0],
                "heads": heads(LLAMA_8B),
                "first_query": 0,
                "routed": True,
            },
        },
        largest={
            "256k tokens": {"new": [2**18], "heads": _WIDE},
            "256k cached": {"new": [2**18], "cached": [0], "heads": _WIDE, "first_query": 0, "routed": True},
            "256k on pages": {"new": [2**18], "cached": [0], "heads": _WIDE, "page_size": 16},
        },
        cpu={
            "135M, 2k tokens": {"new": [2048], "heads": heads(SMOL_135M)},
            "1.7B, 512 tokens": {"new": [512], "heads": heads(SMOL_17B)},
            "135M, 2k, int8 cache": {"new": [2048], "cached": [0], "heads": heads(SMOL_135M), **_INT8},
            "135M, 2k, received": {"new": [2048], "cached": [0], "heads": heads(SMOL_135M), "first_query": 0},
        },
    )
