"""A family's name map, laid over one model: which of their modules is which rows of which of ours."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from litmodel.checkpoint.families import OWN, Family
from litmodel.config import Config
from litmodel.model import GPT, Linear

_USUAL = ("weight", "bias")


@dataclass(frozen=True)
class Link:
    """Their module `theirs` is the outputs `rows` of our module `ours`."""

    theirs: str
    ours: str
    rows: slice | Tensor
    transposed: bool = False
    kinds: tuple[str, ...] = _USUAL  # the parameters that the module may have in a checkpoint

    def turn(self, tensor: Tensor) -> Tensor:
        """Their weight in our orientation, or ours in theirs."""
        return tensor.T if self.transposed and tensor.ndim == 2 else tensor

    def shape(self, ours: Tensor) -> tuple[int, ...]:
        """The shape of their part of one of our tensors, in our orientation."""
        if ours.ndim == 0:
            return ()
        rows = len(self.rows) if isinstance(self.rows, Tensor) else len(range(len(ours))[self.rows])
        return rows, *ours.shape[1:]


def links(family: Family, model: GPT) -> list[Link]:
    """One link for each of their modules, in the order of ours. Modules that a subclass added have none."""
    if family is OWN:
        return _own_links(model.config)
    found = []
    for ours, module in model.named_modules():
        numbers = re.findall(r"\.(\d+)", ours)
        pattern = re.sub(r"\.\d+", ".{}", ours).removeprefix("blocks.{}")
        if pattern not in family.names:
            continue
        in_block, names = pattern.startswith("."), family.names[pattern]
        pieces: list[tuple[str, slice | Tensor]]
        if isinstance(names, tuple):
            pieces = list(zip(names, module.parts.values(), strict=True))
        elif pattern == ".attn.qkv" and family.qkv_by_head:
            pieces = [(names, _rows_by_head(model.config))]
        else:
            pieces = [(names, slice(None))]
        for name, rows in pieces:
            theirs = (family.blocks + ".{}." + name if in_block else name).format(*numbers)
            found.append(Link(theirs, ours, rows, family.transposed and in_block and isinstance(module, Linear)))
    return found


def _own_links(config: Config) -> list[Link]:
    """Asks model.py what there is, so a parameter that someone adds there needs no entry in any map."""
    with torch.device("meta"):
        plain = GPT(config)
    return [
        Link(f"model.{ours}".rstrip("."), ours, slice(None), kinds=(*kinds, *_USUAL))
        for ours, module in plain.named_modules()
        if (kinds := dict(module.named_parameters(recurse=False)))
    ]


def tensors_of(module: nn.Module, kinds: tuple[str, ...] = _USUAL) -> dict[str, Tensor]:
    """The tensors that a checkpoint holds for a module: not those that a subclass added."""
    return {kind: tensor for kind, tensor in module.named_parameters(recurse=False) if kind in kinds}


def _rows_by_head(config: Config) -> Tensor:
    """Our row (all q, then all k, then all v) for each of theirs (one group's q, k and v, then the next group's)."""
    sizes = [heads * config.head_size for heads in (config.n_head, config.n_query_groups, config.n_query_groups)]
    q_k_v = torch.arange(sum(sizes)).split(sizes)
    return torch.cat([rows.view(config.n_query_groups, -1) for rows in q_k_v], dim=1).flatten()
