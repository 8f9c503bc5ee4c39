"""How a kernel comes to stand in for a function, and when it may not. Nothing here knows a model.

    dispatch.py       `@op`: for each call, a kernel if one may run, and otherwise the reference. Start here
    backends.py       which kinds of kernel are wanted, and which can run
    stock.py          has a module been hooked, or a method overridden?
    watcher.py        has a module changed since something was kept?
    fingerprints.py   have the reference's lines been edited since the kernel was checked?
    first_use.py      does the kernel agree with the reference, on this call's arguments?
    comparing.py      how far one result is from another, gradients included
    forward_only.py   a gradient for a kernel that has no backward pass
    arguments.py      find, describe and copy the tensors among a call's arguments
    observing.py      what became of each call, and why, for the profile
    shortcuts.py      the same rules, for what rests on a property of a whole model
    cases.py          what `@f.cases` is given, and what it yields
    replay.py         what a CUDA graph is to a GPU, for a CPU
    threads.py        how many threads the CPU kernels use

The rest start Triton kernels: launch.py on a GPU, and interpreter.py and autotune.py without one.
"""

from litmodel.ops.backends import checkpointed, kernels_of, use_kernels, with_own_kernels
from litmodel.ops.cases import Case, Draw, Tolerance, Trial, Work
from litmodel.ops.dispatch import Op, op
from litmodel.ops.shortcuts import Shortcut
from litmodel.ops.stock import is_stock

__all__ = [
    "Case",
    "Draw",
    "Op",
    "Shortcut",
    "Tolerance",
    "Trial",
    "Work",
    "checkpointed",
    "is_stock",
    "kernels_of",
    "op",
    "use_kernels",
    "with_own_kernels",
]
