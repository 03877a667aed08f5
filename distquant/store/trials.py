"""A trial is one plan on one model and calibration. Its score on each text is a file."""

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
FORMAT_VERSION = 3
ALWAYS_SHOWN = ("model", "data", "samples", "seed", "recipe", "smooth", "alpha", "rounding")
_DEFAULTS = {spec.name: spec.default for spec in fields(QuantizeConfig)} | {"export": ()}
_SAME_CALIBRATION = ("model", "revision", "dtype", "rotate", *sorted(CALIBRATION_OPTIONS))
_VERSION = re.compile(r" \(version -\d+\)$")

Options = dict[str, Any]  # by config key


@dataclass(frozen=True, kw_only=True)
class Trial(Score):
    """A score, with the plan behind it and its place in a table."""

    name: str
    options: Options  # as `shown_options` gives them
    settings: Options = field(default_factory=dict)  # the options that remake its plan
    plan: Plan | None = None  # None if it failed before it had one
    calibration: str | None = None  # a digest of its tokens, if the plan takes any
    arithmetic: int = 1
    run: str = "."  # the run folder with its statistics, from the folder that holds `trials/`
    order: list[int] = field(default_factory=list)  # its grid in the study, and its place in that
    points: list[str] = field(default_factory=list)  # those of any grid that this score serves
    # Its weights or its calibration text have changed since. This is found anew, and never stored.
    outdated: tuple[str, ...] = ()  # the options that name what has changed

    @property
    def quantized(self) -> bool:
        if self.plan is None:  # another tool's checkpoint, or a trial that failed
            return self.figures is not None and self.options["recipe"] != "float"
        return any(fmt.weight for fmt in self.plan.formats)

    @property
    def file(self) -> str:
        """Name it by all that its score depends on, so that no other score can replace it."""
        depends_on: list[object] = [self.text, self.weights, self.arithmetic]
        if self.files:
            depends_on.append(self.files)
        return f"{TRIALS}/{self.name}.{content_digest(depends_on)[:12]}.json"

    def with_score(self, score: Score) -> "Trial":
        return replace(self, **vars(score))

    def is_of(self, run: Run) -> bool:
        """Tell whether the run still holds the weights and the statistics behind this score."""
        if self.plan is None or run.model is None:
            return False
        return self.has_weights_of(run) and self.name == trial_name(run, self.plan)

    def has_weights_of(self, run: Run) -> bool:
        now = Provenance.of_run(run)
        # Version 1 recorded no fingerprint, and none has the rest but as a part of its name.
        then = replace(now, model=self.fingerprint or now.model, weights=self.weights)
        return not differences(then, now)

    def row(self) -> dict[str, Any]:
        """Return it as in results.json and results.csv."""
        figures = {f.name: getattr(self.figures, f.name, None) for f in fields(Figures)}
        figures["perplexity_stderr"] = perplexity_error(self.windows)
        named = {"trial": self.name, **self.options, "test_text": self.test}
        caveats = {
            "shared_calibration_rows": self.overlap.shared_rows if self.overlap else None,
            "outdated": " ".join(self.outdated) or None,
            "error": self.error,
        }
        return named | figures | caveats


def trial_name(run: Run, plan: Plan) -> str:
    """Hash the provenance, so that duplicates get one name."""
    made = Provenance.of_result(run, plan)
    model = [made.model, made.dtype, made.rotation]
    return f"{plan.name}-{content_digest([model, made.calibration or None, plan.to_json()])[:8]}"


def unscored(run: Run, plan: Plan, options: Options) -> Trial:
    made = Provenance.of_result(run, plan)
    return Trial(
        name=trial_name(run, plan),
        options=in_effect(options, plan),
        plan=plan,
        weights=made.weights,
        fingerprint=made.model,
        calibration=made.calibration or None,
        arithmetic=run.arithmetic_for(plan),
    )


def trial_of_result(run: Run, plan: Plan) -> Trial:
    """Describe one of a plain run's results as a trial."""
    result = run.result_named(plan)
    targets = run.results[result].targets if result else []
    options = run_options(run) | {"kv_cache": plan.kv_cache or "none", "export": targets}
    return unscored(run, plan, shown_options(options))


def shown_options(values: dict[str, Any], also: Any = ()) -> dict[str, Any]:
    """Those that are always shown, those of `also`, and any other that is not at its default."""
    others = (n for n, v in values.items() if _shown(v) != _shown(_DEFAULTS[n]))
    return {name: _shown(values.get(name)) for name in (*ALWAYS_SHOWN, *also, *others)}


