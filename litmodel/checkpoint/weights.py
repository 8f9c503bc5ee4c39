"""A checkpoint's tensors: reading them one at a time, and which of them is which rows of which of ours."""

import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from litmodel.checkpoint.families import OWN, Family
from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.files import read_json
from litmodel.model import GPT, Linear

View = Callable[[Tensor], Tensor]  # some of a tensor, with no copy

CALIBRATED_BASE = "base_int4.safetensors"  # see int4_file.py
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# Pages of a mapped file stay resident until it is unmapped, so a file is mapped afresh after this many bytes.
_REMAP_BYTES = 64 * 2**20
# A module's tensors have the same last names here as in `transformers`.
_KINDS: tuple[str, ...] = "weight", "bias", "sinks", "A_log", "dt_bias", "e_score_correction_bias"
_KINDS += "layer_scalar", "scale", "per_expert_scale"


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:  # a full disk, say, which callers should meet as they do for any other file
        raise OSError(f"Cannot write {path}: {error}") from error
    path.chmod(mode)  # safetensors makes files that only their owner can read


def weight_file_names(stem: str) -> list[str]:
    """What a set of weights, or the index of its shards, may be called. The best comes first."""
    pickled = "pytorch_model" if stem == "model" else stem
    return [f"{stem}.safetensors", f"{stem}.safetensors.index.json", f"{pickled}.bin", f"{pickled}.bin.index.json"]


def read_index(path: Path) -> dict[str, str]:
    """Tensor name -> the name of the shard that holds it."""
    shard_of = read_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise LitModelError(f"{path} has no 'weight_map' that lists the shards. Download it again.")
    for shard in shard_of.values():
        if not (isinstance(shard, str) and Path(shard).name == shard and shard.endswith((".safetensors", ".bin"))):
            raise LitModelError(f"{path} lists {shard!r}, which is not a .safetensors or .bin file beside it.")
    return shard_of


class WeightFiles:
    """The tensors in a folder, sharded or not, as safetensors or pickles, with little of them in memory at a time."""

    def __init__(self, folder: str | Path, stem: str = "model") -> None:
        names = weight_file_names(stem)
        found = next((path for name in names if (path := Path(folder, name)).exists()), None)
        if found is None:
            raise LitModelError(f"{folder} has no weights: expected {names[0]}, {names[2]} or an index of shards.")

        self.shapes: dict[str, tuple[int, ...]] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._files: dict[str, Path] = {}
        self._pieces: dict[str, tuple[str, View]] = {}  # see `divide`
        self._shard: _Shard | None = None  # the only file that is open
        if found.suffix == ".json":
            self._add_shards(found)
        else:
            self._add(found)

    def dtype(self, name: str) -> torch.dtype:
        """The type that a tensor is stored in."""
        return self._dtypes[name]

    def file(self, name: str) -> Path:
        """The file that holds a tensor."""
        return self._files[name]

    def read(self, name: str) -> Tensor:
        """A tensor on the CPU. It may be a view of the file, which then stays mapped for as long as it is held."""
        whole, view = self._pieces.get(name, (name, lambda tensor: tensor))
        if self._shard is not None and self._shard.can_read(whole):
            return self._shard.read(whole, view)
        return self._open(self._files[name]).read(whole, view)

    def divide(self, name: str, pieces: Mapping[str, View]) -> None:
        """From now on, show each of these views under its name, in place of the tensor `name`."""
        whole = torch.empty(self.shapes.pop(name), device="meta")
        for piece, view in pieces.items():
            self._pieces[piece], self.shapes[piece] = (name, view), tuple(view(whole).shape)
            self._dtypes[piece], self._files[piece] = self._dtypes[name], self._files[name]

    def _open(self, path: Path) -> "_Shard":
        self._shard = None  # let go first, so that two are never in memory together
        self._shard = _Shard(path)
        return self._shard

    def _add(self, path: Path) -> set[str]:
        shard = self._open(path)
        for name in shard.names:
            tensor = shard.peek(name)
            self.shapes[name], self._dtypes[name], self._files[name] = tuple(tensor.shape), tensor.dtype, path
        return set(shard.names)

    def _add_shards(self, index: Path) -> None:
        shard_of = read_index(index)
        for shard in sorted(set(shard_of.values())):
            path = index.with_name(shard)
            if not path.exists():
                raise LitModelError(f"{path} is missing, though {index.name} lists it. Download it again.")
            listed = {name for name, its_shard in shard_of.items() if its_shard == shard}
            if disputed := listed ^ self._add(path):
                raise LitModelError(
                    f"{index} and {shard} disagree on whether that shard holds {min(disputed)}. Download both again."
                )


class _Shard:
    """One open file of weights. It is mapped, unless it is a pickle in the format from before PyTorch 1.6."""

    def __init__(self, path: Path) -> None:
        self._safetensors: Any = None
        self._unpickled: dict[str, Tensor] = {}
        self._bytes_read = 0
        self._last_read = ""
        try:
            with path.open("rb") as file:
                start = file.read(64)
        except OSError as error:
            raise LitModelError(f"Cannot read {path}: {error.strerror}.") from error
        if start.startswith(b"version https://git-lfs"):
            raise LitModelError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")

        self._mapped = path.suffix == ".safetensors" or start.startswith(b"PK")  # newer pickles are zip archives
        if path.suffix == ".safetensors":
            try:
                self._safetensors = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise _damaged(path) from error
            self.names = dict.fromkeys(self._safetensors.keys())
        else:
            self._unpickled = _unpickle(path, mmap=self._mapped)
            self.names = dict.fromkeys(self._unpickled)

    def can_read(self, name: str) -> bool:
        if self._mapped:
            return name in self.names and self._bytes_read < _REMAP_BYTES
        return name in self._unpickled

    def peek(self, name: str) -> Tensor:
        """A view, which costs no memory until its values are touched."""
        return self._unpickled[name] if self._safetensors is None else self._safetensors.get_tensor(name)

    def read(self, name: str, view: View) -> Tensor:
        tensor = view(self.peek(name))
        if not self._mapped and name != self._last_read:
            self._unpickled.pop(self._last_read, None)  # the file's copy shrinks as the model's grows
        self._last_read = name
        self._bytes_read += tensor.nbytes
        return tensor


