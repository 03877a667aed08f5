"""Measure the KL, time and memory of five recipes on two larger models, beside llm-compressor."""

import json
from pathlib import Path

from benchmarks.harness import Bench, Measured, header, row

DENSE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WITH_EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
# This maps each of our recipes to the setting of `peers/run_llm_compressor.py` beside it.
PEER_RECIPES = {
    "fp8": "fp8",
    "int8": "int8-alpha0.8-fast",
    "int8-static": "int8-static-alpha0.8-fast",
    "w4": "w4-gptq-fast",
    "nvfp4": "nvfp4-gptq-fast",
}
_SAMPLES = 8
_WINDOWS = 4


def larger_models(bench: Bench) -> None:
    """Score SmolLM2-1.7B and a Granite with experts on 4 windows, calibrated on 8 samples."""
    header("Model", "Recipe", "Tool", "KL", "CPU, s", "Peak, GB")
    for model in (DENSE, WITH_EXPERTS):
        for recipe, peer_recipe in PEER_RECIPES.items():
            if (model, recipe) == (WITH_EXPERTS, "int8-static"):
                continue  # No server loads experts with static INT8 scales, so we export none.
            ours = bench.distquant("quantize", *bench.job(model, recipe, _SAMPLES))
            export = bench.work / f"out/exports/hf-{recipe}"
            row(model, recipe, "distquant", *_figures(bench, model, export, ours))

            theirs = bench.peer("llm-compressor", *bench.job(model, peer_recipe, _SAMPLES))
            figures = _figures(bench, model, bench.work / "out", theirs)
            row(model, recipe, "llm-compressor", *figures)


def _figures(bench: Bench, model: str, export: Path, job: Measured) -> list[object]:
    """Return an export's KL, and the time and memory of the job that made it.

    `distquant eval` gives the KL, since transformers can't load Granite's quantized experts.
    """
    text = ("--data", bench.test_text, "--samples", _WINDOWS, "--seq-len", 512)
    printed = bench.distquant("eval", export, "--reference", model, *text, "--json").out
    (scores,) = json.loads(printed)["folders"]
    return [f"{scores['kl']:.4f}", round(job.cpu_seconds), job.peak_bytes / 1e9]
