"""The Python side of sampler.c."""

import torch
from torch import Tensor

from litmodel.kernels.build import FORMATS, call, fp32, int64
from litmodel.kernels.sampler import by_row, shrink
from litmodel.sampling import SamplingMetadata, choose


@choose.kernel("native", shrink=shrink)
def with_c(logits: Tensor, settings: SamplingMetadata, positions: Tensor) -> Tensor | None:
    temperature, top_k, top_p, min_p, seed, positions = by_row(settings, positions)
    columns = fp32(temperature), int64(top_k), fp32(top_p), fp32(min_p), int64(seed), int64(positions)
    if logits.dtype not in FORMATS or logits.ndim != 2 or any(x.shape != logits.shape[:1] for x in columns):
        return None
    logits = fp32(logits.detach())
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    call("sample", logits, logits.new_empty(logits.shape), *columns, tokens, *logits.shape)
    return tokens
