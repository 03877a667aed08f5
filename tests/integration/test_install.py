"""Installed outside the checkout, from a wheel and from a git URL, it runs the main job."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def built_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("distquant-*.whl"))


def git_url(folder):
    """A repository of the working tree as it is now, committed or not."""
    shutil.copytree(ROOT / "distquant", folder / "distquant")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "test")):
        run("git", "-C", folder, *command)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize(
    ("origin", "workers"),
    [(built_wheel, 2), pytest.param(git_url, 1, marks=pytest.mark.needs("git"))],
)
def test_an_installed_copy_quantizes(origin, workers, tiny, data, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    python = venv / "bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        origin(tmp_path / "from"),
    )
    # It borrows our dependencies. A path listed here doesn't bring its editable installs along.
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    elsewhere = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    assert run(python, "-c", "import distquant; print(distquant.__file__)", **elsewhere).startswith(
        str(venv)
    )
    flags = ("--out", "run", "--recipe", "int8", "--workers", workers)
    summary = run(venv / "bin/distquant", "quantize", tiny(), *data, *flags, **elsewhere)
    assert "Wrote run/exports/hf-int8" in summary
