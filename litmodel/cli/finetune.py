"""litmodel finetune_lora | finetune_adapter | finetune_adapter_v2 | finetune_full"""

import shlex
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from litmodel import methods
from litmodel.cli.parser import Parser, arguments_for
from litmodel.config import Config
from litmodel.train.settings import DataArgs, EvalArgs, ObjectiveArgs, RunArgs, TrainArgs

_SHAPE = {field.name for field in fields(Config)}  # a method's Config inherits these, and the checkpoint gives them


def add_arguments(parser: Parser) -> None:
    parser.add_model("A folder or a Hub id: a model, or an adapter to go on from.")
    parser.add_argument("--revision", type=str, help="A branch, tag or commit of a Hub model.")
    parser.add_model_class()
    parser.add_class_arguments(DataArgs)
    parser.add_class_arguments(ObjectiveArgs)
    about = "Show a few rows as the model will see them, with what it learns marked, and stop. No weights are loaded."
    parser.add_argument("--dry_run", type=bool, default=False, help=about)
    if (method := parser.command.removeprefix("finetune_")) != "full":
        parser.add_class_arguments(methods.module_of(method).Config, skip=set(_SHAPE))
        parser.add_argument("--quantize", type=str, help="int8 or int4, for the frozen base (with LoRA, QLoRA).")
    add_run(parser)


def add_run(parser: Parser) -> None:
    parser.add_class_arguments(RunArgs, skip={"train", "eval", "optimizer", "lr_scheduler"})
    parser.add_class_path("--optimizer", "By default AdamW. torch.optim.Muon has AdamW beside it.", "momentum 0.9")
    parser.add_class_path("--lr_scheduler", "By default, a warm-up and a cosine.", "gamma 0.99")
    parser.add_class_arguments(TrainArgs, "train")
    parser.add_class_arguments(EvalArgs, "eval")


def read_run(args: Namespace) -> RunArgs:
    run = RunArgs(**arguments_for(RunArgs, args))
    return replace(run, train=TrainArgs(**args.train.as_dict()), eval=EvalArgs(**args.eval.as_dict()))


def run(args: Namespace) -> None:
    method = args.command.removeprefix("finetune_")
    settings = {} if method == "full" else arguments_for(methods.module_of(method).Config, args)
    data = DataArgs(**arguments_for(DataArgs, args))
    objective = ObjectiveArgs(**arguments_for(ObjectiveArgs, args))
    run = read_run(args)

    from litmodel.train.finetune import finetune  # Lightning takes seconds to import, which --help need not wait for

    options = {"quantize": args.get("quantize"), "revision": args.revision, "dry_run": args.dry_run}
    options |= class_options(args)
    if final := finetune(
        args.model, method=method, settings=settings, data=data, objective=objective, run=run, **options
    ):
        announce(final, args.model_class)


def class_options(args: Namespace) -> dict[str, Any]:
    return {"model_class": args.model_class, "model_config": args.model_config}


def announce(final: Path, model_class: str | None) -> None:
    from litmodel.train.distributed import is_first_process

    if is_first_process():
        best = final.with_name("best")
        words = [str(best if best.is_dir() else final), *(["--model_class", model_class] if model_class else [])]
        print(f"Try it: litmodel generate {shlex.join(words)} --prompt ...", file=sys.stderr)
        print(final)
