"""What a person hooks, overrides or edits is what runs, on every kind of kernel, and a wrong kernel is caught."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny import DEVICE, assert_close, randomise, tiny_config, tiny_gpt, tokens
from torch.utils.checkpoint import checkpoint

import litmodel
from litmodel import GPT, KVCache, LitModelError, SamplingParams, lora, model, sampling, use_kernels
from litmodel.engine.fast_generate import fast_generate as generate
from litmodel.generate import prefill
from litmodel.logprobs import cross_entropy, pack
from litmodel.ops import backends
from litmodel.ops.dispatch import OPS
from litmodel.workbench import suites

PROMPT = [3, 14, 15, 9, 26]
GREEDY = SamplingParams(max_new_tokens=6, temperature=0)
pytestmark = pytest.mark.filterwarnings("ignore:The model has a hook")


@pytest.fixture(params=["native", "triton"])
def backend(request, monkeypatch):
    """Makes `auto` mean this kind of kernel, as it does on a CPU or on a GPU."""
    if request.param == "triton":
        pytest.importorskip("triton")
    elif DEVICE != "cpu":
        pytest.skip("the tiny models are on the GPU")

    usual = backends.backends_for
    monkeypatch.setattr(backends, "backends_for", lambda c, device: usual(request.param if c == "auto" else c, device))
    monkeypatch.setattr(backends, "noted", set())
    return request.param


@pytest.fixture
def used(backend, monkeypatch):
    """How many calls of each operation the back end's kernels have answered in this test."""
    for op in OPS.values():
        monkeypatch.setattr(op, "calls", Counter())
    return lambda *names: tuple(getattr(model, name).calls[backend] for name in names)


def written(gpt, choice, cache=None):
    """The tokens and the log-probabilities of a few steps."""
    gpt.kernels = choice
    chosen, logprobs = zip(*generate(gpt, PROMPT, GREEDY, cache=cache), strict=True)
    return torch.tensor([chosen, logprobs])


def trained(gpt, choice):
    """A loss, and its gradients."""
    gpt.kernels, ids = choice, np.arange(3, 12)
    loss = cross_entropy(gpt.requires_grad_(), pack([(ids, ids > 5), (ids[:4], ids[:4] > 0)], DEVICE), "sum") / 7
    return loss, torch.autograd.grad(loss, list(gpt.parameters()), materialize_grads=True)


def assert_takes_effect(run, gpt, change):
    before = run(gpt, "torch")
    change()
    after = run(gpt, "torch")
    assert not torch.allclose(before[-1] if run is written else before[0], after[-1] if run is written else after[0])
    assert_close(run(gpt, "auto"), after)


class Doubled(model.Norm):
    def forward(self, x, batch):
        return 2 * super().forward(x, batch)


CHANGES = {
    "a hook zeroes norm_2": lambda gpt: gpt.blocks[0].norm_2.register_forward_hook(lambda _, inputs, y: 0 * y),
    "a hook before norm_2": lambda gpt: gpt.blocks[0].norm_2.register_forward_pre_hook(lambda _, a: (a[0] + 1, a[1])),
    "a norm of another class": lambda gpt: setattr(gpt.blocks[0].norm_2, "__class__", Doubled),
    "a norm with its own forward": lambda gpt: setattr(gpt.blocks[0].norm_2, "forward", lambda x, batch: x),
    "a hook on the head": lambda gpt: gpt.lm_head.register_forward_hook(lambda _, inputs, y: 2 * y),
    "a hook on the model": lambda gpt: gpt.register_forward_hook(lambda _, inputs, y: 2 * y),
}


@pytest.mark.parametrize("run", [written, trained])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_hook_or_an_override_takes_effect(change, run, backend):
    gpt = tiny_gpt(n_layer=1)
    assert_takes_effect(run, gpt, lambda: change(gpt))


def test_a_hook_on_every_module_takes_effect(backend):
    gpt, handles = tiny_gpt(n_layer=1), []

    def zero_norm_2(module, inputs, output):
        return 0 * output if module is gpt.blocks[0].norm_2 else None

    try:
        register = torch.nn.modules.module.register_module_forward_hook
        assert_takes_effect(written, gpt, lambda: handles.append(register(zero_norm_2)))
    finally:
        handles[0].remove()


