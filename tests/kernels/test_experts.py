"""The experts' kernels equal the loop, whatever is done to the model. tests/workbench has their edge cases."""

import copy
import weakref
from itertools import pairwise

import pytest
import safetensors.torch
import torch
from answered import answered_by
from tiny import DEVICE, assert_close, in_chunks, randomise, tiny_config, tiny_gpt, tokens
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from litmodel import GPT, LLM, LitModelError, ModelServer, SamplingParams, adapter_v2, lora, use_kernels
from litmodel.engine.fast_generate import fast_generate
from litmodel.kernels.experts.stacking import stack_in_place
from litmodel.kernels.models import random_matrix
from litmodel.kernels.ragged import batch_of
from litmodel.layers.experts import run_experts
from litmodel.model import ACTIVATIONS, MLP, Linear
from litmodel.quantize import FORMATS, ActOrder, Int4, Layout

SIZES = {"n_layer": 1, "n_expert": 6, "expert_size": 28}
GROUPS = {"router": "sigmoid", "n_expert_groups": 3, "n_expert_groups_per_token": 2, "shared_expert_size": 20}
CLAMPED = {"swiglu_limit": 0.5, "mlp_bias": True, "router_bias": True}
BATCH = batch_of(DEVICE, [1])  # the experts read nothing from it

fast_kernels = pytest.mark.parametrize("kernels", ["native", "triton"], indirect=True)


def mixture(**changes):
    return tiny_gpt(**SIZES | changes).blocks[0].mlp


def run(layer, x, kernels="auto"):
    with use_kernels(kernels):
        return layer(x, BATCH)


def times_looped():
    return run_experts.calls["torch"]


def inputs(layer, n=9):
    like = layer.router.weight
    return torch.randn(n, like.size(1), dtype=like.dtype, device=like.device)


def compare(layer, kernels="auto", n=9):
    """Checks the layer against its own lines, and says whether a kernel ran its experts."""
    x = inputs(layer, n)
    with torch.no_grad():
        expected = run(layer, x, "torch")
    with torch.inference_mode():
        before, y = times_looped(), run(layer, x, kernels)
    assert_close(y, expected)
    return times_looped() == before


@pytest.mark.parametrize("changes", [{}, GROUPS, CLAMPED, {"block": "gemma4", "post_norms": True}], ids=str)
def test_a_model_prefills_and_decodes_as_the_loop_does(changes):
    model, idx = tiny_gpt(**SIZES | changes), tokens(1, 9)
    expected = model(idx)
    model.kernels = "auto"
    before = times_looped()
    assert_close(in_chunks(model, idx, [7, 1, 1]), expected)
    assert times_looped() == before


@fast_kernels
def test_a_token_does_not_depend_on_the_others(kernels):
    layer = mixture(n_expert=2, **CLAMPED)
    assert compare(layer, kernels, n=20)
    x = inputs(layer, 20)
    together = run(layer, x, kernels)
    assert_close(run(layer, x[7:8], kernels), together[7:8])
    x[3] = torch.nan
    others = torch.arange(20) != 3
    assert torch.equal(run(layer, x, kernels)[others], together[others])


@fast_kernels
@pytest.mark.parametrize("chosen", [[[0, 6]], [[-1, 2], [5, 5], [2**40, 1]]])
def test_an_expert_that_does_not_exist_spoils_only_its_token(kernels, chosen):
    layer, chosen = mixture(), torch.tensor(chosen, device=DEVICE)
    x, weights = inputs(layer, len(chosen)), torch.rand(chosen.shape, device=DEVICE)
    with answered_by(kernels, run_experts):
        y = run_experts(layer.experts, x, weights, chosen, BATCH)
    assert y[0::2].isnan().all()
    with use_kernels("torch"):
        assert_close(y[1:2], run_experts(layer.experts, x[1:2], weights[1:2], chosen[1:2], BATCH))


def addresses(layer):
    return [weight.data_ptr() for weight in layer.experts.parameters()]


def take_a_step(layer):
    optimizer = torch.optim.AdamW(layer.requires_grad_().parameters(), lr=0.1)
    run(layer, inputs(layer)).square().sum().backward()
    assert any(expert.down.weight.grad is not None for expert in layer.experts)
    optimizer.step()


def replace_a_weight(layer):
    layer.experts[2].down.weight = nn.Parameter(torch.randn_like(layer.experts[2].down.weight))


def swap_two(layer):
    layer.experts[0], layer.experts[3] = layer.experts[3], layer.experts[0]


def transpose_in_place(layer):
    layer.experts[1].down.weight.data = layer.experts[1].down.weight.data.T


def new_weights():
    return mixture(expert_size=40, **CLAMPED).state_dict()


