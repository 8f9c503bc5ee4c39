"""Catch a quantisation given where the model belongs, or the reverse, before anything is downloaded."""

import re
from pathlib import Path

from litmodel.errors import LitModelError
from litmodel.quantize import MODES

_QUANTISATION = re.compile(r"int[2-8]|i?q[2-8](_\w+)?|nf4|fp[48]|[48]-?bit|gptq|awq|gguf|bnb\.[\w.-]+", re.IGNORECASE)


def check_not_swapped(source: str | Path, quantize: str | None) -> None:
    usage = f"Give the model first, then --quantize {' or '.join(MODES)}"
    if _QUANTISATION.fullmatch(str(source)) and not Path(source).exists():
        raise LitModelError(f"{source} names a quantisation, but a model belongs here. {usage}.")
    if quantize is None or quantize in MODES:
        return
    if "/" in str(quantize) or Path(str(quantize)).exists():
        raise LitModelError(f"{quantize} looks like a model, but a quantisation belongs here. {usage}.")
    raise LitModelError(f"quantize must be {' or '.join(MODES)}, not {quantize!r}.")
