"""Penalties, biases, a function of one's own, and grammars: alone, in a batch, and beside other requests."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch
import transformers
from tiny import DEVICE, EOS, TEMPLATE, load, oracle, save_model, save_tokenizer

from litmodel import LitModelError, ModelServer

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
HOT = {"temperature": 1.5, "seed": 3, "max_new_tokens": 100}
PROMPT = [5, 6, 7, 8]


def only_even(tokens, logits):
    logits[1::2] = -torch.inf
    return logits


PROCESSED = [
    {"json_schema": SCHEMA},
    {"regex": r"[A-C]{2}-\d{3}é"},
    {"presence_penalty": 2, "frequency_penalty": 1, "repetition_penalty": 1.3, "max_new_tokens": 20},
    {"logit_bias": {"9": 4.5, 10: 4}, "stop_token_ids": [10]},
    {"logits_processor": only_even, "max_new_tokens": 20},
    {"max_new_tokens": 20},
]


@pytest.fixture(scope="module")
def llm(llama):
    return load(llama, kernels="auto")


def test_penalties_and_biases_follow_openais_formula(llm, llama):
    reference, tokens, logprobs = oracle(llama), list(PROMPT), []
    for _ in range(25):
        logits = reference(torch.tensor([tokens], device=DEVICE)).logits[0, -1]
        counts = torch.bincount(torch.tensor(tokens[4:], dtype=torch.long), minlength=len(logits)).to(DEVICE)
        scores = logits - 0.3 * counts + 1.5 * (counts > 0)
        scores[7] += 3
        tokens.append(int(scores.argmax()))
        logprobs.append(logits.log_softmax(-1)[tokens[-1]].item())
    options = {"frequency_penalty": 0.3, "presence_penalty": -1.5, "logit_bias": {7: 3}, "ignore_eos": True}
    out = llm.generate(PROMPT, max_new_tokens=25, **options)
    assert out.tokens == tokens[4:] and out.logprobs == pytest.approx(logprobs, abs=1e-4)
    assert len(set(out.tokens)) < 20


@pytest.mark.parametrize("num_beams", [1, 3])
def test_a_logits_processor_equals_one_in_transformers(llm, llama, num_beams):
    def by_length(tokens, logits):
        return logits.masked_fill(torch.arange(len(logits), device=logits.device) % 3 == len(tokens) % 3, -torch.inf)

    theirs = transformers.LogitsProcessorList([lambda ids, scores: torch.stack(list(map(by_length, ids, scores)))])
    options = {"max_new_tokens": 8, "num_beams": num_beams}
    expected = oracle(llama).generate(torch.tensor([PROMPT], device=DEVICE), logits_processor=theirs, **options)
    assert llm.generate(PROMPT, logits_processor=by_length, **options).tokens == expected[0, 4:].tolist()


def test_a_mixed_batch_that_is_preempted_equals_each_alone(llm):
    alone = [llm.generate("Hi", **HOT | options) for options in PROCESSED]
    with ModelServer(llm, kv_cache_tokens=128) as server:
        requests = [server.submit("Hi", **HOT | options) for options in PROCESSED]
    assert [request.result().tokens for request in requests] == [out.tokens for out in alone]
    jsonschema.validate(json.loads(alone[0].text), SCHEMA)
    assert re.fullmatch(r"[A-C]{2}-\d{3}é", alone[1].text) and alone[1].tokens[-1] == EOS
    assert (alone[3].tokens[-1], alone[3].finish_reason) == (10, "stop")
    assert alone[3].text == llm.tokenizer.decode(alone[3].tokens[:-1])
    assert all(token % 2 == 0 for token in alone[4].tokens)


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


@pytest.mark.parametrize("schema", [Pet, Pet.model_json_schema(), json.dumps(Pet.model_json_schema())])
def test_every_sample_and_every_beam_fits_a_schema(llm, schema):
    outs = [*llm.generate_batch(["a"], json_schema=schema, num_samples=12, **HOT)]
    outs.append(llm.generate("a", json_schema=schema, num_beams=3))
    assert len({Pet.model_validate_json(out.text).model_dump_json() for out in outs}) > 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": {"type": "pet"}}, "json_schema cannot be compiled.*pet"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "json_schema cannot be compiled"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": [1]}, "must be an object"),
        ({"regex": "a("}, "regex cannot be compiled"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"logit_bias": {999: 1}}, "logit_bias has the token 999"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias must be"),
        ({"stop_token_ids": [-1]}, "stop_token_ids must be"),
        ({"presence_penalty": 3}, "from -2 to 2"),
        ({"sys_prompt": "Be brief.", "raw": True}, "sys_prompt needs the chat template"),
    ],
)
def test_a_mistake_is_refused_at_once(llm, options, words):
    with pytest.raises(LitModelError, match=words):
        llm.stream("Hi", **options)


@pytest.mark.parametrize("broken", [lambda t, x: 1 / 0, lambda t, x: None, lambda t, x: x - torch.inf])
def test_a_processor_that_fails_ends_only_its_own_request(llm, broken):
    with ModelServer(llm) as server:
        bad, good = server.submit("a", logits_processor=broken), server.submit("a", max_new_tokens=9)
    with pytest.raises((ZeroDivisionError, LitModelError), match="zero|logits_processor"):
        bad.result()
    assert good.result().tokens == llm.generate("a", max_new_tokens=9).tokens


def test_sys_prompt_and_the_flags(llm, cli, llama, tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = llm.generate(messages, json_schema=SCHEMA, logit_bias={9: 2}, presence_penalty=1, **HOT).text
    assert (
        llm.generate(
            "Hi", sys_prompt="Be brief.", json_schema=SCHEMA, logit_bias={9: 2}, presence_penalty=1, **HOT
        ).text
        == expected
    )
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    flags = [part for name, value in HOT.items() for part in (f"--{name}", value)]
    flags += ["--prompt", "Hi", "--sys_prompt", "Be brief.", "--logit_bias", '{"9": 2}', "--presence_penalty", 1]
    for schema in (json.dumps(SCHEMA), tmp_path / "schema.json"):
        assert cli("generate", llama, *flags, "--json_schema", schema, "--precision", "32-true")[1] == expected + "\n"
    assert re.fullmatch("[0-9]{2}\n", cli("generate", llama, "--prompt", "a", "--regex", "[0-9]{2}")[1])


def scripted(llm, text):
    """A processor that makes the model write this text, and then stop."""
    wanted, start = [*llm.tokenizer.encode(text), EOS], []

    def write(tokens, logits):
        start.append(len(tokens))
        logits[wanted[min(len(tokens) - start[0], len(wanted) - 1)]] += 1000
        return logits

    return write


@pytest.mark.parametrize(("stop", "text"), [("<|start|>", "ab"), ("b<|start|>c", "a"), ("<|start|>x", "abcd")])
def test_a_stop_string_may_name_a_special_token(llm, stop, text):
    out = llm.generate("Hi", stop=[stop], logits_processor=scripted(llm, "ab<|start|>cd"))
    assert (out.text, out.finish_reason) == (text, "stop")


@pytest.mark.parametrize("opened", [False, True])
def test_a_model_that_reasons_does_so_freely_before_its_constrained_answer(opened, tmp_path):
    template = TEMPLATE.replace("assistant\n", "assistant\n<think>\n") if opened else TEMPLATE
    llm = load(save_model("llama", tmp_path, template))
    llm.tokenizer.add_tokens(["<think>", "</think>"])
    script = scripted(llm, "<think>\n" * (not opened) + "Hm, 3?\n</think>\n\n42")
    out = llm.generate("Hi", regex=r"\d\d", logits_processor=script)
    assert (out.reasoning, out.content, out.finish_reason) == ("Hm, 3?", "42", "stop")
    if not opened:  # with no reasoning, no line break may come before the answer
        assert re.fullmatch(r"\d\d", llm.generate("Hi", regex=r"\d\d", logit_bias={198: 100, 259: -100}).content)


def test_a_grammar_may_spell_a_marker_as_text(llama):
    llm = load(llama)
    llm.tokenizer.add_tokens(["<a>"])
    assert llm.generate("Hi", regex=r"x<a><\|end\|>y").text == "x<a><|end|>y"


def test_generating_ignores_dropout_and_autocast_and_leaves_them_on(llama):
    llm = load(llama, kernels="auto")
    llm.add_lora(lora_dropout=0.5)
    for name, parameter in llm.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    expected = llm.generate("Hi", max_new_tokens=12)
    llm.model.train()
    with torch.autocast(DEVICE, torch.bfloat16):
        for out in (llm.generate("Hi", max_new_tokens=12), *llm.generate_batch(["Hi"], max_new_tokens=12)):
            assert out.tokens == expected.tokens and out.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        for _ in llm.stream("Hi", max_new_tokens=3):
            assert torch.is_autocast_enabled(DEVICE) and all(module.training for module in llm.model.modules())


@pytest.mark.parametrize("change", ["in place", "through .data", "a hook's state", "adapter_disabled", "nothing"])
def test_a_server_never_serves_the_prefixes_of_a_model_that_has_changed(change, llama):
    llm, scale, prompt = load(llama, kernels="auto"), [1.0], list(range(40))
    llm.add_lora()
    layer = llm.model.blocks[0].attn.qkv
    torch.nn.init.normal_(layer.lora_B["key"])
    if change == "a hook's state":
        layer.register_forward_hook(lambda module, inputs, output: output * scale[0])

    def same_as_alone():
        ours, expected = server.submit(prompt, max_new_tokens=5).result(), llm.generate(prompt, max_new_tokens=5)
        assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-4)

    with ModelServer(llm) as server, torch.no_grad():
        same_as_alone()
        scale[0] = 2.0
        if change in ("in place", "through .data"):
            (layer.weight if change == "in place" else layer.weight.data).mul_(2)
        if change == "adapter_disabled":
            with llm.adapter_disabled():
                same_as_alone()
        engine, sizes = server._thread.engine, []
        run = engine.runner.run
        engine.runner.run = lambda plan: (sizes.append(sum(plan.work.values())), run(plan))[1]
        same_as_alone()
    assert sizes[0] == (8 if change == "nothing" else 40)


def test_beam_search_reads_each_token_a_bounded_number_of_times_for_a_stop_string(llm, monkeypatch):
    counts, token_bytes = [], llm.tokenizer.token_bytes
    monkeypatch.setattr(llm.tokenizer, "token_bytes", lambda *a, **k: (counts.append(1), token_bytes(*a, **k))[1])
    totals = []
    for length in (30, 120):
        llm.generate([1], num_beams=2, stop="never", ignore_eos=True, max_new_tokens=length)
        totals.append(len(counts) - sum(totals))
    assert totals[1] < 5 * totals[0]


def test_a_prompt_gives_the_same_text_as_its_ids_do(tmp_path):
    import tokenizers

    save_model("llama", tmp_path)
    save_tokenizer(tmp_path, None)
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"▁w{i}": i for i in range(261)}, "▁w0"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    llm = load(tmp_path)
    assert llm.generate([5, 6], max_new_tokens=3).text == llm.generate("w5 w6", max_new_tokens=3).text
    assert llm.generate([5, 6], max_new_tokens=3).text.startswith(" w")


@pytest.mark.real
def test_the_real_model_fits_a_schema_at_a_high_temperature():
    llm = load("HuggingFaceTB/SmolLM2-135M-Instruct", kernels="auto", weight_dtype="auto")
    outs = llm.generate_batch(["Describe a person."], json_schema=SCHEMA, num_samples=20, **HOT)
    assert {out.finish_reason for out in outs} == {"stop"} and len({out.text for out in outs}) > 18
    for out in outs:
        jsonschema.validate(json.loads(out.text), SCHEMA)
