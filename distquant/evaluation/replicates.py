"""Ranking trials by KL, and saying whether the best one's lead is more than noise.

Trials that differ only in their seed are replicates. They make one row of a table, and rank by
their mean.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import hypot, sqrt
from statistics import fmean, stdev

from distquant.config import CALIBRATION_OPTIONS
from distquant.quant.figures import Figures, WindowScore, error_over_windows, perplexity_error
from distquant.store.trials import Trial

_CLEAR_LEAD = 2.0  # A lead counts as real if it is over this many standard errors.
# Replicates agree in all the options of their model and calibration but the seed.
_SHARED_OPTIONS = ("model", "revision", "dtype", "rotate", *sorted(CALIBRATION_OPTIONS - {"seed"}))


@dataclass(frozen=True)
class Replicates:
    """Trials that differ only in their seed, all scored on one text. Each figure is their mean."""

    trials: list[Trial]

    @property
    def first(self) -> Trial:
        """The trial whose name and options stand for the row."""
        return self.trials[0]

    @property
    def figures_by_seed(self) -> list[Figures]:
        return [trial.figures for trial in self.trials if trial.figures is not None]

    @property
    def kl(self) -> float:
        return fmean(figures.kl for figures in self.figures_by_seed)

    @property
    def kl_p99(self) -> float | None:
        """The 99th percentile of the tokens' KLs, or None for an earlier release's scores."""
        percentiles = [figures.kl_p99 for figures in self.figures_by_seed]
        known = [percentile for percentile in percentiles if percentile is not None]
        return fmean(known) if len(known) == len(percentiles) else None

    @property
    def kl_by_position(self) -> dict[str, float]:
        """The KL in each range of positions. It is empty for an earlier release's scores."""
        by_seed = [trial.kl_by_position for trial in self.trials]
        if not all(by_seed):
            return {}
        return {span: fmean(kls[span] for kls in by_seed) for span in by_seed[0]}

    @property
    def perplexity(self) -> float:
        return fmean(figures.perplexity for figures in self.figures_by_seed)

    @property
    def float_perplexity(self) -> float:
        return fmean(figures.float_perplexity for figures in self.figures_by_seed)

    @property
    def top1_agreement(self) -> float:
        return fmean(figures.top1_agreement for figures in self.figures_by_seed)

    @property
    def size_bytes(self) -> float:
        return fmean(figures.size_bytes for figures in self.figures_by_seed)

    @property
    def kl_sd(self) -> float | None:
        """The standard deviation of the KL over seeds, or None for a single seed."""
        return _standard_deviation([figures.kl for figures in self.figures_by_seed])

    @property
    def perplexity_sd(self) -> float | None:
        return _standard_deviation([figures.perplexity for figures in self.figures_by_seed])

    @property
    def top1_agreement_sd(self) -> float | None:
        return _standard_deviation([figures.top1_agreement for figures in self.figures_by_seed])

    @property
    def windows(self) -> list[WindowScore]:
        """Each window's scores, averaged over seeds. Scores of format version 1 have no windows."""
        windows_by_seed = [trial.windows for trial in self.trials]
        return [_mean_window(window) for window in zip(*windows_by_seed, strict=False)]

    @property
    def kl_stderr(self) -> float | None:
        """The standard error of the mean KL over the text's windows."""
        windows = self.windows
        if windows:
            return error_over_windows([window.kl for window in windows], windows)
        return self.figures_by_seed[0].kl_stderr

    @property
    def perplexity_stderr(self) -> float | None:
        return perplexity_error(self.windows)


