"""Calibrate a checkpoint's int4 weights once, and keep them in a cache for every later load."""

import hashlib
import json
import os
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from rich.console import Console
from rich.progress import Progress

from litmodel import calibration
from litmodel.checkpoint.int4_file import Int4File, write_int4_file
from litmodel.checkpoint.load import Checkpoint
from litmodel.devices import Placement, rounds_inputs
from litmodel.errors import LitModelError
from litmodel.files import CannotWrite
from litmodel.quantize import Int4


def with_calibration(checkpoint: Checkpoint, placement: Placement, dtype: torch.dtype) -> Checkpoint:
    """The checkpoint, with a file of calibrated weights. If none can be kept, it is as it was, with a note."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "litmodel", "int4").expanduser()
    file = folder / f"{_key(checkpoint)}.safetensors"
    try:
        if not _is_whole(file):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(file.with_suffix(".lock")):  # another process may be doing the same work
                if not _is_whole(file):
                    _calibrate(checkpoint, placement, dtype, file)
    except (OSError, CannotWrite) as error:
        reason: Any = error.__cause__ if isinstance(error, CannotWrite) else error
        cause = f"Cannot keep calibrated weights in {folder}: {reason.strerror or reason}"
        warnings.warn(f"{cause}. They are rounded plainly instead, which is worse. Set XDG_CACHE_HOME.", stacklevel=3)
        return checkpoint
    return replace(checkpoint, calibration=file)


def _key(checkpoint: Checkpoint) -> str:
    """It changes whenever one of the model's files is written, or the method changes."""
    stored = checkpoint.stored_weights()
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in stored.paths()]
    about = checkpoint.settings, stored.fingerprint(), files, calibration.VERSION
    return hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:24]


def _is_whole(file: Path) -> bool:
    try:
        Int4File(file)
    except LitModelError:
        return False
    return True


def _calibrate(checkpoint: Checkpoint, placement: Placement, dtype: torch.dtype, file: Path) -> None:
    first_token = next(iter(tokenizer.encode("")), None) if (tokenizer := checkpoint.tokenizer()) else None
    print(f"Calibrating int4 weights for {checkpoint.source}, once. --quantize int4-rtn skips it.", file=sys.stderr)
    model = replace(checkpoint, quantize_head=True).load(placement, dtype).requires_grad_(False)
    model.round_inputs = rounds_inputs(None, model)

    console = Console(stderr=True)
    layers: dict[str, Int4] = {}
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        writing = progress.add_task("Writing text", total=calibration.TEXT_LENGTH)
        texts = calibration.write_texts(model, first_token, lambda: progress.advance(writing))
        progress.remove_task(writing)
        blocks = calibration.calibrate(model, texts, checkpoint.weight_reader(model))
        for number, block in enumerate(progress.track(blocks, len(model.blocks), description="Rounding"), start=1):
            layers |= block
            if not console.is_terminal and number % 8 == 0:
                print(f"Calibrated {number} of {len(model.blocks)} blocks.", file=sys.stderr)
    write_int4_file(file, layers, checkpoint.stored_weights().fingerprint())