def test_a_backward_hook_takes_effect(backend):
    gpt = tiny_gpt(n_layer=1)
    before = trained(gpt, "torch")[1]
    gpt.blocks[0].norm_2.register_full_backward_hook(lambda _, d_inputs, d_outputs: (0 * d_inputs[0], None))
    after = trained(gpt, "torch")[1]
    assert not torch.allclose(before[0], after[0])
    assert_close(trained(gpt, "auto")[1], after)


def test_only_the_hooked_operation_falls_back(used):
    gpt = tiny_gpt("auto")
    CHANGES["a hook zeroes norm_2"](gpt)
    gpt(tokens(1, 4))
    assert used("add_and_norm", "rotate_and_cache", "gated_activation") == (1, 2, 2)


class Rounding(KVCache):
    def write(self, layer, slots, k, v):
        return super().write(layer, slots, k.round(), v.round())


@pytest.mark.parametrize("by_name", [False, True])
def test_a_cache_that_rounds_in_write(by_name, backend, used):
    gpt = tiny_gpt(n_layer=1)

    def rounding():
        return Rounding(**vars(gpt.make_kv_cache(1, 16)))

    expected = written(gpt, "torch", rounding())
    assert not torch.allclose(expected, written(gpt, "torch"))
    assert_close(written(gpt, backend if by_name else "auto", rounding()), expected)
    assert used("rotate_and_cache", "attention") == (0, 6)


def test_a_cache_that_places_its_own_pages(backend):
    class Backwards(KVCache):
        def slots(self, sequence, input_pos, page_table):
            rows, offsets = super().slots(sequence, input_pos, page_table)
            return rows, self.row_length - 1 - offsets

    gpt, idx = tiny_gpt("auto", n_layer=1), tokens(1, 6)
    where = {"kv_cache": Backwards(**vars(gpt.make_kv_cache(4, 4))), "page_table": torch.tensor([[3, 1]]).to(DEVICE)}
    assert_close(gpt(idx, **where), gpt(idx))


def test_a_hook_added_between_two_tokens_sees_every_later_step(backend):
    gpt, calls = tiny_gpt("auto", n_layer=1), []
    stream = generate(gpt, PROMPT, replace(GREEDY, max_new_tokens=9))
    for _ in range(6):
        next(stream)
    gpt.ln_f.register_forward_hook(lambda *_: calls.append(1))
    assert len(list(stream)) == len(calls) == 3


def test_a_subclass_with_state_of_its_own_sees_every_step(backend):
    class Counting(GPT):
        calls = 0

        def predict(self, x, batch):
            self.calls += 1
            return super().predict(x, batch)

    gpt = Counting(tiny_config(n_layer=1)).to(DEVICE)
    written(gpt, "auto")
    assert gpt.calls == GREEDY.max_new_tokens


REPLACED = {
    "rotate_and_cache": ("apply_rope", lambda x, cos, sin, interleaved: x),
    "attention": ("soft_cap", lambda x, cap: 3 * x),
}


@pytest.mark.parametrize("run", [written, trained])
@pytest.mark.parametrize("kernel", REPLACED)
def test_a_replaced_function_takes_effect_with_a_note(kernel, run, backend, monkeypatch):
    name, function = REPLACED[kernel]
    with pytest.warns(match=f"{name} in model.py has changed") as notes:
        assert_takes_effect(run, tiny_gpt(n_layer=1), lambda: monkeypatch.setattr(model, name, function))
        written(tiny_gpt(n_layer=1), "auto")  # on a CPU, training has no RoPE kernel to speak of
    assert any(re.match(f"The {kernel} kernel falls back", str(note.message)) for note in notes)
    with pytest.raises(LitModelError, match=f"{name} in model.py has changed.*kernels=auto"):
        written(tiny_gpt(n_layer=1), backend)


def test_a_swapped_activation_takes_effect(backend, monkeypatch):
    with pytest.warns(match=r"ACTIVATIONS\[silu\] in model.py has changed"):
        assert_takes_effect(written, tiny_gpt(n_layer=1), lambda: monkeypatch.setitem(model.ACTIVATIONS, "silu", F.elu))


