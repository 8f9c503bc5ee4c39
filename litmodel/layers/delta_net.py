"""Gated DeltaNet (Yang et al., 2024): linear attention, whose memory is one matrix S a head, however long the text.

For each token, S fades a little, is corrected so that it maps the token's key to its value, and answers the query:

    S = exp(decay) * S
    S = S + beta * k (v - Sᵀ k)ᵀ        the delta rule
    y = Sᵀ q

tutorials/delta-net.md goes from these lines to the kernels.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.layers.elementwise import elementwise
from litmodel.layers.short_conv import CausalConv, add_states, read_state, states_of, write_state
from litmodel.model import ACTIVATIONS, GPT, Batch, KVCache
from litmodel.ops import op


class GatedDeltaNet(nn.Module):
    def __init__(self, gpt: GPT, layer: int) -> None:
        super().__init__()
        self.config = config = gpt.config
        self.layer = layer
        key_heads, heads = _heads(config)
        self.k_size, self.v_size = key_heads * config.delta_key_size, heads * config.delta_value_size
        parts = {"query": self.k_size, "key": self.k_size, "value": self.v_size, "output_gate": self.v_size}
        self.qkvz = gpt.make_linear(config.n_embd, parts, False)
        self.rates = gpt.make_linear(config.n_embd, {"beta": heads, "decay": heads}, False)
        self.conv = CausalConv(2 * self.k_size + self.v_size, config.conv_size, False)
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(0.01, 16).log())  # how fast each head forgets
        self.dt_bias = nn.Parameter(torch.ones(heads))
        self.norm = gpt.make_norm(config.delta_value_size)
        if config.norm_plus_one:  # this norm multiplies by its weight as it is, even where the others add one
            self.norm.config = replace(config, norm_plus_one=False)
            nn.init.ones_(self.norm.weight)
        self.proj = gpt.make_linear(self.v_size, {"projection": config.n_embd}, False)

    @staticmethod
    def extend_cache(cache: KVCache, config: Config, layer: int, like: Tensor, n_states: int) -> None:
        (key_heads, heads), key_size, value_size = _heads(config), config.delta_key_size, config.delta_value_size
        past = like.new_empty(n_states, config.conv_size - 1, 2 * key_heads * key_size + heads * value_size)
        dtype = torch.promote_types(like.dtype, torch.float32)  # S is a sum over every token so far
        add_states(cache, like, past, like.new_empty(n_states, heads, key_size, value_size, dtype=dtype))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        config = self.config
        past, memory = states_of(self.layer, batch) or (None, None)
        qkv, gate = self.qkvz(x, batch).split([2 * self.k_size + self.v_size, self.v_size], dim=-1)
        qkv = ACTIVATIONS[config.activation](self.conv(qkv, past, batch))
        q, k, v = qkv.split([self.k_size, self.k_size, self.v_size], dim=-1)
        q, k = q.unflatten(1, (-1, config.delta_key_size)), k.unflatten(1, (-1, config.delta_key_size))
        v = v.unflatten(1, (-1, config.delta_value_size))

        beta, dt = self.rates(x, batch).float().chunk(2, dim=-1)  # as in Mamba, dt is the time that a token takes
        decay = -self.A_log.float().exp() * elementwise(F.softplus, dt + self.dt_bias)  # a log, so 0 or less
        y = delta_rule(q, k, v, decay, elementwise(torch.sigmoid, beta), memory, batch)
        return self.proj(self.norm(y, batch).flatten(1) * elementwise(F.silu, gate), batch)


@op
def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, memory: Tensor | None, batch: Batch
) -> Tensor:
    """q and k are (N, key heads, key size), v is (N, heads, value size), and decay and beta are (N, heads).

    `memory`, if there is a cache, is (rows, heads, key size, value size), and is brought up to date.
    """
    (_, heads, value_size), key_size = v.shape, k.size(2)
    dtype = torch.promote_types(v.dtype, torch.float32)
    # Keys have length one, so that a write with beta = 1 replaces exactly what the key held.
    q, k = (unit_length(x.to(dtype)).repeat_interleave(heads // x.size(1), dim=1) for x in (q, k))
    q = q * key_size**-0.5
    outputs = []
    for sequence in batch.spans:
        S = read_state(memory, sequence, batch, empty=q.new_zeros(heads, key_size, value_size))
        for t in range(sequence.tokens.start, sequence.tokens.stop):
            S = S * decay[t, :, None, None].exp()
            recalled = (S * k[t, :, :, None]).sum(dim=1)  # Sᵀ k: what the memory has for this key
            correction = beta[t, :, None] * (v[t] - recalled)
            S = S + k[t, :, :, None] * correction[:, None, :]
            outputs.append((S * q[t, :, :, None]).sum(dim=1))
        write_state(memory, sequence, batch, S)
    return torch.stack(outputs).to(v.dtype)


def unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + 1e-6)


def _heads(config: Config) -> tuple[int, int]:
    """How many heads the keys have, and how many the values."""
    key_heads = config.delta_key_heads or config.n_head
    heads = config.delta_value_heads or key_heads
    if heads % key_heads:
        raise LitModelError(f"delta_value_heads ({heads}) must be a multiple of delta_key_heads ({key_heads}).")
    return key_heads, heads
