"""A decoder-only transformer: the whole forward pass, in reading order.

    ids -> embedding -> [ norm -> attention -> add;  norm -> MLP -> add ] x n_layer -> norm -> head -> logits

The maths is here in plain PyTorch. A branch on `batch.kernels` lets a fast operation stand in for the lines under
it, and you can skip those branches. Edit the lines, hook a module or subclass one, and that operation steps aside.

Shapes: B rows of T tokens come in. Inside, they are one flat list of N = B * T tokens that belong to S sequences,
so a rectangular batch and a ragged one run the same code.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel import layers
from litmodel.config import Config, LitModelError
from litmodel.kernels import spans
from litmodel.kernels.dispatch import Kernels
from litmodel.rope_scaling import scale_frequencies

Rope = tuple[Tensor, Tensor]  # cos and sin of each token's angles, (N, 1, pairs) each
Layer = Callable[[Tensor, "Batch"], Tensor]


class GPT(nn.Module):
    """Token ids in, next-token logits out. It keeps nothing between calls: the caller owns the KV cache."""

    rope_bits: Tensor
    activation: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.kernels = "auto"  # the fast operations that suit the device. With "torch", only this file's lines run
        self.wte = self.make_embedding()
        self.wpe = Embedding(config.block_size, config.n_embd) if config.positions == "learned" else None
        self.layer_inputs = layers.make_layer_inputs(self)  # None, in nearly every model
        block_class = layers.block_class(config) or Block
        self.blocks = nn.ModuleList(block_class(self, layer) for layer in range(config.n_layer))
        self.ln_f = self.make_norm(config.n_embd)
        self.lm_head = self.make_linear(config.n_embd, {"head": config.vocab_size}, config.lm_head_bias)
        if config.tie_embeddings:
            self.lm_head.weight = self.wte.weight
        # RoPE's frequencies (`inv_freq`): fp32 viewed as int32, so that `model.half()` cannot round them.
        self.register_buffer("rope_bits", rope_frequencies(config).view(torch.int32), persistent=False)
        # An empty tensor, there only to remember the dtype that `model.to(dtype)` sets for the activations.
        self.register_buffer("activation", torch.empty(0, device="cpu"), persistent=False)
        if not self.wte.weight.is_meta:  # a checkpoint is loaded into a model on the meta device, which has no values
            self.init_weights()
            self.to(self.device)  # the two buffers join the weights

    def make_linear(self, in_features: int, parts: dict[str, int], bias: bool) -> Linear:
        """Every linear layer is built here, so a subclass can put its own in their place."""
        return Linear(in_features, parts, bias)

    def make_embedding(self) -> Embedding:
        """Likewise for the tokens' embedding."""
        return Embedding(self.config.vocab_size, self.config.n_embd)

    def make_attention(self, layer: int) -> Attention:
        """Likewise for attention. A few models have some other kind of layer in its place: see layers/."""
        return (layers.attention_class(self.config, layer) or Attention)(self, layer)

    def make_mlp(self, layer: int) -> nn.Module:
        """Likewise for a block's MLP."""
        return layers.make_mlp(self, layer) or MLP(self, self.config.intermediate_size)

    def make_norm(self, size: int) -> Norm:
        """Likewise for every norm."""
        return Norm(self.config, size)

    def is_trainable(self, name: str) -> bool:
        """Whether finetuning changes the parameter of this name. A subclass narrows it to what it added."""
        return True

    def init_weights(self) -> None:
        """Small random weights; smaller for the layers that write to the residual stream, as it sums 2 * n_layer."""
        for name, module in self.named_modules():
            if isinstance(module, Linear | Embedding):
                writes_to_stream = name.endswith((".proj", ".down"))
                depth = 2 * self.config.n_layer if writes_to_stream else 1
                nn.init.normal_(module.weight, std=0.02 / math.sqrt(depth))

    @property
    def device(self) -> torch.device:
        """Where the inputs go."""
        return self.wte.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """That of the activations, as `model.to(dtype)` sets it. A weight of another dtype is cast on use."""
        return self.activation.dtype

    def make_kv_cache(self, batch_size: int, max_seq_length: int, n_states: int | None = None) -> KVCache:
        """An empty cache for `batch_size` sequences; or for that many pages, which `n_states` sequences will share."""
        cache = KVCache([], [])
        for layer, block in enumerate(self.blocks):
            device = next(block.parameters()).device
            blank = torch.empty(batch_size, 0, max_seq_length, 0, dtype=self.dtype, device=device)
            kind = layers.attention_class(self.config, layer) or Attention
            kind.extend_cache(cache, self.config, layer, blank, n_states or batch_size)
        return cache

    def forward(
        self,
        idx: Tensor | None = None,
        input_pos: Tensor | None = None,
        input_pos_maxp1: Tensor | None = None,
        *,
        kv_cache: KVCache | None = None,
        cu_seqlens: Tensor | None = None,
        page_table: Tensor | None = None,
        adapter_ids: Tensor | None = None,
        logits_at: Tensor | slice | None = None,
        rope_length: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        state_rows: Tensor | None = None,
    ) -> Tensor:
        """Return logits of shape (B, T, vocab_size). `idx` is enough; the rest are for caches and ragged batches.

        Args:
            idx: (B, T) token ids.
            input_pos: (T,) or (B, T), each token's position in its sequence. Default: 0, 1, 2, ...
            input_pos_maxp1: `max(input_pos) + 1`, a scalar or (S,). No cache slot from there on is read.
            kv_cache: The keys and values of earlier tokens. Those of `idx` are written to it, at `input_pos`.
            cu_seqlens: (S + 1,) for a ragged batch: sequence s is the tokens cu_seqlens[s]:cu_seqlens[s + 1].
            page_table: (S, pages), the cache rows that make up each sequence. Default: sequence s is row s.
            adapter_ids: (T,) or (B, T), each token's adapter, if there are many (engine/lora_manager.py). 0 is none.
            logits_at: Which of the T columns need logits. Prefill needs only the last, and the head is costly.
            rope_length: The length by which LongRoPE picks its angles, as a chunk of a prompt needs the whole
                prompt's. A scalar or (S,). Default: `input_pos_maxp1`.
            inputs_embeds: (B, T, n_embd), in place of `idx`: vectors to use where `self.wte(idx)` would be.
            state_rows: (S,), each sequence's row of `kv_cache.states`, for recurrent layers. Default: s has row s.
        """
        if idx is None or inputs_embeds is not None:
            idx = _stand_in_ids(idx, inputs_embeds, self.config)
        batch = Batch.gather(
            self, idx, input_pos, input_pos_maxp1, kv_cache, cu_seqlens, page_table, adapter_ids, rope_length
        )
        if inputs_embeds is not None:
            batch = replace(batch, inputs_embeds=inputs_embeds.flatten(0, 1))
        if state_rows is not None:
            batch = replace(batch, state_rows=state_rows)
        x = self.transform(idx.flatten(), batch)
        if logits_at is None:
            return self.predict(x, batch).unflatten(0, idx.shape)
        token_numbers = torch.arange(len(x), device=x.device).view(idx.shape)
        wanted = token_numbers[:, logits_at]
        rows = wanted.flatten()
        logits = self.predict(x[rows], batch.select(rows))
        return logits.unflatten(0, wanted.shape)

    def transform(self, ids: Tensor, batch: Batch) -> Tensor:
        """(N,) token ids -> (N, n_embd), the residual stream after the last block."""
        x = self.wte(ids, batch) if batch.inputs_embeds is None else batch.inputs_embeds
        x = scaled(x.to(self.dtype), self.config.embedding_scale)
        if self.wpe is not None:
            x = x + self.wpe(batch.input_pos, batch).to(self.dtype)
        if self.layer_inputs is not None:
            batch.carried.layer_inputs = self.layer_inputs(ids, x, batch)
        for block in self.blocks:
            x = block(x, batch)
        return x

    def predict(self, x: Tensor, batch: Batch) -> Tensor:
        """(N, n_embd) -> (N, vocab_size) logits."""
        logits = self.lm_head(self.ln_f(x, batch), batch)
        return soft_cap(scaled(logits, self.config.logit_scale), self.config.logit_softcap)


