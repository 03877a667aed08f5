"""Time each writer and conversion, against plainly copying the files that it wrote."""

import json
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Bench, Measured, header, measure, row

# Each row of the table has a name, and the arguments that follow `--to`.
EXPORTS = {
    "hf": ("hf:fp8",),
    "tensorrt-llm, TP 2": ("tensorrt-llm:fp8", "--tp", 2),
    "modelopt": ("modelopt:fp8",),
    "npz": ("npz", "--smooth", "none"),
    "meta, 2 shards": ("meta", "--shards", 2),
    "meta-chunks": ("meta-chunks",),
    "mediapipe": ("mediapipe:int8", "--smooth", "none"),
}
CONVERSIONS_OF_SHARDS = {
    "convert 8 shards to hf": ("hf",),
    "convert 8 shards to 4 shards": ("meta", "--shards", 4),
    "convert 8 shards to chunks": ("meta-chunks",),
}
_COPY_BUFFER_BYTES = 1 << 24


@dataclass(frozen=True)
class Output:
    """The size of one export or conversion, and what writing it cost."""

    gigabytes: float
    seconds: float
    copy_seconds: float  # Plainly copying its files took this long.
    memory_gigabytes: float  # The command's peak memory was this far above that of its imports.


def writers(bench: Bench) -> None:
    """Write a random Llama of 1.2B parameters (2.3 GB), and a like Falcon for mediapipe-bins."""
    shallow_outputs = _measure_exports(bench, blocks=4) | _measure_conversions(bench, blocks=4)
    outputs = _measure_exports(bench, blocks=22) | _measure_conversions(bench, blocks=22)

    header("Output", "Size, GB", "Time, s", "Copy, s", "Ratio", "Memory, GB", "With 4 blocks, GB")
    for name, output in outputs.items():
        times = (output.seconds, output.copy_seconds, output.seconds / output.copy_seconds)
        memories = (output.memory_gigabytes, shallow_outputs[name].memory_gigabytes)
        row(name, output.gigabytes, *times, *memories)


def _measure_exports(bench: Bench, blocks: int) -> dict[str, Output]:
    """Measure the export to each target, from a run whose blocks are already rounded."""
    llama = bench.model("1b", blocks)
    run = bench.fresh("run")
    flags = ["--data", bench.data, "--samples", 1, "--seq-len", 64, "--smooth", "none"]
    for target, *_ in EXPORTS.values():
        flags += ["--export", target]
    bench.distquant("quantize", llama, "--out", run, *flags)
    shutil.rmtree(run / "exports")

    outputs = {}
    for name, arguments in EXPORTS.items():
        outputs[name] = _measure_output(bench, "export", run, "--to", *arguments)

    falcon = bench.model("falcon-rw-1b", blocks)
    run = bench.fresh("run")
    _run_timed("quantize", falcon, "--out", run, "--export", "mediapipe-bins")
    outputs["mediapipe-bins"] = _measure_output(bench, "export", run, "--to", "mediapipe-bins")
    return outputs


def _measure_conversions(bench: Bench, blocks: int) -> dict[str, Output]:
    """Measure the conversion of a Llama to 8 of Meta's shards, and each conversion of those."""
    llama = bench.model("1b", blocks)
    to_shards = _measure_output(bench, "convert", llama, "--to", "meta", "--shards", 8)
    outputs = {"convert hf to 8 shards": to_shards}

    # The next command would delete the shards where they are.
    shards = (bench.work / "out").rename(bench.fresh("run"))
    for name, arguments in CONVERSIONS_OF_SHARDS.items():
        outputs[name] = _measure_output(bench, "convert", shards, "--to", *arguments)
    return outputs


def _measure_output(bench: Bench, *command: object) -> Output:
    """Run a distquant command that writes to a new `--out` folder, and measure what it wrote."""
    out = bench.fresh()
    process = _run_timed(*command, "--out", out)
    timing = json.loads(process.out.splitlines()[-1])
    files = [path for path in out.rglob("*") if path.is_file()]
    return Output(
        gigabytes=sum(path.stat().st_size for path in files) / 1e9,
        seconds=timing["seconds"],
        copy_seconds=_time_copying(files, bench.fresh("copy")),
        memory_gigabytes=(process.peak_bytes - timing["bytes_before"]) / 1e9,
    )


def _run_timed(*command: object) -> Measured:
    return measure(sys.executable, "-m", "benchmarks.timed_command", *command)


def _time_copying(files: list[Path], folder: Path) -> float:
    """Return the seconds that it takes to copy files into a new folder, which is then deleted."""
    folder.mkdir()
    started = time.perf_counter()
    for number, path in enumerate(files):
        with path.open("rb") as original, (folder / str(number)).open("wb") as copy:
            shutil.copyfileobj(original, copy, _COPY_BUFFER_BYTES)
    seconds = time.perf_counter() - started
    shutil.rmtree(folder)
    return seconds
