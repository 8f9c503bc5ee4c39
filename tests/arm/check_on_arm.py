"""`.ci/arm` runs this. The suite leaves it out, as it needs a cross-compiler and qemu."""

import pytest
import torch
from arm.emulated import PLAIN, WITH_DOT_PRODUCTS, build_server, kernels_on
from same_bits import assert_any_batch_gives_the_same_bits

from litmodel.kernels.matmul.native import _rounding_works
from litmodel.workbench import suites
from litmodel.workbench.check import check


@pytest.mark.parametrize("processor", [WITH_DOT_PRODUCTS, PLAIN])
def test_every_case_passes_and_a_row_does_not_depend_on_its_batch(processor, tmp_path):
    _rounding_works.cache_clear()
    with kernels_on(build_server(tmp_path, processor)) as called:
        results = {
            (suite.name, label, which): verdict
            for suite in suites.find()[0]
            if suite.kernel.backend == "native"
            for label, verdicts in check(suite, torch.float32, "cpu").items()
            for which, verdict in verdicts.items()
        }
        assert not {case: verdict for case, verdict in results.items() if not verdict.passed}
        assert_any_batch_gives_the_same_bits()
    assert {"matmul", "mix_experts", "decode_attention", "prefill_attention", "transpose_weights"} <= set(called)
