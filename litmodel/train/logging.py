"""What a run shows on stderr and writes to its logs."""

import math
import platform
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger
from lightning.fabric.utilities.throughput import get_available_flops
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from litmodel.engine.fast_generate import fast_generate as generate
from litmodel.engine.request import RequestState
from litmodel.errors import LitModelError
from litmodel.files import CannotWrite, writing
from litmodel.logprobs import Example
from litmodel.model import GPT, Linear
from litmodel.ops.dispatch import OPS
from litmodel.sampling import SamplingParams
from litmodel.text_table import aligned
from litmodel.train import records
from litmodel.train.batches import Schedule
from litmodel.train.distributed import is_first_process, is_sharded, say
from litmodel.train.objectives import SFT
from litmodel.train.out_dir import OutDir
from litmodel.train.settings import RunArgs

_peak_flops = cache(get_available_flops)
_FEWEST_STEPS = 10  # by which to judge a run


class Log:
    """Shows each loss, and logs it. Inside `with`, a terminal has a live bar, and a file gets twenty lines."""

    def __init__(
        self, fabric: Fabric, model: GPT, objective: SFT, run: RunArgs, schedule: Schedule, out: OutDir
    ) -> None:
        self._fabric, self._model, self._objective = fabric, model, objective
        self._run, self._out, self._steps = run, out, schedule.steps
        self._main_metric, self._history = objective.main_metric, out.history
        n_trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self._kernels: dict[str, Counter[str]] = defaultdict(Counter)  # calls in the steps, by operation and back end
        self._table: records.Table | None = None
        self._loggers: list[Any] = []
        if fabric.is_global_zero:
            n_done = len(out.history.losses)
            earlier = records.read_record(out.path).get("starts", [])
            start = _describe_start(fabric, n_done) | {"kernels": self._kernels}
            self._record = {"trained_parameters": n_trained, "starts": [*earlier, start]}
            with writing(out.logs):
                self._table = records.Table(out.path, n_done)
                self._loggers = _make_loggers(run.logger_name, out.logs, n_done)
            self._write_record()
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False, quiet=not is_first_process())
        self._bar = Progress(
            *(TextColumn("step"), MofNCompleteColumn(), BarColumn()),
            *(TextColumn("{task.description}"), TimeRemainingColumn(), TextColumn("left")),
            console=self._console,
            disable=not self._console.is_terminal,
            speed_estimate_period=600,
            refresh_per_second=2,
        )
        say(f"Training {n_trained:,} parameters: {schedule.steps} steps of {schedule.batch_size} rows")

    def __enter__(self) -> None:
        self._task = self._bar.add_task("", total=self._steps, completed=len(self._history.losses))
        self._bar.start()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        # If the run has failed, its own error is the one to report.
        with suppress(CannotWrite) if failure else nullcontext():
            self._write_record()
        for logger in self._loggers:
            with suppress(CannotWrite) if failure else nullcontext(), _writing_to(logger):
                logger.finalize("failed" if failure else "finished")
                if finish := getattr(logger.experiment, "finish", None):  # W&B's run outlives its logger
                    finish(exit_code=1 if failure else 0)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Around a step: how long it takes, and which kernels run in it."""
        before = {op: op.calls.copy() for op in OPS.values()}
        started = time.perf_counter()
        yield
        self._seconds = time.perf_counter() - started
        is_first = not self._kernels
        for op in OPS.values():
            if calls := op.calls - before.get(op, Counter()):
                self._kernels[op.name] += calls
        if is_first:  # so that a run that is killed before its first checkpoint has them too
            self._write_record()

    def step(self, step: int, metrics: dict[str, Any], lr: float, batch: list[Example]) -> None:
        lengths = [len(ids) - 1 for ids, _ in batch]  # a row's last token is only a target
        rate = sum(lengths) / self._seconds
        self._history.count(sum(lengths), self._seconds)
        numbers = {name: value for name, value in metrics.items() if name != "sample"}
        logged = numbers | {"lr": lr, "tokens_per_second": rate}
        shown = "".join(f"{name} {value:.3f}  " for name, value in numbers.items() if "/" not in name)
        shown += f"{rate:,.0f} tok/s"
        if mfu := _utilisation(self._fabric, self._model, self._objective, lengths, self._seconds):
            logged["mfu"] = mfu
            shown += f"  MFU {mfu:.0%}"
        self._write(step, logged)
        self._bar.update(self._task, completed=step, description=shown)
        if step == _FEWEST_STEPS < self._steps and not self._history.has_learned:
            self._console.print(f"Nothing has been learned so far. {self._history.why_idle()}.", soft_wrap=True)
        if step % math.ceil(self._steps / 20):
            return
        if not self._console.is_terminal:
            if left := self._bar.tasks[0].time_remaining:
                shown += f"  {left // 60:.0f}:{left % 60:02.0f} left"
            self._console.print(f"step {step}/{self._steps}  {shown}", soft_wrap=True)
        if "sample" in metrics:
            text = metrics["sample"]
            self._console.print(f"  sample: {text[:200]!r}{' ...' * (len(text) > 200)}", soft_wrap=True)

    def validation(self, step: int) -> None:
        values = {self._main_metric: self._history.val_losses[step]}
        shown = f"{self._main_metric} {values[self._main_metric]:.4f}"
        if (score := self._history.val_scores.get(step)) and (metric := self._out.card.metric):
            values[metric] = score.mean
            shown += f", {metric} {score.mean:.3f}"
            if score.n_cut_short:
                shown += f" ({score.n_cut_short:,} replies cut short by --eval.max_new_tokens)"
        self._write(step, {f"val_{name}": value for name, value in values.items()})
        self._console.print(f"step {step}: validation {shown}", soft_wrap=True)

    def flush(self) -> None:
        if self._table:
            self._table.sync()
        self._write_record()
        for logger in self._loggers:
            with _writing_to(logger):
                logger.save()

    def summary(self) -> None:
        history, name = self._history, self._main_metric
        say(_curve(f"Training {name}", history.losses))
        if history.idle_steps:
            say(f"Some steps taught nothing. {history.why_idle()}.")
        if len(history.losses) < self._steps:
            n_stale = f"{self._run.eval.patience} validations brought no new best"
            say(f"Stopped early, after step {len(history.losses)} of {self._steps}: {n_stale}.")
        if len(history.val_losses) > 1 and 0 in history.val_losses:
            before, *_, after = history.val_losses.values()
            say(f"Validation {name}: {before:.4f} before, {after:.4f} after")
            measured = f"validation {name}"
        elif len(history.losses) >= _FEWEST_STEPS:
            fifth = len(history.losses) // 5
            before, after = fmean(history.losses[:fifth]), fmean(history.losses[-fifth:])
            measured = f"training {name}"
        else:
            return
        if not (after < before if name == "loss" else after > before):
            say(f"The {measured} did not improve, so the result may be no better than the model that it started from.")

    def scores(self) -> None:
        """The base beside best/ and final/."""
        history = self._history
        if lines := self._out.card.scores(history, {"best": history.best_step, "final": len(history.losses)}):
            say(f"\nOn the held-out rows:\n{aligned(lines)}")
        if history.best_step in history.val_scores and 0 in history.val_scores:
            base, best = (history.val_scores[step].mean for step in (0, history.best_step or 0))
            if best <= base:
                say(f"The {self._out.card.metric} did not improve on that of the model that the run started from.")

    def _write(self, step: int, metrics: dict[str, float]) -> None:
        history = self._history
        if history.tokens is not None and history.seconds is not None:
            metrics = {"tokens": history.tokens, "seconds": history.seconds} | metrics
        if self._table:
            self._table.add({"step": step} | metrics)
        for logger in self._loggers:
            with _writing_to(logger):
                logger.log_metrics(metrics, step=step)

    def _write_record(self) -> None:
        if self._fabric.is_global_zero:
            records.write_record(self._out.path, self._record)

    def show_answer(self, prompt: list[int], when: str) -> None:
        """Show what the model makes of one row's prompt."""
        model, fabric, tokenizer = self._model, self._fabric, self._out.tokenizer
        length = min(self._run.eval.max_new_tokens, model.config.block_size - len(prompt))
        if length == 0 or not fabric.is_global_zero or is_sharded(fabric):
            return
        params = SamplingParams(max_new_tokens=length, temperature=0)
        eos_ids = self._out.base.generation_defaults().eos_ids | tokenizer.stop_ids
        text = "".join(RequestState(prompt, params, tokenizer, eos_ids).follow(generate(model.eval(), prompt, params)))
        shown = " ".join(tokenizer.decode(prompt).split())
        say(f"\nPrompt: {shown if len(shown) < 110 else '... ' + shown[-105:]}\nAnswer {when}: {text.strip()}\n")


