"""Time many requests of mixed lengths through the engine, beside `transformers`, in one run.

    scripts/run python scripts/bench_batch.py                       the real SmolLM2-135M-Instruct
    scripts/run python scripts/bench_batch.py --shape qwen3-0.6b --requests 256 --lengths 100 1024

Prompts are random tokens, so no prefix is shared. Prompt and output lengths are each drawn evenly from --lengths, and
every request runs to its length. The rate is the output tokens that were asked for over the time from the first
request to the last result, prefill included. Starting a server is not timed, on either side. Padded `generate` runs all
the rows to the longest output, as it must.
"""

import random
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from bench_common import describe, make_parser, now, report, take_turns
from bench_models import load_ours, load_theirs

from litmodel import GPT, LLM, ModelServer
from litmodel.model import Linear

Requests = list[tuple[list[int], int]]  # a prompt, and how many tokens to generate
N_ADAPTERS = 4
PEERS = ["padded", "continuous"]


def run_ours(llm: LLM, requests: Requests, names: list[str | None]) -> float:
    """The seconds that it took, as for each side."""
    with ModelServer(llm, max_batch_size=len(requests)) as server:
        started = time.perf_counter()  # not `now`: to synchronise would break a graph that the server is recording
        pending = [
            server.submit(prompt, adapter_name=names[n % len(names)], max_new_tokens=length, temperature=0)
            for n, (prompt, length) in enumerate(requests)
        ]
        assert [len(request.result().tokens) for request in pending] == [length for _, length in requests]
        return time.perf_counter() - started


@torch.inference_mode()
def run_padded(model: Any, requests: Requests) -> float:
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    rows = [torch.tensor(prompt, device=model.device) for prompt, _ in requests]
    settings = {"do_sample": False, "max_new_tokens": max(n for _, n in requests), "eos_token_id": None}
    started = now()
    model.generate(pad(rows), attention_mask=pad([torch.ones_like(row) for row in rows]), pad_token_id=0, **settings)
    return now() - started


def run_continuous(model: Any, requests: Requests) -> float:
    import transformers

    settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = transformers.ContinuousBatchingConfig()
    if model.device.type == "cpu":  # its defaults take most of the memory, and its mask grows with a step's tokens
        n_pages = sum((len(prompt) + length) // 32 + 2 for prompt, length in requests)
        sizes = transformers.ContinuousBatchingConfig(page_size=32, num_blocks=2 * n_pages, max_batch_tokens=512)
    with model.continuous_batching_context_manager(settings, continuous_batching_config=sizes) as manager:
        started, n_generated = time.perf_counter(), 0
        for prompt, length in requests:
            manager.add_request(prompt, max_new_tokens=length)
        for _ in requests:
            if (result := manager.get_result(timeout=600)) is None or result.error:
                raise RuntimeError(result.error if result else "it gave no result")
            n_generated += len(result.generated_tokens)
        assert n_generated == sum(length for _, length in requests)
        return time.perf_counter() - started


def with_random_adapters(model: GPT, rank: int) -> LLM:
    """Each has LoRA of this rank on all seven projections of every block."""
    llm = LLM(model)
    frontend = llm.frontend
    for n in range(N_ADAPTERS):
        factors = {}
        for name, linear in model.blocks.named_modules(prefix="blocks"):
            if isinstance(linear, Linear):
                A = torch.randn(rank * len(linear.parts), linear.in_features)
                B = torch.block_diag(*(torch.randn(rank, rows.stop - rows.start) for rows in linear.parts.values()))
                factors[name] = tuple((0.01 * each).to(model.device, model.dtype) for each in (A, B))
        frontend.processors[str(n)] = replace(frontend.processor(), adapter=frontend.loras.add(factors, {}))
    return llm


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="two ways of `transformers`")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--lengths", type=int, nargs=2, default=[8, 128], help="the least and the most")
    parser.add_argument("--rank", type=int, default=8)
    args = parser.parse_args()

    ours = load_ours(args)
    llm, draw = with_random_adapters(ours, args.rank), random.Random(0)
    vocabulary = range(ours.config.vocab_size)
    requests = [
        (draw.choices(vocabulary, k=draw.randint(*args.lengths)), draw.randint(*args.lengths))
        for _ in range(args.requests)
    ]
    sides: dict[str, Callable[[Requests], float]] = {
        "litmodel": partial(run_ours, llm, names=[None]),
        f"litmodel, {N_ADAPTERS} adapters of rank {args.rank}": partial(run_ours, llm, names=llm.adapter_names),
    }
    theirs = load_theirs(args) if args.peers else None
    if "padded" in args.peers:
        sides["transformers, padded"] = partial(run_padded, theirs)
    if "continuous" in args.peers:
        sides["transformers, continuous batching"] = partial(run_continuous, theirs)
    print(f"{args.shape or args.model}, {ours.dtype}. {describe(ours.device)}")

    def rate(run: Callable[[Requests], float], requests: Requests) -> float:
        return sum(length for _, length in requests) / run(requests)

    # On a GPU, the warm-up has whole prompts and a batch that dwindles, so that it meets the same kernels.
    short = [(prompt[:16], 4) if ours.device.type == "cpu" else (prompt, n // 16 + 1) for prompt, n in requests]
    runners, warm_ups = ({name: partial(rate, run, work) for name, run in sides.items()} for work in (requests, short))
    results = take_turns(runners, args.repeats, warm_ups)
    report(f"{args.requests} requests of {args.lengths[0]} to {args.lengths[1]} tokens", "output tok/s", results)


if __name__ == "__main__":
    main()
