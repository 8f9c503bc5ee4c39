"""Fill a model from a Hugging Face checkpoint, a tensor at a time, straight into its final place."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from litmodel.checkpoint.families import OWN, Family, read_config
from litmodel.checkpoint.hf_config import GenerationDefaults, Settings
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.int4_file import Int4File
from litmodel.checkpoint.multimodal import text_settings
from litmodel.checkpoint.quantized import Format, OwnFormat, read_format
from litmodel.checkpoint.stored import StoredWeights
from litmodel.checkpoint.updates import ModuleUpdate
from litmodel.checkpoint.weights import ADAPTER_CONFIG, WeightMapping, map_weights, tensors_of
from litmodel.checkpoint.with_class import record_in, require_class
from litmodel.config import Config
from litmodel.devices import Placement
from litmodel.errors import LitModelError
from litmodel.files import read_json
from litmodel.model import GPT, Embedding, Linear
from litmodel.model_class import ModelClass, names_used_by
from litmodel.quantize import Int4, Int8, concatenate, quantize_linear, quantized_bytes
from litmodel.tokenizer import Tokenizer, chatglm_version

PRECISION_KEY = "litmodel_precision"  # in config.json
_QUANTIZERS: dict[str, Any] = {"int8": Int8, "int4": Int4}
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
    quantization: Format | None = None  # if it comes quantised
    # How `load` quantises the blocks' linear layers: int8, int4, int4-rtn or "none". With None, an adapter may choose.
    quantize: str | None = None
    calibration: Path | None = None  # for int4: a file of calibrated weights. Without one, int4 is int4-rtn
    quantize_head: bool = False  # with them, the head: always to int8, as its errors go straight into the logits
    fingerprint: str | None = None  # that which its weights must have, as an adapter was trained on them
    model_class: ModelClass | None = None  # the user's, in place of GPT. `config` then has its fields too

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
        family, config = read_config(settings)
        quantization = text_settings(settings).get("quantization_config")
        return Checkpoint(
            str(source), revision, folder, settings, family, config, read_format(quantization) if quantization else None
        )

    @property
    def name(self) -> str:
        """What finds this model again from any working directory: its Hub id, or its folder's absolute path."""
        return str(self.folder.resolve()) if self.folder == Path(self.source).expanduser() else self.source

    @property
    def class_record(self) -> Settings | None:
        """What it records of the class that it was made with, if any."""
        return record_in(self.settings, self.source) if self.family is OWN else None

    @property
    def kind(self) -> type[GPT]:
        return self.model_class.kind if self.model_class else GPT

    @property
    def added(self) -> Collection[str]:
        """The names of the tensors that the user's class adds."""
        return self.model_class.added if self.model_class else ()

    def with_class(self, model_class: ModelClass, own: Mapping[str, Any]) -> "Checkpoint":
        """`own` has values for the fields that the class adds to Config."""
        fitted = model_class.fitted(self.config, own)
        return replace(self, config=fitted.config, model_class=fitted)

    def mappings(self, model: GPT) -> list[WeightMapping]:
        """`map_weights`, without what the user's class has added or removed, whatever its names are."""
        mappings = map_weights(self.family, model)
        if not (own := self.model_class):
            return mappings
        kept = {name.rpartition(".")[0] for name in own.kept}
        others = {*own.added, *own.derived, *own.shared, *own.removed}
        return [
            replace(each, kinds=tuple(kind for kind in each.kinds if f"{each.ours}.{kind}".lstrip(".") not in others))
            for each in mappings
            if each.ours in kept
        ]

    @property
    def quantize_mode(self) -> str | None:
        """As in quantize.py."""
        return {"none": None, "int4-rtn": "int4"}.get(self.quantize or "none", self.quantize)

    @property
    def calibrated_file(self) -> Path | None:
        """That which `load` takes its int4 weights from, if any."""
        return self.calibration if self.quantize == "int4" else None

    def quantize_mode_of(self, name: str, module: nn.Module) -> str | None:
        """How `load` quantises one of our modules, if it does."""
        if self.model_class and self.model_class.owns(f"{name}.weight"):
            return None
        if name == "lm_head":
            return "int8" if self.quantize_mode and self.quantize_head else None
        return self.quantize_mode if _is_quantizable(module, name) else None

    def quantized_otherwise(self, model: GPT) -> list[str]:
        """Those of a model's layers that are not quantised as `load` would have them."""
        modes = {} if isinstance(self.quantization, OwnFormat) else {kind: mode for mode, kind in _QUANTIZERS.items()}
        return [
            name
            for name, module in model.named_modules()
            if isinstance(module, Linear) and modes.get(type(module.quantized)) != self.quantize_mode_of(name, module)
        ]

    @property
    def precision(self) -> str | None:
        """The precision that the weights need, if a device's usual one would not do."""
        return None if self.quantize_mode else self.settings.get(PRECISION_KEY)

    def as_merged(self) -> "Checkpoint":
        """For saving it with an adapter merged in. Loading that in half precision would round the change away."""
        return replace(self, settings=self.settings | {PRECISION_KEY: "32-true"})

    def pinned(self) -> "Checkpoint":
        """With the fingerprint of its weights as they are now, unless it has one."""
        return replace(self, fingerprint=self.fingerprint or self.stored_weights().fingerprint())

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.folder, self.generation_defaults().eos_ids) if Tokenizer.exists(self.folder) else None

    def generation_defaults(self) -> GenerationDefaults:
        return GenerationDefaults.read(self.folder, text_settings(self.settings))

    def __getstate__(self) -> dict:
        """A family is made of lambdas, which cannot be pickled. So a copy looks its family up again."""
        return vars(self) | {"family": None}

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state, family=read_config(state["settings"])[0])

    def load(
        self,
        device: torch.device | Placement,
        dtype: torch.dtype,
        build: Callable[[Config], GPT] | None = None,
        *,
        dequantize: bool = False,
        as_stored: bool = False,
        vocab_size: int | None = None,
        updates: Mapping[str, ModuleUpdate] | None = None,
        on_merge: Callable[[Tensor, Tensor], None] | None = None,
    ) -> GPT:
        """Make the model. A layer that is to be quantised is so as soon as it has been read.

        Args:
            device: Where it goes.
            dtype: The type of its parameters.
            build: May make a subclass. The parameters that it adds get memory but no values: the caller sets them.
                Those of `model_class` keep the values that it gives them, or get those that were saved.
            dequantize: Give plain weights in `dtype`, with the values that the quantised ones would have.
            as_stored: Keep each matrix in the type that it is stored in, where that is narrower than `dtype`.
            vocab_size: Resizes the embedding and the head. New rows start as the mean of the old.
            updates: A LoRA adapter's, by the checkpoint's names of modules. Each is merged as its tensor streams in.
            on_merge: Is shown each such tensor before and after, not yet rounded to `dtype`.
        """
        if self.quantize_mode and self.quantization:
            raise LitModelError(
                f"{self.source} comes quantised, and would lose more by a second rounding. Leave out quantize."
            )
        require_class(self.class_record, self.model_class, self.source)
        stored = self.stored_weights()
        if self.fingerprint and self.fingerprint != stored.fingerprint():
            raise LitModelError(
                f"{self.source} no longer has the weights that the adapter was trained on. Name the base yourself: "
                "`litmodel generate BASE --adapter ADAPTER`, or merge_lora's --base. A result that a later run "
                "replaced is in a folder such as previous-1, and a Hub model's earlier commit needs --revision."
            )
        if calibrated := Int4File(self.calibrated_file) if self.calibrated_file else None:
            calibrated.require_base(stored.fingerprint(), self.source)
        tied = self.config.tie_embeddings and stored.tie_head()
        # Training may change rows of the head, so only a model that is built as it was saved keeps that quantised.
        keeps_head = build is None and not tied and vocab_size in (None, self.config.vocab_size)
        build = build or (self.model_class.build if self.model_class else GPT)
        with torch.device("meta"):  # shapes without values: no memory, and no random initialisation
            plain = GPT(replace(self.config, tie_embeddings=tied))
            model = build(replace(plain.config, vocab_size=vocab_size or self.config.vocab_size))
        if self.model_class:
            self._start_class(self.model_class, model, stored)
        mappings = self.mappings(model)
        stored.check(plain, mappings)

        placement = device if isinstance(device, Placement) else Placement((device,))
        settings = placement, dtype, dequantize, keeps_head, as_stored, updates or {}, on_merge
        loader = _Loader(self, model, stored, calibrated, *settings)
        wte, head = (self.family.names[name] for name in _BY_TOKEN)
        placement.require_fit(loader.n_bytes(mappings), model.config.n_layer)
        tied = tied and not self.quantize_mode_of("lm_head", model.lm_head)
        # An adapter may move a tied pair apart. Then both are read, and they stay tied only if they come out equal.
        shared = tied and wte not in loader.updates and head not in loader.updates
        loader.fill(mappings, skip_head=shared)
        if shared or (tied and torch.equal(model.lm_head.weight, model.wte.weight)):
            model.lm_head.weight = model.wte.weight
        model.config.tie_embeddings = is_tied(model)
        loader.finish()
        return model.eval()

    def _start_class(self, own: ModelClass, model: GPT, stored: StoredWeights) -> None:
        """Its tensors get the values of an adapter or a resumed run, or else any that were saved with this model."""
        for name, module in model.named_modules():
            comes_quantized = self.quantization and _is_quantizable(module, name) and f"{name}.weight" in own.kept
            if (comes_quantized or self.quantize_mode_of(name, module)) and "weight" in names_used_by(module):
                cause = f"{name} of {own.name} reads its own weight, which a quantised layer lacks"
                raise LitModelError(f"{cause}. Call super().forward there, or use unquantised weights.")
        own.start(model, stored.added() if own.values is None and self.class_record else own.values)

    def digest(self) -> str:
        """A hash of config.json and of the weights' files."""
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode())
        for path in self.stored_weights().paths():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    @torch.no_grad()
    def changed_parameters(self, model: GPT) -> list[str]:
        """Those of a loaded model's that no longer have the values in the files. Quantised weights are passed over."""
        stored, changed = self.stored_weights(), []
        stored.tie_head()
        for mapping in self.mappings(model):
            for kind, parameter in tensors_of(model.get_submodule(mapping.ours), mapping.kinds).items():
                now, name = torch.atleast_1d(parameter)[mapping.rows].cpu(), f"{mapping.theirs}.{kind}"
                then = torch.atleast_1d(_oriented(stored, mapping, kind)) if name in stored.names else None
                if then is None or not torch.equal(now, then.to(now.dtype)):
                    changed.append(f"{mapping.ours}.{kind}")
        return changed

    def weight_reader(self, model: GPT) -> Callable[[str], Tensor]:
        """A function from the name of one of a model's linear layers to its weight in the files, as fp32."""
        stored = self.stored_weights()
        pieces = {each[0].ours: each for each in _by_module(self.mappings(model))}
        return lambda name: _fused_weight(stored, pieces[name], model.get_submodule(name), torch.device("cpu"))

    def head_weight(self) -> Tensor:
        """(vocab_size, n_embd), as it is stored. Nothing else is read."""
        stored = self.stored_weights()
        wte, head = (f"{self.family.names[name]}.weight" for name in _BY_TOKEN)
        if head not in stored.names and wte not in stored.names:
            raise LitModelError(f"The weights lack {head}. They are damaged, or do not match config.json.")
        return stored.read(head if head in stored.names else wte)

    def stored_weights(self) -> StoredWeights:
        """Fetch the weights' files, and open them."""
        if locate(self.source, revision=self.revision) != self.folder:
            raise LitModelError(f"{self.source} changed on the Hub while it was being fetched. Try again.")
        return StoredWeights(self.folder, self.family, self.config, self.quantization)


