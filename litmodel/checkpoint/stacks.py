"""`transformers` stacks all of a layer's experts in two tensors, and PEFT adapts those. We name experts one by one.

    gate_up_proj    (n_expert, 2 * expert_size, n_embd)
    down_proj       (n_expert, n_embd, expert_size)

This file turns the one into the other, for weights and for LoRA's factors, in both directions.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor

from litmodel.checkpoint.families import Family
from litmodel.checkpoint.weights import WeightFiles
from litmodel.config import Config
from litmodel.errors import LitModelError

GATE_UP, DOWN = "gate_up_proj", "down_proj"

_LAYER = r"(?P<layer>.*\.\d+)"
_SUFFIXES = {None: ".weight", "_bias": ".bias", "_scale_inv": ".weight_scale_inv"}  # a stack's -> one expert's


def _parts(family: Family, stack: str, n_rows: int) -> dict[str, slice]:
    """The family's names for what one expert has in a stack, and the rows of each."""
    if stack == DOWN:
        return {str(family.names[".mlp.experts.{}.down"]): slice(None)}
    gate, up = cast(tuple[str, str], family.names[".mlp.experts.{}.gate_up"])
    if family.stacks.interleaved:
        return {gate: slice(0, None, 2), up: slice(1, None, 2)}
    return {gate: slice(n_rows // 2), up: slice(n_rows // 2, None)}


def _n_rows(config: Config, stack: str) -> int:
    return 2 * config.expert_size if stack == GATE_UP else config.n_embd


def _piece(stack: Tensor, expert: int, rows: slice, transposed: bool) -> Tensor:
    """A view of one expert's rows."""
    return (stack[expert].T if transposed else stack[expert])[rows]


def unstack_weights(files: WeightFiles, names: list[str], family: Family, config: Config) -> None:
    """From now on, the files show the stacks among `names` an expert at a time, with their biases and scales."""
    if not config.n_expert or ".mlp.router" not in family.names:
        return
    pattern = rf"{_LAYER}\.{re.escape(family.stacks.module)}\.(?P<stack>{GATE_UP}|{DOWN})(?P<suffix>_\w+)?"
    for name in names:
        shape = files.shapes[name]
        if router := re.fullmatch(rf"{_LAYER}\.mlp\.gate\.weight", name):  # Mixtral's has a new name beside stacks
            files.divide(name, {f"{router['layer']}.{family.names['.mlp.router']}.weight": lambda whole: whole})
        elif (found := re.fullmatch(pattern, name)) and len(shape) >= (2 if found["suffix"] else 3):
            suffix = _SUFFIXES.get(found["suffix"], found["suffix"])
            transposed = family.stacks.transposed and suffix == ".weight"
            pieces = {
                f"{found['layer']}.{part.format(expert)}{suffix}": partial(
                    _piece, expert=expert, rows=rows, transposed=transposed
                )
                for expert in range(shape[0])
                for part, rows in _parts(family, found["stack"], shape[2 if transposed else 1]).items()
            }
            files.divide(name, pieces)


def _by_stack(family: Family, config: Config) -> Iterator[tuple[str, str, list[tuple[str, int, slice]]]]:
    """Each stack's module and name, with each of its pieces: the module that we call it, its expert, and its rows."""
    for layer in filter(config.has_experts, range(config.n_layer)):
        block = f"{family.blocks}.{layer}"
        for stack in (GATE_UP, DOWN):
            parts = _parts(family, stack, _n_rows(config, stack)).items()
            pieces = [(f"{block}.{part.format(e)}", e, rows) for e in range(config.n_expert) for part, rows in parts]
            yield f"{block}.{family.stacks.module}", stack, pieces


def stack_weights(tensors: dict[str, Tensor], family: Family, config: Config) -> Iterator[tuple[str, Tensor]]:
    """The tensors as the family's files hold them. Each stack is made only when it is asked for."""
    rest = dict(tensors)
    for module, stack, pieces in _by_stack(family, config) if family.stacks.always else ():
        for kind, suffix in (("weight", ""), ("bias", "_bias")):
            if (first := rest.get(f"{pieces[0][0]}.{kind}")) is None:
                continue
            transposed = family.stacks.transposed and kind == "weight"
            shape = _n_rows(config, stack), *first.shape[1:]
            whole = first.new_empty(config.n_expert, *(shape[::-1] if transposed else shape), device="cpu")
            for name, expert, rows in pieces:
                _piece(whole, expert, rows, transposed).copy_(rest.pop(f"{name}.{kind}"))
            yield f"{module}.{stack}{suffix}", whole
    yield from rest.items()


# PEFT gives a stack one A and one B. A holds expert after expert. B's columns go rank after rank, by expert.


def unstack_lora(
    path: str, tensors: dict[str, Tensor], family: Family, config: Config
) -> Iterator[tuple[str, str, dict[str, Tensor]]]:
    """For each module that an adapter's `path` stands for: its name, the name that PEFT's settings use, its tensors."""
    router = re.fullmatch(rf"{_LAYER}\.mlp\.gate", path)
    found = re.fullmatch(rf"{_LAYER}\.{re.escape(family.stacks.module)}(\.base_layer)?", path)
    if config.n_expert and router:
        yield f"{router['layer']}.{family.names['.mlp.router']}", path, tensors
    elif config.n_expert and found:  # PEFT wraps one stack around the other, so only the shapes tell them apart
        by_shape = {(2 * config.expert_size, config.n_embd): GATE_UP, (config.n_embd, config.expert_size): DOWN}
        A, B = tensors.get("A"), tensors.get("B")
        if A is None or B is None or (stack := by_shape.get((len(B), A.size(-1)))) is None or len(A) % config.n_expert:
            raise LitModelError(
                f"The adapter's tensors for {path} (target_parameters) do not fit this model's experts."
            )
        for expert, own_A in enumerate(A.chunk(config.n_expert)):
            for part, rows in _parts(family, stack, len(B)).items():
                own = tensors | {"A": own_A, "B": B[rows, expert :: config.n_expert]}
                yield f"{found['layer']}.{part.format(expert)}", f"{found['layer']}.{family.stacks.module}.{stack}", own
    else:
        yield path, path, tensors


def stack_lora(
    factors: dict[str, tuple[Tensor, Tensor]], family: Family, config: Config
) -> dict[str, tuple[Tensor, Tensor]]:
    """Take the experts' A and B out of `factors`, and return their stacks', by the path that PEFT gives each."""
    stacked = {}
    for module, stack, pieces in _by_stack(family, config):
        if pieces[0][0] not in factors:
            continue
        As, Bs = [], []
        for name, _, rows in pieces:  # the gate's ranks and the up's lie side by side, and each writes to its own rows
            A, B = factors.pop(name)
            As.append(A)
            Bs.append(B.new_zeros(_n_rows(config, stack), len(A)))
            Bs[-1][rows] = B
        by_expert = torch.cat(Bs, dim=1).unflatten(1, (config.n_expert, -1))
        path = f"{module}.base_layer" if stack == GATE_UP else module
        stacked[path] = torch.cat(As), by_expert.transpose(1, 2).flatten(1)
    return stacked
