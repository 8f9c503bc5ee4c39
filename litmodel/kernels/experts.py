"""All of a layer's experts in one operation: when it may stand in for the loop in layers/experts.py.

The kernels are grouped_matmul.py and cpu/experts.c. They find an expert's weights by its number, so the weights are
stacked (stacking.py) in the first call that can use a kernel, and again in the first call after any of them has moved.
"""

import math
import weakref
from itertools import repeat
from operator import call
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from litmodel.kernels import quantized, source
from litmodel.kernels.backends import look_up
from litmodel.kernels.dispatch import Kernels, note_once
from litmodel.kernels.quantized import Layout
from litmodel.kernels.stacking import stack_in_place

_SETTINGS = "config", "merged", "disabled", "layout"  # the plain attributes that an inspection reads
_METHODS = "__call__", "forward", "matmul", "dequantize"  # and the methods

_inspected: weakref.WeakKeyDictionary[nn.ModuleList, "_Inspection"] = weakref.WeakKeyDictionary()


class StackedLinear(NamedTuple):
    """The same linear layer of every expert. Each tensor's first axis is the expert."""

    weight: Tensor  # (n_expert, out_features, in_features), or the codes of a format in quantize.py
    bias: Tensor | None = None
    scales: Tensor | None = None
    layout: Layout | None = None
    input_order: Tensor | None = None  # for GPTQ's act-order: column k of an expert's W meets this input

    @property
    def shape(self) -> tuple[int, int, int]:
        n_expert, out_features, width = self.weight.shape
        return n_expert, out_features, self.layout.in_features if self.layout else width


class Storage(NamedTuple):
    """What the probe must know of a `StackedLinear`, besides its shape."""

    format: torch.dtype | Layout
    bias: torch.dtype | None
    has_input_order: bool


class Activation(NamedTuple):
    name: str  # one of `ACTIVATIONS`, or "clamped" for `ClampedMLP`
    gated: bool
    limit: float = math.inf
    alpha: float = 1.0


def run(
    kernels: Kernels, experts: nn.ModuleList, x: Tensor, weights: Tensor, chosen: Tensor, functions: dict[str, Any]
) -> Tensor | None:
    """`functions` is `ACTIVATIONS`, so that one which is swapped in gets a probe of its own."""
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
    if not (kernels.uses("triton", x.device) or (kernels.uses("native", x.device) and not needs_grad)):
        return None
    if type(experts) is not nn.ModuleList or hasattr(experts, "_is_fsdp_managed_module"):  # FSDP owns their memory
        return None
    if (inspection := _inspect(experts)) is None:
        return None
    if (gate_up := inspection.gate_up.stack()) is None or (down := inspection.down.stack()) is None:
        return None
    activation = _activation_of(experts[0])
    _, n_embd, size = down.shape
    if gate_up.shape[1:] != (size * (1 + activation.gated), n_embd) or x.shape[1:] != (n_embd,):
        return None
    if chosen.ndim != 2 or not chosen.shape == weights.shape == (len(x), chosen.size(1)):
        return None

    inputs = x
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        inputs = x.to(torch.get_autocast_dtype(x.device.type))
    height = _tile_height(chosen, gate_up)
    stored = _storage_of(gate_up), _storage_of(down)
    shapes = height, chosen.size(1), n_embd, size, stored, activation, functions.get(activation.name)
    y = kernels.run("experts", shapes, inputs, weights, chosen.long(), gate_up, down, activation, height)
    return None if y is None else y.to(x.dtype)


def with_triton(*arguments: Any) -> Tensor:
    return look_up("grouped_matmul.mix_experts")(*arguments)


def with_native(*arguments: Any) -> Tensor | None:
    return look_up("cpu.experts.mix_experts")(*arguments)


def _tile_height(chosen: Tensor, linear: StackedLinear) -> int:
    """How many of an expert's tokens share one reading of its weights. Few experts should need a second tile."""
    average = chosen.numel() / len(linear.weight)
    if len(chosen) == 1 or (linear.layout is not None and average <= 0.5):  # codes are quicker to unpack for one row
        return 1
    return next((height for height in (16, 64) if 2 * average <= height), 128)


def _activation_of(mlp: Any) -> Activation:
    config = mlp.config
    if type(mlp).__name__ == "ClampedMLP":
        return Activation("clamped", True, float(config.swiglu_limit or math.inf), float(config.swiglu_alpha))
    return Activation(config.activation, config.gated_mlp)


def _storage_of(linear: StackedLinear) -> Storage:
    bias = None if linear.bias is None else linear.bias.dtype
    return Storage(linear.layout or linear.weight.dtype, bias, linear.input_order is not None)


