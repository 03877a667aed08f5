"""Imports point one way: down the layers."""

import ast
import traceback
from importlib.util import resolve_name
from unittest.mock import patch

import pytest
from helpers import ROOT, distquant

from distquant.engine.jobs import finishing
from distquant.quant.smoothing import smooth_block

# Lowest first.
LAYERS = """errors base model quant config data store writers cluster engine pipeline evaluation
    commands submit cli api __init__ __main__""".split()  # noqa: SIM905
PACKAGE = ROOT / "distquant"


def upward_imports(code, package, layer):
    """Wherever they stand: at the top, in a function, or for the type checker alone."""
    imported = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imported += [f"{module}.{alias.name}" for alias in node.names]
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], "__version__"}
    ours = (name for name in imported if name.startswith("distquant."))
    return [name for name in ours if name.split(".")[1] not in allowed]


def test_no_import_points_upwards():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        found[path] = upward_imports(path.read_text(), ".".join(parts[:-1]), parts[1])
    assert found and not {path: names for path, names in found.items() if names}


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


def test_the_smoothing_arithmetic_is_at_most_seven_calls_from_the_job(tiny, data, tmp_path):
    stacks = []

    def watched(*args):
        stacks.append([frame.name for frame in traceback.extract_stack()])
        return smooth_block(*args)

    with patch.object(finishing, "smooth_block", watched):
        distquant("quantize", tiny(), "--out", tmp_path, "--recipe", "int8", *data)
    assert max(stack[::-1].index("quantize") for stack in stacks) <= 7
