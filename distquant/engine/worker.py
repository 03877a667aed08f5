"""A worker holds one stage at a time. It is a plain class: Ray wraps it, or the driver calls it."""

import os
import socket
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distquant.engine.job import Context, Job, Stage
from distquant.errors import UserError
from distquant.files import checksum
from distquant.model.architecture import Tensors
from distquant.model.kernels import reuse_freed_memory
from distquant.model.runner import Runner
from distquant.model.source import Source, source_on_this_node
from distquant.tensorfile import as_bytes


@dataclass(frozen=True)
class Parcel:
    """A tensor between workers. Ray shares numpy's bytes, but would pickle and copy a tensor."""

    data: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Parcel":
        return cls(as_bytes(tensor), tensor.dtype, tuple(tensor.shape))

    def open(self, device: torch.device) -> Tensor:
        # A copy, since the object store's memory is read-only.
        return torch.tensor(self.data, device=device).view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class WorkerInfo:
    host: str
    pid: int
    device: str
    gpu_ids: str
    threads: int


@dataclass(frozen=True)
class Finished:
    position: int
    report: Any
    checksums: dict[str, str]
    contents: dict[str, bytes] = field(default_factory=dict)  # for the driver to save


class Worker:
    def __init__(self, use_gpu: bool, threads: int | None, alone: bool) -> None:
        """A worker that is `alone` hands tensors to itself, so they can stay on its device."""
        if threads is not None:
            torch.set_num_threads(threads)
        self._device = torch.device("cuda:0" if use_gpu and torch.cuda.is_available() else "cpu")
        self._alone = alone
        reuse_freed_memory()
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[Tensors]] = {}
        self._stand_in: tempfile.TemporaryDirectory[str] | None = None
        self._stage: Stage | None = None
        self._failure: Exception | None = None
        self._seen: list[int] = []

    def info(self) -> WorkerInfo:
        gpu_ids = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        threads = torch.get_num_threads()
        return WorkerInfo(socket.gethostname(), os.getpid(), self._device.type, gpu_ids, threads)

    def begin(self, job: Job, source: Source, folder: Path, witness: str) -> bool:
        """Take a job, and say whether the run folder, which holds `witness`, is visible here."""
        self._job, self._failure, self._stage, self._ahead = job, None, None, {}
        visible = (folder / witness).exists()
        self._stand_in = None if visible else tempfile.TemporaryDirectory(prefix="distquant-")
        folder = Path(self._stand_in.name) if self._stand_in else folder
        source = source_on_this_node(source)
        runner = Runner(source.config_json, source.arch, self._device)
        self._context = Context(source, runner, folder)
        return visible

    def start(self, position: int, upcoming: int | None, inputs: dict[str, bytes]) -> None:
        self._position, self._seen = position, []
        if self._failure:
            return
        with self._failure_kept():
            for name, content in inputs.items():
                (self._context.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self._context.folder / name).write_bytes(content)
            ahead = self._ahead.pop(position, None)
            tensors = ahead.result() if ahead else self._read(position)
            tensors = {n: t.to(self._device, non_blocking=True) for n, t in tensors.items()}
            self._stage = self._job.stage(self._context, position, tensors)
            if upcoming is not None:
                self._ahead[upcoming] = self._reader.submit(self._read, upcoming)

    def step(self, number: int, hidden: Tensor | Parcel | None) -> Tensor | Parcel | None:
        if self._failure or self._stage is None:
            return None
        with self._failure_kept():
            hidden = hidden.open(self._device) if isinstance(hidden, Parcel) else hidden
            output = self._stage.step(self._job.batches[number], hidden)
            self._seen.append(number)
            return output if self._alone or output is None else Parcel.of(output)
        return None

    def finish(self) -> Finished:
        stage, self._stage = self._stage, None
        if not self._failure:
            with self._failure_kept():
                # Calls that a lost neighbour never made would otherwise pass for a calibration.
                if stage is None or self._seen != list(range(len(self._job.batches))):
                    raise RuntimeError(f"Stage {self._position} did not see each micro-batch once")
                outcome = stage.finish()
                return self._hand_over(outcome.files, outcome.report)
        assert self._failure is not None
        raise self._failure

    def _hand_over(self, files: tuple[str, ...], report: Any) -> Finished:
        folder = self._context.folder
        checksums = {name: checksum(folder / name) for name in files}
        if self._stand_in is None:
            return Finished(self._position, report, checksums)
        contents = {name: (folder / name).read_bytes() for name in files}
        for name in (*files, *self._job.inputs(self._position)):
            (folder / name).unlink(missing_ok=True)
        return Finished(self._position, report, checksums, contents)

    def _read(self, position: int) -> Tensors:
        """The copy is what reads a mapped file. Pinned memory then reaches a GPU with no wait."""
        pinned = self._device.type == "cuda"
        tensors = self._job.read(self._context.source, position)
        for name, tensor in tensors.items():
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=pinned)
            tensors[name] = copy.copy_(tensor)
        return tensors

    @contextmanager
    def _failure_kept(self) -> Iterator[None]:
        """Keep an error for `finish`, the only call whose result the driver looks at."""
        try:
            with torch.no_grad():
                yield
        except torch.OutOfMemoryError:
            self._failure = UserError(
                f"Block {self._position} ran out of GPU memory. Lower --batch-size or --seq-len."
            )
        except Exception as error:
            self._failure = error
