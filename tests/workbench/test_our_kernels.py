"""Every kernel of ours equals its reference on all of its cases, forward and backward, in every dtype."""

from importlib.util import find_spec

import pytest
import torch
from tiny import DEVICE

from litmodel.ops import Draw
from litmodel.ops.dispatch import OPS
from litmodel.workbench.check import DTYPES, check, check_shortcut
from litmodel.workbench.suites import find

SUITES, SHORTCUTS = find()

# A kernel may decline a case, and then gets no verdict. So that none does so unseen, these say where it may.
TAKES_HALF_PRECISION = {"matmul", "delta_rule", "quantized_matmul", "quantized_gradient", "experts", "sampler"}  # in C
FP32_FALLBACKS = {"matmul", "chunked_loss"}

# Any other kernel for training has a backward pass of its own in every case. A forward-only one gets no verdict on it.
NO_GRADIENT = {"decode", "sampler"}
TRAINED_CASES = {  # the others have a cache, or are forward-only to save time
    "rope": 5,
    "prefill": 9,
    "causal_conv": 2,
    "delta_rule": 3,
    "experts": 4,
}


def is_declined(suite, label, dtype):
    backend, name = suite.kernel.backend, suite.name
    if dtype != "fp32" and backend == "native" and name not in TAKES_HALF_PRECISION:
        return True
    if dtype != "fp32" and backend == "fallback" and name in FP32_FALLBACKS:
        return True
    if backend == "fallback" and name == "matmul":  # what is left is `F.linear`
        stored, rows = label.split()[:2]
        return stored != "fp32" or int(rows) > 64
    if backend == "fallback" and name == "quantized_matmul":  # it takes integers, in whole tiles
        format, shape = label.split(maxsplit=1)
        return (
            DEVICE != "cpu" or format not in ("int8", "int4", "uint4") or shape not in ("17 x 64 x 96", "1 x 32 x 128")
        )
    if backend == "fallback" and name in ("prefill", "decode"):
        return "cap" in label or "mods" in label or "received" in label
    return "LayerNorm" in label


def n_backward_passes(suite, n_cases):
    if not suite.kernel.training or suite.name in NO_GRADIENT or not n_cases:
        return 0
    return TRAINED_CASES.get(suite.name, n_cases) - 3 * (suite.title == "fallback prefill")  # with a cap or mods


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("suite", SUITES, ids=lambda suite: suite.title)
def test_it_passes_every_case(suite, dtype):
    results = check(suite, DTYPES[dtype], "cpu" if suite.kernel.backend == "native" else DEVICE)
    assert {label: each for label, each in results.items() if not all(v.passed for v in each.values())} == {}
    assert results or (suite.name == "chunked_loss" and dtype != "fp32")

    taken = [label for label, verdicts in results.items() if verdicts]
    if DEVICE == "cpu" or suite.title != "fallback matmul":
        assert taken == [label for label in results if not is_declined(suite, label, dtype)]
    assert sum("bwd" in verdicts for verdicts in results.values()) == n_backward_passes(suite, len(taken))


def test_every_kernel_has_cases_and_the_kernels_are_found():
    ours = {kernel for op in OPS.values() for kernel in op.kernels if kernel.fingerprint.is_ours}
    assert {suite.kernel for suite in SUITES} == ours
    assert {kernel.backend for kernel in ours} == {"native", "fallback"} | (
        {"triton"} if find_spec("triton") else set()
    )


@pytest.mark.parametrize("suite", SUITES, ids=lambda suite: suite.title)
def test_its_labels_differ(suite):
    """Verdicts are kept by label, so a second case of one name would hide the first."""
    labels = [case.label for case in suite.cases(Draw(torch.device("cpu"), torch.float32, suite.kernel.backend))]
    assert len(labels) == len(set(labels)) > 0


@pytest.mark.parametrize("shortcut", SHORTCUTS, ids=lambda shortcut: shortcut.name)
def test_a_shortcut_changes_no_result(shortcut):
    if shortcut.name == "recomputation":
        pytest.importorskip("triton")
    verdicts, tried = check_shortcut(shortcut)
    assert verdicts and {label: verdict for label, verdict in verdicts.items() if not verdict.passed} == {}
    # A trial in which it is not taken would pass too. Windows ask nothing of a model's classes.
    assert ("builtins:object" if shortcut.name == "windows" else "litmodel.lora:Linear") in tried["classes"]
    assert tried["classes"] == shortcut.fingerprint.record["classes"]