class Block(nn.Module):
    """Attention moves information between tokens; the MLP works on each token alone. Both add to the stream x."""

    def __init__(self, gpt: GPT, layer: int) -> None:
        super().__init__()
        self.config = config = gpt.config

        def norm_if(wanted: bool) -> Layer:
            return gpt.make_norm(config.n_embd) if wanted else unchanged

        self.norm_1 = norm_if(config.pre_norms)
        self.attn = gpt.make_attention(layer)
        self.post_norm_1 = norm_if(config.post_norms)
        self.norm_2 = norm_if(config.pre_norms and not config.shared_norm)
        self.mlp = gpt.make_mlp(layer)
        self.post_norm_2 = norm_if(config.post_norms)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if (fast := batch.kernels.block(self, x, batch)) is not None:
            return fast
        normed = self.norm_1(x, batch)
        attended = scaled(self.post_norm_1(self.attn(normed, batch), batch), self.config.residual_scale)
        if self.config.shared_norm:  # the MLP reads what attention read
            x = x + attended
        elif self.config.parallel_residual:  # it reads the stream as it was before attention
            x, normed = x + attended, self.norm_2(x, batch)
        else:
            x, normed = add_and_norm(x, attended, self.norm_2, batch)
        return x + scaled(self.post_norm_2(self.mlp(normed, batch), batch), self.config.residual_scale)


