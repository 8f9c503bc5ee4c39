"""--eval.metric: score the replies that the weights in training give to the held-out rows."""

import warnings

from lightning.fabric import Fabric

from litmodel.data.examples import PromptRow
from litmodel.engine.frontend import Frontend
from litmodel.engine.request import Completion
from litmodel.errors import LitModelError
from litmodel.model import GPT
from litmodel.scoring import task
from litmodel.scoring.replies import greedy_replies
from litmodel.tokenizer import Tokenizer
from litmodel.train.distributed import share_out
from litmodel.train.health import ValScore
from litmodel.train.inputs import Split
from litmodel.train.settings import EvalArgs

_REPLIES_AT_ONCE = 64


def check_validation(args: EvalArgs, n_rows: int) -> None:
    if n_rows:
        return
    for name in ("metric", "patience"):
        if getattr(args, name):
            raise LitModelError(f"eval.{name} needs rows to validate on. Give val_data, or a val_fraction above 0.")
    if args.interval:
        warnings.warn("eval.interval has no effect, as there are no rows to validate on.", stacklevel=2)


class Metric:
    def __init__(
        self, metric: task.Metric, val: Split, tokenizer: Tokenizer, context: int, length: int, n_steps: int
    ) -> None:
        """A reply may have `length` tokens, or more if the gold answers are long."""
        self._task = task.Task(val.rows.to_score(val.records), val.rows.name, [metric], n_steps)
        self._tokenizer, self._prompts = tokenizer, self._task.prompts(tokenizer, context)
        self.length = self._task.reply_length(tokenizer, at_least=length)
        (name,) = self._task.metric_names
        self.name = "greedy_reward" if name == "reward" and val.rows.objective == "grpo" else name  # as GRPO has one

    def measure(self, fabric: Fabric, model: GPT, step: int) -> ValScore:
        """Each process answers its share of the prompts. The first then scores them all, so that all get one figure."""

        def answer(share: list[PromptRow]) -> list[Completion]:
            frontend = Frontend(model, self._tokenizer)  # a new one, so that its KV cache is freed for training
            return greedy_replies(frontend, share, self.length, _REPLIES_AT_ONCE, on_reply=lambda: None)

        def score(all_replies: list[list[Completion]]) -> list[ValScore]:
            (replies,) = all_replies
            (found,) = self._task.score(self._prompts, replies, self._tokenizer, step).values()
            return [ValScore(found.mean, found.interval(), sum(each.finish_reason == "length" for each in replies))]

        return share_out(fabric, [share_out(fabric, self._prompts, answer)], score)[0]
