"""Our Config and our weights, as llama.cpp names and orders them.

llama.cpp has a fixed forward pass for each architecture. What one of those could not compute is refused by name.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gguf import GGUFWriter, RopeScalingType
from torch import Tensor

from litmodel.checkpoint.hf_config import Settings
from litmodel.checkpoint.multimodal import text_settings
from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.layers.rope_scaling import scale_frequencies
from litmodel.model import GPT

# config.json's model_type -> llama.cpp's architecture
_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "ministral3"), "llama"),
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma3_text": "gemma3",
    **dict.fromkeys(("granite", "granitemoehybrid"), "granite"),
}
_IN_A_BLOCK: dict[str, str | tuple[str, ...]] = {  # a tuple names the parts of a fused layer
    "norm_1": "attn_norm",
    "attn.qkv": ("attn_q", "attn_k", "attn_v"),
    "attn.q_norm": "attn_q_norm",
    "attn.k_norm": "attn_k_norm",
    "attn.proj": "attn_output",
    "post_norm_1": "post_attention_norm",
    "norm_2": "ffn_norm",
    "mlp.gate_up": ("ffn_gate", "ffn_up"),
    "mlp.down": "ffn_down",
    "post_norm_2": "post_ffw_norm",
}


@dataclass(frozen=True)
class Architecture:
    name: str
    config: Config

    @staticmethod
    def of(settings: Settings, config: Config) -> "Architecture":
        """`settings` is config.json."""
        model_type = text_settings(settings)["model_type"]
        if model_type not in _ARCHITECTURES:
            can = "Llama, Mistral, Qwen2, Qwen3, Gemma 3 and Granite can"
            raise LitModelError(f"A model of the type {model_type} cannot be exported. {can}.")
        found = Architecture(_ARCHITECTURES[model_type], config)
        if setting := next(found._lacking(), None):
            lacks = f"llama.cpp's {found.name} has no {setting} {getattr(config, setting)!r}"
            raise LitModelError(f"This model cannot be exported, as it would be another there: {lacks}.")
        return found

    def _lacking(self) -> Iterator[str]:
        """The settings of this model that it cannot follow."""
        config, is_gemma = self.config, self.name == "gemma3"
        has_usual_yarn = (config.rope_slow_turns, config.rope_fast_turns, config.rope_truncate) == (1, 32, True)
        scalings = ["linear", "llama3", "yarn"] if self._is_llamas_kin else ["linear", *["yarn"] * has_usual_yarn]
        allowed: dict[str, list[Any]] = {
            "activation": ["gelu_tanh" if is_gemma else "silu"],
            "rotary_percentage": [1],
            "rope_scaling": [None, "linear"] if is_gemma else [None, *scalings],
        }
        if not self._is_llamas_kin:
            allowed |= {"qkv_bias": [self.name == "qwen2"], "proj_bias": [False], "mlp_bias": [False]}
        return (name for name, values in allowed.items() if getattr(config, name) not in values)

    @property
    def _is_llamas_kin(self) -> bool:
        """These rotate neighbouring channels, may have any bias, and read RoPE's scaling from a tensor."""
        return self.name in ("llama", "granite")

    @property
    def context(self) -> int:
        """Only Gemma has a window there, and none has queries that grow. Neither matters up to a certain length."""
        config = self.config
        windows = [config.window(layer) for layer in range(config.n_layer) if self.name != "gemma3"]
        before_growth = config.rope_original_block_size if config.query_growth else None
        return min(filter(None, [config.block_size, *windows, before_growth]))

    def write_settings(self, writer: GGUFWriter) -> None:
        config = self.config
        if self.context < config.block_size:
            cause = f"llama.cpp computes this model's attention exactly for only {self.context:,} tokens"
            warnings.warn(f"{cause}, so the file has that as its context.", stacklevel=2)
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(self.context)
        writer.add_block_count(config.n_layer)
        writer.add_embedding_length(config.n_embd)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.n_head)
        writer.add_head_count_kv(config.n_query_groups)
        writer.add_key_length(config.head_size)
        writer.add_value_length(config.head_size)
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_rope_freq_base(config.rope_base)
        writer.add_rope_dimension_count(config.head_size)
        if config.rope_scaling and not self._is_llamas_kin:
            writer.add_rope_scaling_type(RopeScalingType(config.rope_scaling))
            writer.add_rope_scaling_factor(config.rope_factor)
            writer.add_rope_scaling_orig_ctx_len(config.rope_original_block_size)
        if self.name == "granite":
            writer.add_embedding_scale(config.embedding_scale)
            writer.add_residual_scale(config.residual_scale)
            writer.add_attention_scale(self._attention_scale)
            writer.add_logit_scale(1 / config.logit_scale)
            writer.add_rope_scaling_finetuned(config.rotates(0))  # despite its name, this turns RoPE on
        if self.name == "gemma3":
            self._write_gemmas(writer)

    def _write_gemmas(self, writer: GGUFWriter) -> None:
        config = self.config
        if config.logit_softcap:
            writer.add_final_logit_softcapping(config.logit_softcap)
        is_whole = [config.window(layer) is None for layer in range(config.n_layer)]
        if all(is_whole):
            return
        period = [*is_whole, True].index(True) + 1
        if is_whole != [(layer + 1) % period == 0 for layer in range(config.n_layer)]:
            raise LitModelError("This model cannot be exported: in llama.cpp, Gemma's layer_types repeat one pattern.")
        writer.add_sliding_window(config.sliding_window or 0)
        writer.add_sliding_window_pattern(period)
        writer.add_rope_freq_base_swa(config.rope_local_base or config.rope_base)

    @property
    def _attention_scale(self) -> float:
        """What llama.cpp multiplies q·k by."""
        config = self.config
        if self.name == "granite":
            return config.attention_scale or config.head_size**-0.5
        if self.name == "gemma3" and config.n_layer == 62:  # it knows the 27B model by its depth
            return (config.n_embd // config.n_head) ** -0.5
        has_own_yarn = config.rope_scaling == "yarn" and not self._is_llamas_kin
        magnitude = 1 + 0.1 * math.log(config.rope_factor) if has_own_yarn else 1
        return config.head_size**-0.5 * magnitude**2

    def parts(self, model: GPT) -> Iterator[tuple[str, Any, slice | Tensor]]:
        """llama.cpp's name for each of its layers, with our module and the rows of that which it has."""
        everything = slice(None)
        yield "token_embd", model.wte, everything
        for number, block in enumerate(model.blocks):
            modules = dict(block.named_modules())
            for ours, theirs in _IN_A_BLOCK.items():
                module: Any = modules.get(ours)
                if isinstance(theirs, tuple):
                    for name, rows in zip(theirs, module.parts.values(), strict=True):
                        is_paired = self._is_llamas_kin and name in ("attn_q", "attn_k")
                        yield f"blk.{number}.{name}", module, self._in_pairs(rows) if is_paired else rows
                elif getattr(module, "weight", None) is not None:
                    yield f"blk.{number}.{theirs}", module, everything
        yield "output_norm", model.ln_f, everything
        if not model.config.tie_embeddings:
            yield "output", model.lm_head, everything

    def _in_pairs(self, rows: slice) -> Tensor:
        """Our RoPE pairs channel i of a head with channel i + half. Theirs needs the two side by side."""
        by_half = torch.arange(rows.start, rows.stop).view(-1, 2, self.config.head_size // 2)
        return by_half.transpose(1, 2).flatten()

    def tensors(self, model: GPT) -> Iterator[tuple[str, Tensor]]:
        """In fp32, one at a time."""
        config = self.config
        # Where our attention is sharper or softer than theirs, the queries make up the difference.
        scale = (config.attention_scale or config.head_size**-0.5) * config.rope_magnitude**2
        of_queries = "attn_q_norm" if config.qk_norm else "attn_q"
        for name, module, rows in self.parts(model):
            for kind in ("weight", "bias"):
                if (tensor := getattr(module, kind, None)) is None:
                    continue
                tensor = tensor.detach()[rows].float()
                if config.norm_plus_one and name.endswith("norm"):
                    tensor = tensor + 1
                if name.endswith(of_queries):
                    tensor = tensor * (scale / self._attention_scale)
                yield f"{name}.{kind}", tensor
        if config.rope_scaling and self._is_llamas_kin:  # how many times slower each pair turns
            plain = config.rope_base ** -(torch.arange(0, config.head_size, 2) / config.head_size)
            yield "rope_freqs.weight", plain / scale_frequencies(config, plain)[0]
