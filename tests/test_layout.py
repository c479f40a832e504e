"""Each layer imports only from those before it, and only `_compat` touches private JAX."""

import ast

import pytest

from tests.helpers import ROOT

LAYERS = """
    _version _errors _signals _trouble _settings _render report _compat _arrays _frameworks _events
    sinks _inline _program _execution _roles _failure _options _diagnosis _audit _search _bundle
    _runners _runs _watch checks _switch _tools testing __init__ _cli __main__
""".split()  # noqa: SIM905
PACKAGE = ROOT / "nanguard"


def imports(node):
    """Dotted names, without those that only type checkers read."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


@pytest.mark.parametrize(
    "layer",
    sorted(path.stem for path in PACKAGE.glob("*") if path.stem not in ("py", "__pycache__")),
)
def test_imports_go_one_way(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    names = {name for file in files for name in imports(ast.parse(file.read_text()))}
    used = {name.split(".")[1] for name in names if name.startswith("nanguard.")}
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])
    assert not [name for name in names if name.startswith("jax._src")]
    if layer == "_runners":  # a runner knows no diagnosis
        assert used.isdisjoint({"_diagnosis", "_bundle"})


def test_the_architecture_page_lists_the_layers_in_order():
    table = (ROOT / "docs" / "architecture.md").read_text().split("## Layout")[1]
    places = [table.index(f"`{layer}`") for layer in LAYERS if not layer.startswith(("__", "_ver"))]
    assert places == sorted(places)
