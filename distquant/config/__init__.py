"""The options of every command, as one frozen dataclass for each.

A field is at once a flag, a key of a YAML config and a keyword of the Python API. A class's
docstring is its command's description in `--help`.
"""

import math
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from distquant.base.paths import is_url
from distquant.config.groups import CACHE_DIR_HELP
from distquant.config.groups import CALIBRATION_OPTIONS as CALIBRATION_OPTIONS
from distquant.config.groups import DataOptions as DataOptions
from distquant.config.groups import EvalOptions as EvalOptions
from distquant.config.groups import EvalText as EvalText
from distquant.config.groups import GateOptions as GateOptions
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
from distquant.config.values import MAX_TEXTS as MAX_TEXTS
from distquant.config.values import TARGETS as TARGETS
from distquant.config.values import DataSource as DataSource
from distquant.config.values import parse_part, parse_target
from distquant.errors import UserError

MAX_TRIALS = 10_000
MAX_SWEPT_SOURCES = 50_000  # This counts the sources of all of a sweep's trials.
NOT_FOR_SWEEPS = (*(spec.name for spec in fields(GateOptions)), "json")

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_TARGET_NAMES = ", ".join(TARGETS)
# These options change no trial's result, so a grid may not vary them.
_NOT_FOR_GRIDS = {
    *("out", "dry_run", "overwrite", "eval", "plugin", *NOT_FOR_SWEEPS),
    *(spec.name for spec in fields(WorkerOptions)),
}

_MODEL_HELP = "the model to quantize: a hub id, a folder or a URL"
_REVISION_HELP = "use this branch, tag or commit of a hub model"
_JSON_HELP = "print the result as JSON"
_REMOTE_CODE_HELP = "let the tokenizer code in the model's repository run"
_OVERWRITE_EXPORT_HELP = "replace an export that was made with other settings"


def _parse_eval_options(keys: dict[str, Any]) -> EvalOptions:
    return parse_options(EvalOptions, keys, {})


def _parse_eval_text(keys: dict[str, Any]) -> EvalText:
    return parse_options(EvalText, keys, {})


@dataclass(frozen=True, kw_only=True)
class QuantizeConfig(
    PluginOptions, DataOptions, NumberOptions, GateOptions, WorkerOptions, LayoutOptions
):
    """Calibrate a model, quantize it and export it."""

    model: str = option(MISSING, path_or_url, "MODEL", _MODEL_HELP, positional=True)
    out: str = option(
        MISSING, path_or_url, "RUN", "the run folder, which will hold the statistics and exports"
    )
    revision: str | None = option(None, str, "NAME", _REVISION_HELP)
    export: tuple[str, ...] = option(
        ("hf",),
        parse_target,
        "TARGET[:RECIPE]",
        f"write the model for this target, which is one of {_TARGET_NAMES}; repeat for several",
        repeated=True,
    )
    rotate: bool = switch(
        "fold a rotation into the residual stream before quantizing, which unties the head"
    )
    act_scales: str | None = option(
        None, local_path, "FILE", "use SmoothQuant's .pt statistics in place of calibration"
    )
    dtype: str = choice(
        "auto",
        _DTYPES,
        "compute in this type, and keep float tensors in it; auto takes the checkpoint's type",
    )
    eval: EvalOptions | None = section(
        None,
        _parse_eval_options,
        "score each export on the texts and tasks that these options of `eval` choose, such as "
        "data=test.jsonl; repeat for each option",
    )
    json: bool = switch(_JSON_HELP)
    dry_run: bool = switch("print what the job would need and do, without running it")
    overwrite: bool = switch("replace work in the run folder that was made with other settings")
    trust_remote_code: bool = switch(_REMOTE_CODE_HELP)


