"""However many prompts are being scored, one step makes only so many logits."""

import pytest
import torch
from tiny import tiny_config

from litmodel import GPT, LLM
from litmodel.engine.engine import Engine

VOCAB = 2**17


def run(prompts):
    """Run prompts, each a length and a `score_from`. Gives the jobs, the rows of logits of each step, and the model."""
    llm = LLM(GPT(tiny_config(vocab_size=VOCAB, block_size=512, n_layer=1)))
    engine, rows = Engine(llm.model, llm.frontend.loras, 512, max_batch_tokens=4096), []
    hook = llm.model.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(len(logits)))
    jobs = [llm.frontend.make_request(torch.randint(VOCAB, (n,)).tolist(), {"max_new_tokens": 1}) for n, _ in prompts]
    for job, (_, score_from) in zip(jobs, prompts, strict=True):
        job.score_from = score_from
    assert not any(job.error for job in engine.run(jobs))
    hook.remove()
    return jobs, rows, llm.model


def test_scored_prompts_are_cut_to_the_budget_and_keep_their_scores():
    jobs, rows, model = run([(300, 1), (400, 100), (20, 1)])
    assert len(rows) == 2 and max(rows) <= 512 and sum(rows) == 621
    for job in jobs:
        prompt = torch.tensor(job.prompt)
        with torch.no_grad():
            logprobs = model(prompt[None, :-1])[0].log_softmax(-1)
        expected = logprobs.gather(1, prompt[1:, None])[job.score_from - 1 :, 0]
        assert job.prompt_logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_tokens_that_need_no_logits_are_not_held_back():
    _, rows, _ = run([(400, None), (400, 398), (400, None)])
    assert rows == [5]
