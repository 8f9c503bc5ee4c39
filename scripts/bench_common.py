"""What the benchmarks share: taking turns with the peers, the tables of results, and the hardware line."""

import argparse
import gc
import os
import platform
import re
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

PEERS = Path(os.environ.get("LITMODEL_PEERS") or "~/.cache/litmodel-peers").expanduser()  # install_peers fills it
FAILED = "**Failed:**"  # starts the line about a side that broke, and gpu_report.py looks for it


class Skipped(Exception):
    """A peer cannot run here. The message says why."""


def installed(peer: str, program: str) -> Path:
    if not (path := PEERS / peer / "bin" / program).exists():
        raise Skipped(
            f"it is not installed. Get it with `scripts/run scripts/install_peers {peer.removesuffix('-avx2')}`."
        )
    return path


def output_of(*command: object) -> str:
    """A command's stdout. Its stderr is shown only if it fails."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        print(done.stderr[-4000:], file=sys.stderr)
        raise RuntimeError(f"{Path(done.args[0]).name} exited with {done.returncode}: {done.stderr.strip()[-200:]}")
    return done.stdout


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", help="a name in config_hub/shapes: use random weights, not --model")
    parser.add_argument("--device")
    parser.add_argument("--precision")
    parser.add_argument("--repeats", type=int, default=3)
    return parser


def now() -> float:
    """The time, once the GPU has finished what it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def take_turns(
    runners: dict[str, Callable[[], Any]], repeats: int, warm_ups: dict[str, Callable[[], Any]] | None = None
) -> dict[str, list[Any]]:
    """Each runner's results over `repeats` rounds. Alternating lets drift fall on all alike.

    A round of `warm_ups` comes first: by default, the runners themselves. One that breaks is named and left out.
    """
    results: dict[str, list[Any]] = {name: [] for name in runners}
    for number, turns in enumerate([runners if warm_ups is None else warm_ups, *[runners] * repeats]):
        for name, run in turns.items():
            if name not in results:
                continue
            gc.collect()
            try:
                result = run()
            except Exception as error:
                traceback.print_exc()
                print(f"\n{FAILED} {name}: {error!r:.300}", flush=True)
                del results[name]
                continue
            print(f"  {f'round {number} of {repeats}' if number else 'warm-up'}: {name}: {result}", file=sys.stderr)
            if number:
                results[name].append(result)
    return results


def report(title: str, unit: str, results: dict[str, list[float]]) -> None:
    """Print a Markdown table, with the ratio of the first entry's median to each one's."""
    if not results:
        return

    def figure(value: float) -> str:
        return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"

    first, *_ = results
    print(f"\n| {title} | median {unit} | range | {first} / this |\n| --- | --- | --- | --- |")
    for name, values in results.items():
        median = statistics.median(values)
        ratio = statistics.median(results[first]) / median
        spread = f"{figure(min(values))} to {figure(max(values))}"
        print(f"| {name} | {figure(median)} | {spread} | {ratio:.2f} |", flush=True)


def describe(device: torch.device) -> str:
    """The hardware line."""
    chips = f"{torch.cuda.get_device_name(device)}, {cpu_name()}" if device.type == "cuda" else cpu_name()
    software = f"torch {torch.__version__}, transformers {version('transformers')}"
    return f"Hardware: {chips}, threads: {torch.get_num_threads()}; {software}"


def cpu_name() -> str:
    if sys.platform == "darwin":
        return output_of("sysctl", "-n", "machdep.cpu.brand_string").strip()
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    name = found[1] if found else platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