CHANGES = {  # and whether the weights must be stacked again
    "an edit in place": (lambda layer: layer.experts[2].gate_up.weight.data.neg_(), False),
    "load_state_dict": (lambda layer: layer.load_state_dict(new_weights()), False),
    "an optimiser's step": (take_a_step, False),
    "assign=True": (lambda layer: layer.load_state_dict(new_weights(), assign=True), True),
    "to": (lambda layer: layer.experts.to(torch.bfloat16), True),
    "a replaced weight": (replace_a_weight, True),
    "swapped experts": (swap_two, True),
    "a transposed weight": (transpose_in_place, True),
}


@pytest.mark.parametrize(("change", "moves"), CHANGES.values(), ids=CHANGES)
def test_the_stack_follows_a_change(change, moves):
    layer = mixture(expert_size=40, **CLAMPED)
    assert compare(layer)
    change(layer)
    before = addresses(layer)
    assert compare(layer, n=30)
    assert (addresses(layer) != before) == moves


def test_where_views_cannot_follow_only_weights_without_any_are_stacked(monkeypatch, first_use):
    monkeypatch.setattr("litmodel.kernels.experts.stacking._VIEWS_FOLLOW", False)  # as in PyTorch 2.11
    assert compare(mixture())
    layer = mixture()
    state = layer.state_dict()
    with pytest.warns(UserWarning, match="something else holds their memory"):
        assert not compare(layer)
    assert [each.data_ptr() for each in state.values()] == [each.data_ptr() for each in layer.parameters()]


@pytest.mark.skipif(torch.__version__ < "2.12", reason="it cannot swap the memory behind a storage")
def test_views_from_before_the_stacking_are_still_the_weights():
    layer = mixture(**CLAMPED)
    state, row = layer.state_dict(), layer.experts[1].down.weight.data[3]
    assert compare(layer)
    assert [each.data_ptr() for each in state.values()] == [each.data_ptr() for each in layer.parameters()]
    row.fill_(5)
    assert compare(layer, n=30) and layer.experts[1].down.weight[3].eq(5).all()


@pytest.mark.skipif(DEVICE != "cpu", reason="only a CPU's memory is shared in these ways")
@pytest.mark.parametrize("was_stacked", [False, True])
def test_memory_that_is_shared_stays_where_it_is(was_stacked, first_use):
    layer, other = mixture(), mixture()
    if was_stacked:
        assert compare(layer) and compare(other)
        replace_a_weight(other)
    layer.share_memory()
    with pytest.warns(UserWarning, match="other processes may share"):
        assert not compare(layer)
    assert all(weight.is_shared() for weight in layer.parameters())

    array = other.experts[1].down.weight.numpy()
    with pytest.warns(UserWarning, match="something else holds their memory"):
        assert not compare(other)
    assert array.ctypes.data == other.experts[1].down.weight.data_ptr()
    del array
    assert compare(other)


def test_an_engine_stacks_the_experts_before_it_takes_its_memory():
    model = tiny_gpt("auto", **SIZES)
    ModelServer(LLM(model)).close()
    weights = [expert.down.weight for expert in model.blocks[0].mlp.experts]
    assert {b.data_ptr() - a.data_ptr() for a, b in pairwise(weights)} == {weights[0].nbytes}


def test_a_copy_and_a_replaced_weight_keep_their_values():
    layer = mixture()
    with torch.inference_mode():
        run(layer, inputs(layer))
    twin, old = copy.deepcopy(layer), layer.experts[2].down.weight
    assert not old.is_inference()
    replace_a_weight(layer)
    assert compare(layer) and compare(twin)
    layer.experts[2].down.weight.data.zero_()
    assert torch.equal(old, twin.experts[2].down.weight) and old.any()


def test_stacked_weights_are_saved_like_any_others(tmp_path):
    layer, other = mixture(**CLAMPED), mixture(**CLAMPED)
    expected = copy.deepcopy(layer.state_dict())
    assert compare(layer) and compare(other)
    safetensors.torch.save_model(layer, tmp_path / "layer")
    safetensors.torch.load_model(other, tmp_path / "layer")
    torch.testing.assert_close(other.state_dict(), expected, rtol=0, atol=0)
    torch.save(layer.experts[1].down.weight, tmp_path / "one")
    assert torch.load(tmp_path / "one").untyped_storage().nbytes() == layer.experts[1].down.weight.nbytes


def test_memory_that_the_weights_have_left_is_freed():
    layer = mixture()
    weights = [expert.down.weight for expert in layer.experts]
    stack = weakref.ref(stack_in_place(weights))
    assert torch.equal(stack(), torch.stack(weights))
    layer.half()
    assert stack() is None


