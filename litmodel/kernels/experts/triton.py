"""A mixture of experts, as two grouped matmuls: each row of the input meets the weights of its own expert.

    y[t] = Σ_s weights[t, s] down_e(act(gate_up_e(x[t])))        e = chosen[t, s]

A token and one of its experts are a pair, whose number is t * per_token + s. The launches are:

    sort       list the pairs expert by expert. Very few need no list: each pair is then a tile
    gate_up    a tile is some of one expert's pairs, which share one reading of its weights
    act        is the end of that launch, unless the weights are quantised
    down       as gate_up
    combine    add each token's pairs up in a fixed order: atomics would differ from run to run

The host never learns what was chosen. The grid has as many tiles as any choice could need, and spare ones end at once.
The backward pass is for frozen experts. It works the activations out again, so only the inputs are kept for it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from litmodel.kernels.activation.triton import switch
from litmodel.kernels.experts import Activation, StackedLinear, operands, shrink, takes
from litmodel.kernels.quantized_matmul.triton import load_weights, quantized_matvec_kernel
from litmodel.layers.experts import run_experts
from litmodel.model import Batch
from litmodel.ops.backends import is_autocast
from litmodel.ops.launch import cdiv, hardware, needs_small_tiles, next_power_of_2

_NONE = Activation("none", gated=False)
_BLOCK = tl.constexpr(1024)  # for the kernels that have no matmul


class _Groups(NamedTuple):
    """Which pairs each expert has."""

    chosen: Tensor  # (n_tokens, per_token)
    # `order`, the pairs' numbers sorted by expert; `starts`, where each expert's begin in it; and `counts`.
    # With tiles of one pair, all three are None.
    lists: tuple[Tensor | None, ...]
    n_expert: int
    tile_height: int


class _Spec(NamedTuple):
    """The constants of a matmul's compilation."""

    in_features: int
    out_features: int
    pairs_per_row: int  # of the input. A token's row serves all of its pairs
    block_m: int  # pairs
    block_n: int  # rows of W
    block_k: int  # columns of W
    block_e: int  # experts


@triton.jit(do_not_specialize=["n_tokens"])
def sort_pairs_kernel(chosen: tl.tensor, lists: tl.tuple, n_tokens: tl.tensor, PER_TOKEN: tl.constexpr) -> None:
    """A counting sort, with a program for each expert."""
    order, starts, counts = lists
    expert, n_pairs = tl.program_id(0), n_tokens * PER_TOKEN
    earlier = tl.zeros((_BLOCK,), tl.int32)
    for first in range(0, n_pairs, _BLOCK):
        pair = first + tl.arange(0, _BLOCK)
        earlier += (tl.load(chosen + pair, mask=pair < n_pairs, other=expert) < expert).to(tl.int32)
    start, count = tl.sum(earlier, 0), 0
    for first in range(0, n_pairs, _BLOCK):
        pair = first + tl.arange(0, _BLOCK)
        is_own = tl.load(chosen + pair, mask=pair < n_pairs, other=-1) == expert
        rank = tl.cumsum(is_own.to(tl.int32), 0)
        tl.store(order + start + count + rank - 1, pair, mask=is_own)
        count += tl.max(rank, 0)
    tl.store(starts + expert, start)
    tl.store(counts + expert, count)


@triton.jit
def _tile_and_block() -> tuple:
    """Programs that run at the same time take a few tiles by a few blocks, and so share their operands in the cache."""
    n_blocks, n_tiles = tl.num_programs(0), tl.num_programs(1)
    return tl.swizzle2d(tl.program_id(1), tl.program_id(0), n_tiles, n_blocks, 8)


