"""Starting and joining Ray: nothing leaves this machine, and no process is left behind."""

import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import needs
import psutil
import pytest
from helpers import ROOT
from ray_cluster import two_node_cluster

pytestmark = pytest.mark.slow

DRIVER = [sys.executable, str(ROOT / "tests/support/ray_drivers.py")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with two_node_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def user(tmp_path):
    """A user's environment: an empty home, a TMPDIR too long for a socket, no Ray settings."""
    folders = {"HOME": tmp_path / "home", "TMPDIR": tmp_path / ("scratch" * 15)}
    for folder in folders.values():
        folder.mkdir()
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return inherited | {name: str(folder) for name, folder in folders.items()}


def drive(environment, *arguments, under=()):
    """Run a program of ray_drivers.py, which must print nothing but its result, and return that."""
    done = subprocess.run(
        [*under, *DRIVER, *arguments], env=environment, capture_output=True, text=True, timeout=240
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def strace(log):
    """Return a prefix that logs a command's network calls, and those of its children."""
    calls = "trace=bind,listen,connect,sendto,sendmsg,sendmmsg"
    return ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", calls, "-o", str(log)]


def without_network():
    """Return a prefix that leaves a command only loopback, where this machine allows that."""
    return [] if needs.lacking("loopback") else needs.ONLY_LOOPBACK


def traced_hosts(log):
    """Return the IP addresses in the network calls that strace has logged."""
    by_thread = sorted(log.read_text().splitlines(), key=lambda line: line.split()[0])
    calls = [line for line in by_thread if " resumed>" not in line]
    used = []
    for call, following in zip(calls, [*calls[1:], ""], strict=True):
        # Older Rays bind to every address to see if a port is free, and never listen there.
        only_tests_a_port = " bind(" in call and '"0.0.0.0"' in call and " listen(" not in following
        if not only_tests_a_port:
            used.append(call)
    return re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', "\n".join(used))


def beyond_loopback(hosts):
    assert hosts
    addresses = [ipaddress.ip_address(host.removeprefix("::ffff:")) for host in hosts]
    return {address for address in addresses if not address.is_loopback}


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def test_importing_the_module_does_not_import_ray():
    check = "import sys, distquant.cluster.session; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.needs("strace")
def test_private_ray_stays_on_loopback(user, tmp_path):
    """This also proves that the Ray internals we patch exist: a patch of a missing name raises."""
    log = tmp_path / "trace"
    environment = user | {"CUDA_VISIBLE_DEVICES": "0,1", "RAY_REDIS_ADDRESS": "127.0.0.1:1"}
    seen = drive(environment, "private_after_import", under=[*without_network(), *strace(log)])

    assert beyond_loopback(seen["listeners"]) == set()
    assert beyond_loopback(traced_hosts(log)) == set()
    assert seen["gpus"] == ["0", "1"]
    assert seen["home"] == user["HOME"]
    assert list(Path(user["HOME"]).iterdir()) == list(Path(user["TMPDIR"]).iterdir()) == []


@pytest.mark.needs("strace")
def test_a_slurm_node_stays_on_loopback(user, tmp_path):
    log = tmp_path / "trace"
    seen = drive(user, "slurm_node", under=[*without_network(), *strace(log)])
    assert len(seen["nodes"]) == 2
    assert beyond_loopback(seen["listeners"]) == beyond_loopback(traced_hosts(log)) == set()


def test_private_ray_leaves_another_cluster_alone(user, cluster):
    address, variables = cluster
    environment = user | variables | {"RAY_ADDRESS": address}
    seen = drive(environment, "private_then_existing", "auto")

    assert len(set(seen["private"])) == 1
    assert seen["children"] == []
    assert len(set(seen["existing"]) - set(seen["private"])) == 2


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name
)
def test_nothing_outlives_the_driver(user, stop):
    with subprocess.Popen([*DRIVER, "busy"], env=user, stdout=subprocess.PIPE) as driver:
        try:
            assert driver.stdout.readline() == b"ready\n"
            processes = psutil.Process(driver.pid).children(recursive=True)
            raylet = next(process for process in processes if process.name() == "raylet")
            ray_folder = re.search(r"--temp_dir=(\S+)", " ".join(raylet.cmdline()))[1]
            folder = Path(ray_folder).parent
            assert folder.stat().st_mode & 0o777 == 0o700
            driver.send_signal(stop)
            assert driver.wait(60) == -stop
        finally:
            driver.kill()

    deadline = time.monotonic() + 30
    while running(processes) and time.monotonic() < deadline:
        time.sleep(0.1)
    left = running(processes)
    for process in left:
        process.kill()
    assert left == []
    assert not folder.exists()
    assert list(Path(user["TMPDIR"]).iterdir()) == []


def test_existing_ray_names_each_mistake_and_then_connects(user, cluster, tmp_path):
    address, variables = cluster
    token = {"RAY_AUTH_TOKEN_PATH": variables["RAY_AUTH_TOKEN_PATH"]}
    (tmp_path / "wrong").write_text("0" * 64)
    (tmp_path / "empty").write_text("\n")
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        cases = [
            (f"http://{address}", token, "distquant submit ray"),
            (f"ray://{address}", token, "distquant submit ray"),
            ("local", token, "not a Ray address"),
            ("127.0.0.1:port", token, "not a Ray address"),
            ("auto", {"RAY_ADDRESS": "local"}, "not a Ray address"),
            (f"127.0.0.1:{closed.getsockname()[1]}", token, "Nothing answers"),
            (address, {}, "missing or wrong"),
            (address, {"RAY_AUTH_MODE": "disabled"}, "missing or wrong"),
            (address, {"RAY_AUTH_TOKEN_PATH": str(tmp_path / "wrong")}, "missing or wrong"),
            (address, {"RAY_AUTH_TOKEN_PATH": str(tmp_path / "absent")}, "holds no token"),
            (address, {"RAY_AUTH_TOKEN_PATH": str(tmp_path / "empty")}, "holds no token"),
            (f"127.0.0.1:{silent.getsockname()[1]}", token, "not the head"),
        ]
        attempts = [case[:2] for case in cases] + [(address, token)]
        environment = user | {name: variables[name] for name in variables.keys() - token.keys()}
        *refusals, last = drive(environment, "attempts", json.dumps(attempts))

    for (_, _, cause), message in zip(cases, refusals, strict=True):
        assert cause in message
    assert last is None


def test_existing_ray_refuses_a_driver_that_cannot_work_there(user, cluster):
    address, variables = cluster
    other_version, no_node = drive(user | variables, "mismatched", address)

    assert "2.0.0" in other_version
    assert "not a node" in no_node


@pytest.mark.needs("strace")
def test_joining_by_a_loopback_address_stays_on_loopback(user, tmp_path):
    log = tmp_path / "trace"
    nodes = drive(user, "existing_under", str(tmp_path), *strace(log), under=without_network())

    assert len(set(nodes)) == 2
    assert beyond_loopback(traced_hosts(log)) == set()
