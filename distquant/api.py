"""The Python interface, which docs/python.md describes.

`quantize`, `export`, `evaluate` and `sweep` each run one command. They take that command's options
as keyword arguments, which override a `config`: a YAML file, or a mapping of the same keys.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from distquant import commands
from distquant import config as configs
from distquant.base import remote
from distquant.base.paths import statistics_file
from distquant.cli import output
from distquant.commands.locations import in_local_folders
from distquant.config.arguments import parse_request
from distquant.config.files import key_name, read_config_file
from distquant.errors import UserError
from distquant.model.families import FAMILIES, Corrections, Family
from distquant.quant.formats import InputFormat, LayerFormat, WeightFormat
from distquant.quant.numbers import ROUNDING_METHODS, RoundingMethod
from distquant.quant.plan import RECIPES, Recipe, Smoothing

if TYPE_CHECKING:
    from distquant.evaluation.runs import Scores
    from distquant.quant.statistics import SiteStatistics

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Config = PathLike | Mapping[str, Any] | None
# Data is a source as on the command line, a list of sources, or rows such as a `datasets.Dataset`.
Data = PathLike | Iterable[Any] | None
ConfigT = TypeVar("ConfigT")


@dataclass(frozen=True)
class Output:
    """The folders that `quantize` or `export` wrote, with their summary and scores."""

    run: Path  # For a run at a URL, this is its local mirror.
    exports: list[Path]
    summary: str  # This is the text that the command prints.
    scores: Sequence[Scores] = ()  # Each export has one, if `eval` or `max_kl` was given.


def quantize(
    model: PathLike | None = None, *, config: Config = None, data: Data = None, **options: Any
) -> Output:
    """Calibrate, quantize and export, as `distquant quantize` does."""
    settings = _parse_config(
        configs.QuantizeConfig, config, options | {"model": model, "data": data}
    )
    return commands.run(settings, _job_output)


def export(run: PathLike | None = None, *, config: Config = None, **options: Any) -> Output:
    """Add a target to a run, or export a sweep's `trial`, as `distquant export` does."""
    settings = _parse_config(configs.ExportConfig, config, options | {"run": run})
    return commands.run(settings, _job_output)


def evaluate(
    run: PathLike | None = None, *, config: Config = None, data: Data = None, **options: Any
) -> Any:
    """Score a run's quantized model against the float one, as `distquant eval` does.

    For a sweep, return a list with each trial's scores. With a `reference` model, `run` and
    `others` are quantized checkpoints of it, and the list has their scores.
    """
    settings = _parse_config(configs.EvalConfig, config, options | {"run": run, "data": data})
    return commands.run(settings, lambda _, outcome: outcome.result)


def sweep(config: Config = None, *, data: Data = None, **options: Any) -> list[dict[str, Any]]:
    """Run a grid of trials, as `distquant sweep` does, and return the rows of results.json."""
    settings = _parse_config(configs.SweepConfig, config, options | {"data": data})
    return commands.run(settings, _sweep_rows)


def read_statistics(run: PathLike, block: int) -> dict[str, SiteStatistics]:
    """Return the calibration statistics of each input in a block, before any smoothing.

    A `block` equal to the model's number of blocks gives the statistics of the head's input.
    """
    from safetensors.torch import load_file

    from distquant.quant.statistics import Statistics
    from distquant.store.run import reading_run

    file_name = statistics_file(block)
    # The config of `inspect` checks a path or a URL, and opens it for reading only.
    location = _parse_config(configs.InspectConfig, None, {"path": run})
    with in_local_folders(location) as local, reading_run(Path(local.path)) as stored_run:
        if stored_run.missing_or_damaged([file_name]):
            raise UserError(f"{run} has no intact statistics for block {block}.")
        tensors = load_file(stored_run.folder / file_name)
        return Statistics.from_tensors(tensors, None).sites


