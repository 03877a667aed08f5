"""Whole process against whole process: the same samples, dtype and cores."""

import json
import sys

from benchmarks.harness import HERE, SMOL, Bench, header, measure, row


def race(
    bench: Bench,
    model: object,
    recipe: str,
    peers: dict[str, str],
    *flags: object,
    samples: int = 32,
) -> None:
    """The tools take turns, and each one's best round counts. `peers` gives each one's recipe."""
    times: dict[str, list[float]] = {name: [] for name in ("distquant", *peers)}
    for _ in range(bench.rounds):
        ours = bench.distquant("quantize", *bench.job(model, recipe, samples), *flags)
        times["distquant"].append(ours.seconds)
        for peer, theirs in peers.items():
            times[peer].append(bench.peer(peer, *bench.job(model, theirs, samples)).seconds)
    for peer, theirs in peers.items():
        best, ours = min(times[peer]), min(times["distquant"])
        rounds = (", ".join(f"{t:.1f}" for t in times[name]) for name in (peer, "distquant"))
        settings = " ".join(map(str, (recipe, *flags)))
        row(settings, f"{peer}, {theirs}", best, ours, best / ours, " / ".join(rounds))


def _start(bench: Bench) -> None:
    header("Recipe", "Peer", "Peer, s", "distquant, s", "Times as fast", "Every round, peer / ours")
    bench.distquant("quantize", *bench.job(SMOL, "w8"))  # so that no timed run downloads


def speed(bench: Bench) -> None:
    """SmolLM2-135M, 32 samples, in 8 bits."""
    _start(bench)
    race(bench, SMOL, "fp8", dict.fromkeys(("llm-compressor", "modelopt"), "fp8"))
    race(bench, SMOL, "int8", {"llm-compressor": "int8"})


def speed_nvfp4(bench: Bench) -> None:
    """The same, against the method of llm-compressor's that comes closest in accuracy."""
    _start(bench)
    race(bench, SMOL, "nvfp4", {"llm-compressor": "nvfp4-gptq-fast"})


def speed_w4(bench: Bench) -> None:
    """The same in `w4`, against llm-compressor's GPTQ; and on 8 samples, against its slow AWQ."""
    _start(bench)
    race(bench, SMOL, "w4", {"llm-compressor": "w4-awq-fast"}, samples=8)
    race(bench, SMOL, "w4", {"llm-compressor": "w4-gptq-fast"}, "--rounding", "gptq")


def overhead(bench: Bench) -> None:
    """The same, against only loading the model and passing the text through its blocks: with
    our own matrix library for `fp8`, and in stock torch for `best`."""
    _start(bench)
    race(bench, SMOL, "fp8", {"bare": "tuned"})
    race(bench, SMOL, "w4", {"bare": "stock"}, "--rounding", "best")


def speed_experts(bench: Bench) -> None:
    """A random Qwen3-MoE of 4 blocks and width 512, whose tokens each take 8 experts."""
    _start(bench)
    race(bench, bench.model("moe128", 4), "fp8", {"llm-compressor": "fp8"})
    header("Recipe", "16 experts, CPU s", "160 experts, CPU s", "Ratio", "The ring's ratio")
    for recipe in ("fp8", "w4"):
        jobs = (bench.job(bench.model(f"moe{count}", 4), recipe) for count in (16, 160))
        few, many = (bench.distquant("quantize", *job) for job in jobs)
        rings = many.stage_seconds("Calibrating") / few.stage_seconds("Calibrating")
        row(recipe, few.cpu_seconds, many.cpu_seconds, many.cpu_seconds / few.cpu_seconds, rings)


def memory(bench: Bench) -> None:
    """Peak memory through to the finished fp8 export, on a random Llama of 1.2B parameters."""
    header("Tool", "Blocks", "Peak, GB")
    for blocks in (22, 44):
        job = bench.job(bench.model("1b", blocks), "fp8", samples=8)
        row("distquant", blocks, bench.distquant("quantize", *job).peak_bytes / 1e9)
    for peer in ("llm-compressor", "modelopt"):
        job = bench.job(bench.model("1b", 22), "fp8", samples=8)
        row(peer, 22, bench.peer(peer, *job).peak_bytes / 1e9)


def eval_memory(bench: Bench) -> None:
    """Peak memory of scoring a checkpoint of that Llama's blocks, on 2 windows."""
    header("Blocks", "Peak, GB")
    for blocks in (3, 12):
        bench.distquant("quantize", *bench.job(model := bench.model("1b", blocks), "w8"))
        text = ("--reference", model, "--data", bench.test_text, "--samples", 2)
        row(
            blocks,
            bench.distquant("eval", bench.work / "out/exports/hf-w8", *text).peak_bytes / 1e9,
        )


def sweep(bench: Bench) -> None:
    """configs/sweep.yaml's 12 trials, against an unscored run and a peer's scored one."""
    config = bench.work / "sweep.yaml"
    text = (HERE.parent / "configs/sweep.yaml").read_text()
    config.write_text(text.replace("data: wikitext", f"data: {json.dumps(str(bench.test_text))}"))
    ours = bench.distquant("sweep", config, "--data", bench.data, "--out", bench.fresh("sweep"))
    one = bench.peer("llm-compressor", *bench.job(SMOL, "int8")).seconds
    one += measure(
        sys.executable, HERE / "score.py", SMOL, bench.work / "out", bench.test_text
    ).seconds
    unscored = bench.distquant("quantize", *bench.job(SMOL, "int8")).seconds
    header("Sweep, s", "One unscored run, s", "Runs", "One llm-compressor trial, s", "Trials")
    row(ours.seconds, unscored, ours.seconds / unscored, one, ours.seconds / one)
    print(f"\n{ours.out}")
