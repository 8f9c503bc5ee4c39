"""A task: rows with their gold answers, and the metrics to score a model's replies by."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from litmodel.data.examples import PromptRow, encode_prompt, encode_rows, in_batches
from litmodel.data.meaning import Question, Row
from litmodel.data.rows import Rows
from litmodel.engine.frontend import Frontend
from litmodel.engine.request import Completion
from litmodel.errors import LitModelError
from litmodel.files import load_functions
from litmodel.logprobs import pack
from litmodel.scoring.intervals import Score
from litmodel.scoring.matching import MATCHES, is_json
from litmodel.scoring.replies import answer_in
from litmodel.scoring.rewards import RewardFailed, Rewards
from litmodel.tokenizer import Tokenizer
from litmodel.tokenizer.conversation import reasoning_of

Metric = str | Callable[..., Any]  # a built-in one's name, or a function with a reward's signature

_TOKENS_A_PASS = 2048
_NAME_THE_GOLD = """Name their column, as in --columns '{"completion": "label"}', or give a metric of your own"""


def find_metrics(given: list[Any], option: str, also: tuple[str, ...] = ()) -> list[Metric]:
    """FILE.py:NAME becomes its function. `also` are more names that the caller knows."""
    names = [*MATCHES, *also]
    own = [each for each in given if callable(each) or each not in names]
    for each in own:
        if not callable(each) and ".py:" not in str(each):
            raise LitModelError(f"{option} must be {', '.join(names)} or FILE.py:NAME, not {each!r:.80}.")
    functions = iter(load_functions(own, option))
    return [next(functions) if each in own else each for each in given]


class Task:
    """Whatever would stop the rows from being scored is found here, before a model is loaded."""

    def __init__(self, rows: list[Row], name: str, metrics: list[Metric], n_steps: int = 0) -> None:
        self._built_in = [metric for metric in metrics if isinstance(metric, str)]
        if self._built_in:
            rows = with_gold(rows, name, self._built_in[0])
        self.questions = [row for row in rows if isinstance(row, Question)]
        if len(self.questions) < len(rows):
            raise LitModelError(f"{name} has rows of plain text, which have no prompt to answer and no gold answer.")
        self.golds = [None if row.gold is None else answer_in(row.gold) for row in self.questions]
        if "json_match" in self._built_in:
            for row, gold in zip(self.questions, self.golds, strict=True):
                if not is_json(gold or ""):
                    raise LitModelError(f"{row.record.place()}: json_match needs JSON, and the gold answer is not.")

        columns = list(dict.fromkeys(column for row in self.questions for column in row.columns))
        self._own = Rewards([metric for metric in metrics if callable(metric)], columns, n_steps, "metric")
        self.has_own_metrics = bool(self._own.functions)
        own_names = iter(self._own.functions)
        self.metric_names = [metric if isinstance(metric, str) else next(own_names) for metric in metrics]
        if taken := [name for name in self._own.functions if name in (*self._built_in, "loss")]:
            raise LitModelError(f"The metric {taken[0]} has the name of a built-in one. Rename the function.")

    def prompts(self, tokenizer: Tokenizer, context: int) -> list[PromptRow]:
        """As training builds them. No gold reply is in any."""
        prompts = []
        for number, row in enumerate(self.questions):
            try:
                prompts.append(PromptRow.of(number, encode_prompt(row, tokenizer), row))
            except LitModelError as error:
                raise LitModelError(f"{row.record.place()}: {error}") from error
        if too_long := [self.questions[row.number] for row in prompts if len(row.ids) >= context]:
            which = f"{len(too_long):,} of the prompts to score (the first at {too_long[0].record.place()})"
            warnings.warn(f"{which} fill the context of {context:,} tokens, and get an empty reply.", stacklevel=2)
        return prompts

    def reply_length(self, tokenizer: Tokenizer, at_least: int) -> int:
        """Room for a right reply: twice the tokens of the longest gold one."""
        texts = [reasoning_of(row.gold) + answer_in(row.gold) for row in self.questions if row.gold]
        return max([at_least, *(2 * len(ids) for ids in tokenizer.encode_batch(texts))])

    def answers(self, replies: list[Completion], tokenizer: Tokenizer) -> list[str]:
        """The text of each reply that is compared with the gold one."""
        answers = []
        for row, reply in zip(self.questions, replies, strict=False):
            assert row.conversation
            start = row.conversation.messages[-1]["content"] if row.continues else ""
            message = reply.message | {"content": start + reply.content}
            answers.append(answer_in(message, tokenizer, row.conversation.tools))
        return answers

    def score(
        self, prompts: list[PromptRow], replies: list[Completion], tokenizer: Tokenizer, n_steps_done: int = 0
    ) -> dict[str, Score]:
        values, _ = self._own.call(prompts, replies, n_steps_done)
        for name, numbers in values.items():
            if all(number is None for number in numbers):
                raise RewardFailed(f"The metric {name} gave None for every reply")
        pairs = list(zip(self.answers(replies, tokenizer), self.golds, strict=True))
        for name in self._built_in:
            values[name] = [float(MATCHES[name](answer, gold or "")) for answer, gold in pairs]
        return {name: Score.of(values[name]) for name in self.metric_names}

    def try_metrics(self, prompts: list[PromptRow], replies: list[Completion]) -> None:
        """On the first few replies, so that a fault in the user's function need not wait for all the rest."""
        self._own.call(prompts, replies, 0)


def with_gold(rows: list[Row], name: str, metric: str) -> list[Row]:
    """A conversation that goes on after its last reply is cut there. A prompt with no reply at all is refused."""
    rows = [row.earlier or row if isinstance(row, Question) else row for row in rows]
    lacking = [row for row in rows if isinstance(row, Question) and row.gold is None]
    if len(lacking) == len(rows):
        raise LitModelError(f"{name} has no gold answers, which {metric} needs. {_NAME_THE_GOLD}.")
    if lacking:
        cause = f"the row has no gold answer, which {metric} needs"
        raise LitModelError(f"{lacking[0].record.place()}: {cause}. Fill it in or remove the row.")
    return rows


@torch.no_grad()
def loss_on(rows: Rows, frontend: Frontend) -> Score:
    """Finetuning's own loss: the cross-entropy of the gold replies, for each of their tokens."""
    model, tokenizer = frontend.model, frontend.processor().require_tokenizer()
    examples = encode_rows(rows.answered(), tokenizer, frontend.max_seq_length)
    frontend.processor().check_ids(examples.distinct_tokens())
    sums, counts = np.zeros(len(rows)), np.zeros(len(rows))
    for batch in in_batches(range(len(examples)), examples.lengths.__getitem__, _TOKENS_A_PASS):
        packed = pack([examples[index] for index in batch], model.device)
        logprobs = packed.logprobs(model).split(packed.n_targets)
        np.add.at(sums, examples.row_indices[batch], [-float(each.sum()) for each in logprobs])
        np.add.at(counts, examples.row_indices[batch], packed.n_targets)
    return Score(sums, counts)
