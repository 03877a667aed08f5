"""The checks of `--dry-run`, made before a job waits in a queue. This module imports torch."""

from dataclasses import replace
from typing import Any

from distquant.base import remote
from distquant.base.paths import CONFIG
from distquant.config import (
    ExportConfig,
    QuantizeConfig,
    RunOptions,
    SweepConfig,
    WorkerOptions,
    group,
)
from distquant.config.choosing import ChooseConfig
from distquant.config.files import read_config_file
from distquant.config.options import parse_options
from distquant.errors import UserError
from distquant.evaluation.choosing import full_sweep
from distquant.evaluation.sweep_dry_run import check_trials
from distquant.model.formats.hub import locate
from distquant.pipeline.forecast import Forecast, forecast
from distquant.pipeline.preflight import check_job
from distquant.store.claim import open_model, with_settings_from_run
from distquant.store.run import Run
from distquant.store.sweep_folder import default_rounding_in
from distquant.writers.request import check_requests

_NO_CHECK_HINT = "If that is true only on this machine, give `submit` --no-check."


def checked_forecasts(config: Any, gpus: int) -> list[Forecast]:
    """Check a command that will have this many GPUs, and forecast each job that it will run.

    Refuse a command that can't succeed. The list is empty if its jobs can't be known yet.
    """
    try:
        if isinstance(config, ChooseConfig):
            return _forecast_trials(full_sweep(config), gpus)
        if isinstance(config, SweepConfig):
            return _forecast_trials(config, gpus)
        if isinstance(config, QuantizeConfig):
            dry_run = check_job(config, gpus)
            if dry_run.problems:
                raise UserError(dry_run.problems[0])
            return [dry_run.forecast]
    except UserError as error:
        raise UserError(f"{error} {_NO_CHECK_HINT}") from None
    if isinstance(config, RunOptions):
        return _forecast_existing_run(config, gpus)
    return []


def check_exports(config: Any) -> None:
    """Refuse a `quantize` or `choose` whose exports are impossible, by the model's config alone.

    This is for a cluster whose disks and tokens are not this machine's. If the model can't be
    reached from here, nothing is checked.
    """
    if type(config) not in (QuantizeConfig, ChooseConfig):
        return
    try:
        locate(config.model, None, config.revision)
    except UserError:
        return
    try:
        config = replace(config, cache_dir=None)
        if isinstance(config, ChooseConfig):
            full_sweep(config)
        else:
            source = open_model(config, weights=False)
            check_requests(config.export, config, source, bool(config.act_scales))
    except UserError as error:
        raise UserError(f"{error} {_NO_CHECK_HINT}") from None


def _forecast_trials(config: SweepConfig, gpus: int) -> list[Forecast]:
    """Return the forecasts of a sweep's trials, leaving out those that it will skip."""
    forecasts = []
    for trials in check_trials(config, gpus).values():
        for _, outcome in trials:
            if not isinstance(outcome, str):  # A string says why the trial is impossible.
                forecasts.append(outcome.forecast)
    return forecasts


def _forecast_existing_run(config: Any, gpus: int) -> list[Forecast]:
    """Forecast a command such as `export` or `eval`, as if it had to make its run again.

    An `export` adds its own request, whose rounding may take more than the run's did. Return no
    forecast if the run can't be read. An earlier job in the queue may yet make it.
    """
    try:
        original = _original_quantize_config(config)
        worker_options = vars(group(config, WorkerOptions))
        job = replace(original, model=config.model or original.model, **worker_options)
        source = open_model(job, weights=False)
        folder = remote.local_folder(config.run)
        has_only_maxima = bool(job.act_scales)
        default_rounding = default_rounding_in(folder)
        exports = check_requests(job.export, job, source, has_only_maxima, default_rounding)
        if isinstance(config, ExportConfig):
            asked = with_settings_from_run(config, Run(folder))
            exports += check_requests([asked.to], asked, source, has_only_maxima, default_rounding)
        return [forecast(job, source, exports, gpus)]
    except UserError:
        return []


def _original_quantize_config(config: Any) -> QuantizeConfig:
    """Return the config that made a command's run.

    An `eval` of third-party checkpoints has no run, so it gets a config for its float model.
    """
    reference = getattr(config, "reference", None)
    if not reference:
        return parse_options(QuantizeConfig, read_config_file(f"{config.run}/{CONFIG}"), {})
    return QuantizeConfig(
        model=reference,
        out="",
        dtype=config.dtype or "float32",
        samples=config.samples,
        seq_len=config.seq_len,
    )
