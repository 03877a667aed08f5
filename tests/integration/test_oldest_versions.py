"""A core subset of the tests passes on the oldest version that we accept of each dependency."""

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

CORE_TESTS = (
    "tests/cluster/test_private_ray.py::test_private_ray_stays_on_loopback",
    "tests/cluster/test_private_ray.py::test_a_slurm_node_stays_on_loopback",
    "tests/engine/test_ring.py::test_three_workers_give_the_bytes_of_one",
    "tests/evaluation/test_report.py::test_names_stay_text",
    "tests/data/test_data_tokens.py",
)


def oldest_requirements():
    """Return NAME==VERSION for the lower bound of each dependency that has one.

    torch is left out, because its wheel for most machines takes gigabytes.
    """
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = []
    for dependency in project["dependencies"]:
        bound = re.match(r"(?P<name>[\w-]+)\S*?>=(?P<version>[\d.]+)", dependency)
        if bound and bound["name"] != "torch":
            requirements.append(f"{bound['name']}=={bound['version']}")
    return requirements


def oldest_packages():
    """Return a folder for PYTHONPATH that holds the oldest versions, installed on first use."""
    requirements = oldest_requirements()
    folder = HOME / f"oldest-{key_of(sys.version, *requirements)}"
    HOME.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(HOME / "oldest.lock"):
        if not (folder / "ready").exists():
            flags = ("-q", "--no-deps", "--no-compile", "--upgrade", "--target", folder)
            command = [sys.executable, "-m", "pip", "install", *flags, *requirements]
            subprocess.run(command, check=True)
            (folder / "ready").touch()
    return folder


def test_the_core_works_and_ray_makes_no_outside_connection(tmp_path):
    env = os.environ | {"PYTHONPATH": str(oldest_packages())}
    program = "import importlib.metadata; print(importlib.metadata.version('ray'))"
    ray_version = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    major, minor, _ = ray_version.split(".")
    assert f"ray=={major}.{minor}" in oldest_requirements()

    flags = ("-q", "--require-needs", "-p", "no:cacheprovider", f"--basetemp={tmp_path}")
    command = [sys.executable, "-m", "pytest", *flags, *CORE_TESTS]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-6000:]
