"""Every command's options. A field here is both a flag and a key of a YAML config."""

import math
from dataclasses import MISSING, dataclass, field, fields
from operator import mul
from statistics import fmean
from typing import Any, Literal

from distquant.base.paths import is_url
from distquant.config.groups import CALIBRATION_OPTIONS as CALIBRATION_OPTIONS
from distquant.config.groups import SECTIONS as SECTIONS
from distquant.config.groups import DataOptions as DataOptions
from distquant.config.groups import EvalText as EvalText
from distquant.config.groups import LayoutOptions as LayoutOptions
from distquant.config.groups import NumberOptions as NumberOptions
from distquant.config.groups import PluginOptions as PluginOptions
from distquant.config.groups import WorkerOptions as WorkerOptions
from distquant.config.groups import group as group
from distquant.config.options import (
    check_keys,
    choice,
    local_path,
    option,
    parse_options,
    parse_value,
    path_or_url,
    section,
    switch,
)
from distquant.config.values import TARGETS as TARGETS
from distquant.config.values import DataSource as DataSource
from distquant.config.values import parse_part, parse_positive, parse_target
from distquant.errors import UserError

_DTYPES = ("auto", "float32", "bfloat16", "float16")
MAX_TRIALS = 10_000
MAX_TEXTS = 100
MAX_SWEPT_SOURCES = 50_000  # over all of a sweep's trials
NOT_FOR_SWEEPS = ("max_kl", "json")


def _eval_text(given: dict[str, Any]) -> EvalText:
    return parse_options(EvalText, given, {})


def _max_kl() -> Any:
    return option(
        None, parse_positive, "X", "exit with 3 if the KL from the float model is greater"
    )


@dataclass(frozen=True, kw_only=True)
class QuantizeConfig(PluginOptions, DataOptions, NumberOptions, WorkerOptions, LayoutOptions):
    """Calibrate a model, quantize it and export it."""

    model: str = option(MISSING, path_or_url, "MODEL", "a hub id or a folder", positional=True)
    out: str = option(MISSING, path_or_url, "RUN", "the run folder")
    revision: str | None = option(None, str, "NAME", "a hub model's branch, tag or commit")
    export: tuple[str, ...] = option(
        ("hf",), parse_target, "TARGET[:RECIPE]", f"repeatable: {', '.join(TARGETS)}", repeated=True
    )
    rotate: bool = switch("fold a rotation into the residual stream first; unties the head")
    act_scales: str | None = option(
        None, local_path, "FILE", "SmoothQuant's .pt statistics, in place of calibration"
    )
    dtype: str = choice(
        "auto",
        _DTYPES,
        "type to compute in and to keep float tensors in; auto is the checkpoint's",
    )
    eval: EvalText | None = section(
        None, _eval_text, "repeatable: score each export on this text, as in data=test.jsonl"
    )
    max_kl: float | None = _max_kl()
    json: bool = switch("print one JSON object")
    dry_run: bool = switch("print what the job needs, and whether each export is possible")
    overwrite: bool = switch("replace work that distquant made there with other settings")
    trust_remote_code: bool = switch("allow the model repository's tokenizer code to run")


