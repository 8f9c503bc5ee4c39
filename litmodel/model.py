"""A decoder-only transformer: the whole forward pass, in reading order.

    ids -> embedding -> n_layer blocks -> norm -> head -> logits
    a block:  norm -> attention -> add,  then  norm -> MLP -> add

All the maths is here, in plain PyTorch. A kernel may stand in for a function that is marked `@op`,
but only while it computes what these lines say. Edit them, hook a module or subclass one, and
your version runs.

Shapes: B rows of T tokens come in. Inside, they are one flat list of N = B * T tokens that belong
to S sequences, so a rectangular batch and a ragged one run the same code.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litmodel import buffers, mods, spans, windows
from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.ops import checkpointed, op, with_own_kernels

Rope = tuple[Tensor, Tensor]  # cos and sin of each token's angles, (N, 1, pairs) each


@dataclass(frozen=True)
class KVCache:
    """The keys and values of past tokens, so that each is computed once.

    `k[layer]` and `v[layer]` are (rows, n_query_groups, row_length, head_size). A row is a sequence
    or, with a page table, one page of a sequence. Slots that were never written hold garbage, and
    are never read.

    A token's slot is its position, with two exceptions. A layer with a window writes over the keys
    that have left it (windows.py), and a subclass may evict tokens to stay within a budget (caches/).
    """

    k: list[Tensor]
    v: list[Tensor]
    _: KW_ONLY
    # A recurrent layer keeps a state in place of keys and values.
    states: dict[int, tuple[Tensor, ...]] = field(default_factory=dict)
    # By layer, any `TokenValues` that its mods read. They are laid out as keys are.
    token_values: dict[int, Tensor] = field(default_factory=dict)
    # In the engine, which of the page tables each layer with a window has.
    page_groups: dict[int, int] = field(default_factory=dict)
    history: windows.History = field(default_factory=windows.History)
    budget: int | None = None  # the most tokens that a head keeps, if a policy evicts the rest

    @classmethod
    def for_model(cls, gpt: GPT, plain: KVCache) -> KVCache:
        """A cache of this class, on the buffers that the model's layers have asked for."""
        return cls(plain.k, plain.v, states=plain.states, token_values=plain.token_values)

    @property
    def row_length(self) -> int:
        return max([k.size(2) for k in self.k])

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
        """The position of the token in each filled slot, once there have been `length` tokens."""
        return torch.arange(length)

    def write(self, layer: int, slots: tuple[Tensor, ...], k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store N tokens' k and v at their slots, and return the layer's whole buffers."""
        rows, offsets = slots
        self.k[layer][rows, :, offsets] = buffers.encode(k, self.k[layer].dtype)
        self.v[layer][rows, :, offsets] = buffers.encode(v, self.v[layer].dtype)
        return self.k[layer], self.v[layer]

    def read(self, layer: int, keys: Tensor, values: Tensor, sequence: spans.Span) -> tuple[Tensor, Tensor]:
        """From what one sequence has stored, (n_query_groups, L, ...), to what it attends to."""
        return buffers.decode(keys), buffers.decode(values)

    # A cache that keeps every token needs none of these three. A policy does: see caches/policy.py.

    def make_room(self, position: int) -> float:
        """Call it before the token at `position` is run. Returns how many tokens that call may have."""
        writes_over_tokens = self.room(1, None) > self.row_length  # then one may evict what the next needs
        return max(1, self.row_length - position) if writes_over_tokens else math.inf

    def slot_of(self, input_pos: Tensor) -> Tensor:
        """How many of the tokens before each position are still kept."""
        return input_pos

    def received_in(self, layer: int) -> spans.Received | None:
        """Where to add up the attention that this layer's keys receive."""
        return None


@dataclass(frozen=True)
class Batch:
    """All that the layers need to know about one call.

    `GPT.forward` makes it once, and hands it down. Other engines call this the attention metadata.
    """

    input_pos: Tensor  # (N,) each token's position in its sequence
    input_pos_maxp1: Tensor  # (S,) each sequence's last position, plus one: its length so far
    cu_seqlens: Tensor  # (S + 1,) sequence s is the tokens cu_seqlens[s]:cu_seqlens[s + 1]
    sequence_ids: Tensor  # (N,) which sequence each token is in
    rope: Rope
    local_rope: Rope  # for layers with a window
    kv_cache: KVCache | None
    cache_slots: tuple[Tensor, ...]  # each token's row and offset in the cache, (N,) each
    page_table: Tensor | None  # (S, pages)
    adapter_ids: Tensor | None  # (N,)
    decoding: bool  # every sequence adds one token to a cache
    tokens_each: int | None = None  # T, unless the batch is ragged
    inputs_embeds: Tensor | None = None  # (N, n_embd)
    state_rows: Tensor | None = None  # (S,)
    token_values: Tensor | None = None  # those of the layer that is running, if it has any
    ids: Tensor | None = None  # (N,) the tokens, for a layer that looks them up again
    extras: Any = field(default_factory=spans.Extras)  # what one layer leaves for later ones
    moved_by: int = 0  # how far this block stands from where it was built, if blocks were added or removed
    block_size: int = 0  # the model's context
    page_tables: Tensor | None = None  # (groups, S, pages), if layers with a window have their own

    # `in_layer` sets these for the layer that is running.
    layer: int = 0  # its place in the cache, for a cache that has a `read` of its own
    windowed: spans.Windowed | None = None
    received: spans.Received | None = None

    @staticmethod
    def gather(
        gpt: GPT,
        idx: Tensor | None,
        input_pos: Tensor | None = None,
        input_pos_maxp1: Tensor | None = None,
        kv_cache: KVCache | None = None,
        cu_seqlens: Tensor | None = None,
        page_table: Tensor | None = None,
        adapter_ids: Tensor | None = None,
        rope_length: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        state_rows: Tensor | None = None,
    ) -> Batch:
        """Flatten the arguments of `GPT.forward`, and fill in the rest. On a GPU it never syncs."""
        tokens = spans.tokens_of(idx, inputs_embeds, gpt.config.n_embd)  # (B, T)
        where = spans.locate(tokens, input_pos, input_pos_maxp1, cu_seqlens)
        page_tables = None
        if page_table is not None and page_table.ndim == 3:
            page_tables, page_table = page_table, page_table[0]
        capacity = windows.admit(gpt, kv_cache, where, page_table) if kv_cache else math.inf
        spans.check_positions(where.input_pos, min(gpt.config.block_size, capacity))
        slots = kv_cache.slots(where.sequence_ids, kv_cache.slot_of(where.input_pos), page_table) if kv_cache else ()
        rope = gpt.rope(where, rope_length, gpt.dtype)
        return Batch(
            **where._asdict(),
            rope=rope,
            local_rope=gpt.local_rope(where, rope_length, gpt.dtype) if gpt.local_rope else rope,
            kv_cache=kv_cache,
            cache_slots=slots,
            page_table=page_table,
            page_tables=page_tables,
            block_size=gpt.config.block_size,
            adapter_ids=None if adapter_ids is None else spans.by_token(adapter_ids, tokens),
            decoding=kv_cache is not None and where.tokens_each == 1,
            inputs_embeds=None if inputs_embeds is None else inputs_embeds.flatten(0, 1),
            state_rows=state_rows,
            extras=spans.Extras(),  # torch.compile cannot follow the field's default
        )

    @property
    def spans(self) -> list[spans.Span]:
        """Its sequences one by one: which tokens are theirs, and where their keys are."""
        return spans.split(self)

    def select(self, tokens: Tensor) -> Batch:
        """For a layer that runs on only these tokens, as the head may. Only `adapter_ids` is cut."""
        return self if self.adapter_ids is None else replace(self, adapter_ids=self.adapter_ids[tokens])

    def for_block(self, block: nn.Module, place: int) -> Batch:
        """A block that was copied or moved keeps its number, but its keys go where it now stands."""
        layer = layer_of(block, place)
        return self if layer == place else replace(self, moved_by=place - layer)

    def in_layer(self, layer: int, window: int | None) -> AbstractContextManager[Batch]:
        """For a `with` block: the batch, with the places that this layer's keys have in the cache."""
        return windows.view(self, layer + self.moved_by, window)


Layer = Callable[[Tensor, Batch], Tensor]


class GPT(nn.Module):
    """Token ids in, next-token logits out. It keeps no state: the caller owns the KV cache."""

    config_class: type[Config] = Config  # a subclass with settings of its own names their dataclass here
    dtype_holder: Tensor

    # Whether a CPU kernel may round a linear layer's input to suit narrow weights: precision="32-mixed".
    round_inputs = False

    # What `make_kv_cache` makes. `LLM.load` sets them from `kv_dtype`, `cache` and `cache_budget`.
    kv_dtype: torch.dtype | None = None  # None is the activations' dtype
    cache_class: type[KVCache] = KVCache
    cache_budget: int | None = None

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.kernels = "auto"  # those that suit the device; with "torch", only these lines run
        self.activation_checkpointing = False  # in training, run each block again to save memory
        self.wte = self.make_embedding()
        self.wpe = Embedding(config.block_size, config.n_embd) if config.positions == "learned" else None
        self.rope = (from_layers(config.rope_class) or RoPE)(config, config.rope_base, config.rope_size)
        local_base = config.rope_local_base
        self.local_rope = RoPE(config, local_base, config.local_rope_size) if local_base else None
        self.blocks = nn.ModuleList(self.make_block(layer) for layer in range(config.n_layer))
        self.ln_f = self.make_norm(config.n_embd)
        self.lm_head = self.make_linear(config.n_embd, {"head": config.vocab_size}, config.lm_head_bias)
        if config.tie_embeddings:
            self.lm_head.weight = self.wte.weight
        # This empty tensor remembers the dtype that `model.to(dtype)` sets for the activations.
        self.register_buffer("dtype_holder", torch.empty(0, device="cpu"), persistent=False)
        if not torch.empty(0).is_meta:  # on the meta device, a model has shapes and no values
            self.init_weights()
        if not any(weight.is_meta for weight in self.parameters()):  # such weights wait for a checkpoint
            self.to(self.device)  # the buffers join the weights

    def make_linear(self, in_features: int, parts: dict[str, int], bias: bool) -> Linear:
        """Every linear layer is built here, so a subclass can put its own in their place."""
        return Linear(in_features, parts, bias)

    def make_embedding(self) -> Embedding:
        """Likewise for the tokens' embedding."""
        return Embedding(self.config.vocab_size, self.config.n_embd)

    def make_block(self, layer: int) -> nn.Module:
        """Likewise for a whole block."""
        return (from_layers(self.config.block_class) or Block)(self, layer)

    def make_attention(self, layer: int) -> Attention:
        """Likewise for attention."""
        return (from_layers(self.config.attention_class(layer)) or Attention)(self, layer)

    def make_mlp(self, layer: int) -> nn.Module:
        """Likewise for a block's MLP."""
        other_kind = from_layers(self.config.mlp_class(layer))
        return other_kind(self) if other_kind else MLP(self, self.config.mlp_size(layer))

    def make_norm(self, size: int) -> Norm:
        """Likewise for every norm."""
        return Norm(self.config, size)

    def is_trainable(self, name: str) -> bool:
        """Whether finetuning changes this parameter. A subclass narrows it to what it added."""
        return True

    def init_weights(self) -> None:
        """Small random weights. 2 * n_layer layers add to the stream, so theirs are smaller."""
        for name, module in self.named_modules():
            if isinstance(module, Linear | Embedding) and not module.weight.is_meta:
                writes_to_stream = name.endswith((".proj", ".down"))
                depth = 2 * self.config.n_layer if writes_to_stream else 1
                nn.init.normal_(module.weight, std=0.02 / math.sqrt(depth))

    @property
    def device(self) -> torch.device:
        """Where the inputs go."""
        return self.wte.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """That of the activations, as `model.to(dtype)` sets it. Other weights are cast on use."""
        return self.dtype_holder.dtype

    def make_kv_cache(self, batch_size: int, max_seq_length: int, n_states: int | None = None) -> KVCache:
        """An empty cache for `batch_size` sequences, or of that many pages for `n_states` of them."""
        cache, row_lengths = KVCache([], []), windows.row_lengths(self, max_seq_length)
        for place, block in enumerate(self.blocks):
            device = next(block.parameters()).device
            like = torch.empty(batch_size, 0, row_lengths[place], 0, dtype=self.dtype, device=device)
            extend_cache = getattr(block.attn, "extend_cache", Attention.extend_cache)
            extend_cache(cache, self.config, layer_of(block, place), like, n_states or batch_size)
            buffers.store_last_layer_as(cache, self.kv_dtype)
            mods.add_token_values(cache, block.attn, place, like)
        return self.cache_class.for_model(self, cache)

    # Within a call of the model, or of either half of it, operations take the choice in `self.kernels`.
    __call__ = with_own_kernels(nn.Module.__call__)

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
        """Logits of shape (B, T, vocab_size). `idx` is enough; the rest are for caches and batches.

        Args:
            idx: (B, T) token ids.
            input_pos: (T,) or (B, T), each token's position in its sequence. Default: 0, 1, 2, ...
            input_pos_maxp1: `max(input_pos) + 1`, a scalar or (S,). It trims the cache.
            kv_cache: The keys and values of earlier tokens. Those of `idx` are added at `input_pos`.
            cu_seqlens: (S + 1,) for a ragged batch: where each sequence starts, and the last ends.
            page_table: (S, pages), the cache rows of each sequence. Default: sequence s is row s.
                The engine gives (groups, S, pages) if layers with a window have tables of their own.
            adapter_ids: (T,) or (B, T), each token's adapter, if there are many. 0 is none.
            logits_at: Which of the T columns need logits. Prefill needs only the last.
            rope_length: A scalar or (S,), the whole prompt's length when this is only a chunk of
                it. Some ways to scale RoPE depend on that. Default: `input_pos_maxp1`.
            inputs_embeds: (B, T, n_embd), in place of `idx`: what `self.wte(idx)` would give.
            state_rows: (S,), each sequence's row of `kv_cache.states`. Default: s has row s.
        """
        places = input_pos, input_pos_maxp1, kv_cache, cu_seqlens, page_table
        batch = Batch.gather(self, idx, *places, adapter_ids, rope_length, inputs_embeds, state_rows)
        x = self.transform(None if idx is None else idx.flatten(), batch)
        B_and_T = spans.tokens_of(idx, inputs_embeds, self.config.n_embd).shape
        if logits_at is None:
            return self.predict(x, batch).unflatten(0, B_and_T)
        token_numbers = torch.arange(len(x), device=x.device).view(B_and_T)
        wanted = token_numbers[:, logits_at]
        rows = wanted.flatten()
        logits = self.predict(x[rows], batch.select(rows))
        return logits.unflatten(0, wanted.shape)

    @with_own_kernels
    def transform(self, ids: Tensor | None, batch: Batch) -> Tensor:
        """(N,) token ids -> (N, n_embd), the residual stream after the last block."""
        batch = replace(batch, ids=ids)
        x = self.wte(ids, batch) if batch.inputs_embeds is None else batch.inputs_embeds
        x = scaled(x.to(self.dtype), self.config.embedding_scale)
        if self.wpe is not None:
            x = x + self.wpe(batch.input_pos, batch).to(self.dtype)
        for place, block in enumerate(self.blocks):
            own = batch.for_block(block, place)
            x = checkpointed(block, x, own) if self.activation_checkpointing else block(x, own)
        return x

    @with_own_kernels
    def predict(self, x: Tensor, batch: Batch) -> Tensor:
        """(N, n_embd) -> (N, vocab_size) logits."""
        logits = self.lm_head(self.ln_f(x, batch), batch)
        return soft_cap(scaled(logits, self.config.logit_scale), self.config.logit_softcap)


class Block(nn.Module):
    """Attention mixes tokens, and the MLP works on each alone. Both add to the stream x."""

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
        normed = self.norm_1(x, batch)
        attended = scaled(self.post_norm_1(self.attn(normed, batch), batch), self.config.residual_scale)
        if self.config.shared_norm:  # the MLP reads what attention read
            x = x + attended
        elif self.config.parallel_residual:  # it reads the stream as it was before attention
            x, normed = x + attended, self.norm_2(x, batch)
        else:
            x, normed = add_and_norm(x, attended, self.norm_2, batch)
        fed = self.post_norm_2(self.feed_forward(normed, x, batch), batch)
        return x + scaled(fed, self.config.residual_scale)

    def feed_forward(self, normed: Tensor, x: Tensor, batch: Batch) -> Tensor:
        """A subclass may read the stream x too."""
        return self.mlp(normed, batch)


@op
def add_and_norm(x: Tensor, delta: Tensor, norm: Layer, batch: Batch) -> tuple[Tensor, Tensor]:
    """Add to the stream. Return it, and the normalised copy that the next layer reads."""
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
    def extend_cache(cache: KVCache, config: Config, layer: int, like: Tensor, n_states: int) -> None:
        """Add this layer's buffers to a cache. `like` is an empty one: (rows, 0, row_length, 0)."""
        rows, _, row_length, _ = like.shape
        shape = rows, config.n_query_groups, row_length, config.head_size
        cache.k.append(like.new_empty(shape))
        cache.v.append(like.new_empty(shape))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.project(x, batch)
        # `own` is the same batch, with the slots that this layer's keys have in the cache.
        with batch.in_layer(self.layer, self.window) as own:
            q, k, v = self.rotate(q, k, v, own)
            y = self.attend(q, k, v, own)  # (N, n_head, head_size)
        return self.proj(y.flatten(1), batch)

    def project(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """q is (N, n_head, head_size), and k and v are (N, n_query_groups, head_size)."""
        config = self.config
        heads = self.qkv(x, batch).view(x.size(0), -1, config.head_size)
        q, k, v = heads.split_with_sizes([config.n_head, config.n_query_groups, config.n_query_groups], dim=1)
        q, k = self.normalise_qk(q, k, batch)
        return q, k, v

    def normalise_qk(self, q: Tensor, k: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Some models normalise q and k, which keeps the scores from growing without bound."""
        if self.config.qk_norm == "head":
            q, k = self.q_norm(q, batch), self.k_norm(k, batch)
        elif self.config.qk_norm == "all":
            q = self.q_norm(q.flatten(1), batch).view_as(q)
            k = self.k_norm(k.flatten(1), batch).view_as(k)
        return q, k

    def rotate(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Mark q and k with their positions, and bring any cache up to date."""
        config, layer = self.config, self.layer + batch.moved_by
        q, k, v = rotate_and_cache(q, k, v, self.angles(batch), config.rope_interleaved, layer, batch)
        if config.query_growth:  # it keeps attention sharp among very many keys
            times_past = batch.input_pos[:, None, None] // config.rope_original_block_size
            q = q * (1 + config.query_growth * times_past.log1p()).to(q.dtype)
        return q, k, v

    def angles(self, batch: Batch) -> Rope | None:
        """The angles by which this layer rotates q and k, if it does."""
        if not self.config.rotates(self.layer):
            return None
        return batch.local_rope if self.window else batch.rope

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """With a cache, k and v are this layer's whole buffers, which already hold the new tokens."""
        rule = self.scale, self.window, self.config.attention_softcap, self.sinks
        return attention(q, k, v, batch, *rule, *mods.unless_idle(self.score_mod, self.mask_mod))

    def score_mod(self, score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        """Override this to change one score: that of a query for a key, in head h of sequence b.

        As in FlexAttention, all five are single numbers. The kernels compile what you write.
        """
        return score

    def mask_mod(self, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor | bool:
        """Likewise, whether the query sees the key. It narrows the causal mask and the window."""
        return True

    def extra_repr(self) -> str:
        names = "n_head", "n_query_groups", "head_size"
        return ", ".join(f"{name}={getattr(self.config, name)}" for name in names) + f", window={self.window}"


@op
def rotate_and_cache(
    q: Tensor, k: Tensor, v: Tensor, rope: Rope | None, interleaved: bool, layer: int, batch: Batch
) -> tuple[Tensor, Tensor, Tensor]:
    """Mark q and k with their positions. Add k and v to any cache, and return that for them."""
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
    # Interleaved pairs come out as two halves. q and k are reordered alike, so q·k is the same.
    return torch.cat((x1 * cos - x2 * sin, x2 * cos + x1 * sin, rest), dim=-1)


@op
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
    score_mod: mods.Mod | None = None,
    mask_mod: mods.Mod | None = None,
) -> Tensor:
    """softmax(q kᵀ * scale) v. Each query reads its own sequence, up to its own position.

    k and v are a layer's whole cache if there is one, and otherwise those of the N tokens.
    """
    dtype = torch.promote_types(q.dtype, torch.float32)  # scores can overflow half precision
    outputs = []
    for sequence in batch.spans:  # each knows its own tokens, and where its keys are
        # The sequence has T new tokens. Its queries become (T, groups, heads a group, head_size).
        queries = q[sequence.tokens].unflatten(1, (k.size(1), -1))

        # The trim. Only the first L slots of a cache are filled, so work grows with the text so
        # far, and not with the cache. The keys and values become (groups, L, head_size).
        filled = slice(0, sequence.input_pos_maxp1)
        keys, values = sequence.read(k)[:, filled], sequence.read(v)[:, filled]
        if batch.kv_cache is not None:
            keys, values = batch.kv_cache.read(batch.layer, keys, values, sequence)

        scores = torch.einsum("tghd,gld->ghtl", queries.to(dtype), keys.to(dtype)) * scale
        scores = soft_cap(scores.flatten(0, 1), softcap)  # (n_head, T, L)

        # A query may not see the keys that come after it, nor those that have left its window.
        distance = sequence.query_pos[:, None] - sequence.key_pos[filled]  # (T, L)
        masked = (distance < 0) | (distance >= (window or math.inf))
        if mask_mod:
            masked = masked | ~mods.keeps(mask_mod, masked, len(scores), sequence, batch)
        if score_mod:
            scores = mods.modified(score_mod, scores, masked, sequence, batch)
            masked = masked | scores.isneginf()
        scores = scores.masked_fill(masked, -math.inf)

        weights = scores.softmax(dim=-1)
        if mask_mod or score_mod:  # a query that is left with no key at all reads nothing
            weights = weights.masked_fill(masked, 0)
        if sinks is not None:
            # A sink is one more score, of a key with no value: Z / (Z + e^sink) = sigmoid(log Z - sink)
            weights = weights * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.view(-1, 1, 1))
        weights = weights.unflatten(0, (k.size(1), -1))
        if batch.received:  # a cache that evicts may want to know which keys are in use
            batch.received.add(weights, sequence)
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
        return self.down(self.activate(self.gate_up(x, batch)), batch)

    def activate(self, x: Tensor) -> Tensor:
        if self.config.gated_mlp:
            return gated_activation(x, self.config.activation)
        return ACTIVATIONS[self.config.activation](x)


@op
def gated_activation(gate_up: Tensor, activation: str) -> Tensor:
    """One half of the channels decides how much of the other half gets through."""
    gate, up = gate_up.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


class Linear(nn.Module):
    """x Wᵀ + b. Layers that read the same input are fused into one, and `parts` names each."""

    def __init__(self, in_features: int, parts: dict[str, int], bias: bool) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, 0
        self.parts: dict[str, slice] = {}
        for name, size in parts.items():
            self.parts[name] = slice(self.out_features, self.out_features + size)
            self.out_features += size
        self.weight: Tensor = nn.Parameter(torch.empty(self.out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(self.out_features)) if bias else None
        self.quantized: nn.Module | None = None  # quantize.py puts its codes here, for `weight`

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self.quantized is not None:
            return self.quantized(x, self.bias)
        return linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        parts = " + ".join(f"{name} {rows.stop - rows.start}" for name, rows in self.parts.items())
        return f"{self.in_features} -> {self.out_features} ({parts}), bias={self.bias is not None}"


@op
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The weight may be stored in another dtype than x."""
    if weight.dtype != x.dtype:
        weight = weight.to(x.dtype)
    return F.linear(x, weight, None if bias is None else bias.to(x.dtype))


class Norm(nn.Module):
    """RMSNorm, or LayerNorm, which first subtracts the mean and at the end adds a bias."""

    def __init__(self, config: Config, size: int) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.zeros(size) if config.norm_plus_one else torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size)) if config.norm == "layer" else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        config = self.config
        if self.bias is None or config.norm_plus_one:
            return rms_norm(x, self.weight, config.norm_eps, config.norm_plus_one)
        y = F.layer_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.bias.to(x.dtype), config.norm_eps)
        return y.to(x.dtype)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, {self.config.norm}, eps={self.config.norm_eps}"


@op
def rms_norm(x: Tensor, weight: Tensor, eps: float, plus_one: bool) -> Tensor:
    """x / sqrt(mean(x²) + eps) * weight."""
    if plus_one:  # in half precision, 1 + weight would lose most of a small weight
        y = F.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), eps)
    else:
        y = F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps)
    return y.to(x.dtype)  # under autocast it has become fp32


class Embedding(nn.Module):
    """A table with one vector for each token, or for each position."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, size))

    def forward(self, ids: Tensor, batch: Batch | None = None) -> Tensor:
        return F.embedding(ids, self.weight)

    def extra_repr(self) -> str:
        return f"{self.weight.size(0)} x {self.weight.size(1)}"


class RoPE(nn.Module):
    """The angles by which `apply_rope` turns a token: its position, times each pair's frequency."""

    inv_freq_bits: Tensor

    def __init__(self, config: Config, base: float, size: int) -> None:
        super().__init__()
        self.config = config
        # Radians per position: 1 for the first pair of channels, falling towards 1 / base.
        inv_freq = 1.0 / base ** (torch.arange(0, size, 2, device="cpu") / size)
        # The fp32 numbers are kept as raw bits, so that `model.half()` cannot round them.
        self.register_buffer("inv_freq_bits", inv_freq.view(torch.int32), persistent=False)

    def inv_freq(self, where: spans.Layout, length: Tensor | None) -> Tensor:
        """(pairs,). To stretch the context, layers/rope_scaling.py slows some of them."""
        return self.inv_freq_bits.view(torch.float32)

    def table(self, angle: Tensor) -> Rope:
        return angle.cos(), angle.sin()

    def forward(self, where: spans.Layout, length: Tensor | None, dtype: torch.dtype) -> Rope:
        angle = where.input_pos[:, None, None] * self.inv_freq(where, length)  # (N, 1, pairs)
        cos, sin = self.table(angle)
        return cos.to(dtype), sin.to(dtype)


def layer_of(block: nn.Module, default: int) -> int:
    """The number that a block was built with."""
    return getattr(getattr(block, "attn", None), "layer", default)


def from_layers(name: str | None) -> Any:
    """A few models have a part of another kind. Their Config then names its class, in layers/."""
    return name and resolve_name(f"litmodel.layers.{name}")
