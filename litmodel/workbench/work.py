"""The least that a call must read, write and compute, from its real arguments. The profile sets that against the peaks.

Most operations read each tensor once and write each result once, and need nothing here. The others say what they do
under `@f.work`, as one of yours may.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from litmodel.kernels.attention import head_size_of
from litmodel.kernels.cross_entropy import head_cross_entropy
from litmodel.layers.experts import run_experts
from litmodel.layers.latent_attention import layer_matrix
from litmodel.lora import add_low_rank
from litmodel.model import GPT, Batch, Linear, Rope, attention, linear, rotate_and_cache
from litmodel.ops import Work
from litmodel.ops.arguments import tensors_in
from litmodel.ops.observing import Call
from litmodel.quantize import Quantized, input_gradient, quantized_linear

Passes = tuple[Work, Work]  # forward and backward


def work_of(call: Call, result: Any) -> Passes:
    """Unless it is told otherwise, a backward pass does twice the work: it has a gradient for each of two operands."""
    if call.op.count_work:
        with torch.no_grad():
            work = call.op.count_work(*call.arguments)
    else:  # a batch is left out, as it holds the whole cache
        given = [each for each in call.arguments if isinstance(each, Tensor | tuple | list | nn.Module)]
        work = Work(bytes=_bytes(given, result))
    return (work, Work(2 * work.bytes, 2 * work.flops)) if isinstance(work, Work) else work


def _bytes(*values: Any) -> int:
    return sum(x.nbytes for x in tensors_in(values))


def _product(x: Tensor, weight: Any, n_outputs: int) -> Passes:
    """x Wᵀ. The backward pass has one such product for each of the two that needs a gradient."""
    n_rows = x.shape[:-1].numel()
    n_bytes = x.nbytes + _bytes(weight) + n_rows * n_outputs * x.element_size() if n_rows else 0
    flops = 2 * x.numel() * n_outputs
    n_products = x.requires_grad + any(each.requires_grad for each in tensors_in(weight))
    return Work(n_bytes, flops), Work(n_products * n_bytes, n_products * flops)


@linear.work
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Passes:
    return _product(x, weight, len(weight))


@quantized_linear.work
def _quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Passes:
    return _product(x, weight, weight.out_features)


@input_gradient.work
def _input_gradient(dy: Tensor, weight: Quantized) -> Passes:
    return _product(dy, weight, weight.in_features)


@layer_matrix.work
def _layer_matrix(*_: Any) -> Work:
    """It can hand the weight back unread."""
    return Work()


@add_low_rank.work
def _add_low_rank(y: Tensor, x: Tensor, A: Tensor, B: Tensor, scale: float) -> Work:
    return Work(y.nbytes + _bytes(y, x, A, B), 2 * len(x) * (A.numel() + B.numel()))


@head_cross_entropy.work
def _head_cross_entropy(model: GPT, x: Tensor, *_: Any) -> Passes:
    """Its kernels make the gradients in the forward pass."""
    forward, backward = _product(x, model.lm_head, model.config.vocab_size)
    return Work(_bytes(x, model.lm_head), forward.flops + backward.flops), Work()


@rotate_and_cache.work
def _rotate_and_cache(
    q: Tensor, k: Tensor, v: Tensor, rope: Rope | None, interleaved: bool, layer: int, batch: Batch
) -> Passes:
    """Of the cache, it touches only the new tokens' slots."""
    moved = [q, k] if rope else []
    moved += [k, v] if batch.kv_cache is not None else []
    work = Work(bytes=2 * _bytes(moved) + _bytes(rope))
    return work, work


@attention.work
def _attention(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scale: float, window: int | None, *_: Any) -> Passes:
    """Of the cache, only the filled slots within the window count. A `mask_mod` is taken to hide nothing."""
    n_keys = n_pairs = 0
    for span in batch.spans:
        n_filled = min(span.input_pos_maxp1 or 0, len(span.key_pos))
        n_seen = [int(min(position + 1, n_filled, window or math.inf)) for position in span.positions]
        n_keys += min(n_filled, n_seen[0] + len(n_seen) - 1)  # each query after the first sees one new key
        n_pairs += sum(n_seen)
    stored = [k] if k.data_ptr() == v.data_ptr() else [k, v]  # in latent attention, the keys are the values too
    n_bytes = 2 * q.nbytes + n_keys * sum(x.size(1) * x.size(-1) * x.element_size() for x in stored)
    flops = 2 * n_pairs * q.size(1) * (q.size(-1) + head_size_of(v))
    return Work(n_bytes, flops), Work(2 * n_bytes, flops * 5 // 2)  # the backward pass has five products for those two


@run_experts.work
def _run_experts(experts: nn.ModuleList, x: Tensor, weights: Tensor, chosen: Tensor, batch: Batch) -> Passes:
    """Only the experts that some token chose are read. The kernels take only frozen ones."""
    layers = [each for each in experts[0].modules() if isinstance(each, Linear)]
    n_weights = sum(layer.in_features * layer.out_features for layer in layers)
    work = Work(len(chosen.unique()) * _bytes(experts[0]) + 2 * x.nbytes, 2 * chosen.numel() * n_weights)
    return work, work
