"""Finds the bugs that give right numbers in Triton's interpreter, and wrong ones, or a crash, on a GPU.

findings.py     what is reported, and how a line says that it is meant
session.py      one call of an operation: its inputs, and the memory that it takes from `torch.empty`
builder.py      one launch: it sees every load, store and atomic before the interpreter carries it out
extents.py      which tensor does a pointer come from, and is the address one of that tensor's own?
races.py        could two accesses to one address happen in either order?
precision.py    TF32, and long sums in half precision
offsets.py      could an int32 offset overflow at real shapes? It runs nothing, and reads the graph from ttir.py
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from litmodel.workbench.sanitizer.findings import Finding
from litmodel.workbench.sanitizer.session import Sanitizer

__all__ = ["Finding", "Sanitizer", "watched_by"]


@contextmanager
def watched_by(sanitizer: Sanitizer) -> Iterator[None]:
    """Within this block, it sees every allocation and, if it is on, every launch."""
    with ExitStack() as patches:
        patches.enter_context(sanitizer.watching_allocations())
        if sanitizer.is_on:
            from litmodel.ops.interpreter import carried_out_by  # these need Triton, and the C's check does not
            from litmodel.workbench.sanitizer.builder import SanitizingBuilder

            patches.enter_context(carried_out_by(lambda: SanitizingBuilder(sanitizer)))
        yield
