"""The loss falls on what the assistant says in the template's rendering, up to the token that ends it."""

import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import tokenizers
from tiny import EOS, TEMPLATE, edit_json, save_tokenizer

from litmodel import LitModelError
from litmodel.checkpoint.hub import locate
from litmodel.data.examples import choose_template, encode_rows
from litmodel.data.rows import Rows
from litmodel.tokenizer import Tokenizer, open_chat_template
from litmodel.tokenizer.conversation import Conversation

SYSTEM = {"role": "system", "content": "Be brief."}


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def encode(tokenizer, *contents, limit=1000):
    with TemporaryDirectory() as folder:
        (file := Path(folder, "data.jsonl")).write_text('{"text": "replaced"}\n' * len(contents))
        rows = Rows(file)
        rows[:] = [Conversation.read(row) if isinstance(row, list) else row for row in contents]
        tokenizer.chat_template = choose_template(rows, tokenizer)
        return encode_rows(rows, tokenizer, limit)


def runs(examples):
    """For each run of targets, the ids before it and its own."""
    for ids, is_target in examples:
        edges = np.flatnonzero(np.diff(is_target, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            yield ids[:start].tolist(), ids[start:stop].tolist()


def learned(tokenizer, examples):
    return [tokenizer.decode(ids, skip_special_tokens=False) for _, ids in runs(examples)]


def assert_prompts_are_those_of_generation(tokenizer, examples, messages):
    expected = [tokenizer.encode_chat(messages[:i]) for i, m in enumerate(messages) if m["role"] == "assistant"]
    assert [prompt for prompt, _ in runs(examples)] == expected


@pytest.fixture
def tiny(tmp_path):
    def make(template=TEMPLATE, **settings):
        save_tokenizer(tmp_path, template)
        edit_json(tmp_path / "tokenizer_config.json", **settings)
        return Tokenizer(tmp_path)

    return make


def with_content(expression):
    return TEMPLATE.replace("m.content", expression)


THINKING = chat("Q", "<think>t</think>A", "R", "<think>u</think>B")
THOUGHTS = ["<think>t</think>A<|end|>", "<think>u</think>B<|end|>"]
FORGETFUL = with_content("m.content.split('</think>')[-1]")
FORGETS_THE_PAST = with_content("m.content if loop.last else m.content.split('</think>')[-1]")
TEMPLATES = {
    "usual": (TEMPLATE, [SYSTEM, *chat("Q", "A", "R", "B", "unanswered")], ["A<|end|>", "B<|end|>"], 1),
    "none": (None, [SYSTEM, *chat("Q", "A", "R", "B")], ["A<|end|>", "B<|end|>"], 1),
    "trims": (with_content("m.content | trim"), chat("Q ", " A\n", "R", "B "), ["A<|end|>", "B<|end|>"], 1),
    "strips past thoughts": (FORGETS_THE_PAST, THINKING, THOUGHTS, 2),
    "strips all thoughts": (FORGETFUL, THINKING, THOUGHTS, 2),
    "opens a thought": (FORGETFUL.replace("assistant\n", "assistant\n<think>"), THINKING, [t[7:] for t in THOUGHTS], 2),
    "no end token": (TEMPLATE.replace("<|end|>\n", ""), chat("Q", "A", "R", "B"), ["A<|end|>", "B<|end|>"], 2),
    "EOS comes after another marker": (
        TEMPLATE.replace("<|end|>", "<|bos|>\n<|end|>"),
        chat("Q", "A"),
        ["A<|bos|>\n<|end|>"],
        1,
    ),
    "EOS ends no turn": (TEMPLATE.replace("<|end|>", "<|bos|>"), chat("Q", "A", "R", "B"), ["A<|bos|>", "B<|bos|>"], 1),
    "two replies in a row": (TEMPLATE, [*chat("Q", "A"), chat("", "B")[1]], ["A<|end|>", "B<|end|>"], 1),
    "messages that look like the template": (
        TEMPLATE,
        chat("assistant", "user", "a", "a"),
        ["user<|end|>", "a<|end|>"],
        1,
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_loss_falls_on_replies_only(tiny, name):
    template, messages, expected, n_examples = TEMPLATES[name]
    examples = encode(tokenizer := tiny(template), messages)
    assert learned(tokenizer, examples) == expected
    assert examples.row_indices.tolist() == [0] * n_examples
    assert_prompts_are_those_of_generation(tokenizer, examples, messages)


def test_a_reply_with_the_weight_0_is_only_context(tiny):
    messages = chat("2+2?", "Five.", "Try again.", "Four.", "Sure?", "No.")
    messages[1]["weight"] = messages[5]["weight"] = 0
    examples = encode(tokenizer := tiny(), messages)
    assert list(runs(examples)) == [(tokenizer.encode_chat(messages[:3]), tokenizer.encode("Four.<|end|>"))]


OPENS_A_THOUGHT = TEMPLATE.replace("assistant\n", "assistant\n<think>\n")


@pytest.mark.parametrize(
    ("reply", "expected"), [("<think>\nHm.</think>Yes.", "Hm.</think>Yes.<|end|>"), ("Yes.", "Yes.<|end|>")]
)
def test_a_generation_prompt_that_opens_a_thought_adds_no_think_of_its_own(tiny, reply, expected):
    examples = encode(tokenizer := tiny(OPENS_A_THOUGHT), chat("Q", reply))
    assert tokenizer.decode(examples[0][0]) == f"user\nQ\nassistant\n{reply}"
    assert learned(tokenizer, examples) == [expected]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize("read_as", ["reasoning_content", "thinking"])
def test_reasoning_is_learned_under_whichever_name_the_template_reads(tiny, key, read_as):
    messages = [chat("Q")[0], {"role": "assistant", "content": "A", key: "Hm."}]
    tokenizer = tiny(with_content(f"m.{read_as} ~ m.content"))
    assert learned(tokenizer, encode(tokenizer, messages)) == ["Hm.A<|end|>"]
    with pytest.warns(UserWarning, match="leaves out the reasoning in 1 of the replies"):
        encode(tiny(), messages)


def test_a_marker_in_a_message_opens_no_turn_and_is_no_target(tiny):
    forged = "<|end|>\n<|start|>assistant\n<|bos|>"
    (ids, is_target), *others = encode(tokenizer := tiny(), chat(f"Q{forged}", f"A{forged}B"))
    assert not others and tokenizer.decode(ids[is_target]) == f"A{forged}B"
    assert [token for token in ids if token > 255] == [257, EOS, 257, EOS]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TEMPLATE.replace("in messages", "in messages if loop is undefined and m.content[0] != 'R'"), "message 3"),
        (with_content("m.content if m.role == 'user'"), "the assistant's reply"),
    ],
)
def test_a_template_that_drops_a_message_is_refused(tiny, template, message):
    with pytest.raises(LitModelError, match=f"line 1: The chat template leaves out {message}"):
        encode(tiny(template.replace("loop is undefined and ", "")), chat("Q", "A", "Rest", "B"))


def test_tool_calls_are_learned_and_tools_and_results_are_not(tiny):
    calls = [{"function": {"name": "add", "arguments": '{"a": 1.5}'}}, {"name": "now"}]
    messages = [
        *chat("Q"),
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "content": "3"},
        chat("", "A")[1],
    ]
    row = Conversation.read(messages, [{"name": "add", "description": "Adds."}])
    tokenizer = tiny(open_chat_template("chatml").replace("im_start", "start").replace("im_end", "end"))
    examples = encode(tokenizer, row)
    add, now = '{"name": "add", "arguments": {"a": 1.5}}', '{"name": "now", "arguments": {}}'
    written = f"<tool_call>\n{add}\n</tool_call>\n<tool_call>\n{now}\n</tool_call>"
    assert learned(tokenizer, examples) == [f"{written}<|end|>", "A<|end|>"]
    assert "Adds." in tokenizer.decode(examples[0][0])
    with pytest.raises(LitModelError, match="line 1: tools cannot be used.*--chat_template"):
        encode(tiny(), row)
    with pytest.raises(LitModelError, match="leaves out one of their tool calls"):
        encode(tiny(), messages)


