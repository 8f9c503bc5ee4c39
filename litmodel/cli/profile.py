"""litmodel profile"""

import sys
from pathlib import Path

from jsonargparse import Namespace

from litmodel.cli import options
from litmodel.cli.parser import Parser
from litmodel.errors import LitModelError
from litmodel.files import import_file
from litmodel.workbench.profile import check_can_write


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--prompt", type=str, default="Why is the sky blue? Answer briefly.", help="The prompt.")
    add("--raw", type=bool, default=False, help="Take the text as it is, with no chat template.")
    add(
        "--max_new_tokens", type=int, default=8, help="The first comes from prefill, and each other from a decode step."
    )
    about = "Add a training step, of the adapter or of a new LoRA. As in finetuning, the head is then not quantised."
    add("--train", type=bool, default=False, help=about)
    add("--trace", type=str, help="A file to write a Chrome trace to, for ui.perfetto.dev.")
    add("--kernel_file", type=str, help="A Python file with kernels of your own. It is run before the model loads.")
    options.add_loading(parser, many_adapters=False)


def run(args: Namespace) -> None:
    # These are checked now, so that a slip does not wait for the model to load.
    if args.max_new_tokens < 2:
        raise LitModelError(f"max_new_tokens must be 2 or more, to have a decode step, not {args.max_new_tokens}.")
    if args.draft is not None:
        raise LitModelError("A profile is of plain decoding, with no draft. Leave out --draft.")
    if args.trace is not None:
        check_can_write(Path(args.trace).expanduser())
    if args.kernel_file is not None:
        if not args.kernel_file.endswith(".py"):
            raise LitModelError(f"kernel_file must be a file that ends in .py, not {args.kernel_file!r}.")
        import_file(Path(args.kernel_file).expanduser().resolve())
    if args.train:
        args.quantize_head = False

    llm = options.load(args)
    print(
        llm.profile(args.prompt, raw=args.raw, max_new_tokens=args.max_new_tokens, train=args.train, trace=args.trace)
    )
    if args.trace is not None:
        print(f"Wrote {args.trace}", file=sys.stderr)
