"""The job, top to bottom: check everything, run the ring for what is missing, then export."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import yaml

from distquant import calibration_store as store
from distquant.calibration_store import Calibration
from distquant.config import (
    ConvertConfig,
    DataOptions,
    ExportConfig,
    Layout,
    NumberOptions,
    QuantizeConfig,
    group,
)
from distquant.engine.job import EMBEDDING
from distquant.engine.pool import LazyPool, lazy_pool
from distquant.engine.quantization import QuantizationJob
from distquant.engine.ring import run_ring
from distquant.errors import UserError
from distquant.exports import Export, is_finished, plan_export, warn_of_unused_layout, write_export
from distquant.files import atomic
from distquant.model.hub import locate
from distquant.model.source import Source, open_source
from distquant.options import CONFIG_VERSION
from distquant.quant.plan import Plan
from distquant.result import Result
from distquant.run import (
    ACT_SCALES,
    CONFIG,
    EXPORTS,
    TOKENS,
    ModelRecord,
    Run,
    read_run,
    result_file,
    result_folder,
    statistics_file,
    writing_run,
)

log = logging.getLogger(__name__)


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
        source = open_source(locate(config.model, config.cache_dir), config.dtype)
        exports = _plan_exports(config.export, config, source, imported=bool(config.act_scales))
        plans, calibration = [e.plan for e in exports if e.plan.needs_statistics], None
        if plans and config.act_scales:
            calibration = store.imported_calibration(Path(config.act_scales), source, plans)
        elif plans:
            options = group(config, DataOptions)
            calibration = store.choose_calibration(
                run, options, source, config.trust_remote_code, texts
            )
        stale = _stale_work(run, source, calibration, config.overwrite)
        folders = {run.folder / EXPORTS / export.name: export for export in exports}
        finished = _finished_exports(folders, source, calibration, config.overwrite)
        with lazy_pool(config, source.arch.blocks) as pool:
            run.model = _model_record(source)
            if stale:
                run.discard(calibration_only=stale == "calibration")
            run.commit()
            _save_config(run, config, source, calibration)
            return _complete(run, source, calibration, folders, finished, pool)


def export(config: ExportConfig) -> Report:
    read_run(Path(config.run))  # so that a mistyped path is refused, not made
    with writing_run(Path(config.run)) as run:
        source = source_of(run, config.model)
        imported = run.calibration is not None and run.calibration.imported
        (wanted,) = _plan_exports([config.to], config, source, imported)
        calibration = None
        if wanted.plan.needs_statistics:
            calibration = store.stored_calibration(run, source, [wanted.plan])
        folder = Path(config.out).resolve() if config.out else run.folder / EXPORTS / wanted.name
        finished = _finished_exports({folder: wanted}, source, calibration, config.overwrite)
        with lazy_pool(config, source.arch.blocks) as pool:
            return _complete(run, source, calibration, {folder: wanted}, finished, pool)


def convert(config: ConvertConfig) -> Written:
    source = open_source(locate(config.source, config.cache_dir), config.dtype)
    wanted = plan_export(f"{config.to}:float", NumberOptions(), group(config, Layout), source)
    folder, result = Path(config.out).resolve(), Result(source, wanted.plan)
    if folder == source.location.folder:
        raise UserError("--out is the source itself. Convert into another folder.")
    identity = wanted.identity(source, None)
    if not (finished := is_finished(folder, identity, config.overwrite)):
        write_export(wanted, result, folder, identity)
    return Written(wanted, result, folder, finished)


def source_of(run: Run, moved_to: str | None) -> Source:
    """The model that a run was made from."""
    record = run.model
    assert record is not None
    if moved_to is None and record.revision is None and not Path(record.name).is_dir():
        raise UserError(f"The run's model is no longer at {record.name}. Pass --model.")
    revision = record.revision if moved_to in (None, record.name) else None
    source = open_source(locate(moved_to or record.name, record.cache_dir, revision), record.dtype)
    if source.fingerprint != record.fingerprint:
        raise UserError(
            f"{source.location.name} is not the model that {run.folder} was made from: its "
            "config or weights differ. Pass the original as --model."
        )
    return source


def _plan_exports(
    requests: Iterable[str], config: QuantizeConfig | ExportConfig, source: Source, imported: bool
) -> list[Export]:
    # Imported maxima don't allow a search, so they get the paper's alpha.
    numbers = replace(config, alpha=0.5) if imported and config.alpha == "auto" else config
    exports = [plan_export(request, numbers, group(config, Layout), source) for request in requests]
    if config.alpha != "auto" and all(export.plan.smooth == "none" for export in exports):
        log.warning("--alpha has no effect: nothing is smoothed. Add --smooth all or norms.")
    warn_of_unused_layout(exports)
    return exports


def _model_record(source: Source) -> ModelRecord:
    where = source.location
    cache_dir = str(Path(where.cache_dir).resolve()) if where.cache_dir else None
    return ModelRecord(
        where.name,
        where.revision,
        cache_dir,
        source.fingerprint,
        source.dtype_name,
        source.arch.blocks,
    )


def _stale_work(
    run: Run, source: Source, calibration: Calibration | None, overwrite: bool
) -> str | None:
    """What in the folder belongs to another job: `everything`, the `calibration`, or nothing."""
    old, stored = run.model, run.calibration
    if old and (old.fingerprint, old.dtype) != (source.fingerprint, source.dtype_name):
        stale, held = (
            "everything",
            f"work on other weights or another dtype ({old.name}, {old.dtype})",
        )
    elif stored and calibration and stored.digest != calibration.record.digest:
        asked = calibration.record.settings
        changes = [
            f"{k} {v}, not {asked.get(k)}" for k, v in stored.settings.items() if v != asked.get(k)
        ]
        stale, held = (
            "calibration",
            f"another calibration ({'; '.join(changes) or 'the text has changed'})",
        )
    else:
        return None
    if not overwrite and run.files.keys() - {TOKENS}:
        raise UserError(
            f"{run.folder} holds {held}. To build on it, repeat its settings, which are in "
            f"{CONFIG} there, or use `distquant export`. Otherwise use another --out, or pass "
            "--overwrite to discard it."
        )
    return stale


def _finished_exports(
    folders: dict[Path, Export], source: Source, calibration: Calibration | None, overwrite: bool
) -> set[Path]:
    digest = calibration.record.digest if calibration else None
    return {f for f, e in folders.items() if is_finished(f, e.identity(source, digest), overwrite)}


def _save_config(
    run: Run, config: QuantizeConfig, source: Source, calibration: Calibration | None
) -> None:
    """The same job again, from any working folder, by `distquant quantize --config`."""
    resolved = replace(
        config,
        model=source.location.name,
        out=str(run.folder),
        dtype=source.dtype_name,
        overwrite=False,
        trust_remote_code=False,
        **(run.calibration.settings if run.calibration and not calibration else {}),
        **(calibration.record.settings if calibration else {}),
    )
    content = {"version": CONFIG_VERSION, **asdict(resolved), "export": list(config.export)}
    with atomic(run.folder / CONFIG) as path:
        path.write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")


def _complete(
    run: Run,
    source: Source,
    calibration: Calibration | None,
    folders: dict[Path, Export],
    finished: set[Path],
    pool: LazyPool,
) -> Report:
    names = {folder: run.add_result(e.plan, e.target) for folder, e in folders.items()}
    _fill_results(run, source, calibration, {n: run.results[n].plan for n in names.values()}, pool)
    written = []
    for folder, wanted in folders.items():
        result = Result(source, wanted.plan, run.folder / result_folder(names[folder]))
        if folder not in finished:
            identity = wanted.identity(source, calibration.record.digest if calibration else None)
            write_export(wanted, result, folder, identity)
        written.append(Written(wanted, result, folder, folder in finished))
    return Report(run, source, written)


def _fill_results(
    run: Run,
    source: Source,
    calibration: Calibration | None,
    plans: dict[str, Plan],
    pool: LazyPool,
) -> None:
    """Make whatever statistics and blocks the folder lacks, in one pass."""
    blocks = source.arch.blocks
    lacking = {
        index: {name: plan for name, plan in plans.items() if run.lacks([result_file(name, index)])}
        for index in range(blocks)
    }
    positions, batches, label = [index for index in lacking if lacking[index]], [], "Quantizing"
    if calibration is not None:
        store.save_inputs(run, calibration, source)
        if run.lacks([statistics_file(position) for position in range(blocks + 1)]):
            positions, batches = list(range(EMBEDDING, blocks + 1)), calibration.batches()
            label = "Calibrating"
        else:
            log.info("Reusing the run's statistics")
    run.commit()
    if positions:
        job = QuantizationJob(lacking, batches)
        for stage in run_ring(pool(), job, source, run.folder, positions, label):
            run.files |= stage.checksums
            for name, notes in (stage.report or {}).items():
                run.results[name].notes[str(stage.position)] = notes
            run.commit()
    if calibration is not None and (batches or run.lacks([ACT_SCALES])):
        store.save_act_scales(run, calibration, source)
        run.commit()
