"""Time attention with a `score_mod` and a `mask_mod` beside the stock model: prefill, decode and a LoRA step.

    scripts/run python scripts/bench_mods.py

The mask hides one key in eight and empties no tile, so it saves the kernels no work.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from bench_common import describe, make_parser, now, report, take_turns
from bench_generate import as_rates, run_ours
from bench_models import load_ours
from torch import Tensor, nn

from litmodel import GPT, TokenValues
from litmodel.methods import builder
from litmodel.model import Attention, Batch
from litmodel.train.distributed import make_fabric
from litmodel.train.objectives import SFT
from litmodel.train.settings import RunArgs
from litmodel.train.trainer import Trainer, load_for_training


class BiasAndMask(Attention):
    safe_to_replay = True

    def score_mod(self, score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + (kv_idx - q_idx) * torch.exp2(-8 * (h + 1) / self.config.n_head)

    def mask_mod(self, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (q_idx - kv_idx) % 8 != 7


class Forgetting(Attention):
    safe_to_replay = True

    def __init__(self, gpt: GPT, layer: int) -> None:
        super().__init__(gpt, layer)
        self.gate = nn.Linear(gpt.config.n_embd, gpt.config.n_head)
        self.decay = TokenValues(layer, gpt.config.n_head, running_sum=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return super().forward(x, self.decay(F.logsigmoid(self.gate(x) + 4), batch))

    def score_mod(self, score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + self.decay[b, h, q_idx] - self.decay[b, h, kv_idx]


KINDS = {"stock": Attention, "ALiBi and a mask": BiasAndMask, "Forgetting Transformer": Forgetting}


def with_attention(model: GPT, kind: type[Attention]) -> GPT:
    """Each block gets an attention of this kind, with the weights of the one that it had."""
    for layer, block in enumerate(model.blocks):
        attention = kind(model, layer).to(model.device, model.dtype).requires_grad_(False)
        for name, part in block.attn.named_children():
            setattr(attention, name, part)
        block.attn = attention
    return model


def lora_step(args: argparse.Namespace, kind: type[Attention], row: list[int]) -> Callable[[], float]:
    """In tokens a second. The gates learn too."""
    run = RunArgs(device=args.device, precision=args.precision, seed=0)
    fabric, _ = make_fabric(run)
    model = load_for_training(lambda _: load_ours(args, builder("lora", {})), fabric, run)
    for block in with_attention(model, kind).blocks:
        if kind is Forgetting:
            block.attn.gate.float().requires_grad_()
    trainer, rows = Trainer(fabric, model, SFT(), run), [(np.array(row), np.arange(len(row)) > 0)]

    def step() -> float:
        started = now()
        trainer.step(rows, 1e-5)
        return len(row) / (now() - started)

    return step


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=1000, help="in the prompt, and in the row that is trained on")
    parser.add_argument("--new_tokens", type=int, default=128)
    parser.set_defaults(repeats=5)
    args = parser.parse_args()

    models = {name: with_attention(load_ours(args), kind) for name, kind in KINDS.items()}
    stock = models["stock"]
    print(describe(stock.device))
    prompt = np.random.default_rng(0).integers(stock.config.vocab_size, size=args.tokens).tolist()
    sides = {name: partial(as_rates(partial(run_ours, each)), prompt, args.new_tokens) for name, each in models.items()}
    rates = take_turns(sides, args.repeats)
    for index, title in enumerate([f"Prefill of {args.tokens:,}", f"Decode after {args.tokens:,}"]):
        report(title, "tok/s", {name: [pair[index] for pair in pairs] for name, pairs in rates.items()})

    del models, stock, sides
    steps = {name: lora_step(args, kind, prompt) for name, kind in KINDS.items()}
    report(f"A LoRA step on {args.tokens:,}", "tok/s", take_turns(steps, args.repeats))


if __name__ == "__main__":
    main()
