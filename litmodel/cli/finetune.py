"""litmodel finetune_lora | finetune_adapter | finetune_adapter_v2 | finetune_full"""

import shlex
import sys
from dataclasses import fields, replace
from pathlib import Path

from jsonargparse import Namespace

from litmodel.checkpoint.methods import METHODS
from litmodel.cli.parser import Parser, arguments_for
from litmodel.config import Config
from litmodel.train.settings import DataArgs, EvalArgs, Run, TrainArgs

_SHAPE = {field.name for field in fields(Config)}  # a method's Config inherits these, and the checkpoint gives them


def add_arguments(parser: Parser) -> None:
    parser.add_model()
    parser.add_argument("--revision", type=str, help="A branch, tag or commit of a Hub model.")
    parser.add_class_arguments(DataArgs)
    if module := METHODS.get(parser.command.removeprefix("finetune_")):
        parser.add_class_arguments(module.Config, skip=set(_SHAPE))
        parser.add_argument("--quantize", type=str, help="int8 or int4, for the frozen base (with LoRA, QLoRA).")
    add_run(parser)


def add_run(parser: Parser) -> None:
    parser.add_class_arguments(Run, skip={"train", "eval"})
    parser.add_class_arguments(TrainArgs, "train")
    parser.add_class_arguments(EvalArgs, "eval")


def read_run(args: Namespace) -> Run:
    run = Run(**arguments_for(Run, args))
    return replace(run, train=TrainArgs(**args.train.as_dict()), eval=EvalArgs(**args.eval.as_dict()))


def run(args: Namespace) -> None:
    method = args.command.removeprefix("finetune_")
    settings = arguments_for(METHODS[method].Config, args) if method in METHODS else {}
    data, how = DataArgs(**arguments_for(DataArgs, args)), read_run(args)

    from litmodel.train.finetune import finetune  # Lightning takes seconds to import, which --help need not wait for

    base = {"quantize": args.get("quantize"), "revision": args.revision}
    final = finetune(args.model, method=method, settings=settings, data=data, run=how, **base)
    announce(final, f" --quantize {args.quantize}" if args.get("quantize") else "")


def announce(final: Path, flags: str = "") -> None:
    from litmodel.train.fabric import is_first_process

    if is_first_process():
        print(f"Try it: litmodel generate {shlex.quote(str(final))}{flags} --prompt ...", file=sys.stderr)
        print(final)
