"""Under a policy, every way of running gives the plain loop's tokens. test_rules.py checks which tokens are kept."""

import math
from dataclasses import dataclass

import pytest
import torch
from cache_checks import GEMMA_4, assert_engine_equals, engine_for, requests_of, run_all, uncached_logprobs
from tiny import DEVICE, VOCAB, assert_close, load, randomise, save_tokenizer, tiny_config, tiny_gpt, tokens

from litmodel import GPT, LLM, KVCache, LitModelError, ModelServer, model
from litmodel.caches import POLICIES, Buffer, Policy, Sinks
from litmodel.cli.chat import Conversation
from litmodel.engine import runner
from litmodel.engine.caches import kv_buffers
from litmodel.engine.graphs import can_replay
from litmodel.generate import prefill
from litmodel.tokenizer import Tokenizer

KINDS = {
    "plain": {},
    "windows beside it": {"n_layer": 3, "sliding_window": 5, "sliding_layers": [0, 2]},
    "a window over the budget": {"sliding_window": 100, "sliding_layers": [0]},
    "shared keys": GEMMA_4 | {"sliding_window": 5, "sliding_layers": [0, 1, 2, 4]},
    "latent": {"kv_latent_size": 16, "latent_key_size": 8, "latent_value_size": 12, "head_size": 8},
    "beside a state": {"recurrent": "short_conv", "recurrent_layers": [0]},
}


class KeyNorm(Policy):
    n_recent = 2

    def score(self, held):
        return -held.keys.norm(dim=-1)


def with_policy(cache, budget, kv_dtype=None, **settings):
    llm = LLM(tiny_gpt(block_size=256, **settings))
    llm.set_cache(cache, cache_budget=budget, kv_dtype=kv_dtype)
    return llm


def teacher_forced(gpt, ids):
    """Log-probabilities through the cache, a token at a time."""
    cache, idx, found = gpt.make_kv_cache(1, len(ids)), torch.tensor([ids], device=DEVICE), []
    for position in range(len(ids) - 1):
        cache.make_room(position)
        logits = gpt(idx[:, position, None], torch.tensor([position], device=DEVICE), kv_cache=cache)
        found.append(logits[0, 0].log_softmax(-1)[ids[position + 1]].item())
    return found


@pytest.mark.parametrize(
    ("cache", "budget", "kind"),
    [
        ("sinks", 40, "plain"),
        ("h2o", 12, "plain"),
        ("snapkv", 50, "plain"),
        (KeyNorm, 32, "plain"),
        ("h2o", 40, "windows beside it"),
        ("sinks", 32, "a window over the budget"),
        ("snapkv", 44, "shared keys"),
        ("h2o", 33, "latent"),
        ("snapkv", 24, "beside a state"),
    ],
)
def test_chunks_batches_beams_and_preemption_change_nothing(cache, budget, kind):
    llm = with_policy(cache, budget, **KINDS[kind])
    requests = requests_of(llm)
    for request in requests:
        list(llm.frontend.stream(request))
    for request in requests[0], requests[3]:  # the plain loop, and beams
        ids, ours = request.prompt + request.completion.tokens, request.completion.logprobs
        assert ours == pytest.approx(teacher_forced(llm.model, ids)[-len(ours) :], abs=2e-4)
        assert ours != pytest.approx(uncached_logprobs(llm.model, ids)[-len(ours) :], abs=1e-2)
    assert_engine_equals(llm, requests)
    tokens_of_cache = {"plain": 32 + budget, "a window over the budget": 96}.get(kind, 80)
    assert assert_engine_equals(
        llm, requests, kv_cache_tokens=tokens_of_cache, max_batch_tokens=13
    ).scheduler.n_preemptions


@pytest.mark.parametrize("cache", [*POLICIES, KeyNorm])
def test_kernels_replay_and_guesses_give_the_same(cache, monkeypatch):
    monkeypatch.setattr(runner, "_pads_cheaply", lambda model: True)
    llm = with_policy(cache, 40, **KINDS["windows beside it"])
    expected = run_all(engine_for(llm), requests_of(llm))
    llm.model.kernels = "auto"
    assert can_replay(llm.model, llm.model.make_kv_cache(1, 1))
    assert_engine_equals(llm, expected)
    for _ in range(2):  # the second call has the first one's cache and recording
        assert (
            llm.generate(expected[0].prompt, max_new_tokens=25, temperature=0).tokens == expected[0].completion.tokens
        )

    llm.frontend.draft = tiny_gpt(block_size=256, **KINDS["windows beside it"])
    llm.frontend.draft.load_state_dict(llm.model.state_dict())
    assert_engine_equals(llm, expected[:2])
    request = llm.frontend.make_request(expected[0].prompt, {"max_new_tokens": 25, "temperature": 0})
    list(llm.frontend.stream(request))
    assert request.completion.tokens == expected[0].completion.tokens
    assert (request.draft.n_guessed > 0) == (cache in ("sinks", KeyNorm))


