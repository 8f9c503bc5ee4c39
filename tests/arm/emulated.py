"""The CPU kernels, built for Arm and run by qemu. Run as a script, it counts their instructions.

scripts/run python tests/arm/emulated.py
"""

import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from litmodel import kernels
from litmodel.kernels import build
from litmodel.kernels.matmul.native import multiply
from litmodel.kernels.models import random_weight
from litmodel.quantize import Layout

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
WITH_DOT_PRODUCTS, PLAIN = "armv8.6-a", "armv8-a"


def build_server(folder, processor):
    sources = [Path(__file__).with_name("server.c"), *sorted(build.SOURCES.rglob("*.c"))]
    flags = "-O3", "-ffp-contract=fast", f"-march={processor}", "-rdynamic", "-D_GNU_SOURCE"
    subprocess.run([COMPILER, *flags, *sources, "-o", folder / "server", "-lm"], check=True)
    return folder / "server"


@contextmanager
def kernels_on(server, *options):
    """Within this block, `build.call` goes to that program. The C for a model's own attention still runs here."""
    command = [EMULATOR, "-cpu", "max", "-L", "/usr/aarch64-linux-gnu", *options, server]
    here, names = build.call, []

    def call(name, *arguments, source=None):
        if source:
            return here(name, *arguments, source=source)
        names.append(name)
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in arguments if torch.is_tensor(x)}
        storages.pop(0, None)
        blocks = [torch.empty(0, dtype=torch.uint8).set_(each).numpy() for each in storages.values()]
        integers = [
            _integer(x, list(storages)) for x in (*arguments, torch.get_num_threads()) if not isinstance(x, float)
        ]
        reals = [x for x in arguments if isinstance(x, float)]
        parts = [struct.pack("64sq", name.encode(), len(blocks))]
        parts += [struct.pack("q", len(block)) + block.tobytes() for block in blocks]
        parts += [struct.pack("q", len(integers)), *integers, struct.pack(f"q{len(reals)}d", len(reals), *reals)]
        process.stdin.write(b"".join(parts))
        process.stdin.flush()
        for block in blocks:
            assert process.stdout.readinto(block) == len(block), f"{name} crashed"
        return None

    kernels.load("native", "cpu")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process, ExitStack() as patches:
        for module in list(sys.modules.values()):
            if getattr(module, "__name__", "").startswith("litmodel.") and vars(module).get("call") is here:
                patches.enter_context(patch.object(module, "call", call))
        yield names


def _integer(x, addresses):
    if torch.is_tensor(x) and (start := x.untyped_storage().data_ptr()):
        return struct.pack("qq", addresses.index(start), x.storage_offset() * x.element_size())
    return struct.pack("qq", -1, 0 if x is None or torch.is_tensor(x) else x)


def instructions_a_weight(server, format, n_rows):
    """For each row of x. It is the difference between two sizes of W, so whatever else the program does cancels."""
    counts, width = [], 1024
    for n_outputs in (192, 384):
        weight = random_weight(
            Layout.of("int8" if "16" in format else format, width, 64), n_outputs, torch.device("cpu")
        )
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(format)
        operands = (weight.dequantize(dtype), None, None) if dtype else weight.operands()
        log = server.with_name("log")
        with kernels_on(server, "-singlestep", "-d", "exec,nochain", "-D", log):  # it logs each instruction
            multiply(torch.randn(n_rows, width), *operands, None, True)
        with log.open("rb") as lines:
            counts.append(sum(1 for _ in lines))
    return (counts[1] - counts[0]) / (192 * width * n_rows)


def main():
    formats = "bf16", "fp16", "int8", "int4", "fp8", "mxfp4"
    print(f"| Instructions a weight | {' | '.join(formats)} |\n|{' --- |' * (len(formats) + 1)}")
    with TemporaryDirectory() as folder:
        server = build_server(Path(folder), WITH_DOT_PRODUCTS)
        for label, n_rows in (("Decode", 1), ("Prefill, for each of 12 tokens", 12)):
            counts = [f"{instructions_a_weight(server, format, n_rows):.2f}" for format in formats]
            print(f"| {label} | {' | '.join(counts)} |")


if __name__ == "__main__":
    main()