def _describe_start(fabric: Fabric, n_done: int) -> dict[str, Any]:
    """What a run begins with, or resumes with."""
    versions = {"python": platform.python_version()}
    for package in ("litmodel", "torch", "triton", "lightning"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "after_step": n_done,
        "git": records.commits(),
        "versions": versions,
        "device": torch.cuda.get_device_name(fabric.device) if fabric.device.type == "cuda" else fabric.device.type,
        "processes": fabric.world_size,
    }


def _make_loggers(name: str, folder: Path, n_done: int) -> list[Any]:
    loggers: list[Any] = []
    if name == "tensorboard":
        taken_again = n_done + 1 if n_done else None  # it hides what was logged of these steps before
        loggers.append(TensorBoardLogger(folder, name="tensorboard", version="", purge_step=taken_again))
    if name == "wandb":
        import wandb
        from lightning.pytorch.loggers import WandbLogger

        folder.mkdir(exist_ok=True)
        loggers.append(WandbLogger(project="litmodel", name=folder.parent.name, save_dir=folder))
        try:
            loggers[-1].experiment  # noqa: B018 (connects now, not after the first step)
        except wandb.Error as error:
            raise LitModelError(f"W&B did not start: {error}. Run `wandb login`, or set WANDB_MODE=offline.") from error
    return loggers


