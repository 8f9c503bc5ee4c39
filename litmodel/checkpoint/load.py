"""Fill a model from a Hugging Face checkpoint, a tensor at a time, straight into its final place."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, nn

from litmodel.checkpoint.experts import unstack_weights
from litmodel.checkpoint.families import Family, read_config
from litmodel.checkpoint.files import ADAPTER_CONFIG, WeightFiles, read_json
from litmodel.checkpoint.generation import GenerationDefaults
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.names import Link, links, tensors_of
from litmodel.checkpoint.settings import Settings
from litmodel.checkpoint.update import Update, resize
from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.model import GPT, Linear
from litmodel.placement import Placement
from litmodel.quantize import quantize_linear, quantized_bytes
from litmodel.tokenizer import Tokenizer, chatglm_version

# Older files also hold causal masks and RoPE frequencies. They follow from the config, so they are knowingly skipped.
_DERIVED = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")
_BY_TOKEN = ("wte", "lm_head")  # the modules with a row for each token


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
        if (folder / ADAPTER_CONFIG).exists():
            raise LitModelError(
                f"{source} is an adapter, and a whole model is needed here. Give its base model, "
                "or make a model of a LoRA adapter with `litmodel merge_lora`."
            )
        settings = read_json(folder / "config.json")
        if settings.get("model_type") == "chatglm" and settings.get("rope_ratio", 1) != 1:
            settings |= {"chatglm_version": chatglm_version(folder)}  # each version means something else by it
        return Checkpoint(str(source), revision, folder, settings, *read_config(settings))

    @property
    def name(self) -> str:
        """What finds this model again from any working directory: its Hub id, or its folder's absolute path."""
        return str(self.folder.resolve()) if self.folder == Path(self.source).expanduser() else self.source

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.folder) if Tokenizer.exists(self.folder) else None

    def generation_defaults(self) -> GenerationDefaults:
        return GenerationDefaults.read(self.folder, self.settings)

    def load(
        self,
        device: torch.device | Placement,
        dtype: torch.dtype,
        build: Callable[[Config], GPT] = GPT,
        *,
        quantize: str | None = None,
        vocab_size: int | None = None,
        updates: Mapping[str, Update] | None = None,
        on_merge: Callable[[Tensor, Tensor], None] | None = None,
    ) -> GPT:
        """Make the model.

        Args:
            device: Where it goes.
            dtype: The type of its parameters.
            build: May make a subclass. The parameters that it adds get memory but no values: the caller sets them.
            quantize: "int8" or "int4" for the blocks' linear layers. Each is quantised as soon as it has been read.
            vocab_size: Resizes the embedding and the head. New rows start as the mean of the old.
            updates: A LoRA adapter's, by the checkpoint's names of modules. Each is merged as its tensor streams in.
            on_merge: Is shown each such tensor before and after, not yet rounded to `dtype`.
        """
        updates = updates or {}
        folder = locate(self.source, revision=self.revision)
        if folder != self.folder:
            raise LitModelError(f"{self.source} changed on the Hub while it was being fetched. Try again.")
        files = WeightFiles(folder)
        unstack_weights(files, self.family)
        # A base model saved without its head leaves out the first part of every name.
        prefix = self.family.blocks.split(".")[0] + "."
        stored = {name: name for name in files.shapes if not _DERIVED.search(name)}
        if not any(name.startswith(prefix) for name in stored):
            stored = {name if name.startswith("lm_head") else prefix + name: name for name in stored}

        tied = self.config.tie_embeddings and self._drop_tied_head(files, stored)
        with torch.device("meta"):  # shapes without values: no memory, and no random initialisation
            as_stored = GPT(replace(self.config, tie_embeddings=tied))
            model = build(replace(as_stored.config, vocab_size=vocab_size or self.config.vocab_size))
        plan = links(self.family, model)
        _check(as_stored, plan, files, stored)
        to_quantize = _quantizable(model) if quantize else set()
        placement, n_layer = device if isinstance(device, Placement) else Placement((device,)), model.config.n_layer
        n_bytes = {name: parameter.numel() * dtype.itemsize for name, parameter in model.named_parameters()}
        for name, linear in model.named_modules():
            if isinstance(linear, Linear) and linear in to_quantize:
                n_bytes[f"{name}.weight"] = quantized_bytes(linear.out_features, linear.in_features, str(quantize))
        placement.require_room(n_bytes, n_layer)

        def empty(name: str, like: Tensor) -> Tensor:
            return torch.empty(like.shape, dtype=dtype, device=placement.device_of(name, n_layer))

        def read(link: Link, kind: str) -> Tensor:
            if (name := f"{link.theirs}.{kind}") in stored:
                tensor = link.turn(files.read(stored[name]))
            else:  # a bias that only the adapter has
                tensor = torch.zeros(link.shape(tensors_of(model.get_submodule(link.ours))[kind]))
            if link.ours in _BY_TOKEN:
                tensor = resize(tensor, model.config.vocab_size)
            if link.theirs not in updates:
                return tensor
            before = tensor.to(placement.device_of(link.ours, n_layer))
            after = updates[link.theirs].apply(kind, before)
            if on_merge:
                on_merge(before, after)
            return after

        wte, head = (self.family.names[name] for name in _BY_TOKEN)
        if tied:
            stored[f"{head}.weight"] = stored[f"{wte}.weight"]
        may_part = wte in updates or head in updates
        modules = [list(group) for _, group in groupby(plan, key=lambda link: link.ours)]
        modules.sort(key=lambda pieces: files.file(stored[f"{pieces[0].theirs}.{pieces[0].kinds[0]}"]))  # by shard
        last_of = {_block_of(pieces[0].ours): pieces for pieces in modules}
        for pieces in modules:
            module = model.get_submodule(pieces[0].ours)
            if any(updates[link.theirs].B_bias is not None for link in pieces if link.theirs in updates):
                module.bias = nn.Parameter(torch.empty(len(tensors_of(module)["weight"]), device="meta"))
            for kind, placeholder in tensors_of(module, pieces[0].kinds).items():
                if tied and not may_part and module is model.lm_head and kind == "weight":
                    continue
                tensor = empty(pieces[0].ours, placeholder)
                for link in pieces:
                    _copy(torch.atleast_1d(tensor), link.rows, read(link, kind))
                setattr(module, kind, nn.Parameter(tensor))
            if isinstance(module, Linear) and module in to_quantize:
                quantize_linear(module, str(quantize))
            if (block := _block_of(pieces[0].ours)) and pieces is last_of[block]:
                _allocate_added(model, block, empty)
                placement.block_loaded(model, block)
        if tied and (not may_part or torch.equal(model.lm_head.weight, model.wte.weight)):
            model.lm_head.weight = model.wte.weight
        model.config.tie_embeddings = model.lm_head.weight is model.wte.weight
        _allocate_added(model, "", empty)
        model.rope_bits, model.activation = model.rope_bits.to(model.device), empty("", model.activation)
        placement.model_loaded(model)
        return model.eval()

    def _drop_tied_head(self, files: WeightFiles, stored: dict[str, str]) -> bool:
        """Keep one name of a tied pair. If the file holds both and they differ, they are not tied after all."""
        wte, head = (f"{self.family.names[name]}.weight" for name in _BY_TOKEN)
        if head in stored:
            if wte in stored and not torch.equal(files.read(stored[wte]), files.read(stored[head])):
                return False
            stored.setdefault(wte, stored.pop(head))
        return True


