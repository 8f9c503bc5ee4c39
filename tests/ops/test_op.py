"""An operation of the user's own: when its kernel runs, how it is checked, and how it trains."""

import copy
import pickle
import subprocess
import sys
from collections import namedtuple
from enum import Enum
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny import DEVICE, assert_close, randomise, tiny_config, tokens
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from litmodel import GPT, LLM, LitModelError, model, op, use_kernels
from litmodel.ops import backends

pytestmark = pytest.mark.usefixtures("first_use")


def made_of(reference, kernel, **options):
    """Its kernel runs on a CPU by default."""
    operation = op(reference)
    operation.kernel("native", **options)(kernel)
    return operation


def unseen(x):
    """As a kernel's result is to autograd."""
    return x.detach().clone()


def test_a_kernel_runs_unless_the_choice_is_torch_or_it_declines():
    double = made_of(lambda x: 2 * x, lambda x: x + x if x.ndim == 1 else None)
    x = torch.randn(4)
    with use_kernels("torch"):
        assert_close(double(x), 2 * x)
    assert_close([double(x), double(x.view(2, 2))], [2 * x, 2 * x.view(2, 2)])
    assert double.calls == {"torch": 2, "native": 1}


def test_keywords_and_defaults_reach_the_kernel():
    def reference(x, shift=1.0, *, factor=2.0):
        return (x + shift) * factor

    def kernel(x, shift, *, factor):
        return x * factor + shift * factor

    f, x = made_of(reference, kernel), torch.randn(3)
    assert_close([f(x), f(factor=3.0, x=x), f(x, 5.0)], [reference(x), reference(x, factor=3.0), reference(x, 5.0)])
    assert f.calls == {"native": 3}


@op
def at_the_top_level(x):
    return x


def test_it_can_be_a_method_and_be_copied_and_pickled():
    class Scale(nn.Module):
        @op
        def forward(self, x):
            return 3 * x

    Scale.forward.kernel("native")(lambda self, x: x + x + x)
    assert_close(copy.deepcopy(Scale())(torch.ones(2)), torch.full((2,), 3.0))
    assert Scale.forward.calls == {"native": 1}
    assert pickle.loads(pickle.dumps(at_the_top_level)) is at_the_top_level


def test_mistakes_in_registering_are_named():
    with pytest.raises(LitModelError, match='kernel."triton".*not .cuda'):
        at_the_top_level.kernel("cuda")
    with pytest.raises(LitModelError, match="kernel"):
        at_the_top_level.kernel(lambda x: x)  # as in @f.kernel, with no back end
    with pytest.raises(LitModelError, match="cannot take ..keywords"):
        op(lambda x, **more: x)
    with pytest.raises(LitModelError, match="no parameter named 'y'"):
        at_the_top_level.kernel("native", overwrites="y")(lambda x: x)


def test_a_kernel_that_ignores_a_setting_runs_only_while_that_is_off():
    def reference(x, config):
        return x * (0 if config.ablate else config.alpha)

    f, x = made_of(reference, lambda x, config: x.clone()), torch.randn(3)
    config = SimpleNamespace(ablate=False, alpha=1.0)
    assert_close(f(x, config), x)
    for name, value, expected in [("alpha", 1.5, 1.5 * x), ("ablate", True, 0 * x)]:
        setattr(config, name, value)
        with pytest.warns(match="falls back"):
            assert_close(f(x, config), expected)
    assert f.calls == {"native": 1, "torch": 2}


def test_a_kernel_that_ignores_strides_is_caught_when_it_meets_some():
    f = made_of(lambda x: x + 1, lambda x: x.as_strided(x.shape, (x.size(1), 1)) + 1)
    x = torch.randn(4, 4)
    assert_close(f(x), x + 1)
    with pytest.warns(match="differs from the reference"):
        assert_close(f(x.T), x.T + 1)


@pytest.mark.parametrize("masked", [-torch.inf, torch.nan, -1e30])
def test_infinities_and_masks_are_compared_by_position_and_hide_nothing(masked):
    def reference(x):
        return x.index_fill(0, torch.tensor([1]), masked)

    x = torch.randn(5)
    right = made_of(reference, lambda x: reference(x))
    right(x)
    assert right.calls == {"native": 1}
    for wrong in (
        lambda x: reference(100 * x),
        torch.clone,
        lambda x: reference(x).index_fill(0, torch.tensor([2]), masked),
    ):
        with pytest.warns(match="falls back"):
            torch.testing.assert_close(made_of(reference, wrong)(x), reference(x), equal_nan=True)
        backends.noted.clear()


