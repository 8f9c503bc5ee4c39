"""Time many requests of mixed lengths through the engine, beside `transformers`, in one run.

    scripts/run python scripts/bench_batch.py                       the real SmolLM2-135M-Instruct
    scripts/run python scripts/bench_batch.py --shape llama-3.2-1b --requests 256 --lengths 100 1024

Prompts are random tokens, so no prefix is shared. Prompt and output lengths are each drawn evenly from --lengths, and
every request runs to its length. The rate is the output tokens that were asked for over the whole time, prefill
included. Padded `generate` runs all the rows to the longest output, as it must.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from bench_common import add_model_arguments, describe, load_twins, now, report, take_turns

from litmodel import GPT, LLM, ModelServer
from litmodel.model import Linear

Requests = list[tuple[list[int], int]]  # a prompt, and how many tokens to generate
N_ADAPTERS = 4


def run_ours(llm: LLM, requests: Requests, names: list[str | None]) -> None:
    with ModelServer(llm, max_batch_size=len(requests)) as server:
        pending = [
            server.submit(prompt, adapter_name=names[n % len(names)], max_new_tokens=length, temperature=0)
            for n, (prompt, length) in enumerate(requests)
        ]
    assert [len(request.result().tokens) for request in pending] == [length for _, length in requests]


@torch.inference_mode()
def run_padded(model: Any, requests: Requests) -> None:
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    rows = [torch.tensor(prompt, device=model.device) for prompt, _ in requests]
    settings = {"do_sample": False, "max_new_tokens": max(n for _, n in requests), "eos_token_id": None}
    model.generate(pad(rows), attention_mask=pad([torch.ones_like(row) for row in rows]), pad_token_id=0, **settings)


def run_continuous(model: Any, requests: Requests) -> None:
    settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    n_tokens = sum(len(prompt) + length + 64 for prompt, length in requests)
    sizes = transformers.ContinuousBatchingConfig(block_size=32, num_blocks=n_tokens // 32, max_batch_tokens=512)
    with model.continuous_batching_context_manager(settings, continuous_batching_config=sizes) as manager:
        for prompt, length in requests:
            manager.add_request(prompt, max_new_tokens=length)
        for _ in requests:
            if (result := manager.get_result(timeout=600)) is None or result.error:
                raise RuntimeError(result.error if result else "it gave no result")


def with_random_adapters(model: GPT, rank: int) -> LLM:
    """Each has LoRA of this rank on all seven projections of every block."""
    llm = LLM(model)
    for n in range(N_ADAPTERS):
        factors = {}
        for name, linear in model.blocks.named_modules(prefix="blocks"):
            if isinstance(linear, Linear):
                A = torch.randn(rank * len(linear.parts), linear.in_features)
                B = torch.block_diag(*(torch.randn(rank, rows.stop - rows.start) for rows in linear.parts.values()))
                factors[name] = (0.01 * A).to(linear.weight), (0.01 * B).to(linear.weight)
        llm._choices[str(n)] = llm._choices[None]._replace(adapter=llm._bank.add(factors, {}))
    return llm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_arguments(parser)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--lengths", type=int, nargs=2, default=[8, 128], help="the least and the most")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    ours, theirs = load_twins(args)
    llm, draw = with_random_adapters(ours, args.rank), random.Random(0)
    vocabulary = range(ours.config.vocab_size)
    requests = [
        (draw.choices(vocabulary, k=draw.randint(*args.lengths)), draw.randint(*args.lengths))
        for _ in range(args.requests)
    ]
    sides: dict[str, Callable[[Requests], None]] = {
        "litmodel": partial(run_ours, llm, names=[None]),
        f"litmodel, {N_ADAPTERS} adapters of rank {args.rank}": partial(run_ours, llm, names=llm.adapter_names),
        "transformers, padded": partial(run_padded, theirs),
        "transformers, continuous batching": partial(run_continuous, theirs),
    }
    print(f"{args.shape or args.model}, {ours.dtype}; {describe(ours.device)}")
    for name, run in list(sides.items()):  # a short warm-up, which also finds a peer that cannot run here
        try:
            run([(prompt[:16], 4) for prompt, _ in requests])
        except Exception as error:
            if "continuous" not in name:
                raise
            print(f"Skipped {name}: {error!r}")
            del sides[name]

    def rate(run: Callable[[Requests], None]) -> float:
        started = now()
        run(requests)
        return sum(length for _, length in requests) / (now() - started)

    results = take_turns({name: partial(rate, run) for name, run in sides.items()}, args.repeats, warm_up=False)
    report(f"{args.requests} requests of {args.lengths[0]} to {args.lengths[1]} tokens", "output tok/s", results)


if __name__ == "__main__":
    main()
