"""32-mixed: a CPU's matmul rounds its input. That is close to exact, it can be turned off, and no batch changes it."""

import pytest
import torch
import torch.nn.functional as F
from answered import answered_by
from same_bits import KINDS, assert_same_bits, rounding_model
from tiny import save_model, tokens
from transformers import AutoModelForCausalLM

from litmodel import LLM, finetune, lora
from litmodel.kernels import build
from litmodel.kernels.matmul import native
from litmodel.kernels.models import random_weight
from litmodel.model import linear, rms_norm
from litmodel.ops.backends import scope_with
from litmodel.quantize import FORMATS, Layout

CPU = torch.device("cpu")


def matrix(format, n_outputs, n_inputs):
    """As `multiply` takes it, and its values."""
    weight = random_weight(Layout.of("int8" if format == "bf16" else format, n_inputs, 64), n_outputs, CPU)
    if format == "bf16":
        return (weight.dequantize(torch.bfloat16), None, None), weight.dequantize(torch.bfloat16).double()
    return weight.operands(), weight.dequantize(torch.float64)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A tiny model that is stored in bf16."""
    folder = save_model("llama", tmp_path_factory.mktemp("narrow"))
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("format", "width", "top"), [("int8", 1024, 127 * 256), ("int4", 256, 127), ("mxfp4", 256, 127)]
)
def test_the_result_is_exactly_that_of_the_rounded_input(format, width, top):
    operands, weight = matrix(format, 40, 2048)
    x = torch.randn(9, 2048) * torch.rand(2048) ** -1  # a few channels are far larger than the rest
    parts = x.view(9, -1, width)
    largest = parts.abs().amax(dim=2, keepdim=True)
    rounded = ((parts * (top / largest)).double().round() * largest / top).flatten(1)
    ours, size = native.multiply(x, *operands, None, True), (x.double() @ weight.T).std()
    assert (ours - rounded @ weight.T).std() < (ours - x.double() @ weight.T).std() / 3
    assert (ours - rounded @ weight.T).std() < 1e-5 * size


@pytest.mark.parametrize("rounds", [True, False], ids=["mixed", "exact"])
@pytest.mark.parametrize("format", ["bf16", *FORMATS])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(format, rounds, monkeypatch):
    (operands, _), x, bias = matrix(format, 101, 1131), torch.randn(270, 1131), torch.randn(101)
    whole = native.multiply(x, *operands, bias, rounds)
    for threads, rows in enumerate([slice(7, 8), slice(5, 7), slice(100, 103), slice(255, 266)], start=1):
        monkeypatch.setattr(build, "usable_threads", lambda threads=threads: threads)
        assert torch.equal(native.multiply(x[rows], *operands, bias, rounds), whole[rows])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("format", ["bf16", "int8", "int4"])
def test_rounding_hides_no_nan_and_spoils_no_other_row(format, bad):
    (operands, _), x = matrix(format, 40, 300), torch.randn(5, 300)
    x[1, 290], x[2] = bad, 0
    y = native.multiply(x, *operands, None, True)
    assert not y[1].isfinite().any() and y[[0, 3, 4]].isfinite().all() and not y[2].any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_has_the_same_logits_batched_or_alone_and_cached_or_not(kind):
    gpt, idx = rounding_model(kind, "int4"), torch.randint(50, (2, 9))
    assert_same_bits(gpt)
    # 8 bits for the inputs cost little beside 4 for the weights. It takes the median, as a router may be tipped.
    torch.manual_seed(0)
    whole, rounded, gpt.kernels = rounding_model(kind, "bf16")(idx), gpt(idx), "torch"
    assert 0 < (rounded - gpt(idx)).abs().median() < (whole - gpt(idx)).abs().median() / 3


def test_the_engine_and_a_draft_give_the_plain_loops_very_logprobs(narrow):
    llm = LLM.load(narrow, device="cpu", quantize="int4-rtn")
    prompts = [tokens(1, length)[0].tolist() * 2 for length in (3, 26, 26, 11)]
    prompts[2][:40] = prompts[1][:40]  # so that one of them starts from the other's pages
    options = {"max_new_tokens": 10, "temperature": 1.0, "seed": 1}
    alone = [llm.generate(prompt, **options) for prompt in prompts]
    drafting = LLM.load(narrow, device="cpu", quantize="int4-rtn", draft=narrow)
    for others in (llm.generate_batch(prompts, **options), [drafting.generate(each, **options) for each in prompts]):
        assert [(each.tokens, each.logprobs) for each in others] == [(each.tokens, each.logprobs) for each in alone]


def test_32_true_gives_the_logits_of_transformers_and_the_default_is_close(narrow):
    idx = tokens(2, 20).cpu()
    theirs = AutoModelForCausalLM.from_pretrained(narrow, dtype=torch.float32)(idx).logits
    for options in ({"weight_dtype": "auto", "precision": "32-true"}, {"weight_dtype": "checkpoint"}, {}):
        torch.testing.assert_close(LLM.load(narrow, device="cpu", **options).logits(idx.tolist()), theirs)
    mixed = LLM.load(narrow, device="cpu", weight_dtype="auto")
    assert mixed.model.round_inputs and mixed.model.blocks[0].mlp.down.weight.dtype == torch.bfloat16
    assert (mixed.logits(idx.tolist()) - theirs).std() < 2**-7 * theirs.std()  # the step of a bf16


def test_32_true_is_exact_beside_quantised_weights_too(narrow):
    def logits(**options):
        return LLM.load(narrow, device="cpu", quantize="int4-rtn", **options).logits([[1, 2, 3]])

    torch.testing.assert_close(logits(precision="32-true"), logits(kernels="torch"))
    assert 1e-4 < (logits() - logits(kernels="torch")).abs().max() / logits().std() < 0.2


def test_dot_products_that_are_wrong_on_this_processor_give_way_to_floats(first_use, monkeypatch):
    right = native.multiply
    monkeypatch.setattr(native, "multiply", lambda *arguments: right(*arguments) * (1.001 if arguments[-1] else 1))
    monkeypatch.setattr(native, "_rounding_works", native._rounding_works.__wrapped__)
    x, weight = torch.randn(3, 64), torch.randn(8, 64).bfloat16()
    with scope_with(may_round=True), answered_by("native", linear), pytest.warns(match="bfloat16 weights falls back"):
        torch.testing.assert_close(linear(x, weight), F.linear(x, weight.float()))


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_an_adapter_stays_beside_narrow_weights_and_has_its_exact_effect(narrow, quantize, tmp_path):
    llm = LLM.load(narrow, device="cpu", quantize=quantize, precision="32-true", kernels="torch")
    llm.add_lora()
    for name, parameter in llm.model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    llm.save(tmp_path / "adapter")

    loaded = LLM.load(tmp_path / "adapter", device="cpu", weight_dtype="auto", precision="32-true")
    with answered_by("native", lora.add_low_rank):
        torch.testing.assert_close(loaded.logits([[1, 2, 3, 4]]), llm.logits([[1, 2, 3, 4]]))
    layer = loaded.model.blocks[0].mlp.down
    assert layer.quantized if quantize else layer.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
def test_training_keeps_no_wide_copy_of_a_frozen_weight_and_has_nearly_the_exact_gradients(weights):
    gpt, idx = rounding_model("plain", weights), torch.randint(50, (2, 7))
    lora.add_lora(gpt)
    trained = [each.requires_grad_() for name, each in gpt.named_parameters() if ".lora_" in name]
    for parameter in trained:
        parameter.data.normal_(std=0.05)

    def gradient(kernels):
        gpt.kernels, saved = kernels, []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (saved.append(x), x)[1], lambda x: x):
            loss = gpt(idx).logsumexp(-1).mean()
        wide = {x.shape for x in saved if x.dtype == torch.float32}
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)]), wide

    with answered_by("native", lora.add_low_rank, rms_norm):
        ours, wide = gradient("auto")
    assert wide and wide.isdisjoint({(96, 96), (96, 288), (288, 96), (576, 96), (96, 576)})
    exact = gradient("torch")[0]
    # One rounding to int8 errs by about 0.7%, and one to bf16 by 0.2%. A gradient comes through dozens of them.
    assert (ours - exact).norm() < (0.1 if weights == "int4" else 0.025) * exact.norm()


def test_finetuning_reads_the_base_as_it_is_stored(narrow, tmp_path, monkeypatch):
    seen, backward = set(), native.multiply_backward
    monkeypatch.setattr(
        native, "multiply_backward", lambda *each: (seen.add((each[1].dtype, each[-1])), backward(*each))[1]
    )
    rows = [{"prompt": "a b", "completion": "c"}] * 4
    finetune(narrow, data=rows, out_dir=tmp_path, device="cpu", train={"max_steps": 1})
    assert (torch.bfloat16, True) in seen and all(dtype == torch.bfloat16 for dtype, _ in seen)
