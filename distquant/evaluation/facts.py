"""What a reader of a report needs besides its figures, to trust them and to get them again."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distquant import __version__
from distquant.cluster.allocation import cores
from distquant.engine.pool import Supervisor
from distquant.model.source import Source
from distquant.store.run import Run
from distquant.store.scores import Overlap
from distquant.store.texts import Text

Facts = dict[str, str]


def of_run(run: Run) -> Facts:
    assert run.model is not None
    model = run.model
    facts = {"Model": _model(model.name, model.revision, model.fingerprint, model.dtype)}
    if record := run.calibration:
        sizes = "" if record.imported else f": {record.samples} samples, {record.tokens:,} tokens"
        facts["Calibration"] = _settings(record.settings) + sizes
    known = {"Quantized on": run.device, "Plugins": "; ".join(run.plugins)}
    return facts | {label: fact for label, fact in known.items() if fact}


def of_source(source: Source) -> Facts:
    where = source.location
    return {"Model": _model(where.name, where.revision, source.fingerprint, source.dtype_name)}


def of_scoring(text: Text, overlap: Overlap | None, workers: Supervisor, command: str) -> Facts:
    """Call this once the workers have started."""
    libraries = (f"{name} {version(name)}" for name in ("torch", "transformers"))
    info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    processor = [*re.findall(r"model name\s*: (.*)", info), platform.machine()][0]
    devices = [worker.device for worker in workers.first]
    counts = ", ".join(f"{devices.count(name)} on {name}" for name in dict.fromkeys(devices))
    shared = f"; {overlap.describe()}" if overlap else ""
    return {
        "Test text": _settings(text.settings) + shared,
        "Versions": ", ".join(
            [f"distquant {__version__}", *libraries, f"Python {platform.python_version()}"]
        ),
        "Hardware": f"{processor}, {cores()} cores; workers: {counts or 'none'}",
        "Command": command,
    }


def _model(name: str, revision: str | None, fingerprint: str, dtype: str) -> str:
    which = f"revision {revision}" if revision else f"fingerprint {fingerprint[:16]}"
    return f"{name}, {which}, in {dtype}"


def _settings(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {value}"
        for name, value in settings.items()
        if value is not None and value is not False
    )
