"""Model FLOP utilisation (MFU): the arithmetic that a step needs, as a share of what the GPUs could do at best."""

from functools import cache

import torch
from lightning.fabric.utilities.throughput import get_available_flops

from litmodel.model import GPT, Linear
from litmodel.train.loop import Trainer

_peak = cache(get_available_flops)


def utilisation(trainer: Trainer, lengths: list[int], seconds: float) -> float | None:
    """None off a GPU, on one whose peak is not known, or when the base is frozen, which changes the count."""
    fabric = trainer.fabric
    if fabric.device.type != "cuda" or type(trainer.model) is not GPT:
        return None
    dtype = torch.float32 if fabric.strategy.precision.precision == "32-true" else torch.bfloat16
    peak = _peak(fabric.device, dtype)
    return training_flops(trainer.model, lengths) / seconds / fabric.world_size / peak if peak else None


def training_flops(model: GPT, lengths: list[int]) -> float:
    """Two for each weight that a token meets, plus causal attention; and the backward pass takes twice that again."""
    config = model.config
    weights = sum(
        module.in_features
        * module.out_features
        * (config.n_expert_per_token / config.n_expert if ".experts." in name else 1)
        for name, module in model.named_modules()
        if isinstance(module, Linear)
    )
    per_pair = 4 * config.n_layer * config.n_head * config.head_size  # q·k, and weight times v
    return 3 * sum(2 * weights * length + per_pair * length * length / 2 for length in lengths)
