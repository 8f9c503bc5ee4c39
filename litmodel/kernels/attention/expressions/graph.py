"""From a traced mod to all that the kernels work out: the score, the mask, and the gradients."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from litmodel.kernels.attention.expressions.symbols import Node, Symbol, cast, of_floats, symbol, where

# Given the gradient g of a result y, and the inputs: the gradient of each input.
_GRADIENTS: dict[str, Callable[..., tuple]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "min": lambda g, y, a, b: (_share(g, a < b, a == b), _share(g, b < a, a == b)),
    "max": lambda g, y, a, b: (_share(g, a > b, a == b), _share(g, b > a, a == b)),
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "exp": lambda g, y, a: (g * y,),
    "log": lambda g, y, a: (g / a,),
    "log2": lambda g, y, a: (g / (a * math.log(2)),),
    "sqrt": lambda g, y, a: (g / (2 * y),),
    "sin": lambda g, y, a: (g * of_floats("cos", a),),
    "cos": lambda g, y, a: (-g * of_floats("sin", a),),
    "erf": lambda g, y, a: (g * of_floats("exp", -a * a) * (2 / math.sqrt(math.pi)),),
    "sigmoid": lambda g, y, a: (g * y * (1 - y),),
}

D_RESULT = Node("input", (), "float", detail="d_result")


def _share(g: Any, wins: Any, ties: Any) -> Any:
    return where(wins, g, where(ties, g / 2, 0))


class Graph:
    """A pair of traced mods. `score` is None if scores stay as they are, and `mask` if every key is kept."""

    def __init__(self, given: Node, score: Node, mask: Node | None) -> None:
        """`given` is the score that the mod was given."""
        self.given = given
        # A failed check must not go unseen, so it makes the score NaN, and the mask does not hide it.
        self.checks = _checks_in([score, mask])
        if mask is not None and (of_the_mask := _checks_in([mask])):
            mask = (Symbol(mask) | ~_all_pass(of_the_mask)).node
        if self.checks:
            score = where(_all_pass(self.checks), Symbol(score), math.nan).node
        self.score, self.mask = None if score is given else score, mask

    @cached_property
    def gradients(self) -> tuple[Node, dict[Node, Node]]:
        """In terms of D_RESULT: that of the given score, and that of each load from a trained tensor."""
        nodes = in_order([self.score or self.given])
        loads = [node for node in nodes if node.op == "load" and node.detail.is_trained]
        varies = {self.given, *loads}
        for node in nodes:
            if node.op in _GRADIENTS and node.kind == "float" and varies.intersection(node.inputs):
                varies.add(node)

        # Reverse mode: a node's gradient is complete once every node that uses it has been visited.
        found: dict[Node, Any] = {nodes[-1]: Symbol(D_RESULT)}
        for node in reversed(nodes):
            if node in found and node in varies and node.op in _GRADIENTS:
                parts = _GRADIENTS[node.op](found[node], *map(Symbol, (node, *node.inputs)))
                for source, part in zip(node.inputs, parts, strict=True):
                    if source in varies:
                        found[source] = found[source] + part if source in found else part
        d_score = cast(found.get(self.given, 0), "float").node
        return d_score, {load: found[load].node for load in loads if load in found}

    @cached_property
    def numbers(self) -> list[Node]:
        """Those that the kernels take as arguments. The forward pass's come first."""
        d_score, d_loads = self.gradients
        return [node for node in in_order([self.score, self.mask, d_score, *d_loads.values()]) if node.op == "number"]


def in_order(results: Iterable[Node | None]) -> list[Node]:
    """Every node that they need, each after its own inputs."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for source in node.inputs:
                visit(source)
            found[node] = None

    for result in filter(None, results):
        visit(result)
    return list(found)


def depends_on(node: Node, name: str) -> bool:
    """Whether it reads this argument of the mod, such as "kv_idx"."""
    return any(each.op == "input" and each.detail == name for each in in_order([node]))


def _checks_in(results: Iterable[Node | None]) -> list[Node]:
    return [node for node in in_order(results) if node.op == "checked"]


def _all_pass(checks: list[Node]) -> Any:
    passes = symbol(True)
    for check in checks:
        passes = passes & Symbol(check.inputs[1])
    return passes
