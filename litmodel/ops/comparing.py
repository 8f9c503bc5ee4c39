"""Run a function forward and backward on tensors of its own, and measure how far two such runs are apart."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from litmodel.ops.arguments import copy_with_strides, map_tensors, members, needs_grad

NO_RESULT = "the reference returns nothing. Have both return the tensor that they change, as None declines a call"


class Outcome(NamedTuple):
    """All that one run of a function did."""

    results: list[Tensor]  # a number among them has become a tensor
    kinds: list[str]  # of each result: its place, its dtype and its shape
    arguments: list[Tensor]  # those that were copied, as they were left
    gradients: list[Tensor | None]
    has_own_backward: bool  # a `torch.autograd.Function` had a part in the results
    other_leaves: set[int]  # the ids of trained tensors that the results depend on, though they are no arguments


def run(
    function: Callable, arguments: tuple, copied: set[int], exactly: bool = False, lay_out: Callable = Tensor.contiguous
) -> Outcome:
    """Run it forward and backward, in fp64 if `exactly`. `lay_out` gives each result's gradient its strides."""
    training = needs_grad(arguments)
    leaves: list[Tensor] = []
    copies: list[Tensor] = []

    def own(x: Tensor) -> Tensor:
        wants_grad, is_copied = training and x.requires_grad, id(x) in copied
        if exactly and x.is_floating_point():
            x = x.detach().to(torch.float32 if x.device.type == "mps" else torch.float64)
        if wants_grad:
            leaves.append(x := x.detach().requires_grad_())
        if is_copied:
            copies.append(x := copy_with_strides(x))
        return x

    by_place = flatten(function(*map_tensors(arguments, own)))
    results = list(by_place.values())
    roots = [y for y in results if y.requires_grad]
    nodes = _graph_of(roots)
    other_leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")} - set(map(id, leaves))
    gradients: Any = [None] * len(leaves)
    if roots and leaves:
        # The same numbers for every run, as any dtype holds these exactly.
        random = torch.Generator().manual_seed(0)
        drawn = [torch.randn(y.shape, generator=random, device="cpu").bfloat16() for y in results]
        upstream = [lay_out(dy.to(y)) for dy, y in zip(drawn, results, strict=True) if y.requires_grad]
        gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True)
    return Outcome(
        results=[y.detach() for y in results],
        kinds=[f"{place}{y.dtype} {tuple(y.shape)}" for place, y in by_place.items()],
        arguments=[x.detach() for x in copies],
        gradients=list(gradients),
        has_own_backward=has_own_backward(roots),
        other_leaves=other_leaves,
    )


def flatten(result: Any, place: str = "") -> dict[str, Tensor]:
    """The tensors and the numbers in a result, by their places in it."""
    if isinstance(result, Tensor):
        return {place: result}
    if isinstance(result, int | float):
        return {f"{place}Python's ": torch.tensor(result, dtype=torch.float64 if isinstance(result, float) else None)}
    parts = sorted(members(result).items(), key=lambda item: str(item[0]))
    return {at: y for key, part in parts for at, y in flatten(part, f"{place}{type(result).__name__}[{key}] ").items()}


def without_autograd_if_need_be(kernel: Callable) -> Callable:
    """A forward-only kernel may do what autograd forbids, such as `out=` or `x.numpy()`."""

    def call(*arguments: Any) -> Any:
        try:
            return kernel(*arguments)
        except RuntimeError as error:
            if "grad" not in str(error):
                raise
        with torch.no_grad():
            return kernel(*arguments)

    return call


def has_own_backward(results: list[Tensor]) -> bool:
    return any(isinstance(node, BackwardCFunction) for node in _graph_of(results))


def _graph_of(results: list[Tensor]) -> set[Any]:
    nodes, waiting = set(), [y.grad_fn for y in results]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


def ordinary(exact: Tensor) -> Tensor:
    """With 0 in place of NaN, infinity and the huge numbers that masks use, as those would swamp any scale."""
    return exact.where(exact.abs() < min(1e8, torch.finfo(exact.dtype).max), 0)


def error_of(ours: Tensor, exact: Tensor, scale: Tensor | float) -> float:
    """The largest |ours - exact| / scale. An infinity, a NaN or an integer must be the same in both."""
    if ours.shape != exact.shape:
        return math.inf
    same = (ours == exact) | (ours.isnan() & exact.isnan())
    if same.all():
        return 0
    if not exact.is_floating_point():
        return math.inf
    exact = exact.to(torch.promote_types(exact.dtype, torch.float32))
    error = (ours - exact).abs() / (scale + (exact - ordinary(exact)).abs())
    return error.masked_fill(error.isnan(), math.inf).masked_fill(same, 0).max().item()
