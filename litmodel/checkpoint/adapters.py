"""An adapter of any kind, in PEFT's format or ours, together with its base."""

import math
import re
import shlex
import warnings
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from litmodel import methods
from litmodel.checkpoint import with_class
from litmodel.checkpoint.families import CLASS_VERSION
from litmodel.checkpoint.hf_config import GenerationDefaults, Settings
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.load import Checkpoint, resize_vocabulary
from litmodel.checkpoint.multimodal import text_settings
from litmodel.checkpoint.peft import ON_A_CLASS, PeftSettings, read_updates
from litmodel.checkpoint.trained_beside import as_trained, describe_base, recorded_fingerprint, weights_of
from litmodel.checkpoint.updates import ModuleUpdate
from litmodel.checkpoint.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WeightFiles, WeightMapping, write_tensors
from litmodel.devices import Placement
from litmodel.errors import LitModelError
from litmodel.files import read_json, write_json
from litmodel.lora import Factors, FrozenLinear, WeightAndBias, device_of, has_own_forward, install
from litmodel.model import GPT, Embedding, Linear, layer_of
from litmodel.model_class import ModelClass, tensor_at
from litmodel.tokenizer import Tokenizer, read_chat_template

SharedAdapter = tuple[dict[str, Factors], dict[str, WeightAndBias]]  # what `LoRAManager.add` takes

_BITSANDBYTES_COPY = re.compile(r"(?P<original>.+?)(-unsloth)?-bnb-[48]bit", re.IGNORECASE)  # as Unsloth names them


def open_model(
    source: str | Path,
    adapter: str | Path | None = None,
    revision: str | None = None,
    quantize: str | None = None,
    quantize_head: bool = False,
) -> tuple[Checkpoint, "Adapter | None"]:
    """The base and the adapter, if any, that a user's names stand for. `revision` is that of `source`.

    Without `quantize`, the base is quantised as it was when the adapter was trained.
    """
    opened = None
    if adapter is not None:
        opened = Adapter.open(adapter, base=Checkpoint.open(source, revision))
    elif (locate(source, revision=revision, weights=False) / ADAPTER_CONFIG).exists():
        opened = Adapter.open(source, revision)
    base = opened.base if opened else Checkpoint.open(source, revision)
    if quantize:
        base = replace(base, quantize=quantize, quantize_head=quantize_head)
    return base, opened and replace(opened, base=base)


def use_class(
    base: Checkpoint, adapter: "Adapter | None", given: ModelClass | None, model_config: Mapping[str, Any] | None
) -> tuple[Checkpoint, "Adapter | None"]:
    """What `open_model` gave, with the user's class in place of GPT. A result that needs another is refused."""
    results = [each for each in (base, adapter) if each and each.class_record]
    for result in results:
        with_class.require_class(result.class_record, given, result.source)
    if given is None:
        if model_config:
            raise LitModelError("model_config sets the fields that a class adds to Config. Give model_class too.")
        return base, adapter
    record = results[-1].class_record if results else None
    if record:
        with_class.note_if_changed(record, given, results[-1].source)
    base = base.with_class(given, with_class.own_settings_in(record, model_config))
    if base.model_class and not base.class_record:
        base.model_class.require_fits_pretrained(base.source)
    return base, adapter and replace(adapter, base=base)


@dataclass
class Drift:
    """How much of the adapter's change is lost by rounding the fp32 sums to `dtype`."""

    dtype: torch.dtype
    _change: float = 0.0  # sums of squares
    _error: float = 0.0

    def add(self, before: Tensor, after: Tensor) -> None:
        self._change += torch.dist(after, before.float()).item() ** 2
        self._error += torch.dist(after, after.to(self.dtype).float()).item() ** 2
        if not math.isfinite(self._error):
            raise LitModelError(f"Merged weights are not finite in {self.dtype}. Check the adapter, or use 32-true.")

    @property
    def share(self) -> float:
        """The norm of the error, over the norm of the change."""
        return math.sqrt(self._error / self._change) if self._change else 0.0

    @property
    def is_large(self) -> bool:
        """Whether a model that is saved so would have lost too much."""
        return self.share > 0.05

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"Drift from rounding to {name}: {self.share:.1%} of the adapter's change."


