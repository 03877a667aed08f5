"""All that a job refuses before its long work: its options, its text, its folders and its disk.

Nothing here changes the run folder.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from distquant.base.files import leaf_paths
from distquant.base.paths import EXPORTS, KEPT
from distquant.config import NumberOptions, QuantizeConfig, group
from distquant.engine.memory import Needs, estimate_needs
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.pipeline.budget import check_budget
from distquant.pipeline.default_rounding import (
    needs_text_only_by_default,
    with_nearest_if_little_text,
)
from distquant.pipeline.export_folder import (
    Destination,
    SizeLimit,
    existing_record,
    export_provenance,
)
from distquant.pipeline.preflight import check_disk
from distquant.pipeline.type_budget import with_types_of
from distquant.pipeline.unused_options import check_options_used
from distquant.quant.batches import TokenCounts
from distquant.quant.layer_groups import groups_holding
from distquant.quant.plan import Plan
from distquant.store.calibration import Calibration, calibration_for, check_variety
from distquant.store.claim import check_run_matches, with_weights
from distquant.store.result import expected_bytes, result_bytes
from distquant.store.run import Run
from distquant.writers.request import (
    CheckedRequest,
    Export,
    SizeBudget,
    SpareCostliest,
    TypeBudget,
    check_requests,
    resolve,
)


@dataclass(frozen=True)
class CheckedJob:
    """What a job works on, once its model and its text have been checked."""

    run: Run
    source: Source
    calibration: Calibration | None  # This is None if no export needs statistics.
    overwrite: bool
    numbers: NumberOptions  # The model card repeats these in its command.
    out: str | None = None  # This is the folder of the job's one export, if not in the run.
    limit: SizeLimit | None = None  # This limits the size of that export.

    def needs(self, requests: list[CheckedRequest]) -> Needs:
        """Estimate the memory, the disk and the time that these requests take."""
        batches = self.calibration.batches() if self.calibration else []
        plans = [checked.plan for checked in requests]
        measures_costs = any(checked.request.choice for checked in requests)
        return estimate_needs(
            self.source, plans, TokenCounts.of(batches), measures_costs=measures_costs
        )


def check_quantize(
    run: Run, source: Source, config: QuantizeConfig
) -> tuple[CheckedJob, list[CheckedRequest]]:
    """Check a `quantize` job, and return it with one request for each distinct export.

    `source` may be config-only. Its weights are then downloaded once the options and the text have
    passed their checks.
    """
    has_only_maxima = bool(config.act_scales)
    requests = check_requests(config.export, config, source, has_only_maxima, run.default_rounding)
    check_options_used(config, requests, source.arch)
    source.check_tokenizer_file()

    calibration = _calibration_if_needed(run, config, source, requests)
    if not source.has_weights:
        # The plans above served only to refuse a job before its download, so they are made again. A
        # config doesn't show the weights' type, their published codes or whether the head is tied,
        # and a plan depends on all three.
        source = with_weights(source, config)
        requests = check_requests(
            config.export, config, source, has_only_maxima, run.default_rounding
        )
    requests = [with_nearest_if_little_text(checked, calibration, source) for checked in requests]

    check_run_matches(run, source, calibration, config.overwrite)
    job = CheckedJob(run, source, calibration, config.overwrite, group(config, NumberOptions))
    distinct: dict[Export, CheckedRequest] = {}
    for checked in requests:
        distinct.setdefault(checked.export, checked)
    return job, list(distinct.values())


def _calibration_if_needed(
    run: Run, config: QuantizeConfig, source: Source, requests: list[CheckedRequest]
) -> Calibration | None:
    """Return the config's calibration, or None if no request needs one."""
    calibrated = [checked for checked in requests if checked.needs_statistics]
    if not calibrated:
        return None
    try:
        return calibration_for(run, config, source, [checked.plan for checked in calibrated])
    except UserError as error:
        if not all(needs_text_only_by_default(checked) for checked in calibrated):
            raise
        raise UserError(
            f"{error}\nOnly the default rounding needs text here. --rounding nearest needs none."
        ) from None


def check_destinations(job: CheckedJob, requests: list[CheckedRequest]) -> list[Destination]:
    """Return each request's destination. Refuse if one can't be made, or if the disk is full."""
    destinations = []
    for checked in requests:
        check_budget(checked, job.source)
        if job.calibration and not has_finished_result(job, checked):
            check_variety(job.calibration, checked.plan)
        if checked.request.choice is None:
            destinations.append(check_destination(job, checked.export))
        else:
            destinations.append(_destination_before_choice(job, checked))

    check_room(job, requests, destinations)
    return destinations


