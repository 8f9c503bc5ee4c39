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

from litmodel.data.examples import Example, in_batches
from litmodel.data.records import JsonValue, read_json_lines
from litmodel.errors import LitModelError
from litmodel.files import new_folder, open_text
from litmodel.tokenizer import Tokenizer

_FORMAT_VERSION = 1
_SUFFIXES = (".txt", ".md", ".jsonl")
_PIECE = 2**14  # characters that are tokenised as one text
_BATCH = 2**19  # and at one time, on every core
_ANCHOR = "\1"  # merges with nothing

_Piece = tuple[str, bool]  # some text, and whether a document starts with it


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray  # memory-mapped
    digest: str  # of the tokens, so it holds when the files are moved or touched

    @staticmethod
    def open(files: list[Path], tokenizer: Tokenizer, cache_dir: str | None, say: Callable[[str], None]) -> "Corpus":
        """Tokenise the files, and `say` so, unless the cache has them already."""
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "litmodel", "tokens")
        try:
            folder = Path(cache_dir or usual).expanduser() / _key(files, tokenizer)
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):  # one process works, and the others wait for it
                if not folder.exists():
                    say(f"Tokenising {len(files):,} file{'s' * (len(files) > 1)} into {folder}")
                    _write(files, tokenizer, folder)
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


def find_files(names: list[str] | None) -> list[Path]:
    """The named files, and the text files under the named folders. With no names, text that every machine has."""
    if names is None:
        if not (files := sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
            raise LitModelError("This Python has no source files to use as an example. Give --data.")
        return files
    files = []
    for name in names:
        path = Path(name).expanduser()
        if not (name and path.exists()):
            raise LitModelError(f"There is no file or folder {name!r}.")
        if path.is_dir():
            inside = (file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
            found = sorted(file for file in inside if not any(p.startswith(".") for p in file.relative_to(path).parts))
            if not found:
                raise LitModelError(f"{path} has no {', '.join(_SUFFIXES)} files.")
            files += found
        elif path.suffix.lower() in (".json", ".parquet", ".csv", ".tsv") or not path.is_file():
            raise LitModelError(f'{path} is neither a text file nor a .jsonl file of {{"text": ...}} lines.')
        else:
            files.append(path)
    if not files:
        raise LitModelError("The list of files is empty.")
    return files


def _key(files: list[Path], tokenizer: Tokenizer) -> str:
    key = hashlib.sha256()
    for file in files:
        key.update(ascii((str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns)).encode())
    with TemporaryDirectory() as folder:
        tokenizer.save(folder)
        for file in sorted(Path(folder).iterdir()):
            key.update(file.read_bytes())
    return f"v{_FORMAT_VERSION}-{key.hexdigest()[:24]}"


def _write(files: list[Path], tokenizer: Tokenizer, target: Path) -> None:
    for leftover in target.parent.glob(f".{target.name}.partial-*"):  # of a process that was killed
        shutil.rmtree(leftover)
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    digest, count = hashlib.sha256(), 0
    with new_folder(target) as folder:
        with (folder / "tokens.bin").open("wb") as out:
            for ids in _encode((piece for file in files for piece in _read(file)), tokenizer):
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


def _read(file: Path) -> Iterator[_Piece]:
    """A text file is one document. A JSON Lines file has one on each line."""
    with open_text(file) as stream:
        if file.suffix.lower() == ".jsonl":
            for found in read_json_lines(stream, file):
                yield from _pieces(io.StringIO(_text_of(found, file), newline=None))
            return
        for text, first in _pieces(stream):
            if "\0" in text:  # binary data
                raise LitModelError(f"{file} is not UTF-8 or UTF-16 text. Save it as UTF-8.")
            yield text, first


def _text_of(found: JsonValue, file: Path) -> str:
    try:
        text = found.value["text"]
        text.encode()  # JSON can spell half a character
    except (UnicodeError, KeyError, TypeError, AttributeError) as error:
        wanted = 'a JSON object whose "text" is a string of valid Unicode'
        raise LitModelError(f"{file}, line {found.line}: this is not {wanted}.") from error
    return text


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
