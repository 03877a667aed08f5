"""Compare distquant's time and memory with its peers', on the same samples, dtype and cores."""

import json

from benchmarks.harness import HERE, SMOL, Bench, header, row

_NEAREST = ("--rounding", "nearest")


def speed(bench: Bench) -> None:
    """Time the 8-bit recipes on SmolLM2-135M, with 32 samples."""
    _start_speed_table(bench)
    compare_speed(bench, SMOL, "fp8", {"llm-compressor": "fp8", "modelopt": "fp8"})
    compare_speed(bench, SMOL, "int8", {"llm-compressor": "int8"})


def speed_nvfp4(bench: Bench) -> None:
    """Time `nvfp4` on SmolLM2-135M, against llm-compressor's method of the closest accuracy."""
    _start_speed_table(bench)
    compare_speed(bench, SMOL, "nvfp4", {"llm-compressor": "nvfp4-gptq-fast"}, *_NEAREST)


def speed_w4(bench: Bench) -> None:
    """Time `w4` on SmolLM2-135M against llm-compressor's GPTQ and, on 8 samples, its slow AWQ."""
    _start_speed_table(bench)
    compare_speed(bench, SMOL, "w4", {"llm-compressor": "w4-awq-fast"}, *_NEAREST, samples=8)
    compare_speed(bench, SMOL, "w4", {"llm-compressor": "w4-gptq-fast"}, "--rounding", "gptq")


def overhead(bench: Bench) -> None:
    """Time a job on SmolLM2-135M against only loading it and passing the text through its blocks.

    That bare pass uses distquant's matrix library beside `fp8`, and stock torch beside `best`.
    """
    _start_speed_table(bench)
    compare_speed(bench, SMOL, "fp8", {"bare": "tuned"})
    compare_speed(bench, SMOL, "w4", {"bare": "stock"}, "--rounding", "best")


def speed_experts(bench: Bench) -> None:
    """Time a random Qwen3-MoE of 4 blocks and width 512, whose tokens each take 8 experts."""
    _start_speed_table(bench)
    compare_speed(bench, bench.model("moe128", 4), "fp8", {"llm-compressor": "fp8"})

    header("Recipe", "16 experts, CPU s", "160 experts, CPU s", "Ratio", "The ring's ratio")
    for recipe in ("fp8", "w4"):
        few = bench.distquant("quantize", *bench.job(bench.model("moe16", 4), recipe), *_NEAREST)
        many = bench.distquant("quantize", *bench.job(bench.model("moe160", 4), recipe), *_NEAREST)
        cpu_ratio = many.cpu_seconds / few.cpu_seconds
        ring_ratio = many.stage_seconds("Calibrating") / few.stage_seconds("Calibrating")
        row(recipe, few.cpu_seconds, many.cpu_seconds, cpu_ratio, ring_ratio)


def memory(bench: Bench) -> None:
    """Measure the peak memory of a whole `fp8` job, on a random Llama of 1.2B parameters."""
    header("Tool", "Blocks", "Peak, GB")
    for blocks in (22, 44):
        job = bench.job(bench.model("1b", blocks), "fp8", samples=8)
        row("distquant", blocks, bench.distquant("quantize", *job).peak_bytes / 1e9)
    for peer in ("llm-compressor", "modelopt"):
        job = bench.job(bench.model("1b", 22), "fp8", samples=8)
        row(peer, 22, bench.peer(peer, *job).peak_bytes / 1e9)


def eval_memory(bench: Bench) -> None:
    """Measure the peak memory of `eval` on 2 windows, with 3 and 12 blocks of the 1.2B Llama."""
    header("Blocks", "Peak, GB")
    for blocks in (3, 12):
        model = bench.model("1b", blocks)
        bench.distquant("quantize", *bench.job(model, "w8"))
        export = bench.work / "out/exports/hf-w8"
        text = ("--data", bench.test_text, "--samples", 2)
        evaluation = bench.distquant("eval", export, "--reference", model, *text)
        row(blocks, evaluation.peak_bytes / 1e9)


def sweep(bench: Bench) -> None:
    """Time configs/sweep.yaml's 12 trials against one unscored job, and a peer's scored job."""
    example = (HERE.parent / "configs/sweep.yaml").read_text()
    quoted_path = json.dumps(str(bench.test_text))
    config_file = bench.work / "sweep.yaml"
    config_file.write_text(example.replace("data: wikitext", f"data: {quoted_path}"))
    out = bench.fresh("sweep")
    whole_sweep = bench.distquant("sweep", config_file, "--data", bench.data, "--out", out)

    peer_job = bench.peer("llm-compressor", *bench.job(SMOL, "int8"))
    peer_scoring = bench.score(SMOL, bench.work / "out", bench.test_text)
    peer_seconds = peer_job.seconds + peer_scoring.seconds
    unscored_seconds = bench.distquant("quantize", *bench.job(SMOL, "int8")).seconds

    header("Sweep, s", "One unscored job, s", "Jobs", "One llm-compressor trial, s", "Trials")
    seconds = whole_sweep.seconds
    row(seconds, unscored_seconds, seconds / unscored_seconds, peer_seconds, seconds / peer_seconds)
    print(f"\n{whole_sweep.out}")


def compare_speed(
    bench: Bench,
    model: object,
    recipe: str,
    peer_recipes: dict[str, str],
    *flags: object,
    samples: int = 32,
) -> None:
    """Time one job in distquant and in each peer, and print a row for each peer.

    The tools alternate, and each one's best round counts. `flags` go to distquant alone.
    """
    our_times = []
    peer_times: dict[str, list[float]] = {peer: [] for peer in peer_recipes}
    for _ in range(bench.rounds):
        our_job = bench.distquant("quantize", *bench.job(model, recipe, samples), *flags)
        our_times.append(our_job.seconds)
        for peer, peer_recipe in peer_recipes.items():
            peer_job = bench.peer(peer, *bench.job(model, peer_recipe, samples))
            peer_times[peer].append(peer_job.seconds)

    setting = " ".join(str(word) for word in (recipe, *flags))
    our_best = min(our_times)
    for peer, peer_recipe in peer_recipes.items():
        peer_best = min(peer_times[peer])
        rounds = f"{_list_times(peer_times[peer])} / {_list_times(our_times)}"
        row(setting, f"{peer}, {peer_recipe}", peer_best, our_best, peer_best / our_best, rounds)


def _start_speed_table(bench: Bench) -> None:
    """Print the table's header, and run an untimed job so that no timed one downloads the model."""
    header("Recipe", "Peer", "Peer, s", "distquant, s", "Times as fast", "Every round, peer / ours")
    bench.distquant("quantize", *bench.job(SMOL, "w8"))


def _list_times(times: list[float]) -> str:
    return ", ".join(f"{seconds:.1f}" for seconds in times)
