"""What `distquant submit ray` checks and sends, and how it follows a job. No Ray runs."""

import os
import subprocess
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest
from helpers import distquant_process, refusal
from hypothesis import given
from hypothesis import strategies as st
from ray_job_cluster import free_port

from distquant.cluster.session import LOOPBACK_ONLY, NO_USAGE_STATS
from distquant.config.arguments import parse_command
from distquant.errors import UserError
from distquant.submission import ray_dashboard, ray_files, ray_job


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("head:8265", "http://head:8265"),
        (" HTTP://head:8265/#/overview ", "http://head:8265"),
        ("https://example.test/ray/", "https://example.test/ray"),
        ("[::1]:8265", "http://[::1]:8265"),
    ],
)
def test_addresses_as_users_type_them(typed, url):
    assert ray_dashboard.dashboard_url(typed) == url


@pytest.mark.parametrize("typed", ["", "auto", "ray://head:10001", "head:port", "http://", "[::"])
def test_other_addresses_are_refused(typed):
    with pytest.raises(UserError, match="dashboard"):
        ray_dashboard.dashboard_url(typed)


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("quantize org/model --out run", "--out"),
        ("quantize org/model --config job.yaml", "--out"),
        ("quantize org/model --out /run --cache-dir cache", "--cache-dir"),
        ("quantize org/model --out /run --act-scales scales.pt", "--act-scales"),
        ("quantize org/model --out /run --data text.jsonl", "--data"),
        ("quantize org/model --out /run --data models/here", "--data"),
        ("quantize ./model --out /run", "MODEL"),
        ("quantize models/here --out /run", "MODEL"),
        ("quantize a/b/c --out /run", "MODEL"),
        ("export run --to hf", "RUN"),
        ("export /run --to hf --out exported", "--out"),
        ("eval /run --model ../model", "--model"),
        ("convert models/here --to meta --out /meta", "SOURCE"),
        ("verify export", "PATH"),
        ("sweep grid.yaml --out /run", "`model` in `grid`"),
        ("sweep eval.yaml --out /run", "`data` in `eval`"),
    ],
)
def test_relative_paths_are_refused(command, option, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models/here").mkdir(parents=True)
    Path("job.yaml").write_text("out: run\n")
    Path("grid.yaml").write_text("grid: {model: [org/model, models/here]}")
    Path("eval.yaml").write_text("model: org/model\neval: {data: held-out.txt}")
    address = f"127.0.0.1:{free_port()}"
    message = refusal("submit", "ray", "--address", address, "--", *command.split())
    assert f"{option} is the relative path" in message


@pytest.mark.parametrize(
    "command",
    [
        "quantize gpt2 --out /run",
        "quantize org/model-1.5B --out ~/run --data org/data --cache-dir /cache",
        "quantize /model --out /run --data hf://datasets/org/data.json",
        "export /run --to hf",
    ],
)
def test_hub_ids_and_absolute_paths_pass(command):
    _, config = parse_command(command.split())
    ray_files.check_paths(config)  # It raises if it refuses a path.


@pytest.mark.parametrize(
    "command",
    [
        "quantize --config first.yaml m --config=mine.yaml --pth",
        "quantize --config mine.yaml -- m",
        "sweep mine.yaml --model m",
        "sweep --model m mine.yaml",
    ],
)
def test_a_packed_job_needs_nothing_from_here(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("recipe: w4\nout: /run\n")
    here = parse_command(command.split())
    shipped = ray_files.pack(command.split(), tmp_path / "job")
    monkeypatch.chdir("job")
    assert parse_command(shipped) == here
    assert here[1].recipe == "w4"
    assert Path("distquant/__main__.py").is_file()
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.parametrize("flags", ["--plugin mine.py --plugin=json", "--config mine.yaml"])
def test_a_packed_job_brings_its_plugins(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("plugin: [mine.py, json]\n")
    Path("mine.py").write_text("# mine")
    command = f"quantize m --out /run {flags}".split()
    shipped = ray_files.pack(command, tmp_path / "job", parse_command(command)[1].plugin)
    Path("mine.py").unlink()
    monkeypatch.chdir("job")
    file, module = parse_command(shipped)[1].plugin
    assert (Path(file).read_text(), module) == ("# mine", "json")


def test_a_config_in_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="Save it in a file"):
        ray_files.pack(["quantize", "--config", str(tmp_path / "pipe")], tmp_path / "job")


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """A stand-in for Python, which prints the cluster's address and its own arguments."""
    python = tmp_path_factory.mktemp("echo") / "fake python"
    python.write_text("""#!/bin/sh\nprintf '%s\\0' "$DISTQUANT_RAY" "$@"\n""")
    python.chmod(0o755)
    return python


@given(words=st.lists(st.text("a '\"\\$`(){};&|<>*?~#!\né"), max_size=4))
def test_words_reach_the_job_as_typed(echo, words):
    line = ray_job.entrypoint(str(echo), words)
    env = {"RAY_ADDRESS": "head:1", "PYTHONPATH": f"{echo.parent}:/other"}
    seen = subprocess.check_output(line, shell=True, env=env)
    assert seen.decode().split("\0")[:-1] == ["head:1", "-m", "distquant", *words]


class Status(str):
    def is_terminal(self):
        return self != "RUNNING"


class Server:
    """Answers each poll with the next of `replies`: an error, or a status and the log so far."""

    def __init__(self, *replies):
        self.replies = iter(replies)

    def get_job_info(self, _):
        reply = next(self.replies)
        if isinstance(reply, Exception):
            raise reply
        name, self.log = reply
        code = 0 if name == "SUCCEEDED" else None
        return SimpleNamespace(status=Status(name), driver_exit_code=code, message="its node died")

    def get_job_logs(self, _):
        if isinstance(self.log, Exception):
            raise self.log
        return self.log

    def get_address(self):
        return "http://head:8265"


@pytest.fixture
def follow(monkeypatch):
    monkeypatch.setattr(ray_job, "POLL_SECONDS", 0)
    return lambda *replies: ray_job.Job(Server(*replies), "id").follow()


def test_the_log_is_whole_across_an_outage(follow, capsys):
    outage = ConnectionError("tunnel closed"), RuntimeError("status code 502")
    assert follow(("RUNNING", "a\n"), *outage, ("RUNNING", ""), ("SUCCEEDED", "a\nb\n")) == 0
    assert capsys.readouterr().out == "a\nb\n"


def test_a_lasting_outage_says_how_to_find_the_job(follow, monkeypatch):
    monkeypatch.setattr(ray_job, "OUTAGE_SECONDS", 0)
    with pytest.raises(UserError, match="ray job logs -f --address http://head:8265 id"):
        follow(ConnectionError())


def test_a_job_without_an_exit_code_is_no_success(follow, caplog):
    assert follow(("STOPPED", "")) == 143
    assert follow(("FAILED", RuntimeError("no log"))) == 1
    assert "its node died" in caplog.text


@contextmanager
def listener():
    """Run a server that fails every request. Provide its port, and the requests' headers."""
    headers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            headers.append(self.headers)
            self.send_error(500)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port, headers
        finally:
            server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "sent"),
    [("http://localhost", "Bearer a-token"), ("me:s3cr%65t@127.0.0.1", "Basic bWU6czNjcmV0")],
)
def test_no_secret_reaches_a_proxy_or_a_message(place, sent):
    with listener() as (port, at_dashboard), listener() as (proxy_port, at_proxy):
        variables = dict.fromkeys(("http_proxy", "all_proxy"), f"http://127.0.0.1:{proxy_port}")
        variables |= {"no_proxy": "", "NO_PROXY": ""} | NO_USAGE_STATS | LOOPBACK_ONLY
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a-token"}
        command = ("submit", "ray", "--address", f"{place}:{port}", "--", "verify", "/run")
        output = distquant_process(*command, status=2, **variables)
    assert not at_proxy
    assert [headers["Authorization"] for headers in at_dashboard] == [sent]
    assert "No Ray Jobs server" in output.err
    assert "s3cr" not in output.out + output.err


@pytest.mark.parametrize(
    ("url", "has_secret", "direct"),
    [
        ("http://[::1]:8265", False, True),
        ("https://127.0.0.2", False, True),
        ("https://ray.localhost", False, True),
        ("http://head.example.test:8265", True, True),
        ("http://head.example.test:8265", False, False),
        ("https://head.example.test", True, False),  # The proxy can't read what it carries.
    ],
)
def test_when_the_proxy_is_passed_by(url, has_secret, direct):
    assert bool(ray_dashboard._proxy_settings(url, has_secret)) == direct


@pytest.mark.parametrize(
    "command",
    [
        "submit ray --address ray://me:s3cret@head:10001 -- verify /run",
        "submit ray --address me:1/s3cret@x@head -- verify /run",
        "quantize MODEL --out /run --ray me:s3cret@head:6379",
        "inspect https://me:s3cret@files.example.test/model.safetensors",
    ],
)
def test_a_refusal_shows_no_password(command):
    assert "s3cret" not in refusal(*command.split())
