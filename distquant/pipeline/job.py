"""The job, top to bottom: check everything, run the ring for what is missing, then export."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from distquant.base import early_warning
from distquant.config import (
    ConvertConfig,
    DataOptions,
    ExportConfig,
    Layout,
    NumberOptions,
    QuantizeConfig,
    group,
)
from distquant.engine.estimate import export_bytes, result_bytes
from distquant.engine.pool import Workers
from distquant.errors import UserError
from distquant.model.formats.hub import locate
from distquant.model.source import Source, open_source
from distquant.pipeline import preflight
from distquant.pipeline.export_folder import RECORD, Destination, Record, read_record
from distquant.pipeline.work import Work
from distquant.quant.keep_float import groups_of
from distquant.quant.plan import Plan
from distquant.store import calibration as store
from distquant.store.calibration import Calibration
from distquant.store.claim import check_claim, claim, outline_for, source_of, with_weights
from distquant.store.result import Result
from distquant.store.run import EXPORTS, Run, read_run, result_folder, writing_run
from distquant.writers.request import Export, plan_export, plan_exports


@dataclass(frozen=True)
class Written:
    export: Export
    result: Result
    folder: Path
    reused: bool


@dataclass(frozen=True)
class Report:
    run: Run
    source: Source
    written: list[Written]


def quantize(config: QuantizeConfig) -> Report:
    with writing_run(Path(config.out)) as run:
        source, calibration, destinations = _check(run, config)
        with Workers(config, source.arch.blocks) as workers:
            claim(run, source, calibration.record if calibration else None, config)
            work = Work(run, source, calibration, workers, config.checkpoint_every)
            return _complete(work, destinations, config.overwrite)


def prepare(config: QuantizeConfig) -> Report:
    """All of `quantize` that needs the network: the model is cached, and the tokens are kept."""
    with writing_run(Path(config.out)) as run:
        source, calibration, _ = _check(run, config)
        claim(run, source, calibration.record if calibration else None, config)
        if calibration is not None:
            store.save_inputs(run, calibration, source)
            run.commit()
        return Report(run, source, [])


def export(config: ExportConfig) -> Report:
    read_run(Path(config.run))  # so that a mistyped path is refused, not made
    with writing_run(Path(config.run)) as run:
        source = source_of(run, config.model)
        imported = run.calibration is not None and run.calibration.imported
        (wanted,) = plan_exports([config.to], config, source, imported)
        calibration = None
        if wanted.needs_statistics:
            calibration = store.stored_calibration(run, source, [wanted.plan])
        destinations = _destinations(
            run, [wanted], source, calibration, config.overwrite, config.out
        )
        with Workers(config, source.arch.blocks) as workers:
            work = Work(run, source, calibration, workers, config.checkpoint_every)
            return _complete(work, destinations, config.overwrite, config.out)


def convert(config: ConvertConfig) -> Written:
    source = open_source(locate(config.source, config.cache_dir, config.revision), config.dtype)
    wanted = plan_export(f"{config.to}:float", NumberOptions(), group(config, Layout), source)
    folder, result = Path(config.out).resolve(), Result(source, wanted.plan)
    if folder == source.location.folder:
        raise UserError("--out is the source itself. Convert into another folder.")
    destination = Destination.check(wanted, folder, wanted.identity(source, None), config.overwrite)
    if not destination.finished:
        preflight.check_disk(folder, export_bytes(source, wanted.plan))
        destination.write(result, None)
    return Written(wanted, result, folder, destination.finished)


def plan_trials(
    run: Run,
    configs: list[QuantizeConfig],
    workers_for: Callable[[int], Workers],
) -> tuple[Source, list[Plan | UserError]]:
    """Calibrate once for configs that share a model and data, and store only GPTQ's results.

    A config's plan is that of its first export; with none, the recipe's own.
    """
    shared = configs[0]
    outline, trials = outline_for(run, shared), list[Export | UserError]()
    calibration = _calibration(run, shared, outline, [])
    source = with_weights(outline, shared)
    for config in configs:
        try:
            requests, imported = config.export[:1] or [""], bool(shared.act_scales)
            (wanted,) = plan_exports(requests, config, source, imported, quiet=True)
            if imported and wanted.needs_statistics:  # it refuses what maxima can't serve
                _calibration(run, shared, source, [wanted.plan])
            trials.append(wanted)
        except UserError as error:
            trials.append(error)
    check_claim(run, source, calibration.record, shared.overwrite)
    workers = workers_for(source.arch.blocks)
    claim(run, source, calibration.record, shared)
    work = Work(run, source, calibration, workers, shared.checkpoint_every)

    def gptq(trials: list[Export | UserError]) -> list[Export]:
        return [t for t in trials if isinstance(t, Export) and t.plan.rounding == "gptq"]

    work.store_results([trial for trial in gptq(trials) if not trial.to_spare])
    if undecided := [t for t in trials if isinstance(t, Export) and t.to_spare]:
        work.score(undecided)
        for number, trial in enumerate(trials):
            try:
                trials[number] = work.decided(trial) if isinstance(trial, Export) else trial
            except UserError as error:
                trials[number] = error
        if any(trial.plan.rounding == "gptq" for trial in undecided):
            work.store_results(gptq(trials))
    return source, [trial.plan if isinstance(trial, Export) else trial for trial in trials]


def _check(
    run: Run, config: QuantizeConfig
) -> tuple[Source, Calibration | None, list[Destination]]:
    """Everything that can be refused before the long work. It changes nothing in the folder."""
    outline, imported = outline_for(run, config), bool(config.act_scales)
    exports = plan_exports(config.export, config, outline, imported)
    plans = [wanted.plan for wanted in exports if wanted.needs_statistics]
    calibration = _calibration(run, config, outline, plans) if plans else None
    if (source := with_weights(outline, config)) is not outline:  # they may belie the config
        exports = plan_exports(config.export, config, source, imported, quiet=True)
    check_claim(run, source, calibration.record if calibration else None, config.overwrite)
    return source, calibration, _destinations(run, exports, source, calibration, config.overwrite)


def _calibration(
    run: Run, config: QuantizeConfig, source: Source, plans: list[Plan]
) -> Calibration:
    if config.act_scales:
        return store.imported_calibration(Path(config.act_scales), source, plans)
    options = group(config, DataOptions)
    return store.choose_calibration(run, options, source, config.trust_remote_code)


def _destinations(
    run: Run,
    exports: list[Export],
    source: Source,
    calibration: Calibration | None,
    overwrite: bool,
    out: str | None = None,
) -> list[Destination]:
    digest, destinations = calibration.record.digest if calibration else None, []
    for wanted in dict.fromkeys(exports):
        folder = Path(out).resolve() if out else run.folder / EXPORTS / wanted.name
        known = None if out else run.exports.get(wanted.name)
        identity = _forecast(wanted, source, folder, known).identity(source, digest)
        destinations.append(Destination.check(wanted, folder, identity, overwrite, known))
    unwritten = [d for d in destinations if not d.finished]
    new_plans = {d.export.plan for d in unwritten} - {r.plan for r in run.results.values()}
    results = sum(result_bytes(source, plan) for plan in new_plans)
    written = sum(export_bytes(source, d.export.plan) for d in unwritten)
    preflight.check_disk(run.folder, results + (0 if out else written))
    preflight.check_disk(destinations[0].folder, written)
    return destinations


def _forecast(wanted: Export, source: Source, folder: Path, known: Record | None) -> Export:
    """Before `auto:N` has chosen, only an export with as many layers spared can be this one."""
    if not wanted.to_spare:
        return wanted
    record = known or (read_record(folder) if (folder / RECORD).is_file() else None)
    held = Plan.from_json(record["plan"]).float_layers if record else ()
    before, after = (len(groups_of(ls, source.arch)) for ls in (wanted.plan.float_layers, held))
    layers = held if after == before + wanted.to_spare else ("undecided",)
    return replace(wanted, plan=replace(wanted.plan, float_layers=layers))


def _complete(
    work: Work, destinations: list[Destination], overwrite: bool, out: str | None = None
) -> Report:
    run, source, workers = work.run, work.source, work.workers
    exports = [destination.export for destination in destinations]
    if undecided := [wanted for wanted in exports if wanted.to_spare]:
        work.store_results([wanted for wanted in exports if not wanted.to_spare])
        work.score(undecided)
        exports = [work.decided(wanted) for wanted in exports]
        destinations = _destinations(run, exports, source, work.calibration, overwrite, out)
    names, written = work.store_results([d.export for d in destinations]), []
    for name, destination in zip(names, destinations, strict=True):
        wanted, folder = destination.export, destination.folder
        result = Result(source, wanted.plan, run.folder / result_folder(name))
        if not destination.finished:
            early_warning.stop_if_received()
            write = partial(destination.write, result)
            write(None) if workers.in_process else workers.attempt(write)
        # A finished one too: its job may have died before it could list it.
        if folder.parent == run.folder / EXPORTS:
            run.exports[folder.name] = read_record(folder)
            run.commit()
        written.append(Written(wanted, result, folder, destination.finished))
    return Report(run, source, written)
