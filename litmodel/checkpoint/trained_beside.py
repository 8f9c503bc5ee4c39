"""The base that an adapter was trained beside: which weights, and how quantised. Its adapter_config.json records that.

On any other weights the adapter is another model. It has even learned to make up for the rounding errors of these.
"""

import filecmp
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from litmodel.checkpoint.hf_config import Settings
from litmodel.checkpoint.hub import locate
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.weights import ADAPTER_CONFIG, CALIBRATED_BASE
from litmodel.errors import LitModelError
from litmodel.files import read_json
from litmodel.quantize import MODES

QUANTIZE, QUANTIZE_HEAD = "litmodel_quantize", "litmodel_quantize_head"
_CALIBRATED = "int4-calibrated"  # those weights are in the adapter's folder. A plain "int4" is rounded to the nearest
_FINGERPRINT = "litmodel_base_fingerprint"


def describe_base(base: Checkpoint) -> Settings:
    """What an adapter_config.json says of its base.

    PEFT warns of keys that it does not know, except within `auto_mapping`. Only a quantised base deserves that warning.
    """
    settings: Settings = {"base_model_name_or_path": base.name, "revision": base.revision}
    settings["auto_mapping"] = {_FINGERPRINT: base.pinned().fingerprint}
    if base.quantize_mode:
        settings |= {QUANTIZE: _CALIBRATED if base.calibrated_file else base.quantize_mode}
        settings |= {QUANTIZE_HEAD: base.quantize_head}
    return settings


def recorded_fingerprint(settings: Settings) -> str | None:
    """That of the base's weights. A name alone may come to mean others: a folder is reused, or a Hub model updated."""
    notes = settings.get("auto_mapping")
    return notes.get(_FINGERPRINT) if isinstance(notes, dict) else None


def as_trained(base: Checkpoint, adapter: Path) -> Checkpoint:
    """`base`, quantised as it was for the adapter in this folder. Not if the user chose, or it comes quantised.

    A user who asks for int4 gets the adapter's own int4 weights, if it was trained beside any.
    """
    if base.quantization or (base.quantize and not (base.quantize == "int4" and is_beside_int4(adapter))):
        return base
    mode = _recorded_mode(adapter)
    if mode not in (None, _CALIBRATED, *MODES):
        raise LitModelError(f"{adapter / ADAPTER_CONFIG} has the {QUANTIZE} {mode!r}, which this litmodel lacks.")
    base = replace(base, calibration=adapter / CALIBRATED_BASE if mode == _CALIBRATED else None)
    if base.quantize:
        return base
    has_int8_head = bool(read_json(adapter / ADAPTER_CONFIG, optional=True).get(QUANTIZE_HEAD))
    return replace(base, quantize="int4" if mode == _CALIBRATED else mode, quantize_head=has_int8_head)


def is_beside_int4(adapter: Path) -> bool:
    """Or may have been. An earlier release's adapter, moved away from its run, says nothing. PEFT's have that key."""
    says_nothing = "auto_mapping" not in read_json(adapter / ADAPTER_CONFIG, optional=True)
    return _recorded_mode(adapter) in ("int4", _CALIBRATED, *[None] * says_nothing)


def shared_base(base: Checkpoint, adapters: Iterable[str | Path]) -> Checkpoint:
    """Likewise for adapters that share one base, and so must agree."""
    first, shared = None, base
    for source in adapters:
        folder = locate(source, weights=False)
        if base.quantize and not is_beside_int4(folder):  # it runs on whatever the user chose
            continue
        its = as_trained(base, folder)
        if first is None:
            first, shared = source, its
        elif replace(its, calibration=shared.calibration) != shared or not same_calibration(its, shared):
            raise LitModelError(
                f"{first} was trained beside {weights_of(shared)}, and {source} beside {weights_of(its)}. "
                "Run them apart, or choose one base for both with --quantize int8, int4-rtn or none."
            )
    return shared


def same_calibration(one: Checkpoint, other: Checkpoint) -> bool:
    a, b = one.calibration, other.calibration
    return a == b or bool(a and b and a.exists() and b.exists() and (a.samefile(b) or filecmp.cmp(a, b, shallow=False)))


def weights_of(base: Checkpoint) -> str:
    """In words."""
    kind = "calibrated int4" if base.calibrated_file else base.quantize_mode or "unquantised"
    return f"{kind} weights" + " with an int8 head" * base.quantize_head


def _recorded_mode(adapter: Path) -> str | None:
    return read_json(adapter / ADAPTER_CONFIG, optional=True).get(QUANTIZE) or _quantize_of_run(adapter)


def _quantize_of_run(adapter: Path) -> str | None:
    """Earlier releases kept it only in the settings of the run, which lie beside the run's results."""
    adapter = adapter.resolve()
    if re.fullmatch(r"final|step-\d+", adapter.name):
        for name in ("litmodel-settings.yaml", "settings.yaml"):  # the second may be the user's, if there are both
            with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
                run = yaml.safe_load(adapter.with_name(name).read_bytes())
                return run["quantize"] if run["out_dir"] and run["quantize"] in MODES else None
    return None