@triton.jit
def _find_pairs(chosen: tl.tensor, lists: tl.tuple, n_expert: tl.tensor, tile: tl.tensor, spec: tl.constexpr) -> tuple:
    """A tile's expert, its pairs, and how many of those are real. A spare tile has none."""
    order, starts, counts = lists
    m = tl.arange(0, spec.block_m)
    if order is None:
        expert = tl.load(chosen + tile)
        height = ((expert >= 0) & (expert < n_expert)).to(tl.int32)
        pairs = tile + 0 * m
    else:
        e = tl.arange(0, spec.block_e)
        n_tiles = tl.cdiv(tl.load(counts + e, mask=e < n_expert, other=0), spec.block_m)
        is_earlier = tl.cumsum(n_tiles, 0) <= tile
        expert = tl.minimum(tl.sum(is_earlier.to(tl.int32), 0), n_expert - 1)
        n_done = (tile - tl.sum(tl.where(e < expert, n_tiles, 0), 0)) * spec.block_m  # by this expert's earlier tiles
        height = tl.load(counts + expert) - n_done
        pairs = tl.load(order + tl.load(starts + expert) + n_done + m, mask=m < height, other=0)
    return expert.to(tl.int64), pairs.to(tl.int64), height


@triton.jit
def _load_weights(
    matrix: tl.tuple, expert: tl.tensor, n: tl.tensor, first_k: tl.tensor, spec: tl.constexpr, layout: tl.constexpr
) -> tl.tensor:
    """Rows n of an expert's W, from column `first_k` on: (block_n, block_k). The stack is one tall matrix."""
    weight, scales = matrix
    rows, is_row = expert * spec.out_features + n, n < spec.out_features
    if scales is None:
        k = (first_k + tl.arange(0, spec.block_k))[None, :]
        mask = is_row[:, None] & (k < spec.in_features)
        w = tl.load(weight + rows[:, None] * spec.in_features + k, mask=mask, other=0)
    else:
        block_k: tl.constexpr = spec.block_k
        w = load_weights(weight, scales, rows, is_row, first_k, layout, block_k)
    return w


@triton.jit
def _add_bias(sums: tl.tensor, bias: tl.tensor, expert: tl.tensor, n: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if bias is not None:
        own = tl.load(bias + expert * spec.out_features + n, mask=n < spec.out_features, other=0)
        sums += own.to(tl.float32)[:, None]
    return sums


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor, act: tl.constexpr) -> tuple:
    """The hidden values, and their derivatives by gate and by up. With no gating, `up` is 1."""
    if act.name == "clamped":
        gate_is_free, up_is_free = gate <= act.limit, tl.abs(up) <= act.limit
        gate = tl.where(gate > act.limit, act.limit, gate)
        up = tl.where(up > act.limit, act.limit, tl.where(up < -act.limit, -act.limit, up)) + 1
        p, slope = switch(act.alpha * gate, "silu")
        by_gate = tl.where(gate_is_free, (p + act.alpha * gate * slope) * up, 0)
        by_up = tl.where(up_is_free, gate * p, 0)
    else:
        name: tl.constexpr = act.name  # Triton 3.6 cannot pass a field straight on
        p, slope = switch(gate, name)
        by_gate, by_up = (p + gate * slope) * up, gate * p
    return gate * p * up, by_gate, by_up


