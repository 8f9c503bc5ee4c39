"""The small fused kernels in a model, at their edges and on older GPUs. The workbench's cases check their values."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from answered import answered_by
from tiny import DEVICE, assert_close, randomise, tiny_config, tiny_gpt

pytest.importorskip("triton")

from litmodel import KVCache, lora, use_kernels
from litmodel.kernels.cross_entropy import head_cross_entropy
from litmodel.kernels.cross_entropy.head_loss import head_loss
from litmodel.kernels.cross_entropy.triton import chunk_loss
from litmodel.kernels.ragged import batch_of
from litmodel.logprobs import cross_entropy, pack
from litmodel.model import Norm, add_and_norm, gated_activation, rms_norm, rotate_and_cache
from litmodel.workbench.compile_only import compile_for


def test_a_slot_outside_the_cache_writes_nothing():
    qkv, rope = torch.randn(3, 4, 2, 8, device=DEVICE), tuple(torch.randn(2, 4, 1, 4, device=DEVICE))
    memory = torch.zeros(2, 4, 2, 5, 8, device=DEVICE)
    slots = tuple(torch.tensor([[-1, 2, 0, 1], [0, 0, 5, -1]], device=DEVICE))
    batch = batch_of(DEVICE, [4], kv_cache=KVCache([memory[0, 1:3]], [memory[1, 1:3]]), cache_slots=slots)
    with answered_by("triton", rotate_and_cache):
        rotate_and_cache(*qkv, rope, False, 0, batch)
    assert not memory.any()


@pytest.mark.parametrize("choice", ["triton", "auto"])
def test_a_gradient_through_the_cache_is_left_to_pytorch(choice):
    model, gradients = tiny_gpt(n_layer=1).requires_grad_(), []
    for model.kernels in (choice, "torch"):
        logits = model(torch.tensor([[3, 5]], device=DEVICE), kv_cache=model.make_kv_cache(1, 4))
        gradients.append(torch.autograd.grad(logits.square().mean(), list(model.parameters())))
    assert_close(*gradients)


def test_cross_entropy_keeps_the_gradient_of_unlikely_tokens_in_fp16():
    x, weight = torch.ones(1, 1, device=DEVICE).half(), torch.tensor([[0.0], [-18.0]], device=DEVICE).requires_grad_()
    head_loss(chunk_loss, x, weight, None, torch.tensor([0], device=DEVICE), None, chunk_size=3).backward()
    assert weight.grad[1].item() == pytest.approx(np.exp(-18), rel=1e-3)


def loss_and_gradients(model, kernels):
    model.kernels, ids = kernels, np.arange(3, 12)
    loss = cross_entropy(model, pack([(ids, ids > 5), (ids[:4], ids[:4] > 0)], DEVICE), "sum")
    return loss, torch.autograd.grad(loss / 7, list(model.parameters()))


def test_a_model_trains_as_on_the_references_and_under_autocast():
    changes = {"qk_norm": "head", "tie_embeddings": True, "logit_softcap": 3.0, "lm_head_bias": True}
    model = tiny_gpt(n_layer=1, **changes).requires_grad_()
    expected = loss_and_gradients(model, "torch")
    with answered_by("triton", head_cross_entropy, rms_norm, add_and_norm, rotate_and_cache, gated_activation):
        assert_close(loss_and_gradients(model, "triton"), expected)

    model.dtype_holder = model.dtype_holder.half()  # the weights stay fp32
    with torch.autocast(DEVICE, torch.float16), answered_by("triton", head_cross_entropy):
        _, gradients = loss_and_gradients(model, "triton")
    for ours, exact in zip(gradients, expected[1], strict=True):
        assert (ours - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("change", ["class", "forward", "predict"])
def test_a_changed_head_is_not_bypassed(change):
    if change == "class":
        model = randomise(lora.GPT(lora.Config(**vars(tiny_config(n_layer=1)), lora_head=True))).to(DEVICE)
    else:
        model = tiny_gpt(n_layer=1).requires_grad_()
        owner = model.lm_head if change == "forward" else model
        original = getattr(owner, change)
        setattr(owner, change, lambda x, batch: 2 * original(x, batch))
    assert_close(loss_and_gradients(model, "triton"), loss_and_gradients(model, "torch"))


def run_all(n, n_embd, head_size, mlp_size, dtype, interleaved=False, activation="silu", softcap=None):
    """Every kernel, forward and backward, on meta tensors: any host sync would raise."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)

    x, ints = empty(n, n_embd), empty(n, dtype=torch.int64)
    q, k, v = empty(n, 48, head_size).split([32, 8, 8], dim=1)
    rope, buffers = (empty(n, 1, head_size // 2).detach(),) * 2, [empty(n, 8, n + 1, head_size)]
    norm, batch = Norm(tiny_config(), n_embd).to("meta"), batch_of("meta", [n])
    cached = replace(batch, kv_cache=KVCache(buffers, buffers), cache_slots=(ints, ints))
    with torch.no_grad():
        rotate_and_cache(q, k, v, rope, interleaved, 0, cached)
    outputs = [
        rms_norm(q, norm.weight[:head_size].detach(), 1e-5, True),
        *add_and_norm(x, x, norm, batch),
        *rotate_and_cache(q, k, v, rope, interleaved, 0, batch),
        gated_activation(empty(n, 2 * mlp_size), activation),
        head_loss(chunk_loss, x, empty(128256, n_embd), None, ints, softcap, 1024),
    ]
    torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])


@pytest.mark.parametrize(
    ("target", "lengths", "shape"),
    [
        ("sm_80", [5], (2048, 64, 8192, torch.float16, True, "gelu_tanh", 30.0)),
        ("sm_89", [5], (8192, 256, 14336, torch.float32, False, "gelu")),
        ("sm_90", [1, 2, 15, 16, 17, 32, 40, 1000], (4096, 128, 14336, torch.bfloat16)),
    ],
)
def test_each_compiles_once_with_wide_loads_and_no_spills(target, lengths, shape):
    with compile_for(target) as launches, use_kernels("triton"):
        for n in lengths:
            run_all(n, *shape)
    distinct = {launch.compiled.hash: launch for launch in launches}.values()
    assert len(distinct) == len(launches) // len(lengths) == 10
    for launch in distinct:
        assert target != "sm_90" or launch.spills == 0, launch.name
        assert "ld.global.v4" in launch.ptx, launch.name
