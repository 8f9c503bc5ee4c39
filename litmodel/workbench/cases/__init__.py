"""The cases of every kernel. `NAME.py` here sets `CASES` for the operation NAME, and is found by being here."""

from importlib import import_module
from pkgutil import iter_modules

from litmodel.errors import LitModelError
from litmodel.kernels.backends import OPERATIONS
from litmodel.workbench.case import Cases


def load(name: str | None = None) -> dict[str, Cases]:
    """One kernel's cases, or those of all, by name."""
    names = [module.name for module in iter_modules(__path__) if not module.name.startswith("_")]
    if name is not None and name not in names:
        raise LitModelError(f"{name!r} is not a kernel. The kernels are: {', '.join(names)}.")
    return {each: import_module(f"{__name__}.{each}").CASES for each in names if name in (None, each)}


def on_backend(kernels: dict[str, Cases], backend: str) -> dict[str, Cases]:
    """Those that this back end has. A kernel that is not yet in the table of operations is taken to be Triton's."""

    def has(name: str) -> bool:
        return backend in OPERATIONS[name].functions if name in OPERATIONS else backend == "triton"

    return {name: cases for name, cases in kernels.items() if has(name)}
