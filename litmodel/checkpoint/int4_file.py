"""A file of calibrated int4 weights, in safetensors. A layer has NAME.codes and NAME.scale_bits, as `Int4` does.

Calibrating again on another machine would give other codes. So an adapter that was trained beside these keeps the file.
"""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from litmodel.checkpoint.weights import write_tensors
from litmodel.errors import LitModelError
from litmodel.files import new_file
from litmodel.quantize import Int4, Layout

_VERSION = "1"


def write_int4_file(path: Path, layers: dict[str, Int4], fingerprint: str) -> None:
    """It appears whole or not at all. `fingerprint` is that of the weights that were rounded."""
    tensors = {f"{name}.{kind}": tensor for name, layer in layers.items() for kind, tensor in layer.named_buffers()}
    groups = {f"{name}.group_size": str(layer.layout.group_size) for name, layer in layers.items()}
    with new_file(path) as partial:
        write_tensors(partial, tensors, {"version": _VERSION, "base": fingerprint, **groups})


class Int4File:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with safe_open(path, "pt") as file:
                self._about = file.metadata() or {}
        except (OSError, SafetensorError) as error:
            raise LitModelError(f"Cannot read the calibrated weights in {path}: {error}.") from error
        if self._about.get("version") != _VERSION:
            raise LitModelError(f"{path} is in a format that this litmodel lacks. Upgrade it.")

    def require_base(self, fingerprint: str, source: str) -> None:
        if self._about["base"] != fingerprint:
            way_out = "Give the base that the adapter was trained on, or --quantize int4-rtn, int8 or none"
            raise LitModelError(f"{self._path} holds the weights of another model than {source}. {way_out}.")

    def read(self, name: str, in_features: int) -> Int4:
        with safe_open(self._path, "pt") as file:
            codes, scale_bits = (file.get_tensor(f"{name}.{kind}").clone() for kind in ("codes", "scale_bits"))
        layout = Layout.of("int4", in_features, int(self._about[f"{name}.group_size"]))
        if (codes.size(1), scale_bits.shape) != (layout.row_bytes, (len(codes), layout.n_groups)):
            raise LitModelError(f"{self._path} is damaged: {name} has the wrong shape.")
        return Int4.of(codes, scale_bits, layout)
