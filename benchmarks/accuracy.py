"""Measure the KL and perplexity of our exports and the peers', as transformers runs them."""

import json
from pathlib import Path

from benchmarks.harness import SMOL, Bench, header, row

# Each setting is a recipe, followed by any further flags.
OUR_SETTINGS = [
    "fp8",
    "fp8 --rounding best",
    "fp8-dynamic",
    "w8",
    "int8",
    "int8-static",
    "w5",
    "w5 --rounding best",
    "w4",
    "w4 --rounding nearest",
    "w3",
    "nvfp4",
    "nvfp4 --rounding nearest",
    "nvfp4-weights",
    "mxfp4",
    "mxfp4-weights",
]
PEER_RECIPES = {
    "llm-compressor": ["fp8", "int8", "w4-gptq", "w4-awq", "nvfp4-gptq"],
    "auto-round": ["w4-light", "w4-default"],
}
_SKIPPED_WINDOWS = 40  # The second score starts this far into the test text.


def accuracy(bench: Bench) -> None:
    """Score SmolLM2-135M on 8 windows of 512 tokens, after calibrating it on 32 samples."""
    header("Tool", "Setting", "KL", "KL, other windows", "By eval", "Perplexity", "MB", "CPU, s")
    sizes = {}
    for setting in OUR_SETTINGS:
        sizes[setting] = _quantize_and_score(bench, setting)

    budget = sizes["w4"] + (sizes["w8"] - sizes["w4"]) // 4
    _quantize_and_score(bench, f"w4 --promote-to w8 --max-size {budget}")

    for peer, recipes in PEER_RECIPES.items():
        for recipe in recipes:
            job = bench.peer(peer, *bench.job(SMOL, recipe))
            _print_scores(bench, peer, recipe, job.cpu_seconds, bench.work / "out")


def _quantize_and_score(bench: Bench, setting: str) -> int:
    """Quantize SmolLM2 with distquant, print its row, and return the export's size in bytes."""
    recipe, *flags = setting.split()
    job = bench.distquant("quantize", *bench.job(SMOL, recipe), *flags)
    (export,) = (bench.work / "out/exports").iterdir()
    _print_scores(bench, "distquant", setting, job.cpu_seconds, export)
    return _folder_bytes(export)


def _print_scores(bench: Bench, tool: str, setting: str, cpu_seconds: float, export: Path) -> None:
    """Score an export of SmolLM2 in transformers and with `distquant eval`, and print its row."""
    first_windows = json.loads(bench.score(SMOL, export, bench.test_text).out)
    other_windows = json.loads(bench.score(SMOL, export, bench.test_text, _SKIPPED_WINDOWS).out)

    text = ("--data", bench.test_text, "--samples", 8)
    evaluation = bench.distquant("eval", export, "--reference", SMOL, *text, "--json")
    by_eval = json.loads(evaluation.out)["folders"][0]

    kls = [f"{scores['kl']:.4f}" for scores in (first_windows, other_windows, by_eval)]
    megabytes = _folder_bytes(export) / 1e6
    row(tool, setting, *kls, first_windows["perplexity"], megabytes, round(cpu_seconds))


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())
