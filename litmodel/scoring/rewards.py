"""Calling the user's rewards and metrics, with the arguments that TRL gives them, and checking what they return."""

import asyncio
import inspect
import itertools
import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from litmodel.data.examples import PromptRow
from litmodel.engine.request import Completion
from litmodel.errors import LitModelError
from litmodel.files import name_of

_OURS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass
class Rollout:
    """One sampled reply."""

    prompt: list[int]
    completion: Completion
    rewards: dict[str, float] = field(default_factory=dict)  # their sum is under "reward"
    advantage: float = 0.0
    old_logprobs: Tensor | None = None  # log π_old of its tokens


class RewardFailed(LitModelError):
    """The weights are as good as they were, so the trainer saves them before it stops."""


class Rewards:
    """A rollout's reward is the sum of what the functions give it. A function gives None where it does not apply."""

    def __init__(self, functions: list[Callable[..., Any]], columns: list[str], n_steps: int, kind: str) -> None:
        """`kind` is "reward" or "metric", for errors."""
        self._columns, self._n_steps, self._kind = columns, n_steps, kind
        self.functions: dict[str, Callable[..., Any]] = {}
        for function in functions:
            names = (name_of(function) + (f"_{n}" if n > 1 else "") for n in itertools.count(1))
            self.functions[next(name for name in names if name not in self.functions)] = function
            _check_arguments(f"The {kind} {name_of(function)}", function, [*_OURS, *columns])
        if functions and (taken := [name for name in columns if name in _OURS]):
            raise LitModelError(f"The column {taken[0]!r} has the name of a {kind}'s own argument. Rename it.")

    def score(self, rows: list[PromptRow], groups: list[list[Rollout]], step: int) -> None:
        """Set the `rewards` of each rollout. Each row has a group of them."""
        row_of = [row for row, group in zip(rows, groups, strict=True) for _ in group]
        rollouts = [rollout for group in groups for rollout in group]
        scores, logged = self.call(row_of, [rollout.completion for rollout in rollouts], max(0, step - 1))
        for index, rollout in enumerate(rollouts):
            own = {f"reward/{name}": each for name, values in scores.items() if (each := values[index]) is not None}
            if not own:
                raise RewardFailed(f"The reward {', '.join(scores)} gave None for {_quoted(rollout.completion)}")
            rollout.rewards = {"reward": sum(own.values())} | (own if len(scores) > 1 else {}) | logged

    def call(
        self, rows: list[PromptRow], completions: list[Completion], n_steps_done: int
    ) -> tuple[dict[str, list[float | None]], dict[str, float]]:
        """Each function's number for each completion, and the means of what the functions logged."""
        logged: dict[str, list[float]] = defaultdict(list)
        arguments = {name: [row.columns.get(name) for row in rows] for name in self._columns} | {
            "prompts": [row.prompt for row in rows],
            "completions": [_like(row.prompt, each) for row, each in zip(rows, completions, strict=True)],
            "completion_ids": [completion.tokens for completion in completions],
            "trainer_state": SimpleNamespace(global_step=n_steps_done, max_steps=self._n_steps),
            "log_metric": lambda name, value: logged[f"metric/{name}"].append(float(value)),
            "log_extra": lambda column, values: None,  # TRL adds these to a table of completions, and we keep none
        }
        scores = {
            name: _call(f"The {self._kind} {name}", function, arguments, completions)
            for name, function in self.functions.items()
        }
        return scores, {name: fmean(values) for name, values in logged.items()}


def _like(prompt: Any, completion: Completion) -> Any:
    """A prompt that is a list of messages gets its reply as one too."""
    return completion.text if isinstance(prompt, str) else [completion.message]


def _check_arguments(title: str, function: Callable[..., Any], offered: list[str]) -> None:
    """Now, and not after the model has loaded and sampled."""
    try:
        inspect.signature(function).bind(**_taken_by(function, dict.fromkeys(offered)))
    except TypeError as error:
        raise LitModelError(f"{title} cannot be called: {error}. Its arguments may be {', '.join(offered)}.") from error


def _taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def _call(title: str, function: Callable[..., Any], arguments: dict[str, Any], replies: list[Completion]) -> list[Any]:
    try:
        values = function(**deepcopy(_taken_by(function, arguments)))  # a copy, so that it cannot change the data
        if inspect.iscoroutine(values):
            with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread already has an event loop
                values = thread.submit(asyncio.run, values).result()
    except (Exception, SystemExit) as error:  # code that a model wrote, and a reward runs, may call exit()
        frames = traceback.extract_tb(error.__traceback__)
        file = getattr(getattr(function, "__code__", None), "co_filename", None)
        frame = next((frame for frame in reversed(frames) if frame.filename == file), frames[-1])
        raise RewardFailed(f"{title} raised {error!r} at {frame.filename}, line {frame.lineno}") from error

    try:
        if isinstance(values, Mapping | str):
            raise TypeError("not a list")
        numbers = [None if value is None else float(value) for value in values]
    except (TypeError, ValueError) as error:
        raise RewardFailed(f"{title} must return a list of numbers, and gave {values!r:.80}") from error
    if len(numbers) != len(replies):
        raise RewardFailed(f"{title} gave {len(numbers)} values for {len(replies)} completions")
    for number, reply in zip(numbers, replies, strict=True):
        if number is not None and not math.isfinite(number):
            raise RewardFailed(f"{title} gave {number} for {_quoted(reply)}")
    return numbers


def _quoted(reply: Completion) -> str:
    return f"the completion {reply.text[:80]!r}"