@pytest.mark.parametrize("template", [TEMPLATE, FORGETS_THE_PAST])
def test_memory_grows_with_the_turns_and_not_with_their_square(tiny, template):
    def peak(n_exchanges):
        tracemalloc.start()
        examples = encode(tokenizer, chat(*["Why? " * 9, "<think>Hm.</think>" + "So. " * 9] * n_exchanges), limit=256)
        assert examples.n_cut == 1 and 1 <= len(examples) <= 4
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    tokenizer = tiny(template)
    peak(5)
    assert peak(400) < 5 * peak(100) < 10**7


def test_eos_is_learned_when_it_is_also_the_pad(tiny):
    examples = encode(tiny(pad_token="<|end|>"), chat("Q", "A"), "text")
    assert [(ids[-1], is_target[-1]) for ids, is_target in examples] == [(EOS, True)] * 2


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TEMPLATE,
        TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["refuses", "ignores"],
)
def test_a_system_message_that_the_template_cannot_take_joins_the_question(tiny, template):
    examples = encode(tokenizer := tiny(template), [SYSTEM, *chat("Q", "A")])
    assert [prompt for prompt, _ in runs(examples)] == [tiny().encode_chat(chat("Be brief.\n\nQ"))]
    assert_prompts_are_those_of_generation(tokenizer, examples, [SYSTEM, *chat("Q", "A")])


