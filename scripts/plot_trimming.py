"""Plot a decode step's time against the tokens so far in a large cache, with and without `input_pos_maxp1`.

    scripts/run python scripts/plot_trimming.py

Only the forward pass is timed, and neither side is replayed. Without the trim, the model is the same but for
attention, which reads the whole zero-filled cache under a mask.
"""

import math
import statistics
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from bench_common import describe, make_parser, take_turns
from bench_models import load_ours
from bench_step import step_at, time_step
from matplotlib.figure import Figure
from torch import Tensor

from litmodel.model import GPT, Attention, Batch


class WholeCacheAttention(Attention):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        mask = torch.arange(k.size(2), device=k.device) <= batch.input_pos[:, None]
        grouped = q.reshape(1, k.size(1), -1, k.size(3))  # k and v are not copied for each head
        return F.scaled_dot_product_attention(grouped, k, v, mask, scale=self.scale).reshape(q.shape)


class WholeCacheGPT(GPT):
    def make_attention(self, layer: int) -> Attention:
        return WholeCacheAttention(self, layer)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--cache", type=int, default=8192, help="its size in tokens")
    parser.add_argument("--points", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent / "tutorials" / "trimming.png")
    parser.set_defaults(shape="smollm2-135m")
    args = parser.parse_args()

    trimmed = load_ours(args)
    models = {"trimmed by input_pos_maxp1": trimmed, "whole cache, masked": load_ours(args, WholeCacheGPT)}
    cache = trimmed.make_kv_cache(1, args.cache)
    counts = [math.ceil(count) for count in torch.linspace(1, args.cache, args.points)]
    # Every round visits every point, so that drift cannot pass for a slope.
    runners = {
        f"{name} at {count}": partial(time_step, step_at(model, cache, count, replay=False))
        for count in counts
        for name, model in models.items()
    }
    results = take_turns(runners, args.repeats, warm_ups=dict(list(runners.items())[:2]))
    times = {name: [results[f"{name} at {count}"] for count in counts] for name in models}
    medians = {name: list(map(statistics.median, times[name])) for name in models}

    title = f"{args.shape or args.model}, {trimmed.dtype}, in a cache of {args.cache:,} tokens"
    print(f"{title}. {describe(trimmed.device)}\n")
    print(f"| Tokens so far | {' | '.join(f'{name}, median ms' for name in models)} |\n| --- | --- | --- |")
    for count, with_trim, without in zip(counts, *medians.values(), strict=True):
        print(f"| {count:,} | {with_trim:.4g} | {without:.4g} |")

    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name in models:
        axes.plot(counts, medians[name], marker="o", label=name)
        axes.fill_between(counts, list(map(min, times[name])), list(map(max, times[name])), alpha=0.15)
    axes.set(xlabel="tokens so far", ylabel="decode step, ms (median and range)", ylim=(0, None))
    axes.set_title(describe(trimmed.device), fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.suptitle(title)
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
