"""Opening a run's model, and taking the run folder for a job without losing another job's work."""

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
from distquant.config import EvalOptions, ExportConfig, NumberOptions, PluginOptions, QuantizeConfig
from distquant.config.files import CONFIG_VERSION, read_config_file
from distquant.config.options import parse_options
from distquant.config.plugins import describe_plugins
from distquant.errors import UserError
from distquant.model.formats.hub import locate
from distquant.model.formats.meta.files import is_meta_folder
from distquant.model.opening import open_source
from distquant.model.source import Source
from distquant.quant.plan import BUILT_IN
from distquant.store.calibration import Calibration
from distquant.store.provenance import Provenance, differences
from distquant.store.run import CalibrationRecord, ModelRecord, Run
from distquant.store.weights import note_weights

log = logging.getLogger(__name__)


def open_model(
    config: QuantizeConfig,
    commit: str | None = None,
    weights: bool = True,
    layout: dict[str, Any] | None = None,
) -> Source:
    """Open the model that a config names, at `commit` if that is given.

    With `weights` false, no weights are downloaded. `layout` is a traced one that a run has stored.
    """
    if config.rotate and config.act_scales:
        raise UserError(
            "--rotate changes the activations, so the maxima in --act-scales no longer hold. "
            "Calibrate with --data, or leave out --rotate."
        )
    location = locate(config.model, config.cache_dir, commit or config.revision)
    source = open_source(location, config.dtype, weights, config.rotate, layout)

    added_bytes = source.float_bytes - source.original.float_bytes
    if added_bytes:
        log.info(
            "Rotation unties the head from the embedding, which adds %s in %s (%.0f%% of the "
            "float model).",
            decimal(added_bytes),
            source.dtype_name,
            100 * added_bytes / source.original.float_bytes,
        )
    return source


def open_for_run(run: Run, config: QuantizeConfig) -> Source:
    """Open a job's model at the commit and with the layout that its run began on.

    This downloads no weights, so a hub model that isn't cached gives a config-only source. That is
    enough to check the options and the text, and `with_weights` completes it.
    """
    folder = Path(config.model)
    is_local = (folder / "config.json").is_file() or is_meta_folder(folder)
    layout = None if config.overwrite else run.layout
    return open_model(config, pinned_commit(run, config), weights=is_local, layout=layout)


def with_weights(source: Source, config: QuantizeConfig) -> Source:
    """Return the source with its weights, which are downloaded if it is config-only."""
    if source.has_weights:
        return source
    return open_source(source.location, config.dtype, True, config.rotate, source.arch.to_json())


def pinned_commit(run: Run, config: QuantizeConfig) -> str | None:
    """Return the hub commit that the run began on, if the config asks for that model and revision.

    Staying on that commit lets a run resume with no network, and after its branch has moved.
    """
    record = run.model
    if record is None or record.name != config.model or config.overwrite:
        return None
    if config.revision not in (record.asked_revision, record.revision):
        return None
    return record.revision


def open_model_of_run(run: Run, moved_to: str | None) -> Source:
    """Open the model that a run was made from, and refuse it if it has changed since.

    `moved_to` is the user's --model, for a model that no longer lies where the run found it.
    """
    record = run.model
    assert record is not None
    if moved_to is None and record.revision is None and not Path(record.name).is_dir():
        raise UserError(f"The run's model is no longer at {record.name}. Pass --model.")

    revision = record.revision if moved_to in (None, record.name) else None
    location = locate(moved_to or record.name, record.cache_dir, revision)
    source = open_source(location, record.dtype, True, record.rotated, run.layout)

    changes = model_changes(run, source)
    if changes:
        raise UserError(
            f"{source.location.name} is not the model that {run.folder} was made from. That holds "
            f"work on {' and '.join(changes)}. Pass the original as --model."
        )
    return source


def with_settings_from_run(config: ExportConfig, run: Run) -> ExportConfig:
    """Fill the number options that an `export` leaves out from the run's last `quantize`."""
    stored = {}
    if (run.folder / CONFIG).exists():
        stored = read_config_file(str(run.folder / CONFIG))

    stored["recipe"] = _only_recipe(stored)
    has_own_recipe = ":" in config.to or _takes_ggufs_default(config, stored["recipe"])
    if has_own_recipe:
        stored["recipe"] = None
    if has_own_recipe or config.recipe:  # A mix and a budget belong to the recipe that they had.
        stored.update(layers=None, promote_to=None, max_size=None)

    unset = [
        option.name for option in fields(NumberOptions) if getattr(config, option.name) is None
    ]
    try:
        numbers = parse_options(NumberOptions, {name: stored.get(name) for name in unset}, {})
    except UserError as error:
        # A run never loads code by itself, so a plugin's recipe is unknown without --plugin.
        message = str(error)
        if run.plugins:
            message += f" The run was made with --plugin {', '.join(run.plugins)}."
        raise UserError(message) from None
    return replace(config, **{name: getattr(numbers, name) for name in unset})


