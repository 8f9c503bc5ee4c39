"""Checkpoints that come quantised: from the tensors that store a layer's weight to one of quantize.py's formats.

Codes are only moved about, and scales only widened, so every weight keeps the checkpoint's value.
"""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from litmodel import quantize
from litmodel.errors import LitModelError
from litmodel.quantize import (
    FORMATS,
    MXFP4,
    ActOrder,
    Float8,
    Layout,
    Packed,
    Quantized,
    ZeroPoint,
    pack_nibbles,
    unpack_nibbles,
)

Shape = tuple[int, ...]

_FLOATS = torch.float16, torch.bfloat16, torch.float32


class Format:
    """One way to store a weight. A tensor's name is its layer's name and then a suffix, dot included."""

    suffixes: ClassVar[tuple[str, ...]]  # the tensors that together store one weight, the codes first
    optional: ClassVar[tuple[str, ...]] = ()  # those that a layer may have too. Give `read` any that it has
    n_axes: ClassVar[int] = 2  # of one matrix's codes

    def stores(self, layer: str, names: Container[str]) -> bool:
        """Whether this layer is quantised. Every such checkpoint leaves some as they were."""
        return any(layer + suffix in names for suffix in self.suffixes if suffix != ".weight")

    def matrix_shape(self, codes: Shape) -> tuple[int, int]:
        """out_features and in_features, from the shape of the tensor with the first suffix."""
        raise NotImplementedError

    def layout(self, in_features: int) -> Layout:
        raise NotImplementedError

    def n_bytes(self, out_features: int, in_features: int) -> int:
        """The size of the codes and scales that `read` will return."""
        return self.layout(in_features).n_bytes(out_features)

    def read(self, tensors: Mapping[str, Tensor], name: str = "") -> Quantized:
        """One matrix from its tensors, by suffix, on their device and in memory of its own. `name` is for errors."""
        if missing := [name + suffix for suffix in self.suffixes if suffix not in tensors]:
            raise LitModelError(
                f"The weights lack {', '.join(missing)}. They are damaged, or do not match config.json."
            )
        stored, codes = _Stored(tensors, name), tensors[self.suffixes[0]]
        if codes.ndim != self.n_axes or not codes.numel():
            raise stored.error(self.suffixes[0], f"has the shape {tuple(codes.shape)}, which is not one matrix's")
        out_features, in_features = self.matrix_shape(codes.shape)
        return self._convert(stored, out_features, self.layout(in_features))

    def _convert(self, stored: "_Stored", out_features: int, layout: Layout) -> Quantized:
        raise NotImplementedError


def read_format(quantization_config: Mapping[str, Any]) -> Format:
    """The format that config.json names. A setting that would change what the bits mean is used or refused."""
    if not isinstance(quantization_config, Mapping):
        raise LitModelError(f"quantization_config in config.json must be an object, not {quantization_config!r}.")

    def setting(key: str, *supported: Any) -> Any:
        """Its value. The first of those supported is the default."""
        value = quantization_config.get(key, supported[0])
        value = value.lower() if isinstance(value, str) else value
        if value not in supported:
            raise _unsupported(key, value, " or ".join(map(repr, supported)))
        return supported[supported.index(value)]

    def group_size() -> int | None:
        size = quantization_config.get("group_size", 128)
        if size != -1 and not _is_count(size, multiple_of=32):
            raise _unsupported("group_size", size, "-1 or a multiple of 32")
        return None if size == -1 else size

    method = quantization_config.get("quant_method")
    if method == "litmodel":
        return OwnFormat.read_settings(quantization_config)
    if method == "mxfp4":
        return _MXFP4()
    if method == "fp8":
        setting("fmt", "e4m3")
        setting("expert_dtype", "fp8")
        block = quantization_config.get("weight_block_size", [128, 128])
        if block is None:
            return _FP8(None)
        if not (
            isinstance(block, list | tuple) and len(block) == 2 and _is_count(block[0]) and _is_count(block[1], 32)
        ):
            raise _unsupported("weight_block_size", block, "null, or a height and a width that is a multiple of 32")
        return _FP8((block[0], block[1]))
    if method not in ("awq", "gptq"):
        raise _unsupported("quant_method", method, "'fp8', 'mxfp4', 'awq', 'gptq' or 'litmodel'")

    setting("pack_dtype", "int32")
    # Other settings for some layers. A rule that starts with "-:" leaves them unquantised, which their tensors show.
    dynamic = quantization_config.get("dynamic") or {}
    if not isinstance(dynamic, Mapping) or any(own and not rule.startswith("-:") for rule, own in dynamic.items()):
        raise _unsupported("dynamic", dynamic, "rules that leave layers unquantised")
    setting("rotation", None)  # a Hadamard transform of some layers' inputs
    setting("adapter", None)  # a low-rank correction, in a file of its own
    if method == "awq":
        for key in ("version", "format", "checkpoint_format"):  # each writer has its own name for it
            setting(key, "gemm")
        if quantization_config.get("backend") == "llm-awq":
            raise _unsupported("backend", "llm-awq", "'autoawq'")
        setting("zero_point", True)
        return _AWQ(setting("bits", 4), group_size())
    setting("is_marlin_format", False)
    versions = setting("checkpoint_format", "gptq", "gptq_v2"), setting("format", "gptq", "gptq_v2")
    version = versions[0] if "checkpoint_format" in quantization_config else versions[1]
    act_order = bool(quantization_config.get("desc_act"))
    return _GPTQ(setting("bits", 4, 8), group_size(), version == "gptq", act_order)


