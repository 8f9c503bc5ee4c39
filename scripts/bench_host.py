"""Time the host's share of an eager call on a GPU, beside transformers: the Python that launches the kernels.

    scripts/run python scripts/bench_host.py --shape llama-3.1-8b

A replayed step pays none of it, but a prompt does, and so does every step of a model with a hook or a class of your
own. It is the calling thread's processor time, for calls so short that the GPU is never what the host waits for.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from bench_common import describe, make_parser, now, report, take_turns
from bench_models import load_ours, load_theirs

from litmodel import GPT

PROMPT = 32


def host_time(call: Callable[[], object], calls: int = 20) -> float:
    """The median, in milliseconds."""
    times = []
    for _ in range(calls):
        now()
        started = time.thread_time()
        with torch.inference_mode():
            call()
        times.append(1000 * (time.thread_time() - started))
    return statistics.median(times)


def ours(model: GPT, n_cached: int, n_new: int) -> Callable[[], object]:
    cache, idx = model.make_kv_cache(1, 1024), torch.ones(1, n_new, dtype=torch.long, device="cuda")
    for buffer in (*cache.k, *cache.v):
        buffer.zero_()
    input_pos = torch.arange(n_cached, n_cached + n_new, device="cuda")
    return partial(model, idx, input_pos, input_pos[-1] + 1, kv_cache=cache, logits_at=slice(-1, None))


def theirs(model: Any, n_cached: int, n_new: int) -> Callable[[], object]:
    idx = torch.ones(1, n_cached + n_new, dtype=torch.long, device="cuda")
    if n_cached == 0:
        return partial(model, idx, logits_to_keep=1)
    with torch.inference_mode():
        cache = model(idx[:, :n_cached]).past_key_values
    return partial(model, idx[:, n_cached:], past_key_values=cache)  # it grows by a token a call, which costs nothing


def main() -> None:
    parser = make_parser(__doc__)
    parser.set_defaults(shape="llama-3.1-8b", repeats=5)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("This needs a CUDA device.")
    our_model, their_model = load_ours(args), load_theirs(args)
    print(describe(torch.device("cuda")))
    for title, tokens in {f"A prompt of {PROMPT} tokens": (0, PROMPT), "A decode step": (PROMPT, 1)}.items():
        calls = {"litmodel": ours(our_model, *tokens), "transformers": theirs(their_model, *tokens)}
        results = take_turns({name: partial(host_time, call) for name, call in calls.items()}, args.repeats)
        report(f"{title}, on the host", "ms", results)


if __name__ == "__main__":
    main()
