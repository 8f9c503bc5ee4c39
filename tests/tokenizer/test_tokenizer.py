import json
import shutil
import subprocess
import sys
from datetime import datetime

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, ProcessorMixin

from litmodel.checkpoint.families import FAMILIES
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.multimodal import TEXT_TYPES
from litmodel.errors import LitModelError
from litmodel.tokenizer import Tokenizer

TEXTS = [
    "",
    "the cat sat",
    " the  cat\n\n1.   23 ",
    "你好 a b 🦙 e\u0301",
    "<s>the</s>the <s> cat<|endoftext|><|padding|>",
    "a <tool> the<extra>cat",
]
CHAT = [
    {"role": "system", "content": "a <b> & 'é'"},
    {"role": "user", "content": "the cat"},
    {"role": "assistant", "content": "sat 1"},
    {"role": "user", "content": " 你好"},
]
WRITES_BOS = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
USES_EVERYTHING = """{{ bos_token }}{{ pad_token }}{% if tools is not none %}tools{% endif %}
{% for m in messages %}
    {% if m.role == 'system' %}{{ m | tojson(indent=1) }}{% continue %}{% endif %}
    {% if m.role == 'assistant' %}
        {%- generation %}{{ m.content + eos_token }}{% endgeneration %}
        {% break %}
    {% endif %}
  {{ m.content | trim }}
{% endfor %}
{% if add_generation_prompt %}reply:{% endif %}
"""
MODEL_TYPES = [each for each in (*FAMILIES, *TEXT_TYPES) if each != "chatglm"]
GEMMAS = [each for each in MODEL_TYPES if each.startswith("gemma")]
SPECIALS = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}


