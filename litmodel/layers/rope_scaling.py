"""Stretch RoPE over a longer context than the model first had, by slowing the pairs of channels that turn slowly."""

import math

import torch
from torch import Tensor

from litmodel.config import Config
from litmodel.model import RoPE, Rope, scaled
from litmodel.spans import Layout


class ScaledRoPE(RoPE):
    def __init__(self, config: Config, base: float, size: int) -> None:
        super().__init__(config, base, size)
        short_and_long = scale_frequencies(config, self.inv_freq_bits.view(torch.float32))
        self.inv_freq_bits = torch.stack(short_and_long).view(torch.int32)

    def inv_freq(self, where: Layout, length: Tensor | None) -> Tensor:
        """LongRoPE gives each token the frequencies for the length of its sequence: (N, 1, pairs)."""
        short, long = super().inv_freq(where, length)
        if self.config.rope_scaling != "longrope":
            return short
        length = where.input_pos_maxp1 if length is None else length.expand_as(where.input_pos_maxp1)
        is_long = length[where.sequence_ids] > self.config.rope_original_block_size
        return torch.where(is_long[:, None, None], long, short)

    def table(self, angle: Tensor) -> Rope:
        cos, sin = super().table(angle)
        return scaled(cos, self.config.rope_magnitude), scaled(sin, self.config.rope_magnitude)


def scale_frequencies(config: Config, frequency: Tensor) -> tuple[Tensor, Tensor]:
    """The frequencies for a sequence within the original context, and for a longer one. Only LongRoPE's differ."""
    if config.rope_scaling == "longrope":  # a factor for each pair, found by search
        short, long = frequency / frequency.new_tensor([config.rope_short_factors, config.rope_long_factors])
        return short, long
    if config.rope_scaling == "proportional":  # the slow pairs do not turn at all
        n_turning = int(config.rope_turning_share * len(frequency))
        slowed = frequency / config.rope_factor * (torch.arange(len(frequency), device="cpu") < n_turning)
    else:
        slowed = torch.lerp(frequency, frequency / config.rope_factor, _slowing(config, frequency))
    return slowed, slowed


def _slowing(config: Config, frequency: Tensor) -> Tensor:
    """How far, from 0 to 1, each pair is slowed to stretch the context.

    "linear" slows them all. "llama3" and "yarn" spare the fast pairs, which tell neighbouring tokens apart.
    """
    slow, fast, context = config.rope_slow_turns, config.rope_fast_turns, config.rope_original_block_size
    if config.rope_scaling == "llama3":  # blends by how often the pair turns in the original context
        return ((fast - frequency * context / math.tau) / (fast - slow)).clamp(0, 1)
    if config.rope_scaling == "yarn":  # blends by index, from the pair that turns `fast` times to the `slow` one
        start, end = (len(frequency) * math.log(context / math.tau / n, config.rope_base) for n in (fast, slow))
        if config.rope_truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, config.rope_size - 1)
        return ((torch.arange(len(frequency), device="cpu") - start) / (end - start or 0.001)).clamp(0, 1)
    return torch.full_like(frequency, config.rope_scaling == "linear")