@dataclass(frozen=True)
class Adapter:
    """An adapter's folder with its settings read and checked. No weights are fetched until they are needed."""

    source: str | Path
    revision: str | None
    folder: Path
    settings: Settings  # adapter_config.json
    peft: PeftSettings | None  # None in our own format
    base: Checkpoint

    @staticmethod
    def open(source: str | Path, revision: str | None = None, base: Checkpoint | None = None) -> "Adapter":
        """Without `base`, the base is the one that the adapter names."""
        folder = locate(source, revision=revision, weights=False)
        if not (file := folder / ADAPTER_CONFIG).exists():
            raise LitModelError(f"{source} is a whole model, and an adapter is needed here: it has no {file.name}.")
        settings, peft = read_json(file), None
        if "format_version" in settings and settings.get("peft_type") != ON_A_CLASS:
            _check_own_format(settings, file)
        else:
            peft = PeftSettings(settings, file)
        base = as_trained(base or _named_base(source, settings), folder)
        return Adapter(source, revision, folder, settings, peft, base)

    @property
    def class_record(self) -> Settings | None:
        """What it records of the class that it was trained on, if any."""
        return with_class.record_in(self.settings, self.source)

    def trained_base(self) -> Checkpoint:
        """`base`, with the values that the adapter's run gave to the class's own tensors."""
        with_class.require_class(self.class_record, self.base.model_class, self.source)
        if not (self.class_record and self.base.model_class):
            return self.base
        values = with_class.read_added(self._all_files())
        return replace(self.base, model_class=replace(self.base.model_class, values=values))

    def load(
        self,
        device: torch.device | Placement,
        dtype: torch.dtype,
        *,
        as_stored: bool = False,
        drift: Drift | None = None,
    ) -> GPT:
        """The adapted model. With LoRA that is a plain GPT, into which it is merged wherever that is exact.

        With `drift`, the model is for saving: it is all merged, into plain weights, and what rounding loses is added
        to `drift` for the caller to report.
        """
        base = self.trained_base()
        if self.peft is None:
            build = methods.builder(self.settings["method"], self.settings["settings"], base.model_class)
            vocab_size = self.settings["vocab_size"]
            model = base.load(device, dtype, build, as_stored=as_stored, vocab_size=vocab_size)
            for name, tensor in self.own_tensors(model).items():
                _set_trained(model, name, tensor)
            return model

        updates, vocab_size = self.updates()
        if vocab_size > self.base.config.vocab_size:
            for name in (str(self.base.family.names[ours]) for ours in ("wte", "lm_head")):
                if updates.get(name, ModuleUpdate()).weight is None:
                    warnings.warn(f"{self.source} adds tokens but has no {name}; they get its mean row.", stacklevel=2)
        # Rounding the sum to half precision loses much of a small change, and rounding it to a few bits loses it all.
        # In fp32 it is exact, but then weights that were to stay in 16 bits would take twice as long to read.
        is_narrow = self.base.quantize_mode or self.base.quantization or (as_stored and _stays_narrow(base, updates))
        is_exact = dtype == torch.float32 and not is_narrow
        unmerged = _take_factors(updates, base, dtype, every_layer=not (is_exact or drift))
        if drift and unmerged:
            raise cannot_merge(next(iter(unmerged)))
        has_dora = any(update.magnitude is not None for update in updates.values())
        measured = drift or Drift(dtype)
        model = base.load(
            device,
            dtype,
            dequantize=drift is not None,
            as_stored=as_stored,
            vocab_size=vocab_size,
            updates=updates,
            on_merge=measured.add if drift or (has_dora and dtype != torch.float32) else None,
        )
        if drift is None and measured.share > 0.1:
            warnings.warn(f"DoRA runs only merged. {measured} --precision 32-true avoids it.", stacklevel=2)
        if any(".experts." in name for name in unmerged):
            way_out = "Merged by `litmodel merge_lora`, they are faster"
            warnings.warn(f"Experts with LoRA that is not merged run one by one. {way_out}.", stacklevel=2)
        for name, (A, B) in _fused_factors(model, base.mappings(model), unmerged).items():
            layer = model.get_submodule(name)  # the adapter's own scale is already in B
            install(layer, FrozenLinear, A=nn.Buffer(A), B=nn.Buffer(B.T), scale=1.0, dropout=0.0)
        return model

    def updates(self) -> tuple[dict[str, ModuleUpdate], int]:
        """A LoRA adapter unmerged: its updates by the checkpoint's names of modules, and its vocabulary's size."""
        if self.peft is None:
            method = self.settings["method"]
            raise LitModelError(f"{self.source} was trained with {method}, not LoRA. Run it alone and unmerged.")
        updates, vocab_size = read_updates(self.peft, self._files(), self.base)
        self._check_tokenizer(vocab_size)
        return updates, vocab_size

    def own_tensors(self, model: GPT) -> dict[str, Tensor]:
        """In our own format: what was trained, by parameter name, checked against the method's `model`."""
        self._check_tokenizer(model.config.vocab_size)
        return _read_own_tensors(model, self._files(), self.base)

    def for_a_shared_batch(self, model: GPT) -> SharedAdapter:
        alone = f"Run it alone: `litmodel generate {self.source}`, or LLM.load with adapter="
        if self.peft is None:
            raise LitModelError(
                f"{self.source} cannot share a batch: it is {self.settings['method']}, not LoRA. {alone}."
            )
        if difference := self._class_differs(model):
            raise LitModelError(f"{self.source} cannot share a batch: it has its own {difference}. {alone}.")
        if self.base.quantized_otherwise(model):
            raise LitModelError(
                f"{self.source} was trained beside {weights_of(self.base)}, and the model has others. {alone}. "
                "Or load the base with --quantize int8, int4 or none, which then holds for every adapter."
            )
        updates, vocab_size = self.updates()
        try:
            return _split_for_a_shared_batch(model, self.base, updates, vocab_size)
        except LitModelError as error:
            raise LitModelError(f"{self.source} cannot share a batch: {error}. {alone}.") from error

    def _class_differs(self, model: GPT) -> str | None:
        """The name of a setting or a tensor of the user's class that was not, in training, what it is in `model`."""
        own, record = self.trained_base().model_class, self.class_record
        if not (own and record and own.values is not None):
            return None
        with_class.note_if_changed(record, own, self.source)
        now = own.own_settings(model.config)
        differing = [name for name, value in record["config"].items() if now.get(name) != value]
        differing += own.added.keys() ^ own.values.keys()
        both = [name for name in own.added if name in own.values]
        differing += [name for name in both if not torch.equal(own.values[name], tensor_at(model, name).cpu())]
        return next(iter(differing), None)

    def tokenizer(self) -> Tokenizer | None:
        """The adapter's tokenizer and its chat template, each where it has one, and otherwise the base's."""
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        folder = next(filter(Tokenizer.exists, (self.folder, self.base.folder)), None)
        if folder is None:
            return None
        tokenizer = Tokenizer(folder, self.generation_defaults().eos_ids)
        tokenizer.chat_template = read_chat_template(self.folder) or read_chat_template(self.base.folder)
        return tokenizer

    def generation_defaults(self) -> GenerationDefaults:
        has_own = (self.folder / "generation_config.json").exists()
        return GenerationDefaults.read(self.folder if has_own else self.base.folder, text_settings(self.base.settings))

    def _check_tokenizer(self, vocab_size: int) -> None:
        """Tokens are often added to an adapter's tokenizer while the rows that were trained for them are not saved."""
        if (own := self._tokenizer) is None or own.vocab_size <= vocab_size:
            return
        if (of_base := self.base.tokenizer()) is None or of_base.vocab_size < own.vocab_size:
            first = own.decode([vocab_size], skip_special_tokens=False)
            sizes = f"{own.vocab_size:,} tokens, and its model has rows for {vocab_size:,}"
            lost = f"Text with {first!r} or a later token will be refused"
            warnings.warn(f"The tokenizer of {self.source} has {sizes}. {lost}.", stacklevel=2)

    def _files(self) -> WeightFiles:
        """Without the tensors of a user's class."""
        files = self._all_files()
        for name in [name for name in files.shapes if self.class_record and name.startswith(with_class.PREFIX)]:
            files.divide(name, {})
        return files

    def _all_files(self) -> WeightFiles:
        if locate(self.source, revision=self.revision) != self.folder:
            raise LitModelError(f"{self.source} changed on the Hub while it was being fetched. Try again.")
        return WeightFiles(self.folder, "adapter_model")


