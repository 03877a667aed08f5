"""Taking a run folder for a job, without trampling another job's work."""

import logging
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import yaml
from rich.filesize import decimal

from distquant import data
from distquant.base import folders
from distquant.base.files import atomic
from distquant.base.paths import CONFIG
from distquant.config import ExportConfig, NumberOptions, PluginOptions, QuantizeConfig
from distquant.config.files import CONFIG_VERSION, read_config_file
from distquant.config.options import parse_options
from distquant.config.plugins import describe_plugins
from distquant.errors import UserError
from distquant.model.formats.hub import locate
from distquant.model.formats.meta.files import is_meta_folder
from distquant.model.opening import open_source
from distquant.model.source import Source
from distquant.store.calibration import Calibration
from distquant.store.provenance import Provenance, differences
from distquant.store.run import CalibrationRecord, ModelRecord, Run
from distquant.store.weights import note_weights

log = logging.getLogger(__name__)


def outline_for(run: Run, config: QuantizeConfig) -> Source:
    """The model, with no weights downloaded yet: enough to check the plans and the text."""
    return open_model(
        config,
        commit_of(run, config),
        Path(config.model, "config.json").is_file() or is_meta_folder(Path(config.model)),
        None if config.overwrite else run.layout,
    )


def with_weights(outline: Source, config: QuantizeConfig) -> Source:
    if outline.has_weights:
        return outline
    return open_source(outline.location, config.dtype, True, config.rotate, outline.arch.to_json())


def commit_of(run: Run, config: QuantizeConfig) -> str | None:
    """A run stays with the hub commit that it began on, so resuming needs no network."""
    held = run.model
    if held is None or held.name != config.model or config.overwrite:
        return None
    return held.revision if config.revision in (held.asked_revision, held.revision) else None


def open_model(
    config: QuantizeConfig,
    commit: str | None = None,
    weights: bool = True,
    layout: dict[str, Any] | None = None,
) -> Source:
    if config.rotate and config.act_scales:
        raise UserError(
            "--rotate changes the activations, so the maxima in --act-scales no longer hold. "
            "Calibrate with --data, or leave out --rotate."
        )
    location = locate(config.model, config.cache_dir, commit or config.revision)
    source = open_source(location, config.dtype, weights, config.rotate, layout)
    if untied := source.float_bytes - source.original.float_bytes:
        log.info(
            "Rotation unties the head from the embedding, which adds %s in %s (%.0f%% of the "
            "float model).",
            decimal(untied),
            source.dtype_name,
            100 * untied / source.original.float_bytes,
        )
    return source


def source_of(run: Run, moved_to: str | None) -> Source:
    """The model that a run was made from."""
    record = run.model
    assert record is not None
    if moved_to is None and record.revision is None and not Path(record.name).is_dir():
        raise UserError(f"The run's model is no longer at {record.name}. Pass --model.")
    revision = record.revision if moved_to in (None, record.name) else None
    location = locate(moved_to or record.name, record.cache_dir, revision)
    source = open_source(location, record.dtype, True, record.rotated, run.layout)
    if changes := model_changes(run, source):
        raise UserError(
            f"{source.location.name} is not the model that {run.folder} was made from. That holds "
            f"work on {' and '.join(changes)}. Pass the original as --model."
        )
    return source


def with_runs_settings(config: ExportConfig, run: Run) -> ExportConfig:
    """The number options of the run's last `quantize` hold, wherever the export gives none."""
    unset = [spec.name for spec in fields(NumberOptions) if getattr(config, spec.name) is None]
    stored = read_config_file(str(run.folder / CONFIG)) if (run.folder / CONFIG).exists() else {}
    named = {
        target.partition(":")[2] or stored.get("recipe") for target in stored.get("export") or ()
    }
    stored["recipe"] = None if ":" in config.to or len(named) != 1 else named.pop()
    if ":" in config.to or config.recipe:  # a mix and a budget belong to their recipe
        stored |= dict.fromkeys(("layers", "promote_to", "max_size"))
    held = {name: stored.get(name) for name in unset}
    try:
        numbers = parse_options(NumberOptions, held, {})
    except UserError as error:  # a run never loads code by itself
        hint = f" The run was made with --plugin {', '.join(run.plugins)}." if run.plugins else ""
        raise UserError(f"{error}{hint}") from None
    return replace(config, **{name: getattr(numbers, name) for name in unset})


def model_changes(run: Run, source: Source) -> list[str]:
    """Say how the model that the run holds work on differs from this one."""
    if run.model is None:
        return []
    return differences(Provenance.of_run(run), Provenance.of_source(source, run))


def calibration_changes(run: Run, wanted: Calibration | None) -> list[str]:
    if run.calibration is None or wanted is None:
        return []
    held = Provenance().with_calibration(run.calibration)
    return differences(held, Provenance().with_calibration(wanted.record))


def check_claim(run: Run, source: Source, wanted: Calibration | None, overwrite: bool) -> None:
    if overwrite or not run.has_work:
        return
    assert run.model is not None
    if changes := model_changes(run, source):
        held = f"work on {' and '.join(changes)}, from {run.model.name}"
    elif changes := calibration_changes(run, wanted):
        held = " and ".join(changes)
    else:
        return
    raise UserError(
        f"{run.folder} holds {held}. To build on it, repeat its settings, which are in {CONFIG} "
        "there, or use `distquant export`. Otherwise use another --out, or pass --overwrite to "
        "discard it."
    )


def claim(run: Run, source: Source, wanted: Calibration | None, config: QuantizeConfig) -> None:
    """Call this after every check, since it discards what `check_claim` allowed to go."""
    asked = run.model.asked_revision if run.model and commit_of(run, config) else config.revision
    if (config.overwrite and not _is_vouched_for(run, source)) or model_changes(run, source):
        run.discard(calibration_only=False)
    elif calibration_changes(run, wanted):
        run.discard(calibration_only=True)
    where = source.location
    run.model = ModelRecord(
        where.name,
        where.revision,
        where.cache_dir,
        source.fingerprint,
        source.dtype_name,
        source.arch.blocks,
        source.rotated,
        asked,
    )
    run.layout = source.arch.to_json()
    note_weights(run, source)
    note_plugins(run, config)
    run.commit()
    _save_config(run, config, wanted.record if wanted else run.calibration)


def note_plugins(run: Run, config: PluginOptions) -> None:
    run.plugins = list(dict.fromkeys([*run.plugins, *describe_plugins(config.plugin)]))


def _is_vouched_for(run: Run, source: Source) -> bool:
    """Only digests from the time of the work, or a hub commit, show which weights it had."""
    pinned = run.model and run.model.revision and run.model.revision == source.location.revision
    return bool(not run.has_work or pinned or (run.weights and not run.weights.assumed))


def _save_config(run: Run, config: QuantizeConfig, calibration: CalibrationRecord | None) -> None:
    """The same job again, from any working folder, by `distquant quantize --config`."""
    assert run.model is not None
    resolved = replace(
        config,
        model=run.model.name,
        revision=run.model.revision,
        out=folders.address(run.folder),
        dtype=run.model.dtype,
        cache_dir=run.model.cache_dir,
        overwrite=False,
        trust_remote_code=False,
        json=False,
        **(calibration.settings if calibration else {}),
    )
    content = {"version": CONFIG_VERSION, **asdict(resolved)}
    content["eval"] = config.eval and data.settings_of(config.eval)
    with atomic(run.folder / CONFIG) as path:
        path.write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")
