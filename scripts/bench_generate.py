"""Time generation for one prompt, taking turns with the peers in one run.

    scripts/run scripts/install_peers                                    LitGPT and llama.cpp, once
    scripts/run python scripts/bench_generate.py                         the real SmolLM2-135M-Instruct
    scripts/run python scripts/bench_generate.py --shape llama-3.2-1b    random weights, no network

speed: Greedy, with the same threads on every side. Prefill is the time until the first token is on the host, and decode
  is from there to the last. Loading, tokenising and compiling are not timed. Ours is loaded as `litmodel generate`
  loads it, and includes making its cache and recording its graph, as every call does. `transformers` has our precision
  and SDPA; `compiled` is its static cache and torch.compile. LitGPT runs its plain loop, not compiled. llama.cpp is
  built for this processor and has its defaults, a 16-bit cache among them; it does not sample. With --avx2,
  both are built for AVX2 alone. On a CPU, each turn also measures how fast the cores can read memory and multiply.
adapter: Decode with a LoRA of rank 8 on every projection, loaded as `litmodel generate` loads it, beside its base.
neighbour: Decode while another process keeps one core busy, and without that.
cache: One forward pass of a decode step at 128 tokens, in a large cache and in a small one.
start: The whole command, from its launch to its exit after one new token, since `litgpt generate` does not stream.
  The model is on disk, and already converted for LitGPT. It and `adapter` need a real model, so --shape skips them.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cpu_limits
import peer_litgpt
import peer_llama_cpp
import torch
from bench_common import Skipped, describe, installed, make_parser, now, output_of, report, take_turns
from bench_models import load_ours, load_theirs
from bench_step import step_at, time_step

from litmodel import GPT, LLM, SamplingParams
from litmodel.engine.fast_generate import fast_generate
from litmodel.model import Linear

PEERS = ["transformers", "compiled", "litgpt", "llama.cpp"]
PARTS = ["speed", "adapter", "neighbour", "cache", "start"]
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
    build = "llama.cpp-avx2" if args.avx2 else "llama.cpp"
    outside = {
        "litgpt": lambda: {"LitGPT": as_rates(stack.enter_context(peer_litgpt.worker(ours)))},
        "llama.cpp": lambda: stack.enter_context(peer_llama_cpp.sides(ours, args.quantize, build)),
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
    models = {name_of(None): ours} | {name_of(mode): load_ours(args, quantize=mode) for mode in args.quantize}
    with ExitStack() as stack:
        peers, sides = peer_sides(args, ours, stack), {}
        for mode in [None, *args.quantize]:  # each is followed at once by its peer, so that both meet the same noise
            sides[name_of(mode)] = as_rates(partial(run_ours, models[name_of(mode)]))
            sides |= {name: peers.pop(name) for name in [peer_of(mode)] if name in peers}
        sides |= peers
        for context in args.contexts:
            prompt = torch.randint(ours.config.vocab_size, (context,), generator=torch.manual_seed(0)).tolist()
            runners = {name: partial(side, prompt, new_tokens) for name, side in sides.items()}
            # On a CPU a long prompt takes many seconds, and only a compiler learns more from it than from a short one.
            short = {name: partial(side, prompt[:32], 4) for name, side in sides.items() if on_cpu and name != COMPILED}
            with_limits = {name: partial(and_bandwidth, run) if on_cpu else run for name, run in runners.items()}
            results = take_turns(with_limits, args.repeats, warm_ups=runners | short)
            prefill, decode = ({name: [each[i] for each in runs] for name, runs in results.items()} for i in (0, 1))
            report(f"Prefill of {context} tokens", "tok/s", prefill)
            report(f"Decode of {new_tokens} tokens after {context}", "tok/s", decode)
            if on_cpu:
                report_pairs(args, models, results, context)
            elif ours.device.type == "cuda":
                report_bandwidth(models, decode, copy_bandwidth(ours.device))


def name_of(mode: str | None) -> str:
    return f"litmodel, {mode}" if mode else "litmodel"


def peer_of(mode: str | None) -> str:
    return f"llama.cpp, {peer_llama_cpp.FORMATS[mode] if mode else 'BF16'}"


def and_bandwidth(run: Callable[[], tuple[float, float]]) -> tuple[float, ...]:
    """On a shared host, what memory can give changes from one second to the next."""
    return *run(), cpu_limits.bytes_a_second()


def report_pairs(args: argparse.Namespace, models: dict[str, GPT], results: dict[str, list], context: int) -> None:
    """Each ratio is the median of those of the rounds. So is each share of the memory's speed."""
    modes = [mode for mode in [None, *args.quantize] if {name_of(mode), peer_of(mode)} <= results.keys()]
    if modes:
        print(f"\n| Against llama.cpp, after {context} | Prefill | Of the cores' peak | Decode | Of memory's |")
        print("| --- | --- | --- | --- | --- |")
    for mode in modes:
        model, ours, theirs = models[name_of(mode)], results[name_of(mode)], results[peer_of(mode)]
        ratios = ([a[i] / b[i] for a, b in zip(ours, theirs, strict=True)] for i in (0, 1))
        prefill, decode = (f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in ratios)
        layers = [layer for layer in model.blocks.modules() if isinstance(layer, Linear)]
        flops = 2 * sum(layer.in_features * layer.out_features for layer in layers)
        of_peak = flops * statistics.median(each[0] for each in ours) / cpu_limits.flops(mode)
        of_memory = statistics.median(bytes_a_token(model) * rate / bandwidth for _, rate, bandwidth in ours)
        print(f"| {peer_of(mode)} | {prefill} | {of_peak:.0%} | {decode} | {of_memory:.0%} |", flush=True)


