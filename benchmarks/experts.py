"""Models with experts: accuracy where some are nearly idle, and memory at DeepSeek-V3's sizes."""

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


def large_block(bench: Bench) -> None:
    """One block of DeepSeek-V3's shapes with 128 experts, in bfloat16, on 128 tokens."""
    model = bench.model("deepseek-v3", 1)
    size = (model / "model.safetensors").stat().st_size - 2 * 2 * 49152 * 7168  # less the tables
    header("Recipe", "Block, GB", "Limit, GB", "Peak, GB", "Estimate, GB", "Ratio", "Time, s")
    for recipe, *flags in (("fp8",), ("int8", "--alpha", 0.5)):
        job = [
            *bench.job(model, recipe, 1, "bfloat16"),
            "--seq-len",
            128,
            "--device",
            "cpu",
            *flags,
        ]
        expected, run = bench.estimate(*job), bench.distquant("quantize", *job)
        peak, name = run.peak_bytes / 1e9, " ".join(map(str, [recipe, *flags]))
        row(name, size / 1e9, 2 * size / 1e9 + 1, peak, expected, expected / peak, run.seconds)
