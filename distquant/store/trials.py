"""Trials: their files, their names, and the options that tables show beside their scores.

A trial is one plan on one model and calibration. Its score on each text is a file in `trials/`.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from distquant.base.files import read_json, refuse_later_version, write_json
from distquant.base.paths import TRIALS
from distquant.config import CALIBRATION_OPTIONS, DataSource, QuantizeConfig
from distquant.errors import UserError
from distquant.quant.figures import Figures, perplexity_error
from distquant.quant.plan import Plan
from distquant.store.provenance import Provenance, differences
from distquant.store.run import Run, content_digest
from distquant.store.scores import Score, parse_score

# Version 1 had one file for each trial, with no windows. Version 2 never scored an export's files.
# Version 3 had no tasks, percentiles or positions.
FORMAT_VERSION = 4
ALWAYS_SHOWN = ("model", "data", "samples", "seed", "recipe", "smooth", "alpha", "rounding")
_DEFAULTS = {spec.name: spec.default for spec in fields(QuantizeConfig)} | {"export": ()}
# Trials that agree in these options have the same calibration, unless its text was edited.
_CALIBRATION_KEYS = ("model", "revision", "dtype", "rotate", *sorted(CALIBRATION_OPTIONS))
_VERSION_SUFFIX = re.compile(r" \(version -\d+\)$")

Options = dict[str, Any]  # The keys are those of a config.


@dataclass(frozen=True, kw_only=True)
class Trial(Score):
    """A score, with the plan behind it and its place in a table."""

    name: str
    options: Options  # Tables show these. See `shown_options`.
    settings: Options = field(default_factory=dict)  # These options make its plan again.
    plan: Plan | None = (
        None  # A trial that failed early has none, nor has a third-party checkpoint.
    )
    calibration: str | None = None  # This is a digest of the tokens, if the plan needs any.
    arithmetic: int = 1
    run: str = "."  # This is the path to its run, from the folder that holds `trials/`.
    order: list[int] = field(default_factory=list)  # It has its grid's number, then its own.
    points: list[str] = field(default_factory=list)  # It serves the grid points with these keys.
    # These options name weights or text that have changed since. The field is never stored.
    outdated: tuple[str, ...] = ()

    @property
    def quantized(self) -> bool:
        """Whether the scored model has any quantized weights."""
        if self.plan is None:
            return self.figures is not None and self.options["recipe"] != "float"
        return any(layer_format.weight for layer_format in self.plan.formats)

    @property
    def file(self) -> str:
        """The path of the trial's file. Its name covers all that the score depends on."""
        depends_on: list[object] = [self.text, self.weights, self.arithmetic]
        if self.files:
            depends_on.append(self.files)
        return f"{TRIALS}/{self.name}.{content_digest(depends_on)[:12]}.json"

    def with_score(self, score: Score) -> "Trial":
        """Return this trial with all the fields of `score` filled in."""
        return replace(self, **vars(score))

    def is_current_in(self, run: Run) -> bool:
        """Tell whether the run still holds the weights and the statistics behind this score."""
        if self.plan is None or run.model is None:
            return False
        return self.matches_weights_in(run) and self.name == trial_name(run, self.plan)

    def matches_weights_in(self, run: Run) -> bool:
        """Tell whether this score was taken against the float weights that the run now has."""
        current = Provenance.of_run(run)
        # Format version 1 recorded no fingerprint. The dtype and rotation are in the trial's name.
        scored = replace(current, model=self.fingerprint or current.model, weights=self.weights)
        return not differences(scored, current)

    def row(self) -> dict[str, Any]:
        """Return the trial as a row of results.json and results.csv."""
        if self.figures is None:
            figures = dict.fromkeys(spec.name for spec in fields(Figures))
        else:
            figures = asdict(self.figures)
        return {
            "trial": self.name,
            **self.options,
            "test_text": self.test,
            **figures,
            "perplexity_stderr": perplexity_error(self.windows),
            "shared_calibration_rows": self.overlap.shared_rows if self.overlap else None,
            "outdated": " ".join(self.outdated) or None,
            "error": self.error,
        }


