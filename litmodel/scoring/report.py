"""What `litmodel evaluate --data` shows and writes: the scores, a confusion table, and every reply."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from litmodel.data.records import json_line
from litmodel.engine.request import Completion
from litmodel.scoring.intervals import Score, with_interval
from litmodel.scoring.matching import plain
from litmodel.scoring.task import Task
from litmodel.text_table import aligned

_MOST_LABELS, _LONGEST_LABEL = 12, 40
_OTHER = "(other)"


@dataclass
class Scored:
    """What one model made of the rows. Where only the loss is asked for, there are no replies."""

    name: str
    settings: dict[str, Any]
    replies: list[Completion] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    scores: dict[str, Score] = field(default_factory=dict)

    @property
    def n_cut_short(self) -> int:
        return sum(reply.finish_reason == "length" for reply in self.replies)


def tables(models: list[Scored], task: Task | None) -> str:
    """A column for each model. The others are compared with the first."""
    first, *others = models
    lines = [["", *(model.name for model in models)]]
    for metric, score in first.scores.items():
        own = [model.scores[metric] for model in models]
        lines.append([metric, *(with_interval(each.mean, each.interval()) for each in own)])
        if others:
            gains = [with_interval(each.mean - score.mean, each.interval_of_gain(score), "+") for each in own[1:]]
            lines.append(["  less the first's", "", *gains])
    if first.replies:
        lines.append(["cut short", *(f"{model.n_cut_short:,}" for model in models)])
    parts = [aligned(lines)]
    for model in models:
        if counts := confusion(model, task):
            columns = next(iter(counts.values()))
            lines = [["", *columns], *([gold, *map(str, row.values())] for gold, row in counts.items())]
            parts.append(f"{model.name}: a line for each gold answer, and a column for each reply\n{aligned(lines)}")
    return "\n\n".join(parts)


def confusion(model: Scored, task: Task | None) -> dict[str, dict[str, int]] | None:
    """How often each gold answer got each reply, if the gold answers are a few short labels that recur."""
    golds = [plain(gold or "") for gold in task.golds] if task else []
    labels = sorted(set(golds))
    are_short = all(0 < len(label) <= _LONGEST_LABEL and "\n" not in label and label != _OTHER for label in labels)
    if not (are_short and 1 < len(labels) <= _MOST_LABELS and len(labels) < len(golds)):
        return None
    said = [answer if answer in labels else _OTHER for answer in map(plain, model.answers)]
    counts = Counter(zip(golds, said, strict=True))
    return {gold: {reply: counts[gold, reply] for reply in (*labels, _OTHER)} for gold in labels}


def results(models: list[Scored], task: Task | None) -> dict[str, Any]:
    """For results.json. The first model's scores are at the top."""

    def figures(model: Scored, metric: str) -> dict[str, Any]:
        score, first = model.scores[metric], models[0].scores[metric]
        found: dict[str, Any] = {"mean": score.mean, "interval": score.interval()}
        if model is not models[0]:
            found |= {"difference": score.mean - first.mean, "interval_of_difference": score.interval_of_gain(first)}
        return found

    def entry(model: Scored) -> dict[str, Any]:
        found: dict[str, Any] = {"model": model.name, "settings": model.settings, "cut_short": model.n_cut_short}
        found |= {"scores": {name: figures(model, name) for name in model.scores}, "confusion": confusion(model, task)}
        return {name: score.mean for name, score in model.scores.items()} | found

    return entry(models[0]) | {"others": [entry(model) for model in models[1:]]}


def replies_file(model: Scored, task: Task) -> str:
    """JSON Lines, with the worst by the first metric at the top."""
    lines = []
    for index, (row, reply) in enumerate(zip(task.questions, model.replies, strict=False)):
        ours: dict[str, Any] = {"gold": task.golds[index], "reply": model.answers[index]}
        if reply.text.strip() != model.answers[index]:  # it has reasoning too, say
            ours["text"] = reply.text
        ours["finish_reason"] = reply.finish_reason
        ours |= {name: score.of_row(index) for name, score in model.scores.items()}
        lines.append({"row": index + 1} | row.record.as_dict(taken=["row", "text", *ours]) | ours)
    if model.scores:
        first = task.metric_names[0]
        lines.sort(key=lambda line: (line[first] is None, line[first] or 0))
    return "".join(map(json_line, lines))