def _named_base(source: str | Path, settings: Settings) -> Checkpoint:
    way_out = f"To name the base yourself: `litmodel generate BASE --adapter {source}`, or merge_lora's --base."
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not name or not isinstance(name, str):
        raise LitModelError(f"The adapter {source} does not name its base model. {way_out}")
    if found := _BITSANDBYTES_COPY.fullmatch(name):
        command = shlex.join(
            ["litmodel", "generate", found["original"], "--adapter", str(source), "--quantize", "int4"]
        )
        raise LitModelError(
            f"The adapter names {name}, a bitsandbytes copy of its base, which litmodel does not read. "
            f"Run it on the original: `{command}`. To merge it, give merge_lora --base {found['original']}."
        )
    try:
        return replace(Checkpoint.open(name, revision), fingerprint=recorded_fingerprint(settings))
    except LitModelError as error:
        raise LitModelError(f"Cannot open the base that the adapter {source} names. {error} {way_out}") from error


# LoRA that is not merged: beside weights of few bits, or beside other adapters


def cannot_merge(name: str) -> LitModelError:
    cause = f"{name} has a forward of its own, so LoRA merged into it would compute something else"
    return LitModelError(f"{cause}. Keep it as an adapter.")


def _stays_narrow(base: Checkpoint, updates: dict[str, ModuleUpdate]) -> bool:
    """Whether LoRA is better kept beside its weights than merged into fp32 ones. Experts have no kernel for that."""
    if any(".experts." in name for name in updates):
        return False
    stored = base.stored_weights()
    return any(stored.dtype(f"{name}.weight").itemsize < 4 for name in updates if f"{name}.weight" in stored.names)


