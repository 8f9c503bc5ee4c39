"""A layer with a window keeps only that, and every way of running still gives what the model gives with no cache."""

import warnings

import pytest
import torch
from cache_checks import GEMMA_4, assert_engine_equals, engine_for, requests_of, run_all, uncached_logprobs
from tiny import DEVICE, VOCAB, assert_close, in_chunks, randomise, save_tokenizer, tiny_config, tiny_gpt, tokens

from litmodel import GPT, LLM, KVCache, LitModelError, TokenValues, model
from litmodel.cli.chat import Conversation
from litmodel.engine import runner
from litmodel.engine.caches import kv_buffers
from litmodel.generate import prefill
from litmodel.tokenizer import Tokenizer
from litmodel.windows import SPARE_SLOTS

WINDOW = {"sliding_window": 5, "block_size": 256}
SHAPES = {
    "every layer": WINDOW,
    "three of four": WINDOW | {"n_layer": 4, "sliding_layers": [0, 1, 3], "sliding_window": 21},
    "one token": WINDOW | {"sliding_window": 1},
    "shared keys": WINDOW | GEMMA_4,
    "beside a state": WINDOW
    | {"n_layer": 3, "sliding_layers": [1], "recurrent": "short_conv", "recurrent_layers": [0]},
}


def n_bytes(cache):
    return sum(buffer.nbytes for buffer in kv_buffers(cache))


def test_eleven_windows_of_twelve_layers_cost_little():
    sizes = {"n_layer": 12, "n_head": 8, "n_query_groups": 8, "head_size": 256, "block_size": 4096}
    with torch.device("meta"):
        gpt = GPT(tiny_config(**sizes, sliding_window=64, sliding_layers=range(11)))
    assert n_bytes(gpt.make_kv_cache(1, 4096)) == (4096 + 11 * (64 + SPARE_SLOTS)) * 2 * 8 * 256 * 4


@pytest.mark.parametrize("shape", SHAPES)
def test_calls_of_any_length_equal_the_uncached_model(shape):
    gpt, idx = tiny_gpt(**SHAPES[shape]), tokens(2, 150)
    assert min(k.size(2) for k in gpt.make_kv_cache(2, 150).k) == gpt.config.sliding_window + SPARE_SLOTS
    assert_close(in_chunks(gpt, idx, [3, 60, 1, 1, 16, 17, 51, 1]), gpt(idx))


def test_a_ragged_call_on_rings():
    gpt, rows = tiny_gpt(**WINDOW), tokens(3, 90)
    cache, done = gpt.make_kv_cache(3, 90), [0, 0, 0]
    for new in ([40, 2, 30], [1, 0, 50], [30, 25, 0], [1, 1, 1]):
        places = [torch.arange(start, start + n, device=DEVICE) for start, n in zip(done, new, strict=True)]
        idx = torch.cat([row[own] for row, own in zip(rows, places, strict=True)])
        cu_seqlens = torch.tensor([0, *new], device=DEVICE).cumsum(0)
        logits = gpt(idx[None], torch.cat(places), kv_cache=cache, cu_seqlens=cu_seqlens)[0]
        assert_close(logits, torch.cat([whole[own] for whole, own in zip(gpt(rows), places, strict=True)]))
        done = [start + n for start, n in zip(done, new, strict=True)]


def test_the_tokens_of_a_call_may_come_in_any_order():
    gpt, idx = tiny_gpt(**WINDOW), tokens(1, 61)
    cache, positions = gpt.make_kv_cache(1, 61), torch.arange(61, device=DEVICE)
    for chunk in positions.split(30):
        backwards = chunk.flip(0)
        assert_close(gpt(idx[:, backwards], backwards, kv_cache=cache), gpt(idx)[:, backwards])


def test_activation_checkpointing_runs_a_layer_again_on_the_same_keys():
    gpt, idx, gradients = tiny_gpt(**WINDOW).requires_grad_(True), tokens(1, 80), []
    for gpt.activation_checkpointing in (False, True):
        cache = gpt.make_kv_cache(1, 80)
        with torch.no_grad():
            gpt(idx[:, :50], kv_cache=cache)
        logits = gpt(idx[:, 50:], torch.arange(50, 80, device=DEVICE), kv_cache=cache)
        gradients.append(torch.autograd.grad(logits.square().mean(), list(gpt.parameters())))
    assert_close(*gradients)


def test_a_hook_may_run_attention_again():
    gpt, idx = tiny_gpt(**WINDOW), tokens(1, 70)
    gpt.blocks[0].attn.register_forward_hook(lambda attention, inputs, _: attention.forward(2 * inputs[0], inputs[1]))
    assert_close(in_chunks(gpt, idx, [40, 29, 1]), gpt(idx))


def test_torch_compile_follows_a_long_call_on_a_ring():
    gpt, idx = tiny_gpt(**WINDOW, n_layer=1), tokens(1, 41)
    cache, last = gpt.make_kv_cache(1, 41), torch.tensor([40], device=DEVICE)
    torch.compile(gpt, backend="eager", fullgraph=True)(idx[:, :40], kv_cache=cache)
    assert_close(gpt(idx[:, last], last, kv_cache=cache), gpt(idx)[:, last])


