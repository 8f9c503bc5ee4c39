"""The profile says what ran, why the rest did not, and where the time went."""

import json
import re
import time
from collections import Counter

import pytest
import torch
from tiny import DEVICE, load, randomise, tiny_config, tiny_gpt
from torch.utils.flop_counter import FlopCounterMode

from litmodel import GPT, LLM, KVCache, LitModelError, lora, model, op, use_kernels
from litmodel.files import import_file
from litmodel.kernels.models import RECURRENT, SETTINGS, tiny_model
from litmodel.ops import Work, backends
from litmodel.ops.dispatch import OPS
from litmodel.workbench import profile as profiling
from litmodel.workbench.timeline import OUTSIDE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="it names the kernels of a CPU")

PROMPT = [3, 14, 15, 9, 26]
PEAKS = {"GB/s": 10.0, "TFLOP/s": 0.1}
measure_peaks = profiling._peaks.__wrapped__


@pytest.fixture(autouse=True)
def _known_peaks(monkeypatch):
    monkeypatch.setattr(profiling, "_peaks", lambda *_: PEAKS)


def profile(gpt, **options):
    return LLM(gpt).profile(PROMPT, **{"max_new_tokens": 4} | options)


def ways(rows, name, phase="decode"):
    """How many of an operation's calls went each way."""
    return {(row.backend, row.reason): row.calls for row in rows if (row.name, row.phase) == (name, phase)}


def row_of(rows, name, phase):
    (row,) = [row for row in rows if (row.name, row.phase) == (name, phase)]
    return row


def with_norm(forward):
    """A model whose last norm is this function of x."""
    gpt = tiny_gpt("auto")
    gpt.ln_f = type("Mine", (torch.nn.Module,), {"forward": lambda self, x, batch: forward(x)})()
    return gpt


def test_a_stock_model_runs_a_kernel_for_each_call_and_is_replayed():
    rows = profile(tiny_gpt("auto"))
    in_a_pass = {"linear": 4 * 2 + 1, "rms_norm": 2 + 1, "add_and_norm": 2, "attention": 2, "choose": 1}
    for name, calls in in_a_pass.items():
        assert ways(rows, name, "prefill") == {("native", None): calls}
        assert ways(rows, name) == {("native", None): 3 * calls}
    assert ways(rows, "sample") == {("torch", "it has no CPU kernel"): 3}
    assert {row.phase for row in rows} == {"prefill", "decode"}
    assert sum(row.share for row in rows if row.phase == "decode") == pytest.approx(1)
    assert rows.replay.reason is None and rows.replay.seconds > 0 and rows.replay.eager_seconds > 0
    assert "The step is replayed" in str(rows)


def test_a_hook_is_named_and_costs_only_its_own_calls():
    gpt = tiny_gpt("auto")
    gpt.blocks[0].norm_2.register_forward_hook(lambda module, inputs, output: 2 * output)
    rows = profile(gpt)
    assert ways(rows, "add_and_norm") == {("native", None): 3, ("torch", "hook on blocks.0.norm_2"): 3}
    assert (rows.replay.reason, rows.replay.seconds) == ("hook on blocks.0.norm_2", None)
    assert "The step is not replayed: hook on blocks.0.norm_2." in str(rows)


def test_a_hook_on_an_expert_is_named_and_only_chosen_experts_count():
    gpt = tiny_gpt("auto", n_expert=5, n_expert_per_token=2)
    one_expert = sum(weight.nbytes for weight in gpt.blocks[0].mlp.experts[0].parameters())
    row = row_of(profile(gpt), "run_experts", "decode")
    assert row.bytes == row.calls * (2 * one_expert + 2 * 40 * 4) and row.calls == 6
    gpt.blocks[1].mlp.experts[3].down.register_forward_hook(lambda *_: None)
    hook = "hook on blocks.1.mlp.experts.3.down"
    assert ways(profile(gpt), "run_experts") == {("native", None): 3, ("torch", hook): 3}


def test_an_override_is_named():
    class Doubled(model.Norm):
        def forward(self, x, batch):
            return 2 * super().forward(x, batch)

    class Rounding(KVCache):
        def write(self, layer, slots, k, v):
            return super().write(layer, slots, k.round(), v)

    class Mine(GPT):
        cache_class = Rounding

        def make_norm(self, size):
            return Doubled(self.config, size)

    rows = profile(randomise(Mine(tiny_config())))
    assert ways(rows, "add_and_norm") == {("torch", "Doubled has its own forward"): 6}
    assert ways(rows, "rotate_and_cache") == {("torch", "Rounding has its own write"): 6}
    assert "Doubled, which does not set `safe_to_replay = True`" in rows.replay.reason


