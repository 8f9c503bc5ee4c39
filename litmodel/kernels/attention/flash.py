"""What the attention kernels share: the online softmax, where keys and values live, and the tile sizes.

softmax(s) v needs no row of scores s in memory. Walk the keys a tile at a time, and keep three things a query:

    running_max = max_j s_j        running_sum = Σ_j 2^(s_j - running_max)        acc = Σ_j 2^(s_j - running_max) v_j

When a tile raises the max, the sum and acc are rescaled by 2^(old max - new max). At the end the output is
acc / running_sum, and lse = running_max + log2(running_sum) is the log of the softmax's denominator.
Scores are in base 2, as exp2 is one instruction.

An attention sink is one more key, with a learned score and a value of zero. The state starts from having seen it.

An int8 cache holds codes, and a scale for each key and each value (buffers.py). Every float dtype holds the codes
exactly, so the matmuls take them as they are. A key's scale then multiplies its scores, and a value's its weights.

A Triton block's sides are powers of two. So a tile of heads is a tuple of blocks, side by side: one for most head
sizes, and two where that saves padding, as for 192 = 128 + 64 channels, or 576 = 512 + 64.
"""

import linecache
import math
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from litmodel.buffers import SCALE_BYTES
from litmodel.errors import LitModelError
from litmodel.kernels.attention.expressions import Expression
from litmodel.kernels.attention.expressions.graph import Graph
from litmodel.kernels.attention.expressions.printing import as_triton
from litmodel.ops.fingerprints import short_hash
from litmodel.ops.launch import Hardware, hardware, next_power_of_2

# The running max before any key. With -inf, a tile in which a query sees nothing would give 2^(-inf + inf) = NaN.
LOWEST = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))
LARGEST_CODE = tl.constexpr(127)  # in an int8 cache

_TRITON_DTYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int  # how many tiles are on their way from memory at once


# By kernel, then by the largest head size that they serve, for fp16 and bf16. Wide heads take small tiles, or their
# accumulators would spill from registers and their tiles overflow shared memory. These fit a consumer card's 99 KB,
# and an MI300X's 64 KB too, since Triton keeps fewer tiles in shared memory there.
# 576 is latent attention on a cache. Its keys are its values, and it needs no backward pass.
TILES = {
    "prefill": {
        64: Tiles(128, 64, 8, 3),
        128: Tiles(128, 32, 8, 3),
        256: Tiles(64, 16, 8, 3),
        576: Tiles(32, 16, 8, 2),
    },
    "dq": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 32, 4, 3), 256: Tiles(32, 16, 8, 2), 512: Tiles(16, 16, 8, 1)},
    "dkdv": {64: Tiles(32, 64, 4, 3), 128: Tiles(32, 64, 8, 2), 256: Tiles(16, 32, 8, 2), 512: Tiles(16, 16, 8, 1)},
    "decode": {
        64: Tiles(64, 64, 4, 3),
        128: Tiles(32, 64, 4, 3),
        256: Tiles(32, 32, 4, 3),
        512: Tiles(16, 16, 8, 3),
        576: Tiles(32, 16, 8, 3),
    },
}
# An H100 has 227 KB, and its fastest instruction takes 64 rows for each 4 warps. For the widest heads, so many rows of
# accumulators would spill.
LARGE_TILES = {
    "prefill": {
        64: Tiles(128, 64, 8, 3),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(128, 32, 8, 3),
        576: Tiles(32, 32, 8, 3),
    },
    "dq": {64: Tiles(64, 64, 4, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(64, 16, 4, 3), 512: Tiles(32, 16, 8, 3)},
    "dkdv": {
        64: Tiles(32, 64, 4, 3),
        128: Tiles(32, 128, 8, 3),
        192: Tiles(16, 64, 8, 3),
        256: Tiles(16, 32, 8, 2),
        512: Tiles(16, 16, 8, 3),
    },
    "decode": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 64, 4, 3), 256: Tiles(32, 32, 4, 3), 576: Tiles(32, 32, 8, 3)},
}
# Exact fp32 matmuls do not run on tensor cores, and hold their operands in registers.
_FP32_NARROW = {64: Tiles(32, 32, 4, 2), 128: Tiles(32, 16, 4, 2), 256: Tiles(16, 16, 4, 1)}
FP32_TILES = {
    "prefill": _FP32_NARROW | {576: Tiles(8, 16, 8, 1)},
    "dq": _FP32_NARROW | {512: Tiles(8, 16, 8, 1)},
    "dkdv": _FP32_NARROW | {512: Tiles(16, 8, 8, 1)},
    "decode": _FP32_NARROW | {576: Tiles(8, 16, 8, 1)},
}
# For a T4 or one of AMD's consumer cards, in any dtype: both have 64 KB, and hold a matmul's operands in registers.
SMALL_TILES = {
    "prefill": {64: Tiles(32, 32, 4, 1), 128: Tiles(32, 16, 8, 1), 256: Tiles(16, 16, 8, 1)},
    "dq": {64: Tiles(32, 32, 8, 1), 128: Tiles(16, 16, 8, 1), 256: Tiles(8, 16, 8, 1)},
    "dkdv": {64: Tiles(16, 16, 4, 1), 128: Tiles(16, 16, 8, 1), 256: Tiles(16, 8, 8, 1)},
    "decode": {64: Tiles(16, 32, 4, 1), 128: Tiles(16, 16, 4, 1), 256: Tiles(16, 16, 8, 1)},
}


