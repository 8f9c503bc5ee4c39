"""Text files -> one long array of tokens on disk -> rows. Nothing here holds more than a few pieces of text."""

import hashlib
import io
import json
import os
import re
import shutil
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

import numpy as np
from filelock import FileLock

from litmodel.data.examples import in_batches
from litmodel.data.reader import read_records
from litmodel.data.records import Record, open_data, plain_name
from litmodel.data.sources import ROW_SUFFIXES, TEXT_SUFFIXES, DataSet, Source, find_sources, suffix_of
from litmodel.errors import LitModelError
from litmodel.files import new_folder
from litmodel.logprobs import Example
from litmodel.tokenizer import Tokenizer

_FORMAT_VERSION = 1
# In a folder that has any of these, files such as .json and .csv are taken to be about the text, and are skipped.
_SUFFIXES = (*TEXT_SUFFIXES, ".jsonl", ".ndjson", ".parquet")
_PIECE = 2**14  # characters that are tokenised as one text
_BATCH = 2**19  # and at one time, on every core
_ANCHOR = "\1"  # merges with nothing

_Piece = tuple[str, bool]  # some text, and whether a document starts with it


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray  # memory-mapped
    digest: str  # of the tokens, so it holds when the files are moved or touched

    @staticmethod
    def open(
        files: list[Source],
        tokenizer: Tokenizer,
        cache_dir: str | None,
        say: Callable[[str], None],
        encoding: str | None = None,
    ) -> "Corpus":
        """Tokenise the files, and `say` so, unless the cache has them already."""
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "litmodel", "tokens")
        try:
            folder = Path(cache_dir or usual).expanduser() / _key(files, tokenizer, encoding)
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):  # one process works, and the others wait for it
                if not folder.exists():
                    say(f"Tokenising {len(files):,} file{'s' * (len(files) > 1)} into {folder}")
                    _write(files, tokenizer, encoding, folder)
        except OSError as error:
            raise LitModelError(f"Cannot tokenise into the cache (--cache_dir): {error}") from error
        try:
            about = json.loads((folder / "about.json").read_bytes())
            return Corpus(np.memmap(folder / "tokens.bin", about["dtype"], "r", shape=about["count"]), about["sha256"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise LitModelError(f"{folder} is damaged. Delete it, and the text will be tokenised again.") from error


class Windows:
    """Rows of `length + 1` tokens. Each starts on the last token of the one before, so each token is a target once."""

    def __init__(self, tokens: np.ndarray, length: int, held_out: Iterable[int] = ()) -> None:
        self._tokens, self._length = tokens, length
        self._is_target = np.arange(length + 1) > 0
        held = np.array(sorted(held_out), dtype=np.int64)
        self._gaps = held - np.arange(len(held))  # how many of our rows come before each one that is left out

    def __len__(self) -> int:
        return (len(self._tokens) - 1) // self._length - len(self._gaps)

    def __getitem__(self, index: int) -> Example:
        if not 0 <= index < len(self):
            raise IndexError(index)
        start = (index + int(self._gaps.searchsorted(index, side="right"))) * self._length
        return self._tokens[start : start + self._length + 1], self._is_target


def find_files(names: list[str] | None) -> list[Source]:
    """What the names stand for. With no names, text that every machine has."""
    if names is None:
        if not (files := sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
            raise LitModelError("This Python has no source files to use as an example. Give --data.")
        return [*files]
    if not names:
        raise LitModelError("The list of files is empty.")
    others = [suffix for suffix in ROW_SUFFIXES if suffix not in _SUFFIXES]
    return [source for name in names for source in find_sources(name, _SUFFIXES, or_else=others)]


def _key(sources: list[Source], tokenizer: Tokenizer, encoding: str | None) -> str:
    key = hashlib.sha256((encoding or "").encode())
    for source in sources:
        if isinstance(source, DataSet):
            key.update(source.name.encode())
        for file in source.files if isinstance(source, DataSet) else [source]:
            key.update(ascii((str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns)).encode())
    with TemporaryDirectory() as folder:
        tokenizer.save(folder)
        for file in sorted(Path(folder).iterdir()):
            key.update(file.read_bytes())
    return f"v{_FORMAT_VERSION}-{key.hexdigest()[:24]}"


def _write(files: list[Source], tokenizer: Tokenizer, encoding: str | None, target: Path) -> None:
    for leftover in target.parent.glob(f".{target.name}.partial-*"):  # of a process that was killed
        shutil.rmtree(leftover)
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    digest, count = hashlib.sha256(), 0
    with new_folder(target) as folder:
        with (folder / "tokens.bin").open("wb") as out:
            for ids in _encode((piece for file in files for piece in _read(file, encoding)), tokenizer):
                out.write(data := np.array(ids, dtype).tobytes())
                digest.update(data)
                count += len(ids)
        if not count:
            raise LitModelError(f"There is no text in {files[0]}{' or the other files' * (len(files) > 1)}.")
        about = {"format_version": _FORMAT_VERSION, "dtype": dtype, "count": count, "sha256": digest.hexdigest()}
        (folder / "about.json").write_text(json.dumps(about), encoding="utf-8")


def _encode(pieces: Iterable[_Piece], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Each document starts as a prompt will (with BOS, if the tokenizer adds one), and ends with EOS."""
    if tokenizer.eos_id is None:
        raise LitModelError("The tokenizer has no eos_token to put between documents. Choose another --tokenizer.")
    opening = [token for token in tokenizer.encode("") if token != tokenizer.eos_id]
    anchor = tokenizer.encode(_ANCHOR, add_special_tokens=False)
    closing: list[int] = []
    for batch in in_batches(pieces, lambda piece: len(piece[0]) + 32, _BATCH):  # even a short text has a cost
        # SentencePiece starts a text with a space. In the middle of a document, the anchor takes that space.
        texts = [text if first else _ANCHOR + text for text, first in batch]
        for (text, first), ids in zip(batch, tokenizer.encode_batch(texts, add_special_tokens=False), strict=True):
            if first:
                yield [*closing, *opening, *ids]
                closing = [tokenizer.eos_id]
            elif ids[: len(anchor)] == anchor:
                yield ids[len(anchor) :]
            else:
                yield tokenizer.encode(text, add_special_tokens=False)
    yield closing


def _read(source: Source, encoding: str | None) -> Iterator[_Piece]:
    """A text file is one document. In a file of rows, the `text` of each is one."""
    if isinstance(source, DataSet) or suffix_of(source) in ROW_SUFFIXES:
        for record in read_records(source, lambda names: "text" in map(plain_name, names), encoding):
            yield from _pieces(io.StringIO(_text_of(record), newline=None))
        return
    with open_data(source, encoding) as stream:
        for text, first in _pieces(stream):
            if "\0" in text:  # binary data
                raise LitModelError(f"{source} is not UTF-8 or UTF-16 text. Save it as UTF-8.")
            yield text, first


def _text_of(record: Record) -> str:
    texts = [value for name, value in zip(record.names, record.values, strict=True) if plain_name(name) == "text"]
    if len(texts) != 1 or not isinstance(texts[0], str):
        listed = ", ".join(repr(name[:40]) for name in record.names[:20])
        raise LitModelError(f'{record.place()}: a row needs one "text" that is a string. Its columns are {listed}.')
    return texts[0]


def _pieces(document: TextIO) -> Iterator[_Piece]:
    """Cut before a lone space, where tokenizers split anyway; or else after a line; or, failing both, anywhere."""
    text, first = document.read(_PIECE), True
    while more := document.read(_PIECE):
        text += more
        found = re.match(r"(?s).*\S(?= \S)|.*\S\n(?=\S)", text[-_PIECE:])
        cut = max(0, len(text) - _PIECE) + found.end() if found else len(text)
        yield text[:cut], first
        text, first = text[cut:], False
    if text.strip() if first else text:
        yield text, first
