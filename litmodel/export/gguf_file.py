"""From a result to one GGUF file: merge the adapter, and write the settings, the tokenizer and each tensor in turn."""

import itertools
import math
import shutil
import warnings
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType
from torch import Tensor

from litmodel.checkpoint.adapters import Adapter, Drift
from litmodel.checkpoint.describe import differences
from litmodel.checkpoint.load import Checkpoint
from litmodel.devices import explain_out_of_memory
from litmodel.errors import LitModelError
from litmodel.export.architectures import Architecture
from litmodel.export.modelfile import modelfile, sampling
from litmodel.export.vocabulary import Vocabulary
from litmodel.files import CannotWrite, new_file, replace_file, writing
from litmodel.model import GPT
from litmodel.sampling import SamplingParams
from litmodel.tokenizer import Tokenizer


def export(base: Checkpoint, adapter: Adapter | None, file: Path, dtype: str) -> Path:
    """Write the model in f16, bf16 or q8_0, and return the path of the Modelfile that is written beside it."""
    source = adapter or base
    if base.class_record or source.class_record:
        raise LitModelError(f"{source.source} needs a class of your own, which llama.cpp cannot run.")
    if adapter and not adapter.peft:
        method = adapter.settings["method"]
        raise LitModelError(f"Only LoRA can be merged and exported, and {adapter.source} was trained with {method}.")
    architecture = Architecture.of(base.settings, base.config)
    tokenizer = source.tokenizer() or Tokenizer(base.folder)  # the second says what is missing
    params = source.generation_defaults().params({})
    vocabulary = Vocabulary(tokenizer)
    for_ollama = modelfile(file.name, tokenizer, vocabulary, params).encode()
    if file.exists():
        raise LitModelError(f"{file} already exists. Delete it, or give another --out.")

    try:
        _require_room(architecture, file, dtype)
        model = _merged(base, adapter, torch.bfloat16 if dtype == "bf16" else torch.float16)
        architecture = Architecture(architecture.name, model.config)
        write_gguf(model, architecture, file, dtype, vocabulary, params)
        names = itertools.chain(["Modelfile"], (f"Modelfile.{number}" for number in itertools.count(2)))
        beside = next(path for path in map(file.with_name, names) if not path.exists() or _holds(path, for_ollama))
        replace_file(beside, for_ollama)
    except CannotWrite as error:
        raise LitModelError(f"{error.cause}. Free some space, or give another --out.") from error
    return beside


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _require_room(architecture: Architecture, file: Path, dtype: str) -> None:
    with torch.device("meta"):
        needed = sum(each.numel() for each in GPT(architecture.config).parameters()) * (1 if dtype == "q8_0" else 2)
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(file.parent).free) < needed:
            raise OSError(f"it takes over {needed / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free")


def _merged(base: Checkpoint, adapter: Adapter | None, dtype: torch.dtype) -> GPT:
    """An adapter is added in fp32, to the values of the very base that it was trained beside."""
    cpu = torch.device("cpu")
    with explain_out_of_memory("Exporting holds one copy of the model, in 16 bits."):
        if adapter is None:
            return base.load(cpu, dtype, dequantize=True)
        model = adapter.load(cpu, dtype, drift=(drift := Drift(dtype)))
    if difference := next(differences(model, model.config), None):
        raise LitModelError(f"The merged model cannot be exported: {difference}.")
    if dtype == torch.bfloat16 and drift.is_large:
        warnings.warn(f"{drift} --dtype f16 keeps more of it.", stacklevel=2)
    return model


def write_gguf(
    model: GPT,
    architecture: Architecture,
    file: Path,
    dtype: str,
    vocabulary: Vocabulary | None = None,
    params: SamplingParams | None = None,
) -> None:
    """It appears whole or not at all. Without a vocabulary, llama.cpp takes only token ids."""
    with new_file(file) as partial:
        writer = GGUFWriter(partial, architecture.name)
        writer.add_name(file.stem)
        writer.add_file_type(LlamaFileType[f"MOSTLY_{dtype.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architecture.write_settings(writer)
        if vocabulary:
            vocabulary.write(writer, model.config.vocab_size)
        else:
            writer.add_tokenizer_model("none")
        if params:
            _write_sampling(writer, params)

        # The file lists every tensor before it holds any, so they are gone through twice.
        for name, tensor in architecture.tensors(model):
            kind = _type_of(tensor, dtype)
            n_bytes = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), n_bytes, raw_dtype=kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in architecture.tensors(model):
                if not tensor.isfinite().all():
                    raise LitModelError(f"{name} is not finite in fp16. Check the weights, or give --dtype bf16.")
                writer.write_tensor_data(gguf.quantize(tensor.cpu().numpy(), _type_of(tensor, dtype)))
        finally:
            writer.close()


def _type_of(tensor: Tensor, dtype: str) -> GGMLQuantizationType:
    """llama.cpp needs norms and biases in fp32. Q8_0 has a scale for each 32 weights, so it takes only whole blocks."""
    if tensor.ndim == 1:
        return GGMLQuantizationType.F32
    return GGMLQuantizationType["F16" if dtype == "q8_0" and tensor.size(1) % 32 else dtype.upper()]


def _write_sampling(writer: GGUFWriter, params: SamplingParams) -> None:
    values = sampling(params)
    writer.add_sampling_temp(values["temperature"])
    writer.add_sampling_top_k(values["top_k"])
    writer.add_sampling_top_p(values["top_p"])
    writer.add_sampling_min_p(values["min_p"])
    writer.add_sampling_penalty_repeat(values["repeat_penalty"])
