"""Evaluation on our engine equals lm-eval's own `hf` back end."""

import json
import shutil
import sys
from functools import partialmethod

import datasets
import lm_eval.evaluator
import pytest
import torch
import transformers
from flags import replaced
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tiny import DEVICE, TEMPLATE, edit_json, load, oracle, save_tokenizer
from tiny_adapters import save_adapter

from litmodel import LitModelError
from litmodel.evaluate import EngineLM

CONTEXT = 128  # the tiny model's, in bytes
LONG = "The quick brown fox jumps over the lazy dog. " * 7
ROWS = [{"q": f"What is {n} and {n * n}?", "choices": ["one", "two", "ten"], "gold": n % 3} for n in range(5)]
KINDS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "score": {"output_type": "loglikelihood", "doc_to_target": " {{choices[gold]}}"},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_target": "q"},
    "write": {"output_type": "generate_until", "doc_to_target": "q", "generation_kwargs": {"max_gen_toks": 4}},
}
METRICS = {"choose": "acc", "score": "perplexity", "roll": "bits_per_byte", "write": "exact_match"}


@pytest.fixture(autouse=True)
def _offline_and_quick(monkeypatch):
    """Skips what takes lm-eval seconds: indexing its own tasks, listing packages, and bootstrapping errors."""
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    monkeypatch.setattr(lm_eval.evaluator, "add_env_info", lambda results: None)
    monkeypatch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *_, **__: 0.0)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "q"}
    files = {name: common | kind | {"metric_list": [{"metric": METRICS[name]}]} for name, kind in KINDS.items()}
    files["lost"] = files["score"] | {"dataset_kwargs": data | {"data_files": str(folder / "absent.jsonl")}}
    files["unsafe"] = files["write"] | {"unsafe_code": True}
    for name, settings in files.items():
        (folder / f"{name}.yaml").write_text(json.dumps(settings | {"task": name}))
    group = {"group": "both", "task": ["choose", "score"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(json.dumps(group))
    return folder


def theirs(folder, model=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return HFLM(model or oracle(folder), tokenizer=tokenizer, backend="causal", batch_size=1)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def assert_same_answers(ours, reference):
    pairs = [("", "No context"), ("Trailing ", "space"), ("a", "b"), (LONG, "cut"), ("a", LONG[:CONTEXT])]
    pairs += [(LONG[:70], answer) for answer in (" yes", " no", "!")] + [("<|bos|>Hi", " there")]
    pairs += [("Next", chr(byte)) for byte in range(33, 36)] + [(LONG[:CONTEXT], "x")]
    scores, greedy = zip(*ours.loglikelihood(requests(*pairs)), strict=True)
    expected, expected_greedy = zip(*reference.loglikelihood(requests(*pairs)), strict=True)
    assert scores == pytest.approx(expected, rel=1e-5)
    assert greedy == expected_greedy

    texts = requests(("x",), (LONG,), ("",), (LONG[:CONTEXT],), (LONG[: CONTEXT + 1],))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(reference.loglikelihood_rolling(texts), rel=1e-5)

    settings = [{}, {"repetition_penalty": 1.5}, {"num_beams": 2}, {"do_sample": False, "temperature": 2, "top_p": 0.9}]
    settings += [{"do_sample": True, "temperature": 0.7, "top_k": 1}]
    prompts = requests(*[(text, each | {"max_gen_toks": 6}) for text in ("Hello", LONG) for each in settings])
    assert ours.generate_until(prompts) == reference.generate_until(prompts)


@pytest.mark.filterwarnings("ignore:.*lost their start")
class TestEqualsTheHfBackEnd:
    @pytest.mark.parametrize("batch_size", [1, 5])
    def test_base_model(self, llama, batch_size):
        assert_same_answers(EngineLM(load(llama), batch_size=batch_size), theirs(llama))

    def test_tokenizer_that_adds_a_bos(self, llama, tmp_path):
        folder = shutil.copytree(llama, tmp_path / "model")
        text, bos = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<|bos|>", "type_id": 0}}
        special = {"<|bos|>": {"id": "<|bos|>", "ids": [256], "tokens": ["<|bos|>"]}}
        processor = {"type": "TemplateProcessing", "single": [bos, text], "pair": [text], "special_tokens": special}
        edit_json(folder / "tokenizer.json", post_processor=processor)
        ours = EngineLM(load(folder))
        assert ours.tok_encode("a")[0] == 256
        assert_same_answers(ours, theirs(folder))

    def test_named_adapter(self, llama, tmp_path):
        reference = theirs(llama, save_adapter(llama, tmp_path))
        assert_same_answers(EngineLM(load(llama, adapters={"a": tmp_path}), adapter_name="a"), reference)

    def test_quantised_model(self, llama):
        llm, reference = load(llama, quantize="int4"), oracle(llama)
        rounded = [module.quantized.dequantize() for module in llm.model.modules() if getattr(module, "quantized", 0)]
        groups = []
        for layer in reference.model.layers:
            a, m = layer.self_attn, layer.mlp
            groups += [[a.q_proj, a.k_proj, a.v_proj], [a.o_proj], [m.gate_proj, m.up_proj], [m.down_proj]]
        for weight, linears in zip(rounded, groups, strict=True):
            for part, linear in zip(weight.split([each.out_features for each in linears]), linears, strict=True):
                linear.weight.data = part
        assert_same_answers(EngineLM(llm), theirs(llama, reference))


def test_is_greedy_needs_every_token_to_be_the_likeliest(llama):
    llm, context = load(llama), [5, 6, 7]
    best = llm.generate(context, max_new_tokens=3, temperature=0, ignore_eos=True).tokens
    answers = [best, best[:1], [*best[:2], best[2] ^ 1], [best[0] ^ 1, *best[1:]]]
    scored = [(("", ""), context, answer) for answer in answers]
    for model in (EngineLM(llm), theirs(llama)):
        assert [greedy for _, greedy in model._loglikelihood_tokens(scored)] == [True, True, False, False]


def test_generation_stops_at_until(llama):
    ours, settings = EngineLM(load(llama)), {"max_gen_toks": 30}
    (whole,) = ours.generate_until(requests(("Hello", settings)))
    stop = next(char for char in whole[3:] if char.isascii() and char not in whole[:3])
    asked = requests(("Hello", settings | {"until": ["never", stop]}), ("Hello", settings | {"until": stop}))
    assert ours.generate_until(asked) == theirs(llama).generate_until(asked) == [whole.split(stop)[0]] * 2


def test_generation_stops_at_a_special_token_that_until_names(llama, tmp_path):
    model, folder = oracle(llama), shutil.copytree(llama, tmp_path / "model")
    third = load(llama).generate("Hello", raw=True, max_new_tokens=3).tokens[2]
    model.lm_head.weight.data[257] = model.lm_head.weight.data[third] * 1.01  # <|start|> takes its place
    model.save_pretrained(folder)
    asked = requests(*[("Hello", {"max_gen_toks": 12, "until": until}) for until in ([], ["<|start|>"])])
    whole, stopped = EngineLM(load(folder)).generate_until(asked)
    assert [whole, stopped] == theirs(folder).generate_until(asked)
    assert len(stopped) < len(whole)


def test_samples_differ_by_request_and_seed_but_not_by_batch_size(llama):
    llm, asked = load(llama), requests(*[("Hello", {"max_gen_toks": 12, "temperature": 1.0})] * 4)

    def draw(seed, batch_size):
        torch.manual_seed(seed)
        return EngineLM(llm, batch_size=batch_size).generate_until(asked)

    assert len(set(draw(1, 1))) == 4
    assert draw(1, 1) == draw(1, 3) != draw(2, 3)


@pytest.mark.filterwarnings("ignore:The chat template refuses")
@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        TEMPLATE.replace("m.content", "m.content | trim"),
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}" + TEMPLATE,
    ],
    ids=["plain", "trims", "no system"],
)
def test_chat_templates(llama, tmp_path, template):
    folder = shutil.copytree(llama, tmp_path / "model")
    save_tokenizer(folder, template)
    chat = [{"role": role, "content": f"I am {role}: "} for role in ("system", "user", "assistant")]
    ours, reference = EngineLM(load(folder)), theirs(folder)
    assert ours.apply_chat_template(chat[:2]) == reference.apply_chat_template(chat[:2])
    assert ours.apply_chat_template(chat, False) == reference.apply_chat_template(chat, False)


