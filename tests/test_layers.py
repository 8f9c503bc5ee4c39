"""Imports point one way. Every import counts: inside a function, or only for the type checker."""

import ast
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parent.parent / "litmodel"
LAYERS = [  # from the bottom up. A part may import from its own line and from those before it
    "errors",
    "ops",
    "config files text_table spans mods buffers windows",
    "model",
    "layers caches lora adapter adapter_v2 methods quantize sampling logprobs devices tokenizer",
    "generate calibration kernels",
    "engine checkpoint data",
    "scoring export",
    "api train serve evaluate workbench",
    "cli",
    "__init__ __main__",
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}
TORCHS = set(vars(torch.nn.Module()))  # such as `_modules`, which is no part's own


class Package:
    """The files of a package, by their dotted names, and what each imports."""

    def __init__(self, folder):
        self.files = {self._name_of(file.relative_to(folder.parent)): file for file in sorted(folder.rglob("*.py"))}
        self.nodes = {name: list(ast.walk(ast.parse(file.read_text()))) for name, file in self.files.items()}
        self.imports = {name: set(self._names_imported_by(name)) for name in self.files}

    @staticmethod
    def _name_of(file):
        return ".".join(file.with_suffix("").parts).removesuffix(".__init__")

    def part_of(self, module):
        """The file or the folder at the top level that it belongs to."""
        return [*module.split("."), "__init__"][1]

    def _names_imported_by(self, module):
        """In full: `from a.b import c` gives "a.b.c"."""
        folder = module.split(".") if self.files[module].stem == "__init__" else module.split(".")[:-1]
        for node in self.nodes[module]:
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = folder[: len(folder) + 1 - node.level] if node.level else []
                yield from (".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names)

    def file_with(self, name):
        """A module is its own file. Any other name comes from the file that it is taken from."""
        while name and name not in self.files:
            name = name.rpartition(".")[0]
        return name

    def files_imported_by(self, module):
        return {self.file_with(name) for name in self.imports[module]} - {"", module}

    def parts_imported_by(self, part):
        own = [module for module in self.files if self.part_of(module) == part]
        return {self.part_of(other) for module in own for other in self.files_imported_by(module)} - {part}

    def names_defined_by(self, module):
        for node in self.nodes[module]:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield node.name
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield node.id if isinstance(node, ast.Name) else node.attr

    def foreign_private_names(self):
        """Each use of a `_name` that another part defines and the user does not. A subclass may use its own."""
        owners = {}
        for module in self.files:
            for name in self.names_defined_by(module):
                owners.setdefault(name, set()).add(self.part_of(module))
        for module, nodes in self.nodes.items():
            part = self.part_of(module)
            for name in self.imports[module]:
                is_foreign = (file := self.file_with(name)) and self.part_of(file) != part
                if is_foreign and any(map(is_private, name.split("."))):
                    yield module, name
            for node in nodes:
                if not isinstance(node, ast.Attribute) or getattr(node.value, "id", None) == "self":
                    continue
                if is_private(node.attr) and node.attr not in TORCHS and part not in owners.get(node.attr, [part]):
                    yield module, node.attr


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def circle_in(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def circle_of_files(package):
    return circle_in({module: package.files_imported_by(module) for module in package.files})


@cache
def ours():
    return Package(PACKAGE)


PARTS = sorted(path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists())


@pytest.mark.parametrize("part", PARTS)
def test_imports_point_down(part):
    def height(name):
        return HEIGHT.get(name, HEIGHT["lora"])  # a file that is not listed is taken for a new method

    assert [other for other in ours().parts_imported_by(part) if height(other) > height(part)] == []


def test_there_is_no_circle_of_files_or_of_parts():
    assert circle_of_files(ours()) is None
    assert circle_in({part: ours().parts_imported_by(part) for part in PARTS}) is None


def test_the_reading_path_needs_none_of_the_machinery():
    assert ours().parts_imported_by("ops") == {"errors"}
    assert not ours().parts_imported_by("model") & {"kernels", "layers"}
    assert "engine" not in ours().parts_imported_by("generate")


@pytest.mark.parametrize(
    ("library", "parts"),
    [("transformers", set()), ("peft", set()), ("jsonargparse", {"cli"}), ("lightning", {"train"})],
)
def test_a_heavy_library_stays_in_its_part(library, parts):
    package = ours()
    users = [each for each in package.files if library in {n.split(".")[0] for n in package.imports[each]}]
    assert set(map(package.part_of, users)) == parts


def test_no_part_uses_the_private_names_of_another():
    assert list(ours().foreign_private_names()) == []


def write_package(folder, sources):
    for name, text in sources.items():
        (file := folder / "pkg" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return Package(folder / "pkg")


@pytest.mark.parametrize(
    ("source", "is_circle"),
    [
        ("from pkg.sub import c", False),
        ("from . import c", False),
        ("from pkg.sub import NAME", True),
        ("from . import NAME", True),
        ("import pkg.sub.a", True),
        ("def f():\n    from .a import NAME", True),
        ("if TYPE_CHECKING:\n    from pkg.sub.a import NAME", True),
    ],
)
def test_a_circle_is_found(source, is_circle, tmp_path):
    sources = {"sub/__init__.py": "from pkg.sub.a import NAME", "sub/a.py": "from pkg.sub import b", "sub/c.py": ""}
    package = write_package(tmp_path, sources | {"__init__.py": "", "sub/b.py": source})
    assert bool(circle_of_files(package)) == is_circle


@pytest.mark.parametrize("source", ["from pkg.a import _helper", "from pkg import a\na._helper()", "thing._field"])
def test_a_private_name_is_found(source, tmp_path):
    owner = "def _helper(self):\n    self._field = other._field"
    package = write_package(tmp_path, {"__init__.py": "", "a.py": owner, "b.py": source})
    assert [module for module, _ in package.foreign_private_names()] == ["pkg.b"]