class _Linears(NamedTuple):
    """Where the tensors of a `StackedLinear` are kept. It holds none, so a weight that is replaced can be freed."""

    places: dict[str, tuple[str, list[dict]]]  # by field: the tensor's name, and each expert's table that has it
    layout: Layout | None

    def stack(self) -> StackedLinear | None:
        """None if any of them needs a gradient, or they cannot be stacked."""
        stacks: dict[str, Any] = {}
        for field, (name, tables) in self.places.items():
            tensors: list[Any] = list(map(dict.get, tables, repeat(name)))
            if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors):
                return None
            if (stack := stack_in_place(tensors)) is None:
                return None
            stacks[field] = stack
        return StackedLinear(**stacks, layout=self.layout)


class _Inspection:
    """A layer's experts, which were found to be stock.

    There may be thousands of modules, too many to inspect in every call. So this keeps an outline of them that is quick
    to draw again, and that a new hook, class, method, submodule or setting would change.
    """

    def __init__(self, experts: nn.ModuleList, gate_up: _Linears, down: _Linears) -> None:
        self.gate_up, self.down = gate_up, down
        modules, owner = list(experts.modules()), weakref.ref(experts)

        def forget(_: object) -> None:
            """A module was replaced, and the tables below must not keep its weights alive."""
            if (experts := owner()) is not None:
                _inspected.pop(experts, None)

        self._modules = [weakref.ref(module, forget) for module in modules]
        self._classes = list(set(map(type, modules)))
        self._sized: list[dict] = [experts._modules, *map(vars, modules)]
        self._sized += [module._parameters for module in modules if module._parameters]
        watched: list[tuple[dict, str]] = [(each._modules, name) for each in modules for name in each._modules]
        watched += [(vars(each), name) for each in modules for name in _SETTINGS if name in vars(each)]
        self._tables, self._names = zip(*watched, strict=True)
        self._outline = self._draw_outline()

    def still_holds(self) -> bool:
        return self._draw_outline() == self._outline

    def _draw_outline(self) -> tuple:
        return (
            RemovableHandle.next_id,  # it counts every hook that is ever registered
            [getattr(kind, name, None) for kind in self._classes for name in _METHODS],
            list(map(type, map(call, self._modules))),
            list(map(len, self._sized)),
            list(map(id, map(dict.get, self._tables, self._names))),
        )


def _inspect(experts: nn.ModuleList) -> _Inspection | None:
    """None unless the experts are all the same stock MLP, with no hooks."""
    if (known := _inspected.get(experts)) is not None and known.still_holds():
        return known
    _inspected.pop(experts, None)
    mlps: list[Any] = list(experts)
    if not any(_are_stock(mlps, forward) for forward in ("model.MLP.forward", "layers/experts.ClampedMLP.forward")):
        return None
    if not mlps or any(mlp.config is not mlps[0].config for mlp in mlps):
        return None
    gate_up, down = _locate([mlp.gate_up for mlp in mlps]), _locate([mlp.down for mlp in mlps])
    if gate_up is None or down is None:
        return None
    _inspected[experts] = inspection = _Inspection(experts, gate_up, down)
    return inspection


def _locate(linears: list[Any]) -> _Linears | None:
    """The tensors of the same linear layer of every expert, if those layers are stock."""
    for linear in linears:
        has_idle_lora = _are_stock([linear], "lora.Linear.forward") and (linear.merged or linear.disabled)
        if not (has_idle_lora or _are_stock([linear], "model.Linear.forward")):
            return None
    places = {"bias": _place("bias", linears)} if any(linear.bias is not None for linear in linears) else {}
    matrices = [linear.quantized for linear in linears]
    if not any(matrices):
        return _Linears(places | {"weight": _place("weight", linears)}, None)

    if _are_stock(matrices, "quantize.ActOrder.forward"):
        places["input_order"] = _place("order", matrices)
        matrices = [matrix.sorted for matrix in matrices]
    if not all(map(_is_packed, matrices)) or len({matrix.layout for matrix in matrices}) > 1:
        note_once("Some quantised experts are edited, or not all stored alike, so they run one by one.")
        return None
    places |= {"weight": _place("codes", matrices), "scales": _place("scale_bits", matrices)}
    return _Linears(places, matrices[0].layout)


def _are_stock(modules: list[Any], forward: str) -> bool:
    """Whether all are of the very class that has this `forward`, and run nothing else."""
    return all(
        source.is_stock(each, forward) and "forward" in vars(type(each)) and not source.is_hooked(each)
        for each in modules
    )


def _is_packed(matrix: Any) -> bool:
    inherited = "quantize.Quantized.forward", "quantize.Quantized.matmul"
    is_stock = quantized.is_stock(matrix) and all(source.is_stock(matrix, method) for method in inherited)
    return is_stock and "dequantize" in vars(type(matrix)) and not source.is_hooked(matrix)


def _place(name: str, modules: list[nn.Module]) -> tuple[str, list[dict]]:
    def table_of(module: nn.Module) -> dict:
        return next((table for table in (module._parameters, module._buffers) if name in table), vars(module))

    return name, list(map(table_of, modules))
