"""Measure the ring of workers: its gain from a second worker, its resuming, and its estimates."""

import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import HERE, SMOL, Bench, header, measure, row


def workers(bench: Bench) -> None:
    """Time the ring with one and with two workers of one thread each, leaving out start-up."""
    times: dict[int, list[float]] = {1: [], 2: []}
    for _ in range(bench.rounds):
        for count in times:
            job = bench.job(SMOL, "fp8")
            measured = bench.distquant("quantize", *job, "--workers", count, OMP_NUM_THREADS="1")
            times[count].append(measured.stage_seconds("Calibrating"))

    header("1 worker, s", "2 workers, s", "Times as fast", "Every round")
    best_of_one = min(times[1])
    best_of_two = min(times[2])
    row(best_of_one, best_of_two, best_of_one / best_of_two, f"{times[1]} / {times[2]}")


def resume(bench: Bench) -> None:
    """Kill a job once 21 of its 30 blocks are saved, and time the same command run again."""
    flags = ("--checkpoint-every", 2)
    whole_job = bench.distquant("quantize", *bench.job(SMOL, "fp8"), *flags)

    arguments = [str(word) for word in ("quantize", *bench.job(SMOL, "fp8"), *flags)]
    command = [sys.executable, "-m", "distquant", *arguments]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None:
            time.sleep(0.05)
            if "calibration/block-0020.safetensors" in _saved_files(bench.work / "out"):
                child.kill()
    resumed_job = bench.distquant(*arguments)

    header("Full ring, s", "Rerun's ring, s", "Share")
    whole_seconds = whole_job.stage_seconds("Calibrating")
    resumed_seconds = resumed_job.stage_seconds("Calibrating")
    row(whole_seconds, resumed_seconds, resumed_seconds / whole_seconds)


def estimate(bench: Bench) -> None:
    """Compare `--dry-run`'s host memory with the measured peak. Neither depends on the depth."""
    header("Model", "Recipe", "Samples", "Estimate, GB", "Measured, GB", "Ratio")
    models = {
        "SmolLM2-135M": SMOL,
        "1.2B's blocks": bench.model("1b", 3),
        "8B's blocks": bench.model("8b", 3),
    }
    samples = 8
    for name, model in models.items():
        for recipe, dtype in (("fp8", "float32"), ("int8", "bfloat16")):
            job = [*bench.job(model, recipe, samples, dtype), "--device", "cpu"]
            estimated = bench.estimate(*job)
            peak = bench.distquant("quantize", *job).peak_bytes / 1e9
            row(name, f"{recipe}, {dtype}", samples, estimated, peak, estimated / peak)


def parts(bench: Bench) -> None:
    """Measure the rates of computing, reading, writing and sending that docs/scaling.md uses."""
    header("Part", "Rate")
    rates = measure(sys.executable, HERE / "parts.py", bench.model("8b", 3), bench.fresh())
    print(rates.out, end="")


def _saved_files(run: Path) -> list[str]:
    """Return the files that a run's manifest lists as saved. A new run may have no manifest yet."""
    try:
        manifest = json.loads((run / "run.json").read_text())
    except FileNotFoundError:
        return []
    return list(manifest["files"])
