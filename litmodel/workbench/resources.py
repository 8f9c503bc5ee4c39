"""What the compiler makes of a kernel at a real shape, for a GPU that need not be there."""

import re

from litmodel.kernels.compile_only import Launch, compile_for
from litmodel.workbench.case import Case


def compile_case(case: Case, target: str) -> list[Launch]:
    """The case's distinct launches, in bf16. Its tensors are on the meta device, so a host sync raises too."""
    problem = case.build("meta")
    with compile_for(target) as launches:
        for which in problem.work:
            problem.step(problem.triton, which)()
    return list({launch.compiled.hash: launch for launch in launches}.values())


def tensor_cores(ptx: str) -> str | None:
    """The matrix instruction: wgmma, which an H100 needs for its full speed, the older mma, or none."""
    return "wgmma" if "wgmma.mma_async" in ptx else "mma" if "mma.sync" in ptx else None


def load_widths(ptx: str) -> list[int]:
    """The sizes in bytes of a thread's loads from global memory, widest first. Only 16 reaches full bandwidth."""
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global\S*\s+\[[^]]*\],\s*\[[^]]*\],\s*(\w+)", ptx)
    widths = {int(count or 1) * int(bits) // 8 for count, bits in loads} | {int(size, 0) for size in copies}
    return sorted(widths, reverse=True)
