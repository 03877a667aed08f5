"""Run the GPU's tests or its benchmark from a checkout, with no network and no installation.

`python3 -m tools.bare_node test` and `python3 -m tools.bare_node benchmark`. docs/gpu.md has more.
This module imports only the standard library, since the rest may still lie in the pack's wheels.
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


def command_for(part: str, out: Path) -> list[str]:
    if part == "benchmark":
        return ["-m", "benchmarks.gpu", f"--out={out}"]
    # Other test files import Ray or datasets, so pytest must not even collect them.
    files = [ROOT / "tests/engine/test_gpu.py", *sorted(ROOT.glob("tests/quant/test_fused*.py"))]
    options = ["-v", "-m", "gpu or kernels", "-p", "no:cacheprovider", "-p", "tools.result_log"]
    return ["-m", "pytest", *options, f"--result-log={out / 'tests.jsonl'}", *map(str, files)]


def environment(packages: Path) -> dict[str, str]:
    """The pack's packages come before the node's own, which may be too old."""
    search_path = [str(ROOT), str(packages), os.environ.get("PYTHONPATH", "")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "PYTHONUNBUFFERED": "1",
        # The node's own plugins were made for its own pytest.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",  # or transformers wants to download some for each model it loads
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        "python3 -m tools.bare_node",
        description="Runs on a GPU. Other arguments go to pytest, or to the benchmark.",
    )
    parser.add_argument("part", choices=["test", "benchmark"])
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="for the results")
    options, others = parser.parse_known_args()
    if not WHEELS.is_dir():
        parser.error(f"there is no {PACK}. Run `make pack` where there is a network, and copy it")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="distquant-wheels-") as packages:
        for wheel in WHEELS.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        command = [sys.executable, *command_for(options.part, out), *others]
        return subprocess.call(command, cwd=ROOT, env=environment(Path(packages)))


if __name__ == "__main__":
    sys.exit(main())
