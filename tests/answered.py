"""A test of a kernel would pass on the reference too, so it must make sure which of them ran."""

from contextlib import contextmanager

from litmodel import use_kernels


@contextmanager
def answered_by(backend, *ops):
    """Within this block that back end is chosen. It must answer every call of these operations, and at least one."""
    before = [op.calls.copy() for op in ops]
    with use_kernels("auto" if backend == "fallback" else backend):
        yield
    assert {op.name: set(op.calls - old) for op, old in zip(ops, before, strict=True)} == {
        op.name: {backend} for op in ops
    }
