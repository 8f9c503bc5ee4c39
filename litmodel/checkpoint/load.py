"""Fill a model from a Hugging Face checkpoint, a tensor at a time, straight into its final place."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, nn

from litmodel.checkpoint.families import Family, read_config
from litmodel.checkpoint.files import WeightFiles, read_json
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.names import Link, links
from litmodel.checkpoint.settings import Settings
from litmodel.config import Config
from litmodel.devices import require_memory
from litmodel.errors import LitModelError
from litmodel.model import GPT

# Older files also hold causal masks and RoPE frequencies. They follow from the config, so they are knowingly skipped.
_DERIVED = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder with its settings read. The weights are neither fetched nor opened until `load`."""

    source: str
    revision: str | None
    folder: Path
    settings: Settings  # config.json
    family: Family
    config: Config

    @staticmethod
    def open(source: str | Path, revision: str | None = None) -> "Checkpoint":
        folder = locate(source, revision=revision, weights=False)
        settings = read_json(folder / "config.json")
        return Checkpoint(str(source), revision, folder, settings, *read_config(settings))

    def load(self, device: torch.device, dtype: torch.dtype, build: Callable[[Config], GPT] = GPT) -> GPT:
        """`build` may make a subclass. The parameters that it adds get memory but no values: the caller sets them."""
        folder = locate(self.source, revision=self.revision)
        if folder != self.folder:
            raise LitModelError(f"{self.source} changed on the Hub while it was being fetched. Try again.")
        files = WeightFiles(folder)
        # A base model saved without its head leaves out the first part of every name.
        prefix = self.family.blocks.split(".")[0] + "."
        stored = {name: name for name in files.shapes if not _DERIVED.search(name)}
        if not any(name.startswith(prefix) for name in stored):
            stored = {name if name.startswith("lm_head") else prefix + name: name for name in stored}

        config = replace(self.config, tie_embeddings=self.config.tie_embeddings and self._drop_tied_head(files, stored))
        with torch.device("meta"):  # shapes without values: no memory, and no random initialisation
            model = build(config)
        plan = [link for link in links(self.family, model) if not (config.tie_embeddings and link.ours == "lm_head")]
        _check(model, plan, files, stored)
        require_memory(sum(p.numel() for p in model.parameters()) * dtype.itemsize, device)

        modules = [list(group) for _, group in groupby(plan, key=lambda link: link.ours)]
        modules.sort(key=lambda pieces: files.file(stored[f"{pieces[0].theirs}.weight"]))  # a shard at a time
        for pieces in modules:
            module = model.get_submodule(pieces[0].ours)
            for kind, placeholder in _tensors(module).items():
                tensor = torch.empty(placeholder.shape, dtype=dtype, device=device)
                for link in pieces:
                    _copy(tensor, link.rows, link.turn(files.read(stored[f"{link.theirs}.{kind}"])))
                setattr(module, kind, nn.Parameter(tensor))
        if config.tie_embeddings:
            model.lm_head.weight = model.wte.weight
        for module in model.modules():
            for name, added in list(module.named_parameters(recurse=False)):
                if added.is_meta:
                    setattr(module, name, nn.Parameter(torch.empty(added.shape, dtype=dtype, device=device)))
        return model.to(device).eval()

    def _drop_tied_head(self, files: WeightFiles, stored: dict[str, str]) -> bool:
        """Keep one name of a tied pair. If the file holds both and they differ, they are not tied after all."""
        wte, head = (f"{self.family.names[name]}.weight" for name in ("wte", "lm_head"))
        if head in stored:
            if wte in stored and not torch.equal(files.read(stored[wte]), files.read(stored[head])):
                return False
            stored.setdefault(wte, stored.pop(head))
        return True


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {kind: tensor for kind, tensor in module.named_parameters(recurse=False) if kind in ("weight", "bias")}


def _copy(target: Tensor, rows: slice | Tensor, source: Tensor) -> None:
    target[rows] = source if isinstance(rows, slice) else source.to(target)


def _check(model: GPT, plan: list[Link], files: WeightFiles, stored: dict[str, str]) -> None:
    """Before any work: every tensor that we need is there, in the right shape, and there is no other."""
    expected = {}
    for link in plan:
        for kind, placeholder in _tensors(model.get_submodule(link.ours)).items():
            rows = len(link.rows) if isinstance(link.rows, Tensor) else len(range(len(placeholder))[link.rows])
            shape = (rows, *placeholder.shape[1:])
            expected[f"{link.theirs}.{kind}"] = shape[::-1] if link.transposed else shape

    def some(names: list[str]) -> str:
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    if missing := [name for name in expected if name not in stored]:
        raise LitModelError(f"The weights lack {some(missing)}. They are damaged, or do not match config.json.")
    if extra := [stored[name] for name in stored if name not in expected]:
        raise LitModelError(f"{files.file(extra[0])} holds {some(extra)}, which config.json has no place for.")
    for name, shape in expected.items():
        name = stored[name]
        if files.shapes[name] != shape:
            found = f"{name} in {files.file(name)} has the shape {files.shapes[name]}"
            raise LitModelError(f"{found}, but config.json calls for {shape}.")
        if not files.dtype(name).is_floating_point or files.dtype(name).itemsize < 2:
            raise LitModelError(
                f"{name} in {files.file(name)} is stored as {files.dtype(name)}; use unquantised weights."
            )
