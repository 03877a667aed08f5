"""The job, top to bottom: check everything, run the ring for what is missing, then export."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from distquant.base import early_warning
from distquant.base.files import read_json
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
from distquant.pipeline.card import card_for, with_scores
from distquant.pipeline.export_folder import RECORD, Destination, Record, check_size, read_record
from distquant.quant.batches import TokenCounts
from distquant.quant.figures import Figures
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
from distquant.store.result import Result, export_bytes, result_bytes
from distquant.store.run import EXPORTS, KEPT, Run, read_run, result_folder, writing_run
from distquant.store.study import Text
from distquant.writers.request import (
    Export,
    check_bits,
    check_honoured,
    plan_conversion,
    plan_exports,
)
from distquant.writers.verification import holds_result

Asked = Export | UserError  # a trial's plan, or why it can have none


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
    max_size: int | None = None  # of that export
    scores: tuple[Figures, Text] | None = None  # for its card, which counts towards that size


def quantize(config: QuantizeConfig) -> FinishedJob:
    with writing_run(Path(config.out)) as run:
        job, destinations = _check(run, config)
        with Supervisor(config, job.source.arch.blocks) as workers:
            claim(run, job.source, job.calibration, config)
            return _run(job, destinations, workers)


def _run(job: CheckedJob, destinations: list[Destination], workers: Supervisor) -> FinishedJob:
    """The long work, from top to bottom. Each step does only what the run lacks."""
    run, source, exports = job.run, job.source, [each.export for each in destinations]
    listed, plans = dict(run.files), [wanted.plan for wanted in exports]
    work = TokenCounts.of(job.calibration.batches() if job.calibration else [])
    workers.expect(needs_of(source, plans, work), plans)

    # 1. Calibrate, and in the same pass smooth and round the blocks of every settled plan.
    settled = _add_results(run, [wanted for wanted in exports if not wanted.undecided])
    store_results(run, source, job.calibration, settled, workers)

    # 2. For `--keep-float auto:N` and `--promote-to`, score the layers, and choose among them.
    if any(wanted.undecided for wanted in exports):
        exports = list(map(_deciding(job, exports, workers), exports))
        destinations = _destinations(job, exports)
        store_results(run, source, job.calibration, _add_results(run, exports), workers)

    # 3. Write each export from its stored result.
    written = []
    for destination in destinations:
        wanted, folder = destination.export, destination.folder
        name = run.add_result(wanted.plan, wanted.target)
        result = Result(source, wanted.plan, run.folder / result_folder(name))
        # What the result was made from is known only now, and may have changed with this job.
        identity = destination.identity | _origin(run, wanted.plan)
        # Another processor may have made a damaged block again with other last digits.
        blocks = run.result_files(name)
        remade = any(listed.get(file, run.files[file]) != run.files[file] for file in blocks)
        if remade or not destination.finished or _is_outdated(run, destination.held, wanted.plan):
            early_warning.stop_if_received()
            destination = replace(destination, identity=identity, finished=False)
            card = card_for(run, wanted, result, job.numbers)
            card = with_scores(card, *job.scores) if card and job.scores else card
            size = job.max_size or wanted.plan.max_size
            write = partial(destination.write, result, max_size=size, card=card)
            write(None) if workers.in_process else workers.attempt(write)
        # An export that was finished is listed too, since its job may have died before that.
        if folder.parent == run.folder / EXPORTS:
            run.exports[folder.name] = read_record(folder)
            run.commit()
        written.append(FinishedExport(wanted, result, folder, destination.finished))
    return FinishedJob(run, source, written)


def prepare(config: QuantizeConfig) -> FinishedJob:
    """All of `quantize` that needs the network: the model is cached, and the tokens are kept."""
    with writing_run(Path(config.out)) as run:
        job, _ = _check(run, config)
        claim(run, job.source, job.calibration, config)
        if job.calibration is not None:
            store.save_inputs(run, job.calibration, job.source)
            run.commit()
        return FinishedJob(run, job.source, [])


def export(
    config: ExportConfig, max_size: int | None = None, scores: tuple[Figures, Text] | None = None
) -> FinishedJob:
    """An export over `max_size` is dropped again."""
    read_run(Path(config.run))  # so that a mistyped path is refused, not made
    with writing_run(Path(config.run)) as run:
        source = source_of(run, config.model)
        imported = run.calibration is not None and run.calibration.imported
        settled = with_runs_settings(config, run)
        (wanted,) = plan_exports([config.to], settled, source, imported)
        if not config.trial:
            check_honoured(config, [wanted], source.arch)
        calibration = None
        if wanted.needs_statistics:
            calibration = store.stored_calibration(run, source, [wanted.plan])
        numbers = group(settled, NumberOptions)
        job = CheckedJob(
            run, source, calibration, config.overwrite, numbers, config.out, max_size, scores
        )
        destinations = _destinations(job, [wanted])
        note_plugins(run, config)
        with Supervisor(config, source.arch.blocks) as workers:
            return _run(job, destinations, workers)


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
    identity = wanted.identity(source, None)
    destination = Destination.check(wanted, folder, source, identity, config.overwrite)
    if destination.finished and not holds_result(wanted.target, result, wanted.layout, folder):
        if not config.overwrite:
            raise UserError(f"{folder} holds an export with other weights. Pass --overwrite.")
        destination = replace(destination, finished=False)
    if not destination.finished:
        preflight.check_disk(folder, export_bytes(source, wanted.plan))
        destination.write(result, None)
    return FinishedExport(wanted, result, folder, destination.finished)


def open_trials(
    run: Run, outline: Source, configs: list[QuantizeConfig]
) -> tuple[CheckedJob, list[Asked]]:
    """Claim the run for configs that share a model and data. A config's plan is that of its first
    export; with none, the recipe's own."""
    shared, trials = configs[0], list[Asked]()
    calibration = store.calibration_for(run, shared, outline, [])
    source = with_weights(outline, shared)
    for config in configs:
        try:
            requests, imported = config.export[:1] or [""], bool(shared.act_scales)
            (wanted,) = plan_exports(requests, config, source, imported)
            if imported and wanted.needs_statistics:  # refuse a plan that needs more than maxima
                store.calibration_for(run, shared, source, [wanted.plan])
            check_bits(config, [wanted])
            check_budget(wanted, source)
            store.check_variety(calibration, wanted.plan)
            trials.append(wanted)
        except UserError as error:
            trials.append(error)
    check_claim(run, source, calibration, shared.overwrite)
    claim(run, source, calibration, shared)
    return CheckedJob(run, source, calibration, shared.overwrite, NumberOptions()), trials