class PrepareConfig(QuantizeConfig):
    """Fetch the model and the data, so that the same `quantize` or `sweep` needs no network."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(PluginOptions):
    run: str = option(MISSING, path_or_url, "RUN", "a run folder", positional=True)
    model: str | None = option(
        None, path_or_url, "MODEL", "where the source model is now, if it moved"
    )
    trust_remote_code: bool = switch("allow the model repository's tokenizer code to run")


def _or_the_runs(name: str) -> Any:
    about = NumberOptions.__dataclass_fields__[name].metadata
    return field(default=None, metadata={**about, "help": f"{about['help']} (default: the run's)"})


@dataclass(frozen=True, kw_only=True)
class ExportConfig(RunOptions, NumberOptions, WorkerOptions, LayoutOptions):
    """Add a target or a recipe to a run, from its stored statistics."""

    # None stands for the run's own setting.
    alpha: float | Literal["auto"] | None = _or_the_runs("alpha")  # type: ignore[assignment]
    scales: str | None = _or_the_runs("scales")  # type: ignore[assignment]
    layers: tuple[str, ...] | None = _or_the_runs("layers")  # type: ignore[assignment]
    keep_float: tuple[str, ...] | None = _or_the_runs("keep_float")  # type: ignore[assignment]
    group_size: int | None = _or_the_runs("group_size")  # type: ignore[assignment]
    kv_cache: str | None = _or_the_runs("kv_cache")  # type: ignore[assignment]
    to: str = option("hf", parse_target, "TARGET[:RECIPE]", f"one of {', '.join(TARGETS)}")
    dtype: str = choice("auto", _DTYPES, "type to ship float tensors in; auto is the run's")
    trial: str | None = option(None, str.lower, "NAME|best", "which trial, if RUN is a sweep")
    test_text: str | None = option(
        None, str, "NAME", "part of the name of the text that `best` goes by (default: the first)"
    )
    out: str | None = option(None, path_or_url, "DIR", "default: RUN/exports/TARGET-RECIPE")
    overwrite: bool = switch("replace an export that was made with other settings")


def _grid(given: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    fixed = {"out", "dry_run", "overwrite", "eval", "max_kl", "json", "plugin"}
    fixed |= {*(spec.name for spec in fields(WorkerOptions))}
    specs = {spec.name: spec for spec in fields(QuantizeConfig)}
    check_keys(given, specs)
    grid = {}
    for name, values in given.items():
        if name in fixed:
            raise UserError(f"`{name}` changes no result, so it can't be in the grid. Move it out.")
        if values in ([], None) or (
            name == "model" and isinstance(values, list) and None in values
        ):
            raise UserError(f"`{name}` lacks a value in the grid. Give a list, such as [a, b].")
        spec, values = specs[name], values if isinstance(values, list) else [values]
        grid[str(name)] = tuple(spec.default if v is None else parse_value(spec, v) for v in values)
    return grid


@dataclass(frozen=True, kw_only=True)
class SweepConfig(QuantizeConfig):
    """Score a grid of settings, from one calibration wherever they can share it."""

    model: str = option("", path_or_url, "MODEL", "a hub id or a folder")
    export: tuple[str, ...] = option(
        (),
        parse_target,
        "TARGET[:RECIPE]",
        "score trials as this target rounds them",
        repeated=True,
    )
    grid: tuple[dict[str, tuple[Any, ...]], ...] = section(({},), _grid, repeated=True)
    eval: tuple[EvalText, ...] = section((EvalText(),), _eval_text, repeated=True)  # type: ignore[assignment]
    part: str | None = option(
        None, parse_part, "I/N", "do only that share of the calibrations, beside other jobs"
    )

    def __post_init__(self) -> None:
        if any(getattr(self, name) for name in NOT_FOR_SWEEPS):
            raise UserError(
                "A sweep has no gate, and writes results.json. Drop --max-kl and --json."
            )
        if not self.model and any("model" not in grid for grid in self.grid):
            raise UserError("The sweep has no model. Set `model` in the config, or in its grid.")
        exports = (each for grid in self.grid for each in grid.get("export", ()))
        if any(len(targets) > 1 for targets in (self.export, *exports)):
            raise UserError("A trial has one target. To compare several, list them in the grid.")
        if self.part and is_url(self.out):
            raise UserError("The parts of a sweep share a folder, so --out can't be a URL.")
        if len(self.eval) > MAX_TEXTS:
            raise UserError(f"`eval` has {len(self.eval):,} texts. Give {MAX_TEXTS} at most.")
        sizes = [math.prod(map(len, grid.values())) for grid in self.grid]
        if sum(sizes) > MAX_TRIALS:
            raise UserError(
                f"The grid has {sum(sizes):,} trials, and the limit is {MAX_TRIALS:,}. Split it."
            )
        mixes = (grid.get("data", (self.data,)) for grid in self.grid)
        each = (fmean(1 if isinstance(mix, str) else len(mix) for mix in own) for own in mixes)
        if (count := round(sum(map(mul, each, sizes)))) > MAX_SWEPT_SOURCES:
            raise UserError(
                f"The trials name {count:,} sources of data in all, and the limit is "
                f"{MAX_SWEPT_SOURCES:,}. Split the sweep, or put a mix's files in one folder."
            )


class PrepareSweepConfig(SweepConfig):
    """`prepare sweep ...`"""


@dataclass(frozen=True, kw_only=True)
class ReportConfig(RunOptions, WorkerOptions):
    """Write the tables, the charts and report.html for runs and sweeps."""

    others: tuple[str, ...] = option(
        (),
        local_path,
        "FOLDER",
        "more of them, to join with the first",
        positional=True,
        repeated=True,
    )
    out: str | None = option(
        None, local_path, "DIR", "default: RUN itself, or distquant-report for several"
    )


@dataclass(frozen=True, kw_only=True)
class EvalConfig(RunOptions, EvalText, WorkerOptions):
    """Score a run's quantized model, or anyone's checkpoints, against the float one."""

    others: tuple[str, ...] = option(
        (),
        path_or_url,
        "FOLDER",
        "more checkpoints, beside the first",
        positional=True,
        repeated=True,
    )
    reference: str | None = option(
        None, path_or_url, "MODEL", "the float model: RUN is then a quantized checkpoint of it"
    )
    dtype: str | None = choice(None, _DTYPES, "to compute checkpoints in (default: float32)")
    out: str | None = option(
        None, local_path, "DIR", "for checkpoints' report (default: distquant-eval, for several)"
    )
    max_kl: float | None = _max_kl()
    recipe: str | None = option(
        None, str.lower, "NAME", "which result or trials, if there are several"
    )
    json: bool = switch("print one JSON object")


@dataclass(frozen=True, kw_only=True)
class ConvertConfig(PluginOptions, LayoutOptions):
    """Convert between Hugging Face folders, Meta shards and layer chunks, with no calibration."""

    source: str = option(MISSING, path_or_url, "SOURCE", "a hub id or a folder", positional=True)
    to: str = choice(MISSING, ("hf", "meta", "meta-chunks"), "the format to write")
    out: str = option(MISSING, path_or_url, "DIR", "the folder to write")
    revision: str | None = option(None, str, "NAME", "a hub model's branch, tag or commit")
    dtype: str = choice("auto", _DTYPES, "auto is the source's")
    cache_dir: str | None = option(None, local_path, "DIR", "where hub downloads go")
    overwrite: bool = switch("replace an export that was made with other settings")


@dataclass(frozen=True, kw_only=True)
class InspectConfig:
    """List an output's tensors, with their types, scales and sizes."""

    path: str = option(
        MISSING, path_or_url, "PATH", "an export, a run or a tensor file", positional=True
    )
    json: bool = switch("print one JSON object")


@dataclass(frozen=True, kw_only=True)
class VerifyConfig(PluginOptions):
    """Read an export back, and check it against its checksums and its run."""

    run: str | None = option(None, path_or_url, "RUN", "the export's run, if it lies elsewhere")
    model: str | None = option(
        None, path_or_url, "MODEL", "a conversion's source, or a model that moved"
    )
    path: str = option(
        MISSING,
        path_or_url,
        "PATH",
        "an export, or a run or a sweep with its exports",
        positional=True,
    )
