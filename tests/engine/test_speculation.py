"""With a draft, the text is the same as without one, and takes fewer steps."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny import load, save_model
from tiny_adapters import save_adapter

from litmodel import LitModelError, ModelServer
from litmodel.engine import fast_decode, runner
from litmodel.engine.speculation import NgramDraft
from litmodel.kernels.attention import native
from litmodel.model import attention


@pytest.fixture(scope="module")
def folders(llama, tmp_path_factory):
    """An adapter, and a draft model that is the model with some noise, so that it is often right and often wrong."""
    folder = tmp_path_factory.mktemp("speculation")
    save_adapter(llama, folder / "adapter")
    file = save_model("llama", folder / "draft") / "model.safetensors"
    save_file({name: w + 0.01 * torch.randn_like(w) for name, w in load_file(file).items()}, file, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def models(llama, folders):
    drafts = {None: None, "ngram": "ngram", "model": folders / "draft"}
    return {
        name: load(llama, kernels="auto", draft=each, adapters={"a": folders / "adapter"})
        for name, each in drafts.items()
    }


REQUESTS = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(64, 66), min_size=1, max_size=40),
        "max_new_tokens": st.integers(1, 40),
        "seed": st.integers(0, 99),
        "temperature": st.sampled_from([0, 0, 0.3, 1.0]),
        "adapter_name": st.sampled_from([None, None, "a"]),
    },
    optional={
        "logit_bias": st.just({64: 9, 65: 9, 66: 8}),  # then the output repeats the prompt's n-grams
        "repetition_penalty": st.just(1.2),
        "frequency_penalty": st.just(0.1),
        "stop": st.sampled_from(["aab", "cc"]),
        "stop_token_ids": st.just([66]),
        "json_schema": st.just({"type": "array", "items": {"const": "ab"}, "minItems": 4}),
    },
)

CROWDED = {"max_new_tokens": 60, "seed": 0, "temperature": 0, "logit_bias": {64: 9, 65: 9}}  # three overfill the cache


@pytest.fixture(params=["as on a CPU", "as on a GPU"])
def device_style(request, monkeypatch):
    """A GPU pads its batches, replays every step, those with guesses too, and launches a step ahead."""
    if request.param == "as on a GPU":
        monkeypatch.setattr(runner, "_pads_cheaply", lambda model: True)
        monkeypatch.setattr(fast_decode, "_is_gpu", lambda model: True)

        def as_single_queries(q, k, v, batch, *rule):  # a few queries then need no look at the lengths
            is_few = batch.kv_cache is not None and (batch.tokens_each or 9) <= 8
            return native.with_c(q, k, v, replace(batch, decoding=True) if is_few else batch, *rule)

        (kernel,) = (each for each in attention.kernels if each.function is native.with_c)
        monkeypatch.setattr(kernel, "function", as_single_queries)


@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_the_output_is_that_of_plain_decoding(models, draft, device_style):
    totals = torch.zeros(3, dtype=torch.long)

    @seed(0)  # `derandomize` would seed from this function's text, so a rename in it would change the examples
    @settings(max_examples=6, database=None, deadline=None)
    @given(st.lists(REQUESTS, min_size=1, max_size=6), st.sampled_from([4, 9, 64]))
    @example([CROWDED | {"prompt": [64 + n] * 5} for n in range(3)], 64)
    def check(requests, max_batch_tokens):
        expected = [models[None].generate(**request) for request in requests]
        alone = [models[draft].generate(**request) for request in requests]
        with ModelServer(models[draft], kv_cache_tokens=96, max_batch_tokens=max_batch_tokens) as server:
            pending = [server.submit(**request) for request in requests]
        for outs in (alone, [request.result() for request in pending]):
            for out, plain in zip(outs, expected, strict=True):
                assert (out.tokens, out.text, out.finish_reason) == (plain.tokens, plain.text, plain.finish_reason)
                assert out.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
        scheduler, drafts = server._thread.engine.scheduler, [request._state.draft for request in pending]
        assert scheduler.blocks.n_free == scheduler.blocks.n_pages
        totals.add_(
            torch.tensor([sum(d.n_accepted for d in drafts), sum(d.n_guessed for d in drafts), scheduler.n_preemptions])
        )

    check()
    n_accepted, n_guessed, n_preemptions = totals.tolist()
    assert 20 < n_accepted < n_guessed and n_preemptions > 0


@pytest.mark.parametrize("batched", [False, True])
def test_a_draft_that_is_always_right_saves_most_steps(llama, kernels, batched):
    llm, calls = load(llama, kernels=kernels, draft=llama), []
    llm.model.register_forward_hook(lambda *_: calls.append(1))
    llm.frontend.draft.kernels = "torch"
    options = {"max_new_tokens": 16, "ignore_eos": True, "temperature": 0.7, "seed": 1}
    out = llm.generate_batch([[1, 2]], **options)[0] if batched else llm.generate([1, 2], **options)
    assert out.tokens == load(llama).generate([1, 2], **options).tokens and len(calls) <= 9


def test_a_draft_that_is_always_wrong_is_seldom_asked(llama, monkeypatch):
    asked = []
    monkeypatch.setattr(NgramDraft, "propose", lambda self, tokens, count, _: asked.append(count) or [260] * count)
    load(llama, draft="ngram").generate([1], max_new_tokens=100, logit_bias={260: -100}, ignore_eos=True)
    assert len(asked) <= 8 and asked[-1] == 2


def test_longrope_changes_its_angles_at_the_same_token(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "rope_type": "longrope"}
    folder = save_model("phi3", tmp_path, rope_scaling=factors, original_max_position_embeddings=16)
    options = {"max_new_tokens": 20, "ignore_eos": True}
    llm, expected = load(folder, draft=folder), load(folder).generate([5] * 9, **options).logprobs
    for out in (llm.generate([5] * 9, **options), *llm.generate_batch([[5] * 9], **options)):
        assert out.logprobs == pytest.approx(expected, abs=1e-4)


def test_the_command_reports_the_acceptance_rate(cli, llama):
    command = "generate", llama, "--prompt", "Hi", "--max_new_tokens", 20, "--precision", "32-true"
    status, out, shown = cli(*command, "--draft", llama)
    assert (status, out) == cli(*command)[:2] and re.search(r"100% of \d+ guesses accepted", shown)


def test_a_draft_with_another_vocabulary_is_refused(llama, tmp_path):
    other = save_model("llama", tmp_path)
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"a":', '"ab":'))
    with pytest.raises(LitModelError, match="another vocabulary"):
        load(llama, draft=other)


def test_a_small_batch_guesses_however_many_requests_wait(models):
    frontend = models["ngram"].frontend
    requests = [frontend.make_request([64] * 9, {"regex": "a{12}"}) for _ in range(9)]
    assert all(request.draft.n_guessed > 0 for request in frontend.run_batch(requests, max_batch_size=3))


def test_a_damaged_draft_is_named_as_the_cause(llama, folders):
    llm = load(llama, draft=folders / "draft")
    llm.frontend.draft.ln_f.weight.fill_(torch.nan)
    with pytest.raises(LitModelError, match=r"The draft failed.*not finite"):
        llm.generate([1, 2], max_new_tokens=9, ignore_eos=True)