def register_rounding(
    name: str, function: Callable[..., Any], *, needs_hessians: bool = False
) -> None:
    """Add a rounding method for this process.

    `function(weight, statistics, format)` gets one `[out, in]` matrix. It returns the codes,
    `[out, in]`, their scales, `[out, groups]`, and their zero points if the format has any.
    """
    _check_name(name)
    if name in ROUNDING_METHODS and not ROUNDING_METHODS[name].function:
        raise UserError(f"`{name}` is a built-in method. Choose another name.")
    if not callable(function):
        raise UserError("A rounding method is a function of a weight, its statistics and a format.")
    ROUNDING_METHODS[name] = RoundingMethod(name, needs_hessians, function=function)


def register_recipe(
    name: str,
    *,
    weights: WeightFormat | None,
    inputs: InputFormat | None = None,
    smooth: Smoothing = "none",
    rounding: str = "nearest",
) -> None:
    """Add a recipe for this process, or replace a built-in one.

    A sweep can score any recipe. A target takes it only if it is stored as a built-in recipe is.
    """
    _check_name(name)
    RECIPES[name] = Recipe(LayerFormat(weights, inputs), smooth, rounding)


def register_family(model_type: str, *, like: str | None = "llama", **changes: Any) -> None:
    """Describe a model family for this process, as a known family with some fields changed.

    With `like=None`, the family's layout is traced, and `changes` are globs that correct it.
    """
    if like is None:
        globs = {
            field: (value,) if isinstance(value, str) else tuple(value)
            for field, value in changes.items()
        }
        FAMILIES[model_type] = Corrections(**globs)
        return

    base = FAMILIES.get(like)
    if not isinstance(base, Family):
        known = [name for name, family in FAMILIES.items() if isinstance(family, Family)]
        raise UserError(f"`like` can't be {like!r}: choose one of {', '.join(known)}.")
    FAMILIES[model_type] = replace(base, **changes, added=True)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
        raise UserError(f"{name!r} must be a name of lower-case letters, digits and dashes.")


def _job_output(config: Any, outcome: commands.Outcome) -> Output:
    """Present the outcome of `quantize` or `export` as an `Output`."""
    summary = output.as_text(config, outcome)
    if getattr(config, "dry_run", False):
        return Output(remote.local_folder(config.out), [], summary)
    exports = [written.folder for written in outcome.result.written]
    return Output(outcome.result.run.folder, exports, summary, outcome.scores)


def _sweep_rows(config: configs.SweepConfig, outcome: commands.Outcome) -> list[dict[str, Any]]:
    """Present a sweep's outcome as the rows of results.json. A dry run is logged, and has none."""
    if config.dry_run:
        log.info("%s", output.as_text(config, outcome))
        return []
    return [trial.row() for trial in outcome.result]


def _parse_config(kind: type[ConfigT], config: Config, options: dict[str, Any]) -> ConfigT:
    """Validate a config and the keyword arguments that override it. A keyword of None is unset."""
    if isinstance(config, str | os.PathLike):
        config_keys = read_config_file(os.fspath(config))
    elif isinstance(config, Mapping):
        config_keys = _as_typed(config)
    else:
        config_keys = {}
    overrides = {key: value for key, value in _as_typed(options).items() if value is not None}
    return parse_request(kind, config_keys, overrides)


def _as_typed(value: Any, key: str = "", in_grid: bool = False) -> Any:
    """Turn the Python value of the option `key` into text, as a config file would hold it.

    The same code can then check the Python interface and the command line.
    """
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)

    # In a sweep's grid, a list holds one value for each trial, and is not itself the data.
    lists_trials = in_grid and isinstance(value, list | tuple)
    if key == "data" and not lists_trials:
        return _as_typed_data(value)
    if isinstance(value, Mapping):
        return {
            key_name(name): _as_typed(item, key_name(name), in_grid=key == "grid")
            for name, item in value.items()
        }
    if isinstance(value, Iterable):
        return [_as_typed(item, key) for item in value]
    return str(value)


def _as_typed_data(value: Any) -> Any:
    """Return a `data` argument as a config would name its sources, or else wrap it as rows."""
    from distquant.data import Texts, names_a_source

    is_mix = isinstance(value, list | tuple) and len(value) > 0 and all(map(names_a_source, value))
    if is_mix or names_a_source(value):
        return _as_typed(value)
    return Texts.of(value)
