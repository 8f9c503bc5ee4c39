"""litmodel download"""

from jsonargparse import Namespace

from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.load import Checkpoint
from litmodel.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_model("A Hub id. One that is already in the cache is brought up to date.")
    parser.add_argument("--revision", type=str, help="A branch, tag or commit.")


def run(args: Namespace) -> None:
    Checkpoint.open(args.model, args.revision)  # refuses an unsupported architecture before its weights are fetched
    print(locate(args.model, revision=args.revision, refresh=True))
