"""What the tests of windows, policies and declared buffers share: a mixed workload, run in several ways."""

from dataclasses import asdict

import pytest
import torch
from tiny import DEVICE

from litmodel.engine.engine import Engine

GEMMA_4 = {"block": "gemma4", "n_layer": 6, "n_kv_shared_layers": 2, "local_head_size": 8, "rope_local_base": 100.0}
GEMMA_4 |= {"sliding_layers": [0, 1, 2, 4]}


def uncached_logprobs(gpt, ids):
    idx = torch.tensor([ids], device=DEVICE)
    return gpt(idx)[0, :-1].log_softmax(-1).gather(1, idx[0, 1:, None])[:, 0].tolist()


def requests_of(llm):
    """Long and short prompts, some of which start alike. They are greedy, sampled, and searched with beams."""
    ids = torch.randint(61, (160,), generator=torch.Generator().manual_seed(0)).tolist()
    asked = [
        (ids[:70], {"temperature": 0}),
        (ids[:50] + ids[90:99], {"temperature": 1.0, "seed": 1}),
        (ids[100:103], {"temperature": 1.0, "seed": 2}),
        (ids[:33], {"num_beams": 3, "temperature": 0}),
        (ids[:70], {"temperature": 1.0, "seed": 3}),
        (ids[110:], {"temperature": 0}),
    ]
    return [llm.frontend.make_request(prompt, {"max_new_tokens": 25} | options) for prompt, options in asked]


def engine_for(llm, **limits):
    return Engine(llm.model, llm.frontend.loras, 256, **{"max_batch_size": 16} | limits)


def run_all(engine, requests):
    list(engine.run(requests))
    for request in requests:
        if request.error:
            raise request.error
    assert engine.scheduler.blocks.n_free == engine.scheduler.blocks.n_pages
    return requests


def assert_engine_equals(llm, finished, **limits):
    """Run finished requests again, all together. Returns the engine."""
    engine = engine_for(llm, **limits)
    again = run_all(engine, [llm.frontend.make_request(each.prompt, asdict(each.params)) for each in finished])
    for ours, expected in zip(again, finished, strict=True):
        assert ours.completion.tokens == expected.completion.tokens
        assert ours.completion.logprobs == pytest.approx(expected.completion.logprobs, abs=2e-4)
    return engine
