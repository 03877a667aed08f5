"""A trial is one plan on one model and calibration. Its score on each text is a file."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from distquant.base.files import read_json, refuse_later_version, write_json
from distquant.config import CALIBRATION_OPTIONS, DataSource, QuantizeConfig
from distquant.errors import UserError
from distquant.quant.diagnosis import SiteDiagnosis
from distquant.quant.figures import Figures, WindowScore, perplexity_error
from distquant.quant.plan import Plan
from distquant.store.run import Run, content_digest

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # 1 had a file for each trial, and none of the fields from `test` on
TRIALS = "trials"
ALWAYS_SHOWN = ("model", "data", "samples", "seed", "recipe", "smooth", "alpha", "rounding")
_DEFAULTS = {spec.name: spec.default for spec in fields(QuantizeConfig)} | {"export": ()}

Options = dict[str, Any]  # by config key


@dataclass(frozen=True, kw_only=True)
class Trial:
    name: str
    options: Options  # as `shown_options` gives them
    settings: Options = field(default_factory=dict)  # the options that remake its plan
    plan: Plan | None = None  # None if it failed before it had one
    run: str = "."  # the run folder with its statistics, from the folder that holds `trials/`
    text: str | None = None  # a digest of the scored windows
    weights: str | None = None  # a digest of the model's
    arithmetic: int = 1
    figures: Figures | None = None
    error: str | None = None
    blocks: list[dict[str, SiteDiagnosis]] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)  # of its scoring: see provenance.py
    test: str | None = None  # the text's name
    windows: list[WindowScore] = field(default_factory=list)
    order: list[int] = field(default_factory=list)  # its grid in the study, and its place in that
    points: list[str] = field(default_factory=list)  # those of any grid that this score serves
    scored_at: float = 0.0
    fingerprint: str | None = None  # the model's, which covers its config
    calibration: str | None = None  # a digest of its tokens, if the plan takes any

    @property
    def quantized(self) -> bool:
        if self.plan is None:  # another tool's checkpoint, or a trial that failed
            return self.figures is not None and self.options["recipe"] != "float"
        return any(fmt.weight for fmt in self.plan.formats)

    @property
    def file(self) -> str:
        """Named by all that its score depends on, so that no other score can replace it."""
        depends_on = content_digest([self.text, self.weights, self.arithmetic])
        return f"{TRIALS}/{self.name}.{depends_on[:12]}.json"

    def row(self) -> dict[str, Any]:
        """As in results.json and results.csv."""
        figures = {f.name: getattr(self.figures, f.name, None) for f in fields(Figures)}
        figures["perplexity_stderr"] = perplexity_error(self.windows)
        named = {"trial": self.name, **self.options, "test_text": self.test}
        return named | figures | {"error": self.error}


def trial_name(run: Run, plan: Plan) -> str:
    """A hash of all that the quantized model depends on, so that duplicates get one name."""
    assert run.model is not None
    model = [run.model.fingerprint, run.model.dtype, run.model.rotated]
    calibration = run.calibration.digest if run.calibration and plan.needs_statistics else None
    return f"{plan.name}-{content_digest([model, calibration, plan.to_json()])[:8]}"


def unscored(run: Run, plan: Plan, options: Options) -> Trial:
    assert run.model is not None
    return Trial(
        name=trial_name(run, plan),
        options=in_effect(options, plan),
        plan=plan,
        weights=run.weights.digest if run.weights else None,
        fingerprint=run.model.fingerprint,
        calibration=run.calibration.digest if run.calibration and plan.needs_statistics else None,
    )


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
    parts: dict[str, Any] = {
        "plan": content["plan"] and Plan.from_json(content["plan"]),
        "figures": content["figures"] and Figures(**content["figures"]),
        "windows": [WindowScore(**window) for window in content.get("windows", ())],
        "blocks": [
            {s: SiteDiagnosis(**d) for s, d in block.items()} for block in content["blocks"]
        ],
    }
    return Trial(**(content | parts))


def trial_files(folder: Path) -> list[Path]:
    return sorted((folder / TRIALS).glob("[!.]*.json"))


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
    names, named = dict.fromkeys(name for trial in trials for name in trial.options), []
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
    _tell_apart(named, "data", (*names, "test"), lambda t: t.calibration)
    return [replace(trial, test=trial.options.pop("test")) for trial in named]


def _model_of(trial: Trial) -> str:
    return content_digest([trial.weights, trial.fingerprint])


def _tell_apart(
    trials: list[Trial], option: str, beside: Iterable[str], content: Callable[[Trial], Any]
) -> None:
    """Where one name, `beside` the same other options, has stood for several contents, as an
    edited file's does: the newest keeps it, and the others are numbered."""
    contents, keys = dict[Any, dict[Any, None]](), (option, *beside)
    for trial in sorted(filter(content, trials), key=lambda trial: -trial.scored_at):
        seen = contents.setdefault(tuple(map(trial.options.get, keys)), {})
        seen[content(trial)] = None
        if age := list(seen).index(content(trial)):
            trial.options[option] = f"{trial.options.get(option)} (version -{age})"
