"""LoRA, Adapter and Adapter v2."""

import copy

import pytest
import torch
import torch.nn.functional as F
from tiny import DEVICE, assert_close, in_chunks, randomise, tiny_config, tiny_gpt, tokens

from litmodel import GPT, LitModelError, adapter, adapter_v2, lora, model

each_method = pytest.mark.parametrize("method", [lora, adapter, adapter_v2], ids=lambda module: module.__name__)


def build(method, **changes):
    return method.GPT(method.Config(**vars(tiny_config()) | changes)).to(DEVICE).eval()


@each_method
def test_each_starts_out_as_its_base_and_keeps_the_names_of_its_weights(method):
    base, subclass, idx = tiny_gpt(), build(method), tokens(2, 9)
    added, unexpected = subclass.load_state_dict(base.state_dict(), strict=False)
    assert added and not unexpected
    assert all(subclass.is_trainable(name) for name in added)
    assert_close(subclass(idx), base(idx))


@each_method
@torch.no_grad()
def test_cached_equals_uncached(method, kernels):
    subclass, idx = randomise(build(method, sliding_window=4)), tokens(2, 8)
    subclass.kernels = "torch"
    expected = subclass(idx)
    subclass.kernels = kernels
    assert_close(in_chunks(subclass, idx, [5, 2, 1]), expected)


@each_method
def test_gradients_are_the_same_through_the_triton_kernels(method):
    pytest.importorskip("triton")
    subclass, idx, gradients = randomise(build(method)), tokens(1, 12), []
    trained = [parameter for name, parameter in subclass.named_parameters() if subclass.is_trainable(name)]
    for subclass.kernels in ("torch", "triton"):
        logits = subclass(idx, cu_seqlens=torch.tensor([0, 5, 12], device=DEVICE))
        gradients.append(torch.autograd.grad(F.cross_entropy(logits[0], idx[0]), trained))
    assert_close(*gradients)


@each_method
def test_a_change_to_the_base_attention_reaches_each(method, monkeypatch):
    base, subclass, idx = tiny_gpt(), build(method), tokens(2, 9)
    subclass.load_state_dict(base.state_dict(), strict=False)
    before, attend = base(idx), model.Attention.attend
    monkeypatch.setattr(model.Attention, "attend", lambda self, q, k, v, batch: attend(self, 3 * q, k, -v, batch))
    assert not torch.allclose(base(idx), before, atol=0.01)
    assert_close(subclass(idx), base(idx))


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("query", {"attn.qkv.lora_A.query"}),
        ("key", {"attn.qkv.lora_A.key"}),
        ("value", {"attn.qkv.lora_A.value"}),
        ("projection", {"attn.proj.lora_A.projection"}),
        ("mlp", {"mlp.gate_up.lora_A.gate", "mlp.gate_up.lora_A.up", "mlp.down.lora_A.down"}),
        ("head", {"lm_head.lora_A.head"}),
    ],
)
def test_each_lora_switch_adapts_only_its_own_target(target, expected):
    switches = {f"lora_{name}": name == target for name in ("query", "key", "value", "projection", "mlp", "head")}
    names = [name for name, _ in build(lora, n_layer=1, **switches).named_parameters() if "lora_A" in name]
    assert {name.removeprefix("blocks.0.") for name in names} == expected


@pytest.mark.parametrize(("rslora", "scale"), [(False, 6 / 4), (True, 6 / 2)])
@torch.no_grad()
def test_merging_adds_the_scaled_product_and_keeps_the_logits(rslora, scale):
    settings = {"lora_r": 4, "lora_alpha": 6, "lora_rslora": rslora, "lora_key": False, "lora_head": True}
    subclass, idx = randomise(build(lora, tie_embeddings=True, **settings)), tokens(2, 9)
    expected, qkv = subclass(idx), copy.deepcopy(subclass.blocks[0].attn.qkv)
    subclass.merge()
    change = subclass.blocks[0].attn.qkv.weight - qkv.weight
    assert_close(change[qkv.parts["value"]], scale * qkv.lora_B["value"] @ qkv.lora_A["value"])
    assert not change[qkv.parts["key"]].any()

    plain = GPT(subclass.config).to(DEVICE)
    plain.load_state_dict(subclass.state_dict())
    assert_close(subclass(idx), expected)
    assert_close(plain(idx), expected)