def choose_tiles(kernel: str, q: Tensor, rule: "Rule", paged: bool = False, k: Tensor | None = None) -> Tiles:
    """Look the tiles up. A table, unlike autotuning, costs nothing at start-up and gives the same bits every run."""
    element_sizes = q.element_size(), (q if k is None else k).element_size()
    tiles = _choose_tiles(kernel, hardware(q.device), q.size(-1), *element_sizes, paged)
    if kernel in ("prefill", "dq") and rule.expression and rule.expression.tensors and tiles.keys > 16:
        return tiles._replace(keys=tiles.keys // 2)  # an address for each score needs registers
    return tiles


@cache
def _choose_tiles(
    kernel: str, gpu: Hardware, head_size: int, element_size: int, stored_size: int, paged: bool
) -> Tiles:
    if gpu.small_tiles:
        by_width = SMALL_TILES[kernel]
    elif element_size == 4:
        by_width = FP32_TILES[kernel]
    else:
        by_width = (LARGE_TILES if gpu.shared_memory >= 227 * 1024 else TILES)[kernel]
    if head_size > max(by_width):
        limit = f"takes head sizes up to {max(by_width)}, not {head_size}"
        raise LitModelError(f"On this device, attention's {kernel} kernel {limit}.")
    tiles = by_width[min(width for width in by_width if width >= head_size)]

    is_mi300x = gpu.shared_memory <= 64 * 1024 and not gpu.small_tiles
    if stored_size < element_size:  # a narrower cache is widened in registers, which would spill in these cases
        if element_size == 4:
            tiles = tiles._replace(queries=min(tiles.queries, 16), warps=8)
        elif head_size > 256:
            tiles = tiles._replace(keys=16, warps=4 if is_mi300x else tiles.warps)
        elif is_mi300x and kernel == "prefill":
            tiles = tiles._replace(keys=16)
        elif head_size > 64 and kernel == "prefill":
            tiles = tiles._replace(keys=min(tiles.keys, 32))

    if is_mi300x:
        if kernel == "decode":  # it has no room for a second tile of the cache
            return tiles._replace(stages=min(tiles.stages, 2))
        if kernel == "dkdv" and head_size > 128:  # with half the warps, a thread may have twice the registers
            return tiles._replace(warps=4)
        return tiles
    # A page's number must arrive before its keys can be asked for, and Triton shares the stages between the two loads.
    # Twice as many keep the keys double-buffered: one tile is on its way while another is in use.
    return tiles._replace(stages=2 * tiles.stages - 1) if paged else tiles


class Rule(NamedTuple):
    """How queries weigh keys."""

    scale: float
    window: int | None
    expression: Expression | None = None  # the traced soft cap, score_mod and mask_mod


class Mods(NamedTuple):
    """An expression, as the kernels take it. expressions/printing.py writes the four functions."""

    score_mod: Any  # (mods, at, score) -> the modified score
    mask_mod: Any  # (mods, at) -> whether the key is kept
    score_gradient: Any  # (mods, at, score, d_result) -> the gradient of the score, given that of the modified one
    add_gradients: Any  # (mods, at, score, d_result, visible) adds to `gradients`
    tensors: Any
    numbers: Any
    gradients: Any  # one for each of the tensors


class At(NamedTuple):
    """The indices of a tile of scores. They broadcast to its shape."""

    b: Any
    h: Any
    q_idx: Any
    kv_idx: Any


def mods_of(expression: Expression | None, gradients: tuple = ()) -> Mods | None:
    if expression is None:
        return None
    numbers = tuple(node.detail for node in expression.graph.numbers)
    fields = [*_functions_of(expression.graph), expression.tensors, numbers, gradients]
    return Mods(*fields)


@lru_cache(256)
def _functions_of(graph: Graph) -> tuple:
    module = _run_module(as_triton(graph))
    return tuple(getattr(module, name, None) for name in Mods._fields[:4])


@cache
def _run_module(source: str) -> ModuleType:
    """Triton compiles a function from its source, which it asks `linecache` for."""
    module = ModuleType(f"attention_mods_{short_hash(source)}")
    file = f"<{module.__name__}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    module.__dict__.update(triton=triton, tl=tl, add_into=add_into)
    exec(compile(source, file, "exec"), vars(module))
    return module


class Where(NamedTuple):
    """Where a batch's queries and keys are. `prefill_attention` explains each field."""

    cu_seqlens: Tensor | None
    input_pos: Tensor | None = None
    input_pos_maxp1: Tensor | None = None
    page_table: Tensor | None = None

    def arguments(self) -> tuple[Tensor | int | None, ...]:
        """As the kernels take them, with the step from one sequence's entry to the next after each of the last two."""
        maxp1_stride = 0 if self.input_pos_maxp1 is None else self.input_pos_maxp1.stride(0)
        table_stride = 0 if self.page_table is None else self.page_table.stride(0)
        return self.cu_seqlens, self.input_pos, self.input_pos_maxp1, maxp1_stride, self.page_table, table_stride


class Spec(NamedTuple):
    """All that is fixed when a kernel compiles. No length is among them, so one compilation serves them all."""

    n_head: int
    group: int  # query heads to a key/value head
    head_size: int
    block_d: int  # the channels in a head's first block
    block_rest: int  # and in its second, or 0
    block_q: int
    block_k: int
    page_size: int | None
    k_is_v: bool  # one cache is both, as in latent attention
    is_int8: bool  # the cache holds codes and scales
    dtype: tl.dtype  # of the matmuls' operands
    scale: float
    window: int | None
    has_score_mod: bool
    has_mask_mod: bool
    to_base_2: float  # turns what `modified` returns into scores in base 2


def constants(q: Tensor, k: Tensor, v: Tensor, rule: Rule, tiles: Tiles, paged: bool = False) -> dict[str, Any]:
    """The keyword arguments of an attention kernel's launch."""
    (_, n_head, head_size), k_shape = q.shape, k.shape
    page_size, k_is_v = k_shape[2] if paged else None, k is v and len(k_shape) == 4
    graph = rule.expression and rule.expression.graph
    weighing = rule.scale, rule.window, bool(graph and graph.score), bool(graph and graph.mask)
    return dict(_constants(n_head, k_shape[1], head_size, page_size, k_is_v, (q.dtype, k.dtype), weighing, tiles))


@lru_cache(256)
def _constants(
    n_head: int,
    n_groups: int,
    head_size: int,
    page_size: int | None,
    k_is_v: bool,
    dtypes: tuple[torch.dtype, torch.dtype],
    weighing: tuple,
    tiles: Tiles,
) -> dict[str, Any]:
    """Every layer asks for the same, so the host works them out once."""
    block_d, block_rest = _channel_blocks(head_size)
    scale, window, has_score_mod, has_mask_mod = weighing
    spec = Spec(
        n_head=n_head,
        group=n_head // n_groups,
        head_size=head_size,
        block_d=block_d,
        block_rest=block_rest,
        block_q=tiles.queries,
        block_k=tiles.keys,
        page_size=page_size,
        k_is_v=k_is_v,
        is_int8=dtypes[1] == torch.int8,
        dtype=_TRITON_DTYPES[_operand_dtype(*dtypes)],
        scale=scale,
        window=window,
        has_score_mod=has_score_mod,
        has_mask_mod=has_mask_mod,
        to_base_2=(1 if has_score_mod else scale) * math.log2(math.e),
    )
    return {"spec": spec, "num_warps": tiles.warps, "num_stages": tiles.stages}


def _operand_dtype(queries: torch.dtype, cache: torch.dtype) -> torch.dtype:
    """A matmul takes one dtype. Within its range, fp16 holds a bf16 exactly, but bf16 would round an fp16."""
    return torch.float16 if (queries, cache) == (torch.bfloat16, torch.float16) else queries


def _channel_blocks(head_size: int) -> tuple[int, int]:
    """The widths of the two blocks that hold a head. A dot needs at least 16 channels."""
    whole = max(16, next_power_of_2(head_size))
    half = whole // 2
    rest = max(16, next_power_of_2(max(1, head_size - half)))
    return (half, rest) if rest < half else (whole, 0)


class Strided(NamedTuple):
    """A tensor of heads, as the kernels take it. A head's channels lie side by side."""

    pointer: Any
    row_stride: Any
    head_stride: Any
    slot_stride: Any


class SequenceKV(NamedTuple):
    """Where one sequence's keys and values are, for one key/value head."""

    k: Strided
    v: Strided
    pages: Any  # points at the sequence's row of the page table, if there is one


def strided(x: Tensor) -> Strided:
    """Flat (N, heads, head_size) tokens read like a cache too: a sequence's "row" is its first token."""
    strides = x.stride()
    if strides[-1] != 1:
        strides = (x := x.contiguous()).stride()
    return Strided(x, strides[0], strides[1], strides[2 if len(strides) == 4 else 0])


def has_aligned_scales(cache: Tensor) -> bool:
    """An int8 cache's scales are read and written as fp32, so each must start at a multiple of four bytes."""
    if cache.dtype != torch.int8:
        return True
    return math.gcd(cache.size(-1), cache.storage_offset(), *cache.stride()[:-1]) % SCALE_BYTES == 0


def empty_lse(q: Tensor) -> Tensor:
    """(n_head, N): room for the lse of each query."""
    return q.new_empty(q.size(1), q.size(0), dtype=torch.float32)


def checked_sinks(sinks: Tensor | None, q: Tensor) -> Tensor | None:
    """The kernels read one sink for each head, side by side."""
    if sinks is not None and sinks.numel() != q.size(1):
        raise LitModelError(f"There must be one sink for each of the {q.size(1)} heads, not {sinks.numel()}.")
    return None if sinks is None else sinks.flatten().contiguous()


class NoGradient(torch.autograd.Function):
    """Passes y on, and raises in a backward pass that would otherwise leave attention's inputs out in silence."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, *inputs: Tensor | None) -> Tensor:
        return y.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise LitModelError("The Triton kernels have no gradient through a KV cache. Drop it, or use kernels=torch.")


@triton.jit
def select(x: tl.tuple, row: tl.tensor, head: tl.tensor) -> tl.tuple:
    """Move a `Strided` tensor's pointer to one row and head. Offsets are 64-bit: a cache can pass 2³¹ elements."""
    pointer = x.pointer + tl.cast(row, tl.int64) * x.row_stride + tl.cast(head, tl.int64) * x.head_stride
    return Strided(pointer, x.row_stride, x.head_stride, x.slot_stride)


@triton.jit
def select_kv(
    k: tl.tuple, v: tl.tuple, row: tl.tensor, head: tl.tensor, page_table: tl.tensor, table_stride: tl.tensor
) -> tl.tuple:
    """One sequence's keys and values, for `load_kv`. With pages, `row` is a row of the table, not of the cache."""
    if page_table is None:
        kv = SequenceKV(select(k, row, head), select(v, row, head), 0)
    else:
        kv = SequenceKV(select(k, 0, head), select(v, 0, head), page_table + tl.cast(row, tl.int64) * table_stride)
    return kv


@triton.jit
def channels(spec: tl.constexpr) -> tl.tuple:
    """The channels of each block of a head, as a row."""
    blocks: tl.tuple = (tl.arange(0, spec.block_d)[None, :],)
    if spec.block_rest > 0:
        blocks += (spec.block_d + tl.arange(0, spec.block_rest)[None, :],)
    return blocks


@triton.jit
def load_heads(pointers: tl.tensor, mask: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The head at each pointer, as the rows of a tile. Padding, and rows outside `mask` if any, read as 0."""
    rows = True if mask is None else mask[:, None]
    tile = [tl.load(pointers[:, None] + c, mask=(c < spec.head_size) & rows, other=0.0) for c in channels(spec)]
    return [block.to(spec.dtype) for block in tile]


@triton.jit
def store_heads(pointers: tl.tensor, tile: tl.tuple, mask: tl.tensor, spec: tl.constexpr) -> None:
    for i in tl.static_range(len(tile)):
        c = channels(spec)[i]
        tl.store(pointers[:, None] + c, tile[i], mask=mask[:, None] & (c < spec.head_size))


@triton.jit
def zero_heads(SIZE: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    return [tl.full((SIZE, c.shape[1]), 0, tl.float32) for c in channels(spec)]


@triton.jit
def times(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    """tile * factor."""
    return [block * factor for block in tile]


@triton.jit
def dot_heads(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """a bᵀ: the dot product of each head in a with each in b."""
    products = tl.dot(a[0], tl.trans(b[0]), input_precision="ieee")  # or fp32 would be rounded to TF32
    if len(a) > 1:
        products = tl.dot(a[1], tl.trans(b[1]), products, input_precision="ieee")
    return products


@triton.jit
def add_weighted(acc: tl.tuple, weights: tl.tensor, heads: tl.tuple) -> tl.tuple:
    """acc + weights @ heads."""
    weights = weights.to(heads[0].dtype)
    total: tl.tuple = (tl.dot(weights, heads[0], acc[0], input_precision="ieee"),)
    if len(heads) > 1:
        total += (tl.dot(weights, heads[1], acc[1], input_precision="ieee"),)
    return total


@triton.jit
def locate(x: tl.tuple, start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Pointers to SIZE slots of a selected row. Written as two terms, so that the second is hoisted out of loops."""
    return x.pointer + tl.cast(start, tl.int64) * x.slot_stride + tl.arange(0, SIZE).to(tl.int64) * x.slot_stride


@triton.jit
def head_tile(x: tl.tuple, first: tl.tensor, head: tl.tensor, start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Pointers to one head of SIZE tokens, from token `start` on, of the sequence that begins at token `first`."""
    return locate(select(x, first, head), start, SIZE)


@triton.jit
def locate_kv(kv: tl.tuple, start: tl.tensor, end: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Pointers to the tile of keys and values from slot `start` on. They are right only for the slots before `end`."""
    if spec.page_size is None:
        keys, values = locate(kv.k, start, spec.block_k), locate(kv.v, start, spec.block_k)
    else:
        slot = start + tl.arange(0, spec.block_k)
        page = tl.load(kv.pages + slot // spec.page_size, mask=slot < end, other=0).to(tl.int64)
        offset = (slot % spec.page_size).to(tl.int64)
        keys = kv.k.pointer + page * kv.k.row_stride + offset * kv.k.slot_stride
        values = kv.v.pointer + page * kv.v.row_stride + offset * kv.v.slot_stride
    return keys, values


@triton.jit
def load_kv(kv: tl.tuple, start: tl.tensor, end: tl.tensor, spec: tl.constexpr, EDGE: tl.constexpr) -> tl.tuple:
    """The tile of keys and values from slot `start` on. Slots from `end` on may hold NaN, so they are never read."""
    mask = start + tl.arange(0, spec.block_k) < end if EDGE else None
    keys, values = locate_kv(kv, start, end, spec)
    k = load_heads(keys, mask, spec)
    return k, k if spec.k_is_v else load_heads(values, mask, spec)


@triton.jit
def locate_scales(heads: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """From pointers to the codes of int8 heads, those to the scales behind them."""
    return (heads + spec.head_size).to(tl.pointer_type(tl.float32))


@triton.jit
def load_scales(kv: tl.tuple, start: tl.tensor, end: tl.tensor, spec: tl.constexpr, EDGE: tl.constexpr) -> tl.tuple:
    """The scales of the tile that `load_kv` gives from an int8 cache."""
    mask = start + tl.arange(0, spec.block_k) < end if EDGE else True
    keys, values = locate_kv(kv, start, end, spec)
    k_scale = tl.load(locate_scales(keys, spec), mask=mask, other=0.0)
    return k_scale, k_scale if spec.k_is_v else tl.load(locate_scales(values, spec), mask=mask, other=0.0)


@triton.jit
def modified(products: tl.tensor, mods: tl.tuple, at: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """The scores, from the products q kᵀ. The last factor, `to_base_2`, is left to fuse with a subtraction."""
    if spec.has_score_mod:  # adding zeros gives a tile, whatever the mod returns
        products = mods.score_mod(mods, at, products * spec.scale) + tl.zeros_like(products)
    return products


@triton.jit
def sees(mods: tl.tuple, at: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """The mask: q_idx - window < kv_idx <= q_idx, and whatever `mask_mod` asks."""
    visible = at.kv_idx <= at.q_idx
    if spec.window is not None:
        visible = visible & (at.kv_idx > at.q_idx - spec.window)
    if spec.has_mask_mod:
        visible = visible & mods.mask_mod(mods, at)
    return visible


@triton.jit
def is_needed(visible: tl.tensor) -> tl.tensor:
    """Whether any of a tile's queries sees any of its keys. If none does, they are not even loaded."""
    return tl.max(visible.to(tl.int32)) > 0


@triton.jit
def add_into(pointers: tl.tensor, values: tl.tensor, visible: tl.tensor) -> None:
    """*pointers += values, where visible. What goes to one place from a whole row or column is summed first."""
    pointers += tl.zeros((1, 1), tl.int32)
    values = tl.where(visible, values, 0.0)
    if pointers.shape[0] == 1:
        values = tl.sum(values, 0, keep_dims=True)
    if pointers.shape[1] == 1:
        values = tl.sum(values, 1, keep_dims=True)
    tl.atomic_add(pointers, values, mask=values != 0, sem="relaxed")


@triton.jit
def window_start(position: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The first slot that a query sees."""
    return tl.zeros_like(position) if spec.window is None else tl.maximum(position - spec.window + 1, 0)


@triton.jit
def key_parts(lowest: tl.tensor, highest: tl.tensor, end: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Four bounds that cut the keys of the queries at positions `lowest` to `highest` in three.

    First comes the window's edge, then the whole tiles that every query sees and that need no mask, then the diagonal.
    """
    start = window_start(lowest, spec)
    inner_start = tl.minimum(start + tl.cdiv(window_start(highest, spec) - start, spec.block_k) * spec.block_k, end)
    inner_tiles = tl.maximum(tl.minimum(lowest + 1, end) - inner_start, 0) // spec.block_k
    return start, inner_start, inner_start + inner_tiles * spec.block_k, end


@triton.jit
def find_tile(cu_seqlens: tl.tensor, n_sequences: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Which sequence a tile is in, that sequence's first token and length, and where in it the tile starts.

    Sequence s owns the tiles from cu_seqlens[s] // TILE + s on. That is enough for any lengths, so the host need not
    know them, and wastes at most one tile a sequence: one that starts at or past its length.
    """
    low, high = 0, n_sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(cu_seqlens + middle).to(tl.int32) // TILE + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    first = tl.load(cu_seqlens + low).to(tl.int32)
    length = tl.load(cu_seqlens + low + 1).to(tl.int32) - first
    return low, first, length, (tile - first // TILE - low) * TILE


@triton.jit
def start_softmax(sinks: tl.tensor, head: tl.tensor, is_first: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """(running_max, running_sum, acc) before any key. Of the programs that share a query, the first counts its sink."""
    running_max = tl.full((spec.block_q,), LOWEST, tl.float32)
    running_sum = tl.zeros_like(running_max)
    if sinks is not None:
        sink = tl.where(is_first, tl.load(sinks + head).to(tl.float32) * LOG2_E, float("-inf"))
        running_max = tl.maximum(running_max, sink)
        running_sum = tl.exp2(sink - running_max)
    return running_max, running_sum, zero_heads(spec.block_q, spec)


@triton.jit
def attend(
    state: tl.tuple,
    q: tl.tuple,
    queries_at: tl.tuple,
    kv: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    mods: tl.tuple,
    spec: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """Fold slots start:end into the state. Unless this is an EDGE, they are whole tiles, before every query.

    `queries_at` is the queries' sequence, head and position.
    """
    for tile_start in range(start, end, spec.block_k):
        at = At(queries_at[0], queries_at[1], queries_at[2], tile_start + tl.arange(0, spec.block_k)[None, :])
        visible = sees(mods, at, spec) & (at.kv_idx < end)
        if is_needed(visible) if spec.has_mask_mod else True:
            k, v = load_kv(kv, tile_start, end, spec, EDGE)
            products, v_scale = dot_heads(q, k), 1.0  # (block_q, block_k)
            if spec.is_int8:
                k_scale, v_scale = load_scales(kv, tile_start, end, spec, EDGE)
                products *= k_scale[None, :]
            scores = modified(products, mods, at, spec)
            if EDGE or spec.has_mask_mod:
                scores = tl.where(visible, scores, float("-inf"))
            state = fold(state, scores, v, v_scale, spec)
    return state


@triton.jit
def fold(state: tl.tuple, scores: tl.tensor, v: tl.tuple, v_scale: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """One step of the online softmax."""
    running_max, running_sum, acc = state
    new_max = tl.maximum(running_max, tl.max(scores, 1) * spec.to_base_2)
    weights = tl.exp2(scores * spec.to_base_2 - new_max[:, None])
    rescale = tl.exp2(running_max - new_max)
    running_sum = running_sum * rescale + tl.sum(weights, 1)
    if spec.is_int8:  # times the scale alone, a small weight would vanish in fp16. `finish_softmax` divides again
        weights *= (v_scale * LARGEST_CODE)[None, :]
    acc = add_weighted(times(acc, rescale[:, None]), weights, v)
    return new_max, running_sum, acc


@triton.jit
def finish_softmax(state: tl.tuple, spec: tl.constexpr) -> tl.tuple:
    """The output and its lse. A query that saw no key gets zeros, and an lse of LOWEST."""
    running_max, running_sum, acc = state
    running_sum = tl.where(running_sum == 0, 1.0, running_sum)
    divisor = running_sum * LARGEST_CODE if spec.is_int8 else running_sum
    return times(acc, 1 / divisor[:, None]), running_max + tl.log2(running_sum)