@contextmanager
def _writing_to(logger: Any) -> Iterator[None]:
    with writing(Path(logger.log_dir or logger.save_dir)):
        try:
            yield
        except ValueError as error:  # Lightning takes any error of TensorBoard's for a bad value
            raise error.__cause__ if isinstance(error.__cause__, OSError) else error from None


def _curve(title: str, losses: list[float], width: int = 64, height: int = 8) -> str:
    """A bar chart. Each column is the mean of its share of the steps."""
    columns = np.array([chunk.mean() for chunk in np.array_split(np.array(losses), min(width, len(losses)))])
    low, high = columns.min(), columns.max()
    eighths = 1 + np.round((columns - low) / (high - low or 1) * (8 * height - 1)).astype(int)
    lines = [title]
    for row in reversed(range(height)):
        label = f"{high:.3f}" if row == height - 1 else f"{low:.3f}" if row == 0 else ""
        lines.append(f"{label:>8} │" + "".join(" ▁▂▃▄▅▆▇█"[n] for n in np.clip(eighths - 8 * row, 0, 8)).rstrip())
    return "\n".join([*lines, f"{'step':>8}  1 {len(losses):>{max(1, len(columns) - 2)}}"])


def _utilisation(fabric: Fabric, model: GPT, objective: SFT, lengths: list[int], seconds: float) -> float | None:
    """Model FLOP utilisation (MFU): the arithmetic that a step needs, as a share of what the GPUs could do at best.

    It is None off a GPU, on one whose peak is not known, or where a frozen base or another objective changes the count.
    """
    if fabric.device.type != "cuda" or type(model) is not GPT or type(objective) is not SFT:
        return None
    dtype = torch.float32 if fabric.strategy.precision.precision == "32-true" else torch.bfloat16
    peak = _peak_flops(fabric.device, dtype)
    return training_flops(model, lengths) / seconds / fabric.world_size / peak if peak else None


def training_flops(model: GPT, lengths: list[int]) -> float:
    """Two for each weight that a token meets, plus causal attention; and the backward pass takes twice that again."""
    config = model.config
    weights = 0.0
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            share = config.n_expert_per_token / config.n_expert if ".experts." in name else 1
            weights += module.in_features * module.out_features * share
    per_pair = 4 * config.n_layer * config.n_head * config.head_size  # q·k, and weight times v
    return 3 * sum(2 * weights * length + per_pair * length * length / 2 for length in lengths)
