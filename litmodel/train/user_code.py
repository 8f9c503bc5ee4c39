"""The user's own code in a run, such as a reward or a model's class: the thing itself, or FILE.py:NAME."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.with_class import resumed_from
from litmodel.errors import LitModelError
from litmodel.files import name_of
from litmodel.train.distributed import say
from litmodel.train.settings import RunArgs
from litmodel.train.state import SavedState


def reference_to(given: Any) -> str:
    """For settings.yaml. A function from Python is only named, as running its file again might do anything."""
    if callable(given):
        return f"<the Python {'class' if isinstance(given, type) else 'function'} {name_of(given)}>"
    file, _, name = given.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{name}"


def class_for_run(base: Checkpoint, run: RunArgs, resumed: SavedState | None, is_saved: bool) -> Checkpoint:
    """Its class starts from the run's seed, or as it was in the checkpoint. `is_saved` if the model has its values."""
    own = resumed_from(resumed.folder, base.model_class) if resumed else base.model_class
    if own is None:
        return base
    if run.strategy == "fsdp":
        for name, parameter in own.build(replace(base.config)).named_parameters():
            if parameter.ndim == 0:
                raise LitModelError(f"FSDP cannot shard {name}, which has no dimensions. Give it the shape (1,).")
    say(own.summary(is_saved or resumed is not None))
    return replace(base, model_class=replace(own, seed=run.seed))


def class_options(given: Any, base: Checkpoint) -> dict[str, Any]:
    """For settings.yaml."""
    if base.model_class is None:
        return {}
    return {"model_class": reference_to(given), "model_config": base.model_class.own_settings(base.config)}
