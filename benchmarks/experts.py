"""Measure the accuracy of a model with experts, some of which are nearly idle."""

import json
import sys
from pathlib import Path

from benchmarks.harness import Bench, header, measure, row

# Each case has our recipe with its flags, and llm-compressor's recipe if it has one to compare.
CASES = {
    "fp8": ("fp8", "fp8"),
    "w4, nearest": ("w4 --rounding nearest", "w4-awq"),
    "w4, GPTQ": ("w4 --rounding gptq", "w4-gptq"),
    "w4, GPTQ, no smoothing": ("w4 --rounding gptq --smooth none", None),
}
SAMPLES = 16


def idle_experts(bench: Bench) -> None:
    """Score a tiny Qwen3-MoE that was trained on the news text with nothing to balance its experts.

    It is calibrated on 16 samples. It is scored on the test text, and on articles that neither
    training nor calibration saw.
    """
    model = bench.work / "trained-experts"
    if not (model / "config.json").exists():
        measure(sys.executable, "-m", "benchmarks.trained_experts", model, bench.data)
    print(f"\n{(model / 'usage.txt').read_text()}")

    header("Recipe", "Tool", "KL, news", "KL, test text")
    for name, (setting, peer_recipe) in CASES.items():
        recipe, *flags = setting.split()
        bench.distquant("quantize", *bench.job(model, recipe, SAMPLES), *flags)
        row(name, "distquant", *_kl_cells(bench, model, bench.work / f"out/exports/hf-{recipe}"))
        if peer_recipe:
            bench.peer("llm-compressor", *bench.job(model, peer_recipe, SAMPLES))
            cells = _kl_cells(bench, model, bench.work / "out")
            row(name, f"llm-compressor, {peer_recipe}", *cells)


def _kl_cells(bench: Bench, model: Path, export: Path) -> list[str]:
    """Return an export's KL on the held-out articles and on the test text, as table cells."""
    cells = []
    for text in (model / "held-out.txt", bench.test_text):
        scores = json.loads(bench.score(model, export, text).out)
        cells.append(f"{scores['kl']:.5f}")
    return cells
