"""PEFT's adapter_config.json: what it asks for, and what we refuse."""

import math
import re
from pathlib import Path
from typing import Any

from litmodel.checkpoint.experts import STACKED
from litmodel.checkpoint.settings import Settings
from litmodel.errors import LitModelError

_READ = """peft_type task_type base_model_name_or_path revision r lora_alpha rank_pattern alpha_pattern use_rslora
    use_dora init_lora_weights target_modules exclude_modules layers_to_transform modules_to_save ensure_weight_tying
    trainable_token_indices"""
# These matter only in training, or show in the tensors. Any other setting that is on may change the maths.
_IGNORED = """auto_mapping peft_version inference_mode lora_dropout fan_in_fan_out bias lora_bias layers_pattern
    megatron_core qalora_group_size eva_config loftq_config runtime_config merge_weights modules_to_tie
    target_modules_to_tie"""
_KNOWN = frozenset(f"{_READ} {_IGNORED}".split())
_HARMLESS_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights
_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")  # the last is often set by mistake, and changes no tensor


class PeftSettings:
    def __init__(self, settings: Settings, file: Path) -> None:
        _refuse_what_we_lack(settings, file)
        self._settings = settings
        self.base = settings.get("base_model_name_or_path")
        self.rslora, self.dora, self.tied = map(settings.get, ("use_rslora", "use_dora", "ensure_weight_tying"))
        self._ranks = _patterns(settings, "rank_pattern", "r", file)
        self._alphas = _patterns(settings, "alpha_pattern", "lora_alpha", file)

    def rank_and_alpha(self, path: str) -> tuple[int, float]:
        r, alpha = (next(value for key, value in rules if key.fullmatch(path)) for rules in (self._ranks, self._alphas))
        return r, alpha

    def targets(self, path: str) -> bool:
        """Whether a module must have factors. Only a plain list says so for sure; otherwise the keys alone decide."""
        narrowed = self._settings.get("exclude_modules") or self._settings.get("layers_to_transform") is not None
        targets = self._settings.get("target_modules")
        return not narrowed and isinstance(targets, list) and any(_ends_with(path, name) for name in targets)

    def stores_apart(self, path: str) -> bool:
        """Whether PEFT trained a copy of the module, which is tied to nothing."""
        return any(path.endswith(name) for name in self._settings.get("modules_to_save") or ())

    def trainable_tokens(self, path: str, vocab_size: int) -> list[int]:
        tokens = self._settings.get("trainable_token_indices")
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
        if key == "target_parameters" and all(str(name).endswith(STACKED) for name in value or ()):
            continue  # how PEFT adapts a mixture of experts
        if value and key not in _KNOWN:
            raise LitModelError(f"{file} sets {key}, which litmodel does not implement. Run or merge it with PEFT.")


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
