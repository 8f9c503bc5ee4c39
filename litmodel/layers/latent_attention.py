"""Multi-head latent attention (MLA; DeepSeek-V2): all heads' keys and values come from one small vector a token.

    latent, k_rope = down(x)                only these two are cached: 576 numbers a token, in place of 40,960
    k, v = up(latent)                       for each head. Every head's key also gets the same rotated k_rope

`up` is linear, so it can be moved to the other side of both products: q·(W c) = (Wᵀ q)·c. All heads then attend to the
latent itself, as in multi-query attention, and no past token's keys are ever made again. This is "absorption".
With a cache we attend in that way. With none, as in training, we make the keys and values, which is then cheaper.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel import mods
from litmodel.config import Config
from litmodel.model import GPT, Attention, Batch, KVCache, Linear, Norm, apply_rope, attention, rotate_and_cache
from litmodel.ops import op


class LatentAttention(nn.Module):
    score_mod: mods.Mod = Attention.score_mod  # a subclass overrides these, as it would the usual attention's
    mask_mod: mods.Mod = Attention.mask_mod

    def __init__(self, gpt: GPT, layer: int) -> None:
        super().__init__()
        self.config = config = gpt.config
        self.layer = layer
        config.refuse("Latent attention", "sliding_window", "rope_layers", "query_growth", "qk_norm")
        config.refuse("Latent attention", "attention_softcap", "attention_sinks", "attention_gate")
        key_size = config.latent_key_size + config.head_size
        self.scale = config.attention_scale or key_size**-0.5
        if config.q_latent_size:
            self.q_down = gpt.make_linear(config.n_embd, {"query": config.q_latent_size}, config.qkv_bias)
            self.q_norm = _latent_norm(gpt, config.q_latent_size)
            self.q_up = gpt.make_linear(config.q_latent_size, {"query": config.n_head * key_size}, False)
        else:
            self.query = gpt.make_linear(config.n_embd, {"query": config.n_head * key_size}, False)
        self.kv_down = gpt.make_linear(
            config.n_embd, {"key": config.kv_latent_size + config.head_size}, config.qkv_bias
        )
        self.kv_norm = _latent_norm(gpt, config.kv_latent_size)
        kv_size = config.n_head * (config.latent_key_size + config.latent_value_size)
        self.kv_up = gpt.make_linear(config.kv_latent_size, {"value": kv_size}, False)
        y_size = config.n_head * config.latent_value_size
        self.proj = gpt.make_linear(y_size, {"projection": config.n_embd}, config.proj_bias)

    @staticmethod
    def extend_cache(cache: KVCache, config: Config, layer: int, like: Tensor, n_states: int) -> None:
        """One head, whose keys are also its values."""
        latents = like.new_empty(like.size(0), 1, like.size(2), config.kv_latent_size + config.head_size)
        cache.k.append(latents)
        cache.v.append(latents)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        config = self.config
        if config.q_latent_size:
            q = self.q_up(self.q_norm(self.q_down(x, batch), batch), batch)
        else:
            q = self.query(x, batch)
        q, q_rope = q.unflatten(1, (config.n_head, -1)).split([config.latent_key_size, config.head_size], dim=-1)
        latent, k_rope = self.kv_down(x, batch)[:, None].split([config.kv_latent_size, config.head_size], dim=-1)
        q_rope = apply_rope(q_rope, *batch.rope, config.rope_interleaved).to(q.dtype)
        k_rope = apply_rope(k_rope, *batch.rope, config.rope_interleaved).to(q.dtype)
        latents = torch.cat([self.kv_norm(latent, batch), k_rope], dim=-1)  # (N, 1, kv_latent_size + head_size)

        if batch.kv_cache is None:
            y = self.attend_expanded(torch.cat([q, q_rope], dim=-1), latents, batch)
        else:
            y = self.attend_absorbed(q, q_rope, latents, batch)
        return self.proj(y.flatten(1), batch)

    def attend_expanded(self, q: Tensor, latents: Tensor, batch: Batch) -> Tensor:
        """Make every head's keys and values, and attend as usual. With no past tokens, this is the cheaper way."""
        config = self.config
        latent, k_rope = latents.split([config.kv_latent_size, config.head_size], dim=-1)
        kv = self.kv_up(latent[:, 0], batch).unflatten(1, (config.n_head, -1))
        k, v = kv.split([config.latent_key_size, config.latent_value_size], dim=-1)
        k = torch.cat([k, k_rope.expand(-1, config.n_head, -1)], dim=-1)
        width = max(k.size(2), v.size(2))  # the kernels take keys and values of one width, and zeros change nothing
        q, k, v = (F.pad(each, (0, width - each.size(2))) for each in (q, k, v))
        return self.attend(q, k, v, batch)[..., : config.latent_value_size]

    def attend_absorbed(self, q: Tensor, q_rope: Tensor, latents: Tensor, batch: Batch) -> Tensor:
        """Attend to the cached latents themselves. Only the result is turned into each head's values."""
        config = self.config
        matrices = self.up_matrices(latents, batch)
        key_rows, value_rows = slice(config.latent_key_size), slice(config.latent_key_size, None)
        q = _einsum_by_adapter("nhk,hkc->nhc", q, matrices, key_rows)  # Wᵀ q: the query, in the latent's space
        q = torch.cat([q, q_rope], dim=-1)
        with batch.in_layer(self.layer, window=None) as own:
            q, latents, _ = rotate_and_cache(q, latents, latents, None, False, self.layer + batch.moved_by, own)
            y = self.attend(q, latents, latents, own)[..., : config.kv_latent_size]
        return _einsum_by_adapter("nhc,hvc->nhv", y, matrices, value_rows)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """Both ways give the same scores, so a mod means the same in each."""
        return attention(q, k, v, batch, self.scale, None, None, None, *mods.unless_idle(self.score_mod, self.mask_mod))

    def up_matrices(self, like: Tensor, batch: Batch) -> list[tuple[Tensor | None, Tensor]]:
        """`kv_up` as (n_head, key + value size, kv_latent_size): one for all tokens, or one for each adapter's."""
        layer, by_head = self.kv_up, (self.config.n_head, -1)
        if batch.adapter_ids is None or not hasattr(layer, "loras"):
            return [(None, layer_matrix(layer, like, batch).unflatten(0, by_head))]
        found: list[tuple[Tensor | None, Tensor]] = []
        for adapter_id in [0, *getattr(layer.loras, "ranks", ())]:
            one_adapter = replace(batch, adapter_ids=batch.adapter_ids.new_full((layer.in_features,), adapter_id))
            found.append(
                (batch.adapter_ids == adapter_id, layer_matrix(layer, like, one_adapter).unflatten(0, by_head))
            )
        return found


@op
def layer_matrix(layer: Linear, like: Tensor, batch: Batch) -> Tensor:
    """W, with LoRA or any other change to the layer: it is what the layer makes of the identity."""
    return layer(torch.eye(layer.in_features, dtype=like.dtype, device=like.device), batch).T


def _einsum_by_adapter(equation: str, x: Tensor, matrices: list[tuple[Any, Tensor]], rows: slice) -> Tensor:
    """Usually one einsum. If a batch mixes adapters, each further matrix comes with a mask of the tokens it is for."""
    (_, first), *others = matrices
    y = torch.einsum(equation, x, first[:, rows])
    for mask, matrix in others:
        y = torch.where(mask[:, None, None], torch.einsum(equation, x, matrix[:, rows]), y)
    return y


def _latent_norm(gpt: GPT, size: int) -> Norm:
    norm = gpt.make_norm(size)
    norm.config = replace(gpt.config, norm_eps=1e-6)  # as in `transformers`, whatever the other norms have
    return norm
