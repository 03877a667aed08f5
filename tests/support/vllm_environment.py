"""vLLM for a CPU, built once, in an environment that also holds distquant's dependencies.

The build needs g++, make, Python's headers and micromamba, on an x86 CPU with AVX2.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import filelock
import torch
from environments import HOME, ROOT

RECIPE = Path(__file__).parent / "vllm_build"
REQUIREMENTS = ROOT / "requirements" / "vllm.txt"
ORACLE = Path(__file__).parent / "oracles" / "vllm_logits.py"
SETTINGS = {
    # No usage reports, no hub, and no look-up of this machine's outside address.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # One process with one thread, which is safe to fork.
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}


def key_of(*texts):
    """Return a short digest of some texts, to name what was built from them."""
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:12]


def uv_pip(folder, *arguments):
    """Run `uv pip` in an environment. It handles these 200 packages far faster than pip does."""
    env = dict(os.environ)
    if env.get("PIP_INDEX_URL"):
        env.setdefault("UV_DEFAULT_INDEX", env["PIP_INDEX_URL"])
    command = [folder / "bin" / "python", "-m", "uv", "pip", *arguments, "-q"]
    subprocess.run(command, cwd=folder, env=env, check=True)


def build(folder, torch_pin):
    """Create the virtual environment, and compile vLLM's CPU kernels in it."""
    subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
    # torch comes through pip, whose settings may point to a build without CUDA.
    pip = [folder / "bin" / "python", "-m", "pip", "install", "-q", "--no-compile"]
    subprocess.run([*pip, "uv", torch_pin], check=True)
    subprocess.run(["bash", RECIPE / "build.sh"], cwd=folder, check=True)


def install(folder, our_dependencies):
    """Install vLLM's dependencies and ours in one resolution, which fails if they conflict."""
    requirement_files = ("-r", "source/requirements/common.txt", "-r", REQUIREMENTS)
    uv_pip(folder, "install", *requirement_files, *our_dependencies)
    uv_pip(folder, "uninstall", "triton")  # vLLM would use the one that comes for GPUs.
    # This module needs torchvision's compiled ops, which don't load beside every build of torch.
    for path in folder.glob("lib/*/site-packages/torchvision/_meta_registrations.py"):
        path.unlink()  # It is a link into uv's cache.
        path.touch()


def vllm_python():
    """Return the environment's interpreter, after building the environment if need be.

    A change of dependencies installs them again, but keeps the compiled kernels.
    """
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    our_dependencies = project["dependencies"]
    torch_pin = re.search(r"^torch==\S+", REQUIREMENTS.read_text(), re.MULTILINE)[0]
    recipe = [file.read_text() for file in sorted(RECIPE.rglob("*")) if file.is_file()]
    folder = HOME / f"vllm-{key_of(sys.version, torch_pin, *recipe)}"
    dependencies_key = key_of(REQUIREMENTS.read_text(), *our_dependencies)

    built_mark = folder / "built"
    installed_mark = folder / "installed"
    HOME.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(HOME / "vllm.lock"):
        if not built_mark.exists():
            build(folder, torch_pin)
            built_mark.touch()
        if not installed_mark.exists() or installed_mark.read_text() != dependencies_key:
            install(folder, our_dependencies)
            installed_mark.write_text(dependencies_key)
    return folder / "bin" / "python"


class Refused(Exception):
    """vLLM raised an error, and this holds its traceback."""


@contextmanager
def running_vllm(scratch):
    """Start vLLM in a process of its own, and yield a function `run(folder, prompts)`.

    Its answer holds the `logits` of all but each prompt's last token, the `stand_ins` that computed
    them, and the calibrated `scales` that vLLM loaded.
    """
    env = os.environ | SETTINGS | {"VLLM_CACHE_ROOT": str(scratch)}
    log = scratch / "vllm.log"
    answer_file = scratch / "answer.pt"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        log.open("w") as errors,
        subprocess.Popen([vllm_python(), ORACLE], env=env, stderr=errors, **pipes) as oracle,
    ):

        def run(folder, prompts):
            request = json.dumps([str(folder), prompts.tolist(), str(answer_file)])
            print(request, file=oracle.stdin, flush=True)
            status = oracle.stdout.readline().strip()
            if status != "0":
                raise RuntimeError(f"vLLM ended with {status!r}: {log.read_text()[-4000:]}")

            answer = torch.load(answer_file)
            if "error" in answer:
                raise Refused(answer["error"])
            return answer

        yield run
