"""Time LoRA training and measure its peak memory, beside `transformers` + PEFT, in one run.

    scripts/run python scripts/bench_finetune.py --data FILE

Both sides get the same token ids in the same batches, the same rank and targets, and fused AdamW with clipping. PEFT's
batches are padded to their longest row, and only real tokens are counted. Each round of each side is a process of its
own, so that its peak memory is its own; its first step is a warm-up.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import torch
from bench_common import describe, now, report, take_turns

from litmodel.checkpoint.load import Checkpoint
from litmodel.devices import peak_memory, pick_device, pick_dtype
from litmodel.tokenizer import Tokenizer
from litmodel.train.data import EXAMPLE_FILE, choose_template, encode_rows, read_rows
from litmodel.train.loss import Row

LR = 5e-4
Step = Callable[[list[Row]], float]


def ours(args: argparse.Namespace) -> Step:
    from litmodel.checkpoint.methods import builder
    from litmodel.train.fabric import make_fabric
    from litmodel.train.finetune import start_training
    from litmodel.train.loop import Trainer
    from litmodel.train.settings import Run, TrainArgs

    fabric, dtype = make_fabric(Run(device=args.device, precision=args.precision))
    build = builder("lora", {"lora_r": args.rank, "lora_alpha": 2 * args.rank})
    model = Checkpoint.open(args.model).load(fabric.device, dtype, build)
    start_training(model)
    return partial(Trainer(fabric, model, TrainArgs(micro_batch_size=args.batch_size)).step, lr=LR)


def theirs(args: argparse.Namespace) -> Step:
    import peft
    import transformers

    device = pick_device(args.device)
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=pick_dtype(args.precision, device))
    config = peft.LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    model = peft.get_peft_model(base.to(device), config).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, weight_decay=0, fused=True)
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)

    def step(rows: list[Row]) -> float:
        ids = pad([torch.tensor(ids, dtype=torch.long) for ids, _ in rows]).to(device)
        is_target = pad([torch.tensor(is_target) for _, is_target in rows]).to(device)
        # Padding is on the right, so no attention mask is needed, and without one they take their fastest path.
        loss = model(input_ids=ids, labels=ids.masked_fill(~is_target, -100), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


SIDES = {"litmodel": ours, "transformers + PEFT": theirs}


def measure(args: argparse.Namespace) -> dict[str, float]:
    tokenizer, rows = Tokenizer(Checkpoint.open(args.model).folder), read_rows(args.data)
    tokenizer.chat_template = choose_template(rows, tokenizer)
    examples = encode_rows(rows, tokenizer, 2048)
    order = torch.randperm(len(examples), generator=torch.manual_seed(0)).split(args.batch_size)
    warm_up, *batches = ([examples[int(i)] for i in batch] for batch in order[: args.steps + 1])
    step = SIDES[args.side](args)
    first_loss, started = step(warm_up), now()
    for batch in batches:
        step(batch)
    rate = sum(len(ids) for batch in batches for ids, _ in batch) / (now() - started)
    return {"rate": rate, "memory": peak_memory(pick_device(args.device)) / 1e9, "first_loss": first_loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default=EXAMPLE_FILE)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device")
    parser.add_argument("--precision")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        print(json.dumps(measure(args)))
        return

    def in_a_process(side: str) -> dict[str, float]:
        return json.loads(subprocess.check_output([sys.executable, __file__, *sys.argv[1:], "--side", side]))

    print(f"{args.model}, rank {args.rank}, {args.steps} steps of {args.batch_size} rows")
    print(describe(pick_device(args.device)))
    results = take_turns({side: partial(in_a_process, side) for side in SIDES}, args.repeats, warm_up=False)
    for key, title, unit in [
        ("rate", "LoRA training", "tok/s"),
        ("memory", "Peak memory", "GB"),
        ("first_loss", "First loss", "nats"),
    ]:
        report(title, unit, {side: [result[key] for result in runs] for side, runs in results.items()})


if __name__ == "__main__":
    main()
