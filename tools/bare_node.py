"""Run the GPU's tests or its benchmark from a checkout, with no network and no installation.

The commands are `python3 -m tools.bare_node test` and `python3 -m tools.bare_node benchmark`, as
docs/gpu.md describes. The *pack* is the folder of wheels and test data that `tools/pack.py` makes.
This module imports only the standard library, since all else may still be in the pack's wheels.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACK = ROOT / ".pack"
WHEELS = PACK / "wheels"


def python_arguments(part: str, out: Path) -> list[str]:
    """Return the arguments that make Python run the benchmark or the tests, writing to `out`."""
    if part == "benchmark":
        return ["-m", "benchmarks.gpu", f"--out={out}"]

    # Other test files import Ray or datasets, so pytest must not even collect them.
    files = [ROOT / "tests/engine/test_gpu.py", *sorted(ROOT.glob("tests/quant/test_fused*.py"))]
    plugins = ["-p", "no:cacheprovider", "-p", "tools.result_log"]
    options = ["-v", "-m", "gpu or kernels", f"--result-log={out / 'tests.jsonl'}"]
    return ["-m", "pytest", *plugins, *options, *map(str, files)]


def unpack_wheels(folder: Path) -> None:
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)


def offline_environment(packages: Path) -> dict[str, str]:
    """Return environment variables that put the folder `packages` first, and ask for no network.

    The node's own packages come last, because they may be too old.
    """
    search_path = [str(ROOT), str(packages), os.environ.get("PYTHONPATH", "")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "PYTHONUNBUFFERED": "1",
        # The node's own plugins were made for its own pytest.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        # transformers would otherwise try to download kernels for each model that it loads.
        "USE_HUB_KERNELS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        "python3 -m tools.bare_node",
        description="Run the tests or the benchmark on a GPU. Other arguments are passed on.",
    )
    parser.add_argument("part", choices=["test", "benchmark"])
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="the results' folder")
    options, passed_on = parser.parse_known_args()
    if not WHEELS.is_dir():
        parser.error(f"there is no {PACK}. Run `make pack` where there is a network, and copy it")

    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="distquant-wheels-") as packages:
        unpack_wheels(Path(packages))
        command = [sys.executable, *python_arguments(options.part, out), *passed_on]
        return subprocess.call(command, cwd=ROOT, env=offline_environment(Path(packages)))


if __name__ == "__main__":
    sys.exit(main())
