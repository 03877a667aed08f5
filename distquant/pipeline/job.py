"""The job from top to bottom: open the model, resolve the requests, calibrate, round and write."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from distquant.base import early_warning
from distquant.base.paths import EXPORTS, result_folder
from distquant.config import (
    ConvertConfig,
    ExportConfig,
    LayoutOptions,
    NumberOptions,
    QuantizeConfig,
    group,
)
from distquant.engine.jobs.quantization import store_results
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.source import Source
from distquant.pipeline.card import card_for
from distquant.pipeline.checks import (
    CheckedJob,
    check_destination,
    check_destinations,
    check_quantize,
    check_room,
)
from distquant.pipeline.default_rounding import is_slow_by_default, with_nearest_if_little_text
from distquant.pipeline.export_folder import Destination, SizeLimit, export_provenance, read_record
from distquant.pipeline.layer_choice import choose_layers
from distquant.pipeline.preflight import check_disk
from distquant.pipeline.rounding_notice import announce_rounding
from distquant.pipeline.unused_options import check_options_used
from distquant.quant.default_rounding import takes_default_rounding
from distquant.quant.plan import Plan
from distquant.store.calibration import save_inputs, stored_calibration
from distquant.store.claim import (
    claim,
    note_plugins,
    open_for_run,
    open_model_of_run,
    with_settings_from_run,
)
from distquant.store.provenance import Provenance, differences
from distquant.store.result import Result, export_bytes
from distquant.store.run import Run, read_run, writing_run
from distquant.writers.request import CheckedRequest, Export, check_requests, plan_conversion
from distquant.writers.verification import export_matches_result


@dataclass(frozen=True)
class FinishedExport:
    """An export that is complete in its folder."""

    export: Export
    result: Result
    folder: Path
    reused: bool  # The folder held it already, so nothing was written.


@dataclass(frozen=True)
class FinishedJob:
    """The run, the model and the exports of a job that has ended."""

    run: Run
    source: Source
    written: list[FinishedExport]


def quantize(config: QuantizeConfig) -> FinishedJob:
    """Quantize a model into a run folder, and write each export that the config asks for."""
    with writing_run(Path(config.out)) as run:
        return quantize_into(run, open_for_run(run, config), config)


def quantize_into(run: Run, source: Source, config: QuantizeConfig) -> FinishedJob:
    """Do `quantize`'s work, for a caller that holds the run and has opened the model."""
    job, requests = check_quantize(run, source, config)
    destinations = check_destinations(job, requests)
    with Supervisor(config, job.source.arch.blocks) as workers:
        run.awaited = [
            destination.folder.name for destination in destinations if not destination.finished
        ]
        claim(run, job.source, job.calibration, config)
        return _make_exports(job, requests, destinations, workers)


def prepare_into(run: Run, source: Source, config: QuantizeConfig) -> FinishedJob:
    """Do all of `quantize` that needs the network: cache the model, and keep the tokens."""
    job, requests = check_quantize(run, source, config)
    check_destinations(job, requests)
    claim(run, job.source, job.calibration, config)
    if job.calibration is not None:
        save_inputs(run, job.calibration, job.source)
        run.commit()
    return FinishedJob(run, job.source, [])


def export(config: ExportConfig) -> FinishedJob:
    """Add an export to a run. Options that are not given are those of its last `quantize`."""
    read_run(Path(config.run))  # This refuses a mistyped path, which `writing_run` would create.
    with writing_run(Path(config.run)) as run:
        source = open_model_of_run(run, config.model)
        full_config = with_settings_from_run(config, run)
        checked = _check_export_request(full_config, run, source)
        check_options_used(config, [checked], source.arch)
        return _export_from_run(full_config, run, source, checked, limit=None)


def export_as_given(config: ExportConfig, limit: SizeLimit | None) -> FinishedJob:
    """Export from a run with a config that gives every option.

    An export that turns out to be over the `limit` is deleted again, and refused.
    """
    with writing_run(Path(config.run)) as run:
        source = open_model_of_run(run, config.model)
        checked = _check_export_request(config, run, source)
        return _export_from_run(config, run, source, checked, limit)


def convert(config: ConvertConfig) -> FinishedExport:
    """Write a model in another target's layout, with no run folder and no quantization."""
    source = open_source(locate(config.source, config.cache_dir, config.revision), config.dtype)
    conversion = plan_conversion(config.to, group(config, LayoutOptions), source)
    source.check_tokenizer_file()
    # No worker reads these blocks, so their values are checked as they are written.
    result = Result(replace(source, checks_values=True), conversion.plan)

    folder = Path(config.out).resolve()
    if folder in (source.location.folder, source.location.weights.folder):
        raise UserError("--out is the source itself. Convert into another folder.")
    provenance = export_provenance(conversion, source)
    destination = Destination.check(conversion, folder, source, provenance, config.overwrite)

    # A conversion records no digest of the weights, so its values are compared with the source's.
    if destination.finished and not export_matches_result(
        config.to, result, conversion.layout, folder
    ):
        if not config.overwrite:
            raise UserError(f"{folder} holds an export with other weights. Pass --overwrite.")
        destination = replace(destination, finished=False)

    if not destination.finished:
        check_disk(folder, export_bytes(source, conversion.plan))
        destination.write(result, None)
    return FinishedExport(conversion, result, folder, reused=destination.finished)


