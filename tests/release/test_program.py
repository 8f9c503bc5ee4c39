"""A program that was written against a release still gives what it gave then."""

import pytest
from release import stored
from release.program import PROGRAMS
from safetensors.torch import load_file
from tiny import assert_close

RECORDED = {}
for release in stored.RELEASES:
    for key, tensor in load_file(release / "recorded.safetensors").items():
        name, _, result = key.partition("/")
        if name != "logits":
            RECORDED.setdefault((release, name), {})[result] = tensor


@pytest.mark.parametrize(("release", "name"), RECORDED, ids=lambda each: getattr(each, "name", each))
def test_a_program_gives_the_recorded_values(release, name, tmp_path):
    assert_close(PROGRAMS[name](stored.copy(release, tmp_path) / "base"), RECORDED[release, name])
