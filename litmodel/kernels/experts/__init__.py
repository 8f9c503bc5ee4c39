"""All of a layer's experts in one operation: when it may stand in for the loop in layers/experts.py.

The kernels find an expert's weights by its number, so the weights are stacked (stacking.py). There may be thousands of
modules, too many to inspect in every call, so what was found is kept until their `Watcher` sees a change.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from litmodel import lora, quantize
from litmodel.kernels.activation import KINDS
from litmodel.kernels.experts.stacking import stack_in_place
from litmodel.layers.experts import ClampedMLP, MixtureOfExperts
from litmodel.model import GPT, MLP, Batch, Linear
from litmodel.ops import is_stock
from litmodel.ops.backends import choice_for, current_scope, note_once, uses
from litmodel.ops.first_use import first_rows
from litmodel.ops.watcher import Watcher
from litmodel.quantize import Layout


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


@torch.no_grad()
def stack_experts(model: GPT) -> None:
    """Stack now what a kernel would stack in its first call, before a cache takes the memory that this needs."""
    if any(uses(backend, choice_for(model), model.device) for backend in ("native", "triton")):
        for layer in model.modules():
            if isinstance(layer, MixtureOfExperts):
                _find_operands(layer.experts)


def _find_operands(experts: nn.ModuleList) -> tuple[StackedLinear, StackedLinear, Activation] | None:
    if type(experts) is not nn.ModuleList or hasattr(experts, "_is_fsdp_managed_module"):  # FSDP owns their memory
        return None
    watcher = Watcher.of(experts)
    watcher.look()
    if not (linears := watcher.once(_inspect, lambda: _inspect(experts))):
        return None
    if torch.is_grad_enabled() and any(each.need_gradients() for each in linears):
        return None
    return watcher.once(_stack, lambda: _stack(experts, *linears))


def _stack(
    experts: nn.ModuleList, first: "_Linears", second: "_Linears"
) -> tuple[StackedLinear, StackedLinear, Activation] | None:
    if (gate_up := first.stack()) is None or (down := second.stack()) is None:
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

    def need_gradients(self) -> bool:
        tensors = (table.get(name) for name, tables in self.places.values() for table in tables)
        return any(getattr(each, "requires_grad", False) for each in tensors)

    def stack(self) -> StackedLinear | None:
        """None if they cannot be stacked."""
        stacks: dict[str, Any] = {}
        for field, (name, tables) in self.places.items():
            tensors: list[Any] = [table.get(name) for table in tables]
            if (stack := stack_in_place(tensors)) is None:
                return None
            stacks[field] = stack
        return StackedLinear(**stacks, layout=self.layout)


def _inspect(experts: nn.ModuleList) -> tuple[_Linears, ...]:
    """Their two linear layers. Nothing, unless the experts are all the same stock MLP, with no hooks."""
    mlps: list[Any] = list(experts)
    if set(map(type, mlps)) not in ({MLP}, {ClampedMLP}) or not is_stock(experts):
        return ()
    if any(mlp.config is not mlps[0].config for mlp in mlps):
        return ()
    gate_up, down = _locate([mlp.gate_up for mlp in mlps]), _locate([mlp.down for mlp in mlps])
    return () if gate_up is None or down is None else (gate_up, down)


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
