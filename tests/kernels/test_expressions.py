"""score_mod and mask_mod in the attention operation: PyTorch's lines and each kind of kernel, against FlexAttention."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from answered import answered_by
from attn_gym import masks, mods
from attn_gym.masks.document_mask import generate_doc_mask_mod, generate_packed_causal_doc_mask_mod
from attn_gym.mods.sandwich import generate_sandwich_bias
from tiny import DEVICE, assert_close
from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention

from litmodel import KVCache, LitModelError, use_kernels
from litmodel.kernels.ragged import batch_of
from litmodel.model import attention

HEADS, GROUPS, SIZE, T = 4, 2, 16, 70


def qkv(n_tokens=T):
    return [torch.randn(n_tokens, heads, SIZE, device=DEVICE, requires_grad=True) for heads in (HEADS, GROUPS, GROUPS)]


def attend(kernels, q, k, v, score_mod=None, mask_mod=None, new=None, **cache):
    with answered_by(kernels, attention):
        batch = batch_of(DEVICE, new or [len(q)], **cache)
        return attention(q, k, v, batch, SIZE**-0.5, None, None, None, score_mod, mask_mod)


def assert_same_as_pytorch(kernels, score_mod, mask_mod=None, trained=(), new=(T,)):
    """The result, and every gradient."""
    inputs, dy = qkv(sum(new)), torch.randn(sum(new), HEADS, SIZE, device=DEVICE)
    ours, theirs = (attend(each, *inputs, score_mod, mask_mod, list(new)) for each in (kernels, "torch"))
    assert_close(ours, theirs)
    gradients = (torch.autograd.grad(y, [*inputs, *trained], dy, materialize_grads=True) for y in (ours, theirs))
    for our_gradient, their_gradient in zip(*gradients, strict=True):
        scale = max(1, their_gradient.abs().max())
        assert_close(our_gradient / scale, their_gradient / scale)


def gym():
    offsets = torch.tensor([0, 9, 50, T], device=DEVICE)
    is_global = torch.arange(T, device=DEVICE) % 23 == 0
    documents = generate_doc_mask_mod(masks.causal_mask, offsets)
    return {
        "ALiBi, dilated": (mods.generate_alibi_bias(HEADS), masks.generate_dilated_sliding_window(20, 3)),
        "soft cap, documents": (mods.generate_tanh_softcap(2), and_masks(documents, masks.generate_sliding_window(30))),
        "Sandwich, global tokens": (
            generate_sandwich_bias(HEADS, T, device=DEVICE),
            and_masks(masks.generate_global_sliding_window(5, is_global), generate_packed_causal_doc_mask_mod(offsets)),
        ),
    }


@pytest.fixture(scope="module", params=list(gym()))
def flexed(request):
    """Two sequences, attn-gym's mods, and what FlexAttention makes of them."""
    score_mod, mask_mod = gym()[request.param]
    q, k, v = (x.detach() for x in qkv(2 * T))
    mask = create_block_mask(and_masks(masks.causal_mask, mask_mod), None, None, T, T, DEVICE)
    with warnings.catch_warnings(action="ignore"):  # that it is not compiled
        rows = (x.unflatten(0, (2, T)).transpose(1, 2) for x in (q, k, v))
        expected = flex_attention(*rows, score_mod, mask, enable_gqa=True)
    return q, k, v, (score_mod, mask_mod), expected.transpose(1, 2).flatten(0, 1)


def test_packed_sequences_equal_flex_attention(kernels, unchecked, flexed):
    q, k, v, both, expected = flexed
    assert_close(attend(kernels, q, k, v, *both, new=[T, T]), expected)


def test_chunks_and_single_tokens_on_pages_equal_flex_attention(kernels, unchecked, flexed):
    q, k, v, both, expected = flexed
    table = torch.randperm(28, device=DEVICE).view(2, 14)
    k, v = (x.view(28, 5, GROUPS, SIZE).transpose(1, 2)[table.flatten().argsort()].contiguous() for x in (k, v))
    for new, lengths in ([1, 1], [T, 33]), ([3, 20], [41, T]):
        tokens = [T * s + position for s in range(2) for position in range(lengths[s] - new[s], lengths[s])]
        cache = {"lengths": lengths, "kv_cache": KVCache([k], [v]), "page_table": table}
        assert_close(attend(kernels, q[tokens], k, v, *both, new=new, **cache), expected[tokens])


