"""The engine as it runs on a GPU: the device holds the tables, and the host reads its tokens a step late."""

from dataclasses import replace

import pytest
import torch
from tiny import DEVICE, tiny_gpt

from litmodel import LLM
from litmodel.engine import runner, tables
from litmodel.engine.engine import Engine
from litmodel.engine.frontend import frontend_of
from litmodel.engine.graphs import Pending

OPTIONS = {"max_new_tokens": 24, "temperature": 1.0, "seed": 0, "repetition_penalty": 2.0}


@pytest.fixture
def llm(monkeypatch):
    monkeypatch.setattr(runner, "_pads_cheaply", lambda model: True)
    return LLM(tiny_gpt("auto"))


def start(llm, *requests):
    engine = Engine(llm.model, frontend_of(llm).loras, 64)
    jobs = [frontend_of(llm).make_request(prompt, OPTIONS | options) for prompt, options in requests]
    for job in jobs:
        engine.add(job)
    return engine, jobs


@pytest.mark.parametrize(("options", "order"), [({}, "LLRLRR"), ({"logit_bias": {3: 1}}, "LRLRLR")])
def test_a_step_is_launched_before_the_last_is_read_unless_the_host_needs_its_logits(options, order, llm, monkeypatch):
    engine, (job,) = start(llm, ([1, 2], options | {"max_new_tokens": 3}))
    events, run, read = [], engine.runner.run, Pending.read
    engine.runner.run = lambda plan: (events.extend("L" * len(plan.work)), run(plan))[1]
    monkeypatch.setattr(Pending, "read", lambda self: (events.append("R"), read(self))[1])
    assert list(engine.run([])) == [job] and "".join(events) == order


def test_a_request_that_ends_early_leaves_no_trace_on_the_next_in_its_slot(llm):
    expected = llm.generate([1, 2], **OPTIONS).tokens
    engine, (first, long) = start(llm, ([1, 2], {"stop_token_ids": [expected[3]]}), ([9], {}))
    while not first.done:
        engine.step()
    engine.add(second := frontend_of(llm).make_request([1, 2], OPTIONS))
    assert list(engine.run([])) == [long, second]
    assert (first.completion.tokens, second.completion.tokens) == (expected[:4], expected)
    assert long.completion.tokens == llm.generate([9], **OPTIONS).tokens


def test_the_tables_are_written_only_when_a_sequence_needs_a_page(llm, monkeypatch):
    engine, _ = start(llm, ([1] * 10, {}), ([2] * 20, {}))
    engine.step()
    written, upload = [], tables.upload
    monkeypatch.setattr(tables, "upload", lambda values, device: (written.append(values), upload(values, device))[1])
    list(engine.run([]))
    assert [[(slot, place) for slot, place, _ in entries] for entries in written] == [[(0, 1)], [(1, 2)], [(0, 2)]]


def test_adapters_with_more_and_with_fewer_tokens_join_a_running_batch(llm):
    frontend = frontend_of(llm)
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
