"""Going on from an adapter, ours or PEFT's: the settings and first values that make a new model equal it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litmodel import methods
from litmodel.checkpoint.adapters import Adapter
from litmodel.checkpoint.peft import PeftSettings
from litmodel.checkpoint.updates import ModuleUpdate
from litmodel.checkpoint.weights import WeightMapping
from litmodel.devices import Placement
from litmodel.errors import LitModelError
from litmodel.lora import TARGETS
from litmodel.model import GPT, Linear

_Factors = tuple[Tensor, Tensor]  # A of (r, in), and B of (out, r) with the scale in it


@dataclass
class Start:
    """Where finetuning starts. With no adapter, that is just the settings."""

    settings: dict[str, Any]  # of the method's Config
    vocab_size: int
    trains_vocabulary: bool = False  # the embedding and the head are trained whole
    updates: dict[str, ModuleUpdate] = field(default_factory=dict)  # merged into those two as they load
    values: dict[str, Tensor] = field(default_factory=dict)  # by parameter name

    @property
    def also_trained(self) -> tuple[str, ...]:
        """The parameters of the base that are not frozen."""
        return ("wte.weight", "lm_head.weight", "lm_head.bias") if self.trains_vocabulary else ()

    @torch.no_grad()
    def fill(self, model: GPT, share_of: Callable[[Tensor, Tensor], Tensor] = lambda _, value: value) -> None:
        """`share_of(parameter, value)` gives the part of a value that a sharded parameter holds."""
        for name, value in self.values.items():
            parameter = model.get_parameter(name)
            parameter.copy_(share_of(parameter, value))


def load_unmerged(adapter: Adapter, placement: Placement, dtype: torch.dtype, **options: Any) -> GPT:
    """A model that computes what the adapter does, with only the adapter's parameters left to train."""
    method = method_of(adapter)
    start = start_from(adapter, method, {}, trains_vocabulary=False)
    build = methods.builder(method, start.settings, adapter.base.model_class)
    merged = start.updates if start.trains_vocabulary else {}
    base = adapter.trained_base()
    model = base.load(placement, dtype, build, vocab_size=start.vocab_size, updates=merged, **options)
    methods.reset_adapters(model.modules())
    methods.train_only_the_adapter(model, start.also_trained)
    for name in ("wte", "lm_head") if not merged else ():  # so that the base's own rows are there to switch back to
        module: Any = model.get_submodule(name)
        if update := start.updates.get(str(adapter.base.family.names[name])):
            start.values[f"{name}.lora_rows"] = update.apply("weight", module.weight.detach())[module.tokens]
    start.fill(model)
    return model


def method_of(adapter: Adapter) -> str:
    return "lora" if adapter.peft else adapter.settings["method"]


def check_method(adapter: Adapter, method: str) -> None:
    if method != (its := method_of(adapter)):
        merge = ", or first make a model of it with `litmodel merge_lora`" if adapter.peft else ""
        raise LitModelError(f"{adapter.source} is an adapter. Go on with it by `litmodel finetune_{its}`{merge}.")


def start_from(adapter: Adapter, method: str, given: dict[str, Any], trains_vocabulary: bool) -> Start:
    """`given` has the user's settings. The adapter's own take the place of those that were left at their default."""
    start = _from_peft(adapter, adapter.peft, trains_vocabulary) if adapter.peft else _from_ours(adapter, method)
    start.trains_vocabulary |= trains_vocabulary
    defaults = {each.name: each.default for each in fields(methods.module_of(method).Config)}
    for name, value in given.items():
        if value not in (defaults[name], start.settings.get(name, value)):
            clash = f"{adapter.source} has {name} {start.settings[name]}, and cannot go on with {value}"
            raise LitModelError(f"{clash}. Leave that out.")
    start.settings = given | start.settings
    return start


