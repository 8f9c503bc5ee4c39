"""The models that cases are made from: real shapes to compile and time, and tiny ones with every setting moved."""

from collections.abc import Iterator
from typing import Any, cast

import torch

from litmodel import lora, methods, quantize
from litmodel.config import Config
from litmodel.model import GPT, Linear

LLAMA_8B = Config(vocab_size=128256, n_embd=4096, n_head=32, n_query_groups=8, intermediate_size=14336)
LLAMA_1B = Config(vocab_size=128256, n_embd=2048, n_head=32, n_query_groups=8, intermediate_size=8192)
QWEN_06B = Config(vocab_size=151936, n_embd=1024, n_head=16, n_query_groups=8, head_size=128, intermediate_size=3072)
SMOL_135M = Config(vocab_size=49152, n_embd=576, n_head=9, n_query_groups=3, intermediate_size=1536)
SMOL_17B = Config(vocab_size=49152, n_embd=2048, n_head=32, intermediate_size=8192)


def heads(config: Config) -> tuple[int, int, int]:
    return config.n_head, config.n_query_groups, config.head_size


_SIZES: dict[str, Any] = {"vocab_size": 50, "block_size": 32, "n_layer": 2, "n_head": 2, "n_embd": 16}
_OTHER_SIZES: dict[str, Any] = {"vocab_size": 61, "block_size": 40, "n_layer": 3, "n_head": 4, "n_embd": 24}
_BIASES = dict.fromkeys(("qkv_bias", "proj_bias", "mlp_bias", "lm_head_bias"), True)
_SCALES = dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale", "attention_scale"), 0.7)
_WINDOW: dict[str, Any] = {"sliding_window": 3, "sliding_layers": [0], "rope_local_base": 50.0}
_LATENT: dict[str, Any] = {"kv_latent_size": 8, "latent_key_size": 8, "latent_value_size": 8}

# If you add a setting to Config, move it in one of these. Shortcuts can then be renewed for the lines that read it.
SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "scales, caps, a window": _OTHER_SIZES | _SCALES | _WINDOW | {"attention_softcap": 3.0, "logit_softcap": 4.0},
    "norms everywhere": {"qk_norm": "head", "post_norms": True, "norm_plus_one": True, "norm_eps": 0.01},
    "learned positions": _BIASES | {"positions": "learned", "norm": "layer", "gated_mlp": False, "activation": "gelu"},
    "parallel": {"parallel_residual": True, "rope_interleaved": True, "rotary_percentage": 0.5, "n_query_groups": 1},
    "one norm, sinks": {"parallel_residual": True, "shared_norm": True, "attention_sinks": True, "qk_norm": "all"},
    "stretched": {"rope_scaling": "yarn", "rope_factor": 2.0, "rope_magnitude": 1.2, "rope_layers": [0]}
    | {"query_growth": 0.1, "rope_original_block_size": 4},
    "experts, a gate": {"n_expert": 3, "attention_gate": True, "shared_expert_size": 8, "shared_expert_gate": True},
    "latent, grouped experts": _LATENT
    | {"n_expert": 4, "router": "sigmoid", "n_expert_groups": 2, "shared_expert_size": 8, "q_latent_size": 8},
    "latent, clamped experts": _LATENT | {"n_expert": 3, "swiglu_limit": 1.0, "renormalize_experts": False},
    "Gemma 4": {"block": "gemma4", "layer_input_size": 4, "n_kv_shared_layers": 1, "n_expert": 3},
}
RECURRENT: dict[str, dict[str, Any]] = {
    "DeltaNet": {"recurrent": "delta_net", "delta_key_size": 8, "delta_value_size": 8, "recurrent_layers": [0]},
    "short convolution": {"recurrent": "short_conv", "recurrent_layers": [0]},
}