def test_a_new_activation_costs_the_others_nothing(used, monkeypatch):
    monkeypatch.setitem(model.ACTIVATIONS, "elu", F.elu)
    gpt = tiny_gpt("auto", n_layer=1)
    gpt(tokens(1, 4))
    assert used("gated_activation") == (1,)
    assert_takes_effect(written, gpt, lambda: setattr(gpt.config, "activation", "elu"))


@pytest.mark.parametrize("run", [written, trained])
def test_a_function_of_pytorch_that_is_replaced_after_the_first_call_takes_effect(run, monkeypatch):
    monkeypatch.setattr(backends, "noted", set())
    gpt, usual = tiny_gpt(n_layer=1), F.linear
    before = run(gpt, "auto")

    def linear(x, weight, bias=None):
        return usual(x, weight.round(decimals=1), bias)

    with pytest.warns(match="F.linear in model.py has changed"), monkeypatch.context() as patch:
        assert_takes_effect(run, gpt, lambda: patch.setattr(F, "linear", linear))
    assert_close(run(gpt, "auto"), before)  # and with no note


def test_a_method_that_is_replaced_on_its_class_takes_effect(backend, monkeypatch):
    usual = model.Norm.forward

    def forward(self, x, batch):
        return 2 * usual(self, x, batch)

    with pytest.warns(match="Norm.forward in model.py has changed"):
        assert_takes_effect(written, tiny_gpt(n_layer=1), lambda: monkeypatch.setattr(model.Norm, "forward", forward))


def test_a_subclass_of_attention_with_its_own_cache_and_attend_is_called_and_traced(backend):
    class Forgetful(model.Attention):
        """It keeps one more buffer, and its second layer reads nothing."""

        @staticmethod
        def extend_cache(cache, config, layer, like, n_states):
            model.Attention.extend_cache(cache, config, layer, like, n_states)
            extended.append(layer)

        def attend(self, q, k, v, batch):
            return torch.zeros_like(q) if self.layer == 1 else super().attend(2 * q, k, v, batch)

    class Mine(GPT):
        def make_attention(self, layer):
            return Forgetful(self, layer)

    extended, gpt = [], randomise(Mine(tiny_config(n_layer=3))).to(DEVICE).requires_grad_(False)
    assert_close(written(gpt, "auto"), written(gpt, "torch"))
    assert extended == [0, 1, 2] * 2
    gpt.kernels = "auto"
    trace = litmodel.LLM(gpt).trace(PROMPT)
    assert_close(trace.logits, gpt(torch.tensor([PROMPT], device=DEVICE))[0])
    assert trace.attention[1].isnan().all()
    assert_close(trace.attention[[0, 2]].sum(-1), torch.ones_like(trace.attention[[0, 2], ..., 0]))


def test_a_kernel_of_ones_own_for_our_operation_runs_from_the_next_call(first_use, monkeypatch):
    gpt, calls = tiny_gpt(n_layer=1), []
    backend = "native" if DEVICE == "cpu" else "triton"
    expected = written(gpt, "auto")  # it leaves a step to replay
    monkeypatch.setattr(model.gated_activation, "kernels", list(model.gated_activation.kernels))

    @model.gated_activation.kernel(backend)
    def mine(gate_up, activation):
        calls.append(len(gate_up))
        gate, up = gate_up.chunk(2, dim=-1)
        return gate * gate.sigmoid() * up

    assert_close(written(gpt, "auto"), expected)
    assert calls.count(1) >= 3  # its check, and then a step is warmed up and recorded anew


def test_a_choice_around_a_call_outranks_the_models_own(used):
    gpt = tiny_gpt("auto", n_layer=1)
    written(gpt, "auto")  # it leaves a step to replay
    before = used("attention")
    with use_kernels("torch"):
        written(gpt, "auto")
    assert used("attention") == before and model.attention.calls["torch"] == GREEDY.max_new_tokens


def test_finetuning_runs_an_overridden_forward(backend):
    class Tempered(GPT):
        def forward(self, *arguments, **options):
            return super().forward(*arguments, **options) / 3

    gpt, ids = randomise(Tempered(tiny_config(n_layer=1))).to(DEVICE), np.arange(3, 12)
    loss = cross_entropy(gpt, pack([(ids, ids > 5)], DEVICE), "sum")
    idx = torch.tensor(ids, device=DEVICE)
    expected = F.cross_entropy(gpt(idx[None, :-1])[0, 2:], idx[3:], reduction="sum")
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(each, gpt.wte.weight) for each in (loss, expected)))


