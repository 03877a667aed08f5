"""Charts of one model's KL, against alpha and against size."""

from collections.abc import Callable
from xml.etree.ElementTree import Element

from rich.filesize import decimal

from distquant.evaluation.report.chart import (
    COLOURS,
    Axis,
    Chart,
    Value,
    colour,
    linear_ticks,
    log_ticks,
)
from distquant.evaluation.report.markup import tag
from distquant.evaluation.report.tables import kl_text, settings, varied_options
from distquant.evaluation.trials import Trial
from distquant.quant.figures import Figures

Scored = list[tuple[Trial, Figures]]  # lowest KL first

# A smaller KL is only floating-point noise, and would stretch a log scale over empty decades.
_NEGLIGIBLE = 1e-7
_ZERO = "≈ 0"


def accuracy_charts(scored: Scored, best: Trial | None, varied: list[str]) -> list[Element]:
    by_alpha = [
        _against_alpha(recipe, members, best, varied)
        for recipe, members in _grouped(scored, lambda trial: trial.options["recipe"]).items()
        if any(trial.options["alpha"] is not None for trial, _ in members)
    ]
    return [*by_alpha, _against_size(scored, best, varied)]


def _against_alpha(recipe: str, scored: Scored, best: Trial | None, varied: list[str]) -> Element:
    """A line joins the trials that differ in a fixed alpha alone."""
    alphas = [trial.options["alpha"] for trial, _ in scored]
    before, after = ("none",) * (None in alphas), ("auto",) * ("auto" in alphas)
    x = Axis("alpha", linear_ticks(0, 1), before=before, after=after)
    chart = Chart(f"KL against alpha: {recipe}", x, _kl_axis(scored))
    others = [n for n in varied_options([t for t, _ in scored]) if n not in ("recipe", "alpha")]
    lines = _grouped(scored, lambda trial: settings(trial, others) or recipe)
    # The best line is drawn last, so that it lies on top.
    for number, members in reversed(list(enumerate(lines.values()))):
        points = [(trial.options["alpha"], figures.kl) for trial, figures in members]
        fixed = sorted(point for point in points if point[0] not in (None, "auto"))
        if len(fixed) > 1:
            path = chart.path([(alpha, _placed(chart, kl)) for alpha, kl in fixed])
            chart.marks.append(tag("path", d=path, class_=f"line {colour(number)}"))
        for trial, figures in members:
            alpha = "none" if trial.options["alpha"] is None else trial.options["alpha"]
            _mark(chart, alpha, trial, figures, varied, colour(number), trial is best)
    return chart.figure(_legend(lines, best))


def _against_size(scored: Scored, best: Trial | None, varied: list[str]) -> Element:
    sizes = [figures.size_bytes for _, figures in scored]
    unit, scale = ("GB", 1e9) if max(sizes) >= 1e9 else ("MB", 1e6)
    ticks = linear_ticks(0.95 * min(sizes) / scale, 1.05 * max(sizes) / scale)
    chart = Chart("KL against size", Axis(f"size in {unit}", ticks), _kl_axis(scored))
    recipes = _grouped(scored, lambda trial: trial.options["recipe"])
    for trial, figures in reversed(scored):
        kind = colour(list(recipes).index(trial.options["recipe"]))
        _mark(chart, figures.size_bytes / scale, trial, figures, varied, kind, trial is best)
    return chart.figure(_legend(recipes, best))


def _grouped(scored: Scored, key: Callable[[Trial], str]) -> dict[str, Scored]:
    groups: dict[str, Scored] = {}
    for trial, figures in scored:
        groups.setdefault(key(trial), []).append((trial, figures))
    return groups


def _kl_axis(scored: Scored) -> Axis:
    visible = [figures for _, figures in scored if figures.kl >= _NEGLIGIBLE]
    high = max((f.kl + (f.kl_stderr or 0) for f in visible), default=0.0)
    if not visible or visible[-1].kl < 10 * visible[0].kl:
        return Axis("KL", linear_ticks(0, high))
    low = min(max(f.kl - (f.kl_stderr or 0), f.kl / 2) for f in visible)
    zero = (_ZERO,) * (len(visible) < len(scored))
    return Axis("KL, log scale", log_ticks(low, high), log=True, before=zero)


def _placed(chart: Chart, kl: float) -> Value:
    return _ZERO if chart.y.log and kl < _NEGLIGIBLE else kl


def _mark(
    chart: Chart, x: Value, trial: Trial, figures: Figures, varied: list[str], kind: str, best: bool
) -> None:
    across, down = chart.across(x), chart.down(_placed(chart, figures.kl))
    facts = f"KL {kl_text(figures)}, {decimal(figures.size_bytes)}"
    parts = [tag("title", f"{trial.name}\n{settings(trial, varied)}\n{facts}")]
    if figures.kl_stderr and figures.kl >= _NEGLIGIBLE:
        low, high = (chart.down(figures.kl + sign * figures.kl_stderr) for sign in (-1, 1))
        parts.append(tag("line", x1=across, x2=across, y1=low, y2=high))
    parts.append(tag("circle", cx=across, cy=down, r=3.5))
    if best:
        parts.append(tag("circle", cx=across, cy=down, r=8, class_="ring"))
    chart.marks.append(tag("g", *parts, class_=kind))


def _legend(groups: dict[str, Scored], best: Trial | None) -> list[tuple[str, str]]:
    keys = [(colour(number), name) for number, name in enumerate(groups)][:COLOURS]
    if len(groups) > COLOURS:
        keys.append((colour(COLOURS), f"{len(groups) - COLOURS} more"))
    if any(trial is best for members in groups.values() for trial, _ in members):
        keys.append(("ring", "best"))
    return keys
