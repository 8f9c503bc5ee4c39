"""LoRA adapters in PEFT's format: their settings, what they do to each module of the base, and writing ours."""

import math
import re
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from litmodel import lora
from litmodel.checkpoint.hf_config import Settings
from litmodel.checkpoint.load import Checkpoint, is_tied
from litmodel.checkpoint.multimodal import OTHER_SENSES, is_multimodal, is_of_other_senses, outer_name, text_name
from litmodel.checkpoint.stacks import DOWN, GATE_UP, stack_lora, unstack_lora
from litmodel.checkpoint.trained_beside import QUANTIZE, QUANTIZE_HEAD, describe_base
from litmodel.checkpoint.updates import ModuleUpdate
from litmodel.checkpoint.weights import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WeightFiles,
    WeightMapping,
    tensors_of,
    write_tensors,
)
from litmodel.checkpoint.with_class import KEY, added_tensors, describe_class, record_in
from litmodel.errors import LitModelError
from litmodel.files import write_json
from litmodel.model import GPT, Embedding, Linear

# adapter_config.json: what it asks for, and what we refuse

ON_A_CLASS = "LORA_ON_A_MODEL_CLASS"  # a peft_type that PEFT refuses, as it would put the adapter on the stock model
_STACKED = (GATE_UP, DOWN, "gate.weight", "router.weight")  # the tensors of a mixture of experts
_READ = """peft_type task_type base_model_name_or_path revision r lora_alpha rank_pattern alpha_pattern use_rslora
    use_dora init_lora_weights target_modules exclude_modules layers_to_transform modules_to_save ensure_weight_tying
    trainable_token_indices peft_version auto_mapping lora_B_layout unsloth_fused_expert_lora"""
# These matter only in training, or show in the tensors.
_IGNORED = """inference_mode lora_dropout fan_in_fan_out bias lora_bias layers_pattern
    megatron_core qalora_group_size eva_config loftq_config runtime_config merge_weights modules_to_tie
    target_modules_to_tie"""
# PEFT's variants of LoRA that change the maths. Its newer ones are all named like these: use_... or ..._config
_LACKING = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication|target_parameters")
_KNOWN = frozenset(f"{_READ} {_IGNORED} {QUANTIZE} {QUANTIZE_HEAD}".split())
_HARMLESS_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # others change the base
_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")  # the last is often set by mistake, and changes no tensor


class PeftSettings:
    def __init__(self, settings: Settings, file: Path) -> None:
        if settings.get("peft_type") == ON_A_CLASS and record_in(settings, file):
            settings = settings | {"peft_type": "LORA", "format_version": None, KEY: None}
        _refuse_what_we_lack(settings, file)
        self.given = settings  # adapter_config.json
        self.base = settings.get("base_model_name_or_path")
        self.rslora = settings.get("use_rslora")
        self.dora = settings.get("use_dora")
        self.tied = settings.get("ensure_weight_tying")
        self._ranks = _patterns(settings, "rank_pattern", "r", file)
        self._alphas = _patterns(settings, "alpha_pattern", "lora_alpha", file)

    def rank_and_alpha(self, path: str) -> tuple[int, float]:
        r = next(value for pattern, value in self._ranks if pattern.fullmatch(path))
        alpha = next(value for pattern, value in self._alphas if pattern.fullmatch(path))
        return r, alpha

    def targets(self, path: str) -> bool:
        """Whether a module must have factors. Only a plain list says so for sure; otherwise the keys alone decide."""
        narrowed = self.given.get("exclude_modules") or self.given.get("layers_to_transform") is not None
        targets = self.given.get("target_modules")
        return not narrowed and isinstance(targets, list) and any(_ends_with(path, name) for name in targets)

    def stores_apart(self, path: str) -> bool:
        """Whether PEFT trained a copy of the module, which is tied to nothing."""
        return any(path.endswith(name) for name in self.given.get("modules_to_save") or ())

    def trainable_tokens(self, path: str, vocab_size: int) -> list[int]:
        tokens = self.given.get("trainable_token_indices")
        if isinstance(tokens, dict):
            tokens = next((ids for name, ids in tokens.items() if _ends_with(path, name)), None)
        if not isinstance(tokens, list) or not all(isinstance(t, int) and 0 <= t < vocab_size for t in tokens):
            raise LitModelError(f"its trainable_token_indices for {path} are not all among the {vocab_size} tokens")
        return tokens


