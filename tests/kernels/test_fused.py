"""The small fused kernels against the PyTorch lines that they replace, forward and backward, and compiled for GPUs."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny import DEVICE, assert_close, randomise, tiny_config, tiny_gpt

pytest.importorskip("triton")

from litmodel import KVCache, kernels, lora
from litmodel.kernels.compile_only import compile_for
from litmodel.model import ACTIVATIONS, Norm, add_and_norm, gated_activation, rotate_and_cache, soft_cap
from litmodel.train.loss import Loss, Pack

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def random(*shape, dtype=torch.float32):
    """A slice of a larger tensor, so that no stride is the obvious one."""
    return torch.randn([size + 1 for size in shape], device=DEVICE).to(dtype)[tuple(slice(1, None) for _ in shape)]


def batch_of(triton, kv_cache=None, cache_slots=()):
    return SimpleNamespace(triton=triton, kv_cache=kv_cache, cache_slots=cache_slots)


def assert_rounds_to(ours, exact, dtype):
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    size = exact.nan_to_num().square().mean().sqrt().item() if exact.numel() else 0
    torch.testing.assert_close(ours.float(), exact, atol=tolerance * size, rtol=tolerance, equal_nan=True)


def check(function, *inputs):
    """`function(batch, *inputs)` on Triton equals it on PyTorch in fp32: its outputs, and the inputs' gradients."""
    dtype, results = inputs[0].dtype, []
    for triton in (True, False):
        leaves = [(x if triton else x.float()).detach().requires_grad_() for x in inputs]
        outputs = function(batch_of(triton), *leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        assert all(y.dtype == leaves[0].dtype for y in outputs if y.ndim)
        torch.manual_seed(1)
        upstream = [random(*y.shape, dtype=dtype).to(y.dtype) for y in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    for ours, exact in zip(*results, strict=True):
        assert_rounds_to(ours, exact, dtype)


def norm_with(weight, plus_one=False):
    norm = Norm(tiny_config(norm_plus_one=plus_one, norm_eps=0.1), len(weight))
    del norm.weight
    norm.weight = weight
    return norm


@each_dtype
@pytest.mark.parametrize(
    ("shape", "plus_one"), [((19, 40), False), ((5, 7, 24), True), ((6, 1100), True), ((0, 40), False)]
)
def test_norm(shape, plus_one, dtype):
    x, change, weight = random(*shape, dtype=dtype), random(*shape, dtype=dtype), random(shape[-1])
    check(lambda batch, x, w: norm_with(w, plus_one)(x, batch), x, weight.to(dtype))
    check(lambda batch, x, change, w: add_and_norm(x, change, norm_with(w, plus_one), batch), x, change, weight)
    check(lambda batch, x: norm_with(weight, plus_one)(x, batch), x)  # a frozen weight


ROPES = pytest.mark.parametrize(
    ("n", "heads", "size", "pairs", "interleaved"),
    [(3, 7, 24, 12, False), (3, 2, 24, 5, True), (2, 18, 80, 10, False), (3, 2, 16, 0, False), (0, 2, 8, 4, True)],
)


def rope_inputs(n, heads, size, pairs, dtype):
    """q, k and v with `heads` query heads to each of two groups, and the tables."""
    rope = (random(n, 1, pairs, dtype=dtype), random(n, 1, pairs, dtype=dtype)) if pairs else None
    return random(n, 2 * heads + 4, size, dtype=dtype).split([2 * heads, 2, 2], dim=1), rope


@each_dtype
@ROPES
def test_rope(n, heads, size, pairs, interleaved, dtype):
    qkv, rope = rope_inputs(n, heads, size, pairs, dtype)
    check(lambda batch, *qkv: rotate_and_cache(*qkv, rope, interleaved, 0, batch), *qkv)


@each_dtype
@ROPES
def test_cache_write(n, heads, size, pairs, interleaved, dtype):
    qkv, rope = rope_inputs(n, heads, size, pairs, dtype)
    slots, results = tuple(torch.tensor([[2, 0, 2], [4, 1, 0]], device=DEVICE)[:, :n]), []
    for triton, precision in ((True, dtype), (False, torch.float32)):
        cache = KVCache(*([random(3, 2, 5, size, dtype=precision).fill_(torch.nan)] for _ in "kv"))
        q, k, v = rotate_and_cache(
            *(x.to(precision) for x in qkv), rope, interleaved, 0, batch_of(triton, cache, slots)
        )
        assert k is cache.k[0] and v is cache.v[0]
        results.append((q, k, v))
    for ours, exact in zip(*results, strict=True):
        assert_rounds_to(ours, exact, dtype)


def test_a_slot_outside_the_cache_writes_nothing():
    qkv, rope = rope_inputs(4, 1, 8, 4, torch.float32)
    memory = torch.zeros(2, 4, 2, 5, 8, device=DEVICE)
    slots = tuple(torch.tensor([[-1, 2, 0, 1], [0, 0, 5, -1]], device=DEVICE))
    kernels.rotate_and_cache(*qkv, rope, False, tuple(memory[:, 1:3]), slots)
    assert not memory.any()


def test_a_gradient_through_the_cache_is_refused():
    model = tiny_gpt("triton", n_layer=1).requires_grad_()
    logits = model(torch.tensor([[3]], device=DEVICE), kv_cache=model.make_kv_cache(1, 4))
    with pytest.raises(Exception, match="cache"):
        logits.sum().backward()


@each_dtype
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gated_activation(name, dtype):
    for n, size in ((19, 52), (2, 1100), (0, 52)):
        check(lambda batch, x: gated_activation(x, name, batch), random(n, 2 * size, dtype=dtype).mul_(3))


def head_loss(batch, x, weight, bias, targets, softcap=None):
    if batch.triton:
        return kernels.linear_cross_entropy(x, weight, bias, targets, softcap, chunk_size=3)
    return F.cross_entropy(soft_cap(F.linear(x, weight, bias), softcap), targets, reduction="sum")


@each_dtype
@pytest.mark.parametrize(("n", "vocab", "softcap"), [(7, 61, None), (4, 8300, 2.0), (0, 61, None)])
def test_cross_entropy(n, vocab, softcap, dtype):
    # On a coarse grid, the logits are exact in every dtype.
    x, weight, bias = (random(*shape).mul_(2).round_().div_(4) for shape in ((n, 12), (vocab, 12), (vocab,)))
    x, targets = x.to(dtype), torch.randint(vocab, (n,), device=DEVICE)
    check(lambda batch, *inputs: head_loss(batch, *inputs, targets, softcap), x, weight, bias)
    check(lambda batch, x: head_loss(batch, x, weight, None, targets, softcap), x)  # a frozen head


def test_cross_entropy_keeps_the_gradient_of_unlikely_tokens_in_fp16():
    x, weight = torch.ones(1, 1, device=DEVICE).half(), torch.tensor([[0.0], [-18.0]], device=DEVICE).requires_grad_()
    head_loss(batch_of(True), x, weight, None, torch.tensor([0], device=DEVICE)).backward()
    assert weight.grad[1].item() == pytest.approx(np.exp(-18), rel=1e-3)


def loss_and_gradients(model, path):
    model.kernels, ids = path, np.arange(3, 12)
    loss = Loss(model)(*Pack.of([(ids, ids > 5), (ids[:4], ids[:4] > 0)], DEVICE))
    return loss, torch.autograd.grad(loss / 7, list(model.parameters()))


def test_a_model_trains_alike_on_both_paths_and_under_autocast():
    changes = {"qk_norm": "head", "tie_embeddings": True, "logit_softcap": 3.0, "lm_head_bias": True}
    model = tiny_gpt(n_layer=1, **changes).requires_grad_()
    expected = loss_and_gradients(model, "torch")
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("the kernel makes the logits"))
    assert_close(loss_and_gradients(model, "triton"), expected)

    model.activation = model.activation.half()  # the weights stay fp32
    with torch.autocast(DEVICE, torch.float16):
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

    x, weight, ints = empty(n, n_embd), empty(n_embd, dtype=torch.float32), empty(n, dtype=torch.int64)
    q, k, v = empty(n, 48, head_size).split([32, 8, 8], dim=1)
    rope, cache = (empty(n, 1, head_size // 2).detach(),) * 2, (empty(n, 8, n + 1, head_size),) * 2
    kernels.rotate_and_cache(q, k, v, rope, interleaved, cache, (ints, ints))
    outputs = [
        kernels.rms_norm(q, weight[:head_size].detach(), 1e-5, True),
        *kernels.add_rms_norm(x, x, weight, 1e-5, False),
        *kernels.rotate_and_cache(q, k, v, rope, interleaved, None, ()),
        kernels.gated_activation(empty(n, 2 * mlp_size), activation),
        kernels.linear_cross_entropy(x, empty(128256, n_embd), None, ints, softcap, 1024),
    ]
    torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])


@pytest.mark.parametrize(
    ("target", "lengths", "shape"),
    [
        ("sm_80", [5], (2048, 64, 8192, torch.float16, True, "gelu_tanh", 30.0)),
        ("sm_89", [5], (8192, 256, 14336, torch.float32, False, "gelu")),
        ("sm_90", [1, 2, 15, 16, 17, 32, 40, 1000], (4096, 128, 14336, torch.bfloat16)),
        ("sm_90", [5], (2048, 64, 8192, torch.bfloat16)),
    ],
)
def test_each_compiles_once_with_wide_loads_and_no_spills(target, lengths, shape):
    with compile_for(target) as launches:
        for n in lengths:
            run_all(n, *shape)
    distinct = {launch.compiled.hash: launch for launch in launches}.values()
    assert len(distinct) == len(launches) // len(lengths) == 10
    for launch in distinct:
        assert target != "sm_90" or launch.spills == 0, launch.name
        assert "ld.global.v4" in launch.ptx, launch.name
