"""litmodel kernels check | compile | bench"""

import warnings
from pathlib import Path
from typing import Literal

import torch
from jsonargparse import Namespace

from litmodel.cli.parser import Parser
from litmodel.errors import LitModelError
from litmodel.ops.backends import TITLES, why_unavailable

_ACTIONS = {
    "check": "compare with the reference. With no GPU, Triton runs in its interpreter",
    "compile": "report a Triton kernel's registers, spills and instructions, with no GPU",
    "bench": "time the Triton kernels on a GPU, or else the CPU kernels",
}
_TARGETS = "sm_75 (T4), sm_80 (A100), sm_86, sm_89, sm_90 (H100), sm_100 (B200), sm_120, or AMD's gfx942 or gfx1100"


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s {check,compile,bench} [NAME | FILE.py] [options]"
    add = parser.add_argument
    add("action", type=str, nargs="?", help=" ".join(f"{action}: {about}." for action, about in _ACTIONS.items()))
    add(
        "name",
        type=str,
        nargs="?",
        help="One of our kernels, such as decode, or a file of your own. By default, all ours.",
    )
    add(
        "--kernels",
        type=Literal["triton", "native", "fallback"] | None,
        help="One kind: triton, native (the CPU kernels), or for check also fallback (PyTorch's fused operations).",
    )
    add("--renew", type=bool, default=False, help="For check: after an edit to a reference, let what passes run again.")
    add("--sanitize", type=bool, default=True, help="For check: look for races, stray accesses and other GPU bugs.")
    add("--target", type=str, default="sm_90", help=f"For compile: {_TARGETS}.")
    add("--ptx_dir", type=str, help="For compile: a folder to write the PTX to.")
    add("--out_dir", type=str, default="out/kernels", help="For bench: where bench.json and bench.png go.")


def run(args: Namespace) -> None:
    if args.action not in _ACTIONS:
        raise LitModelError("Choose check, compile or bench, as in `litmodel kernels check decode`.")
    if args.renew and args.action != "check":
        raise LitModelError("--renew goes with check, as in `litmodel kernels check --renew`.")
    from litmodel.workbench import bench, commands, suites  # here, as they take long to import

    found, shortcuts = suites.find(args.name)
    shortcuts = shortcuts if args.action == "check" else []
    backends = _available(_wanted_backends(args, {suite.kernel.backend for suite in found}))
    found = [suite for suite in found if suite.kernel.backend in backends]
    if not found and not shortcuts:
        titles = " or ".join(TITLES[backend] for backend in backends)
        raise LitModelError(f"There is no {titles} kernel for {args.name}. Choose another kind with --kernels.")

    if args.action == "check":
        commands.check_kernels(found, shortcuts, args.renew, args.sanitize)
    elif args.action == "compile":
        commands.compile_kernels(found, args.target, Path(args.ptx_dir).expanduser() if args.ptx_dir else None)
    else:
        clock = bench.CudaTimer() if backends == ["triton"] else bench.CpuTimer()
        commands.bench_kernels(found, clock, Path(args.out_dir).expanduser())


def _wanted_backends(args: Namespace, present: set[str]) -> list[str]:
    allowed = {"check": list(TITLES), "compile": ["triton"], "bench": ["triton", "native"]}[args.action]
    if args.kernels is None and args.action == "bench":
        on_gpu = "triton" in present and (torch.cuda.is_available() or "native" not in present)
        return ["triton" if on_gpu else "native"]
    if args.kernels is None:
        return allowed
    if args.kernels not in allowed:
        raise LitModelError(f"For {args.action}, --kernels must be {' or '.join(allowed)}.")
    return [args.kernels]


def _available(backends: list[str]) -> list[str]:
    """Those that can be built here. It is an error if there is none."""
    reasons = {backend: why_unavailable(backend, "cpu") for backend in backends}
    complaints = [f"The {TITLES[backend]} kernels cannot run: {why}." for backend, why in reasons.items() if why]
    if len(complaints) == len(backends):
        raise LitModelError(" ".join(complaints))
    for complaint in complaints:
        warnings.warn(f"{complaint} They are left out.", stacklevel=1)
    return [backend for backend, why in reasons.items() if not why]