def tiny_model(method: str | None = None, **settings: Any) -> GPT:
    """Every weight is random, as one that starts at 0 or 1 would hide the lines that use it."""
    config = Config(**_SIZES | {name: value for name, value in settings.items() if not name.startswith("lora_")})
    own = {name: value for name, value in settings.items() if name.startswith("lora_")}
    gpt = methods.builder(method, own)(config) if method else GPT(config)
    for parameter in gpt.parameters():
        torch.nn.init.normal_(parameter, std=parameter.size(-1) ** -0.5 if parameter.ndim > 1 else 1)
    return gpt.eval().requires_grad_(False)


def tiny_models(more: dict[str, dict[str, Any]] | None = None) -> Iterator[tuple[str, GPT]]:
    """Between them they have every class of ours that shares no state between tokens, and those of `more`."""
    for label, settings in (SETTINGS | (more or {})).items():
        yield label, tiny_model(**settings)
    for method in methods.SUMMARIES:
        yield method, tiny_model(method)
    yield "LoRA on a few parts, and tokens", tiny_model("lora", lora_tokens=[3], lora_key=False, lora_alpha=4)
    yield "quantised", _quantised(tiny_model(n_embd=32, qkv_bias=True))


def _quantised(gpt: GPT) -> GPT:
    """With a layer in each format."""
    layers = [layer for layer in gpt.modules() if isinstance(layer, Linear)]
    for layer, format in zip(layers, [*quantize.FORMATS, "int4", "int4", "int8"], strict=True):
        layout = quantize.Layout.of(format, layer.in_features, layer.in_features if format == "int8" else 32)
        layer.quantized = random_matrix(layout, layer.out_features, gpt.device)
        del layer.weight
    *_, reordered, joined, adapted = layers
    reordered.quantized = quantize.ActOrder(cast(Any, reordered.quantized), torch.randperm(reordered.in_features))
    joined.quantized = quantize.Concatenated([cast(Any, joined.quantized)], torch.randperm(joined.out_features))
    A, B = torch.randn(2, adapted.in_features) / 4, torch.randn(adapted.out_features, 2)
    lora.install(adapted, lora.FrozenLinear, A=torch.nn.Buffer(A), B=torch.nn.Buffer(B), scale=1.0, dropout=0.0)
    return gpt


def random_weight(layout: quantize.Layout, out_features: int, device: torch.device) -> quantize.Packed:
    """Weights of about 1 in any format, with scales so unlike that a mix-up of them would show."""
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def uniform(width: int, low: float, high: float) -> torch.Tensor:
        return torch.empty(out_features, width, device=device).uniform_(low, high, generator=generator)

    if layout.format in ("int8", "int4"):
        weight = uniform(layout.in_features, -1.5, 2) * uniform(1, 0.1, 1.1)
        return quantize.Int8(weight) if layout.format == "int8" else quantize.Int4(weight, layout.group_size)

    codes, scales = uniform(layout.row_bytes, 0, 256).byte(), uniform(layout.n_groups, 0.2, 2)
    if layout.format == "mxfp4":
        return quantize.MXFP4(codes, uniform(layout.n_groups, 123, 128).byte(), layout)
    if layout.format == "fp8":
        codes = torch.where(codes & 127 == 127, 0, codes)  # those two are NaN
        return quantize.Float8(codes, (scales / 128).view(torch.int32), layout)
    levels = 2**layout.bits
    zeros = uniform(layout.n_groups, 0, levels).int()
    return quantize.ZeroPoint(codes, (2 * scales / levels).half().float().view(torch.int32) | zeros, layout)


def random_matrix(layout: quantize.Layout, out_features: int, device: torch.device) -> quantize.Packed:
    """Quantised weights of about 1 / sqrt(in_features). Larger ones would overflow fp16 in an expert's second layer."""
    matrix, halvings = random_weight(layout, out_features, device), layout.in_features.bit_length() // 2
    if isinstance(matrix, quantize.Int8):
        return quantize.Int8(matrix.dequantize() / 2**halvings)
    if isinstance(matrix, quantize.Int4):
        return quantize.Int4(matrix.dequantize() / 2**halvings, layout.group_size)
    matrix.scale_bits.sub_(halvings << (0 if layout.format == "mxfp4" else 23))  # a scale is an exponent, or an fp32
    return matrix
