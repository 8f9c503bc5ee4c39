"""A LoRA adapter's updates in our layout, for where it is not merged: beside quantised weights, or beside others."""

from itertools import groupby

import torch
from torch import Tensor

from litmodel.checkpoint.families import Family
from litmodel.checkpoint.names import links
from litmodel.checkpoint.update import Update, resize
from litmodel.errors import LitModelError
from litmodel.model import GPT, Linear

Factors = dict[str, tuple[Tensor, Tensor]]
Wholes = dict[str, tuple[Tensor, Tensor | None]]


def factors(model: GPT, family: Family, updates: dict[str, Update]) -> Factors:
    """Our linear layer's name -> A of (r, in) and B of (r, out), scaled, so that it adds x Aᵀ B.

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
            device = next(iter(module.state_dict().values())).device
            found[ours] = torch.cat(As).to(device, model.dtype), torch.cat(Bs).to(device, model.dtype)
    return found


@torch.no_grad()
def for_a_shared_batch(
    model: GPT, family: Family, updates: dict[str, Update], vocab_size: int
) -> tuple[Factors, Wholes]:
    """Split an adapter into plain factors, and an embedding and a head of its own. Anything else is refused."""
    updates, wholes = dict(updates), Wholes()
    for ours, module in (("wte", model.wte), ("lm_head", model.lm_head)):
        theirs = str(family.names[ours])
        update = updates.get(theirs, Update())
        if vocab_size == model.config.vocab_size and (theirs not in updates or (update.is_plain and ours == "lm_head")):
            continue
        updates.pop(theirs, None)
        quantized = getattr(module, "quantized", None)
        base = module.weight if quantized is None else quantized.dequantize()
        weight = update.apply("weight", resize(base.to(model.dtype), vocab_size))
        bias = getattr(module, "bias", None)
        if bias is not None or update.B_bias is not None:
            bias = update.apply("bias", weight.new_zeros(vocab_size) if bias is None else resize(bias, vocab_size))
        wholes[ours] = weight.to(model.dtype), None if bias is None else bias.to(model.dtype)

    linears = {link.theirs for link in links(family, model) if isinstance(model.get_submodule(link.ours), Linear)}
    for name, update in updates.items():
        if not update.is_plain or name not in linears:
            kind = "DoRA" if update.magnitude is not None else "more than LoRA (a bias, or a weight of its own)"
            raise LitModelError(f"it has {kind} on {name}")
        if not all(factor is not None and factor.isfinite().all() for factor in (update.A, update.B)):
            raise LitModelError(f"its weights for {name} are not finite, and would spoil the others' results")
    return factors(model, family, updates), wholes