def test_requests_that_do_not_fit_are_cut_aloud_or_refused(llama):
    ours = EngineLM(load(llama))
    with pytest.warns(UserWarning, match="1 inputs lost their start"):
        ours.loglikelihood(requests((LONG[: CONTEXT + 1], "x"), (LONG[:CONTEXT], "x")))
        first, rest = LONG[:CONTEXT], LONG[CONTEXT : CONTEXT + 9]
        whole, *parts = ours.loglikelihood(requests(("a", first + rest), ("a", first), ("a" + first, rest)))
    assert whole[0] == pytest.approx(parts[0][0] + parts[1][0], rel=1e-5)
    with pytest.raises(LitModelError, match="no room"):
        ours.generate_until(requests(("a", {"max_gen_toks": CONTEXT})))
    with pytest.raises(LitModelError, match="typical_p"):
        ours.generate_until(requests(("a", {"typical_p": 0.5})))


def test_an_answer_that_merges_into_the_questions_last_token_is_scored(llama):
    llm = load(llama)
    llm.tokenizer.add_tokens(["ab"])
    merged, empty = EngineLM(llm).loglikelihood(requests(("xa", "b"), ("xa", "")))
    assert merged[0] == pytest.approx(llm.logprobs([llm.tokenizer.encode("xab")])[0].item(), abs=1e-4)
    assert empty == (0, True)


