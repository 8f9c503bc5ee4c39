"""llama.cpp gives our token ids, for each kind of tokenizer that the exported families have."""

import json
import random
import shutil
from pydoc_data.topics import topics

import llama_cpp
import pytest
import tokenizers
from huggingface_hub import snapshot_download
from tiny import TEMPLATE, edit_json, load, save_model
from tokenizers import Regex, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from litmodel.export import vocabulary
from litmodel.tokenizer import Tokenizer

AWKWARD = [
    "Hello, world!",
    "x  y   z    w",
    "tabs\tand\r\nCRLF\n\n\nends \n",
    "def f(x):\n        return x ** 2  # 1234567.890\n",
    "I'm sure THEY'LL say it's 'quoted' and don't.",
    "naïve café Ångström İstanbul straße",
    "日本語のテキスト、한국어 и русский, العربية",
    "🙂 👩‍👩‍👧 ❤️ \u00a0\u200b\ufeff",
    "a<|start|>b <|end|> c<|end|>\n",
    "<tool> an added token<tool>and <tool",
    "https://example.org/a/b?c=1&d=%20 C:\\dir\\file CamelCaseWord",
    "trailing space ",
]
LEADING = [" leading space", "\n\nnew lines first", "   ", "<|start|>user\nhi"]
SPECIAL = ["<|bos|>", "<|start|>", "<|end|>"]
CORPUS = [*(topics[name] for name in sorted(topics)[:12]), *AWKWARD[:7] * 30]


def byte_level(*splits, use_regex=False, ignore_merges=False):
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre.Sequence([*splits, pre.ByteLevel(add_prefix_space=False, use_regex=use_regex)])
    backend.decoder = decoders.ByteLevel()
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=900, initial_alphabet=pre.ByteLevel.alphabet()))
    return backend


def sentencepiece(normalizer=None, pre_tokenizer=None):
    learner = tokenizers.Tokenizer(models.BPE())
    learner.normalizer, learner.pre_tokenizer = (
        normalizers.Replace(" ", "▁"),
        pre.Split(Regex(r"▁*[^▁\n]+"), "isolated"),
    )
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=700, limit_alphabet=100))
    learned = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    ids = {piece: id_ for id_, piece in enumerate(pieces)}
    merges = list(map(tuple, learned["merges"]))
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<unk>"])
    return backend


def words(pattern):
    return pre.Split(Regex(pattern), "isolated")


KINDS = {
    "granite 3": lambda: byte_level(use_regex=True),
    "smollm": lambda: byte_level(pre.Digits(individual_digits=True), use_regex=True),
    "qwen": lambda: byte_level(words(vocabulary.QWEN_WORD)),
    "llama 3": lambda: byte_level(words(vocabulary._LLAMA_3_WORD), ignore_merges=True),
    "tekken": lambda: byte_level(words(vocabulary._TEKKEN_WORD), ignore_merges=True),
    "llama 2": lambda: sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])),
    "mistral": lambda: sentencepiece(None, pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma": lambda: sentencepiece(normalizers.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous")),
}


def model_with(backend, folder, with_bos=False):
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([tokenizers.AddedToken("<tool>", normalized=False)])
    bos, eos = (backend.token_to_id(name) for name in ("<|bos|>", "<|end|>"))
    if with_bos:
        backend.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", bos)])
    sizes = {"vocab_size": backend.get_vocab_size() + 3, "bos_token_id": bos, "eos_token_id": eos}
    save_model("llama", folder, template="{{ bos_token }}" * with_bos + TEMPLATE, **sizes)
    backend.save(str(folder / "tokenizer.json"))
    return folder


def mixed_up(n):
    rng = random.Random(0)
    pieces = [text[start : start + 4] for text in AWKWARD for start in range(0, len(text), 3)]
    return ["x" + "".join(rng.choices(pieces, k=12)) for _ in range(n)]


def assert_same_ids(file, tokenizer, texts):
    chats = [[{"role": "user", "content": text}] for text in texts if "<|" not in text and text == text.strip()]
    turns = ("system", "Be brief."), ("user", "One?"), ("assistant", "1"), ("user", "Two?")
    chats.append([{"role": role, "content": content} for role, content in turns])
    with llama_cpp.serving(file) as server:
        for text in texts:
            assert server.encode(text) == tokenizer.encode(text), text
        for messages in chats:
            assert server.encode_chat(messages) == tokenizer.encode_chat(messages), messages


@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_ours(kind, cli, tmp_path):
    folder = model_with(KINDS[kind](), tmp_path / "model", with_bos=kind not in ("granite 3", "smollm", "qwen"))
    assert cli("export", folder, "--out", tmp_path / "m.gguf")[0] == 0
    tokenizer, texts = Tokenizer(folder), AWKWARD + LEADING + mixed_up(30)
    if kind != "mistral":
        assert_same_ids(tmp_path / "m.gguf", tokenizer, texts)
        return
    # llama.cpp cannot add a space at the start alone. Chats come out right, and so does text that has its own space.
    assert_same_ids(tmp_path / "m.gguf", tokenizer, [f" {text}" for text in texts] + ["<|start|>Hi", "<tool>there"])


@pytest.mark.real
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"])
def test_a_real_tokenizer(name, cli, tmp_path):
    real = snapshot_download(name, allow_patterns=["tokenizer*", "chat_template.jinja", "special_tokens_map.json"])
    small = {"vocab_size": Tokenizer(real).vocab_size, "hidden_size": 12, "eos_token_id": None, "bos_token_id": None}
    folder = save_model("llama", tmp_path / "model", **small)
    shutil.copytree(real, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*config.json", "model*"))
    shutil.copy(f"{real}/tokenizer_config.json", folder)
    assert cli("export", folder, "--out", tmp_path / "m.gguf")[0] == 0
    assert_same_ids(tmp_path / "m.gguf", Tokenizer(folder), AWKWARD + LEADING + mixed_up(30))


def test_a_bos_that_the_template_does_not_write_is_not_added(cli, tmp_path):
    folder = model_with(KINDS["llama 3"](), tmp_path / "model", with_bos=True)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    cli("export", folder, "--out", tmp_path / "m.gguf")
    assert_same_ids(tmp_path / "m.gguf", Tokenizer(folder), [])


def test_a_system_prompt_from_training_reaches_llama_cpp_and_the_modelfile(cli, llama, tmp_path):
    llm, text = load(llama), 'Say "é" {{ 1 }} {% x %}\\ <b> [c]\n\tand """ too.'
    llm.tokenizer.chat_template = llm.tokenizer.chat_format.with_sys_prompt(text)
    llm.save(tmp_path / "model")
    cli("export", tmp_path / "model", "--out", tmp_path / "m.gguf")
    question = {"role": "user", "content": "Hi"}
    with llama_cpp.serving(tmp_path / "m.gguf") as server:
        ids = server.encode_chat([question])
    assert ids == load(llama).tokenizer.encode_chat([{"role": "system", "content": text}, question])
    modelfile = (tmp_path / "Modelfile").read_text()
    assert text in modelfile.replace('{{ "\\"" }}', '"').replace('{{ "{" }}', "{")


def test_rules_that_llama_cpp_has_no_name_for_are_refused(cli, tmp_path):
    folder = model_with(byte_level(words(r"\w+|\W")), tmp_path / "model")
    assert "splits a text into words by rules that" in cli("export", folder, "--out", tmp_path / "m.gguf")[2]
