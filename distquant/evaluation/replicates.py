"""Trials that differ only in their seed are replicates. They make one row, and rank by its mean."""

from dataclasses import dataclass, replace
from math import hypot, sqrt
from statistics import fmean, stdev
from typing import Any

from distquant.config import CALIBRATION_OPTIONS
from distquant.quant.figures import WindowScore, mean_and_error, perplexity_error
from distquant.store.trials import Trial

_CLEAR_LEAD = 2.0  # standard errors
_OF_THE_RUN = ("model", "revision", "dtype", "rotate", *sorted({*CALIBRATION_OPTIONS} - {"seed"}))


@dataclass(frozen=True)
class Replicates:
    trials: list[Trial]  # all scored, on one text

    @property
    def first(self) -> Trial:
        return self.trials[0]

    def mean(self, figure: str) -> float:
        return fmean(getattr(trial.figures, figure) for trial in self.trials)

    def spread(self, figure: str) -> float | None:
        """The standard deviation over seeds."""
        return stdev(getattr(t.figures, figure) for t in self.trials) if self.trials[1:] else None

    @property
    def windows(self) -> list[WindowScore]:
        """Each one's mean over seeds. A score of format version 1 has none."""
        by_window = zip(*(trial.windows for trial in self.trials), strict=False)
        scores = (zip(*(vars(each).values() for each in own), strict=True) for own in by_window)
        return [WindowScore(*map(fmean, own)) for own in scores]

    @property
    def kl_stderr(self) -> float | None:
        if windows := self.windows:
            return mean_and_error([window.kl for window in windows])[1]
        return self.first.figures.kl_stderr if self.first.figures else None

    @property
    def perplexity_stderr(self) -> float | None:
        return perplexity_error(self.windows)


def ranked(trials: list[Trial]) -> dict[tuple[str, str], list[Replicates]]:
    """By model and text, with the lowest mean KL first. Each KL is from the model's own float
    version, so models are never ranked together."""
    groups: dict[tuple[str, str], dict[Any, list[Trial]]] = {}
    for trial in (trial for trial in trials if trial.figures):
        own = groups.setdefault((trial.options["model"], trial.test or ""), {})
        own.setdefault(_without_seed(trial), []).append(trial)
    return {
        place: sorted(map(Replicates, own.values()), key=lambda row: row.mean("kl"))
        for place, own in groups.items()
    }


def best_of(rows: list[Replicates]) -> Replicates | None:
    return next(iter(_contenders(rows)), None)


def _contenders(rows: list[Replicates]) -> list[Replicates]:
    """A trial whose weights or text have been replaced can't be exported, so it is never best."""
    return [row for row in rows if row.first.quantized and not row.first.outdated]


def difference(row: Replicates, other: Replicates) -> tuple[float, float | None]:
    """In KL, with its standard error. Both saw the same windows, so those are paired. The seeds'
    noise adds to that."""
    pairs = [a.kl - b.kl for a, b in zip(row.windows, other.windows, strict=False)]
    error = mean_and_error(pairs)[1] if pairs else None
    if not pairs and row.kl_stderr is not None and other.kl_stderr is not None:
        error = hypot(row.kl_stderr, other.kl_stderr)
    seeds = [sd / sqrt(len(r.trials)) for r in (row, other) if (sd := r.spread("kl")) is not None]
    errors = seeds if error is None else [*seeds, error]
    return row.mean("kl") - other.mean("kl"), hypot(*filter(None, errors)) if errors else None


def verdict(rows: list[Replicates]) -> str:
    """On the best of the ranked `rows`, and whether its lead is more than noise."""
    rows = _contenders(rows)
    if not rows:
        return ""
    best, *others = rows
    seeds = f", by the mean of {len(best.trials)} seeds" if len(best.trials) > 1 else ""
    if not others:
        return f"The best is {best.first.name}{seeds}."
    lead, error = difference(others[0], best)
    told = f"The best is {best.first.name}{seeds}. Its lead over {others[0].first.name}, {lead:.2g}"
    if error is None:
        return f"{told}, is from one window, and may be noise."
    clear = lead > _CLEAR_LEAD * error
    return f"{told} ± {error:.2g}, is {'beyond' if clear else 'within'} the noise."


def _without_seed(trial: Trial) -> Any:
    if trial.plan is None:
        return trial.name
    # Layers that were chosen by their scores may differ between seeds.
    choices = tuple(trial.options.get(name) for name in ("keep_float", "layers", "promote_to"))
    plan = replace(trial.plan, float_layers=(), mix=()) if any(choices) else trial.plan
    return plan, choices, tuple(trial.options.get(name) for name in _OF_THE_RUN)
