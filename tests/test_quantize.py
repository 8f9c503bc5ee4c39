"""Quantised linears: how near they are, how small, and that they behave as a frozen nn.Linear would."""

import pytest
import torch
import torch.nn.functional as F
from tiny import DEVICE, assert_close, load, tiny_gpt, tokens

from litmodel import LitModelError, model, use_kernels
from litmodel.quantize import MODES, quantize_linear, quantized_bytes, quantized_linear

SHAPES = [(100, 72), (72, 100), (5, 261), (128, 96)]
each_mode = pytest.mark.parametrize("mode", MODES)


def quantized(weight, mode):
    linear = model.Linear(weight.size(1), {"all": weight.size(0)}, bias=False)
    linear.weight = torch.nn.Parameter(weight)
    quantize_linear(linear, mode)
    assert not list(linear.parameters())
    return linear.quantized


def block_linears(gpt):
    return [module for module in gpt.modules() if isinstance(module, model.Linear) and module is not gpt.lm_head]


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


@pytest.mark.parametrize("shape", SHAPES)
def test_int8_is_within_half_a_step(shape):
    w = randn(*shape) * randn(shape[0], 1).exp()
    step = w.abs().amax(1, keepdim=True) / 127
    assert ((quantized(w, "int8").dequantize() - w).abs() <= step / 2 * (1 + 2**-7)).all()  # the scale is bf16


@pytest.mark.parametrize("shape", [(100, 72), (72, 100), (99, 261), (128, 96)])
def test_int4_beats_plain_rounding(shape):
    w, plain = randn(*shape) + 1, []
    for group in w.split(32, dim=1):
        least, greatest = group.aminmax(dim=1, keepdim=True)
        step = (greatest - least) / 15
        plain.append(((group - least) / step).round() * step + least)
    assert F.mse_loss(quantized(w, "int4").dequantize(), w) < 0.95 * F.mse_loss(torch.cat(plain, dim=1), w)


def test_int4_favours_columns_of_small_weights():
    w = randn(256, 64)
    w[:, ::32] /= 4
    error = (quantized(w, "int4").dequantize() - w).square()
    assert error[:, ::32].mean() < error[:, 1::32].mean() / 2


@each_mode
@pytest.mark.parametrize("value", [0.0, -0.37, 1e-9, 1e9])
def test_constant_weights(mode, value):
    w = torch.full((3, 72), value, device=DEVICE)
    torch.testing.assert_close(quantized(w, mode).dequantize(), w, atol=0, rtol=2**-7)


@each_mode
def test_a_range_that_overflows_fp16(mode):
    w = torch.tensor([-6e4, 6e4], dtype=torch.float16, device=DEVICE).repeat(2, 36)
    torch.testing.assert_close(quantized(w, mode).half().dequantize(torch.float16), w, atol=0, rtol=2**-6)


@pytest.mark.parametrize(("mode", "share"), [("int8", 0.27), ("int4", 0.17)])
@pytest.mark.parametrize("shape", SHAPES)
def test_size(mode, share, shape):
    held = sum(buffer.untyped_storage().nbytes() for buffer in quantized(randn(*shape), mode).buffers())
    assert held == quantized_bytes(*shape, mode) <= share * 4 * shape[0] * shape[1]


def test_an_unknown_mode():
    with pytest.raises(LitModelError, match="int8 or int4, not 'q4_0'"):
        quantized(randn(4, 4), "q4_0")


@each_mode
def test_survives_a_move(mode):
    weight = quantized(torch.randn(128, 96), mode)
    before = weight.dequantize()
    for target in (torch.float16, DEVICE, torch.bfloat16, torch.float32, "cpu"):
        assert torch.equal(weight.to(target).dequantize().cpu(), before)


@each_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [*SHAPES, (7, 16), (33, 48), (96, 32), (192, 576)])
@torch.no_grad()
def test_every_cpu_route(mode, dtype, shape):
    weight, bias = quantized(torch.randn(shape) / shape[1] ** 0.5, mode), torch.randn(shape[0]).to(dtype)
    for rows in (0, 1, 2, 3, 4, 5, 32, 128, 129):
        x = torch.randn(rows, shape[1] + 1).to(dtype)[:, 1:]  # strided, and at an odd address
        expected = F.linear(x.float(), weight.dequantize(), bias.float()).to(dtype)
        before = quantized_linear.calls["native"]
        with use_kernels("native"):
            y = weight(x, bias)
        assert quantized_linear.calls["native"] == before + 1
        torch.testing.assert_close(y, expected, atol=2**-13, rtol=torch.finfo(dtype).eps)


