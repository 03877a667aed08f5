"""Checking that a job is possible and will fit, without loading its weights or its data.

`--dry-run` prints the outcome, and `submit` refuses a job by it before the job waits in a queue.
"""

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
from distquant.pipeline.forecast import Forecast, forecast
from distquant.pipeline.unused_options import check_options_used
from distquant.store.claim import open_model
from distquant.store.run import is_run
from distquant.store.sweep_folder import default_rounding_in
from distquant.writers.request import CheckedRequest, check_requests


def dry_run(config: QuantizeConfig) -> tuple[str, list[str]]:
    """Return the text of a dry run's report, and the problems that would stop the job."""
    report = check_job(config, planned_gpus(config))
    return report.text(), report.problems


def dry_run_json(config: QuantizeConfig) -> tuple[dict[str, Any], list[str]]:
    """Return a dry run's report as JSON data, and the problems that would stop the job."""
    report = check_job(config, planned_gpus(config))
    return report.to_json(), report.problems


def check_job(config: QuantizeConfig, gpus: int, opened_source: Source | None = None) -> DryRun:
    """Check and estimate a job on this many GPUs, from the model's config.

    A sweep opens the model once for many trials, and passes it as `opened_source`. Options with no
    effect are then not refused, since a grid may give such options to some of its trials.
    """
    source = opened_source or open_model(config, weights=False)
    requests, refusals = _check_each_request(config, source)
    problems = list(refusals.values())
    if opened_source is None and not problems:
        check_options_used(config, requests, source.arch)

    estimates = forecast(config, source, requests, gpus)
    if estimates.work.tokens:
        data.check_sources(group(config, DataOptions))
    if config.eval:
        for test_text in config.eval.named_texts():
            data.check_sources(test_text)
    if config.act_scales and not Path(config.act_scales).is_file():
        problems.append(f"There is no file {config.act_scales}. Check --act-scales.")
    try:
        _check_disk_and_memory(config, estimates)
    except UserError as error:
        problems.append(str(error))

    free_disk = _free_disk(remote.local_folder(config.out))
    return DryRun(config, estimates, requests, refusals, problems, free_disk)


def planned_gpus(config: QuantizeConfig) -> int:
    """Return how many GPUs to plan for: this machine's, or as many as the options ask for.

    So `--device cuda` plans for GPUs even on a machine that has none, such as a login node.
    """
    gpus = local_gpus(config)
    if config.device == "cuda" or config.gpus_per_worker > 1:
        gpus = max(gpus, (config.workers or 1) * config.gpus_per_worker)
    return gpus


def check_disk(folder: Path, needed_bytes: int) -> None:
    """Refuse a job whose estimated files clearly exceed the free space under `folder`."""
    free_bytes = _free_disk(folder)
    if needed_bytes > memory.ESTIMATE_MARGIN * free_bytes:
        raise UserError(
            f"This job needs about {decimal(needed_bytes)} under {folder}, and its disk has "
            f"{decimal(free_bytes)} free. Make room, or use another --out."
        )


def _check_each_request(
    config: QuantizeConfig, source: Source
) -> tuple[list[CheckedRequest], dict[str, str]]:
    """Return the possible requests, and the reason for refusing each other `TARGET[:RECIPE]`."""
    targets: list[str | None] = list(config.export) or [None]  # A sweep's trial may have no target.
    has_only_maxima = bool(config.act_scales)
    default_rounding = default_rounding_in(remote.local_folder(config.out))
    requests = []
    refusals = {}
    for target in targets:
        try:
            (checked,) = check_requests([target], config, source, has_only_maxima, default_rounding)
            check_budget(checked, source)
        except UserError as error:
            refusals[target or ""] = str(error)
        else:
            requests.append(checked)
    return requests, refusals


def _check_disk_and_memory(config: QuantizeConfig, estimates: Forecast) -> None:
    # A run that has begun may need much less disk, and a URL's mirror may lie on another machine.
    if not is_url(config.out) and not is_run(Path(config.out)):
        check_disk(Path(config.out), sum(estimates.disk.values()))
    if estimates.capacity.gpus:
        memory.check_memory(estimates.needs, estimates.capacity, estimates.span, "an H100's node")


def _free_disk(folder: Path) -> int:
    """Return the free bytes on the disk that holds this folder, or that will once it is made."""
    folder = folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return shutil.disk_usage(existing).free
