"""The accuracy of a model with experts, some of which are nearly idle."""

import json
import sys

from benchmarks.harness import HERE, Bench, header, measure, row

CASES = {
    "fp8": (("fp8",), "fp8"),
    "w4": (("w4",), "w4-awq"),
    "w4, GPTQ": (("w4", "--rounding", "gptq"), "w4-gptq"),
    "w4, GPTQ, no smoothing": (("w4", "--rounding", "gptq", "--smooth", "none"), None),
}


def idle_experts(bench: Bench) -> None:
    """A tiny Qwen3-MoE, trained on the news text with nothing to balance its experts. It is
    calibrated on 16 samples, and scored on articles that neither step saw and on the test text."""
    model = bench.work / "trained-experts"
    if not (model / "config.json").exists():
        measure(sys.executable, "-m", "benchmarks.trained_experts", model, bench.data)
    print(f"\n{(model / 'usage.txt').read_text()}")

    def scored(folder: object) -> list[str]:
        commands = (
            (HERE / "score.py", model, folder, t) for t in (model / "held-out.txt", bench.test_text)
        )
        return [f"{json.loads(measure(sys.executable, *each).out)['kl']:.5f}" for each in commands]

    header("Recipe", "Tool", "KL, news", "KL, test text")
    for name, ((recipe, *flags), theirs) in CASES.items():
        bench.distquant("quantize", *bench.job(model, recipe, 16), *flags)
        row(name, "distquant", *scored(bench.work / f"out/exports/hf-{recipe}"))
        if theirs:
            bench.peer("llm-compressor", *bench.job(model, theirs, 16))
            row(name, f"llm-compressor, {theirs}", *scored(bench.work / "out"))
