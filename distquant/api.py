"""The Python interface. Each function is one command: it takes that command's YAML config, or a
mapping of the same keys, and keyword arguments that win over either."""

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
# A source as on the command line or a list of them; or rows, such as a `datasets.Dataset`.
Data = PathLike | Iterable[Any] | None
ConfigT = TypeVar("ConfigT")


@dataclass(frozen=True)
class Output:
    run: Path  # for a URL, its local mirror
    exports: list[Path]
    summary: str  # what the command prints
    scores: Sequence[Scores] = ()  # of each export, if `eval` or `max_kl` was given


def quantize(
    model: PathLike | None = None, *, config: Config = None, data: Data = None, **options: Any
) -> Output:
    """Calibrate, quantize and export, as `distquant quantize` does."""
    settings = _build(configs.QuantizeConfig, config, options | {"model": model, "data": data})
    return commands.run(settings, _output)


def export(run: PathLike | None = None, *, config: Config = None, **options: Any) -> Output:
    """Add a target to a run, or export a sweep's `trial`, as `distquant export` does."""
    settings = _build(configs.ExportConfig, config, options | {"run": run})
    return commands.run(settings, _output)


def evaluate(
    run: PathLike | None = None, *, config: Config = None, data: Data = None, **options: Any
) -> Any:
    """Score a run's result, as `distquant eval` does; or give a list of scores, for a sweep's
    trials or, with a `reference`, for the checkpoints `run` and `others`."""
    settings = _build(configs.EvalConfig, config, options | {"run": run, "data": data})
    return commands.run(settings, lambda _, outcome: outcome.result)


def sweep(config: Config = None, *, data: Data = None, **options: Any) -> list[dict[str, Any]]:
    """Run a grid of trials, as `distquant sweep` does. Returns the rows of results.json."""
    settings = _build(configs.SweepConfig, config, options | {"data": data})
    return commands.run(settings, _rows)


def read_statistics(run: PathLike, block: int) -> dict[str, SiteStatistics]:
    """What calibration saw at each of a block's inputs, before any smoothing. The number after the
    last block's gives the head's input."""
    from safetensors.torch import load_file

    from distquant.quant.statistics import Statistics
    from distquant.store.run import reading_run

    name = statistics_file(block)
    place = _build(configs.InspectConfig, None, {"path": run})
    with in_local_folders(place) as local, reading_run(Path(local.path)) as held:
        if held.lacks([name]):
            raise UserError(f"{run} has no intact statistics for block {block}.")
        return Statistics.from_tensors(load_file(held.folder / name), None).sites


def register_rounding(
    name: str, function: Callable[..., Any], *, needs_hessians: bool = False
) -> None:
    """Add a rounding method for this process. `function(weight, statistics, format)` returns the
    codes and their scales, and their zero points if the format has any. See docs/python.md."""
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
    """Add a recipe for this process, or replace a built-in one. A sweep can score any; targets
    take those that are stored as a built-in recipe is."""
    _check_name(name)
    RECIPES[name] = Recipe(LayerFormat(weights, inputs), smooth, rounding)


def register_family(model_type: str, *, like: str | None = "llama", **changes: Any) -> None:
    """For this process, give a family a known one's table, with some fields changed. With
    `like=None`, its layout is traced, and `changes` correct that."""
    if like is None:
        FAMILIES[model_type] = Corrections(
            **{key: (g,) if isinstance(g, str) else tuple(g) for key, g in changes.items()}
        )
        return
    base = FAMILIES.get(like)
    if not isinstance(base, Family):
        known = [name for name, family in FAMILIES.items() if isinstance(family, Family)]
        raise UserError(f"`like` can't be {like!r}: choose one of {', '.join(known)}.")
    FAMILIES[model_type] = replace(base, **changes, added=True)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
        raise UserError(f"{name!r} must be a name of lower-case letters, digits and dashes.")


def _output(config: Any, outcome: commands.Outcome) -> Output:
    summary = output.text(config, outcome)
    if getattr(config, "dry_run", False):
        return Output(remote.local_folder(config.out), [], summary)
    exports = [written.folder for written in outcome.result.written]
    return Output(outcome.result.run.folder, exports, summary, outcome.scores)


def _rows(config: configs.SweepConfig, outcome: commands.Outcome) -> list[dict[str, Any]]:
    if config.dry_run:
        log.info("%s", output.text(config, outcome))
        return []
    return [trial.row() for trial in outcome.result]


def _build(kind: type[ConfigT], config: Config, options: dict[str, Any]) -> ConfigT:
    given = _as_text(config) if isinstance(config, Mapping) else {}
    if isinstance(config, str | os.PathLike):
        given = read_config_file(os.fspath(config))
    overrides = {key: value for key, value in _as_text(options).items() if value is not None}
    return parse_request(kind, given, overrides)


def _as_text(value: Any, key: str = "", in_grid: bool = False) -> Any:
    """Values as a user would type them, so that both ways in are checked by the same code."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if key == "data" and not (in_grid and isinstance(value, list | tuple)):
        return _data(value)
    if isinstance(value, Mapping):
        return {key_name(k): _as_text(v, key_name(k), key == "grid") for k, v in value.items()}
    if isinstance(value, Iterable):
        return [_as_text(item, key) for item in value]
    return str(value)


def _data(value: Any) -> Any:
    """Sources as a config would list them, or else rows in hand."""
    from distquant.data import Texts, names_a_source

    if names_a_source(value):
        return _as_text(value)
    if isinstance(value, list | tuple) and value and all(map(names_a_source, value)):
        return _as_text(value)
    return Texts.of(value)
