"""The job, top to bottom: check everything, run the ring for what is missing, then export."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from distquant import calibration_store as store
from distquant import early_warning, preflight
from distquant.calibration_store import Calibration
from distquant.claim import check_claim, claim, source_for, source_of
from distquant.config import (
    ConvertConfig,
    DataOptions,
    ExportConfig,
    Layout,
    NumberOptions,
    QuantizeConfig,
    group,
)
from distquant.engine.pool import Workers
from distquant.errors import UserError
from distquant.estimate import Workload, export_bytes, needs_of, result_bytes
from distquant.export_folder import Destination
from distquant.exports import Export, plan_export, plan_exports, plan_trial
from distquant.model.hub import locate
from distquant.model.source import Source, open_source
from distquant.passes import Passes
from distquant.quant.plan import Plan
from distquant.result import Result
from distquant.run import EXPORTS, Run, read_run, result_folder, writing_run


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


def quantize(config: QuantizeConfig, texts: Iterable[str] | None = None) -> Report:
    """`texts` take the place of `config.data`."""
    with writing_run(Path(config.out)) as run:
        source, calibration, destinations = _check(run, config, texts)
        with Workers(config, source.arch.blocks) as workers:
            claim(run, source, calibration.record if calibration else None, config)
            return _complete(
                run, source, calibration, destinations, workers, config.checkpoint_every
            )


def prepare(config: QuantizeConfig) -> Report:
    """All of `quantize` that needs the network: the model is cached, and the tokens are kept."""
    with writing_run(Path(config.out)) as run:
        source, calibration, _ = _check(run, config, None)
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
        if wanted.plan.needs_statistics:
            calibration = store.stored_calibration(run, source, [wanted.plan])
        destinations = _destinations(
            run, [wanted], source, calibration, config.overwrite, config.out
        )
        with Workers(config, source.arch.blocks) as workers:
            return _complete(
                run, source, calibration, destinations, workers, config.checkpoint_every
            )


def convert(config: ConvertConfig) -> Written:
    source = open_source(locate(config.source, config.cache_dir), config.dtype)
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
    texts: Iterable[str] | None = None,
) -> tuple[Source, list[Plan | UserError]]:
    """Calibrate once for configs that share a model and data. Only GPTQ's results are stored."""
    shared = configs[0]
    source = source_for(run, shared)
    trials: list[Plan | UserError] = []
    for config in configs:
        try:
            trials.append(plan_trial(config, source))
        except UserError as error:
            trials.append(error)
    plans = [plan for plan in trials if isinstance(plan, Plan)]
    calibration = store.choose_calibration(
        run, group(shared, DataOptions), source, shared.trust_remote_code, texts
    )
    check_claim(run, source, calibration.record, shared.overwrite)
    claim(run, source, calibration.record, shared)
    stored = {run.add_result(p, "sweep"): p for p in plans if p.rounding == "gptq"}
    Passes(run, source, calibration, shared.checkpoint_every, lambda _: None).complete(
        stored, workers_for(source.arch.blocks)
    )
    return source, trials


def _check(
    run: Run, config: QuantizeConfig, texts: Iterable[str] | None
) -> tuple[Source, Calibration | None, list[Destination]]:
    """Everything that can be refused before the long work. It changes nothing in the folder."""
    source = source_for(run, config)
    exports = plan_exports(config.export, config, source, imported=bool(config.act_scales))
    plans, calibration = [e.plan for e in exports if e.plan.needs_statistics], None
    if plans and config.act_scales:
        calibration = store.imported_calibration(Path(config.act_scales), source, plans)
    elif plans:
        options = group(config, DataOptions)
        calibration = store.choose_calibration(
            run, options, source, config.trust_remote_code, texts
        )
    check_claim(run, source, calibration.record if calibration else None, config.overwrite)
    return source, calibration, _destinations(run, exports, source, calibration, config.overwrite)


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
        identity = wanted.identity(source, digest)
        destinations.append(Destination.check(wanted, folder, identity, overwrite, known))
    unwritten = [d for d in destinations if not d.finished]
    new_plans = {d.export.plan for d in unwritten} - {r.plan for r in run.results.values()}
    results = sum(result_bytes(source, plan) for plan in new_plans)
    written = sum(export_bytes(source, d.export.plan) for d in unwritten)
    preflight.check_disk(run.folder, results + (0 if out else written))
    preflight.check_disk(destinations[0].folder, written)
    return destinations


def _complete(
    run: Run,
    source: Source,
    calibration: Calibration | None,
    destinations: list[Destination],
    workers: Workers,
    checkpoint_every: float | None,
) -> Report:
    names = [run.add_result(d.export.plan, d.export.target) for d in destinations]
    plans = {name: run.results[name].plan for name in names}
    sizes = [batch.tokens.size for batch in calibration.batches()] if calibration else []
    needs = needs_of(source, list(plans.values()), Workload(sum(sizes), max(sizes, default=0)))
    check = partial(preflight.check_memory, needs)
    Passes(run, source, calibration, checkpoint_every, check).complete(plans, workers)
    written = []
    for name, destination in zip(names, destinations, strict=True):
        wanted, folder = destination.export, destination.folder
        result = Result(source, wanted.plan, run.folder / result_folder(name))
        if not destination.finished:
            early_warning.stop_if_received()
            write = partial(destination.write, result)
            record = write(None) if workers.in_process else workers.attempt(write)
            if folder.parent == run.folder / EXPORTS:
                run.exports[folder.name] = record
                run.commit()
        written.append(Written(wanted, result, folder, destination.finished))
    return Report(run, source, written)