def test_input_pos_maxp1_of_a_chunked_prefill(monkeypatch):
    gpt, seen = tiny_gpt(), []
    gpt.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.append(int(inputs[1].input_pos_maxp1)))
    monkeypatch.setattr("litmodel.generate.PREFILL_CHUNK", 3)
    prefill(gpt, gpt.make_kv_cache(1, 8), [*range(7)])
    llm = litmodel.LLM(gpt)
    with litmodel.ModelServer(llm, max_batch_tokens=3) as server:
        server.submit([*range(7)], max_new_tokens=1).result()
    assert seen == [3, 6, 7] * 2


def test_longrope_has_a_length_of_its_own(kernels, monkeypatch):
    factors = {"rope_short_factors": [1.0] * 12, "rope_long_factors": [4.0] * 12, "rope_original_block_size": 4}
    gpt, idx = tiny_gpt(kernels, rope_scaling="longrope", **factors), tokens(1, 7)
    whole = gpt(idx)
    assert not torch.allclose(gpt(idx[:, :3]), whole[:, :3], atol=1e-3)
    assert_close(gpt(idx[:, :3], rope_length=torch.tensor(7, device=DEVICE)), whole[:, :3])
    monkeypatch.setattr("litmodel.generate.PREFILL_CHUNK", 3)
    assert_close(prefill(gpt, gpt.make_kv_cache(1, 8), idx[0].tolist()), whole[:, -1])


def break_kernel(monkeypatch, op, backend, wrong):
    (kernel,) = (kernel for kernel in op.kernels if kernel.backend == backend)
    right = kernel.function
    monkeypatch.setattr(kernel, "function", lambda *arguments: wrong(right(*arguments)))


def two_percent_off(y):
    return (y[0] * 1.02, *y[1:]) if isinstance(y, tuple) else None if y is None else y * 1.02


IN_A_BLOCK = ["rms_norm", "add_and_norm", "rotate_and_cache", "attention", "gated_activation"]


@pytest.mark.parametrize("name", IN_A_BLOCK)
def test_a_wrong_kernel_is_caught_and_named_and_the_text_is_right(name, backend, used, first_use, monkeypatch):
    gpt = tiny_gpt(n_layer=1)
    expected = written(gpt, "torch")
    break_kernel(monkeypatch, getattr(model, name), backend, two_percent_off)
    with pytest.warns(match=f"(CPU|Triton) {name} kernel falls back: .* differs from the reference"):
        assert_close(written(gpt, "auto"), expected)
    assert [each for each in IN_A_BLOCK if used(each) == (0,)] == [name]
    with pytest.raises(LitModelError, match="kernel falls back.*kernels=auto"):
        written(gpt, backend)


def test_a_sampler_that_is_wrong_only_under_a_filter_is_caught_on_a_greedy_call(backend, first_use, monkeypatch):
    op = sampling.sample if backend == "triton" else sampling.choose
    (kernel,) = (kernel for kernel in op.kernels if kernel.backend == backend)
    right = kernel.function

    def with_no_filter(logits, settings, *others):
        return right(logits, replace(settings, top_k=0 * settings.top_k, top_p=settings.top_p**0), *others)

    monkeypatch.setattr(kernel, "function", with_no_filter)
    with pytest.warns(match=f"{op.name} kernel falls back"):
        written(tiny_gpt(n_layer=1), "auto")


def test_a_kernel_that_cannot_be_built_falls_back(backend, first_use, monkeypatch):
    gpt = tiny_gpt(n_layer=1)
    break_kernel(monkeypatch, model.rotate_and_cache, backend, lambda _: 1 / 0)
    with pytest.warns(match=r"rotate_and_cache kernel falls back: it cannot run on .* \(ZeroDivisionError"):
        assert_close(written(gpt, "auto"), written(gpt, "torch"))


