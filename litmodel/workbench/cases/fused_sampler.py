"""The sampler with what comes before and after it: steering, the repetition penalty, and the tokens' logprobs."""

from typing import Any

import torch
from torch import Tensor

from litmodel.sampling import SamplingMetadata, SamplingParams, sample
from litmodel.workbench.case import Case, Cases, Draw, Problem, Work
from litmodel.workbench.cases._models import LLAMA_8B


def _sample(draw: Draw, vocab_size: int, rows: list[dict[str, Any]], penalise: bool, steer: bool = False) -> Problem:
    logits = draw.normal(len(rows), vocab_size).mul_(3)
    logits[:, 64:130] = -torch.inf
    params = [SamplingParams(seed=seed, repetition_penalty=1.7, **row) for seed, row in enumerate(rows)]
    settings, positions = SamplingMetadata.of(params, draw.device), draw.ints(range(len(rows)))
    seen = draw.normal(*logits.shape) > -1 if penalise else None
    steered = logits.float() + draw.normal(*logits.shape) if steer else None

    # The logprobs come first, so that they set the limit. One wrong token is far over it.
    def kernel(logits: Tensor) -> Any:
        results: Any = draw.kernels.fused_sampler(logits, settings, positions, seen, steered)
        return results[::-1]

    def reference(logits: Tensor) -> tuple[Tensor, ...]:
        return sample(logits, settings, positions, seen, steered=steered)[::-1]

    return Problem((logits,), kernel, reference, {"fwd": Work(bytes=logits.nbytes)}, {"eager": reference})


_ROWS: list[dict[str, Any]] = [{"temperature": 0}, {}, {"top_k": 50, "top_p": 0.9, "temperature": 0.8}]

CASES = Cases(
    edge=[
        Case("penalty", _sample, vocab_size=2100, rows=_ROWS, penalise=True, sliced=True),
        Case("steered", _sample, vocab_size=300, rows=_ROWS, penalise=False, steer=True),
    ],
    real=[Case("8B, k + p, penalty", _sample, vocab_size=LLAMA_8B.vocab_size, rows=_ROWS[2:], penalise=True)],
)
