"""A user's own subclass of GPT, given as `model_class`: finding it, building it, and what it adds.

Its tensors are of two sorts. Those that the stock model has too come from a checkpoint, as always.
The rest are "added": the class gives them their first values, and a result stores them by name.
"""

import hashlib
import inspect
import json
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any, get_type_hints

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from litmodel import adapter, lora, mods
from litmodel.config import Config, own_fields, stock_fields
from litmodel.errors import LitModelError
from litmodel.files import find_in_file
from litmodel.model import GPT, Embedding, Linear

_WITH_LORA = lora.Linear, lora.Embedding, lora.Head
_TORCH_LAYERS = nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.PReLU


@dataclass(frozen=True, eq=False)
class ModelClass:
    """`find` gives the first three fields, and `fitted` works out the others for one shape of model."""

    kind: type[GPT]
    file: str | None  # the one that defines it. A notebook's class has none
    sha256: str | None  # of that file

    config: Config = field(default_factory=Config)  # with the class's own fields
    kept: frozenset[str] = frozenset()  # the stock model's tensors that it has too
    removed: Mapping[str, str] = field(default_factory=dict)  # the others, and what became of each
    added: Mapping[str, int] = field(default_factory=dict)  # its own that are stored, and their sizes
    derived: tuple[str, ...] = ()  # its own that come out the same each time, and are not stored
    shared: Mapping[str, str] = field(default_factory=dict)  # a tensor's second name -> its first
    own_layers: frozenset[int] = frozenset()  # see `_construct`

    seed: int = 0  # for the first values of the added tensors
    values: Mapping[str, Tensor] | None = None  # those of an adapter or a resumed run, which take their place

    @staticmethod
    def find(given: type[GPT] | str) -> "ModelClass":
        """From the class itself, or from FILE.py:NAME."""
        kind = given if isinstance(given, type) else find_in_file(given, "model_class", "class")
        if not (isinstance(kind, type) and issubclass(kind, GPT)):
            raise LitModelError(f"model_class must be a subclass of litmodel.GPT, and {given} is not.")
        if ours := [each for each in kind.__mro__ if each is not GPT and lora.is_ours(each)]:
            way_out = "Subclass litmodel.GPT: a finetuning method goes on top of it"
            raise LitModelError(f"{kind.__name__} is a subclass of {ours[0].__module__}.GPT. {way_out}.")
        try:
            inspect.signature(kind).bind(None)
        except TypeError as error:
            way_out = "Make any other setting a field of its config_class"
            raise LitModelError(f"{kind.__name__}'s constructor must take only a Config: {error}. {way_out}.") from None
        file = sha256 = None
        with suppress(TypeError, OSError):
            path = Path(inspect.getfile(kind)).resolve()
            file, sha256 = str(path), hashlib.sha256(path.read_bytes()).hexdigest()
        return ModelClass(kind, file, sha256)

    @property
    def name(self) -> str:
        return self.kind.__name__

    def make_config(self, stock: dict[str, Any], own: Mapping[str, Any]) -> Config:
        """The class's Config, from values for the stock fields and for those that it adds."""
        kind = self.kind.config_class
        if not (isinstance(kind, type) and issubclass(kind, Config)):
            raise LitModelError(f"{self.name}.config_class must be a subclass of litmodel.Config.")
        if inspect.get_annotations(kind) and "__dataclass_fields__" not in vars(kind):
            raise LitModelError(f"{kind.__name__} needs @dataclass(kw_only=True) above it, or it has no fields.")
        if unknown := [name for name in own if name not in own_fields(kind)]:
            known = ", ".join(own_fields(kind)) or "none"
            raise LitModelError(f"model_config has {unknown[0]!r}, but the fields that {self.name} adds are: {known}.")
        try:
            return kind(**stock | {name: _checked(kind, name, value) for name, value in own.items()})
        except (TypeError, ValueError, AssertionError) as error:
            raise LitModelError(f"{kind.__name__} raised {type(error).__name__}: {error}.") from error

    def fitted(self, stock: Config, own: Mapping[str, Any]) -> "ModelClass":
        """Build it, and compare it with the stock model of this shape."""
        with torch.device("meta"):
            plain = GPT(Config(**stock_fields(stock)))
        model, layers = _construct(self.kind, self.make_config(stock_fields(stock), own), seed=1)
        tensors, stored = dict(tensors_in(model)), model.state_dict().keys()
        first_name = {id(tensor): name for name, tensor in reversed(tensors.items())}
        shared = {name: first for name, each in tensors.items() if (first := first_name[id(each)]) != name}

        expected = plain.state_dict()
        removed = {name: what for name in expected if (what := _change_to(name, plain, model, tensors))}
        if shared.get("lm_head.weight") == "wte.weight" and stock.tie_embeddings and "wte.weight" not in removed:
            del shared["lm_head.weight"]  # the loader ties these itself
        removed |= {name: f"ties it to {shared[name]}" for name in expected if name in shared}
        not_new = dict(tensors_in(plain)).keys() - removed.keys()
        new = [name for name in tensors if name not in not_new and name not in shared]
        weights = {id(tensors[name]) for name in new}
        own_layers = frozenset(number for number, layer in enumerate(layers) if id(layer.weight) in weights)

        # A second model, from another seed, shows which buffers are random. Those must be stored too.
        other, _ = _construct(self.kind, copy(model.config), seed=2, own_layers=own_layers)
        again = dict(tensors_in(other))
        if other.config != model.config:
            raise LitModelError(f"{self.name} changes its Config again each time, so it could not be loaded back.")
        if empty := [name for name in new if again[name].is_meta]:
            way_out = "Give it values of its own, and copy the others into it after loading"
            raise LitModelError(f"{self.name} makes {empty[0]} from weights that are not yet loaded. {way_out}.")
        if any(hasattr(module, "reset_adapter") for module in model.modules()):
            raise LitModelError(f"{self.name} has a reset_adapter, which would undo its training. Rename that.")
        derived = tuple(name for name in new if name not in stored and torch.equal(tensors[name], again[name]))
        added = {name: tensors[name].numel() for name in new if name not in derived}
        kept = frozenset(expected.keys() - removed.keys())
        found: dict[str, Any] = {"kept": kept, "removed": removed, "added": added, "derived": derived}
        fitted = replace(self, config=model.config, shared=shared, own_layers=own_layers, **found)
        fitted.own_settings(model.config)  # one that cannot be saved is refused now
        return fitted

    def own_settings(self, config: Config) -> dict[str, Any]:
        """The values of the fields that it adds to Config, as JSON holds them."""
        try:
            return json.loads(json.dumps({name: getattr(config, name) for name in own_fields(self.kind.config_class)}))
        except TypeError as error:
            way_out = "Use numbers, text, lists and dictionaries"
            raise LitModelError(f"The Config of {self.name} cannot be saved: {error}. {way_out}.") from error

    def require_fits_pretrained(self, source: str) -> None:
        """Neither a pretrained weight nor a setting of the class's may be dropped in silence."""
        for name, value in stock_fields(self.config).items():
            if (default := getattr(self.kind.config_class, name, None)) not in (getattr(Config, name), value):
                clash = f"The Config of {self.name} has the default {name}={default!r}, but {source} has {value!r}"
                raise LitModelError(f"{clash}. Remove that default, or overrule the model in __post_init__.")
        for name, what in self.removed.items():
            way_out = "Keep it, and add yours under a new name, or pretrain the class from random weights"
            raise LitModelError(f"{source} has weights for {name}, but {self.name} {what}. {way_out}.")

    def owns(self, name: str) -> bool:
        """Whether it added this tensor or tied it to another. Such a weight is never quantised."""
        return name in self.added or name in self.shared or name in self.shared.values()

    def build(self, config: Config, kind: type[GPT] | None = None) -> GPT:
        """A model for the loader to fill: its large weights have no memory, and its added ones have their values."""
        return _construct(kind or self.kind, config, self.seed, self.own_layers)[0]

    def beneath(self, method: type) -> type[GPT]:
        """A finetuning method's class on top of this one, so that its `super()` calls reach the user's overrides."""
        kind: type = self.kind
        return _on_top(method, kind, frozenset(self.added))

    def build_with(self, method: ModuleType, config: Config, settings: dict[str, Any]) -> GPT:
        """`build`, with a finetuning method on top. `settings` are the method's."""
        if clash := set(own_fields(method.Config)) & set(own_fields(type(config))):
            raise LitModelError(f"The Config of {self.name} has {min(clash)}, which is the method's. Rename it.")
        present: type = type(config)
        config = lora.combined(method.Config, present)(**asdict(config) | settings)
        model = self.build(config, self.beneath(method.GPT))
        if self.own_layers:  # the method drew numbers for them, and one seed should give one start under any method
            alone = self.build(copy(config))
            self.start(model, {name: tensor_at(alone, name).detach() for name in self.added})
        self._require_reached(model)
        with torch.device("meta"):
            self._require_adapted(model, method.GPT(copy(config)))
        return model

    def add_lora(self, model: GPT, settings: dict[str, Any]) -> None:
        """Make a loaded model what `build_with` gives for LoRA."""
        self.build_with(lora, model.config, settings)  # whatever it refuses is refused before the model changes
        lora.add_lora(model, **settings)
        _settle_lora(model, self.added)
        model.__class__ = self.beneath(lora.GPT)

    def _require_adapted(self, model: GPT, stock: GPT) -> None:
        """A method reaches a part through its factory. One that the class makes in another way would be left out."""
        has = dict(model.named_parameters(remove_duplicate=False))
        stock_paths = {name.rsplit(".", n)[0] for name in self.kept for n in (1, 2)}  # layers, and what holds them
        for name, _ in stock.named_parameters():
            path = re.sub(r"(\.lora_[AB])?\.\w+$", "", name)
            if name not in has and name not in self.removed and path in stock_paths:
                way_out = "Make that part in make_attention, make_linear or make_embedding"
                raise LitModelError(f"{self.name} replaces {path} after it is made, and so loses {name}. {way_out}.")

    def _require_reached(self, model: GPT) -> None:
        """Refuse what a method cannot go on, or what would pass it by."""
        for name, first in self.shared.items():  # LoRA that was merged into one layer would change the other too
            layers = {model.get_submodule(each.rpartition(".")[0]) for each in (name, first)}
            if len(layers) > 1 and any(isinstance(layer, _WITH_LORA) for layer in layers):
                way_out = "Share the whole layer, or leave it out of LoRA's targets"
                raise LitModelError(f"LoRA cannot go on {first}, which {self.name} ties to {name}. {way_out}.")
        for name, layer in model.named_modules():
            may_be_merged = name in ("wte", "lm_head") and isinstance(layer, _WITH_LORA)  # as a result is saved
            if may_be_merged and lora.has_own_forward(layer):
                way_out = "Give --lora_tokens [], and leave out lora_head"
                raise LitModelError(f"LoRA cannot go on {name}, whose forward {self.name} changes. {way_out}.")
            is_prompted = isinstance(layer, adapter.Attention) and lora.has_own_forward(layer)
            if is_prompted and names_used_by(layer).isdisjoint(("attend", "forward")):
                cause = f"LLaMA-Adapter goes on `attend`, which {name} of {self.name} never calls"
                raise LitModelError(f"{cause}. Override that in place of `forward`, or use LoRA.")

    @torch.no_grad()
    def start(self, model: GPT, values: Mapping[str, Tensor] | None) -> None:
        """Note which parameters the class itself froze, and give it any `values` that were saved."""
        tensors = dict(tensors_in(model))
        vars(model)["fixed_names"] = {name for name in self.added if not tensors[name].requires_grad}
        if values is None:
            return
        for name in (*self.added, *values):
            found, wanted = values.get(name), tensors[name] if name in self.added else None
            if found is None or wanted is None or found.shape != wanted.shape:
                then, now = ("absent" if each is None else tuple(each.shape) for each in (found, wanted))
                way_out = "Give the class and the model_config that it was saved with"
                raise LitModelError(f"{name} is {then} in the saved result, and {now} in {self.name}. {way_out}.")
            wanted.data = found.to(wanted.device, wanted.dtype, copy=True)

    def place(self, model: GPT, within: str, device: torch.device, dtype: torch.dtype) -> None:
        """Move the class's own tensors in one block to its device. With "", those that are in no block.

        They stay in fp32, as an adapter's do: half precision would round a gate of 1.001 back to 1.
        """
        for name in (*self.added, *self.derived, *self.shared):
            if not (name.startswith(f"{within}.") if within else not name.startswith("blocks.")):
                continue
            path, _, kind = name.rpartition(".")
            module = model.get_submodule(path)
            if name in self.shared:
                setattr(module, kind, tensor_at(model, self.shared[name]))
            elif isinstance(tensor := getattr(module, kind), nn.Parameter):
                tensor.data = tensor.data.to(device)
            else:
                setattr(module, kind, tensor.to(device))
            if kind == "weight" and isinstance(module, _TORCH_LAYERS) and dtype.itemsize < 4:
                lora.install(module, CastOnUse, activations_dtype=dtype)

    def summary(self, is_saved: bool) -> str:
        """One line that names what it adds. `is_saved` if a result has values for that."""
        counts = Counter(re.sub(r"\.\d+(?=\.|$)", ".*", name) for name in (*self.added, *self.derived))
        if not counts:
            return f"{self.name} adds no parameters"
        names = ", ".join(name if count == 1 else f"{name} (x{count})" for name, count in counts.items())
        size = f" of {sum(self.added.values()):,} numbers" if self.added else ""
        origin = "as they were saved" if is_saved and self.added else "with their own initialisation"
        return f"{self.name} adds {counts.total():,} tensors{size}, {origin}: {names}"


