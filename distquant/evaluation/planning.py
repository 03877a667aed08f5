"""From the configs of a sweep's trials to their plans, by the job's own steps."""

from distquant.config import NumberOptions, QuantizeConfig
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.pipeline import job
from distquant.pipeline.budget import check_budget
from distquant.quant.plan import Plan
from distquant.store.calibration import (
    Calibration,
    calibration_for,
    check_variety,
    stored_calibration,
)
from distquant.store.claim import check_claim, claim, source_of, with_weights
from distquant.store.run import Run
from distquant.writers.request import Export, check_bits, plan_exports

Asked = Export | UserError  # a trial's plan, or why it can have none


def open_trials(
    run: Run, outline: Source, configs: list[QuantizeConfig]
) -> tuple[job.CheckedJob, list[Asked]]:
    """Claim the run for configs that share a model and data, unless all of them are refused."""
    shared = configs[0]
    calibration = calibration_for(run, shared, outline, [])
    source = with_weights(outline, shared)
    asked: list[Asked] = []
    for config in configs:
        try:
            asked.append(_planned(run, config, source, calibration))
        except UserError as error:
            asked.append(error)
    if any(isinstance(each, Export) for each in asked):
        check_claim(run, source, calibration, shared.overwrite)
        claim(run, source, calibration, shared)
    return job.CheckedJob(run, source, calibration, shared.overwrite, NumberOptions()), asked


def reopened(run: Run, model: str | None) -> job.CheckedJob:
    """Open a run for more trials from its own statistics."""
    source = source_of(run, model)
    calibration = stored_calibration(run, source, []) if run.calibration else None
    return job.CheckedJob(run, source, calibration, False, NumberOptions())


def settle_trials(
    checked: job.CheckedJob, asked: list[Asked], workers: Supervisor
) -> list[Plan | UserError]:
    """Calibrate once, and choose any layers. With no trial left to score, do nothing."""
    exports = [each for each in asked if isinstance(each, Export)]
    settled = iter(job.make_results(checked, exports, workers, is_stored) if exports else [])
    outcomes = (next(settled) if isinstance(each, Export) else each for each in asked)
    return [each.plan if isinstance(each, Export) else each for each in outcomes]


def is_stored(plan: Plan) -> bool:
    """A sweep stores only the blocks that took Hessians. Statistics give any other again."""
    return plan.method.needs_hessians


def _planned(run: Run, config: QuantizeConfig, source: Source, calibration: Calibration) -> Export:
    """A config's plan is that of its first export, or with none the recipe's own."""
    imported = bool(config.act_scales)
    (wanted,) = plan_exports(config.export[:1] or [""], config, source, imported)
    if imported and wanted.needs_statistics:  # refuse a plan that needs more than maxima
        calibration_for(run, config, source, [wanted.plan])
    check_bits(config, [wanted])
    check_budget(wanted, source)
    check_variety(calibration, wanted.plan)
    return wanted
