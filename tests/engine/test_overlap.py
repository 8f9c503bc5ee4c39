"""The engine as it runs on a GPU: the device holds the tables, and the host reads its tokens a step late."""

from dataclasses import replace

import pytest
import torch
from tiny import DEVICE, tiny_gpt

from litmodel import LLM
from litmodel.engine import runner
from litmodel.engine.engine import Engine

OPTIONS = {"max_new_tokens": 24, "temperature": 1.0, "seed": 0, "repetition_penalty": 2.0}


@pytest.fixture
def llm(monkeypatch):
    monkeypatch.setattr(runner, "_pads_cheaply", lambda model: True)
    return LLM(tiny_gpt("auto"))


def start(llm, *requests):
    engine = Engine(llm.model, llm.frontend.loras, 64)
    jobs = [llm.frontend.make_request(prompt, OPTIONS | options) for prompt, options in requests]
    for job in jobs:
        engine.add(job)
    return engine, jobs


def test_a_request_that_ends_early_leaves_no_trace_on_the_next_in_its_slot(llm):
    expected = llm.generate([1, 2], **OPTIONS).tokens
    engine, (first, long) = start(llm, ([1, 2], {"stop_token_ids": [expected[3]]}), ([9], {}))
    while not first.done:
        engine.step()
    engine.add(second := llm.frontend.make_request([1, 2], OPTIONS))
    assert list(engine.run([])) == [long, second]
    assert (first.completion.tokens, second.completion.tokens) == (expected[:4], expected)
    assert long.completion.tokens == llm.generate([9], **OPTIONS).tokens


def test_adapters_with_more_and_with_fewer_tokens_join_a_running_batch(llm):
    frontend = llm.frontend
    for name, size in {"more": 90, "fewer": 9}.items():
        head, embedding = torch.randn(2, size, 40, device=DEVICE) / 6
        handle = frontend.loras.add({}, {"lm_head": (head, None), "wte": (embedding, None)})
        frontend.processors[name] = replace(frontend.processor(), adapter=handle, vocab_size=size)
    engine, jobs = start(llm, ([1, 2], {}))
    for name in ("fewer", "more"):
        for _ in range(5):
            engine.step()
        jobs.append(frontend.make_request([1, 2], OPTIONS, adapter_name=name))
        engine.add(jobs[-1])
    list(engine.run([]))
    for job, name in zip(jobs, (None, "fewer", "more"), strict=True):
        on_the_host = llm.generate([1, 2], adapter_name=name, logit_bias={0: 0}, **OPTIONS)
        assert job.completion.tokens == on_the_host.tokens
        assert job.completion.logprobs == pytest.approx(on_the_host.logprobs, abs=1e-4)
    assert max(jobs[1].completion.tokens) < 9 and max(jobs[2].completion.tokens) > 60
