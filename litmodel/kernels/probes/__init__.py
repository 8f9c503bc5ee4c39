"""The check on first use: a fast operation beside the source's own lines, on a few random rows of the model's shapes.

It is there to catch a kernel that is wrong on some device. `litmodel kernels check` is the finer test.
"""

import math
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel import model, sampling
from litmodel.config import Config
from litmodel.engine.lora_manager import StackedLoRA
from litmodel.kernels.backends import OPERATIONS, look_up
from litmodel.kernels.dispatch import Declined, Kernels, Unchecked

Heads = tuple[int, int, int]  # n_head, n_query_groups, head_size
Probe = tuple[list[Tensor], Callable[..., Any]]  # the inputs, and a function of some `Kernels` and those inputs

# A CPU kernel's code is the same for any number of outputs or of query groups, and the real numbers would take long.
_CPU_OUTPUTS = 37
_CPU_GROUPS = 2


class Random:
    """Draws from a generator of its own, so that a probe leaves the user's random numbers as they were."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).to(dtype or self.dtype)

    def ints(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def outputs(self, count: int) -> int:
        return min(count, _CPU_OUTPUTS) if self.device.type == "cpu" else count

    def heads(self, n_head: int, n_groups: int, head_size: int) -> Heads:
        kept = min(n_groups, _CPU_GROUPS) if self.device.type == "cpu" else n_groups
        return n_head // n_groups * kept, kept, head_size


def find_fault(
    name: str, backend: str, device: torch.device, dtype: torch.dtype, grad: bool, shapes: tuple
) -> str | None:
    """What is wrong with the operation, or None."""
    # This happens in the middle of a forward pass, whose autocast and activation checkpointing must not reach in here.
    plain_saving = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x)
    try:
        with torch.autocast(device.type, enabled=False), torch.set_grad_enabled(grad), plain_saving:
            make_probe = look_up(path) if (path := OPERATIONS[name].probe) else _PROBES[name]
            inputs, run = make_probe(Random(device, dtype), *shapes)
            exact = torch.float32 if device.type == "mps" else torch.float64
            theirs = [x.to(exact, copy=True) for x in inputs]
            ours = _results(partial(run, Unchecked(backend)), inputs, grad)
            error = max(map(_error, ours, _results(partial(run, Kernels()), theirs, grad)))
    except Declined:  # then it will decline the real inputs too
        return None
    except torch.OutOfMemoryError:
        raise
    except Exception as raised:
        return f"it cannot run on {device} ({describe(raised)})"
    if error > _tolerance(device, dtype):
        return f"on {device} it differs from the source, by {error:.2g} of the largest value"
    return None


def describe(error: Exception) -> str:
    """An error in one line. Triton's compiler wraps the cause in a listing of each function on the way to it."""
    cause: BaseException = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    last_line = (str(cause).strip().splitlines() or [""])[-1]
    return f"{type(cause).__name__}: {last_line.strip()}"


def batch_with(kernels: Kernels, **given: Any) -> model.Batch:
    """As much of a `Batch` as one operation reads."""
    empty: dict[str, Any] = {field.name: None for field in fields(model.Batch)}
    given["kernels"] = kernels
    return model.Batch(**empty | given)


def norm_with(weight: Tensor, eps: float, plus_one: bool) -> model.Norm:
    """An RMSNorm whose weight is this very tensor, so that a gradient reaches it."""
    config: Any = SimpleNamespace(norm="rms", norm_eps=eps, norm_plus_one=plus_one)
    norm = model.Norm(config, len(weight))
    del norm.weight
    vars(norm)["weight"] = weight
    return norm


def linear_with(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor, model.Batch], Tensor]:
    """Likewise a linear layer."""
    linear: Any = SimpleNamespace(weight=weight, bias=bias, quantized=None)
    return partial(model.Linear.forward, linear)


