"""Where a wrong result is wrong. The pattern often names the bug: a last row is a grid one program short."""

import math

import torch
from torch import Tensor

from litmodel.ops import Tolerance
from litmodel.ops.comparing import ordinary


def describe_mismatch(name: str, ours: Tensor | None, exact: Tensor, tolerance: Tolerance, limit: float) -> str:
    """Its worst element, and the pattern of all that are over the limit."""
    if ours is None or ours.shape != exact.shape:
        return f"In {name}, there is {'nothing' if ours is None else f'the shape {tuple(ours.shape)}'}"
    errors = (ours != exact).double()
    if exact.is_floating_point():
        scale = exact.abs() + tolerance.scale(ordinary(exact))
        errors = ((ours - exact).abs() / scale).nan_to_num(math.inf, math.inf)
        errors = errors.masked_fill((ours == exact) | (ours.isnan() & exact.isnan()), 0)
    index = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
    worst = f"{list(index)} is {ours[index].item():.6g} and should be {exact[index].item():.6g}"
    return f"In {name}, {worst}. Wrong: {pattern_of(errors > limit)}"


def pattern_of(marked: Tensor) -> str:
    """In words, such as "the last row (40 of 19 x 40)"."""
    count, shape = int(marked.sum()), " x ".join(map(str, marked.shape)) or "1"
    if count == 1:
        return f"one element of {shape}"
    if count >= 0.9 * marked.numel() and all(len(used) == size for used, size in _by_axis(marked)):
        return f"everywhere ({count} of {shape})"
    nouns = {1: ["element"], 2: ["row", "column"]}.get(marked.ndim)
    nouns = nouns or ["row", *(f"axis-{axis} slice" for axis in range(1, marked.ndim - 1)), "column"]
    parts = [_part(used, size, noun) for (used, size), noun in zip(_by_axis(marked), nouns, strict=True)]
    return f"{', in '.join(filter(None, parts)) or 'scattered'} ({count} of {shape})"


def _by_axis(marked: Tensor) -> list[tuple[list[int], int]]:
    """For each axis, the indices at which anything is marked, and its size."""
    return [(each.unique().tolist(), size) for each, size in zip(marked.nonzero().T, marked.shape, strict=True)]


def _part(used: list[int], size: int, noun: str) -> str | None:
    """Which of an axis these are, unless they are all of it, or have no order."""
    if len(used) in (0, size):
        return None
    first, last = used[0], used[-1]
    if len(used) == 1:
        return f"the last {noun}" if last == size - 1 else f"{noun} {first}"
    if len(used) == last - first + 1:
        return f"the last {len(used)} {noun}s" if last == size - 1 else f"{noun}s {first} to {last}"
    if used == list(range(first, size, step := used[1] - first)):
        return f"one {noun} in every {step}, from {first} on"
    return None