@pytest.mark.parametrize("cache", POLICIES)
def test_under_the_budget_nothing_changes(cache):
    llm, prompt = with_policy(cache, 48), tokens(40).tolist()
    for out in llm.generate(prompt, max_new_tokens=9), *llm.generate_batch([prompt], max_new_tokens=9):
        assert out.logprobs == pytest.approx(uncached_logprobs(llm.model, prompt + out.tokens)[-9:], abs=1e-5)


def test_memory_follows_the_budget():
    llm = with_policy("h2o", 32)
    sizes = [sum(each.nbytes for each in kv_buffers(llm.model.make_kv_cache(1, n))) for n in (32, 256)]
    assert sizes == [2 * 2 * 32 * (2 * 24 * 4 + 8)] * 2
    engine = engine_for(llm, kv_cache_tokens=32)
    assert engine.capacity == 256 and engine_for(llm).scheduler.blocks.n_pages == 16 * 2
    run_all(engine, [llm.frontend.make_request(tokens(200).tolist(), {"max_new_tokens": 5})])


@pytest.mark.parametrize(("cache", "n_shared"), [("sinks", 64), ("snapkv", 48), ("h2o", 0)])
def test_a_prefix_is_shared_as_far_as_the_policy_has_not_touched_it(cache, n_shared):
    llm, lengths, prompt = with_policy(cache, 64), [], tokens(100).tolist()
    alone = llm.generate(prompt, max_new_tokens=1)
    llm.model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].numel()))
    for out in llm.generate_batch([prompt] * 3, max_new_tokens=1):
        assert out.logprobs == pytest.approx(alone.logprobs, abs=2e-4)
    assert sum(lengths) == 300 - 2 * n_shared


@pytest.mark.parametrize("cache", POLICIES)
def test_chat_turns(cache, tmp_path):
    save_tokenizer(tmp_path)
    llm, starts = LLM(tiny_gpt(vocab_size=VOCAB, block_size=256), Tokenizer(tmp_path)), []
    llm.set_cache(cache, cache_budget=64)
    chat, options = Conversation(llm), {"max_new_tokens": 6, "logit_bias": dict.fromkeys(range(64, 90), 30)}
    llm.model.register_forward_pre_hook(lambda _, inputs: starts.append(int(inputs[1][0])))

    def say(text):
        alone = llm.generate([*chat.messages, {"role": "user", "content": text}], **options).text
        starts.clear()
        assert "".join(chat.say(text, **options)) == alone
        return starts[0]

    assert say("Hi") == 0 and say("A longer turn, so that the cache has to grow") > 0 and say("More") > 0
    chat.messages[2]["content"] = "A longer turn, so that the cache has to"
    assert say("Again") == 0


def test_a_running_server_takes_a_new_policy():
    llm, prompt = with_policy(None, None), tokens(80).tolist()
    with ModelServer(llm, max_batch_size=2) as server:
        before = server.submit(prompt, max_new_tokens=5).result()
        llm.set_cache("sinks", cache_budget=16)
        after = server.submit(prompt, max_new_tokens=5).result()
    assert after.logprobs == pytest.approx(llm.generate(prompt, max_new_tokens=5).logprobs, abs=2e-4)
    assert after.logprobs != pytest.approx(before.logprobs, abs=1e-2)


def test_what_a_policy_keeps_on_itself_does_not_reach_the_next_call():
    class Seeded(Policy):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.generator = torch.Generator().manual_seed(0)

        def score(self, held):
            return torch.rand(held.positions.shape, generator=self.generator)

    llm, prompt = with_policy(Seeded, 16), tokens(30).tolist()
    first, second = (llm.generate(prompt, max_new_tokens=2, temperature=0) for _ in range(2))
    assert first.logprobs == second.logprobs


def test_an_edit_to_attention_is_told_that_slots_stand_for_positions(monkeypatch, first_use):
    monkeypatch.setattr(model.Attention.attend, "__code__", Own.attend.__code__)
    with pytest.warns(UserWarning, match="count only the tokens that are kept, and Attention.attend"):
        with_policy("sinks", 16)


