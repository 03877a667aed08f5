"""KL and perplexity of exports as transformers runs them, ours and llm-compressor's."""

import json
import sys

from benchmarks.harness import HERE, SMOL, Bench, header, measure, row

OURS = [
    ("fp8",),
    ("int8",),
    ("int8", "--rotate", "--rounding", "gptq"),
    ("int8-static",),
    ("int8-static", "--keep-float", "auto:6"),
    ("w4",),
]
THEIRS = ["fp8", "int8", "w4-gptq", "w4-awq"]


def accuracy(bench: Bench) -> None:
    """SmolLM2-135M, calibrated on 32 samples and scored on 8 windows of 512 tokens."""

    def scored(folder: object) -> list[str]:
        command = (sys.executable, HERE / "score.py", SMOL, folder, bench.test_text)
        first, other = (json.loads(measure(*command, skip).out) for skip in (0, 40))
        perplexities = (f"{first[name]:.2f}" for name in ("perplexity", "float"))
        return [f"{first['kl']:.4f}", *perplexities, f"{other['kl']:.4f}"]

    header("Tool", "Setting", "KL", "Perplexity", "Float", "KL, other windows")
    for recipe, *flags in OURS:
        bench.distquant("quantize", *bench.job(SMOL, recipe), *flags)
        row(
            "distquant",
            " ".join([recipe, *flags]),
            *scored(bench.work / f"out/exports/hf-{recipe}"),
        )
    for recipe in THEIRS:
        bench.peer("llm-compressor", *bench.job(SMOL, recipe))
        row("llm-compressor", recipe, *scored(bench.work / "out"))