class PrepareConfig(QuantizeConfig):
    """Fetch the model and the data, so that the same `quantize` or `sweep` needs no network."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(PluginOptions):
    """The options of every command that opens an existing run."""

    run: str = option(
        MISSING, path_or_url, "RUN", "the folder that `quantize` or `sweep` wrote", positional=True
    )
    model: str | None = option(
        None, path_or_url, "MODEL", "find the source model here, if it has moved since the run"
    )
    trust_remote_code: bool = switch(_REMOTE_CODE_HELP)


def _defaulting_to_the_run(name: str) -> Any:
    """Redeclare one of the `NumberOptions` with the default None, which keeps the run's setting."""
    metadata = dict(NumberOptions.__dataclass_fields__[name].metadata)
    metadata["help"] += " (default: the run's setting)"
    return field(default=None, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class ExportConfig(RunOptions, NumberOptions, WorkerOptions, LayoutOptions):
    """Export a run to another target or with another recipe, from its stored statistics."""

    alpha: float | Literal["auto"] | None = _defaulting_to_the_run("alpha")  # type: ignore[assignment]
    scales: str | None = _defaulting_to_the_run("scales")  # type: ignore[assignment]
    layers: tuple[str, ...] | None = _defaulting_to_the_run("layers")  # type: ignore[assignment]
    keep_float: tuple[str, ...] | None = _defaulting_to_the_run("keep_float")  # type: ignore[assignment]
    group_size: int | None = _defaulting_to_the_run("group_size")  # type: ignore[assignment]
    kv_cache: str | None = _defaulting_to_the_run("kv_cache")  # type: ignore[assignment]
    to: str = option(
        "hf",
        parse_target,
        "TARGET[:RECIPE]",
        f"write the model for this target, which is one of {_TARGET_NAMES}",
    )
    dtype: str = choice(
        "auto", _DTYPES, "store the float tensors in this type; auto takes the run's type"
    )
    trial: str | None = option(
        None, str.lower, "NAME|best", "export this trial, if the folder is a sweep"
    )
    test_text: str | None = option(
        None,
        str,
        "NAME",
        "choose the best trial by the test text whose name contains NAME (default: the first text)",
    )
    out: str | None = option(
        None, path_or_url, "DIR", "write the export here (default: RUN/exports/TARGET-RECIPE)"
    )
    overwrite: bool = switch(_OVERWRITE_EXPORT_HELP)


def _parse_grid(keys: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Parse one of a sweep's grids into the values to try for each option.

    A null among an option's values stands for that option's default.
    """
    specs = {spec.name: spec for spec in fields(QuantizeConfig)}
    check_keys(keys, specs)

    grid = {}
    for name, given in keys.items():
        if name in _NOT_FOR_GRIDS:
            raise UserError(f"`{name}` changes no result, so it can't be in the grid. Move it out.")
        values = given if isinstance(given, list) else [given]
        has_null_model = name == "model" and None in values  # The model has no default.
        if given in ([], None) or has_null_model:
            raise UserError(f"`{name}` lacks a value in the grid. Give a list, such as [a, b].")

        spec = specs[name]
        grid[str(name)] = tuple(
            spec.default if value is None else parse_value(spec, value) for value in values
        )
    return grid


@dataclass(frozen=True, kw_only=True)
class SweepConfig(QuantizeConfig):
    """Score a grid of settings, from one calibration wherever they can share it."""

    model: str = option("", path_or_url, "MODEL", _MODEL_HELP)
    export: tuple[str, ...] = option(
        (),
        parse_target,
        "TARGET[:RECIPE]",
        "score the trials as this target would quantize them",
        repeated=True,
    )
    grid: tuple[dict[str, tuple[Any, ...]], ...] = section(({},), _parse_grid, repeated=True)
    eval: tuple[EvalText, ...] = section((EvalText(),), _parse_eval_text, repeated=True)  # type: ignore[assignment]
    part: str | None = option(
        None, parse_part, "I/N", "do only part I of N of the calibrations, beside other jobs"
    )

    def __post_init__(self) -> None:
        if any(getattr(self, name) for name in NOT_FOR_SWEEPS):
            raise UserError(
                "A sweep has no gate, and writes results.json. Drop its limits and --json."
            )
        if not self.model and any("model" not in grid for grid in self.grid):
            raise UserError("The sweep has no model. Set `model` in the config, or in its grid.")

        exports = [self.export]
        for grid in self.grid:
            exports += grid.get("export", ())
        if any(len(targets) > 1 for targets in exports):
            raise UserError("A trial has one target. To compare several, list them in the grid.")
        if self.part and is_url(self.out):
            raise UserError("The parts of a sweep share a folder, so --out can't be a URL.")
        self._check_size()

    def _check_size(self) -> None:
        """Refuse a sweep with too many test texts, trials or sources of data."""
        if len(self.eval) > MAX_TEXTS:
            raise UserError(f"`eval` has {len(self.eval):,} texts. Give {MAX_TEXTS} at most.")

        trial_count = 0
        source_count = 0
        for grid in self.grid:
            trials = math.prod(len(values) for values in grid.values())
            mixes = grid.get("data", (self.data,))
            sources = sum(1 if isinstance(mix, str) else len(mix) for mix in mixes)
            trials_per_mix = trials // len(mixes)
            trial_count += trials
            source_count += sources * trials_per_mix

        if trial_count > MAX_TRIALS:
            raise UserError(
                f"The grid has {trial_count:,} trials, and the limit is {MAX_TRIALS:,}. Split it."
            )
        if source_count > MAX_SWEPT_SOURCES:
            raise UserError(
                f"The trials name {source_count:,} sources of data in all, and the limit is "
                f"{MAX_SWEPT_SOURCES:,}. Split the sweep, or put a mix's files in one folder."
            )


class PrepareSweepConfig(SweepConfig):
    """Fetch the models and the data, so that the same `sweep` needs no network."""


@dataclass(frozen=True, kw_only=True)
class ReportConfig(RunOptions, WorkerOptions):
    """Write the tables, the charts and report.html for runs and sweeps."""

    others: tuple[str, ...] = option(
        (),
        local_path,
        "FOLDER",
        "more runs or sweeps, to include in the same report",
        positional=True,
        repeated=True,
    )
    out: str | None = option(
        None,
        local_path,
        "DIR",
        "write the report here (default: the run folder, or distquant-report for several folders)",
    )


@dataclass(frozen=True, kw_only=True)
class EvalConfig(RunOptions, EvalOptions, GateOptions, WorkerOptions):
    """Score a run's quantized model, or any tool's checkpoints, against the float model."""

    others: tuple[str, ...] = option(
        (),
        path_or_url,
        "FOLDER",
        "more quantized checkpoints, to compare with the first; these need --reference",
        positional=True,
        repeated=True,
    )
    reference: str | None = option(
        None,
        path_or_url,
        "MODEL",
        "take RUN as a quantized checkpoint from any tool, and score it against this float model",
    )
    dtype: str | None = choice(
        None, _DTYPES, "with --reference, compute in this type (default: float32)"
    )
    out: str | None = option(
        None,
        local_path,
        "DIR",
        "with --reference, write a report here (default: distquant-eval, for several checkpoints)",
    )
    recipe: str | None = option(
        None, str.lower, "NAME", "score this recipe or export, if the folder holds several"
    )
    json: bool = switch(_JSON_HELP)


@dataclass(frozen=True, kw_only=True)
class ConvertConfig(PluginOptions, LayoutOptions):
    """Convert between Hugging Face folders, Meta shards and layer chunks, with no calibration."""

    source: str = option(
        MISSING,
        path_or_url,
        "SOURCE",
        "the model to convert: a hub id, a folder or a URL",
        positional=True,
    )
    to: str = choice(MISSING, ("hf", "meta", "meta-chunks"), "write the model in this format")
    out: str = option(MISSING, path_or_url, "DIR", "write the converted model here")
    revision: str | None = option(None, str, "NAME", _REVISION_HELP)
    dtype: str = choice(
        "auto", _DTYPES, "store the tensors in this type; auto takes the source's type"
    )
    cache_dir: str | None = option(None, local_path, "DIR", CACHE_DIR_HELP)
    overwrite: bool = switch(_OVERWRITE_EXPORT_HELP)


@dataclass(frozen=True, kw_only=True)
class InspectConfig:
    """List an output's tensors, with their types, scales and sizes."""

    path: str = option(
        MISSING, path_or_url, "PATH", "the export, run or tensor file to list", positional=True
    )
    json: bool = switch(_JSON_HELP)


@dataclass(frozen=True, kw_only=True)
class VerifyConfig(PluginOptions):
    """Read an export back, and check it against its checksums and its run."""

    run: str | None = option(
        None, path_or_url, "RUN", "compare the export with this run, if it lies outside its run"
    )
    model: str | None = option(
        None,
        path_or_url,
        "MODEL",
        "find the source model here, for a conversion or for a run whose model has moved",
    )
    path: str = option(
        MISSING,
        path_or_url,
        "PATH",
        "the export to check, or a run or a sweep to check with all its exports",
        positional=True,
    )
