"""What a name such as `--data` stands for: a file, the files in a folder or of a pattern, or a data set on the Hub."""

import glob
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from litmodel.errors import LitModelError

ROW_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet")
TEXT_SUFFIXES = (".txt", ".md")
IN_MEMORY = "<rows from Python>"

# NAME, NAME:SPLIT or NAME:SUBSET:SPLIT, where a split may be a slice such as train[:100]
_DATA_SET = re.compile(r"(?P<name>.+?)(?:(?::(?P<subset>[\w.-]+))?:(?P<split>[\w.]+(?:\[[^]]*])?))?")
_ABOUT_THE_DATA = re.compile(r"readme\b.*|licen[cs]e\b.*|dataset_infos?\.json", re.IGNORECASE)


@dataclass(frozen=True)
class DataSet:
    """One split, as the `datasets` library opened it; or a list of rows."""

    name: str
    rows: Any

    def __str__(self) -> str:
        return self.name

    @property
    def files(self) -> list[Path]:
        """Where the library keeps it."""
        return [Path(file["filename"]) for file in self.rows.cache_files]


Source = Path | DataSet


def suffix_of(path: Path) -> str:
    """That of a gzipped file's content."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def in_memory(rows: Any) -> DataSet:
    """A list of rows, or a `datasets.Dataset`."""
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable) or hasattr(rows, "to_records"):
        kinds = 'a path, a list of rows, or one split of a data set, such as dataset["train"]'
        table = ' A DataFrame gives its rows with to_dict("records").' if hasattr(rows, "to_records") else ""
        raise LitModelError(f"The data must be {kinds}, not a {type(rows).__name__}.{table}")
    return DataSet(IN_MEMORY, rows if hasattr(rows, "cache_files") else list(rows))


def find_sources(name: str | Path, suffixes: Collection[str], or_else: Collection[str] = ()) -> list[Source]:
    """Of a folder, the files with these `suffixes` are read or, if it has none, those with the suffixes `or_else`."""
    path = Path(name).expanduser()
    if not str(name).strip():
        raise LitModelError("The name of the data is empty.")
    if (path / "state.json").is_file() and any(path.glob("*.arrow")) or (path / "dataset_dict.json").is_file():
        return [_open_data_set(str(name))]
    if path.is_dir():
        inside = [file for file in sorted(path.rglob("*")) if file.is_file()]
        visible = [file for file in inside if not any(part.startswith(".") for part in file.relative_to(path).parts)]
        return [*_choose(visible, path, suffixes, or_else)]
    if path.exists():
        return [path]
    if _names_a_data_set(str(name)):
        return [_open_data_set(str(name))]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (Path.glob needs a folder)
    if files := [match for match in matches if match.is_file()]:
        return [*_choose(files, path, [*suffixes, *or_else], ())]
    raise LitModelError(f"There is no file or folder {name}, and no file matches it.")


def _choose(files: list[Path], where: Path, suffixes: Collection[str], or_else: Collection[str]) -> list[Path]:
    candidates = files
    if any(suffix_of(file) in ROW_SUFFIXES for file in files if not _ABOUT_THE_DATA.fullmatch(file.name)):
        candidates = [file for file in files if not _ABOUT_THE_DATA.fullmatch(file.name)]
    chosen = [file for file in candidates if suffix_of(file) in suffixes]
    chosen = chosen or [file for file in candidates if suffix_of(file) in or_else]
    if not chosen:
        raise LitModelError(f"{where} has no {', '.join([*suffixes, *or_else])} files.")
    if skipped := sorted(set(files) - set(chosen)):
        more = f" and {len(skipped) - 5:,} more" if len(skipped) > 5 else ""
        warnings.warn(f"Skipped in {where}: {', '.join(file.name for file in skipped[:5])}{more}.", stacklevel=2)
    return chosen


def _names_a_data_set(name: str) -> bool:
    """A Hub id such as owner/name, or a folder with a split. A mistyped file's name is not sent to the Hub."""
    found = _DATA_SET.fullmatch(name)
    if found is None or suffix_of(path := Path(found["name"]).expanduser()) in (*ROW_SUFFIXES, *TEXT_SUFFIXES):
        return False
    return path.is_dir() or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", found["name"]) is not None


def _open_data_set(name: str) -> DataSet:
    try:
        import datasets
    except ImportError as error:
        needs = 'A data set from the Hub needs: pip install "litmodel[datasets]"'
        raise LitModelError(f"{name} is not a file, nor a folder of files. {needs}") from error
    parts: Any = _DATA_SET.fullmatch(name)
    folder, split = Path(parts["name"]).expanduser(), parts["split"] or "train"
    try:
        if (folder / "dataset_dict.json").is_file():  # these two are what `save_to_disk` writes
            return DataSet(name, datasets.load_from_disk(str(folder / split)))
        if (folder / "state.json").is_file() and not parts["split"]:
            return DataSet(name, datasets.load_from_disk(str(folder)))
        return DataSet(name, datasets.load_dataset(str(folder), parts["subset"], split=split))
    except Exception as error:  # the library raises many kinds
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")[:400]
        form = "A data set is written owner/name, owner/name:SPLIT or owner/name:SUBSET:SPLIT"
        raise LitModelError(f"{name} is neither a file nor a data set that can be opened ({cause}). {form}.") from error
