"""A layer's experts may be stored stacked in two tensors, and so may LoRA on them. Show both an expert at a time."""

import re
from collections.abc import Iterator
from typing import cast

from torch import Tensor

from litmodel.checkpoint.families import Family
from litmodel.checkpoint.files import WeightFiles
from litmodel.config import Config
from litmodel.errors import LitModelError

STACKED = ("gate_up_proj", "down_proj", "gate.weight")  # (experts, 2 * size, n_embd), (experts, n_embd, size), router


def _parts(family: Family, stack: str, n_rows: int) -> dict[str, slice]:
    """The family's names for what one expert has in a stack, and the rows of each."""
    if stack == "down_proj":
        return {str(family.names[".mlp.experts.{}.down"]): slice(None)}
    gate, up = cast(tuple[str, str], family.names[".mlp.experts.{}.gate_up"])
    return {gate: slice(n_rows // 2), up: slice(n_rows // 2, None)}


def unstack_weights(files: WeightFiles, family: Family) -> None:
    for name, shape in list(files.shapes.items()) if ".mlp.router" in family.names else ():
        if found := re.fullmatch(r"(.*\.\d+)\.mlp\.gate\.weight", name):
            files.divide(name, {f"{found[1]}.{family.names['.mlp.router']}.weight": ()})
        elif (found := re.fullmatch(r"(.*\.\d+)\.mlp\.experts\.(gate_up_proj|down_proj)", name)) and len(shape) == 3:
            parts = _parts(family, found[2], shape[1]).items()
            pieces = {f"{found[1]}.{part.format(e)}.weight": (e, rows) for e in range(shape[0]) for part, rows in parts}
            files.divide(name, pieces)


def unstack_lora(
    path: str, tensors: dict[str, Tensor], family: Family, config: Config
) -> Iterator[tuple[str, str, dict[str, Tensor]]]:
    """For each module that an adapter's `path` stands for: its name, the name that PEFT's settings use, its tensors."""
    found = re.fullmatch(r"(.*\.\d+)\.mlp\.(gate|experts)(\.base_layer)?", path)
    if not found or not config.n_expert:
        yield path, path, tensors
    elif found[2] == "gate":
        yield f"{found[1]}.{family.names['.mlp.router']}", path, tensors
    else:  # PEFT wraps one stack around the other and names neither, so only the shapes tell them apart
        stacks = {(2 * config.expert_size, config.n_embd): STACKED[0], (config.n_embd, config.expert_size): STACKED[1]}
        A, B = tensors.get("A"), tensors.get("B")
        if A is None or B is None or (stack := stacks.get((len(B), A.size(-1)))) is None or len(A) % config.n_expert:
            raise LitModelError(
                f"The adapter's tensors for {path} (target_parameters) do not fit this model's experts."
            )
        for e, own_A in enumerate(A.chunk(config.n_expert)):
            for part, rows in _parts(family, stack, len(B)).items():
                own = tensors | {"A": own_A, "B": B[rows, e :: config.n_expert]}
                yield f"{found[1]}.{part.format(e)}", f"{found[1]}.mlp.experts.{stack}", own
