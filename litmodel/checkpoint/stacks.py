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
from litmodel.checkpoint.hf_config import Settings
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
# Two other layouts are about, and the tensors alone do not always show which one a file has:
#   - Older releases of Unsloth put B's columns expert after expert, which they call "grouped_by_expert".
#   - PEFT up to 0.19.0 swapped a stack's inputs and outputs, so that B A is the transpose of the change.


def unstack_lora(
    by_path: dict[str, dict[str, Tensor]], settings: Settings, family: Family, config: Config
) -> Iterator[tuple[str, str, dict[str, Tensor]]]:
    """For each module that an adapter changes: its name, the name that PEFT's `settings` use, and its tensors."""
    stack_pattern = rf"{_LAYER}\.{re.escape(family.stacks.module)}(\.base_layer)?"
    stacks = {path: found for path in by_path if config.n_expert and (found := re.fullmatch(stack_pattern, path))}
    shapes = {path: _shape_of_change(by_path[path]) for path in stacks}
    swapped = bool(stacks) and _is_swapped(set(shapes.values()), settings, family, config)
    for path, tensors in by_path.items():
        if config.n_expert and (router := re.fullmatch(rf"{_LAYER}\.mlp\.gate", path)):
            yield f"{router['layer']}.{family.names['.mlp.router']}", path, tensors
        elif path in stacks:  # PEFT wraps one stack around the other, so only the shapes tell them apart
            layer, stack = stacks[path]["layer"], _stacks_by_shape(config)[shapes[path][:: -1 if swapped else 1]]
            for expert, (A, B) in enumerate(_by_expert(tensors, _b_layout(settings, stack), config.n_expert)):
                A, B = (B.T, A.T) if swapped else (A, B)
                for part, rows in _parts(family, stack, len(B)).items():
                    own = tensors | {"A": A, "B": B[rows]}
                    yield f"{layer}.{part.format(expert)}", f"{layer}.{family.stacks.module}.{stack}", own
        else:
            yield path, path, tensors


def _stacks_by_shape(config: Config) -> dict[tuple[int, ...], str]:
    return {(2 * config.expert_size, config.n_embd): GATE_UP, (config.n_embd, config.expert_size): DOWN}


def _shape_of_change(tensors: dict[str, Tensor]) -> tuple[int, ...]:
    """That of B A."""
    return tuple(tensors["B"].shape[:1] + tensors["A"].shape[1:]) if tensors.keys() >= {"A", "B"} else ()


def _is_swapped(shapes: set[tuple[int, ...]], settings: Settings, family: Family, config: Config) -> bool:
    """Whether inputs and outputs have changed places. Any stack that is not square shows it."""
    fits = shapes <= _stacks_by_shape(config).keys()
    fits_swapped = {shape[::-1] for shape in shapes} <= _stacks_by_shape(config).keys()
    if not (fits or fits_swapped):
        raise LitModelError("The adapter's tensors for target_parameters do not fit this model's experts.")
    if fits != fits_swapped:
        return fits_swapped
    version = str(settings.get("peft_version"))
    if re.match(r"0\.(18\.\d+|19\.[01])\.dev", version):
        raise LitModelError(
            f"The adapter's peft_version, {version}, does not say which way round its experts' LoRA is stored. "
            "Merge it with that PEFT."
        )
    return version == "0.19.0" or (version.startswith("0.18.") and not family.stacks.transposed)


def _b_layout(settings: Settings, stack: str) -> str:
    """Unsloth records the order of B's columns for each stack, or for all, or in its older releases not at all."""
    try:
        own = settings["unsloth_fused_expert_lora"]["parameters"][stack]["lora_B_layout"]
    except (KeyError, TypeError):
        own = None
    layout = own or settings.get("lora_B_layout")
    if layout is None and "unsloth" in str([*settings, settings.get("auto_mapping")]):
        raise LitModelError(
            "Unsloth wrote this adapter, and did not record the lora_B_layout of its experts. Add "
            '"lora_B_layout": "grouped_by_expert" to adapter_config.json if its own forward pass trained them, '
            'or "rank_major" if PEFT\'s did.'
        )
    if layout not in (None, "rank_major", "grouped_by_expert"):
        raise LitModelError(f"The adapter has the lora_B_layout {layout!r}, which litmodel does not implement.")
    return layout or "rank_major"


def _by_expert(tensors: dict[str, Tensor], layout: str, n_expert: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each expert's A and B."""
    A, B = tensors["A"], tensors["B"]
    grouped = layout == "grouped_by_expert"
    B = B.flatten(1) if grouped and B.ndim == 3 else B  # it may be stored as (out, n_expert, r)
    if B.shape[1:] != A.shape[:1] or len(A) % n_expert:
        raise LitModelError(f"The adapter's tensors for target_parameters are not for {n_expert} experts.")
    Bs = B.unflatten(1, (n_expert, -1)).unbind(1) if grouped else B.unflatten(1, (-1, n_expert)).unbind(2)
    return zip(A.chunk(n_expert), Bs, strict=True)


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
