"""Every option of every command. A field here is both a flag and a key of a YAML config."""

import math
from dataclasses import MISSING, dataclass, field, fields
from operator import mul
from statistics import fmean
from typing import Any, Literal, TypeVar

from distquant.base.remote import is_url
from distquant.config.options import (
    check_keys,
    choice,
    integer,
    local_path,
    option,
    parse_options,
    parse_value,
    path_or_url,
    section,
    switch,
)
from distquant.config.plugins import parse_plugin
from distquant.config.values import TARGETS as TARGETS
from distquant.config.values import DataSource as DataSource
from distquant.config.values import (
    data_option,
    parse_alpha,
    parse_bits,
    parse_layers,
    parse_part,
    parse_positive,
    parse_seconds,
    parse_size,
    parse_target,
    ray_address,
)
from distquant.errors import UserError
from distquant.quant.formats import GROUP_SIZE
from distquant.quant.numbers import ROUNDING_METHODS
from distquant.quant.plan import RECIPES, Smoothing

GroupT = TypeVar("GroupT")

_BITS_HELP = "mediapipe and mediapipe-bins: bits of"
_DTYPES = ("auto", "float32", "bfloat16", "float16")
_MILLION = 1_000_000
MAX_TRIALS = 10_000
MAX_TEXTS = 100
MAX_SWEPT_SOURCES = 50_000  # over all of a sweep's trials


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    data: str | tuple[DataSource, ...] = data_option("cnn_dailymail")
    split: str | None = option(None, str, "NAME", "split of a hub data set or a folder")
    data_config: str | None = option(None, str, "NAME", "configuration of a hub data set")
    column: str | None = option(None, str, "NAME", "column of the text, the chats or the token ids")
    samples: int = option(512, integer(1, _MILLION), "N", "non-blank rows to calibrate on")
    seq_len: int = option(512, integer(2, _MILLION), "N", "tokens in a sample, at most")
    pack: bool = switch("fill each sample with as many rows as it takes; scoring always does")
    batch_size: int | None = option(
        None, integer(1, _MILLION), "N", "samples in a micro-batch (default: from the model)"
    )
    seed: int | None = option(None, integer(0, 2**32 - 1), "N", "shuffle the rows first")
    cache_dir: str | None = option(None, local_path, "DIR", "where hub downloads go")


CALIBRATION_OPTIONS = frozenset({"act_scales", *(spec.name for spec in fields(DataOptions))})


@dataclass(frozen=True, kw_only=True)
class PluginOptions:
    plugin: tuple[str, ...] = option(
        (),
        parse_plugin,
        "MODULE|FILE",
        "repeatable: Python code that registers recipes, rounding methods or families",
        repeated=True,
    )


@dataclass(frozen=True, kw_only=True)
class NumberOptions:
    recipe: str | None = choice(None, RECIPES, "number formats (default: the target's own)")
    smooth: Smoothing | None = choice(
        None, ("all", "norms", "none"), "sites that SmoothQuant treats (default: the recipe's)"
    )
    alpha: float | Literal["auto"] = option(
        "auto", parse_alpha, "auto|A", "smoothing strength; auto chooses it for each site"
    )
    rounding: str | None = choice(
        None,
        ROUNDING_METHODS,
        "gptq needs a pass of its own, and best a backward one (default: the recipe's)",
    )
    scales: str = choice(
        "auto",
        ("auto", "positive", "max"),
        "4-bit groups' scales: searched; searched and never negative; or from the largest weight",
    )
    layers: tuple[str, ...] = option(
        (),
        parse_layers,
        "PATTERN=RECIPE",
        "repeatable: give some layers another recipe, or none",
        repeated=True,
        whole=True,
    )
    promote_to: str | None = choice(
        None, RECIPES, "for the layers that gain most, within --max-size"
    )
    max_size: int | None = option(
        None,
        parse_size,
        "SIZE",
        "of the export, such as 4.5GB: for --promote-to, or for --trial best",
    )
    keep_float: tuple[str, ...] = option(
        (),
        str,
        "PATTERN|auto:N",
        "repeatable: layers to spare, the N most harmed, or none",
        repeated=True,
    )
    group_size: int = option(
        GROUP_SIZE, integer(16, 4096), "N", "w4, w3, w2: weights that share a scale"
    )
    kv_cache: str = choice("none", ("fp8", "int8", "none"), "add calibrated K and V scales")


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    workers: int | None = option(
        None, integer(1, 4096), "N", "default: one per GPU, or one without GPUs"
    )
    device: str = choice("auto", ("auto", "cpu", "cuda"), "what the workers compute on")
    ray: str | None = option(
        None, ray_address, "ADDRESS", "use this Ray cluster, not a private one"
    )
    gpus_per_worker: int = option(1, integer(1, 64), "N", "for a block that one GPU can't hold")
    span: int | None = option(
        None, integer(1, 1000), "N", "blocks that a worker takes at once (default: from its memory)"
    )
    resource_timeout: int = option(600, integer(1, _MILLION), "SECONDS", "to wait for workers")
    checkpoint_every: float | None = option(
        None, parse_seconds, "SECONDS", "between snapshots (default: from their size, 30 at least)"
    )


@dataclass(frozen=True, kw_only=True)
class LayoutOptions:
    tp: int = option(1, integer(1, 1024), "N", "tensorrt-llm: tensor-parallel ranks")
    pp: int = option(1, integer(1, 1024), "N", "tensorrt-llm: pipeline stages")
    pth: bool = switch("npz: also write the whole-model .pth that AMD's runtime loads")
    shards: int = option(1, integer(1, 100), "N", "meta: model-parallel shards")
    meta_layout: str = choice(
        "auto", ("auto", "llama2", "llama3"), "meta: which of Meta's code bases will load it"
    )
    chunk_size: int = option(5, integer(1, 1024), "N", "meta-chunks: layers in a file")
    context_length: int | None = option(
        None, integer(16, _MILLION), "N", "mediapipe: tokens in the KV cache"
    )
    attention_bits: int | None = option(None, parse_bits, "4|8", f"{_BITS_HELP} attention weights")
    feed_forward_bits: int | None = option(
        None, parse_bits, "4|8", f"{_BITS_HELP} feed-forward weights"
    )
    embedding_bits: int | None = option(
        None, parse_bits, "4|8", f"{_BITS_HELP} the embedding and head"
    )
    backend: str = choice("cpu", ("cpu", "gpu"), "mediapipe-bins: the device that will run it")
    asymmetric: bool = switch("mediapipe-bins: round with zero points")


SECTIONS = {
    DataOptions: "data",
    NumberOptions: "numbers",
    WorkerOptions: "workers",
    LayoutOptions: "layout",
}


@dataclass(frozen=True, kw_only=True)
class EvalText(DataOptions):
    data: str | tuple[DataSource, ...] = data_option("wikitext")
    samples: int = option(64, integer(1, _MILLION), "N", "windows to score")
    seq_len: int = option(512, integer(2, _MILLION), "N", "tokens in a window")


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
    eval: EvalText | None = section(None, _eval_text)  # each export is then scored on it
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
        if self.max_kl or self.json:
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


def group(config: Any, kind: type[GroupT]) -> GroupT:
    """One group of a command's options, on its own."""
    return kind(**{f.name: getattr(config, f.name) for f in fields(kind)})  # type: ignore[arg-type]
