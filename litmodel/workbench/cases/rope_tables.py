"""The cosines and sines that RoPE rotates by."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from litmodel.config import Config
from litmodel.kernels.dispatch import Kernels
from litmodel.model import rope_frequencies, rope_tables
from litmodel.workbench.case import Case, Cases, Draw, Problem, Work
from litmodel.workbench.cases._models import LLAMA_8B


def _tables(draw: Draw, config: Config, n: int) -> Problem:
    rope_bits = rope_frequencies(config).view(torch.int32).to(draw.device)
    input_pos = draw.ints([token**4 for token in range(n)])  # large angles are the hard ones

    def run(kernels: Kernels, activation: Tensor) -> tuple[Tensor, ...]:
        gpt: Any = SimpleNamespace(config=config, rope_bits=rope_bits, activation=activation, dtype=activation.dtype)
        rope, local_rope = rope_tables(gpt, input_pos, input_pos, kernels)
        return *rope, *local_rope

    activation, reference = draw.normal(1), partial(run, Kernels())  # the only input is there to give the dtype
    work = Work(bytes=n * config.rope_size * activation.element_size())
    return Problem((activation,), partial(run, draw.kernels), reference, {"fwd": work}, {"eager": reference})


_SMALL = Config(n_head=1, n_embd=24)

CASES = Cases(
    edge=[
        Case("37 tokens, 12 pairs", _tables, config=_SMALL, n=37),
        Case("magnitude, local base", _tables, config=replace(_SMALL, rope_magnitude=1.3, rope_local_base=50.0), n=3),
    ],
    real=[Case("8B, 1 token", _tables, config=LLAMA_8B, n=1)],
)
