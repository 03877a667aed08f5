"""The table of ranked trials, which the terminal, the HTML page, Markdown and LaTeX all show."""

from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from distquant.base.columns import align_columns
from distquant.base.figures import figure
from distquant.config import CALIBRATION_OPTIONS
from distquant.evaluation.replicates import (
    Replicates,
    difference,
    find_best_row,
    rank_trials,
    verdict,
)
from distquant.pipeline.card_scores import TASK_COLUMNS, task_cells
from distquant.store.trials import Trial

_BLANK = "-"


@dataclass(frozen=True)
class Table:
    """The text of a table. Columns of labels come first, and columns of figures follow."""

    label_headings: list[str]
    figure_headings: list[str]
    rows: list[list[str]]

    @property
    def headings(self) -> list[str]:
        return self.label_headings + self.figure_headings


def ranking_table(rows: list[Replicates]) -> Table:
    """Lay out the ranked rows of one model on one text: name, varied options, and figures."""
    varied = varied_options([row.first for row in rows])
    best = find_best_row(rows)
    figures_by_row = [_figure_cells(row, best) for row in rows]

    # A column says nothing if it is all blank, or if it counts one seed in every row.
    figure_headings = []
    for heading in figures_by_row[0]:
        column = {figures[heading] for figures in figures_by_row}
        if column not in ({_BLANK}, {"1"}):
            figure_headings.append(heading)

    cells = []
    for row, figures in zip(rows, figures_by_row, strict=True):
        labels = [row.first.name, *(cell_text(row.first.options[name]) for name in varied)]
        cells.append(labels + [figures[heading] for heading in figure_headings])
    return Table(["trial", *varied], figure_headings, cells)


def _figure_cells(row: Replicates, best: Replicates | None) -> dict[str, str]:
    """Format one row's figures, by the headings of their columns."""
    behind_best = _BLANK
    if best is not None and row is not best:
        behind_best = plus_minus(*difference(row, best))
    return {
        "seeds": str(len(row.trials)),
        "KL": plus_minus(row.kl, row.kl_stderr),
        "KL's sd over seeds": _BLANK if row.kl_sd is None else figure(row.kl_sd),
        "KL minus the best trial's": behind_best,
        "99th percentile": _BLANK if row.kl_p99 is None else figure(row.kl_p99),
        "perplexity": plus_minus(row.perplexity, row.perplexity_stderr, digits=3),
        "top-1 agreement": f"{row.top1_agreement:.1%}",
        "size": decimal(round(row.size_bytes)),
    }


def task_table(trials: list[Trial]) -> Table:
    """Lay out a row for each trial and task. It has no rows if no trial was scored on tasks."""
    on_tasks = [trial for trial in trials if trial.tasks]
    varied = varied_options(on_tasks)
    rows = []
    for trial in on_tasks:
        shots = trial.scored_text.settings["shots"] if trial.scored_text else None
        labels = [trial.name, *(cell_text(trial.options[name]) for name in varied)]
        rows += [[*labels, cell_text(shots), *task_cells(task)] for task in trial.tasks]
    task_heading, metric_heading, *figure_headings = TASK_COLUMNS
    return Table(["trial", *varied, "shots", task_heading, metric_heading], figure_headings, rows)


def caption(model: str, text_name: str, rows: list[Replicates]) -> str:
    """Name a table's model and text, and give the float model's perplexity on that text."""
    return f"{model} on {text_name}, where its float perplexity is {rows[0].float_perplexity:.3f}"


def terminal_table(trials: list[Trial]) -> str:
    """Format a table for each model and text, lowest KL first, and then list the failed trials."""
    paragraphs = []
    for (model, text_name), rows in rank_trials(trials).items():
        table = ranking_table(rows)
        lines = [caption(model, text_name, rows), *align_columns([table.headings, *table.rows])]
        conclusion = verdict(rows)
        if conclusion:
            lines.append(conclusion)
        paragraphs.append("\n".join(lines))

    varied = varied_options(trials)
    failures = [
        f"{trial.name} ({describe_options(trial, varied)}): {trial.error}"
        for trial in trials
        if trial.error
    ]
    if failures:
        paragraphs.append("\n".join(failures))
    return "\n\n".join(paragraphs)


def varied_options(trials: list[Trial]) -> list[str]:
    """Return the options that need a column: the recipe, and any that differ between the trials.

    The seed never gets one, since trials that differ only in it share a row.
    """
    if not trials:
        return []
    # A trial that needs no text has blank data options, which would look like a difference.
    calibrated = [trial for trial in trials if trial.options.get("data")] or trials

    varied = []
    for name in trials[0].options:
        compared = calibrated if name in CALIBRATION_OPTIONS else trials
        values = {cell_text(trial.options.get(name)) for trial in compared}
        if name == "recipe" or (name != "seed" and len(values) > 1):
            varied.append(name)
    return varied


def charted_options(trials: list[Trial]) -> list[str]:
    """Return the options that get a chart: the recipe if it varies, and any that varies within one.

    Smoothing, alpha and rounding differ between recipes by default, and nobody has varied those.
    """
    charted = []
    for name in varied_options(trials):
        values_by_recipe: dict[str, set[str]] = {}
        for trial in trials:
            if _has_effect(name, trial):
                value = cell_text(trial.options.get(name))
                values_by_recipe.setdefault(trial.options["recipe"], set()).add(value)

        if name == "recipe":
            is_varied = len(values_by_recipe) > 1
        else:
            is_varied = any(len(values) > 1 for values in values_by_recipe.values())
        if is_varied:
            charted.append(name)
    return charted


def _has_effect(option: str, trial: Trial) -> bool:
    """Tell whether an option bears on a trial. Alpha needs smoothing, and data options a text."""
    if option == "alpha":
        return trial.options.get("alpha") is not None
    if option in CALIBRATION_OPTIONS:
        return bool(trial.options.get("data") or trial.options.get("act_scales"))
    return True


def cell_text(value: Any) -> str:
    """Return a value as text, with a dash for one that is not set."""
    return _BLANK if value in (None, "") else str(value)


def describe_options(trial: Trial, names: list[str]) -> str:
    """List the trial's named options, as in `int8, alpha 0.5`, without those that are not set."""
    parts = []
    for name in names:
        value = trial.options.get(name)
        if value in (None, ""):
            continue
        parts.append(str(value) if name == "recipe" else f"{name} {value}")
    return ", ".join(parts)


def plus_minus(value: float, error: float | None, digits: int = 4) -> str:
    """Format a value with its error, as in `0.1234 ± 0.0056`, or alone if it has none."""
    if error is None:
        return figure(value, digits)
    return f"{figure(value, digits)} ± {figure(error, digits)}"
