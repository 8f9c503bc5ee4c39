"""Write a graph out as C, or as Triton: a line for each node. mods.h and flash.py say what the kernels call."""

import math
from typing import NamedTuple

import torch

from litmodel.kernels.attention.expressions.graph import Graph, depends_on, in_order
from litmodel.kernels.attention.expressions.symbols import Node


class Spelling(NamedTuple):
    c: str
    triton: str


def _infix(sign: str) -> Spelling:
    return Spelling(f"{{0}} {sign} {{1}}", f"{{0}} {sign} {{1}}")


_SIGNS = {"add": "+", "sub": "-", "mul": "*", "rest": "%", "shift": "<<", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_OPERATIONS = {op: _infix(sign) for op, sign in _SIGNS.items()} | {
    "div": Spelling("{0} / {1}", "tl.div_rn({0}, {1})"),
    "quotient": Spelling("{0} / {1}", "{0} // {1}"),
    "min": Spelling("MIN({0}, {1})", "tl.minimum({0}, {1})"),
    "max": Spelling("MAX({0}, {1})", "tl.maximum({0}, {1})"),
    "where": Spelling("{0} ? {1} : {2}", "tl.where({0}, {1}, {2})"),
    "cast": Spelling("{0}", "tl.cast({0}, {type})"),
    "checked": Spelling("{0}", "{0}"),
    "detach": Spelling("{0}", "{0}"),
    "exp": Spelling("exp_one({0})", "tl.exp({0})"),
    "sigmoid": Spelling("1 / (1 + exp_one(-{0}))", "1 / (1 + tl.exp(-{0}))"),
    "sqrt": Spelling("sqrtf({0})", "tl.sqrt_rn({0})"),
    **{op: Spelling(f"{op}f({{0}})", f"tl.{op}({{0}})") for op in ("log", "log2", "sin", "cos", "erf", "floor")},
}
_TYPES = {
    "bool": Spelling("int32_t", "tl.int1"),  # as wide as a float, so that the compiler can put them in one vector
    "int32": Spelling("int32_t", "tl.int32"),
    "int64": Spelling("i64", "tl.int64"),
    "float": Spelling("float", "tl.float32"),
}
# The C reads a tensor of any other dtype from an fp32 or an int64 copy.
C_ELEMENTS = {torch.float32: "float", torch.int64: "i64", torch.int32: "int32_t", torch.bool: "uint8_t"}


def as_c(graph: Graph, n_tensors: int, backward: bool) -> str:
    """What mods.h has for the stock model. The fields of `Mods` take 8 bytes each, in the order of native.py."""
    fields = [f"const void *tensor{i};" for i in range(n_tensors)]
    fields += [f"{'double' if node.kind == 'float' else 'i64'} number{i};" for i, node in enumerate(graph.numbers)]
    d_score, d_loads = graph.gradients if backward else (None, {})
    if backward:
        fields += [f"double *gradient{i}; i64 head_stride{i};" for i in range(n_tensors)]
    parts = [
        f"#define HAS_SCORE_MOD {int(graph.score is not None)}\n#define HAS_MASK_MOD {int(graph.mask is not None)}",
        '#include "attention/mods.h"',
        "struct Mods {\n" + "".join(f"  {field}\n" for field in fields) + "};",
    ]

    def add_function(header: str, results: list[Node], ending: str) -> None:
        """The ending names the results as {0}, {1} and so on."""
        names = {node: f"x{i}" for i, node in enumerate(in_order(results))}
        lines = [f"{_TYPES[node.kind].c} {name} = {_c_of(node, names, graph)};" for node, name in names.items()]
        lines.append(ending.format(*(names[result] for result in results)))
        parts.append(f"INLINE {header} {{\n" + "".join(f"  {line}\n" for line in lines) + "}")

    if graph.score:
        add_function("float score_mod(const Mods *mods, At at, float score)", [graph.score], "return {0};")
    if graph.mask:
        add_function("int32_t mask_mod(const Mods *mods, At at)", [graph.mask], "return {0};")
    if d_score and graph.score:
        stores = "".join(f"d_loads[{i} * stride] = {{{i + 1}}}; " for i in range(len(d_loads)))
        header = (
            "float score_gradient(const Mods *mods, At at, float score, float d_result, float *d_loads, i64 stride)"
        )
        add_function(header, [d_score, *d_loads.values()], stores + "return {0};")
    if d_loads:
        by_query = [int(depends_on(load, "q_idx") or depends_on(load, "score")) for load in d_loads]
        by_key = [int(depends_on(load, "kv_idx") or depends_on(load, "score")) for load in d_loads]
        parts.append(f"#define N_LOADS {len(d_loads)}")
        parts += [f"static const int BY_QUERY[] = {{{str(by_query)[1:-1]}}}, BY_KEY[] = {{{str(by_key)[1:-1]}}};"]
        places = [
            f"if (load == {i}) return mods->gradient{number} + at.h * mods->head_stride{number} + {{{i}}}; "
            for i, number in enumerate(load.detail.tensor for load in d_loads)
        ]
        offsets = [load.inputs[0] for load in d_loads]
        header = "double *gradient_of(const Mods *mods, At at, float score, int load)"
        add_function(header, offsets, "".join(places) + "return NULL;")
    return "\n\n".join(parts) + "\n"


def _c_of(node: Node, names: dict[Node, str], graph: Graph) -> str:
    inputs = [names[source] for source in node.inputs]
    if node.op == "input":
        return node.detail if node.kind == "float" else f"at.{node.detail}"
    if node.op == "number":
        return f"mods->number{graph.numbers.index(node)}"
    if node.op == "literal":
        return str(+node.detail).replace("inf", "INFINITY").replace("nan", "NAN")
    if node.op == "load":
        element = C_ELEMENTS.get(node.detail.dtype, "float" if node.kind == "float" else "i64")
        return f"((const {element} *)mods->tensor{node.detail.tensor})[{inputs[0]}]"
    return _OPERATIONS[node.op].c.format(*inputs)


def as_triton(graph: Graph) -> str:
    """A module with those of `score_mod`, `mask_mod`, `score_gradient` and `add_gradients` that it needs.

    Each index may be a number, a column or a row. Triton broadcasts them, so what depends on the query alone is
    worked out once for each query.
    """
    parts: list[str] = []

    def add_function(header: str, results: list[Node], ending: list[str]) -> None:
        names = {node: f"x{i}" for i, node in enumerate(in_order(results))}
        lines = [f"{name} = {_triton_of(node, names, graph)}" for node, name in names.items()]
        lines += [line.format(*(names[result] for result in results)) for line in ending]
        parts.append(f"@triton.jit\ndef {header}:\n" + "\n".join(f"    {line}" for line in lines))

    if graph.mask:
        add_function("mask_mod(mods, at)", [graph.mask], ["return {0}"])
    if graph.score:
        d_score, d_loads = graph.gradients
        add_function("score_mod(mods, at, score)", [graph.score], ["return {0}"])
        add_function("score_gradient(mods, at, score, d_result)", [d_score], ["return {0}"])
        if d_loads:
            adds = [
                f"add_into(mods.gradients[{load.detail.tensor}] + {{{2 * i}}}, {{{2 * i + 1}}}, visible)"
                for i, load in enumerate(d_loads)
            ]
            results = [node for load, gradient in d_loads.items() for node in (load.inputs[0], gradient)]
            add_function("add_gradients(mods, at, score, d_result, visible)", results, adds)
    return "\n\n\n".join(parts) + "\n"


def _triton_of(node: Node, names: dict[Node, str], graph: Graph) -> str:
    inputs, dtype = [names[source] for source in node.inputs], _TYPES[node.kind].triton
    if node.op == "input":
        return node.detail if node.kind == "float" else f"tl.cast(at.{node.detail}, tl.int32)"
    if node.op == "number":
        return f"tl.cast(mods.numbers[{graph.numbers.index(node)}], {dtype})"
    if node.op == "literal":
        return f"tl.full((), {node.detail if math.isfinite(node.detail) else f'float({str(node.detail)!r})'}, {dtype})"
    if node.op == "load":
        return f"tl.cast(tl.load(mods.tensors[{node.detail.tensor}] + {inputs[0]}), {dtype})"
    return _OPERATIONS[node.op].triton.format(*inputs, type=dtype)
