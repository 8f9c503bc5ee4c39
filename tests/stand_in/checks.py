"""What the stand-in has counted, and what a decode step may cost. For a process that start.py has started."""

import ctypes
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch

from litmodel.ops.dispatch import OPS

IN_EVERY_LAYER = "add_and_norm", "rotate_and_cache", "attention", "gated_activation"
N_STEPS = 40  # that are measured. They cross a few pages of the KV cache
_FIRST_STEPS, _LAST_STEPS = 12, 8
N_TOKENS = _FIRST_STEPS + N_STEPS + _LAST_STEPS

_FIELDS = [
    "triton_launches",
    "captures",
    "replays",
    "replayed_triton_launches",
    "syncs",
    "event_waits",
    "broken_captures",
]
_counts = (ctypes.c_long * len(_FIELDS)).in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_counts")


def _now():
    return Counter(dict(zip(_FIELDS, _counts, strict=True)))


@contextmanager
def counted():
    """When the block ends, the Counter has what the driver counted within it."""
    counts, before = Counter(), _now()
    yield counts
    counts += _now() - before


@contextmanager
def only_triton_runs(*names):
    """Within the block, each of these operations is called, and its Triton kernel answers every call."""
    before = {op: op.calls.copy() for op in OPS.values()}
    yield
    calls = {op.name: op.calls - earlier for op, earlier in before.items()}
    for name in names:
        assert set(calls[name]) == {"triton"}, f"the calls of {name} went to {dict(calls[name])}"


@contextmanager
def steps_are_replayed(n_layer):
    """For a block that generates N_TOKENS. Each of its steps costs one replay and one event wait.

    The host waits on an event for each step's tokens, so the counts at those waits divide the block into steps. Those
    at either end are left out: there prompts still run, sequences join or leave, and graphs are captured.
    """
    at_each_wait, wait = [], torch.cuda.Event.synchronize

    def noting_wait(event):
        at_each_wait.append(_now())
        wait(event)

    with patch.object(torch.cuda.Event, "synchronize", noting_wait), counted() as in_all:
        yield
    assert in_all["broken_captures"] == 0, "a capture broke a rule"
    cost = at_each_wait[-_LAST_STEPS] - at_each_wait[-_LAST_STEPS - N_STEPS]
    assert cost["syncs"] == 0, "a decode step syncs"
    assert cost["replays"] == cost["event_waits"] == N_STEPS, "a decode step is not one replay and one wait"
    assert cost["captures"] == cost["triton_launches"] == 0, "a decode step launches kernels outside its graph"
    assert cost["replayed_triton_launches"] >= len(IN_EVERY_LAYER) * n_layer * N_STEPS, "the graph lacks our kernels"