@pytest.mark.parametrize(
    "wrong", [lambda x: x.double(), lambda x: x[:, None], lambda x: (x, x), lambda x: x.mul_(2) / 2]
)
def test_another_dtype_or_shape_or_a_spoiled_argument_is_a_fault(wrong):
    x = torch.randn(3)
    before = x.clone()
    with pytest.warns(match="falls back"):
        assert_close(made_of(lambda x: x + 0, wrong)(x), before)
    assert torch.equal(x, before)


def test_what_is_written_in_place_is_written_once_and_compared():
    def count(x, state):
        state.total[0] += x.sum()
        return x + 1

    class State(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(1))

    state, x = State(), torch.ones(3)
    right = made_of(count, lambda x, state: count(x, state))
    right(x, state)
    assert state.total == 3 and right.calls == {"native": 1}
    with pytest.warns(match="falls back"):
        made_of(count, lambda x, state: x + 1)(x, state)
    assert state.total == 6


def test_the_check_takes_few_rows_and_copies_no_large_weight():
    seen = []

    def kernel(x, weight):
        seen.append((len(x), weight.data_ptr()))
        return F.linear(x, weight)

    weight = torch.randn(2**12 + 1, 2**10)
    made_of(lambda x, weight: x @ weight.T, kernel)(torch.randn(2000, 2**10), weight)
    assert seen == [(513, weight.data_ptr()), (2000, weight.data_ptr())]


def test_an_error_in_the_arguments_is_the_references_own():
    f = made_of(lambda x, y: x + y, lambda x, y: x + y[:1])
    with pytest.raises(RuntimeError, match="must match"):
        f(torch.ones(2), torch.ones(3))


def test_a_shrink_that_raises_is_a_note():
    with pytest.warns(match="falls back: .*ZeroDivisionError"):
        assert made_of(lambda x: x + 1, lambda x: 1 + x, shrink=lambda x: 1 / 0)(torch.ones(1)) == 2


def test_a_hook_on_a_module_among_the_arguments_is_not_skipped():
    f, layer, x = (
        made_of(lambda x, layer: layer(x), lambda x, layer: x @ layer.weight.T + layer.bias),
        nn.Linear(3, 2),
        torch.ones(3),
    )
    assert_close(f(x, layer), layer(x))
    layer.register_forward_hook(lambda module, inputs, y: 0 * y)
    assert not f(x, layer).any() and f.calls == {"native": 1, "torch": 1}


FACTOR = 2


def test_a_global_that_changes_after_the_first_call_has_the_kernel_checked_again(monkeypatch):
    f, x = made_of(lambda x: FACTOR * x, lambda x: x + x), torch.ones(2)
    assert_close(f(x), 2 * x)
    monkeypatch.setitem(globals(), "FACTOR", 3)
    with pytest.warns(match="falls back"):
        assert_close(f(x), 3 * x)


def gated(x, layer, gain):
    y = layer(x).tanh()
    return y * gain, y.sum()


