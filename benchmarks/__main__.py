"""Run the benchmarks of docs/performance.md on a CPU, and print their tables in Markdown."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import (
    accuracy,
    against_peers,
    choosing,
    experts,
    gguf_files,
    larger_models,
    ring,
    tasks,
    writers,
)
from benchmarks.harness import HERE, Bench

_IN_ORDER = [
    accuracy.accuracy,
    larger_models.larger_models,
    gguf_files.gguf,
    against_peers.speed,
    against_peers.speed_nvfp4,
    against_peers.speed_w4,
    against_peers.overhead,
    against_peers.speed_experts,
    against_peers.memory,
    against_peers.eval_memory,
    against_peers.sweep,
    tasks.tasks,
    choosing.choose,
    experts.idle_experts,
    ring.workers,
    ring.resume,
    ring.estimate,
    ring.parts,
    writers.writers,
]
PARTS = {part.__name__: part for part in _IN_ORDER}
PARTS_THAT_SCORE = {
    "accuracy",
    "larger_models",
    "gguf",
    "eval_memory",
    "sweep",
    "tasks",
    "choose",
    "idle_experts",
}
DATA_FOLDER = HERE.parent.parent / "shared/data"


def parse_options() -> argparse.Namespace:
    """Return the command line's options. Refuse an unknown part, or a text that is missing."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--data",
        type=Path,
        default=DATA_FOLDER / "cnn_dailymail.jsonl",
        help="the calibration text, as jsonl with an `article` column",
    )
    parser.add_argument(
        "--test-text",
        type=Path,
        default=DATA_FOLDER / "wikitext2-test.txt",
        help="the plain text to score on",
    )
    parser.add_argument("--rounds", type=int, default=2, help="how often to repeat each timed job")
    parser.add_argument(
        "--work", type=Path, help="a folder that keeps the random models (40 GB) for later runs"
    )
    options = parser.parse_args()

    options.parts = options.parts or list(PARTS)
    for name in options.parts:
        if name not in PARTS:
            parser.error(f"no such part: {name}")

    texts = {"--data": options.data}
    if PARTS_THAT_SCORE.intersection(options.parts):
        texts["--test-text"] = options.test_text
    for flag, path in texts.items():
        if not path.is_file():
            parser.error(f"there is no {path}. Pass {flag}; docs/performance.md says what it holds")
    return options


def main() -> None:
    options = parse_options()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        bench = Bench(work, options.data.resolve(), options.test_text.resolve(), options.rounds)
        for name in options.parts:
            part = PARTS[name]
            print(f"\n## {name}\n\n{part.__doc__}", flush=True)
            part(bench)


if __name__ == "__main__":
    main()
