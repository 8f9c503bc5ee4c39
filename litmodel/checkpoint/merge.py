"""Fold a LoRA adapter into its base, and write the two as one Hugging Face model."""

import math
from collections import Counter
from pathlib import Path

import torch

from litmodel.checkpoint.adapters import Adapter
from litmodel.checkpoint.atomic import new_folder
from litmodel.checkpoint.files import WeightFiles
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.save import save_result
from litmodel.checkpoint.update import Drift
from litmodel.devices import explain_out_of_memory
from litmodel.errors import LitModelError


def merge(adapter: Adapter, out_dir: Path, dtype: torch.dtype | None = None) -> Drift:
    """`out_dir` appears whole or not at all. `dtype` is by default the one that the base is stored in."""
    if adapter.peft is None:
        method = adapter.settings["method"]
        raise LitModelError(
            f"Only LoRA can be merged, and {adapter.source} was trained with {method}. Run it as it is."
        )
    out_dir = out_dir.expanduser().resolve()
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise LitModelError(f"{out_dir} already exists and is not an empty folder. Give another --out_dir.")
    with new_folder(out_dir) as folder:
        tokenizer, drift = adapter.tokenizer(), Drift(dtype or _stored_dtype(adapter.base))
        with explain_out_of_memory("Merging holds one copy of the model; --precision bf16-true halves fp32."):
            model = adapter.load(torch.device("cpu"), drift.dtype, drift=drift)
        save_result(model, adapter.base, tokenizer, folder)
        adapter.generation_defaults().write(folder, tokenizer.eos_id if tokenizer else None)
    return drift


def _stored_dtype(base: Checkpoint) -> torch.dtype:
    """The type of most of the weights. What config.json says of it is often out of date."""
    files = WeightFiles(locate(base.source, revision=base.revision))
    sizes: Counter[torch.dtype] = Counter()
    for name, shape in files.shapes.items():
        if name.endswith(".weight"):
            sizes[files.dtype(name)] += math.prod(shape)
    return max(sizes, key=sizes.__getitem__, default=torch.float32)  # with no weights, loading will say so
