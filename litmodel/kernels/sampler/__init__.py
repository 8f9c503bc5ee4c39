"""Sampling with no sort. The draw is a hash, so a kernel chooses the very token that the reference does."""

from dataclasses import replace

import torch
from torch import Tensor

from litmodel.ops.arguments import map_tensors
from litmodel.sampling import SamplingMetadata

_LIKELY = 32


def shrink(logits: Tensor, settings: SamplingMetadata, positions: Tensor, *others: Tensor | None) -> tuple:
    """The first row with its own settings, and again under each filter, as a later request may ask for any of them.

    Only its likeliest tokens are left, as among thousands, rounding alone could move a draw from one to the next.
    They are brought closer together, so that the filters matter even if the model is sure.
    """

    def likeliest(x: Tensor) -> Tensor:
        values, ids = x.topk(min(_LIKELY, x.size(1)))
        return torch.full_like(x, -torch.inf).scatter(1, ids, (values - values[:, :1]) / 8 + 1)

    def then(column: Tensor, *values: float) -> Tensor:
        return torch.cat([column[:1], column.new_tensor(values)])

    logits, settings, positions, others = map_tensors((logits, settings, positions, others), lambda x: x[[0] * 5])
    settings = replace(
        settings,
        temperature=then(settings.temperature, 0, 1, 4, 1),
        top_k=then(settings.top_k, 0, 0, 5, 0),
        top_p=then(settings.top_p, 1, 1, 1, 0.81),
        min_p=then(settings.min_p, 0, 0, 0, 0.01),
    )
    logits, others = map_tensors((logits, others), lambda x: likeliest(x) if x.is_floating_point() else x)
    return logits, settings, positions, *others


def by_row(settings: SamplingMetadata, positions: Tensor) -> tuple[Tensor, ...]:
    """In the order in which the kernels take them."""
    return settings.temperature, settings.top_k, settings.top_p, settings.min_p, settings.seed, positions
