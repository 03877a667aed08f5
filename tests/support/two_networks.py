"""Run a job on two nodes that share only a slow link, and cut that link once.

Run this as root, in a network namespace of its own that has no other route:
`two_networks.py FOLDER MODEL COMMAND`. With no arguments, it is one of the nodes.
"""

import json
import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import object_store
from needs import apart

NEAR = "10.77.0.1"
FAR = "10.77.0.2"
RATE = "50mbit"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def link(far_pid):
    """Join this network namespace to the far node's, by a link of limited speed."""
    inside = ("nsenter", f"--net=/proc/{far_pid}/ns/net")
    run(
        "ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far", "netns", far_pid
    )
    for where, name, address in (((), "near", NEAR), (inside, "far", FAR)):
        run(*where, "ip", "address", "add", f"{address}/24", "dev", name)
        run(*where, "ip", "link", "set", name, "up")
        limit = ("tbf", "rate", RATE, "burst", "64k", "latency", "200ms")
        run(*where, "tc", "qdisc", "add", "dev", name, "root", *limit)


@contextmanager
def node_process(prefix, variables):
    """Run the process of a node, which starts Ray when `start_ray` tells it to."""
    command = [*prefix, sys.executable, __file__]
    with subprocess.Popen(command, env=os.environ | variables, **PIPES) as node:
        node.stdout.readline()  # The process is now in its namespaces.
        yield node


def start_ray(node, address, head, variables):
    """Have a node's process start Ray at `address`, and return the address of the head."""
    print(json.dumps([address, head, variables]), file=node.stdin, flush=True)
    return node.stdout.readline().strip()


def be_node():
    """Run one node of Ray, by the code that starts a Slurm job's nodes."""
    from distquant.cluster import session, slurm_node

    print(flush=True)
    address, head, variables = json.loads(sys.stdin.readline())
    share = slurm_node.Allocation(cpus=1, gpus=0, memory=2**30)
    with (
        session.ray_settings(os.environ | variables),
        slurm_node.ray_node(address, head, share) as node,
    ):
        print(node.gcs_address, flush=True)
        sys.stdin.read()


def observe(folder, model, words):
    """Run the job, and return its exit status, its log, and the shards that the far node read."""
    from jobs import forked_jobs

    from distquant.cluster import session

    disk = folder / "disk"  # Each node has its own disk at this path.
    disk.mkdir()
    ray = session.new_cluster_environment({}) | session.LOOPBACK_ONLY
    ray |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "XDG_CACHE_HOME": str(disk)}
    ray |= {"RAY_health_check_period_ms": "500", "RAY_health_check_timeout_ms": "2000"}
    far_apart = apart(
        ("mount", "-t", "tmpfs", "far", disk),
        ("mount", "-t", "tmpfs", "far", "/dev/shm"),
        ("ip", "link", "set", "lo", "up"),
        namespaces=("--net", "--mount"),
    )
    with ExitStack() as stack:
        far = stack.enter_context(node_process(far_apart, ray | {"SLURMD_NODENAME": "far"}))
        near = stack.enter_context(node_process((), ray | {"SLURMD_NODENAME": "near"}))
        link(far.pid)
        storage = stack.enter_context(object_store.serving(folder, NEAR))
        os.environ.update(storage)
        jobs = stack.enter_context(forked_jobs(folder, **ray))
        head = start_ray(near, NEAR, None, storage)
        start_ray(far, FAR, head, storage)

        import fsspec

        s3 = fsspec.filesystem("s3")
        url = f"s3://{object_store.BUCKET}"
        s3.put(f"{model}/", f"{url}/model/", recursive=True)
        command = [word.replace("MODEL", f"{url}/model") for word in json.loads(words)]
        flags = ("--out", f"{url}/run", "--ray", head)
        with jobs.held(*command, *flags, before=r"os\.rmdir .*snapshots/after-0000") as job:
            shards = [path.name for path in Path(f"/proc/{far.pid}/root{disk}").rglob("model-*")]
            run("ip", "link", "set", "near", "down")
            job.finish(None)
        s3.get(f"{url}/run/", f"{folder}/run/", recursive=True)
        return {"status": job.status, "log": job.err, "shards": shards}


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(observe(Path(sys.argv[1]), *sys.argv[2:])))
    else:
        be_node()
