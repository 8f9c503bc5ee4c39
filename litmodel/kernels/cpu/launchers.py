"""The Python side of the CPU kernels: make the outputs, and call the C.

C trusts its pointers, so every dtype, shape and stride is checked here. A launcher returns None for tensors that its
kernel does not take. PyTorch then does the work, or says what is wrong with them.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from litmodel.kernels.cpu.build import call

if TYPE_CHECKING:
    from litmodel.kernels.quantized import Layout

Pair = tuple[Tensor, Tensor]

# As in the enums of the C files.
_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_QUANTIZED = {"int8": 3, "int4": 4, "uint8": 5, "uint4": 6, "fp8": 7, "mxfp4": 8}
_ACTIVATIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "relu": 3}

DOT_ROWS = 12  # with more, matmul.c transposes x
FEW_ROWS = 512  # with more, the BLAS is as fast as our register tiles
_SLAB = 2**22  # how many weights are widened for it at a time
_WIDEST_HEAD = 576  # prefill.c keeps a tile of queries on its thread's stack


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """x Wᵀ + b, for x of (rows, in_features) and W in fp32, bf16 or fp16."""
    if not (weight.is_floating_point() and weight.is_contiguous() and x.shape[1:] == weight.shape[1:]):
        return None
    if x.size(0) > FEW_ROWS and x.dtype == weight.dtype:  # there is nothing to widen, so this is `F.linear`
        return None
    return linear_any_format(x, weight, None, None, bias)


def linear_any_format(
    x: Tensor,
    codes: Tensor,
    scales: Tensor | None,
    layout: "Layout | None",
    bias: Tensor | None = None,
    backward: bool = False,
) -> Tensor | None:
    """The same from any format of W, given as by `Packed.operands` in quantize.py. With `backward`, it is x W."""
    if x.ndim != 2 or x.dtype not in _FORMATS or (layout is None and codes.dtype not in _FORMATS):
        return None
    M, N, K = len(x), len(codes), layout.in_features if layout else codes.size(1)
    if x.size(1) != (N if backward else K) or (bias is not None and bias.shape != (N,)):
        return None
    inputs, bias = _fp32(x), None if bias is None else _fp32(bias)
    if backward:
        y = inputs.new_zeros(M, K)
        for rows, slab in _widened_slabs(codes, scales, layout, K):
            y.addmm_(inputs[:, rows], slab)
    elif M > FEW_ROWS:
        y = inputs.new_empty(M, N)
        for rows, slab in _widened_slabs(codes, scales, layout, K):
            torch.mm(inputs, slab.T, out=y[:, rows])
        y = y if bias is None else y.add_(bias)
    else:
        y = inputs.new_empty(M, N)
        scratch = y.new_empty(torch.get_num_threads(), 12 * K + 512)
        transposed = y.new_empty(M + -M % 32, K) if M > DOT_ROWS else None
        memory = y, scratch, scratch.size(1), transposed
        call("matmul", inputs, codes, scales, bias, *memory, *describe_matrix(codes, layout), M, N, K)
    return y if x.dtype == y.dtype else y.to(x.dtype)


def describe_matrix(codes: Tensor, layout: "Layout | None") -> tuple[int, int]:
    """The format and the group size, as `Weights` in matmul.h has them. With no layout, W is not quantised."""
    if layout is None:
        return _FORMATS[codes.dtype], max(1, codes.size(-1))
    return _QUANTIZED[layout.format], layout.group_size


def _widened_slabs(
    codes: Tensor, scales: Tensor | None, layout: "Layout | None", K: int
) -> Iterator[tuple[slice, Tensor]]:
    """Some of W's rows at a time, in fp32 for the BLAS. Each slab takes the memory of the one before."""
    N, step = len(codes), max(1, _SLAB // K)
    wide = codes.new_empty(min(step, N), K, dtype=torch.float32)
    for start in range(0, N, step):
        rows, count = slice(start, start + step), min(step, N - start)
        own_scales = None if scales is None else scales[rows]
        call("widen_weights", codes[rows], own_scales, wide, *describe_matrix(codes, layout), count, K)
        yield rows, wide[:count]


def rms_norm(x: Tensor, weight: Tensor, eps: float, plus_one: bool) -> Tensor | None:
    """Normalise the last axis of x."""
    if x.dtype != torch.float32 or weight.shape != x.shape[-1:]:
        return None
    y, size = x.new_empty(x.shape), x.size(-1)
    call("rms_norm", _fp32(x), None, _fp32(weight), None, y, x.numel() // size, size, float(eps), plus_one)
    return y


def add_rms_norm(x: Tensor, change: Tensor, weight: Tensor, eps: float, plus_one: bool) -> Pair | None:
    """x + change, and `rms_norm` of that."""
    if not _are_fp32(x, change) or change.shape != x.shape or weight.shape != x.shape[-1:]:
        return None
    residual, y, size = x.new_empty(x.shape), x.new_empty(x.shape), x.size(-1)
    call("rms_norm", _fp32(x), _fp32(change), _fp32(weight), residual, y, x.numel() // size, size, float(eps), plus_one)
    return residual, y


def gated_activation(gate_up: Tensor, name: str) -> Tensor | None:
    """(N, 2 * size) -> (N, size)."""
    if gate_up.dtype != torch.float32 or gate_up.ndim != 2 or gate_up.size(1) % 2 or name not in _ACTIVATIONS:
        return None
    y = gate_up.new_empty(gate_up.size(0), gate_up.size(1) // 2)
    call("gated_activation", _fp32(gate_up), y, _ACTIVATIONS[name], *y.shape)
    return y


def rotate_and_cache(
    q: Tensor, k: Tensor, v: Tensor, rope: Pair | None, interleaved: bool, cache: Pair | None, slots: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The rotated q, and the k and v that attention reads. The arguments are those of the Triton kernel in rope.py."""
    (N, n_head, head_size), n_groups = q.shape, k.size(1)
    pairs = rope[0].size(-1) if rope else 0
    if not _are_fp32(q, k, v) or not k.shape == v.shape == (N, n_groups, head_size):
        return None
    if 2 * pairs > head_size or any(table.shape != (N, 1, pairs) for table in rope or ()):
        return None
    if cache and not (_is_cache(*cache, head_size) and cache[0].size(1) == n_groups and len(slots) == 2):
        return None
    if any(index.shape != (N,) for index in slots):
        return None

    q_out = q.new_empty(q.shape)
    k_out, v_out = cache or (k.new_empty(k.shape), v)
    cos, sin = map(_fp32, rope) if rope else (None, None)
    rows, offsets = map(_int64, slots) if cache else (None, None)
    inputs = *_by_token(q), *_by_token(k), *_by_token(v), cos, sin, pairs, interleaved
    outputs = q_out, k_out, v_out, rows, offsets, k_out.size(0), k_out.size(2) if cache else 1
    call("rotate_and_cache", *inputs, *outputs, N, n_head, n_groups, head_size)
    return q_out, k_out, v_out


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Tensor,
    input_pos: Tensor,
    input_pos_maxp1: Tensor,
    page_table: Tensor | None,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Attention for N single queries. `sequences` (N,) says whose each is; the rest is as in decode.py."""
    N, n_head, head_size = q.shape
    if q.dtype != torch.float32 or not _is_cache(k, v, head_size) or n_head % k.size(1):
        return None
    if not sequences.shape == input_pos.shape == (N,) or (sinks is not None and sinks.shape != (n_head,)):
        return None
    if page_table is not None and len(page_table) < len(input_pos_maxp1):
        return None

    n_rows, n_groups, row_length, _ = k.shape
    threads = torch.get_num_threads()
    n_splits = 1 if N * n_groups >= 4 * threads else threads
    y, partial = q.new_empty(q.shape), q.new_empty(N, n_head, n_splits, 2 + head_size)
    pages = (None, 1) if page_table is None else (_int64(page_table), page_table.size(1))
    where = _int64(sequences), _int64(input_pos), _int64(input_pos_maxp1), *pages
    sizes = N, n_head, n_groups, head_size, n_rows, row_length, n_splits
    options = float(scale), window, float(softcap or 0), None if sinks is None else _fp32(sinks)
    call("decode_attention", _fp32(q), k, v, y, partial, *where, *sizes, *options)
    return y


def prefill_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    input_pos: Tensor,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Attention within one sequence. q is (T, n_head, head_size), and k and v are (n_groups, L, head_size)."""
    (T, n_head, head_size), (n_groups, L, _) = q.shape, k.shape
    if not _are_fp32(q, k, v) or not k.shape == v.shape == (n_groups, L, head_size):
        return None
    if n_head % n_groups or input_pos.shape != (T,) or head_size > _WIDEST_HEAD:
        return None
    if sinks is not None and sinks.shape != (n_head,):
        return None

    y = q.new_empty(q.shape)
    k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (k, v))
    keys = k, k.stride(0), k.stride(1)
    values = v, v.stride(0), v.stride(1)
    sizes = T, L, n_head, n_groups, head_size
    options = float(scale), window, float(softcap or 0), None if sinks is None else _fp32(sinks)
    call("prefill_attention", _fp32(q), *keys, *values, y, _int64(input_pos), *sizes, *options)
    return y


def add_lora(
    y: Tensor, x: Tensor, A: Tensor, B: Tensor, table: Tensor, adapter_ids: Tensor, max_rank: int
) -> Tensor | None:
    """y, with each token's own x Aᵀ B added. The arguments are those of the Triton kernel in multi_lora.py."""
    (N, K), size = x.shape, y.size(1)
    if not _are_fp32(y, x, A, B) or (y.shape, A.shape, B.shape) != ((N, size), (len(A), K), (len(A), size)):
        return None
    if adapter_ids.shape != (N,) or table.shape[1:] != (2,):
        return None
    y = _fp32(y)
    call(
        "add_lora", y, _fp32(x), _fp32(A), _fp32(B), _int64(table), _int64(adapter_ids), N, K, size, len(table), len(A)
    )
    return y


def sample(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, seed: Tensor, positions: Tensor
) -> Tensor | None:
    """A token for each row of logits, (B, V). The others are (B,)."""
    by_row = _fp32(temperature), _int64(top_k), _fp32(top_p), _fp32(min_p), _int64(seed), _int64(positions)
    if logits.dtype not in _FORMATS or logits.ndim != 2 or any(x.shape != logits.shape[:1] for x in by_row):
        return None
    logits = _fp32(logits)
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    call("sample", logits, logits.new_empty(logits.shape), *by_row, tokens, *logits.shape)
    return tokens


def _are_fp32(*tensors: Tensor) -> bool:
    return all(x.dtype == torch.float32 for x in tensors)


def _is_cache(k: Tensor, v: Tensor, head_size: int) -> bool:
    right_shape = k.shape == v.shape and k.shape[3:] == (head_size,) and k.numel() > 0
    return right_shape and _are_fp32(k, v) and k.is_contiguous() and v.is_contiguous()


def _fp32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float32 and x.is_contiguous() else x.float().contiguous()


def _int64(x: Tensor) -> Tensor:
    return x if x.dtype == torch.int64 and x.is_contiguous() else x.long().contiguous()


def _by_token(x: Tensor) -> tuple[Tensor, int]:
    """(N, heads, head_size) with each token's heads side by side, as in a slice of the fused qkv; and their stride."""
    x = x if x.stride()[1:] == (x.size(2), 1) else x.contiguous()
    return x, x.stride(0)