@cache
def _on_top(method: type[GPT], kind: type[GPT], added: frozenset[str]) -> type[GPT]:
    class OnTop(method, kind):  # type: ignore[valid-type, misc]
        __reduce_ex__ = lora.pickled_through(_on_top, method, kind, added)

        def __init__(self, config: Config) -> None:
            super().__init__(config)
            _settle_lora(self, added)

        def is_trainable(self, name: str) -> bool:
            """The added parameters are trained whole, beside the adapter."""
            return kind.is_trainable(self, name) if name in added else super().is_trainable(name)

    OnTop.__name__ = kind.__name__
    return OnTop


def _settle_lora(model: GPT, added: Collection[str]) -> None:
    """A layer of the class's own is trained whole, and so needs no LoRA."""
    for path, layer in list(model.named_modules()):
        if isinstance(layer, lora.Linear) and f"{path}.weight" in added:
            lora.remove_from(layer)


class CastOnUse(nn.Module):
    """Lets one of torch's layers keep fp32 weights among half-precision activations, as ours do."""

    weight: Tensor
    activations_dtype: torch.dtype

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(self, nn.Embedding):
            rows = super().forward(x, *args, **kwargs)
            return rows if mods.is_running() else rows.to(self.activations_dtype)  # a mod works in fp32
        return super().forward(x.to(self.weight.dtype), *args, **kwargs).to(x.dtype)


