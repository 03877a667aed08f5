"""Will the job fit? `--dry-run` prints the answer, and a real run refuses on it."""

import shutil
from dataclasses import dataclass
from math import ceil
from pathlib import Path

from rich.filesize import decimal

from distquant import data
from distquant.base import remote
from distquant.config import DataOptions, QuantizeConfig, group
from distquant.config.arguments import as_command
from distquant.engine import memory
from distquant.engine.pool import local_gpus
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.pipeline.budget import check_budget
from distquant.pipeline.forecast import Forecast, duration, forecast
from distquant.store.claim import open_model
from distquant.store.result import Result, export_bytes, quantized_share
from distquant.store.run import is_run
from distquant.writers.request import Export, check_honoured, plan_exports
from distquant.writers.servers import consumers, servers_of

_GPUS_ON_A_NODE = 8


@dataclass(frozen=True)
class DryRun:
    forecast: Forecast
    verdicts: list[tuple[str, str]]  # on each export
    problems: list[str]
    exports: list[Export]  # those that are possible


def check_disk(folder: Path, need: int) -> None:
    if need > memory.CLEAR_MISS * (free := _free_disk(folder)):
        raise UserError(
            f"This job needs about {decimal(need)} under {folder}, and its disk has "
            f"{decimal(free)} free. Make room, or use another --out."
        )


def check_job(config: QuantizeConfig, gpus: int, source: Source | None = None) -> DryRun:
    """Loads no weights and no data. A sweep passes its `source`, and may have idle options."""
    source_is_own, source = source is None, source or open_model(config, weights=False)
    exports, verdicts, problems = [], [], []
    for request in config.export or [""]:  # a sweep's trial may have no target
        try:
            (export,) = plan_exports([request], config, source, bool(config.act_scales))
            check_budget(export, source)
        except UserError as error:
            verdicts.append((f"Export {request}", f"impossible. {error}"))
            problems.append(str(error))
        else:
            exports.append(export)
            verdicts += [(f"Export {export.name}", _verdict(export, source))] if request else []
    if source_is_own and not problems:
        check_honoured(config, exports, source.arch)
    expected = forecast(config, source, exports, gpus)
    if expected.work.tokens:
        data.check_sources(group(config, DataOptions))
    if config.eval:
        data.check_sources(config.eval)
    if config.act_scales and not Path(config.act_scales).is_file():
        problems.append(f"There is no file {config.act_scales}. Check --act-scales.")
    try:
        # A run that has begun may need much less, and a URL's mirror may lie on another machine.
        if not (remote.is_url(config.out) or is_run(Path(config.out))):
            check_disk(Path(config.out), sum(expected.disk.values()))
        if expected.has.gpus:
            memory.check_memory(expected.needs, expected.has, expected.span, "an H100's node")
    except UserError as error:
        problems.append(str(error))
    return DryRun(expected, verdicts, problems, exports)


def planned_gpus(config: QuantizeConfig) -> int:
    """`--device cuda` plans for GPUs on a machine that has none, such as a login node."""
    asked = config.device == "cuda" or config.gpus_per_worker > 1
    return max(local_gpus(config), asked * (config.workers or 1) * config.gpus_per_worker)


def dry_run(config: QuantizeConfig) -> tuple[str, list[str]]:
    """The report, and what stands in the job's way."""
    checked = check_job(config, planned_gpus(config))
    rows = [*_resources(config, checked.forecast), *checked.verdicts]
    rows.append(("Submit", _submit_line(config, checked.forecast)))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label + ':':{width + 1}} {text}" for label, text in rows), checked.problems


def _verdict(export: Export, source: Source) -> str:
    size = decimal(export_bytes(source, export.plan))
    size += f", with {quantized_share(source, export.plan):.1%} of the weights quantized"
    if export.to_spare:
        size += f", and more for the layers that auto:{export.to_spare} will spare"
    if export.plan.max_size:
        size += f", and up to {decimal(export.plan.max_size)} with the promoted layers"
    if servers := servers_of(export.target):
        able = consumers(servers, Result(source, export.plan))
        size += f". Runs in {', '.join(able) or 'NO SERVER'}"
    return f"possible, about {size}"


def _resources(config: QuantizeConfig, expected: Forecast) -> list[tuple[str, str]]:
    needs = expected.needs
    count = expected.workers
    span = expected.span
    spread = expected.has.spread
    # One worker keeps the hidden states itself. More pass them through Ray's object store.
    kept = needs.hidden * (count == 1 and needs.home(expected.has, span) == "device")
    store = f"{decimal(2 * needs.hidden)} over all nodes, or the rest spills to disk"
    on_cpu, beside_gpu = decimal(needs.on_cpu(span) + kept), decimal(needs.beside_gpu(span, spread))
    tokens, blocks = expected.work.tokens, ceil(expected.source.arch.blocks / count / span) * span
    total, free = sum(expected.disk.values()), _free_disk(remote.local_folder(config.out))
    parts = ", ".join(f"{name} {decimal(size)}" for name, size in expected.disk.items())
    rates = "H100s" if expected.has.gpus else "this machine's cores; --device cuda plans for GPUs"
    return [
        ("Model", expected.source.describe()),
        ("Calibration", f"up to {tokens:,} tokens" if tokens else "none needed"),
        ("Workers", f"{count}, with up to {blocks} blocks each, in spans of {span}"),
        (
            "Device memory",
            f"{decimal((needs.gpu(span, spread) + kept) // config.gpus_per_worker)} a GPU",
        ),
        ("Host memory", f"{on_cpu} a worker on a CPU, {beside_gpu} beside a GPU"),
        ("Object store", store if count > 1 else "not used"),
        (
            "Disk",
            f"{decimal(total)} ({parts}); {decimal(free)} free{', too little' * (total > free)}",
        ),
        ("Time", f"about {duration(expected.seconds)}, besides downloads"),
        ("Time's method", f"counted bytes and operations, at assumed rates for {rates}"),
    ]


def _submit_line(config: QuantizeConfig, expected: Forecast) -> str:
    on_a_node = max(1, _GPUS_ON_A_NODE // config.gpus_per_worker)
    nodes = ceil(expected.workers / on_a_node) if expected.has.gpus else 1
    request, gpus = expected.request(nodes), ceil(expected.workers / nodes) * config.gpus_per_worker
    flags: list[object] = ["--nodes", nodes, *["--gpus-per-node", gpus] * bool(expected.has.gpus)]
    flags += ["--cpus-per-task", request.cpus, "--mem", f"{ceil(request.memory / 2**30)}G"]
    flags += ["--time", f"{request.minutes // 60}:{request.minutes % 60:02}:00"]
    name = " ".join(["submit slurm", *map(str, flags), "-- quantize"])
    return as_command(name, config, leave_out=("dry_run", "ray"))


def _free_disk(folder: Path) -> int:
    folder = folder.absolute()
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
