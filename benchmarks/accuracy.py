"""KL and perplexity of exports as transformers runs them, ours and the peers'."""

import json
import sys
from pathlib import Path

from benchmarks.harness import HERE, SMOL, Bench, header, measure, row

OURS = [
    *("fp8", "fp8 --rounding best", "fp8-dynamic", "w8"),
    *("int8", "int8 --rotate --rounding gptq", "int8-static", "int8-static --keep-float auto:6"),
    *("w4", "w4 --rounding best", "nvfp4", "nvfp4 --rounding best"),
    *("nvfp4 --layers self_attn=fp8", "nvfp4-weights", "mxfp4", "mxfp4-weights"),
]
THEIRS = {
    "llm-compressor": ["fp8", "int8", "w4-gptq", "w4-awq", "nvfp4-gptq"],
    "auto-round": ["w4-light", "w4-default"],
}
SECOND_MODEL = "HuggingFaceTB/SmolLM2-360M"


def accuracy(bench: Bench) -> None:
    """SmolLM2-135M, calibrated on 32 samples and scored on 8 windows of 512 tokens."""

    def scored(tool: str, setting: str, cpu_seconds: float, folder: Path) -> int:
        command = (sys.executable, HERE / "score.py", SMOL, folder, bench.test_text)
        first, other = (json.loads(measure(*command, skip).out) for skip in (0, 40))
        size = sum(path.stat().st_size for path in folder.iterdir())
        kls = (f"{each['kl']:.4f}" for each in (first, other))
        text = ("--data", bench.test_text, "--samples", 8, "--json")
        ours = json.loads(bench.distquant("eval", folder, "--reference", SMOL, *text).out)
        row(
            tool,
            setting,
            *kls,
            f"{ours['folders'][0]['kl']:.4f}",
            first["perplexity"],
            size / 1e6,
            round(cpu_seconds),
        )
        return size

    def ours(setting: str) -> int:
        recipe, *flags = setting.split()
        took = bench.distquant("quantize", *bench.job(SMOL, recipe), *flags).cpu_seconds
        return scored("distquant", setting, took, *(bench.work / "out/exports").iterdir())

    header("Tool", "Setting", "KL", "KL, other windows", "By eval", "Perplexity", "MB", "CPU, s")
    sizes = {setting: ours(setting) for setting in OURS}
    ours(f"w4 --promote-to w8 --max-size {sizes['w4'] + (sizes['w8'] - sizes['w4']) // 4}")
    for peer, recipes in THEIRS.items():
        for recipe in recipes:
            took = bench.peer(peer, *bench.job(SMOL, recipe)).cpu_seconds
            scored(peer, recipe, took, bench.work / "out")


def second_model(bench: Bench) -> None:
    """SmolLM2-360M, on which nothing was tuned: 16 samples, and 4 windows of the test text."""
    config = {"model": SECOND_MODEL, "dtype": "float32", "samples": 16, "recipe": "w4"}
    config |= {"grid": {"rounding": ["nearest", "best"]}}
    config |= {"eval": {"data": str(bench.test_text), "samples": 4}}
    (path := bench.work / "second.yaml").write_text(json.dumps(config))
    print(bench.distquant("sweep", path, "--data", bench.data, "--out", bench.fresh()).out)
