"""With every kind of layer, the plain loop, chat and the engine give what the model gives with no cache."""

from dataclasses import replace

import pytest
import torch
from tiny import DEVICE, VOCAB, save_tokenizer, tiny_gpt, tokens

from litmodel import LLM, LitModelError
from litmodel.checkpoint.adapters import open_model
from litmodel.cli.chat import Conversation
from litmodel.engine import engine as engine_file
from litmodel.engine import runner
from litmodel.engine.engine import Engine
from litmodel.engine.graphs import GraphRunner
from litmodel.tokenizer import Tokenizer

DELTA = {"recurrent": "delta_net", "delta_key_heads": 2, "delta_key_size": 16, "delta_value_size": 16}
KINDS = {
    "delta_net": DELTA | {"recurrent_layers": [0]},
    "only short_conv": {"recurrent": "short_conv"},
    "latent": {"kv_latent_size": 16, "latent_key_size": 8, "latent_value_size": 12, "head_size": 8},
    "shared kv": {"block": "gemma4", "n_layer": 4, "n_kv_shared_layers": 2, "local_head_size": 8}
    | {"sliding_window": 5, "sliding_layers": [0, 2], "rope_local_base": 100.0},
    "experts": {"n_expert": 4},
}
OPTIONS = "max_new_tokens", "temperature", "seed", "num_beams"


def uncached_logprobs(gpt, ids):
    """Of every token but the first."""
    kernels, gpt.kernels = gpt.kernels, "torch"
    idx = torch.tensor(ids, device=DEVICE)
    logprobs = gpt(idx[None, :-1])[0].log_softmax(-1).gather(1, idx[1:, None])[:, 0]
    gpt.kernels = kernels
    return logprobs.tolist()


def assert_is_the_models(gpt, prompt, out):
    assert out.logprobs == pytest.approx(uncached_logprobs(gpt, prompt + out.tokens)[len(prompt) - 1 :], abs=2e-4)


@pytest.mark.parametrize(("kind", "like_a_gpu"), [("delta_net", False), *((kind, True) for kind in KINDS)])
def test_chunks_preemption_samples_beams_and_scores(kind, like_a_gpu, monkeypatch):
    monkeypatch.setattr(runner, "_pads_cheaply", lambda model: like_a_gpu)
    llm = LLM(tiny_gpt("auto", **KINDS[kind]))
    frontend, shared, options = llm.frontend, tokens(21).tolist(), {"max_new_tokens": 14}
    jobs = frontend.make_requests(shared, options | {"temperature": 1.0, "seed": 1}, 2)
    jobs += [frontend.make_request(prompt, options | {"num_beams": 3}) for prompt in (shared[:15], [5])]
    jobs += [frontend.make_request(prompt, options) for prompt in ([7], shared + [1, 2])]
    jobs[-1].score_from = 1
    engine = Engine(llm.model, frontend.loras, 64, max_batch_size=5, max_batch_tokens=11, kv_cache_tokens=112)
    assert [job.error for job in engine.run(jobs)] == [None] * len(jobs)

    for job in jobs:
        assert_is_the_models(llm.model, job.prompt, job.completion)
        alone = llm.generate(job.prompt, **{name: vars(job.params)[name] for name in OPTIONS})
        assert alone.tokens == job.completion.tokens
        assert_is_the_models(llm.model, job.prompt, alone)
    assert jobs[-1].prompt_logprobs == pytest.approx(uncached_logprobs(llm.model, jobs[-1].prompt), abs=2e-4)
    assert not like_a_gpu or engine.runner.graphs.replays
    scheduler = engine.scheduler
    assert scheduler.n_preemptions and (not scheduler.states or scheduler.states.n_free == 5)


def test_more_beams_than_states():
    llm, options = LLM(tiny_gpt(**KINDS["only short_conv"])), {"num_beams": 4, "max_new_tokens": 6}
    (out,) = llm.generate_batch([[1, 2, 3]], max_batch_size=2, **options)
    assert out.tokens == llm.generate([1, 2, 3], **options).tokens
    assert_is_the_models(llm.model, [1, 2, 3], out)


