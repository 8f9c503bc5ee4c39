"""Time a step of DPO and of GRPO, and measure the peak memory, beside TRL, in one run.

    scripts/run python scripts/bench_objectives.py

Each side runs its own trainer on the same rows, in fp32, with LoRA of rank 8 on all projections and fused AdamW.
Neither checkpoints activations, and TRL pads no further than it must. A GRPO step includes its sampling, at
temperature 1 and with no KL term, which are the defaults of both. The two draw different replies, so the table also
gives their mean length. Each round of each side is a process of its own. Loading and the first step are not timed.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from bench_common import describe, make_parser, now, output_of, report, take_turns

from litmodel.data.rows import EXAMPLE_FILE, EXAMPLE_PAIRS
from litmodel.devices import peak_memory, pick_device

LR = 5e-5


def read_rows(args: argparse.Namespace) -> list[dict[str, Any]]:
    """As many as the steps take, so that both sides see all of them once, whatever their order."""

    def message(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    if args.objective == "grpo":
        rows = map(json.loads, EXAMPLE_FILE.read_text().splitlines())
        return [{"prompt": message("user", row["instruction"])} for row in rows][: args.prompts * (args.steps + 1)]
    rows = map(json.loads, EXAMPLE_PAIRS.read_text().splitlines())
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    pairs = [{part: message(role, row[part]) for part, role in roles.items()} for row in rows]
    return pairs[: args.pairs * (args.steps + 1)]


def ours(args: argparse.Namespace, folder: str, reward: Callable[..., Any], after_step: Callable[[], None]) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from litmodel import finetune

    register_optimizer_step_post_hook(lambda *_: after_step())
    is_grpo = args.objective == "grpo"
    sampling = {"reward": reward, "num_samples": args.num_samples, "max_new_tokens": args.max_new_tokens}
    finetune(
        args.model,
        data=read_rows(args),
        objective=args.objective,
        out_dir=folder,
        device=args.device,
        precision="32-true",
        val_fraction=0,
        train={"max_steps": args.steps + 1, "lr": LR, "global_batch_size": args.prompts if is_grpo else args.pairs},
        eval={"max_new_tokens": 0},
        **(sampling if is_grpo else {}),
    )


def theirs(args: argparse.Namespace, folder: str, reward: Callable[..., Any], after_step: Callable[[], None]) -> None:
    import datasets
    import peft
    import trl
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(lambda *_: after_step())
    settings = {"max_steps": args.steps + 1, "learning_rate": LR, "optim": "adamw_torch_fused", "bf16": False}
    settings |= {"gradient_checkpointing": False, "pad_to_multiple_of": None, "model_init_kwargs": {"dtype": "float32"}}
    settings |= {"use_cpu": pick_device(args.device).type == "cpu", "report_to": "none", "logging_strategy": "no"}
    settings |= {"save_strategy": "no", "disable_tqdm": True}
    given = {"train_dataset": datasets.Dataset.from_list(read_rows(args))}
    given["peft_config"] = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    if args.objective == "dpo":
        config = trl.DPOConfig(folder, per_device_train_batch_size=args.pairs, **settings)
        trl.DPOTrainer(args.model, args=config, **given).train()
    else:
        settings |= {"num_generations": args.num_samples, "max_completion_length": args.max_new_tokens}
        config = trl.GRPOConfig(folder, per_device_train_batch_size=args.prompts * args.num_samples, **settings)
        trl.GRPOTrainer(args.model, args=config, reward_funcs=reward, **given).train()


SIDES = {"litmodel": ours, "TRL": theirs}


def measure(args: argparse.Namespace) -> dict[str, float]:
    times: list[float] = []
    lengths: list[int] = []

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids) if times else [])
        return [sum(ids) / len(ids) for ids in completion_ids]

    with TemporaryDirectory() as folder:
        SIDES[args.side](args, folder, reward, lambda: times.append(now()))
    assert len(times) == args.steps + 1
    memory = peak_memory(pick_device(args.device)) / 1e9
    return {"rate": 60 * args.steps / (times[-1] - times[0]), "memory": memory, "length": fmean(lengths or [0])}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--objectives", nargs="+", choices=["dpo", "grpo"], default=["dpo", "grpo"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--pairs", type=int, default=8, help="in a step of DPO")
    parser.add_argument("--prompts", type=int, default=4, help="in a step of GRPO")
    parser.add_argument("--num_samples", type=int, default=8)
    parser.add_argument("--max_new_tokens", type=int, default=64)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--objective", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        print(json.dumps(measure(args)))
        return

    def in_a_process(side: str, objective: str) -> dict[str, float]:
        printed = output_of(sys.executable, __file__, *sys.argv[1:], "--side", side, "--objective", objective)
        return json.loads(printed.splitlines()[-1])

    print(f"{args.model}. {describe(pick_device(args.device))}", flush=True)
    for objective in args.objectives:
        results = take_turns({side: partial(in_a_process, side, objective) for side in SIDES}, args.repeats, {})
        tables = [("rate", "speed", "steps a minute"), ("memory", "peak memory", "GB"), ("length", "reply", "tokens")]
        for key, title, unit in tables[: 3 if objective == "grpo" else 2]:
            figures = {side: [result[key] for result in runs] for side, runs in results.items()}
            report(f"{objective.upper()}: {title}", unit, figures)


if __name__ == "__main__":
    main()
