"""The stand-in enforces each of its rules. Like scenarios.py, these tests run on it."""

import threading
from contextlib import contextmanager

import pytest
import torch
import triton
import triton.language as tl
from stand_in.checks import counted


@triton.jit
def clear(x):
    tl.store(x, 0.0)


@pytest.fixture
def x():
    """With cuBLAS set up and the kernel compiled, as they must be before a capture."""
    x = torch.ones(8, 8, device="cuda")
    clear[(1,)](x @ x)
    return x


@contextmanager
def captured(mode="thread_local"):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode=mode):
        yield graph


def test_the_card_has_only_so_much_memory():
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    most = torch.empty(free * 2 // 3, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(most)
    del most
    torch.empty(free * 3 // 4, dtype=torch.uint8, device="cuda")


def test_a_launch_has_limits(x):
    clear[(1, 65535)](x)
    with pytest.raises(RuntimeError, match="beyond the card's limits"):
        clear[(1, 65536)](x)


@pytest.mark.parametrize(
    "action, syncs",
    [
        (lambda x: x[0, 0].item(), True),
        (lambda x: x.tolist(), True),
        (lambda x: x.nonzero(), True),
        (lambda x: torch.ones(3).cuda(), True),
        (lambda x: torch.cuda.synchronize(), True),
        (lambda x: torch.empty(8, 8).copy_(x, non_blocking=True), True),
        (lambda x: x.to("cpu", non_blocking=True), False),  # into pinned memory
        (lambda x: (x @ x).softmax(-1), False),
    ],
)
def test_syncs_are_counted(x, action, syncs):
    with counted() as counts:
        action(x)
    assert (counts["syncs"] > 0) == syncs


def test_launches_in_a_graph_count_at_each_replay(x):
    with counted() as counts:
        with captured() as graph:
            clear[(1,)](x @ x)
            clear[(1,)](x + 1)
        clear[(1,)](x)
        for _ in range(3):
            graph.replay()
    del counts["syncs"]  # torch syncs before a capture
    assert counts == {"captures": 1, "triton_launches": 1, "replays": 3, "replayed_triton_launches": 6}


def on_the_default_stream(action):
    with torch.cuda.stream(torch.cuda.default_stream()):
        action()


def query_from_another_thread():
    event = torch.cuda.Event()
    event.record()
    thread = threading.Thread(target=pytest.raises, args=(RuntimeError, event.query))
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "action, mode, cause",
    [
        (lambda x: torch.cuda.current_stream().synchronize(), "thread_local", "a sync"),
        (lambda x: torch.cuda.synchronize(), "thread_local", "a sync"),
        (lambda x: x[0, 0].item(), "thread_local", "a copy from or to the host"),
        (lambda x: x.copy_(torch.ones(8, 8).pin_memory(), non_blocking=True), "relaxed", "a copy from or to the host"),
        (lambda x: torch.cuda.current_stream().record_event().synchronize(), "thread_local", "cudaEventSynchronize"),
        (lambda x: query_from_another_thread(), "global", "cudaEventQuery"),
        (lambda x: on_the_default_stream(lambda: x.add_(1)), "thread_local", "work on another stream"),
        (lambda x: on_the_default_stream(lambda: torch.mm(x, x)), "thread_local", "work on another stream"),
        (lambda x: on_the_default_stream(lambda: clear[(1,)](x)), "thread_local", "work on another stream"),
    ],
)
def test_an_illegal_call_breaks_a_capture(x, action, mode, cause, capfd):
    with counted() as counts, pytest.raises(RuntimeError), captured(mode):
        action(x)
    assert counts["broken_captures"] == 1
    assert f"during a capture: {cause}" in capfd.readouterr().err
