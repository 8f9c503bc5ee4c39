import numpy as np
import pytest
from scipy import stats

from litmodel.scoring.intervals import Score
from litmodel.scoring.matching import contains, exact_match, json_match
from litmodel.scoring.replies import answer_in


@pytest.mark.parametrize(
    ("metric", "reply", "gold", "is_right"),
    [
        (exact_match, " yes\n", "yes", True),
        (exact_match, "cafe\u0301", "café", True),
        (exact_match, "a\nb", "a\r\nb", True),
        (exact_match, "Yes", "yes", False),
        (exact_match, "yes.", "yes", False),
        (contains, "It is BILLING.", "billing", True),
        (contains, "invalid", "valid", False),
        (contains, "I do not know", "no", False),
        (contains, "неверно", "верно", False),
        (contains, "答案是北京。", "北京", True),
        (contains, "It is 5.", "5", True),
        (contains, "A-5", "5", True),
        *[(contains, reply, "5", False) for reply in ("15", "2.5", "5.2", "5,000", "it is -5")],
        (contains, "use c++ (or c)", "C++", True),
        (contains, "anything", "", False),
        (json_match, '{"b": [1.0, null], "a": "\\u00e9"}', '{"a": "é", "b": [1, null]}', True),
        (json_match, '```json\n{"a": 1}\n```', '{"a":1}', True),
        (json_match, '{"a": true}', '{"a": 1}', False),
        (json_match, '{"a": "1"}', '{"a": 1}', False),
        (json_match, "[2, 1]", "[1, 2]", False),
        (json_match, "9007199254740993.0", "9007199254740992", False),
        (json_match, 'Here: {"a": 1}', '{"a": 1}', False),
        (json_match, "[" * 100_000, "[]", False),
        (json_match, "1e99999999999999999999999", "1", False),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else None,
)
def test_a_built_in_metric(metric, reply, gold, is_right):
    assert metric(reply, gold) == is_right


def test_reasoning_is_no_part_of_an_answer():
    assert answer_in({"content": "<think>\nyes?\n</think>\n\nno"}) == "no"
    assert answer_in({"content": "<think>It may be yes"}) == ""


@pytest.mark.parametrize(("right", "n"), [(0, 1), (0, 20), (17, 20), (20, 20), (333, 1000)])
def test_a_share_has_wilsons_interval(right, n):
    score = Score.of([1.0] * right + [0.0] * (n - right) + [None])
    assert score.mean == right / n
    assert score.interval() == pytest.approx(tuple(stats.binomtest(right, n).proportion_ci(method="wilson")), abs=1e-6)


def test_other_intervals_are_near_students():
    random = np.random.default_rng(1)
    hard = random.normal(0, 3, 400)
    a, b = hard + random.normal(1, 1, 400), hard + random.normal(0, 1, 400)
    alone, paired = stats.ttest_1samp(a, 0).confidence_interval(), stats.ttest_rel(a, b).confidence_interval()
    assert Score.of(list(a)).interval() == pytest.approx(tuple(alone), abs=0.03)
    assert Score.of(list(a)).interval_of_gain(Score.of(list(b))) == pytest.approx(tuple(paired), abs=0.015)
    assert Score.of([0.5]).interval() is None