def _standard_deviation(values: list[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None


def _mean_window(scores: tuple[WindowScore, ...]) -> WindowScore:
    """Average the scores that several seeds got on one window."""
    return WindowScore(
        float_loss=fmean(score.float_loss for score in scores),
        loss=fmean(score.loss for score in scores),
        kl=fmean(score.kl for score in scores),
        agreement=fmean(score.agreement for score in scores),
        weight=scores[0].weight,
    )


def rank_trials(trials: list[Trial]) -> dict[tuple[str, str], list[Replicates]]:
    """Group the scored trials by (model, text), and rank each group's rows by KL, lowest first.

    Each KL is measured from that model's own float version, so models are never ranked together.
    Scores on tasks have a table of their own, and aren't ranked.
    """
    tables: dict[tuple[str, str], dict[Hashable, list[Trial]]] = {}
    for trial in trials:
        if trial.figures is None or trial.tasks:
            continue
        table = tables.setdefault((trial.options["model"], trial.test or ""), {})
        table.setdefault(_replicate_key(trial), []).append(trial)

    rankings = {}
    for model_and_text, table in tables.items():
        rows = [Replicates(replicates) for replicates in table.values()]
        rankings[model_and_text] = sorted(rows, key=lambda row: row.kl)
    return rankings


def _replicate_key(trial: Trial) -> Hashable:
    """Return a key that is equal for trials that differ only in their seed."""
    if trial.plan is None:
        return trial.name
    plan = trial.plan
    layer_choices = tuple(
        trial.options.get(name) for name in ("keep_float", "layers", "promote_to")
    )
    if any(layer_choices):
        # Layers that were chosen from measurements may differ between seeds.
        plan = replace(plan, float_layers=(), mix=())
    shared_options = tuple(trial.options.get(name) for name in _SHARED_OPTIONS)
    return plan, layer_choices, shared_options


def find_best_row(rows: list[Replicates]) -> Replicates | None:
    """Return the first of the ranked rows that is quantized and up to date, if there is one."""
    contenders = _contenders(rows)
    return contenders[0] if contenders else None


def _contenders(rows: list[Replicates]) -> list[Replicates]:
    """Leave out float rows, and rows whose weights or text have changed and can't be exported."""
    return [row for row in rows if row.first.quantized and not row.first.outdated]


def difference(row: Replicates, other: Replicates) -> tuple[float, float | None]:
    """Return the KL of `row` minus that of `other`, and the standard error of that difference.

    The error combines the noise of each row's seeds with that of the windows. Both rows were scored
    on the same windows, so those are compared in pairs.
    """
    errors = []
    for side in (row, other):
        if side.kl_sd is not None:
            errors.append(side.kl_sd / sqrt(len(side.trials)))
    window_error = _window_error(row, other)
    if window_error is not None:
        errors.append(window_error)
    return row.kl - other.kl, hypot(*errors) if errors else None


def _window_error(row: Replicates, other: Replicates) -> float | None:
    """Return the standard error, over windows, of the difference between two rows' KLs."""
    window_pairs = zip(row.windows, other.windows, strict=False)
    differences = [window.kl - other_window.kl for window, other_window in window_pairs]
    if differences:
        return error_over_windows(differences, row.windows)
    # Scores of format version 1 have no windows to pair, so their errors count as independent.
    if row.kl_stderr is None or other.kl_stderr is None:
        return None
    return hypot(row.kl_stderr, other.kl_stderr)


def verdict(rows: list[Replicates]) -> str:
    """Name the best of the ranked rows, and say whether its lead is more than noise."""
    contenders = _contenders(rows)
    if not contenders:
        return ""
    best = contenders[0]
    winner = f"The best is {best.first.name}"
    if len(best.trials) > 1:
        winner += f", by the mean of {len(best.trials)} seeds"
    if len(contenders) == 1:
        return f"{winner}."

    runner_up = contenders[1]
    lead, error = difference(runner_up, best)
    comparison = f"{winner}. Its KL is lower than that of {runner_up.first.name} by {lead:.2g}"
    if error is None:
        return f"{comparison}, which is from one window, and may be noise."
    judgement = "beyond" if lead > _CLEAR_LEAD * error else "within"
    return f"{comparison} ± {error:.2g}, which is {judgement} the noise."
