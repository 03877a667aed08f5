"""A worker, which holds and computes one span of consecutive stages at a time."""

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

from distquant.base.paths import PARTIAL, snapshot_file
from distquant.cluster.allocation import allocation
from distquant.engine import devices, memory
from distquant.engine.hidden import StatesMessage
from distquant.engine.job import Context, Job, Stage, StageProducts, Tasks
from distquant.engine.saving import Saver
from distquant.errors import UserError, WorkerLost
from distquant.model.deferred import LazyTensors, move_parts
from distquant.model.kernels import reuse_freed_memory
from distquant.model.runner import Runner
from distquant.model.source import Source
from distquant.model.states import States
from distquant.model.this_node import source_on_this_node
from distquant.quant.fused import self_test
from distquant.store.weights import hash_tensors


class ObjectStore(Protocol):
    """A store of values that all processes share. It carries files for a worker that can't see the
    run folder."""

    def share(self, value: Any) -> Any:
        """Put a value in the store, and return a handle to it."""

    def get(self, handle: Any) -> Any:
        """Wait for the value behind a handle, and return it."""


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's place in the cluster, and the hardware that it has."""

    host: str
    pid: int
    device: str
    gpu_ids: str
    threads: int
    capacity: memory.Capacity
    gpu_problem: str  # Why the worker computes on the CPU, though it was given GPUs.
    kernel_problem: str = ""  # Why the fused kernels failed their self-test, and are not used.


@dataclass(frozen=True)
class StageTask:
    """The driver's instructions for one stage of a span."""

    position: int
    inputs: dict[str, Any]  # Handles to the stage's input files, if those must be sent to it.
    series: list[str]  # The stage's outputs are saved as a snapshot in each of these series.


@dataclass(frozen=True)
class StageReport:
    """A worker's account of a finished stage, which it sends once the stage's files are saved."""

    position: int
    report: Any  # The value that the stage returned for the driver.
    checksums: dict[str, str]  # For each file that was saved.
    weights_digest: str  # Empty unless the stage read a block's weights.
    # Handles to the files' bytes, if the driver must write them into the run folder.
    contents: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _FinishedStage:
    """A stage that has been computed, and whose files may still be waiting for the disk."""

    task: StageTask
    products: StageProducts
    weights_digest: str


