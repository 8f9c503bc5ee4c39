"""What a real template writes for a message, we read back as that message; and a forced call fits its schema."""

import re
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import TEMPLATE, edit_json, load, save_model

from litmodel import LitModelError
from litmodel.tokenizer import open_chat_template
from litmodel.tokenizer.reply import ReplyFormat, ReplyParser
from litmodel.tokenizer.tool_calls import FORMATS

TRL = Path(find_spec("trl").origin).with_name("chat_templates")
WITH_TOOLS = "{% if tools %}{{ tools | tojson }} Write <tool_call>{% endif %}" + TEMPLATE
CALLS_AS_A_LIST = (
    "[TOOL_CALLS] ' ~ m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls else m.content"
)
TEMPLATES = {
    name: (TRL / f"{name}.jinja").read_text()
    for name in ("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "llama3_1", "llama3_2", "mistral_medium_3_5")
}
TEMPLATES["chatml"] = open_chat_template("chatml")
TEMPLATES["calls only in the content, as SmolLM3's"] = WITH_TOOLS
TEMPLATES["a list, as Mistral 7B's"] = WITH_TOOLS.replace("m.content", f"'{CALLS_AS_A_LIST}")
MARKERS = r"<\|\w+\|>|\[/?[A-Z_]{4,}]|</?(?:think|tool_call)>"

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
QUESTION = [{"role": "user", "content": "Hi"}]


def model_with(template, folder):
    save_model("llama", folder, template, vocab_size=300, max_position_embeddings=4096)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    markers = sorted(set(re.findall(MARKERS, template)))
    backend.add_tokens([marker for marker in markers if re.match("</?t", marker)])
    backend.add_special_tokens([marker for marker in markers if not re.match("</?t", marker)])
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", eos_token="<|end|>")
    return load(folder, kernels="auto")


@pytest.fixture(scope="module", params=TEMPLATES)
def llm(request, tmp_path_factory):
    return model_with(TEMPLATES[request.param], tmp_path_factory.mktemp("model"))


def writing(llm, message):
    """Options that make the model write what its template renders for this message."""
    tokenizer = llm.tokenizer
    prompt = tokenizer.encode_chat(QUESTION, tools=TOOLS)
    whole = tokenizer.encode_chat([*QUESTION, message], tools=TOOLS, add_generation_prompt=False)
    assert whole[: len(prompt)] == prompt

    def write(tokens, logits):
        logits[whole[len(tokens)]] += 1000
        return logits

    return {"logits_processor": write, "tools": TOOLS, "max_new_tokens": 500}


def test_a_rendered_message_is_read_back_whole_and_streamed(llm):
    template = llm.tokenizer.chat_template
    calls = CALLS[:1] if "<|eot_id|>" in template else CALLS  # Llama 3 makes one call at a time
    thought = {"reasoning_content": "Let me see."} if re.search("<think>|THINK", template) else {}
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
    ends_thought = {
        llm.tokenizer.added_tokens[name]: 100 for name in ("</think>", "[/THINK]") if name in llm.tokenizer.added_tokens
    }
    options = {"tools": TOOLS, "tool_choice": choice, "temperature": 2.0, "seed": 0, "logit_bias": ends_thought}
    for out in llm.generate_batch([QUESTION], num_samples=6, **options):
        (call,) = (call["function"] for call in out.tool_calls)
        assert (out.content, out.finish_reason, call["name"]) == (
            "",
            "stop",
            "weather" if choice == "weather" else "now",
        )
        jsonschema.validate(call["arguments"], PARAMETERS if choice == "weather" else {"const": {}})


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


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=9), st.sampled_from(FORMATS), st.booleans())
def test_how_the_text_is_split_makes_no_difference_and_what_is_no_call_is_kept(pieces, calls, thinking):
    def parse(parts):
        parser = ReplyParser(ReplyFormat(("<think>", "</think>"), thinking, not thinking, calls, {"f": {}}))
        deltas = [*map(parser.push, parts), parser.push("", is_last=True)]
        texts = ["".join(delta.get(kind, "") for delta in deltas) for kind in ("reasoning_content", "content")]
        return *texts, [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]

    text = "".join(pieces)
    reasoning, content, found = parse([text])
    assert parse(text) == (reasoning, content, found)
    if not (found or thinking or text.lstrip().startswith("<think>")):
        assert content == text
