"""Real checkpoints from the Hub, against `transformers`."""

import pytest
import torch
import transformers
from tiny import DEVICE, load, oracle

pytestmark = pytest.mark.real

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("name", [SMOLLM, "openai-community/gpt2", "EleutherAI/pythia-160m"])
@torch.no_grad()
def test_logits_and_32_greedy_tokens(name):
    llm, reference = load(name), oracle(name)
    text = "The llama is a domesticated South American camelid, widely used as"
    idx = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(DEVICE)

    expected = reference.generate(idx, do_sample=False, max_new_tokens=32, eos_token_id=None, pad_token_id=0)
    out = llm.generate(text, raw=True, temperature=0, max_new_tokens=32, ignore_eos=True)
    assert out.tokens == expected[0, idx.size(1) :].tolist()

    # "To rounding", measured: we are about as near to the fp64 result as their own fp32 is.
    ours, theirs, exact = llm.model(expected), reference(expected).logits, reference.double()(expected).logits
    assert (ours - exact).abs().max() < 3 * (theirs - exact).abs().max()


def test_the_triton_kernels_print_the_same_text(cli):
    pytest.importorskip("triton")
    command = ["generate", "--prompt", "The capital of France", "--raw", "--temperature", 0, "--max_new_tokens", 2]
    status, text, notes = cli(*command, "--precision", "32-true", "--kernels", "triton")
    assert (status, text) == cli(*command, "--precision", "32-true", "--kernels", "torch")[:2]
    assert "Paris" in text
    assert ("for study, not speed" in notes) == (DEVICE == "cpu")


@torch.no_grad()
def test_granite_4_has_the_prompt_and_the_logits_of_transformers():
    name, messages = "ibm-granite/granite-4.0-350m", [{"role": "user", "content": "Isn't 12345 a ZIP code?\n\nSay so."}]
    llm, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert llm.tokenizer.encode(tokenizer.decode(ids)) == ids
    idx = torch.tensor([ids], device=DEVICE)
    torch.testing.assert_close(llm.model(idx), oracle(name)(idx).logits, atol=1e-3, rtol=0)
