"""A worker holds one span of stages at a time. It is a plain class: Ray wraps it, or the driver
calls it."""

import os
import socket
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import torch

from distquant.base.files import PARTIAL
from distquant.base.paths import snapshot_file
from distquant.cluster.allocation import allocation
from distquant.engine import devices, memory
from distquant.engine.hidden import Parcel
from distquant.engine.job import Context, Job, Stage, StageProducts, Tasks
from distquant.engine.saving import Saver
from distquant.errors import UserError, WorkerLost
from distquant.model.deferred import LazyTensors, moved
from distquant.model.kernels import reuse_freed_memory
from distquant.model.opening import source_on_this_node
from distquant.model.runner import Runner
from distquant.model.source import Source
from distquant.model.states import States
from distquant.quant.fused import self_test
from distquant.store.weights import digest_of


class ObjectStore(Protocol):
    """Files travel through it one by one, where a worker can't see the run folder."""

    def share(self, value: Any) -> Any:
        """A handle to the value."""

    def get(self, handle: Any) -> Any: ...


@dataclass(frozen=True)
class WorkerInfo:
    host: str
    pid: int
    device: str
    gpu_ids: str
    threads: int
    capacity: memory.Capacity
    gpu_problem: str  # why it computes on the CPU, though it was given GPUs
    kernel_problem: str = ""  # why it does without the fused kernels, which failed their self-test


@dataclass(frozen=True)
class Turn:
    """One stage of a span."""

    position: int
    inputs: dict[str, Any]  # handles to the files that it reads, if those must be sent
    series: list[str]  # its outputs are saved as a snapshot of each


@dataclass(frozen=True)
class StageReceipt:
    position: int
    report: Any
    checksums: dict[str, str]
    weights: str  # a digest of the tensors that the stage was given
    contents: dict[str, Any] = field(default_factory=dict)  # handles, for the driver to save


