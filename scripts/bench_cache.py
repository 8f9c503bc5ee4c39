"""What the KV cache costs: its memory in a model with windows, and the speed of decoding under a budget.

    scripts/run python scripts/bench_cache.py --baseline ../an-older-checkout

Memory is for Gemma 3's shape, with random weights and a small vocabulary. It is how far the process's peak rises above
the loaded model, so it counts the activations of a chunk of the prompt too. Each side runs in a process of its own.
Decoding is timed from the 8th new token on, and includes the evictions. A long context is run once, and each round goes
on from it.
"""

import argparse
import ctypes
import gc
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from bench_common import describe, make_parser, now, output_of, report, take_turns

from litmodel import GPT, LLM, Config

GEMMA_3: dict[str, dict[str, Any]] = {
    "1b": {"n_layer": 26, "n_embd": 1152, "intermediate_size": 6912, "n_head": 4, "n_query_groups": 1},
    "4b": {"n_layer": 34, "n_embd": 2560, "intermediate_size": 10240, "n_head": 8, "n_query_groups": 4},
    "tiny": {"n_layer": 6, "n_embd": 16, "intermediate_size": 16, "n_head": 2, "n_query_groups": 1},
}
WINDOWS = {"1b": 512, "4b": 1024, "tiny": 16}
WARM_UP = 8  # tokens, in which a step is recorded


def gemma_3(size: str) -> Config:
    """Five layers in six have a window."""
    with_window = [layer for layer in range(GEMMA_3[size]["n_layer"]) if layer % 6 != 5]
    windows = {"sliding_window": WINDOWS[size], "sliding_layers": with_window, "rope_local_base": 10000.0}
    norms = {"qk_norm": "head", "post_norms": True, "norm_plus_one": True}
    sizes = {"vocab_size": 1024, "block_size": 32768, "head_size": 256}
    return Config(**GEMMA_3[size], **sizes, **windows, **norms, activation="gelu_tanh")


class StoredInBf16(GPT):
    """As `litmodel generate` keeps a checkpoint's weights on a CPU."""

    def make_linear(self, *arguments: Any) -> Any:
        return super().make_linear(*arguments).bfloat16()


def peak_above_the_model(size: str, length: int) -> dict[str, float]:
    """In MB, on Linux, which lets a process reset its peak."""

    def status(name: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith(name))

    def build(config: Config) -> LLM:
        return LLM(StoredInBf16(config).requires_grad_(False).eval())

    config = gemma_3(size)
    prompt = torch.randint(config.vocab_size, (length - 8,)).tolist()
    build(replace(config, n_layer=1)).generate(prompt[:600], max_new_tokens=8)  # the kernels are built and loaded
    llm = build(config)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the cache could hide in memory that has been freed and not given back
    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    llm.generate(prompt, max_new_tokens=8)
    peak, cache = status("VmHWM") - before, llm.model.make_kv_cache(1, length)
    return {"peak": peak, "cache": sum(buffer.nbytes for buffer in cache.k + cache.v) / 1e6}


def decoder(llm: LLM, context: int, n_tokens: int, n_rounds: int = 1) -> Callable[[], float]:
    """Run a prompt. Each call of the result then decodes `n_tokens` more, and gives their rate."""
    prompt = torch.randint(llm.model.config.vocab_size, (context,), generator=torch.Generator().manual_seed(0))
    frontend = vars(llm).get("frontend") or vars(llm)["_frontend"]  # an older checkout's name for it
    options = {"max_new_tokens": WARM_UP + n_rounds * n_tokens, "ignore_eos": True}
    pieces = frontend.stream(frontend.make_request(prompt.tolist(), options))
    list(islice(pieces, WARM_UP))

    def rate() -> float:
        started = now()
        return len(list(islice(pieces, n_tokens))) / (now() - started)

    return rate


def load(args: argparse.Namespace, **cache: Any) -> LLM:
    return LLM.load(args.model, device=args.device, precision=args.precision, weight_dtype="auto", **cache)


def in_a_process(checkout: Path, *arguments: object) -> Any:
    """Run this script with the litmodel of that checkout."""
    command = "env", f"PYTHONPATH={checkout}", sys.executable, __file__, *sys.argv[1:], *arguments
    return json.loads(output_of(*command))


def memory(args: argparse.Namespace, sides: dict[str, Path]) -> None:
    config = gemma_3(args.gemma)
    n_slots = sum(min(config.window(layer) or args.length, args.length) for layer in range(config.n_layer))
    needed = n_slots * 2 * config.n_query_groups * config.head_size * 4 / 1e6
    print(f"\nGemma 3 {args.gemma} at {args.length} tokens. In fp32, its windows need {needed:.0f} MB.\n")
    print("| | Cache, MB | / needed | Peak above the model, MB | / needed |\n| --- | --- | --- | --- | --- |")
    for name, checkout in sides.items():
        found = in_a_process(checkout, "--worker", "memory")
        cells = (f"{found[each]:.0f} | {found[each] / needed:.2f}" for each in ("cache", "peak"))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def speed(args: argparse.Namespace) -> None:
    llm, budget = load(args), args.cache_budget

    def after_the_context(**cache: Any) -> Callable[[], float]:
        return decoder(load(args, **cache), args.context, args.new_tokens, args.repeats)

    runners = {f"no policy, after {budget}": lambda: decoder(llm, budget, args.new_tokens)()}
    if args.baseline:
        runners[f"baseline, after {budget}"] = partial(in_a_process, args.baseline, "--worker", "decode")
    for name in args.cache:
        runners[f"{name}, after {args.context}"] = after_the_context(cache=name, cache_budget=budget)
    runners[f"no policy, after {args.context}"] = after_the_context()
    for name in args.kv_dtype:
        runners[f"{name}, after {args.context}"] = after_the_context(kv_dtype=name)
    report(f"Decode, with a budget of {budget}", "tok/s", take_turns(runners, args.repeats, warm_ups={}))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--baseline", type=Path, help="another checkout of litmodel, to run beside this one")
    parser.add_argument("--parts", nargs="+", choices=["memory", "speed"], default=["memory", "speed"])
    parser.add_argument("--gemma", choices=GEMMA_3, default="1b")
    parser.add_argument("--length", type=int, default=8192, help="for memory")
    parser.add_argument("--context", type=int, default=4000, help="for speed")
    parser.add_argument("--cache", nargs="*", default=["sinks", "h2o", "snapkv"])
    parser.add_argument("--cache_budget", type=int, default=512)
    parser.add_argument("--kv_dtype", nargs="*", default=["bf16", "int8"])
    parser.add_argument("--new_tokens", type=int, default=64, help="in each round")
    parser.set_defaults(repeats=9)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker == "memory":
        print(json.dumps(peak_above_the_model(args.gemma, args.length)))
        return
    if args.worker == "decode":
        print(decoder(load(args), args.cache_budget, args.new_tokens)())
        return

    print(describe(torch.device(args.device or "cpu")), flush=True)
    if "memory" in args.parts:
        memory(
            args, {"litmodel": Path(__file__).parent.parent} | ({"baseline": args.baseline} if args.baseline else {})
        )
    if "speed" in args.parts:
        speed(args)


if __name__ == "__main__":
    main()
