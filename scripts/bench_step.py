"""Time the host's share of one step of the engine: scheduling, the model's inputs, and each request's bookkeeping.

    scripts/run python scripts/bench_step.py

Prompts have 100 to 1,024 tokens, and the model is a stub. It all runs on the CPU, and the vocabulary is small. A GPU
replays the stub, the sampler and their gathers as one graph, so the time is given both with and without that part.

`step_at` and `time_step` are for the other benchmarks: a real model's decode step, to be timed again and again.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from bench_common import describe, now, report, take_turns

from litmodel import GPT, Config, KVCache
from litmodel.engine.caches import kv_buffers, state_buffers
from litmodel.engine.engine import Engine
from litmodel.engine.frontend import Frontend
from litmodel.engine.graphs import GraphRunner
from litmodel.tokenizer import Tokenizer


def step_at(model: GPT, cache: KVCache, n_tokens: int, replay: bool = True) -> Callable[[], object]:
    """The forward pass of token number `n_tokens`. Those before it are zeros, which cost as much as any others."""
    for buffer in kv_buffers(cache) + state_buffers(cache):
        buffer.zero_()
    idx, input_pos, maxp1 = (torch.tensor(value, device=model.device) for value in ([[0]], [n_tokens - 1], n_tokens))

    @torch.inference_mode()
    def step() -> tuple[torch.Tensor]:
        return (model(idx, input_pos, maxp1, kv_cache=cache),)

    if not replay:
        return step
    runner = GraphRunner(step, model, cache)
    for _ in range(3):  # the warm-up, the recording, and its check
        runner()
    return runner


def time_step(step: Callable[[], object], calls: int = 3) -> float:
    """The median, in milliseconds."""
    times = []
    for _ in range(calls):
        started = now()
        step()
        times.append(1000 * (now() - started))
    return statistics.median(times)


class StubGPT(GPT):
    """Gives ready-made logits, so that a step's time is what the engine spends around the model."""

    def __init__(self, vocab_size: int, block_size: int) -> None:
        super().__init__(Config(vocab_size=vocab_size, block_size=block_size, n_layer=1, n_embd=2, n_head=1))
        self.logits = torch.randn(4096, vocab_size)

    def forward(self, idx: Any = None, *_: Any, logits_at: Any = None, **__: Any) -> torch.Tensor:
        return self.logits[: len(idx), None] if logits_at is None else self.logits[None, : len(logits_at)]


def host_time(args: argparse.Namespace, penalty: float) -> tuple[float, float]:
    """Milliseconds of process time in a mean decode step of the engine: outside the graph's part, and in all."""
    tokenizer = Tokenizer(args.tokenizer) if args.tokenizer else None
    frontend = Frontend(StubGPT(args.vocab_size, block_size=1024 + args.steps + 200).eval(), tokenizer)
    engine = Engine(frontend.model, frontend.loras, frontend.max_seq_length, max_batch_size=args.requests)
    draw = random.Random(0)
    options = {"max_new_tokens": 200 + args.steps, "ignore_eos": True, "repetition_penalty": penalty}
    for seed in range(args.requests):
        prompt = draw.choices(range(args.vocab_size), k=draw.randint(100, 1024))
        engine.add(frontend.make_request(prompt, options | {"temperature": 0.8, "seed": seed}))
    engine.scheduler.max_batch_tokens = 1024 * args.requests  # every prompt goes into the first step
    for _ in range(4):
        engine.step()
    step, in_the_graph = engine.runner.graphs.step, 0.0

    def timed_step(*sizes: Any) -> Any:
        nonlocal in_the_graph
        before = time.process_time()
        outputs = step(*sizes)
        in_the_graph += time.process_time() - before
        return outputs

    vars(engine.runner.graphs)["step"] = timed_step
    started = time.process_time()
    for _ in range(args.steps):
        assert len(engine.step()) == args.requests
    total = time.process_time() - started
    return 1000 * (total - in_the_graph) / args.steps, 1000 * total / args.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--vocab_size", type=int, default=64)
    parser.add_argument("--tokenizer", help="a model's folder: also turn the tokens into text")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)  # process time counts every thread
    print(describe(torch.device("cpu")))
    sides = {"no penalty": partial(host_time, args, 1.0), "repetition penalty": partial(host_time, args, 1.2)}
    results = take_turns(sides, args.repeats, {})
    for column, title in enumerate(["outside the graph", "in all"]):
        times = {name: [each[column] for each in rounds] for name, rounds in results.items()}
        report(f"A step of {args.requests} requests, {title}", "ms", times)


if __name__ == "__main__":
    main()