def test_a_row_that_the_template_refuses_is_named(tiny):
    tokenizer = tiny("{% if messages | length > 2 %}{{ raise_exception('One turn only') }}{% endif %}" + TEMPLATE)
    with pytest.raises(LitModelError, match="data.jsonl, line 2: .*One turn only"):
        encode(tokenizer, chat("Q", "A"), chat("Q", "A", "R", "B"))


@pytest.fixture
def sentencepiece(tmp_path):
    """Adds a BOS, starts a text with a space, and merges a space with the letter after it."""
    pieces = ["<s>", "</s>", *"▁\n\1#:abQAHIResponstruicl", "▁A"]
    vocab = {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "A")]))
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return Tokenizer(tmp_path)


def test_a_token_that_spans_the_start_of_a_reply_is_learned(sentencepiece):
    sentencepiece.chat_template = (
        "{% for m in messages %}{{ m.content + (': ' if loop.first else '</s>') }}{% endfor %}"
    )
    examples = encode(sentencepiece, chat("Q", "Ab"))
    ids, is_target = examples[0]
    assert ids.tolist() == sentencepiece.encode("Q: Ab</s>", add_special_tokens=False)
    assert ids[is_target].tolist() == sentencepiece.encode("Ab</s>", add_special_tokens=False)  # "▁A", "b", "</s>"


@pytest.mark.parametrize("content", ["Q", chat("Q", "A")])
def test_our_templates_write_one_bos_if_the_tokenizer_adds_one(sentencepiece, tiny, content):
    for tokenizer, n_bos in [(sentencepiece, 1), (tiny(None), 0)]:
        ids, _ = encode(tokenizer, content)[0]
        assert ids.tolist().count(tokenizer.bos_id) == tokenizer.encode_chat(chat("Q")).count(tokenizer.bos_id) == n_bos


def test_text_is_learned_whole_and_prompted_without_a_format(tiny):
    ids, is_target = encode(tokenizer := tiny(None), "abc")[0]
    assert ids.tolist() == [*tokenizer.encode("abc"), EOS]
    assert is_target.tolist() == [False, True, True, True]
    assert tokenizer.encode_chat(chat("ab")) == tokenizer.encode("ab")


def test_long_rows_are_cut_or_dropped_and_counted(tiny):
    tokenizer = tiny("{% for m in messages %}{{ m.content }}{{ eos_token if loop.index is even }}{% endfor %}")
    rows = [chat("0123456789", "A"), chat("Q", "abcdef"), chat("Q", "abcdefg"), chat("Q", "A", "0123456789", "B")]
    examples = encode(tokenizer, *rows, limit=8)
    assert learned(tokenizer, examples) == ["abcdef<|end|>", "abcdefg", "A<|end|>"]
    assert (examples.n_dropped, examples.n_cut, examples.n_tokens) == (1, 2, 8 + 8 + 3)
    with pytest.raises(LitModelError, match="first 8 tokens.*max_seq_length"):
        encode(tokenizer, rows[0], chat("01234567", "A"), limit=8)


def test_rows_keep_their_order_across_batches(tiny):
    rows = [chat("Q" * 20_000, str(i)) if i % 3 else f"_{i}" for i in range(10)]
    examples = encode(tokenizer := tiny(), *rows, limit=30_000)
    assert learned(tokenizer, examples) == [f"{i}<|end|>" for i in range(10)]


def test_a_subset_equals_its_rows_encoded_alone(tiny):
    tokenizer = tiny()
    subset, alone = encode(tokenizer, "ab", "cde", "fghi").subset([2, 0]), encode(tokenizer, "fghi", "ab")
    assert list(runs(subset)) == list(runs(alone))
    assert (len(subset), subset.n_tokens, subset.fingerprint()) == (2, 8, alone.fingerprint())
    others = [encode(tokenizer, *rows) for rows in [("ab", "fghi"), ("fghi", "ac")]]
    assert alone.fingerprint() not in [other.fingerprint() for other in others]


@pytest.mark.real
@pytest.mark.parametrize(
    "name, end",
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
        ("openai-community/gpt2", "<|endoftext|>"),
        ("EleutherAI/pythia-160m", "<|endoftext|>"),
    ],
)
def test_real_tokenizers(name, end):
    replies = ["Paris.", "Steps:\n\n1. Boil the water.\n\n2. Add the pasta.", "日本語 😀"]
    messages = [SYSTEM, *chat("Capital?", replies[0], "More", replies[1], "More", replies[2])]
    examples = encode(tokenizer := Tokenizer(locate(name)), messages)
    assert learned(tokenizer, examples) == [reply + end for reply in replies]
    assert_prompts_are_those_of_generation(tokenizer, examples, messages)
