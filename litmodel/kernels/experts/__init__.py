"""All of a layer's experts in one operation: when it may stand in for the loop in layers/experts.py.

The kernels find an expert's weights by its number, so the weights are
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

from litmodel import lora, quantize
from litmodel.kernels.activation import KINDS
from litmodel.kernels.experts.stacking import stack_in_place
from litmodel.layers.experts import ClampedMLP
from litmodel.model import MLP, Batch, Linear
from litmodel.ops import is_stock
from litmodel.ops.backends import current_scope, note_once
from litmodel.ops.first_use import first_rows
from litmodel.quantize import Layout

_SETTINGS = "config", "merged", "disabled", "layout"  # the plain attributes that an inspection reads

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


class Activation(NamedTuple):
    name: str  # one of `ACTIVATIONS`, or "clamped" for `ClampedMLP`
    gated: bool
    limit: float = math.inf
    alpha: float = 1.0


def takes(experts: nn.ModuleList, x: Tensor, weights: Tensor, chosen: Tensor, batch: Batch) -> bool:
    if chosen.ndim != 2 or not chosen.shape == weights.shape == (len(x), chosen.size(1)):
        return False
    found = operands(experts)
    return found is not None and x.shape[1:] == (found[1].shape[1],)


def shrink(experts: nn.ModuleList, x: Tensor, weights: Tensor, chosen: Tensor, batch: Batch) -> tuple:
    """The tokens all go to the first expert or the last, so that the reference reads few weights."""
    chosen = first_rows(chosen) % 2 * (len(experts) - 1)
    return experts, first_rows(x), first_rows(weights), chosen, batch


def operands(experts: nn.ModuleList) -> Any:
    """Every expert's first linear layer, its second, and what lies between. None if a kernel cannot have them."""
    return current_scope().once((operands, experts, torch.is_grad_enabled()), _find_operands, experts)


def _find_operands(experts: nn.ModuleList) -> tuple[StackedLinear, StackedLinear, Activation] | None:
    if type(experts) is not nn.ModuleList or hasattr(experts, "_is_fsdp_managed_module"):  # FSDP owns their memory
        return None
    if (inspection := _inspect(experts)) is None:
        return None
    if (gate_up := inspection.gate_up.stack()) is None or (down := inspection.down.stack()) is None:
        return None
    activation, (_, n_embd, size) = _activation_of(experts[0]), down.shape
    is_known = activation.name == "clamped" or activation.name in KINDS
    return (
        (gate_up, down, activation)
        if is_known and gate_up.shape[1:] == (size * (1 + activation.gated), n_embd)
        else None
    )


def _activation_of(mlp: Any) -> Activation:
    config = mlp.config
    if type(mlp) is ClampedMLP:
        return Activation("clamped", True, float(config.swiglu_limit or math.inf), float(config.swiglu_alpha))
    return Activation(config.activation, config.gated_mlp)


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
            [kind.__call__ for kind in self._classes],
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
    if set(map(type, mlps)) not in ({MLP}, {ClampedMLP}) or not is_stock(experts):
        return None
    if any(mlp.config is not mlps[0].config for mlp in mlps):
        return None
    gate_up, down = _locate([mlp.gate_up for mlp in mlps]), _locate([mlp.down for mlp in mlps])
    if gate_up is None or down is None:
        return None
    _inspected[experts] = inspection = _Inspection(experts, gate_up, down)
    return inspection


def _locate(linears: list[Any]) -> _Linears | None:
    """The tensors of the same linear layer of every expert, if those layers are stock."""
    for linear in linears:
        has_idle_lora = type(linear) is lora.Linear and (linear.merged or linear.disabled)
        if not (has_idle_lora or type(linear) is Linear):
            return None
    places = {"bias": _place("bias", linears)} if any(linear.bias is not None for linear in linears) else {}
    matrices = [linear.quantized for linear in linears]
    if not any(matrices):
        return _Linears(places | {"weight": _place("weight", linears)}, None)

    if set(map(type, matrices)) == {quantize.ActOrder}:
        places["input_order"] = _place("order", matrices)
        matrices = [matrix.sorted for matrix in matrices]
    if not all(map(_is_packed, matrices)) or len({matrix.layout for matrix in matrices}) > 1:
        note_once("Some quantised experts are edited, or not all stored alike, so they run one by one.")
        return None
    places |= {"weight": _place("codes", matrices), "scales": _place("scale_bits", matrices)}
    return _Linears(places, matrices[0].layout)


def _is_packed(matrix: Any) -> bool:
    layout = getattr(matrix, "layout", None)
    return layout is not None and type(matrix) is getattr(quantize, quantize.FORMATS[layout.format].kind)


def _place(name: str, modules: list[nn.Module]) -> tuple[str, list[dict]]:
    def table_of(module: nn.Module) -> dict:
        return next((table for table in (module._parameters, module._buffers) if name in table), vars(module))

    return name, list(map(table_of, modules))