def _takes_ggufs_default(config: ExportConfig, recipe_of_run: str | None) -> bool:
    """Tell whether this is a gguf export that can't keep the run's recipe.

    gguf shares no quantized recipe with other targets, and its size budget needs none.
    """
    if config.to != "gguf":
        return False
    recipe = BUILT_IN.get(str(recipe_of_run).lower())
    suits_gguf = recipe is not None and (recipe.layer.ggml_type or recipe.layer.weight is None)
    return config.max_size is not None or (recipe_of_run is not None and not suits_gguf)


def _only_recipe(stored_config: dict[str, Any]) -> str | None:
    """Return the recipe that a stored config names for all its exports, if they share one."""
    recipes = set()
    for export in stored_config.get("export") or ():
        _, _, recipe = export.partition(":")
        recipes.add(recipe or stored_config.get("recipe"))
    return recipes.pop() if len(recipes) == 1 else None


def model_changes(run: Run, source: Source) -> list[str]:
    """Say how the model that the run holds work on differs from this one."""
    if run.model is None:
        return []
    return differences(Provenance.of_run(run), Provenance.of_source(source, run))


def calibration_changes(run: Run, calibration: Calibration | None) -> list[str]:
    """Say how the run's calibration differs from this one. If either is absent, nothing does."""
    if run.calibration is None or calibration is None:
        return []
    stored = Provenance().with_calibration(run.calibration)
    return differences(stored, Provenance().with_calibration(calibration.record))


def check_run_matches(
    run: Run, source: Source, calibration: Calibration | None, overwrite: bool
) -> None:
    """Refuse a run that holds work on another model or text, unless that may be overwritten."""
    if overwrite or not run.has_work:
        return
    assert run.model is not None

    changes = model_changes(run, source)
    if changes:
        contents = f"work on {' and '.join(changes)}, from {run.model.name}"
    else:
        contents = " and ".join(calibration_changes(run, calibration))
    if contents:
        raise UserError(
            f"{run.folder} holds {contents}. To build on it, repeat its settings, which are in "
            f"{CONFIG} there, or use `distquant export`. Otherwise use another --out, or pass "
            "--overwrite to discard it."
        )


def claim(
    run: Run, source: Source, calibration: Calibration | None, config: QuantizeConfig
) -> None:
    """Record this job's model and config in the run, and discard the work that no longer fits.

    Call this only after every check, since it deletes what `check_run_matches` allowed to go.
    """
    asked_revision = config.revision
    if run.model and pinned_commit(run, config):
        asked_revision = run.model.asked_revision

    may_be_other_weights = config.overwrite and not _can_verify_weights(run, source)
    if may_be_other_weights or model_changes(run, source):
        run.discard(calibration_only=False)
    elif calibration_changes(run, calibration):
        run.discard(calibration_only=True)

    run.model = ModelRecord(
        name=source.location.name,
        revision=source.location.revision,
        cache_dir=source.location.cache_dir,
        fingerprint=source.fingerprint,
        dtype=source.dtype_name,
        blocks=source.arch.blocks,
        rotated=source.rotated,
        asked_revision=asked_revision,
    )
    run.layout = source.arch.to_json()
    note_weights(run, source)
    note_plugins(run, config)
    run.commit()
    _save_config(run, config, calibration.record if calibration else run.calibration)


def note_plugins(run: Run, config: PluginOptions) -> None:
    """Add this job's plugins to those that the run lists."""
    run.plugins = list(dict.fromkeys([*run.plugins, *describe_plugins(config.plugin)]))


def _can_verify_weights(run: Run, source: Source) -> bool:
    """Tell whether the run shows exactly which weights its work was done on.

    Only a hub commit shows that, or digests that were taken at the time of the work.
    """
    if not run.has_work:
        return True
    if run.model and run.model.revision and run.model.revision == source.location.revision:
        return True
    return run.weights is not None and not run.weights.assumed


def _save_config(run: Run, config: QuantizeConfig, calibration: CalibrationRecord | None) -> None:
    """Write the config with which `quantize --config` repeats this job, from any working folder."""
    assert run.model is not None
    data_settings = calibration.settings if calibration else {}
    repeatable = replace(
        config,
        model=run.model.name,
        revision=run.model.revision,
        out=folders.address(run.folder),
        dtype=run.model.dtype,
        cache_dir=run.model.cache_dir,
        overwrite=False,
        trust_remote_code=False,
        json=False,
        **data_settings,
    )
    content = {"version": CONFIG_VERSION, **asdict(repeatable)}
    content["eval"] = _eval_section(config.eval) if config.eval else None
    with atomic(run.folder / CONFIG) as path:
        path.write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")


def _eval_section(options: EvalOptions) -> dict[str, Any]:
    """Return the keys of a config's `eval` section, with each local path made absolute."""
    keys = asdict(options)
    del keys["cache_dir"]
    if options.data:
        keys["data"] = data.token_settings(options)["data"]
    keys["text"] = [str(replace(text, data=data.absolute(text.data))) for text in options.text]
    keys["tasks"] = [data.absolute(task) for task in options.tasks]
    return {key: value for key, value in keys.items() if value not in (None, [])}
