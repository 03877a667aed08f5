"""Download into `.pack` the wheels and test data that a GPU node with no network will need."""

import argparse
import platform
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from rich.filesize import decimal

from tools.bare_node import PACK, ROOT, WHEELS
from tools.real_blocks import PACKED, RealBlocks, cut_from_the_hub

# pip matches a platform's name exactly. These are for glibc 2.28, which torch needs too, and older.
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux2014")


def usual_packages() -> list[str]:
    """Return the names of the packages that every pack holds."""
    lines = (ROOT / "requirements/bare-node.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def download_wheels(packages: list[str], folder: Path, python: str, machine: str) -> None:
    """Download each package in the version installed here, for the node's Python and processor."""
    pinned = [f"{name}=={version(name)}" for name in packages]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}"]
    options += [f"--platform={name}_{machine}" for name in _PLATFORMS]
    command = [sys.executable, "-m", "pip", "download", *options, f"--dest={folder}", *pinned]
    subprocess.run(command, check=True)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.pack", description=__doc__)
    parser.add_argument("packages", nargs="*", help="further packages that the node lacks")
    parser.add_argument("--python", default="3.12", help="the node's Python (default: 3.12)")
    parser.add_argument("--machine", default=platform.machine(), help="x86_64 or aarch64")
    options = parser.parse_args()

    # The pack is built afresh and then renamed, so it is never partial or of mixed versions.
    unfinished = PACK.with_suffix(".partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    packages = [*usual_packages(), *options.packages]
    download_wheels(packages, unfinished / WHEELS.name, options.python, options.machine)
    cut_from_the_hub(RealBlocks(unfinished / PACKED.folder.name))
    shutil.rmtree(PACK, ignore_errors=True)
    unfinished.rename(PACK)

    wheels_size = decimal(folder_bytes(WHEELS))
    model_size = decimal(folder_bytes(PACKED.folder))
    print(f"Wrote {PACK}: {wheels_size} of wheels, and {model_size} of SmolLM2")


if __name__ == "__main__":
    main()