def _take_factors(
    updates: dict[str, ModuleUpdate], base: Checkpoint, dtype: torch.dtype, every_layer: bool
) -> dict[str, ModuleUpdate]:
    """Take the A and B of each linear layer out of `updates`, and return them. What is left loses nothing by merging.

    An embedding's rows are activations, and are rounded in any case. DoRA is the exception: it does lose, but it
    scales the sum, and so cannot be taken apart. Without `every_layer`, only a user's own kinds of layer are taken.
    """
    if not (every_layer or base.model_class):
        return {}
    with torch.device("meta"):
        model = base.model_class.build(copy(base.config)) if base.model_class else GPT(base.config)
    taken = {}
    for mapping in base.mappings(model):
        update, layer = updates.get(mapping.theirs, ModuleUpdate()), model.get_submodule(mapping.ours)
        # This one is never quantised, and latent attention decodes faster with it as one matrix.
        is_better_merged = mapping.ours.endswith(".kv_up") and dtype == torch.float32
        is_wanted = (every_layer and not is_better_merged) or has_own_forward(layer)
        if is_wanted and isinstance(layer, Linear) and update.A is not None and update.magnitude is None:
            taken[mapping.theirs] = updates.pop(mapping.theirs)
            if not update.is_plain:
                updates[mapping.theirs] = replace(update, A=None, B=None)
    return taken


def _fused_factors(model: GPT, mappings: list[WeightMapping], updates: dict[str, ModuleUpdate]) -> dict[str, Factors]:
    """Our linear layer's name -> A of (r, in) and B of (r, out), scaled, so that it adds x Aᵀ B.

    Where one of ours is several of theirs, their ranks lie side by side, and each writes only to its own outputs.
    """
    found = {}
    for ours, group in groupby(mappings, key=lambda mapping: mapping.ours):
        module, As, Bs = model.get_submodule(ours), [], []
        for mapping in group:
            update = updates.get(mapping.theirs, ModuleUpdate())
            if isinstance(module, Linear) and update.A is not None and update.B is not None:
                As.append(update.A.float())
                Bs.append(torch.zeros(len(update.A), module.out_features))
                Bs[-1][:, mapping.rows] = update.scale * update.B.float().T
        if As:
            device = device_of(module)
            found[ours] = torch.cat(As).to(device, model.dtype), torch.cat(Bs).to(device, model.dtype)
    return found


@torch.no_grad()
def _split_for_a_shared_batch(
    model: GPT, checkpoint: Checkpoint, updates: dict[str, ModuleUpdate], vocab_size: int
) -> SharedAdapter:
    """Split an adapter into plain factors, and an embedding and a head of its own. Anything else is refused."""
    updates = dict(updates)
    modules_to_save: dict[str, WeightAndBias] = {}
    for ours, module in (("wte", model.wte), ("lm_head", model.lm_head)):
        theirs = str(checkpoint.family.names[ours])
        update = updates.get(theirs, ModuleUpdate())
        if vocab_size == model.config.vocab_size and (theirs not in updates or (update.is_plain and ours == "lm_head")):
            continue
        updates.pop(theirs, None)
        quantized = getattr(module, "quantized", None)
        base = module.weight if quantized is None else quantized.dequantize()
        weight = update.apply("weight", resize_vocabulary(base.to(model.dtype), vocab_size))
        bias = getattr(module, "bias", None)
        if bias is not None or update.B_bias is not None:
            bias = weight.new_zeros(vocab_size) if bias is None else resize_vocabulary(bias, vocab_size)
            bias = update.apply("bias", bias)
        modules_to_save[ours] = weight.to(model.dtype), None if bias is None else bias.to(model.dtype)

    mappings = [mapping for mapping in _follow_blocks(model, checkpoint) if mapping.theirs in updates]
    layers = dict(model.named_modules(remove_duplicate=False))
    for mapping in mappings:
        name, update = mapping.theirs, updates[mapping.theirs]
        if not update.is_plain:
            kind = "DoRA" if update.magnitude is not None else "more than LoRA (a bias, or a weight of its own)"
            raise LitModelError(f"it has {kind} on {name}")
        if not isinstance(layers.get(mapping.ours), Linear):
            raise LitModelError(f"it has LoRA on {name}, and the model's {mapping.ours} is not a linear layer")
        if not all(factor is not None and factor.isfinite().all() for factor in (update.A, update.B)):
            raise LitModelError(f"its weights for {name} are not finite, and would spoil the others' results")
    return _fused_factors(model, mappings, updates), modules_to_save