def test_lora_dropout_acts_only_in_training():
    subclass, idx = randomise(build(lora, lora_dropout=0.5)), tokens(1, 5)
    assert torch.equal(subclass(idx), subclass(idx))
    assert not torch.equal(subclass.train()(idx), subclass(idx))


def by_the_papers(w, ids, v2):
    """The tiny model with an adapter from layer 1 on, a head at a time, sharing no code with litmodel.

    LLaMA-Adapter, equations 2 to 8: the prompt's keys and values go before the tokens', the two parts of the scores get
    separate softmaxes, and the prompt's is scaled by the gate. V2, equation 1: y = s * (W x + b).
    """

    def linear(x, name):
        y = x @ w[f"{name}.weight"].T
        return w[f"{name}.adapter_scale"] * (y + w[f"{name}.adapter_bias"]) if v2 else y

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * w[f"{name}.weight"]

    def rotate(x):
        angle = torch.arange(len(x))[:, None] * 10000 ** (-torch.arange(12, dtype=torch.float64) / 12)
        turned = torch.complex(x[:, :12], x[:, 12:]) * torch.exp(1j * angle)
        return torch.cat([turned.real, turned.imag], dim=1)

    x, causal = w["wte.weight"][ids], torch.full((len(ids),) * 2, -torch.inf).triu(1)
    for layer in ("blocks.0", "blocks.1"):
        own, heads = linear(norm(x, f"{layer}.norm_1"), f"{layer}.attn.qkv").split(24, dim=1), []
        for h in range(4):
            q, k, v = rotate(own[h]), rotate(own[4 + h // 2]), own[6 + h // 2]
            scores = (q @ k.T / 24**0.5 + causal).softmax(1)
            if layer == "blocks.1":
                prompt = linear(w[f"{layer}.attn.adapter_prompt"], f"{layer}.attn.qkv").split(24, dim=1)
                gated = (q @ prompt[4 + h // 2].T / 24**0.5).softmax(1) * w[f"{layer}.attn.adapter_gate"][h].tanh()
                scores, v = torch.cat([gated, scores], dim=1), torch.cat([prompt[6 + h // 2], v])
            heads.append(scores @ v)
        x = x + linear(torch.cat(heads, dim=1), f"{layer}.attn.proj")
        gate, up = linear(norm(x, f"{layer}.norm_2"), f"{layer}.mlp.gate_up").split(52, dim=1)
        x = x + linear(gate * gate.sigmoid() * up, f"{layer}.mlp.down")
    return linear(norm(x, "ln_f"), "lm_head")


@pytest.mark.parametrize("method", [adapter, adapter_v2])
@torch.no_grad()
def test_the_adapters_follow_their_papers(method):
    subclass, idx = randomise(build(method, adapter_start_layer=1)), tokens(1, 9)
    for name, parameter in subclass.named_parameters():
        if "adapter_scale" in name or "adapter_gate" in name or "adapter_prompt" in name:
            parameter.normal_(0.8, 0.4)  # large enough to matter
    weights = {name: tensor.double().cpu() for name, tensor in subclass.state_dict().items()}
    assert_close(subclass(idx)[0].cpu(), by_the_papers(weights, idx[0].cpu(), method is adapter_v2).float())


@pytest.mark.parametrize(
    ("method", "change"),
    [
        (lora, {"lora_r": 0}),
        (lora, {"lora_dropout": 1.0}),
        (lora, {"lora_alpha": -1}),
        (adapter, {"adapter_start_layer": 2}),
    ],
)
def test_a_bad_setting_is_named(method, change):
    with pytest.raises(LitModelError, match=next(iter(change))):
        build(method, **change)