@pytest.mark.parametrize("kernel", ["no graph", "half a graph"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_forward_only_kernel_gets_the_references_gradient(kernel, checkpointing):
    def forward_only(x, layer, gain):
        y = unseen(F.linear(x, layer.weight, layer.bias).tanh())
        return y * (gain if kernel == "half a graph" else gain.detach()), y.sum()

    f, layer = made_of(gated, forward_only), nn.Linear(4, 3)
    x, gain = torch.randn(5, 4, requires_grad=True), torch.randn(3, requires_grad=True)

    def gradients(function):
        y, total = (
            checkpoint(function, 2 * x, layer, gain, use_reentrant=False)
            if checkpointing
            else function(2 * x, layer, gain)
        )
        return y, torch.autograd.grad(y.square().sum() + total, [x, gain, *layer.parameters()])

    assert_close(gradients(f), gradients(gated))
    assert set(f.calls) == {"native"}


def test_a_backward_pass_of_the_kernels_own_is_used_and_checked():
    class Square(torch.autograd.Function):
        slope, n_backward = 2, 0

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, dy):
            Square.n_backward += 1
            return Square.slope * ctx.saved_tensors[0] * dy

    x = torch.randn(4, requires_grad=True)
    assert_close(torch.autograd.grad(made_of(lambda x: x**2, lambda x: Square.apply(x))(x).sum(), x)[0], 2 * x)
    assert Square.n_backward == 2  # in the check, and in earnest
    Square.slope = 3
    with pytest.warns(match="gradient differs"):
        assert_close(torch.autograd.grad(made_of(lambda x: x**2, lambda x: Square.apply(x))(x).sum(), x)[0], 2 * x)


def test_a_triton_kernel_runs_in_a_model_and_trains():
    triton = pytest.importorskip("triton")
    global tl
    import triton.language as tl

    @op
    def squared_relu(x):
        return x.relu().square()

    @triton.jit
    def kernel(x, y, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        kept = tl.maximum(tl.load(x + i, mask=i < n, other=0), 0)
        tl.store(y + i, kept * kept, mask=i < n)

    @squared_relu.kernel("triton")
    def with_triton(x):
        y = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 1024)
        return y

    class MLP(model.MLP):
        def activate(self, x):
            return squared_relu(x)

    class Mine(GPT):
        def make_mlp(self, layer):
            return MLP(self, 24)

    gpt, idx, results = randomise(Mine(tiny_config(n_layer=1, gated_mlp=False))).to(DEVICE), tokens(1, 3), []
    for gpt.kernels in ("triton", "torch"):
        gradient = torch.autograd.grad(gpt.requires_grad_()(idx).sin().sum(), gpt.wte.weight)
        results.append([gradient, torch.tensor(LLM(gpt).generate([3], max_new_tokens=2, temperature=0).logprobs)])
    assert_close(*results)
    assert squared_relu.calls == {"triton": 3, "torch": 3}


MINE = """
import torch
from litmodel import op

def helper(x):
    return x + x

@op
def mine(x, damp=False):
    y = helper(x)
    return y

@mine.kernel("native")
def fast(x, damp):
    return 2 * x

@mine.cases
def cases(draw):
    yield draw.normal(3, 5)

if __name__ == "__main__":
    mine(torch.ones(3))
    print(*mine.calls)
"""


def test_a_users_file_is_renewed_by_the_same_rules(tmp_path, cli):
    file = tmp_path / "mine.py"

    def renew(old="", new=""):
        file.write_text((file.read_text() if old else MINE).replace(old, new))
        return cli("kernels", "check", file, "--renew")

    def who_runs():
        done = subprocess.run([sys.executable, file], capture_output=True, text=True, check=True)
        return done.stdout.strip(), done.stderr

    assert renew()[0] == 0 and (tmp_path / "mine.fingerprints.json").exists()
    file.write_text(MINE.replace("x + x", "x + x * (len(x) < 1000)"))  # no check on a small call would see it
    backend, note = who_runs()
    assert backend == "torch" and "helper in mine.py has changed" in note
    status, _, err = renew("import", "import")
    assert status == 1 and "mine.py:6: `len(x) < 1000` is True in every case" in err
    assert renew("x + x * (len(x) < 1000)", "x * 2")[0] == 0
    assert who_runs() == ("native", "")
    for edit, gap in [
        ("y / 2 if damp else y", "`damp` is False"),
        ("y * float(os.getenv('K', 1))", "`os.getenv('K', 1)` is 1"),
    ]:
        file.write_text("import os" + MINE.replace("return y", f"return {edit}"))
        assert gap in renew("import", "import")[2]


def test_rounding_beside_an_outlier_is_no_fault_but_the_same_error_without_one_is():
    def in_16_bits(x, weight):
        step = x.abs().max() / 2**15
        return F.linear((x / step).round() * step, weight)

    x, weight = torch.randn(1, 64), nn.Parameter(torch.randn(8, 64), requires_grad=False)
    x[0, 0], weight[:, 0] = 40, 0
    assert 1e-4 < (in_16_bits(x, weight) - F.linear(x, weight)).abs().max() / F.linear(x, weight).abs().max() < 8e-4
    f = made_of(lambda x, weight: F.linear(x, weight), in_16_bits)
    f(x, weight)
    assert f.calls == {"native": 1}
    with pytest.warns(match="falls back"):
        made_of(lambda x, weight: F.linear(x, weight), lambda x, weight: 1.0003 * F.linear(x, weight))(x, weight)


def test_an_operation_that_returns_nothing_is_not_applied_twice():
    def add(x, delta):
        x.add_(delta)

    x = torch.zeros(2)
    with pytest.warns(match="returns nothing"):
        made_of(add, lambda x, delta: add(x, delta))(x, torch.ones(2))
    assert x.tolist() == [1, 1]


Pair = namedtuple("Pair", "a b")


@pytest.mark.parametrize("pack", [Pair, lambda a, b: [a, (b, 2.0)], lambda a, b: {"b": b, "a": a}])
def test_a_forward_only_result_keeps_its_form_and_its_gradients(pack):
    def forward_only(x):
        return pack(torch.mul(x, 3, out=torch.empty_like(x)), torch.from_numpy(x.numpy() * 5))

    f, x = made_of(lambda x: pack(3 * x, 5 * x), forward_only), torch.ones(2, requires_grad=True)
    result = f(x)
    assert type(result) is type(pack(1, 1)) and f.calls == {"native": 1}
    sum(y.sum() for y in tree_leaves(result) if isinstance(y, torch.Tensor)).backward()
    assert x.grad.tolist() == [8, 8]


def test_a_forward_only_kernel_never_drops_or_misplaces_a_gradient():
    gain, x, mask = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), torch.ones(2)
    with pytest.warns(match="not among its arguments"):
        made_of(lambda x: x * gain, lambda x: unseen(x * gain))(x).sum().backward()
    assert gain.grad.tolist() == [1, 1]
    y = made_of(lambda x, mask: x * mask, lambda x, mask: unseen(x * mask))(x, mask)
    mask.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


