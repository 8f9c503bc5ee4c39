"""Write a LoRA model in PEFT's format."""

import math
import re
from pathlib import Path

import torch
from torch import Tensor

from litmodel import lora
from litmodel.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, write_json, write_tensors
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.names import Link, links, tensors_of
from litmodel.errors import LitModelError


def write(model: lora.GPT, base: Checkpoint, whole: list[str], folder: Path) -> None:
    """`whole` names those of our modules that are stored in full, as PEFT's `modules_to_save`."""
    config = model.config
    tensors: dict[str, Tensor] = {}
    ranks: dict[str, int] = {}  # for each of their modules; 0 if it has no factors
    saved = []
    for link in links(base.family, model):
        module = model.get_submodule(link.ours)
        name = "lm_head" if link.ours == "lm_head" else link.theirs  # as transformers has it, whatever the files say
        if isinstance(module, lora.Linear) and not module.lora_A:
            raise LitModelError("This model's LoRA is merged, so it has no adapter left to save. Save before merging.")
        ranks[name] = 0
        if link.ours in whole:
            saved.append(name)
            tensors |= {f"{name}.{kind}": tensor.float() for kind, tensor in tensors_of(module).items()}
            if isinstance(module, lora.Linear):  # PEFT cannot both store a module and adapt it
                A, B = module.factors()
                tensors[f"{name}.weight"] = module.weight.float() + module.scale * B.float() @ A.float()
        elif isinstance(module, lora.Linear):
            A, B = _factors(module, link, config.lora_r)
            if len(A):
                ranks[name] = len(A)
                tensors |= {f"{name}.lora_A.weight": A.float(), f"{name}.lora_B.weight": B.float()}

    targets = {_short_name(name, ranks): rank for name, rank in ranks.items() if rank}
    if not targets:
        raise LitModelError("PEFT's format cannot hold LoRA on a trained head alone. Adapt another layer too.")
    # A layer that is fused in the checkpoint holds several of our rank-r changes; its alpha grows to keep the scale.
    fused = {name: rank for name, rank in targets.items() if rank != config.lora_r}
    growth = math.sqrt if config.lora_rslora else float
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "inference_mode": True,
        "r": config.lora_r,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": config.lora_dropout,
        "use_rslora": config.lora_rslora,
        "target_modules": list(targets),
        "rank_pattern": fused,
        "alpha_pattern": {name: config.lora_alpha * growth(rank / config.lora_r) for name, rank in fused.items()},
        "fan_in_fan_out": base.family.transposed,
        "bias": "none",
        "modules_to_save": [name.rpartition(".")[2] for name in saved] or None,
    }
    # PEFT ties by rebuilding the head from the embedding, which would lose a bias or a LoRA of the head's own.
    if saved and model.lm_head.weight is model.wte.weight and not (config.lora_head or config.lm_head_bias):
        settings["ensure_weight_tying"] = True
    write_json(folder / ADAPTER_CONFIG, settings)
    # Copies, as a file cannot hold one tensor under two names.
    write_tensors(
        folder / ADAPTER_WEIGHTS, {f"base_model.model.{k}": v.to("cpu", copy=True) for k, v in tensors.items()}
    )


def _factors(module: lora.Linear, link: Link, r: int) -> tuple[Tensor, Tensor]:
    """The A and B of one of their modules: its rows of B, and only those ranks that write to them."""
    A, B = module.factors()
    is_theirs = torch.zeros(module.out_features, dtype=torch.bool)
    is_theirs[link.rows] = True
    used = torch.stack([is_theirs[module.parts[part]].any() for part in module.lora_A]).repeat_interleave(r)
    return A[used], B[link.rows][:, used]


def _short_name(name: str, ranks: dict[str, int]) -> str:
    """PEFT matches the end of a path. The last word will do, unless a module that is adapted otherwise shares it."""
    last = name.rpartition(".")[2]
    if all(rank == ranks[name] for other, rank in ranks.items() if other.rpartition(".")[2] == last):
        return last
    return re.sub(r"^.*?\.\d+\.", "", name)  # the path within its block