def _from_ours(adapter: Adapter, method: str) -> Start:
    settings, vocab_size = adapter.settings["settings"], adapter.settings["vocab_size"]
    with torch.device("meta"):
        build = methods.builder(method, settings, adapter.base.model_class)
        model = build(replace(adapter.base.config, vocab_size=vocab_size))
    values = adapter.own_tensors(model)
    return Start(settings, vocab_size, "wte.weight" in values, values=values)


def _from_peft(adapter: Adapter, peft: PeftSettings, trains_vocabulary: bool) -> Start:
    """PEFT gives each module a rank and a scale of its own, or none. We take the largest rank, and pad the others."""
    base = adapter.base
    updates, vocab_size = adapter.updates()
    wte, head = (str(base.family.names[name]) for name in ("wte", "lm_head"))
    of_vocabulary = {name: updates.pop(name) for name in (wte, head) if name in updates}
    tokens = sorted({token for update in of_vocabulary.values() for token in update.tokens or ()})
    only_rows = all(update.weight is None and update.A is None for update in of_vocabulary.values())
    if not trains_vocabulary and list(of_vocabulary) == [head] and of_vocabulary[head].is_plain:
        updates[head] = of_vocabulary.pop(head)
    else:
        trains_vocabulary |= not only_rows

    with torch.device("meta"):
        model = GPT(replace(base.config, vocab_size=vocab_size))
    mappings = [mapping for mapping in base.mappings(model) if mapping.theirs in updates]
    factors = _factors_by_part(model, mappings, updates, adapter)
    targets = {TARGETS[part] for _, part in factors}
    own_r, own_alpha = peft.rank_and_alpha("")
    r = max([own_r, *(len(A) for A, _ in factors.values())])
    scale = own_alpha / (math.sqrt(own_r) if peft.rslora else own_r)
    alpha = own_alpha if r == own_r else scale * (math.sqrt(r) if peft.rslora else r)
    settings: dict[str, Any] = {"lora_r": r, "lora_alpha": alpha, "lora_rslora": bool(peft.rslora)}
    settings |= {f"lora_{target}": target in targets for target in TARGETS.values()}
    settings |= {"lora_tokens": tokens} if tokens and not trains_vocabulary else {}

    values = {}
    generator = torch.Generator().manual_seed(0)
    for (module, part), (A, B) in factors.items():
        # A spare rank starts as a new one does: with a random A, and a B of zero.
        spare = torch.empty(r - len(A), A.size(1)).uniform_(-1, 1, generator=generator) * A.size(1) ** -0.5
        values[f"{module}.lora_A.{part}"] = torch.cat([A, spare])
        values[f"{module}.lora_B.{part}"] = F.pad(B / scale, (0, r - len(A)))
    return Start(settings, vocab_size, trains_vocabulary, of_vocabulary, values)


def _factors_by_part(
    model: GPT, mappings: list[WeightMapping], updates: dict[str, ModuleUpdate], adapter: Adapter
) -> dict[tuple[str, str], _Factors]:
    """By our module and its part. A module of theirs that is fused gives its A to each part that it writes to."""
    found = {}
    for mapping in mappings:
        update = updates[mapping.theirs]
        module: Any = model.get_submodule(mapping.ours)
        adaptable = isinstance(module, Linear) and module.parts.keys() <= TARGETS.keys()
        if not (adaptable and update.is_plain and update.A is not None and update.B is not None):
            kind = "DoRA" if update.magnitude is not None else "a change that finetune_lora does not train"
            way_out = "Make a model of it with `litmodel merge_lora`, and finetune that"
            raise LitModelError(f"Cannot go on with {adapter.source}: it has {kind} on {mapping.theirs}. {way_out}.")
        B = torch.zeros(module.out_features, len(update.A))
        B[mapping.rows] = update.scale * update.B.float()
        is_theirs = torch.zeros(module.out_features, dtype=torch.bool)
        is_theirs[mapping.rows] = True
        for part, rows in module.parts.items():
            used = B[rows].any(dim=0)
            if used.any() or (is_theirs[rows].any() and not B.any()):
                found[mapping.ours, part] = update.A.float()[used], B[rows][:, used]
    return found