def test_a_call_that_skips_an_eviction_is_refused():
    gpt = with_policy("sinks", 16).model.cpu()
    with pytest.raises(LitModelError, match="from 0 to 15 until it next evicts.*make_room"):
        gpt(tokens(1, 17).cpu(), kv_cache=gpt.make_kv_cache(1, 40))


class Scaled(KVCache):
    """It stores unit keys, and their lengths apart."""

    lengths = Buffer(1)

    def write(self, layer, slots, k, v):
        rows, offsets = slots
        self.lengths[layer][rows, :, offsets] = length = k.norm(dim=-1, keepdim=True)
        return super().write(layer, slots, k / length, v)

    def read(self, layer, keys, values, sequence):
        keys, values = super().read(layer, keys, values, sequence)
        (lengths,) = sequence.filled(self.lengths[layer])
        return keys * lengths, values


class ScaledKeyNorm(Scaled, KeyNorm):
    pass


@pytest.mark.parametrize("kind", ["plain", "windows beside it", "shared keys"])
@pytest.mark.parametrize(("own", "stock", "budget"), [(Scaled, None, None), (ScaledKeyNorm, KeyNorm, 32)])
def test_declared_buffers_follow_forks_rings_and_evictions(own, stock, budget, kind):
    llm = with_policy(stock, budget, **KINDS[kind])
    expected = run_all(engine_for(llm), requests_of(llm)[:4])
    llm.set_cache(own, cache_budget=budget)
    llm.model.kernels = "auto"
    assert_engine_equals(llm, expected, kv_cache_tokens=128)
    alone = llm.generate(expected[0].prompt, max_new_tokens=25, temperature=0)
    assert alone.logprobs == pytest.approx(expected[0].completion.logprobs, abs=2e-4)


def test_a_field_of_a_cache_from_make_kv_cache_follows_beams():
    @dataclass(frozen=True)
    class WithField(KVCache):
        lengths: list

        def write(self, layer, slots, k, v):
            rows, offsets = slots
            self.lengths[layer][rows, :, offsets] = length = k.norm(dim=-1, keepdim=True)
            keys, values = super().write(layer, slots, k / length, v)
            return keys * self.lengths[layer], values

    class Mine(GPT):
        def make_kv_cache(self, *sizes):
            plain = super().make_kv_cache(*sizes)
            return WithField(plain.k, plain.v, [torch.zeros_like(k[..., :1]) for k in plain.k])

    gpt = randomise(Mine(tiny_config(sliding_window=5, sliding_layers=[0]))).to(DEVICE).requires_grad_(False)
    prompt = tokens(30).tolist()
    for beams in (1, 4):
        out = LLM(gpt).generate(prompt, num_beams=beams, max_new_tokens=20, temperature=0)
        assert out.logprobs == pytest.approx(uncached_logprobs(gpt, prompt + out.tokens)[-20:], abs=2e-4)


def test_a_table_with_as_many_rows_as_there_are_pages_is_not_copied_with_them():
    class WithTable(KVCache):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.table = torch.arange(9)

    llm = with_policy(WithTable, None)
    engine = engine_for(llm, kv_cache_tokens=128)
    run_all(engine, [llm.frontend.make_request([3, 1, 4], {"num_beams": 3, "max_new_tokens": 3, "temperature": 0})])
    assert len(engine.runner.cache.k[0]) == 9 and engine.runner.cache.table.tolist() == list(range(9))


@pytest.mark.parametrize(("name", "limit"), [("bf16", 2**-8), ("fp16", 2**-11), ("int8", 2**-7)])
def test_a_narrow_cache_is_a_wide_one_that_rounds(name, limit):
    class Rounding(KVCache):
        def write(self, layer, slots, k, v):
            def rounded(x):
                scale = x.abs().amax(dim=-1, keepdim=True) * (1 / 127)
                y = (x / scale).round() * scale if name == "int8" else x.to(narrow.k[0].dtype).float()
                assert (y - x).abs().max() <= limit * x.abs().max()
                return y

            return super().write(layer, slots, rounded(k), rounded(v))

    llm, ids = with_policy(None, None, name, **KINDS["windows beside it"]), tokens(60).tolist()
    narrow = llm.model.make_kv_cache(1, 60)
    logits, in_the_engine = prefill(llm.model, narrow, ids), llm.generate_batch([ids], max_new_tokens=1, temperature=0)
    assert narrow.k[1].nbytes == 2 * 60 * (28 if name == "int8" else 48)
    assert in_the_engine[0].logprobs == pytest.approx([logits.log_softmax(-1).max().item()], abs=1e-3)
    llm.set_cache(Rounding)
    assert_close(logits, prefill(llm.model, llm.model.make_kv_cache(1, 60), ids))


