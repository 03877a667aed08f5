"""The ring against itself: more workers, a kill, and its own estimate."""

import json
import subprocess
import sys
import time
from contextlib import suppress

from benchmarks.harness import HERE, SMOL, Bench, header, measure, row


def workers(bench: Bench) -> None:
    """The ring's time with one-thread workers, start-up aside."""
    rings: dict[int, list[float]] = {1: [], 2: []}
    for count in (1, 2) * bench.rounds:
        job = bench.job(SMOL, "fp8")
        run = bench.distquant("quantize", *job, "--workers", count, OMP_NUM_THREADS="1")
        rings[count].append(run.stage_seconds("Calibrating"))
    header("1 worker, s", "2 workers, s", "Times as fast", "Every round")
    one, two = min(rings[1]), min(rings[2])
    row(one, two, one / two, " / ".join(", ".join(map(str, ring)) for ring in rings.values()))


def resume(bench: Bench) -> None:
    """kill -9 once 21 of 30 blocks are saved, then the same command again."""
    flags = ("--checkpoint-every", 2)
    full = bench.distquant("quantize", *bench.job(SMOL, "fp8"), *flags).stage_seconds("Calibrating")
    command = ["quantize", *map(str, [*bench.job(SMOL, "fp8"), *flags])]
    with subprocess.Popen(
        [sys.executable, "-m", "distquant", *command], stderr=subprocess.DEVNULL
    ) as child:
        while child.poll() is None:
            time.sleep(0.05)
            with suppress(FileNotFoundError):
                saved = json.loads((bench.work / "out/run.json").read_text())["files"]
                if "calibration/block-0020.safetensors" in saved:
                    child.kill()
    rerun = bench.distquant(*command).stage_seconds("Calibrating")
    header("Full ring, s", "Rerun's ring, s", "Share")
    row(full, rerun, rerun / full)


def estimate(bench: Bench) -> None:
    """--dry-run's host memory against the measured peak. Depth plays no part in either."""
    header("Model", "Recipe", "Samples", "Estimate, GB", "Measured, GB", "Ratio")
    models = {
        "SmolLM2-135M": SMOL,
        "1.2B's blocks": bench.model("1b", 3),
        "8B's blocks": bench.model("8b", 3),
    }
    for name, model in models.items():
        for recipe, dtype, count in (("fp8", "float32", 8), ("int8", "bfloat16", 8)):
            job = [*bench.job(model, recipe, count, dtype), "--device", "cpu"]
            expected = bench.estimate(*job)
            peak = bench.distquant("quantize", *job).peak_bytes / 1e9
            row(name, f"{recipe}, {dtype}", count, expected, peak, expected / peak)


def parts(bench: Bench) -> None:
    """The rates that docs/scaling.md builds on."""
    header("Part", "Rate")
    print(
        measure(sys.executable, HERE / "parts.py", bench.model("8b", 3), bench.fresh()).out, end=""
    )
