"""What the benchmarks share: taking turns with the peers, the table of results, and twin models of random weights."""

import argparse
import gc
import platform
import statistics
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import yaml

from litmodel import GPT, LLM, Config
from litmodel.checkpoint.families import FAMILIES
from litmodel.checkpoint.names import links
from litmodel.devices import pick_device, pick_dtype

SHAPES = Path(__file__).parent.parent / "config_hub" / "shapes"


def now() -> float:
    """The time, once the GPU has finished what it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def take_turns(runners: dict[str, Callable[[], Any]], repeats: int, warm_up: bool = True) -> dict[str, list[Any]]:
    """Each runner's results over `repeats` rounds, after one of warm-up. Alternating lets drift fall on all alike."""
    results: dict[str, list[Any]] = {name: [] for name in runners}
    for done in range(0 if warm_up else 1, repeats + 1):
        for name, run in runners.items():
            print(f"  round {done} of {repeats}: {name}", file=sys.stderr)
            gc.collect()
            results[name].append(run())
    return {name: values[-repeats:] for name, values in results.items()}


def report(title: str, unit: str, results: dict[str, list[float]]) -> None:
    """Print a Markdown table, with the ratio of the first entry's median to each one's."""
    ours, *_ = results
    print(f"\n| {title} | median {unit} | range | {ours} / this |\n| --- | --- | --- | --- |")
    for name, values in results.items():
        median = statistics.median(values)
        ratio = statistics.median(results[ours]) / median
        print(f"| {name} | {median:.4g} | {min(values):.4g} to {max(values):.4g} | {ratio:.2f} |", flush=True)


def describe(device: torch.device) -> str:
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine() + " CPU"
    return (
        f"{chip}, {torch.get_num_threads()} threads, torch {torch.__version__}, transformers {version('transformers')}"
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", help="a name in config_hub/shapes: use random weights, not --model")
    parser.add_argument("--device")
    parser.add_argument("--precision")


def load_twins(args: argparse.Namespace) -> tuple[GPT, Any]:
    """The same model as ours and as that of `transformers`."""
    import transformers

    device = pick_device(args.device)
    dtype = pick_dtype(args.precision, device)
    if args.shape:
        return random_twins(args.shape, device, dtype)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    return LLM.load(args.model, device=device, precision=args.precision).model, theirs


@torch.no_grad()
def random_twins(shape: str, device: torch.device, dtype: torch.dtype) -> tuple[GPT, Any]:
    """Our model and that of `transformers`, in a Llama shape from config_hub/shapes, with the same random weights."""
    import transformers  # not at the top, where it would count towards our own side's memory

    config = Config(**yaml.safe_load((SHAPES / f"{shape}.yaml").read_text()))
    rope = {"rope_type": config.rope_scaling or "default", "rope_theta": config.rope_base}
    if config.rope_scaling == "llama3":
        rope |= {"factor": config.rope_factor, "original_max_position_embeddings": config.rope_original_block_size}
        rope |= {"low_freq_factor": config.rope_slow_turns, "high_freq_factor": config.rope_fast_turns}
    settings = {
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.block_size,
        "num_hidden_layers": config.n_layer,
        "hidden_size": config.n_embd,
        "num_attention_heads": config.n_head,
        "num_key_value_heads": config.n_query_groups,
        "intermediate_size": config.intermediate_size,
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tie_embeddings,
        "rope_parameters": rope,
    }
    with device:
        ours = GPT(config).to(dtype).eval().requires_grad_(False)
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**settings), dtype=dtype).eval()
    for link in links(FAMILIES["llama"], ours):
        theirs.get_parameter(f"{link.theirs}.weight").copy_(ours.get_parameter(f"{link.ours}.weight")[link.rows])
    return ours, theirs
