"""All of a layer's experts in one operation: when it may stand in for the loop in layers/experts.py.

The kernels are grouped_matmul.py and cpu/experts.c. They find an expert's weights by its number, so the weights are
stacked (stacking.py) in the first call that can use a kernel, and again in the first call after any of them has moved.
"""

import math
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from litmodel.kernels import source
from litmodel.kernels.backends import look_up
from litmodel.kernels.dispatch import Kernels
from litmodel.kernels.stacking import stack_in_place

_PLAIN, _CLAMPED = "model.MLP.forward", "layers/experts.ClampedMLP.forward"
_LINEAR, _LORA = "model.Linear.forward", "lora.Linear.forward"
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


class StackedLinear(NamedTuple):
    """The same linear layer of every expert."""

    weight: Tensor  # (n_expert, out_features, in_features)
    bias: Tensor | None  # (n_expert, out_features)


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
    mlps: list[Any] = list(experts)
    if (activation := _activation_of(mlps)) is None:
        return None
    if (gate_up := _stack(mlps, "gate_up")) is None or (down := _stack(mlps, "down")) is None:
        return None
    _, n_embd, size = down.weight.shape
    if gate_up.weight.shape[1:] != (size * (1 + activation.gated), n_embd) or x.shape[1:] != (n_embd,):
        return None
    if chosen.ndim != 2 or not chosen.shape == weights.shape == (len(x), chosen.size(1)):
        return None

    inputs = x
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        inputs = x.to(torch.get_autocast_dtype(x.device.type))
    stored = tuple((each.weight.dtype, each.bias is not None) for each in (gate_up, down))
    route = len(x) == 1, tile_height(chosen.numel(), len(mlps))
    shapes = route, chosen.size(1), n_embd, size, stored, activation, functions.get(activation.name)
    y = kernels.run("experts", shapes, inputs, weights, chosen.long(), gate_up, down, activation)
    return None if y is None else y.to(x.dtype)


def tile_height(n_pairs: int, n_expert: int) -> int:
    """How many of an expert's tokens share one reading of its weights. Few experts should need a second tile."""
    return next((height for height in (16, 64) if 2 * n_pairs <= height * n_expert), 128)


def with_triton(*arguments: Any) -> Tensor:
    return look_up("grouped_matmul.mix_experts")(*arguments)


def with_native(*arguments: Any) -> Tensor | None:
    return look_up("cpu.experts.mix_experts")(*arguments)


def _activation_of(mlps: list[Any]) -> Activation | None:
    """What lies between an expert's two linear layers, if all are the same stock MLP."""
    kinds = _stock_kinds(mlps, _PLAIN, _CLAMPED)
    if len(kinds) != 1:
        return None
    config = mlps[0].config
    if any(mlp.config is not config for mlp in mlps):
        return None
    if kinds == {_CLAMPED}:
        return Activation("clamped", True, float(config.swiglu_limit or math.inf), float(config.swiglu_alpha))
    return Activation(config.activation, config.gated_mlp)


def _stack(mlps: list[Any], name: str) -> StackedLinear | None:
    """The linear layers of this name, if all are stock and none needs a gradient."""
    linears = _each(mlps, "_modules", name)
    kinds = _stock_kinds(linears, _LINEAR, _LORA)
    if not kinds or (_LORA in kinds and not all(map(_adds_nothing, linears))):
        return None
    if any(linear.quantized is not None for linear in linears):
        return None
    weights = _each(linears, "_parameters", "weight")
    biases = [bias for bias in _each(linears, "_parameters", "bias") if bias is not None]
    if torch.is_grad_enabled() and any(each is None or each.requires_grad for each in weights + biases):
        return None
    if len(biases) not in (0, len(mlps)) or (weight := stack_in_place(weights)) is None:
        return None
    bias = stack_in_place(biases) if biases else None
    return None if biases and bias is None else StackedLinear(weight, bias)


def _each(modules: list[Any], table: str, name: str) -> list[Any]:
    """Each module's attribute of this name. `nn.Module` is slow to find one, so first look in its likely table."""
    try:
        return list(map(itemgetter(name), map(attrgetter(table), modules)))
    except KeyError:
        return [getattr(module, name, None) for module in modules]


def _adds_nothing(linear: Any) -> bool:
    """Whether its LoRA, if it has any, is merged or switched off."""
    return getattr(linear, "merged", True) or linear.disabled


def _stock_kinds(modules: list[Any], *forwards: str) -> set[str]:
    """Which of these `forward` methods the modules run. It is empty if any has a hook or is of some other class.

    A layer may have 1,500 modules. So one of each class is examined, and the rest only for what an object can add.
    """
    kinds = set()
    for kind, example in dict(zip(map(type, modules), modules, strict=True)).items():
        forward = next((each for each in forwards if source.is_stock(example, each)), None)
        if forward is None or "forward" not in vars(kind) or source.is_hooked(example):
            return set()
        kinds.add(forward)
    attributes = list(map(attrgetter("__dict__"), modules))
    has_hooks = any(any(map(itemgetter(hooks), attributes)) for hooks in _HOOKS)
    return set() if has_hooks or any("forward" in each for each in attributes) else kinds
