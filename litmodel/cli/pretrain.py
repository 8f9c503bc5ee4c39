"""litmodel pretrain"""

from dataclasses import fields
from typing import Any, get_type_hints

from jsonargparse import ActionParser, ArgumentParser, Namespace

from litmodel.cli.finetune import add_run, announce, class_options, read_run
from litmodel.cli.parser import Parser, arguments_for
from litmodel.config import DEFAULT_MODEL, Config
from litmodel.train.settings import PRETRAINING_DECAY, TextArgs


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [MODEL] [options]"
    parser.add_argument("model", type=str | None, nargs="?", help="A folder or Hub id to continue. Or give a shape.")
    parser.add_argument("--revision", type=str, help="A branch, tag or commit of a Hub model.")
    parser.add_argument(
        "--tokenizer", type=str, help=f"A folder, a Hub id, or bytes. By default MODEL's, or that of {DEFAULT_MODEL}."
    )
    parser.add_model_class()
    parser.add_class_arguments(TextArgs)
    about = "The shape of a new model: a YAML file of Config's fields, and flags after it. See litmodel/config.py."
    parser.add_argument("--shape", action=ActionParser(parser=_shape_parser()), title="Shape", description=about)
    add_run(parser)
    parser.set_defaults({"train.weight_decay": PRETRAINING_DECAY})


def _shape_parser() -> ArgumentParser:
    """A flag for each field of Config. All default to None, which tells those that were given from the rest."""
    parser, hints = ArgumentParser(exit_on_error=False), get_type_hints(Config)
    for field in fields(Config):
        alone: dict[str, Any] = {"nargs": "?", "const": True} if hints[field.name] is bool else {}
        default = "the tokenizer's" if field.name == "vocab_size" else repr(getattr(Config, field.name, None))
        parser.add_argument(f"--{field.name}", type=hints[field.name], help=f"Left out, {default}.", **alone)
    return parser


def run(args: Namespace) -> None:
    shape = {name: value for name, value in args.shape.as_dict().items() if value is not None and name != "__path__"}
    tokenizer = DEFAULT_MODEL if args.tokenizer is None and args.model is None else args.tokenizer
    data = TextArgs(**arguments_for(TextArgs, args))
    run = read_run(args)

    from litmodel.train.pretrain import pretrain  # Lightning takes seconds to import, which --help need not wait for

    options = {"revision": args.revision} | class_options(args)
    announce(pretrain(args.model, shape=shape, tokenizer=tokenizer, data=data, run=run, **options), args.model_class)
