"""The job, top to bottom: check everything, run the ring for what is missing, then export."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from distquant.base import early_warning
from distquant.base.files import read_json
from distquant.base.paths import EXPORTS, KEPT, result_folder
from distquant.config import (
    ConvertConfig,
    ExportConfig,
    LayoutOptions,
    NumberOptions,
    QuantizeConfig,
    group,
)
from distquant.engine.jobs.costs import measure_costs
from distquant.engine.jobs.quantization import store_results
from distquant.engine.jobs.sensitivity import harm_file, score_harm
from distquant.engine.memory import needs_of
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.source import Source
from distquant.pipeline import preflight
from distquant.pipeline.budget import check_budget, within_budget
from distquant.pipeline.card import card_for
from distquant.pipeline.export_folder import (
    Destination,
    Record,
    SizeLimit,
    held_record,
    provenance_of,
    read_record,
)
from distquant.quant.batches import TokenCounts
from distquant.quant.keep_float import most_harmful
from distquant.quant.layer_groups import groups_of
from distquant.quant.plan import Plan
from distquant.store import calibration as store
from distquant.store.calibration import Calibration
from distquant.store.claim import (
    check_claim,
    claim,
    note_plugins,
    outline_for,
    source_of,
    with_runs_settings,
    with_weights,
)
from distquant.store.provenance import Provenance, differences
from distquant.store.result import Result, export_bytes, result_bytes
from distquant.store.run import Run, read_run, writing_run
from distquant.writers.request import Export, check_honoured, plan_conversion, plan_exports
from distquant.writers.verification import holds_result


@dataclass(frozen=True)
class FinishedExport:
    export: Export
    result: Result
    folder: Path
    reused: bool


@dataclass(frozen=True)
class FinishedJob:
    run: Run
    source: Source
    written: list[FinishedExport]


@dataclass(frozen=True)
class CheckedJob:
    """What a job works on, once nothing is left to refuse."""

    run: Run
    source: Source
    calibration: Calibration | None  # None if no export needs statistics
    overwrite: bool
    numbers: NumberOptions  # for the card
    out: str | None = None  # the folder of its one export, if that lies outside the run
    limit: SizeLimit | None = None  # on that export


def quantize(config: QuantizeConfig) -> FinishedJob:
    with writing_run(Path(config.out)) as run:
        job, destinations = _check(run, config)
        with Supervisor(config, job.source.arch.blocks) as workers:
            run.awaited = [each.folder.name for each in destinations if not each.finished]
            claim(run, job.source, job.calibration, config)
            checksums = dict(run.files)
            settled = make_results(job, _expected(job, destinations, workers), workers)
            return _write_exports(job, destinations, settled, checksums, workers)


def make_results(
    job: CheckedJob,
    exports: list[Export],
    workers: Supervisor,
    is_stored: Callable[[Plan], bool] = lambda _: True,
) -> list[Export | UserError]:
    """Do the long work, of which each step does only what the run lacks. Return each export with
    all its layers chosen, or the reason why its target refuses that choice."""
    run = job.run

    def listed(wanted: Iterable[Export | UserError]) -> dict[str, Plan]:
        settled = (each for each in wanted if isinstance(each, Export) and not each.undecided)
        return {run.add_result(e.plan, e.target): e.plan for e in settled if is_stored(e.plan)}

    # 1. Calibrate, and in the same pass smooth and round the blocks of every settled plan.
    first = listed(exports)
    store_results(run, job.source, job.calibration, first, workers)

    # 2. For `--keep-float auto:N` and `--promote-to`, score the layers, and choose among them.
    decided = _with_chosen_layers(job, exports, workers)

    # 3. Round the plans that waited for that choice.
    if (plans := listed(decided)) != first:
        store_results(run, job.source, job.calibration, plans, workers)
    return decided


def prepare(config: QuantizeConfig) -> FinishedJob:
    """All of `quantize` that needs the network: the model is cached, and the tokens are kept."""
    with writing_run(Path(config.out)) as run:
        job, _ = _check(run, config)
        claim(run, job.source, job.calibration, config)
        if job.calibration is not None:
            store.save_inputs(run, job.calibration, job.source)
            run.commit()
        return FinishedJob(run, job.source, [])


def export(config: ExportConfig) -> FinishedJob:
    """Add a target to a run. Options that are not given are those of its last `quantize`."""
    read_run(Path(config.run))  # so that a mistyped path is refused, not made
    with writing_run(Path(config.run)) as run:
        source = source_of(run, config.model)
        settled = with_runs_settings(config, run)
        wanted = _planned(settled, run, source)
        check_honoured(config, [wanted], source.arch)
        return _export(settled, run, source, wanted, None)


def export_as_given(config: ExportConfig, limit: SizeLimit | None) -> FinishedJob:
    """Export with a config that gives every option. One over the `limit` is dropped again."""
    with writing_run(Path(config.run)) as run:
        source = source_of(run, config.model)
        return _export(config, run, source, _planned(config, run, source), limit)


def _planned(config: ExportConfig, run: Run, source: Source) -> Export:
    imported = run.calibration is not None and run.calibration.imported
    (wanted,) = plan_exports([config.to], config, source, imported)
    return wanted


def _export(
    config: ExportConfig, run: Run, source: Source, wanted: Export, limit: SizeLimit | None
) -> FinishedJob:
    calibration = None
    if wanted.needs_statistics:
        calibration = store.stored_calibration(run, source, [wanted.plan])
    numbers = group(config, NumberOptions)
    job = CheckedJob(run, source, calibration, config.overwrite, numbers, config.out, limit)
    destinations = _destinations(job, [wanted])
    note_plugins(run, config)
    with Supervisor(config, source.arch.blocks) as workers:
        checksums = dict(run.files)
        settled = make_results(job, _expected(job, destinations, workers), workers)
        return _write_exports(job, destinations, settled, checksums, workers)


def convert(config: ConvertConfig) -> FinishedExport:
    source = open_source(locate(config.source, config.cache_dir, config.revision), config.dtype)
    wanted = plan_conversion(config.to, group(config, LayoutOptions), source)
    source.check_tokenizer_file()
    # No worker reads these blocks, so they are checked as they are written.
    result = Result(replace(source, checks_values=True), wanted.plan)
    if (folder := Path(config.out).resolve()) in (
        source.location.folder,
        source.location.weights.folder,
    ):
        raise UserError("--out is the source itself. Convert into another folder.")
    provenance = provenance_of(wanted, source)
    destination = Destination.check(wanted, folder, source, provenance, config.overwrite)
    if destination.finished and not holds_result(wanted.target, result, wanted.layout, folder):
        if not config.overwrite:
            raise UserError(f"{folder} holds an export with other weights. Pass --overwrite.")
        destination = replace(destination, finished=False)
    if not destination.finished:
        preflight.check_disk(folder, export_bytes(source, wanted.plan))
        destination.write(result, None)
    return FinishedExport(wanted, result, folder, destination.finished)


def _check(run: Run, config: QuantizeConfig) -> tuple[CheckedJob, list[Destination]]:
    """Everything that can be refused before the long work. It changes nothing in the folder."""
    outline = outline_for(run, config)
    imported = bool(config.act_scales)
    exports = plan_exports(config.export, config, outline, imported)
    check_honoured(config, exports, outline.arch)
    outline.check_tokenizer_file()
    plans = [wanted.plan for wanted in exports if wanted.needs_statistics]
    calibration = store.calibration_for(run, config, outline, plans) if plans else None
    # Plan again once the weights are here: their type, or a head of their own, may be news.
    if (source := with_weights(outline, config)) is not outline:
        exports = plan_exports(config.export, config, source, imported)
    check_claim(run, source, calibration, config.overwrite)
    job = CheckedJob(run, source, calibration, config.overwrite, group(config, NumberOptions))
    return job, _destinations(job, exports)


def _destinations(job: CheckedJob, exports: list[Export]) -> list[Destination]:
    destinations = [_destination(job, wanted) for wanted in dict.fromkeys(exports)]
    if job.limit and destinations[0].finished:
        job.limit.check(destinations[0].folder, is_new=False)
    _check_disk(job, destinations)
    return destinations


def _destination(job: CheckedJob, wanted: Export) -> Destination:
    run = job.run
    folder = Path(job.out).resolve() if job.out else run.folder / EXPORTS / wanted.name
    known = None if job.out else run.exports.get(wanted.name)
    if wanted.to_promote:
        check_budget(wanted, job.source)
    if job.calibration and run.result_named(wanted.plan) not in run.finished_results():
        store.check_variety(job.calibration, wanted.plan)
    expected = _forecast(wanted, job.source, held_record(folder, known))
    digest = job.calibration.record.digest if job.calibration else None
    provenance = replace(
        provenance_of(expected, job.source, digest),
        groups_to_spare=expected.to_spare,
        weights=run.weights.digest if run.weights else None,
        weights_assumed=bool(run.weights and run.weights.assumed),
    )
    return Destination.check(wanted, folder, job.source, provenance, job.overwrite, known)


def _check_disk(job: CheckedJob, destinations: list[Destination]) -> None:
    run = job.run
    source = job.source
    unwritten = [each.export.plan for each in destinations if not each.finished]
    new_plans = set(unwritten) - {record.plan for record in run.results.values()}
    results = sum(result_bytes(source, plan) for plan in new_plans)
    written = sum(export_bytes(source, plan) for plan in unwritten)
    if job.calibration and not run.saved(KEPT, 1):  # a backward pass's inputs, unless it has begun
        results += needs_of(source, [*new_plans], TokenCounts.of(job.calibration.batches())).kept
    preflight.check_disk(run.folder, results + (0 if job.out else written))
    preflight.check_disk(destinations[0].folder, written)


def _forecast(wanted: Export, source: Source, record: Record | None) -> Export:
    """Before layers are chosen, take those of the export that is there, if it could be this one:
    if it has the same budget, or as many layers spared."""
    if record is None or not wanted.undecided:
        return wanted
    held = Plan.from_json(record["plan"])
    if wanted.to_promote:
        if not held.mix:
            return wanted
        chosen = (g for g in wanted.promotable(source) if g.names[0] in held.mix[-1].layers)
        return wanted.promoting(chosen, source)
    named = len(groups_of(wanted.plan.float_layers, source.arch))
    if len(groups_of(held.float_layers, source.arch)) != named + wanted.to_spare:
        return wanted
    return replace(wanted, plan=replace(wanted.plan, float_layers=held.float_layers), to_spare=0)


def _expected(
    job: CheckedJob, destinations: list[Destination], workers: Supervisor
) -> list[Export]:
    """Tell the workers how much work these exports are, so that no more start than would help."""
    exports = [each.export for each in destinations]
    plans = [wanted.plan for wanted in exports]
    work = TokenCounts.of(job.calibration.batches() if job.calibration else [])
    workers.expect(needs_of(job.source, plans, work))
    return exports


def _with_chosen_layers(
    job: CheckedJob, exports: list[Export], workers: Supervisor
) -> list[Export | UserError]:
    """Score the layers once for all these exports, and give each its choice."""
    run = job.run
    source = job.source
    if sparing := [wanted.plan for wanted in exports if wanted.to_spare]:
        score_harm(run, source, sparing, workers)
    promoted = {
        e.plan: e.promoting(e.promotable(source), source).plan for e in exports if e.to_promote
    }
    costs = {}
    if plans := [*promoted, *promoted.values()]:
        assert job.calibration is not None
        measured = measure_costs(run, source, job.calibration, plans, workers)
        costs = dict(zip(plans, measured, strict=True))

    def decided(wanted: Export) -> Export:
        if wanted.to_promote:
            return within_budget(wanted, source, costs[wanted.plan], costs[promoted[wanted.plan]])
        if not wanted.to_spare:
            return wanted
        harm = read_json(run.folder / harm_file(wanted.plan))
        return wanted.sparing(most_harmful(wanted.plan, source.arch, harm, wanted.to_spare), source)

    outcomes: list[Export | UserError] = []
    for wanted in exports:
        try:
            outcomes.append(decided(wanted))
        except UserError as refusal:
            outcomes.append(refusal)
    return outcomes


def _write_exports(
    job: CheckedJob,
    destinations: list[Destination],
    settled: list[Export | UserError],
    checksums: dict[str, str],
    workers: Supervisor,
) -> FinishedJob:
    """Write each export from its stored result. `checksums` are the run's from before this job."""
    run = job.run
    exports = []
    for outcome in settled:
        if isinstance(outcome, UserError):
            raise outcome
        exports.append(outcome)
    if any(each.export.undecided for each in destinations):
        destinations = _destinations(job, exports)
    written = []
    for destination in destinations:
        written.append(_write_export(job, destination, checksums, workers))
        # An export that was finished is listed too, since its job may have died before that.
        if destination.folder.parent == run.folder / EXPORTS:
            run.list_export(destination.folder.name, read_record(destination.folder))
            run.commit()
    return FinishedJob(run, job.source, written)