def test_going_back_is_right_or_refused():
    gpt, ids = tiny_gpt(**WINDOW).cpu(), tokens(70).tolist()
    whole, cache = gpt(torch.tensor([ids]))[0], gpt.make_kv_cache(1, 70)
    prefill(gpt, cache, ids)
    nearest = 69 - SPARE_SLOTS
    assert_close(gpt(torch.tensor([[ids[nearest]]]), torch.tensor([nearest]), kv_cache=cache)[0, 0], whole[nearest])
    with pytest.raises(LitModelError, match="can go back by only"):
        gpt(torch.tensor([[ids[nearest - 1]]]), torch.tensor([nearest - 1]), kv_cache=cache)
    assert_close(prefill(gpt, cache, ids[:40], n_cached=30)[0], whole[39])  # it starts again by itself


def test_a_cache_that_is_made_from_the_buffers_of_another():
    class Mine(KVCache):
        pass

    gpt, idx = tiny_gpt(**WINDOW), tokens(1, 80)
    plain = gpt.make_kv_cache(1, 80)
    cache = Mine(plain.k, plain.v)
    chunks = torch.arange(80, device=DEVICE).split([50, 1, 29])
    assert_close(torch.cat([gpt(idx[:, each], each, kv_cache=cache) for each in chunks], dim=1), gpt(idx))


def test_a_window_that_is_taken_away_is_not_read_from_a_ring():
    gpt = tiny_gpt(**WINDOW).cpu()
    cache = gpt.make_kv_cache(1, 80)
    gpt.blocks[1].attn.window = None
    with pytest.raises(LitModelError, match="room for only 21"):
        gpt(tokens(1, 80).cpu(), kv_cache=cache)
    assert [k.size(2) for k in gpt.make_kv_cache(1, 80).k] == [21, 80]


class Unbounded(model.Attention):
    def attend(self, q, k, v, batch):
        return model.attention(q, k, v, batch, self.scale, None, None)


class Gated(model.Attention):
    def forward(self, x, batch):
        return super().forward(x, batch) * x.sigmoid()


class Promised(model.Attention):
    attends_as_usual = True

    def attend(self, q, k, v, batch):
        return super().attend(q, k, v, batch) * q.sigmoid()


class WrittenOut(model.Attention):
    attends_as_usual = True  # but it lacks `batch.in_layer`

    def forward(self, x, batch):
        q, k, v = self.rotate(*self.project(x, batch), batch)
        return self.proj(self.attend(q, k, v, batch).flatten(1), batch)


@pytest.mark.parametrize(("kind", "length"), [(Unbounded, 85), (Gated, 21), (Promised, 21), (WrittenOut, 85)])
def test_an_attention_that_may_look_further_back_keeps_every_token(kind, length, first_use):
    class Mine(GPT):
        def make_attention(self, layer):
            return kind(self, layer)

    gpt, idx = randomise(Mine(tiny_config(**WINDOW))).to(DEVICE).requires_grad_(False), tokens(1, 80)
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        assert gpt.make_kv_cache(1, 85).row_length == length
    assert [f"{kind.__name__} has its own" in str(note.message) for note in notes] == [True] * (length == 85)
    assert_close(in_chunks(gpt, idx, [50, 1, 29]), gpt(idx))
    assert_close(in_chunks(gpt, idx[:, :16], [15, 1]), gpt(idx[:, :16]))  # this cache is just as long as a ring
    out = LLM(gpt).generate_batch([idx[0].tolist()], max_new_tokens=3)[0]
    assert out.logprobs == pytest.approx(uncached_logprobs(gpt, idx[0].tolist() + out.tokens)[-3:], abs=2e-4)


def test_token_values_in_a_layer_beside_those_with_a_window():
    class Decaying(model.Attention):
        def __init__(self, gpt, layer):
            super().__init__(gpt, layer)
            self.decay = TokenValues(layer, 4, running_sum=True)

        def forward(self, x, batch):
            return super().forward(x, self.decay(-x[:, :4].abs(), batch))

        def score_mod(self, score, b, h, q_idx, kv_idx):
            return score + self.decay[b, h, q_idx] - self.decay[b, h, kv_idx]

    gpt, prompt = tiny_gpt(**WINDOW, sliding_layers=[0]), tokens(40).tolist()
    gpt.blocks[1].attn = randomise(Decaying(gpt, 1)).to(DEVICE).requires_grad_(False)
    out = LLM(gpt).generate(prompt, num_beams=2, max_new_tokens=4, temperature=0)
    assert out.logprobs == pytest.approx(uncached_logprobs(gpt, prompt + out.tokens)[-4:], abs=2e-4)


