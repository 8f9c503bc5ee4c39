"""LoRA drops the inputs that the Triton kernels can make again: less memory is kept, and the gradients are the same."""

from dataclasses import replace

import pytest
import torch
from answered import answered_by
from tiny import DEVICE, assert_close, randomise, tiny_config, tokens

pytest.importorskip("triton")

import triton

from litmodel import lora
from litmodel.kernels.models import LLAMA_8B
from litmodel.methods import train_only_the_adapter
from litmodel.quantize import quantize_linear
from litmodel.workbench.compile_only import compile_for

pytestmark = pytest.mark.parametrize("kernels", ["triton"], indirect=True)


def keep_every_input(gpt):
    """A hook might change a tensor, so nothing is recomputed in a model that has one."""
    gpt.ln_f.register_forward_hook(lambda *_: None)


def bytes_kept(n_layer, recomputing, monkeypatch):
    """By Llama-3.1-8B for the backward pass of 4,096 tokens, but for parameters. A view holds all of its storage."""
    with torch.device("meta"):
        gpt = lora.GPT(lora.Config(**vars(replace(LLAMA_8B, n_layer=n_layer, block_size=4096)), lora_r=16))
    gpt.to("meta", torch.bfloat16).kernels = "triton"
    train_only_the_adapter(gpt)
    if not recomputing:
        keep_every_input(gpt)
    kept = set()
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add(x.untyped_storage()), lambda _: None)
    with compile_for("sm_90"), monkeypatch.context() as patch, keeping:
        patch.setattr(triton.JITFunction, "run", lambda *_, **__: None)
        gpt(torch.empty(1, 4096, dtype=torch.long, device="meta"))
    return sum(storage.nbytes() for storage in kept - {weight.untyped_storage() for weight in gpt.parameters()})


def test_a_layer_keeps_neither_its_norms_results_nor_its_activations(kernels, monkeypatch):
    less, more = (bytes_kept(2, way, monkeypatch) - bytes_kept(1, way, monkeypatch) for way in (True, False))
    assert more - less == 4096 * (4096 + 4096 + 14336) * 2
    assert less <= 440e6


def lora_gpt(dtype=torch.float32, **changes):
    gpt = randomise(lora.GPT(lora.Config(**vars(tiny_config(n_layer=1)) | changes))).to(DEVICE, dtype).train()
    train_only_the_adapter(gpt)
    gpt.wte.requires_grad_()  # so that the block's input needs a gradient, as that of a later block does
    return gpt


def gradients(gpt, kernels):
    torch.manual_seed(1)
    gpt.kernels, trained = kernels, [parameter for parameter in gpt.parameters() if parameter.requires_grad]
    return torch.autograd.grad(gpt(tokens(1, 5)).float().square().mean(), trained)


@pytest.mark.parametrize("variant", ["plain", "checkpointed", "dropout", "quantised"])
def test_the_gradients_are_unchanged_to_the_last_bit(variant, kernels):
    gpt = lora_gpt(torch.bfloat16, lora_dropout=0.3 * (variant == "dropout"))
    gpt.activation_checkpointing = variant == "checkpointed"
    if variant == "quantised":
        quantize_linear(gpt.blocks[0].mlp.down, "int8")
    with answered_by(kernels, lora.add_low_rank):
        ours = gradients(gpt, kernels)

    keep_every_input(gpt)
    before = lora.add_low_rank.calls[kernels]
    torch.testing.assert_close(ours, gradients(gpt, kernels), rtol=0, atol=0)
    assert lora.add_low_rank.calls[kernels] == before


def test_a_hook_that_pytorch_cannot_see_reaches_the_gradients(kernels, unchecked):
    def round_in_secret(module, inputs, y):
        y.data = y.data.round()

    gpt = lora_gpt()
    gpt.blocks[0].norm_2.register_forward_hook(round_in_secret)
    gpt.blocks[0].mlp.down.register_forward_pre_hook(lambda module, inputs: round_in_secret(module, (), inputs[0]))
    assert_close(gradients(gpt, kernels), gradients(gpt, "torch"))


def test_a_replaced_low_rank_sum_takes_effect_with_a_note(kernels, first_use, unchecked, monkeypatch):
    gpt = lora_gpt()
    monkeypatch.setattr(lora, "add_low_rank", lambda y, x, A, B, scale: y + (x @ A.T).tanh() @ B.T)
    with pytest.warns(match="LoRA keeps its inputs.*add_low_rank in lora.py has changed"):
        assert_close(gradients(gpt, kernels), gradients(gpt, "torch"))
