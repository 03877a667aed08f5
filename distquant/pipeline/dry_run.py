"""What `--dry-run` says of a job, as text and as data."""

from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from distquant.config import QuantizeConfig
from distquant.config.arguments import as_command
from distquant.pipeline.forecast import Forecast, Request, duration
from distquant.store.result import export_bytes, quantized_share
from distquant.writers.consumers import support_of
from distquant.writers.request import Export

_GPUS_ON_A_NODE = 8
_GIB = 2**30


@dataclass(frozen=True)
class DryRun:
    """A job that has `problems` can't run, so it gets neither a time nor a `submit` line."""

    config: QuantizeConfig
    forecast: Forecast
    exports: list[Export]  # those that are possible
    refusals: dict[str, str]  # for each other export that was asked for, the reason
    problems: list[str]
    free_disk: int

    def text(self) -> str:
        rows = [*self._resource_rows(), *self._export_rows()]
        if not self.problems:
            rows += [*self._time_rows(), *self._submit_rows()]
        width = max(len(label) for label, _ in rows) + 2
        lines = []
        for label, text in rows:
            lines.append(f"{label}:".ljust(width) + text.replace("\n", "\n" + " " * width))
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        expected = self.forecast
        refused = [
            {"name": name, "possible": False, "reason": reason}
            for name, reason in self.refusals.items()
        ]
        return {
            "model": expected.source.location.name,
            "possible": not self.problems,
            "problems": self.problems,
            "calibration_tokens": expected.work.tokens,
            "device": "cuda" if expected.has.gpus else "cpu",
            "workers": expected.workers,
            "span": expected.span,
            "gpu_bytes": expected.gpu_memory() if expected.has.gpus else None,
            "host_bytes": expected.host_memory(),
            "object_store_bytes": expected.object_store,
            "disk_bytes": expected.disk,
            "free_disk_bytes": self.free_disk,
            "exports": [*map(self._export_json, self._written), *refused],
            "floor_seconds": None if self.problems else round(expected.seconds),
            "submit": None if self.problems else self._submit_json(),
        }

    @property
    def _written(self) -> list[Export]:
        """A sweep's trial may have no target."""
        return [export for export in self.exports if export.target]

    def _resource_rows(self) -> list[tuple[str, str]]:
        expected = self.forecast
        tokens = expected.work.tokens
        spans = ceil(expected.source.arch.blocks / expected.workers / expected.span)
        blocks = f"up to {spans * expected.span} blocks each, in spans of {expected.span}"
        on_gpus = expected.gpu_memory()
        each_gpu = decimal(sum(on_gpus.values()) // self.config.gpus_per_worker)
        on_host = expected.host_memory()
        worker = "each GPU worker" if expected.has.gpus else "each CPU worker"
        store = f"{decimal(expected.object_store)} over all nodes, or the rest spills to disk"
        disk = sum(expected.disk.values())
        free = f"{decimal(self.free_disk)} free"
        if disk > self.free_disk:
            free += ", too little"
        return [
            ("Model", expected.source.describe()),
            ("Calibration", f"up to {tokens:,} tokens" if tokens else "none needed"),
            ("Workers", f"{expected.workers}, with {blocks}"),
            ("Device memory", f"{each_gpu} a GPU ({_listed(on_gpus)})"),
            ("Host memory", f"{decimal(sum(on_host.values()))} for {worker} ({_listed(on_host)})"),
            ("Object store", store if expected.workers > 1 else "not used"),
            ("Disk", f"{decimal(disk)} ({_listed(expected.disk)}); {free}"),
        ]

    def _export_rows(self) -> list[tuple[str, str]]:
        rows = [(f"Export {export.name}", self._verdict(export)) for export in self._written]
        for name, reason in self.refusals.items():
            rows.append((f"Export {name}", f"impossible. {reason}"))
        return rows

    def _verdict(self, export: Export) -> str:
        source = self.forecast.source
        verdict = f"possible, about {decimal(export_bytes(source, export.plan))}"
        verdict += f", with {quantized_share(source, export.plan):.1%} of the weights quantized"
        if export.to_spare:
            verdict += f", and more for the layers that auto:{export.to_spare} will spare"
        if export.plan.max_size:
            verdict += f", and up to {decimal(export.plan.max_size)} with the promoted layers"
        support = support_of(export.target, export.plan, source)
        if support.verdicts:
            verdict += f". {support.brief()}"
        return "\n".join([verdict, *support.lines(Path("EXPORT")), *support.notes])

    def _export_json(self, export: Export) -> dict[str, Any]:
        source = self.forecast.source
        able = support_of(export.target, export.plan, source).able
        return {
            "name": export.name,
            "possible": True,
            "size_bytes": export_bytes(source, export.plan),
            "runs_in": [name for name, verdict in able.items() if verdict.checked],
        }

    def _time_rows(self) -> list[tuple[str, str]]:
        rates = "H100s, never measured on one"
        if not self.forecast.has.gpus:
            rates = "this machine's cores; --device cuda plans for GPUs"
        floor = "This is a floor: it leaves out downloads, and storage that workers must share"
        return [
            ("Time", f"{duration(self.forecast.seconds)} or more. {floor}"),
            (
                "Time's method",
                f"counted launches, bytes and operations, at assumed rates for {rates}",
            ),
        ]

    def _submit_rows(self) -> list[tuple[str, str]]:
        request = self._request()
        return [
            ("Node memory", f"{ceil(request.memory / _GIB)}G ({_listed(request.memory_parts)})"),
            ("Submit", self._submit_line(request)),
        ]

    def _submit_json(self) -> dict[str, Any]:
        request = self._request()
        return {
            "nodes": request.nodes,
            "gpus_per_node": self._gpus_per_node(request),
            "cpus_per_node": request.cpus,
            "node_bytes": request.memory_parts,
            "minutes": request.minutes,
            "command": self._submit_line(request),
        }

    def _request(self) -> Request:
        on_a_node = max(1, _GPUS_ON_A_NODE // self.config.gpus_per_worker)
        nodes = ceil(self.forecast.workers / on_a_node) if self.forecast.has.gpus else 1
        return self.forecast.request(nodes)

    def _gpus_per_node(self, request: Request) -> int:
        return request.workers * self.config.gpus_per_worker if self.forecast.has.gpus else 0

    def _submit_line(self, request: Request) -> str:
        hours, minutes = divmod(request.minutes, 60)
        words = [f"submit slurm --nodes {request.nodes}"]
        if self.forecast.has.gpus:
            words.append(f"--gpus-per-node {self._gpus_per_node(request)}")
        words.append(f"--cpus-per-task {request.cpus} --mem {ceil(request.memory / _GIB)}G")
        words.append(f"--time {hours}:{minutes:02}:00 -- quantize")
        return as_command(" ".join(words), self.config, leave_out=("dry_run", "json", "ray"))


def _listed(sizes: dict[str, int]) -> str:
    named = (f"{name.replace('_', ' ')} {decimal(size)}" for name, size in sizes.items() if size)
    return ", ".join(named)
