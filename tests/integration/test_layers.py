"""Imports point one way: down the layers."""

import ast
from importlib.util import resolve_name

import pytest
from helpers import ROOT

# The lowest layer comes first.
LAYERS = [
    "errors",
    "base",
    "model",
    "quant",
    "config",
    "data",
    "store",
    "writers",
    "cluster",
    "engine",
    "pipeline",
    "evaluation",
    "commands",
    "submission",
    "cli",
    "api",
    "__init__",
    "__main__",
]
PACKAGE = ROOT / "distquant"


def upward_imports(code, package, layer):
    """Return the imports from layers above `layer`, wherever in the code they stand."""
    imported = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imported += [f"{module}.{alias.name}" for alias in node.names]

    allowed = {*LAYERS[: LAYERS.index(layer) + 1], "__version__"}
    ours = [name for name in imported if name.startswith("distquant.")]
    return [name for name in ours if name.split(".")[1] not in allowed]


def test_no_import_points_upwards():
    paths = list(PACKAGE.rglob("*.py"))
    assert paths
    offenders = {}
    for path in paths:
        parts = path.relative_to(ROOT).with_suffix("").parts
        names = upward_imports(path.read_text(), package=".".join(parts[:-1]), layer=parts[1])
        if names:
            offenders[path] = names
    assert offenders == {}


@pytest.mark.parametrize(
    "code",
    [
        "import distquant.engine.ring",
        "from distquant import engine",
        "from distquant import quantize",
        "def later():\n    from ..engine.ring import run_ring",
    ],
)
def test_an_upward_import_is_found(code):
    assert upward_imports(code, "distquant.quant", "quant")


def test_few_modules_lie_at_the_top():
    assert len(list(PACKAGE.glob("*.py"))) <= 5
