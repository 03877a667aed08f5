"""A worker holds one stage at a time. It is a plain class: Ray wraps it, or the driver calls it."""

import os
import socket
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from distquant.base.files import PARTIAL, checksum
from distquant.engine import memory
from distquant.engine.hidden import Parcel
from distquant.engine.job import Context, Job, Stage, Tasks
from distquant.engine.snapshots import SnapshotWriter
from distquant.errors import UserError, WorkerLost
from distquant.model.deferred import LazyTensors
from distquant.model.kernels import reuse_freed_memory
from distquant.model.opening import source_on_this_node
from distquant.model.runner import Runner
from distquant.model.source import Source
from distquant.model.states import States
from distquant.store.weights import digest_of


@dataclass(frozen=True)
class WorkerInfo:
    host: str
    pid: int
    device: str
    gpu_ids: str
    threads: int
    capacity: memory.Capacity


@dataclass(frozen=True)
class StageReceipt:
    position: int
    report: Any
    checksums: dict[str, str]
    weights: str  # a digest of the tensors that the stage was given
    contents: dict[str, bytes] = field(default_factory=dict)  # for the driver to save


class Worker:
    def __init__(self, gpus: int, threads: int | None, in_process: bool) -> None:
        if threads is not None:
            torch.set_num_threads(threads)
        reuse_freed_memory()
        names = [f"cuda:{n}" for n in range(gpus)] if torch.cuda.is_available() else []
        self._devices = [torch.device(name) for name in names or ["cpu"]]
        self._gpus, self._in_process = gpus, in_process
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[tuple[LazyTensors, str]]] = {}
        self._stand_in: tempfile.TemporaryDirectory[str] | None = None
        self._spills: tempfile.TemporaryDirectory[str] | None = None
        self._stage: Stage | None = None
        self._snapshots: list[SnapshotWriter] = []
        self._failure: Exception | None = None
        self._seen: list[int] = []

    def info(self) -> WorkerInfo:
        return WorkerInfo(
            socket.gethostname(),
            os.getpid(),
            self._devices[0].type,
            os.environ.get("CUDA_VISIBLE_DEVICES", "?") if self._gpus else "",
            torch.get_num_threads(),
            memory.capacity(self._devices),
        )

    def begin(self, job: Job, source: Source, folder: Path, witness: str) -> bool:
        """Take a job, and say whether the run folder, which holds `witness`, is visible here."""
        self.end()
        self._job, visible = job, (folder / witness).exists()
        if not visible:
            self._stand_in = tempfile.TemporaryDirectory(prefix="distquant-")
            folder = Path(self._stand_in.name)
        source = source_on_this_node(source)
        runner = Runner(source, *self._devices)
        self._context = Context(source, runner, folder)
        # Between Ray actors the object store holds hidden states, and spills them by itself.
        size = job.streams * memory.hidden_bytes(source, sum(b.tokens.size for b in job.batches))
        self._home = memory.capacity(self._devices).home_for(size) if self._in_process else "host"
        if self._home == "disk":
            self._spills = tempfile.TemporaryDirectory(PARTIAL, ".spill-", folder)
        return visible

    def start(
        self, position: int, upcoming: int | None, inputs: dict[str, bytes], series: list[str]
    ) -> None:
        """The stage's outputs are saved as a snapshot of each of these `series`."""
        self._position, self._seen = position, []
        if self._failure:
            return
        with self._failure_kept():
            folder = self._context.folder
            for name, content in inputs.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            ahead = self._ahead.pop(position, None)
            tensors, self._weights = ahead.result() if ahead else self._read(position)
            # A block that needs several GPUs is smoothed and rounded on the host.
            if len(self._devices) == 1:
                tensors = {n: t.to(self._devices[0], non_blocking=True) for n, t in tensors.items()}
            self._stage = self._job.stage(self._context, position, tensors)
            self._snapshots = [SnapshotWriter(folder, position, name) for name in series]
            on_gpu = self._devices[0].type == "cuda"
            if upcoming is not None and memory.reads_ahead(self._context.source, on_gpu):
                self._ahead[upcoming] = self._reader.submit(self._read, upcoming)

    def step(self, number: int, states: States | Parcel | None) -> States | Parcel | None:
        if self._failure or self._stage is None:
            return None
        with self._failure_kept():
            states = states.open(self._devices[0]) if isinstance(states, Parcel) else states
            output = self._stage.step(self._job.batches[number], states)
            self._seen.append(number)
            for snapshot in self._snapshots:
                snapshot.add(number, output or {})
            if output is None or self._home == "device":
                return output
            return Parcel.of(output, Path(self._spills.name, str(number)) if self._spills else None)
        return None

    def finish(self) -> StageReceipt:
        stage, self._stage = self._stage, None
        if not self._failure:
            with self._failure_kept():
                # If a neighbour died, some micro-batches never came, and the statistics lack them.
                if stage is None or self._seen != list(range(len(self._job.batches))):
                    raise WorkerLost("micro-batches went missing")
                outcome = stage.finish()
                checksums = {n: checksum(self._context.folder / n) for n in outcome.files}
                for snapshot in self._snapshots:
                    checksums |= snapshot.finish()
                return StageReceipt(
                    self._position,
                    outcome.report,
                    checksums,
                    self._weights,
                    self._unsaved(checksums),
                )
        assert self._failure is not None
        raise self._failure

    def end(self) -> None:
        """Drop all that a job left here."""
        for folder in (self._stand_in, self._spills):
            if folder is not None:
                folder.cleanup()
        self._stand_in = self._spills = self._stage = self._failure = None
        self._ahead, self._snapshots = {}, []

    def take_tasks(self, tasks: Tasks) -> bool:
        self._tasks = tasks
        return tasks.possible_here()

    def run_task(self, name: str) -> Any:
        return self._tasks.run(name)

    def _unsaved(self, checksums: dict[str, str]) -> dict[str, bytes]:
        if self._stand_in is None:
            return {}
        folder = self._context.folder
        contents = {name: (folder / name).read_bytes() for name in checksums}
        for name in (*checksums, *self._job.inputs(self._position)):
            (folder / name).unlink(missing_ok=True)
        return contents

    def _read(self, position: int) -> tuple[LazyTensors, str]:
        """For a GPU, read into pinned memory, which is copied there while the GPU computes."""
        into: Any = "pinned" if self._devices[0].type == "cuda" else "host"
        tensors = self._job.read(replace(self._context.source, copy_into=into), position)
        is_block = 0 <= position < self._context.source.arch.blocks
        return tensors, digest_of(tensors.values()) if is_block and tensors else ""

    @contextmanager
    def _failure_kept(self) -> Iterator[None]:
        """Keep an error for `finish`, the only call whose result the driver looks at."""
        try:
            with torch.no_grad():
                yield
        except Exception as error:
            self._failure = error
            if memory.ran_out(error):
                self._failure = UserError(
                    f"Block {self._position} ran out of memory. {memory.REMEDY}"
                )
