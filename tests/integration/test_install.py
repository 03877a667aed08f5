"""A copy of distquant that is installed from a wheel or from a git URL runs the main job."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow


def run(*command, **options):
    """Run a command that must succeed, and return what it printed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def built_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("distquant-*.whl"))


def git_url(folder):
    """Commit the working tree as it is now to a new repository, and return pip's URL for that."""
    shutil.copytree(ROOT / "distquant", folder / "distquant")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", "-C", folder, "init")
    run("git", "-C", folder, "add", ".")
    run("git", "-C", folder, *author, "commit", "-m", "test")
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize(
    ("make_package", "workers"),
    [(built_wheel, 2), pytest.param(git_url, 1, marks=pytest.mark.needs("git"))],
)
def test_an_installed_copy_quantizes(make_package, workers, tiny, data, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    python = venv / "bin/python"
    package = make_package(tmp_path / "from")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)

    # The copy borrows our dependencies. A path in a .pth file doesn't bring its editable installs.
    (site_packages,) = venv.glob("lib/python*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    elsewhere = {"cwd": tmp_path, "env": variables}
    imported_file = run(python, "-c", "import distquant; print(distquant.__file__)", **elsewhere)
    assert imported_file.startswith(str(venv))

    flags = ("--out", "run", "--recipe", "int8", "--workers", workers)
    summary = run(venv / "bin/distquant", "quantize", tiny(), *data, *flags, **elsewhere)
    assert "Wrote run/exports/hf-int8" in summary
