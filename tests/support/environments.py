"""Virtual environments for other tools, whose dependencies conflict with ours."""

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
    """Return the Python of an environment with `requirements/NAME.txt`, built on first use."""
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
    """Run `oracles/modelopt_export.py` in ModelOpt's environment, on the jobs in `request`."""
    jobs_file = folder / "jobs.json"
    jobs_file.write_text(json.dumps(request, default=str))
    command = [python_of("modelopt"), ROOT / "tests/support/oracles/modelopt_export.py", jobs_file]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
