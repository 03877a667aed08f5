"""The device, models, clock and results file that all parts of the GPU benchmark share."""

import contextlib
import io
import json
import random
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.random_model import SHAPES, write_model
from distquant import cli
from distquant.quant import fused
from tools.real_blocks import real_blocks


@dataclass(frozen=True)
class Sizes:
    """How large the benchmark's models and texts are."""

    shape: str  # The random model has this one of `random_model.SHAPES`.
    ring_blocks: int  # The ring is timed on a random model of this depth.
    samples: int  # The random text has this many rows.
    sample_tokens: int
    real_blocks: int  # The KL is measured on this many of SmolLM2's blocks.
    real_samples: int  # Those blocks are calibrated on this many rows.


FULL = Sizes("8b", ring_blocks=8, samples=512, sample_tokens=512, real_blocks=3, real_samples=32)
REHEARSAL = Sizes("tiny", ring_blocks=2, samples=8, sample_tokens=64, real_blocks=1, real_samples=2)


class Stopwatch:
    """A clock that adds up intervals. On a GPU it records CUDA events, and so causes no wait."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._intervals: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Add the time that the device spends in this context."""
        start = self._now()
        yield
        self._intervals.append((start, self._now()))

    def timing(self, owner: object, name: str) -> contextlib.AbstractContextManager:
        """Return a context in which every call of the function `owner.name` is timed."""
        original = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            with self.running():
                return original(*args, **kwargs)

        return patch.object(owner, name, timed)

    @property
    def seconds(self) -> float:
        """The sum of all intervals. Reading it waits for the GPU to finish."""
        if not self._on_gpu:
            return sum(end - start for start, end in self._intervals)
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in self._intervals) / 1000

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


@dataclass
class Bench:
    """The device and folders that a part runs with, and the means to run and record jobs."""

    device: torch.device
    sizes: Sizes
    work: Path  # This temporary folder holds the models and runs.
    out: Path  # This folder gets the results.
    whole_model: str | None  # If this is given, the KL is measured on it.
    started: float = field(default_factory=time.monotonic)

    def record(self, what: str, **figures: object) -> None:
        """Print a result and append it to benchmark.jsonl at once, in case the run is cut off."""
        for name, value in figures.items():
            if isinstance(value, float):
                figures[name] = float(f"{value:.4g}")
        elapsed = round(time.monotonic() - self.started)
        with (self.out / "benchmark.jsonl").open("a") as results:
            results.write(json.dumps({"what": what, **figures, "after_seconds": elapsed}) + "\n")
        listed = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in figures.items())
        print(f"[{elapsed:3} s] {what}: {listed}", flush=True)

    def seconds(self, work: Callable[[], object]) -> float:
        """Call `work`, and return the time that it took on the device."""
        watch = Stopwatch(self.device)
        with watch.running():
            work()
        return watch.seconds

    def distquant(self, *words: object) -> str:
        """Run a command in this process, with one worker, and return what it printed."""
        words = (*words, "--device", self.device.type, "--workers", 1)
        out = io.StringIO()
        err = io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = cli.main([str(word) for word in words])
        if status:
            raise RuntimeError(err.getvalue())
        return out.getvalue()

    def fresh_run(self) -> Path:
        """Delete the previous job's run folder, and return its path."""
        shutil.rmtree(self.work / "run", ignore_errors=True)
        return self.work / "run"

    def quantize_random(self, blocks: int, samples: int, *flags: object) -> None:
        """Quantize a random model of this depth, calibrated on `samples` rows of random text."""
        length = self.sizes.sample_tokens
        text = ("--data", self._random_text(), "--samples", samples, "--seq-len", length)
        model = self.random_model(blocks)
        self.distquant("quantize", model, "--out", self.fresh_run(), *text, *flags)

    def random_model(self, blocks: int) -> Path:
        """Return the folder of a random model, which is written on first use.

        The model has the packed blocks' small vocabulary, so that its head takes little time.
        """
        folder = self.work / f"random-{blocks}"
        if not folder.exists():
            sizes = SHAPES[self.sizes.shape] | {"vocab_size": len(_vocabulary())}
            write_model(folder, sizes, blocks, real_blocks(1).model)
        return folder

    def _random_text(self) -> Path:
        """Return a jsonl file of random tokens, which is written on first use."""
        path = self.work / "random.jsonl"
        if not path.exists():
            generator = random.Random(0)
            vocabulary = _vocabulary()
            lines = []
            for _ in range(self.sizes.samples):
                tokens = generator.choices(vocabulary, k=self.sizes.sample_tokens)
                lines.append(json.dumps({"text": " ".join(tokens)}) + "\n")
            path.write_text("".join(lines))
        return path


def _vocabulary() -> list[str]:
    """Return the tokens that the packed blocks' tokenizer knows."""
    tokenizer = json.loads((real_blocks(1).model / "tokenizer.json").read_text())
    return list(tokenizer["model"]["vocab"])


def without_kernels() -> contextlib.AbstractContextManager:
    """Return a context in which every device runs the reference in torch, and no fused kernel."""
    return patch.object(fused, "enabled_on", lambda _: False)
