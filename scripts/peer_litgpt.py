"""LitGPT as a peer. Its dependencies clash with ours, so it runs in a process of its own environment."""

import json
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from bench_common import PEERS, Skipped, installed, output_of

from litmodel import GPT
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.save import to_hf_config

_SAME_NAMES = (
    "vocab_size block_size n_layer n_embd n_head n_query_groups head_size intermediate_size norm_eps rope_base "
    "rotary_percentage parallel_residual"
)


@contextmanager
def worker(model: GPT) -> Iterator[Callable[[list[int], int], list[float]]]:
    """Gives a function from a prompt and a count of tokens to the starting time and each token's time.

    The worker has the model's shape and random weights, which cost the same. Between calls it sleeps on its stdin.
    """
    python = installed("litgpt", "python")
    if to_hf_config(model.config)["model_type"] not in ("llama", "qwen3"):
        raise Skipped("this script can only give it a Llama or a Qwen3.")
    config = {name: getattr(model.config, name) for name in _SAME_NAMES.split()}
    config |= {"norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP", "bias": False}
    config |= {"norm_qk": bool(model.config.qk_norm), "padded_vocab_size": model.config.vocab_size}
    where = {"device": str(model.device), "dtype": str(model.dtype).removeprefix("torch.")}
    command = [python, Path(__file__).with_name("litgpt_worker.py")]

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(prompt: list[int], new_tokens: int) -> list[float]:
            print(json.dumps([prompt, new_tokens]), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise RuntimeError("the worker ended; its error is on stderr")
            return json.loads(answer)

        print(json.dumps({"config": config, "threads": torch.get_num_threads()} | where), file=process.stdin)
        yield ask


def converted(source: str) -> Path:
    """The folder of a model in LitGPT's format, made on first use. LitGPT knows a model by its folder's name."""
    litgpt, folder = installed("litgpt", "litgpt"), PEERS / "checkpoints" / Path(source).name
    if not (done := folder / "converted").exists():
        shutil.copytree(locate(source), folder, dirs_exist_ok=True)
        output_of(litgpt, "convert_to_litgpt", folder)
        done.touch()
    return folder
