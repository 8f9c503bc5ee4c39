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

import litmodel
from litmodel import GPT, KVCache, LitModelError, SamplingParams, model
from litmodel.generate import generate, prefill
from litmodel.kernels import backends, dispatch, source
from litmodel.logprobs import cross_entropy, pack
from litmodel.workbench import renew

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

    def backends_for(choice, device):
        return backends.backends_for(request.param if choice == "auto" else choice, device)

    monkeypatch.setattr(dispatch, "backends_for", backends_for)
    monkeypatch.setattr(dispatch, "_noted", set())
    return request.param


@pytest.fixture
def used(backend, monkeypatch):
    """Counts the calls, outside probes, that the back end's kernels answered."""
    counts, candidates = Counter(), dispatch.Kernels._candidates

    def counting(self, name, *arguments):
        for kernel in candidates(self, name, *arguments):
            is_ours = backend in backends.OPERATIONS[name].functions and kernel is function_of(name, backend)
            counts[name] += is_ours and type(self) is dispatch.Kernels
            yield kernel

    monkeypatch.setattr(dispatch.Kernels, "_candidates", counting)
    return counts


def function_of(name, backend):
    return backends.OPERATIONS[name].function(backend)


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


def test_only_the_hooked_operation_steps_aside(used):
    gpt = tiny_gpt("auto")
    CHANGES["a hook zeroes norm_2"](gpt)
    gpt(tokens(1, 4))
    assert (used["add_norm"], used["rope"], used["activation"]) == (1, 2, 2)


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
    assert (used["rope"], used["decode"]) == (0, 5)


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
    "rope": ("apply_rope", lambda x, cos, sin, interleaved: x),
    "(prefill|decode)": ("soft_cap", lambda x, cap: 3 * x),
}


@pytest.mark.parametrize("run", [written, trained])
@pytest.mark.parametrize("kernel", REPLACED)
def test_a_replaced_function_takes_effect_with_a_note(kernel, run, backend, monkeypatch):
    name, function = REPLACED[kernel]
    with pytest.warns(match=f"steps aside: .*{name} in model.py|not replayed") as notes:
        assert_takes_effect(run, tiny_gpt(n_layer=1), lambda: monkeypatch.setattr(model, name, function))
        written(tiny_gpt(n_layer=1), "auto")  # on a CPU, training has no RoPE kernel to speak of
    assert any(re.match(f"The {kernel} kernel steps aside", str(n.message)) for n in notes)
    with pytest.raises(LitModelError, match=f"{name} in model.py has changed.*kernels=auto"):
        written(tiny_gpt(n_layer=1), backend)


def test_a_swapped_activation_takes_effect(backend, monkeypatch):
    with pytest.warns(match="activation kernel steps aside: .* differs from the source"):
        assert_takes_effect(written, tiny_gpt(n_layer=1), lambda: monkeypatch.setitem(model.ACTIVATIONS, "silu", F.elu))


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


def break_kernel(monkeypatch, name, backend, wrong):
    module, _, function = backends.OPERATIONS[name].functions[backend].rpartition(".")
    right = function_of(name, backend)
    monkeypatch.setattr(f"litmodel.kernels.{module}.{function}", lambda *arguments: wrong(right(*arguments)))


def two_percent_off(y):
    return (y[0] * 1.02, *y[1:]) if isinstance(y, tuple) else None if y is None else y * 1.02


@pytest.mark.parametrize("name", ["norm", "add_norm", "rope", "decode", "activation"])
def test_a_wrong_kernel_is_caught_and_named_and_the_text_is_right(name, backend, used, first_use, monkeypatch):
    gpt = tiny_gpt(n_layer=1)
    expected = written(gpt, "torch")
    break_kernel(monkeypatch, name, backend, two_percent_off)
    with pytest.warns(match="(CPU|Triton) .* kernel steps aside: .* differs from the source") as notes:
        assert_close(written(gpt, "auto"), expected)
    assert len([note for note in notes if f" {name} kernel" in str(note.message)]) == 1
    assert used[name] == 0 and all(used[other] for other in {"norm", "rope", "decode", "activation"} - {name})
    with pytest.raises(LitModelError, match="kernel steps aside.*kernels=auto"):
        written(gpt, backend)


@pytest.mark.parametrize("name", ["rope_tables", "fused_sampler"])
def test_a_wrong_kernel_outside_the_layers_is_caught(name, backend, first_use, monkeypatch):
    if backend == "native":
        pytest.skip("only Triton has these")
    gpt = tiny_gpt(n_layer=1)
    break_kernel(monkeypatch, name, backend, lambda pair: (pair[0], pair[1] * 1.02))
    with pytest.warns(match=f"{name} kernel steps aside: .* differs from the source"):
        assert_close(written(gpt, "auto"), written(gpt, "torch"))


def test_a_kernel_that_cannot_be_built_steps_aside(backend, first_use, monkeypatch):
    gpt = tiny_gpt(n_layer=1)
    break_kernel(monkeypatch, "rope", backend, lambda _: 1 / 0)
    with pytest.warns(match=r"rope kernel steps aside: it cannot run on .* \(ZeroDivisionError"):
        assert_close(written(gpt, "auto"), written(gpt, "torch"))