def byte_level():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(TEXTS[:3], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return backend


def sentencepiece():
    """As Llama 2 has it, with the leading space in the normalizer."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "▁")]
    pieces = ["<s>", "</s>", "<unk>", *(f"<0x{b:02X}>" for b in range(256)), *"▁theacs", *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return backend


def write(folder, backend=None, model_type="llama", **settings):
    (backend or byte_level()).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(SPECIALS | settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def assert_equals_transformers(folder):
    """The rules of a tokenizer.json are taken from the file. `transformers` would put those of its class there."""
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    if (file := folder / "tokenizer.json").exists():
        as_written = tokenizers.Tokenizer.from_file(str(file))
        for rule in ("normalizer", "pre_tokenizer", "decoder", "post_processor"):
            setattr(theirs.backend_tokenizer, rule, getattr(as_written, rule))
    assert (ours.bos_id, ours.eos_id, ours.vocab_size) == (theirs.bos_token_id, theirs.eos_token_id, len(theirs))
    for flag in (True, False):
        for text in TEXTS:
            ids = theirs.encode(text, add_special_tokens=flag)
            assert ours.encode(text, add_special_tokens=flag) == ids
            assert ours.decode(ids, skip_special_tokens=flag) == theirs.decode(ids, skip_special_tokens=flag)
        if theirs.chat_template:
            options = {"add_generation_prompt": flag}
            assert ours.render_chat(CHAT, **options) == theirs.apply_chat_template(CHAT, tokenize=False, **options)
            assert ours.encode_chat(CHAT, **options) == theirs.apply_chat_template(CHAT, **options)["input_ids"]


@pytest.mark.real
@pytest.mark.parametrize(
    "repo", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-160m"]
)
def test_real_tokenizers(repo):
    assert_equals_transformers(locate(repo, weights=False))


@pytest.mark.real
def test_smollm2_gets_the_ids_of_its_tokenizer_json_and_a_result_gives_them_in_transformers(tmp_path):
    folder, text = locate("HuggingFaceTB/SmolLM2-135M-Instruct"), "Steps:\n\n1. Boil the water.\n\n2. Add the pasta."
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    Tokenizer(folder).save(tmp_path)
    shutil.copy(folder / "config.json", tmp_path)
    assert Tokenizer(folder).encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text) == expected


@pytest.mark.parametrize(
    "name", ["PreTrainedTokenizerFast", "GPT2Tokenizer", "GPTNeoXTokenizerFast", "LlamaTokenizerFast"]
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"add_bos_token": False, "add_eos_token": True},
        {"add_prefix_space": True},
        {"split_special_tokens": True},
        {"additional_special_tokens": ["<extra>"], "pad_token": "<tool>"},
        {"added_tokens_decoder": {"1000": {"content": "<tool>", "lstrip": True, "special": False}}},
    ],
)
def test_byte_level_settings(tmp_path, name, settings):
    assert_equals_transformers(write(tmp_path, tokenizer_class=name, chat_template=WRITES_BOS, **settings))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"legacy": True}, {"legacy": False, "add_bos_token": False}, {"legacy": True, "add_prefix_space": False}],
)
def test_sentencepiece_settings(tmp_path, model_type, settings):
    write(tmp_path, sentencepiece(), model_type, tokenizer_class="LlamaTokenizer", chat_template=WRITES_BOS, **settings)
    assert_equals_transformers(tmp_path)


@pytest.mark.parametrize("settings", [{}, {"add_bos_token": True}, {"add_eos_token": True, "add_prefix_space": True}])
def test_vocab_and_merges_with_the_older_side_files(tmp_path, settings):
    backend = byte_level()
    write(tmp_path, backend, "gpt2", **settings)
    (tmp_path / "tokenizer.json").unlink()
    backend.model.save(str(tmp_path))
    size = backend.get_vocab_size()
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<tool>": size + 1, "<extra>": size}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<tool>"}}))
    assert_equals_transformers(tmp_path)


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    backend = byte_level()
    expected = [backend.encode(text).ids for text in TEXTS]
    backend.enable_truncation(4)
    backend.enable_padding(length=4)
    assert list(map(Tokenizer(write(tmp_path, backend)).encode, TEXTS)) == expected


@pytest.mark.parametrize("name", ["Llama-3-Instruct", "deepseek-coder", "gpt2"])
def test_the_folders_name_does_not_matter(tmp_path, name):
    (tmp_path / "first").mkdir()
    first = write(tmp_path / "first", sentencepiece(), tokenizer_class="LlamaTokenizer", chat_template=WRITES_BOS)
    original, renamed = Tokenizer(first), Tokenizer(shutil.copytree(first, tmp_path / name))
    assert list(map(renamed.encode, TEXTS)) == list(map(original.encode, TEXTS))
    assert renamed.encode_chat(CHAT) == original.encode_chat(CHAT)


def test_a_template_that_writes_bos_gets_only_one(tmp_path):
    tokenizer = Tokenizer(write(tmp_path, chat_template=WRITES_BOS))
    assert tokenizer.encode("a").count(tokenizer.bos_id) == tokenizer.encode_chat(CHAT).count(tokenizer.bos_id) == 1


def test_where_the_template_comes_from(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": WRITES_BOS}]
    write(tmp_path, tokenizer_class="PreTrainedTokenizerFast", chat_template=named)
    assert_equals_transformers(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(USES_EVERYTHING)
    assert_equals_transformers(tmp_path)

    tokenizer = Tokenizer(tmp_path)
    tokenizer.render_chat(CHAT)
    tokenizer.chat_template = "{{ strftime_now('%Y') }}"
    assert datetime.now().year <= int(tokenizer.render_chat(CHAT)) <= datetime.now().year + 1


def test_a_multimodal_model_has_the_template_of_its_processor(tmp_path):
    write(tmp_path, tokenizer_class="PreTrainedTokenizerFast")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": WRITES_BOS}))
    assert Tokenizer(tmp_path).chat_template == WRITES_BOS
    (tmp_path / "chat_template.jinja").write_text(USES_EVERYTHING)
    assert Tokenizer(tmp_path).chat_template == AutoTokenizer.from_pretrained(tmp_path).chat_template != WRITES_BOS

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": {}}))
    assert Tokenizer(tmp_path).chat_template == ProcessorMixin.get_processor_dict(tmp_path)[0]["chat_template"]
    (tmp_path / "chat_template.json").write_text("{}")
    with pytest.raises(LitModelError, match="chat_template.json has no text"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    "template, messages, message",
    [
        (None, CHAT, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", CHAT, "refuses these messages: Roles must alternate"),
        ("{% if %}", CHAT, "TemplateSyntaxError"),
        ("{{ messages.__class__.__name__ }}", CHAT, "SecurityError"),
        ("{{ messages.pop() }}", CHAT, "SecurityError"),
        (WRITES_BOS, [], "one or more messages"),
        (WRITES_BOS, "hello", "one or more messages"),
        (WRITES_BOS, CHAT[0], "one or more messages"),
        (WRITES_BOS, ["hello"], r"messages\[0\] must have"),
        (WRITES_BOS, [CHAT[0], {"role": "user", "content": None}], r"messages\[1\].content"),
        (WRITES_BOS, [{"role": "user", "content": "a\udc80"}], "lone surrogate"),
    ],
)
def test_chat_errors(tmp_path, template, messages, message):
    tokenizer = Tokenizer(write(tmp_path, chat_template=template))
    with pytest.raises(LitModelError, match=message):
        tokenizer.encode_chat(messages)


def test_decode_takes_tensors_and_ids_past_the_vocabulary(tmp_path):
    tokenizer = Tokenizer(write(tmp_path))
    assert tokenizer.decode(torch.tensor([*tokenizer.encode("the cat"), tokenizer.vocab_size])) == "the cat"
    with pytest.raises(LitModelError, match="-100"):
        tokenizer.decode([5, -100])


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("content", [b'{"a', b"[]", b"\x80", b'{"bos_token": {"text": 1}}'])
def test_a_damaged_file_is_named(tmp_path, name, content):
    (write(tmp_path) / name).write_bytes(content)
    with pytest.raises(LitModelError, match=name):
        Tokenizer(tmp_path)


def test_a_folder_without_a_tokenizer(tmp_path):
    (tmp_path / "vocab.json").write_text("{")
    assert not Tokenizer.exists(tmp_path)
    with pytest.raises(LitModelError, match="has no tokenizer.json"):
        Tokenizer(tmp_path)
    (tmp_path / "merges.txt").write_text("")
    with pytest.raises(LitModelError, match="Cannot read .*vocab.json"):
        Tokenizer(tmp_path)
    (tmp_path / "vocab.json").write_text("{}")
    with pytest.raises(LitModelError, match="enough only for GPT-2"):
        Tokenizer(tmp_path)


def test_plain_text_needs_neither_torch_nor_jinja(tmp_path):
    script = """if True:
        import sys
        from litmodel.tokenizer import Tokenizer
        Tokenizer(sys.argv[1]).encode("a")
        assert not {"torch", "jinja2", "transformers"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script, write(tmp_path, chat_template=WRITES_BOS)], check=True)


