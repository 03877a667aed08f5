"""Time `choose` against a sweep that scores every one of its candidates."""

import json
import sys

import yaml

from benchmarks.harness import SMOL, Bench, Measured, header, row

_LIMITS = {"gpu": "h100", "max_size": "250MB", "max_kl": 0.05}
# These are too large to be the answer, so the grid is spared their `best` rounding.
_EIGHT_BITS = {"fp8", "fp8-dynamic", "fp8-block", "int8", "int8-static", "w8"}


def choose(bench: Bench) -> None:
    """Find SmolLM2-135M's smallest export for an H100 with a KL of 0.05, by a grid and by `choose`.

    Both calibrate on 8 articles of 256 tokens, score on 4 windows, and export what they find.
    """
    job = {"model": SMOL, "dtype": "float32", "export": "hf"}
    job |= {"data": str(bench.data), "samples": 8, "seq_len": 256}
    job["eval"] = {"data": str(bench.test_text), "samples": 4}
    config = bench.work / "choose.yaml"
    config.write_text(yaml.safe_dump(job | _LIMITS))
    command = ("choose", "--config", config, "--out", bench.fresh("choice"), "--json")

    planned = json.loads(bench.distquant(*command, "--dry-run").out)
    choosing = bench.distquant(*command)
    decision = json.loads(choosing.out)
    by_name = {candidate["name"]: candidate for candidate in decision["candidates"]}
    chosen = by_name[decision["chosen"]]

    candidates = [candidate for candidate in planned["candidates"] if not candidate["refusal"]]
    trials, found, steps = full_grid(bench, job, candidates)

    header("Candidate", "MB", "KL in the grid", "Screened KL", "Outcome in `choose`")
    for candidate, trial in zip(candidates, trials, strict=True):
        ours = by_name[candidate["name"]]
        screened = f"{ours['screened_kl']:.3g}" if ours["screened_kl"] else ""
        size = f"{trial['size_bytes'] / 1e6:.1f}"
        row(candidate["name"], size, f"{trial['kl']:.3g}", screened, ours["outcome"])

    grid_seconds = sum(step.seconds for step in steps)
    scored = sum(candidate["kl"] is not None for candidate in by_name.values())
    header("Way", "Finds", "Scored in full", "Time, s", "CPU, s", "Share of the grid's time")
    row("Grid", found, len(trials), grid_seconds, sum(step.cpu_seconds for step in steps), 1.0)
    share = choosing.seconds / grid_seconds
    row("`choose`", chosen["trial"], scored, choosing.seconds, choosing.cpu_seconds, share)
    if chosen["trial"] != found:
        sys.exit("`choose` did not find what the grid found.")


def full_grid(bench: Bench, job: dict, candidates: list[dict]) -> tuple[list, str, list[Measured]]:
    """Sweep all the candidates, and export the smallest that is within the limit on KL.

    Return each candidate's row of results.json, the exported trial's name, and the commands' times.
    """
    grids = []
    for candidate in candidates:
        settings = candidate["settings"]
        if candidate["name"] in _EIGHT_BITS:
            settings = settings | {"rounding": "nearest"}
        grids.append(settings)
    config = bench.work / "grid.yaml"
    config.write_text(yaml.safe_dump(job | {"grid": grids}))

    folder = bench.fresh("grid")
    sweeping = bench.distquant("sweep", config, "--out", folder)
    trials = json.loads((folder / "results.json").read_text())
    passing = [trial for trial in trials if trial["kl"] <= _LIMITS["max_kl"]]
    found = min(passing, key=lambda trial: trial["size_bytes"])["trial"]
    return trials, found, [sweeping, bench.distquant("export", folder, "--trial", found)]
