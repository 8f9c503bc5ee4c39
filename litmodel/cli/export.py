"""litmodel export"""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from jsonargparse import Namespace

from litmodel.checkpoint.adapters import open_model
from litmodel.cli.parser import Parser
from litmodel.errors import LitModelError


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL --out FILE.gguf [options]"
    parser.add_argument("model", type=str, help="A folder or a Hub id: a model, or a LoRA adapter to merge.")
    parser.add_argument("--out", type=str, required=True, help="A new FILE.gguf. A Modelfile is written beside it.")
    about = "f16 or bf16; or q8_0, which is about half the size."
    parser.add_argument("--dtype", type=str, default="f16", help=about)
    parser.add_argument("--adapter", type=str, help="A folder or a Hub id: a LoRA adapter to merge into MODEL.")
    parser.add_argument("--revision", type=str, help="A branch, tag or commit of a Hub model.")


def run(args: Namespace) -> None:
    file, dtype = Path(args.out).expanduser(), args.dtype.lower().replace("fp16", "f16")
    if file.suffix.lower() != ".gguf":
        raise LitModelError(f"--out must name a file that ends in .gguf, not {args.out!r}.")
    if dtype not in ("f16", "bf16", "q8_0"):
        raise LitModelError(f"dtype must be f16, bf16 or q8_0, not {args.dtype!r}. llama-quantize makes the others.")
    if not find_spec("gguf"):
        raise LitModelError('Exporting needs an extra: pip install "litmodel[gguf]"')
    from litmodel.export.gguf_file import export

    modelfile = export(*open_model(args.model, args.adapter, args.revision), file, dtype)
    print(f"Wrote {file.stat().st_size / 1e6:,.0f} MB. Try it:", file=sys.stderr)
    print(f"    llama-cli -m {shlex.quote(str(file))}", file=sys.stderr)
    print(f"    ollama create NAME -f {shlex.quote(str(modelfile))}", file=sys.stderr)
    print(file)
