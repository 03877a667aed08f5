"""The Python interface, which docs/python.md describes.

Each command has a function, which takes that command's options as keyword arguments. Those override
a `config`: a YAML file, or a mapping of the same keys.
"""

from __future__ import annotations

import io
import json
import logging
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

from distquant import commands
from distquant import config as configs
from distquant.base import remote
from distquant.base.paths import LOADED_MODELS, is_url, statistics_file
from distquant.cli import output
from distquant.commands.locations import in_local_folders
from distquant.config.arguments import PREPARED, described_command, parse_request
from distquant.config.choosing import ChooseConfig
from distquant.config.files import key_name, read_config_file
from distquant.config.options import spelled_name
from distquant.errors import UserError
from distquant.model.families import FAMILIES, Corrections, Family
from distquant.quant.formats import InputFormat, LayerFormat, WeightFormat
from distquant.quant.numbers import ROUNDING_METHODS, RoundingMethod
from distquant.quant.plan import RECIPES, Recipe, Smoothing

if TYPE_CHECKING:
    from distquant.evaluation.runs import Scores
    from distquant.quant.statistics import SiteStatistics
    from distquant.store.decision import Candidate

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Config = PathLike | Mapping[str, Any] | None
# Data is a source as on the command line, a list of sources, or rows such as a `datasets.Dataset`.
Data = PathLike | Iterable[Any] | None
Model = Any  # A model is a hub id, a folder, a URL, or a loaded one of transformers or PEFT.
ConfigT = TypeVar("ConfigT")
T = TypeVar("T")


@dataclass(frozen=True)
class Output:
    """The folders that `quantize` or `export` wrote, with their summary and scores."""

    run: Path  # For a run at a URL, this is its local mirror.
    exports: list[Path]
    summary: str  # This is the text that the command prints.
    scores: Sequence[Scores] = ()  # Each exported model has one, if `eval` or a limit was given.


@dataclass(frozen=True, kw_only=True)
class Choice(Output):
    """What `choose` tried and took. Its `run` is the sweep's folder."""

    candidates: list[Candidate]
    chosen: Candidate | None
    nearest: Candidate | None  # If none was chosen, this one came nearest to the limits.


def quantize(
    model: Model = None,
    *,
    config: Config = None,
    data: Data = None,
    tokenizer: Any = None,
    **options: Any,
) -> Output:
    """Calibrate, quantize and export, as `distquant quantize` does."""
    options |= {"model": model, "data": data}
    return _run(configs.QuantizeConfig, config, options, tokenizer, _job_output)


def prepare(
    model: Model = None,
    *,
    command: str | None = None,
    config: Config = None,
    data: Data = None,
    tokenizer: Any = None,
    **options: Any,
) -> str:
    """Fetch all that a `command` with the same arguments needs, and return a summary.

    The command is `quantize`, `sweep` or `choose`. By default, the arguments tell which.
    """
    config = _config_keys(config)  # Rows in it may come from an iterator, which is read only once.
    command = command or described_command(config | options)
    if command not in PREPARED:
        raise UserError(f"`command` can't be {command!r}: choose one of {', '.join(PREPARED)}.")
    options |= {"model": model, "data": data}
    return _run(PREPARED[command], config, options, tokenizer, output.as_text)


def export(run: PathLike | None = None, *, config: Config = None, **options: Any) -> Output:
    """Add a target to a run, or export a sweep's `trial`, as `distquant export` does."""
    settings = _parse_config(configs.ExportConfig, config, options | {"run": run})
    return commands.run(settings, _job_output)


def evaluate(
    run: PathLike | None = None,
    *,
    config: Config = None,
    data: Data = None,
    tokenizer: Any = None,
    **options: Any,
) -> Any:
    """Score a run's quantized model against the float one, as `distquant eval` does.

    For a sweep, return a list with each trial's scores. With a `reference` model, `run` and
    `others` are quantized checkpoints of it, and the list has their scores.
    """
    options |= {"run": run, "data": data}
    return _run(configs.EvalConfig, config, options, tokenizer, _result, model_option="reference")


def sweep(
    config: Config = None, *, data: Data = None, tokenizer: Any = None, **options: Any
) -> list[dict[str, Any]]:
    """Run a grid of trials, as `distquant sweep` does, and return the rows of results.json."""
    return _run(configs.SweepConfig, config, options | {"data": data}, tokenizer, _sweep_rows)


def choose(
    model: Model = None,
    *,
    config: Config = None,
    data: Data = None,
    tokenizer: Any = None,
    **options: Any,
) -> Choice:
    """Export the best recipe that is within some limits, as `distquant choose` does."""
    options |= {"model": model, "data": data}
    return _run(ChooseConfig, config, options, tokenizer, _choice_output)


def report(
    run: PathLike | None = None, *others: PathLike, config: Config = None, **options: Any
) -> Path:
    """Write a report on runs and sweeps, as `distquant report` does, and return its page."""
    options = {"run": run, "others": others or None} | options
    return commands.run(_parse_config(configs.ReportConfig, config, options), _result)


def convert(source: PathLike | None = None, *, config: Config = None, **options: Any) -> Path:
    """Write a model in another layout, as `distquant convert` does, and return its folder."""
    settings = _parse_config(configs.ConvertConfig, config, options | {"source": source})
    return commands.run(settings, lambda _, outcome: outcome.result.folder)


