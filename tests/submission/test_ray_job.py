"""`distquant submit ray`, against a real Jobs server with two nodes."""

import http.server
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from helpers import ROOT, digests
from ray_job_cluster import client_environment, free_port, jobs_cluster
from ring_case import with_one_thread
from warm_workers import warm_workers

OUR_HUB_TOKEN = "hf_OfTheSubmitter"
NODES_HUB_TOKEN = "hf_OfTheNodes"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    tmp = tmp_path_factory.mktemp("jobs")
    with (
        warm_workers(HF_TOKEN=NODES_HUB_TOKEN, HF_HUB_OFFLINE="1") as variables,
        jobs_cluster(tmp, **variables) as (address, url),
    ):
        yield SimpleNamespace(address=address, url=url, env=client_environment(tmp))


def start(cluster, *args, cwd=None, **variables):
    """Start `distquant submit ray`. A variable whose value is None is unset."""
    command = [sys.executable, "-m", "distquant", "submit", "ray", "--address", cluster.url]
    env = {name: value for name, value in (cluster.env | variables).items() if value is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*command, *map(str, args)], env=env, cwd=cwd, **pipes)


def finish(process, status):
    """Wait for a process to end with `status`, and return the rest of its output."""
    output = process.communicate(timeout=600)[0]
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output


def read_until(process, pattern):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if re.search(pattern, line):
            return "".join(lines)
    raise AssertionError("".join(lines))


def job_info(cluster, output):
    """Ask the dashboard about the job that `output` names."""
    job = re.search(r"distquant-[0-9a-f]{12}", output)[0]
    token = Path(cluster.env["RAY_AUTH_TOKEN_PATH"]).read_text()
    request = urllib.request.Request(
        f"{cluster.url}/api/jobs/{job}", headers={"Authorization": f"Bearer {token}"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


@pytest.mark.slow
def test_a_job_on_two_nodes_gives_the_bytes_of_one_process(cluster, tiny, data, tmp_path):
    # This copy notes each process that imports it. The cluster has another one installed.
    site = tmp_path / "site-packages"
    marks = tmp_path / "marks"
    shutil.copytree(ROOT / "distquant", site / "distquant")
    marks.mkdir()
    with (site / "distquant/__init__.py").open("a") as init:
        init.write(
            "import os, pathlib\n"
            f"pathlib.Path({str(marks)!r}, str(os.getpid())).write_text(\n"
            "    f\"{os.environ['HF_TOKEN']} {os.environ.get('RAY_RAYLET_PID')}\")\n"
        )
    (tmp_path / "my job.yaml").write_text("recipe: int8-static\n")
    out = tmp_path / "it's a $(touch marks) `run`; $HOME"
    command = ("quantize", tiny("llama"), *data)
    job = start(
        cluster,
        *("--", *command, "--config=my job.yaml", "--out", out),
        cwd=tmp_path,
        PYTHONPATH=str(site),
        OMP_NUM_THREADS="1",
        HF_TOKEN=OUR_HUB_TOKEN,
        RAY_ADDRESS=f"http://127.0.0.1:{free_port()}",  # As if left over from another cluster.
    )
    with_one_thread(*command, "--recipe", "int8-static", "--out", tmp_path / "alone")
    output = finish(job, 0)

    assert digests(out / "exports") == digests(tmp_path / "alone/exports")
    assert output.count("Worker 0:") == 1
    assert "Calibrating" in output
    workers = [(marks / pid).read_text().split() for pid in re.findall(r"pid (\d+)", output)]
    assert [token for token, _ in workers] == [NODES_HUB_TOKEN] * 2
    assert len({node for _, node in workers}) == 2
    info = job_info(cluster, output)
    assert not info["metadata"]
    assert not info["runtime_env"].get("env_vars")
    written = [file.read_bytes().decode("latin-1") for file in out.rglob("*") if file.is_file()]
    for secret in (
        OUR_HUB_TOKEN,
        NODES_HUB_TOKEN,
        Path(cluster.env["RAY_AUTH_TOKEN_PATH"]).read_text(),
    ):
        assert not any(secret in text for text in (output, json.dumps(info), *written))


@pytest.mark.slow
def test_ctrl_c_stops_the_job_and_its_workers(cluster, tiny, text_file, tmp_path):
    # With so many samples, one at a time, the job has hardly begun when its workers are up.
    (tmp_path / "long.jsonl").write_text(text_file.read_text() * 500)
    data = ("--data", tmp_path / "long.jsonl", "--samples", 20_000, "--batch-size", 1)
    job = start(cluster, "--", "quantize", tiny("llama"), *data, "--out", tmp_path / "run")
    output = read_until(job, "Worker 1:")
    workers = [psutil.Process(int(pid)) for pid in re.findall(r"pid (\d+)", output)]
    job.send_signal(signal.SIGINT)
    output += finish(job, 130)
    assert "threads: 2" in output  # Ray would leave a job only one of the node's cores.
    assert job_info(cluster, output)["status"] == "STOPPED"
    assert psutil.wait_procs(workers, timeout=60)[1] == []


def python_that(tmp_path, script):
    """Return a program that stands in for Python, and runs a shell script."""
    python = tmp_path / "fake python"
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    return python


@pytest.mark.slow
def test_the_exit_code_is_the_jobs_own(cluster, tmp_path):
    def job(name, script, *options):
        (tmp_path / name).mkdir()
        python = python_that(tmp_path / name, script)
        return start(cluster, "--python", python, *options, "--", "inspect", "/none")

    refused = start(cluster, "--", "inspect", tmp_path / "missing")
    drained = job("drained", "printf 'last words'; exit 75")
    killed = job("killed", "kill -9 $$")
    unwatched = job("unwatched", "exit 3", "--no-wait")
    assert f"There is no {tmp_path / 'missing'}" in finish(refused, 2)
    assert "last words" in finish(drained, 75)
    assert "Signal 9 killed" in finish(killed, 137)
    job_id = finish(unwatched, 0).splitlines()[-1]
    assert job_info(cluster, job_id)["submission_id"] == job_id


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RAY_AUTH_TOKEN_PATH": None}, "missing or wrong"),
        ({"RAY_AUTH_TOKEN_PATH": None, "RAY_AUTH_TOKEN": "0" * 64}, "missing or wrong"),
        ({"RAY_AUTH_MODE": "disabled"}, "missing or wrong"),
        ({"RAY_AUTH_TOKEN_PATH": "/no/such/file"}, "can't be read"),
    ],
)
def test_a_bad_token_is_explained(cluster, variables, message):
    assert message in finish(start(cluster, "--", "inspect", "/none", **variables), 2)


@contextmanager
def web_server(body):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_a_wrong_address_is_explained(cluster):
    def message(address):
        return finish(start(cluster, "--address", address, "--", "inspect", "/none"), 2)

    assert "No Ray Jobs server answers" in message(f"127.0.0.1:{free_port()}")
    assert "usually 8265" in message(cluster.address)
    with web_server("<html>") as address:
        assert "No Ray Jobs server answers" in message(address)