def _follow_blocks(model: GPT, base: Checkpoint) -> list[WeightMapping]:
    """The base's mappings, to wherever its blocks now stand. So LoRA goes on the weights that it was trained beside."""
    with torch.device("meta"):
        as_built = base.mappings(GPT(base.config))
    found = [mapping for mapping in as_built if not mapping.ours.startswith("blocks.")]
    for place, block in enumerate(model.blocks):
        then, now = f"blocks.{layer_of(block, place)}.", f"blocks.{place}."
        found += [replace(m, ours=m.ours.replace(then, now, 1)) for m in as_built if m.ours.startswith(then)]
    return found


# Our own format, for the methods that PEFT has no equal of: the trained tensors under our names, and a versioned JSON

_OWN_VERSION = 1
_OWN_FIELDS = {"method": str, "settings": dict, "vocab_size": int}


def write_own_format(model: GPT, base: Checkpoint, whole: list[str], folder: Path) -> None:
    """`whole` names modules of the base that are stored too."""
    method = methods.method_of(model, base.model_class)
    settings = {
        "format_version": _OWN_VERSION,
        "method": method,
        "settings": methods.settings_of(method, model.config),
        **describe_base(base),
        "vocab_size": model.config.vocab_size,
    }
    write_json(folder / ADAPTER_CONFIG, settings | with_class.describe_class(base.model_class, model))
    tensors = {
        name: parameter.float()
        for name, parameter in model.named_parameters()
        if (model.is_trainable(name) or name.rpartition(".")[0] in whole) and name not in base.added
    }
    write_tensors(folder / ADAPTER_WEIGHTS, tensors | with_class.added_tensors(base.model_class, model))


def _check_own_format(settings: Settings, file: Path) -> None:
    """Refuse what we cannot read, before any weights are fetched."""
    if (version := settings["format_version"]) not in (_OWN_VERSION, CLASS_VERSION):
        raise LitModelError(
            f"{file} has format_version {version!r}, and this litmodel reads {_OWN_VERSION}. Upgrade it."
        )
    for key, kind in _OWN_FIELDS.items():
        if not isinstance(settings.get(key), kind):
            raise LitModelError(f"{file} has no valid {key!r}. Mend it or download it again.")
    methods.check_settings(settings["method"], settings["settings"])


def _read_own_tensors(model: GPT, files: WeightFiles, base: Checkpoint) -> dict[str, Tensor]:
    parameters = {name: each for name, each in model.named_parameters() if name not in base.added}
    resized = model.config.vocab_size != base.config.vocab_size
    needed = [name for name in parameters if model.is_trainable(name) or (resized and name == "wte.weight")]
    for name in (*needed, *files.shapes):
        stored, wanted = files.shapes.get(name), tuple(parameters[name].shape) if name in parameters else None
        if stored != wanted:
            raise LitModelError(
                f"The adapter does not fit {base.source}: {name} is {stored or 'absent'} in the adapter and "
                f"{wanted or 'absent'} in the model. Give the base that it was trained on."
            )
    return {name: files.read(name) for name in files.shapes}


def _set_trained(model: GPT, name: str, tensor: Tensor) -> None:
    path, _, kind = name.rpartition(".")
    in_product = isinstance(model.get_submodule(path), Linear | Embedding) and kind in ("weight", "bias")
    # The rest stay in fp32, as in training: half precision would round a scale of 1.001 back to 1.
    target = model.get_parameter(name)
    target.data = tensor.to(target.device, model.dtype if in_product else torch.float32, copy=True)
