"""litmodel merge_lora"""

import sys
from pathlib import Path

import torch
from jsonargparse import Namespace

from litmodel.checkpoint.adapters import Adapter
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.save import save_merged
from litmodel.cli.parser import Parser
from litmodel.devices import pick_dtype


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s ADAPTER --out_dir DIR [options]"
    parser.add_argument("adapter", type=str, help="A LoRA adapter's folder or Hub id.")
    parser.add_argument("--out_dir", type=str, required=True, help="A new or empty folder for the merged model.")
    parser.add_argument("--base", type=str, help="The model to merge into. By default, the one that the adapter names.")
    about = "32-true, bf16-true or 16-true. By default the base's own, or 32-true if that would round the change away."
    parser.add_argument("--precision", type=str, help=about)
    parser.add_argument("--revision", type=str, help="A branch, tag or commit of the adapter.")


def run(args: Namespace) -> None:
    dtype = None if args.precision is None else pick_dtype(args.precision, torch.device("cpu"))
    adapter = Adapter.open(args.adapter, args.revision, None if args.base is None else Checkpoint.open(args.base))
    drift = save_merged(adapter, Path(args.out_dir), dtype)
    advice = " --precision 32-true avoids it." if drift.share else ""
    print(f"{drift}{advice}", file=sys.stderr)
    print(args.out_dir)
