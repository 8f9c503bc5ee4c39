from collections import Counter
from functools import partial

import pytest
import torch
from tiny import DEVICE, tiny_config, tiny_gpt
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from litmodel import GPT, LitModelError, SamplingParams
from litmodel.generate import decode, generate, prefill
from litmodel.sampling import SamplingMetadata

PROMPT = [3, 14, 15, 9, 26, 5, 35]
SAMPLED = SamplingParams(max_new_tokens=6, temperature=0.9, top_k=20, top_p=0.9, repetition_penalty=1.2, seed=7)
LAYER_KERNELS = [
    "rms_norm_kernel",
    "rope_kernel",
    "decode_kernel",
    "merge_kernel",
    "rms_norm_kernel",
    "gated_activation_kernel",
]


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


def decode_step(model, cache_length):
    """`decode` on tensors that stay where they are, and the tensor of its position."""
    token, input_pos = torch.tensor([[3], [7]], device=model.device)
    seen = torch.zeros(1, model.config.vocab_size, dtype=torch.bool, device=model.device)
    settings = SamplingMetadata.of([SAMPLED], model.device)
    return partial(decode, model, model.make_kv_cache(1, cache_length), settings, seen, token, input_pos), input_pos


class Recorder(TorchDispatchMode):
    """Lists each PyTorch operation with its shapes and its Python arguments."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.launches = []  # those that start work on a GPU: all but views, allocations and questions about dtypes

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        shapes = tree_map_only(torch.Tensor, lambda t: (t.device.type, t.shape, t.stride()), (args, kwargs))
        self.operations.append((str(operation), shapes))
        if not (operation.is_view or "empty" in str(operation) or "promote_types" in str(operation)):
            self.launches.append(str(operation))
        return operation(*args, **kwargs or {})


def step_on_meta(target, n_layer):
    """A decode step with Llama-3.2-1B's layers: the step, its Triton launches and its PyTorch operations."""
    compile_for = pytest.importorskip("litmodel.kernels.compile_only").compile_for
    sizes = {"n_embd": 2048, "n_head": 32, "n_query_groups": 8, "head_size": 64, "intermediate_size": 8192}
    with torch.device("meta"):
        model = GPT(tiny_config(n_layer=n_layer, vocab_size=128256, **sizes))
    model.to("meta", torch.bfloat16).kernels = "triton"
    step, _ = decode_step(model, 4096)
    with compile_for(target) as launches, torch.no_grad(), Recorder() as recorder:
        step()
    return step, [launch.name for launch in launches], recorder


def test_with_cublas_a_layer_decodes_in_eleven_launches():
    steps = [step_on_meta("sm_90", n_layer) for n_layer in (1, 2)]
    one, two = (Counter(launches + recorder.launches) for _, launches, recorder in steps)
    assert two - one == Counter(LAYER_KERNELS) + Counter({"aten.mm.default": 4, "aten.add.Tensor": 1})
    assert (two - one).total() == 11


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90"])
def test_a_decode_step_compiles_and_never_syncs(target):
    """Meta tensors have no values, so any look at one from the host raises."""
    step, launches, recorder = step_on_meta(target, n_layer=2)
    assert launches == [
        "rope_tables_kernel",
        *2 * LAYER_KERNELS,
        "rms_norm_kernel",
        "summarise_kernel",
        "choose_kernel",
    ]
    # Meta tensors let these through: a copy from the host, and indexing by a mask.
    assert not [op for op in recorder.operations if "'cpu'" in str(op) or "lift_fresh" in op[0] or "nonzero" in op[0]]

    step.args[0].kernels = "torch"  # the check can fail: this path reads the lengths
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        step()


@torch.no_grad()
def test_nothing_about_the_position_is_baked_into_a_step(monkeypatch):
    """Steps at two lengths are the same operations, grids and scalars."""
    interpreter = pytest.importorskip("litmodel.kernels.interpreter")
    model = tiny_gpt("triton", block_size=512, sliding_window=100).cpu()
    step, input_pos = decode_step(model, 512)
    step()  # the kernels are checked on first use

    def note_launch(kernel, grid, *args, **constants):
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
    launched = Counter(operation[0] for operation in steps[0] if len(operation) == 3)
    assert launched > Counter(name for name in 2 * LAYER_KERNELS if name != "merge_kernel")  # a CPU needs no splits


@pytest.mark.gpu
def test_one_graph_is_replayed_at_every_length(monkeypatch):
    model, params = tiny_gpt(block_size=512), SamplingParams(max_new_tokens=300, temperature=0)
    expected, graphs, replay = [token for token, _ in generate(model, PROMPT, params)], [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(graph), replay(graph)))
    model.kernels = "triton"
    assert [token for token, _ in generate(model, PROMPT, params)] == expected
    assert len(graphs) == 298  # all but the prefill and the warm-up step
    assert all(graph is graphs[0] for graph in graphs)
