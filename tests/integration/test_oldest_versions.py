"""A core subset of the tests, on the oldest version that we accept of each dependency."""

import os
import re
import subprocess
import sys
import tomllib

import filelock
import pytest
from environments import HOME
from helpers import ROOT
from vllm_environment import key_of

pytestmark = [pytest.mark.slow, pytest.mark.needs("strace")]

CORE = (
    "tests/cluster/test_private_ray.py::test_private_ray_stays_on_loopback",
    "tests/cluster/test_private_ray.py::test_a_slurm_node_stays_on_loopback",
    "tests/engine/test_ring.py::test_three_workers_give_the_bytes_of_one",
    "tests/evaluation/test_report.py::test_names_stay_text",
    "tests/data/test_data_tokens.py",
)


def floors():
    """But for torch's, whose wheel for most machines is gigabytes."""
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    found = (re.match(r"([\w-]+)\S*?>=([\d.]+)", line) for line in wanted)
    return [f"{each[1]}=={each[2]}" for each in found if each and each[1] != "torch"]


def overlay():
    """A folder of them, to go before this environment's own."""
    folder = HOME / f"oldest-{key_of(sys.version, *floors())}"
    HOME.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(HOME / "oldest.lock"):
        if not (folder / "ready").exists():
            flags = ("-q", "--no-deps", "--no-compile", "--upgrade", "--target", folder)
            subprocess.run([sys.executable, "-m", "pip", "install", *flags, *floors()], check=True)
            (folder / "ready").touch()
    return folder


def test_the_core_works_and_ray_makes_no_outside_connection(tmp_path):
    env = os.environ | {"PYTHONPATH": str(overlay())}
    version = [sys.executable, "-c", "import importlib.metadata as m; print(m.version('ray'))"]
    assert f"ray=={subprocess.check_output(version, env=env, text=True)[:4]}" in floors()
    flags = ("-q", "--require-needs", "-p", "no:cacheprovider", f"--basetemp={tmp_path}")
    command = [sys.executable, "-m", "pytest", *flags, *CORE]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-6000:]
