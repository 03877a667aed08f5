"""results.json, results.csv and the terminal's table, whose wording report.html shares."""

import csv
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from distquant.base.files import atomic, write_json
from distquant.evaluation.trials import Trial
from distquant.quant.figures import Figures


def write_tables(folder: Path, trials: list[Trial]) -> None:
    rows = [trial.row() for trial in trials]
    write_json(folder / "results.json", rows)
    # The byte-order mark tells Excel that this is UTF-8.
    with (
        atomic(folder / "results.csv") as path,
        path.open("w", newline="", encoding="utf-8-sig") as file,
    ):
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows({key: _as_text(value) for key, value in row.items()} for row in rows)


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula, so put an apostrophe first."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(
        ("=", "+", "-", "@", "\t", "\r", "\n")
    )
    return f"'{value}" if risky else value


def varied_options(trials: list[Trial]) -> list[str]:
    names = dict.fromkeys(name for trial in trials for name in trial.options)
    return [n for n in names if n == "recipe" or len({str(t.options.get(n)) for t in trials}) > 1]


def terminal_table(trials: list[Trial]) -> str:
    """The trials with the lowest KL first, and then the failed ones, each with its reason."""
    varied = varied_options(trials)
    rows = [["trial", *varied, "perplexity", "float", "KL", "top-1", "size"]]
    scored = [(trial, trial.figures) for trial in trials if trial.figures]
    for trial, figures in sorted(scored, key=lambda pair: (pair[0].options["model"], pair[1].kl)):
        rows.append(
            [
                trial.name,
                *(shown(trial.options.get(name)) for name in varied),
                f"{figures.perplexity:.3f}",
                f"{figures.float_perplexity:.3f}",
                kl_text(figures),
                f"{figures.top1_agreement:.1%}",
                decimal(figures.size_bytes),
            ]
        )
    lines = aligned(rows)
    for trial in trials:
        if trial.error:
            options = ", ".join(f"{name} {shown(trial.options.get(name))}" for name in varied)
            lines.append(f"{trial.name} ({options}): {trial.error}")
    return "\n".join(lines)


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def shown(value: Any) -> str:
    return "-" if value in (None, "") else str(value)


def settings(trial: Trial, names: list[str]) -> str:
    """The named options, as in `int8, alpha 0.5`. Those that don't apply are left out."""
    values = {name: trial.options.get(name) for name in names}
    return ", ".join(
        str(value) if name == "recipe" else f"{name} {value}"
        for name, value in values.items()
        if value not in (None, "")
    )


def kl_text(figures: Figures) -> str:
    error = "" if figures.kl_stderr is None else f" ± {figures.kl_stderr:.4f}"
    return f"{figures.kl:.4f}{error}"