@triton.jit(do_not_specialize=["n_expert"])
def grouped_matmul_kernel(
    x: tl.tensor,
    matrix: tl.tuple,  # the weights or their codes, and any scales
    bias: tl.tensor,
    y: tl.tensor,
    chosen: tl.tensor,
    lists: tl.tuple,
    n_expert: tl.tensor,
    spec: tl.constexpr,
    layout: tl.constexpr,
    act: tl.constexpr,
) -> None:
    """Computes yᵀ = act(W xᵀ + b), as a tensor core's left operand is the taller one, and a tile may have few pairs."""
    tile, block = _tile_and_block()
    expert, pairs, height = _find_pairs(chosen, lists, n_expert, tile, spec)
    if height <= 0:
        return
    block_m: tl.constexpr = spec.block_m
    block_n: tl.constexpr = spec.block_n
    size: tl.constexpr = spec.out_features // 2 if act.gated else spec.out_features
    is_real = (tl.arange(0, block_m) < height)[None, :]
    n = block * block_n + tl.arange(0, block_n)
    rows = x + (pairs // spec.pairs_per_row)[None, :] * spec.in_features

    sums = tl.zeros((block_n, block_m), tl.float32)
    up = tl.zeros((block_n, block_m), tl.float32) if act.gated else 1.0
    for first_k in range(0, spec.in_features, spec.block_k):
        k = (first_k + tl.arange(0, spec.block_k))[:, None]
        inputs = tl.load(rows + k, mask=is_real & (k < spec.in_features), other=0)
        w = _load_weights(matrix, expert, n, first_k, spec, layout)
        sums = tl.dot(w.to(inputs.dtype), inputs, sums, input_precision="ieee")
        if act.gated:
            w = _load_weights(matrix, expert, size + n, first_k, spec, layout)
            up = tl.dot(w.to(inputs.dtype), inputs, up, input_precision="ieee")

    sums = _add_bias(sums, bias, expert, n, spec)
    if act.gated:
        up = _add_bias(up, bias, expert, size + n, spec)
    if act.name != "none":
        sums, _, _ = _activate(sums, up, act)
    tl.store(y + pairs[None, :] * size + n[:, None], sums, mask=is_real & (n[:, None] < size))


@triton.jit(do_not_specialize=["n_expert"])
def grouped_matvec_kernel(
    x: tl.tensor,
    matrix: tl.tuple,
    bias: tl.tensor,
    y: tl.tensor,
    chosen: tl.tensor,
    n_expert: tl.tensor,
    layout: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """For tiles of one pair. Unpacking codes for a tensor core would take several times as many instructions."""
    codes, scales = matrix
    pair = tl.program_id(1)
    expert = tl.load(chosen + pair)
    if (expert < 0) | (expert >= n_expert):
        return
    if bias is not None:
        bias += expert * N
    codes += expert * N * layout.row_bytes
    scales += expert * N * layout.n_groups
    x += pair // PAIRS_PER_ROW * layout.in_features
    quantized_matvec_kernel(x, codes, scales, bias, y + pair * N, layout, N, BLOCK_N, CHUNKS)


@triton.jit
def activate_kernel(gate_up: tl.tensor, hidden: tl.tensor, SIZE: tl.constexpr, act: tl.constexpr) -> None:
    pair = tl.program_id(0).to(tl.int64)
    row = gate_up + pair * SIZE * (2 if act.gated else 1)
    c = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    gate = tl.load(row + c, mask=c < SIZE, other=0).to(tl.float32)
    up = tl.load(row + SIZE + c, mask=c < SIZE, other=0).to(tl.float32) if act.gated else 1.0
    tl.store(hidden + pair * SIZE + c, _activate(gate, up, act)[0], mask=c < SIZE)


@triton.jit(do_not_specialize=["n_expert"])
def combine_pairs_kernel(
    outputs: tl.tensor,
    weights: tl.tensor,  # None for a plain sum
    chosen: tl.tensor,
    y: tl.tensor,
    n_expert: tl.tensor,
    PER_TOKEN: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    c = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.zeros((_BLOCK,), tl.float32)
    for slot in tl.static_range(PER_TOKEN):
        pair = token * PER_TOKEN + slot
        output = tl.load(outputs + pair * SIZE + c, mask=c < SIZE, other=0).to(tl.float32)
        if weights is not None:
            output *= tl.load(weights + pair).to(tl.float32)
        expert = tl.load(chosen + pair)
        total += tl.where((expert >= 0) & (expert < n_expert), output, float("nan"))  # a kernel cannot raise
    tl.store(y + token * SIZE + c, total, mask=c < SIZE)


@triton.jit(do_not_specialize=["n_expert"])
def reorder_inputs_kernel(
    x: tl.tensor,
    input_order: tl.tensor,
    chosen: tl.tensor,
    y: tl.tensor,
    n_expert: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    SIZE: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """For GPTQ's act-order: each pair's inputs, in the order of its expert's columns. Gradients go the other way."""
    pair = tl.program_id(0).to(tl.int64)
    expert = tl.minimum(tl.maximum(tl.load(chosen + pair), 0), n_expert - 1)
    k = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    origin = tl.load(input_order + expert * SIZE + k, mask=k < SIZE, other=0)
    values = tl.load(x + pair // PAIRS_PER_ROW * SIZE + (k if BACKWARD else origin), mask=k < SIZE, other=0)
    tl.store(y + pair * SIZE + (origin if BACKWARD else k), values, mask=k < SIZE)


@triton.jit(do_not_specialize=["n_expert"])
def grouped_matmul_backward_kernel(
    dy: tl.tensor,
    matrix: tl.tuple,
    dx: tl.tensor,
    chosen: tl.tensor,
    lists: tl.tuple,
    n_expert: tl.tensor,
    spec: tl.constexpr,
    layout: tl.constexpr,
) -> None:
    """dx = dy W, for each pair."""
    tile, block = _tile_and_block()
    expert, pairs, height = _find_pairs(chosen, lists, n_expert, tile, spec)
    if height <= 0:
        return
    block_m: tl.constexpr = spec.block_m
    block_k: tl.constexpr = spec.block_k
    is_real = (tl.arange(0, block_m) < height)[:, None]
    rows = dy + (pairs // spec.pairs_per_row)[:, None] * spec.out_features

    sums = tl.zeros((block_m, block_k), tl.float32)
    for first_n in range(0, spec.out_features, spec.block_n):
        n = first_n + tl.arange(0, spec.block_n)
        grads = tl.load(rows + n[None, :], mask=is_real & (n[None, :] < spec.out_features), other=0)
        w = _load_weights(matrix, expert, n, block * block_k, spec, layout)
        sums = tl.dot(grads, w.to(grads.dtype), sums, input_precision="ieee")
    k = (block * block_k + tl.arange(0, block_k))[None, :]
    tl.store(dx + pairs[:, None] * spec.in_features + k, sums, mask=is_real & (k < spec.in_features))


@triton.jit
def activate_backward_kernel(
    gate_up: tl.tensor,
    d_hidden: tl.tensor,  # as it would be if the pair's weight were 1
    weights: tl.tensor,
    d_gate_up: tl.tensor,
    d_weights: tl.tensor,
    SIZE: tl.constexpr,
    act: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    row = pair * SIZE * (2 if act.gated else 1)
    weight = tl.load(weights + pair).to(tl.float32)
    d_weight = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, SIZE, _BLOCK):
        c = first + tl.arange(0, _BLOCK)
        gate = tl.load(gate_up + row + c, mask=c < SIZE, other=0)
        up = tl.load(gate_up + row + SIZE + c, mask=c < SIZE, other=0) if act.gated else 1.0
        grad = tl.load(d_hidden + pair * SIZE + c, mask=c < SIZE, other=0).to(tl.float32)
        hidden, by_gate, by_up = _activate(gate, up, act)
        d_weight += grad * hidden
        tl.store(d_gate_up + row + c, weight * grad * by_gate, mask=c < SIZE)
        if act.gated:
            tl.store(d_gate_up + row + SIZE + c, weight * grad * by_up, mask=c < SIZE)
    tl.store(d_weights + pair, tl.sum(d_weight, 0))


@run_experts.kernel("triton", when=takes, shrink=shrink)
def with_triton(experts: nn.ModuleList, x: Tensor, weights: Tensor, chosen: Tensor, batch: Batch) -> Tensor:
    gate_up, down, activation = operands(experts)
    inputs = x.to(torch.get_autocast_dtype(x.device.type)) if is_autocast(x.device) else x
    height = _tile_height(chosen, gate_up)
    return mix_experts(inputs, weights, chosen.long(), gate_up, down, activation, height).to(x.dtype)


def _tile_height(chosen: Tensor, linear: StackedLinear) -> int:
    """How many of an expert's tokens share one reading of its weights. Few experts should need a second tile."""
    average = chosen.numel() / len(linear.weight)
    if len(chosen) == 1 or (linear.layout is not None and average <= 0.5):  # codes are quicker to unpack for one row
        return 1
    return next((height for height in (16, 64) if 2 * average <= height), 128)


def mix_experts(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: StackedLinear,
    down: StackedLinear,
    activation: Activation,
    tile_height: int,
) -> Tensor:
    """Each token's weighted sum of its chosen experts' outputs. It never syncs. x and `weights` get gradients.

    Args:
        x: (n_tokens, n_embd).
        weights: (n_tokens, per_token).
        chosen: Likewise, in int64. A token that names an expert which does not exist comes out as NaN.
        gate_up: Every expert's first linear layer, contiguous.
        down: And its second.
        activation: What lies between the two.
        tile_height: The most pairs in a tile: 1, 16, 64 or 128.
    """
    if len(x) == 0:
        return x * weights.sum()  # empty, with a gradient for each
    groups = _sort_pairs(chosen.contiguous(), len(down.weight), tile_height)
    return _Mixture.apply(x.contiguous(), weights.contiguous(), groups, gate_up, down, activation)


class _Mixture(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        groups: _Groups,
        gate_up: StackedLinear,
        down: StackedLinear,
        act: Activation,
    ) -> Tensor:
        ctx.save_for_backward(x, weights)
        ctx.others = groups, gate_up, down, act
        if gate_up.layout is None:
            hidden = _multiply(x, gate_up, groups, x.dtype, act)
        else:  # unpacking the codes leaves no registers for both the gate's sums and up's
            before_act, size = _multiply(x, gate_up, groups, torch.float32), down.shape[2]
            hidden = x.new_empty(len(before_act), size)
            activate_kernel[_row_blocks(hidden)](before_act, hidden, size, act)
        return _combine(_multiply(hidden, down, groups, x.dtype), weights, groups)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights), (groups, gate_up, down, act) = ctx.saved_tensors, ctx.others
        before_act = _multiply(x, gate_up, groups, torch.float32)  # so that no value is rounded across a clamp
        d_hidden = _multiply_backward(dy.contiguous(), down, groups)
        d_gate_up, d_weights = x.new_empty(before_act.shape), before_act.new_empty(weights.shape)
        grid, size = (len(d_hidden),), d_hidden.size(1)
        activate_backward_kernel[grid](before_act, d_hidden, weights, d_gate_up, d_weights, size, act)
        del before_act, d_hidden
        if down.bias is not None:  # a pair's weight scales its bias too
            d_weights += (dy @ down.bias.to(dy.dtype).T).gather(1, groups.chosen)
        dx = _combine(_multiply_backward(d_gate_up, gate_up, groups), None, groups)
        return dx, d_weights, None, None, None, None


def _sort_pairs(chosen: Tensor, n_expert: int, tile_height: int) -> _Groups:
    if tile_height == 1:
        return _Groups(chosen, (None, None, None), n_expert, tile_height)
    order, starts, counts = (chosen.new_empty(size, dtype=torch.int32) for size in (chosen.numel(), n_expert, n_expert))
    sort_pairs_kernel[(n_expert,)](chosen, (order, starts, counts), *chosen.shape)
    return _Groups(chosen, (order, starts, counts), n_expert, tile_height)


def _multiply(x: Tensor, linear: StackedLinear, groups: _Groups, dtype: torch.dtype, act: Activation = _NONE) -> Tensor:
    """act(x Wᵀ + b), with a row for each pair. x has a row for each pair, or for each token."""
    x = _reorder(x, linear, groups, backward=False)
    n_pairs, out_features = groups.chosen.numel(), linear.shape[1]
    y = x.new_empty(n_pairs, out_features // (1 + act.gated), dtype=dtype)
    tensors = x, (linear.weight, linear.scales), linear.bias, y, groups.chosen
    if linear.layout is not None and groups.tile_height == 1:
        block_n = 256 if x.is_cpu else 8  # the interpreter pays by the program
        warps = min(4, next_power_of_2(cdiv(linear.layout.row_bytes, 16 * 32)))  # 16 bytes a thread
        grid = cdiv(out_features, block_n), n_pairs
        constants = linear.layout, n_pairs // len(x), out_features, block_n, 32 * warps
        grouped_matvec_kernel[grid](*tensors, groups.n_expert, *constants, num_warps=warps)
        return y

    spec, n_tiles, options = _plan(x, linear, groups)
    spec = spec._replace(block_n=spec.block_n // (1 + act.gated))  # half of the rows for the gate, and half for up
    grid = cdiv(y.size(1), spec.block_n), n_tiles
    grouped_matmul_kernel[grid](*tensors, groups.lists, groups.n_expert, spec, linear.layout, act, **options)
    return y


def _multiply_backward(dy: Tensor, linear: StackedLinear, groups: _Groups) -> Tensor:
    """dy W, likewise."""
    spec, n_tiles, options = _plan(dy, linear, groups)
    spec = spec._replace(block_n=spec.block_k, block_k=spec.block_n)  # the sum now runs down W's rows
    dx = dy.new_empty(groups.chosen.numel(), spec.in_features)
    grid = cdiv(spec.in_features, spec.block_k), n_tiles
    arguments = dy, (linear.weight, linear.scales), dx, groups.chosen, groups.lists, groups.n_expert
    grouped_matmul_backward_kernel[grid](*arguments, spec, linear.layout, **options)
    return _reorder(dx, linear, groups, backward=True)


def _reorder(x: Tensor, linear: StackedLinear, groups: _Groups, backward: bool) -> Tensor:
    if linear.input_order is None:
        return x
    y = x.new_empty(groups.chosen.numel(), x.size(1))
    arguments = x, linear.input_order, groups.chosen, y, groups.n_expert
    reorder_inputs_kernel[_row_blocks(y)](*arguments, len(y) // len(x), x.size(1), backward)
    return y


def _combine(outputs: Tensor, weights: Tensor | None, groups: _Groups) -> Tensor:
    (n_tokens, per_token), size = groups.chosen.shape, outputs.size(1)
    y = outputs.new_empty(n_tokens, size)
    combine_pairs_kernel[_row_blocks(y)](outputs, weights, groups.chosen, y, groups.n_expert, per_token, size)
    return y


def _row_blocks(y: Tensor) -> tuple[int, int]:
    return len(y), cdiv(y.size(1), _BLOCK.value)


def _plan(x: Tensor, linear: StackedLinear, groups: _Groups) -> tuple[_Spec, int, dict[str, int]]:
    """A matmul's constants, the most tiles that it can need, and its warps and stages. Only shapes decide them."""
    (n_expert, out_features, in_features), n_pairs = linear.shape, groups.chosen.numel()
    block_m = max(16, groups.tile_height)
    if needs_small_tiles(x):  # the operands must fit in registers
        block_m, block_n, block_k, warps = min(block_m, 64), 64, 32, 4 if block_m == 16 else 8
    elif block_m == 16:  # reading W takes the time, so there should be many programs
        block_n, block_k, warps = 32 if groups.tile_height == 1 else 64, 128, 4
    else:
        block_n, block_k, warps = 128, 64, 8 if block_m == 128 else 4
    stage_bytes = block_k * (block_m * x.element_size() + block_n * max(2, linear.weight.element_size()))
    stages = min(4 if block_m == 16 else 3, hardware(x.device).shared_memory // stage_bytes)

    block_e = max(512, next_power_of_2(n_expert))  # so that most models share one compilation
    spec = _Spec(in_features, out_features, n_pairs // len(x), block_m, block_n, block_k, block_e)
    n_tiles = n_pairs if groups.tile_height == 1 else min(n_pairs, n_pairs // block_m + n_expert)
    return spec, n_tiles, {"num_warps": warps, "num_stages": stages}
