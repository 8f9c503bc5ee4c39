"""What sampling promises. Tests that take `pick` hold both the PyTorch path and the Triton path to it."""

import math

import pytest
import torch
import transformers

from litmodel import LitModelError, SamplingParams, use_kernels
from litmodel.sampling import SamplingMetadata, filtered_weights, sample, uniform

INF, NAN = math.inf, math.nan
LAST_U = 1 - 2**-24


class Pick:
    """Sample each row of `logits` with its own options, on one path."""

    def __init__(self, triton):
        self.triton = triton
        self.device = "cuda" if torch.cuda.is_available() else "cpu"

    def with_logprobs(self, logits, options, positions=None, seen=None):
        settings = SamplingMetadata.of([SamplingParams(**row) for row in options], self.device)
        logits = torch.as_tensor(logits, device=self.device).expand(len(options), -1)
        positions = torch.tensor(positions or [0] * len(options), device=self.device)
        seen = None if seen is None else seen.to(self.device)
        with use_kernels("triton" if self.triton else "torch"):
            tokens, logprobs = sample(logits, settings, positions, seen)
        assert (tokens.dtype, logprobs.dtype) == (torch.int64, torch.float32)
        return tokens.tolist(), logprobs.cpu()

    def __call__(self, *args, **kwargs):
        return self.with_logprobs(*args, **kwargs)[0]

    def ends(self, logits, **options):
        """The tokens at the two ends of the draw's range: the first and the last that the filters keep."""
        return self(logits, [options | {"seed": seed_that_draws(u)} for u in (0, LAST_U)])


@pytest.fixture(params=["torch", "triton"])
def pick(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return Pick(triton=request.param == "triton")


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def seed_that_draws(u):
    """Run SplitMix64 backwards, for position 0."""

    def unmix(x):
        for shift, multiplier in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
            x = (x ^ x >> shift ^ x >> 2 * shift) * pow(multiplier, -1, 2**64) % 2**64
        return x

    return unmix((unmix(int(u * 2**64)) - 0x9E3779B97F4A7C15) % 2**64)


def transformers_probabilities(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    return transformers.LogitsProcessorList(warpers)(None, logits.double()[None]).softmax(dim=-1)[0]


def assert_follows(samples, probabilities):
    """Pearson's chi-square test, at the 0.1% level."""
    counts = torch.as_tensor(samples).bincount(minlength=len(probabilities))
    possible = probabilities > 0
    assert counts[~possible].sum() == 0
    expected = probabilities[possible] * counts.sum()
    assert expected.min() >= 5, "too few draws for this test to be valid"
    chi_square = ((counts[possible] - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc((possible.sum() - 1) / 2, chi_square / 2) > 1e-3


BAD_VALUES = {
    "max_new_tokens": [0, 1.5, True, None],
    "temperature": [-0.1, NAN, INF, True, "1"],
    "top_k": [-1, 2.0, True],
    "top_p": [0, 1.01, NAN, None],
    "min_p": [-0.1, 1.01, NAN],
    "repetition_penalty": [0, INF, NAN],
    "seed": [1.0, "1", False],
    "stop": ["", ["a", ""], [1], 1],
    "ignore_eos": [1, "false"],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name in BAD_VALUES for value in BAD_VALUES[name]])
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(LitModelError) as error:
        SamplingParams(**{name: value})
    assert str(error.value).startswith(f"{name} must be ")
    assert str(error.value).endswith(f"not {value!r}.")


@pytest.mark.parametrize(("stop", "expected"), [(None, ()), ("ab", ("ab",)), (["a", "b"], ("a", "b"))])
def test_stop_becomes_a_tuple(stop, expected):
    assert SamplingParams(stop=stop).stop == expected


def test_any_integer_is_a_seed():
    seeds = SamplingMetadata.of([SamplingParams(seed=seed) for seed in (0, -1, 2**63, 2**200 + 5)], "cpu").seed
    assert seeds.tolist() == [0, -1, -(2**63), 5]


def test_missing_seeds_are_fresh_and_follow_manual_seed():
    def seeds():
        return SamplingMetadata.of([SamplingParams()] * 2, "cpu").seed.tolist()

    torch.manual_seed(0)
    first, second = seeds(), seeds()
    assert len(set(first + second)) == 4
    torch.manual_seed(0)
    assert seeds() == first


def test_filters_keep_what_transformers_keeps():
    options = [
        {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        for temperature in (0.6, 1.7)
        for top_k in (None, 1, 40, 10**12)
        for top_p in (1e-60, 0.5, 0.95, 1.0)
        for min_p in (0.0, 0.05, 1.0)
    ]
    logits = 2 * randn(len(options), 500)
    logits[:, ::7] = -INF
    rows = SamplingMetadata.of([SamplingParams(**row) for row in options], "cpu")
    weights = filtered_weights(logits, rows.temperature, rows.top_k, rows.top_p, rows.min_p)
    expected = torch.stack([transformers_probabilities(x, **row) for x, row in zip(logits, options, strict=True)])
    assert torch.equal(weights > 0, expected > 0)
    torch.testing.assert_close(weights / weights.sum(dim=-1, keepdim=True), expected.float())


def test_the_hash_is_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # the reference stream for seed 0
    assert uniform(torch.zeros(3).long(), torch.arange(3)).tolist() == [(bits >> 40) / 2**24 for bits in published]


def test_neighbouring_seeds_and_positions_draw_independently():
    n, zero = torch.arange(20_000), torch.zeros(20_000).long()
    for a, b in [
        (uniform(n, zero), uniform(n + 20_000, zero)),
        (uniform(2 * n, zero), uniform(2 * n + 1, zero)),
        (uniform(zero, 2 * n), uniform(zero, 2 * n + 1)),
        (uniform(n + 1, zero), uniform(n, zero + 1)),
    ]:
        assert_follows((8 * a).long() * 8 + (8 * b).long(), torch.full((64,), 1 / 64))


@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"temperature": 0.8, "top_k": 4, "top_p": 0.85}])
def test_draws_follow_the_distribution(pick, options):
    n = 200 if pick.triton and pick.device == "cpu" else 20_000  # the interpreter is slow
    logits = torch.tensor([0.13, 0.5, 0.03, 0.0, 0.24, 0.1]).log()
    tokens = pick(logits, [options | {"seed": 1}] * n, positions=list(range(n)))
    assert_follows(tokens, transformers_probabilities(logits, **options))


def test_the_draw_depends_only_on_seed_and_position(pick):
    logits, mine = randn(2000), {"seed": 7, "top_p": 0.9}
    torch.manual_seed(1)
    [alone] = pick(logits, [mine], positions=[5])
    torch.manual_seed(2)
    batch = pick(logits, [{"top_k": 3}, mine, mine, mine | {"seed": 8}], positions=[5, 5, 6, 5])
    assert [token == alone for token in batch[1:]] == [True, False, False]


def test_temperature_zero_is_the_lowest_argmax_whatever_the_filters(pick):
    logits = randn(9000)
    logits[[4000, 4100, 8096]] = 9
    assert pick(logits, [{"temperature": 0, "top_p": top_p} for top_p in (1e-9, 0.5, 1.0)]) == [4000] * 3


@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.5}])
def test_tokens_tied_with_the_last_one_kept_are_kept(pick, options):
    assert pick.ends(torch.tensor([0.3, 0.4, 0.3]).log(), **options) == [0, 2]