@pytest.mark.filterwarnings("ignore:The decode step cannot be recorded")
@pytest.mark.parametrize("reads_a_value", [False, True])
def test_a_step_that_is_run_twice_moves_a_state_once(reads_a_value, first_use):
    gpt = tiny_gpt("auto", **KINDS["only short_conv"])
    cache, rows = gpt.make_kv_cache(1, 4, 3), torch.tensor([1], device=DEVICE)
    state = cache.states[0][0].zero_()

    def step():
        total = state[1].add_(1).sum()
        return (total * total.item() if reads_a_value else total,)

    replayed = GraphRunner(step, gpt, cache)
    for _ in range(5):
        replayed(state_rows=rows)
    assert state[:, 0, 0].tolist() == [0, 5, 0] and replayed.replays != reads_a_value


@pytest.mark.parametrize("kind", KINDS)
def test_the_cache_fills_its_share_of_memory_and_no_more(kind, monkeypatch):
    gpt = tiny_gpt(**KINDS[kind]).cpu()
    monkeypatch.setattr(engine_file, "free_memory", lambda device: 4 * 200_000)
    cache = Engine(gpt, LLM(gpt).frontend.loras, 64, max_batch_size=2000).runner.cache
    buffers = [*cache.k, *cache.v, *(each for states in cache.states.values() for each in states)]
    sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() // len(x) * (len(x) - 1) for x in buffers}
    but_the_spare_row = sum(sizes.values())
    assert (99_000 if kind == "only short_conv" else 187_000) < but_the_spare_row <= 200_000


@pytest.mark.parametrize("kind", ["delta_net", "latent", "shared kv"])
def test_chat_reuses_what_it_can_after_a_plain_turn_a_rewritten_one_and_a_broken_one(kind, tmp_path):
    save_tokenizer(tmp_path)
    llm = LLM(tiny_gpt(vocab_size=VOCAB, block_size=256, **KINDS[kind]), Tokenizer(tmp_path))
    chat, starts, requests = Conversation(llm), [], []
    frontend, options = llm.frontend, {"max_new_tokens": 4, "logit_bias": dict.fromkeys(range(64, 90), 30)}
    make_request = frontend.make_request
    frontend.make_request = lambda *arguments: requests.append(make_request(*arguments)) or requests[-1]
    llm.model.register_forward_pre_hook(lambda _, inputs: starts.append(inputs[1:] and int(inputs[1][0])))

    def say(text):
        starts.clear()
        list(chat.say(text, **options))
        assert_is_the_models(llm.model, requests[-1].prompt, requests[-1].completion)
        return starts[0]

    def interrupt(*_):
        raise KeyboardInterrupt

    assert say("Hi") == 0 and say("A longer turn, so that the cache grows") == len(requests[0].prompt) + 3
    chat.messages[-1]["content"] = "?"
    assert (say("More") == 0) == (kind == "delta_net")
    with llm.model.ln_f.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        say("Stop")
    assert (say("Again") == 0) == (kind != "latent")  # a window has lost keys to the broken turn


def test_speculation_is_refused_by_name(llama, monkeypatch):
    recurrent, plain = tiny_gpt(**KINDS["delta_net"]), tiny_gpt()
    for gpt, draft, role in [(recurrent, "ngram", "model"), (plain, recurrent, "draft model")]:
        (llm := LLM(gpt)).frontend.draft = draft
        with pytest.raises(LitModelError, match=f"the {role} has recurrent layers .delta_net"):
            llm.generate([1], max_new_tokens=4)

    checkpoint, _ = open_model(llama)
    vars(checkpoint)["config"] = replace(checkpoint.config, **DELTA)
    monkeypatch.setattr("litmodel.api.open_model", lambda *_: (checkpoint, None))
    with pytest.raises(LitModelError, match="the model has recurrent layers"):
        LLM.load(llama, draft="ngram")