@pytest.mark.parametrize("replaced", ["weights", "modules"])
def test_nothing_keeps_what_was_replaced(replaced):
    layer, other = mixture(), mixture()
    assert compare(layer)
    memory = weakref.ref(layer.experts[0].down.weight.untyped_storage())
    if replaced == "weights":
        layer.load_state_dict(other.state_dict(), assign=True)
    else:
        layer.experts[0] = other.experts[0]
    assert memory() is None


def test_a_patched_class_takes_the_loop(first_use, monkeypatch):
    layer, forward = mixture(), Linear.forward
    assert compare(layer)
    monkeypatch.setattr(Linear, "forward", lambda self, x, batch: forward(self, x, batch).tanh())
    with pytest.warns(UserWarning, match="run_experts kernel falls back: Linear.forward in model.py has changed"):
        assert not compare(layer)


class Doubled(MLP):
    def forward(self, x, batch):
        return 2 * super().forward(x, batch)


class Positive(nn.Module):
    def forward(self, weight):
        return weight.abs()


def scaled_linear():
    gpt = adapter_v2.GPT(adapter_v2.Config(**vars(tiny_config())))
    return randomise(gpt.make_linear(28, {"down": 40}, False)).to(DEVICE)


EDITS = {
    "a hook": lambda expert: expert.register_forward_hook(lambda module, inputs, y: 2 * y),
    "a hook within": lambda expert: expert.down.register_forward_pre_hook(lambda module, xs: (-xs[0], xs[1])),
    "a subclass": lambda expert: setattr(expert, "__class__", Doubled),
    "a forward": lambda expert: setattr(expert.down, "forward", lambda x, batch: x.new_ones(len(x), 40)),
    "a config": lambda expert: setattr(expert, "config", tiny_config(activation="relu")),
    "another module": lambda expert: setattr(expert, "down", scaled_linear()),
    "a bias": lambda expert: setattr(expert.down, "bias", nn.Parameter(torch.ones(40, device=DEVICE))),
    "a parametrization": lambda expert: nn.utils.parametrize.register_parametrization(
        expert.down, "weight", Positive()
    ),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_one_edited_expert_takes_the_loop(edit):
    layer = mixture()
    assert compare(layer)
    edit(layer.experts[2])
    assert not compare(layer, n=30)


@pytest.mark.parametrize("reason", ["differ in shape", "are tied", "views of a larger tensor"])
def test_weights_that_cannot_be_stacked_take_the_loop_with_a_note(reason, first_use):
    layer = mixture()
    if reason == "differ in shape":
        narrow = mixture(expert_size=12).experts[0]
        layer.experts[2].gate_up, layer.experts[2].down = narrow.gate_up, narrow.down
    elif reason == "are tied":
        layer.experts[2].down.weight = layer.experts[0].down.weight
    else:
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(layer.parameters()), layer.parameters())
    with pytest.warns(UserWarning, match=reason):
        assert not compare(layer)


def test_lora_takes_the_loop_until_it_is_off_or_merged():
    model = tiny_gpt(**SIZES)
    lora.add_lora(model, lora_r=2)
    layer = randomise(model).blocks[0].mlp
    assert not compare(layer)
    with lora.disabled(model):
        assert compare(layer)
    assert not compare(layer)
    model.merge()
    assert compare(layer)


def quantize_experts(layer, format, act_order=False):
    """Each matrix gets random codes of its own."""
    for name in ("gate_up", "down"):
        linears = [expert.get_submodule(name) for expert in layer.experts]
        rows, columns = linears[0].weight.shape
        layout = Layout.of(format, columns, columns if format == "int8" else 32)
        tall = random_matrix(layout, rows * len(linears), torch.device(DEVICE))
        for number, linear in enumerate(linears):
            matrix = tall.select_rows(slice(number * rows, (number + 1) * rows))
            linear.quantized = ActOrder(matrix, torch.randperm(columns, device=DEVICE)) if act_order else matrix
            del linear.weight


@pytest.mark.parametrize("format", [*FORMATS, "act-order"])
def test_experts_that_are_quantised_after_their_first_use(format):
    layer = mixture(**CLAMPED)
    assert compare(layer)
    quantize_experts(layer, "uint4" if format == "act-order" else format, act_order=format == "act-order")
    assert compare(layer, n=1) and compare(layer, n=30) and compare(copy.deepcopy(layer))


def test_a_few_tokens_read_quantised_experts_pair_by_pair():
    pytest.importorskip("triton")
    layer = mixture(n_expert=8, **CLAMPED)
    quantize_experts(layer, "mxfp4")
    assert compare(layer, "triton", n=2)


