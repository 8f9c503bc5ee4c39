import gzip
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers

from litmodel import LitModelError
from litmodel.data import corpus
from litmodel.data.corpus import Corpus, Windows, find_files
from litmodel.tokenizer import Tokenizer

TEXT = "The café opens at nine.\n\n  It serves 世界 tea,  and cake.\n" * 20


@pytest.fixture
def read(llama, tmp_path):
    def read(*paths, tokenizer=None, encoding=None):
        files = find_files([str(path) for path in paths])
        return Corpus.open(files, tokenizer or Tokenizer(llama), str(tmp_path / "cache"), print, encoding).tokens

    return read


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_a_folder_is_its_documents_with_eos_after_each(read, llama, tmp_path):
    lines = '{"text": "two"}\n\n{"text": ""}\n{"text": "three", "id": 3}'
    for name, text in {"a.txt": "one", "b.jsonl": lines, "c/d.md": "four", "e.py": "no", ".f.txt": "no"}.items():
        write(tmp_path / "texts" / name, text)
    text = Tokenizer(llama).decode(read(tmp_path / "texts"), skip_special_tokens=False)
    assert text == "one<|end|>two<|end|>three<|end|>four<|end|>"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ndjson", '{"text": "one"}\n{"text": "two"}'),
        ("a.jsonl.gz", gzip.compress(b'{"text": "one"}\n{"text": "two"}')),
        ("a.json.gz", gzip.compress(b'[{"text": "one"}, {"text": "two"}]')),
        ("a.csv", "id,Text\n1,one\n2,two"),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_rows_give_their_text_alone_and_beside_a_readme(read, llama, tmp_path, name, content):
    expected = Tokenizer(llama).encode("one<|end|>two<|end|>")
    assert read(write(tmp_path / "texts" / name, content)).tolist() == expected
    write(tmp_path / "texts" / "README.md", "About")
    with pytest.warns(UserWarning, match="Skipped in .*texts: README.md"):
        assert read(tmp_path / "texts").tolist() == expected


def test_the_encoding_is_part_of_what_is_cached(read, llama, tmp_path):
    file = write(tmp_path / "a.txt", b"caf\xe9")
    assert [Tokenizer(llama).decode(read(file, encoding=name)) for name in ("cp1252", "cp1251")] == ["café", "cafй"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_windows_files_read_as_clean_ones(read, tmp_path, encoding):
    messy = write(tmp_path / "messy.txt", TEXT.replace("\n", "\r\n").encode(encoding))
    assert read(messy).tolist() == read(write(tmp_path / "clean.txt", TEXT)).tolist()


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_pieces_give_the_tokens_of_the_whole(read, tmp_path, monkeypatch, kind):
    backend, splits = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>")), tokenizers.pre_tokenizers
    backend.pre_tokenizer = splits.ByteLevel(add_prefix_space=False) if kind == "bytes" else splits.Metaspace()
    if kind == "sentencepiece":
        backend.normalizer = tokenizers.normalizers.Prepend("▁")
    backend.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>", "<unk>"]))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path / "tokenizer_config.json", json.dumps({"eos_token": "</s>"}))
    monkeypatch.setattr(corpus, "_PIECE", 37)
    ours = read(write(tmp_path / "a.txt", TEXT), tokenizer=Tokenizer(tmp_path))
    assert ours.tolist() == [*backend.encode(TEXT).ids, 1]


def test_memory_does_not_grow_with_one_long_line(read, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_PIECE", 1000)
    monkeypatch.setattr(corpus, "_BATCH", 2000)
    read(write(tmp_path / "first.txt", "imports"))
    file = write(tmp_path / "a.txt", "x" * 10**6)
    tracemalloc.start()
    count = len(read(file))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10**6 + 1
    assert peak < 500_000


def test_text_is_tokenised_once_until_it_or_the_tokenizer_changes(read, llama, tmp_path, capsys):
    file = write(tmp_path / "a.txt", TEXT)
    with ThreadPoolExecutor(4) as pool:
        assert len({tokens.tobytes() for tokens in pool.map(read, [file] * 4)}) == 1
    assert capsys.readouterr().out.count("Tokenising") == 1
    other = Tokenizer(llama)
    other.add_tokens(["cake"])
    assert len(read(file, tokenizer=other)) == len(read(file)) - 3 * 20
    assert len(read(write(file, "abc"))) == 4


def test_a_damaged_cache_is_named(read, tmp_path):
    read(file := write(tmp_path / "a.txt", TEXT))
    write(next(tmp_path.glob("cache/*/tokens.bin")), b"short!")
    with pytest.raises(LitModelError, match="damaged"):
        read(file)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.txt", b"PK\3\4\0\0", "not UTF-8"),
        ("a.txt", " \n", "no text"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2"),
        ("a.jsonl", '{"text": 1}', "line 1"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1"),
        ("a.json", "[]", "no text"),
    ],
)
def test_bad_text_is_refused_and_leaves_no_cache(read, tmp_path, name, content, message):
    with pytest.raises(LitModelError, match=message):
        read(write(tmp_path / name, content))
    assert not list(tmp_path.glob("cache/*/tokens.bin"))


def test_each_token_is_a_target_once_but_for_those_held_out():
    windows = Windows(np.arange(20), 3, held_out=[0, 2, 3])
    assert [ids[is_target].tolist() for ids, is_target in windows] == [[4, 5, 6], [13, 14, 15], [16, 17, 18]]