def _results(run: Callable[..., Any], inputs: list[Tensor], grad: bool) -> list[Tensor]:
    """The outputs, and with `grad` the gradients of the inputs too."""
    inputs = [x.requires_grad_(grad) for x in inputs]
    outputs = run(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if not grad:
        return outputs
    random = Random(inputs[0].device, torch.float32)
    upstream = [random.normal(*y.shape).to(y.dtype) for y in outputs]
    return [x.detach() for x in (*outputs, *torch.autograd.grad(outputs, inputs, upstream))]


def _error(ours: Tensor, exact: Tensor) -> float:
    if ours.shape != exact.shape or not exact.is_floating_point():
        return 0.0 if torch.equal(ours, exact) else math.inf
    return ((ours - exact).abs().max() / exact.abs().max()).nan_to_num(math.inf).item()


def _tolerance(device: torch.device, dtype: torch.dtype) -> float:
    """A few roundings. The user may have let PyTorch round the operands of its fp32 matmuls."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    matmul = backend.matmul
    if getattr(matmul, "fp32_precision", None) in ("tf32", "bf16"):
        dtype = torch.bfloat16
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def _matmul(random: Random, rows: int, out_features: int, in_features: int, stored: torch.dtype, bias: bool) -> Probe:
    weight = random.normal(random.outputs(out_features), in_features, dtype=stored)
    inputs = [random.normal(rows, in_features), weight] + [random.normal(len(weight))] * bias
    return inputs, lambda kernels, x, *parameters: linear_with(*parameters)(x, batch_with(kernels))


def _norm(random: Random, shape: tuple[int, ...], stored: torch.dtype, eps: float, plus_one: bool) -> Probe:
    inputs = [random.normal(3, *shape), random.normal(shape[-1], dtype=stored)]
    return inputs, lambda kernels, x, weight: norm_with(weight, eps, plus_one)(x, batch_with(kernels))


def _add_norm(random: Random, shape: tuple[int, ...], stored: torch.dtype, eps: float, plus_one: bool) -> Probe:
    def run(kernels: Kernels, x: Tensor, change: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return model.add_and_norm(x, change, norm_with(weight, eps, plus_one), batch_with(kernels))

    return [random.normal(3, *shape), random.normal(3, *shape), random.normal(shape[-1], dtype=stored)], run


def _rope(random: Random, heads: Heads, pairs: int, interleaved: bool, cached_as: torch.dtype | None) -> Probe:
    n_head, n_groups, head_size = random.heads(*heads)
    rope = (random.normal(3, 1, pairs), random.normal(3, 1, pairs)) if pairs else None
    slots = (random.ints([1, 0, 1]), random.ints([2, 1, 0])) if cached_as else ()
    buffers = [random.normal(2, n_groups, 16, head_size, dtype=cached_as) for _ in slots]

    def run(kernels: Kernels, qkv: Tensor, *buffers: Tensor) -> tuple[Tensor, ...]:
        cache = model.KVCache([buffers[0]], [buffers[1]]) if buffers else None
        batch = batch_with(kernels, kv_cache=cache, cache_slots=slots)
        q, k, v = qkv.split([n_head, n_groups, n_groups], dim=1)
        return model.rotate_and_cache(q, k, v, rope, interleaved, 0, batch)

    return [random.normal(3, n_head + 2 * n_groups, head_size), *buffers], run


def _rope_tables(random: Random, pairs: int, magnitude: float) -> Probe:
    config = Config(n_head=1, n_embd=2 * pairs, rope_magnitude=magnitude)
    rope_bits = model.rope_frequencies(config).view(torch.int32).to(random.device)
    input_pos = random.ints([0, 1, 1000, 1_000_003])

    def run(kernels: Kernels, activation: Tensor) -> tuple[Tensor, Tensor]:
        gpt: Any = SimpleNamespace(config=config, rope_bits=rope_bits, activation=activation, dtype=activation.dtype)
        return model.rope_tables(gpt, input_pos, input_pos, kernels)[0]

    return [random.normal(0)], run


def _attention(
    new: list[int], random: Random, heads: Heads, kv_dtype: torch.dtype, cached: bool, page_size: int | None, *rule: Any
) -> Probe:
    """Three sequences, with these many `new` tokens. If there is a cache, the first two have earlier tokens too."""
    n_head, n_groups, head_size = random.heads(*heads)
    lengths = [new[0] + 5, new[1] + 69, new[2]] if cached else new
    row_length = page_size or 80
    n_pages = math.ceil(max(lengths) / row_length)
    where = {
        "input_pos": random.ints([p for n, end in zip(new, lengths, strict=True) for p in range(end - n, end)]),
        "input_pos_maxp1": random.ints(lengths),
        "cu_seqlens": random.ints([0, *accumulate(new)]),
        "sequence_ids": random.ints([sequence for sequence, n in enumerate(new) for _ in range(n)]),
        "page_table": random.ints(range(3 * n_pages)).flip(0).view(3, n_pages) if page_size else None,
        "decoding": max(new) == 1,
    }
    kv_shape = (3 * n_pages, n_groups, row_length, head_size) if cached else (sum(new), n_groups, head_size)

    *rule_itself, has_sinks, k_is_v = rule

    def run(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        if k_is_v and cached and not v.requires_grad:  # the kernels then read the cache once
            v = k
        batch = batch_with(kernels, kv_cache=model.KVCache([k], [v]) if cached else None, **where)
        return model.attention(q, k, v, batch, *rule_itself, sinks=sinks)  # type: ignore[misc]

    inputs = [random.normal(sum(new), n_head, head_size), *random.normal(2, *kv_shape, dtype=kv_dtype)]
    return inputs + [random.normal(n_head)] * has_sinks, run


def _activation(random: Random, size: int, name: str, function: Callable[[Tensor], Tensor]) -> Probe:
    """`function` is among the shapes so that one which is swapped into `ACTIVATIONS` gets a probe of its own."""
    return [3 * random.normal(3, size)], lambda kernels, x: model.gated_activation(x, name, batch_with(kernels))


def _cross_entropy(random: Random, vocab_size: int, bias: bool, softcap: float | None, reduction: str) -> Probe:
    targets = random.ints([0, vocab_size // 2, vocab_size - 1])

    def run(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if kernels.backends:
            kernel = OPERATIONS["cross_entropy"].function(kernels.backends[0])
            return kernel(x, weight, bias, targets, softcap, 2, reduction)
        logits = model.soft_cap(linear_with(weight, bias)(x, batch_with(kernels)), softcap)
        return F.cross_entropy(logits, targets, reduction=reduction)

    return [random.normal(3, 16) / 4, random.normal(vocab_size, 16)] + [random.normal(vocab_size)] * bias, run


def _multi_lora(random: Random, rows: int, in_features: int, out_features: int) -> Probe:
    stack, adapter_ids = StackedLoRA(), random.ints(range(1, rows + 1)) % 3
    ranks = {1: 4, 2: 19}
    factors = {id: (random.normal(r, in_features), random.normal(r, out_features)) for id, r in ranks.items()}
    stack.stack(factors, n_ids=3)

    def run(kernels: Kernels, y: Tensor, x: Tensor, A: Tensor, B: Tensor) -> Tensor:
        stack.A, stack.B = A, B
        return stack.forward(y, x, batch_with(kernels, adapter_ids=adapter_ids))

    y, x = random.normal(rows, out_features), random.normal(rows, in_features) / in_features**0.5
    return [y, x, stack.A, stack.B], run


def _rows_to_sample(random: Random, vocab_size: int) -> tuple[Tensor, sampling.SamplingMetadata, Tensor]:
    """Few tokens are likely, so that rounding will not move a draw from one to the next."""
    rows: list[dict[str, Any]] = [
        {"temperature": 0},
        {},
        {"top_k": 5, "temperature": 4.0},
        {"top_p": 0.8, "min_p": 0.01},
    ]
    params = [sampling.SamplingParams(seed=seed, repetition_penalty=1.5, **row) for seed, row in enumerate(rows)]
    settings, positions = sampling.SamplingMetadata.of(params, random.device), random.ints(range(len(rows)))
    return 5 * random.normal(len(rows), vocab_size), settings, positions


def _sampler(random: Random, vocab_size: int) -> Probe:
    logits, settings, positions = _rows_to_sample(random, vocab_size)
    return [logits], lambda kernels, logits: sampling.choose(logits, settings, positions, kernels)


def _fused_sampler(random: Random, vocab_size: int, penalised: bool, steered_as: torch.dtype | None) -> Probe:
    logits, settings, positions = _rows_to_sample(random, vocab_size)
    seen = random.normal(*logits.shape) > 0 if penalised else None
    steered = logits.flip(1).to(steered_as) if steered_as else None

    def run(kernels: Kernels, logits: Tensor) -> Any:
        fast = kernels.fused_sampler(logits, settings, positions, seen, steered)
        return fast or sampling.sample(logits, settings, positions, seen, steered=steered)

    return [logits], run


_PROBES: dict[str, Callable[..., Probe]] = {
    "matmul": _matmul,
    "norm": _norm,
    "add_norm": _add_norm,
    "rope": _rope,
    "rope_tables": _rope_tables,
    "prefill": partial(_attention, [2, 11, 35]),
    "decode": partial(_attention, [1, 1, 1]),
    "activation": _activation,
    "cross_entropy": _cross_entropy,
    "multi_lora": _multi_lora,
    "sampler": _sampler,
    "fused_sampler": _fused_sampler,
}
