"""The lines that open a result in `transformers` and PEFT, as the model that was trained."""

import os
import shlex
from pathlib import Path

import torch

from litmodel.checkpoint.adapters import Adapter
from litmodel.checkpoint.families import FAMILIES, OWN
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.multimodal import is_multimodal
from litmodel.checkpoint.weights import ADAPTER_CONFIG


def lines_for_transformers(
    result: Path, trained_from: Checkpoint | None, dtype: torch.dtype, vocab_size: int, shown_as: Path | None = None
) -> list[str] | None:
    """A sentence, and then lines of code that make `model` and `tokenizer`. None if only litmodel can run it.

    `dtype` and `vocab_size` are those that it was trained with. The lines name the result by `shown_as`, if given.
    """
    adapter = Adapter.open(result, base=trained_from) if (result / ADAPTER_CONFIG).exists() else None
    base = adapter.base if adapter else Checkpoint.open(result)
    folder = shown_as or result.resolve()
    if base.family in (OWN, FAMILIES["chatglm"]) or (adapter and (adapter.class_record or not adapter.peft)):
        return None
    if adapter is None:
        return ["In transformers:", *_whole_model(folder, base, dtype)]
    if base.quantize_mode or base.quantization:
        merged = Path(os.path.normpath(folder / ".." / "merged"))
        paths = shlex.join([str(folder), "--out_dir", str(merged)])
        command = f"litmodel merge_lora {paths} --precision 32-true"
        about = f"PEFT lacks its quantised base. For transformers, run `{command}`, and then:"
        return [about, *_whole_model(merged, base, torch.float32)]
    return ["In PEFT:", *_with_peft(folder, adapter, dtype, vocab_size)]


def _whole_model(folder: Path, base: Checkpoint, dtype: torch.dtype) -> list[str]:
    return [
        "import transformers",
        f"result = {str(folder)!r}",
        "tokenizer = transformers.AutoTokenizer.from_pretrained(result)",
        f"model = {_auto_class(base)}.from_pretrained(result, dtype={_name(dtype)!r})",
    ]


def _with_peft(folder: Path, adapter: Adapter, dtype: torch.dtype, vocab_size: int) -> list[str]:
    base = adapter.base
    has_mlp = any(target.endswith(("down_proj", "w2")) for target in adapter.settings["target_modules"])
    if base.config.n_expert and (has_mlp or adapter.settings.get("target_parameters")):
        dtype = torch.float32  # PEFT adds the experts' change to their weights, where half precision would lose it
    where = _where(base)
    # The files may hold a head of its own, whatever config.json says, and PEFT would tie it to the embedding.
    if base.config.tie_embeddings and not base.stored_weights().tie_head():
        where += ", tie_word_embeddings=False"
    return [
        "import peft, transformers",
        f"result = {str(folder)!r}",
        "tokenizer = transformers.AutoTokenizer.from_pretrained(result)",
        f"base = {_auto_class(base)}.from_pretrained({where}, dtype={_name(dtype)!r})",
        *([f"base.resize_token_embeddings({vocab_size})"] if vocab_size != base.config.vocab_size else []),
        "base.generation_config = transformers.GenerationConfig.from_pretrained(result)",
        "model = peft.PeftModel.from_pretrained(base, result)",
    ]


def _where(base: Checkpoint) -> str:
    """The arguments by which `from_pretrained` finds a model."""
    if base.name.rstrip("/").count("/") > 1:  # a folder, or a Hub id with a subfolder, which it would not understand
        return repr(str(base.folder.resolve()))
    return repr(base.name) + (f", revision={base.revision!r}" if base.revision else "")


def _auto_class(base: Checkpoint) -> str:
    """For a multimodal model, the other class may make only the text model, whose modules have other paths."""
    return "transformers." + ("AutoModelForImageTextToText" if is_multimodal(base.settings) else "AutoModelForCausalLM")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
