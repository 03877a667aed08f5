"""Programs that test_private_ray.py runs, each in a process of its own: `ray_drivers.py NAME`."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from ray_cluster import two_node_cluster

from distquant.cluster import session
from distquant.cluster.allocation import Allocation
from distquant.cluster.session import existing_ray, private_ray
from distquant.cluster.slurm_node import ray_node
from distquant.errors import UserError


class Probe:
    """An actor that tells where it runs, and can misbehave."""

    def place(self):
        import ray

        return ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES")

    def home(self):
        return os.environ["HOME"]

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def hog(self):
        """Never let go of the interpreter's lock, like a long native call."""
        sum(range(10**15))


def start_probes(gpus=0):
    """Start two probes. Return them, and the node and the GPUs of each."""
    import ray

    probes = [ray.remote(num_cpus=1, num_gpus=gpus)(Probe).remote() for _ in range(2)]
    return probes, ray.get([probe.place.remote() for probe in probes], timeout=120)


def listeners():
    """Return the addresses on which this process and its descendants listen."""
    hosts = []
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                if connection.status == "LISTEN":
                    hosts.append(connection.laddr.ip)
    return hosts


def private_after_import():
    """Use a private Ray in a process that has already imported Ray."""
    import ray

    def handler(*_):
        pass

    signal.signal(signal.SIGTERM, handler)
    before = dict(os.environ)
    with private_ray(cpus=2, gpus=2):
        probes, places = start_probes(gpus=1)
        seen = {"listeners": listeners(), "gpus": sorted(gpu for _, gpu in places)}
        seen["home"] = ray.get(probes[0].home.remote())
        with pytest.raises(ray.exceptions.ActorDiedError):
            ray.get(probes[0].die.remote())
        for second in (private_ray(1, 0), existing_ray("127.0.0.1:1")):
            with pytest.raises(UserError, match="already connected"), second:
                pass
        assert ray.get(probes[1].home.remote()) == seen["home"]
        assert signal.getsignal(signal.SIGTERM) is handler
    assert dict(os.environ) == before
    assert signal.getsignal(signal.SIGTERM) is handler
    return seen


def private_then_existing(address):
    """Leave a private Ray through an error, and then join another cluster."""
    with pytest.raises(ZeroDivisionError), private_ray(cpus=2, gpus=0):
        seen = {"private": [node for node, _ in start_probes()[1]]}
        raise ZeroDivisionError
    seen["children"] = [child.name() for child in psutil.Process().children(recursive=True)]
    return seen | {"existing": existing(address)}


def existing(address):
    """Join a cluster, and return the nodes on which two probes land."""
    with existing_ray(address):
        return [node for node, _ in start_probes()[1]]


def existing_under(tmp, *tracer):
    """Join a new cluster from a traced process that, like a user's, has only the token."""
    with two_node_cluster(Path(tmp)) as (address, variables):
        token = {"RAY_AUTH_TOKEN_PATH": variables["RAY_AUTH_TOKEN_PATH"]}
        command = [*tracer, sys.executable, __file__, "existing", address]
        return json.loads(subprocess.check_output(command, env=os.environ | token))


def slurm_node():
    """Start a head as a one-node Slurm job does, and join it from another process."""
    variables = session.new_cluster_environment(os.environ) | session.LOOPBACK_ONLY
    os.environ.update(variables, RAY_AUTH_TOKEN="0" * 64, SLURMD_NODENAME="n1")
    with (
        session.ray_settings(dict(os.environ)),
        ray_node("127.0.0.1", None, Allocation(2, 0, 2**30)) as node,
    ):
        command = [sys.executable, __file__, "existing", node.gcs_address]
        return {"nodes": json.loads(subprocess.check_output(command)), "listeners": listeners()}


def attempts(cases):
    """Try to join with each [address, variables]. Return each refusal, or None for a success."""
    messages = []
    before = dict(os.environ)
    for address, variables in json.loads(cases):
        os.environ.update(variables)
        try:
            with existing_ray(address):
                messages.append(None)
        except UserError as error:
            messages.append(str(error))
        os.environ.clear()
        os.environ.update(before)
    return messages


def mismatched(address):
    """Join as a process with another Ray version, and as one on a machine without a node."""
    messages = []
    for change in (
        patch("ray.__version__", "2.0.0"),
        patch("ray._private.services.find_node_ids", set),
    ):
        with change, pytest.raises(UserError) as refusal, existing_ray(address):
            pass
        messages.append(str(refusal.value))
    return messages


def busy():
    """Keep a private Ray's workers busy, until the test stops this process."""
    with private_ray(cpus=2, gpus=0):
        import ray

        probes, _ = start_probes()
        calls = [probe.hog.remote() for probe in probes]
        time.sleep(0.2)
        print("ready", flush=True)
        ray.get(calls)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
