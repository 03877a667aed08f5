"""What `--dry-run` says of a job, as text and as JSON."""

from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from distquant.config import QuantizeConfig
from distquant.config.arguments import as_command
from distquant.pipeline.default_rounding import describe_default, is_slow_by_default
from distquant.pipeline.forecast import Forecast, Resources, duration
from distquant.store.result import expected_bytes, quantized_share
from distquant.writers.consumers import assess_support
from distquant.writers.request import CheckedRequest, Export, SizeBudget, SpareCostliest

_GPUS_PER_NODE = 8
_GIB = 2**30

Row = tuple[str, str]  # This is a label, and the text that follows it.


@dataclass(frozen=True)
class DryRun:
    """The outcome of checking a job without running it.

    A job that has `problems` can't run, so it gets neither a time nor a `submit` command.
    """

    config: QuantizeConfig
    forecast: Forecast
    exports: list[CheckedRequest]  # These are the requests that are possible.
    refusals: dict[str, str]  # This maps each other `TARGET[:RECIPE]` to why it is refused.
    problems: list[str]
    free_disk: int

    def text(self) -> str:
        """Return the report as lines of `Label: text`, with the texts aligned."""
        rows = self._resource_rows() + self._export_rows()
        if not self.problems:
            rows += self._time_rows() + self._rounding_rows() + self._submit_rows()

        indent = max(len(label) for label, _ in rows) + len(": ")
        lines = []
        for label, text in rows:
            indented_text = text.replace("\n", "\n" + " " * indent)
            lines.append(f"{label}:".ljust(indent) + indented_text)
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        """Return the report as `--dry-run --json` prints it."""
        forecast = self.forecast
        exports = [self._export_json(checked.export) for checked in self._requests_with_targets()]
        for name, reason in self.refusals.items():
            exports.append({"name": name, "possible": False, "reason": reason})

        return {
            "model": forecast.source.location.name,
            "possible": not self.problems,
            "problems": self.problems,
            "calibration_tokens": forecast.work.tokens,
            "device": "cuda" if forecast.capacity.gpus else "cpu",
            "workers": forecast.workers,
            "span": forecast.span,
            "gpu_bytes": forecast.gpu_memory() if forecast.capacity.gpus else None,
            "host_bytes": forecast.host_memory(),
            "object_store_bytes": forecast.object_store,
            "disk_bytes": forecast.disk,
            "free_disk_bytes": self.free_disk,
            "exports": exports,
            "floor_seconds": None if self.problems else round(forecast.seconds),
            "submit": None if self.problems else self._submit_json(),
        }

    def _requests_with_targets(self) -> list[CheckedRequest]:
        return [checked for checked in self.exports if checked.request.target is not None]

    def _resource_rows(self) -> list[Row]:
        """Describe the model, the calibration, the workers, and their memory and disk."""
        forecast = self.forecast
        tokens = forecast.work.tokens
        calibration = f"up to {tokens:,} tokens" if tokens else "none needed"

        spans_per_worker = ceil(forecast.source.arch.blocks / forecast.workers / forecast.span)
        workers = (
            f"{forecast.workers}, with up to {spans_per_worker * forecast.span} blocks each, in "
            f"spans of {forecast.span}"
        )

        gpu_parts = forecast.gpu_memory()
        bytes_per_gpu = sum(gpu_parts.values()) // self.config.gpus_per_worker
        device_memory = f"{decimal(bytes_per_gpu)} on each GPU ({_list_sizes(gpu_parts)})"

        host_parts = forecast.host_memory()
        worker_kind = "GPU" if forecast.capacity.gpus else "CPU"
        host_memory = (
            f"{decimal(sum(host_parts.values()))} for each {worker_kind} worker "
            f"({_list_sizes(host_parts)})"
        )

        object_store = "not used"
        if forecast.workers > 1:
            object_store = (
                f"{decimal(forecast.object_store)} over all nodes. What doesn't fit spills to disk"
            )

        disk_bytes = sum(forecast.disk.values())
        free = decimal(self.free_disk)
        disk = f"{decimal(disk_bytes)} ({_list_sizes(forecast.disk)}); {free} free"
        if disk_bytes > self.free_disk:
            disk += ", too little"

        return [
            ("Model", forecast.source.describe()),
            ("Calibration", calibration),
            ("Workers", workers),
            ("Device memory", device_memory),
            ("Host memory", host_memory),
            ("Object store", object_store),
            ("Disk", disk),
        ]

    def _export_rows(self) -> list[Row]:
        rows = []
        for checked in self._requests_with_targets():
            rows.append((f"Export {checked.export.name}", self._describe_export(checked)))
        for name, reason in self.refusals.items():
            rows.append((f"Export {name}", f"impossible. {reason}"))
        return rows

    def _describe_export(self, checked: CheckedRequest) -> str:
        """Say how large a possible export is, and what would load it."""
        source = self.forecast.source
        summary = (
            f"possible, about {decimal(expected_bytes(source, checked.plan))}, with "
            f"{quantized_share(source, checked.plan):.1%} of the weights quantized"
        )
        choice = checked.request.choice
        if isinstance(choice, SpareCostliest):
            summary += f", and larger by the layers that auto:{choice.count} will spare"
        elif isinstance(choice, SizeBudget):
            summary += f", and up to {decimal(choice.max_size)} with the promoted layers"

        support = assess_support(checked.export.target, checked.plan, source)
        if support.verdicts:
            summary += f". {support.brief()}"
        return "\n".join([summary, *support.lines(Path("EXPORT")), *support.notes])

    def _export_json(self, export: Export) -> dict[str, Any]:
        source = self.forecast.source
        usable_consumers = assess_support(export.target, export.plan, source).usable
        return {
            "name": export.name,
            "possible": True,
            "rounding": export.plan.rounding,
            "size_bytes": expected_bytes(source, export.plan),
            "runs_in": [name for name, verdict in usable_consumers.items() if verdict.checked],
        }

    def _time_rows(self) -> list[Row]:
        time = (
            f"{duration(self.forecast.seconds)} or more. This is a floor: it leaves out downloads, "
            "and storage that workers must share"
        )
        if self.forecast.capacity.gpus:
            hardware = "H100s, never measured on one"
        else:
            hardware = "this machine's cores; --device cuda plans for GPUs"
        method = f"counted launches, bytes and operations, at assumed rates for {hardware}"
        return [("Time", time), ("Time's method", method)]

    def _rounding_rows(self) -> list[Row]:
        """Say what the default rounding costs, if it has chosen a slow method for any export."""
        slow = [checked for checked in self.exports if is_slow_by_default(checked)]
        if not slow:
            return []
        return [("Rounding", describe_default(slow[0], self.forecast.seconds))]

    def _submit_rows(self) -> list[Row]:
        resources = self._resources()
        memory = f"{_in_gibibytes(resources.memory)} ({_list_sizes(resources.memory_parts)})"
        return [("Node memory", memory), ("Submit", self._submit_command(resources))]

    def _submit_json(self) -> dict[str, Any]:
        resources = self._resources()
        return {
            "nodes": resources.nodes,
            "gpus_per_node": self._gpus_per_node(resources),
            "cpus_per_node": resources.cpus,
            "node_bytes": resources.memory_parts,
            "minutes": resources.minutes,
            "command": self._submit_command(resources),
        }

    def _resources(self) -> Resources:
        """Return what to ask Slurm for: as few usual GPU nodes as hold the workers, or one node."""
        if not self.forecast.capacity.gpus:
            return self.forecast.request(nodes=1)
        workers_per_node = max(1, _GPUS_PER_NODE // self.config.gpus_per_worker)
        return self.forecast.request(nodes=ceil(self.forecast.workers / workers_per_node))

    def _gpus_per_node(self, resources: Resources) -> int:
        return resources.workers * self.config.gpus_per_worker if self.forecast.capacity.gpus else 0

    def _submit_command(self, resources: Resources) -> str:
        """Return the `distquant submit slurm` command that runs this job on these resources."""
        hours, minutes = divmod(resources.minutes, 60)
        words = [f"submit slurm --nodes {resources.nodes}"]
        if self.forecast.capacity.gpus:
            words.append(f"--gpus-per-node {self._gpus_per_node(resources)}")
        words.append(f"--cpus-per-task {resources.cpus} --mem {_in_gibibytes(resources.memory)}")
        words.append(f"--time {hours}:{minutes:02}:00 -- quantize")
        return as_command(" ".join(words), self.config, leave_out=("dry_run", "json", "ray"))


def _in_gibibytes(size: int) -> str:
    """Write a size as Slurm's --mem takes it, rounded up."""
    return f"{ceil(size / _GIB)}G"


def _list_sizes(sizes: dict[str, int]) -> str:
    """List the sizes that aren't zero, as in `this span 6.4 GB, working room 2.1 GB`."""
    return ", ".join(
        f"{purpose.replace('_', ' ')} {decimal(size)}" for purpose, size in sizes.items() if size
    )
