"""What a release made public is still there, and is called in the same way. Additions are free."""

from dataclasses import dataclass, field

import pytest
from release import stored, surface

import litmodel

SURFACES = {release: stored.read(release / "surface.json") for release in stored.RELEASES}
each_release = pytest.mark.parametrize("release", stored.RELEASES, ids=lambda release: release.name)


def test_the_releases_are_found():
    assert {"5871a5b", "b74bbfe"} <= {release.name for release in stored.RELEASES}


@each_release
def test_names_attributes_and_arguments(release):
    old, new = SURFACES[release], surface.classes(release / "files" / "base")
    assert set(old["__all__"]) <= set(litmodel.__all__)
    breaks = [f"{name}.{why}" for name, was in old["classes"].items() for why in surface.class_breaks(was, new[name])]
    assert breaks == []


@each_release
def test_commands_flags_and_defaults(release):
    old = SURFACES[release]["commands"]
    assert set(old) <= set(surface.command_names())
    assert [f"{name}: {why}" for name in old for why in surface.command_breaks(old[name], surface.command(name))] == []


def test_the_routes_of_every_release(tmp_path):
    routes = list(dict.fromkeys(route for each in SURFACES.values() for route in each["routes"]))
    files = stored.copy(stored.RELEASES[0], tmp_path)
    statuses = surface.statuses([*routes, "GET /no/such/route"], files / "base", files / "lora" / "final")
    assert statuses == dict.fromkeys(routes, 200) | {"GET /no/such/route": 404}


@pytest.mark.parametrize(
    ("changed", "why"),
    [
        (lambda a, b=1, new=0, *, also=0, c=2, **more: 0, None),
        (lambda a=0, b=1, c=2, **renamed: 0, None),
        (lambda a, *, c=2, **more: 0, "b is gone"),
        (lambda a, b=1, *, d=2, **more: 0, "c is gone"),
        (lambda a, b=1, *, c=2: 0, "**kwargs is gone"),
        (lambda a, new=0, b=1, *, c=2, **more: 0, "b is no longer at position 1"),
        (lambda a, *, b=1, c=2, **more: 0, "b is no longer at position 1"),
        (lambda a, /, b=1, *, c=2, **more: 0, "a can no longer be given by keyword"),
        (lambda a, b=3, *, c=2, **more: 0, "the default of b was 1, and is 3"),
        (lambda a, b=1, *, c, **more: 0, "the default of c was 2, and is gone"),
        (lambda a, b=1, *, c=2, new, **more: 0, "new is new and required"),
    ],
)
def test_the_comparison_of_arguments_can_fail(changed, why):
    old = surface.arguments(lambda a, b=1, *, c=2, **more: 0)
    assert list(surface.argument_breaks(old, surface.arguments(changed))) == ([why] if why else [])


def test_the_comparison_of_classes_can_fail():
    @dataclass
    class Old:
        kept: list = field(default_factory=list, init=False)
        lost: int = field(default=0, init=False)

        def method(self): ...

    class New:
        kept = property(lambda self: [])
        lost = property(lambda self: self.missing)
        added = 0

    breaks = surface.class_breaks(surface.describe(Old, Old()), surface.describe(New, New()))
    assert list(breaks) == ["lost cannot be read", "method is no longer a method"]


def test_the_comparison_of_commands_can_fail():
    new = surface.command("merge_lora")
    old = {"positionals": ["model"], "required": [], "flags": {"--base": "x", "--lost": 1}}
    assert list(surface.command_breaks(old | {"other_flags": ["--config"], "choices": ["--base x"]}, new)) == [
        "the positional arguments were ['model'], and are ['adapter']",
        "out_dir is now required",
        "the default of --base was x, and is None",
        "--lost is gone",
        "--base x is no longer a choice",
    ]
