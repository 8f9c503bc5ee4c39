"""Time generation for one prompt, taking turns with the peers in one run.

    scripts/run scripts/install_peers                                    LitGPT and llama.cpp, once
    scripts/run python scripts/bench_generate.py                         the real SmolLM2-135M-Instruct
    scripts/run python scripts/bench_generate.py --shape llama-3.2-1b    random weights, no network

speed: Greedy, with the same threads on every side. Prefill is the time until the first token is on the host, and decode
  is from there to the last. Loading, tokenising and compiling are not timed. Ours is loaded as `litmodel generate`
  loads it, and includes making its cache and recording its graph, as every call does. `transformers` has our precision
  and SDPA; `compiled` is its static cache and torch.compile. LitGPT runs its plain loop, not compiled. llama.cpp is
  built for this processor and has its defaults, a 16-bit cache among them; it does not sample.
cache: One forward pass of a decode step at 128 tokens, in a large cache and in a small one.
start: The whole command, from its launch to its exit after one new token, since `litgpt generate` does not stream.
  The model is on disk, and already converted for LitGPT. It needs a real model, so --shape leaves it out.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import peer_litgpt
import peer_llama_cpp
import torch
from bench_common import Skipped, describe, installed, make_parser, now, output_of, report, take_turns
from bench_models import load_ours, load_theirs
from bench_step import step_at, time_step

from litmodel import GPT, SamplingParams
from litmodel.engine.fast_generate import fast_generate

PEERS = ["transformers", "compiled", "litgpt", "llama.cpp"]
PARTS = ["speed", "cache", "start"]
COMPILED = "transformers, static cache + compile"
Side = Callable[[list[int], int], tuple[float, float]]  # a prompt and a count of tokens -> prefill and decode tok/s


def run_ours(model: GPT, prompt: list[int], new_tokens: int) -> list[float]:
    times = [now()]
    params = SamplingParams(max_new_tokens=new_tokens, temperature=0)
    for _ in fast_generate(model, prompt, params, model_may_change=False):  # as `LLM.generate` calls it
        times.append(time.perf_counter())
    return times


def as_rates(run: Callable[[list[int], int], list[float]]) -> Side:
    """`run` gives the starting time, and the time at which each token reached the host."""

    def rates(prompt: list[int], new_tokens: int) -> tuple[float, float]:
        start, *times = run(prompt, new_tokens)
        assert len(times) == new_tokens
        return len(prompt) / (times[0] - start), (new_tokens - 1) / (times[-1] - times[0])

    return rates


def peer_sides(args: argparse.Namespace, ours: GPT, stack: ExitStack) -> dict[str, Side]:
    sides = {}
    if {"transformers", "compiled"} & set(args.peers):
        import peer_transformers  # takes seconds

        theirs = load_theirs(args)
        if "transformers" in args.peers:
            sides["transformers"] = as_rates(partial(peer_transformers.eager, theirs))
        if "compiled" in args.peers:
            sides[COMPILED] = as_rates(peer_transformers.compiled(theirs))
    outside = {
        "litgpt": lambda: {"LitGPT": as_rates(stack.enter_context(peer_litgpt.worker(ours)))},
        "llama.cpp": lambda: stack.enter_context(peer_llama_cpp.sides(ours, args.quantize)),
    }
    for peer in filter(outside.get, args.peers):
        try:
            sides |= outside[peer]()
        except Skipped as reason:
            print(f"\nSkipped {peer}: {reason}")
    return sides


def speed(args: argparse.Namespace, ours: GPT) -> None:
    on_cpu = ours.device.type == "cpu"
    new_tokens = args.new_tokens or (32 if on_cpu else 512)
    models = {"litmodel": ours} | {f"litmodel, {mode}": load_ours(args, quantize=mode) for mode in args.quantize}
    with ExitStack() as stack:
        sides = {name: as_rates(partial(run_ours, model)) for name, model in models.items()}
        sides |= peer_sides(args, ours, stack)
        for context in args.contexts:
            prompt = torch.randint(ours.config.vocab_size, (context,), generator=torch.manual_seed(0)).tolist()
            runners = {name: partial(side, prompt, new_tokens) for name, side in sides.items()}
            # On a CPU a long prompt takes many seconds, and only a compiler learns more from it than from a short one.
            short = {name: partial(side, prompt[:32], 4) for name, side in sides.items() if on_cpu and name != COMPILED}
            results = take_turns(runners, args.repeats, warm_ups=runners | short)
            prefill, decode = ({name: [pair[i] for pair in pairs] for name, pairs in results.items()} for i in (0, 1))
            report(f"Prefill of {context} tokens", "tok/s", prefill)
            report(f"Decode of {new_tokens} tokens after {context}", "tok/s", decode)
            for mode in args.quantize:
                pair = f"litmodel, {mode}", f"llama.cpp, {peer_llama_cpp.FORMATS[mode]}"
                if set(pair) <= set(decode):
                    report(f"The same in {mode}", "tok/s", {name: decode[name] for name in pair})
            if ours.device.type == "cuda":
                report_bandwidth(models, decode, copy_bandwidth(ours.device))


def copy_bandwidth(device: torch.device, n_bytes: int = 2**30) -> float:
    """Bytes read and written a second, at best, by a copy that is far larger than any cache."""
    source, target = torch.zeros(2, n_bytes // 4, device=device)
    rates = []
    for _ in range(5):
        started = now()
        for _ in range(20):
            target.copy_(source)
        rates.append(20 * 2 * n_bytes / (now() - started))
    return max(rates)


def report_bandwidth(models: dict[str, GPT], decode: dict[str, list[float]], ceiling: float) -> None:
    print(f"\n| Weights read in decode | GB a token | GB/s | share of a copy's {ceiling / 1e9:,.0f} GB/s |")
    print("| --- | --- | --- | --- |")
    for name in filter(decode.get, models):
        model = models[name]
        # A step reads one row of the embedding, and all of the head.
        n_bytes = sum(tensor.nbytes for key, tensor in model.state_dict().items() if not key.startswith("wte."))
        rate = n_bytes * statistics.median(decode[name])
        print(f"| {name} | {n_bytes / 1e9:.2f} | {rate / 1e9:,.0f} | {rate / ceiling:.0%} |", flush=True)


def cache(args: argparse.Namespace, ours: GPT) -> None:
    steps = {f"cache of {size:,}": step_at(ours, ours.make_kv_cache(1, size), 128) for size in (8192, 256)}
    runners = {name: partial(time_step, step) for name, step in steps.items()}
    report("A step at 128 tokens", "ms", take_turns(runners, 3 * args.repeats))


def start(args: argparse.Namespace, ours: GPT) -> None:
    if args.shape:
        return

    def seconds(*command: object) -> float:
        started = time.perf_counter()
        output_of(*command, "--prompt", "Why is the sky blue?", "--max_new_tokens", 1)
        return time.perf_counter() - started

    runners = {
        "litmodel generate": partial(seconds, Path(sys.executable).with_name("litmodel"), "generate", args.model)
    }
    if "litgpt" in args.peers:
        try:
            litgpt = partial(seconds, installed("litgpt", "litgpt"), "generate", peer_litgpt.converted(args.model))
            runners["litgpt generate"] = litgpt
            if ours.device.type == "cpu":  # its default is bf16, which many CPUs run slowly
                runners["litgpt generate --precision 32-true"] = partial(litgpt, "--precision", "32-true")
        except Skipped as reason:
            print(f"\nSkipped litgpt: {reason}")
    report("Start to first token and exit", "s", take_turns(runners, args.repeats))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--quantize", nargs="*", choices=["int8", "int4"], default=["int8", "int4"])
    parser.add_argument("--contexts", type=int, nargs="+", default=[32, 2000], help="prompt lengths")
    parser.add_argument("--new_tokens", type=int, help="default: 32 on a CPU, 512 on a GPU")
    args = parser.parse_args()

    ours = load_ours(args)
    print(f"{args.shape or args.model}, {ours.dtype}. {describe(ours.device)}", flush=True)
    for part in args.parts:
        {"speed": speed, "cache": cache, "start": start}[part](args, ours)


if __name__ == "__main__":
    main()
