"""litmodel compare"""

import sys
import warnings
from pathlib import Path

from jsonargparse import Namespace

from litmodel.cli.parser import Parser
from litmodel.errors import LitModelError
from litmodel.train import compare


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN RUN... [options]"
    parser.add_argument("runs", type=str, nargs="+", help="The out_dir of each run, or a result in it.")
    parser.add_argument("--plot", type=str, default="compare.png", help="The PNG file for the curves.")


def run(args: Namespace) -> None:
    if (file := Path(args.plot).expanduser()).suffix.lower() != ".png":
        raise LitModelError(f"plot must be a file that ends in .png, not {args.plot!r}.")
    runs = [compare.Run.open(name) for name in args.runs]
    print(compare.table(runs))
    for each in runs:
        if not each.rows:
            warnings.warn(f"{each.name} has no metrics in its logs, so it has no curve.", stacklevel=1)
    if not any(each.rows for each in runs):
        return
    try:
        compare.plot(runs, file)
    except ImportError:
        print('The plot needs matplotlib: pip install "litmodel[plot]"', file=sys.stderr)
    else:
        print(f"The curves are in {file}", file=sys.stderr)