def _shown(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return str(value) if isinstance(value, str) else value  # rows from Python go by their name
    return " ".join(str(DataSource(**each) if isinstance(each, dict) else each) for each in value)


def run_options(run: Run) -> dict[str, Any]:
    """What a run's trials have in common."""
    assert run.model is not None
    calibration = run.calibration.settings if run.calibration else {}
    return {"model": run.model.name, "rotate": run.model.rotated, **calibration}


def in_effect(options: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """A config may have left some options to the recipe, and the plan may need no text."""
    alpha = None if not plan.is_smoothed else "auto" if plan.alpha is None else plan.alpha
    own = {"recipe": plan.name, "smooth": plan.smooth, "alpha": alpha, "rounding": plan.rounding}
    uses_text = plan.needs_statistics or "auto" in str(options.get("keep_float")).lower()
    unused = () if uses_text else (name for name in options if name in CALIBRATION_OPTIONS)
    return options | own | dict.fromkeys(unused)


def save_trial(folder: Path, trial: Trial) -> None:
    content = asdict(trial) | {"plan": trial.plan and trial.plan.to_json()}
    del content["outdated"]
    stored = {"format_version": FORMAT_VERSION, "checksum": content_digest(content)}
    write_json(folder / trial.file, stored | {"trial": content})


def read_trial(path: Path) -> Trial | None:
    """None if it is damaged."""
    try:
        stored = read_json(path)
    except UserError:
        return None
    refuse_later_version(stored, FORMAT_VERSION, path)
    content = stored.get("trial")
    if not isinstance(content, dict) or stored.get("checksum") != content_digest(content):
        return None
    parsed = parse_score(content)
    parsed["plan"] = content["plan"] and Plan.from_json(content["plan"])
    return Trial(**parsed)


def trial_files(folder: Path) -> list[Path]:
    return sorted((folder / TRIALS).glob("[!.]*.json"))


def stored_trials(folder: Path) -> list[Trial]:
    """Read all the scores of a run or a sweep that are not damaged."""
    return [trial for trial in map(read_trial, trial_files(folder)) if trial]


def latest(trials: list[Trial]) -> list[Trial]:
    """One score for each trial and text. There are more if the weights or our rules changed."""
    by_age = sorted(trials, key=lambda t: (bool(t.figures), t.scored_at, bool(t.test)))
    newest = {(trial.name, trial.text): trial for trial in by_age}
    return [trial for trial in trials if newest[trial.name, trial.text] is trial]


def comparable(trials: list[Trial]) -> list[Trial]:
    """With the same options in each, and one name for each model and each text, wherever those
    lay when it was scored. Things that differ never share a name."""
    by_age = sorted(trials, key=lambda trial: trial.scored_at)
    models = {_model_of(t): t.options["model"] for t in by_age if t.weights}
    tests = {t.text: t.test for t in by_age if t.test}
    names = dict.fromkeys(name for trial in trials for name in trial.options)
    named = []
    for trial in trials:
        options = {name: trial.options.get(name, _shown(_DEFAULTS.get(name))) for name in names}
        options["model"] = models.get(_model_of(trial), options["model"])
        test = trial.text and tests.get(trial.text, f"text {trial.text[:6]}")
        options = in_effect(options, trial.plan) if trial.plan else options
        named.append(replace(trial, options=options | {"test": test}))
    # Weights in another type, or rotated, have another digest.
    _tell_apart(named, "model", ("dtype", "rotate"), lambda t: t.weights and _model_of(t))
    _tell_apart(named, "test", ("model",), lambda t: t.text)
    _tell_apart(named, "rounding", (), lambda t: t.plan and t.plan.method.digest)
    _tell_apart(named, "data", _SAME_CALIBRATION, lambda t: t.calibration)
    return [replace(trial, test=trial.options.pop("test")) for trial in named]


def _model_of(trial: Trial) -> str:
    return content_digest([trial.weights, trial.fingerprint])


def _tell_apart(
    trials: list[Trial], option: str, beside: Iterable[str], content: Callable[[Trial], Any]
) -> None:
    """Number the contents that one name has stood for, `beside` the same other options, as an
    edited file's does. The newest keeps the name, unless it is outdated too."""
    contents: dict[Any, list[Any]] = {}
    known = (trial for trial in trials if content(trial))
    for trial in sorted(known, key=lambda trial: (option in trial.outdated, -trial.scored_at)):
        name = trial.options.get(option)
        key = (name, *(trial.options.get(other) for other in beside))
        # A table that was marked before it was joined with others needs no second mark.
        lacks_mark = option in trial.outdated and not _VERSION.search(str(name))
        seen = contents.setdefault(key, [None] if lacks_mark else [])
        if content(trial) not in seen:
            seen.append(content(trial))
        if age := seen.index(content(trial)):
            trial.options[option] = f"{name} (version -{age})"
