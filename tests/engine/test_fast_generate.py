"""LongRoPE changes its angles at one length, and each token is still the one that the model gives with no cache."""

import pytest
import torch
from tiny import DEVICE, tiny_gpt

from litmodel import LLM

ORIGINAL_CONTEXT = 8
LONGROPE = {
    "rope_scaling": "longrope",
    "rope_short_factors": [1.0] * 12,
    "rope_long_factors": [4.0] * 12,
    "rope_original_block_size": ORIGINAL_CONTEXT,
}


@pytest.mark.parametrize(("n_prompt", "n_new"), [(3, 5), (3, 6), (3, 7), (3, 12), (8, 4), (9, 4)])
@torch.no_grad()
def test_longrope_equals_the_uncached_model(n_prompt, n_new):
    llm, tokens, logprobs = LLM(tiny_gpt("auto", **LONGROPE)), list(range(n_prompt)), []
    out = llm.generate(tokens, max_new_tokens=n_new, temperature=0, frequency_penalty=1.0)
    for _ in range(n_new):
        logits = llm.model(torch.tensor([tokens], device=DEVICE))[0, -1].cpu()
        counts = torch.bincount(torch.tensor(tokens[n_prompt:], dtype=torch.long), minlength=len(logits))
        tokens.append(int((logits - counts).argmax()))
        logprobs.append(logits.log_softmax(-1)[tokens[-1]].item())
    assert out.tokens == tokens[n_prompt:] and out.logprobs == pytest.approx(logprobs, abs=1e-4)
