"""Rows that start alike compute their common start once: prefix caching, for training.

A group of rollouts shares its prompt, a pair of replies does, and many data sets repeat a system message. Tokens with
the same past have the same activations, so every layer runs on one copy of each. Only attention, which reads whole
rows, is given all the copies.

    rows       a b c d    a b e    a b c f
    unique     a b c d        e          f
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel.devices import upload
from litmodel.model import GPT, Batch, attention
from litmodel.ops import Shortcut
from litmodel.ops.backends import scope_with

# It is right only if nothing but attention moves information between tokens. So its cases have no recurrent layer.
SHARED_PREFIXES = Shortcut("shared prefixes", __name__, "Rows that start alike are each computed whole")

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
    return Sharing(upload(unique, device), upload(original, device))


def transform(model: GPT, ids: Tensor, batch: Batch) -> Tensor:
    """`model.transform(ids, batch)`, for a batch with no cache."""
    if (sharing := _sharing_for(model, ids, batch)) is None:
        return model.transform(ids, batch)
    unique, original = sharing

    def on_whole_rows(q: Tensor, k: Tensor, v: Tensor, _: Batch, *rule: Any) -> Tensor:
        q, k, v = (_take(x, original) for x in (q, k, v))
        with scope_with(overrides={}):
            return _take(attention(q, k, v, batch, *rule), unique)

    rope, local_rope = ((cos[unique], sin[unique]) for cos, sin in (batch.rope, batch.local_rope))
    of_unique = replace(batch, input_pos=batch.input_pos[unique], rope=rope, local_rope=local_rope)
    with scope_with(overrides={attention: on_whole_rows}):
        return _take(model.transform(ids[unique], of_unique), original)


def _sharing_for(model: GPT, ids: Tensor, batch: Batch) -> Sharing | None:
    if len(batch.input_pos_maxp1) == 1 or ids.is_meta:
        return None
    if model.config.rope_scaling == "longrope":  # a token's angles then depend on the length of its row
        return None
    if model.training and getattr(model.config, "lora_dropout", 0) > 0:  # each copy would drop other inputs
        return None
    sharing = find_sharing(np.split(ids.cpu().numpy(), batch.cu_seqlens[1:-1].tolist()), ids.device)
    return sharing if sharing and SHARED_PREFIXES.allows(model) else None


def _take(x: Tensor, tokens: Tensor) -> Tensor:
    """x[tokens]. The gradient of `embedding` adds up the copies in a fixed order, so a run repeats exactly."""
    return F.embedding(tokens, x.flatten(1)).unflatten(1, x.shape[1:])
