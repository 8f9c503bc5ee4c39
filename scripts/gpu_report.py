"""Run the GPU tests and take the headline GPU figures, in under ten minutes and with no network.

    scripts/run python scripts/gpu_report.py --out_dir DIR           writes DIR/report.md, and a log for each part
    scripts/run python scripts/gpu_report.py --out_dir DIR --tiny    on a CPU, to check that it all still runs

Each part is a process with a time limit, the most valuable first. One that fails or runs out of time keeps what it had
printed, and the rest go on. The exit status is 1 unless every part that can run here ran to its end.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from bench_common import FAILED, describe

ROOT = Path(__file__).parent.parent


class Part(NamedTuple):
    name: str
    seconds: int
    command: str  # the arguments of `python`
    tiny: str | None = None  # arguments that override those on a CPU; None if it is left out there


def plan() -> list[Part]:
    tests = "tests/ops tests/kernels tests/workbench tests/test_model.py tests/test_generate.py tests/engine"
    # The tests mostly wait for the compiler, so they run side by side if pytest-xdist is there.
    # They are dealt out by test, not by file: one file alone has more to compile than one worker has time for.
    side_by_side = f"-n {min(8, os.cpu_count() or 1)} --dist=worksteal"
    workers = side_by_side if find_spec("xdist") else "-o addopts=--import-mode=importlib"
    decode = "scripts/bench_generate.py --parts speed --contexts 32 --new_tokens 256 --shape"
    batch = "scripts/bench_batch.py --shape qwen3-0.6b --requests 256 --lengths 100 1024"
    lora = "scripts/bench_finetune.py --shape llama-3.1-8b --rank 16 --batch_size 2 --seq_length 4096 --steps 5"
    tiny_decode = "--parts speed cache --new_tokens 4 --peers transformers compiled"
    return [
        Part("tests", 130, f"-m pytest -m 'not real' -v --tb=short {workers} {tests}"),
        Part("decode-8b", 90, f"{decode} llama-3.1-8b --peers transformers", tiny_decode),
        Part("kernels", 110, "-m litmodel kernels bench --out_dir OUT_DIR"),
        Part("batch", 60, f"{batch} --repeats 2 --peers", "--requests 4 --lengths 2 9 --peers padded continuous"),
        # A row at a time, on both sides: PEFT's activations for the two at once are not expected to fit in 80 GB.
        Part("lora-8b", 100, f"{lora} --micro_batch_size 1 --repeats 1", "--seq_length 32 --steps 1"),
        Part("decode-1b", 60, f"{decode} llama-3.2-1b --quantize --peers transformers"),
        # These get the time that is left. Ours runs again in each, so that every ratio comes from one run.
        Part("host", 40, "scripts/bench_host.py --shape llama-3.1-8b"),
        Part("mods", 90, "scripts/bench_mods.py --shape llama-3.2-1b --tokens 4096", "--tokens 24 --new_tokens 4"),
        Part("decode-1b-peers", 100, f"{decode} llama-3.2-1b --quantize --peers compiled litgpt"),
        Part("decode-8b-peers", 160, f"{decode} llama-3.1-8b --quantize --peers compiled litgpt"),
        Part("batch-peers", 160, f"{batch} --repeats 1 --peers continuous"),
    ]


def run(arguments: list[str], seconds: float, stem: Path, env: dict[str, str]) -> tuple[str, str]:
    """How it ended, and what to show of it. Its output goes straight to files, so nothing is lost to a kill."""
    out, log = stem.with_suffix(".out"), stem.with_suffix(".log")
    with out.open("w") as stdout, log.open("w") as stderr:
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        process = subprocess.Popen([sys.executable, "-u", *arguments], cwd=ROOT, env=env, process_group=0, **streams)
        try:
            status = "failed" if process.wait(seconds) or FAILED in out.read_text() else "ok"
        except subprocess.TimeoutExpired:
            status = "ran out of time"
        finally:
            with suppress(ProcessLookupError):  # its children too, which would hold on to the GPU's memory
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def tail(path: Path) -> str:
        return f"The end of {path.name}:\n\n```\n" + "\n".join(path.read_text().splitlines()[-20:]) + "\n```"

    shown = tail(out) if "pytest" in arguments else out.read_text().strip()
    return status, shown if status == "ok" else f"{shown}\n\n{tail(log)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out_dir", type=Path, required=True)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=[part.name for part in plan()], help="default: all")
    parser.add_argument("--seconds", type=int, default=570, help="for all; the parts' limits are scaled to match")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("PyTorch finds no CUDA device. Only --tiny runs without one.")

    deadline, out_dir = time.monotonic() + args.seconds, args.out_dir.resolve()
    out_dir.mkdir(parents=True, exist_ok=True)
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT.resolve()), env.get("PYTHONPATH")]))
    if args.tiny:
        env["TORCHDYNAMO_DISABLE"] = "1"  # compiling even the tiny shape would take the whole minute

    def write(text: str, mode: str = "a") -> None:
        print(text, end="\n\n", flush=True)
        with (out_dir / "report.md").open(mode) as report:
            report.write(f"{text}\n\n")

    write("# A tiny run on the CPU: its figures are meaningless" if args.tiny else "# GPU report", "w")
    write(describe(torch.device("cpu" if args.tiny else "cuda")))
    parts, broken = [part for part in plan() if part.name in (args.parts or [part.name])], []
    for part in parts:
        if args.tiny and part.tiny is None:
            write(f"## {part.name}: skipped, as it needs a GPU")
            continue
        words = shlex.split(part.command)
        if args.tiny:
            words += f"--shape tiny --device cpu --repeats 1 {part.tiny}".split()
        arguments = [str(out_dir) if word == "OUT_DIR" else word for word in words]
        started = time.monotonic()
        seconds = deadline - started
        if part != parts[-1]:  # nothing waits for the last
            seconds = min(seconds, part.seconds * args.seconds / parser.get_default("seconds"))
        status, shown = run(arguments, seconds, out_dir / part.name, env) if seconds > 1 else ("no time was left", "")
        write(f"## {part.name}: {status} ({time.monotonic() - started:.0f} s)")
        write(f"`python {shlex.join(arguments)}`\n\n{shown}")
        if status != "ok":
            broken.append(part.name)
    write(f"Not complete: {', '.join(broken)}. Run any again with --parts." if broken else "No part failed.")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
