"""Read a PEFT LoRA adapter into one Update for each module of the base that it changes."""

import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from litmodel.checkpoint.experts import unstack_lora
from litmodel.checkpoint.files import WeightFiles
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.names import Link, links, tensors_of
from litmodel.checkpoint.peft_settings import PeftSettings
from litmodel.checkpoint.update import Update
from litmodel.errors import LitModelError
from litmodel.model import GPT, Embedding, Linear

# How a key ends -> what its tensor is. The first that matches wins. "base_" marks a copy of the base's own tensor.
_ROLES = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_B.bias": "B_bias",
    "lora_embedding_A": "A",
    "lora_embedding_B": "B",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "token_adapter.trainable_tokens_delta": "token_rows",
    "token_adapter.base_layer.weight": "base_weight",
    "base_layer.weight": "base_weight",
    "base_layer.bias": "base_bias",
    "weight": "weight",
    "bias": "bias",
}
_Tensors = dict[str, Tensor]  # one module's, by role


def read_updates(settings: PeftSettings, files: WeightFiles, base: Checkpoint) -> tuple[dict[str, Update], int]:
    """The updates, by the checkpoint's names of modules, and the size of the vocabulary that they are for."""
    wte, head = (str(base.family.names[name]) for name in ("wte", "lm_head"))
    found, paths = {}, {}  # by the checkpoint's name of a module: its tensors, and the name that the settings use
    for stored_as, stored in _group(files).items():
        for name, path, tensors in unstack_lora(stored_as, stored, base.family, base.config):
            name = head if name == "lm_head" else name  # transformers may rename the file's head
            found[name], paths[name] = tensors, path
    whole = [found[name].get(role) for name in (wte, head) if name in paths for role in ("weight", "base_weight")]
    # Only these shapes say that the vocabulary was resized.
    vocab_size = next((len(w) for w in whole if w is not None and w.ndim == 2), base.config.vocab_size)

    if base.config.tie_embeddings and head in paths and "token_rows" in found.get(wte, {}):
        found[head].pop("token_rows", None)  # the embedding's again, which `_share` gives to the head

    with torch.device("meta"):
        model = GPT(replace(base.config, vocab_size=vocab_size))
    link_of = {link.theirs: link for link in links(base.family, model)}
    updates = {}
    try:
        for name, path in paths.items():
            if name not in link_of:
                raise LitModelError(f"it changes {path}, and the model has no such module")
            updates[name] = _update(path, found[name], link_of[name], model, settings)
        for name, link in link_of.items():
            if name not in paths and isinstance(model.get_submodule(link.ours), Linear) and settings.targets(name):
                raise LitModelError(f"its target_modules cover the model's {name}, but it has no tensors for that")
    except LitModelError as error:
        trained_on = f"; it names {settings.base}" if settings.base else ""
        raise LitModelError(
            f"The adapter does not fit {base.source}: {error}. Give the base that it was trained on{trained_on}."
        ) from error

    if base.config.tie_embeddings:
        _share(updates, wte, head, settings, {name for name, path in paths.items() if settings.stores_apart(path)})
    return updates, vocab_size


def _group(files: WeightFiles) -> dict[str, _Tensors]:
    """Their module's path -> its tensors. Every key in the file gets a place, or is refused."""
    found: dict[str, _Tensors] = {}
    # Older files keep a wrapper's own keys. The trained copy is read last, so it replaces the original beside it.
    for key in sorted(files.shapes, key=lambda key: (".modules_to_save." in key, ".original_module." not in key)):
        plain = re.sub(r"\.(modules_to_save|original_module|default)(?=\.|$)", "", key)
        ending = next((ending for ending in _ROLES if plain.endswith("." + ending)), None)
        if ending is None or not files.dtype(key).is_floating_point:
            raise LitModelError(f"{files.file(key)} holds {key}, a kind of tensor that litmodel does not implement.")
        path = plain.removeprefix("base_model.model.").removesuffix("." + ending)
        found.setdefault(path, {})[_ROLES[ending]] = files.read(key)
    if not found:
        raise LitModelError("The adapter's file holds no tensors, so it would change nothing. Save it again.")
    return found


def _update(path: str, tensors: _Tensors, link: Link, model: GPT, settings: PeftSettings) -> Update:
    """Check one module's tensors against the model, and put them in our orientation."""
    module = model.get_submodule(link.ours)
    is_embedding = isinstance(module, Embedding)
    shapes = {kind: link.shape(tensor) for kind, tensor in tensors_of(module).items()}
    weight = shapes["weight"]
    shapes["weight"] = weight[::-1] if link.transposed else weight
    shapes |= {f"base_{kind}": shape for kind, shape in shapes.items()}

    fields: dict[str, Any] = {}
    needed: dict[str, tuple[int, ...]] = {}
    if len(weight) == 2 and not tensors.keys().isdisjoint(("A", "B", "B_bias", "magnitude")):
        r, alpha = settings.rank_and_alpha(path)
        fields["scale"] = alpha / (math.sqrt(r) if settings.rslora else r)
        n_out, n_in = weight[::-1] if is_embedding else weight
        needed = {"A": (r, n_in), "B": (n_out, r)} | ({"magnitude": (n_out,)} if settings.dora else {})
        shapes["B_bias"] = (n_out,)
    if "token_rows" in tensors:
        fields["tokens"] = settings.trainable_tokens(path, weight[0])
        needed["token_rows"] = (len(fields["tokens"]), *weight[1:])
    for role in needed | tensors:
        stored, wanted = tuple(tensors[role].shape) if role in tensors else None, (shapes | needed).get(role)
        if stored != wanted:
            raise LitModelError(f"the {role} of {path} is {stored or 'absent'}, and should be {wanted or 'absent'}")

    for kind in ("weight", "bias"):
        if (original := tensors.pop(f"base_{kind}", None)) is not None:
            tensors.setdefault(kind, original)
    if "weight" in tensors:
        tensors["weight"] = link.turn(tensors["weight"])
    if "magnitude" in tensors:
        tensors["magnitude"] = tensors["magnitude"].unsqueeze(0 if is_embedding else 1)
    if is_embedding and "A" in tensors:  # an embedding's weight is the transpose of a linear layer's
        tensors["A"], tensors["B"] = tensors["B"].T, tensors["A"].T
    fields |= tensors
    return Update(**fields)


def _share(updates: dict[str, Update], wte: str, head: str, settings: PeftSettings, apart: set[str]) -> None:
    """On a tied base, give the embedding and the head those of each other's changes that PEFT lets them share.

    They share one weight and its trainable tokens, unless one is a copy in `modules_to_save`, and each has its own
    LoRA. With `ensure_weight_tying` they share everything.
    """
    if apart and not settings.tied:
        return
    fields = ["weight", "tokens", "token_rows"]
    for giver, taker in ((wte, head), (head, wte)):
        if giver in updates:
            given, taken = updates[giver], updates.get(taker, Update())
            shared = {name: getattr(given, name) for name in fields if getattr(taken, name) is None}
            if settings.tied and giver == wte and taken.A is None:
                shared |= {"A": given.A, "B": given.B, "scale": given.scale}
            if any(value is not None for value in shared.values()):
                updates[taker] = replace(taken, **shared)
