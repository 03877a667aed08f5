"""Each writer and conversion, against plainly reading and writing the bytes that it wrote."""

import json
import shutil
import sys
import time
from pathlib import Path

from benchmarks.harness import Bench, header, measure, row

# Runs a command in a warm interpreter, and prints its time and the memory that it began with.
_TIMED = """
import gc, json, resource, sys, time
gc.set_threshold(200_000)
import transformers.models.llama.modeling_llama
from distquant import cli
import distquant.cli.summary, distquant.evaluation.chosen
from distquant.writers import mediapipe_bins
mediapipe_bins.check_sizes = lambda arch: None  # our Falcon is shallower than the one that combines
base, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, time.perf_counter()
assert cli.main(sys.argv[1:]) == 0
print(json.dumps([time.perf_counter() - started, base]))
"""

EXPORTS = {
    "hf": ("hf:fp8",),
    "tensorrt-llm, TP 2": ("tensorrt-llm:fp8", "--tp", 2),
    "modelopt": ("modelopt:fp8",),
    "npz": ("npz", "--smooth", "none"),
    "meta, 2 shards": ("meta", "--shards", 2),
    "meta-chunks": ("meta-chunks",),
    "mediapipe": ("mediapipe:int8", "--smooth", "none"),
}


def writers(bench: Bench) -> None:
    """On a random Llama of 1.2B parameters (2.3 GB), and its Falcon twin for mediapipe-bins."""
    shallow, deep = (_all_outputs(bench, blocks) for blocks in (4, 22))
    header("Output", "Size, GB", "Time, s", "Copy, s", "Ratio", "Memory, GB", "With 4 blocks, GB")
    for name, (size, seconds, copying, memory) in deep.items():
        row(name, size, seconds, copying, seconds / copying, memory, shallow[name][3])


def _all_outputs(bench: Bench, blocks: int) -> dict[str, tuple[float, ...]]:
    llama, run, found = bench.model("1b", blocks), bench.fresh("run"), {}
    text = ("--data", bench.data, "--samples", 1, "--seq-len", 64, "--smooth", "none")
    # First every result, so that what is timed is the export and not the rounding.
    targets = [word for target, *_ in EXPORTS.values() for word in ("--export", target)]
    bench.distquant("quantize", llama, "--out", run, *text, *targets)
    shutil.rmtree(run / "exports")
    for name, flags in EXPORTS.items():
        found[name] = _output(bench, "export", run, "--to", *flags)
    falcon, run = bench.model("falcon-rw-1b", blocks), bench.fresh("run")
    measure(
        sys.executable, "-c", _TIMED, "quantize", falcon, "--out", run, "--export", "mediapipe-bins"
    )
    found["mediapipe-bins"] = _output(bench, "export", run, "--to", "mediapipe-bins")
    found["convert hf to 8 shards"] = _output(
        bench, "convert", llama, "--to", "meta", "--shards", 8
    )
    shards = (bench.work / "out").rename(bench.fresh("run"))
    for name, flags in {
        "hf": ("hf",),
        "4 shards": ("meta", "--shards", 4),
        "chunks": ("meta-chunks",),
    }.items():
        found[f"convert 8 shards to {name}"] = _output(bench, "convert", shards, "--to", *flags)
    return found


def _output(bench: Bench, *command: object) -> tuple[float, ...]:
    out = bench.fresh()
    run = measure(sys.executable, "-c", _TIMED, *command, "--out", out)
    seconds, base = json.loads(run.out.splitlines()[-1])
    files = [path for path in out.rglob("*") if path.is_file()]
    size = sum(path.stat().st_size for path in files)
    return (
        size / 1e9,
        seconds,
        _copy_seconds(files, bench.fresh("copy")),
        (run.peak_bytes - base) / 1e9,
    )


def _copy_seconds(files: list[Path], folder: Path) -> float:
    folder.mkdir()
    started = time.perf_counter()
    for number, path in enumerate(files):
        with path.open("rb") as source, (folder / str(number)).open("wb") as copy:
            shutil.copyfileobj(source, copy, 1 << 24)
    seconds = time.perf_counter() - started
    shutil.rmtree(folder)
    return seconds