@pytest.mark.parametrize("chat", [False, True])
def test_command_equals_lm_eval(llama, tasks, tmp_path, cli, chat):
    reference = theirs(llama, save_adapter(llama, tmp_path / "adapter"))
    settings = {"limit": 3, "num_fewshot": 1, "apply_chat_template": chat}
    flags = [f"--{name}={value}" for name, value in settings.items()] + ["--precision=32-true", f"--device={DEVICE}"]
    flags += ["--tasks=both, ro*,write", "--include_path", tasks, "--seed=7", "--out_dir", tmp_path]
    adapter = ["--adapters.a", tmp_path / "adapter", "--adapter_name=a"]
    (tmp_path / "results.json").write_text("second")
    (tmp_path / "results.1.json").write_text("first")
    status, out, err = cli("evaluate", llama, *flags, *(adapter if chat else ["--adapter", tmp_path / "adapter"]))
    assert status == 0, err

    settings |= {"task_manager": TaskManager(include_path=tasks), "fewshot_random_seed": 7}
    expected = lm_eval.simple_evaluate(reference, tasks=["both", "roll", "write"], **settings)["results"]
    written = json.loads((tmp_path / "results.json").read_text())
    for task, metric in METRICS.items():
        value = written["results"][task][f"{metric},none"]
        assert value == pytest.approx(expected[task][f"{metric},none"], rel=1e-4)  # a perplexity is an exponential
        assert f"{value:.4f}" in out
    assert written["config"]["model"] == str(llama)
    assert "Groups" in out and all(line.startswith("|") for line in out.splitlines() if line)
    assert "Scoring" in err and "results.2.json" in err
    assert [(tmp_path / f"results.{n}.json").read_text() for n in (1, 2)] == ["first", "second"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks=,"], "Name the tasks"),
        (["--tasks=score,chose"], "Did you mean choose"),
        (["--tasks=lost"], "absent.jsonl"),
        (["--tasks=unsafe"], "--confirm_run_unsafe_code"),
        (["--include_path=nowhere"], "nowhere is not a folder"),
        (["--out_dir=a_file"], "Cannot write to a_file"),
        (["--batch_size=0"], "batch_size must be 1 or more"),
        (["--limit=0"], "limit must be 1 or more"),
        (["--seed=-1"], "seed must be from 0"),
        (["--adapters.a=b"], "--adapter_name"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(tasks, tmp_path, cli, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a_file").touch()
    (no_model := tmp_path / "empty").mkdir()  # loading it would give another error
    status, out, err = cli("evaluate", no_model, *replaced(["--tasks=score", "--include_path", tasks], *flags))
    assert (status, out) == (1, "")
    assert message in err


def test_without_lm_eval(llama, cli, monkeypatch, capsys):
    for name in [name for name in sys.modules if name.partition(".")[0] == "lm_eval"]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "litmodel.evaluate")
    monkeypatch.delitem(sys.modules, "litmodel.cli.evaluate", raising=False)
    status, _, err = cli("evaluate", llama, "--tasks=piqa")
    assert status == 1 and 'pip install "litmodel[evaluate]"' in err
    with pytest.raises(SystemExit, match="0"):
        cli("evaluate", "--help")
    assert "--num_fewshot" in capsys.readouterr().out
