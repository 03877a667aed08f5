"""--dry-run, and the same checks at the start of a real run."""

import json
import re
import shlex
import shutil
from types import SimpleNamespace

import pytest
from helpers import distquant, refusal, stored_result
from rich.filesize import decimal

from distquant.config.arguments import parse_command
from distquant.pipeline.forecast import duration
from distquant.store.result import export_bytes, result_bytes

LLAMA_405B = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "num_hidden_layers": 126,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}


@pytest.fixture
def large_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**13))


@pytest.fixture
def dry_run(tmp_path, large_disk):
    """A function that makes a dry run of a model's config, and returns its rows by their labels."""

    def rows_of(config, *flags, status=0):
        (tmp_path / "config.json").write_text(json.dumps(config))
        flags = ("--out", tmp_path / "run", "--dry-run", *flags)
        lines = distquant("quantize", tmp_path, *flags, status=status).out.splitlines()
        labelled = [line for line in lines if not line.startswith(" ")]
        return dict(re.split(r": +", line, maxsplit=1) for line in labelled)

    return rows_of


@pytest.mark.usefixtures("large_disk")
def test_a_dry_run_needs_only_the_config_of_405b(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_405B))
    command = ("quantize", tmp_path, "--out", tmp_path / "run", "--dry-run", "--workers", 16)
    report = distquant(*command).out
    assert "126 blocks, 811.7 GB in bfloat16" in report and "16, with up to 8 blocks each" in report
    assert re.search(r"Export hf-fp8: +possible, about 410\.1 GB", report)
    assert re.search(r"Object store: +17\.2 GB", report)
    assert 6.4 < float(re.search(r"Device memory: +([\d.]+) GB", report)[1]) < 40

    exports = ("--export", "hf", "--export", "tensorrt-llm", "--tp", 3)
    report = distquant(*command, *exports, status=2).out
    assert re.search(r"hf-fp8: +possible", report)
    assert re.search(r"tensorrt-llm: +impossible", report)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", ["float", "int8", "fp8"])
def test_disk_estimates_are_close(recipe, tiny, data, tmp_path):
    distquant("quantize", tiny(hidden_size=256), "--out", tmp_path, "--recipe", recipe, *data)
    result = stored_result(tmp_path)
    for estimate, folder in ((result_bytes, "results"), (export_bytes, "exports")):
        size = sum(path.stat().st_size for path in (tmp_path / folder).rglob("*.safetensors"))
        assert estimate(result.source, result.plan) == pytest.approx(size, rel=0.06, abs=1000)