def _refuse_what_we_lack(settings: Settings, file: Path) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise LitModelError(f"{file} has the peft_type {kind!r}, and litmodel runs only LORA. Run it with PEFT.")
    if (task := settings.get("task_type")) not in _TASKS:
        raise LitModelError(f"{file} has the task_type {task!r}. Give an adapter that generates text (CAUSAL_LM).")
    if (start := settings.get("init_lora_weights")) not in _HARMLESS_STARTS:
        raise LitModelError(
            f"{file} has init_lora_weights {start!r}, so it needs base weights that were changed to match. "
            "Have PEFT convert it to plain LoRA, or merge it there."
        )
    for key, value in settings.items():
        if key == "target_parameters" and all(str(name).endswith(_STACKED) for name in value or ()):
            continue  # how PEFT adapts a mixture of experts
        if value and key not in _KNOWN:
            if _LACKING.fullmatch(key):
                raise LitModelError(f"{file} sets {key}, which litmodel does not implement. Run or merge it with PEFT.")
            warnings.warn(f"{file} has {key}, which is no setting of PEFT's, and is ignored.", stacklevel=2)


def _patterns(settings: Settings, by_module: str, default: str, file: Path) -> list[tuple[re.Pattern[str], Any]]:
    """Rules for a number that may differ by module. The first that matches the end of a path wins."""
    try:
        given = [*(settings.get(by_module) or {}).items(), (".*", settings.get(default, 8))]
        rules = [(re.compile(rf"(.*\.)?({key})"), value) for key, value in given]
        valid = all(math.isfinite(value) and (value > 0 or default != "r") for _, value in rules)
    except (AttributeError, TypeError, re.error):
        valid = False
    if not valid:
        raise LitModelError(f"{file} has a malformed {default} or {by_module}. Mend it or download it again.")
    return rules


