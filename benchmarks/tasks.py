"""Time the scoring of tasks on the ring, beside lm-evaluation-harness with its own backend."""

import json
import sys

from benchmarks.harness import HERE, SMOL, Bench, header, measure, row
from tests.support import local_tasks

_RECIPES = ("fp8", "w8", "w4")
_QUESTIONS = 40
# HellaSwag's starts and endings are about this long.
_START_WORDS = 35
_ENDING_WORDS = 20
_BATCH_SIZES = (8, 32)


def tasks(bench: Bench) -> None:
    """Score three exports and the float model on two tasks that are written from the test text."""
    folder = bench.fresh("tasks")
    folder.mkdir()
    paragraphs = bench.test_text.read_text(encoding="utf-8").splitlines()
    files = [
        local_tasks.endings_task(folder, paragraphs, _QUESTIONS, _START_WORDS, _ENDING_WORDS),
        local_tasks.next_word_task(folder, paragraphs, _QUESTIONS),
    ]
    job = bench.job(SMOL, _RECIPES[0], samples=4)
    targets = [f"--export=hf:{recipe}" for recipe in _RECIPES]
    bench.distquant("quantize", *job, *targets, "--rounding", "nearest")
    exports = [bench.work / f"out/exports/hf-{recipe}" for recipe in _RECIPES]

    header("Tool", "Time, s", "Peak memory, GB", "Accuracy in `endings`: float, then each export")
    command = ("eval", *exports, "--reference", SMOL, "--out", folder / "report", "--json")
    ours = bench.distquant(*command, "--tasks", *files)
    endings = [scores["tasks"][0] for scores in json.loads(ours.out)["folders"]]
    accuracies = [endings[0]["float_accuracy"], *(task["accuracy"] for task in endings)]
    row("distquant", ours.seconds, ours.peak_bytes / 1e9, accuracies)

    script = (sys.executable, HERE / "peers/run_lm_eval.py", SMOL, *exports, "--tasks", *files)
    for batch_size in _BATCH_SIZES:
        theirs = measure(*script, "--batch-size", batch_size)
        results = json.loads(theirs.out.splitlines()[-1])
        accuracies = [result["endings"]["acc_norm,none"] for result in results]
        tool = f"lm-eval, batches of {batch_size}"
        row(tool, theirs.seconds, theirs.peak_bytes / 1e9, accuracies)
