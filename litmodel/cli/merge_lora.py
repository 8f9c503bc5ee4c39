"""litmodel merge_lora"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from jsonargparse import Namespace

from litmodel.checkpoint.adapters import Adapter, use_class
from litmodel.checkpoint.hub import check_not_swapped
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.save import save_merged
from litmodel.cli.parser import Parser
from litmodel.devices import pick_dtype
from litmodel.model_class import ModelClass


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s ADAPTER --out_dir DIR [options]"
    parser.add_argument("adapter", type=str, help="A LoRA adapter's folder or Hub id.")
    parser.add_argument("--out_dir", type=str, required=True, help="A new or empty folder for the merged model.")
    parser.add_argument("--base", type=str, help="The model to merge into. By default, the one that the adapter names.")
    about = "32-true, bf16-true or 16-true. By default the base's own, or 32-true if that would round the change away."
    parser.add_argument("--precision", type=str, help=about)
    about = "int8, int4 or none: merge into the values of such weights. By default, those that it was trained beside."
    parser.add_argument("--quantize", type=str, help=about)
    parser.add_argument("--revision", type=str, help="A branch, tag or commit of the adapter.")
    parser.add_model_class()


def run(args: Namespace) -> None:
    check_not_swapped(args.adapter, args.quantize)
    dtype = None if args.precision is None else pick_dtype(args.precision, torch.device("cpu"))
    own = None if args.model_class is None else ModelClass.find(args.model_class)
    adapter = Adapter.open(args.adapter, args.revision, None if args.base is None else Checkpoint.open(args.base))
    adapter = replace(adapter, base=use_class(adapter.base, adapter, own, args.model_config)[0])
    if own := adapter.base.model_class:
        print(own.summary(is_saved=bool(adapter.class_record or adapter.base.class_record)), file=sys.stderr)
    if args.quantize:
        adapter = replace(adapter, base=replace(adapter.base, quantize=args.quantize, quantize_head=False))
    drift = save_merged(adapter, Path(args.out_dir), dtype)
    advice = " --precision 32-true avoids it." if drift.share else ""
    print(f"{drift}{advice}", file=sys.stderr)
    print(args.out_dir)