class Worker:
    """One member of the ring. Ray wraps it as an actor, or the driver calls it directly.

    For a job, the driver calls `begin` first and `end` last. For each span it calls `start`, then
    `step` and `output` for each micro-batch, then `finish`, and some time later `reports`. The
    driver doesn't wait for the calls in between, so their errors are kept for `reports` to raise.
    """

    def __init__(self, gpus: int, threads: int | None, store: ObjectStore) -> None:
        if threads is not None:
            torch.set_num_threads(threads)
        reuse_freed_memory()

        self._gpus = gpus
        self._store = store
        self._devices, self._gpu_problem = devices.find_devices(gpus)
        self._copier = devices.Copier(self._devices[0])
        with torch.no_grad(), devices.exact_arithmetic(), devices.without_triton_in_torch():
            self._kernel_problem = self_test.choose_kernels(self._devices[0])

        self._job_resources = ExitStack()
        self._clear_job_state()

    def info(self) -> WorkerInfo:
        """Describe this worker. The host memory in its capacity is that of the whole node."""
        names, memory_sizes = zip(*map(devices.describe, self._devices), strict=True)
        capacity = memory.Capacity(
            host=allocation(os.environ).memory,
            gpus=sum(memory_sizes),
            spread=len(self._devices) > 1,
        )
        return WorkerInfo(
            host=socket.gethostname(),
            pid=os.getpid(),
            device=names[0],
            gpu_ids=os.environ.get("CUDA_VISIBLE_DEVICES", "?") if self._gpus else "",
            threads=torch.get_num_threads(),
            capacity=capacity,
            gpu_problem=self._gpu_problem,
            kernel_problem=self._kernel_problem,
        )

    def begin(
        self, job: Job, source: Source, folder: Path, marker: str, home: memory.Home | None
    ) -> bool:
        """Take on a job, and return whether this node sees the driver's run `folder`.

        The driver has put a file named `marker` in that folder. A worker that is alone in the ring
        keeps the hidden states at `home` between its spans. With no `home`, it hands them on.
        """
        self.end()
        self._job = job
        self._home = home
        self._sees_run_folder = (folder / marker).exists()

        resources = self._job_resources
        resources.enter_context(devices.without_triton_in_torch())
        if not self._sees_run_folder:
            folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="distquant-")))
        if home == "disk":
            spills = tempfile.TemporaryDirectory(suffix=PARTIAL, prefix=".spill-", dir=folder)
            self._spill_folder = Path(resources.enter_context(spills))

        source = source_on_this_node(source)
        saver = Saver(folder, self._copier)
        self._context = Context(source, Runner(source, *self._devices), folder, saver)
        self._reading_thread = resources.enter_context(ThreadPoolExecutor(1))
        resources.callback(saver.close)
        return self._sees_run_folder

    def start(self, span: list[StageTask], next_span: list[int]) -> None:
        """Build the stages of a span, and begin to read the weights of this worker's next one."""
        self._span = span
        self._batches_seen: list[int] = []
        if self._failure:
            return
        with self._computing():
            for task in span:
                self._position = task.position
                self._receive_inputs(task)
                self._stages.append(self._build_stage(task.position))
            if memory.reads_ahead(self._context.source, on_gpu=self._devices[0] != devices.CPU):
                for position in next_span:
                    reading = self._reading_thread.submit(self._read_weights, position)
                    self._early_reads[position] = reading

    def step(self, number: int, message: StatesMessage | None) -> None:
        """Take micro-batch `number` through the span. A GPU may still be busy when this returns.

        The input is the `message` from the previous worker, or else states that were kept here.
        """
        if self._failure or not self._stages:
            return
        with self._computing():
            incoming = self._kept_states.pop(number, message)
            states = (
                incoming.open(self._copier) if isinstance(incoming, StatesMessage) else incoming
            )
            del incoming  # The input's memory can then be freed after the first stage.

            for task, (stage, _) in zip(self._span, self._stages, strict=True):
                self._position = task.position
                states = stage.step(self._job.batches[number], states)
                self._save_snapshots(task, number, states or {})
            self._batches_seen.append(number)

            if states is None:
                return
            if self._home == "device":
                self._kept_states[number] = states
            else:
                self._copies_to_host[number] = self._copier.to_host(states)

    def output(self, number: int) -> StatesMessage | None:
        """Wait for a micro-batch's output to reach the host, and return it for the next worker.

        Return None if there is no output, or if this worker keeps it for its own next span.
        """
        if self._failure or number not in self._copies_to_host:
            return None
        with self._computing():
            wait_for_states = self._copies_to_host.pop(number)
            spill_path = self._spill_folder / str(number) if self._home == "disk" else None
            message = StatesMessage.pack(wait_for_states(), spill_path)
            if self._home is None:
                return message
            self._kept_states[number] = message
        return None

    def finish(self) -> None:
        """Finish the span's stages and drop them. A thread goes on saving their files."""
        finished: list[_FinishedStage] = []
        if not self._failure:
            with self._computing():
                finished = self._finish_stages()
        self._stages.clear()
        self._unreported_spans.append(self._failure or finished)

    def reports(self) -> list[StageReport]:
        """Wait for the files of the oldest unreported span, and return its stages' reports.

        If that span failed, raise its error.
        """
        outcome = self._unreported_spans.popleft()
        if isinstance(outcome, Exception):
            raise outcome
        return [self._stage_report(stage) for stage in outcome]

    def end(self) -> None:
        """Stop the job's threads, remove its temporary folders, and drop its tensors."""
        self._job_resources.close()
        self._clear_job_state()

    def take_tasks(self, tasks: Tasks) -> bool:
        """Keep some independent tasks for `run_task`, and return whether this node can do them."""
        self._independent_tasks = tasks
        return tasks.possible_here()

    def run_task(self, name: str) -> Any:
        """Do one of the tasks that `take_tasks` was given, and return its outcome."""
        return self._independent_tasks.run(name)

    def _clear_job_state(self) -> None:
        self._failure: Exception | None = None
        # Weights, and the stages that are built from them, come with the weights' digest.
        self._early_reads: dict[int, Future[tuple[LazyTensors, str]]] = {}
        self._stages: deque[tuple[Stage, str]] = deque()
        # The keys of these two are micro-batches' numbers.
        self._kept_states: dict[int, States | StatesMessage] = {}
        self._copies_to_host: dict[int, Callable[[], States]] = {}
        self._unreported_spans: deque[list[_FinishedStage] | Exception] = deque()

    def _receive_inputs(self, task: StageTask) -> None:
        """Write the files that the driver sent for a stage into this worker's folder."""
        for name, handle in task.inputs.items():
            path = self._context.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._store.get(handle))

    def _build_stage(self, position: int) -> tuple[Stage, str]:
        """Return the job's stage at `position`, and the digest of its weights."""
        early_read = self._early_reads.pop(position, None)
        tensors, digest = early_read.result() if early_read else self._read_weights(position)
        # A block that needs several GPUs is smoothed and rounded on the host, so it stays there.
        if len(self._devices) == 1:
            to_device = self._copier.to_device
            tensors = {name: move_parts(tensor, to_device) for name, tensor in tensors.items()}
        return self._job.stage(self._context, position, tensors), digest

    def _read_weights(self, position: int) -> tuple[LazyTensors, str]:
        """Read a stage's weights into host memory. Return them, and their digest if a block's."""
        memory_kind: Any = "pinned" if self._copier.uses_pinned_memory else "host"
        source = replace(self._context.source, copy_into=memory_kind, device=self._devices[0])
        tensors = self._job.read(source, position)
        is_block = 0 <= position < source.arch.blocks
        if not (tensors and is_block):
            return tensors, ""
        # An adapter has a digest of its own, so this one covers the base model's weights alone.
        base_tensors = source.unmerged.block(position) if source.adapter_digest else tensors
        return tensors, hash_tensors(base_tensors.values())

    def _save_snapshots(self, task: StageTask, number: int, states: States) -> None:
        """Start saving a stage's output for micro-batch `number`, in each series that wants it."""
        saver = self._context.saver
        for series in task.series:
            saver.make_room()
            # The next block may write into its input while the saving thread reads it.
            copy = {key: tensor.clone() for key, tensor in states.items()}
            saver.save(snapshot_file(task.position, number, series), copy)

    def _finish_stages(self) -> list[_FinishedStage]:
        """Finish the span's stages in order, and free each one before finishing the next."""
        # If another worker died, some micro-batches never came, and the statistics lack them.
        if self._batches_seen != list(range(len(self._job.batches))):
            raise WorkerLost("micro-batches went missing")

        finished = []
        for task in self._span:
            self._position = task.position
            stage, digest = self._stages.popleft()
            finished.append(_FinishedStage(task, stage.finish(), digest))
            del stage
            for name in task.inputs:
                (self._context.folder / name).unlink()
        return finished

    def _stage_report(self, stage: _FinishedStage) -> StageReport:
        """Wait for a stage's files, and return its report.

        If this node can't see the run folder, the files move into the object store.
        """
        position = stage.task.position
        names = list(stage.products.files)
        for series in stage.task.series:
            for number in range(len(self._job.batches)):
                names.append(snapshot_file(position, number, series))
        checksums = {name: self._context.saver.checksum(name) for name in names}

        contents = {}
        if not self._sees_run_folder:
            for name in checksums:
                path = self._context.folder / name
                contents[name] = self._store.share(path.read_bytes())
                path.unlink()
        return StageReport(
            position, stage.products.report, checksums, stage.weights_digest, contents
        )

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """Run the body with our settings for torch, and keep any error for `reports` to raise."""
        try:
            with torch.no_grad(), devices.exact_arithmetic():
                yield
        except Exception as error:
            self._failure = error
            if memory.is_out_of_memory(error):
                message = f"Block {self._position} ran out of memory. {memory.REMEDY}"
                self._failure = UserError(message)
