"""Sampling with no sort: one launch, one program a row, each row with its own settings.

    weight[i]   = exp((logit[i] - max(logit)) / temperature)
    threshold_k = the highest logit with  count(logit >= threshold_k) >= top_k
    threshold_p = the highest logit with  sum(weight[logit >= threshold_p]) >= top_p * sum(weight[logit >= threshold_k])
    kept        = logit >= max(threshold_k, threshold_p)  and  weight >= min_p
    token       = the one a fraction u = hash(seed, position) of the way along the kept weights, in token order

Bisection finds a threshold, but reads its input a dozen times or more, so it runs on as few tokens as it can:

    row --pass 1--> the best logit of each lane --bisect--> a threshold that is safely too low
    row --pass 2--> a shortlist of the tokens above it --bisect--> the exact thresholds --> the draw

A greedy row ends after pass 1. Top-p without top-k takes one more pass, for the total weight. A row with neither
needs no shortlist, and is drawn from where it lies.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.launch import launch

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # as a threshold, it keeps everything but -inf
BLOCK = tl.constexpr(4096)  # token i belongs to lane i % BLOCK
NUM_WARPS = 16  # 8 logits a thread: one 16-byte load in half precision


@triton.jit
def _load(logits: tl.tensor, start: tl.tensor, n: tl.tensor) -> tl.tensor:
    ids = start + tl.arange(0, BLOCK)
    return tl.load(logits + ids, mask=ids < n, other=-INF).to(tl.float32)


@triton.jit
def _weigh(
    x: tl.tensor, max_logit: tl.tensor, temperature: tl.tensor, threshold: tl.tensor, min_p: tl.tensor
) -> tl.tensor:
    weight = tl.exp((x - max_logit) / temperature)
    return tl.where((x >= threshold) & (weight >= min_p), weight, 0.0)


@triton.jit
def _total_weight(
    logits: tl.tensor,
    n: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    threshold: tl.tensor,
    min_p: tl.tensor,
) -> tl.tensor:
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        total += _weigh(_load(logits, start, n), max_logit, temperature, threshold, min_p)
    return tl.sum(total)


@triton.jit
def _find_threshold(
    logits: tl.tensor,
    n: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    goal: tl.tensor,
    BY_WEIGHT: tl.constexpr,
) -> tl.tensor:
    """The highest logit at which the count, or the weight, from there up reaches `goal`; LOWEST if none does."""
    low = tl.full([], LOWEST, tl.float32)
    high = max_logit
    pivot = low
    while low < high:
        amount = tl.zeros([BLOCK], tl.float32)
        above = tl.full([BLOCK], INF, tl.float32)
        below = tl.full([BLOCK], -INF, tl.float32)
        for start in range(0, n, BLOCK):
            x = _load(logits, start, n)
            if BY_WEIGHT:
                amount += _weigh(x, max_logit, temperature, pivot, 0.0)
            else:
                amount += tl.where(x >= pivot, 1.0, 0.0)
            above = tl.minimum(above, tl.where(x >= pivot, x, INF))
            below = tl.maximum(below, tl.where(x >= pivot, -INF, x))
        # Each end moves past the pivot to the nearest real logit, so the two meet exactly, and in few steps.
        if tl.sum(amount) >= goal:
            low = tl.min(above)
        else:
            high = tl.max(below)
        pivot = low / 2 + high / 2
        pivot = tl.where((low < pivot) & (pivot < high), pivot, high)  # neighbouring floats have no midpoint
    return low


@triton.jit
def _make_shortlist(
    logits: tl.tensor, n: tl.tensor, threshold: tl.tensor, short_logits: tl.tensor, short_ids: tl.tensor
) -> tl.tensor:
    """Pack the tokens from `threshold` up, in token order, and return how many there are."""
    count = tl.zeros([], tl.int32)
    for start in range(0, n, BLOCK):
        x = _load(logits, start, n)
        keep = x >= threshold
        slots = count + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(short_logits + slots, x, mask=keep)
        tl.store(short_ids + slots, start + tl.arange(0, BLOCK), mask=keep)
        count += tl.sum(keep.to(tl.int32))
    return count


@triton.jit
def _draw(
    logits: tl.tensor,
    n: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    threshold: tl.tensor,
    min_p: tl.tensor,
    u: tl.tensor,
) -> tl.tensor:
    """The index of the last kept token that starts at or before the target, so never that of a dropped one."""
    target = u * _total_weight(logits, n, max_logit, temperature, threshold, min_p)
    # Find its block first: a sum costs much less than a cumulative sum.
    block_start = tl.zeros([], tl.int32)
    within_block = target
    passed = tl.zeros([], tl.float32)
    for start in range(0, n, BLOCK):
        block_weight = tl.sum(_weigh(_load(logits, start, n), max_logit, temperature, threshold, min_p))
        started = (block_weight > 0) & (passed <= target)
        block_start = tl.where(started, start, block_start)
        within_block = tl.where(started, target - passed, within_block)
        passed += block_weight

    weight = _weigh(_load(logits, block_start, n), max_logit, temperature, threshold, min_p)
    lane_started = (weight > 0) & (tl.cumsum(weight, 0) - weight <= within_block)
    return block_start + tl.max(tl.where(lane_started, tl.arange(0, BLOCK), 0))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _uniform(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The same bits as `sampling.uniform`."""
    bits = _mix(_mix(seed.to(tl.uint64)) + (position.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15)
    return (bits >> 40).to(tl.float32) / 2**24


@triton.jit
def _sample_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    short_logits: tl.tensor,
    short_ids: tl.tensor,
    V: tl.tensor,
    logits_stride: tl.tensor,
    short_stride: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    short_logits += row * short_stride
    short_ids += row * short_stride
    temperature = tl.load(temperatures + row)
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    min_p = tl.load(min_ps + row)
    u = _uniform(tl.load(seeds + row), tl.load(positions + row))
    uses_top_k = (top_k > 0) & (top_k < V)

    lanes = tl.arange(0, BLOCK)
    lane_best = tl.full([BLOCK], -INF, tl.float32)
    lane_start = tl.zeros([BLOCK], tl.int32)
    for start in range(0, V, BLOCK):
        x = _load(logits, start, V)
        x = tl.where(x == x, x, INF)  # a maximum would skip NaN; as +inf it fails the row below
        lane_start = tl.where(x > lane_best, start, lane_start)
        lane_best = tl.maximum(lane_best, x)
    max_logit = tl.max(lane_best)

    if tl.abs(max_logit) == INF:
        tl.store(tokens + row, -1)
    elif temperature == 0:
        tl.store(tokens + row, tl.min(tl.where(lane_best == max_logit, lane_start + lanes, V)))
    elif uses_top_k | (top_p < 1):
        # The lanes' best are some of the row's tokens: a threshold that leaves enough of them leaves enough of the row.
        tl.store(short_logits + lanes, lane_best)
        tl.debug_barrier()  # threads read what other threads wrote
        goal = tl.zeros([], tl.float32)
        if uses_top_k:
            threshold = _find_threshold(short_logits, BLOCK, max_logit, temperature, top_k, BY_WEIGHT=False)
        else:
            total = _total_weight(logits, V, max_logit, temperature, LOWEST, 0.0)
            goal = top_p * total
            threshold = _find_threshold(short_logits, BLOCK, max_logit, temperature, goal, BY_WEIGHT=True)
            # In a flat row the lanes fall short of the goal. Even so, tokens that each weigh under 1 / V of what
            # top-p drops are all dropped; the 2 is room for rounding.
            threshold = tl.maximum(threshold, max_logit + temperature * tl.log((1 - top_p) * total / V / 2))

        tl.debug_barrier()
        n = _make_shortlist(logits, V, threshold, short_logits, short_ids)
        tl.debug_barrier()

        if uses_top_k:
            threshold = _find_threshold(short_logits, n, max_logit, temperature, top_k, BY_WEIGHT=False)
            goal = top_p * _total_weight(short_logits, n, max_logit, temperature, threshold, 0.0)
        if top_p < 1:
            threshold = tl.maximum(
                threshold, _find_threshold(short_logits, n, max_logit, temperature, goal, BY_WEIGHT=True)
            )
        tl.store(tokens + row, tl.load(short_ids + _draw(short_logits, n, max_logit, temperature, threshold, min_p, u)))
    else:
        tl.store(tokens + row, _draw(logits, V, max_logit, temperature, LOWEST, min_p, u))


def sample(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, seed: Tensor, positions: Tensor
) -> Tensor:
    """Tokens (B,) from logits (B, V) and (B,) settings, as in `SamplingMetadata`; -1 for a row with no answer."""
    B, V = logits.shape
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    per_row = [x.contiguous() for x in (temperature, top_k, top_p, min_p, seed, positions)]
    tokens = logits.new_empty(B, dtype=torch.int64)
    # With every logit tied, the shortlist is the whole row. Before that, its first block holds the lanes' best.
    capacity = triton.cdiv(V, BLOCK.value) * BLOCK.value
    shortlist = logits.new_empty(B, capacity, dtype=torch.float32), logits.new_empty(B, capacity, dtype=torch.int32)
    launch(
        _sample_kernel, (B,), logits, *per_row, tokens, *shortlist, V, logits.stride(0), capacity, num_warps=NUM_WARPS
    )
    return tokens
