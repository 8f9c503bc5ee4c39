"""An adapter of any kind, in PEFT's format or ours, together with its base."""

import math
import re
import shlex
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, nn

from litmodel import methods
from litmodel.checkpoint.families import Family
from litmodel.checkpoint.hf_config import GenerationDefaults, Settings
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.load import Checkpoint, resize_vocabulary
from litmodel.checkpoint.multimodal import text_settings
from litmodel.checkpoint.peft import PeftSettings, read_updates
from litmodel.checkpoint.trained_beside import as_trained, describe_base, recorded_fingerprint, weights_of
from litmodel.checkpoint.updates import ModuleUpdate
from litmodel.checkpoint.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WeightFiles, map_weights, write_tensors
from litmodel.devices import Placement
from litmodel.errors import LitModelError
from litmodel.files import read_json, write_json
from litmodel.lora import Factors, FrozenLinear, WeightAndBias, device_of, install
from litmodel.model import GPT, Embedding, Linear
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
        if "format_version" in settings:
            _check_own_format(settings, file)
        else:
            peft = PeftSettings(settings, file)
        base = as_trained(base or _named_base(source, settings), folder)
        return Adapter(source, revision, folder, settings, peft, base)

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
        if self.peft is None:
            build = methods.builder(self.settings["method"], self.settings["settings"])
            vocab_size = self.settings["vocab_size"]
            model = self.base.load(device, dtype, build, as_stored=as_stored, vocab_size=vocab_size)
            for name, tensor in self.own_tensors(model).items():
                _set_trained(model, name, tensor)
            return model

        updates, vocab_size = self.updates()
        if vocab_size > self.base.config.vocab_size:
            for name in (str(self.base.family.names[ours]) for ours in ("wte", "lm_head")):
                if updates.get(name, ModuleUpdate()).weight is None:
                    warnings.warn(f"{self.source} adds tokens but has no {name}; they get its mean row.", stacklevel=2)
        # Rounding the sum to half precision loses much of a small change, and rounding it to a few bits loses it all.
        is_exact = dtype == torch.float32 and not (self.base.quantize_mode or self.base.quantization)
        unmerged = {} if is_exact or drift else _take_factors(updates, self.base, dtype)
        has_dora = any(update.magnitude is not None for update in updates.values())
        measured = drift or Drift(dtype)
        model = self.base.load(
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
        for name, (A, B) in _fused_factors(model, self.base.family, unmerged).items():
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
        if self.base.quantized_otherwise(model):
            raise LitModelError(
                f"{self.source} was trained beside {weights_of(self.base)}, and the model has others. {alone}. "
                "Or load the base with --quantize int8, int4 or none, which then holds for every adapter."
            )
        updates, vocab_size = self.updates()
        try:
            return _split_for_a_shared_batch(model, self.base.family, updates, vocab_size)
        except LitModelError as error:
            raise LitModelError(f"{self.source} cannot share a batch: {error}. {alone}.") from error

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


def _take_factors(updates: dict[str, ModuleUpdate], base: Checkpoint, dtype: torch.dtype) -> dict[str, ModuleUpdate]:
    """Take the A and B of each linear layer out of `updates`, and return them. What is left loses nothing by merging.

    An embedding's rows are activations, and are rounded in any case. DoRA is the exception: it does lose, but it
    scales the sum, and so cannot be taken apart.
    """
    with torch.device("meta"):
        model = GPT(base.config)
    taken = {}
    for mapping in map_weights(base.family, model):
        update = updates.get(mapping.theirs, ModuleUpdate())
        if mapping.ours.endswith(".kv_up") and dtype == torch.float32:
            continue  # it is never quantised, and latent attention decodes faster with it as one matrix
        is_linear = isinstance(model.get_submodule(mapping.ours), Linear)
        if is_linear and update.A is not None and update.magnitude is None:
            taken[mapping.theirs] = updates.pop(mapping.theirs)
            if not update.is_plain:
                updates[mapping.theirs] = replace(update, A=None, B=None)
    return taken


def _fused_factors(model: GPT, family: Family, updates: dict[str, ModuleUpdate]) -> dict[str, Factors]:
    """Our linear layer's name -> A of (r, in) and B of (r, out), scaled, so that it adds x Aᵀ B.

    Where one of ours is several of theirs, their ranks lie side by side, and each writes only to its own outputs.
    """
    found = {}
    for ours, group in groupby(map_weights(family, model), key=lambda mapping: mapping.ours):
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
    model: GPT, family: Family, updates: dict[str, ModuleUpdate], vocab_size: int
) -> SharedAdapter:
    """Split an adapter into plain factors, and an embedding and a head of its own. Anything else is refused."""
    updates = dict(updates)
    modules_to_save: dict[str, WeightAndBias] = {}
    for ours, module in (("wte", model.wte), ("lm_head", model.lm_head)):
        theirs = str(family.names[ours])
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

    linears = {
        mapping.theirs
        for mapping in map_weights(family, model)
        if isinstance(model.get_submodule(mapping.ours), Linear)
    }
    for name, update in updates.items():
        if not update.is_plain or name not in linears:
            kind = "DoRA" if update.magnitude is not None else "more than LoRA (a bias, or a weight of its own)"
            raise LitModelError(f"it has {kind} on {name}")
        if not all(factor is not None and factor.isfinite().all() for factor in (update.A, update.B)):
            raise LitModelError(f"its weights for {name} are not finite, and would spoil the others' results")
    return _fused_factors(model, family, updates), modules_to_save


# Our own format, for the methods that PEFT has no equal of: the trained tensors under our names, and a versioned JSON

_OWN_VERSION = 1
_OWN_FIELDS = {"method": str, "settings": dict, "vocab_size": int}


def write_own_format(model: GPT, base: Checkpoint, whole: list[str], folder: Path) -> None:
    """`whole` names modules of the base that are stored too."""
    settings = {
        "format_version": _OWN_VERSION,
        "method": methods.method_of(model),
        "settings": methods.settings_of(model.config),
        **describe_base(base),
        "vocab_size": model.config.vocab_size,
    }
    write_json(folder / ADAPTER_CONFIG, settings)
    tensors = {
        name: parameter.float()
        for name, parameter in model.named_parameters()
        if model.is_trainable(name) or name.rpartition(".")[0] in whole
    }
    write_tensors(folder / ADAPTER_WEIGHTS, tensors)


def _check_own_format(settings: Settings, file: Path) -> None:
    """Refuse what we cannot read, before any weights are fetched."""
    if (version := settings["format_version"]) != _OWN_VERSION:
        raise LitModelError(
            f"{file} has format_version {version!r}, and this litmodel reads {_OWN_VERSION}. Upgrade it."
        )
    for key, kind in _OWN_FIELDS.items():
        if not isinstance(settings.get(key), kind):
            raise LitModelError(f"{file} has no valid {key!r}. Mend it or download it again.")
    methods.check_settings(settings["method"], settings["settings"])


def _read_own_tensors(model: GPT, files: WeightFiles, base: Checkpoint) -> dict[str, Tensor]:
    parameters = dict(model.named_parameters())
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
