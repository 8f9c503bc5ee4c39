"""Rows that start alike give together what each gives alone, with every kind of layer."""

import pytest
import torch
from tiny import assert_close, tiny_gpt

from litmodel import LLM
from litmodel.kernels.cross_entropy.shared_prefixes import SHARED_PREFIXES

ROWS = [[1, 2, 3, 4, 5], [9, 9], [1, 2, 6, 7], [1, 2, 3, 8, 9, 1]]
GEMMA_4 = {"block": "gemma4", "n_layer": 4, "sliding_window": 2, "sliding_layers": [0, 2], "n_kv_shared_layers": 2}
KINDS = {
    "sinks": {"attention_sinks": True, "sliding_window": 2, "sliding_layers": [0]},
    "gated attention": {"attention_gate": True},
    "latent attention": {"kv_latent_size": 16, "latent_key_size": 8, "latent_value_size": 8},
    "gemma4": GEMMA_4 | {"layer_input_size": 4, "n_expert": 3},
    "delta_net": {"recurrent": "delta_net", "recurrent_layers": [1], "delta_key_size": 8, "delta_value_size": 8},
    "short_conv": {"recurrent": "short_conv", "recurrent_layers": [1]},
}


@pytest.mark.parametrize("changes", KINDS.values(), ids=KINDS)
def test_together_equals_alone_and_only_recurrent_layers_share_nothing(changes):
    gpt = tiny_gpt("auto", **changes).requires_grad_()
    if changes.get("block") == "gemma4":  # in fp32 its gradients are 1e-4 from the exact ones, together or alone
        gpt.to("cpu", torch.float64)
    llm, parameters, weights = LLM(gpt), list(gpt.parameters()), torch.randn(13, device=gpt.device)
    together, alone = llm.logprobs(ROWS), [llm.logprobs([row])[0] for row in ROWS]
    assert_close(together, alone)
    losses = [torch.cat(each) @ weights for each in (together, alone)]
    assert_close(*(torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in losses))
    assert SHARED_PREFIXES.allows(gpt) == ("recurrent" not in changes)
