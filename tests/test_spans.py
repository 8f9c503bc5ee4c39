from tiny import tokens

from litmodel import spans


def test_a_change_to_one_steps_sequence_ids_does_not_reach_the_next():
    idx = tokens(3, 1)
    spans.locate(idx, None, None, None).sequence_ids.add_(1)
    where = spans.locate(idx, None, None, None)
    assert (where.sequence_ids.tolist(), where.cu_seqlens.tolist()) == ([0, 1, 2], [0, 1, 2, 3])
