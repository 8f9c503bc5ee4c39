import os
from importlib.util import find_spec

import pytest
import torch
from tiny import DEVICE, save_model

from litmodel.cli import main
from litmodel.kernels import build
from litmodel.ops import backends
from litmodel.ops import first_use as checks
from litmodel.ops.dispatch import OPS

if "PYTEST_XDIST_WORKER" in os.environ:  # the models are tiny, so a worker a core beats threads that fight for them
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # many tests start a process, and each would compile the package anew


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _compiled():
    """Or the first command to use the CPU kernels would say that it is compiling them."""
    build.library()


@pytest.fixture
def first_use(monkeypatch):
    """As in a new process: no kernel has been checked, no note has been given, and no model has been trained."""
    forget_verdicts(monkeypatch)
    monkeypatch.setattr(backends, "noted", set())
    monkeypatch.setattr(backends, "_last_trained", [])


def forget_verdicts(monkeypatch):
    """Until the test ends."""
    for backend in backends.TITLES:
        backends.why_unavailable(backend, "cpu")  # the kernels register
    for op in OPS.values():
        for kernel in op.kernels:
            monkeypatch.setattr(kernel, "verdicts", {})


@pytest.fixture(params=["torch", "native", "triton"])
def kernels(request):
    """Runs a test on the references, and on each kind of kernel."""
    if request.param == "triton" and not find_spec("triton"):
        pytest.skip("Triton is not installed")
    if request.param == "native" and DEVICE != "cpu":
        pytest.skip("the tiny models are on the GPU")
    return request.param


@pytest.fixture
def unchecked(kernels, monkeypatch):
    """For a test with an oracle of its own. In Triton's interpreter, the checks on first use would double its time."""
    if kernels == "triton" and DEVICE == "cpu":
        forget_verdicts(monkeypatch)
        monkeypatch.setattr(checks, "check", lambda *_: checks.Verdict(runs=True))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny random Llama with a chat template. Tests that change it take a copy."""
    return save_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
