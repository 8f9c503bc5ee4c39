"""What a real template writes for a message, we read back as that message; and a forced call fits its schema."""

import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import edit_json, load, save_model
from tokenizer.templates import EACH_FORMAT, QUESTION, TEMPLATES, TRL, add_markers

from litmodel import LitModelError
from litmodel.cli.chat import Conversation
from litmodel.cli.options import as_json
from litmodel.tokenizer.reply import HARMONY, ReplyFormat, ReplyParser
from litmodel.tokenizer.tool_calls import FORMATS, HARMONY_CALL

PARAMETERS = {
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["C", "F"]},
        "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "exact": {"type": "boolean"},
    },
    "required": ["unit", "zip"],
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
}
NOTE = {"type": "object", "properties": {"text": {"type": "string"}, "n": {"type": "number"}}, "required": ["text"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Use it.", "parameters": parameters}}
    for name, parameters in [("weather", PARAMETERS), ("note", NOTE), ("now", {"type": "object", "properties": {}})]
]
CALLS = [
    {"name": "weather", "arguments": {"unit": "C", "zip": "123", "days": [1, 2], "exact": True}},
    {"name": "note", "arguments": {"text": '12\n"é" </tool_call>', "n": 1.5}},
]


def model_with(template, folder):
    save_model("llama", folder, template, vocab_size=300, max_position_embeddings=4096)
    stops = add_markers(template, folder)
    for file in ("config.json", "generation_config.json"):
        edit_json(folder / file, eos_token_id=stops)
    return load(folder, kernels="auto")


# test_tool_calls.py tries every template without a model. Here one of each format goes through a whole `LLM`.
@pytest.fixture(scope="module", params=[*EACH_FORMAT, "qwen3_5_think", "calls only in the content, as SmolLM3's"])
def llm(request, tmp_path_factory):
    return model_with(TEMPLATES[request.param], tmp_path_factory.mktemp("model"))


def writing(llm, message):
    """Options that make the model write what its template renders for this message."""
    tokenizer = llm.tokenizer
    prompt = tokenizer.encode_chat(QUESTION, tools=TOOLS)
    whole = tokenizer.encode_chat([*QUESTION, message], tools=TOOLS, add_generation_prompt=False)
    assert whole[: len(prompt)] == prompt

    def write(tokens, logits):
        logits[[*whole, tokenizer.eos_id][len(tokens)]] += 1000  # GLM's templates write no end to the last reply
        return logits

    return {"logits_processor": write, "tools": TOOLS, "max_new_tokens": 500}


def saying(llm, text):
    """Options that make the model write this text and stop, as far as a grammar lets it."""
    wanted, lengths = [*llm.tokenizer.encode(text), llm.tokenizer.eos_id], []

    def write(tokens, logits):
        lengths.append(len(tokens))
        logits[wanted[min(len(tokens) - lengths[0], len(wanted) - 1)]] += 1000
        return logits

    return {"logits_processor": write, "max_new_tokens": 200}


def test_a_rendered_message_is_read_back_whole_and_streamed(llm):
    template = llm.tokenizer.chat_template
    calls = CALLS[:1] if re.search(r"eot_id|<\|call", template) else CALLS  # Llama 3 and gpt-oss make one at a time
    thought = {"reasoning_content": "Let me see."} if re.search("<think>|THINK|channel", template) else {}
    tool_calls = [{"id": f"call0000{n}", "type": "function", "function": call} for n, call in enumerate(calls)]
    for message in ({"content": "", "tool_calls": tool_calls}, {"content": '{"name": "Ann"} <tool, a < b'}):
        message = {"role": "assistant", **thought, **message}
        out = llm.generate(QUESTION, **writing(llm, message))
        assert (out.reasoning, out.content) == (thought.get("reasoning_content", ""), message["content"])
        assert [call["function"] for call in out.tool_calls] == (calls if "tool_calls" in message else [])

        deltas = list(llm.stream_message(QUESTION, **writing(llm, message)))
        assert "".join(delta.get("content", "") for delta in deltas) == out.content
        assert "".join(delta.get("reasoning_content", "") for delta in deltas) == out.reasoning
        assert sum(len(delta.get("tool_calls", ())) for delta in deltas) == len(out.tool_calls)
        assert "tool_calls" in message or len(deltas) > 1 or len(calls) == 1  # for Llama, any JSON may be a call

        results = [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny"} for call in out.tool_calls]
        history = llm.tokenizer.render_chat([*QUESTION, out.message, *(results or QUESTION)], tools=TOOLS)
        assert ("123" in history) == ("tool_calls" in message)

    if len(calls) > 1:
        one = llm.generate(
            QUESTION, parallel_tool_calls=False, **writing(llm, message | {"tool_calls": tool_calls, "content": ""})
        )
        assert [call["function"] for call in one.tool_calls] == calls[:1]


@pytest.mark.parametrize("choice", ["weather", {"type": "function", "function": {"name": "now"}}])
def test_a_forced_call_of_a_random_model_fits_its_schema(llm, choice):
    ends = "</think>", "[/THINK]", "<channel|>", "<|end|>" * ("<|call|>" in llm.tokenizer.added_tokens)
    ends_thought = {token: 100 for name, token in llm.tokenizer.added_tokens.items() if name in ends}
    options = {"tools": TOOLS, "tool_choice": choice, "temperature": 2.0, "seed": 0, "logit_bias": ends_thought}
    for out in llm.generate_batch([QUESTION], num_samples=6, **options):
        (call,) = (call["function"] for call in out.tool_calls)
        assert (out.content, out.finish_reason, call["name"]) == (
            "",
            "stop",
            "weather" if choice == "weather" else "now",
        )
        jsonschema.validate(call["arguments"], PARAMETERS if choice == "weather" else {"const": {}})


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return model_with(TEMPLATES["gptoss"], tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """The larger models' template, which opens or closes the thought channel in some prompts."""
    return model_with((TRL / "gemma4_v10.jinja").read_text(), tmp_path_factory.mktemp("model"))


NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel|>final<|message|>"
NOTE_CALL = '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text": "a<|end|>"}'
SEARCH = '<|channel|>analysis to=browser.search<|message|>{"q": 1}'
THOUGHT, THINKING = "<|channel>thought\nHm.\n<channel|>", {"chat_template_kwargs": {"enable_thinking": True}}


def parts_of(out):
    return out.reasoning, out.content, [call["function"]["arguments"] for call in out.tool_calls]


@pytest.mark.parametrize(
    "text, parts",
    [
        (f"{FINAL}42", ("", "42", [])),
        (f"{ANALYSIS}{ANALYSIS}<|channel|>final <|constrain|>JSON<|message|>42<|end|>", ("Hm.\nHm.", "42", [])),
        (f"{ANALYSIS}<|channel|>fin", ("Hm.", "", [])),
        (f"{ANALYSIS}<|channel|>commentary<|message|>Wait.{NEXT}{NOTE_CALL}", ("Hm.", "Wait.", [{"text": "a<|end|>"}])),
        (NOTE_CALL[:-1], ("", NOTE_CALL[:-1], [])),
        (ANALYSIS + SEARCH, ("Hm.", SEARCH, [])),
        ("No header", ("", "No header", [])),
    ],
)
def test_harmony_as_the_model_writes_it_and_its_template_does_not(gpt_oss, text, parts):
    out = gpt_oss.generate(QUESTION, tools=TOOLS, **saying(gpt_oss, text))
    assert (parts_of(out), out.text) == (parts, text)
    assert as_json(out).get("message", {"content": text})["content"] == parts[1]
    history = gpt_oss.tokenizer.render_chat([*QUESTION, out.message], tools=[{"name": "note"}])
    assert ("Hm.\nWait.<|end|>" in history) == bool(out.tool_calls)


def test_a_harmony_answer_can_be_continued_but_not_into_a_call(gpt_oss):
    begun, options = [*QUESTION, {"role": "assistant", "content": "It is "}], {"continue_final_message": True}
    for more in ({}, {"regex": r"\d\d", "tools": TOOLS}):
        assert parts_of(gpt_oss.generate(begun, **options, **more, **saying(gpt_oss, "42"))) == ("", "42", [])
    with pytest.raises(LitModelError, match="tool_choice cannot force a call once"):
        gpt_oss.generate(begun, **options, tools=TOOLS, tool_choice="note")


@pytest.mark.parametrize("rule", [{}, {"regex": r"\d\d"}, {"json_schema": {"type": "integer"}}])
def test_a_channel_of_reasoning_comes_before_an_answer_with_or_without_a_grammar(gpt_oss, gemma, rule):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": CALLS[0]}]}
    after_a_call = [*QUESTION, call, {"role": "tool", "tool_call_id": "1", "content": "Sunny"}]
    for llm, messages, options, text in [
        (gpt_oss, QUESTION, {}, f"{ANALYSIS}{FINAL}42"),
        (gpt_oss, QUESTION, {}, f"{FINAL}42"),
        (gemma, QUESTION, THINKING, f"{THOUGHT}42"),
        (gemma, QUESTION, THINKING, "42"),
        (gemma, QUESTION, {}, "42"),
        (gemma, after_a_call, THINKING, "Hm.\n<channel|>42"),
    ]:
        out = llm.generate(messages, **options, **rule, **saying(llm, text))
        assert (parts_of(out), out.text, out.finish_reason) == (("Hm." * ("Hm." in text), "42", []), text, "stop")


def test_a_random_model_keeps_to_a_regex_whichever_channel_it_opens(gpt_oss, gemma):
    for llm, options, names in [(gpt_oss, {}, ["<|end|>"]), (gemma, THINKING, ["<|channel>", "<channel|>"])]:
        bias = {llm.tokenizer.added_tokens[name]: 4 if name == "<|channel>" else 8 for name in names}
        sampling = {"temperature": 2.0, "seed": 0, "logit_bias": bias, "num_samples": 12}
        outs = llm.generate_batch([QUESTION], regex=r"\d\d", **options, **sampling)
        assert all(re.fullmatch(r"\d\d", out.content) for out in outs)
        assert {bool(re.search("analysis|thought", out.text)) for out in outs} == {True, False}


def test_chat_keeps_the_reasoning_out_of_the_answer_in_its_history(gpt_oss, gemma):
    for llm, options, text in [(gpt_oss, {}, f"{ANALYSIS}{FINAL}42"), (gemma, THINKING, f"{THOUGHT}42")]:
        chat = Conversation(llm)
        assert "".join(chat.say("Hi", **options, **saying(llm, text))) == text
        plain = [*QUESTION, {"role": "assistant", "content": "42"}, *QUESTION]
        assert llm.tokenizer.encode_chat([*chat.messages, *QUESTION]) == llm.tokenizer.encode_chat(plain)


def test_with_tools_and_a_schema_the_reply_is_a_call_or_fits_the_schema(tmp_path):
    llm = model_with(TEMPLATES["qwen2_5"], tmp_path)
    options = {"tools": TOOLS[2:], "json_schema": {"type": "null"}, "temperature": 50.0, "seed": 0}
    outs = llm.generate_batch([QUESTION], num_samples=12, **options)
    assert {(out.content, len(out.tool_calls)) for out in outs} == {("null", 0), ("", 1)}


def test_a_format_that_we_cannot_read_comes_back_as_text_and_cannot_be_forced(tmp_path):
    llm = model_with((TRL / "lfm2_2_5.jinja").read_text(), tmp_path)
    message = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALLS[0]}]}
    out = llm.generate(QUESTION, **writing(llm, message))
    assert not out.tool_calls and out.content == out.text and "weather(" in out.text
    for choice, words in [("required", "does not know how"), ("rain", "asks for 'rain'"), (3, "must be auto")]:
        with pytest.raises(LitModelError, match=f"tool_choice .*{words}"):
            llm.generate(QUESTION, tools=TOOLS, tool_choice=choice)


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "{}", " ", "\n", "a", "<"]
PIECES += ['{"name": "f", "arguments": {}}', "<function=f>", "</function>", "[", "]"]
PIECES += ["<|tool_call>", "call:f", "<tool_call|>"]


def parse(expected, parts):
    parser = ReplyParser(expected)
    deltas = [*map(parser.push, parts), parser.push("", is_last=True)]
    texts = ["".join(delta.get(kind, "") for delta in deltas) for kind in ("reasoning_content", "content")]
    return *texts, [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=9), st.sampled_from(FORMATS), st.booleans())
def test_how_the_text_is_split_makes_no_difference_and_what_is_no_call_is_kept(pieces, calls, thinking):
    expected, text = ReplyFormat(("<think>", "</think>"), thinking, not thinking, calls, {"f": {}}), "".join(pieces)
    reasoning, content, found = parse(expected, [text])
    assert parse(expected, text) == (reasoning, content, found)
    if not (found or thinking or text.lstrip().startswith("<think>")):
        assert content == text


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*HARMONY, FINAL, NOTE_CALL, SEARCH, "<|end|>", "a", " ", "\n", "<"]), max_size=9))
def test_how_harmony_is_split_makes_no_difference(pieces):
    expected, text = ReplyFormat(HARMONY, may_think=True, calls=HARMONY_CALL), "".join(pieces)
    assert parse(expected, text) == parse(expected, [text])