def check_destination(job: CheckedJob, export: Export) -> Destination:
    """Find out whether the export's folder holds it already. Refuse one that can't be replaced."""
    run = job.run
    calibration_digest = job.calibration.record.digest if job.calibration else None
    provenance = export_provenance(export, job.source, calibration_digest)
    if run.weights:
        provenance = replace(
            provenance, weights=run.weights.digest, weights_assumed=run.weights.assumed
        )
    folder = _export_folder(job, export)
    listed_record = None if job.out else run.exports.get(export.name)
    return Destination.check(export, folder, job.source, provenance, job.overwrite, listed_record)


def check_room(
    job: CheckedJob, requests: list[CheckedRequest], destinations: list[Destination]
) -> None:
    """Refuse a finished export that is over the job's limit, or work that won't fit on disk."""
    run = job.run
    if job.limit and destinations[0].finished:
        job.limit.check(destinations[0].folder, is_new=False)

    listed_plans = {record.plan for record in run.results.values()}
    new_results: dict[Plan, CheckedRequest] = {}
    exports_bytes = 0
    for checked, destination in zip(requests, destinations, strict=True):
        if destination.finished:
            continue
        plan = destination.export.plan
        exports_bytes += expected_bytes(job.source, plan)
        if plan not in listed_plans:
            new_results[plan] = checked

    run_bytes = sum(result_bytes(job.source, plan) for plan in new_results)
    has_begun_backward_pass = bool(run.complete_snapshots(KEPT, 1))
    if job.calibration and not has_begun_backward_pass:
        run_bytes += job.needs(list(new_results.values())).kept
    if not job.out:
        run_bytes += exports_bytes
    check_disk(run.folder, run_bytes)
    check_disk(destinations[0].folder, exports_bytes)


def has_finished_result(job: CheckedJob, checked: CheckedRequest) -> bool:
    """Tell whether the run holds this request's blocks, for any layers that it may choose."""
    finished = [job.run.results[name].plan for name in job.run.finished_results()]
    if checked.request.choice is None:
        return checked.plan in finished
    return any(
        _plan_with_same_choice(checked, plan, job.source) == plan
        for plan in finished
        if plan.name == checked.plan.name
    )


def _export_folder(job: CheckedJob, export: Export) -> Path:
    if job.out:
        return Path(job.out).resolve()
    return job.run.folder / EXPORTS / export.name


def _destination_before_choice(job: CheckedJob, checked: CheckedRequest) -> Destination:
    """Check the folder of a request whose layers are yet to be chosen by their costs.

    If the folder holds an export that this request could have given, assume that it did. The job
    checks the folder again once the layers are chosen.
    """
    export = checked.export
    folder = _export_folder(job, export)
    record = existing_record(folder, None if job.out else job.run.exports.get(export.name))
    if record is None:
        return check_destination(job, export)

    existing = Plan.from_json(record["plan"])
    plan = _plan_with_same_choice(checked, existing, job.source)
    if plan is not None:
        return check_destination(job, replace(export, plan=plan))

    if leaf_paths(folder) and not job.overwrite:
        asked = checked.plan.describe()
        if isinstance(checked.request.choice, SpareCostliest):
            asked += f" with --keep-float auto:{checked.request.choice.count}"
        raise UserError(
            f"{folder} holds an export with another plan ({existing.describe()}; not {asked}). "
            "Pass --overwrite to replace it, or use another --out."
        )
    return replace(check_destination(job, export), finished=False)


def _plan_with_same_choice(checked: CheckedRequest, existing: Plan, source: Source) -> Plan | None:
    """Resolve a request as if it had chosen the layers that `existing` spares or promotes.

    Return None if the request could not have made that choice.
    """
    request = checked.request
    if isinstance(request.choice, TypeBudget):
        return with_types_of(checked.plan, existing)

    candidates = checked.candidates(source.arch)
    if isinstance(request.choice, SizeBudget):
        promoted = set(existing.mix[-1].layers) if existing.mix else set()
        chosen = [candidate for candidate in candidates if candidate.key in promoted]
    else:
        assert request.choice is not None
        spared = set(groups_holding(existing.float_layers, source.arch))
        chosen = [candidate for candidate in candidates if candidate in spared]
        # Pipeline stages must all spare the same layers, so each choice may have been repeated.
        count = request.choice.count
        if not count <= len(chosen) <= count * request.layout.pp:
            return None

    try:
        return resolve(request, source, chosen)
    except UserError:
        return None
