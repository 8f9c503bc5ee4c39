"""Runs scenarios.py and rules.py on the stand-in device, in a process for each card."""

import os

import pytest
from stand_in.start import CARDS, HERE, has_cuda_build, run


@pytest.mark.skipif(
    not (os.environ.get("LITMODEL_TORCH_CUDA") or has_cuda_build()),  # where it is set, a wrong folder fails
    reason="needs torch's build for CUDA 13, which .ci/stand_in installs beside the venv",
)
@pytest.mark.parametrize("card", CARDS)
def test_on_the_stand_in(card, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    alone = "--noconftest", "--override-ini=addopts=--import-mode=importlib", "-p", "no:cacheprovider"
    output = "--verbose", "--tb=short", "--capture=sys"  # with that, the driver's last words outlive a crash
    stop = "--exitfirst"  # a failure's traceback keeps its model on the card, where the next would not fit
    files = HERE / "scenarios.py", HERE / "rules.py"
    assert run(card, "-m", "pytest", *alone, *output, stop, f"--basetemp={tmp_path}", *files) == 0
