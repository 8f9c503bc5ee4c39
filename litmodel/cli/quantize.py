"""litmodel quantize"""

import sys
from pathlib import Path

from jsonargparse import Namespace

from litmodel.api import LLM
from litmodel.checkpoint.hub import check_not_swapped
from litmodel.checkpoint.load import Checkpoint
from litmodel.cli.parser import Parser, arguments_for
from litmodel.errors import LitModelError
from litmodel.files import absent_or_empty


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [MODEL] --out_dir DIR [options]"
    parser.add_model()
    parser.add_argument("--out_dir", type=str, required=True, help="A new or empty folder for the quantised model.")
    parser.add_argument("--quantize", type=str, default="int4", help="int8, int4, or int4-rtn for no calibration.")
    parser.add_argument("--quantize_head", type=bool, default=True, help="Keep the head in int8 too.")
    parser.add_argument("--revision", type=str, help="A branch, tag or commit of a Hub model.")
    parser.add_argument("--device", type=str, help="cpu, cuda, cuda:N or mps. By default, a GPU if there is one.")
    parser.add_model_class()


def run(args: Namespace) -> None:
    check_not_swapped(args.model, args.quantize)
    if args.quantize == "none":
        raise LitModelError("quantize must be int8, int4 or int4-rtn here.")
    folder = absent_or_empty(Path(args.out_dir))
    Checkpoint.open(args.model, args.revision)  # this refuses an adapter, which would be lost in so few bits
    LLM.load(args.model, weight_dtype="checkpoint", **arguments_for(LLM.load, args)).save(folder)
    print(f"Wrote {sum(file.stat().st_size for file in folder.iterdir()) / 1e6:,.0f} MB.", file=sys.stderr)
    print(args.out_dir)
