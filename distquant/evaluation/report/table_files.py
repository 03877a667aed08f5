"""A report's tables as files: JSON and CSV for analysis, and Markdown and LaTeX for a write-up."""

import csv
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from distquant.base.files import atomic, write_json
from distquant.base.logs import printable
from distquant.evaluation.replicates import Replicates, difference, find_best_row, rank_trials
from distquant.evaluation.report.tables import Table, caption, cell_text, ranking_table, task_table
from distquant.quant.diagnosis import QUANTILES
from distquant.store.trials import Trial

Row = dict[str, Any]

_TASKS_TITLE = "Accuracy on tasks"
_P99 = QUANTILES.index(0.99)
_WIDEST = QUANTILES.index(1.0)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#]")
_LATEX_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    "±": r"$\pm$",
    "|": r"\textbar{}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    # At the start of a row, these two would be taken as arguments of the line break before it.
    "[": "{[}",
    "*": "{*}",
}


def write_tables(folder: Path, trials: list[Trial]) -> None:
    """Write all of a report's files but its page and charts."""
    summary_rows: list[Row] = []
    markdown_tables = []
    latex_tables = []
    for (model, text_name), rows in rank_trials(trials).items():
        summary_rows.extend(_summary_rows(rows))
        title = caption(model, text_name, rows)
        table = ranking_table(rows)
        markdown_tables.append(_as_markdown(title, table))
        latex_tables.append(_as_latex(title, table))

    on_tasks = task_table(trials)
    if on_tasks.rows:
        markdown_tables.append(_as_markdown(_TASKS_TITLE, on_tasks))
        latex_tables.append(_as_latex(_TASKS_TITLE, on_tasks))
        _write_csv(folder / "tasks.csv", list(_task_rows(trials)))

    trial_rows = [trial.row() for trial in trials]
    write_json(folder / "results.json", trial_rows)
    _write_csv(folder / "results.csv", trial_rows)
    _write_csv(folder / "summary.csv", summary_rows)
    _write_csv(folder / "sites.csv", list(_site_rows(trials)))
    _write_csv(folder / "windows.csv", list(_window_rows(trials)))
    _write_text(folder / "table.md", "\n".join(markdown_tables))
    _write_text(folder / "table.tex", "\n".join(latex_tables))


def _summary_rows(rows: list[Replicates]) -> Iterator[Row]:
    """Yield a row of summary.csv for each set of replicates, with means and errors."""
    best = find_best_row(rows)
    for row in rows:
        kl_difference = None
        kl_difference_stderr = None
        if best is not None and row is not best:
            kl_difference, kl_difference_stderr = difference(row, best)
        seeds = " ".join(cell_text(trial.options.get("seed")) for trial in row.trials)
        yield {
            "trials": " ".join(trial.name for trial in row.trials),
            **row.first.options,
            "seed": seeds.strip("-"),
            "test_text": row.first.test,
            "float_perplexity": row.float_perplexity,
            "kl": row.kl,
            "perplexity": row.perplexity,
            "top1_agreement": row.top1_agreement,
            "size_bytes": row.size_bytes,
            "kl_sd": row.kl_sd,
            "perplexity_sd": row.perplexity_sd,
            "top1_agreement_sd": row.top1_agreement_sd,
            "kl_stderr": row.kl_stderr,
            "perplexity_stderr": row.perplexity_stderr,
            "kl_difference": kl_difference,
            "kl_difference_stderr": kl_difference_stderr,
            "kl_p99": row.kl_p99,
        }


def _task_rows(trials: list[Trial]) -> Iterator[Row]:
    """Yield a row of tasks.csv for each task that each trial was scored on."""
    for trial in trials:
        for task in trial.tasks:
            yield {"trial": trial.name, **trial.options, **asdict(task)}


def _site_rows(trials: list[Trial]) -> Iterator[Row]:
    """Yield a row of sites.csv for each site of each block of each trial that was diagnosed."""
    # A diagnosis doesn't depend on the test text, so each trial's is listed once.
    diagnosed = {trial.name: trial for trial in trials if trial.blocks}
    for trial in diagnosed.values():
        for index, block in enumerate(trial.blocks):
            for site, diagnosis in block.items():
                yield {
                    "trial": trial.name,
                    **trial.options,
                    "block": index,
                    "site": site,
                    "error": diagnosis.error,
                    "site_alpha": diagnosis.alpha,
                    "p99_before": diagnosis.before[_P99],
                    "widest_before": diagnosis.before[_WIDEST],
                    "p99_after": diagnosis.after[_P99],
                    "widest_after": diagnosis.after[_WIDEST],
                }


def _window_rows(trials: list[Trial]) -> Iterator[Row]:
    """Yield a row of windows.csv for each window that each trial was scored on."""
    for trial in trials:
        for number, window in enumerate(trial.windows):
            yield {"trial": trial.name, "test_text": trial.test, "window": number, **asdict(window)}


def _write_text(file: Path, text: str) -> None:
    with atomic(file) as path:
        path.write_text(printable(text), encoding="utf-8", errors="replace")


def _write_csv(file: Path, rows: list[Row]) -> None:
    """Write rows as a CSV that a spreadsheet opens safely, with a column for every row's keys."""
    columns: Row = {}
    for row in rows:
        columns.update(row)

    # The byte-order mark tells Excel that this is UTF-8.
    with (
        atomic(file) as path,
        path.open("w", newline="", encoding="utf-8-sig", errors="replace") as stream,
    ):
        writer = csv.DictWriter(stream, list(columns))
        writer.writeheader()
        for row in rows:
            writer.writerow({column: _escape_formula(value) for column, value in row.items()})


def _escape_formula(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def _as_markdown(title: str, table: Table) -> str:
    """Format a table as Markdown, with its figures aligned to the right."""

    def escape(text: str) -> str:
        return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", " ".join(text.split()))

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(escape(cell) for cell in cells)} |"

    rule = "|---" * len(table.label_headings) + "|--:" * len(table.figure_headings) + "|"
    body = [line(row) for row in table.rows]
    return "\n".join([f"**{escape(title)}**", "", line(table.headings), rule, *body, ""])


def _as_latex(title: str, table: Table) -> str:
    """Format a table as LaTeX that needs no package, without the column of trial names."""

    def escape(text: str) -> str:
        return "".join(_LATEX_ESCAPES.get(char, char) for char in " ".join(text.split()))

    def line(cells: list[str]) -> str:
        return " & ".join(escape(cell) for cell in cells[1:]) + r" \\"

    alignment = "l" * (len(table.label_headings) - 1) + "r" * len(table.figure_headings)
    lines = [
        r"\begin{table}",
        r"\centering",
        r"\small",
        rf"\caption{{{escape(title)}.}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\hline",
        line(table.headings),
        r"\hline",
        *(line(row) for row in table.rows),
        r"\hline",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
