"""One node's part of a Slurm job's Ray: `slurm_node HEAD_NODE_NAME [INTERFACE]`.

This program starts Ray's daemons itself, because `ray start` would add the dashboard, which queries
cloud metadata and reports usage. `slurm_step` lists the lines that it exchanges with the launcher.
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
from distquant.cluster.janitor import ray_cleanup
from distquant.cluster.slurm_step import REPORT_PREFIX, ray_environment
from distquant.errors import UserError, first_line

log = logging.getLogger("distquant.slurm")

# Ray gives its agents a fixed 15 s to start, which a cold shared file system can exceed.
START_ATTEMPTS = 3
_STDIN = 0
_LOG_LINES_SHOWN = 5
_SHARE_OF_SHARED_MEMORY = 0.9  # The object store may take this much of /dev/shm.


def main(argv: list[str]) -> int:
    """Run this node's Ray until the launcher or Slurm ends it, and return the exit code."""

    def exit_cleanly(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # A second SIGTERM must not cut the clean-up short.
        sys.exit(0)

    signal.signal(signal.SIGTERM, exit_cleanly)
    log_to_stderr()
    try:
        return serve(*argv)
    except UserError as error:
        print(f"distquant: error: {os.environ['SLURMD_NODENAME']}: {error}", file=sys.stderr)
        return 2


def serve(head_name: str, interface: str | None = None) -> int:
    """Start or join the job's Ray, report to the launcher, and wait. Return the exit code.

    The node named `head_name` starts Ray's head. Ray uses the address of `interface`, if given.
    """
    name = os.environ["SLURMD_NODENAME"]
    is_head = name == head_name
    if not is_head:
        # A host's own name often resolves to loopback, so the head learns its address from us.
        print(REPORT_PREFIX, "sees", os.environ["SLURM_LAUNCH_NODE_IPADDR"], flush=True)
    token, head_ip = _read_line_from_launcher().split()

    variables = ray_environment(os.environ) | {"RAY_AUTH_TOKEN": token}
    if not interface and ipaddress.ip_address(head_ip).is_loopback:  # The job has one machine.
        variables |= session.LOOPBACK_ONLY
    share = allocation(variables)

    with session.ray_settings(variables):
        ip = head_ip if is_head else _address_towards(head_ip)
        if interface:
            ip = _interface_address(interface)
        head_address = None if is_head else _read_line_from_launcher()
        with ray_node(ip, head_address, share) as node:
            sizes = f"{share.cpus} CPU(s), {share.gpus} GPU(s), {share.memory // MIB} MiB"
            log.info("Node %s: Ray at %s, with %s", name, ip, sizes)
            if share.cpus < share.gpus:
                log.warning("%s has fewer CPUs than GPUs. Raise --cpus-per-task.", name)
            print(REPORT_PREFIX, "ready", node.gcs_address, flush=True)
            return _wait_for_end(node)


@contextmanager
def ray_node(ip: str, head_address: str | None, share: Allocation) -> Iterator[Any]:
    """Run a Ray node at `ip` for the length of a `with` block. A failed start is tried again.

    The node joins the head at `head_address`. With none, it is the head.
    """
    for attempt in range(1, START_ATTEMPTS + 1):
        with ray_cleanup() as (folder, spill_folder, marks):
            try:
                with session.environment(os.environ | marks), session.without_side_services():
                    node = _start_daemons(ip, head_address, share, folder, spill_folder)
            except Exception as error:
                _warn_with_logs(f"Ray did not start, try {attempt}: {first_line(error)}", folder)
                continue
            yield node
            return
    raise UserError("Ray did not start. If the nodes have several networks, set --interface.")


def _start_daemons(
    ip: str, head_address: str | None, share: Allocation, folder: str, spill_folder: str
) -> Any:
    """Start Ray's daemons with the job's `share` of this machine, and return Ray's `Node`.

    The system chooses every port, so that several jobs can share a machine.
    """
    from ray._private import node, parameter

    store_bytes = _object_store_bytes(share.memory)
    settings = parameter.RayParams(
        node_ip_address=ip,
        node_name=os.environ["SLURMD_NODENAME"],
        gcs_address=head_address,
        num_cpus=share.cpus,
        num_gpus=share.gpus,
        memory=max(share.memory - store_bytes, MIB),
        object_store_memory=store_bytes,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        temp_dir=folder,
        object_spilling_directory=spill_folder,
    )
    return node.Node(settings, head=head_address is None, shutdown_at_exit=False)


def _object_store_bytes(memory: int) -> int:
    """Return the size that Ray would give its object store on a machine with this much memory."""
    from ray._private import ray_constants, utils

    size = min(
        memory * ray_constants.DEFAULT_OBJECT_STORE_MEMORY_PROPORTION,
        ray_constants.DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES,
        utils.get_shared_memory_bytes() * _SHARE_OF_SHARED_MEMORY,
    )
    return int(max(size, ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES))


def _interface_address(interface: str) -> str:
    """Return the first IPv4 address of a network interface, such as ib0."""
    addresses: dict[str, str] = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == socket.AF_INET:
                addresses.setdefault(name, entry.address)
    if interface not in addresses:
        raise UserError(
            f"No interface {interface!r} has an IPv4 address here. Give --interface one of "
            f"{', '.join(addresses)}."
        )
    return addresses[interface]


def _address_towards(host: str) -> str:
    """Return this node's address on the route to `host`. Connecting a UDP socket sends nothing."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])


def _warn_with_logs(problem: str, ray_folder: str) -> None:
    """Log a problem with the last lines of Ray's own logs, which are about to be removed."""
    lines = [f"{os.environ['SLURMD_NODENAME']}: {problem}"]
    logs = Path(ray_folder, "session_latest", "logs")
    for file in sorted([*logs.glob("*.err"), *logs.glob("raylet.out"), *logs.glob("gcs*.out")]):
        tail = file.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        lines += [f"  {file.name}: {line}" for line in tail]
    log.warning("%s", "\n".join(lines))


def _read_line_from_launcher() -> str:
    """Return the next line of standard input. Exit if the launcher has closed it."""
    # A buffer would hide later input from the `select` in `_wait_for_end`.
    with open(_STDIN, "rb", buffering=0, closefd=False) as stdin:
        line = stdin.readline().decode().strip()
    if not line:
        sys.exit(0)
    return line


def _wait_for_end(node: Any) -> int:
    """Wait until the launcher closes our input or one of Ray's daemons dies. Return the exit code.

    srun ends every task when one fails, so a dead daemon gives a failing exit code only on the head
    node.
    """
    while True:
        readable, _, _ = select.select([_STDIN], [], [], 1)
        if readable and not os.read(_STDIN, 4096):
            return 0
        dead_daemons = node.dead_processes()
        if dead_daemons:
            daemon_name, _ = dead_daemons[0]
            _warn_with_logs(f"Ray's {daemon_name} died", node.get_temp_dir_path())
            return 1 if node.head else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
