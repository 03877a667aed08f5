"""The job script and the launcher's arithmetic. test_slurm_cluster.py runs real jobs."""

import json
import math
import os
import re
import signal
import subprocess
import sys
from contextlib import nullcontext

import pytest
from helpers import distquant, refusal
from hypothesis import given
from hypothesis import strategies as st

from distquant.cluster import slurm_launcher, slurm_node
from distquant.cluster.allocation import Allocation, allocation
from distquant.cluster.slurm_queue import duration_seconds, exit_code
from distquant.cluster.slurm_step import ray_environment
from distquant.config.arguments import parse_command
from distquant.errors import UserError

COMMAND = ("--", "quantize", "model", "--out", "run")


def script(*flags, command=COMMAND):
    return distquant("submit", "slurm", "--print", "--no-check", *flags, *command).out


def directives(*flags):
    return re.findall(r"^#SBATCH (.*)", script(*flags), re.MULTILINE)


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """A stand-in for Python in a job script, which prints its arguments."""
    path = tmp_path_factory.mktemp("my env") / "python"
    path.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    path.chmod(0o755)
    return path


@given(st.lists(st.sampled_from([*" \n'\"\\%#$`;*!é", "$(echo x)", "\n#SBATCH -H", "~"])))
def test_bash_hands_the_launcher_what_was_typed(echo, pieces):
    text = f"a{''.join(pieces)}z"
    command = ("--", "quantize", text, "--out", text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", str(echo))
        job = script("--interface", text, f"--srun-arg=--comment={text}", command=command)
    out = subprocess.run(["bash"], input=job, capture_output=True, text=True, check=True).stdout
    flags = [f"--interface={text}", f"--srun-arg=--comment={text}"]
    assert out.split("\0")[:-1] == ["-m", slurm_launcher.__name__, *flags, *command]


def test_a_failed_setup_line_ends_the_job():
    job = script("--setup", "(exit 7)", "--setup", "echo on")
    done = subprocess.run(["bash"], input=job, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "")


def test_every_flag_reaches_sbatch_and_the_users_own_come_last():
    names = "nodes gpus-per-node cpus-per-task mem time partition account qos constraint"
    flags = [f"--{name}={number}" for number, name in enumerate(names.split(), 1)]
    assert directives("--sbatch-arg=--no-requeue", *flags)[-10:] == [*flags, "--no-requeue"]


@pytest.mark.parametrize(
    ("typed", "directive"),
    [
        ("--exclude=n1", "--exclude=n1"),
        ("--exclude n1", "--exclude=n1"),
        (" exclude=n1", "--exclude=n1"),
        ("-x n1", "-xn1"),
        ("-xn1", "-xn1"),
    ],
)
def test_an_option_may_be_typed_as_for_sbatch(typed, directive):
    assert directives(f"--sbatch-arg={typed}")[-1] == directive


@pytest.mark.parametrize(("limit", "seconds"), [("4", 60), ("2:00:00", 300), ("0", 300)])
def test_the_warning_leaves_a_short_job_time_to_work(limit, seconds):
    assert f"--signal=B:USR1@{seconds}" in directives("--time", limit)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--account", "a\ntouch x", *COMMAND), "line break"),
        (("--log", "a\nb", *COMMAND), "another --log"),
        (("--log", "no/such/folder.log", *COMMAND), "Can't write the job's log"),
        ((*COMMAND, "--ray", "auto"), "starts its own Ray"),
        ((*COMMAND, "--samples", "many"), "--samples can't be"),
        (("--gpus-per-node", 1, "--sbatch-arg=--gres=gpu:1", *COMMAND), "not both"),
        (COMMAND, "login node"),
    ],
)
def test_mistakes_are_refused_before_the_queue(arguments, message, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert message in refusal("submit", "slurm", "--no-check", *arguments)


def test_a_job_is_checked_before_the_queue(tiny, tmp_path):
    def problem(model, *flags):
        return refusal("submit", "slurm", "--print", "--", "quantize", model, "--out", "r", *flags)

    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    assert "unheard_of" in problem(tmp_path)
    assert "--no-check" in problem(tmp_path)
    assert "There is no file" in problem(tiny(), "--data", "absent.jsonl")
    assert "--tp" in problem(tiny(), "--export", "tensorrt-llm", "--tp", 3)


def test_eight_gpus_come_with_cpus_and_memory(tiny, monkeypatch, tmp_path):
    def asked(*flags):
        job = ("--", "quantize", tiny(num_hidden_layers=8), "--out", "run", "--workers", 8)
        options = ("--print", "--gpus-per-node", "h100:8", *flags)
        text = distquant("submit", "slurm", *options, *job).out
        return dict(re.findall(r"#SBATCH --(cpus-per-task|mem)=(\d+)", text))

    monkeypatch.setenv("PATH", str(tmp_path))
    assert asked()["cpus-per-task"] == "32"
    assert int(asked()["mem"]) > 8 * 1000
    assert asked("--cpus-per-task", 9, "--sbatch-arg=--mem-per-gpu=1G") == {"cpus-per-task": "9"}


def test_submitting_imports_neither_torch_nor_ray():
    check = "import json, sys, distquant.submission.slurm_job; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", check]))
    assert not {"torch", "ray"} & set(modules)