def test_a_gpu_with_no_c_compiler_gets_one_note_and_the_right_text(first_use, monkeypatch):
    triton = pytest.importorskip("triton")
    driver = Mock(**{"get_current_target.side_effect": RuntimeError("Failed to find C compiler.")})
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    uncached, gpu = backends.why_unavailable.__wrapped__, torch.device("cuda")
    monkeypatch.setattr(dispatch, "backends_for", lambda choice, device: backends.backends_for(choice, gpu))
    for module in (backends, dispatch):
        monkeypatch.setattr(module, "why_unavailable", lambda backend, device_type: uncached(backend, "cuda"))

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
    break_kernel(monkeypatch, "activation", backend, lambda y: 2 * y - y.detach())
    with pytest.warns(match="activation kernel steps aside"):
        assert_close(trained(gpt, "auto"), trained(gpt, "torch"))


def test_a_head_too_wide_for_triton_is_left_to_pytorch(backend):
    if backend == "native":
        pytest.skip("the CPU kernels take any head size")
    gpt = tiny_gpt(n_layer=1, head_size=584)
    with pytest.warns(match="steps aside.*head sizes up to 576"):
        assert_close(written(gpt, "auto"), written(gpt, "torch"))


def test_a_probe_leaves_the_random_numbers_alone(backend, first_use):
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


def test_the_fingerprints_are_those_of_the_source():
    """If this fails, run `litmodel kernels check --renew`."""
    references = dict(backends.SHORTCUTS)
    for name, operation in backends.OPERATIONS.items():
        references |= {f"{backend} {name}": operation.reference for backend in operation.functions}
    assert {key: name for key, names in references.items() if (name := source.first_change(key, names))} == {}


@pytest.fixture
def copy(tmp_path):
    """A copy of the package: one function edits a file of it, and another runs its command."""
    shutil.copytree(Path(litmodel.__file__).parent, tmp_path / "litmodel")

    def edit(name, old, new):
        text = (file := tmp_path / "litmodel" / name).read_text()
        assert text.count(old) == 1
        file.write_text(text.replace(old, new))

    def run(*arguments):
        command = [sys.executable, "-m", "litmodel", *map(str, arguments)]
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return edit, run


def test_an_edit_to_the_file_takes_effect_even_where_no_probe_would_see_it(copy, llama, cli):
    edit, run = copy
    command = "generate", llama, "--prompt", "x" * 40, "--max_new_tokens", 8, "--ignore_eos", "--json"
    command += "--precision", "32-true"
    before = cli(*command)[1]
    edit("model.py", "    pairs = cos.size(-1)", "    x = x * 3 if len(x) > 30 else x\n    pairs = cos.size(-1)")
    edit("model.py", "        normed = self.norm_1(", "        print('block')\n        normed = self.norm_1(")
    edit("model.py", "    gate, up = gate_up", "    # A comment is no edit.\n    gate, up = gate_up")

    status, out, err = run(*command)
    *printed, after = out.splitlines()
    assert status == 0 and printed == ["block"] * 2 * 8
    assert "note: The rope kernel steps aside: apply_rope in model.py has changed" in err and "activation" not in err
    assert logprobs(after) == pytest.approx(logprobs(run(*command, "--kernels", "torch")[1].splitlines()[-1]), abs=1e-4)
    assert logprobs(after) != pytest.approx(logprobs(before), abs=1e-2)


def logprobs(line):
    return json.loads(line)["logprobs"]


def test_renewing_brings_back_a_kernel_that_agrees_and_no_other(copy, llama):
    edit, run = copy
    edit("model.py", "ACTIVATIONS[activation](gate) * up", "up * ACTIVATIONS[activation](gate)")
    edit("model.py", "x1 * cos - x2 * sin", "x1 * cos + x2 * sin")
    only = ("--kernels", "native") if DEVICE == "cpu" else ()
    assert [run("kernels", "check", name, "--renew", *only)[0] for name in ("activation", "rope")] == [0, 1]
    err = run("generate", llama, "--prompt", "x", "--max_new_tokens", 2)[2]
    assert "rope kernel steps aside" in err and "activation" not in err


def test_the_chunked_loss_is_not_renewed_for_a_forward_that_does_more(monkeypatch):
    assert set(renew.sound_shortcuts()) == {"chunked loss", "shared prefixes", "replay"}
    forward = GPT.forward
    monkeypatch.setattr(GPT, "forward", lambda *arguments, **options: forward(*arguments, **options) / 3)
    assert set(renew.sound_shortcuts()) == {"shared prefixes", "replay"}


def test_shared_prefixes_are_not_renewed_for_a_layer_that_mixes_tokens(monkeypatch):
    forward = model.MLP.forward
    monkeypatch.setattr(model.MLP, "forward", lambda mlp, x, batch: forward(mlp, x + x.roll(1, dims=0), batch))
    assert "shared prefixes" not in renew.sound_shortcuts()
