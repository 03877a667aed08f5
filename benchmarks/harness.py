"""Whole processes, timed and measured. This one imports no torch: a child's peak memory starts
from its parent's."""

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
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # resident, mapped files included
    out: str
    err: str

    def stage_seconds(self, label: str) -> float:
        return float(re.search(rf"^{label}: \d+/\d+ in ([\d.]+) s", self.err, re.MULTILINE)[1])


def measure(*command: object, **variables: str) -> Measured:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.perf_counter()
        child = subprocess.Popen(
            list(map(str, command)), stdout=out, stderr=err, env=os.environ | variables
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - started, status
        out.seek(0), err.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{err.read()[-3000:]}")
        cpu = usage.ru_utime + usage.ru_stime
        return Measured(seconds, cpu, usage.ru_maxrss * 1024, out.read(), err.read())


@dataclass(frozen=True)
class Bench:
    work: Path
    data: Path
    test_text: Path
    rounds: int

    def fresh(self, name: str = "out") -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def model(self, shape: str, blocks: int) -> Path:
        folder = self.work / f"{shape}-{blocks}"
        if not (folder / "config.json").exists():
            measure(sys.executable, "-m", "benchmarks.random_model", folder, shape, blocks)
        return folder

    def job(self, model: object, recipe: str, samples: int = 32, dtype: str = "float32") -> list:
        """Arguments that distquant and the peers take alike."""
        sizes = ["--samples", samples, "--seq-len", 512, "--dtype", dtype]
        return [model, "--data", self.data, *sizes, "--recipe", recipe, "--out", self.fresh()]

    def distquant(self, *args: object, **variables: str) -> Measured:
        return measure(sys.executable, "-m", "distquant", *args, **variables)

    def estimate(self, *job: object) -> float:
        """--dry-run's host memory, in GB."""
        report = self.distquant("quantize", *job, "--dry-run").out
        number, unit = re.search(r"Host memory: +([\d.]+) ([MG])B", report).groups()
        return float(number) / (1000 if unit == "M" else 1)

    def peer(self, name: str, *args: object) -> Measured:
        python = sys.executable if name == "bare" else python_of(name)
        return measure(python, HERE / "peers" / f"run_{name.replace('-', '_')}.py", *args)


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells) + " |",
        flush=True,
    )


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
