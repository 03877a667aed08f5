"""One node's part of a Slurm job's Ray: `slurm_node HEAD_NODE_NAME [INTERFACE]`.

It starts Ray's daemons itself. `ray start` would add the dashboard, which queries cloud metadata
and reports usage. `slurm_step` describes the lines that it exchanges with the launcher.
"""

import ipaddress
import logging
import os
import select
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from distquant.base.logs import log_to_stderr
from distquant.cluster import session
from distquant.cluster.allocation import MIB, Allocation, allocation
from distquant.cluster.janitor import swept_up
from distquant.cluster.slurm_step import REPORT, ray_environment
from distquant.errors import UserError, first_line

log = logging.getLogger("distquant.slurm")

# Ray gives its agents a fixed 15 s to start, which a cold shared file system can exceed.
ATTEMPTS = 3


def interface_address(interface: str) -> str:
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }
    if interface not in addresses:
        raise UserError(
            f"No interface {interface!r} has an IPv4 address here. Give --interface one of "
            f"{', '.join(addresses)}."
        )
    return addresses[interface]


def _address_towards(host: str) -> str:
    """This node's address on the route to `host`. Connecting a UDP socket sends nothing."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])


def _start_daemons(ip: str, head: str | None, share: Allocation, folder: str, spills: str) -> Any:
    """The system chooses every port, so that jobs can share a node."""
    from ray._private import node, parameter, ray_constants, utils

    usual = share.memory * ray_constants.DEFAULT_OBJECT_STORE_MEMORY_PROPORTION
    most = ray_constants.DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES
    store = min(usual, most, utils.get_shared_memory_bytes() * 0.9)
    store = int(max(store, ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES))
    settings = parameter.RayParams(
        node_ip_address=ip,
        node_name=os.environ["SLURMD_NODENAME"],
        gcs_address=head,
        num_cpus=share.cpus,
        num_gpus=share.gpus,
        memory=max(share.memory - store, MIB),
        object_store_memory=store,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        temp_dir=folder,
        object_spilling_directory=spills,
    )
    return node.Node(settings, head=head is None, shutdown_at_exit=False)


@contextmanager
def _ray_node(ip: str, head: str | None, share: Allocation) -> Iterator[Any]:
    for attempt in range(1, ATTEMPTS + 1):
        with swept_up() as (folder, spills, mark):
            try:
                with session.environment(os.environ | mark), session.without_side_services():
                    node = _start_daemons(ip, head, share, folder, spills)
            except Exception as error:
                _warn(f"Ray did not start, try {attempt}: {first_line(error)}", folder)
                continue
            yield node
            return
    raise UserError("Ray did not start. If the nodes have several networks, set --interface.")


def _warn(problem: str, folder: str) -> None:
    """Log a problem with the last lines of Ray's own logs, which are about to be removed."""
    lines = [f"{os.environ['SLURMD_NODENAME']}: {problem}"]
    logs = Path(folder, "session_latest", "logs")
    for file in sorted([*logs.glob("*.err"), *logs.glob("raylet.out"), *logs.glob("gcs*.out")]):
        tail = file.read_text(errors="replace").splitlines()[-5:]
        lines += [f"  {file.name}: {line}" for line in tail]
    log.warning("%s", "\n".join(lines))


def _hear() -> str:
    """Read the launcher's next line. A buffer would hide later input from `_watch`'s select."""
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        return stdin.readline().decode().strip() or sys.exit(0)


def _watch(node: Any) -> int:
    """Wait until the launcher closes our input or a daemon dies, and return our exit code.

    srun ends every task when one fails, so only the head node fails over a dead daemon.
    """
    while not (select.select([0], [], [], 1)[0] and not os.read(0, 4096)):
        if dead := node.dead_processes():
            _warn(f"Ray's {dead[0][0]} died", node.get_temp_dir_path())
            return int(node.head)
    return 0


def serve(head_name: str, interface: str | None = None) -> int:
    name = os.environ["SLURMD_NODENAME"]
    is_head = name == head_name
    if not is_head:
        # A host's own name often resolves to loopback, so the head learns its address from us.
        print(REPORT, "sees", os.environ["SLURM_LAUNCH_NODE_IPADDR"], flush=True)
    token, head_ip = _hear().split()
    variables = ray_environment(os.environ) | {"RAY_AUTH_TOKEN": token}
    if not interface and ipaddress.ip_address(head_ip).is_loopback:  # the job has one machine
        variables |= session.LOOPBACK_ONLY
    share = allocation(variables)
    with session.ray_settings(variables):
        ip = head_ip if is_head else _address_towards(head_ip)
        ip = interface_address(interface) if interface else ip
        with _ray_node(ip, None if is_head else _hear(), share) as node:
            sizes = f"{share.cpus} CPU(s), {share.gpus} GPU(s), {share.memory // MIB} MiB"
            log.info("Node %s: Ray at %s, with %s", name, ip, sizes)
            if share.cpus < share.gpus:
                log.warning("%s has fewer CPUs than GPUs. Raise --cpus-per-task.", name)
            print(REPORT, "ready", node.gcs_address, flush=True)
            return _watch(node)


def main(argv: list[str]) -> int:
    def leave(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # a second SIGTERM must not cut the clean-up short
        sys.exit(0)

    signal.signal(signal.SIGTERM, leave)
    log_to_stderr()
    try:
        return serve(*argv)
    except UserError as error:
        print(f"distquant: error: {os.environ['SLURMD_NODENAME']}: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
