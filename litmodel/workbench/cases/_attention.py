"""What the cases of the prefill and decode kernels share."""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.probes import batch_with
from litmodel.model import Batch, KVCache, attention
from litmodel.workbench.case import Draw, Function, Problem, Tolerance

Heads = tuple[int, int, int]  # n_head, n_query_groups, head_size

GPT_OSS: dict[str, Any] = {"heads": (64, 8, 64), "window": 128, "sinks": True}
GEMMA_4 = 16, 2, 512  # the layers without a window, in the 26B
DEEPSEEK = 16, 1, 576  # the latent attention of DeepSeek-V2-Lite, on a cache

# The weights and the result are each rounded once, and the backward pass also reads that rounded result. A row that
# sees few keys is far larger than the rest, so it is the largest values that set the scale.
TOLERANCE = Tolerance(forward=1, backward=1.5, scale=lambda exact: exact.abs().max() / 2)


class Where(NamedTuple):
    """Where a batch's tokens are, in the order that `prefill_attention` takes."""

    cu_seqlens: Tensor
    input_pos: Tensor
    input_pos_maxp1: Tensor
    page_table: Tensor | None

    @staticmethod
    def of(draw: Draw, new: list[int], lengths: list[int], page_table: Tensor | None = None) -> "Where":
        """Each sequence's `new` tokens are the last of its `lengths`."""
        positions = [p for n, length in zip(new, lengths, strict=True) for p in range(length - n, length)]
        return Where(draw.ints([0, *accumulate(new)]), draw.ints(positions), draw.ints(lengths), page_table)

    def batch(self, k: Tensor, kernels: Kernels) -> Batch:
        new = self.cu_seqlens.diff()
        sequence_ids = torch.arange(len(new), device=new.device).repeat_interleave(new)
        kv_cache = KVCache([k], [k]) if k.ndim == 4 else None
        decoding = kv_cache is not None and bool((new == 1).all())
        return batch_with(kernels, kv_cache=kv_cache, sequence_ids=sequence_ids, decoding=decoding, **self._asdict())


def through_the_model(kernels: Kernels, where: Where, rule: dict[str, Any]) -> Function:
    """`model.attention`, as a function of q, k, v and any sinks."""
    batch = cache(lambda k: where.batch(k, kernels))  # made in a benchmark's warm-up, and not charged to it
    return lambda q, k, v, sinks=None: attention(q, k, v, batch(k), sinks=sinks, **rule)


def draw_sinks(draw: Draw, heads: Heads, wanted: bool) -> list[Tensor]:
    """One more input, or none. They are large enough to take a fair share of the weight from a hundred keys."""
    return [3 + draw.normal(heads[0]).float()] if wanted else []  # a load of 2 bytes would look like lost alignment


def with_keys_as_values(problem: Problem) -> Problem:
    """The same problem with one tensor for both, as latent attention has it."""

    def of_two(function: Function) -> Function:
        return lambda q, latents: function(q, latents, latents)

    q, k, _ = problem.inputs
    return Problem((q, k), of_two(problem.kernel), of_two(problem.reference), problem.work, tolerance=TOLERANCE)


def fused_qkv(draw: Draw, n_tokens: int, heads: Heads) -> tuple[Tensor, ...]:
    """Slices of one tensor, as the model's fused layer makes them."""
    n_head, n_groups, head_size = heads
    return draw.normal(n_tokens, n_head + 2 * n_groups, head_size).split([n_head, n_groups, n_groups], dim=1)


def filled_cache(
    draw: Draw, lengths: list[int], heads: Heads, page_size: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """k, v and any page table. Unused slots hold NaN, pages are shuffled, and unused entries point far outside."""
    _, n_groups, head_size = heads
    row_length = page_size or max(lengths) + 16
    counts = [math.ceil(length / row_length) for length in lengths]
    rows = (torch.randperm(sum(counts)) if page_size else torch.arange(len(lengths))).split(counts)
    kv = draw.cache(2, sum(counts), n_groups, row_length, head_size)
    table = torch.full((len(lengths), max(counts) + 1), 2**30)
    for sequence, (own, length) in enumerate(zip(rows, lengths, strict=True)):
        table[sequence, : len(own)] = own
        kv[:, int(own[-1]), :, (length - 1) % row_length + 1 :] = math.nan
    return kv[0], kv[1], draw.ints(table, torch.int32) if page_size else None


def sdpa_baselines(arrange: Callable[..., tuple[Tensor, ...]], is_causal: bool) -> dict[str, Function]:
    """SDPA's fast back ends. `arrange` turns our q, k and v into (sequences, heads, tokens, head_size) each."""

    def run(backend: SDPBackend, *inputs: Tensor) -> Tensor:
        q, k, v = arrange(*inputs)
        with sdpa_kernel(backend):
            y = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)
        return y.transpose(1, 2)

    backends = {"SDPA flash": SDPBackend.FLASH_ATTENTION, "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION}
    return {name: partial(run, backend) for name, backend in backends.items()}