# x is a float that has a gradient, i is a whole number of either sign, and n is a positive one.
EXPRESSIONS = [
    lambda x, i, n: x + i - n * x / 3 + (-x) * (+x) + x.square() + 1 / n + (x * x + 1).reciprocal() + x.detach() * x,
    lambda x, i, n: i // 3 + i % 4 + i // -2 + i % -3 + i // n + i % n + 7 // n + torch.fmod(i, 3) + x.clone(),
    lambda x, i, n: torch.div(i, 2, rounding_mode="trunc") + (i / 4).round() + (i / 3).floor() + (i / 3).ceil() * x,
    lambda x, i, n: (i / 2).trunc() + (i / 4) % 0.75 + (i * 0.5) // 2 + (i / 3).long() + i.float() * x.to(x.dtype),
    lambda x, i, n: x**2 + x**3 / 9 + n**-2.0 + n**0.5 + 1.5**x + n**x + i**2 / 9,
    lambda x, i, n: (-1.0) ** i + (i.abs() * 1.0) ** x.exp() + x.abs() + i.abs() + x.sign() + i.sign(),
    lambda x, i, n: torch.minimum(x, i) + x.maximum(x * 2) + i.min(n) - i.max(n),
    lambda x, i, n: x.clamp(-0.5, 0.5) + i.clamp(min=-2) + x.clamp_min(0.1) + i.clamp_max(1) + torch.clip(i, max=0.5),
    lambda x, i, n: x.where((i < 1) & (i >= -3) | (n == 2) ^ (n != 3), 2 * x) + ~(x > 0) * x + (i <= n) * (x < 1) + ~i,
    lambda x, i, n: (n & 5) + (i | 2) + (i ^ n) + (n << 1) + (i >> 1) + 2 ** n.clamp(0, 3) + x.masked_fill(i.bool(), 3),
    lambda x, i, n: x * torch.logical_and(i, n > 1) + i.logical_or(n > 2) * 2 + i.logical_xor(n) + i.logical_not(),
    lambda x, i, n: x.exp() + x.exp2() + x.expm1() + (n + x * x).log() + (n + x * x).log2() + n.log10() + n.log1p(),
    lambda x, i, n: (1 + x * x).sqrt() + (n + x * x).rsqrt() + x.sin() + (x * i).cos() + x.erf() + x.sigmoid(),
    lambda x, i, n: F.softplus(x) + F.logsigmoid(x) + F.relu(x) + F.leaky_relu(x, 0.2) + F.elu(x) + F.silu(x),
    lambda x, i, n: F.gelu(x) + F.gelu(x, approximate="tanh") + (x * 200).sigmoid() + (x * 200).tanh(),
    lambda x, i, n: torch.full_like(i, 2) * torch.ones_like(x) * x + torch.zeros_like(n) + x.new_ones(()),
    lambda x, i, n: (i * 2654435761 * n % 1000003 % 5) * x + i.new_full((), 3) + n.new_zeros(()),  # past 32 bits
]


def of_scores(expressions, weight):
    def score_mod(score, b, h, q_idx, kv_idx):
        x, i, n = (score * weight[h]).tanh(), q_idx % 5 - kv_idx % 7, kv_idx % 3 + 1
        return sum(expression(x, i, n) for expression in expressions) / (4 * len(expressions) ** 0.5)

    return score_mod


@pytest.mark.parametrize("kernels", ["native", "triton"], indirect=True)
def test_every_function_and_its_gradient(kernels, unchecked):
    weight = torch.randn(HEADS, device=DEVICE, requires_grad=True)
    assert_same_as_pytorch(kernels, of_scores(EXPRESSIONS, weight), trained=[weight], new=[11])