def test_logits_one_rounding_step_apart_are_not_tied(pick):
    assert pick.ends([1.0, 1 + 2**-23, 9.0, 1.0], top_k=2) == [1, 2]


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.5}, {"top_k": 50, "top_p": 0.7}])
def test_the_ends_of_the_draw_are_tokens_that_were_kept(pick, options):
    logits = randn(13_000) / 10
    logits[[5000, 5001, 8000]] = torch.tensor([9.0, 9.2, 9.1])
    assert pick.ends(logits, **options) == [5000, 8000]


@pytest.mark.parametrize("options", [{}, {"top_k": 4}, {"top_p": 0.999}, {"temperature": 1e300}])
def test_minus_infinity_is_never_drawn(pick, options):
    assert pick.ends([-INF, 1.0, -INF, 2.0, -INF], **options) == [1, 3]


@pytest.mark.parametrize("spacing", [1, 4096])
def test_rounding_never_carries_the_draw_past_the_last_kept_token(pick, spacing):
    # Added to 1 singly these weights vanish, and added to each other first they do not: two ways to sum disagree.
    logits = torch.full((20 * spacing,), -INF)
    logits[1 : 16 * spacing : spacing] = math.log(2**-25)
    logits[0] = 0
    assert logits[pick.ends(logits)].isfinite().all()


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 3}])
def test_extreme_temperatures(pick, options):
    logits = [-3000.0, 50.0, 49.999, -20.0]
    assert pick.ends(logits, temperature=1e-300, **options) == [1, 1]
    assert pick.ends(logits, temperature=1e300, **options) == [1 if "top_k" in options else 0, 3]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 1}, {"seed": 1, "top_k": 5, "top_p": 0.9}])
def test_a_broken_row_gives_minus_one_and_harms_no_other(pick, options):
    logits = randn(5, 50)
    first, *_, last = pick(logits, [options] * 5)
    logits[1, 17], logits[2, 3], logits[3] = NAN, INF, -INF
    tokens, logprobs = pick.with_logprobs(logits, [options] * 5)
    assert tokens == [first, -1, -1, -1, last]
    assert logprobs[[0, 4]].isfinite().all()


def test_strides_are_honoured(pick):
    wide = randn(2, 64).to(pick.device)
    wide[:, 50:] = 99
    options = [{"temperature": 0}, {"seed": 3, "top_k": 9}]
    for view in (wide[:, :50], wide[:, :50:2]):
        assert pick(view, options) == pick(view.contiguous(), options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_penalty_is_that_of_transformers_and_logprobs_are_the_models_own(pick, dtype):
    logits = (randn(8, 40) - torch.tensor([0, 5] * 4)[:, None]).to(dtype)  # the best logits take both signs
    history = logits.topk(3).indices
    seen = torch.zeros(8, 40, dtype=torch.bool).scatter(1, history, True)
    options = [{"seed": seed, "temperature": 0.2 * (seed // 2), "top_k": 6} for seed in range(8)]
    penalised = transformers.RepetitionPenaltyLogitsProcessor(1.5)(history, logits.float())

    tokens, logprobs = pick.with_logprobs(logits, [row | {"repetition_penalty": 1.5} for row in options], seen=seen)
    assert tokens == pick(penalised, options) != pick(logits, options)
    torch.testing.assert_close(logprobs, logits.float().log_softmax(dim=-1)[range(8), tokens])
