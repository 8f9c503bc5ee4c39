"""Check what our policies keep against kvpress, at their first eviction, for every layer and KV head of a real model.

    scripts/run scripts/install_peers kvpress      once; it needs an older transformers, so has its own environment
    scripts/run python scripts/peer_kvpress.py

A press prunes once, after the prompt, so the later evictions have no counterpart. tests/caches/test_rules.py has those.

kvpress has no H2O. Its ObservedAttentionPress divides a key's attention by the number of queries that could see it, and
saves no place for recent tokens. So H2O is shown beside it, and what must agree with it is a policy with that rule.

Key norms tie in the first layer, where all copies of a token have the same one. There, rounding picks which copy goes.
"""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from bench_common import Skipped, installed, output_of
from torch import Tensor

from litmodel import LLM
from litmodel.caches import H2O, Held, Policy, Sinks, SnapKV
from litmodel.checkpoint.hub import locate
from litmodel.generate import prefill
from litmodel.workbench.cache_quality import python_prose


class KeyNorm(Policy):
    def score(self, held: Held) -> Tensor:
        return -held.keys.norm(dim=-1)


class MeanAttention(Policy):
    n_observed = H2O.n_observed

    def score(self, held: Held) -> Tensor:
        return held.attention / (held.positions.max() + 1 - held.positions)


PRESSES = {
    Sinks: "StreamingLLMPress",
    SnapKV: "SnapKVPress",
    KeyNorm: "KnormPress",
    MeanAttention: "ObservedAttentionPress",
    H2O: "ObservedAttentionPress",
}


@torch.inference_mode()
def run_ours(llm: LLM, kind: type[Policy], tokens: list[int]) -> tuple[list[list[int]], dict[str, float]]:
    """The positions that each head keeps once `tokens` have filled the cache, and the options of a press to match."""
    llm.set_cache(kind, cache_budget=len(tokens))
    cache = llm.model.make_kv_cache(1, len(tokens) + 1)
    prefill(llm.model, cache, tokens)
    cache.make_room(len(tokens))
    n_kept = cache.budget - cache.stride
    options = {"compression_ratio": 1 - (n_kept + 0.5) / cache.budget}  # kvpress rounds its count down
    if kind is SnapKV:
        options |= {"window_size": cache.n_observed, "kernel_size": cache.n_neighbours}
    return [head for layer in cache.positions.values() for head in layer[0, :, :n_kept, 0].tolist()], options


def run_theirs(python: Path, source: str, tokens: list[int], presses: list[tuple[str, dict]]) -> list[list[list[int]]]:
    with TemporaryDirectory() as folder:
        job = Path(folder) / "job.json"
        job.write_text(json.dumps({"folder": str(locate(source)), "tokens": tokens, "presses": presses}))
        printed = output_of(python, Path(__file__).with_name("kvpress_worker.py"), job)
    return [[head for layer in press for head in layer] for press in json.loads(printed.splitlines()[-1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with no windows")
    parser.add_argument("--cache_budget", type=int, default=512)
    parser.add_argument("--kernels", default="auto")
    args = parser.parse_args()
    try:
        python = installed("kvpress", "python")
    except Skipped as why:
        sys.exit(f"kvpress cannot run: {why}")

    llm = LLM.load(args.model, precision="32-true", kernels=args.kernels)
    tokens = llm.tokenizer.encode(python_prose())[: args.cache_budget]
    ours = {kind: run_ours(llm, kind, tokens) for kind in PRESSES}
    theirs = run_theirs(python, args.model, tokens, [(PRESSES[kind], options) for kind, (_, options) in ours.items()])

    print("| ours | kvpress | heads that keep the same tokens | evicted by both | of ours |\n" + "| --- " * 5 + "|")
    for (kind, (heads, _)), their_heads in zip(ours.items(), theirs, strict=True):
        pairs = [(set(a), set(b)) for a, b in zip(heads, their_heads, strict=True)]
        n_same = sum(a == b for a, b in pairs)
        n_by_both, n_by_us = sum(len(tokens) - len(a | b) for a, b in pairs), sum(len(tokens) - len(a) for a in heads)
        print(f"| {kind.__name__} | {PRESSES[kind]} | {n_same} of {len(pairs)} | {n_by_both} | {n_by_us} |")


if __name__ == "__main__":
    main()