def test_an_edit_to_attention_keeps_every_token(monkeypatch, first_use):
    def attend(self, q, k, v, batch):
        return model.attention(q, k, v, batch, self.scale, 2 * self.window, None)

    monkeypatch.setattr(model.Attention.attend, "__code__", attend.__code__)
    monkeypatch.setattr(model, "model", model, raising=False)
    gpt, idx = tiny_gpt(**WINDOW), tokens(1, 80)
    with pytest.warns(UserWarning, match="keep every token: Attention.attend"):
        assert_close(in_chunks(gpt, idx, [50, 1, 29]), gpt(idx))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_engine_under_pressure(shape):
    llm = LLM(tiny_gpt(**SHAPES[shape]))
    requests = requests_of(llm)
    for request in run_all(engine_for(llm), requests):
        ids = request.prompt + request.completion.tokens
        assert request.completion.logprobs == pytest.approx(
            uncached_logprobs(llm.model, ids)[len(request.prompt) - 1 :], abs=2e-4
        )
    assert_engine_equals(llm, requests, max_batch_tokens=23)
    tight = assert_engine_equals(llm, requests, kv_cache_tokens=112, max_batch_tokens=70)
    assert tight.scheduler.n_preemptions or shape == "one token"


def test_a_sequence_that_holds_a_state_and_no_page_can_be_preempted():
    llm = LLM(tiny_gpt(**SHAPES["one token"], sliding_layers=[1], recurrent="short_conv", recurrent_layers=[0]))
    engine = engine_for(llm, max_batch_size=1, max_batch_tokens=16)
    young, old = (llm.frontend.make_request(tokens(20).tolist(), {"max_new_tokens": 1}) for _ in range(2))
    young.sibling_number = 5
    engine.add(young)
    engine.step()
    assert not young.done  # a window of one needs no page of a prefix, but the state needs all of its tokens
    engine.add(old)
    for _ in range(8):
        engine.step()
    assert [each.completion.finish_reason for each in (young, old)] == ["length"] * 2


def test_replayed_steps_and_guesses(monkeypatch):
    monkeypatch.setattr(runner, "_pads_cheaply", lambda model: True)
    llm = LLM(tiny_gpt(**SHAPES["three of four"]))
    expected = run_all(engine_for(llm), requests_of(llm))
    llm.model.kernels = "auto"
    assert assert_engine_equals(llm, expected).runner.graphs.replays

    llm.frontend.draft = draft = tiny_gpt(**SHAPES["three of four"])
    draft.load_state_dict(llm.model.state_dict())
    draft.ln_f.weight[:6] *= 2  # so that only some guesses are right
    assert_engine_equals(llm, expected[:2])
    request = llm.frontend.make_request(expected[0].prompt, {"max_new_tokens": 25, "temperature": 0})
    list(llm.frontend.stream(request))
    assert request.completion.tokens == expected[0].completion.tokens
    assert 0 < request.draft.n_accepted < request.draft.n_guessed


def test_a_prefix_is_reused_while_its_last_window_is_cached():
    llm, lengths = LLM(tiny_gpt(**SHAPES["three of four"])), []
    llm.model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].numel()))
    engine, shared = engine_for(llm), tokens(100).tolist()
    for prompt in (shared, [*shared[:70], 1, 2]):
        (request,) = run_all(engine, [llm.frontend.make_request(prompt, {"max_new_tokens": 1})])
    assert lengths == [100, 72 - 64]
    expected = uncached_logprobs(llm.model, request.prompt + request.completion.tokens)[-1:]
    assert request.completion.logprobs == pytest.approx(expected, abs=2e-4)


def test_the_same_memory_runs_more_long_requests_and_no_fewer_short_ones():
    def most_at_once(length, **window):
        llm = LLM(tiny_gpt(n_layer=6, block_size=256, **window))
        engine, most = engine_for(llm, kv_cache_tokens=512), 0
        for _ in range(16):
            engine.add(llm.frontend.make_request(tokens(length).tolist(), {"max_new_tokens": 14}))
        while engine.requests:
            engine.step()
            most = max(most, sum(len(each.tokens) > length for each in engine.scheduler.sequences if each.pages))
        return most, n_bytes(engine.runner.cache)

    window = {"sliding_window": 16, "sliding_layers": range(5)}
    (with_windows, size), (without, full_size) = most_at_once(240, **window), most_at_once(240)
    assert size <= full_size and without == 2 and with_windows >= 6  # 16 + 5 * 2 pages each, in place of 6 * 16
    assert most_at_once(17, **window)[0] >= most_at_once(17)[0]


def test_chat_goes_on_from_a_ring_and_starts_again_after_a_long_rewrite(tmp_path):
    save_tokenizer(tmp_path)
    llm, starts = LLM(tiny_gpt(vocab_size=VOCAB, **SHAPES["three of four"]), Tokenizer(tmp_path)), []
    chat, options = Conversation(llm), {"max_new_tokens": 6, "logit_bias": dict.fromkeys(range(64, 90), 30)}
    llm.model.register_forward_pre_hook(lambda _, inputs: starts.append(int(inputs[1][0])))

    def say(text):
        alone = llm.generate([*chat.messages, {"role": "user", "content": text}], **options).text
        starts.clear()
        assert "".join(chat.say(text, **options)) == alone
        return starts[0]

    assert say("Hi") == 0 and say("A longer turn, so that the cache has to grow") > 0 and say("More") > 0
    chat.messages[2]["content"] = "A longer turn"
    assert say("Again") == 0