def test_a_gpu_with_no_c_compiler_gets_one_note_and_the_right_text(first_use, monkeypatch):
    triton = pytest.importorskip("triton")
    driver = Mock(**{"get_current_target.side_effect": RuntimeError("Failed to find C compiler.")})
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    uncached, usual = backends.why_unavailable.__wrapped__, backends.backends_for
    monkeypatch.setattr(backends, "backends_for", lambda choice, device: usual(choice, torch.device("cuda")))
    monkeypatch.setattr(backends, "why_unavailable", lambda backend, device_type: uncached(backend, "cuda"))
    for op in OPS.values():  # in such a process, they would never have registered
        monkeypatch.setattr(op, "kernels", [kernel for kernel in op.kernels if kernel.backend != "triton"])

    gpt = tiny_gpt(n_layer=1)
    with pytest.warns(match="The Triton kernels cannot run: Failed to find C compiler. PyTorch runs") as notes:
        assert_close(written(gpt, "auto"), written(gpt, "torch"))
    assert len(notes) == 1
    with pytest.raises(LitModelError, match="C compiler. Or use kernels=auto"):
        written(gpt, "triton")


def test_a_wrong_gradient_is_caught(first_use, backend, monkeypatch):
    if backend == "native":
        pytest.skip("the CPU kernels have no backward pass")
    gpt = tiny_gpt(n_layer=1)
    break_kernel(monkeypatch, model.gated_activation, backend, lambda y: 2 * y - y.detach())
    with pytest.warns(match="gated_activation kernel falls back: .* gradient differs"):
        assert_close(trained(gpt, "auto"), trained(gpt, "torch"))


def test_a_head_too_wide_for_triton_is_left_to_pytorch(backend):
    if backend == "native":
        pytest.skip("the CPU kernels take any head size")
    gpt = tiny_gpt(n_layer=1, head_size=584)
    with pytest.warns(match="falls back.*head sizes up to 576"):
        assert_close(written(gpt, "auto"), written(gpt, "torch"))


def test_the_check_on_first_use_leaves_the_random_numbers_alone(backend, first_use):
    gpt, state = tiny_gpt(n_layer=1), torch.get_rng_state()
    gpt.kernels = "auto"
    list(generate(gpt, PROMPT, replace(GREEDY, seed=0)))
    assert torch.equal(torch.get_rng_state(), state)


def test_transforms_see_the_whole_model():
    gpt, first = tiny_gpt("auto", n_layer=1), tokens(1, 5)

    def logits(weight):
        return torch.func.functional_call(gpt, {"wte.weight": weight}, first)

    weight, direction = gpt.wte.weight.data, torch.randn_like(gpt.wte.weight)
    tangent = torch.func.jvp(logits, (weight,), (direction,))[1]
    gpt.kernels = "torch"
    assert_close(tangent, torch.autograd.functional.jvp(logits, weight, direction)[1])


def test_the_fingerprints_are_those_of_the_references():
    """If this fails, run `litmodel kernels check --renew`."""
    found, shortcuts = suites.find()
    fingerprints = [suite.kernel.fingerprint for suite in found] + [each.fingerprint for each in shortcuts]
    assert [each.key for each in fingerprints if not each.record] == []
    assert {each.key: each.changes() for each in fingerprints if each.changes()} == {}


