"""A real two-node Ray cluster on loopback, run by a child process so that pytest imports no Ray."""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from distquant.cluster import session


@contextmanager
def two_node_cluster(tmp, cpus_per_node=1, gpus_per_node=0):
    """Give the cluster's address, and the variables to add to a process that joins it."""
    token = tmp / "ray-token"
    token.write_text(secrets.token_hex(32))
    variables = {
        **session.NO_USAGE_STATS,
        **session.LOOPBACK_ONLY,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command = [sys.executable, __file__, str(cpus_per_node), str(gpus_per_node)]
    # Leaving this block closes the child's input, at which it stops the cluster.
    with subprocess.Popen(
        command, env=inherited | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        address = next((line.split()[1] for line in child.stdout if line.startswith("head ")), None)
        assert address, "the Ray cluster did not start"
        yield address, variables


def serve(cpus, gpus):
    from ray.cluster_utils import Cluster

    with (
        session._swept_up() as (folder, _, mark),
        # Cluster publishes its address under RAY_TMPDIR, where others' `auto` would find it.
        patch.dict(os.environ, mark, RAY_TMPDIR=str(Path(folder).parent)),
        session._without_side_services(),
    ):
        cluster = Cluster(shutdown_at_exit=False)
        for _ in range(2):
            cluster.add_node(num_cpus=cpus, num_gpus=gpus, include_dashboard=False, temp_dir=folder)
        print("head", cluster.address, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
    os._exit(0)  # Ray's exit hooks would wait on the cluster that has just gone.
