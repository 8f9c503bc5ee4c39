"""What a model's generation_config.json asks for: the tokens that end a reply, and how to sample."""

import warnings
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from litmodel.checkpoint.files import read_json, write_json
from litmodel.checkpoint.settings import Settings
from litmodel.errors import LitModelError
from litmodel.sampling import SamplingParams

_FILTERS = ("top_k", "top_p", "min_p")
# What else changes the text in `transformers`, each with the value that turns it off.
_LACKING = dict.fromkeys(
    ("no_repeat_ngram_size", "min_length", "min_new_tokens", "bad_words_ids", "suppress_tokens"), 0
)
_LACKING |= {"begin_suppress_tokens": 0, "sequence_bias": 0, "penalty_alpha": 0, "typical_p": 1}


@dataclass(frozen=True)
class GenerationDefaults:
    settings: Settings

    @staticmethod
    def read(folder: Path, model_settings: Settings) -> "GenerationDefaults":
        file = folder / "generation_config.json"
        given = {key: value for key, value in (read_json(file) if file.exists() else {}).items() if value is not None}
        settings = {"eos_token_id": model_settings.get("eos_token_id")} | given
        ids = settings["eos_token_id"]
        if ids is not None and not all(type(id_) is int for id_ in (ids if isinstance(ids, list) else [ids])):
            where = file if "eos_token_id" in given else "config.json"
            raise LitModelError(f"eos_token_id in {where} must be a token id or a list of them, not {ids!r}.")
        if lacking := [name for name, off in _LACKING.items() if given.get(name) and given[name] != off]:
            warnings.warn(f"{file.name} sets {', '.join(lacking)}, which litmodel does not apply.", stacklevel=2)
        return GenerationDefaults(settings)

    def write(self, folder: Path, eos_id: int | None) -> None:
        """`transformers` stops only on the ids in this file, so the tokenizer's `eos_id` joins them."""
        ids = sorted(self.eos_ids if eos_id is None else self.eos_ids | {eos_id})
        settings = {key: value for key, value in self.settings.items() if key != "_from_model_config"}
        write_json(
            folder / "generation_config.json", settings | {"eos_token_id": ids[0] if len(ids) == 1 else ids or None}
        )

    @property
    def eos_ids(self) -> set[int]:
        ids = self.settings.get("eos_token_id")
        return set() if ids is None else {ids} if isinstance(ids, int) else set(ids)

    def params(self, options: dict[str, Any]) -> SamplingParams:
        """The user's options, with those that are missing or None taken from the model.

        As in `transformers`, a model that does not ask for sampling is greedy. Giving a temperature or a filter asks.
        """
        known = [field.name for field in fields(SamplingParams)]
        if unknown := [name for name in options if name not in known]:
            raise LitModelError(f"{unknown[0]!r} is not a sampling option. The options are: {', '.join(known)}.")
        given = {name: value for name, value in options.items() if value is not None}
        names = ("max_new_tokens", "temperature", "repetition_penalty", "length_penalty", *_FILTERS)
        defaults = {name: self.settings[name] for name in names if name in self.settings}
        defaults["stop"] = self.settings.get("stop_strings")
        if not any(name in given for name in ("temperature", *_FILTERS)):  # how to choose is left to the model
            defaults |= {} if self.settings.get("do_sample") else {"temperature": 0.0}
            defaults["num_beams"] = self.settings.get("num_beams", 1)
        params = SamplingParams(**defaults | given)
        if params.num_beams > 1 and given.get("temperature"):
            raise LitModelError("Beam search does not sample. Leave temperature unset or 0, or num_beams at 1.")
        return params
