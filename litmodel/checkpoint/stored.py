"""A checkpoint's tensors under the names that its family expects, however its files name, stack or quantise them."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from litmodel.checkpoint import multimodal
from litmodel.checkpoint.families import Family
from litmodel.checkpoint.quantized import Format
from litmodel.checkpoint.stacks import unstack_weights
from litmodel.checkpoint.weights import WeightFiles, WeightMapping, tensors_of
from litmodel.checkpoint.with_class import PREFIX, read_added
from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.model import GPT
from litmodel.quantize import Quantized

# Older files also hold causal masks and RoPE frequencies. They follow from the config, so they are knowingly skipped.
_DERIVED = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")


class StoredWeights:
    """A quantised layer shows as one tensor, its weight, which `read` dequantises."""

    def __init__(self, folder: Path, family: Family, config: Config, quantization: Format | None) -> None:
        self._files, self._format = WeightFiles(folder), quantization
        self._wte, self._head = (f"{family.names[name]}.weight" for name in ("wte", "lm_head"))
        pattern = family.unused(config)

        def is_unused(name: str) -> bool:
            return multimodal.is_of_other_senses(name) or bool(
                pattern and re.match(pattern, multimodal.text_name(name))
            )

        unstack_weights(self._files, [name for name in self._files.shapes if not is_unused(name)], family, config)
        self._quantized = self._find_quantized()
        grouped = {name for parts in self._quantized.values() for name in parts.values()}
        in_files = [name for name in self._files.shapes if name not in grouped and not _DERIVED.search(name)]
        in_files = [name for name in in_files if not name.startswith(PREFIX)]
        in_files += self._quantized
        self._unused = [name for name in in_files if is_unused(name)]

        self.names = {multimodal.text_name(name): name for name in in_files if not is_unused(name)}  # -> the file's
        prefix = family.blocks.split(".")[0] + "."
        if not any(name.startswith(prefix) for name in self.names):  # a model saved without its head leaves that out
            self.names = {name if name.startswith("lm_head") else prefix + name: name for name in self.names}

    def _find_quantized(self) -> dict[str, dict[str, str]]:
        """For each quantised weight, the tensors that store it, by suffix."""
        if (stored_as := self._format) is None:
            return {}
        names, first = self._files.shapes, stored_as.suffixes[0]
        layers = [name.removesuffix(first) for name in names if name.endswith(first)]
        suffixes = *stored_as.suffixes, *stored_as.optional
        return {
            f"{layer}.weight": {suffix: layer + suffix for suffix in suffixes if layer + suffix in names}
            for layer in layers
            if stored_as.stores(layer, names)
        }

    def is_quantized(self, name: str) -> bool:
        return self.names.get(name) in self._quantized

    def file(self, name: str) -> Path:
        return self._files.file(self._first_tensor(name))

    def dtype(self, name: str) -> torch.dtype:
        """The type of what `read` returns."""
        return torch.float32 if self.is_quantized(name) else self._files.dtype(self.names[name])

    def main_dtype(self) -> torch.dtype:
        """The type of most of the weights that are not quantised. What config.json says of it is often out of date."""
        sizes: Counter[torch.dtype] = Counter()
        for name in self.names:
            if name.endswith(".weight") and not self.is_quantized(name):
                sizes[self.dtype(name)] += math.prod(self._files.shapes[self.names[name]])
        return max(sizes, key=sizes.__getitem__, default=torch.float32)  # with no weights, loading will say so

    def read(self, name: str) -> Tensor:
        return self._read(self.names[name])

    def read_quantized(self, name: str) -> Quantized:
        return self._read_quantized(self.names[name])

    def added(self) -> dict[str, Tensor]:
        """The tensors of a user's class, by our names."""
        return read_added(self._files)

    def unused(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that we knowingly skip, such as a vision tower's. A saved model gets them back as they were."""
        for name in self._unused:
            yield name, self._read(name).to(self.main_dtype()) if name in self._quantized else self._read(name)

    def paths(self) -> list[Path]:
        return sorted({self._files.file(name) for name in self._files.shapes})

    def fingerprint(self) -> str:
        """A hash of the first values of every tensor. It is quick, and any training changes it."""
        starts = {}
        for name in self.names:
            tensor = torch.atleast_2d(self._files.read(self._first_tensor(name)))
            starts[name] = tensor[0].flatten()[:64].float().tolist()
        starts |= {PREFIX + name: tensor.flatten()[:64].float().tolist() for name, tensor in self.added().items()}
        return hashlib.sha256(str(sorted(starts.items())).encode()).hexdigest()[:16]

    def _read(self, in_file: str) -> Tensor:
        return self._read_quantized(in_file).dequantize() if in_file in self._quantized else self._files.read(in_file)

    def _read_quantized(self, in_file: str) -> Quantized:
        assert self._format is not None
        tensors = {suffix: self._files.read(name) for suffix, name in self._quantized[in_file].items()}
        return self._format.read(tensors, in_file.removesuffix(".weight"))

    def _first_tensor(self, name: str) -> str:
        in_file = self.names[name]
        return next(iter(self._quantized[in_file].values())) if in_file in self._quantized else in_file

    def tie_head(self) -> bool:
        """Read the head and the embedding from one tensor. Not if the files hold both, and they differ."""
        held = [name for name in (self._wte, self._head) if name in self.names]
        if len(held) == 2 and not torch.equal(self.read(self._wte), self.read(self._head)):
            return False
        if held:
            self.names[self._wte] = self.names[self._head] = self.names[held[0]]
        return True

    def check(self, model: GPT, mappings: list[WeightMapping]) -> None:
        """Before any work: every tensor that we need is there, in the right shape, and there is no other."""
        expected = {}
        for mapping in mappings:
            for kind, placeholder in tensors_of(model.get_submodule(mapping.ours), mapping.kinds).items():
                name, shape = f"{mapping.theirs}.{kind}", mapping.shape(placeholder)
                expected[name] = shape[::-1] if mapping.transposed and not self.is_quantized(name) else shape

        if missing := [name for name in expected if name not in self.names]:
            raise LitModelError(f"The weights lack {_some(missing)}. They are damaged, or do not match config.json.")
        if extra := [name for name in self.names if name not in expected]:
            held = _some([self.names[name] for name in extra])
            raise LitModelError(f"{self.file(extra[0])} holds {held}, which config.json has no place for.")
        for name, shape in expected.items():
            found, where = self._files.shapes[self._first_tensor(name)], f"{self.names[name]} in {self.file(name)}"
            if self._format and self.is_quantized(name) and len(found) > 1:
                found = self._format.matrix_shape(found)
            if found != shape:
                raise LitModelError(f"{where} has the shape {found}, but config.json calls for {shape}.")
            if not self.dtype(name).is_floating_point or self.dtype(name).itemsize < 2:
                unexplained = "with no scales or no quantization_config; use unquantised weights"
                raise LitModelError(f"{where} is stored as {self.dtype(name)}, {unexplained}.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