class Worker:
    def __init__(self, gpus: int, threads: int | None, store: ObjectStore) -> None:
        if threads is not None:
            torch.set_num_threads(threads)
        reuse_freed_memory()
        self._devices, self._gpu_problem = devices.find_devices(gpus)
        self._gpus, self._store, self._copier = gpus, store, devices.Copier(self._devices[0])
        with torch.no_grad(), devices.exact_arithmetic(), devices.without_torchs_triton():
            self._kernel_problem = self_test.choose_kernels(self._devices[0])
        self._of_the_job = ExitStack()
        self.end()

    def info(self) -> WorkerInfo:
        names, sizes = zip(*map(devices.describe, self._devices), strict=True)
        return WorkerInfo(
            socket.gethostname(),
            os.getpid(),
            names[0],
            os.environ.get("CUDA_VISIBLE_DEVICES", "?") if self._gpus else "",
            torch.get_num_threads(),
            memory.Capacity(allocation(os.environ).memory, sum(sizes), len(sizes) > 1),
            self._gpu_problem,
            self._kernel_problem,
        )

    def begin(
        self, job: Job, source: Source, folder: Path, witness: str, home: memory.Home | None
    ) -> bool:
        """Take a job, and say whether the run folder, which holds `witness`, is visible here. A
        worker that is alone keeps the states at `home`; any other hands them on."""
        self.end()
        self._job, self._home, self._visible = job, home, (folder / witness).exists()
        hold = self._of_the_job.enter_context
        hold(devices.without_torchs_triton())
        if not self._visible:
            folder = Path(hold(tempfile.TemporaryDirectory(prefix="distquant-")))
        if home == "disk":
            self._spills = Path(hold(tempfile.TemporaryDirectory(PARTIAL, ".spill-", folder)))
        source, saver = source_on_this_node(source), Saver(folder, self._copier)
        self._context = Context(source, Runner(source, *self._devices), folder, saver)
        self._reader = hold(ThreadPoolExecutor(1))
        self._of_the_job.callback(saver.close)
        return self._visible

    def start(self, turns: list[Turn], upcoming: list[int]) -> None:
        self._turns, self._seen = turns, list[int]()
        if self._failure:
            return
        with self._failure_kept():
            for turn in turns:
                self._position = turn.position
                for name, handle in turn.inputs.items():
                    (self._context.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (self._context.folder / name).write_bytes(self._store.get(handle))
                self._stages.append(self._stage(turn.position))
            if memory.reads_ahead(self._context.source, self._devices[0] != devices.CPU):
                self._ahead |= {p: self._reader.submit(self._read, p) for p in upcoming}

    def step(self, number: int, parcel: Parcel | None) -> None:
        """Take a micro-batch through the span. A GPU may still be at work when this returns."""
        if self._failure or not self._stages:
            return
        with self._failure_kept():
            given, saver = self._states.pop(number, parcel), self._context.saver
            states = given.open(self._copier) if isinstance(given, Parcel) else given
            del given
            for turn, (stage, _) in zip(self._turns, self._stages, strict=True):
                self._position = turn.position
                states = stage.step(self._job.batches[number], states)
                for series in turn.series:  # of a copy, since a block may write into its input
                    saver.make_room()
                    copy = {key: tensor.clone() for key, tensor in (states or {}).items()}
                    saver.save(snapshot_file(turn.position, number, series), copy)
            self._seen.append(number)
            if states is not None and self._home == "device":
                self._states[number] = states
            elif states is not None:
                self._leaving[number] = self._copier.to_host(states)

    def output(self, number: int) -> Parcel | None:
        """A micro-batch's states, once they have reached the host; or None, if they stay here."""
        if self._failure or number not in self._leaving:
            return None
        with self._failure_kept():
            spill = self._spills / str(number) if self._home == "disk" else None
            parcel = Parcel.of(self._leaving.pop(number)(), spill)
            if self._home is None:
                return parcel
            self._states[number] = parcel
        return None

    def finish(self) -> None:
        """The span's files are then still being saved."""
        finished: list[_Finished] = []
        with self._failure_kept():
            # If a neighbour died, some micro-batches never came, and the statistics lack them.
            if not self._failure and self._seen != list(range(len(self._job.batches))):
                raise WorkerLost("micro-batches went missing")
            for turn in () if self._failure else self._turns:
                self._position, (stage, weights) = turn.position, self._stages.popleft()
                finished.append((turn, stage.finish(), weights))
                del stage
                for name in turn.inputs:
                    (self._context.folder / name).unlink()
        self._stages.clear()
        self._finished.append(self._failure or finished)

    def receipts(self) -> list[StageReceipt]:
        """For the oldest span that has had none, once its files are saved."""
        if isinstance(finished := self._finished.popleft(), Exception):
            raise finished
        return [self._receipt(*each) for each in finished]

    def end(self) -> None:
        """Drop all that a job left here."""
        self._of_the_job.close()
        self._failure: Exception | None = None
        self._ahead: dict[int, Future[tuple[LazyTensors, str]]] = {}
        self._stages: deque[tuple[Stage, str]] = deque()  # with their weights' digests
        self._states: dict[int, States | Parcel] = {}
        self._leaving: dict[int, Callable[[], States]] = {}
        self._finished: deque[list[_Finished] | Exception] = deque()

    def take_tasks(self, tasks: Tasks) -> bool:
        self._tasks = tasks
        return tasks.possible_here()

    def run_task(self, name: str) -> Any:
        return self._tasks.run(name)

    def _stage(self, position: int) -> tuple[Stage, str]:
        ahead = self._ahead.pop(position, None)
        tensors, weights = ahead.result() if ahead else self._read(position)
        # A block that needs several GPUs is smoothed and rounded on the host.
        if len(self._devices) == 1:
            tensors = {name: moved(t, self._copier.to_device) for name, t in tensors.items()}
        return self._job.stage(self._context, position, tensors), weights

    def _read(self, position: int) -> tuple[LazyTensors, str]:
        into: Any = "pinned" if self._copier.pins else "host"
        source = replace(self._context.source, copy_into=into, device=self._devices[0])
        tensors = self._job.read(source, position)
        if not (tensors and 0 <= position < source.arch.blocks):
            return tensors, ""
        plain = source.unmerged.block(position) if source.adapter_digest else tensors
        return tensors, digest_of(plain.values())

    def _receipt(self, turn: Turn, products: StageProducts, weights: str) -> StageReceipt:
        numbers, contents = range(len(self._job.batches)), {}
        snapshots = (snapshot_file(turn.position, n, s) for s in turn.series for n in numbers)
        checksums = {n: self._context.saver.checksum(n) for n in (*products.files, *snapshots)}
        for name in () if self._visible else checksums:
            contents[name] = self._store.share((self._context.folder / name).read_bytes())
            (self._context.folder / name).unlink()
        return StageReceipt(turn.position, products.report, checksums, weights, contents)

    @contextmanager
    def _failure_kept(self) -> Iterator[None]:
        """Keep an error for `receipts`, the only call whose result the driver looks at."""
        try:
            with torch.no_grad(), devices.exact_arithmetic():
                yield
        except Exception as error:
            self._failure = error
            if memory.ran_out(error):
                self._failure = UserError(
                    f"Block {self._position} ran out of memory. {memory.REMEDY}"
                )


_Finished = tuple[Turn, StageProducts, str]
