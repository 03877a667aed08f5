"""The results as tidy files, and the table that the terminal, the page and a paper all show."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from distquant.base.files import atomic, write_json
from distquant.base.logs import printable
from distquant.config import CALIBRATION_OPTIONS
from distquant.evaluation.replicates import Replicates, best_of, difference, ranked, verdict
from distquant.quant.diagnosis import QUANTILES
from distquant.store.trials import Trial

Row = dict[str, Any]
_FIGURES = ("kl", "perplexity", "top1_agreement")
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {"±": r"$\pm$", "|": r"\textbar{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}"}


def write_tables(folder: Path, trials: list[Trial]) -> None:
    rows, groups = [trial.row() for trial in trials], ranked(trials)
    write_json(folder / "results.json", rows)
    _write_csv(folder / "results.csv", rows)
    _write_csv(folder / "summary.csv", [row for own in groups.values() for row in _summary(own)])
    _write_csv(folder / "sites.csv", list(_sites(trials)))
    _write_csv(folder / "windows.csv", list(_windows(trials)))
    for name, spelt in (("table.md", _markdown), ("table.tex", _latex)):
        text = "\n".join(spelt(caption(*place, own), *table(own)) for place, own in groups.items())
        with atomic(folder / name) as path:
            path.write_text(printable(text), encoding="utf-8", errors="replace")


def table(rows: list[Replicates]) -> tuple[list[str], list[str], list[list[str]]]:
    """For one model and text: the heads of the labels, those of the figures, and the cells."""
    varied, best = varied_options([row.first for row in rows]), best_of(rows)
    figures = [
        {
            "seeds": str(len(row.trials)),
            "KL": plus_minus(row.mean("kl"), row.kl_stderr),
            "sd over seeds": "-" if (sd := row.spread("kl")) is None else f"{sd:.4f}",
            "minus the best's KL": plus_minus(*difference(row, best))
            if best and row is not best
            else "-",
            "perplexity": plus_minus(row.mean("perplexity"), row.perplexity_stderr, 3),
            "top-1": f"{row.mean('top1_agreement'):.1%}",
            "size": decimal(round(row.mean("size_bytes"))),
        }
        for row in rows
    ]
    heads = [head for head in figures[0] if {own[head] for own in figures} not in ({"-"}, {"1"})]
    cells = [
        [row.first.name, *(shown(row.first.options[n]) for n in varied), *(own[h] for h in heads)]
        for row, own in zip(rows, figures, strict=True)
    ]
    return ["trial", *varied], heads, cells


def caption(model: str, test: str, rows: list[Replicates]) -> str:
    return (
        f"{model} on {test}, where its float perplexity is {rows[0].mean('float_perplexity'):.3f}"
    )


def terminal_table(trials: list[Trial]) -> str:
    """The lowest KL first, and then the trials that failed, each with its reason."""
    parts, varied = [], varied_options(trials)
    for place, rows in ranked(trials).items():
        labels, heads, cells = table(rows)
        lines = [caption(*place, rows), *aligned([labels + heads, *cells]), verdict(rows)]
        parts.append("\n".join(filter(None, lines)))
    failures = [f"{t.name} ({settings(t, varied)}): {t.error}" for t in trials if t.error]
    return "\n\n".join(filter(None, [*parts, "\n".join(failures)]))


def varied_options(trials: list[Trial]) -> list[str]:
    """The recipe, and those that differ where they apply. Seeds are replicates, and so don't."""
    names = (name for name in (trials[0].options if trials else ()) if name != "seed")
    values = {name: {shown(trial.options.get(name)) for trial in trials} for name in names}
    with_text = [trial for trial in trials if trial.options.get("data")] or trials
    for name in values.keys() & CALIBRATION_OPTIONS:
        values[name] = {shown(trial.options.get(name)) for trial in with_text}
    return [name for name, own in values.items() if name == "recipe" or len(own) > 1]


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


def plus_minus(value: float, error: float | None, digits: int = 4) -> str:
    return f"{value:.{digits}f}" + ("" if error is None else f" ± {error:.{digits}f}")


def _summary(rows: list[Replicates]) -> Iterator[Row]:
    best = best_of(rows)
    for row in rows:
        behind, error = difference(row, best) if best and row is not best else (None, None)
        yield {
            "trials": " ".join(trial.name for trial in row.trials),
            **row.first.options,
            "seed": " ".join(shown(trial.options.get("seed")) for trial in row.trials).strip("-"),
            "test_text": row.first.test,
            **{name: row.mean(name) for name in ("float_perplexity", *_FIGURES, "size_bytes")},
            **{f"{name}_sd": row.spread(name) for name in _FIGURES},
            "kl_stderr": row.kl_stderr,
            "perplexity_stderr": row.perplexity_stderr,
            "kl_difference": behind,
            "kl_difference_stderr": error,
        }


def _sites(trials: list[Trial]) -> Iterator[Row]:
    for trial in {trial.name: trial for trial in trials if trial.blocks}.values():
        for index, block in enumerate(trial.blocks):
            for site, found in block.items():
                row = {"trial": trial.name, **trial.options, "block": index, "site": site}
                row |= {"error": found.error, "site_alpha": found.alpha}
                for when in ("before", "after"):
                    spread = dict(zip(QUANTILES, getattr(found, when), strict=True))
                    row |= {f"p99_{when}": spread[0.99], f"widest_{when}": spread[1.0]}
                yield row


def _windows(trials: list[Trial]) -> Iterator[Row]:
    for trial in trials:
        named = {"trial": trial.name, "test_text": trial.test}
        yield from (named | {"window": n} | vars(own) for n, own in enumerate(trial.windows))


def _write_csv(file: Path, rows: list[Row]) -> None:
    # The byte-order mark tells Excel that this is UTF-8.
    with (
        atomic(file) as path,
        path.open("w", newline="", encoding="utf-8-sig", errors="replace") as out,
    ):
        writer = csv.DictWriter(out, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows({key: _as_text(value) for key, value in row.items()} for row in rows)


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula, so put an apostrophe first."""
    starts = ("=", "+", "-", "@", "\t", "\r", "\n")
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(starts) else value


def _markdown(title: str, labels: list[str], heads: list[str], cells: list[list[str]]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))

    head, *body = (f"| {' | '.join(map(plain, row))} |" for row in (labels + heads, *cells))
    rule = "|---" * len(labels) + "|--:" * len(heads) + "|"
    return "\n".join([f"**{plain(title)}**", "", head, rule, *body, ""])


def _latex(title: str, labels: list[str], heads: list[str], cells: list[list[str]]) -> str:
    """It needs no package. A paper has no use for the trials' names."""

    def plain(text: str) -> str:
        return "".join(_LATEX.get(char, char) for char in " ".join(text.split()))

    head, *body = (" & ".join(map(plain, row[1:])) + r" \\" for row in (labels + heads, *cells))
    lines = [r"\begin{table}", r"\centering", r"\small", rf"\caption{{{plain(title)}.}}"]
    lines += [rf"\begin{{tabular}}{{{'l' * len(labels[1:])}{'r' * len(heads)}}}", r"\hline"]
    return "\n".join(
        [*lines, head, r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}", ""]
    )
