"""Weights that come quantised have the values that their own libraries give them, and keep them."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from tiny import DEVICE, assert_close, load, save_model
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from litmodel import LitModelError, use_kernels
from litmodel.checkpoint.quantized import read_format
from litmodel.quantize import ActOrder, Float8, concatenate, input_gradient, quantized_linear

with safe_open(Path(__file__).parent / "packed/layers.safetensors", "pt") as file:
    CONFIGS = json.loads(file.metadata()["configs"])
    PACKED = {name: file.get_tensor(name) for name in list(file.keys())}

ACT_ORDER = "auto_gptq act-order"
NAMES = [*CONFIGS, "fp8 blocks", "fp8 ragged blocks", "fp8 one scale", "mxfp4"]
ONE_OF_EACH = ["autoawq", "gptqmodel v1, 8 bits, act-order", "fp8 ragged blocks", "mxfp4"]


def fp8(*shape):
    return torch.randn(shape).mul(100).clamp(-448, 448).to(torch.float8_e4m3fn)


def stored(name):
    """Its quantization_config, its tensors by suffix, and W as its own library unpacks it."""
    if name in CONFIGS:
        tensors = {key.removeprefix(name): x.clone() for key, x in PACKED.items() if key.startswith(f"{name}.")}
        return CONFIGS[name], tensors, tensors.pop(".unpacked")
    if name == "mxfp4":
        blocks, scales = torch.randint(256, (2, 10, 2, 16)).byte(), torch.randint(120, 126, (2, 10, 2)).byte()
        weight = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[1].T
        return {"quant_method": "mxfp4"}, {"_blocks": blocks[1], "_scales": scales[1]}, weight
    if name == "fp8 ragged blocks":
        block, codes, scales = [4, 32], fp8(10, 72), torch.rand(3, 3) / 300
        weight = _dequantize_fp8_weight(codes, scales, block, torch.float32)
    else:
        block = [4, 32] if name == "fp8 blocks" else None
        codes, scales = fp8(12, 64), (torch.rand((3, 2) if block else ()) / 300).bfloat16()
        weight = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"quant_method": "fp8", "weight_block_size": block}, {".weight": codes, ".weight_scale_inv": scales}, weight


def read(name):
    config, tensors, _ = stored(name)
    return read_format(config).read(tensors).to(DEVICE)


@contextmanager
def only(kernels):
    """Within it, these kernels do every product, and none falls back."""
    before = quantized_linear.calls + input_gradient.calls
    with use_kernels(kernels):
        yield
    assert set(quantized_linear.calls + input_gradient.calls - before) == {kernels}


@pytest.mark.parametrize("name", NAMES)
def test_equals_its_own_library_in_the_bytes_foretold(name):
    config, tensors, expected = stored(name)
    format = read_format(config)
    weight = format.read(tensors)
    assert format.matrix_shape(tensors[format.suffixes[0]].shape) == expected.shape
    for tensor in tensors.values():  # it must not be a view of the file
        tensor.zero_()
    assert torch.equal(weight.dequantize(expected.dtype), expected)
    held = sum(x.untyped_storage().nbytes() for name, x in weight.named_buffers() if name != "order")
    assert held == format.n_bytes(*expected.shape)

    before = weight.dequantize()
    for dtype in (torch.float16, torch.bfloat16):
        assert torch.equal(weight.to(dtype).dequantize(), before)


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
@torch.no_grad()
def test_every_code_and_exponent_is_exact(format, kernels):
    if format == "fp8":
        codes = torch.tensor([code for code in range(256) if code & 127 != 127]).byte().view(torch.float8_e4m3fn)
        tensors = {".weight": codes[:, None].expand(-1, 4), ".weight_scale_inv": torch.tensor(1.0)}
        config, expected = {"quant_method": "fp8", "weight_block_size": None}, tensors[".weight"].float()
    else:
        blocks, scales = (torch.arange(16) * 17).byte().expand(1, 253, 1, 16), torch.arange(253).byte()[None, :, None]
        config, tensors = {"quant_method": "mxfp4"}, {"_blocks": blocks[0], "_scales": scales[0]}
        expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float64)[0].T.float()
    weight, expected = read_format(config).read(tensors).to(DEVICE), expected.to(DEVICE)
    with only(kernels):
        assert torch.equal(input_gradient(torch.eye(len(expected), device=DEVICE), weight), expected)
        if format == "fp8":  # one row has a decoder of its own
            assert torch.equal(weight(torch.ones(1, 4, device=DEVICE), None)[0], expected.sum(1))


def assert_acts_as(weight, dense):
    x = torch.randn(5, weight.in_features, device=DEVICE, requires_grad=True)
    bias = torch.randn(weight.out_features, device=DEVICE, requires_grad=True)
    y, expected = weight(x, bias), F.linear(x, dense, bias)
    assert_close(y, expected)
    dy = torch.randn_like(y)
    assert_close(torch.autograd.grad(y, (x, bias), dy), torch.autograd.grad(expected, (x, bias), dy))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_forward_and_backward_pass_the_check_on_first_use(name, kernels, first_use):
    weight = read(name)
    with only(kernels):
        assert_acts_as(weight, weight.dequantize())


def test_a_second_derivative(kernels):
    weight, x = read("autoawq"), torch.randn(5, 64, device=DEVICE, requires_grad=True)

    def second(y):
        (dx,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.sum(), x)

    with use_kernels(kernels):
        assert_close(second(weight(x, None)), second(x @ weight.dequantize().T))


def test_a_subclass_is_not_left_to_the_kernels(kernels):
    class Doubled(Float8):
        def dequantize(self, dtype=torch.float32):
            return 2 * super().dequantize(dtype)

    weight = read("fp8 blocks")
    with use_kernels(kernels):
        assert_acts_as(Doubled(*weight.operands()), 2 * weight.dequantize())


def with_other_groups():
    config, tensors, _ = stored(ACT_ORDER)
    return read_format(config).read(tensors | {".g_idx": tensors[".g_idx"].roll(1)}).to(DEVICE)


@pytest.mark.parametrize(
    ("make_parts", "n_matmuls"),
    [
        (lambda: [read("fp8 ragged blocks"), read("fp8 ragged blocks")], 1),
        (lambda: [read("fp8 one scale") for _ in range(3)], 1),
        (lambda: [read("mxfp4"), read("mxfp4")], 1),
        (lambda: [read(ACT_ORDER), read(ACT_ORDER).select_rows(slice(1, None, 2))], 1),
        (lambda: [read(ACT_ORDER), with_other_groups()], 2),
        (lambda: [read("autoawq"), read("fp8 blocks"), read(ACT_ORDER)], 3),
    ],
    ids=["blocks that do not line up", "a scale each", "mxfp4", "one order", "two orders", "three formats"],
)
def test_fusing_and_picking_rows_changes_no_value(make_parts, n_matmuls):
    parts = make_parts()
    fused, dense = concatenate(parts), torch.cat([part.dequantize() for part in parts])
    assert sum(name.endswith("codes") for name, _ in fused.named_buffers()) == n_matmuls
    shuffled = torch.randperm(len(dense))
    for rows in (slice(None), slice(1, None, 2), slice(3), shuffled):
        picked = fused.select_rows(rows)
        assert torch.equal(picked.dequantize(), dense[rows])
        assert_acts_as(picked, dense[rows])
    assert torch.equal(picked.select_rows(shuffled.argsort()).dequantize(), dense)


@torch.no_grad()
def test_a_replayed_step_reorders_each_new_input(tmp_path):
    folder = save_model("llama", tmp_path, hidden_size=64, num_attention_heads=4, intermediate_size=32)
    ours, dense = load(folder, kernels="auto"), load(folder, kernels="torch")
    for block, plain in zip(ours.model.blocks, dense.model.blocks, strict=True):
        block.mlp.gate_up.quantized = concatenate([read(ACT_ORDER), with_other_groups()])
        plain.mlp.gate_up.weight.copy_(block.mlp.gate_up.quantized.dequantize())
    reply, expected = (llm.generate("Hello", max_new_tokens=12, temperature=0) for llm in (ours, dense))
    assert reply.text == expected.text
    assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-5)


def test_inputs_are_reordered_only_where_they_must_be():
    assert isinstance(read(ACT_ORDER), ActOrder) and not isinstance(read("gptqmodel v1"), ActOrder)


def test_rules_that_only_leave_layers_unquantised_are_taken():
    plain = {"quant_method": "gptq"}
    found = read_format(plain | {"dynamic": {"-:.*attn.*": {}, "+:.*mlp.*": {}}})
    assert (type(found), vars(found)) == (type(read_format(plain)), vars(read_format(plain)))


def test_which_layers_are_quantised():
    names = {"a.weight", "a.weight_scale_inv", "b.weight"}
    assert [read_format({"quant_method": "fp8"}).stores(layer, names) for layer in "ab"] == [True, False]


@pytest.mark.parametrize(
    ("method", "key", "value"),
    [
        ("", "quant_method", "bitsandbytes"),
        ("", "quant_method", "compressed-tensors"),
        ("fp8", "fmt", "e5m2"),
        ("fp8", "weight_block_size", [128, 16]),
        ("fp8", "weight_block_size", 128),
        ("awq", "version", "gemv"),
        ("awq", "zero_point", False),
        ("awq", "bits", 8),
        ("awq", "backend", "llm-awq"),
        ("gptq", "bits", 3),
        ("gptq", "group_size", 16),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "pack_dtype", "int16"),
        ("gptq", "dynamic", {"+:.*mlp.*": {"bits": 8}}),
        ("gptq", "rotation", "hadamard"),
    ],
)
def test_other_settings_are_refused_by_name(method, key, value):
    with pytest.raises(LitModelError) as raised:
        read_format({"quant_method": method} | {key: value})
    assert f"{key} {value!r}" in str(raised.value)


@pytest.mark.parametrize(
    ("name", "suffix", "damage", "cause"),
    [
        ("autoawq", ".qzeros", None, "lack layer.qzeros"),
        ("autoawq", ".scales", lambda x: x[:1], r"layer.scales has the shape \(1, 32\)"),
        ("autoawq", ".scales", lambda x: x.float() / 3, "would have to round"),
        (ACT_ORDER, ".g_idx", None, "layer.g_idx is missing"),
        (ACT_ORDER, ".g_idx", torch.zeros_like, "32 inputs in each group"),
        ("fp8 blocks", ".weight", lambda x: x.to(torch.float8_e5m2), "stored as torch.float8_e5m2"),
        ("fp8 blocks", ".weight", lambda x: (x.float() * torch.nan).to(x.dtype), "layer.weight holds NaN"),
        ("fp8 one scale", ".weight_scale_inv", lambda x: x.repeat(12), r"has the shape \(12,\)"),
        ("mxfp4", "_scales", lambda x: x | 255, "layer_scales holds NaN"),
        ("mxfp4", "_blocks", lambda x: x[None], "not one matrix's"),
    ],
)
def test_damaged_tensors_are_named(name, suffix, damage, cause):
    config, tensors, _ = stored(name)
    tensor = tensors.pop(suffix)
    with pytest.raises(LitModelError, match=cause):
        read_format(config).read(tensors | ({suffix: damage(tensor)} if damage else {}), "layer")