@each_mode
def test_gradients_with_nothing_saved(mode, kernels):
    weight, dy, saved = quantized(randn(64, 96) / 10, mode), randn(5, 64), []
    inputs = x, bias = randn(5, 96).requires_grad_(), randn(64).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None), use_kernels(kernels):
        y = weight(x, bias)
    assert not saved
    assert not any(isinstance(value, torch.Tensor) for value in vars(y.grad_fn).values())
    expected = F.linear(x, weight.dequantize(), bias)
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y, inputs, dy), torch.autograd.grad(expected, inputs, dy))


@each_mode
def test_autocast(mode):
    weight, x, bias = quantized(randn(64, 96), mode), randn(5, 96).requires_grad_(), randn(64)
    with torch.autocast(DEVICE, torch.bfloat16), use_kernels("torch"):
        y, expected = weight(x, bias), F.linear(x, weight.dequantize(), bias)
    torch.testing.assert_close(y, expected)
    dy = torch.randn_like(y)
    torch.testing.assert_close(torch.autograd.grad(y, x, dy), torch.autograd.grad(expected, x, dy))


@each_mode
@torch.no_grad()
def test_a_model_equals_one_with_the_dequantised_weights(mode, kernels):
    ours, reference, idx = tiny_gpt(kernels), tiny_gpt(), tokens(2, 17)
    reference.load_state_dict(ours.state_dict())
    for linear, plain in zip(block_linears(ours), block_linears(reference), strict=True):
        quantize_linear(linear, mode)
        plain.weight.copy_(linear.quantized.dequantize())
    assert_close(ours(idx), reference(idx))


PROSE = (
    "The town grew up where the river could first be crossed on foot. For three hundred years its people lived by "
    "selling wool, and the large stone church on the hill was paid for by merchants who wanted to be remembered. When "
    "the railway came, it passed ten miles to the north, and trade went with it. Young people left for the cities, the "
    "market closed, and grass grew between the stones of the square. This turned out to be a kind of good fortune. "
    "Because nobody had the money to build anything new, nothing old was pulled down, and today visitors come from all "
    "over the world to walk along streets that have hardly changed.\n\n"
    "Bread needs only four things: flour, water, salt and yeast. When flour is mixed with water, its proteins join to "
    "form a net, and kneading makes that net stronger. The yeast feeds on sugars in the dough and gives off a gas, "
    "which is trapped in thousands of small bubbles. In a warm kitchen the dough will double in size in about an hour, "
    "but many bakers prefer to leave it somewhere cold overnight, because a slow rise gives a better flavour. In the "
    "oven the bubbles expand, the yeast dies, and the crust turns brown.\n\n"
    "Anna found the letter on a Tuesday, at the back of a drawer that she had meant to empty for years. She knew the "
    "handwriting at once. She made a cup of tea, sat down by the window, and read it twice. Then she picked up the "
    "telephone and called her brother, who had not heard her voice since their mother died."
)


@pytest.mark.real
@pytest.mark.parametrize(("mode", "limit"), [(None, 2e-4), ("int8", 0.006), ("int4", 0.11), ("int4-rtn", 0.22)])
@torch.no_grad()
def test_kl_from_the_whole_model(mode, limit):
    """As the commands load it. For int4, the limit is half of the KL of llama.cpp's Q4_0."""
    options = {"kernels": "auto", "weight_dtype": "auto", "device": "cpu"}
    whole = load("HuggingFaceTB/SmolLM2-135M-Instruct", **options)
    llm = load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize=mode, quantize_head=True, precision=None, **options)
    exact, ours = (each.logits([whole.tokenizer.encode(PROSE)])[0].log_softmax(dim=-1) for each in (whole, llm))
    kl = F.kl_div(ours, exact, reduction="batchmean", log_target=True)
    print(f"{mode}: {kl:.2g} nats")
    assert kl < limit
