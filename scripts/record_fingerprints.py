"""For maintainers: record the fingerprints of all litmodel's own kernels and shortcuts, as the references now are.

    scripts/run python scripts/record_fingerprints.py

`litmodel kernels check --renew` refuses while a line is untried. A few lines can never be tried, such as one that only
torch.compile reaches, or a test for a GPU. This records them all the same, once every case has passed, and prints each
such line that is new. Read that list: a kernel will skip those lines, so none may change a result.
"""

import sys
from dataclasses import fields

from litmodel import methods
from litmodel.config import Config
from litmodel.errors import LitModelError
from litmodel.ops.fingerprints import Fingerprint
from litmodel.workbench import commands, renew, suites
from litmodel.workbench.check import check_shortcut
from litmodel.workbench.coverage import Coverage


def _settings() -> set[str]:
    configs = [Config, *(methods.module_of(method).Config for method in methods.SUMMARIES)]
    return {field.name for config in configs for field in fields(config)}


def main() -> None:
    found, shortcuts = suites.find()
    try:
        commands.check_kernels(found, shortcuts, renewing=False)
    except LitModelError as error:
        sys.exit(f"Nothing was recorded. {error}")
    for kernel in dict.fromkeys(suite.kernel for suite in found):
        _record(kernel.fingerprint, renew.cover_kernel(kernel), {})
    for shortcut in shortcuts:  # one by one, as the trials of a later one may take an earlier one
        known = check_shortcut(shortcut)[1]
        for name in sorted(_settings() - set(known["settings"])):
            print(f"Untried for {shortcut.name}: no trial sets {name}")
        known["settings"] = sorted(_settings())
        _record(shortcut.fingerprint, renew.cover_shortcut(shortcut), known)


def _record(fingerprint: Fingerprint, coverage: Coverage, more: dict[str, list[str]]) -> None:
    for gap in coverage.gaps():
        print(f"Untried for {fingerprint.key}: {gap}")
    fingerprint.renew(coverage.record() | more)


if __name__ == "__main__":
    main()
