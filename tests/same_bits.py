"""With inputs that are rounded, a token's logits must be the very same in any batch. It is checked in each build."""

import torch

from litmodel import lora
from litmodel.kernels.models import RECURRENT, SETTINGS, tiny_model
from litmodel.model import Linear
from litmodel.quantize import quantize_linear

KINDS = {name: settings for name, settings in (SETTINGS | RECURRENT).items() if "latent" not in name}
CHUNKS = 60, 1, 1, 5, 20, 1, 2, 30, 1, 1  # some go to the prefill kernel, and some to the decode kernel


def rounding_model(kind, weights):
    gpt = tiny_model(**KINDS[kind] | {"block_size": 200, "n_embd": 96, "n_head": 4, "intermediate_size": 288})
    for layer in [each for each in gpt.modules() if isinstance(each, Linear)]:
        if weights in ("int8", "int4"):
            quantize_linear(layer, weights)
        else:
            layer.weight.data = layer.weight.data.bfloat16()
    if weights == "bf16 and LoRA":
        lora.add_lora(gpt)
        for name, parameter in gpt.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.05)
    gpt.round_inputs = True
    return gpt.eval()


@torch.inference_mode()
def assert_same_bits(gpt):
    idx = torch.randint(gpt.config.vocab_size, (3, sum(CHUNKS)))
    batched, cache = gpt(idx)[1], gpt.make_kv_cache(1, sum(CHUNKS))
    chunks = zip(idx[1:2].split(CHUNKS, dim=1), torch.arange(sum(CHUNKS)).split(CHUNKS), strict=True)
    cached = torch.cat([gpt(tokens, input_pos, kv_cache=cache)[0] for tokens, input_pos in chunks])
    assert batched.isfinite().all() and torch.equal(cached, batched), (cached - batched).abs().max()


def assert_any_batch_gives_the_same_bits():
    for kind, weights in [("plain", "bf16 and LoRA"), ("one norm, sinks", "int8"), ("experts, a gate", "int4")]:
        assert_same_bits(rounding_model(kind, weights))
