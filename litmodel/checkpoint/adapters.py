"""An adapter of any kind, in PEFT's format or ours, together with its base."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from litmodel.checkpoint import own_format, unmerged
from litmodel.checkpoint.files import ADAPTER_CONFIG, WeightFiles, read_json
from litmodel.checkpoint.generation import GenerationDefaults
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.peft_read import read_updates
from litmodel.checkpoint.peft_settings import PeftSettings
from litmodel.checkpoint.settings import Settings
from litmodel.checkpoint.update import Drift, Update
from litmodel.errors import LitModelError
from litmodel.lora_bank import LowRank, extend
from litmodel.model import GPT
from litmodel.placement import Placement
from litmodel.tokenizer import Tokenizer, read_chat_template


def open_model(
    source: str | Path, adapter: str | Path | None = None, revision: str | None = None
) -> tuple[Checkpoint, "Adapter | None"]:
    """The base and the adapter, if any, that a user's names stand for. `revision` is that of `source`."""
    if adapter is not None:
        opened = Adapter.open(adapter, base=Checkpoint.open(source, revision))
    elif (locate(source, revision=revision, weights=False) / ADAPTER_CONFIG).exists():
        opened = Adapter.open(source, revision)
    else:
        return Checkpoint.open(source, revision), None
    return opened.base, opened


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
            own_format.check(settings, file)
        else:
            peft = PeftSettings(settings, file)
        return Adapter(source, revision, folder, settings, peft, base or _named_base(source, settings))

    def load(
        self,
        device: torch.device | Placement,
        dtype: torch.dtype,
        *,
        quantize: str | None = None,
        as_stored: bool = False,
        drift: Drift | None = None,
    ) -> GPT:
        """The adapted model. LoRA is merged on the way in, so that gives a plain GPT.

        What rounding loses is added to `drift`, for the caller to report. Without one, a large loss is a warning.
        """
        if self.peft is None:
            return own_format.load(self.settings, self._files(), self.base, device, dtype, quantize, as_stored)
        updates, vocab_size = self.updates()
        if vocab_size > self.base.config.vocab_size:
            for name in (str(self.base.family.names[ours]) for ours in ("wte", "lm_head")):
                if updates.get(name, Update()).weight is None:
                    warnings.warn(f"{self.source} adds tokens but has no {name}; they get its mean row.", stacklevel=2)
        # Rounding to a few bits would wipe out a small change, so beside a quantised layer LoRA stays apart.
        quantizable = self.base.family.blocks, str(self.base.family.names["lm_head"])
        apart = {
            name: updates.pop(name)
            for name, update in list(updates.items())
            if quantize and update.is_plain and name.startswith(quantizable)
        }
        measured = drift or Drift(dtype)
        on_merge = measured.add if drift or dtype != torch.float32 else None
        model = self.base.load(
            device,
            dtype,
            quantize=quantize,
            as_stored=as_stored,
            vocab_size=vocab_size,
            updates=updates,
            on_merge=on_merge,
        )
        if drift is None and measured.share > 0.1:
            way_out = "Use --precision 32-true, or keep it unmerged: give its base as MODEL, with --adapters"
            warnings.warn(f"{measured} {way_out}.", stacklevel=2)
        for name, (A, B) in unmerged.factors(model, self.base.family, apart).items():
            extend(model.get_submodule(name), "adapter", LowRank(A, B))
        return model

    def updates(self) -> tuple[dict[str, Update], int]:
        """A LoRA adapter unmerged: its updates by the checkpoint's names of modules, and its vocabulary's size."""
        if self.peft is None:
            method = self.settings["method"]
            raise LitModelError(f"{self.source} was trained with {method}, not LoRA. Run it alone and unmerged.")
        return read_updates(self.peft, self._files(), self.base)

    def for_a_shared_batch(self, model: GPT) -> tuple[unmerged.Factors, unmerged.Wholes]:
        """What `lora_bank.Bank.add` takes."""
        alone = f"Run it alone: `litmodel generate {self.source}`, or LLM.load with adapter="
        if self.peft is None:
            raise LitModelError(
                f"{self.source} cannot share a batch: it is {self.settings['method']}, not LoRA. {alone}."
            )
        updates, vocab_size = self.updates()
        try:
            return unmerged.for_a_shared_batch(model, self.base.family, updates, vocab_size)
        except LitModelError as error:
            raise LitModelError(f"{self.source} cannot share a batch: {error}. {alone}.") from error

    def tokenizer(self) -> Tokenizer | None:
        """The adapter's tokenizer and its chat template, each where it has one, and otherwise the base's."""
        folder = next(filter(Tokenizer.exists, (self.folder, self.base.folder)), None)
        if folder is None:
            return None
        tokenizer = Tokenizer(folder)
        tokenizer.chat_template = read_chat_template(self.folder) or read_chat_template(self.base.folder)
        return tokenizer

    def generation_defaults(self) -> GenerationDefaults:
        has_own = (self.folder / "generation_config.json").exists()
        return GenerationDefaults.read(self.folder if has_own else self.base.folder, self.base.settings)

    def _files(self) -> WeightFiles:
        if locate(self.source, revision=self.revision) != self.folder:
            raise LitModelError(f"{self.source} changed on the Hub while it was being fetched. Try again.")
        return WeightFiles(self.folder, "adapter_model")


def _named_base(source: str | Path, settings: Settings) -> Checkpoint:
    way_out = f"To name the base yourself: `litmodel generate BASE --adapter {source}`, or merge_lora's --base."
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not name or not isinstance(name, str):
        raise LitModelError(f"The adapter {source} does not name its base model. {way_out}")
    try:
        return Checkpoint.open(name, revision)
    except LitModelError as error:
        raise LitModelError(f"Cannot open the base that the adapter {source} names. {error} {way_out}") from error