def reopened(run: Run, model: str | None) -> CheckedJob:
    """For more trials from a run's own statistics."""
    source = source_of(run, model)
    calibration = store.stored_calibration(run, source, []) if run.calibration else None
    return CheckedJob(run, source, calibration, False, NumberOptions())


def settle_trials(
    job: CheckedJob, asked: list[Asked], workers: Supervisor
) -> list[Plan | UserError]:
    """Calibrate once, and choose any layers. Only the results that take Hessians are stored."""
    run, trials = job.run, list(asked)

    def store_those_with_hessians() -> None:
        settled = (t for t in trials if isinstance(t, Export) and not t.undecided)
        plans = _add_results(run, [t for t in settled if t.plan.method.needs_hessians])
        store_results(run, job.source, job.calibration, plans, workers)

    store_those_with_hessians()
    if undecided := [t for t in trials if isinstance(t, Export) and t.undecided]:
        decided = _deciding(job, undecided, workers)
        for number, trial in enumerate(trials):
            try:
                trials[number] = decided(trial) if isinstance(trial, Export) else trial
            except UserError as error:
                trials[number] = error
        if any(each.plan.method.needs_hessians for each in undecided):
            store_those_with_hessians()
    return [trial.plan if isinstance(trial, Export) else trial for trial in trials]


