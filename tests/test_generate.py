from dataclasses import replace
from functools import partial

import pytest
import torch
from tiny import DEVICE, tiny_config, tiny_gpt
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from litmodel import GPT, LLM, LitModelError, SamplingParams
from litmodel.generate import decode, generate, prefill
from litmodel.sampling import SamplingMetadata

PROMPT = [3, 14, 15, 9, 26, 5, 35]
SAMPLED = SamplingParams(max_new_tokens=6, temperature=0.9, top_k=20, top_p=0.9, repetition_penalty=1.2, seed=7)


def test_greedy_tokens_and_logprobs_are_those_of_the_uncached_model(kernels, monkeypatch):
    monkeypatch.setattr("litmodel.generate.PREFILL_CHUNK", 3)
    model = tiny_gpt(kernels)
    chosen, logprobs = zip(*generate(model, PROMPT, SamplingParams(max_new_tokens=5, temperature=0)), strict=True)
    model.kernels = "torch"
    best = model(torch.tensor([PROMPT + list(chosen)], device=DEVICE))[0, len(PROMPT) - 1 : -1].log_softmax(-1).max(-1)
    assert list(chosen) == best.indices.tolist()
    assert list(logprobs) == pytest.approx(best.values.tolist(), abs=1e-4)


def test_prefill_computes_one_row_of_logits(monkeypatch):
    monkeypatch.setattr("litmodel.generate.PREFILL_CHUNK", 3)
    model, rows = tiny_gpt(), []
    model.lm_head.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    prefill(model, model.make_kv_cache(1, 8), PROMPT)
    assert rows == [0, 0, 1]


def test_a_seed_gives_the_same_tokens_on_either_path():
    pytest.importorskip("triton")
    model = tiny_gpt()
    plain = [token for token, _ in generate(model, PROMPT, SAMPLED)]
    model.kernels = "triton"
    assert [token for token, _ in generate(model, PROMPT, SAMPLED)] == plain


def test_nan_logits_are_an_error(kernels):
    model = tiny_gpt(kernels)
    model.ln_f.weight[0] = torch.nan
    with pytest.raises(LitModelError, match="not finite"):
        list(generate(model, PROMPT, SAMPLED))


def test_it_stops_after_an_eos():
    model, params = tiny_gpt(), SamplingParams(max_new_tokens=9, seed=1)
    tokens = [token for token, _ in generate(model, PROMPT, params)]
    stopped = [token for token, _ in generate(model, PROMPT, params, eos_ids={tokens[4]})]
    assert stopped == tokens[: tokens.index(tokens[4]) + 1]


@pytest.mark.parametrize("length", [1, 2, 12])
def test_llm_generate_equals_the_plain_loop(length):
    model, params = tiny_gpt("auto"), replace(SAMPLED, max_new_tokens=length)
    tokens, logprobs = zip(*generate(model, PROMPT, params), strict=True)
    out = LLM(model).generate(PROMPT, **vars(params))
    assert len(tokens) == length and out.tokens == list(tokens)
    assert out.logprobs == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.filterwarnings("ignore:Decode steps are not replayed")
def test_a_decode_of_ones_own_runs_in_every_step_of_llm_generate(monkeypatch):
    def always_seven(*arguments):
        token, logprob, logits = decode(*arguments)
        positions.append(int(arguments[-1]))
        return torch.full_like(token, 7), logprob, logits

    llm, positions = LLM(tiny_gpt("auto")), []
    llm.generate(PROMPT, max_new_tokens=9)  # this leaves a recording of the stock step
    monkeypatch.setattr("litmodel.generate.decode", always_seven)
    assert llm.generate(PROMPT, max_new_tokens=9).tokens[1:] == [7] * 8
    assert positions == list(range(len(PROMPT), len(PROMPT) + 8))


def decode_step(model, cache_length):
    """`decode` on tensors that stay where they are, and the tensor of its position."""
    token, input_pos = torch.tensor([[3], [7]], device=model.device)
    seen = torch.zeros(1, model.config.vocab_size, dtype=torch.bool, device=model.device)
    settings = SamplingMetadata.of([SAMPLED], model.device)
    cache = model.make_kv_cache(1, cache_length)
    for buffer in (*cache.k, *cache.v):  # the step reads earlier slots, which would hold whatever was in memory
        buffer.zero_()
    return partial(decode, model, cache, settings, seen, token, input_pos), input_pos


class Recorder(TorchDispatchMode):
    """Lists each PyTorch operation with its shapes and its Python arguments."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        shapes = tree_map_only(torch.Tensor, lambda t: (t.device.type, t.shape, t.stride()), (args, kwargs))
        self.operations.append((str(operation), shapes))
        return operation(*args, **kwargs or {})


def test_a_decode_step_compiles_and_never_syncs():
    """Meta tensors have no values, so any look at one from the host raises."""
    compile_for = pytest.importorskip("litmodel.workbench.compile_only").compile_for
    sizes = {"n_embd": 2048, "n_head": 32, "n_query_groups": 8, "head_size": 64, "intermediate_size": 8192}
    with torch.device("meta"):
        model = GPT(tiny_config(vocab_size=128256, **sizes))  # two of Llama-3.2-1B's layers
    model.to("meta", torch.bfloat16).kernels = "triton"
    step, _ = decode_step(model, 4096)
    with compile_for("sm_90") as launches, torch.no_grad(), Recorder() as recorder:
        step()
    assert launches
    # Meta tensors let these through: a copy from the host, and indexing by a mask.
    assert not [op for op in recorder.operations if "'cpu'" in str(op) or "lift_fresh" in op[0] or "nonzero" in op[0]]

    model.kernels = "torch"  # the check can fail: this path reads the lengths
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        step()


@torch.no_grad()
def test_nothing_about_the_position_is_baked_into_a_step(monkeypatch):
    """Steps at two lengths are the same operations, grids and scalars."""
    interpreter = pytest.importorskip("litmodel.ops.interpreter")
    model = tiny_gpt("triton", block_size=512, sliding_window=100).cpu()
    step, input_pos = decode_step(model, 512)
    step()  # the kernels are checked on first use

    def note_launch(kernel, *args, grid, **constants):
        arguments = tree_map_only(torch.Tensor, lambda t: t.shape, (args, constants))
        recorder.operations.append((kernel.__name__, grid, arguments))

    monkeypatch.setattr(interpreter, "interpret", note_launch)
    steps = []
    for position in (7, 400):
        input_pos.fill_(position)
        with Recorder() as recorder:
            step()
        steps.append(recorder.operations)
    assert steps[0] == steps[1]
    assert any(len(operation) == 3 for operation in steps[0])  # some were launches of kernels


@pytest.mark.gpu
def test_one_graph_is_replayed_at_every_length(monkeypatch):
    model, options = tiny_gpt(block_size=512), {"max_new_tokens": 300, "temperature": 0}
    expected = [token for token, _ in generate(model, PROMPT, SamplingParams(**options))]
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(graph), replay(graph)))
    model.kernels = "triton"
    assert LLM(model).generate(PROMPT, **options).tokens == expected
    assert len(graphs) == 298  # all but the prefill and the warm-up step
    assert all(graph is graphs[0] for graph in graphs)
