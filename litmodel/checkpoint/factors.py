"""A LoRA adapter's updates as plain factors in our layout, for the cases where it cannot be merged."""

from itertools import groupby

import torch
from torch import Tensor

from litmodel.checkpoint.families import Family
from litmodel.checkpoint.names import links
from litmodel.checkpoint.update import Update
from litmodel.model import GPT, Linear


def factors(model: GPT, family: Family, updates: dict[str, Update]) -> dict[str, tuple[Tensor, Tensor]]:
    """Our linear layer's name -> A of (r, in) and B of (r, out), in fp32 and scaled, so that it adds x Aᵀ B.

    Where one of ours is several of theirs, their ranks lie side by side, and each writes only to its own outputs.
    """
    found = {}
    for ours, group in groupby(links(family, model), key=lambda link: link.ours):
        module, As, Bs = model.get_submodule(ours), [], []
        for link in group:
            update = updates.get(link.theirs, Update())
            if isinstance(module, Linear) and update.A is not None and update.B is not None:
                As.append(update.A.float())
                Bs.append(torch.zeros(len(update.A), module.out_features))
                Bs[-1][:, link.rows] = update.scale * update.B.float().T
        if As:
            found[ours] = torch.cat(As), torch.cat(Bs)
    return found
