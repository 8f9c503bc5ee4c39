"""The shape of a model: one flat Config. A model family is a set of these values, never a branch in model.py."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from litmodel.errors import LitModelError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # what the commands run if no model is named


@dataclass(kw_only=True)
class Config:
    """The defaults describe a small Llama. A size left at 0 is worked out from the others."""

    # Sizes
    vocab_size: int = 32000
    block_size: int = 2048  # the context: the most tokens that one sequence may have
    n_layer: int = 12
    n_embd: int = 768
    tie_embeddings: bool = False  # the head shares the token embedding's weight
    embedding_scale: float = 1.0  # multiplies the token embeddings
    residual_scale: float = 1.0  # multiplies what attention and the MLP add to the residual stream
    logit_scale: float = 1.0  # multiplies the logits
    parallel_residual: bool = False  # attention and the MLP both read the block's input

    # Attention
    n_head: int = 12
    n_query_groups: int = 0  # key/value heads: n_head is MHA (the default), 1 is MQA, anything between is GQA
    head_size: int = 0  # default: n_embd // n_head
    attention_scale: float | None = None  # multiplies q·k; default: 1 / sqrt(head_size)
    sliding_window: int | None = None  # a token sees this many tokens, itself included
    sliding_layers: Sequence[int] | None = None  # the layers that have that window; default: all
    qk_norm: Literal["head", "all"] | None = None  # normalise q and k: each head alone, or all heads as one vector
    attention_softcap: float | None = None  # squashes attention scores into (-cap, cap)
    logit_softcap: float | None = None  # the same for the final logits
    attention_sinks: bool = False  # each head has a learned score for "no token at all", which can take attention away
    query_growth: float = 0.0  # multiplies q by 1 + this * log(1 + position // rope_original_block_size)

    # Positions
    positions: Literal["rope", "learned"] = "rope"
    rope_base: float = 10000.0
    rope_local_base: float | None = None  # if set, layers with a window use this base, and no scaling
    rope_layers: Sequence[int] | None = None  # the layers that rotate; default: all
    rotary_percentage: float = 1.0  # the share of each head's channels that RoPE rotates
    rope_interleaved: bool = False  # pairs are neighbouring channels, not one from each half
    rope_scaling: Literal["linear", "llama3", "yarn", "longrope", "proportional"] | None = None
    rope_factor: float = 1.0  # how many times longer the scaled context is
    rope_original_block_size: int = 0  # the context before scaling; default: block_size
    # llama3, yarn: pairs are judged by how many full turns they make within the original context. Those with fewer than
    # `slow` are slowed by rope_factor, those with more than `fast` are left alone, and those between are blended.
    rope_slow_turns: float = 1.0  # Hugging Face's low_freq_factor, or beta_slow
    rope_fast_turns: float = 32.0  # high_freq_factor, or beta_fast
    rope_truncate: bool = True  # yarn: the blend starts and ends on whole pairs
    # longrope: what slows each pair, in a sequence within the original context and in a longer one
    rope_short_factors: Sequence[float] = ()
    rope_long_factors: Sequence[float] = ()
    rope_turning_share: float = 1.0  # proportional: the share of the pairs that turn. The slower ones stand still
    rope_magnitude: float = 1.0  # attention_factor: multiplies cos and sin, to keep attention sharp in a scaled context

    # Norms
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    norm_plus_one: bool = False  # an RMSNorm that multiplies by 1 + weight, whatever `norm` says
    pre_norms: bool = True  # normalise what attention and the MLP read
    post_norms: bool = False  # normalise what they write
    shared_norm: bool = False  # with a parallel residual, both read the same norm

    # MLP
    intermediate_size: int = 0  # default: 4 * n_embd
    gated_mlp: bool = True
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu"

    # Biases
    qkv_bias: bool = False
    proj_bias: bool = False
    mlp_bias: bool = False
    lm_head_bias: bool = False

    # The rest are for kinds of layer that most models lack. Each is explained in its file in layers/.

    # experts.py
    n_expert: int = 0  # 0: every layer has one plain MLP
    n_expert_per_token: int = 2
    expert_size: int = 0  # an expert's intermediate size; default: intermediate_size
    expert_layers: Sequence[int] | None = None  # the layers that have experts; default: all
    renormalize_experts: bool = True  # the chosen experts' weights sum to one
    expert_scale: float = 1.0  # and are then multiplied by this
    router: Literal["softmax", "sigmoid"] = "softmax"  # what turns the router's logits into scores
    router_bias: bool = False
    router_fp32: bool = False  # the router computes in fp32, whatever the model does
    n_expert_groups: int = 1
    n_expert_groups_per_token: int = 1  # a token's experts all come from its best few groups
    shared_expert_size: int = 0  # the intermediate size of an MLP that every token goes through; 0: none
    shared_expert_gate: bool = False
    swiglu_limit: float | None = None  # if set, the experts' activation is a SwiGLU that is clamped there
    swiglu_alpha: float = 1.702  # and whose sigmoid is this steep

    # gated_attention.py
    attention_gate: bool = False

    # delta_net.py and short_conv.py, which keep a state of fixed size in place of keys and values
    recurrent: Literal["delta_net", "short_conv"] | None = None
    recurrent_layers: Sequence[int] | None = None  # the layers that have it in place of attention; default: all
    conv_size: int = 4  # how many tokens the convolution sees
    conv_bias: bool = False
    delta_key_heads: int = 0  # default: n_head
    delta_value_heads: int = 0  # default: delta_key_heads
    delta_key_size: int = 128
    delta_value_size: int = 128

    # latent_attention.py. With it, head_size counts only a key's rotated channels
    kv_latent_size: int = 0  # 0: ordinary attention
    q_latent_size: int = 0  # 0: queries are made in one step
    latent_key_size: int = 128  # the channels of a key that are made from the latent
    latent_value_size: int = 128

    # gemma4.py
    block: Literal["usual", "gemma4"] = "usual"
    local_head_size: int = 0  # in layers with a window; default: head_size
    local_query_groups: int = 0  # likewise; default: n_query_groups
    keys_as_values: bool = False  # layers with no window have no value projection
    n_kv_shared_layers: int = 0  # the last so many layers read an earlier layer's keys and values
    kv_shared_mlp_size: int = 0  # their intermediate size; default: intermediate_size
    layer_input_size: int = 0  # each layer also gets an embedding of the token, this wide
    layer_input_vocab_size: int = 0  # default: vocab_size

    def __post_init__(self) -> None:
        self._require_positive("vocab_size", "block_size", "n_layer", "n_embd", "n_head")
        self.n_query_groups = self.n_query_groups or self.n_head
        self.head_size = self.head_size or self.n_embd // self.n_head
        self.intermediate_size = self.intermediate_size or 4 * self.n_embd
        self.expert_size = self.expert_size or self.intermediate_size
        self.rope_original_block_size = self.rope_original_block_size or self.block_size
        self._require_positive("n_query_groups", "head_size", "intermediate_size", "n_expert_groups", "conv_size")
        if self.sliding_window is not None:
            self._require_positive("sliding_window")
        if not isinstance(self.norm_eps, int | float) or self.norm_eps < 0:
            raise LitModelError(f"norm_eps must be a number, 0 or more, not {self.norm_eps!r}.")
        if self.n_head % self.n_query_groups:
            raise LitModelError(f"n_head ({self.n_head}) must be a multiple of n_query_groups ({self.n_query_groups}).")
        if self.rope_size % 2 or not 0 <= self.rope_size <= self.head_size:
            raise LitModelError(f"RoPE turns pairs, so it cannot rotate {self.rope_size} of {self.head_size} channels.")
        if self.n_expert and not 0 < self.n_expert_per_token <= self.n_expert:
            raise LitModelError(f"n_expert_per_token must be from 1 to {self.n_expert}, not {self.n_expert_per_token}.")
        if self.n_expert % self.n_expert_groups or not 0 < self.n_expert_groups_per_token <= self.n_expert_groups:
            raise LitModelError("n_expert_groups must divide n_expert, and be at least n_expert_groups_per_token.")
        if self.shared_norm and not self.parallel_residual:
            raise LitModelError("shared_norm needs parallel_residual.")
        pairs = self.rope_size // 2
        if self.rope_scaling == "longrope" and not len(self.rope_short_factors) == len(self.rope_long_factors) == pairs:
            raise LitModelError(f"rope_short_factors and rope_long_factors each need {pairs} values, one a pair.")
        # A field with a Literal type must have one of the values that it lists.
        for name, hint in get_type_hints(Config).items():
            value, default, choices = getattr(self, name), getattr(Config, name), _choices(hint)
            if choices and value not in (*choices, default):
                raise LitModelError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise LitModelError(f"{name} must be a whole number above 0, not {value!r}.")

    @property
    def rope_size(self) -> int:
        """How many of a head's channels are rotated."""
        return int(self.head_size * self.rotary_percentage) if self.positions == "rope" else 0

    @property
    def local_rope_size(self) -> int:
        """The same in a layer with a window."""
        return self.local_head_size or self.rope_size

    @property
    def is_recurrent(self) -> bool:
        """Whether some layer keeps a state that later tokens overwrite, so that no sequence can be rewound."""
        return any(map(self.recurs, range(self.n_layer)))

    def recurs(self, layer: int) -> bool:
        """Whether this layer is recurrent, in place of attention."""
        return self.recurrent is not None and _among(layer, self.recurrent_layers)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if _among(layer, self.sliding_layers) else None

    def rotates(self, layer: int) -> bool:
        """Whether this layer applies RoPE."""
        return self.positions == "rope" and _among(layer, self.rope_layers)

    def has_experts(self, layer: int) -> bool:
        return self.n_expert > 0 and _among(layer, self.expert_layers)

    def mlp_size(self, layer: int) -> int:
        """A layer that has no keys or values to make may have a wider MLP instead."""
        return (self.shares_kv(layer) and self.kv_shared_mlp_size) or self.intermediate_size

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.n_layer - self.n_kv_shared_layers

    # The classes in layers/ that take the place of model.py's own, as "file:Class". Most models have none.

    def attention_class(self, layer: int) -> str | None:
        if self.recurs(layer):
            return "delta_net:GatedDeltaNet" if self.recurrent == "delta_net" else "short_conv:ShortConv"
        if self.kv_latent_size:
            return "latent_attention:LatentAttention"
        if self.attention_gate:
            return "gated_attention:GatedAttention"
        return "gemma4:Attention" if self.block == "gemma4" else None

    def mlp_class(self, layer: int) -> str | None:
        return "experts:MixtureOfExperts" if self.has_experts(layer) and self.block == "usual" else None

    @property
    def block_class(self) -> str | None:
        if self.block == "gemma4":
            return "gemma4:Block"
        self.refuse('Any block but "gemma4"', "local_head_size", "local_query_groups", "keys_as_values")
        self.refuse('Any block but "gemma4"', "n_kv_shared_layers", "kv_shared_mlp_size", "layer_input_size")
        return None

    @property
    def rope_class(self) -> str | None:
        return "rope_scaling:ScaledRoPE" if self.rope_scaling or self.rope_magnitude != 1 else None

    def refuse(self, layer_kind: str, *names: str) -> None:
        """A layer calls this with the settings that it does not read, so that none is ignored in silence."""
        for name in names:
            if getattr(self, name) != getattr(Config, name):
                raise LitModelError(f"{layer_kind} does not support {name}={getattr(self, name)!r}. Leave it out.")

    def rotates_as_long(self, length: int) -> bool:
        """Whether a sequence of this length takes LongRoPE's long factors, which change the angle of every position."""
        return self.rope_scaling == "longrope" and length > self.rope_original_block_size


def stock_fields(config: Config) -> dict[str, Any]:
    """The values of the fields above, without any that a subclass adds."""
    return {field.name: getattr(config, field.name) for field in fields(Config)}


def own_fields(config_class: type[Config]) -> list[str]:
    """The names of those that a subclass adds."""
    inherited = {field.name for field in fields(Config)}
    return [field.name for field in fields(config_class) if field.name not in inherited]


def _choices(hint: object) -> tuple[str, ...]:
    """("a", "b") for `Literal["a", "b"]`, with or without `| None`. Nothing for any other type."""
    for each in (hint, *get_args(hint)):
        if get_origin(each) is Literal:
            return get_args(each)
    return ()


def _among(layer: int, layers: Sequence[int] | None) -> bool:
    return layers is None or layer in layers