def add_and_norm(x: Tensor, delta: Tensor, norm: Layer, batch: Batch) -> tuple[Tensor, Tensor]:
    """Add to the stream. Return it, and the normalised copy that the next layer reads."""
    if (fast := batch.kernels.add_norm(x, delta, norm)) is not None:
        return fast
    x = x + delta
    return x, norm(x, batch)


def unchanged(x: Tensor, batch: Batch) -> Tensor:
    """Stands in for a norm that a model lacks."""
    return x


def scaled(x: Tensor, factor: float) -> Tensor:
    """x * factor, at no cost in the many models whose factor is 1."""
    return x if factor == 1 else x * factor


class Attention(nn.Module):
    """Causal self-attention, in which each group of query heads shares one key/value head.

    ```
                 MHA           GQA           MQA
    queries    q q q q       q q q q       q q q q
               │ │ │ │       └┬┘ └┬┘       └─┴┬┴─┘
    k and v    ■ ■ ■ ■        ■   ■           ■        n_query_groups = 4, 2, 1
    ```
    """

    def __init__(self, gpt: GPT, layer: int) -> None:
        super().__init__()
        self.config = config = gpt.config
        self.layer = layer
        self.scale = config.attention_scale or config.head_size**-0.5
        self.window = config.window(layer)
        q_size, kv_size = config.n_head * config.head_size, config.n_query_groups * config.head_size
        self.qkv = gpt.make_linear(config.n_embd, {"query": q_size, "key": kv_size, "value": kv_size}, config.qkv_bias)
        self.proj = gpt.make_linear(q_size, {"projection": config.n_embd}, config.proj_bias)
        if config.qk_norm:
            self.q_norm = gpt.make_norm(config.head_size if config.qk_norm == "head" else q_size)
            self.k_norm = gpt.make_norm(config.head_size if config.qk_norm == "head" else kv_size)
        self.sinks = nn.Parameter(torch.zeros(config.n_head)) if config.attention_sinks else None

    @staticmethod
    def extend_cache(cache: KVCache, config: Config, layer: int, blank: Tensor, n_states: int) -> None:
        """Add this layer's buffers to a cache. `blank` is such a buffer with no heads: (rows, 0, row_length, 0)."""
        shape = blank.size(0), config.n_query_groups, blank.size(2), config.head_size
        cache.k.append(blank.new_empty(shape))
        cache.v.append(blank.new_empty(shape))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.project(x, batch)
        q, k, v = rotate_and_cache(q, k, v, self._angles(batch), self.config.rope_interleaved, self.layer, batch)
        if growth := self.config.query_growth:  # it keeps attention sharp among very many keys
            times_past = batch.input_pos[:, None, None] // self.config.rope_original_block_size
            q = q * (1 + growth * times_past.log1p()).to(q.dtype)
        y = self.attend(q, k, v, batch)  # (N, n_head, head_size)
        return self.proj(y.flatten(1), batch)

    def project(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """(N, n_embd) -> q of (N, n_head, head_size), and k and v of (N, n_query_groups, head_size)."""
        config = self.config
        heads = self.qkv(x, batch).view(x.size(0), -1, config.head_size)
        q, k, v = heads.split_with_sizes([config.n_head, config.n_query_groups, config.n_query_groups], dim=1)
        q, k = self._qk_norm(q, k, batch)
        return q, k, v

    def _qk_norm(self, q: Tensor, k: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Some models normalise q and k, which keeps the scores from growing without bound."""
        if self.config.qk_norm == "head":
            q, k = self.q_norm(q, batch), self.k_norm(k, batch)
        elif self.config.qk_norm == "all":
            q = self.q_norm(q.flatten(1), batch).view_as(q)
            k = self.k_norm(k.flatten(1), batch).view_as(k)
        return q, k

    def _angles(self, batch: Batch) -> Rope | None:
        """The angles by which this layer rotates q and k, if it does."""
        if not self.config.rotates(self.layer):
            return None
        return batch.local_rope if self.window else batch.rope

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """The seam between "project and rotate" and "project out": override it to change what tokens see.

        If the batch has a cache, k and v are this layer's whole buffers, and the new tokens are already in them.
        """
        return attention(q, k, v, batch, self.scale, self.window, self.config.attention_softcap, self.sinks)

    def extra_repr(self) -> str:
        names = "n_head", "n_query_groups", "head_size"
        return ", ".join(f"{name}={getattr(self.config, name)}" for name in names) + f", window={self.window}"


def rotate_and_cache(
    q: Tensor, k: Tensor, v: Tensor, rope: Rope | None, interleaved: bool, layer: int, batch: Batch
) -> tuple[Tensor, Tensor, Tensor]:
    """Mark q and k with their positions. If there is a cache, add k and v to it, and return it in their place."""
    if (fast := batch.kernels.rope(q, k, v, rope, interleaved, layer, batch)) is not None:
        return fast
    if rope is not None:
        q = apply_rope(q, *rope, interleaved).to(v.dtype)
        k = apply_rope(k, *rope, interleaved).to(v.dtype)
    if batch.kv_cache is not None:
        k, v = batch.kv_cache.write(layer, batch.cache_slots, k, v)
    return q, k, v


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate pairs of channels by their position's angle, so that q·k depends only on distance."""
    pairs = cos.size(-1)  # cos and sin are (N, 1, pairs); channels past 2 * pairs are not rotated
    if interleaved:
        x1, x2, rest = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2], x[..., 2 * pairs :]
    else:
        x1, x2, rest = x.tensor_split((pairs, 2 * pairs), dim=-1)
    # Interleaved pairs come out as two halves. q and k are reordered alike, which leaves q·k as it was.
    return torch.cat((x1 * cos - x2 * sin, x2 * cos + x1 * sin, rest), dim=-1)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """softmax(q kᵀ * scale) v. Each query reads the keys and values of its own sequence, up to its own position.

    k and v are a layer's whole cache if the batch has one, and otherwise those of the batch's own N tokens.
    """
    if (fast := batch.kernels.attention(q, k, v, batch, scale, window, softcap, sinks)) is not None:
        return fast
    dtype = torch.promote_types(q.dtype, torch.float32)  # scores can overflow half precision
    outputs = []
    for sequence in batch.spans:  # each says which of the N tokens are its own, and where its keys are
        # The sequence has T new tokens, and L keys so far. A group's heads lie along an axis of their own.
        queries = q[sequence.tokens].unflatten(1, (k.size(1), -1))  # (T, groups, heads per group, head_size)
        keys, values = sequence.read(k), sequence.read(v)  # (groups, L, head_size); from a cache, k[row, :, :L]

        scores = torch.einsum("tghd,gld->ghtl", queries.to(dtype), keys.to(dtype)) * scale
        scores = soft_cap(scores, softcap)

        # A query may not see the keys that come after it, nor those that have left its window.
        distance = sequence.query_pos[:, None] - sequence.key_pos  # (T, L)
        masked = (distance < 0) | (distance >= (window or math.inf))
        scores = scores.masked_fill(masked, -math.inf)

        weights = scores.softmax(dim=-1)
        if sinks is not None:  # one more score, of a key with no value: Z / (Z + e^sink) = sigmoid(log Z - sink)
            weights = weights * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.view(k.size(1), -1, 1, 1))
        outputs.append(torch.einsum("ghtl,gld->tghd", weights, values.to(dtype)))
    return torch.cat(outputs).flatten(1, 2).to(q.dtype)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Squash x smoothly into (-cap, cap)."""
    return x if cap is None else torch.tanh(x / cap) * cap


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class MLP(nn.Module):
    """down(act(gate(x)) * up(x)) if gated, else down(act(up(x)))."""

    def __init__(self, gpt: GPT, size: int) -> None:
        super().__init__()
        self.config = config = gpt.config
        parts = {"gate": size, "up": size} if config.gated_mlp else {"up": size}
        self.gate_up = gpt.make_linear(config.n_embd, parts, config.mlp_bias)
        self.down = gpt.make_linear(size, {"down": config.n_embd}, config.mlp_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.gate_up(x, batch)
        if self.config.gated_mlp:
            return self.down(gated_activation(x, self.config.activation, batch), batch)
        return self.down(ACTIVATIONS[self.config.activation](x), batch)


def gated_activation(gate_up: Tensor, activation: str, batch: Batch) -> Tensor:
    """One half of the channels decides how much of the other half gets through."""
    if (fast := batch.kernels.activation(gate_up, activation, ACTIVATIONS[activation])) is not None:
        return fast
    gate, up = gate_up.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


class Linear(nn.Module):
    """x Wᵀ + b. Layers that read the same input are fused into one matmul; `parts` names each one's outputs."""

    def __init__(self, in_features: int, parts: dict[str, int], bias: bool) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, 0
        self.parts: dict[str, slice] = {}
        for name, size in parts.items():
            self.parts[name] = slice(self.out_features, self.out_features + size)
            self.out_features += size
        self.weight: Tensor = nn.Parameter(torch.empty(self.out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(self.out_features)) if bias else None
        self.quantized: nn.Module | None = None  # quantize.py can put quantised weights here, in place of `weight`

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self.quantized is not None:
            return self.quantized(x, self.bias, batch.kernels)
        if (fast := batch.kernels.matmul(x, self.weight, self.bias)) is not None:  # kernels/cpu/matmul.c, on a CPU
            return fast
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(x, self.weight.to(x.dtype), bias)

    def extra_repr(self) -> str:
        parts = " + ".join(f"{name} {rows.stop - rows.start}" for name, rows in self.parts.items())
        return f"{self.in_features} -> {self.out_features} ({parts}), bias={self.bias is not None}"


class Norm(nn.Module):
    """RMSNorm, x / sqrt(mean(x²) + eps) * weight; or LayerNorm, which first subtracts the mean and then adds a bias."""

    def __init__(self, config: Config, size: int) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.zeros(size) if config.norm_plus_one else torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size)) if config.norm == "layer" else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if (fast := batch.kernels.norm(x, self)) is not None:
            return fast
        size, eps = x.shape[-1:], self.config.norm_eps
        if self.config.norm_plus_one:  # in half precision, 1 + weight would lose most of a small weight
            y = F.rms_norm(x.float(), size, 1 + self.weight.float(), eps)
        elif self.bias is None:
            y = F.rms_norm(x, size, self.weight.to(x.dtype), eps)
        else:
            y = F.layer_norm(x, size, self.weight.to(x.dtype), self.bias.to(x.dtype), eps)
        return y.to(x.dtype)  # autocast makes it fp32, and the next layer's weight would be copied to match

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, {self.config.norm}, eps={self.config.norm_eps}"


