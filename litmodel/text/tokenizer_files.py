"""Read a tokenizer's files, and name the one that is damaged."""

import json
from pathlib import Path
from typing import Any

from litmodel.errors import LitModelError


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file that is optional."""
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (OSError, TypeError, ValueError) as error:
        raise damaged(path, error) from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise damaged(path, error) from error


def damaged(what: str | Path, error: Exception) -> LitModelError:
    return LitModelError(f"Cannot read {what} ({error}). Mend it or download it again.")
