"""Turning the configs of a sweep's trials into plans, by the same steps as a `quantize` job."""

from distquant.config import NumberOptions, QuantizeConfig
from distquant.engine.jobs.quantization import store_results
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.pipeline.budget import check_budget
from distquant.pipeline.checks import CheckedJob
from distquant.pipeline.default_rounding import with_nearest_if_little_text
from distquant.pipeline.job import make_results
from distquant.pipeline.unused_options import check_bits_used
from distquant.quant.plan import Plan
from distquant.store.calibration import (
    Calibration,
    calibration_for,
    check_variety,
    stored_calibration,
)
from distquant.store.claim import check_run_matches, claim, open_model_of_run, with_weights
from distquant.store.run import Run
from distquant.writers.request import CheckedRequest, check_requests

# A trial that is refused keeps its place in a list, so that the other trials can go on.
TrialRequest = CheckedRequest | UserError


def open_trials(
    run: Run, source: Source, configs: list[QuantizeConfig]
) -> tuple[CheckedJob, list[TrialRequest]]:
    """Check the trials of configs that share a model and data, and claim the run for them.

    Return the job, and each config's request or refusal. If all are refused, the run is left as it
    is. `source` may be config-only.
    """
    shared = configs[0]
    calibration = calibration_for(run, shared, source, [])
    source = with_weights(source, shared)

    requests: list[TrialRequest] = []
    for config in configs:
        try:
            requests.append(_check_trial(run, config, source, calibration))
        except UserError as refusal:
            requests.append(refusal)

    if any(isinstance(request, CheckedRequest) for request in requests):
        check_run_matches(run, source, calibration, shared.overwrite)
        claim(run, source, calibration, shared)
    return CheckedJob(run, source, calibration, shared.overwrite, NumberOptions()), requests


def reopen_for_trials(run: Run, moved_model: str | None) -> CheckedJob:
    """Return a job that plans more trials from the calibration that a run has stored."""
    source = open_model_of_run(run, moved_model)
    calibration = stored_calibration(run, source, []) if run.calibration else None
    return CheckedJob(run, source, calibration, overwrite=False, numbers=NumberOptions())


def plan_trials(
    job: CheckedJob, requests: list[TrialRequest], workers: Supervisor
) -> list[Plan | UserError]:
    """Calibrate once, choose any layers, and return each trial's plan or refusal, in order.

    If every trial is refused already, no work is done.
    """
    accepted = [request for request in requests if isinstance(request, CheckedRequest)]
    plans = iter(_make_results(job, accepted, workers) if accepted else [])
    return [request if isinstance(request, UserError) else next(plans) for request in requests]


def _make_results(
    job: CheckedJob, requests: list[CheckedRequest], workers: Supervisor
) -> list[Plan | UserError]:
    """Return each request's plan or refusal, and store the blocks of those plans that need it."""
    if not any(checked.request.choice and is_stored(checked.plan) for checked in requests):
        return make_results(job, requests, workers, is_stored)

    # Some plan takes a pass once its layers are chosen. The others wait, and share that pass.
    plans = make_results(job, requests, workers, is_stored=lambda _: False)
    results = {}
    for checked, plan in zip(requests, plans, strict=True):
        if isinstance(plan, Plan) and is_stored(plan):
            results[job.run.add_result(plan, checked.request.target)] = plan
    store_results(job.run, job.source, job.calibration, results, workers)
    return plans


def is_stored(plan: Plan) -> bool:
    """Tell whether a sweep stores this plan's blocks.

    It stores only those that took Hessians to round. Any others are rounded again from the
    statistics whenever they are needed.
    """
    return plan.method.needs_hessians


def _check_trial(
    run: Run, config: QuantizeConfig, source: Source, calibration: Calibration
) -> CheckedRequest:
    """Check a trial's request, which is for its config's first export, or else has no target."""
    target = config.export[0] if config.export else None
    has_only_maxima = bool(config.act_scales)
    (checked,) = check_requests([target], config, source, has_only_maxima, run.default_rounding)
    checked = with_nearest_if_little_text(checked, calibration, source)
    if has_only_maxima and checked.needs_statistics:
        calibration_for(run, config, source, [checked.plan])  # This refuses what maxima can't give.
    check_bits_used(config, [checked])
    check_budget(checked, source)
    check_variety(calibration, checked.plan)
    return checked
