"""The cosine and sine of each token's angles, in one launch where PyTorch takes five.

angle[token, pair] = position[token] * frequency[pair]        in fp32, and rounded there as the source rounds it
"""

import triton
import triton.language as tl
from torch import Tensor

from litmodel.kernels.launch import launch

_TILE = 512


@triton.jit
def _cos_and_sin(angle: tl.tensor) -> tuple:
    """Drop the half turns, and sum Taylor's series. `tl.cos` would keep a table on the stack, for large angles."""
    in_half_turns = angle.to(tl.float64) * 0.3183098861837907  # 1 / π. Only this step needs more than fp32
    whole = tl.floor(in_half_turns + 0.5)
    x = ((in_half_turns - whole) * 3.141592653589793).to(tl.float32)  # from -π / 2 to π / 2
    sign = tl.where(whole.to(tl.int32) % 2 == 0, 1.0, -1.0)
    cos = tl.zeros_like(x)
    sin_over_x = tl.zeros_like(x)
    for n in tl.static_range(14, 0, -2):
        cos = 1 - cos * (x * x) * (1 / (n * (n - 1)))
        sin_over_x = 1 - sin_over_x * (x * x) * (1 / (n * (n + 1)))
    return sign * cos, sign * sin_over_x * x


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
    cosines, sines = _cos_and_sin(angle)
    mask = (token < n_tokens) & (pair < PAIRS)
    tl.store(cos + token * PAIRS + pair, cosines * MAGNITUDE, mask=mask)
    tl.store(sin + token * PAIRS + pair, sines * MAGNITUDE, mask=mask)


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
