"""Will the job fit? `--dry-run` prints the answer, and a real run refuses on it."""

import shutil
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from distquant import data
from distquant.base import remote
from distquant.base.paths import is_url
from distquant.config import DataOptions, QuantizeConfig, group
from distquant.engine import memory
from distquant.engine.pool import local_gpus
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.pipeline.budget import check_budget
from distquant.pipeline.dry_run import DryRun
from distquant.pipeline.forecast import forecast
from distquant.store.claim import open_model
from distquant.store.run import is_run
from distquant.writers.request import check_honoured, plan_exports


def check_disk(folder: Path, need: int) -> None:
    if need > memory.CLEAR_MISS * (free := _free_disk(folder)):
        raise UserError(
            f"This job needs about {decimal(need)} under {folder}, and its disk has "
            f"{decimal(free)} free. Make room, or use another --out."
        )


def check_job(config: QuantizeConfig, gpus: int, source: Source | None = None) -> DryRun:
    """Loads no weights and no data. A sweep passes its `source`, and may have idle options."""
    source_is_own = source is None
    source = source or open_model(config, weights=False)
    exports = []
    refusals = {}
    for request in config.export or [""]:  # a sweep's trial may have no target
        try:
            (export,) = plan_exports([request], config, source, bool(config.act_scales))
            check_budget(export, source)
        except UserError as error:
            refusals[request] = str(error)
        else:
            exports.append(export)
    problems = list(refusals.values())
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
        if not (is_url(config.out) or is_run(Path(config.out))):
            check_disk(Path(config.out), sum(expected.disk.values()))
        if expected.has.gpus:
            memory.check_memory(expected.needs, expected.has, expected.span, "an H100's node")
    except UserError as error:
        problems.append(str(error))
    free = _free_disk(remote.local_folder(config.out))
    return DryRun(config, expected, exports, refusals, problems, free)


def planned_gpus(config: QuantizeConfig) -> int:
    """`--device cuda` plans for GPUs on a machine that has none, such as a login node."""
    asked = config.device == "cuda" or config.gpus_per_worker > 1
    wanted = (config.workers or 1) * config.gpus_per_worker if asked else 0
    return max(local_gpus(config), wanted)


def dry_run(config: QuantizeConfig) -> tuple[str, list[str]]:
    """Return the report, and what stands in the job's way."""
    checked = check_job(config, planned_gpus(config))
    return checked.text(), checked.problems


def dry_run_json(config: QuantizeConfig) -> tuple[dict[str, Any], list[str]]:
    checked = check_job(config, planned_gpus(config))
    return checked.to_json(), checked.problems


def _free_disk(folder: Path) -> int:
    folder = folder.absolute()
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