@pytest.mark.parametrize("kernels", ["native", "triton"], indirect=True)
def test_whatever_a_mod_reads_gets_its_gradient(kernels, unchecked):
    shapes = (), (1,), (HEADS,), (HEADS, 9), (2, 80), (2, HEADS, 80, 80), (6, HEADS), (3,)
    trained = single, one, slopes, table, by_token, full, embedding, by_score = [
        torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes
    ]

    def score_mod(score, b, h, q_idx, kv_idx):
        distance = q_idx - kv_idx
        score = (
            score * single + one * distance / 50 - slopes.exp()[h] * torch.log(1 + distance)
        )  # NaN where it is masked
        score = score + table[h, distance.clamp(max=8)] + table[0, -1 - distance % 9] + by_score[(score > 0).long()]
        score = score + by_token[b, q_idx] * by_token[b][kv_idx] + full[b][h][q_idx][kv_idx]
        return score + F.embedding(distance % 6, embedding)[h]

    def mask_mod(b, h, q_idx, kv_idx):
        return (q_idx != 5) & (kv_idx % 4 != h)  # some queries see no key at all

    assert_same_as_pytorch(kernels, score_mod, mask_mod, trained, new=[7, T])


def test_a_mod_reads_half_precision_as_fp32(kernels, unchecked):
    slopes = torch.rand(HEADS, device=DEVICE).bfloat16()
    inputs, wide = [x.detach() for x in qkv(20)], slopes.float()
    ours = attend(kernels, *inputs, lambda score, b, h, q, kv: score + slopes[h] * (kv - q) + slopes[0] * kv)
    assert_close(ours, attend("torch", *inputs, lambda score, b, h, q, kv: score + wide[h] * (kv - q) + wide[0] * kv))


@pytest.mark.parametrize("kernels", ["native", "triton"], indirect=True)
def test_keys_in_tiles_that_the_mask_empties_are_never_read(kernels, unchecked):
    """PyTorch would give NaN: it multiplies those values by weights of zero."""
    q, k, v = (x.detach() for x in qkv(400))

    def mask_mod(b, h, q_idx, kv_idx):
        return (q_idx - kv_idx < 8) | (kv_idx < 2)

    expected = attend("torch", q, k, v, None, mask_mod)
    v[100:250] = math.nan
    k, v = (x.transpose(0, 1)[None].contiguous() for x in (k, v))
    for n in 1, 20:
        y = attend(kernels, q[-n:], k, v, None, mask_mod, lengths=[400], kv_cache=KVCache([k], [v]))
        assert_close(y, expected[-n:])


@pytest.mark.parametrize("kernels", ["native", "triton"], indirect=True)
def test_a_change_to_what_a_mod_reads_takes_effect(kernels, unchecked):
    state = {"slope": 0.1, "table": torch.randn(9, device=DEVICE), "is_on": True}

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + state["slope"] * kv_idx + (state["table"][kv_idx] if state["is_on"] else 0)

    inputs = [x.detach() for x in qkv(9)]
    for change in {}, {"slope": -0.7}, {"table": torch.randn(12, device=DEVICE)}, {"is_on": False}:
        state |= change
        assert_close(attend(kernels, *inputs, score_mod), attend("torch", *inputs, score_mod))


def test_an_index_past_the_end_is_never_clamped_in_silence(kernels, unchecked):
    table = torch.randn(9, device=DEVICE)

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + table[q_idx - kv_idx]

    def window(b, h, q_idx, kv_idx):
        return q_idx - kv_idx < 9

    q, k, v = (x.detach() for x in qkv(12))
    fine = attend(kernels, q[:9], k[:9], v[:9], score_mod)
    assert_close(attend(kernels, q, k, v, score_mod, window)[:9], fine)  # keys that are masked are not asked about
    if kernels == "triton":
        assert attend(kernels, q, k, v, score_mod).isnan().any(dim=2).all(dim=1).tolist() == [False] * 9 + [True] * 3
    elif DEVICE == "cpu":
        with pytest.raises((IndexError, LitModelError), match=r"out of bounds|past the end of a tensor.*\(9,\)"):
            attend(kernels, q, k, v, score_mod)


@pytest.mark.parametrize("kernels", ["native", "triton"], indirect=True)
def test_what_cannot_be_compiled_runs_in_pytorch_with_a_note_of_its_line(kernels, first_use):
    vectors = torch.randn(9, 3, device=DEVICE)

    def score_mod(score, b, h, q_idx, kv_idx):
        score = score / 2
        return score + (vectors[q_idx] * vectors[kv_idx]).sum()

    q, k, v = (x.detach() for x in qkv(9))
    line = score_mod.__code__.co_firstlineno + 2
    with use_kernels(kernels), pytest.warns(UserWarning, match=rf"test_expressions.py:{line} .*whole row"):
        y = attention(q, k, v, batch_of(DEVICE, [9]), 1.0, None, None, None, score_mod)
    bias = (vectors @ vectors.T).masked_fill(torch.ones(9, 9, device=DEVICE).triu(1).bool(), -math.inf)
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), bias, scale=0.5, enable_gqa=True)
    assert_close(y, expected.transpose(0, 1))


