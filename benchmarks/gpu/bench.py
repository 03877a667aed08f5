"""What the parts of the GPU's benchmark share: the device, the models, a clock and the results."""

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
    shape: str  # of the random model
    ring_blocks: int
    samples: int
    sample_tokens: int
    real_blocks: int
    real_samples: int


FULL = Sizes("8b", ring_blocks=8, samples=512, sample_tokens=512, real_blocks=3, real_samples=32)
REHEARSAL = Sizes("tiny", ring_blocks=2, samples=8, sample_tokens=64, real_blocks=1, real_samples=2)


class Stopwatch:
    """Adds up stretches of a device's time. On a GPU it notes events, and so never holds it up."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._stretches: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        start = self._now()
        yield
        self._stretches.append((start, self._now()))

    def timing(self, owner: object, name: str) -> contextlib.AbstractContextManager:
        """Return a context in which every call of that function or method is timed."""
        original = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            with self.running():
                return original(*args, **kwargs)

        return patch.object(owner, name, timed)

    @property
    def seconds(self) -> float:
        if not self._on_gpu:
            return sum(end - start for start, end in self._stretches)
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in self._stretches) / 1000

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


@dataclass
class Bench:
    device: torch.device
    sizes: Sizes
    work: Path
    out: Path
    whole_model: str | None  # for the KL, in place of the packed blocks
    started: float = field(default_factory=time.monotonic)

    def record(self, what: str, **figures: object) -> None:
        """Write a result down at once, so that a run that is cut off keeps it."""
        figures = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in figures.items()}
        elapsed = round(time.monotonic() - self.started)
        with (self.out / "benchmark.jsonl").open("a") as results:
            results.write(json.dumps({"what": what, **figures, "after_seconds": elapsed}) + "\n")
        listed = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in figures.items())
        print(f"[{elapsed:3} s] {what}: {listed}", flush=True)

    def seconds(self, work: Callable[[], object]) -> float:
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
        shutil.rmtree(self.work / "run", ignore_errors=True)
        return self.work / "run"

    def quantize_random(self, blocks: int, samples: int, *flags: object) -> None:
        text = ("--data", self._random_text(), "--samples", samples)
        text += ("--seq-len", self.sizes.sample_tokens)
        model = self.random_model(blocks)
        self.distquant("quantize", model, "--out", self.fresh_run(), *text, *flags)

    def random_model(self, blocks: int) -> Path:
        """It has the packed blocks' small vocabulary, so its head takes little time."""
        folder = self.work / f"random-{blocks}"
        if not folder.exists():
            sizes = SHAPES[self.sizes.shape] | {"vocab_size": len(_vocabulary())}
            write_model(folder, sizes, blocks, real_blocks(1).model)
        return folder

    def _random_text(self) -> Path:
        path = self.work / "random.jsonl"
        if not path.exists():
            draw = random.Random(0).choices
            words = _vocabulary()
            rows = (draw(words, k=self.sizes.sample_tokens) for _ in range(self.sizes.samples))
            path.write_text("".join(json.dumps({"text": " ".join(row)}) + "\n" for row in rows))
        return path


def _vocabulary() -> list[str]:
    return list(json.loads((real_blocks(1).model / "tokenizer.json").read_text())["model"]["vocab"])


def by_the_reference() -> contextlib.AbstractContextManager:
    """Return a context in which the same device does without the fused kernels."""
    return patch.object(fused, "enabled_on", lambda _: False)