Mode = Enum("Mode", "USUAL ABLATED")


@pytest.mark.parametrize(
    ("usual", "ablated"), [tuple(Mode), (np.float64(0), np.float64(2)), (set(), {1}), (0, -1), (3, 4), ([1], [1, 2])]
)
def test_a_flag_of_any_usual_kind_has_the_kernel_checked_again(usual, ablated):
    f, x = made_of(lambda x, mode: x * (mode != ablated), lambda x, mode: x.clone()), torch.ones(2)
    assert f(x, usual).all() and f.calls == {"native": 1}
    with pytest.warns(match="falls back"):
        assert not f(x, ablated).any()


@pytest.mark.parametrize(
    ("reference", "kernel"),
    [
        (lambda x: x.sum().item(), lambda x: 0.0),
        (lambda x: {"a": x + 1, "b": x + 2}, lambda x: {"b": x + 1, "a": x + 2}),
    ],
)
def test_numbers_and_keys_in_a_result_are_compared(reference, kernel):
    with pytest.warns(match="differs from the reference"):
        assert_close(made_of(reference, kernel)(torch.ones(2)), reference(torch.ones(2)))


@pytest.mark.parametrize("by_when", [False, True])
def test_a_kernel_that_needs_whole_tiles_is_checked_on_them(by_when):
    def tiled(x):
        return (x.view(-1, 64, 4) + 1).view(-1, 4) if by_when or len(x) % 64 == 0 else None

    f = made_of(lambda x: x + 1, tiled, when=(lambda x: len(x) % 64 == 0) if by_when else None)
    f(torch.randn(1024, 4))
    assert f.calls == {"native": 1}


def inner(x):
    return 2 * x


def outer(x):
    return inner(x)


def test_a_helper_that_is_replaced_two_calls_deep_takes_effect(monkeypatch):
    f = made_of(lambda x: outer(x), lambda x: x + x)
    assert f(torch.ones(1)) == 2
    monkeypatch.setitem(globals(), "inner", lambda x: 0 * x)
    with pytest.warns(match="falls back"):
        assert f(torch.ones(1)) == 0


def test_a_check_that_runs_out_of_memory_is_tried_again():
    errors = [torch.OutOfMemoryError()]

    def kernel(x):
        if errors:
            raise errors.pop()
        return x + 1

    f = made_of(lambda x: 1 + x, kernel)
    with pytest.warns(match="too little memory"):
        assert [f(torch.ones(1)) for _ in range(2)] == [2, 2]
    assert f.calls == {"torch": 1, "native": 1}


def test_a_subclass_of_our_module_is_not_skipped_and_a_check_moves_no_buffer():
    class Gated(model.Norm):
        gate = 0

        def forward(self, x, batch):
            return super().forward(x, batch) + self.gate

    f, norm = (
        made_of(lambda x, norm: norm(x, None), lambda x, norm: F.rms_norm(x, (4,), eps=1e-5)),
        Gated(tiny_config(), 4),
    )
    f(torch.ones(1, 4), norm)
    assert f.calls == {"torch": 1}
    statistics, x = nn.BatchNorm1d(4), torch.ones(3, 4)
    made_of(lambda x, layer: layer(x), lambda x, layer: layer(x))(x, statistics)
    assert_close(statistics.running_mean, torch.full((4,), 0.1))


def test_an_operation_that_works_in_place_passes_the_workbench(tmp_path, cli):
    text = MINE.replace("y = helper(x)", "y = x.mul_(2)").replace("return 2 * x", "return x.add_(x)")
    (tmp_path / "in_place.py").write_text(text)
    assert cli("kernels", "check", tmp_path / "in_place.py")[0] == 0
