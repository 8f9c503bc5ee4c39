"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "litmodel"
LAYERS = [  # from the bottom up. A module may import from its own line and from those before it
    "errors files config methods rope_scaling",
    "kernels",
    "model layers",  # the model asks layers/ what to build, and those build with the model's parts
    "lora adapter adapter_v2 quantize sampling devices logprobs tracing attach steering",
    "tokenizer",
    "checkpoint data engine generate",
    "api",
    "train serve evaluate workbench",
    "cli __main__ __init__",
]
RUN_THE_SOURCE = set(PACKAGE.glob("kernels/probes/*.py"))  # beside each kernel, so they alone look up
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}


def imports(file):
    """Dotted names, leaving out those that are there only for the type checker."""
    tree = ast.parse(file.read_text())
    tree.body = [node for node in tree.body if "TYPE_CHECKING" not in ast.dump(getattr(node, "test", ast.Pass()))]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize(
    "top", sorted(path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists())
)
def test_imports_point_down(top):
    files = {*PACKAGE.glob(f"{top}.py"), *PACKAGE.glob(f"{top}/**/*.py")} - RUN_THE_SOURCE
    names = [name for file in files for name in imports(file)]
    ours = {name.split(".")[1] for name in names if name.startswith("litmodel.")}
    others = {name.split(".")[0] for name in names}
    height = HEIGHT.get(top, HEIGHT["lora"])  # a module that is not listed is taken for a new method
    assert [name for name in ours if HEIGHT.get(name, 0) > height] == []
    assert top != "model" or ours == {"config", "kernels", "layers", "rope_scaling"}
    assert not others & {"transformers", "peft"}
    assert top == "cli" or "jsonargparse" not in others
    assert top == "train" or "lightning" not in others


def test_no_package_uses_the_private_names_of_another():
    """`x._name` is allowed only in a package that also defines `_name`, or for a name that none of ours defines."""
    defined, used = {}, set()
    for file in PACKAGE.rglob("*.py"):
        top = file.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.FunctionDef):
                defined.setdefault(node.name, set()).add(top)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):  # a field of a dataclass
                defined.setdefault(node.target.id, set()).add(top)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                defined.setdefault(node.attr, set()).add(top)
            elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
                used |= set() if getattr(node.value, "id", "") == "self" else {(top, node.attr)}
    foreign = {(top, name) for top, name in used if name in defined and top not in defined[name]}
    assert foreign == {("engine", "_frontend")}  # `frontend_of`, the one way into an LLM