def _write_export(
    job: CheckedJob, destination: Destination, checksums: dict[str, str], workers: Supervisor
) -> FinishedExport:
    run = job.run
    wanted = destination.export
    name = run.add_result(wanted.plan, wanted.target)
    result = Result(job.source, wanted.plan, run.folder / result_folder(name))
    # What the result was made from is known only now, and may have changed with this job.
    made = replace(Provenance.of_result(run, wanted.plan), arithmetic=run.results[name].arithmetic)
    # Another processor may have made a damaged block again with other last digits.
    blocks = run.result_files(name)
    remade = any(checksums.get(file, run.files[file]) != run.files[file] for file in blocks)
    is_reused = (
        destination.finished
        and not remade
        and not differences(Provenance.from_json(destination.held), made)
    )
    if not is_reused:
        early_warning.stop_if_received()
        provenance = replace(
            destination.provenance, weights=made.weights, arithmetic=made.arithmetic
        )
        limit = job.limit
        if limit is None and wanted.plan.max_size:
            limit = SizeLimit(wanted.plan.max_size)
        asked = wanted.asked or wanted.plan
        numbers = replace(job.numbers, recipe=asked.alias or asked.recipe)
        write = partial(
            replace(destination, provenance=provenance).write,
            result,
            limit=limit,
            card=card_for(run, wanted, result, numbers),
        )
        if workers.in_process:
            write(None)
        else:
            workers.attempt(write)
    return FinishedExport(wanted, result, destination.folder, is_reused)