def trial_name(run: Run, plan: Plan) -> str:
    """Name a trial by its recipe and a hash of its inputs, so that duplicates get one name."""
    provenance = Provenance.of_result(run, plan)
    model = [provenance.model, provenance.dtype, provenance.rotation]
    digest = content_digest([model, provenance.calibration or None, plan.to_json()])
    return f"{plan.name}-{digest[:8]}"


def unscored_trial(run: Run, plan: Plan, options: Options) -> Trial:
    """Return the trial of this plan on the run's model and calibration, with no score yet."""
    provenance = Provenance.of_result(run, plan)
    return Trial(
        name=trial_name(run, plan),
        options=options_in_effect(options, plan),
        plan=plan,
        weights=provenance.weights,
        fingerprint=provenance.model,
        calibration=provenance.calibration or None,
        arithmetic=run.result_arithmetic(plan),
    )


def trial_of_result(run: Run, plan: Plan) -> Trial:
    """Describe one of a plain run's results as a trial with no score yet."""
    result = run.result_named(plan)
    targets = run.results[result].targets if result else []
    options = run_options(run) | {"kv_cache": plan.kv_cache or "none", "export": targets}
    return unscored_trial(run, plan, shown_options(options))


def shown_options(values: Options, extra_names: Iterable[str] = ()) -> Options:
    """Choose the options for a table: the usual ones, `extra_names`, and any not at its default."""
    changed = [name for name in values if _as_cell(values[name]) != _as_cell(_DEFAULTS[name])]
    return {name: _as_cell(values.get(name)) for name in (*ALWAYS_SHOWN, *extra_names, *changed)}


def _as_cell(value: Any) -> Any:
    """Turn an option's value into a scalar for a table. A list is joined with spaces."""
    if isinstance(value, str):
        return str(value)  # Rows from Python are a subclass of `str`, of which only the name stays.
    if not isinstance(value, list | tuple):
        return value
    items = [DataSource(**item) if isinstance(item, dict) else item for item in value]
    return " ".join(str(item) for item in items)


def run_options(run: Run) -> Options:
    """Return the options that all of a run's trials share: its model and its data."""
    assert run.model is not None
    data_options = run.calibration.settings if run.calibration else {}
    return {"model": run.model.name, "rotate": run.model.rotated, **data_options}


def options_in_effect(options: Options, plan: Plan) -> Options:
    """Fill in the options that the recipe decided, and blank any unused data options."""
    alpha: float | str | None = None
    if plan.is_smoothed:
        alpha = "auto" if plan.alpha is None else plan.alpha
    options = options | {
        "recipe": plan.name,
        "smooth": plan.smooth,
        "alpha": alpha,
        "rounding": plan.rounding,
    }

    uses_text = plan.needs_statistics or "auto" in str(options.get("keep_float")).lower()
    if not uses_text:
        for name in options.keys() & CALIBRATION_OPTIONS:
            options[name] = None
    return options


def save_trial(folder: Path, trial: Trial) -> None:
    """Write a trial's file, with a checksum, into a run or a sweep."""
    content = asdict(trial)
    content["plan"] = trial.plan.to_json() if trial.plan else None
    del content["outdated"]
    stored = {
        "format_version": FORMAT_VERSION,
        "checksum": content_digest(content),
        "trial": content,
    }
    write_json(folder / trial.file, stored)


def read_trial(path: Path) -> Trial | None:
    """Read a trial's file. Return None if it is missing or damaged."""
    try:
        stored = read_json(path)
    except UserError:
        return None
    refuse_later_version(stored, FORMAT_VERSION, path)
    content = stored.get("trial")
    if not isinstance(content, dict) or stored.get("checksum") != content_digest(content):
        return None

    parsed = parse_score(content)
    if content["plan"]:
        parsed["plan"] = Plan.from_json(content["plan"])
    return Trial(**parsed)


def trial_files(folder: Path) -> list[Path]:
    """List the trial files of a run or a sweep, without those that are still being written."""
    return sorted((folder / TRIALS).glob("[!.]*.json"))