def bytes_a_token(model: GPT) -> int:
    """A step reads one row of the embedding, and all of the head."""
    return sum(tensor.nbytes for key, tensor in model.state_dict().items() if not key.startswith("wte."))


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
        n_bytes = bytes_a_token(models[name])
        rate = n_bytes * statistics.median(decode[name])
        print(f"| {name} | {n_bytes / 1e9:.2f} | {rate / 1e9:,.0f} | {rate / ceiling:.0%} |", flush=True)


def decode_rate(args: argparse.Namespace, model: GPT) -> float:
    return as_rates(partial(run_ours, model))(list(range(32)), args.new_tokens or 64)[1]


def adapter(args: argparse.Namespace, ours: GPT) -> None:
    if args.shape:
        return
    with TemporaryDirectory() as folder:
        llm = LLM.load(args.model, weight_dtype="auto", device="cpu")
        llm.add_lora()
        for name, parameter in llm.model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.01)
        llm.save(folder)
        del llm
        for mode in [None, *args.quantize]:
            base = load_ours(args, quantize=mode) if mode else ours
            tuned = load_ours(argparse.Namespace(**vars(args) | {"model": folder}), quantize=mode)
            runners = {"with LoRA": partial(decode_rate, args, tuned), "base": partial(decode_rate, args, base)}
            report(f"Decode, {name_of(mode)}", "tok/s", take_turns(runners, 3 * args.repeats))


def neighbour(args: argparse.Namespace, ours: GPT) -> None:
    if ours.device.type != "cpu":
        return

    def beside_a_busy_process() -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                return decode_rate(args, ours)
            finally:
                busy.kill()

    def alone() -> float:
        decode_rate(args, ours)  # the kernels take the core back once they see that it is free
        return decode_rate(args, ours)

    report("Decode", "tok/s", take_turns({"one core taken": beside_a_busy_process, "alone": alone}, 3 * args.repeats))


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
    parser.add_argument("--avx2", action="store_true", help="use no newer instructions, as on most laptops")
    args = parser.parse_args()
    if args.avx2:
        os.environ.update(LITMODEL_CFLAGS="-march=haswell", ATEN_CPU_CAPABILITY="avx2")

    ours = load_ours(args)
    print(f"{args.shape or args.model}, {ours.dtype}. {describe(ours.device)}", flush=True)
    for part in args.parts:
        {each.__name__: each for each in (speed, adapter, neighbour, cache, start)}[part](args, ours)


if __name__ == "__main__":
    main()