def test_durations_follow_sbatchs_manual():
    texts = ("90", "1:30", "1:02:03", "1-2", "1-2:03", "1-02:03:04", "UNLIMITED")
    expected = [5400, 90, 3723, 93600, 93780, 93784, math.inf]
    assert [duration_seconds(text) for text in texts] == expected


def test_exit_codes_of_old_and_new_slurm():
    assert exit_code("FAILED", "512") == exit_code("FAILED", "2:0") == 2
    assert exit_code("COMPLETED", "0") == exit_code("COMPLETED", "0:0") == 0
    assert exit_code("TIMEOUT", "15") == exit_code("CANCELLED", "0:0") == 1


@pytest.mark.parametrize(
    ("variables", "gpus", "mib"),
    [
        ({"SLURM_MEM_PER_NODE": "900", "CUDA_VISIBLE_DEVICES": "2,3"}, 2, 900),
        ({"SLURM_MEM_PER_CPU": "100", "CUDA_VISIBLE_DEVICES": "NoDevFiles"}, 0, 400),
        ({"SLURM_MEM_PER_GPU": "100", "ROCR_VISIBLE_DEVICES": "0,1,2"}, 3, 300),
    ],
)
def test_the_share_of_a_node(variables, gpus, mib):
    environment = ray_environment(variables | {"SLURM_CPUS_ON_NODE": "4"})
    assert allocation(environment) == Allocation(4, gpus, mib * 2**20)


def test_ray_may_use_the_network_but_reports_nothing():
    assert ray_environment({"RAY_ADDRESS": "other:1", "RAY_AUTH_MODE": "disabled", "A": "b"}) == {
        "A": "b",
        "RAY_AUTH_MODE": "token",
        "RAY_grpc_keepalive_timeout_ms": "3600000",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off://",
        "RAY_worker_niceness": "0",
    }


def test_half_written_files_are_not_progress(tmp_path):
    _, config = parse_command(["quantize", "model", "--out", str(tmp_path)])
    for name in ("a/done", "a/.half.7.partial", ".export.7.partial/shard"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert slurm_launcher.saved_files(config) == {tmp_path / "a/done"}


def test_a_command_still_busy_at_the_time_limit_is_stopped(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "endless.yaml")
    monkeypatch.setattr(slurm_launcher, "_seconds_left", lambda _: slurm_launcher.RESERVE_SECONDS)
    command = ["convert", "--config", str(tmp_path / "endless.yaml")]
    assert slurm_launcher._run_command(command, None, "1", {signal.SIGUSR1}) == 75


@pytest.mark.parametrize("failures", [2, 3])
def test_a_failed_start_of_ray_is_tried_again(failures, monkeypatch):
    folders = []

    def start(ip, head, share, folder, spills):
        folders.append(folder)
        if len(folders) <= failures:
            raise RuntimeError("timed out")
        return "node"

    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    monkeypatch.setattr(slurm_node, "_start_daemons", start)
    monkeypatch.setattr(slurm_node.session, "without_side_services", nullcontext)
    outcome = pytest.raises(UserError, match="did not start") if failures == 3 else nullcontext()
    with outcome, slurm_node.ray_node("127.0.0.1", None, None) as node:
        assert node == "node"
    assert len(set(folders)) == 3
