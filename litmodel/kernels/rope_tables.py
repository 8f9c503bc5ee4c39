"""The cosine and sine of each token's angles, in one launch where PyTorch takes five.

angle[token, pair] = position[token] * frequency[pair]        in fp32, and rounded there as the source rounds it
"""

import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.launch import launch

_TILE = 512


@triton.jit(do_not_specialize=["input_pos", "n_tokens"])
def rope_tables_kernel(
    input_pos: tl.tensor,
    frequencies: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    n_tokens: tl.tensor,
    MAGNITUDE: tl.constexpr,
    PAIRS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    position = tl.load(input_pos + token, mask=token < n_tokens, other=0).to(tl.float32)
    angle = position * tl.load(frequencies + pair, mask=pair < PAIRS, other=0)
    mask = (token < n_tokens) & (pair < PAIRS)
    tl.store(cos + token * PAIRS + pair, tl.cos(angle) * MAGNITUDE, mask=mask)
    tl.store(sin + token * PAIRS + pair, tl.sin(angle) * MAGNITUDE, mask=mask)


def rope_table(like: Tensor, input_pos: Tensor, frequencies: Tensor, magnitude: float) -> tuple[Tensor, Tensor]:
    """cos and sin, each (N, 1, pairs) and of the dtype of `like`, from (N,) positions and (pairs,) frequencies."""
    n_tokens, pairs = len(input_pos), len(frequencies)
    cos, sin = like.new_empty(n_tokens, 1, pairs), like.new_empty(n_tokens, 1, pairs)
    if cos.numel():
        block = triton.next_power_of_2(pairs)
        tokens = max(1, _TILE // block)
        inputs, grid = (input_pos.contiguous(), frequencies.contiguous()), (triton.cdiv(n_tokens, tokens),)
        launch(rope_tables_kernel, grid, *inputs, cos, sin, n_tokens, magnitude, pairs, tokens, block)
    return cos, sin
