"""Runs in kvpress's environment. From a JSON file of a model and tokens, prints the positions that each press keeps."""

import json
import sys
from pathlib import Path

import kvpress
import torch
from transformers import AutoModelForCausalLM, DynamicCache


def keys_after(model: torch.nn.Module, tokens: list[int]) -> list[torch.Tensor]:
    """For each layer, (KV heads, tokens kept, head_size)."""
    cache = DynamicCache()
    model(torch.tensor([tokens]), past_key_values=cache, logits_to_keep=1)
    return [layer.keys[0] for layer in cache.layers]


@torch.no_grad()
def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    model = AutoModelForCausalLM.from_pretrained(job["folder"], dtype=torch.float32, attn_implementation="eager")
    all_keys, kept = keys_after(model, job["tokens"]), []
    for name, options in job["presses"]:
        with getattr(kvpress, name)(**options)(model):
            keys = keys_after(model, job["tokens"])
        # A press leaves keys, and no positions. A key's position is that of its twin in the full cache.
        distances = [torch.cdist(some.double(), every.double()) for some, every in zip(keys, all_keys, strict=True)]
        kept.append([each.argmin(dim=-1).tolist() for each in distances])
    print(json.dumps(kept))


if __name__ == "__main__":
    main()