def _ends_with(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")


# Reading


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


def read_updates(settings: PeftSettings, files: WeightFiles, base: Checkpoint) -> tuple[dict[str, ModuleUpdate], int]:
    """The updates, by the checkpoint's names of modules, and the size of the vocabulary that they are for."""
    wte, head = (str(base.family.names[name]) for name in ("wte", "lm_head"))
    found, paths = {}, {}  # by the checkpoint's name of a module: its tensors, and the name that the settings use
    of_text = {path: tensors for path, tensors in _group(files).items() if not is_of_other_senses(path)}
    for name, path, tensors in unstack_lora(of_text, settings.given, base.family, base.config):
        name = text_name(name)
        name = head if name == "lm_head" else name  # transformers may rename the file's head
        found[name], paths[name] = tensors, path
    if not found:
        raise LitModelError("The adapter changes only the layers for images or sound, and litmodel runs only text.")
    whole = [found[name].get(role) for name in (wte, head) if name in paths for role in ("weight", "base_weight")]
    # Only these shapes say that the vocabulary was resized.
    vocab_size = next((len(w) for w in whole if w is not None and w.ndim == 2), base.config.vocab_size)

    # The files may hold a head of its own, whatever config.json says.
    tied = base.config.tie_embeddings and (wte in paths or head in paths) and base.stored_weights().tie_head()
    if tied and head in paths and "token_rows" in found.get(wte, {}):
        found[head].pop("token_rows", None)  # the embedding's again, which `_share` gives to the head

    with torch.device("meta"):
        model = GPT(replace(base.config, vocab_size=vocab_size))
    mapping_of = {mapping.theirs: mapping for mapping in base.mappings(model)}
    updates = {}
    try:
        for name, path in paths.items():
            if name not in mapping_of:
                raise LitModelError(f"it changes {path}, and the model has no such module")
            updates[name] = _update(path, found[name], mapping_of[name], model, settings)
        for name, mapping in mapping_of.items():
            is_linear = isinstance(model.get_submodule(mapping.ours), Linear)
            is_stacked = base.family.stacks.always and ".experts." in mapping.ours  # so PEFT had no such module
            if name not in paths and is_linear and not is_stacked and settings.targets(name):
                raise LitModelError(f"its target_modules cover the model's {name}, but it has no tensors for that")
    except LitModelError as error:
        trained_on = f"; it names {settings.base}" if settings.base else ""
        raise LitModelError(
            f"The adapter does not fit {base.source}: {error}. Give the base that it was trained on{trained_on}."
        ) from error

    if tied:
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


def _update(path: str, tensors: _Tensors, mapping: WeightMapping, model: GPT, settings: PeftSettings) -> ModuleUpdate:
    """Check one module's tensors against the model, and put them in our orientation."""
    module = model.get_submodule(mapping.ours)
    is_embedding = isinstance(module, Embedding)
    shapes = {kind: mapping.shape(tensor) for kind, tensor in tensors_of(module, ("weight", "bias")).items()}
    if "weight" not in shapes:
        raise LitModelError(f"it changes {path}, which has no weight")
    weight = shapes["weight"]
    shapes["weight"] = weight[::-1] if mapping.transposed else weight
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
        tensors["weight"] = mapping.orient(tensors["weight"])
    if "magnitude" in tensors:
        tensors["magnitude"] = tensors["magnitude"].unsqueeze(0 if is_embedding else 1)
    if is_embedding and "A" in tensors:  # an embedding's weight is the transpose of a linear layer's
        tensors["A"], tensors["B"] = tensors["B"].T, tensors["A"].T
    fields |= tensors
    return ModuleUpdate(**fields)


def _share(updates: dict[str, ModuleUpdate], wte: str, head: str, settings: PeftSettings, apart: set[str]) -> None:
    """On a tied base, give the embedding and the head those of each other's changes that PEFT lets them share.

    They share one weight and its trainable tokens, unless one is a copy in `modules_to_save`, and each has its own
    LoRA. With `ensure_weight_tying` they share everything.
    """
    if apart and not settings.tied:
        return
    fields = ["weight", "tokens", "token_rows"]
    for giver, taker in ((wte, head), (head, wte)):
        if giver in updates:
            given, taken = updates[giver], updates.get(taker, ModuleUpdate())
            shared = {name: getattr(given, name) for name in fields if getattr(taken, name) is None}
            if settings.tied and giver == wte and taken.A is None:
                shared |= {"A": given.A, "B": given.B, "scale": given.scale}
            if any(value is not None for value in shared.values()):
                updates[taker] = replace(taken, **shared)


# Writing


def write_peft(model: lora.GPT, base: Checkpoint, whole: list[str], folder: Path) -> None:
    """`whole` names those of our modules that are stored in full, as PEFT's `modules_to_save`."""
    config = model.config
    tensors: dict[str, Tensor] = {}
    ranks: dict[str, int] = {}  # for each of their modules; 0 if it has no factors
    factors: dict[str, tuple[Tensor, Tensor]] = {}
    saved, with_rows = [], []
    for mapping in base.mappings(model):
        module = model.get_submodule(mapping.ours)
        # `transformers` calls the head lm_head, whatever the files say.
        name = "lm_head" if mapping.ours == "lm_head" else mapping.theirs
        ranks[name] = 0
        if mapping.ours in whole:
            saved.append(name)
            tensors |= {f"{name}.{kind}": each.float() for kind, each in tensors_of(module, mapping.kinds).items()}
            if isinstance(module, lora.Linear):  # PEFT cannot both store a module and adapt it
                tensors[f"{name}.weight"] = lora.merged_weight(module.weight, *module.factors(), module.scale)
        elif isinstance(module, lora.Embedding) or (isinstance(module, lora.Head) and not config.tie_embeddings):
            with_rows.append(name.rpartition(".")[2])
            tensors[f"{name}.token_adapter.trainable_tokens_delta"] = module.lora_rows.float()  # not a difference
        elif isinstance(module, lora.Linear):
            A, B = _factors(module, mapping, config.lora_r)
            if len(A):
                factors[name] = A, B

    stacked = stack_lora(factors, base.family, config) if base.family.stacks.always else {}
    for name, (A, B) in (factors | stacked).items():
        tensors |= {f"{name}.lora_A.weight": A.float(), f"{name}.lora_B.weight": B.float()}
    ranks |= {name: len(A) for name, (A, _) in factors.items()}
    targets = _target_names(ranks)
    parameters = {f"experts.{GATE_UP}": 2 * config.lora_r, f"experts.{DOWN}": config.lora_r} if stacked else {}
    if not (targets or parameters):
        raise LitModelError("PEFT's format cannot hold LoRA on a trained head alone. Adapt another layer too.")
    # A layer that is fused in the checkpoint holds several of our rank-r changes; its alpha grows to keep the scale.
    fused = {name: rank for name, rank in (targets | parameters).items() if rank != config.lora_r}
    rslora, alpha = config.lora_rslora, config.lora_alpha
    adapts_experts = config.n_expert > 0 and config.lora_mlp
    if rslora and adapts_experts and not stacked:
        # PEFT fuses each expert's gate and up as it loads, and doubles both r and alpha. That keeps the scale only of
        # plain LoRA, so the same scale is written in its terms.
        rslora, alpha = False, alpha * math.sqrt(config.lora_r)
    growth = math.sqrt if rslora else float
    settings: Settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **describe_base(base),
        "inference_mode": True,
        "r": config.lora_r,
        "lora_alpha": alpha,
        "lora_dropout": 0.0 if adapts_experts else config.lora_dropout,  # PEFT has none for experts
        "use_rslora": rslora,
        "target_modules": list(targets),
        "rank_pattern": fused,
        "alpha_pattern": {name: alpha * growth(rank / config.lora_r) for name, rank in fused.items()},
        "fan_in_fan_out": base.family.transposed,
        "bias": "none",
        "modules_to_save": [name.rpartition(".")[2] for name in saved] or None,
    }
    if parameters:
        settings["target_parameters"] = list(parameters)
    if is_multimodal(base.settings):
        # Its other layers have the same last names. And on the text model alone, whose paths differ, PEFT would find
        # none of our tensors and only warn. With those paths excluded, it refuses.
        settings["exclude_modules"] = rf"{OTHER_SENSES}|model\.layers\..*"
    if with_rows:  # a plain list means the embedding, and with it a tied head
        by_module = dict.fromkeys(with_rows, config.lora_tokens)
        settings["trainable_token_indices"] = config.lora_tokens if config.tie_embeddings else by_module
    # PEFT ties by rebuilding the head from the embedding, which would lose a bias or a LoRA of the head's own.
    if saved and is_tied(model) and not (config.lora_head or config.lm_head_bias):
        settings["ensure_weight_tying"] = True
    if base.model_class:
        settings |= {"peft_type": ON_A_CLASS} | describe_class(base.model_class, model)
    write_json(folder / ADAPTER_CONFIG, settings)
    # Copies, as a file cannot hold one tensor under two names.
    copies = {
        f"base_model.model.{outer_name(name, base.settings)}": tensor.to("cpu", copy=True)
        for name, tensor in tensors.items()
    }
    write_tensors(folder / ADAPTER_WEIGHTS, copies | added_tensors(base.model_class, model))