def digits_apart():
    """Rules of its own, as StarCoder's and OLMo's have, which a class of `transformers` would override."""
    backend = byte_level()
    steps = [pre_tokenizers.Split(tokenizers.Regex("[3h]"), "isolated"), backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return backend


@pytest.mark.parametrize("name", [None, "GPT2Tokenizer", "Qwen2Tokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("model_type", [each for each in MODEL_TYPES if each not in GEMMAS])
def test_no_family_or_class_changes_the_rules(tmp_path, model_type, name):
    assert_equals_transformers(write(tmp_path, digits_apart(), model_type, tokenizer_class=name))
    assert Tokenizer(tmp_path).encode("the 23") == digits_apart().encode("the 23").ids


@pytest.mark.parametrize("name", [None, "GemmaTokenizer"])
@pytest.mark.parametrize("model_type", GEMMAS)
def test_gemma(tmp_path, model_type, name):
    assert_equals_transformers(write(tmp_path, sentencepiece(), model_type, tokenizer_class=name, unk_token="<unk>"))


def test_qwen_from_vocab_and_merges(tmp_path):
    write(tmp_path, model_type="qwen2", tokenizer_class="Qwen2Tokenizer")
    (tmp_path / "tokenizer.json").unlink()
    byte_level().model.save(str(tmp_path))
    assert_equals_transformers(tmp_path)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_saved_tokenizer_gives_the_same_ids_in_transformers(tmp_path, model_type):
    backend = sentencepiece() if model_type in GEMMAS else digits_apart()
    if model_type in ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"):  # it imposes these families' own rules
        backend = AutoTokenizer.from_pretrained(write(tmp_path, backend, model_type)).backend_tokenizer
    ours = Tokenizer(write(tmp_path, backend, model_type))
    ours.add_tokens(["<tool>"])
    ours.save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert (ours.bos_id, ours.eos_id, ours.vocab_size) == (theirs.bos_token_id, theirs.eos_token_id, len(theirs))
    assert list(map(ours.encode, TEXTS)) == list(map(theirs.encode, TEXTS))


def test_an_id_has_its_new_text_once_a_token_is_added(tmp_path):
    tokenizer = Tokenizer(write(tmp_path))
    new_id = tokenizer.vocab_size
    assert tokenizer.token_bytes(new_id, first=True) == b""
    tokenizer.add_tokens(["<tool>"])
    assert tokenizer.token_bytes(new_id, first=True) == b"<tool>"


def test_stop_ids(tmp_path):
    assert Tokenizer(write(tmp_path)).stop_ids == {1}
    assert Tokenizer(write(tmp_path, eos_token=None)).stop_ids == set()


def test_a_tokenizer_model_alone_is_refused_by_name(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"")
    with pytest.raises(LitModelError, match="tokenizer.model alone"):
        Tokenizer(tmp_path)
