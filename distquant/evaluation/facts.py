"""The facts that a report lists beside its figures, so that a reader can reproduce them."""

import platform
import re
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distquant import __version__
from distquant.cluster.allocation import cores
from distquant.engine.pool import Supervisor
from distquant.model.source import Source
from distquant.store.run import Run
from distquant.store.scores import Overlap

Facts = dict[str, str]  # Each label, such as "Model", has one line of text.


def of_run(run: Run) -> Facts:
    """Describe a run's model and calibration, and the device and plugins that it was made with."""
    assert run.model is not None
    model = run.model
    facts = {"Model": _describe_model(model.name, model.revision, model.fingerprint, model.dtype)}
    if run.calibration is not None:
        record = run.calibration
        facts["Calibration"] = _describe_settings(record.settings)
        if not record.imported:
            facts["Calibration"] += f": {record.samples} samples, {record.tokens:,} tokens"
    if run.device:
        facts["Quantized on"] = run.device
    if run.plugins:
        facts["Plugins"] = "; ".join(run.plugins)
    return facts


def of_source(source: Source) -> Facts:
    """Describe a float model that belongs to no run."""
    location = source.location
    model = _describe_model(location.name, location.revision, source.fingerprint, source.dtype_name)
    return {"Model": model}


def of_scoring(
    text_settings: dict[str, Any], overlap: Overlap | None, workers: Supervisor, command: str
) -> Facts:
    """Describe the text, software, hardware and command of a score. Workers must have started."""
    test_text = _describe_settings(text_settings)
    if overlap:
        test_text += f"; {overlap.describe()}"
    versions = [
        f"distquant {__version__}",
        f"torch {version('torch')}",
        f"transformers {version('transformers')}",
        f"Python {platform.python_version()}",
    ]
    workers_by_device = Counter(worker.device for worker in workers.first)
    devices = ", ".join(f"{count} on {device}" for device, count in workers_by_device.items())
    return {
        "Test text": test_text,
        "Versions": ", ".join(versions),
        "Hardware": f"{_processor_name()}, {cores()} cores; workers: {devices or 'none'}",
        "Command": command,
    }


def _processor_name() -> str:
    """Return the CPU's model name where Linux gives one, and otherwise its architecture."""
    if platform.system() == "Linux":
        match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        if match:
            return match[1]
    return platform.machine()


def _describe_model(name: str, revision: str | None, fingerprint: str, dtype: str) -> str:
    identity = f"revision {revision}" if revision else f"fingerprint {fingerprint[:16]}"
    return f"{name}, {identity}, in {dtype}"


def _describe_settings(settings: dict[str, Any]) -> str:
    """List the options that are set, as in `data wikitext, samples 16`."""
    return ", ".join(
        f"{name} {value}"
        for name, value in settings.items()
        if value is not None and value is not False
    )