class Embedding(nn.Module):
    """A table with one vector for each token, or for each position."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, size))

    def forward(self, ids: Tensor, batch: Batch | None = None) -> Tensor:
        return F.embedding(ids, self.weight)

    def extra_repr(self) -> str:
        return f"{self.weight.size(0)} x {self.weight.size(1)}"


def rope_tables(gpt: GPT, input_pos: Tensor, length: Tensor, kernels: Kernels) -> tuple[Rope, Rope]:
    """cos and sin of each token's angles: for most layers, and for those with a window.

    `length` is (N,), the length of each token's sequence. Only LongRoPE uses it.
    """
    if (fast := kernels.rope_tables(gpt, input_pos, length)) is not None:
        return fast
    config, dtype = gpt.config, gpt.dtype
    inv_freq, inv_freq_long, inv_freq_local = gpt.rope_bits.view(torch.float32)
    if config.rope_scaling == "longrope":
        is_long = length[:, None, None] > config.rope_original_block_size
        inv_freq = torch.where(is_long, inv_freq_long, inv_freq)

    def table(frequency: Tensor, magnitude: float) -> Rope:
        angle = input_pos[:, None, None] * frequency  # (N, 1, pairs)
        cos, sin = angle.cos(), angle.sin()
        if magnitude != 1:
            cos, sin = cos * magnitude, sin * magnitude
        return cos.to(dtype), sin.to(dtype)

    rope = table(inv_freq, config.rope_magnitude)
    local_rope = table(inv_freq_local[: config.local_rope_size // 2], 1.0) if config.rope_local_base else rope
    return rope, local_rope


def rope_frequencies(config: Config) -> Tensor:
    """Radians per position for each pair of channels: 1 for the first, falling towards 1 / rope_base.

    Returns three rows: the usual frequencies, those of a long sequence, and those of a layer with a window.
    """
    pair = torch.arange(config.rope_size // 2, device="cpu")
    exponent = 2 * pair / config.rope_size
    inv_freq, inv_freq_long = scale_frequencies(config, 1.0 / config.rope_base**exponent)
    inv_freq_local = 1.0 / (config.rope_local_base or config.rope_base) ** (2 * pair / config.local_rope_size)
    return torch.stack([inv_freq, inv_freq_long, inv_freq_local])


@dataclass(frozen=True)
class KVCache:
    """The keys and values of past tokens, so that each is computed once.

    `k[layer]` and `v[layer]` are (rows, n_query_groups, row_length, head_size). A row is a sequence or, with a page
    table, one page of a sequence. Slots that were never written hold garbage, and are never read.

    A token's slot is its position. To evict tokens, override `room`, `slots` and `key_positions`.
    """

    k: list[Tensor]
    v: list[Tensor]
    states: dict[int, tuple[Tensor, ...]] = field(default_factory=dict, kw_only=True)  # of recurrent layers, by layer

    @property
    def row_length(self) -> int:
        return self.k[0].size(2)

    def room(self, n_sequences: int, page_table: Tensor | None) -> int:
        """The capacity: how many tokens each sequence of a batch can hold."""
        if page_table is None and n_sequences > len(self.k[0]):
            raise LitModelError(f"The batch has {n_sequences} sequences, but the cache has rows for {len(self.k[0])}.")
        return self.row_length * (1 if page_table is None else page_table.size(1))

    def slots(self, sequence: Tensor, input_pos: Tensor, page_table: Tensor | None) -> tuple[Tensor, Tensor]:
        """The row, and the offset in it, of each token."""
        if page_table is None:
            return sequence, input_pos
        return page_table[sequence, input_pos // self.row_length], input_pos % self.row_length

    def key_positions(self, sequence: int, length: int) -> Tensor:
        """The position of the token in each filled slot, once the sequence has `length` tokens. Slots fill from 0."""
        return torch.arange(length)

    def write(self, layer: int, slots: tuple[Tensor, ...], k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store N tokens' k and v at their (row, offset) slots, and return the layer's whole buffers."""
        rows, offsets = slots
        self.k[layer][rows, :, offsets] = k
        self.v[layer][rows, :, offsets] = v
        return self.k[layer], self.v[layer]


