"""Count what the Triton path does on a GPU, with no GPU: the launches of a decode step, and the bytes that LoRA saves.

    python scripts/bench_counts.py

The models are on the meta device, where tensors have shapes and no memory. These are counts, and say nothing of speed.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from litmodel import GPT, Config, SamplingParams, lora
from litmodel.generate import decode
from litmodel.kernels.models import LLAMA_1B, LLAMA_8B
from litmodel.methods import train_only_the_adapter
from litmodel.model import Batch
from litmodel.sampling import SamplingMetadata
from litmodel.workbench.compile_only import compile_for


class Launches(TorchDispatchMode):
    """Counts the operations that start work on a GPU: all but views, allocations and questions about dtypes."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not (operation.is_view or "empty" in str(operation) or "promote_types" in str(operation)):
            self.counts[str(operation)] += 1
        return operation(*args, **kwargs or {})


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Those operations and the launches of Triton kernels, as on an H100. Nothing is compiled or run."""
    launches = Launches()

    def count(kernel: Any, *args: Any, **constants: Any) -> None:
        launches.counts[kernel.__name__] += 1

    with compile_for("sm_90"), patch.object(triton.JITFunction, "run", count), launches:
        yield launches.counts


def on_meta(kind: type[GPT], config: Config) -> GPT:
    with torch.device("meta"):
        model = kind(config)
    model.to("meta", torch.bfloat16).kernels = "triton"
    return model


@torch.no_grad()
def step_launches(config: Config, penalty: bool) -> Counter[str]:
    """Of generate.py's decode step, sampling included."""
    model = on_meta(GPT, config)
    cache, settings = model.make_kv_cache(1, 2048), SamplingMetadata.of([SamplingParams(top_p=0.9)], "meta")
    seen = torch.empty(1, config.vocab_size, dtype=torch.bool, device="meta") if penalty else None
    token, input_pos = torch.empty(2, 1, dtype=torch.long, device="meta")
    for _ in range(2):  # it is the second step that a graph records
        with counting() as counts:
            decode(model, cache, settings, seen, token, input_pos)
    return counts


def decode_launches(config: Config, penalty: bool) -> tuple[Counter[str], Counter[str]]:
    """Those in a layer, and those outside the layers."""
    one, two = (step_launches(replace(config, n_layer=n), penalty) for n in (1, 2))
    return two - one, one - (two - one)


def saved_bytes(config: Config, n_tokens: int) -> int:
    """What autograd holds for the backward pass, but for parameters. A view holds all of its storage."""
    model = on_meta(lora.GPT, lora.Config(**vars(config), lora_r=16)).train()
    train_only_the_adapter(model)
    held = set()

    def hold(x: Tensor) -> Tensor:
        held.add(x.untyped_storage())
        return x

    idx = torch.empty(1, n_tokens, dtype=torch.long, device="meta")
    with counting(), torch.autograd.graph.saved_tensors_hooks(hold, lambda x: x):
        model.transform(idx.flatten(), Batch.gather(model, idx))
    return sum(storage.nbytes() for storage in held - {weight.untyped_storage() for weight in model.parameters()})


def layer_bytes(config: Config, n_tokens: int) -> int:
    """The same for one layer other than the first, which needs no gradient for its input."""
    one, two = (saved_bytes(replace(config, n_layer=n, block_size=n_tokens), n_tokens) for n in (1, 2))
    return two - one


def main() -> None:
    def show(title: str, counts: Counter[str]) -> None:
        names = (name + f" x {n}" * (n > 1) for name, n in counts.items())
        print(f"{counts.total():>4}  {title}: {', '.join(names)}")

    print("Launches in a decode step of Llama-3.2-1B, for one sequence")
    layer, outside = decode_launches(LLAMA_1B, penalty=False)
    show("a layer", layer)
    show("outside the layers", outside)
    show("the same, with a repetition penalty", decode_launches(LLAMA_1B, penalty=True)[1])
    print("Saved for the backward pass by a layer of Llama-3.1-8B, with LoRA of rank 16, for 4,096 tokens in bf16")
    print(f"{layer_bytes(LLAMA_8B, 4096) / 1e6:4.0f}  MB")


if __name__ == "__main__":
    main()
