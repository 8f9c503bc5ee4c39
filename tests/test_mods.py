"""Models with a score_mod, a mask_mod and TokenValues, against transformers under an explicit mask."""

import math

import pytest
import torch
import torch.nn.functional as F
from answered import answered_by
from forgetting import Mine
from tiny import (
    DEVICE,
    VOCAB,
    assert_close,
    in_chunks,
    load,
    oracle,
    randomise,
    save_model,
    tiny_config,
    tiny_gpt,
    tokens,
)

from litmodel import GPT, LLM, LitModelError, TokenValues
from litmodel.kernels.ragged import batch_of
from litmodel.model import Attention, attention


def mine_and_theirs(folder):
    """transformers is given each layer's bias as its mask, made by the paper's formula from the same gates."""
    stock, theirs = load(folder).model, oracle(folder)
    ours = randomise(Mine(stock.config)).to(DEVICE)
    ours.load_state_dict(stock.state_dict(), strict=False)

    def with_bias(module, args, kwargs):
        block = ours.blocks[module.layer_idx]
        log_f = F.logsigmoid(block.attn.gate(kwargs["hidden_states"]) + 2).transpose(1, 2)  # (B, n_head, T)
        i = torch.arange(log_f.size(2), device=DEVICE)
        is_between = (i[None, :, None] < i) & (i <= i[:, None, None])  # j < l <= i
        bias = torch.einsum("bhl,ijl->bhij", log_f, is_between.float())
        distance = i[:, None] - i
        hidden = (distance < 0) | (distance % 5 == 3) | (distance >= (block.attn.window or math.inf))
        return args, kwargs | {"attention_mask": bias.masked_fill(hidden, -math.inf)}

    for layer in theirs.model.layers:
        layer.self_attn.register_forward_pre_hook(with_bias, with_kwargs=True)
    return ours, theirs


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """It has a window and a soft cap, which the mods come on top of."""
    return save_model("gemma2", tmp_path_factory.mktemp("gemma"))


def test_logits_and_gradients_equal_transformers(gemma, kernels, unchecked):
    ours, theirs = mine_and_theirs(gemma)
    ours.kernels, idx = kernels, tokens(2, 13, vocab=VOCAB)
    with answered_by(kernels, attention):
        logits = ours(idx)
    expected = theirs(idx).logits
    assert_close(logits, expected)
    gates = [parameter for name, parameter in ours.named_parameters() if ".attn.gate." in name]
    dy = torch.randn_like(logits)
    for pair in zip(*(torch.autograd.grad(y, gates, dy) for y in (logits, expected)), strict=True):
        assert pair[1].abs().max() > 0.01
        assert_close(*pair)


@torch.no_grad()
def test_cached_and_packed_equal_transformers(llama, kernels, unchecked):
    ours, theirs = mine_and_theirs(llama)
    ours.kernels, idx = kernels, tokens(2, 16, vocab=VOCAB)
    expected = theirs(idx).logits
    with answered_by(kernels, attention):
        assert_close(in_chunks(ours, idx, [11, 1, 3, 1]), expected)
        packed = ours(torch.cat([idx[0, :5], idx[1]])[None], cu_seqlens=torch.tensor([0, 5, 21], device=DEVICE))
    assert_close(packed[0], torch.cat([expected[0, :5], expected[1]]))


@pytest.mark.parametrize("kernels", ["torch", "native"], indirect=True)
def test_the_engine_beams_and_guesses_keep_each_sequences_own_values(llama, kernels):
    ours, theirs = mine_and_theirs(llama)
    ours.kernels = kernels
    llm, start = LLM(ours.requires_grad_(False), None), tokens(35).tolist()  # two pages are shared
    prompts = [start + tokens(n).tolist() for n in (1, 9)] + [tokens(3).tolist()]
    options = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
    results = [
        *llm.generate_batch(prompts, **options),
        *llm.generate_batch(prompts, **options),
        llm.generate(start, **options),
    ]
    results.append(llm.generate(start, num_beams=3, max_new_tokens=6, ignore_eos=True))
    llm.frontend.draft = ours  # each guess is a row of its own, on its sequence's pages
    results += llm.generate_batch([start, start], **options)
    for prompt, result in zip([*prompts, *prompts, *[start] * 4], results, strict=True):
        idx = torch.tensor([prompt + result.tokens], device=DEVICE)
        with torch.no_grad():
            logprobs = theirs(idx).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert_close(
            torch.tensor(result.logprobs, device=DEVICE), logprobs.gather(1, idx[0, len(prompt) :, None])[:, 0]
        )


