"""Jobs on real Slurm with two nodes. One cluster runs them all: see slurm_jobs.py."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import models
import pytest
import slurm_jobs
from helpers import ROOT, digests
from needs import apart
from ring_case import with_one_thread
from slurm_jobs import AWKWARD, AWKWARD_RUN, INTERFACE_IP

from distquant.cluster import session

pytestmark = [pytest.mark.slow, pytest.mark.needs("slurm", "mounts")]

HUB_TOKEN = "hf_" + "made0up" * 5
BLOCKS = 24


@pytest.fixture(scope="module")
def job_arguments(tiny, text_file):
    """The model and the flags of the long `quantize` jobs."""
    flags = ("--data", text_file, "--samples", 48, "--batch-size", 1, "--seq-len", 32)
    return [str(word) for word in (tiny(num_hidden_layers=BLOCKS), *flags)]


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(prefix="sl", dir="/tmp") as name:  # Sockets need a short path.
        yield Path(name)


@pytest.fixture(scope="module")
def study(folder, tiny, text_file):
    (folder / "test.txt").write_text("\n".join(models.TEXTS[100:]))
    grid = {
        "model": [str(tiny()), str(tiny("gpt2"))],
        "recipe": ["fp8", "int8", "int8-static"],
        "seed": [1, 2, 3],
    }
    texts = [{"data": str(folder / "test.txt"), "samples": 2, "seq_len": n} for n in (24, 32)]
    config = {"data": str(text_file), "samples": 6, "seq_len": 32, "device": "cpu", "eval": texts}
    (folder / "study.yaml").write_text(json.dumps(config | {"grid": grid}))
    return folder / "study.yaml"


@pytest.fixture(scope="module")
def seen(folder, job_arguments, study):
    """Start the cluster, run every scenario of slurm_jobs.py, and return what each one saw."""
    for name in ("t", "home", "work"):
        (folder / name).mkdir()
    # With this file, Ray makes no query to a cloud's metadata server.
    (folder / "home/ray_bootstrap_config.yaml").write_text("{}")
    variables = {
        **session.NO_USAGE_STATS,
        **session.LOOPBACK_ONLY,
        "HOME": str(folder / "home"),
        "TMPDIR": str(folder / "t"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_TOKEN": HUB_TOKEN,
        "NODE_CPUS": "16",
        "NODE_MEM_MB": "32768",
        "NODE_GPUS": str(slurm_jobs.GPUS_PER_NODE),
    }
    cluster = ["bash", ROOT / "tests/support/slurm-up.sh", "run", folder / "slurm", "2"]
    # The test cluster listens wherever the host's name resolves to, which has to be loopback.
    host = socket.gethostname()
    (folder / "hosts").write_text(f"127.0.0.1 localhost {host} {host.partition('.')[0]}\n")
    on_loopback = apart(("mount", "--bind", folder / "hosts", "/etc/hosts"))
    scenarios = [sys.executable, slurm_jobs.__file__, folder / "work", *job_arguments]
    command = [*on_loopback, *cluster, *scenarios]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=1200
    )
    logs = "\n".join(log.read_text() for log in sorted((folder / "work").rglob("*.log")))
    assert done.returncode == 0, logs + done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, job_arguments):
    """The digests of the exports that the same job gives without a cluster."""
    run = tmp_path_factory.mktemp("one") / "run"
    with_one_thread("quantize", *job_arguments, "--out", run, "--device", "cpu", "--workers", 1)
    return digests(run / "exports")


def test_two_nodes_give_the_bytes_of_one_process(seen, folder, one_process):
    job = seen["plain"]
    assert (job["exit"], job["State"]) == (0, "COMPLETED"), job["log"]
    assert re.findall(r"Worker (\d+):.*GPU", job["log"]) == ["0", "1"]
    assert digests(folder / "work" / AWKWARD / AWKWARD_RUN / "exports") == one_process


def test_ray_is_sized_from_the_allocation_on_the_chosen_interface(seen):
    for node in ("n1", "n2"):
        line = f"Node {node}: Ray at {INTERFACE_IP}, with 2 CPU(s), 1 GPU(s), 4096 MiB"
        assert line in seen["plain"]["log"]
    assert "set up in main" in seen["plain"]["log"]


def test_preemption_and_the_time_limit_change_no_byte(seen, folder, one_process):
    job = seen["troubled"]
    assert (job["State"], job["RestartCnt"]) == ("COMPLETED", "2"), job["log"]
    first, second, third = re.split(r"Job \d+, start \d", job["log"])[1:]
    assert "DUE TO PREEMPTION" in first
    assert "Early warning" in second
    assert "Requeueing" in second
    earlier = int(re.search(r"Resuming at block (\d+)", second)[1])
    later = int(re.search(r"Resuming at block (\d+)", third)[1])
    # A snapshot after block N resumes at N + 1, so the warning made a later one.
    assert 0 < earlier <= seen["snapshot_before_warning"] < later - 1, job["log"]
    # The driver was suspended during the second start, which must cost it no worker.
    assert "Lost a worker" not in second, job["log"]
    assert digests(folder / "work/troubled/exports") == one_process


def test_preemption_with_a_grace_time_requeues(seen):
    assert seen["grace"]["RestartCnt"] == "1", seen["grace"]["log"]
    assert "Requeueing" in seen["grace"]["log"]


def test_only_the_loss_of_rays_head_stops_the_command(seen):
    log = seen["ray_lost"]["log"]
    assert re.search("n2: Ray's raylet died.*n1: Ray's .* died.*Ray has stopped", log, re.S), log
    assert seen["ray_lost"]["exit"] == 75


def test_a_job_that_saves_nothing_is_not_requeued(seen):
    job = seen["no_progress"]
    assert (job["exit"], job["State"], job["RestartCnt"]) == (75, "FAILED", "0"), job["log"]
    assert "longer --time" in job["log"]


def test_a_sweep_runs_as_a_job(seen, folder):
    assert seen["sweep"]["exit"] == 0, seen["sweep"]["log"]
    fp8, w8 = json.loads((folder / "work/sweep/results.json").read_text())
    assert fp8["kl"] > w8["kl"] > 0
    assert "Worker 1:" in seen["sweep"]["log"]
    # The job named no CPUs, so it got our default for one GPU.
    assert seen["sweep"]["log"].count("with 4 CPU(s), 1 GPU(s)") == 2


def test_an_array_with_a_killed_task_gives_the_table_of_one_process(seen, folder, study, tmp_path):
    first, second = seen["study"]["tasks"]
    assert seen["study"]["killed"]["State"] == "FAILED"
    assert first["State"] == second["State"] == "COMPLETED"
    assert second["RestartCnt"] == "1"
    assert second["log"].partition("start 2")[2].count("Scoring 3 new") <= 2, second["log"]
    with_one_thread("sweep", study, "--out", tmp_path)
    assert len(json.loads((tmp_path / "results.json").read_text())) == 2 * 3 * 3 * 2
    for name in ("results.csv", "summary.csv", "table.md"):
        assert (folder / "work/study" / name).read_text() == (tmp_path / name).read_text()


def test_wait_gives_the_commands_exit_code(seen):
    assert seen["mistake"]["exit"] == 2
    assert "no-such-run is not a run folder" in seen["mistake"]["log"]


def test_wait_fails_for_a_job_cancelled_in_the_queue(seen):
    assert seen["grace"]["State"] == "CANCELLED"
    assert seen["grace"]["exit"] != 0


def test_a_wrong_interface_ends_the_job_and_lists_the_right_ones(seen):
    assert seen["interface"]["exit"] == 2
    assert re.search("No interface 'ib9'.*lo:dq", seen["interface"]["log"])


def test_two_jobs_share_their_nodes(seen):
    together = seen["together"]
    assert together["places"] == [["RUNNING", "n[1-2]"]] * 2
    assert len(set(together["tokens"])) == len(set(together["addresses"])) == 2


def test_nothing_is_left_even_after_scancel(seen, folder):
    assert (seen["cancelled"]["State"], seen["cancelled"]["RestartCnt"]) == ("CANCELLED", "0")
    assert seen["processes_left"] == []
    assert list((folder / "t").glob("dq-*")) == []


def test_rays_dashboard_which_reports_usage_never_starts(seen):
    lines = seen["together"]["command_lines"]
    assert sum(line.split(" ")[0].endswith("/raylet") for line in lines) == 4
    assert not any("dashboard/dashboard.py" in line for line in lines)


def test_tokens_reach_no_log_file_or_command_line(seen, folder):
    files = []
    for name in ("work", "home", "slurm/log"):
        files += [path.read_bytes() for path in (folder / name).rglob("*") if path.is_file()]
    text = b"\n".join([*files, *map(str.encode, seen["together"]["command_lines"])])
    for token in (HUB_TOKEN, *seen["together"]["tokens"]):
        assert token.encode() not in text


def test_awkward_text_stays_text(seen, folder):
    assert len(seen["printed"]) == 3
    for name, job in seen["printed"].items():
        assert (job["State"], job["Comment"]) == ("COMPLETED", f"{AWKWARD}\\")
        assert list(job["files"].values()) == [f"{folder}/work/printed/{name}\n"]
    assert not list(folder.rglob("pwned"))