def test_one_odd_quantised_expert_takes_the_loop(first_use):
    layer = mixture()
    quantize_experts(layer, "int8")
    down = layer.experts[2].down
    assert compare(layer)
    with down.quantized.register_forward_hook(lambda module, inputs, y: 2 * y):
        assert not compare(layer, n=30)
    assert compare(layer)
    down.quantized = Int4(down.quantized.dequantize())
    with pytest.warns(UserWarning, match="not all stored alike"):
        assert not compare(layer, n=30)


def test_a_replaced_activation_takes_the_loop(first_use, monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "silu", torch.tanh)
    layer = mixture(gated_mlp=False)
    with pytest.warns(UserWarning, match="run_experts kernel falls back"):
        assert not compare(layer)
    with pytest.raises(LitModelError, match="run_experts kernel falls back"):
        compare(layer, "native" if DEVICE == "cpu" else "triton")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("changes", "n", "n_launches"), [({}, 1, 3), (GROUPS | {"shared_expert_size": 0}, 64, 4)])
@torch.no_grad()
def test_the_host_never_looks_at_the_choices(changes, n, n_launches, monkeypatch):
    """Meta tensors have no values, so a look raises, and no grid or scalar can depend on them."""
    triton, launches = pytest.importorskip("triton"), []
    from litmodel.workbench.compile_only import compile_for

    with torch.device("meta"):
        layer = GPT(tiny_config(**SIZES | changes)).blocks[0].mlp
    x = inputs(layer, n)
    with compile_for("sm_90"), monkeypatch.context() as patch, Operations() as operations:
        patch.setattr(triton.JITFunction, "run", lambda kernel, *_, **__: launches.append(kernel))
        run(layer, x, "triton")
    assert len(launches) == n_launches
    assert not [name for name in operations.names if "nonzero" in name or "lift_fresh" in name or "index." in name]
    with pytest.raises((RuntimeError, NotImplementedError)):
        run(layer, x, "torch")


def test_gradients_pass_through_frozen_experts_with_no_loop():
    pytest.importorskip("triton")
    layer = mixture(n_expert=3, **CLAMPED).train()
    leaves = inputs(layer, 5).requires_grad_(), layer.router.weight.requires_grad_()

    def gradients(kernels):
        return torch.autograd.grad(run(layer, leaves[0], kernels).square().sum(), leaves)

    expected = gradients("torch")
    before = times_looped()
    assert_close(gradients("triton"), expected)
    assert times_looped() == before

    layer.experts[1].down.bias.requires_grad_()
    assert_close(gradients("triton"), expected)
    assert times_looped() > before


def test_the_sort_is_stable_over_many_blocks():
    grouped_matmul = pytest.importorskip("litmodel.kernels.experts.triton")
    chosen = torch.randint(1, 4, (700, 3), device=DEVICE)
    order, starts, counts = (each.long() for each in grouped_matmul._sort_pairs(chosen, 5, 128).lists)
    assert torch.equal(order, chosen.flatten().argsort(stable=True))
    assert torch.equal(counts, chosen.flatten().bincount(minlength=5))
    assert torch.equal(starts, counts.cumsum(0) - counts)


def test_autocast_is_followed():
    pytest.importorskip("triton")
    layer = mixture(n_expert=2)
    x = inputs(layer, 3)
    routed = *layer.route(x, BATCH), BATCH
    with answered_by("triton", run_experts):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = run_experts(layer.experts, x, *routed)
        assert y.dtype == x.dtype and torch.equal(y, run_experts(layer.experts, x.bfloat16(), *routed).float())


def test_the_weights_that_fsdp_gathers_are_not_moved():
    from torch.distributed.fsdp import fully_shard

    layer = mixture().cpu()
    x = inputs(layer)
    expected = run(layer, x, "torch")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(layer, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        before = times_looped()
        with torch.no_grad():
            assert_close(run(layer, x, "native"), expected)
        assert times_looped() > before
    finally:
        torch.distributed.destroy_process_group()


@torch.no_grad()
def test_a_replayed_step_is_dropped_when_its_experts_move():
    def logprobs(kernels):
        torch.manual_seed(0)
        model = tiny_gpt(kernels, **SIZES)
        steps = fast_generate(model, [3, 14, 15], SamplingParams(max_new_tokens=12, temperature=0))
        for _ in range(8):
            next(steps)
        replace_a_weight(model.blocks[0].mlp)
        model(tokens(1, 2))  # this stacks the weights again
        for expert in model.blocks[0].mlp.experts:
            expert.down.weight.data.neg_()
        return [logprob for _, logprob in steps]

    assert logprobs("auto") == pytest.approx(logprobs("torch"), abs=1e-4)
