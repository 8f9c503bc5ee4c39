import sys
from textwrap import dedent

import pytest

from litmodel.ops.dispatch import OPS
from litmodel.workbench import bench


@pytest.fixture(autouse=True)
def _own_operations_end_with_the_test(monkeypatch):
    known = set(OPS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in set(OPS) - known:
        if not name.startswith("litmodel."):
            del OPS[name]


@pytest.fixture
def mine(tmp_path):
    """Writes a user's file from these pieces, and returns its path."""

    def write(*pieces):
        file = tmp_path / "mine.py"
        file.write_text("\n".join(map(dedent, pieces)))
        return file

    return write


@pytest.fixture
def quick_bench(monkeypatch):
    for name, value in {"_COPY_BYTES": 10**6, "_MATMUL_SIZE": 100, "_WARM_UPS": 1, "_ROUNDS": 2}.items():
        monkeypatch.setattr(bench, name, value)
