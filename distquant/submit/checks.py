"""The checks of `--dry-run`, made before a job waits in a queue. They import torch."""

from dataclasses import replace
from typing import Any

from distquant.base.paths import CONFIG
from distquant.config import QuantizeConfig, RunOptions, SweepConfig, WorkerOptions, group
from distquant.config.files import read_config_file
from distquant.config.options import parse_options
from distquant.errors import UserError
from distquant.evaluation.outline import check_trials
from distquant.model.formats.hub import locate
from distquant.pipeline.forecast import Forecast, forecast
from distquant.pipeline.preflight import check_job
from distquant.store.claim import open_model
from distquant.writers.request import plan_exports

_WAY_OUT = "If that holds only on this machine, give `submit` --no-check."


def checked_forecasts(config: Any, gpus: int) -> list[Forecast]:
    """One for each job that the command will run, as far as we can tell them."""
    try:
        if isinstance(config, SweepConfig):
            found = (each for own in check_trials(config, gpus).values() for _, each in own)
            return [each.forecast for each in found if not isinstance(each, str)]
        if isinstance(config, QuantizeConfig):
            if (checked := check_job(config, gpus)).problems:
                raise UserError(checked.problems[0])
            return [checked.forecast]
    except UserError as error:
        raise UserError(f"{error} {_WAY_OUT}") from None
    return _of_the_run(config, gpus) if isinstance(config, RunOptions) else []


def check_exports(config: Any) -> None:
    """For a cluster whose disks and tokens are not this machine's: only what the model's config
    shows, if we can reach that."""
    if type(config) is not QuantizeConfig:
        return
    try:
        locate(config.model, None, config.revision)
    except UserError:
        return
    try:
        source = open_model(replace(config, cache_dir=None), weights=False)
        plan_exports(config.export, config, source, bool(config.act_scales))
    except UserError as error:
        raise UserError(f"{error} {_WAY_OUT}") from None


def _of_the_run(config: Any, gpus: int) -> list[Forecast]:
    """Going on with a run takes about what making it did. An earlier job may yet make it."""
    try:
        if reference := getattr(config, "reference", None):  # `eval` of checkpoints
            sizes = {"samples": config.samples, "seq_len": config.seq_len}
            made = QuantizeConfig(model=reference, out="", dtype=config.dtype or "float32", **sizes)
        else:
            made = parse_options(QuantizeConfig, read_config_file(f"{config.run}/{CONFIG}"), {})
        made = replace(made, model=config.model or made.model, **vars(group(config, WorkerOptions)))
        source = open_model(made, weights=False)
        return [forecast(made, source, plan_exports(made.export, made, source, False), gpus)]
    except UserError:
        return []