def inspect(path: PathLike | None = None, *, config: Config = None, **options: Any) -> Any:
    """List an output's tensors, and return what `distquant inspect --json` prints."""
    settings = _parse_config(configs.InspectConfig, config, options | {"path": path})
    return json.loads(commands.run(replace(settings, json=True), output.render_outcome))


def verify(path: PathLike | None = None, *, config: Config = None, **options: Any) -> str:
    """Check an export, a run or a sweep, as `distquant verify` does, and say what holds."""
    settings = _parse_config(configs.VerifyConfig, config, options | {"path": path})
    return commands.run(settings, _result)


def submit(scheduler: str, command: str | Sequence[Any], **options: Any) -> int:
    """Run a command line as a `slurm` or a `ray` job, and return `distquant submit`'s exit status.

    `options` are the flags before `--`. True gives a flag alone, and a list repeats it.
    """
    from distquant import submission

    words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    flags = []
    for name, given in options.items():
        flag = f"--{name.replace('_', '-')}"
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                flags.append(flag)
            elif value is not None and value is not False:
                flags.append(f"{flag}={value}")

    # argparse prints a mistake and exits, which would end the caller's program.
    printed = io.StringIO()
    try:
        with redirect_stderr(printed):
            parsed, words, config = submission.parse([scheduler, *flags, "--", *words])
    except SystemExit:
        raise UserError(printed.getvalue().rpartition("error: ")[2].strip()) from None
    return int(parsed.submit(parsed, words, config))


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
    _check_name(name, ROUNDING_METHODS)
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
    _check_name(name, RECIPES)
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


def _check_name(name: str, registered: Iterable[str]) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise UserError(f"{name!r} must be a name of lower-case letters, digits, - and _.")
    # An option's value is found whether it is typed with `-` or with `_`.
    taken = spelled_name(name, registered)
    if taken not in (None, name):
        raise UserError(f"{name!r} can't be told from {taken!r}. Choose another name.")


def _run(
    kind: type,
    config: Config,
    options: dict[str, Any],
    tokenizer: Any,
    present: Callable[[Any, commands.Outcome], T],
    model_option: str = "model",
) -> T:
    """Run a command whose option `model_option` may be a loaded model, which is saved first."""
    model = options.get(model_option)
    if model is None or isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise UserError(f"`tokenizer` goes only with a `{model_option}` that is loaded.")
        return commands.run(_parse_config(kind, config, options), present)
    from distquant.commands.loaded import save_loaded_model

    # Saving takes long, so the other options are checked before it.
    settings: Any = _parse_config(kind, config, options | {model_option: "loaded"})
    is_dry_run = getattr(settings, "dry_run", False)
    if model_option == "model" and not is_dry_run:
        folder = save_loaded_model(model, tokenizer, _folder_for_models(settings))
        return commands.run(replace(settings, model=str(folder)), present)

    # No later command needs a reference, or the model of a dry run.
    if settings.cache_dir:
        Path(settings.cache_dir).mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="distquant-", dir=settings.cache_dir) as scratch:
        folder = save_loaded_model(model, tokenizer, Path(scratch), weights=not is_dry_run)
        return commands.run(replace(settings, **{model_option: str(folder)}), present)


def _folder_for_models(config: configs.QuantizeConfig) -> Path:
    """Return where a run's loaded model is kept: in `cache_dir`, or else beside the run."""
    if config.cache_dir:
        return Path(config.cache_dir) / LOADED_MODELS
    parent = Path.cwd() if is_url(config.out) else Path(config.out).resolve().parent
    return parent / LOADED_MODELS


def _result(config: Any, outcome: commands.Outcome) -> Any:
    return outcome.result


def _choice_output(config: ChooseConfig, outcome: commands.Outcome) -> Choice:
    """Present the outcome of `choose` as a `Choice`."""
    decision = outcome.result.decision
    job = outcome.result.job
    return Choice(
        run=remote.local_folder(config.out),
        exports=[written.folder for written in job.written] if job else [],
        summary=output.as_text(config, outcome),
        scores=outcome.scores,
        candidates=decision.candidates,
        chosen=decision.named(decision.chosen),
        nearest=decision.named(decision.nearest),
    )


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
    overrides = {key: value for key, value in _as_typed(options).items() if value is not None}
    return parse_request(kind, _config_keys(config), overrides)


def _config_keys(config: Config) -> dict[str, Any]:
    """Return the keys of a config, with their values as a file would hold them."""
    if isinstance(config, str | os.PathLike):
        return read_config_file(os.fspath(config))
    return _as_typed(config) if isinstance(config, Mapping) else {}


def _as_typed(value: Any, key: str = "", in_grid: bool = False) -> Any:
    """Turn the Python value of the option `key` into text, as a config file would hold it.

    The same code can then check the Python interface and the command line.
    """
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "save_pretrained"):
        raise UserError(
            f"`{key}` can't be a loaded {type(value).__name__} here. Only the argument `model` of "
            "quantize, prepare, sweep and choose takes a loaded model, or `reference` of evaluate."
        )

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
