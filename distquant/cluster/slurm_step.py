"""Start one Ray across a Slurm allocation, with one srun that runs `slurm_node` on each node.

srun copies its input to every task and merges their output, so the token and the addresses travel
that way: through no file and no command line. The tasks stop when the input closes. The batch node
is the one that runs the job's script, and so the launcher. The lines go in this order:

    other nodes:  sees IP        the address at which they see the batch node
    launcher:     TOKEN IP
    batch node:   ready IP:PORT  the address of Ray's head, which runs on the batch node
    launcher:     IP:PORT
    other nodes:  ready IP:PORT
"""

import os
import queue
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from distquant.cluster.session import LOOPBACK_ONLY, new_cluster_environment
from distquant.errors import UserError

# This sets a task's lines for the launcher apart from whatever a site's prolog prints.
REPORT_PREFIX = "distquant-node:"
START_SECONDS = 600
STOP_SECONDS = 20


class Signalled(Exception):
    """Slurm warned or ended the job before Ray was up."""


def ray_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for the job's Ray, which may use the network unless forbidden to."""
    variables = new_cluster_environment(inherited, *LOOPBACK_ONLY)
    # Slurm names AMD GPUs in a variable that Ray refuses.
    amd_gpus = variables.pop("ROCR_VISIBLE_DEVICES", None)
    if amd_gpus:
        variables.setdefault("HIP_VISIBLE_DEVICES", amd_gpus)
    return variables


class RayStep:
    """The srun process, or job step, whose tasks are the nodes of the job's Ray."""

    def __init__(self, command: list[str], received_signals: set[int]) -> None:
        # This is for the job's command too. `start` adds Ray's address and token to it.
        self.environment = ray_environment(os.environ)
        self._received_signals = received_signals
        self._deadline = time.monotonic() + START_SECONDS
        self._reports: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._srun = subprocess.Popen(
            command, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self._reading_thread = threading.Thread(target=self._read_output, daemon=True)
        self._reading_thread.start()

    @property
    def ended(self) -> bool:
        """Whether srun has exited, and so Ray is gone."""
        return self._srun.poll() is not None

    def start(self, nodes: int) -> None:
        """Exchange the token and the addresses with the tasks, until all `nodes` are in Ray."""
        token = secrets.token_hex(32)
        other_nodes = nodes - 1
        head_ips = self._wait_for_reports(other_nodes, "run their task")
        head_ip = head_ips[0] if head_ips else "127.0.0.1"
        self._send_line(f"{token} {head_ip}")

        (address,) = self._wait_for_reports(1, "start Ray's head")
        self._send_line(address)
        self._wait_for_reports(other_nodes, f"join Ray at {address}")
        self.environment |= {"RAY_AUTH_TOKEN": token, "DISTQUANT_RAY": address}

    def stop(self) -> None:
        """Tell the tasks to stop, by closing their input. End srun if they take too long."""
        assert self._srun.stdin
        self._srun.stdin.close()
        try:
            self._srun.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._srun.terminate()  # srun then kills its tasks.
        self._reading_thread.join(1)

    def _read_output(self) -> None:
        """Queue the address in each task's report, and copy all other output to the job's log."""
        assert self._srun.stdout
        for line in map(os.fsdecode, self._srun.stdout):
            if REPORT_PREFIX in line:
                self._reports.put(line.split()[-1])
            else:
                sys.stderr.write(line)

    def _send_line(self, line: str) -> None:
        """Send a line to every task."""
        assert self._srun.stdin
        with suppress(BrokenPipeError):  # The next wait for reports says that srun has ended.
            self._srun.stdin.write(f"{line}\n".encode())

    def _wait_for_reports(self, count: int, goal: str) -> list[str]:
        """Return the addresses in the next `count` reports. `goal` is what the nodes are to do."""
        addresses: list[str] = []
        while len(addresses) < count:
            if self._received_signals:
                raise Signalled
            if self.ended:
                raise UserError("Ray did not start on every node. The lines above say why.")
            if time.monotonic() > self._deadline:
                raise UserError(
                    f"{count - len(addresses)} node(s) did not {goal} in {START_SECONDS} s. If the "
                    "nodes have several networks, choose one with --interface."
                )
            with suppress(queue.Empty):
                addresses.append(self._reports.get(timeout=0.1))
        return addresses


@contextmanager
def ray_step(
    srun_args: list[str], interface: str | None, received_signals: set[int]
) -> Iterator[RayStep]:
    """Run Ray on all the nodes of this Slurm job, for the length of a `with` block.

    The caller's handlers add each signal that arrives to `received_signals`. One that comes before
    Ray is up raises `Signalled`.
    """
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    step = RayStep(_srun_command(nodes, srun_args, interface), received_signals)
    try:
        step.start(nodes)
        yield step
    finally:
        step.stop()


def _srun_command(nodes: int, srun_args: list[str], interface: str | None) -> list[str]:
    """Return the srun command that runs `slurm_node` once on each node."""
    command = ["srun", "--export=ALL"]
    # In Slurm 22.05, srun does not inherit the job's --cpus-per-task.
    cpus = os.environ.get("SLURM_CPUS_PER_TASK")
    if cpus:
        command.append(f"--cpus-per-task={cpus}")
    command += srun_args

    # These come after the user's options, which therefore can't override them.
    command += [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    command += ["--kill-on-bad-exit=1", "--input=all", "--output=all"]

    head_name = os.environ["SLURMD_NODENAME"]
    command += [sys.executable, "-m", "distquant.cluster.slurm_node", head_name]
    if interface:
        command.append(interface)
    return command
