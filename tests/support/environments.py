"""Oracles whose dependencies conflict with ours, each in a virtual environment of its own."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import filelock

ROOT = Path(__file__).parents[2]
HOME = Path(os.environ.get("DISTQUANT_ENVS", Path.home() / ".cache" / "distquant" / "envs"))


def python_of(name):
    """The interpreter for `requirements/NAME.txt`, which is installed on first use."""
    requirements = ROOT / "requirements" / f"{name}.txt"
    key = hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()[:12]
    folder = HOME / f"{name}-{key}"
    python = folder / "bin" / "python"
    HOME.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(HOME / f"{name}.lock"):
        if not (folder / "ready").exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements], check=True)
            (folder / "ready").touch()
    return python


def run_modelopt(folder, **request):
    (folder / "jobs.json").write_text(json.dumps(request, default=str))
    oracle = ROOT / "tests/support/oracles/modelopt_export.py"
    command, env = [python_of("modelopt"), oracle, folder / "jobs.json"], {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
