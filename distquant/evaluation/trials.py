"""A trial: one plan on one model and calibration, with its scores. Each is a file in `trials/`."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from distquant.base.files import read_json, refuse_later_version, write_json
from distquant.errors import UserError
from distquant.quant.diagnosis import SiteDiagnosis
from distquant.quant.figures import Figures
from distquant.quant.plan import Plan
from distquant.store.run import Run, content_digest

FORMAT_VERSION = 1
TRIALS = "trials"


@dataclass(frozen=True, kw_only=True)
class Trial:
    name: str
    # By config key. `model`, `recipe`, `smooth` and `alpha` are always there.
    options: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)  # the options that remake its plan
    plan: Plan | None = None  # None if it failed before it had one
    run: str = "."  # the run folder with its statistics, from the folder that holds `trials/`
    text: str | None = None  # a digest of the scored windows
    weights: str | None = None  # a digest of the model's
    arithmetic: int = 1
    figures: Figures | None = None
    error: str | None = None
    blocks: list[dict[str, SiteDiagnosis]] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)  # of its scoring: see provenance.py

    @property
    def quantized(self) -> bool:
        if self.plan is None:  # another tool's checkpoint, or a trial that failed
            return self.figures is not None and self.options["recipe"] != "float"
        return any(fmt.weight for fmt in self.plan.formats)

    def row(self) -> dict[str, Any]:
        """As in results.json and results.csv."""
        figures = {f.name: getattr(self.figures, f.name, None) for f in fields(Figures)}
        return {"trial": self.name, **self.options, **figures, "error": self.error}


def trial_name(run: Run, plan: Plan) -> str:
    """A hash of all that the quantized model depends on, so that duplicates get one name."""
    assert run.model is not None
    model = [run.model.fingerprint, run.model.dtype, run.model.rotated]
    calibration = run.calibration.digest if run.calibration and plan.needs_statistics else None
    return f"{plan.name}-{content_digest([model, calibration, plan.to_json()])[:8]}"


def plan_options(plan: Plan) -> dict[str, Any]:
    """The options as they took effect, where a config may have left them to the recipe."""
    alpha = None if not plan.is_smoothed else "auto" if plan.alpha is None else plan.alpha
    return {"recipe": plan.name, "smooth": plan.smooth, "alpha": alpha, "rounding": plan.rounding}


def save_trial(folder: Path, trial: Trial) -> None:
    content = asdict(trial) | {"plan": trial.plan and trial.plan.to_json()}
    stored = {
        "format_version": FORMAT_VERSION,
        "checksum": content_digest(content),
        "trial": content,
    }
    write_json(folder / TRIALS / f"{trial.name}.json", stored)


def read_trial(folder: Path, name: str) -> Trial | None:
    """None if it was never saved, or is damaged."""
    try:
        stored = read_json(folder / TRIALS / f"{name}.json")
    except UserError:
        return None
    refuse_later_version(stored, FORMAT_VERSION, folder / TRIALS)
    content = stored.get("trial")
    if not isinstance(content, dict) or stored.get("checksum") != content_digest(content):
        return None
    parts: dict[str, Any] = {
        "plan": content["plan"] and Plan.from_json(content["plan"]),
        "figures": content["figures"] and Figures(**content["figures"]),
        "blocks": [
            {s: SiteDiagnosis(**d) for s, d in block.items()} for block in content["blocks"]
        ],
    }
    return Trial(**(content | parts))
