"""Real Ray clusters on loopback: one with a Jobs server, and one with an autoscaler."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from distquant.cluster import janitor, session

# Ray's fake node provider starts real nodes on this machine, and expects its head to be this one.
FAKE_HEAD_ID = "f" * 51 + "00000"
AUTOSCALER_SETTINGS = {
    "RAY_FAKE_CLUSTER": "1",
    "RAY_enable_autoscaler_v2": "1",
    "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_ID,
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_ID,
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}
LAUNCH_STEPS = (
    "initialization",
    "setup",
    "head_setup",
    "worker_setup",
    "head_start_ray",
    "worker_start_ray",
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def client_environment(tmp):
    """Return an environment in which a process that imports Ray sends nothing off this machine."""
    home = tmp / "home"
    home.mkdir(exist_ok=True)
    # Without this file, Ray's dashboard asks three clouds' metadata servers where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    token = tmp / "ray-token"
    if not token.exists():
        token.write_text(secrets.token_hex(32))
    dropped = ("RAY_", "DISTQUANT_", "OMP_NUM_THREADS")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(dropped)},
        **session.NO_USAGE_STATS,
        **session.LOOPBACK_ONLY,
        "HOME": str(home),
        "HF_HUB_OFFLINE": "1",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
    }


@contextmanager
def jobs_cluster(tmp, **variables):
    """Run two nodes of two cores with `variables`. Provide the head's address and the Jobs URL."""
    port = free_port()
    head = {"num_cpus": 2, "include_dashboard": True, "dashboard_port": port}
    with _running([head, {"num_cpus": 2}], client_environment(tmp) | variables) as address:
        yield address, f"http://127.0.0.1:{port}"


@contextmanager
def autoscaling_cluster(tmp, node_types, max_workers):
    """Run a lone head with no GPU. Provide its address, and its autoscaler's config file."""
    port = free_port()
    file = tmp / "autoscaler.yaml"
    head_type = {"ray.head.default": {"resources": {"CPU": 2}, "max_workers": 0}}
    config = {
        "cluster_name": "test",
        "max_workers": max_workers,
        "provider": {
            # By its own name, "fake_multinode", it needs a file of defaults that the wheel lacks.
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "head_node_id": FAKE_HEAD_ID,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{step}_commands": [] for step in LAUNCH_STEPS},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            name: kind | {"node_config": {}} for name, kind in (head_type | node_types).items()
        },
    }
    file.write_text(json.dumps(config))
    head = {
        "num_cpus": 2,
        "include_dashboard": False,
        "gcs_server_port": port,
        "autoscaling_config": str(file),
    }
    with _running([head], client_environment(tmp) | AUTOSCALER_SETTINGS) as address:
        yield address, file


@contextmanager
def _running(nodes, env):
    """Run nodes with these settings in a child process, and provide the head's address."""
    env |= {"AUTOSCALER_METRIC_PORT": str(free_port()), "DASHBOARD_METRIC_PORT": str(free_port())}
    env["RAY_worker_niceness"] = "0"  # Jobs and workers would starve beside the other tests.
    command = [sys.executable, __file__, json.dumps(nodes)]
    # Leaving this block closes the child's input, at which it stops the cluster.
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        address = next((line.split()[1] for line in child.stdout if line.startswith("head ")), None)
        assert address, "the Ray cluster did not start"
        yield address


def _serve(nodes):
    """Be the child process: start the nodes, and keep them until standard input closes."""
    from ray.cluster_utils import Cluster

    with (
        janitor.ray_cleanup() as (folder, _, mark),
        # Cluster publishes its address under RAY_TMPDIR, where others' `auto` would find it.
        patch.dict(os.environ, mark, RAY_TMPDIR=str(Path(folder).parent)),
    ):
        cluster = Cluster(shutdown_at_exit=False)
        for node in nodes:
            cluster.add_node(temp_dir=folder, dashboard_agent_listen_port=0, **node)
        print("head", cluster.address, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
    os._exit(0)  # Ray's exit hooks would wait on the cluster that has just gone.
