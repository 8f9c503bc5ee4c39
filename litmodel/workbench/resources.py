"""What the compiler makes of a kernel at a real shape, for a GPU that need not be there."""

import re
import subprocess
import tempfile
from typing import TYPE_CHECKING

from litmodel.ops import Case
from litmodel.ops.backends import references_only
from litmodel.ops.dispatch import Kernel
from litmodel.workbench.suites import passes, step

if TYPE_CHECKING:
    from litmodel.workbench.compile_only import Launch

# Each matrix instruction as the assembly spells it, and its name in the table.
_MATRIX_INSTRUCTIONS = {
    "tcgen05.mma": "tcgen5",  # a B200 needs it for its full speed
    "wgmma.mma_async": "wgmma",  # and an H100 this one
    "mma.sync": "mma",  # every NVIDIA GPU from the A100 on has it
    "v_mfma": "mfma",  # AMD's data-centre cards
    "v_wmma": "wmma",  # AMD's consumer cards
}
# The bytes that an AMD load reads, by how its name ends: first on data-centre cards, and then on consumer ones.
_AMD_WIDTHS = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx4": 16}
_AMD_WIDTHS |= {"u8": 1, "i8": 1, "u16": 2, "d16": 2, "b32": 4, "b64": 8, "b128": 16}


def precision_of(target: str) -> str:
    """The half precision that litmodel runs in there. A T4 has no bf16."""
    return "fp16" if target == "sm_75" else "bf16"


def compile_case(kernel: Kernel, case: Case, target: str) -> "list[Launch]":
    """The case's distinct launches. Its tensors are on the meta device, so a host sync raises too."""
    from litmodel.ops.autotune import for_each_config  # these need Triton, and the CPU's workbench does not
    from litmodel.workbench.compile_only import compile_for

    def run_every_pass() -> None:
        for which in wanted:
            step(kernel.op, case, case.launcher or kernel.function, which)()

    with references_only():
        with compile_for(target):
            wanted = passes(kernel, case)
        with compile_for(target) as launches:
            for_each_config(run_every_pass)
    return list({launch.compiled.hash: launch for launch in launches}.values())


def tensor_cores(ptx: str) -> str | None:
    """The fastest matrix instruction in the assembly, if it has any."""
    return next((name for spelling, name in _MATRIX_INSTRUCTIONS.items() if spelling in ptx), None)


def load_widths(ptx: str) -> list[int]:
    """The sizes in bytes of a thread's loads from global memory, widest first. Only 16 reaches full bandwidth."""
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global\S*\s+\[[^]]*\],\s*\[[^]]*\],\s*(\w+)", ptx)
    widths = {int(count or 1) * int(bits) // 8 for count, bits in loads} | {int(size, 0) for size in copies}
    amd_loads = re.findall(r"\b(?:global|buffer)_load_(?:[us](?=byte|short))?([a-z0-9]+)", ptx)
    widths |= {_AMD_WIDTHS[kind] for kind in amd_loads if kind in _AMD_WIDTHS}
    return sorted(widths, reverse=True)


def loop_instructions(launch: "Launch") -> list[str]:
    """The machine instructions (SASS) in one turn of the kernel's longest loop, on an NVIDIA GPU."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(launch.compiled.asm["cubin"])
        cubin.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name], text=True)
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops: list[list[str]] = []
    for line in listing.splitlines():
        if label := re.fullmatch(r"(\S+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.search(r"/\*[0-9a-f]+\*/\s+(.+?) ?;", line):
            instructions.append(instruction[1])
            if (jump := re.search(r"BRA.*`\((.+)\)", line)) and jump[1] in labels:  # a jump backward ends a loop
                loops.append(instructions[labels[jump[1]] :])
    return max(loops, key=len, default=[])