def test_with_kernels_torch_nothing_stands_in():
    rows = profile(tiny_gpt("torch"))
    assert {(row.backend, row.reason, row.kernel) for row in rows if row.calls} == {("torch", "kernels=torch", None)}
    assert rows.replay.reason == "kernels=torch"


def test_a_dtype_that_is_declined_is_named_and_a_fallback_counts_as_torch():
    rows = profile(tiny_gpt("auto").bfloat16())
    assert ways(rows, "attention") == {("torch", "the CPU kernel declined 1 row of bfloat16"): 6}
    assert row_of(rows, "attention", "decode").kernel.endswith("fallback.with_sdpa")
    assert rows.replay.reason == "a CPU replays only in fp32"


@pytest.mark.filterwarnings("ignore:The CPU kernels cannot run")
def test_the_lack_of_a_compiler_is_named(monkeypatch, first_use):
    def why_unavailable(backend, device_type):
        return "there is no C compiler" if backend == "native" else None

    monkeypatch.setattr(backends, "why_unavailable", why_unavailable)
    rows = profile(tiny_gpt("auto"))
    assert ways(rows, "rms_norm") == {("torch", "there is no C compiler"): 15}
    assert rows.replay.reason == "there is no C compiler"


@pytest.mark.filterwarnings("ignore:.*falls back")
def test_a_wrong_kernel_is_named():
    @op
    def doubled(x):
        return 2 * x

    doubled.kernel("native")(lambda x: 3 * x)
    ((backend, reason),) = ways(profile(with_norm(doubled)), doubled.name)
    assert backend == "torch" and reason.startswith("the CPU kernel failed its check on first use: on cpu its result")


EDITED = """
from litmodel import op

@op
def shifted(x):
    y = x * x
    y = y + x
    return y - 1

@shifted.kernel("native")
def at_once(x):
    return x * x + x - 1

@shifted.cases
def cases(draw):
    yield draw.normal(3, 8).float()
"""


@pytest.mark.filterwarnings("ignore:.*falls back")
def test_an_edit_is_named_by_its_line(mine, cli):
    assert cli("kernels", "check", mine(EDITED), "--renew")[0] == 0
    assert row_of(profile(with_norm(import_file(mine(EDITED)).shifted)), "shifted", "decode").kernel == "mine.at_once"
    edited = import_file(mine(EDITED.replace("y = y + x", "y = y + 2 * x")))
    assert ways(profile(with_norm(edited.shifted)), "shifted") == {("torch", "mine.py:7 was edited"): 3}


@pytest.mark.filterwarnings("ignore:.*has changed since")
def test_a_replaced_function_is_named(monkeypatch):
    monkeypatch.setitem(model.ACTIVATIONS, "silu", torch.tanh)
    rows, reason = profile(tiny_gpt("auto")), "ACTIVATIONS[silu] in model.py was replaced"
    assert ways(rows, "gated_activation") == {("torch", reason): 6} and rows.replay.reason == reason


def test_a_step_that_reads_values_on_the_host_is_not_replayed(monkeypatch):
    backends.why_unavailable("native", "cpu")
    monkeypatch.setattr(model.attention, "kernels", [])
    assert profile(tiny_gpt("auto")).replay.reason == "attention ran no kernel, and so reads values on the host"


def test_each_moment_is_counted_once_and_first_calls_are_not(monkeypatch):
    """On a clock that moves only when it is told to."""
    now, first_calls = [0.0], [50_000]

    def wait(seconds):
        now[0] += seconds

    monkeypatch.setattr(profiling.Clock, "now", lambda self: wait(1e-9) or now[0])

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return wait(1) or x.clone()

        @staticmethod
        def backward(ctx, dy):
            return wait(20) or dy

    @op
    def inner(x):
        return Slow.apply(x)

    @op
    def outer(x):
        wait(300 + (first_calls.pop() if first_calls else 0))
        return inner(Slow.apply(inner(x)))

    rows = profile(with_norm(lambda x: wait(4000) or outer(x)), train=True)
    seconds = {(row.phase, row.name.rpartition(".")[2]): round(row.seconds) for row in rows if row.seconds > 0.5}
    expected = {("backward", "inner"): 40, ("backward", "outer"): 20, ("forward", "head_cross_entropy"): 4000}
    for phase, n in ("prefill", 1), ("decode", 3), ("forward", 1):
        expected |= {(phase, "inner"): 2 * n, (phase, "outer"): 301 * n}
    assert seconds == expected | {("prefill", OUTSIDE): 4000, ("decode", OUTSIDE): 3 * 4000}
    assert row_of(rows, inner.name, "backward").calls == 2
    assert row_of(rows, outer.name, "decode").share_of_peak is None  # its work may have been done by `inner`


