"""A real Ray cluster on loopback, run by a child process so that pytest imports no Ray."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from distquant.cluster import janitor, session


class Cluster:
    """A handle on the child process, which adds and kills nodes when asked."""

    def __init__(self, child, variables):
        self._child = child
        self.variables = variables  # A process that joins the cluster needs these.
        # These are known once there is a node.
        self.address = None
        self.folder = None

    def add_node(self, cpus=1, gpus=0, prefix=(), **variables):
        """Add a node. The first is the head. `prefix` goes before the command of its raylet."""
        self.address, self.folder = self._ask("add", cpus, gpus, prefix, variables)

    def kill_last_node(self):
        self._ask("kill")

    def _ask(self, *request):
        print(json.dumps(request), file=self._child.stdin, flush=True)
        answer = next((line for line in self._child.stdout if line.startswith("done ")), None)
        assert answer, "the Ray cluster failed"
        return json.loads(answer.removeprefix("done "))


@contextmanager
def empty_cluster(tmp):
    """Provide a `Cluster` that has no node yet, and stop it afterwards."""
    token = tmp / "ray-token"
    token.write_text(secrets.token_hex(32))
    variables = {
        **session.NO_USAGE_STATS,
        **session.LOOPBACK_ONLY,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
    }
    env = session.new_cluster_environment(os.environ) | variables
    # A node counts as lost after five failed checks. A slow one still has ten seconds for each.
    env["RAY_health_check_period_ms"] = "1000"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Leaving this block closes the child's input, at which it stops the cluster.
    with subprocess.Popen([sys.executable, __file__], env=env, **pipes) as child:
        yield Cluster(child, variables)


@contextmanager
def two_node_cluster(tmp, cpus_per_node=1, gpus_per_node=0):
    """Give the cluster's address, and the variables to add to a process that joins it."""
    with empty_cluster(tmp) as cluster:
        for _ in range(2):
            cluster.add_node(cpus_per_node, gpus_per_node)
        yield cluster.address, cluster.variables


def _serve():
    """Be the child process: carry out each request that comes as a line of JSON."""
    from ray import cluster_utils

    with (
        janitor.ray_cleanup() as (folder, _, mark),
        # Cluster publishes its address under RAY_TMPDIR, where others' `auto` would find it.
        patch.dict(os.environ, mark, RAY_TMPDIR=str(Path(folder).parent)),
        session.without_side_services(),
    ):
        cluster = cluster_utils.Cluster(shutdown_at_exit=False)
        nodes = []
        for action, *details in map(json.loads, sys.stdin):
            if action == "add":
                nodes.append(_add_node(cluster, folder, *details))
            else:
                cluster.remove_node(nodes.pop(), allow_graceful=False)
            print("done", json.dumps([cluster.address, folder]), flush=True)


def _add_node(cluster, folder, cpus, gpus, prefix, variables):
    from ray._private import services

    start = services.start_ray_process

    def start_with_prefix(command, kind, *args, **options):
        return start([*prefix, *command] if kind == "raylet" else command, kind, *args, **options)

    with (
        patch.object(services, "start_ray_process", start_with_prefix),
        session.environment(os.environ | variables),
    ):
        return cluster.add_node(
            num_cpus=cpus, num_gpus=gpus, include_dashboard=False, temp_dir=folder
        )


if __name__ == "__main__":
    _serve()
    os._exit(0)  # Ray's exit hooks would wait on the cluster that has just gone.