@dataclass(frozen=True)
class _Loader:
    """Gives a model on the meta device its memory and its values. `Checkpoint.load` explains the fields."""

    checkpoint: Checkpoint
    model: GPT
    stored: StoredWeights
    calibrated: Int4File | None
    placement: Placement
    dtype: torch.dtype
    dequantize: bool
    keeps_head: bool
    as_stored: bool
    updates: Mapping[str, ModuleUpdate]
    on_merge: Callable[[Tensor, Tensor], None] | None

    def n_bytes(self, mappings: list[WeightMapping]) -> dict[str, int]:
        """What each parameter will take once it is loaded."""
        sizes = {name: parameter.numel() * self.dtype.itemsize for name, parameter in self.model.named_parameters()}
        for pieces in _by_module(mappings):
            name = f"{pieces[0].ours}.weight"
            module: Any = self.model.get_submodule(pieces[0].ours)
            if (mode := self._mode_of(pieces)) and not self.dequantize:
                sizes[name] = quantized_bytes(module.out_features, module.in_features, mode)
            elif (stored_as := self.checkpoint.quantization) and self._stays_quantized(module, pieces):
                sizes[name] = stored_as.n_bytes(module.out_features, module.in_features)
            elif name in sizes:
                sizes[name] = module.weight.numel() * self._dtype_of(pieces, "weight").itemsize
        return sizes

    def fill(self, mappings: list[WeightMapping], skip_head: bool) -> None:
        """Read module after module, a shard at a time, and hand each block over as soon as it is whole."""
        modules = _by_module(mappings)
        modules.sort(key=lambda pieces: self._file_of(pieces[0]))
        last_of = {_block_of(pieces[0].ours): pieces for pieces in modules}
        for pieces in modules:
            self._fill_module(pieces, skip_weight=skip_head and pieces[0].ours == "lm_head")
            if (block := _block_of(pieces[0].ours)) and pieces is last_of[block]:
                self._hand_over(block)
        for layer in range(len(self.model.blocks)):  # a user's block may have no stock layer at all
            if (block := f"blocks.{layer}") not in last_of:
                self._hand_over(block)

    def _hand_over(self, block: str) -> None:
        self._allocate_added(block)
        self.placement.block_loaded(self.model, block)

    def finish(self) -> None:
        model = self.model
        self._allocate_added("")
        for rope in filter(None, (model.rope, model.local_rope)):
            rope.to(model.device)
        model.dtype_holder = self._empty("", model.dtype_holder)  # its dtype is `model.dtype`
        self.placement.model_loaded(model)

    def _fill_module(self, pieces: list[WeightMapping], skip_weight: bool) -> None:
        """One module of ours, from the one or more of theirs that it fuses."""
        name = pieces[0].ours
        module: Any = self.model.get_submodule(name)
        mode = self._mode_of(pieces)
        if any(self.updates[mapping.theirs].B_bias is not None for mapping in pieces if mapping.theirs in self.updates):
            module.bias = nn.Parameter(torch.empty(len(tensors_of(module)["weight"]), device="meta"))
        if self._stays_quantized(module, pieces):
            self._fill_quantized(module, pieces)
        elif not self.dequantize and (calibrated := self._calibrated(pieces)):
            module.quantized, mode = calibrated.to(self._device_of(name)), None
            del module.weight
        for kind, placeholder in tensors_of(module, pieces[0].kinds).items():
            if skip_weight and kind == "weight":
                continue
            tensor = self._empty(name, placeholder, self._dtype_of(pieces, kind))
            rounded = self._rounded(pieces, mode) if mode and self.dequantize and kind == "weight" else None
            for mapping in pieces:
                part = self._read(mapping, kind) if rounded is None else rounded[mapping.rows]
                _copy(torch.atleast_1d(tensor), mapping.rows, self._merged(mapping, kind, part))
            setattr(module, kind, nn.Parameter(tensor) if isinstance(placeholder, nn.Parameter) else tensor)
        if mode and not self.dequantize:
            quantize_linear(module, mode)

    def _mode_of(self, pieces: list[WeightMapping]) -> str | None:
        return self.checkpoint.quantize_mode_of(pieces[0].ours, self.model.get_submodule(pieces[0].ours))

    def _calibrated(self, pieces: list[WeightMapping]) -> Int4 | None:
        """Not where an adapter must first be merged into the weight."""
        is_merged = not self.dequantize and any(mapping.theirs in self.updates for mapping in pieces)
        if not self.calibrated or self._mode_of(pieces) != "int4" or is_merged:
            return None
        module: Any = self.model.get_submodule(pieces[0].ours)
        return self.calibrated.read(pieces[0].ours, module.in_features)

    def _rounded(self, pieces: list[WeightMapping], mode: str) -> Tensor:
        """A weight's values once it is quantised. Its parts are rounded together, as they are for training."""
        name = pieces[0].ours
        if calibrated := self._calibrated(pieces):
            return calibrated.dequantize()
        if name == "lm_head":  # it has one part, whose vocabulary may be resized
            return _QUANTIZERS[mode](self._read(pieces[0], "weight").to(self._device_of(name))).dequantize()
        weight = _fused_weight(self.stored, pieces, self.model.get_submodule(name), self._device_of(name))
        return _QUANTIZERS[mode](weight).dequantize()

    def _file_of(self, mapping: WeightMapping) -> Path:
        first_kind = next(iter(tensors_of(self.model.get_submodule(mapping.ours), mapping.kinds)))
        return self.stored.file(f"{mapping.theirs}.{first_kind}")

    def _stays_quantized(self, module: nn.Module, pieces: list[WeightMapping]) -> TypeGuard[Linear]:
        """Not if only some of its parts are, nor if an adapter is merged into it."""
        name = pieces[0].ours
        if self.dequantize or not (_is_quantizable(module, name) or (name == "lm_head" and self.keeps_head)):
            return False
        return all(
            self.stored.is_quantized(f"{each.theirs}.weight") and each.theirs not in self.updates for each in pieces
        )

    def _fill_quantized(self, module: Linear, pieces: list[WeightMapping]) -> None:
        weight = concatenate([self.stored.read_quantized(f"{mapping.theirs}.weight") for mapping in pieces])
        if isinstance(rows := pieces[0].rows, Tensor):  # their rows are in another order
            weight = weight.select_rows(rows.argsort())
        module.quantized = weight.to(self._device_of(pieces[0].ours))
        del module.weight

    def _dtype_of(self, pieces: list[WeightMapping], kind: str) -> torch.dtype:
        """The stored type if it loses nothing: not where an adapter is merged in, nor for parts of unlike types."""
        if kind == "e_score_correction_bias":  # its values are large, and experts are chosen by their small differences
            return torch.promote_types(self.dtype, torch.float32)
        is_matrix = kind == "weight" and isinstance(self.model.get_submodule(pieces[0].ours), Linear | Embedding)
        is_merged = any(mapping.theirs in self.updates for mapping in pieces)
        stored = {self.stored.dtype(f"{mapping.theirs}.weight") for mapping in pieces} if is_matrix else set()
        exact = stored.pop() if len(stored) == 1 and not is_merged else torch.float32
        if is_matrix and self._mode_of(pieces) and not self.dequantize:
            return exact  # a rounding before this one would change some codes, so precisions would have unlike bases
        return exact if self.as_stored and is_matrix and exact.itemsize < self.dtype.itemsize else self.dtype

    def _read(self, mapping: WeightMapping, kind: str) -> Tensor:
        if f"{mapping.theirs}.{kind}" in self.stored.names:
            tensor = _oriented(self.stored, mapping, kind)
        else:  # a bias that only the adapter has
            tensor = torch.zeros(mapping.shape(tensors_of(self.model.get_submodule(mapping.ours))[kind]))
        return resize_vocabulary(tensor, self.model.config.vocab_size) if mapping.ours in _BY_TOKEN else tensor

    def _merged(self, mapping: WeightMapping, kind: str, tensor: Tensor) -> Tensor:
        if mapping.theirs not in self.updates or kind not in ("weight", "bias"):
            return tensor
        before = tensor.to(self._device_of(mapping.ours))
        after = self.updates[mapping.theirs].apply(kind, before)
        if self.on_merge:
            self.on_merge(before, after)
        return after

    def _allocate_added(self, within: str) -> None:
        """Give memory to the parameters that a subclass added, which no file has."""
        if own := self.checkpoint.model_class:
            own.place(self.model, within, self._device_of(within), self.dtype)
        for path, module in self.model.get_submodule(within).named_modules(prefix=within):
            for name, added in list(module.named_parameters(recurse=False)):
                if added.device.type != self._device_of(path).type:  # the meta device, as a rule
                    setattr(module, name, nn.Parameter(self._empty(path, added)))

    def _empty(self, name: str, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(like.shape, dtype=dtype or self.dtype, device=self._device_of(name))

    def _device_of(self, name: str) -> torch.device:
        return self.placement.device_of(name, self.model.config.n_layer)


def is_tied(model: GPT) -> bool:
    """Whether the head shares the embedding's weight. A quantised head has none."""
    return getattr(model.lm_head, "weight", None) is model.wte.weight


def resize_vocabulary(tensor: Tensor, rows: int) -> Tensor:
    """With the mean as its row, a new token starts out neither likely nor strange."""
    if rows <= len(tensor):
        return tensor[:rows]
    mean = tensor.mean(dim=0, keepdim=True, dtype=torch.float32).to(tensor.dtype)
    return torch.cat([tensor, mean.repeat_interleave(rows - len(tensor), dim=0)])


def _by_module(mappings: list[WeightMapping]) -> list[list[WeightMapping]]:
    return [list(group) for _, group in groupby(mappings, key=lambda mapping: mapping.ours)]


def _block_of(name: str) -> str:
    return ".".join(name.split(".")[:2]) if name.startswith("blocks.") else ""


def _is_quantizable(module: nn.Module, name: str) -> TypeGuard[Linear]:
    """The blocks' linear layers, but for a few small ones.

    One wrong choice of expert, or rate of decay, is a large error. And latent attention needs `kv_up` as a matrix.
    """
    if not (name.startswith("blocks.") and isinstance(module, Linear)):
        return False
    return module.parts.keys().isdisjoint(("router", "decay")) and not name.endswith(".kv_up")


def _fused_weight(stored: StoredWeights, pieces: list[WeightMapping], layer: Any, device: torch.device) -> Tensor:
    weight = torch.empty(layer.out_features, layer.in_features, dtype=torch.float32, device=device)
    for mapping in pieces:
        _copy(weight, mapping.rows, _oriented(stored, mapping, "weight"))
    return weight


def _oriented(stored: StoredWeights, mapping: WeightMapping, kind: str) -> Tensor:
    name = f"{mapping.theirs}.{kind}"
    return stored.read(name) if stored.is_quantized(name) else mapping.orient(stored.read(name))


def _copy(target: Tensor, rows: slice | Tensor, source: Tensor) -> None:
    target[rows] = source if isinstance(rows, slice) else source.to(target)