def test_the_clock_agrees_with_the_wall_and_an_operation_may_count_its_own_work():
    @op
    def sleepy(x):
        time.sleep(0.01)
        return x

    sleepy.work(lambda x: Work(flops=10**8))
    started = time.perf_counter()
    rows = profile(with_norm(sleepy))
    row = row_of(rows, sleepy.name, "decode")
    assert 0.03 <= row.seconds < sum(each.seconds for each in rows) < time.perf_counter() - started
    assert row.peak == "arithmetic" and row.share_of_peak == pytest.approx(3e8 / row.seconds / 0.1e12)


@pytest.mark.parametrize("window", [None, 3])
def test_work_is_that_of_the_real_arguments(window):
    gpt = tiny_gpt("auto", sliding_window=window)
    rows = profile(gpt)
    with FlopCounterMode(display=False) as counter, use_kernels("torch"):
        gpt(torch.tensor([PROMPT]), logits_at=slice(-1, None))
    assert row_of(rows, "linear", "prefill").flops == counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    def n_keys(lengths):
        return sum(min(length, window or length) for length in lengths)

    n_layer, q_size, kv_size = 2, 4 * 24, 2 * 24
    assert row_of(rows, "attention", "prefill").flops == n_layer * 4 * q_size * n_keys(range(1, 6))
    decode = row_of(rows, "attention", "decode")
    assert decode.bytes == n_layer * 4 * (3 * 2 * q_size + 2 * kv_size * n_keys([6, 7, 8]))
    assert decode.peak == "bandwidth" and decode.share_of_peak == pytest.approx(decode.bytes / decode.seconds / 10e9)


def test_the_peaks_are_measured(quick_bench):
    peaks = measure_peaks(torch.device("cpu"), torch.float32, True, 1)
    assert peaks.keys() == PEAKS.keys() and all(0 < peak < 1e4 for peak in peaks.values())


@pytest.mark.parametrize("kind", ["frozen", "int4", "adapter", "whole", "checkpointed"])
def test_a_training_step_leaves_everything_as_it_was(kind, llama):
    llm = load(llama, kernels="auto", quantize="int4" if kind == "int4" else None, trainable=kind == "whole")
    if kind == "adapter":
        llm.add_lora(lora_mlp=False, lora_dropout=0.5)
    llm.model.activation_checkpointing = kind == "checkpointed"
    for parameter in llm.model.parameters():
        parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None

    def state():
        parameters = [
            (each.requires_grad, each.grad is not None and each.grad.tolist()) for each in llm.model.parameters()
        ]
        tensors = {name: tensor.tolist() for name, tensor in llm.model.state_dict().items()}
        modules = [(type(each), each.training) for each in llm.model.modules()]
        return parameters, tensors, modules, repr(llm.model.config), torch.get_rng_state().tolist()

    before = state()
    with torch.inference_mode():
        rows = llm.profile(PROMPT, max_new_tokens=2, train=True, temperature=1.0)
    assert state() == before

    n_adapted = {"whole": 0, "adapter": 2 * 2}.get(kind, 2 * 4)
    calls = Counter()
    for row in rows:
        calls[row.phase, row.name] += row.calls
    assert calls["forward", "add_low_rank"] == n_adapted
    assert calls["backward", "attention"] == (4 if kind == "checkpointed" else 2)  # which runs it again
    assert calls["backward", "input_gradient"] == (7 if kind == "int4" else 0)  # the first layer's input needs none
    assert ways(rows, "gated_activation", "forward") == {("native", None): 2}
    if kind == "whole":
        assert {backend for backend, _ in ways(rows, "linear", "forward")} == {"torch"}  # its weights are trained


@pytest.mark.parametrize(
    ("method", "settings"),
    [(None, SETTINGS["latent, grouped experts"]), (None, RECURRENT["DeltaNet"]), ("adapter_v2", {})],
    ids=["latent attention and experts", "recurrent", "Adapter V2"],
)
def test_other_layers_have_the_calls_that_their_operations_count(method, settings):
    gpt = tiny_model(method, **settings)
    rows = profile(gpt, max_new_tokens=2, train=True)
    before = {op: op.calls["native"] for op in OPS.values()}
    LLM(gpt).generate(PROMPT, max_new_tokens=1)
    counted = {op.name: op.calls["native"] - n for op, n in before.items() if op.calls["native"] > n}
    assert {row.name: row.calls for row in rows if (row.phase, row.backend) == ("prefill", "native")} == counted
    assert ("add_low_rank" in {row.name for row in rows if row.phase == "backward"}) == (method is None)


