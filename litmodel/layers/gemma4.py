"""Gemma 4's block. It is the usual one, with norms before and after, and these additions:

- Layers with a window have narrower heads than those without, and the latter may use their keys as their values.
- The last layers make no keys or values. They read those of the last layer of their kind that did (shared KV).
- Experts work beside the MLP, not in its place.
- Every layer gets a small embedding of the token, all its own (per-layer inputs), and ends by scaling the stream.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel import model, spans
from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.layers.experts import MixtureOfExperts, run_experts
from litmodel.model import ACTIVATIONS, GPT, Batch, Embedding, KVCache, apply_rope


class Block(model.Block):
    layer_scalar: Tensor
    _parts_of_gpt: dict

    def __init__(self, gpt: GPT, layer: int) -> None:
        super().__init__(gpt, layer)
        config, self.layer = gpt.config, layer
        _check_settings(config, layer)
        self.register_buffer("layer_scalar", torch.ones(1))
        if config.has_experts(layer):
            self.moe = Experts(gpt)
            self.mlp_norm = gpt.make_norm(config.n_embd)
        if config.layer_input_size:
            self.input_gate = gpt.make_linear(config.n_embd, {"layer_input": config.layer_input_size}, False)
            self.input_proj = gpt.make_linear(config.layer_input_size, {"layer_input": config.n_embd}, False)
            self.input_norm = gpt.make_norm(config.n_embd)
        if config.layer_input_size and layer == 0:
            # The first block makes every layer's input. The weights for that are the whole model's, and not its own.
            gpt.layer_inputs = LayerInputs(gpt)
            self._parts_of_gpt = gpt._modules

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        config = self.config
        if config.layer_input_size and self.layer == 0:
            batch.extras.layer_inputs = self._parts_of_gpt["layer_inputs"](x, batch)
        x = super().forward(x, batch)
        if config.layer_input_size:
            gate = ACTIVATIONS[config.activation](self.input_gate(x, batch))
            own_input = batch.extras.layer_inputs[:, self.layer].to(x.device)
            x = x + self.input_norm(self.input_proj(gate * own_input, batch), batch)
        return x * self.layer_scalar.to(x.dtype)

    def feed_forward(self, normed: Tensor, x: Tensor, batch: Batch) -> Tensor:
        y = super().feed_forward(normed, x, batch)
        return self.mlp_norm(y, batch) + self.moe(x, batch) if self.config.has_experts(self.layer) else y


class Attention(model.Attention):
    def __init__(self, gpt: GPT, layer: int) -> None:
        super().__init__(gpt, layer)
        self.config = config = _layer_config(gpt.config, layer)
        self.scale = config.attention_scale or config.head_size**-0.5
        self.kind = "local_kv" if self.window else "global_kv"  # where in `batch.extras` the newest of its kind are
        q_size, kv_size = config.n_head * config.head_size, config.n_query_groups * config.head_size
        parts = {"query": q_size, "key": kv_size, "value": kv_size}
        self.q_norm, self.k_norm = gpt.make_norm(config.head_size), gpt.make_norm(config.head_size)
        if config.shares_kv(layer):
            del parts["key"], parts["value"], self.k_norm
        elif config.keys_as_values and not self.window:
            del parts["value"]
        self.qkv = gpt.make_linear(config.n_embd, parts, config.qkv_bias)
        self.proj = gpt.make_linear(q_size, {"projection": config.n_embd}, config.proj_bias)

    @staticmethod
    def extend_cache(cache: KVCache, config: Config, layer: int, like: Tensor, n_states: int) -> None:
        if config.shares_kv(layer):
            cache.k.append(like)
            cache.v.append(like)
        else:
            model.Attention.extend_cache(cache, _layer_config(config, layer), layer, like, n_states)

    def project(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        config = self.config
        heads = self.qkv(x, batch).view(x.size(0), -1, config.head_size)
        q = self.q_norm(heads[:, : config.n_head], batch)
        if config.shares_kv(self.layer):
            k, v, _ = getattr(batch.extras, self.kind)
            return q, k.to(x.device), v.to(x.device)
        k = heads[:, config.n_head : config.n_head + config.n_query_groups]
        v = heads[:, -config.n_query_groups :]  # with no value projection, these are the same heads as k
        return q, self.k_norm(k, batch), unweighted_norm(v, config)

    def rotate(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        if self.config.shares_kv(self.layer):  # k is rotated already, and in the cache
            rope = self.angles(batch)
            return q if rope is None else apply_rope(q, *rope, self.config.rope_interleaved).to(q.dtype), k, v
        q, k, v = super().rotate(q, k, v, batch)
        if self.config.n_kv_shared_layers:
            setattr(batch.extras, self.kind, (k, v, {"kv_cache": batch.kv_cache, "layer": batch.layer}))
        return q, k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        if self.config.shares_kv(self.layer):  # a cache's own `read` needs the layer that wrote these keys
            *_, owner = getattr(batch.extras, self.kind)
            batch = spans.alike(batch, **owner)
        return super().attend(q, k, v, batch)


class Experts(MixtureOfExperts):
    """The router and the experts each normalise the stream in their own way, and each expert has a learned scale."""

    def __init__(self, gpt: GPT) -> None:
        super().__init__(gpt)
        self.scale = nn.Parameter(torch.ones(self.config.n_embd))
        self.per_expert_scale = nn.Parameter(torch.ones(self.config.n_expert))
        self.norm, self.post_norm = gpt.make_norm(self.config.n_embd), gpt.make_norm(self.config.n_embd)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        for_router = unweighted_norm(x, self.config) * self.scale.to(x.dtype) * self.config.n_embd**-0.5
        weights, chosen = self.route(for_router, batch)
        y = run_experts(self.experts, self.norm(x, batch), weights * self.per_expert_scale[chosen], chosen, batch)
        return self.post_norm(y, batch)


class LayerInputs(nn.Module):
    """(N, n_layer, layer_input_size): a scaled sum of a second table of tokens and a projection of the embedding x."""

    def __init__(self, gpt: GPT) -> None:
        super().__init__()
        self.config = config = gpt.config
        width = config.n_layer * config.layer_input_size
        self.table = Embedding(config.layer_input_vocab_size or config.vocab_size, width)
        self.linear = gpt.make_linear(config.n_embd, {"layer_input": width}, False)
        self.norm = gpt.make_norm(config.layer_input_size)
        if len(self.table.weight) < config.vocab_size:
            sizes = f"{config.vocab_size} tokens, and its per-layer inputs have rows for {len(self.table.weight)}"
            raise LitModelError(f"The model would have {sizes}. Its vocabulary cannot grow.")

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.ids is None:
            raise LitModelError(
                "This model looks each token up again in every layer, so it needs idx, and nothing else."
            )
        config, by_layer = self.config, (self.config.n_layer, self.config.layer_input_size)
        looked_up = self.table(batch.ids, batch).to(x.dtype).unflatten(1, by_layer) * config.layer_input_size**0.5
        projected = self.linear(x, batch).unflatten(1, by_layer) * config.n_embd**-0.5
        return (self.norm(projected, batch) + looked_up) * 2**-0.5


def unweighted_norm(x: Tensor, config: Config) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=config.norm_eps).to(x.dtype)


def _check_settings(config: Config, layer: int) -> None:
    config.refuse("Gemma 4's block", "residual_scale", "parallel_residual", "shared_expert_size")
    config.refuse("Gemma 4's block", "query_growth", "attention_gate", "kv_latent_size", "recurrent")
    if config.qk_norm == "all":
        raise LitModelError("Gemma 4's block normalises each head alone, and does not support qk_norm='all'.")
    windows_of_makers = {config.window(each) for each in range(config.n_layer - config.n_kv_shared_layers)}
    if config.window(layer) not in windows_of_makers:
        raise LitModelError(f"n_kv_shared_layers leaves layer {layer} no earlier one of its kind to read keys from.")
    if config.window(layer) and config.rotates(layer) and config.local_rope_size != config.rope_size:
        if config.local_rope_size > config.rope_size:
            raise LitModelError(f"local_head_size cannot be above the {config.rope_size} channels that RoPE rotates.")
        if not config.rope_local_base:
            raise LitModelError("local_head_size needs rope_local_base, as narrower heads have their own angles.")


def _layer_config(config: Config, layer: int) -> Config:
    """The Config, with this layer's own sizes of head."""
    if not config.window(layer):
        return config
    head_size, n_groups = config.local_head_size or config.head_size, config.local_query_groups or config.n_query_groups
    return replace(config, head_size=head_size, n_query_groups=n_groups)
