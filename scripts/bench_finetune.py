"""Time LoRA training and measure its peak memory, beside `transformers` + PEFT, in one run.

    scripts/run python scripts/bench_finetune.py --data FILE
    scripts/run python scripts/bench_finetune.py --shape llama-3.1-8b --rank 16 --batch_size 2 --micro_batch_size 1

Both sides get the same token ids in the same batches, the same rank and targets, fp32 adapters under autocast, and
fused AdamW with clipping; neither checkpoints activations. PEFT's batches are padded to their longest row, and only
real tokens are counted. With --shape or --seq_length, rows are random tokens, and so share no prefix. On a CPU, PEFT
runs in fp32 and in bf16, as either may be its best. Each round of each side is a process of its own, so that its peak
memory is its own. Loading and the first step, a warm-up, are not timed.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from bench_common import describe, make_parser, now, output_of, report, take_turns
from bench_models import load_ours, load_theirs, read_shape

from litmodel.checkpoint.load import Checkpoint
from litmodel.data.examples import choose_template, encode_rows
from litmodel.data.rows import EXAMPLE_FILE, Rows
from litmodel.devices import peak_memory, pick_device
from litmodel.logprobs import Example
from litmodel.tokenizer import Tokenizer

LR = 5e-4
Step = Callable[[list[Example]], float]


def ours(args: argparse.Namespace, quantize: str | None = None) -> Step:
    from litmodel.methods import builder
    from litmodel.train.distributed import make_fabric
    from litmodel.train.objectives import SFT
    from litmodel.train.settings import RunArgs, TrainArgs
    from litmodel.train.trainer import Trainer, load_for_training

    train = TrainArgs(micro_batch_size=args.micro_batch_size)
    run = RunArgs(device=args.device, precision=args.precision, seed=0, train=train)
    fabric, _ = make_fabric(run)
    build = builder("lora", {"lora_r": args.rank, "lora_alpha": 2 * args.rank})
    model = load_for_training(lambda _: load_ours(args, build, quantize), fabric, run)
    trainer = Trainer(fabric, model, SFT(), run)
    return lambda rows: trainer.step(rows, LR)["loss"]


def theirs(args: argparse.Namespace, precision: str | None = None) -> Step:
    import peft

    base = load_theirs(args, precision)
    device, dtype = base.device, base.dtype
    config = peft.LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    model = peft.get_peft_model(base, config).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, weight_decay=0, fused=True)
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)

    def learn(rows: list[Example], n_targets: int) -> torch.Tensor:
        ids = pad([torch.tensor(ids, dtype=torch.long) for ids, _ in rows]).to(device)
        labels = ids.masked_fill(~pad([torch.tensor(is_target) for _, is_target in rows]).to(device), -100)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):  # or their adapters multiply in fp32
            # Padding is on the right, so no attention mask is needed, and without one they take their fastest path.
            loss = model(input_ids=ids, labels=labels, use_cache=False, num_items_in_batch=n_targets).loss
        loss.backward()
        return loss.detach()

    def step(rows: list[Example]) -> float:
        size, n_targets = args.micro_batch_size, sum(int(is_target.sum()) for _, is_target in rows)
        loss = sum(learn(rows[start : start + size], n_targets) for start in range(0, len(rows), size))
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss)

    return step


def sides(args: argparse.Namespace) -> dict[str, Callable[[argparse.Namespace], Step]]:
    found: dict[str, Callable[[argparse.Namespace], Step]] = {"litmodel": ours}
    found |= {f"litmodel, {mode}": partial(ours, quantize=mode) for mode in args.quantize}
    found["transformers + PEFT"] = theirs
    if pick_device(args.device).type == "cpu" and not args.precision:
        found["transformers + PEFT, bf16"] = partial(theirs, precision="bf16-true")
    return found


def read_examples(args: argparse.Namespace) -> list[Example]:
    if args.shape or args.seq_length:
        config = read_shape(args.shape) if args.shape else Checkpoint.open(args.model).config
        size = (args.steps + 1) * args.batch_size, args.seq_length or 4096
        rows = np.random.default_rng(0).integers(config.vocab_size, size=size)
        return [(ids, np.arange(len(ids)) > 0) for ids in rows]
    tokenizer, rows = Tokenizer(Checkpoint.open(args.model).folder), Rows(args.data)
    tokenizer.chat_template = choose_template(rows, tokenizer)
    return encode_rows(rows, tokenizer, 2048)


def measure(args: argparse.Namespace) -> dict[str, float]:
    examples = read_examples(args)
    order = torch.randperm(len(examples), generator=torch.manual_seed(0)).split(args.batch_size)
    warm_up, *batches = ([examples[int(i)] for i in batch] for batch in order[: args.steps + 1])
    step = sides(args)[args.side](args)
    first_loss, started = step(warm_up), now()
    for batch in batches:
        step(batch)
    rate = sum(len(ids) for batch in batches for ids, _ in batch) / (now() - started)
    return {"rate": rate, "memory": peak_memory(pick_device(args.device)) / 1e9, "first_loss": first_loss}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--data", default=EXAMPLE_FILE)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--micro_batch_size", type=int, help="rows in one pass; default: the whole batch")
    parser.add_argument("--seq_length", type=int, help="of each random row; with --shape, 4096 by default")
    parser.add_argument("--quantize", nargs="*", choices=["int8", "int4"], default=[], help="add sides for QLoRA")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.micro_batch_size = args.micro_batch_size or args.batch_size
    if args.side:
        print(json.dumps(measure(args)))
        return

    def in_a_process(side: str) -> dict[str, float]:
        return json.loads(output_of(sys.executable, __file__, *sys.argv[1:], "--side", side))

    work = f"rank {args.rank}, {args.steps} steps of {args.batch_size} rows, {args.micro_batch_size} a pass"
    print(f"{args.shape or args.model}, {work}. {describe(pick_device(args.device))}", flush=True)
    results = take_turns({side: partial(in_a_process, side) for side in sides(args)}, args.repeats, warm_ups={})
    for key, title, unit in [
        ("rate", "LoRA training", "tok/s"),
        ("memory", "Peak memory", "GB"),
        ("first_loss", "First loss", "nats"),
    ]:
        report(title, unit, {side: [result[key] for result in runs] for side, runs in results.items()})


if __name__ == "__main__":
    main()
