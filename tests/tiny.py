"""Tiny random models, ours and those of `transformers`, in awkward sizes."""

import json
from itertools import chain

import pytest
import tokenizers
import torch
import transformers

from litmodel import GPT, LLM, Config

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB, EOS = 261, 258  # 256 bytes, three special tokens, and two ids that no text uses
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_HEADS = {"hidden_size": 72, "num_attention_heads": 6, "num_hidden_layers": 2, "max_position_embeddings": 128}
_LLAMA = _HEADS | {"num_key_value_heads": 2, "intermediate_size": 100}
_WINDOW = {"sliding_window": 5}
_GEMMA2 = _LLAMA | _WINDOW | {"head_dim": 20, "query_pre_attn_scalar": 9}
_QWEN = _LLAMA | _WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
SIZES = {
    "mistral": _LLAMA | _WINDOW | {"head_dim": 20},
    "mixtral": _LLAMA | _WINDOW | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 20},
    "qwen3_moe": _LLAMA | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28},
    "gemma": _LLAMA | {"head_dim": 20},
    "gemma2": _GEMMA2 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA2 | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "phi": _LLAMA,
    "phi3": _LLAMA | _WINDOW,
    "olmo2": _LLAMA,
    "smollm3": _LLAMA | _WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True},
    "gpt_bigcode": _HEADS,
    "starcoder2": _LLAMA | _WINDOW,
    "glm": _LLAMA | {"head_dim": 20},
    "glm4": _LLAMA | {"head_dim": 20},
    "ministral": _LLAMA | _WINDOW | {"head_dim": 20, "layer_types": ["full_attention", "sliding_attention"]},
    "llama": _LLAMA | {"head_dim": 20},
    "gpt2": _HEADS,
    "gpt_neox": _HEADS | {"intermediate_size": 100, "rotary_pct": 0.5},
}


def randomise(model):
    """Ones in norms and zeros in biases, gates and LoRA's B would hide bugs."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_norm = name.endswith("weight") and parameter.ndim == 1  # starts at one, or at zero if one is added to it
            parameter.normal_(parameter.mean().round().item() if is_norm else 0.0, 0.15)
    return model.eval()


def tiny_config(**changes):
    sizes = {"vocab_size": 61, "block_size": 64, "n_layer": 2, "n_embd": 40, "n_head": 4, "n_query_groups": 2}
    return Config(**sizes | {"head_size": 24, "intermediate_size": 52} | changes)


def tiny_gpt(kernels="torch", **changes):
    model = randomise(GPT(tiny_config(**changes))).to(DEVICE).requires_grad_(False)
    model.kernels = kernels
    return model


def tokens(*shape, vocab=61):
    return torch.randint(vocab, shape, device=DEVICE)


def save_tokenizer(folder, template=TEMPLATE):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|bos|>", "<|start|>", "<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|bos|>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))


def save_model(model_type, folder, template=TEMPLATE, shard_size="1GB", **changes):
    """Have `transformers` save a random model, and add a tokenizer."""
    torch.manual_seed(1)
    ids = {"vocab_size": VOCAB, "bos_token_id": 256, "eos_token_id": EOS, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **ids | SIZES[model_type] | changes)
    randomise(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder, template)
    return folder


def edit_json(file, drop=(), **changes):
    kept = {key: value for key, value in json.loads(file.read_text()).items() if key not in drop}
    file.write_text(json.dumps(kept | changes))


def load(source, **options):
    return LLM.load(source, **{"precision": "32-true", "device": DEVICE, "kernels": "torch"} | options)


def oracle(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    return model.to(DEVICE).eval()


def assert_close(ours, theirs):
    """Equal up to fp32 rounding."""
    torch.testing.assert_close(ours, theirs, atol=3e-5, rtol=1e-5)


@torch.no_grad()
def assert_same_logits(model, reference, length=23):
    idx = tokens(2, length, vocab=model.config.vocab_size)
    assert_close(model(idx), reference(idx).logits)


def poisoned_cache(model, rows, length):
    cache = model.make_kv_cache(rows, length)
    for buffer in chain(cache.k, cache.v, cache.token_values.values(), *cache.states.values()):
        buffer.fill_(torch.nan)
    return cache


@torch.no_grad()
def in_chunks(model, idx, sizes):
    """The logits of idx, fed through a cache whose unused slots hold NaN, `sizes` tokens at a time."""
    cache = poisoned_cache(model, len(idx), idx.size(1) + 5)
    chunks = torch.arange(idx.size(1), device=idx.device).split(sizes)
    return torch.cat([model(idx[:, pos], pos, pos[-1] + 1, kv_cache=cache) for pos in chunks], dim=1)


def assert_batched_equals_alone(llm):
    prompts, options = [tokens(n).tolist() for n in (19, 1, 6)], {"max_new_tokens": 5, "ignore_eos": True}
    for together, prompt in zip(llm.generate_batch(prompts, **options), prompts, strict=True):
        alone = llm.generate(prompt, **options)
        assert together.tokens == alone.tokens
        assert together.logprobs == pytest.approx(alone.logprobs, abs=1e-4)
