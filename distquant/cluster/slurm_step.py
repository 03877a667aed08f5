"""Start one Ray across a Slurm allocation, with one srun that runs `slurm_node` on each node.

srun copies its input to every task and merges their output, so the token and the addresses travel
that way: through no file and no command line. The tasks stop when the input closes.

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

REPORT = "distquant-node:"  # sets a task's reports apart from what a site's prolog prints
START_SECONDS = 600
STOP_SECONDS = 20


class Signalled(Exception):
    """Slurm warned or ended the job before Ray was up."""


def ray_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """The variables for the job's Ray. It may use the network, unless the user has forbidden it."""
    variables = new_cluster_environment(inherited, *LOOPBACK_ONLY)
    # Slurm names AMD GPUs in a variable that Ray refuses.
    if amd := variables.pop("ROCR_VISIBLE_DEVICES", None):
        variables.setdefault("HIP_VISIBLE_DEVICES", amd)
    return variables


class RayStep:
    def __init__(self, command: list[str], signals: set[int]) -> None:
        self.environment = ray_environment(os.environ)  # `start` adds the address and the token
        self._signals = signals
        self._deadline = time.monotonic() + START_SECONDS
        self._reports: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._srun = subprocess.Popen(
            command, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def ended(self) -> bool:
        return self._srun.poll() is not None

    def start(self, nodes: int) -> None:
        token = secrets.token_hex(32)
        seen = self._hear(nodes - 1, "run their task")
        self._tell(f"{token} {seen[0] if seen else '127.0.0.1'}")
        (address,) = self._hear(1, "start Ray's head")
        self._tell(address)
        self._hear(nodes - 1, f"join Ray at {address}")
        self.environment |= {"RAY_AUTH_TOKEN": token, "DISTQUANT_RAY": address}

    def stop(self) -> None:
        assert self._srun.stdin
        self._srun.stdin.close()
        try:
            self._srun.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._srun.terminate()  # srun then kills its tasks
        self._reader.join(1)

    def _read(self) -> None:
        assert self._srun.stdout
        for line in map(os.fsdecode, self._srun.stdout):
            if REPORT in line:
                self._reports.put(line.split()[-1])
            else:
                sys.stderr.write(line)

    def _tell(self, line: str) -> None:
        assert self._srun.stdin
        with suppress(BrokenPipeError):  # the next `_hear` reports that srun has ended
            self._srun.stdin.write(f"{line}\n".encode())

    def _hear(self, count: int, goal: str) -> list[str]:
        heard: list[str] = []
        while len(heard) < count:
            if self._signals:
                raise Signalled
            if self.ended:
                raise UserError("Ray did not start on every node. The lines above say why.")
            if time.monotonic() > self._deadline:
                raise UserError(
                    f"{count - len(heard)} node(s) did not {goal} in {START_SECONDS} s. If the "
                    "nodes have several networks, choose one with --interface."
                )
            with suppress(queue.Empty):
                heard.append(self._reports.get(timeout=0.1))
        return heard


@contextmanager
def ray_step(srun_args: list[str], interface: str | None, signals: set[int]) -> Iterator[RayStep]:
    """The caller's handlers add each signal that arrives to `signals`, which ends the start-up."""
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    # In Slurm 22.05, srun does not inherit the job's --cpus-per-task.
    cpus = [f"--cpus-per-task={n}"] if (n := os.environ.get("SLURM_CPUS_PER_TASK")) else []
    layout = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    fixed = [*layout, "--kill-on-bad-exit=1", "--input=all", "--output=all"]
    task = [sys.executable, "-m", "distquant.cluster.slurm_node", os.environ["SLURMD_NODENAME"]]
    task += [interface] if interface else []
    step = RayStep(["srun", "--export=ALL", *cpus, *srun_args, *fixed, *task], signals)
    try:
        step.start(nodes)
        yield step
    finally:
        step.stop()