def _factors(module: lora.Linear, mapping: WeightMapping, r: int) -> tuple[Tensor, Tensor]:
    """The A and B of one of their modules: its rows of B, and only those ranks that write to them."""
    A, B = module.factors()
    is_theirs = torch.zeros(module.out_features, dtype=torch.bool)
    is_theirs[mapping.rows] = True
    used = torch.stack([is_theirs[module.parts[part]].any() for part in module.lora_A]).repeat_interleave(r)
    return A[used], B[mapping.rows][:, used]


def _target_names(ranks: dict[str, int]) -> dict[str, int]:
    """A name for each kind of adapted module, and its rank.

    PEFT matches the end of a path. The last word will do, unless a module that is adapted otherwise shares it.
    """

    def endings(name: str) -> tuple[str, ...]:
        """Its last word, its path within its block, and that path with the block's number."""
        return name.rpartition(".")[2], re.sub(r"^.*?\.\d+\.", "", name), re.sub(r"^.*?\.(?=\d+\.)", "", name)

    ranks_by_ending = defaultdict(set)
    for name, rank in ranks.items():
        for ending in endings(name):
            ranks_by_ending[ending].add(rank)
    targets = {}
    for name, rank in ranks.items():
        if rank:
            shortest = next((each for each in endings(name) if len(ranks_by_ending[each]) == 1), name)
            targets[shortest] = rank
    return targets
