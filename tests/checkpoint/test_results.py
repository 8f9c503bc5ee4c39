"""A saved result is the model that was trained, however it is opened."""

import json
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from shrunk import save_shrunk
from tiny import EOS, VOCAB, assert_close, edit_json, save_model
from tiny_adapters import finetune as random_adapter
from tiny_adapters import save_adapter

from litmodel import LLM, LitModelError, finetune
from litmodel.engine.staleness import REPLAY
from litmodel.model import attention

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:peft.tuners", "ignore:The base gets", "error:.*(missing adapter keys|Unexpected keyword)"
)

IDX = torch.arange(40)[None] ** 2 % VOCAB
ROWS = [{"prompt": "Hi", "completion": "Hello"}, {"prompt": "Bye", "completion": "So long"}]


def load(source, **options):
    return LLM.load(source, device="cpu", kernels="torch", **options)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Stored in bf16, as most are."""
    folder = save_model("llama", tmp_path_factory.mktemp("base"), tie_word_embeddings=True)
    weights = {name: tensor.bfloat16() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def train(tmp_path, capsys):
    """Runs finetuning, and returns the result, the model that the run ended with, and what it printed."""

    def run(source, out="run", **options):
        models = []

        def loss_fn(model, micro_batch):
            models.append(model)
            return -micro_batch.logprobs(model)

        quick = {"data": ROWS, "val_fraction": 0, "train": {"max_steps": 2}, "eval": {"max_new_tokens": 0}}
        options = quick | {"device": "cpu", "kernels": "torch"} | options
        final = finetune(source, loss_fn=loss_fn, out_dir=tmp_path / out, **options)
        return final, models[-1].eval().requires_grad_(False), capsys.readouterr().err

    return run


def follow(printed, cli):
    """Do what a run printed, and return the `model` and the `tokenizer` that its lines make."""
    if command := re.search(r"`litmodel (merge_lora .*)`", printed):
        assert cli(*shlex.split(command[1]))[0] == 0
    names = {}
    exec(textwrap.dedent(re.search(r"^    import .*(\n    .*)+", printed, re.MULTILINE)[0]), names)
    return names["model"], names["tokenizer"]


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize(
    ("method", "quantize"),
    [("full", None), *((name, mode) for name in ("lora", "adapter", "adapter_v2") for mode in (None, "int8", "int4"))],
)
def test_every_way_to_open_a_result_gives_the_logits_of_the_run(
    method, quantize, precision, base, train, cli, tmp_path
):
    final, trained, printed = train(base, method=method, quantize=quantize, precision=precision)
    if method != "full":  # whose weights are fp32 in any precision
        # In the run's own precision, which a GPU would choose with no flag, the arithmetic is the very same.
        assert_close(load(final, precision=precision).model(IDX), trained(IDX))
    expected = trained.float()(IDX)
    assert (expected - load(base, quantize=quantize).model(IDX)).abs().max() > 1e-3

    opened = [load(final), load(final, trainable=True)] + ([] if method == "full" else [load(base, adapter=final)])
    for number, llm in enumerate(opened[:2]):
        llm.save(tmp_path / f"again-{number}")
        opened.append(load(tmp_path / f"again-{number}"))
    if method == "lora":
        assert cli("merge_lora", final, "--out_dir", tmp_path / "merged")[0] == 0
        opened.append(load(tmp_path / "merged"))
        assert_close(load(base, adapters={"it": final}).logits(IDX.tolist(), adapter_name="it"), expected)
    for llm in opened:
        assert_close(llm.model(IDX), expected)

    if method in ("adapter", "adapter_v2"):
        assert "import" not in printed  # PEFT has no such method
    elif method == "lora" or precision == "32-true":
        assert_close(follow(printed, cli)[0].float()(IDX).logits, expected)
    else:
        assert_close(follow(printed, cli)[0].float()(IDX).logits, trained.bfloat16().float()(IDX))


def without_a_template(folder):
    save_model("gpt2", folder, template=None, eos_token_id=256)
    edit_json(folder / "tokenizer_config.json", eos_token="<|bos|>")
    return folder


def that_never_ended_a_turn(folder):
    save_model("llama", folder, eos_token_id=256)
    edit_json(folder / "tokenizer_config.json", eos_token="<|bos|>")
    return folder


ADDED = {"add_tokens": ["<a>", "<b>", "<c>"]}


@pytest.mark.parametrize(
    ("make_base", "options", "stop"),
    [
        (without_a_template, {}, 256),
        (without_a_template, ADDED, 256),
        (that_never_ended_a_turn, {"lora_tokens": [EOS]}, EOS),
        (that_never_ended_a_turn, ADDED | {"method": "full"}, EOS),
        (that_never_ended_a_turn, ADDED | {"quantize": "int4"}, EOS),
        (lambda folder: save_shrunk("Qwen3.5-27B", folder), ADDED, EOS),
        (lambda folder: save_shrunk("Mistral-Small-3.1-24B", folder), {"lora_tokens": [EOS]}, EOS),
    ],
    ids=["no template", "added tokens", "a new stop", "full", "QLoRA", "Qwen3.5", "untied, whatever its config says"],
)
def test_the_printed_lines_give_the_same_prompt_logits_and_stop(make_base, options, stop, train, cli, tmp_path):
    final, trained, printed = train(make_base(tmp_path / "base"), **options)
    (model, tokenizer), llm, chat = follow(printed, cli), load(final), [{"role": "user", "content": "Say <c>"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = prompt["input_ids"]
    assert ids[0].tolist() == llm.tokenizer.encode_chat(chat) and (ids.max() >= VOCAB) == ("add_tokens" in options)
    assert_close(model(ids).logits, trained(ids))
    assert_close(llm.model(ids), trained(ids))

    theirs = model.generate(**prompt, max_new_tokens=3, sequence_bias=[[[stop], 100.0]])[0, ids.size(1) :]
    assert theirs.tolist() == llm.generate(chat, max_new_tokens=3, logit_bias={stop: 100}).tokens == [stop]


def test_the_printed_lines_keep_the_experts_change_from_rounding(train, cli, tmp_path):
    base = save_model("mixtral", tmp_path / "base")
    final, _, printed = train(base, precision="bf16-true")
    assert_close(follow(printed, cli)[0](IDX).logits, load(final).model(IDX))


def test_the_tutorial_shows_the_lines_that_are_printed(base, train):
    final, _, printed = train(base)
    lines = textwrap.dedent(printed[printed.index("    import") :]).replace(str(final), "/home/me/out/mine/final")
    tutorial = (Path(__file__).parents[2] / "tutorials" / "adapters.md").read_text()
    assert lines.replace(str(base), "HuggingFaceTB/SmolLM2-135M-Instruct") in tutorial


@pytest.mark.parametrize("method", ["lora", "adapter"])
def test_a_base_that_a_later_run_replaced_is_refused_and_the_earlier_one_runs(method, base, train, tmp_path):
    tuned, _, _ = train(base, out="tuned", method="full")
    final, trained, _ = train(tuned, method=method)
    train(base, out="tuned", method="full", data=ROWS[:1])
    with pytest.raises(LitModelError, match="no longer has the weights that the adapter was trained on"):
        load(final)
    assert_close(load(tmp_path / "tuned" / "previous-1" / "final", adapter=final).model(IDX), trained(IDX))
    load(tuned, adapter=final)  # a base that the user names is the user's choice


# The base of QLoRA


def test_a_command_runs_qlora_with_no_flag_and_leaves_its_head_alone(base, train, cli, tmp_path):
    final, trained, _ = train(base, quantize="int4")
    moved = shutil.copytree(final, tmp_path / "moved")  # away from the run's settings
    expected = LLM(trained, load(final).tokenizer).generate("Hi", temperature=1, seed=1, max_new_tokens=40).text
    flags = ["--prompt", "Hi", "--temperature", 1, "--seed", 1, "--max_new_tokens", 40, "--kernels", "torch"]
    assert cli("generate", moved, *flags, "--device", "cpu")[1] == expected + "\n"
    assert cli("generate", moved, *flags, "--device", "cpu", "--quantize", "none")[1] != expected + "\n"


def test_every_precision_quantises_to_the_same_codes(llama):
    exact, half = (load(llama, quantize="int4", precision=each).model.state_dict() for each in ("32-true", "bf16-true"))
    names = [name for name in exact if ".quantized." in name]
    assert names and all(torch.equal(exact[name], half[name]) for name in names)


def test_training_goes_on_beside_the_same_base(base, train):
    first, _, _ = train(base, out="first", quantize="int4")
    final, trained, _ = train(first)
    assert trained.blocks[0].mlp.down.quantized.layout.format == "int4"
    assert_close(load(final).model(IDX), trained(IDX))
    with pytest.raises(LitModelError, match="Quantised weights cannot be trained"):
        train(base, method="full", quantize="int8")


def test_a_loop_of_ones_own_records_its_base_and_its_head(base, cli, tmp_path):
    llm = load(base, quantize="int4", quantize_head=True)
    llm.add_lora(lora_head=True)
    for parameter in filter(lambda each: each.requires_grad, llm.model.parameters()):
        torch.nn.init.normal_(parameter, std=0.05)
    llm.save(out := tmp_path / "out")
    assert cli("merge_lora", out, "--out_dir", tmp_path / "merged", "--precision", "32-true")[0] == 0
    for again in (load(out), load(out, trainable=True), load(tmp_path / "merged")):
        assert_close(again.model(IDX), llm.model(IDX))


def test_adapters_that_were_trained_beside_unlike_bases_share_one_only_if_asked(base, train, cli, tmp_path):
    (qlora, _, _), (plain, _, _) = train(base, out="qlora", quantize="int4"), train(base, out="plain")
    with pytest.raises(LitModelError, match="beside int4 weights, and .* beside unquantised weights"):
        load(base, adapters={"a": qlora, "b": plain})
    with pytest.raises(LitModelError, match="was trained beside int4 weights"):
        load(base).add_adapter("a", qlora)
    with pytest.warns(UserWarning, match="The base gets int4 weights"):
        llm = load(base, adapters={"a": qlora})
    with pytest.raises(LitModelError, match="was trained beside unquantised weights"):
        llm.add_adapter("b", plain)

    shared = load(base, adapters={"a": qlora, "b": plain}, quantize="none")
    assert cli("merge_lora", qlora, "--out_dir", tmp_path / "merged", "--quantize", "none")[0] == 0
    assert_close(shared.logits(IDX.tolist(), adapter_name="a"), load(tmp_path / "merged").model(IDX))


def test_the_command_that_a_qlora_run_suggests_has_no_flag_to_change_its_base(base, cli, tmp_path):
    (data := tmp_path / "rows.json").write_text(json.dumps(ROWS))
    flags = ["--data", data, "--out_dir", tmp_path / "run", "--train.max_steps", 1, "--eval.max_new_tokens", 0]
    printed = cli("finetune_lora", base, "--quantize", "int8", "--device", "cpu", "--kernels", "torch", *flags)[2]
    assert f"Try it: litmodel generate {tmp_path / 'run' / 'best'} --prompt ..." in printed


# Half precision


@pytest.mark.filterwarnings("ignore:Experts with LoRA")
def test_latent_attention_and_experts_keep_their_change_in_half_precision(train, tmp_path):
    final, trained, _ = train(save_shrunk("DeepSeek-V3", tmp_path / "base"), precision="bf16-true")
    assert_close(load(final, precision="bf16-true").model(IDX), trained(IDX))


@pytest.mark.parametrize(
    "settings", [{"target_modules": ["q_proj", "lm_head"]}, {"lora_bias": True}, {"bias": "all"}], ids=str
)
def test_in_half_precision_no_weight_takes_the_change_of_an_adapter_of_pefts(settings, tmp_path):
    base = save_model("qwen2", tmp_path / "base")
    theirs = save_adapter(base, tmp_path / "out", **settings).cpu()
    model = load(tmp_path / "out", precision="bf16-true").model
    for name, parameter in load(base, precision="bf16-true").model.named_parameters():
        assert name.endswith("bias") or torch.equal(parameter, model.get_parameter(name))
    exact = theirs(IDX).logits
    assert (model.float()(IDX) - exact).norm() < 0.05 * (load(base).model(IDX) - exact).norm()


def test_lora_is_merged_where_that_is_exact_and_otherwise_its_steps_are_replayed(base, tmp_path):
    random_adapter(base, tmp_path / "out", "lora")
    assert load(tmp_path / "out").model.state_dict().keys() == load(base).model.state_dict().keys()

    assert REPLAY.allows(load(tmp_path / "out", precision="bf16-true").model)

    llm = LLM.load(tmp_path / "out", quantize="int8", device="cpu")  # a CPU replays only in fp32
    options, before = {"max_new_tokens": 30, "ignore_eos": True}, attention.calls.total()
    replayed = llm.generate("Hi", **options)
    assert attention.calls.total() - before < 30  # a replayed step runs no Python, and an eager one counts twice
    llm.model.register_forward_hook(lambda *_: None)
    assert llm.generate("Hi", **options).tokens == replayed.tokens


def test_a_merged_model_names_the_precision_that_keeps_its_change(base, cli, tmp_path):
    random_adapter(base, tmp_path / "out", "lora")
    load(tmp_path / "out").save(tmp_path / "saved")
    for precision in ("32-true", "bf16-true"):
        assert cli("merge_lora", tmp_path / "out", "--out_dir", tmp_path / precision, "--precision", precision)[0] == 0
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("saved", "32-true", "bf16-true")]
    assert [each.get("litmodel_precision") for each in configs] == ["32-true", "32-true", None]

    edit_json(tmp_path / "saved" / "config.json", litmodel_precision="bf16-true")  # as a CPU's default is fp32 anyway
    assert load(tmp_path / "saved").model.dtype == torch.bfloat16
    assert load(tmp_path / "saved", precision="32-true").model.dtype == torch.float32


def test_merge_in_memory_rounds_nothing(base):
    llm = load(base, weight_dtype="checkpoint")
    llm.add_lora()
    torch.nn.init.normal_(llm.model.blocks[0].mlp.down.lora_B["down"], std=1e-3)
    before = llm.model(IDX)
    llm.model.merge()
    assert_close(llm.model(IDX), before)

    (llm := load(base, precision="bf16-true")).add_lora()
    with pytest.raises(LitModelError, match=r"half precision.*model.float\(\)"):
        llm.model.merge()


def test_llm_save_tells_other_programs_where_a_reply_stops(tmp_path):
    load(that_never_ended_a_turn(tmp_path / "base")).save(tmp_path / "out")
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"] == [256, EOS]
