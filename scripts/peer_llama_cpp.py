"""llama.cpp, built for this processor, as a peer: timed by its own `llama-batched-bench`, with one sequence.

That program times a prefill and the decode after it in one pass, where `llama-bench` would run the prompt twice.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import torch
from bench_common import Skipped, installed, output_of

from litmodel import GPT, LitModelError
from litmodel.checkpoint.save import to_hf_config
from litmodel.export.architectures import Architecture
from litmodel.export.gguf_file import write_gguf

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
        model.float()
        for kind, file in files.items():
            tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
            for name, module, rows in _architecture(model).parts(model):
                if module.weight.ndim == 2:
                    stored = tensors[f"{name}.weight"]
                    module.weight[rows] = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
            n_weights, n_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
            yield kind, 8 * n_bytes / n_weights


@contextmanager
def _files(model: GPT, kinds: list[str]) -> Iterator[dict[str, Path]]:
    """Its own program makes each of the smaller formats, as it does for its users."""
    quantize = installed("llama.cpp", "llama-quantize")
    with TemporaryDirectory() as folder:
        files = {kind: Path(folder, f"{kind}.gguf") for kind in kinds}
        write_gguf(model, _architecture(model), whole := Path(folder, "BF16.gguf"), "bf16")
        for kind in set(kinds) - {"BF16"}:
            output_of(quantize, whole, files[kind], kind)
        yield files


def _architecture(model: GPT) -> Architecture:
    try:
        return Architecture.of(to_hf_config(model.config), model.config)
    except LitModelError as error:
        raise Skipped(str(error)) from error