def _unpickle(path: Path, *, mmap: bool) -> dict[str, Tensor]:
    not_plain = LitModelError(
        f"{path} is damaged or holds more than named tensors, and unpickling other things could run code. "
        "Download it again, or save the model's state_dict as safetensors."
    )
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise not_plain from error
    except MemoryError:
        raise
    except Exception as error:  # a broken pickle can fail with nearly any exception
        if "allocate memory" in str(error):
            raise MemoryError(f"Out of memory while reading {path}") from error
        raise _damaged(path) from error
    if not isinstance(content, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in content.items()):
        raise not_plain
    return {name: tensor.detach() for name, tensor in content.items()}


def _damaged(path: Path) -> LitModelError:
    return LitModelError(f"{path} is cut short or damaged. Delete it and download it again.")


@dataclass(frozen=True)
class WeightMapping:
    """Their module `theirs` is the outputs `rows` of our module `ours`."""

    theirs: str
    ours: str
    rows: slice | Tensor
    transposed: bool = False
    kinds: tuple[str, ...] = _KINDS  # the tensors that the module may have in a checkpoint

    def orient(self, tensor: Tensor) -> Tensor:
        """Their weight in our orientation, or ours in theirs."""
        return tensor.T if self.transposed and tensor.ndim == 2 else tensor

    def shape(self, ours: Tensor) -> tuple[int, ...]:
        """The shape of their part of one of our tensors, in our orientation."""
        if ours.ndim == 0:
            return ()
        rows = len(self.rows) if isinstance(self.rows, Tensor) else len(range(len(ours))[self.rows])
        return rows, *ours.shape[1:]


def map_weights(family: Family, model: GPT) -> list[WeightMapping]:
    """One mapping for each of their modules, in the order of ours. Modules that a subclass added have none."""
    if family is OWN:
        return _map_own_weights(model.config)
    found = []
    for ours, module in model.named_modules(remove_duplicate=False):
        numbers = re.findall(r"\.(\d+)", ours)
        pattern = re.sub(r"\.\d+", ".{}", ours)
        if in_block := pattern.startswith("blocks.{}"):
            pattern = pattern.removeprefix("blocks.{}").replace(".moe", ".mlp") or "."
            pattern = pattern.replace(".attn", ".recurrent") if model.config.recurs(int(numbers[0])) else pattern
        if pattern not in family.names or not (isinstance(module, Linear) or tensors_of(module)):
            continue
        transposed = family.transposed and in_block and isinstance(module, Linear)
        for name, rows in _pieces(family, pattern, module, model.config).items():
            theirs = f"{family.blocks}.{{}}.{name}".rstrip(".") if in_block else name
            found.append(WeightMapping(theirs.format(*numbers), ours, rows, transposed))
    return found


def _pieces(family: Family, pattern: str, module: Any, config: Config) -> dict[str, slice | Tensor]:
    """Their modules that make up one of ours, and our rows for each."""
    names = family.names[pattern]
    if isinstance(names, tuple):  # a layer may lack its last parts, and one of theirs may be several parts in a row
        starts: dict[str, int] = {}
        pairs = zip(names, module.parts.values(), strict=False)
        return {name: slice(starts.setdefault(name, rows.start), rows.stop) for name, rows in pairs}
    if pattern == ".attn.qkv" and family.qkv_by_head:
        return {names: _rows_by_head(module, config.n_query_groups)}
    if pattern in (".recurrent.qkvz", ".recurrent.rates") and family.delta_by_head:
        return {names: _rows_by_head(module, config.delta_key_heads)}
    return {names: slice(None)}


def _map_own_weights(config: Config) -> list[WeightMapping]:
    """Asks model.py what there is, so a parameter that someone adds there needs no entry in any map."""
    with torch.device("meta"):
        plain = GPT(config)
    return [
        WeightMapping(f"model.{ours}".rstrip("."), ours, slice(None), kinds=(*kinds, *_KINDS))
        for ours, module in plain.named_modules()
        if (kinds := dict(module.named_parameters(recurse=False)) | tensors_of(module))
    ]


def tensors_of(module: nn.Module, kinds: tuple[str, ...] = _KINDS) -> dict[str, Tensor]:
    """The tensors that a checkpoint holds for a module: not those that a subclass added."""
    own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    return {kind: tensor for kind, tensor in own if kind in kinds}


def _rows_by_head(linear: Linear, n_groups: int) -> Tensor:
    """Our row (all q, then all k, then all v) for each of theirs (one group's q, k and v, then the next group's)."""
    rows = torch.arange(linear.out_features, device="cpu")
    return torch.cat([rows[part].view(n_groups, -1) for part in linear.parts.values()], dim=1).flatten()
