"""Sampling with no sort, each row with its own settings.

    weight[i]   = exp((logit[i] - max(logit)) / temperature)
    threshold_k = the highest logit with  count(logit >= threshold_k) >= top_k
    threshold_p = the highest logit with  sum(weight[logit >= threshold_p]) >= top_p * sum(weight[logit >= threshold_k])
    kept        = logit >= max(threshold_k, threshold_p)  and  weight >= min_p
    token       = the one a fraction u = hash(seed, position) of the way along the kept weights, in token order
    logprob     = logit[token] - log(sum(exp(logit))),  of the logits as they were before any penalty

One multiprocessor would take long to read a row. So in a first launch many programs share it, and sum up each group
of 32 neighbouring tokens in two numbers: its best logit, and its weight as a multiple of that logit's. A second launch
has one program a row, which reads those summaries, and then only the groups that matter:

    greedy      the group with the best logit
    no filter   the group that the draw falls in
    filters     the groups' best logits --bisect--> a threshold that is safely too low
                the groups that reach it --> a shortlist of tokens --bisect--> the exact thresholds --> the draw
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.sampler import by_row, shrink
from litmodel.ops.launch import cdiv
from litmodel.sampling import SamplingMetadata, choose, sample

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # as a threshold, it keeps everything but -inf
GROUP = tl.constexpr(32)  # tokens
GROUPS = tl.constexpr(64)  # that one program of the first launch sums up
BLOCK = tl.constexpr(4096)  # logits that the second launch takes at a time


@triton.jit
def _summarise(x: tl.tensor, temperature: tl.tensor, best: tl.tensor, multiples: tl.tensor) -> None:
    """Store the two numbers of each group. x is (GROUPS, GROUP)."""
    highest = tl.max(tl.where(x == x, x, INF), 1)  # a maximum would skip NaN; as +inf it fails the row
    weight = tl.exp((x - tl.maximum(highest, LOWEST)[:, None]) / temperature)  # a group may be all -inf
    tl.store(best, highest)
    tl.store(multiples, tl.sum(weight, 1))


@triton.jit
def summarise_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    processed: tl.tensor,
    processed_stride: tl.tensor,
    seen: tl.tensor,
    seen_stride: tl.tensor,
    penalties: tl.tensor,
    temperatures: tl.tensor,
    adjusted: tl.tensor,  # (B, n_groups * GROUP): the logits to choose from
    summaries: tl.tensor,  # (B, 4, n_groups): two rows for those, and two for the model's own logits
    V: tl.tensor,
    n_groups: tl.tensor,
    LOGPROBS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    summary = summaries + row * 4 * n_groups + group

    x = tl.load(logits + row * logits_stride + ids, mask=ids < V, other=-INF).to(tl.float32)
    if LOGPROBS:
        _summarise(x, 1.0, summary + 2 * n_groups, summary + 3 * n_groups)
    if processed is not None:
        x = tl.load(processed + row * processed_stride + ids, mask=ids < V, other=-INF).to(tl.float32)
    if seen is not None:
        penalty = tl.load(penalties + row)
        is_seen = tl.load(seen + row * seen_stride + ids, mask=ids < V, other=0) != 0
        x = tl.where(is_seen, tl.where(x < 0, x * penalty, tl.div_rn(x, penalty)), x)
    tl.store(adjusted + row * n_groups * GROUP + ids, x)
    _summarise(x, tl.load(temperatures + row), summary, summary + n_groups)


@triton.jit
def _load(logits: tl.tensor, start: tl.tensor, n: tl.tensor) -> tl.tensor:
    ids = start + tl.arange(0, BLOCK)
    return tl.load(logits + ids, mask=ids < n, other=-INF)


@triton.jit
def _argmax(logits: tl.tensor, n: tl.tensor) -> tl.tuple:
    """The highest logit, and the first index that has it."""
    lane_best = tl.full([BLOCK], -INF, tl.float32)
    lane_start = tl.zeros([BLOCK], tl.int32)
    for start in range(0, n, BLOCK):
        x = _load(logits, start, n)
        lane_start = tl.where(x > lane_best, start, lane_start)
        lane_best = tl.maximum(lane_best, x)
    best = tl.max(lane_best)
    return best, tl.min(tl.where(lane_best == best, lane_start + tl.arange(0, BLOCK), n))


@triton.jit
def _weigh(x: tl.tensor, scale: tl.tuple, threshold: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    max_logit, temperature = scale
    weight = tl.exp((x - max_logit) / temperature)
    return tl.where((x >= threshold) & (weight >= min_p), weight, 0.0)


@triton.jit
def _load_weights(
    logits: tl.tensor,
    multiples: tl.tensor,
    start: tl.tensor,
    n: tl.tensor,
    scale: tl.tuple,
    threshold: tl.tensor,
    min_p: tl.tensor,
) -> tl.tensor:
    """A block of the weights of tokens or, with `multiples`, of whole groups."""
    weight = _weigh(_load(logits, start, n), scale, threshold, min_p)
    if multiples is not None:
        ids = start + tl.arange(0, BLOCK)
        weight *= tl.load(multiples + ids, mask=ids < n, other=0.0)
    return weight


@triton.jit
def _total_weight(
    logits: tl.tensor, multiples: tl.tensor, n: tl.tensor, scale: tl.tuple, threshold: tl.tensor, min_p: tl.tensor
) -> tl.tensor:
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        total += _load_weights(logits, multiples, start, n, scale, threshold, min_p)
    return tl.sum(total)


@triton.jit
def _find_threshold(
    logits: tl.tensor, n: tl.tensor, scale: tl.tuple, goal: tl.tensor, BY_WEIGHT: tl.constexpr
) -> tl.tensor:
    """The highest logit at which the count, or the weight, from there up reaches `goal`; LOWEST if none does."""
    low = tl.full([], LOWEST, tl.float32)
    high, _ = scale
    pivot = low
    while low < high:
        amount = tl.zeros([BLOCK], tl.float32)
        above = tl.full([BLOCK], INF, tl.float32)
        below = tl.full([BLOCK], -INF, tl.float32)
        for start in range(0, n, BLOCK):
            x = _load(logits, start, n)
            if BY_WEIGHT:
                amount += _weigh(x, scale, pivot, 0.0)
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
def _pack(
    logits: tl.tensor,
    groups: tl.tensor,
    n: tl.tensor,
    threshold: tl.tensor,
    short_logits: tl.tensor,
    short_ids: tl.tensor,
) -> tl.tensor:
    """List those of n logits that reach `threshold`, in order, and count them. `groups`, if any, says where to look."""
    count = tl.zeros([], tl.int32)
    for start in range(0, n, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        mask = ids < n
        if groups is not None:
            ids = tl.load(groups + ids // GROUP, mask=mask, other=0) * GROUP + ids % GROUP
        x = tl.load(logits + ids, mask=mask, other=-INF)
        keep = x >= threshold
        slots = count + tl.cumsum(keep.to(tl.int32), 0) - 1
        if short_logits is not None:
            tl.store(short_logits + slots, x, mask=keep)
        tl.store(short_ids + slots, ids, mask=keep)
        count += tl.sum(keep.to(tl.int32))
    tl.debug_barrier()  # threads will read what other threads wrote
    return count


@triton.jit
def _pick(weight: tl.tensor, target: tl.tensor) -> tl.tuple:
    """The last weight that starts at or before the target, so never a zero; and how far into it the target lies."""
    lanes = tl.arange(0, weight.shape[0])
    starts = tl.cumsum(weight, 0) - weight
    lane = tl.max(tl.where((weight > 0) & (starts <= target), lanes, 0))
    return lane, target - tl.sum(tl.where(lanes == lane, starts, 0.0))


@triton.jit
def _draw(
    logits: tl.tensor,
    multiples: tl.tensor,
    n: tl.tensor,
    scale: tl.tuple,
    threshold: tl.tensor,
    min_p: tl.tensor,
    u: tl.tensor,
) -> tl.tuple:
    """`_pick`, a fraction u of the way along n weights."""
    target = u * _total_weight(logits, multiples, n, scale, threshold, min_p)
    # Find its block first: a sum costs much less than a cumulative sum.
    block_start = tl.zeros([], tl.int32)
    within_block = target
    passed = tl.zeros([], tl.float32)
    for start in range(0, n, BLOCK):
        block_weight = tl.sum(_load_weights(logits, multiples, start, n, scale, threshold, min_p))
        started = (block_weight > 0) & (passed <= target)
        block_start = tl.where(started, start, block_start)
        within_block = tl.where(started, target - passed, within_block)
        passed += block_weight

    lane, within = _pick(_load_weights(logits, multiples, block_start, n, scale, threshold, min_p), within_block)
    return block_start + lane, within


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


@triton.jit(do_not_specialize_on_alignment=["positions"])  # the engine's may start anywhere in a tensor
def choose_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    adjusted: tl.tensor,
    summaries: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    short_groups: tl.tensor,  # these three are scratch space
    short_logits: tl.tensor,
    short_ids: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    V: tl.tensor,
    n_groups: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    adjusted += row * n_groups * GROUP
    short_groups += row * n_groups
    short_logits += row * n_groups * GROUP
    short_ids += row * n_groups * GROUP
    best = summaries + row * 4 * n_groups
    multiples = best + n_groups
    temperature = tl.load(temperatures + row)
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    min_p = tl.load(min_ps + row)
    u = _uniform(tl.load(seeds + row), tl.load(positions + row))
    uses_top_k = (top_k > 0) & (top_k < V)

    max_logit, group = _argmax(best, n_groups)
    scale = max_logit, temperature
    member = tl.arange(0, GROUP)
    if tl.abs(max_logit) == INF:
        token = tl.full([], -1, tl.int32)
    elif temperature == 0:
        is_best = tl.load(adjusted + group * GROUP + member) == max_logit
        token = group * GROUP + tl.min(tl.where(is_best, member, GROUP))
    elif uses_top_k | (top_p < 1) | (min_p > 0):
        # The groups' best are some of the row's tokens: a threshold that leaves enough of them leaves enough of all.
        goal = tl.zeros([], tl.float32)
        if uses_top_k:
            threshold = _find_threshold(best, n_groups, scale, top_k, BY_WEIGHT=False)
        else:
            total = _total_weight(best, multiples, n_groups, scale, LOWEST, 0.0)
            goal = top_p * total
            # In a flat row they fall short of the goal. Even so, tokens that each weigh under 1 / V of what top-p
            # drops are all dropped, as are those under min-p. The 2 is room for rounding.
            least_weight = tl.maximum((1 - top_p) * total / V, min_p) / 2
            threshold = tl.maximum(max_logit + temperature * tl.log(least_weight), LOWEST)
            if top_p < 1:
                threshold = tl.maximum(threshold, _find_threshold(best, n_groups, scale, goal, BY_WEIGHT=True))

        n = _pack(best, None, n_groups, threshold, None, short_groups)
        n = _pack(adjusted, short_groups, n * GROUP, threshold, short_logits, short_ids)

        if uses_top_k:
            threshold = _find_threshold(short_logits, n, scale, top_k, BY_WEIGHT=False)
            goal = top_p * _total_weight(short_logits, None, n, scale, threshold, 0.0)
        if top_p < 1:
            threshold = tl.maximum(threshold, _find_threshold(short_logits, n, scale, goal, BY_WEIGHT=True))
        token = tl.load(short_ids + _draw(short_logits, None, n, scale, threshold, min_p, u)[0])
    else:
        group, within = _draw(best, multiples, n_groups, scale, LOWEST, 0.0, u)
        weight = _weigh(tl.load(adjusted + group * GROUP + member), scale, LOWEST, 0.0)
        token = group * GROUP + _pick(weight, within)[0]
    tl.store(tokens + row, token)

    if logprobs is not None:
        own_best, own_multiples = best + 2 * n_groups, best + 3 * n_groups
        own_max = _argmax(own_best, n_groups)[0]
        own_total = _total_weight(own_best, own_multiples, n_groups, (own_max, 1.0), LOWEST, 0.0)
        logit = tl.load(logits + row * logits_stride + tl.maximum(token, 0)).to(tl.float32)
        tl.store(logprobs + row, logit - own_max - tl.log(own_total))


@choose.kernel("triton", shrink=shrink)
def choose_with_triton(logits: Tensor, settings: SamplingMetadata, positions: Tensor) -> Tensor:
    return _run(logits.detach(), None, None, None, by_row(settings, positions), logprobs=None)


@sample.kernel("triton", shrink=shrink, training=False)
def sample_with_triton(
    logits: Tensor, settings: SamplingMetadata, positions: Tensor, seen: Tensor | None, processed: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    if any(x is not None and x.shape != logits.shape for x in (seen, processed)):
        return None
    logprobs, penalty = logits.new_empty(len(logits), dtype=torch.float32), settings.repetition_penalty.contiguous()
    return _run(logits, processed, seen, penalty, by_row(settings, positions), logprobs), logprobs


def _run(
    logits: Tensor,
    processed: Tensor | None,
    seen: Tensor | None,
    penalty: Tensor | None,
    settings: tuple[Tensor, ...],
    logprobs: Tensor | None,
) -> Tensor:
    B, V = logits.shape
    programs = cdiv(V, GROUPS.value * GROUP.value)
    n_groups = programs * GROUPS.value
    temperature, *others = (x.contiguous() for x in settings)
    own = _with_stride(logits)

    adjusted = logits.new_empty(B, n_groups * GROUP.value, dtype=torch.float32)
    summaries = adjusted.new_empty(B, 4, n_groups)
    inputs = *own, *_with_stride(processed), *_with_stride(seen), penalty, temperature
    summarise_kernel[(B, programs)](*inputs, adjusted, summaries, V, n_groups, logprobs is not None)

    # With every logit tied, the shortlist is the whole row.
    short_groups = logits.new_empty(B, n_groups, dtype=torch.int32)
    scratch = short_groups, adjusted.new_empty(adjusted.shape), short_groups.new_empty(adjusted.shape)
    tokens = logits.new_empty(B, dtype=torch.int64)
    rows = *own, adjusted, summaries, temperature, *others
    choose_kernel[(B,)](*rows, *scratch, tokens, logprobs, V, n_groups, num_warps=16)
    return tokens


def _with_stride(rows: Tensor | None) -> tuple[Tensor | None, int]:
    """The rows, each with its entries side by side, and the step from one row to the next."""
    if rows is None:
        return None, 0
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return rows, rows.stride(0)
