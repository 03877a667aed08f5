"""Whole process against whole process: the same samples, dtype and cores."""

import json
import sys

from benchmarks.harness import HERE, SMOL, Bench, header, measure, row


def speed(bench: Bench) -> None:
    """SmolLM2-135M, 32 samples. The tools take turns, and each one's best round counts."""
    cases = {"fp8": ("llm-compressor", "modelopt"), "int8": ("llm-compressor",)}
    header("Recipe", "Peer", "Peer, s", "distquant, s", "Times as fast", "Every round, peer / ours")
    bench.distquant("quantize", *bench.job(SMOL, "w8"))  # so that no timed run downloads
    for recipe, peers in cases.items():
        times: dict[str, list[float]] = {name: [] for name in ("distquant", *peers)}
        for _ in range(bench.rounds):
            times["distquant"].append(bench.distquant("quantize", *bench.job(SMOL, recipe)).seconds)
            for peer in peers:
                times[peer].append(bench.peer(peer, *bench.job(SMOL, recipe)).seconds)
        for peer in peers:
            theirs, ours = min(times[peer]), min(times["distquant"])
            rounds = (", ".join(f"{t:.0f}" for t in times[name]) for name in (peer, "distquant"))
            row(recipe, peer, theirs, ours, theirs / ours, " / ".join(rounds))


def memory(bench: Bench) -> None:
    """Peak memory through to the finished fp8 export, on a random Llama of 1.2B parameters."""
    header("Tool", "Blocks", "Peak, GB")
    for blocks in (22, 44):
        job = bench.job(bench.model("1b", blocks), "fp8", samples=8)
        row("distquant", blocks, bench.distquant("quantize", *job).peak_bytes / 1e9)
    for peer in ("llm-compressor", "modelopt"):
        job = bench.job(bench.model("1b", 22), "fp8", samples=8)
        row(peer, 22, bench.peer(peer, *job).peak_bytes / 1e9)


def sweep(bench: Bench) -> None:
    """configs/sweep.yaml's 12 trials, against 12 times one llm-compressor run and its scoring."""
    config = bench.work / "sweep.yaml"
    text = (HERE.parent / "configs/sweep.yaml").read_text()
    config.write_text(text.replace("data: wikitext", f"data: {json.dumps(str(bench.test_text))}"))
    ours = bench.distquant("sweep", config, "--data", bench.data, "--out", bench.fresh("sweep"))
    one = bench.peer("llm-compressor", *bench.job(SMOL, "int8")).seconds
    one += measure(
        sys.executable, HERE / "score.py", SMOL, bench.work / "out", bench.test_text
    ).seconds
    header("Sweep, s", "One llm-compressor trial, s", "Sweep over 12 of those")
    row(ours.seconds, one, ours.seconds / (12 * one))
    print(f"\n{ours.out}")


def gpu(bench: Bench) -> None:
    """Four blocks of Llama-3 8B's and 70B's shapes, with 512 samples in bfloat16, on every GPU."""
    header("Shape", "Tool", "Recipe", "Time, s", "Host peak, GB")
    for shape in ("8b", "70b"):
        for tool, recipe in [
            ("distquant", "fp8"),
            ("distquant", "int8"),
            ("llm-compressor", "fp8"),
            ("llm-compressor", "int8"),
            ("modelopt", "fp8"),
        ]:
            job = bench.job(bench.model(shape, 4), recipe, samples=512, dtype="bfloat16")
            ours = tool == "distquant"
            run = (
                bench.distquant("quantize", *job, "--device", "cuda")
                if ours
                else bench.peer(tool, *job)
            )
            row(shape, tool, recipe, run.seconds, run.peak_bytes / 1e9)
