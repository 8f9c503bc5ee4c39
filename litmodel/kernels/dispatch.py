"""Let a fast operation stand in for lines of the source, but only while it computes what they say.

Each method of `Kernels` returns an operation's result, or None, and then the source's own lines run. It is None if

    by structure    a module or method that the operation would skip is hooked or overridden;
    by source       a function that it would skip has been edited since it was checked (source.py);
    by value        on first use at these shapes it cannot be built, or differs from the source (probes/).

The last two give a note, or an error if those kernels were asked for by name.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from litmodel.errors import LitModelError
from litmodel.kernels import source
from litmodel.kernels.backends import OPERATIONS, TITLES, backends_for, look_up, why_unavailable
from litmodel.kernels.cpu.launchers import DOT_ROWS, FEW_ROWS
from litmodel.kernels.low_rank import Recipes

if TYPE_CHECKING:
    from litmodel.engine.lora_manager import StackedLoRA
    from litmodel.model import GPT, Batch, Rope
    from litmodel.sampling import SamplingMetadata

_faults: dict[tuple, str | None] = {}  # what each probe found
_stepped_aside = Counter[str]()  # by operation
_noted: set[str] = set()


class Kernels:
    """The fast operations for one call of a model. With no back ends there are none, and only the source runs."""

    def __init__(self, backends: tuple[str, ...] = (), required: str | None = None) -> None:
        self.backends, self._required = backends, required
        self._edits: dict[str, str | None] = {}
        self._recipes: Recipes | None = None  # of the block that is being trained

    @staticmethod
    def choose(choice: str, device: torch.device) -> "Kernels":
        """From the value of `GPT.kernels`."""
        if is_being_transformed():
            return _NoKernels()
        backends = backends_for(choice, device)
        if device.type == "cpu" and torch.is_autocast_enabled("cpu"):  # the CPU kernels would ignore it
            backends = tuple(backend for backend in backends if backend != "native")
        return Kernels(backends, required=choice)

    def uses(self, backend: str, device: torch.device) -> bool:
        return backend in self.backends and why_unavailable(backend, device.type) is None

    def block(self, block: nn.Module, x: Tensor, batch: "Batch") -> Tensor | None:
        """A whole block, for one token. In training the block's own lines run, and this starts to follow them."""
        if "triton" not in self.backends:
            return None
        self._recipes = Recipes(block) if torch.is_grad_enabled() else None
        if self._recipes is None and batch.decoding and len(x) == 1 and self.uses("triton", x.device):
            return look_up("block.decode")(block, x, batch)
        return None

    def rope_tables(self, gpt: "GPT", input_pos: Tensor, length: Tensor) -> "tuple[Rope, Rope] | None":
        config = gpt.config
        if "triton" not in self.backends or config.rope_scaling == "longrope" or input_pos.is_floating_point():
            return None

        def table(frequencies: Tensor, magnitude: float) -> "Rope | None":
            shapes = len(frequencies), magnitude
            return self.run("rope_tables", shapes, gpt.activation, input_pos, frequencies, magnitude)

        inv_freq, _, inv_freq_local = gpt.rope_bits.view(torch.float32)
        if not len(inv_freq) or isinstance(config.rope_magnitude, Tensor):
            return None
        rope = local_rope = table(inv_freq, config.rope_magnitude)
        if config.rope_local_base:
            local_rope = table(inv_freq_local[: config.local_rope_size // 2], 1.0)
        return (rope, local_rope) if rope and local_rope else None

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        shapes = rows_like(x), *weight.shape, weight.dtype, bias is not None
        return self.run("matmul", shapes, x, weight, bias)

    def norm(self, x: Tensor, norm: Any) -> Tensor | None:
        if norm.bias is not None or x.ndim not in (2, 3):  # LayerNorm has no kernel
            return None
        settings = norm.config.norm_eps, norm.config.norm_plus_one
        y = self.run("norm", (x.shape[1:], norm.weight.dtype, *settings), x, norm.weight, *settings)
        if self._recipes and y is not None:
            self._recipes.note(y, "norm", (x, norm.weight), settings)
        return y

    def add_norm(self, x: Tensor, change: Tensor, norm: Any) -> tuple[Tensor, Tensor] | None:
        if not source.is_stock(norm, "model.Norm.forward") or source.is_hooked(norm):
            return None
        if norm.bias is not None or change.shape != x.shape:
            return None
        settings = norm.config.norm_eps, norm.config.norm_plus_one
        both = self.run("add_norm", (x.shape[1:], norm.weight.dtype, *settings), x, change, norm.weight, *settings)
        if self._recipes and both is not None:
            residual, y = both
            self._recipes.note(y, "norm", (residual, norm.weight), settings)
        return both

    def rope(
        self, q: Tensor, k: Tensor, v: Tensor, rope: "Rope | None", interleaved: bool, layer: int, batch: "Batch"
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        cache = batch.kv_cache
        buffers = None if cache is None else (cache.k[layer], cache.v[layer])
        if buffers and (not source.is_stock(cache, "model.KVCache.write") or _needs_grad([q, k, v, *buffers])):
            return None
        if _needs_grad(list(rope or ())):  # the kernels have no gradient for the angles, nor through a cache
            return None
        shapes = _heads(q, k), rope[0].size(-1) if rope else 0, interleaved, buffers and buffers[0].dtype
        return self.run("rope", shapes, q, k, v, rope, interleaved, buffers, batch.cache_slots)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        batch: "Batch",
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor | None:
        cache, paged = batch.kv_cache, batch.kv_cache is not None and batch.page_table is not None
        if paged and not source.is_stock(cache, "model.KVCache.slots"):
            return None
        if cache is not None and not source.is_stock(cache, "model.KVCache.key_positions"):
            # The kernels take a slot's number for its position. That does no harm if a query sees every filled slot.
            if paged or window or not batch.decoding:
                return None
            n_filled = batch.input_pos_maxp1.clamp(max=cache.row_length)
            batch = replace(batch, input_pos=n_filled - 1, input_pos_maxp1=n_filled)
        if isinstance(scale, Tensor) or isinstance(softcap, Tensor) or q.size(-1) != v.size(-1):
            return None
        shapes = _heads(q, k), k.dtype, cache is not None, k.size(2) if paged else None, scale, window, softcap
        rule = {"scale": scale, "window": window, "softcap": softcap}
        return self.run(
            "decode" if batch.decoding else "prefill", (*shapes, sinks is not None, k is v), q, k, v, sinks, batch, rule
        )

    def activation(self, gate_up: Tensor, name: str, function: Callable[[Tensor], Tensor]) -> Tensor | None:
        y = self.run("activation", (gate_up.size(-1), name, function), gate_up, name)
        if self._recipes and y is not None:
            self._recipes.note(y, "activation", (gate_up,), (name,))
        return y

    def low_rank(self, layer: nn.Module, y: Tensor, x: Tensor, A: Tensor, B: Tensor, scale: float) -> Tensor | None:
        """LoRA's sum, in training. y is what the frozen layer has just made, and may be overwritten."""
        if self._recipes is None or layer not in self._recipes.layers:
            return None
        if x.dtype != y.dtype or y._is_view() or isinstance(scale, Tensor):
            return None
        return self.run("low_rank", (), y, x, A, B, scale, self._recipes.find(x))

    def cross_entropy(
        self, gpt: "GPT", x: Tensor, batch: "Batch", targets: Tensor, chunk: int, reduction: str, temperature: float
    ) -> Tensor | None:
        """The loss of `gpt.predict(x, batch) / temperature`."""
        head, softcap = gpt.lm_head, gpt.config.logit_softcap
        if not (source.is_stock(gpt, "model.GPT.predict") and source.is_stock(head, "model.Linear.forward")):
            return None
        if source.is_hooked(head) or head.quantized is not None:
            return None
        is_half = x.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
        if is_half and "triton" not in self.backends:  # the fallback would widen the head for every chunk
            return None
        shapes = head.out_features, head.bias is not None, softcap, reduction
        for kernel in self._candidates("cross_entropy", shapes, [x, head.weight]):
            x = gpt.ln_f(x, batch)
            bias: Tensor | None = head.bias
            softcap = softcap and softcap / temperature
            if (divisor := temperature / gpt.config.logit_scale) != 1:  # to divide these two is to divide the logits
                x, bias = x / divisor, None if bias is None else bias / divisor
            return kernel(x, head.weight, bias, targets, softcap, chunk, reduction)
        return None

    def multi_lora(self, y: Tensor, x: Tensor, stack: "StackedLoRA", adapter_ids: Tensor) -> Tensor | None:
        if _needs_grad([y, x]) or x.dtype != stack.A.dtype:
            return None
        shapes = rows_like(x), x.size(1), y.size(1)
        factors = stack.A, stack.B, stack.table
        return self.run("multi_lora", shapes, y, x, *factors, adapter_ids, max(stack.ranks.values()))

    def sampler(self, logits: Tensor, settings: "SamplingMetadata", positions: Tensor) -> Tensor | None:
        by_row = settings.temperature, settings.top_k, settings.top_p, settings.min_p, settings.seed, positions
        return self.run("sampler", (logits.size(1),), logits.detach(), *by_row)

    def fused_sampler(
        self,
        logits: Tensor,
        settings: "SamplingMetadata",
        positions: Tensor,
        seen: Tensor | None,
        steered: Tensor | None,
    ) -> tuple[Tensor, Tensor] | None:
        """The penalty, the sampler and the chosen tokens' log-probabilities."""
        given = [x for x in (logits, seen, steered) if x is not None]
        if "triton" not in self.backends or _needs_grad(given) or any(x.shape != logits.shape for x in given):
            return None
        shapes = logits.size(1), seen is not None, None if steered is None else steered.dtype
        by_row = settings.temperature, settings.top_k, settings.top_p, settings.min_p, settings.seed, positions
        return self.run("fused_sampler", shapes, logits, steered, seen, settings.repetition_penalty, *by_row)

    def run(self, name: str, shapes: tuple, *arguments: Any) -> Any:
        """The result from the first back end that takes these arguments. `shapes` is what its probe is given."""
        if self.backends:
            for kernel in self._candidates(name, shapes, list(_tensors(arguments))):
                if (result := kernel(*arguments)) is not None:
                    return result
        return None

    def _candidates(self, name: str, shapes: tuple, tensors: list[Tensor]) -> Iterator[Callable[..., Any]]:
        """The operation's functions that may be used."""
        x, grad = tensors[0], _needs_grad(tensors)
        # A kernel takes addresses, so a tensor subclass, such as a sharded weight, is left to PyTorch.
        if any(type(each) not in (Tensor, nn.Parameter) or each.device != x.device for each in tensors):
            return
        for backend in self.backends:
            if backend not in OPERATIONS[name].functions or (grad and backend == "native"):
                continue
            if fault := self._fault(name, backend, (x.device, x.dtype, grad, shapes)):
                if backend == self._required and not OPERATIONS[name].optional:
                    raise LitModelError(f"{fault} With kernels=auto, PyTorch takes its place.")
                _stepped_aside[name] += 1
                note_once(f"{fault} PyTorch runs instead.")
            else:
                yield OPERATIONS[name].function(backend)

    def _fault(self, name: str, backend: str, probe: tuple) -> str | None:
        """Why this back end's operation must step aside, if it must."""
        device, key = probe[0], f"{backend} {name}"
        if reason := why_unavailable(backend, device.type):
            return f"The {TITLES[backend]} kernels cannot run: {reason}."
        if key not in self._edits:
            self._edits[key] = source.first_change(key, OPERATIONS[name].reference)
        if edited := self._edits[key]:
            return f"The {name} kernel steps aside: {source.describe_edit(edited)}."
        if (name, backend, probe) not in _faults and device.type != "meta":  # meta tensors have no values to compare
            from litmodel.kernels.probes import find_fault  # it imports the source, which imports this file

            fault = find_fault(name, backend, *probe)
            _faults[name, backend, probe] = fault and f"The {TITLES[backend]} {name} kernel steps aside: {fault}."
        return _faults.get((name, backend, probe))


class _NoKernels(Kernels):
    """Declines every operation without a look at its arguments, whose sizes torch.compile may not know."""

    def _decline(self, *arguments: Any) -> None:
        return None

    block = rope_tables = matmul = norm = add_norm = rope = attention = _decline  # type: ignore[assignment]
    activation = low_rank = cross_entropy = multi_lora = sampler = fused_sampler = _decline  # type: ignore[assignment]


class Declined(Exception):
    """A kernel does not take these inputs."""


class Unchecked(Kernels):
    """One back end, for the checks themselves. If it would leave the work to the source, they must not be misled."""

    def __init__(self, backend: str) -> None:
        super().__init__((backend,))

    def _fault(self, name: str, backend: str, probe: tuple) -> None:
        return None

    def run(self, name: str, shapes: tuple, *arguments: Any) -> Any:
        if (result := super().run(name, shapes, *arguments)) is None:
            raise Declined(f"the {TITLES[self.backends[0]]} {name} kernel does not take these inputs")
        return result


def times_stepped_aside(*names: str) -> int:
    """How many calls of these operations, in this process so far, have found that a kernel cannot be used."""
    return sum(_stepped_aside[name] for name in names)


def note_once(message: str) -> None:
    if message not in _noted:
        _noted.add(message)
        warnings.warn(message, stacklevel=1)


def is_being_transformed() -> bool:
    """torch.compile, tracing, torch.func and forward-mode gradients follow PyTorch's operations, and not a kernel."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def _tensors(arguments: tuple) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, tuple):
            yield from _tensors(argument)


def _needs_grad(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def rows_like(x: Tensor) -> int:
    """A matmul takes its route by the number of rows. This is a number that takes the same route as that of x."""
    if x.is_cpu:
        # Up to so many rows -> a few that go the same way.
        routes = {1: 1, 2: 2, 3: 3, 4: 4, 6: 5, 8: 7, DOT_ROWS: 11, FEW_ROWS: 35}
        return next((few for most, few in routes.items() if len(x) <= most), FEW_ROWS + 1)
    return next((rows for rows in (1, 3, 16, 64, 128, 256) if len(x) <= rows), 257)


def _heads(q: Tensor, k: Tensor) -> tuple[int, int, int]:
    return q.size(1), k.size(1), q.size(2)