class Alibi(model.Attention):
    def score_mod(self, score, b, h, q_idx, kv_idx):
        return score - (q_idx - kv_idx)


class Own(model.Attention):
    def attend(self, q, k, v, batch):
        return q


class Greedy(Sinks):
    n_observed = 100
    stride = 2


class WithSettings(Sinks):
    def __init__(self, n_first=2):
        self.n_first = n_first


@pytest.mark.parametrize(
    ("settings", "attention", "options", "message"),
    [
        ({}, None, {"cache": "sinks", "cache_budget": 5}, "cache_budget=5 is too small for Sinks"),
        ({}, None, {"cache": "h2o", "cache_budget": 1}, "too small for H2O"),
        ({}, None, {"cache": "h2o"}, "H2O needs cache_budget"),
        ({}, None, {"cache": "h2o", "cache_budget": math.inf}, "a whole number"),
        ({}, None, {"cache_budget": 64}, "cache_budget needs a policy"),
        ({}, None, {"cache": "snap", "cache_budget": 64}, "sinks, h2o, snapkv or FILE.py:NAME"),
        ({}, None, {"cache": dict}, "must be a subclass"),
        ({}, None, {"cache": Policy, "cache_budget": 64}, "must have a method `score"),
        ({}, None, {"cache": Greedy, "cache_budget": 64}, "n_observed must be"),
        ({}, None, {"cache": WithSettings, "cache_budget": 64}, "WithSettings cannot be made: .* class attributes"),
        ({}, None, {"kv_dtype": "int4"}, "kv_dtype must be bf16, fp16, int8"),
        ({"recurrent": "short_conv"}, None, {"kv_dtype": "int8"}, "the model has no keys"),
        ({"recurrent": "short_conv"}, None, {"cache": "h2o", "cache_budget": 32}, "layer 0 is recurrent"),
        ({"sliding_window": 5}, None, {"cache": "h2o", "cache_budget": 32}, "layer 0 has a window"),
        ({}, Alibi, {"cache": "h2o", "cache_budget": 32}, "Layer 1 cannot take H2O: Alibi has a score_mod"),
        ({}, Own, {"cache": "sinks", "cache_budget": 32}, "Layer 1 cannot take Sinks: Own has its own `attend`"),
        ({}, Own, {"kv_dtype": "int8"}, "Layer 1 cannot take this cache"),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(settings, attention, options, message):
    llm = LLM(tiny_gpt(**settings))
    if attention:
        llm.model.blocks[1].attn.__class__ = attention
    with pytest.raises(LitModelError, match=message):
        llm.set_cache(**options)
    assert type(llm.model.make_kv_cache(1, 8)) is KVCache and llm.model.kv_dtype is None


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda held: held.keys, r"shape \(2, 16\), not \(2, 16, 24\)"),
        (lambda held: held.attention, "must set `n_observed`"),
        (lambda held: held.positions.cpu() * math.nan, "NaN in layer 0"),
    ],
)
def test_a_bad_score_is_named(score, message):
    llm = with_policy(type("Mine", (Policy,), {"score": staticmethod(score)}), 16)
    llm.model.cpu()
    with pytest.raises(LitModelError, match=message):
        llm.generate_batch([list(range(20))], max_new_tokens=1)


def test_a_model_with_a_policy_can_be_saved(llama, tmp_path):
    llm, idx = load(llama, cache="h2o", cache_budget=16, kv_dtype="int8"), tokens(1, 9)
    llm.save(tmp_path / "saved")
    assert_close(load(tmp_path / "saved").model(idx), llm.model(idx))


def test_from_the_command_line(llama, cli, tmp_path):
    source = (
        "from litmodel.caches import Policy\nclass Old(Policy):\n    def score(self, held): return -held.positions\n"
    )
    (tmp_path / "mine.py").write_text(source)
    options = {"cache": f"{tmp_path}/mine.py:Old", "cache_budget": 16, "kv_dtype": "fp16", "max_new_tokens": 12}
    flags = [each for name, value in options.items() for each in (f"--{name}", value)]
    status, out, _ = cli("generate", llama, "--prompt", "Tell me more", "--precision", "32-true", *flags)
    n_new = {"max_new_tokens": options.pop("max_new_tokens")}
    expected = load(llama, **options).generate("Tell me more", **n_new).text
    assert (status, out.strip()) == (0, expected.strip()) and expected != load(llama).generate(
        "Tell me more", **n_new
    ).text
    with pytest.warns(UserWarning, match="The draft will not be used: H2O"):
        load(llama, cache="h2o", cache_budget=16, draft="ngram")
