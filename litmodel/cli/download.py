"""litmodel download"""

from jsonargparse import Namespace

from litmodel.checkpoint.adapters import open_model
from litmodel.checkpoint.hub import check_not_swapped, locate
from litmodel.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_model("A Hub id. An adapter brings its base. What is already in the cache is brought up to date.")
    parser.add_argument("--revision", type=str, help="A branch, tag or commit.")


def run(args: Namespace) -> None:
    check_not_swapped(args.model, None)
    open_model(args.model, revision=args.revision)  # refuses what we cannot run before its weights are fetched
    folder = locate(args.model, revision=args.revision, refresh=True)
    base, adapter = open_model(folder)  # afresh, as a newer adapter may name another base
    if adapter:
        locate(base.source, revision=base.revision, refresh=True)
    print(folder)
