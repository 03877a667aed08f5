"""Run commands as whole processes, measure their time and memory, and print tables.

This module imports no torch, because a child's peak memory starts from its parent's.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.environments import python_of

SMOL = "HuggingFaceTB/SmolLM2-135M"
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Measured:
    """The time and memory that one process took, and what it printed."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int  # Resident memory, with mapped files included.
    out: str
    err: str

    def stage_seconds(self, label: str) -> float:
        """Return the time that distquant's progress log gives for a stage, such as Calibrating."""
        last_line = re.search(rf"^{label}: \d+/\d+ in ([\d.]+) s", self.err, re.MULTILINE)
        return float(last_line[1])


def measure(*command: object, **variables: str) -> Measured:
    """Run a command with further environment variables, and measure it. Exit if it fails."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.perf_counter()
        child = subprocess.Popen(words, stdout=out, stderr=err, env=os.environ | variables)
        # Only wait4 gives the resources of a single child. Popen must then be told that it ended.
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        child.returncode = status

        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{err.read()[-3000:]}")
        return Measured(
            seconds=seconds,
            cpu_seconds=usage.ru_utime + usage.ru_stime,
            peak_bytes=usage.ru_maxrss * 1024,
            out=out.read(),
            err=err.read(),
        )


@dataclass(frozen=True)
class Bench:
    """The folder, texts and tools that every part of the benchmark works with."""

    work: Path  # This folder holds the random models and each job's output.
    data: Path  # Jobs calibrate on this text.
    test_text: Path  # Exports are scored on this text.
    rounds: int  # A timed job runs this many times.

    def fresh(self, name: str = "out") -> Path:
        """Delete a subfolder of the work folder, if it exists, and return its path."""
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def model(self, shape: str, blocks: int) -> Path:
        """Return the folder of a random model in one of `random_model.SHAPES`, written once."""
        folder = self.work / f"{shape}-{blocks}"
        if not (folder / "config.json").exists():
            measure(sys.executable, "-m", "benchmarks.random_model", folder, shape, blocks)
        return folder

    def job(self, model: object, recipe: str, samples: int = 32, dtype: str = "float32") -> list:
        """Delete the last job's output, and return arguments that distquant and each peer take."""
        text = ["--data", self.data, "--samples", samples, "--seq-len", 512]
        return [model, *text, "--dtype", dtype, "--recipe", recipe, "--out", self.fresh()]

    def distquant(self, *args: object, **variables: str) -> Measured:
        """Run a distquant command, and measure it."""
        return measure(sys.executable, "-m", "distquant", *args, **variables)

    def peer(self, name: str, *args: object) -> Measured:
        """Run a script of `peers/` in that peer's environment, and measure it."""
        python = sys.executable if name == "bare" else python_of(name)
        return measure(python, HERE / "peers" / f"run_{name.replace('-', '_')}.py", *args)

    def score(self, model: object, export: Path, text: Path, skipped_windows: int = 0) -> Measured:
        """Score an export against its float model with `score.py`, which prints JSON."""
        return measure(sys.executable, HERE / "score.py", model, export, text, skipped_windows)

    def estimate(self, *job: object) -> float:
        """Return the host memory, in GB, that `--dry-run` estimates for a job."""
        report = self.distquant("quantize", *job, "--dry-run").out
        number, unit = re.search(r"Host memory: +([\d.]+) (MB|GB)", report).groups()
        return float(number) / 1000 if unit == "MB" else float(number)


def row(*cells: object) -> None:
    """Print a row of a Markdown table. Floats get two decimals."""
    texts = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def header(*cells: str) -> None:
    """Begin a Markdown table with these column titles."""
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