def make_results(
    job: CheckedJob,
    requests: list[CheckedRequest],
    workers: Supervisor,
    is_stored: Callable[[Plan], bool] = lambda _: True,
) -> list[Plan | UserError]:
    """Calibrate, choose layers and round. Each step does only what the run lacks.

    Return each request's final plan, or the reason why its target refuses the chosen layers. A
    plan's blocks are rounded and stored only if it `is_stored`.
    """
    run = job.run
    announce_rounding(job, requests, workers)

    def list_results(planned: Iterable[tuple[CheckedRequest, Plan | UserError]]) -> dict[str, Plan]:
        results = {}
        for checked, plan in planned:
            if isinstance(plan, Plan) and is_stored(plan):
                results[run.add_result(plan, checked.request.target)] = plan
        return results

    # The pass that calibrates also rounds the blocks of every request that has no layers to choose.
    first_results = list_results(
        (checked, checked.plan) for checked in requests if checked.request.choice is None
    )
    store_results(run, job.source, job.calibration, first_results, workers)

    plans = choose_layers(requests, run, job.source, job.calibration, workers)
    all_results = list_results(zip(requests, plans, strict=True))
    if all_results != first_results:
        store_results(run, job.source, job.calibration, all_results, workers)
    return plans


def _check_export_request(config: ExportConfig, run: Run, source: Source) -> CheckedRequest:
    """Check an export's request, with the default rounding that the run and its text allow."""
    has_only_maxima = run.calibration is not None and run.calibration.imported
    (checked,) = check_requests([config.to], config, source, has_only_maxima, run.default_rounding)
    if not is_slow_by_default(checked):
        return checked
    calibration = stored_calibration(run, source, []) if run.calibration else None
    return with_nearest_if_little_text(checked, calibration, source)


def _export_from_run(
    config: ExportConfig, run: Run, source: Source, checked: CheckedRequest, limit: SizeLimit | None
) -> FinishedJob:
    """Make one export from the calibration that the run has stored."""
    calibration = None
    if checked.needs_statistics:
        calibration = stored_calibration(run, source, [checked.plan])
    numbers = group(config, NumberOptions)
    job = CheckedJob(run, source, calibration, config.overwrite, numbers, config.out, limit)
    destinations = check_destinations(job, [checked])

    note_plugins(run, config)
    with Supervisor(config, source.arch.blocks) as workers:
        return _make_exports(job, [checked], destinations, workers)


def _make_exports(
    job: CheckedJob,
    requests: list[CheckedRequest],
    destinations: list[Destination],
    workers: Supervisor,
) -> FinishedJob:
    """Make each request's result, write it to its destination, and list the export in the run."""
    run = job.run
    earlier_checksums = dict(run.files)
    workers.expect(job.needs(requests))  # No more workers start than this work can use.

    exports = []
    for checked, plan in zip(requests, make_results(job, requests, workers), strict=True):
        if isinstance(plan, UserError):
            raise plan
        exports.append(replace(checked.export, plan=plan))

    # Only now is it known whether the folders hold the chosen layers, and how much room those take.
    if any(checked.request.choice for checked in requests):
        destinations = [check_destination(job, final_export) for final_export in exports]
        check_room(job, requests, destinations)

    written = []
    for checked, destination in zip(requests, destinations, strict=True):
        numbers = _numbers_for_card(job.numbers, checked.request.recipe, destination.export.plan)
        written.append(_write_export(job, destination, numbers, earlier_checksums, workers))
        # A reused export is listed too, since the job that wrote it may have died before that.
        if destination.folder.parent == run.folder / EXPORTS:
            run.list_export(destination.folder.name, read_record(destination.folder))
            run.commit()
    return FinishedJob(run, job.source, written)


def _numbers_for_card(numbers: NumberOptions, recipe: str, plan: Plan) -> NumberOptions:
    """Return the options that give this plan again, in a new run.

    The default rounding depends on the run and its text, so the method that it chose is named.
    """
    rounding = plan.rounding if takes_default_rounding(plan) else numbers.rounding
    return replace(numbers, recipe=recipe, rounding=rounding)


def _write_export(
    job: CheckedJob,
    destination: Destination,
    numbers: NumberOptions,
    earlier_checksums: dict[str, str],
    workers: Supervisor,
) -> FinishedExport:
    """Write an export from its stored result, unless its folder holds it already.

    `numbers` are the options for its card. `earlier_checksums` are the run's from before this job.
    """
    run = job.run
    plan = destination.export.plan
    name = run.add_result(plan, destination.export.target)
    result = Result(job.source, plan, run.folder / result_folder(name))
    # What the result was made from is known only now, and may have changed during this job.
    made_from = replace(Provenance.of_result(run, plan), arithmetic=run.results[name].arithmetic)

    is_reused = (
        destination.finished
        and not _has_changed_blocks(run, name, earlier_checksums)
        and not differences(Provenance.from_json(destination.old_record), made_from)
    )
    if is_reused:
        return FinishedExport(destination.export, result, destination.folder, reused=True)

    early_warning.stop_if_received()
    provenance = replace(
        destination.provenance, weights=made_from.weights, arithmetic=made_from.arithmetic
    )
    destination = replace(destination, provenance=provenance)
    limit = job.limit
    if limit is None and plan.max_size:
        limit = SizeLimit(plan.max_size)
    card = card_for(run, destination.export, result, numbers)

    write = partial(destination.write, result, limit=limit, card=card)
    if workers.in_process:
        write(None)
    else:
        workers.attempt(write)
    return FinishedExport(destination.export, result, destination.folder, reused=False)


def _has_changed_blocks(run: Run, result: str, earlier_checksums: dict[str, str]) -> bool:
    """Tell whether this job has replaced any block of a result with other bytes.

    That happens if a damaged block is made again by a processor that gives other last digits.
    """
    return any(
        file in earlier_checksums and earlier_checksums[file] != run.files[file]
        for file in run.result_files(result)
    )