def tensors_in(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain attributes, under every name that each has."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(value, Tensor):
                yield f"{path}.{name}".lstrip("."), value


def tensor_at(model: nn.Module, name: str) -> Any:
    return reduce(getattr, name.split("."), model)


def names_used_by(module: nn.Module) -> set[str]:
    """The attributes and the functions that the user's own methods of a module mention."""
    theirs = [kind for kind in type(module).__mro__ if not (lora.is_ours(kind) or kind is nn.Module)]
    methods = [inspect.unwrap(each) for kind in theirs for name, each in vars(kind).items() if _runs_later(name, each)]
    return {name for method in methods for name in method.__code__.co_names}


def _runs_later(name: str, method: Any) -> bool:
    return inspect.isfunction(method) and name not in ("__init__", "extra_repr", "reset_parameters")


def _construct(kind: type[GPT], config: Config, seed: int, own_layers: Collection[int] = ()) -> tuple[GPT, list[Any]]:
    """The model, and its linear layers and embeddings in the order that they were made.

    On the meta device, all that the class computes in `__init__` and `init_weights` would be lost.
    So it is built on the CPU, and only the weights of those layers go to the meta device, each
    before it is written to. The layers whose numbers are in `own_layers` keep theirs.
    """
    numbers: dict[nn.Module, int] = {}
    thread = threading.get_ident()

    def without_memory(module: nn.Module, name: str, parameter: Tensor) -> Any:
        if threading.get_ident() != thread or name != "weight" or not isinstance(module, Linear | Embedding):
            return None
        if numbers.setdefault(module, len(numbers)) in own_layers or parameter.is_meta:
            return None
        return nn.Parameter(parameter.detach().to("meta"))

    hook = register_module_parameter_registration_hook(without_memory)
    with hook, torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**64)
        try:
            return kind(config), list(numbers)
        except LitModelError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise LitModelError(f"Building {kind.__name__} raised {type(error).__name__}: {cause}.") from error


def _change_to(name: str, plain: GPT, model: GPT, tensors: dict[str, Tensor]) -> str | None:
    """What a class has done to one of the stock model's tensors, if anything."""
    if name not in tensors:
        return "lacks it"
    if (shape := tuple(tensors[name].shape)) != (before := tuple(tensor_at(plain, name).shape)):
        return f"changes its shape from {before} to {shape}"
    path = name.rpartition(".")[0]
    for kind in (Linear, Embedding):
        if isinstance(plain.get_submodule(path), kind) and not isinstance(model.get_submodule(path), kind):
            return f"has it in a layer that is no subclass of litmodel.model.{kind.__name__}"
    return None


def _checked(kind: type[Config], name: str, value: Any) -> Any:
    """A value from a flag or a file, as the field's own type."""
    hint = None
    with suppress(NameError):  # a type that was defined within a function
        hint = get_type_hints(kind)[name]
    if hint in (int, float, bool, str) and type(value) is not hint and (hint, type(value)) != (float, int):
        raise LitModelError(f"model_config's {name} must be of the type {hint.__name__}, not {value!r}.")
    default = next(each.default for each in fields(kind) if each.name == name)
    return tuple(value) if isinstance(default, tuple) and isinstance(value, list) else value