@pytest.mark.parametrize("kernels", ["native"], indirect=True)
def test_a_division_that_the_kernels_would_round_otherwise_is_left_to_pytorch(kernels, first_use):
    def score_mod(score, b, h, q_idx, kv_idx):
        return score + (q_idx - kv_idx) // 0.1 % 2

    inputs = [x.detach() for x in qkv(9)]
    with use_kernels(kernels), pytest.warns(UserWarning, match="a number such as 8"):
        y = attention(*inputs, batch_of(DEVICE, [9]), SIZE**-0.5, None, None, None, score_mod)
    assert_close(y, attend("torch", *inputs, score_mod))


@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "message"),
    [
        (lambda score, b, h, q, kv: None, None, "must return one number, not None"),
        (lambda score, b, h, q, kv: score + torch.ones(3, device=DEVICE), None, r"not a tensor of shape \(3,\)"),
        (None, lambda b, h, q, kv: q - kv, "True or False"),
    ],
)
def test_a_mod_that_returns_the_wrong_thing_is_refused(kernels, first_use, score_mod, mask_mod, message):
    with warnings.catch_warnings(action="ignore"), pytest.raises(LitModelError, match=message):
        attend(kernels, *qkv(5), score_mod, mask_mod)


@pytest.mark.parametrize("kernels", ["native", "triton"], indirect=True)
def test_what_a_mod_divides_for_a_masked_key_does_no_harm(kernels, unchecked):
    def score_mod(score, b, h, q_idx, kv_idx):
        n_keys = q_idx - kv_idx + 1  # for keys after the query it is 0, and then -1, whose log is NaN
        return score + (9 * n_keys.log()).long() // n_keys

    q, k, v = (x.detach() for x in qkv(5))
    assert_close(attend(kernels, q, k, v, score_mod), attend("torch", q, k, v, score_mod))


@pytest.mark.parametrize("kernels", ["torch", "triton"], indirect=True)
def test_a_score_of_minus_infinity_hides_a_key_as_a_mask_does(kernels, unchecked):
    inputs, results = qkv(5), []
    by_score = lambda score, b, h, q, kv: score + torch.where(q > kv, 0, -math.inf)  # noqa: E731
    for y in attend(kernels, *inputs, by_score), attend("torch", *inputs, None, lambda b, h, q, kv: q > kv):
        results.append((y, *torch.autograd.grad(y.square().sum(), inputs)))
    assert_close(*results)


@pytest.mark.parametrize("kernels", ["torch", "triton"], indirect=True)
def test_a_mod_may_use_in_place_operators(kernels, unchecked):
    def score_mod(score, b, h, q_idx, kv_idx):
        score *= 2
        q_idx -= kv_idx
        return score - q_idx

    def mask_mod(b, h, q_idx, kv_idx):
        keep = q_idx < 4
        keep |= q_idx - kv_idx < h
        return keep

    inputs = [x.detach() for x in qkv(7)]
    plain = (lambda score, b, h, q, kv: 2 * score - (q - kv)), (lambda b, h, q, kv: (q < 4) | (q - kv < h))
    assert_close(attend(kernels, *inputs, score_mod, mask_mod), attend("torch", *inputs, *plain))


def test_a_mod_need_not_make_sense_for_a_querys_own_key_if_that_is_masked():
    inputs, slope = qkv(5), torch.ones((), device=DEVICE, requires_grad=True)

    def gradient(score_mod):
        y = attend("torch", *inputs, score_mod, lambda b, h, q, kv: q - kv > h)
        return torch.autograd.grad(y.square().sum(), slope)

    safe = gradient(lambda score, b, h, q, kv: score - slope * (q - kv).clamp(min=1).log())
    assert_close(gradient(lambda score, b, h, q, kv: score - slope * (q - kv).log()), safe)
