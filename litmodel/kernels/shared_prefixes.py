"""Rows that start alike compute their common start once: prefix caching, for training.

A group of rollouts shares its prompt, a pair of replies does, and many data sets repeat a system message. Tokens with
the same past have the same activations, so every layer runs on one copy of each. Only attention, which reads whole
rows, is given all the copies.

    rows       a b c d    a b e    a b c f
    unique     a b c d        e          f
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.kernels import source
from litmodel.kernels.backends import SHORTCUTS
from litmodel.kernels.dispatch import Kernels, note_once

if TYPE_CHECKING:
    from litmodel.model import GPT, Batch

_WORTH_IT = 0.1  # the share of the tokens that must be copies


class Sharing(NamedTuple):
    unique: Tensor  # one copy of each token, as an index among all N
    original: Tensor  # (N,) each token's index among the unique ones


def find_sharing(rows: list[np.ndarray], device: torch.device | str) -> Sharing | None:
    """In sorted order, no earlier row shares a longer start with a row than the one just before it does."""
    starts = np.cumsum([0, *map(len, rows)])
    copy_of = np.arange(starts[-1])
    order = sorted(range(len(rows)), key=lambda row: rows[row].tolist())
    for before, row in zip(order, order[1:], strict=False):
        length = min(len(rows[before]), len(rows[row]))
        n_same = int(np.cumprod(rows[before][:length] == rows[row][:length]).sum())
        copy_of[starts[row] : starts[row] + n_same] = copy_of[starts[before] : starts[before] + n_same]
    unique, original = np.unique(copy_of, return_inverse=True)
    if len(unique) > (1 - _WORTH_IT) * len(copy_of):
        return None
    return Sharing(*(torch.from_numpy(array).to(device, non_blocking=True) for array in (unique, original)))


def may_share(model: "GPT") -> bool:
    """Only if we know that nothing but attention moves information between tokens, and that nothing is random."""
    if model.config.rope_scaling == "longrope":  # a token's angles then depend on the length of its row
        return False
    if model.training and getattr(model.config, "lora_dropout", 0) > 0:
        return False
    # A recurrent layer hands its state from each token to the next, so its file must never join the list.
    files = source.files_behind(model)
    if files is None or not files <= set(SHORTCUTS["shared prefixes"]):
        return False
    if edited := source.first_change("shared prefixes", sorted(files)):
        note_once(f"Rows that start alike are each computed whole: {source.describe_edit(edited)}.")
    return not edited


def transform(model: "GPT", ids: Tensor, batch: "Batch", sharing: Sharing, attention: Callable[..., Tensor]) -> Tensor:
    """`model.transform(ids, batch)`."""
    unique = sharing.unique
    rope, local_rope = ((cos[unique], sin[unique]) for cos, sin in (batch.rope, batch.local_rope))
    kernels = _WithAllCopies(batch, sharing, attention)
    of_unique = replace(batch, input_pos=batch.input_pos[unique], rope=rope, local_rope=local_rope, kernels=kernels)
    return _take(model.transform(ids[unique], of_unique), sharing.original)


class _WithAllCopies(Kernels):
    def __init__(self, whole: "Batch", sharing: Sharing, attention: Callable[..., Tensor]) -> None:
        vars(self).update(vars(whole.kernels))
        self._whole, self._sharing, self._attention = whole, sharing, attention

    def attention(self, q: Tensor, k: Tensor, v: Tensor, batch: "Batch", *rule: Any) -> Tensor:
        q, k, v = (_take(x, self._sharing.original) for x in (q, k, v))
        return _take(self._attention(q, k, v, self._whole, *rule), self._sharing.unique)


def _take(x: Tensor, tokens: Tensor) -> Tensor:
    """x[tokens]. The gradient of `embedding` adds up the copies in a fixed order, so a run repeats exactly."""
    return F.embedding(tokens, x.flatten(1)).unflatten(1, x.shape[1:])