def stored_trials(folder: Path) -> list[Trial]:
    """Read all the trials of a run or a sweep, but for damaged ones."""
    trials = [read_trial(path) for path in trial_files(folder)]
    return [trial for trial in trials if trial is not None]


def newest_scores(trials: list[Trial]) -> list[Trial]:
    """Keep the newest score of each trial and text, in the given order. A score beats a failure.

    A trial has several scores on one text if the weights or our rules have changed.
    """
    worst_first = sorted(
        trials, key=lambda trial: (bool(trial.figures), trial.scored_at, bool(trial.test))
    )
    newest = {(trial.name, trial.text): trial for trial in worst_first}
    return [trial for trial in trials if newest[trial.name, trial.text] is trial]


def make_comparable(trials: list[Trial]) -> list[Trial]:
    """Prepare trials for one table: give all the same options, and each model and text one name.

    A model or a text that has moved goes by its newest name. If one name has stood for several
    contents, as an edited file's does, the older ones get a suffix such as `(version -1)`.
    """
    oldest_first = sorted(trials, key=lambda trial: trial.scored_at)
    model_names = {_model_id(t): t.options["model"] for t in oldest_first if t.weights}
    text_names = {trial.text: trial.test for trial in oldest_first if trial.test}
    defaults = {}
    for trial in trials:
        for name in trial.options:
            defaults[name] = _as_cell(_DEFAULTS.get(name))

    renamed = []
    for trial in trials:
        options = defaults | trial.options
        options["model"] = model_names.get(_model_id(trial), options["model"])
        if trial.plan:
            options = options_in_effect(options, trial.plan)
        # The text's name is an option for a moment, so that it is numbered like the others.
        options["test"] = None
        if trial.text:
            options["test"] = text_names.get(trial.text, f"text {trial.text[:6]}")
        renamed.append(replace(trial, options=options))

    # The same weights have another digest in another dtype, or rotated. That is no new version.
    _number_versions(renamed, "model", ("dtype", "rotate"), _model_id)
    _number_versions(renamed, "test", ("model",), lambda trial: trial.text)
    _number_versions(renamed, "rounding", (), _rounding_code_id)
    _number_versions(renamed, "data", _CALIBRATION_KEYS, lambda trial: trial.calibration)
    return [replace(trial, test=trial.options.pop("test")) for trial in renamed]


def _model_id(trial: Trial) -> str | None:
    """Identify the trial's float model by its content. Return None if that wasn't recorded."""
    return content_digest([trial.weights, trial.fingerprint]) if trial.weights else None


def _rounding_code_id(trial: Trial) -> str | None:
    """Return the digest of the code of a user's rounding method, if the trial used one."""
    return trial.plan.method.digest if trial.plan else None


def _number_versions(
    trials: list[Trial],
    option: str,
    context: Iterable[str],
    content_id: Callable[[Trial], str | None],
) -> None:
    """Append `(version -N)` to an option, in place, where one name stood for several contents.

    Only trials that agree in the `context` options are compared. The newest content keeps the plain
    name, unless it is outdated too.
    """
    identified = [trial for trial in trials if content_id(trial)]
    identified.sort(key=lambda trial: (option in trial.outdated, -trial.scored_at))

    versions_by_name: dict[tuple[Any, ...], list[str | None]] = {}
    for trial in identified:
        name = trial.options.get(option)
        key = (name, *(trial.options.get(other) for other in context))
        if key not in versions_by_name:
            # If even the newest score is outdated, None holds the place of today's content. But a
            # table that was marked before it was joined with others needs no second mark.
            needs_mark = option in trial.outdated and not _VERSION_SUFFIX.search(str(name))
            versions_by_name[key] = [None] if needs_mark else []

        versions = versions_by_name[key]
        if content_id(trial) not in versions:
            versions.append(content_id(trial))
        age = versions.index(content_id(trial))
        if age > 0:
            trial.options[option] = f"{name} (version -{age})"