@dataclass(frozen=True)
class Batch:
    """All that the layers need to know about one call, made once by `GPT.forward` and handed down.

    It holds no token ids. Other engines call this the attention metadata.
    """

    input_pos: Tensor  # (N,)
    input_pos_maxp1: Tensor  # (S,)
    cu_seqlens: Tensor  # (S + 1,)
    sequence_ids: Tensor  # (N,) which sequence each token is in
    rope: Rope
    local_rope: Rope  # for layers with a window
    kv_cache: KVCache | None
    cache_slots: tuple[Tensor, ...]  # each token's row and offset in the cache, (N,) each
    page_table: Tensor | None  # (S, pages)
    adapter_ids: Tensor | None  # (N,)
    decoding: bool  # every sequence adds one token to a cache
    kernels: Kernels  # the fast operations
    tokens_each: int | None = None  # T, unless the batch is ragged
    inputs_embeds: Tensor | None = None  # (N, n_embd)
    state_rows: Tensor | None = None  # (S,)
    carried: layers.Carried = field(default_factory=layers.Carried)  # what a layer leaves for later ones, if anything

    @staticmethod
    def gather(
        gpt: GPT,
        idx: Tensor,
        input_pos: Tensor | None = None,
        input_pos_maxp1: Tensor | None = None,
        kv_cache: KVCache | None = None,
        cu_seqlens: Tensor | None = None,
        page_table: Tensor | None = None,
        adapter_ids: Tensor | None = None,
        rope_length: Tensor | None = None,
    ) -> Batch:
        """Flatten the arguments of `GPT.forward` and fill in those left out. On a GPU, nothing here syncs."""
        where = spans.locate(idx, input_pos, input_pos_maxp1, cu_seqlens)
        S, kernels = len(where.input_pos_maxp1), Kernels.choose(gpt.kernels, idx.device)
        decoding = kv_cache is not None and where.tokens_each == 1
        capacity = kv_cache.room(S, page_table) if kv_cache else math.inf
        spans.check_positions(where.input_pos, min(gpt.config.block_size, capacity))
        length = where.input_pos_maxp1 if rope_length is None else rope_length.expand(S)
        rope, local_rope = rope_tables(
            gpt, where.input_pos, length if decoding else length[where.sequence_ids], kernels
        )
        return Batch(
            **where._asdict(),
            rope=rope,
            local_rope=local_rope,
            kv_cache=kv_cache,
            cache_slots=kv_cache.slots(where.sequence_ids, where.input_pos, page_table) if kv_cache else (),
            page_table=page_table,
            adapter_ids=None if adapter_ids is None else adapter_ids.expand(idx.shape).contiguous().view(-1),
            decoding=decoding,
            kernels=kernels,
            carried=layers.Carried(),  # torch.compile cannot follow the field's default
        )

    @property
    def spans(self) -> list[spans.Span]:
        """Its sequences one by one: which tokens are theirs, and how to read their keys and values."""
        return spans.split(self)

    @property
    def triton(self) -> bool:
        """Whether Triton kernels are wanted and can run: for a subclass that has one of its own."""
        return self.kernels.uses("triton", self.input_pos.device)

    def select(self, tokens: Tensor) -> Batch:
        """For a layer that runs on only these tokens: the head, or an expert. Only `adapter_ids` is cut to match."""
        return self if self.adapter_ids is None else replace(self, adapter_ids=self.adapter_ids[tokens])


def _stand_in_ids(idx: Tensor | None, inputs_embeds: Tensor | None, config: Config) -> Tensor:
    """Ids that only give the batch its shape."""
    if config.layer_input_size:
        raise LitModelError("This model looks each token up again in every layer, so it needs idx, and nothing else.")
    if idx is not None or inputs_embeds is None or inputs_embeds.shape[2:] != (config.n_embd,):
        raise LitModelError(f"Give either idx, or inputs_embeds of the shape (B, T, {config.n_embd}).")
    return inputs_embeds.new_zeros(inputs_embeds.shape[:2], dtype=torch.long)
