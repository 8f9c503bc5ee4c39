"""Time prefill and decode for one prompt, beside `transformers`, in one run.

scripts/run python scripts/bench_generate.py                         the real SmolLM2-135M-Instruct
scripts/run python scripts/bench_generate.py --shape llama-3.2-1b    random weights, no network
"""

import argparse
import time
from functools import partial
from typing import Any

import torch
import transformers
from bench_common import add_model_arguments, describe, load_twins, now, report, take_turns

from litmodel import GPT, SamplingParams
from litmodel.generate import generate


def rates(prompt: list[int], times: list[float]) -> tuple[float, float]:
    """Prefill and decode tokens a second, from the starting time and the time at which each token reached the host."""
    return len(prompt) / (times[1] - times[0]), (len(times) - 2) / (times[-1] - times[1])


def run_ours(model: GPT, prompt: list[int], new_tokens: int) -> tuple[float, float]:
    times = [now()]
    for _ in generate(model, prompt, SamplingParams(max_new_tokens=new_tokens, temperature=0)):
        times.append(time.perf_counter())
    return rates(prompt, times)


class Clock(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:  # called with the prompt, and then with each new token
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def run_transformers(model: Any, prompt: list[int], new_tokens: int) -> tuple[float, float]:
    idx, clock = torch.tensor([prompt], device=model.device), Clock()
    settings = {"do_sample": False, "max_new_tokens": new_tokens, "eos_token_id": None, "pad_token_id": 0}
    with torch.inference_mode():
        model.generate(idx, attention_mask=torch.ones_like(idx), streamer=clock, **settings)
    return rates(prompt, clock.times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_arguments(parser)
    parser.add_argument("--contexts", type=int, nargs="+", default=[32, 2000], help="prompt lengths")
    parser.add_argument("--new_tokens", type=int, help="default: 32 on a CPU, 512 on a GPU")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    ours, theirs = load_twins(args)
    new_tokens = args.new_tokens or (32 if ours.device.type == "cpu" else 512)
    print(f"{args.shape or args.model}, {ours.dtype}, {new_tokens} greedy tokens; {describe(ours.device)}")

    for context in args.contexts:
        prompt = torch.randint(ours.config.vocab_size, (context,), generator=torch.manual_seed(0)).tolist()
        runners = {"litmodel": partial(run_ours, ours), "transformers": partial(run_transformers, theirs)}
        results = take_turns({name: partial(run, prompt, new_tokens) for name, run in runners.items()}, args.repeats)
        for column, title in enumerate([f"Prefill of {context} tokens", f"Decode after {context} tokens"]):
            report(title, "tok/s", {name: [pair[column] for pair in pairs] for name, pairs in results.items()})


if __name__ == "__main__":
    main()
