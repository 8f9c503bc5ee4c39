"""llama.cpp, built for this processor, as a peer: timed by its own `llama-batched-bench`, with one sequence.

That program times a prefill and the decode after it in one pass, where `llama-bench` would run the prompt twice.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import torch
from bench_common import PEERS, Skipped, installed, output_of

from litmodel import GPT
from litmodel.checkpoint.families import FAMILIES
from litmodel.checkpoint.save import to_hf_config
from litmodel.checkpoint.weights import map_weights

FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}  # the peer of each of our modes


@contextmanager
def sides(
    model: GPT, modes: list[str], build: str = "llama.cpp"
) -> Iterator[dict[str, Callable[[list[int], int], tuple[float, float]]]]:
    """For bf16 and our `modes`: a function from a prompt and a count of tokens to the prefill and decode rates."""
    if model.device.type != "cpu":
        raise Skipped("it is a peer on the CPU only.")
    bench = installed(build, "llama-batched-bench")

    def run(file: Path, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        options = ["-m", file, "-t", torch.get_num_threads(), "-c", len(prompt) + new_tokens + 32]
        options += ["-ntg", new_tokens - 1, "-npl", 1, "--output-format", "jsonl"]
        # A first prompt of 32 tokens warms it up, since its own warm-up is too short to reach the BLAS library.
        # It may exit before its logging thread has printed the last lines; then more prompts give that thread time.
        for n_after in (0, 1, 30):
            printed = output_of(bench, *options, "-npp", f"32,{len(prompt)}" + ",32" * n_after)
            if len(results := [json.loads(line) for line in printed.splitlines() if line.startswith("{")]) >= 2:
                return results[1]["speed_pp"], results[1]["speed_tg"]
        raise RuntimeError("llama-batched-bench printed no result")

    with _files(model, ["BF16", *(FORMATS[mode] for mode in modes)]) as files:
        yield {f"llama.cpp, {kind}": partial(run, file) for kind, file in files.items()}


def with_its_weights(model: GPT, kinds: list[str]) -> Iterator[tuple[str, float]]:
    """Give the model, in place, the values of each format in turn. Yields the format, and its bits a weight."""
    with _files(model, kinds) as files:
        gguf = _gguf()
        model.float()
        for kind, file in files.items():
            tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
            for name, weight in _weights(model):
                weight.copy_(torch.tensor(gguf.dequantize(tensors[name].data, tensors[name].tensor_type)))
            n_weights, n_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
            yield kind, 8 * n_bytes / n_weights


@contextmanager
def _files(model: GPT, kinds: list[str]) -> Iterator[dict[str, Path]]:
    quantize = installed("llama.cpp", "llama-quantize")
    if _family(model) not in ("llama", "qwen3"):
        raise Skipped("this script can only give it a Llama or a Qwen3.")
    with TemporaryDirectory() as folder:
        fp32 = Path(folder, "fp32.gguf")
        write_gguf(model, fp32)
        files = {kind: Path(folder, f"{kind}.gguf") for kind in kinds}
        for kind, file in files.items():
            output_of(quantize, fp32, file, kind)
        fp32.unlink()
        yield files


def _gguf() -> ModuleType:
    sys.path.append(str(PEERS / "llama.cpp/vendor/llama.cpp/gguf-py"))
    return import_module("gguf")


def _family(model: GPT) -> str:
    return to_hf_config(model.config)["model_type"]


def _weights(model: GPT) -> Iterator[tuple[str, torch.Tensor]]:
    """Views of them, by llama.cpp's names."""
    gguf, family = _gguf(), _family(model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], model.config.n_layer)
    for link in map_weights(FAMILIES[family], model):
        if not (link.ours == "lm_head" and model.config.tie_embeddings):
            yield f"{names.get_name(link.theirs)}.weight", model.get_submodule(link.ours).weight[link.rows]


def write_gguf(model: GPT, path: Path) -> None:
    """A file that is fit for timing only: it has no tokenizer, and q and k are not reordered for llama.cpp's RoPE."""
    config, writer = model.config, _gguf().GGUFWriter(path, _family(model))
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.block_size)
    writer.add_block_count(config.n_layer)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.n_query_groups)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rope_base)
    for name, weight in _weights(model):
        writer.add_tensor(name, weight.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
