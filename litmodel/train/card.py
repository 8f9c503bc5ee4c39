"""The model card of a result: the README.md that the Hub shows. It is for handing on, so it has no row of the data."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCardData

from litmodel.checkpoint.elsewhere import lines_for_transformers
from litmodel.checkpoint.load import Checkpoint
from litmodel.checkpoint.weights import ADAPTER_CONFIG
from litmodel.checkpoint.with_class import record_in
from litmodel.errors import LitModelError
from litmodel.files import read_json
from litmodel.scoring.intervals import with_interval
from litmodel.train.batches import Schedule
from litmodel.train.health import History
from litmodel.train.records import by_flag
from litmodel.train.settings import RunArgs

CARD_FILE = "README.md"


@dataclass(frozen=True)
class Card:
    base: Checkpoint | None  # None for a model that starts from random weights
    run: RunArgs
    schedule: Schedule
    settings: dict[str, Any]  # those of the method and the objective
    data: dict[str, dict[str, Any]]  # figures, for training and for validation
    dtype: torch.dtype
    vocab_size: int
    main_metric: str = "loss"
    metric: str | None = None  # the name of --eval.metric

    def scores(self, history: History, steps: dict[str, int | None]) -> list[list[str]]:
        """A table with a column for the base, and one for each of these named steps. Empty if none was validated."""
        columns = {"base" if self.base else "untrained": 0}
        columns |= {f"{name} (step {step})": step for name, step in steps.items() if step}
        columns = {name: step for name, step in columns.items() if step in history.val_losses}
        lines = [["", *columns], [self.main_metric, *(f"{history.val_losses[step]:.4f}" for step in columns.values())]]
        if self.metric:
            scores = [history.val_scores[step] for step in columns.values()]
            lines.insert(1, [self.metric, *(with_interval(score.mean, score.interval) for score in scores)])
        return lines if columns else []

    def text(self, result: Path, history: History, step: int) -> str:
        """For a result that has all its other files."""
        adapter = read_json(result / ADAPTER_CONFIG, optional=True)
        name = self.base.name if self.base else ""
        is_on_hub = name.count("/") == 1 and not Path(name).is_absolute()
        name = Path(name).name if Path(name).is_absolute() else name
        about = ModelCardData(
            base_model=name if is_on_hub else None,
            library_name="peft" if adapter.get("peft_type") == "LORA" else None,
            pipeline_tag="text-generation",
            tags=["litmodel"],
        )
        title = f"{'An adapter for' if adapter else 'Trained from'} {name}" if name else "Trained from random weights"
        parts = [f"---\n{about.to_yaml()}\n---", f"# {title}"]
        parts.append(f"Made with litmodel. These are the weights after step {step} of {self.schedule.steps}.")
        if scores := self.scores(history, {"this model": step}):
            parts += ["## Scores", self._about_scores(), _table(scores)]
        figures = list(next(iter(self.data.values())))
        data = [[split, *(_cell(summary[each]) for each in figures)] for split, summary in self.data.items()]
        parts += ["## Data", _table([["", *figures], *data])]
        settings = [[key, _cell(value)] for key, value in self._all_settings().items() if value is not None]
        parts += ["## Settings", _table([["Setting", "Value"], *settings])]
        return "\n\n".join([*parts, "## Use", *self._how_to_load(result, adapter)]) + "\n"

    def _about_scores(self) -> str:
        about = "On the rows that were held out for validation."
        if self.metric:
            about += " Replies are greedy, and brackets hold 95% intervals."
        return f"{about} A model that is chosen by these rows scores a little higher on them than on new ones."

    def _all_settings(self) -> dict[str, Any]:
        """Those that change the weights. How the work was divided, logged and saved does not."""
        run, schedule = self.run, self.schedule
        train = {"global_batch_size": schedule.batch_size, "lr": schedule.peak_lr, "lr_warmup_steps": schedule.warmup}
        train |= {name: getattr(run.train, name) for name in ("weight_decay", "max_norm", "max_seq_length")}
        settings = self.settings | {f"train.{name}": value for name, value in train.items()}
        settings |= {"revision": self.base and self.base.revision, "seed": run.seed, "precision": run.precision}
        choices = {each.option: each.as_setting() for each in (run.optimizer, run.lr_scheduler) if each}
        for name, value in by_flag(choices).items():
            settings[name] = Path(value).name if isinstance(value, str) and ".py:" in value else value
        return settings

    def _how_to_load(self, result: Path, adapter_settings: dict[str, Any]) -> list[str]:
        record = record_in(adapter_settings or read_json(result / "config.json"), result)
        own = f', model_class="FILE.py:{record["name"]}"' if record else ""
        here = f'from litmodel import LLM\n\nllm = LLM.load("."{own})\nprint(llm.generate("Hello").text)'
        parts = ['Run these in this folder, or put its path or its Hub id in place of ".".', f"```python\n{here}\n```"]
        with suppress(LitModelError):  # the base's files may be gone by now, which must not cost the result
            if lines := lines_for_transformers(result, self.base, self.dtype, self.vocab_size, shown_as=Path()):
                parts += [lines[0], "\n".join(["```python", *lines[1:], "```"])]
        return parts


def _cell(value: Any) -> str:
    """On one line, and in a code span unless it is a number, so that Markdown leaves it as it is."""
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " * ("`" in text)
    return f"{fence}{gap}{text}{gap}{fence}".replace("|", r"\|")


def _table(lines: list[list[str]]) -> str:
    header, *rows = lines
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *rows])