def test_a_loaded_adapter_makes_way_for_one_that_trains(llama, tmp_path):
    llm = load(llama, quantize="int8")
    llm.add_lora(lora_mlp=False)
    llm.save(tmp_path / "adapter")
    llm = load(tmp_path / "adapter", kernels="auto")
    rows = llm.profile(PROMPT, max_new_tokens=2, train=True)
    assert row_of(rows, "add_low_rank", "decode").calls == 4 and row_of(rows, "add_low_rank", "backward").calls == 8
    assert isinstance(llm.model.blocks[0].attn.qkv, lora.FrozenLinear)


def test_a_kernel_with_no_backward_pass_is_torch_in_that_pass():
    @op
    def squared(x):
        return x * x

    squared.kernel("native")(lambda x: x.detach().square())
    rows = profile(with_norm(squared), train=True)
    assert ways(rows, squared.name, "forward") == {("native", None): 1}
    assert ways(rows, squared.name, "backward") == {("torch", "the CPU kernel has no backward pass"): 1}


TRITON = """
import triton
import triton.language as tl
from litmodel.model import rms_norm

@triton.jit
def kernel(y, x, weight, size, eps, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * size + column, mask=column < size, other=0)
    gain = tl.load(weight + column, mask=column < size, other=0)
    tl.store(y + tl.program_id(0) * size + column, row * tl.rsqrt(tl.sum(row * row) / size + eps) * gain, column < size)

@rms_norm.kernel("triton")
def my_norm(x, weight, eps, plus_one):
    kernel[(len(x),)](y := x.new_empty(x.shape), x, weight, x.size(1), eps, 128)
    return y
"""


def test_a_users_triton_kernel_is_found_and_the_interpreter_shows_no_time(mine, cli, llama, monkeypatch):
    pytest.importorskip("triton")
    backends.why_unavailable("triton", "cpu")
    monkeypatch.setattr(model.rms_norm, "kernels", list(model.rms_norm.kernels))
    flags = "--kernels", "triton", "--prompt", "Hi", "--raw", "--max_new_tokens", 2
    status, out, _ = cli("profile", llama, "--kernel_file", mine(TRITON), *flags)
    assert status == 0 and len(re.findall(r"rms_norm +triton +3 +ran mine.my_norm", out)) == 2
    assert "interpreter, whose times say nothing" in out and " ms" not in out and "%" not in out


def test_operations_have_their_names_in_torch_profiler_and_replay_goes_on():
    llm, options = LLM(tiny_gpt("auto")), {"max_new_tokens": 8, "temperature": 0}
    with torch.profiler.profile() as profiler:
        tokens = llm.generate(PROMPT, **options).tokens
    with use_kernels("torch"):
        assert tokens == llm.generate(PROMPT, **options).tokens
    # Prefill, and the three steps that come before the replays.
    assert Counter(event.name for event in profiler.events())["attention"] == 2 * (1 + 3)


def test_the_command_writes_a_chrome_trace(cli, llama, tmp_path):
    status, out, err = cli("profile", llama, "--train", "--max_new_tokens", 3, "--trace", tmp_path / "trace.json")
    assert status == 0 and "Backward: training a new LoRA" in out and "Wrote" in err
    names = Counter(event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"])
    assert [names[name] for name in ("prefill", "decode", "forward", "backward", "attention")] == [1, 1, 1, 1, 2 * 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 1}, "needs a decode step"),
        ({"max_new_tokens": "8"}, "max_new_tokens"),
        ({"num_beams": 2}, "num_beams is not one"),
        ({"train": "lora"}, "train must be True or False"),
        ({"trace": True}, "trace must be the path"),
        ({"trace": "no/such/folder/trace.json"}, "Cannot write no/such"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(LitModelError, match=message):
        profile(tiny_gpt(), **options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max_new_tokens", 1], "must be 2 or more"),
        (["--draft", "ngram"], "Leave out --draft"),
        (["--trace", "."], "Cannot write"),
        (["--kernel_file", "missing.py"], "There is no file"),
        (["--kernel_file", "notes.txt"], "ends in .py"),
    ],
)
def test_a_bad_flag_is_named_before_the_model_loads(flags, message, cli):
    status, out, err = cli("profile", "./no_such_model", *flags)
    assert (status, out) == (1, "") and message in err
