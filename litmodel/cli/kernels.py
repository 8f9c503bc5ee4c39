"""litmodel kernels check | compile | bench"""

from importlib.util import find_spec
from pathlib import Path

from jsonargparse import Namespace

from litmodel.cli.parser import Parser
from litmodel.errors import LitModelError

_ACTIONS = {
    "check": "compare with PyTorch, on the GPU or else in the interpreter",
    "compile": "report registers, spills and instructions, with no GPU",
    "bench": "time on the GPU",
}
_TARGETS = "sm_75 (T4), sm_80 (A100), sm_86, sm_89, sm_90 (H100), sm_100 (B200), sm_120, or AMD's gfx942 or gfx1100"


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s {check,compile,bench} [NAME] [options]"
    add = parser.add_argument
    add("action", type=str, nargs="?", help=" ".join(f"{action}: {about}." for action, about in _ACTIONS.items()))
    add("name", type=str, nargs="?", help="One kernel, by the name of its file, such as decode. By default, all.")
    add("--target", type=str, default="sm_90", help=f"For compile: {_TARGETS}.")
    add("--ptx_dir", type=str, help="For compile: a folder to write the PTX to.")
    add("--out_dir", type=str, default="out/kernels", help="For bench: where bench.json and bench.png go.")


def run(args: Namespace) -> None:
    if args.action not in _ACTIONS:
        raise LitModelError("Choose check, compile or bench, as in `litmodel kernels check decode`.")
    if find_spec("triton") is None:
        raise LitModelError("The kernels need Triton, which is not installed (it exists for Linux only).")
    from litmodel.workbench import cases, commands, timer  # here, as --help must work without Triton

    kernels = cases.load(args.name)
    if args.action == "check":
        commands.check_kernels(kernels)
    elif args.action == "compile":
        commands.compile_kernels(kernels, args.target, Path(args.ptx_dir).expanduser() if args.ptx_dir else None)
    else:
        commands.bench_kernels(kernels, timer.CudaTimer(), Path(args.out_dir).expanduser())
