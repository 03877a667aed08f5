"""The image of a bare compute node: only what docs/gpu.md says that a node must have.

It stands for Python 3.12, torch 2.11 and Triton 3.6. Its torch is 2.10, the oldest that we accept,
because that is the nearest older build for a CPU that we could get from conda-forge.
"""

import subprocess

import filelock
from environments import HOME

# Triton 3.6's interpreter fails under numpy 2.5. A GPU doesn't use the interpreter.
_CONDA = ("python=3.12", "pytorch=2.10.0=cpu_mkl*", "numpy=2.2", "pip")
_PIP = ("triton==3.6.0", "pygments", "pyyaml", "regex", "sentencepiece")


def bare_python():
    """Return the path of the image's Python. The image is built on first use."""
    folder = HOME / "bare-node-python3.12-torch2.10-triton3.6"
    python = folder / "bin/python"
    HOME.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(HOME / "bare-node.lock"):
        if not (folder / "ready").exists():
            create = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *_CONDA]
            subprocess.run(create, check=True, stdout=subprocess.DEVNULL)
            subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", *_PIP], check=True)
            (folder / "ready").touch()
    return python
