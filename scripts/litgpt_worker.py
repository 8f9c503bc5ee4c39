"""Runs in LitGPT's environment: reads a model's settings, then answers each request, as lines of JSON."""

import json
import sys
import time

import torch
from litgpt import GPT, Config
from litgpt.generate.base import generate_fn


def main() -> None:
    setup = json.loads(input())
    torch.set_num_threads(setup["threads"])
    torch.set_default_dtype(getattr(torch, setup["dtype"]))  # as Fabric does for a "true" precision
    device = torch.device(setup["device"])
    with device:
        model = GPT(Config(**setup["config"])).eval()

    for line in sys.stdin:
        prompt, new_tokens = json.loads(line)
        length = len(prompt) + new_tokens
        model.clear_kv_cache()
        with device:  # a cache and a mask of just the size that is needed, as `litgpt generate` makes
            model.max_seq_length = length
            model.set_kv_cache(batch_size=1, device=device)
        idx, times = torch.tensor(prompt, device=device), [time.perf_counter()]
        for _ in generate_fn(model, idx, length, temperature=0, top_p=0, include_prompt=False, include_eos=True):
            times.append(time.perf_counter())
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
