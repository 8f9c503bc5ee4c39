"""Compile `score_mod` and `mask_mod` into the attention kernels.

    symbols.py      runs a mod on symbols, which record what it does
    functions.py    the functions of PyTorch's that it may use
    graph.py        adds the checks of its indices, and derives its gradients
    printing.py     writes it out as C or as Triton

A soft cap takes the same road, so the kernels themselves know of none.
"""

import traceback
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from litmodel import mods
from litmodel.kernels.attention.expressions import functions as functions
from litmodel.kernels.attention.expressions import symbols
from litmodel.kernels.attention.expressions.graph import Graph
from litmodel.kernels.attention.expressions.symbols import Untraceable
from litmodel.model import Batch, soft_cap
from litmodel.ops.backends import describe_error, note_once
from litmodel.ops.fingerprints import is_library


class Expression(NamedTuple):
    """What one call does to its scores, and the tensors that it reads."""

    graph: Graph
    tensors: tuple[Tensor, ...]


_graph_of = lru_cache(256)(Graph)


def trace(
    q: Tensor, batch: Batch | None, softcap: float | None, score_mod: mods.Mod | None, mask_mod: mods.Mod | None
) -> Expression | None:
    """None if there is nothing to trace. What the kernels cannot do raises `Untraceable`, after a note of its line."""
    if softcap is None and score_mod is None and mask_mod is None:
        return None
    given, *indices = symbols.inputs(q.size(1)).values()
    mod = mask = None
    try:
        with symbols.tracing(q.device) as tensors, mods.reading(batch):
            score: Any = soft_cap(given, softcap)
            if mod := score_mod:
                score = symbols.cast(score_mod(score, *indices), "float")
            if (mod := mask_mod) and (mask := symbols.symbol(mask_mod(*indices)).node).kind != "bool":
                raise Untraceable("it is not True or False")
    except Exception as error:  # if the mod is simply wrong, the reference will raise the error itself
        reason = str(error) if isinstance(error, Untraceable) else f"it raises {describe_error(error)}"
        note_once(
            f"The attention kernel falls back: {_line_of(error, mod)} cannot be compiled, as {reason}. "
            "PyTorch runs instead."
        )
        raise Untraceable from error
    return Expression(_graph_of(given.node, score.node, mask), tuple(x.contiguous() for x in tensors))


def of_soft_cap(q: Tensor, softcap: float | None) -> Expression | None:
    return trace(q, None, softcap, None, None)


def _line_of(error: Exception, mod: mods.Mod | None) -> str:
    """The last line that ran in the user's code, or else the mod's first."""
    ours = Path(mods.__file__).parent
    frames = [each for each in traceback.extract_tb(error.__traceback__) if ours not in Path(each.filename).parents]
    if frame := next(
        (each for each in reversed(frames) if not is_library(each.filename)), frames[0] if frames else None
    ):
        return f"{Path(frame.filename).name}:{frame.lineno} (`{frame.line}`)"
    code = getattr(mod, "__code__", None)
    return f"what {Path(code.co_filename).name}:{code.co_firstlineno} returns" if code else f"what {mod!r} returns"
