"""A step that is replayed on a CPU gives what running it again would give."""

import pytest
import torch
from tiny import assert_close, tiny_gpt, tokens

from litmodel import LitModelError, use_kernels
from litmodel.kernels.ragged import batch_of
from litmodel.ops.replay import CpuGraph

GROUPS = {"router": "sigmoid", "n_expert_groups": 3, "n_expert_groups_per_token": 2, "shared_expert_size": 20}
CLAMPED = {"swiglu_limit": 0.5, "mlp_bias": True, "router_bias": True}
DELTA_SIZES = {"delta_key_heads": 1, "delta_key_size": 12, "delta_value_size": 10}


@pytest.mark.parametrize("changes", [GROUPS, CLAMPED], ids=["groups", "clamped"])
@torch.inference_mode()
def test_it_follows_the_router_and_the_weights(changes):
    layer = tiny_gpt(n_layer=1, n_expert=6, expert_size=28, **changes).blocks[0].mlp.cpu()
    x, batch, choices = torch.randn(2, 40), batch_of("cpu", [2]), set()
    layer(x, batch)  # the kernels are checked on first use
    with CpuGraph() as graph:
        y = layer(x, batch)
    for _ in range(4):
        x.normal_()
        layer.experts[1].down.weight.neg_()
        graph.replay()
        with use_kernels("torch"):
            assert_close(y, layer(x, batch))
            choices.add(str(layer.route(x, batch)[1]))
    assert len(choices) > 1


@pytest.mark.parametrize("kind", ["delta_net", "short_conv"])
@torch.inference_mode()
def test_it_follows_the_tokens_the_positions_and_the_rows_of_state(kind):
    model, idx = tiny_gpt(recurrent=kind, n_layer=1, conv_bias=True, **DELTA_SIZES).cpu(), tokens(2, 4).cpu()
    expected, cache = model(idx), model.make_kv_cache(2, 8)
    for state in cache.states[0]:
        state.fill_(torch.nan)
    model.kernels = "native"
    token, position, row = torch.zeros(3, 1, dtype=torch.long)
    model(token[None], position, kv_cache=cache, state_rows=row)  # the kernels are checked on first use
    with CpuGraph() as graph:
        logits = model(token[None], position, kv_cache=cache, state_rows=row)
    for t in range(4):
        for sequence in range(2):
            token[0], position[0], row[0] = idx[sequence, t], t, sequence
            graph.replay()
            assert_close(logits[0, 0], expected[sequence, t])
    row[0] = 2
    with pytest.raises(LitModelError, match="row 2"):
        graph.replay()


def test_a_step_that_reads_values_into_python_is_refused():
    with pytest.raises(RuntimeError, match="reads a tensor's values with item"), CpuGraph():
        torch.ones(1).item()