def test_too_little_disk_is_refused_first(tiny, data, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    for flags in ((), ("--dry-run",)):
        assert "1.0 kB free" in refusal("quantize", tiny(), "--out", tmp_path, *data, *flags)


@pytest.mark.parametrize(("unit", "megabytes"), [("NODE", 100), ("CPU", 25), ("GPU", 50)])
def test_too_small_an_allocation_is_refused_first(
    unit, megabytes, tiny, data, tmp_path, monkeypatch
):
    allocation = {f"MEM_PER_{unit}": megabytes, "CPUS_ON_NODE": 4, "GPUS_ON_NODE": 2}
    for name, value in allocation.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    err = refusal("quantize", tiny(), "--out", tmp_path, *data)
    assert "of host memory, and has 104.9 MB" in err


def test_the_submit_line_asks_for_enough_and_holds_the_same_job(dry_run, text_file, tmp_path):
    flags = ["--device", "cuda", "--workers", "16", "--recipe", "nvfp4", "--alpha", "0.5", "--pack"]
    flags += ["--layers", "self_attn=fp8", "--data", f"{text_file},weight=3", "--column=-it's $x"]
    rows = dry_run(LLAMA_405B, *flags)
    words = shlex.split(rows["Submit"])
    slurm_words = words[3 : words.index("--")]
    resources = dict(zip(slurm_words[::2], slurm_words[1::2], strict=True))
    assert resources["--nodes"] == "2"
    assert resources["--gpus-per-node"] == "8"
    assert resources["--cpus-per-task"] == "32"

    worker_gigabytes = float(re.search(r"([\d.]+) GB for each GPU worker", rows["Host memory"])[1])
    assert 8 * worker_gigabytes < int(resources["--mem"].removesuffix("G")) < 20 * worker_gigabytes
    assert "H100" in rows["Time's method"]

    _, typed = parse_command(["quantize", str(tmp_path), "--out", str(tmp_path / "run"), *flags])
    _, submitted = parse_command(words[words.index("--") + 1 :])
    assert submitted == typed


def gigabytes_in(text):
    sizes = re.findall(r"([\d.]+) ([MG])B", text)
    return [float(number) / {"M": 1000, "G": 1}[unit] for number, unit in sizes]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_time_is_called_a_floor_and_each_memory_is_the_sum_of_its_parts(device, dry_run):
    rows = dry_run(LLAMA_405B, "--device", device, "--workers", 16)
    assert "or more. This is a floor" in rows["Time"]
    for label in ("Device memory", "Host memory"):
        total, *parts = gigabytes_in(rows[label])
        assert len(parts) > 2 and sum(parts) == pytest.approx(total, abs=0.3)
    gibibytes = re.search(r"--mem (\d+)G", rows["Submit"])[1]
    assert rows["Node memory"].startswith(f"{gibibytes}G (workers ")
    gigabytes = int(gibibytes) * 2**30 / 1e9
    assert sum(gigabytes_in(rows["Node memory"])) == pytest.approx(gigabytes, abs=1.3)


def test_an_impossible_job_gets_no_time_and_no_submit_line(dry_run):
    rows = dry_run(LLAMA_405B, "--export", "tensorrt-llm", "--tp", 3, status=2)
    assert rows["Export tensorrt-llm"].startswith("impossible")
    assert not {"Time", "Time's method", "Node memory", "Submit"} & rows.keys()


def test_the_forecast_as_data_agrees_with_the_text(dry_run, tmp_path):
    def forecast(*flags, status=0):
        command = ("quantize", tmp_path, "--out", tmp_path / "run", "--dry-run", "--json")
        return json.loads(distquant(*command, *flags, status=status).out)

    flags = ("--device", "cuda", "--workers", "16")
    rows = dry_run(LLAMA_405B, *flags)
    report = forecast(*flags)
    assert report["possible"]
    assert report["workers"] == 16
    assert report["submit"]["nodes"] == 2
    assert report["submit"]["command"] == rows["Submit"]
    assert rows["Time"].startswith(duration(report["floor_seconds"]))
    assert rows["Host memory"].startswith(decimal(sum(report["host_bytes"].values())))
    assert report["exports"][0]["size_bytes"] == pytest.approx(410.1e9, rel=1e-3)

    refused = forecast("--export", "tensorrt-llm", "--tp", 3, status=2)
    assert refused["problems"] == [refused["exports"][0]["reason"]]
    assert refused["possible"] is False
    assert refused["floor_seconds"] is None and refused["submit"] is None


@pytest.mark.usefixtures("large_disk")
def test_the_forecast_counts_the_backward_pass_of_auto(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_405B))
    command = ("quantize", tmp_path, "--out", tmp_path / "run", "--dry-run", "--json")
    plain = json.loads(distquant(*command, "--device", "cuda").out)
    auto = json.loads(distquant(*command, "--device", "cuda", "--keep-float", "auto:2").out)
    assert auto["floor_seconds"] > 2 * plain["floor_seconds"]
    assert auto["disk_bytes"]["snapshots"] > plain["disk_bytes"]["snapshots"]


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_size_budget_is_planned_from_the_config_alone(name, dry_run, tiny, tmp_path):
    config = json.loads((tiny(name) / "config.json").read_text())
    budget = ("--recipe", "nvfp4", "--promote-to", "fp8", "--max-size")
    assert "up to 5.0 MB with the promoted layers" in str(dry_run(config, *budget, "5MB"))
    assert "over --max-size" in str(dry_run(config, *budget, "1kB", status=2))
    job = ("quantize", tmp_path, "--out", tmp_path / "run", *budget, "5MB")
    resources = ("--cpus-per-task", 1, "--mem", "4G")  # With these, Slurm is asked nothing.
    assert "#SBATCH" in distquant("submit", "slurm", *resources, "--print", "--", *job).out


def test_the_statistics_of_experts_are_estimated_by_their_share(tiny, data, tmp_path):
    sizes = {"num_experts": 16, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    command = ("quantize", tiny("qwen3_moe", **sizes), "--out", tmp_path, *data, "--samples", 100)
    estimate = re.search(r"statistics ([\d.]+) (k|M)B", distquant(*command, "--dry-run").out)
    distquant(*command)
    size = (tmp_path / "calibration/block-0000.safetensors").stat().st_size
    assert float(estimate[1]) * {"k": 1e3, "M": 1e6}[estimate[2]] == pytest.approx(size, rel=0.25)


def test_a_dry_run_names_missing_data_and_an_export_that_no_server_loads(tiny, tmp_path):
    command = ("quantize", tiny("mixtral"), "--out", tmp_path, "--dry-run")
    assert "Nothing would load" in refusal(*command, "--recipe", "int8-static")
    assert "There is no file" in refusal(*command, "--data", "absent.jsonl")


def test_a_sweeps_dry_run_checks_every_trial(tiny, text_file, tmp_path):
    sizes = {"data": str(text_file), "samples": 4}
    config = {
        "model": str(tiny()),
        **sizes,
        "grid": {"recipe": ["fp8", "fp8-block"]},
        "eval": sizes,
    }
    file = tmp_path / "sweep.yaml"
    file.write_text(json.dumps(config))
    command = ("sweep", file, "--out", tmp_path / "sweep", "--dry-run")
    count, cost, failure = distquant(*command).out.splitlines()
    assert count.startswith("2 trials") and failure.startswith("Trial 2 would fail")
    assert "0 are done" in count and "1 new calibration" in cost
    assert "Every trial would fail" in refusal(*command, "--recipe", "fp8-block")