def _block_of(name: str) -> str:
    return ".".join(name.split(".")[:2]) if name.startswith("blocks.") else ""


def _allocate_added(model: GPT, within: str, empty: Callable[[str, Tensor], Tensor]) -> None:
    """Give memory to the parameters that a subclass added, which no file has."""
    for path, module in model.get_submodule(within).named_modules(prefix=within):
        for name, added in list(module.named_parameters(recurse=False)):
            if added.is_meta:
                setattr(module, name, nn.Parameter(empty(path, added)))


def _quantizable(model: GPT) -> set[Linear]:
    """The blocks' linear layers, but for routers: they are tiny, and one wrong choice of expert is a large error."""
    return {module for module in model.blocks.modules() if isinstance(module, Linear) and "router" not in module.parts}


def _copy(target: Tensor, rows: slice | Tensor, source: Tensor) -> None:
    target[rows] = source if isinstance(rows, slice) else source.to(target)


def _check(model: GPT, plan: list[Link], files: WeightFiles, stored: dict[str, str]) -> None:
    """Before any work: every tensor that we need is there, in the right shape, and there is no other."""
    expected = {}
    for link in plan:
        for kind, placeholder in tensors_of(model.get_submodule(link.ours), link.kinds).items():
            if not (link.ours == "lm_head" and placeholder is model.wte.weight):
                shape = link.shape(placeholder)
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
