"""Will the job fit? `--dry-run` prints the answer, and a real run refuses on it."""

import shutil
from math import ceil
from pathlib import Path

import torch
from rich.filesize import decimal

from distquant.config import QuantizeConfig
from distquant.engine import memory
from distquant.engine.memory import Needs, TokenCounts, needs_of
from distquant.engine.pool import fewest_workers, local_gpus
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.pipeline.budget import check_budget
from distquant.quant.plan import Plan
from distquant.store.claim import open_model
from distquant.store.result import export_bytes, quantized_share, result_bytes
from distquant.writers.request import Export, check_honoured, plan_exports


def check_disk(folder: Path, need: int) -> None:
    if need > memory.CLEAR_MISS * (free := _free_disk(folder)):
        raise UserError(
            f"This job needs about {decimal(need)} under {folder}, and its disk has "
            f"{decimal(free)} free. Make room, or use another --out."
        )


def dry_run(config: QuantizeConfig) -> tuple[str, bool]:
    """The report, and whether every export is possible. Loads no weights and no data."""
    source = open_model(config, weights=False)
    exports, verdicts = [], []
    for request in config.export:
        try:
            (export,) = plan_exports([request], config, source, bool(config.act_scales))
            check_budget(export, source)
        except UserError as error:
            verdicts.append((f"Export {request}", f"impossible. {error}"))
            continue
        exports.append(export)
        size = decimal(export_bytes(source, export.plan))
        size += f", with {quantized_share(source, export.plan):.1%} of the weights quantized"
        if export.to_spare:
            size += f", and more for the layers that auto:{export.to_spare} will spare"
        if export.plan.max_size:
            size += f", and up to {decimal(export.plan.max_size)} with the promoted layers"
        verdicts.append((f"Export {export.name}", f"possible, about {size}"))
    if len(exports) == len(config.export):
        check_honoured(config, exports, source.arch)
    rows = [*_resources(config, source, exports), *verdicts]
    width = max(len(label) for label, _ in rows)
    report = "\n".join(f"{label + ':':{width + 1}} {text}" for label, text in rows)
    return report, len(exports) == len(config.export)


def _resources(
    config: QuantizeConfig, source: Source, exports: list[Export]
) -> list[tuple[str, str]]:
    arch, plans = source.arch, list({export.plan: None for export in exports})
    calibrates = any(export.needs_statistics for export in exports) and not config.act_scales
    work = TokenCounts.at_most(config, arch.max_positions) if calibrates else TokenCounts()
    needs, gpus, each = needs_of(source, plans, work), local_gpus(config), config.gpus_per_worker
    count = min(config.workers or fewest_workers(gpus // each or 1, arch.blocks), arch.blocks)
    # One worker keeps the hidden states itself. More pass them through Ray's object store.
    here = memory.capacity([torch.device("cpu")])
    kept = needs.hidden if count == 1 and here.home_for(needs.hidden) != "disk" else 0
    store = f"{decimal(2 * needs.hidden)} over all nodes, or the rest spills to disk"
    on_cpu, beside_gpu = decimal(needs.on_cpu + kept), decimal(needs.beside_gpu)
    return [
        ("Model", source.describe()),
        ("Calibration", f"up to {work.tokens:,} tokens" if calibrates else "none needed"),
        ("Workers", f"{count}, with up to {ceil(arch.blocks / count)} blocks each"),
        ("Device memory", f"{decimal((needs.gpu + kept) // each)} a GPU"),
        ("Host memory", f"{on_cpu} a worker on a CPU, {beside_gpu} beside a GPU"),
        ("Object store", store if count > 1 else "not used"),
        ("Disk", _disk(Path(config.out), source, needs, plans, exports)),
    ]


def _disk(
    folder: Path, source: Source, needs: Needs, plans: list[Plan], exports: list[Export]
) -> str:
    parts = {
        "statistics": needs.statistics,
        "snapshots": 2 * needs.hidden + needs.kept,
        "results": sum(result_bytes(source, plan) for plan in plans),
        "exports": sum(export_bytes(source, export.plan) for export in exports),
    }
    total, free = sum(parts.values()), _free_disk(folder)
    detail = ", ".join(f"{name} {decimal(size)}" for name, size in parts.items())
    return f"{decimal(total)} ({detail}); {decimal(free)} free{', too little' * (total > free)}"


def _free_disk(folder: Path) -> int:
    folder = folder.absolute()
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