def _is_count(value: Any, multiple_of: int = 1) -> bool:
    return type(value) is int and value > 0 and value % multiple_of == 0


def _unsupported(key: str, value: Any, supported: str) -> LitModelError:
    return LitModelError(
        f"quantization_config in config.json has {key} {value!r}, and litmodel reads only {supported}. "
        "Use the unquantised model, with --quantize if it must be small."
    )


@dataclass(frozen=True)
class _Stored:
    """A layer's tensors. The kernels trust their operands, so each is checked as it is taken."""

    tensors: Mapping[str, Tensor]
    name: str

    def take(self, suffix: str, shape: Shape, *dtypes: torch.dtype) -> Tensor:
        tensor = self.tensors[suffix]
        if tensor.dtype not in dtypes:
            raise self.error(suffix, f"is stored as {tensor.dtype}, not as {' or '.join(map(str, dtypes))}")
        if tensor.shape != shape:
            raise self.error(suffix, f"has the shape {tuple(tensor.shape)}, but config.json calls for {shape}")
        return tensor

    def error(self, suffix: str, problem: str) -> LitModelError:
        return LitModelError(f"{self.name}{suffix} {problem}.")


@dataclass(frozen=True)
class OwnFormat(Format):
    """What `llm.save` writes: each matrix as quantize.py's `Packed` holds it.

    The codes are bytes, in the shape (out_features, in_features / 2, bytes for two weights). So the shape of the matrix
    can be read off them, however many bits a code has.
    """

    usual: tuple[str, int]  # a name in `FORMATS`, and a group's size, which is 0 for a whole row
    others: Mapping[str, tuple[str, int]]  # the same for each layer that differs, such as the head

    suffixes = ".codes", ".scale_bits"
    n_axes = 3
    VERSION = 1

    @staticmethod
    def of(layouts: Mapping[str, Layout]) -> "OwnFormat":
        """By the names that the layers have in the files."""
        kinds = {name: (each.format, each.group_size * (each.n_groups > 1)) for name, each in layouts.items()}
        ((usual, _),) = Counter(kinds.values()).most_common(1)
        return OwnFormat(usual, {name: kind for name, kind in kinds.items() if kind != usual})

    def settings(self) -> dict[str, Any]:
        """For the quantization_config in config.json."""
        others = {name: {"format": format, "group_size": size} for name, (format, size) in self.others.items()}
        usual = {"format": self.usual[0], "group_size": self.usual[1]}
        return {"quant_method": "litmodel", "version": self.VERSION, **usual, "layers": others}

    @staticmethod
    def read_settings(settings: Mapping[str, Any]) -> "OwnFormat":
        def kind_in(entry: Any) -> tuple[str, int]:
            match entry:
                case {"format": str(format), "group_size": int(size)} if format in FORMATS:
                    if size == 0 or _is_count(size, multiple_of=32):
                        return format, size
            raise LitModelError("quantization_config in config.json is damaged. Mend it or download it again.")

        if (version := settings.get("version")) != OwnFormat.VERSION:
            reads = f"this litmodel reads {OwnFormat.VERSION}. Upgrade it"
            raise LitModelError(f"quantization_config in config.json has the version {version!r}, and {reads}.")
        layers = settings.get("layers")
        others = layers.items() if isinstance(layers, Mapping) else [("", None)]
        return OwnFormat(kind_in(settings), {name: kind_in(entry) for name, entry in others})

    @staticmethod
    def tensors(weight: Packed) -> dict[str, Tensor]:
        """By suffix."""
        codes = weight.codes.view(torch.uint8).unflatten(1, (weight.in_features // 2, -1))
        return {".codes": codes, ".scale_bits": weight.scale_bits}

    def matrix_shape(self, codes: Shape) -> tuple[int, int]:
        return codes[0], 2 * codes[1]

    def layout(self, in_features: int, layer: str = "") -> Layout:
        format, group_size = self.others.get(layer, self.usual)
        return Layout.of(format, in_features, group_size or in_features)

    def _convert(self, stored: _Stored, out_features: int, layout: Layout) -> Quantized:
        layout = self.layout(layout.in_features, stored.name)
        format = FORMATS[layout.format]
        codes = stored.take(".codes", (out_features, layout.in_features // 2, layout.bits // 4), torch.uint8).flatten(1)
        scale_type = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[format.scale_bytes]
        scale_bits = stored.take(".scale_bits", (out_features, layout.n_groups), scale_type)
        codes = codes.view(torch.int8) if layout.format == "int8" else codes
        return getattr(quantize, format.kind).of(codes.clone(), scale_bits.clone(), layout)


@dataclass(frozen=True)
class _FP8(Format):
    """A scale for each block of W, or one for all of it. Each row gets its own copy of the scales that it uses."""

    block: tuple[int, int] | None

    suffixes = ".weight", ".weight_scale_inv"
    optional = (".activation_scale",)  # for rounding x to 8 bits too. Here x is not rounded, so it is passed over

    def matrix_shape(self, codes: Shape) -> tuple[int, int]:
        return codes[0], codes[-1]

    def layout(self, in_features: int) -> Layout:
        return Layout.of("fp8", in_features, self.block[1] if self.block else in_features)

    def _convert(self, stored: _Stored, out_features: int, layout: Layout) -> Quantized:
        codes = stored.take(".weight", (out_features, layout.in_features), torch.float8_e4m3fn).view(torch.uint8)
        if (codes & 127).max() == 127:
            raise stored.error(".weight", "holds NaN")

        height = self.block[0] if self.block else out_features
        grid = (out_features + height - 1) // height, layout.n_groups
        n_axes = 2 if self.block else stored.tensors[".weight_scale_inv"].ndim  # a lone number may have any
        scales = stored.take(".weight_scale_inv", grid[:n_axes], *_FLOATS, torch.float8_e8m0fnu).float().reshape(grid)
        by_row = scales[torch.arange(out_features, device=scales.device) // height]
        return Float8(codes.clone(), by_row.view(torch.int32), layout)


class _MXFP4(Format):
    """gpt-oss's experts. A file stacks all of a layer's in each tensor, and `read` takes one expert's slice."""

    suffixes = "_blocks", "_scales"
    n_axes = 3

    def matrix_shape(self, codes: Shape) -> tuple[int, int]:
        return codes[0], 32 * codes[1]

    def layout(self, in_features: int) -> Layout:
        return Layout.of("mxfp4", in_features, 32)

    def _convert(self, stored: _Stored, out_features: int, layout: Layout) -> Quantized:
        blocks = stored.take("_blocks", (out_features, layout.n_groups, 16), torch.uint8)
        exponents = stored.take("_scales", (out_features, layout.n_groups), torch.uint8)
        if exponents.max() == 255:
            raise stored.error("_scales", "holds NaN")
        return MXFP4(blocks.flatten(1).clone(), exponents.clone(), layout)


@dataclass(frozen=True)
class _Integers(Format):
    """What AWQ and GPTQ share. Both store Wᵀ, with several codes or zero points in each int32."""

    bits: int
    group_size: int | None  # None makes a row one group

    suffixes = ".qweight", ".qzeros", ".scales"

    def layout(self, in_features: int) -> Layout:
        return Layout.of(f"uint{self.bits}", in_features, self.group_size or in_features)

    def _unpack(self, words: Tensor) -> Tensor:
        """Each row's int32s as the numbers that they hold, from the lowest bits up."""
        as_bytes = words.flatten().view(torch.uint8).view(len(words), -1)
        return unpack_nibbles(as_bytes) if self.bits == 4 else as_bytes

    def _zero_words(self, stored: _Stored, out_features: int, layout: Layout) -> Tensor:
        return stored.take(".qzeros", (layout.n_groups, (out_features * self.bits + 31) // 32), torch.int32)

    def _assemble(self, stored: _Stored, codes: Tensor, zeros: Tensor, layout: Layout) -> Quantized:
        """From codes of (out_features, in_features) and zero points of (groups, out_features), one to a byte."""
        scale_bits = stored.take(".scales", (layout.n_groups, len(codes)), *_FLOATS).float().view(torch.int32)
        if (scale_bits & 255).any():
            raise stored.error(".scales", "has more digits than fp16 or bf16, and litmodel would have to round it")
        codes = pack_nibbles(codes) if self.bits == 4 else codes.clone()
        return ZeroPoint(codes, (scale_bits | zeros[:, : len(codes)]).T, layout)


class _AWQ(_Integers):
    """An int32 holds eight outputs: the even ones, and then the odd."""

    def matrix_shape(self, codes: Shape) -> tuple[int, int]:
        return 8 * codes[1], codes[0]

    def _convert(self, stored: _Stored, out_features: int, layout: Layout) -> Quantized:
        def in_order(words: Tensor) -> Tensor:
            return self._unpack(words).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)

        codes = in_order(stored.take(".qweight", (layout.in_features, out_features // 8), torch.int32))
        zeros = in_order(self._zero_words(stored, out_features, layout))
        return self._assemble(stored, codes.T, zeros, layout)


@dataclass(frozen=True)
class _GPTQ(_Integers):
    """An int32 holds the codes of neighbouring inputs, or the zero points of neighbouring outputs."""

    zeros_less_one: bool  # as the first version of the format stores them
    act_order: bool

    optional = (".g_idx",)  # the group of each input

    def matrix_shape(self, codes: Shape) -> tuple[int, int]:
        return codes[1], codes[0] * 32 // self.bits

    def _convert(self, stored: _Stored, out_features: int, layout: Layout) -> Quantized:
        codes = self._unpack(stored.take(".qweight", (layout.row_bytes // 4, out_features), torch.int32).T)
        words = self._zero_words(stored, out_features, layout)
        if self.zeros_less_one:  # whole words are added, because a zero point of 0 has borrowed from its neighbour
            words = words + (0x11111111 if self.bits == 4 else 0x01010101)
        zeros = self._unpack(words)

        if self.act_order and layout.n_groups > 1 and ".g_idx" not in stored.tensors:
            raise stored.error(".g_idx", "is missing, and config.json sets desc_act, which needs it")
        if (order := _act_order(stored, layout)) is None:
            return self._assemble(stored, codes, zeros, layout)
        return ActOrder(self._assemble(stored, codes[:, order], zeros, layout), order)


def _act_order(stored: _Stored, layout: Layout) -> Tensor | None:
    """The inputs sorted by group, or None if they already are."""
    if ".g_idx" not in stored.tensors:
        return None
    group_of = stored.take(".g_idx", (layout.in_features,), torch.int32, torch.int64).long()
    in_turn = torch.arange(layout.in_features, device=group_of.device) // layout.group_size
    groups, order = group_of.sort(stable=True)
    if not torch.equal(groups, in_turn):
        raise stored.error(".g_idx", f"does not put {layout.group_size} inputs in each group, as config.json calls for")
    return None if torch.equal(group_of, in_turn) else order
