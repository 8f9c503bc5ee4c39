"""The --out_dir of `litmodel evaluate`."""

import itertools
import re
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryFile

from litmodel.errors import LitModelError
from litmodel.files import replace_file, writing

_OURS = re.compile(r"results\.json|replies(-\d+)?\.jsonl")


class ResultsFolder:
    def __init__(self, path: Path) -> None:
        """It is tried now, and not after the scores have been waited for."""
        self.path = path.expanduser()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with TemporaryFile(dir=self.path) as file:
                file.write(bytes(4096))
        except OSError as error:
            raise LitModelError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out_dir.") from error

    def write(self, files: dict[str, str]) -> None:
        """The earlier files all get one number, as in results.1.json, so that those of two runs are never mixed."""
        if earlier := sorted(path for path in self.path.iterdir() if _OURS.fullmatch(path.name)):
            number = next(n for n in itertools.count(1) if not any(self.path.glob(f"re*.{n}.json*")))
            with writing(self.path):
                kept = [path.rename(path.with_suffix(f".{number}{path.suffix}")) for path in earlier]
            warnings.warn(f"The earlier results are now in {kept[-1]}.", stacklevel=1)
        for name, text in files.items():
            replace_file(self.path / name, text.encode())
            print(f"Wrote {self.path / name}", file=sys.stderr)
