"""The base that an adapter was trained beside: which weights, and how quantised. Its adapter_config.json records that.

On any other weights the adapter is another model. It has even learned to make up for the rounding errors of these.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from litmodel.checkpoint.hf_config import Settings
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.weights import ADAPTER_CONFIG
from litmodel.errors import LitModelError
from litmodel.files import read_json
from litmodel.quantize import MODES

QUANTIZE, QUANTIZE_HEAD = "litmodel_quantize", "litmodel_quantize_head"
_FINGERPRINT = "litmodel_base_fingerprint"


def describe_base(base: Checkpoint) -> Settings:
    """What an adapter_config.json says of its base.

    PEFT warns of keys that it does not know, except within `auto_mapping`. Only a quantised base deserves that warning.
    """
    settings: Settings = {"base_model_name_or_path": base.name, "revision": base.revision}
    settings["auto_mapping"] = {_FINGERPRINT: base.pinned().fingerprint}
    if base.quantize_mode:
        settings |= {QUANTIZE: base.quantize_mode, QUANTIZE_HEAD: base.quantize_head}
    return settings


def recorded_fingerprint(settings: Settings) -> str | None:
    """That of the base's weights. A name alone may come to mean others: a folder is reused, or a Hub model updated."""
    notes = settings.get("auto_mapping")
    return notes.get(_FINGERPRINT) if isinstance(notes, dict) else None


def as_trained(base: Checkpoint, adapter: Path) -> Checkpoint:
    """`base`, quantised as it was for the adapter in this folder. Not if the user chose, or it comes quantised."""
    if base.quantize or base.quantization:
        return base
    settings = read_json(adapter / ADAPTER_CONFIG, optional=True)
    mode = settings.get(QUANTIZE) or _quantize_of_run(adapter)
    if mode not in (None, *MODES):
        raise LitModelError(f"{adapter / ADAPTER_CONFIG} has the {QUANTIZE} {mode!r}, which this litmodel lacks.")
    return replace(base, quantize=mode, quantize_head=bool(settings.get(QUANTIZE_HEAD)))


def shared_base(base: Checkpoint, adapters: Iterable[str | Path]) -> Checkpoint:
    """Likewise for adapters that share one base, and so must agree."""
    first, shared = None, base
    for source in adapters:
        its = as_trained(base, locate(source, weights=False))
        if first is None:
            first, shared = source, its
        elif its != shared:
            raise LitModelError(
                f"{first} was trained beside {weights_of(shared)}, and {source} beside {weights_of(its)}. "
                "Run them apart, or choose one base for both with --quantize int8, int4 or none."
            )
    return shared


def weights_of(base: Checkpoint) -> str:
    """In words."""
    return f"{base.quantize_mode or 'unquantised'} weights" + " with an int8 head" * base.quantize_head


def _quantize_of_run(adapter: Path) -> str | None:
    """Earlier releases kept it only in the settings of the run, which lie beside the run's results."""
    adapter = adapter.resolve()
    if re.fullmatch(r"final|step-\d+", adapter.name):
        for name in ("litmodel-settings.yaml", "settings.yaml"):  # the second may be the user's, if there are both
            with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
                run = yaml.safe_load(adapter.with_name(name).read_bytes())
                return run["quantize"] if run["out_dir"] and run["quantize"] in MODES else None
    return None
