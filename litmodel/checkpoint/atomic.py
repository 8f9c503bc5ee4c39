"""Write a folder so that it appears whole or not at all, even if the process is killed or the power fails."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from litmodel.errors import LitModelError


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, then give it the name `target`, which must be absent or an empty folder."""
    partial = target.with_name(f".{target.name}.partial-{os.getpid()}")
    try:
        partial.mkdir(parents=True)
        yield partial
        for file in partial.iterdir():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        partial.replace(target)
    except (OSError, SafetensorError) as error:
        raise LitModelError(f"Cannot write {target}: {error}. Free some space, or give another --out_dir.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
