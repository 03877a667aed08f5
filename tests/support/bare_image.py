"""A conda environment that holds only what docs/gpu.md says that a compute node must have.

It stands for a node with Python 3.12, torch 2.11 and Triton 3.6. Its torch is 2.10, the oldest that
distquant accepts, because conda-forge had no nearer build for a CPU that was not newer.
"""

import subprocess

import filelock
from environments import HOME

# Triton 3.6's interpreter fails under numpy 2.5. A GPU doesn't use the interpreter.
_CONDA_PACKAGES = ("python=3.12", "pytorch=2.10.0=cpu_mkl*", "numpy=2.2", "pip")
_PIP_PACKAGES = ("triton==3.6.0", "pygments", "pyyaml", "regex", "sentencepiece")


def bare_python():
    """Return the path of the image's Python. The image is built on first use."""
    folder = HOME / "bare-node-python3.12-torch2.10-triton3.6"
    python = folder / "bin/python"
    HOME.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(HOME / "bare-node.lock"):
        if not (folder / "ready").exists():
            create = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge"]
            subprocess.run([*create, *_CONDA_PACKAGES], check=True, stdout=subprocess.DEVNULL)
            install = [python, "-m", "pip", "install", "-q", "--no-deps"]
            subprocess.run([*install, *_PIP_PACKAGES], check=True)
            (folder / "ready").touch()
    return python