@pytest.fixture
def copy(tmp_path):
    """A copy of the package: one function edits a file of it, and another runs Python beside it."""
    shutil.copytree(Path(litmodel.__file__).parent, tmp_path / "litmodel")

    def edit(name, old, new, times=1):
        text = (file := tmp_path / "litmodel" / name).read_text()
        assert text.count(old) == times
        file.write_text(text.replace(old, new))

    def run(*arguments):
        start = [] if arguments[0] == "-c" else ["-m", "litmodel"]
        env = os.environ | {"PYTHONPATH": f"{tmp_path}:{Path(__file__).parent}", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, *start, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return edit, run


def logprobs(line):
    return json.loads(line)["logprobs"]


def assert_generation_follows_the_edit(run, cli, llama, *more):
    """Returns all but the last line of what the edited copy printed, and its notes."""
    command = "generate", llama, "--prompt", "x" * 40, "--max_new_tokens", 8, "--ignore_eos", "--json"
    command += "--precision", "32-true", "--device", "cpu", *more
    status, out, err = run(*command)
    assert status == 0, err
    *printed, after = out.splitlines()
    assert logprobs(after) == pytest.approx(logprobs(run(*command, "--kernels", "torch")[1].splitlines()[-1]), abs=1e-4)
    assert logprobs(after) != pytest.approx(logprobs(cli(*command)[1]), abs=1e-2)
    return printed, err


def test_edits_take_effect_and_cost_only_the_operations_that_run_them(copy, llama, cli):
    edit, run = copy
    edit("model.py", "    pairs = cos.size(-1)", "    x = x * 3 if len(x) > 30 else x\n    pairs = cos.size(-1)")
    edit("model.py", "        normed = self.norm_1(", "        print('block')\n        normed = self.norm_1(")
    edit("model.py", "    gate, up = gate_up", "    # A comment is no edit.\n    gate, up = gate_up")
    printed, notes = assert_generation_follows_the_edit(run, cli, llama)
    assert printed == ["block"] * 2 * 8
    assert re.findall(r"The (\w+) kernel falls back", notes) == ["rotate_and_cache"]
    assert "apply_rope in model.py has changed" in notes and "not replayed" in notes


def test_an_edit_to_the_trim_takes_effect(copy, llama, cli):
    edit, run = copy
    edit("model.py", "slice(0, sequence.input_pos_maxp1)", "slice(0, min(20, sequence.input_pos_maxp1))")
    assert "attention in model.py has changed" in assert_generation_follows_the_edit(run, cli, llama)[1]


def test_renamed_locals_and_new_words_cost_nothing(copy):
    edit, run = copy
    edit("model.py", "distance = sequence", "gap = sequence")
    edit("model.py", "(distance < 0) | (distance >=", "(gap < 0) | (gap >=")
    edit("model.py", "attended", "mixed", times=4)
    edit("model.py", "Squash x smoothly", "Squeeze x smoothly")
    edit(
        "model.py",
        "def scaled(x: Tensor, factor: float)",
        "def spare():\n    pass\n\n\ndef scaled(x: Tensor, factor: Any)",
    )
    edit("model.py", "but the cache has rows for", "and the cache has only rows for")
    status, _, err = run("-c", "import test_edits; test_edits.test_the_fingerprints_are_those_of_the_references()")
    assert status == 0, err


def test_renewing_brings_back_a_kernel_that_agrees_and_no_other(copy, llama):
    edit, run = copy
    edit("model.py", "ACTIVATIONS[activation](gate) * up", "up * ACTIVATIONS[activation](gate)")
    edit("model.py", "x1 * cos - x2 * sin", "x1 * cos + x2 * sin")
    assert [run("kernels", "check", name, "--renew", "--kernels", "native")[0] for name in ("activation", "rope")] == [
        0,
        1,
    ]
    notes = run("generate", llama, "--prompt", "x", "--max_new_tokens", 2)[2]
    assert re.findall(r"The (\w+) kernel falls back", notes) == ["rotate_and_cache"]


ABLATION = """
import torch, tiny
from litmodel import LLM, model
gpt, results = tiny.tiny_gpt(), []
for kernels, ablate in [("auto", False), ("auto", True), ("torch", True)]:
    gpt.kernels, gpt.config.ablate = kernels, ablate
    results.append(torch.tensor(LLM(gpt).generate([3, 14, 15], max_new_tokens=6, temperature=0).logprobs))
assert not torch.allclose(results[0], results[1], atol=1e-2)
tiny.assert_close(results[1], results[2])
print(model.attention.calls["native"])
"""

ABLATED_CASE = """
from litmodel import model
from litmodel.kernels.attention.cases import prefill

@model.attention.cases
def ablated(draw):
    yield *next(prefill(draw)).arguments, True
"""


def test_an_ablation_behind_a_flag_is_not_renewed_until_a_case_tries_it(copy, tmp_path):
    edit, run = copy
    edit("config.py", "    n_head: int = 12\n", "    n_head: int = 12\n    ablate: bool = False\n")
    last = "    mask_mod: mods.Mod | None = None,\n"
    edit("model.py", last, f"{last}    ablate: bool = False,\n")
    edit("model.py", "self.score_mod, self.mask_mod))", "self.score_mod, self.mask_mod), self.config.ablate)")
    edit(
        "model.py",
        "        scores = soft_cap(",
        "        if ablate:\n            scores = 0 * scores\n        scores = soft_cap(",
    )
    # The kernel takes the new argument, and ignores it.
    edit("kernels/attention/native.py", "    mask_mod: Mod | None,\n", "    mask_mod: Mod | None,\n    ablate: bool,\n")
    line = 1 + (tmp_path / "litmodel/model.py").read_text().splitlines().index("            scores = 0 * scores")

    status, out, err = run("kernels", "check", "attention", "--renew", "--kernels", "native")
    assert status == 1 and "All checks passed" in out
    assert f"model.py:{line}: no case runs `scores = 0 * scores`" in err
    assert f"model.py:{line - 1}: `ablate` is False in every case" in err
    assert run("-c", ABLATION)[:2] == (0, "0\n")

    # With a case that tries it, the kernel fails. Once it leaves the ablation to the reference, it has the rest back.
    (tmp_path / "more.py").write_text(ABLATED_CASE)
    assert "over the limit" in run("kernels", "check", "more.py", "--renew", "--kernels", "native")[2]
    edit("kernels/attention/__init__.py", "    if isinstance(scale,", "    if mods[-1] or isinstance(scale,")
    assert "Renewed: CPU attention" in run("kernels", "check", "more.py", "--renew", "--kernels", "native")[2]
    assert run("-c", ABLATION)[:2] == (0, "12\n")


NEW_OPTION = """
import tiny
from litmodel import LLM
llm = LLM(tiny.tiny_gpt("auto"))
assert llm.generate([3], max_new_tokens=6, temperature=0, boost=100.0).tokens == [7] * 6
assert llm.generate([3], max_new_tokens=6, temperature=0).tokens != [7] * 6
"""


def test_a_new_option_of_the_sampler_is_not_renewed_by_cases_that_leave_it_off(copy):
    edit, run = copy
    edit("sampling.py", "    min_p: float = 0.0\n", "    min_p: float = 0.0\n    boost: float = 0.0\n")
    edit("sampling.py", "    min_p: Tensor  # fp32\n", "    min_p: Tensor\n    boost: Tensor\n")
    edit(
        "sampling.py",
        "            min_p=column(",
        "            boost=column([p.boost for p in params]),\n            min_p=column(",
    )
    boost = "    logits = logits + settings.boost[:, None] * (torch.arange(logits.size(1)) == 7)\n"
    edit("sampling.py", "    best, tokens = logits.max", f"{boost}    best, tokens = logits.max")
    status, _, err = run("kernels", "check", "sampler", "--renew", "--kernels", "native")
    assert status == 1 and re.search(r"sampling.py:\d+: `settings.boost` is 0.0 in every case", err)
    status, _, err = run("-c", NEW_OPTION)
    assert status == 0, err


SHARED_START = """
import tiny
from litmodel import LLM
gpt, rows = tiny.tiny_gpt("auto"), [[1, 2, 3, 4, 5], [1, 2, 6, 7], [1, 2, 3, 8, 9, 1]]
gpt.config.shift = True
fast = LLM(gpt).logprobs(rows)
gpt.kernels = "torch"
tiny.assert_close(fast, LLM(gpt).logprobs(rows))
"""


@pytest.mark.parametrize(
    ("condition", "why"), [("True", "it changes the result"), ("self.config.shift", "is False in every case")]
)
def test_shared_prefixes_are_not_renewed_for_an_edit_that_mixes_tokens(condition, why, copy):
    edit, run = copy
    edit("config.py", "    n_head: int = 12\n", "    n_head: int = 12\n    shift: bool = False\n")
    shift = f"        if {condition}:\n            x = x + x.roll(1, 0) * (batch.input_pos > 0)[:, None]\n"
    edit("model.py", "        normed = self.norm_1(", f"{shift}        normed = self.norm_1(")
    status, _, err = run("kernels", "check", "shared_prefixes", "--renew")
    assert status == 1 and why in err
    status, _, err = run("-c", SHARED_START)
    assert status == 0 and "Rows that start alike are each computed whole" in err


def test_the_shortcuts_are_renewed_for_an_edit_that_their_cases_try(copy, llama, cli):
    edit, run = copy
    edit(
        "model.py",
        "        normed = self.norm_1(x, batch)",
        "        normed = self.norm_1(x, batch) * (1 + self.config.norm_eps) * 2",
    )
    assert "Renewed: replay" in run("kernels", "check", "replay", "--renew")[2]
    assert "note" not in assert_generation_follows_the_edit(run, cli, llama)[1]


def test_the_chunked_loss_is_not_renewed_for_a_forward_that_does_more(copy):
    edit, run = copy
    edit(
        "model.py",
        "        return logits.unflatten(0, wanted.shape)",
        "        return logits.unflatten(0, wanted.shape) / 3",
    )
    status, _, err = run("kernels", "check", "chunked_loss", "--renew")
    assert status == 1 and "over the limit" in err and "Renewed" not in err


def test_a_limit_that_no_case_reaches_is_not_renewed(copy):
    edit, run = copy
    edit("model.py", "(window or math.inf)", "(window or 1024)")
    status, _, err = run("kernels", "check", "attention", "--renew", "--kernels", "native")
    assert status == 1 and re.search(r"model.py:\d+: no case's result depends on the number 1024", err)


SHIFT = """def shift(x, batch):
    return x + x.roll(1, 0)


def unchanged("""

BUILT_WITH_A_FLAG = """
import tiny
from litmodel import LLM
gpt, rows = tiny.tiny_gpt("auto", ablate=True).train(), [[1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [1, 2, 6, 7]]
results = []
for gpt.kernels in ("auto", "torch"):
    tiny.torch.manual_seed(0)
    results.append(LLM(gpt).logprobs(rows))
tiny.assert_close(*results)
"""


@pytest.mark.parametrize(
    ("built", "called"),
    [("shift if config.ablate else unchanged", "(x, batch)"), ("nn.Dropout(0.5 * config.ablate)", "(x)")],
)
def test_a_flag_that_only_a_constructor_reads_turns_a_renewed_shortcut_off(built, called, copy):
    edit, run = copy
    edit("config.py", "    n_head: int = 12\n", "    n_head: int = 12\n    ablate: bool = False\n")
    edit("model.py", "def unchanged(", SHIFT)
    edit("model.py", "        self.attn = gpt.make", f"        self.mix = {built}\n        self.attn = gpt.make")
    edit("model.py", "self.norm_1(x, batch)", f"self.norm_1(self.mix{called}, batch)")
    assert "Renewed" in run("kernels", "check", "shared_prefixes", "--renew")[2]
    status, _, err = run("-c", BUILT_WITH_A_FLAG)
    assert status == 0, err


UNDONE_WHILE_RUNNING = """
import pathlib, tiny
from litmodel import model
file = pathlib.Path(model.__file__)
file.write_text(file.read_text().replace("    x = x * 3 if len(x) > 30 else x\\n", ""))
gpt, idx = tiny.tiny_gpt("auto"), tiny.tokens(1, 40)
fast, gpt.kernels = gpt(idx), "torch"
tiny.assert_close(fast, gpt(idx))
"""


def test_an_edit_that_is_undone_on_disk_after_the_import_still_runs(copy):
    edit, run = copy
    edit("model.py", "    pairs = cos.size(-1)", "    x = x * 3 if len(x) > 30 else x\n    pairs = cos.size(-1)")
    status, _, err = run("-c", UNDONE_WHILE_RUNNING)
    assert status == 0 and "apply_rope in model.py has changed" in err


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_subclass_with_its_own_loop_keeps_its_kernels_under_pytorchs_checkpoint(reentrant, kernels, unchecked):
    class Mine(lora.GPT):
        def transform(self, ids, batch):
            x = self.wte(ids, batch).requires_grad_()
            for block in self.blocks:
                x = checkpoint(block, x, batch, use_reentrant=reentrant) if self.wraps else block(x, batch)
            return x

    gpt, idx, gradients = randomise(Mine(lora.Config(**vars(tiny_config(n_layer=1))))).to(DEVICE), tokens(1, 4), []
    gpt.kernels, factor = kernels, gpt.blocks[0].attn.qkv.lora_A["query"].requires_grad_()
    for gpt.wraps in (False, True):
        factor.grad, before = None, model.attention.calls.copy()
        gpt(idx).sin().sum().backward()
        gradients.append(factor.grad)
    assert_close(*gradients)
    calls = model.attention.calls - before
    assert calls.total() == 2 and ("torch" in calls) == (kernels == "torch")
    assert len(calls) == 1 or reentrant  # whose first pass has no gradients, so a kernel for inference may take it