def _check(run: Run, config: QuantizeConfig) -> tuple[CheckedJob, list[Destination]]:
    """Everything that can be refused before the long work. It changes nothing in the folder."""
    outline, imported = outline_for(run, config), bool(config.act_scales)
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
    run, source, out = job.run, job.source, job.out
    digest, destinations = job.calibration.record.digest if job.calibration else None, []
    for wanted in dict.fromkeys(exports):
        folder = Path(out).resolve() if out else run.folder / EXPORTS / wanted.name
        known = None if out else run.exports.get(wanted.name)
        held = known or (read_record(folder) if (folder / RECORD).is_file() else None)
        if wanted.to_promote:
            check_budget(wanted, source)
        identity = _forecast(wanted, source, held).identity(source, digest)
        if held and not run.vouches_for(held.get("weights")):
            identity["weights"] = "not those of the export that is there"
        if job.calibration and run.result_named(wanted.plan) not in run.finished_results():
            store.check_variety(job.calibration, wanted.plan)
        destinations.append(
            Destination.check(wanted, folder, source, identity, job.overwrite, known)
        )
    if destinations[0].finished:
        check_size(destinations[0].folder, job.max_size)
    unwritten = [d for d in destinations if not d.finished]
    new_plans = {d.export.plan for d in unwritten} - {r.plan for r in run.results.values()}
    results = sum(result_bytes(source, plan) for plan in new_plans)
    written = sum(export_bytes(source, d.export.plan) for d in unwritten)
    if job.calibration and not run.saved(KEPT, 1):  # a backward lap's inputs, unless it has begun
        results += needs_of(source, [*new_plans], TokenCounts.of(job.calibration.batches())).kept
    preflight.check_disk(run.folder, results + (0 if out else written))
    preflight.check_disk(destinations[0].folder, written)
    return destinations


def _forecast(wanted: Export, source: Source, record: Record | None) -> Export:
    """Before layers are chosen, only an export with as many spared, or with the same budget, can
    be this one."""
    if wanted.to_promote and record and (parts := Plan.from_json(record["plan"]).mix):
        chosen = (g for g in wanted.promotable(source) if g.names[0] in parts[-1].layers)
        return wanted.promoting(chosen, source)
    if not wanted.to_spare:
        return wanted
    held = Plan.from_json(record["plan"]).float_layers if record else ()
    before, after = (len(groups_of(ls, source.arch)) for ls in (wanted.plan.float_layers, held))
    layers = held if after == before + wanted.to_spare else ("undecided",)
    return replace(wanted, plan=replace(wanted.plan, float_layers=layers))


def _add_results(run: Run, exports: list[Export]) -> dict[str, Plan]:
    """List the exports' results in the run. Returns their plans, by name."""
    return {run.add_result(e.plan, e.target or "sweep"): e.plan for e in exports}


def _deciding(
    job: CheckedJob, exports: list[Export], workers: Supervisor
) -> Callable[[Export], Export]:
    """Score the layers for all these exports. Returns what gives each its chosen layers."""
    run, source, costs = job.run, job.source, {}
    if sparing := [wanted.plan for wanted in exports if wanted.to_spare]:
        score_harm(run, source, sparing, workers)
    promoted = {
        e.plan: e.promoting(e.promotable(source), source).plan for e in exports if e.to_promote
    }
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

    return decided


def _origin(run: Run, plan: Plan) -> Record:
    assert run.weights is not None
    return {
        "weights": run.weights.digest,
        "arithmetic": run.results[run.result_named(plan) or ""].arithmetic,
    }


def _is_outdated(run: Run, held: Record, plan: Plan) -> bool:
    """Whether the result was made anew, from other weights or by other rules, since this export."""
    other_rules = held.get("arithmetic", 1) != _origin(run, plan)["arithmetic"]
    return other_rules or not run.vouches_for(held.get("weights"))