@pytest.mark.parametrize("kernels", ["torch", "native"], indirect=True)
def test_checkpointing_gives_the_same_gradients(kernels):
    model, idx, gradients = randomise(Mine(tiny_config())).to(DEVICE), tokens(2, 9), []
    model.kernels = kernels
    for model.activation_checkpointing in False, True:
        gradients.append(torch.autograd.grad(model(idx).square().mean(), list(model.parameters())))
    assert_close(*gradients)


@torch.no_grad()
def test_torch_compile_gives_the_same_logits():
    model, idx = randomise(Mine(tiny_config(n_layer=1))).to(DEVICE), tokens(1, 9)
    ragged = {"cu_seqlens": torch.tensor([0, 4, 9], device=DEVICE)}
    assert_close(torch.compile(model, backend="eager")(idx, **ragged), model(idx, **ragged))


@pytest.mark.parametrize("kernels", ["torch", "native"], indirect=True)
@torch.no_grad()
def test_a_mask_that_compares_its_indices_is_not_taken_for_none(kernels):
    model, idx = randomise(GPT(tiny_config())).to(DEVICE), tokens(1, 5)
    model.kernels, before = kernels, model(idx)
    model.blocks[0].attn.mask_mod = lambda b, h, q_idx, kv_idx: q_idx != kv_idx
    assert (model(idx) - before).abs().max() > 0.01


def test_misused_token_values_are_refused_by_name():
    model, idx = Mine(tiny_config()).to(DEVICE), tokens(1, 5)
    model.kernels = "torch"
    with pytest.raises(LitModelError, match="no place for TokenValues"):
        model(idx, kv_cache=GPT(tiny_config()).to(DEVICE).make_kv_cache(1, 9))
    model.blocks[0].attn.second = TokenValues(0, 1)
    with pytest.raises(LitModelError, match="Block 0 has 2 TokenValues"):
        model.make_kv_cache(1, 9)
    model.blocks[0].attn.decay.width = 3
    with pytest.raises(LitModelError, match=r"shape \(5, 3\), not \(5, 4\)"):
        model(idx)
    model.blocks[0].attn.forward = lambda x, batch: Attention.forward(model.blocks[0].attn, x, batch)
    with pytest.raises(LitModelError, match="attend with the batch that"):
        model(idx)


@torch.no_grad()
def test_latent_attention_obeys_a_mod():
    """With one layer, a query that sees only its own key gives what that token gives alone."""
    sizes = {"kv_latent_size": 12, "latent_key_size": 8, "latent_value_size": 8, "n_query_groups": 4}
    model, idx = tiny_gpt(n_layer=1, **sizes), tokens(1, 6)
    alone = model(idx.T).transpose(0, 1)
    model.blocks[0].attn.mask_mod = lambda b, h, q_idx, kv_idx: q_idx == kv_idx
    assert_close(model(idx), alone)
    assert_close(in_chunks(model, idx, [5, 1]), alone)


class Buckets(Attention):
    def __init__(self, gpt, layer):
        super().__init__(gpt, layer)
        self.bias = torch.nn.Embedding(4, gpt.config.n_head)

    def score_mod(self, score, b, h, q_idx, kv_idx):
        return score + self.bias((q_idx - kv_idx).clamp(max=3))[h]


class WithBuckets(GPT):
    def make_attention(self, layer):
        return Buckets(self, layer)


@pytest.mark.parametrize("kernels", ["torch", "native"], indirect=True)
@torch.no_grad()
def test_an_embedding_in_a_mod_stays_fp32_and_compiles_in_a_half_precision_model(llama, kernels, unchecked):
    layer = load(llama, model_class=WithBuckets, precision="bf16-true").model.blocks[0].attn
    q, k, v = torch.randn(3, 5, 6, 16, device=DEVICE)
    with answered_by(kernels, attention):
        y = layer.attend(q, k, v, batch_of(DEVICE, [5]))
    distance = torch.arange(5, device=DEVICE)[:, None] - torch.arange(5, device=DEVICE)
    bias = layer.bias.weight.T[:, distance.clamp(0, 3)].masked_fill(distance < 0, -math.inf)
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), bias, scale=layer.scale)
    assert_close(y, expected.transpose(0, 1))


@pytest.mark.parametrize("kernels", ["torch", "native"], indirect=True)
@torch.no_grad()
def test_token_values_before_a_sequence_are_zeros(kernels):
    model, idx = randomise(Mine(tiny_config(n_layer=1))).to(DEVICE), tokens(2, 6)
    layer, model.kernels = model.blocks[0].attn, "torch"
    layer.score_mod = lambda score, b, h, q, kv: score - (kv > 0) * layer.decay[b, h, (kv - 1).clamp(min=0)]
    expected, model.kernels = model(idx), kernels
    layer.score_mod = lambda score, b, h, q, kv: score - layer.decay[b, h, kv - 1]
    assert_close(model(idx), expected)
    assert_close(in_chunks(model, idx, [5, 1]), expected)
